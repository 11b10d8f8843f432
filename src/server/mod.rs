//! `cyborgy serve`: the ops over HTTP, MCP for agents elsewhere, and the web app.
//!
//! It keeps nothing but in the store, so any number of replicas can share one.

mod api;
mod error_response;
mod memory_budget;
mod monitoring;
mod oauth;
mod origin_guard;
mod pages;
mod tunnels;

use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::routing::{any, get, post};
use axum_server::Handle;
use axum_server::accept::NoDelayAcceptor;
use axum_server::tls_rustls::{RustlsAcceptor, RustlsConfig};
use hyper_util::rt::TokioTimer;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tokio::net::TcpSocket;
use tokio::sync::mpsc;

use self::monitoring::Metrics;
use self::origin_guard::OriginGuard;
use self::tunnels::TunnelRegistry;
use crate::backend::{DatabaseLocation, OPS_PATH, SecretKey, device_flow, tunnel};
use crate::error::{Error, Result};
use crate::model::address::ServerAddress;
use crate::model::profile::Profile;
use crate::model::release_target::ReleaseTarget;
use crate::ops::accounts::auth;
use crate::ops::release;
use crate::ops::tunnels::relay;
use crate::store::{PoolProfile, Store};
use crate::sys::signals;

/// For a form. An op and an MCP message have limits of their own.
const FORM_BYTES: usize = 16 << 10;
/// How long a connection may take over a request's head, or be idle.
const HEAD_TIMEOUT: Duration = Duration::from_secs(30);
/// How long requests have to finish once we are asked to stop.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(20);

pub struct ServerSettings {
    pub listen: SocketAddr,
    pub database: DatabaseLocation,
    pub secret_key: SecretKey,
    pub public_url: Option<ServerAddress>,
    /// The files of the certificate chain and of its key.
    pub tls: Option<(PathBuf, PathBuf)>,
    pub allows_http: bool,
    pub tunnel_domain: Option<String>,
    /// The host and port at which other replicas reach this one.
    pub advertise: Option<String>,
    /// With `None`, the store keeps the release that it has, unless `withdraws_release` is set.
    pub release_target: Option<ReleaseTarget>,
    pub clears_release: bool,
    pub profile: Profile,
}

/// What every request can reach.
struct App {
    store: Store,
    origin_guard: OriginGuard,
    tunnels: TunnelRegistry,
    metrics: Metrics,
    profile: Profile,
}

type AppState = axum::extract::State<Arc<App>>;

/// It has its port and its store, and has not yet answered anyone.
pub struct Server {
    pub address: ServerAddress,
    /// For the first owner, while no owner has a password.
    pub sign_in_link: Option<String>,
    /// The release that workers are told, whichever replica has set it.
    pub release_target: Option<ReleaseTarget>,
    app: Arc<App>,
    listener: TcpListener,
    tls: Option<(RustlsConfig, (PathBuf, PathBuf))>,
    signals: mpsc::UnboundedReceiver<i32>,
}

impl Server {
    pub async fn open(settings: ServerSettings) -> Result<Self> {
        settings.refuse_exposure()?;
        let tls = match settings.tls.clone() {
            Some(files) => Some((read_tls(&files).await?, files)),
            None => None,
        };
        let listen = settings.listen;
        let unbound = |error| {
            Error::failed(format!("cannot listen on {listen}: {error}"))
                .hint("stop what is using it, or choose another `--listen`")
        };
        let listener = bind(listen).map_err(unbound)?;
        let mut door = OriginGuard::new(
            listener.local_addr().map_err(unbound)?,
            settings.public_url,
            tls.is_some(),
        )?;

        let own =
            listener.local_addr().ok().filter(|own| !own.ip().is_unspecified() && tls.is_none());
        let replica = settings.advertise.or(own.map(|own| own.to_string()));
        let tunnels =
            TunnelRegistry::new(door.base_url(), settings.tunnel_domain.as_deref(), replica)?;
        door.allow_form_action(&tunnels.origin_pattern)?;
        let store =
            Store::open(&settings.database, settings.secret_key, PoolProfile::Server).await?;
        let address = door.base_url().clone();
        let sign_in_link =
            auth::bootstrap(&store, &address).await?.map(|link| format!("{address}{}", link.path));
        relay::set_origin_pattern(&store, &tunnels.origin_pattern).await?;
        if settings.release_target.is_some() || settings.clears_release {
            release::set_target(&store, settings.release_target.as_ref()).await?;
        }
        let advert = release::get_target(&store).await?;
        let (sender, signals) = mpsc::unbounded_channel();
        signals::spawn_handler(&[SIGHUP, SIGINT, SIGTERM], move |signal| _ = sender.send(signal))?;
        let app = Arc::new(App {
            store,
            origin_guard: door,
            tunnels,
            metrics: Metrics::default(),
            profile: settings.profile,
        });
        Ok(Self { address, sign_in_link, release_target: advert, app, listener, tls, signals })
    }

