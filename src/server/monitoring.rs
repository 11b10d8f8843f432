//! What an operator sees: a log line and metrics for each request, health and readiness.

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
use super::api::Bearer;
use crate::error::{Error, Result};
use crate::ops::Op;
use crate::ops::release::AwaitRelease;
use crate::ops::sessions::{ReadEvents, RecordEvents};
use crate::ops::workers::PollAssignments;

const READY_TIMEOUT: Duration = Duration::from_secs(2);
/// These come thousands of times a second on a busy server, so their successes are only counted.
const ROUTINE: [&str; 6] = [
    "/healthz",
    "/readyz",
    PollAssignments::NAME,
    AwaitRelease::NAME,
    ReadEvents::NAME,
    RecordEvents::NAME,
];

/// A handler puts these on its response, for the log.
#[derive(Clone)]
pub struct UserName(pub String);
#[derive(Clone)]
pub struct OpName(pub &'static str);

type Label = (&'static str, String);

pub struct Metrics {
    registry: Registry,
    requests: Family<[Label; 2], Counter>,
    durations: Family<[Label; 1], Histogram>,
}

impl Default for Metrics {
    fn default() -> Self {
        let requests = Family::default();
        let durations: Family<_, Histogram> =
            Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 4.0, 8)));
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

pub struct RequestTimer {
    time: Instant,
    method: Method,
    matched: Option<MatchedPath>,
}

impl RequestTimer {
    pub fn start(request: &Request) -> Self {
        let matched = request.extensions().get::<MatchedPath>().cloned();
        Self { time: Instant::now(), method: request.method().clone(), matched }
    }

    /// It names the route and never the path, which may hold a link's secret.
    pub fn record(self, metrics: &Metrics, response: &Response) {
        let Self { time, method, matched } = self;
        let op = response.extensions().get::<OpName>().map(|op| op.0);
        let route = op.or(matched.as_ref().map(MatchedPath::as_str)).unwrap_or("unknown");
        let (status, seconds) = (response.status().as_u16(), time.elapsed().as_secs_f64());

        let labels = [("route", route.to_owned()), ("status", status.to_string())];
        metrics.requests.get_or_create(&labels).inc();
        let [label, _] = labels;
        metrics.durations.get_or_create(&[label]).observe(seconds);
        if !(ROUTINE.contains(&route) && response.status().is_success()) {
            let user = response.extensions().get::<UserName>().map(|user| &*user.0);
            tracing::info!(%method, route, status, seconds, user, "request");
        }
    }
}

pub async fn metrics(app: AppState, _: Bearer) -> Result<impl IntoResponse> {
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &app.metrics.registry)
        .map_err(|error| Error::failed(error.to_string()))?;
    Ok(([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text))
}

pub async fn health() -> &'static str {
    "ok\n"
}

/// The cause goes to the log, as anyone may ask this.
pub async fn readiness(app: AppState) -> (StatusCode, &'static str) {
    let late = |_| Err(Error::failed("the store does not answer"));
    match tokio::time::timeout(READY_TIMEOUT, app.store.check_ready()).await.unwrap_or_else(late) {
        Ok(()) => (StatusCode::OK, "ready\n"),
        Err(error) => {
            tracing::error!(error = error.message, "not ready");
            (StatusCode::SERVICE_UNAVAILABLE, "not ready\n")
        }
    }
}
