//! Logs and measures requests, and serves the metrics, health and readiness endpoints.

use std::time::{Duration, Instant};

use axum::extract::{MatchedPath, Request};
use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use super::AppState;
use super::bearer::Bearer;
use crate::client::stream_frame::STREAM_PATH;
use crate::error::{Error, Result};
use crate::ops::registry;

/// The time in which the store has to respond for the server to count as ready.
const READINESS_TIMEOUT: Duration = Duration::from_secs(2);
/// The routes whose successful requests are counted but not logged, as with frequent operations.
const FREQUENT_ROUTES: [&str; 3] = ["/healthz", "/readyz", STREAM_PATH];

/// The upper bound of the first bucket in the histogram of request durations.
const FIRST_BUCKET_SECONDS: f64 = 0.001;
/// The factor by which each bucket's upper bound exceeds that of the previous bucket.
const BUCKET_FACTOR: f64 = 4.0;
const BUCKET_COUNT: u16 = 8;

/// A response extension with which a handler names the authenticated user for the log.
#[derive(Clone)]
pub struct UserName(pub String);

/// A response extension with which a handler names the operation for the log and the metrics.
#[derive(Clone)]
pub struct OpName(pub &'static str);

/// The name and the value of a Prometheus label.
type Label = (&'static str, String);

/// The server's Prometheus metrics.
pub struct Metrics {
    registry: Registry,
    /// The number of requests, by route and status.
    requests: Family<[Label; 2], Counter>,
    /// The time until the response begins, by route.
    durations: Family<[Label; 1], Histogram>,
}

impl Default for Metrics {
    fn default() -> Self {
        let requests = Family::default();
        let durations: Family<_, Histogram> = Family::new_with_constructor(|| {
            Histogram::new(exponential_buckets(FIRST_BUCKET_SECONDS, BUCKET_FACTOR, BUCKET_COUNT))
        });
        let mut registry = Registry::with_prefix("cyborgy");
        registry.register("requests", "Requests, by route or op, and status", requests.clone());
        registry.register(
            "request_duration_seconds",
            "Time until the answer begins",
            durations.clone(),
        );
        Self { registry, requests, durations }
    }
}

/// The start time and the details of a request, which are kept until its response is ready.
pub struct RequestTimer {
    started_at: Instant,
    method: Method,
    matched_path: Option<MatchedPath>,
}

impl RequestTimer {
    /// Starts timing `request`.
    pub fn start(request: &Request) -> Self {
        let matched_path = request.extensions().get::<MatchedPath>().cloned();
        Self { started_at: Instant::now(), method: request.method().clone(), matched_path }
    }

    /// Adds the request to the metrics and to the log. Both record the operation's name or the
    /// route's pattern, and never the actual path, which may contain the secret of a link.
    pub fn record(self, metrics: &Metrics, response: &Response) {
        let Self { started_at, method, matched_path } = self;
        let op_name = response.extensions().get::<OpName>().map(|op| op.0);
        let route_pattern = matched_path.as_ref().map(MatchedPath::as_str);
        let route = op_name.or(route_pattern).unwrap_or("unknown");
        let status = response.status().as_u16();
        let seconds = metrics.count(route, status, started_at);

        let is_frequent = FREQUENT_ROUTES.contains(&route)
            || op_name.and_then(registry::find).is_some_and(|handler| handler.is_frequent);
        if is_frequent && status < StatusCode::BAD_REQUEST.as_u16() {
            return;
        }
        let user = response.extensions().get::<UserName>().map(|user| user.0.as_str());
        tracing::info!(%method, route, status, seconds, user, "request");
    }
}

impl Metrics {
    /// Counts an op that came on a stream, and logs it if it has failed.
    pub fn record_streamed_op(
        &self,
        op_name: &str,
        status: StatusCode,
        started_at: Instant,
        user: &str,
    ) {
        let seconds = self.count(op_name, status.as_u16(), started_at);
        if !status.is_success() {
            tracing::info!(
                method = "STREAM",
                route = op_name,
                status = status.as_u16(),
                seconds,
                user,
                "request"
            );
        }
    }

    /// Counts a request that has ended, and returns the seconds that it has taken.
    fn count(&self, route: &str, status: u16, started_at: Instant) -> f64 {
        let seconds = started_at.elapsed().as_secs_f64();
        let labels = [("route", route.to_owned()), ("status", status.to_string())];
        self.requests.get_or_create(&labels).inc();
        let [route_label, _] = labels;
        self.durations.get_or_create(&[route_label]).observe(seconds);
        seconds
    }
}

/// Serves the metrics in the OpenMetrics text format, to any client with a valid token.
pub async fn metrics(app: AppState, _: Bearer) -> Result<impl IntoResponse> {
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &app.metrics.registry)
        .map_err(|error| Error::failed(error.to_string()))?;
    Ok(([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text))
}

/// Reports that the process is serving requests, without checking the store.
pub async fn health() -> &'static str {
    "ok\n"
}

/// Reports whether the store is usable. The cause of a failure goes only to the log, because this
/// endpoint needs no authentication.
pub async fn readiness(app: AppState) -> (StatusCode, &'static str) {
    let result = match tokio::time::timeout(READINESS_TIMEOUT, app.store.check_ready()).await {
        Ok(result) => result,
        Err(_elapsed) => Err(Error::failed("the store does not answer")),
    };
    match result {
        Ok(()) => (StatusCode::OK, "ready\n"),
        Err(error) => {
            tracing::error!(error = error.message, "not ready");
            (StatusCode::SERVICE_UNAVAILABLE, "not ready\n")
        }
    }
}