    /// Serves until SIGINT or SIGTERM, and then lets the requests under way finish.
    pub async fn run(self) -> Result<()> {
        let Self { app, listener, tls, mut signals, address, .. } = self;
        let failed = |error| Error::failed(format!("cannot serve: {error}"));
        tracing::info!(
            %address,
            listen = %listener.local_addr().map_err(failed)?,
            database = %app.store.database(),
            "listening",
        );
        let handle = Handle::new();
        // With `http1_only` it would make no upgrades.
        let mut server = axum_server::from_tcp(listener).map_err(failed)?.handle(handle.clone());
        server.http_builder().http1().timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT);
        // We offer no HTTP/2. A client that starts it anyway is refused, and dropped if it falls silent.
        server
            .http_builder()
            .http2()
            .timer(TokioTimer::new())
            .keep_alive_interval(HEAD_TIMEOUT / 2)
            .keep_alive_timeout(HEAD_TIMEOUT / 2);
        let service = routes(&app).into_make_service_with_connect_info::<SocketAddr>();
        let acceptor = tls
            .as_ref()
            .map(|(config, _)| RustlsAcceptor::new(config.clone()).acceptor(NoDelayAcceptor));

        let store = app.store.clone();
        tokio::spawn(async move {
            while signals.recv().await == Some(SIGHUP) {
                if let Some((config, files)) = &tls {
                    match read_tls(files).await {
                        Ok(renewed) => config.reload_from_config(renewed.get_inner()),
                        Err(error) => tracing::error!(
                            error = error.message,
                            "the old certificate stays in use"
                        ),
                    }
                }
            }
            tracing::info!("stopping");
            store.close_listeners();
            handle.graceful_shutdown(Some(DRAIN_TIMEOUT));
            signals.recv().await;
            handle.shutdown();
        });
        let served = match acceptor {
            Some(acceptor) => server.acceptor(acceptor).serve(service).await,
            None => server.acceptor(NoDelayAcceptor).serve(service).await,
        };
        let _ = tokio::time::timeout(DRAIN_TIMEOUT / 4, app.store.close()).await;
        served.map_err(failed)
    }
}

impl ServerSettings {
    fn refuse_exposure(&self) -> Result<()> {
        let is_encrypted =
            self.public_url.as_ref().map_or(self.tls.is_some(), ServerAddress::is_https);
        let is_exposed = self.public_url.as_ref().is_some_and(ServerAddress::is_insecure)
            || !(is_encrypted || self.listen.ip().is_loopback());
        if self.tls.is_some() && !is_encrypted {
            return Err(Error::usage(
                "the server would speak TLS, but its `--public-url` is plain HTTP",
            )
            .hint("start that with https://"));
        }
        if is_exposed && !self.allows_http {
            return Err(Error::usage(
                "plain HTTP beyond this machine would let others read passwords, tokens and notes",
            )
            .hint(
                "give `--tls-cert` and `--tls-key`, or the https `--public-url` of a proxy; on a \
                 network that you trust, `--allow-http`",
            ));
        }
        Ok(())
    }
}

/// With room for a fleet, whose workers each hold two connections and may all come at once.
fn bind(address: SocketAddr) -> std::io::Result<TcpListener> {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(4096)?.into_std()
}

fn routes(app: &Arc<App>) -> Router {
    Router::new()
        .route(&format!("{OPS_PATH}{{*name}}"), post(api::handle_op))
        .route("/mcp", any(api::handle_mcp))
        .route("/metrics", get(monitoring::metrics))
        .route("/healthz", get(monitoring::health))
        .route("/readyz", get(monitoring::readiness))
        .route(device_flow::AUTHORIZATION_PATH, post(oauth::authorize))
        .route(device_flow::TOKEN_PATH, post(oauth::token))
        .route(&format!("{}{{id}}", tunnel::CONNECT_PATH), get(tunnels::accept))
        .merge(pages::routes())
        .layer(DefaultBodyLimit::max(FORM_BYTES))
        .layer(from_fn_with_state(app.clone(), receive))
        .with_state(app.clone())
}

/// Every request's way in. It is one layer, as each would copy the request and all that is within it.
async fn receive(app: AppState, request: Request, next: Next) -> Response {
    // First of all, so that nothing of the app is served on a tunnel's origin.
    if let Some(label) = app.tunnels.subdomain_for(&request) {
        return Box::pin(tunnels::proxy_request(&app, &label, request)).await;
    }
    let arrival = monitoring::RequestTimer::start(&request);
    let response = origin_guard::guard_request(&app, request, next).await;
    arrival.record(&app.metrics, &response);
    response
}

async fn read_tls((certificate, key): &(PathBuf, PathBuf)) -> Result<RustlsConfig> {
    let unusable = |error| {
        Error::invalid(format!(
            "cannot use {} and {} for TLS: {error}",
            certificate.display(),
            key.display()
        ))
        .hint("give a PEM certificate chain and its PEM key")
    };
    let mut config = Arc::unwrap_or_clone(
        RustlsConfig::from_pem_file(certificate, key).await.map_err(unusable)?.get_inner(),
    );
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(RustlsConfig::from_config(Arc::new(config)))
}
