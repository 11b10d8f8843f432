//! Implements `cyborgy serve`: operations over HTTP, MCP for remote agents, and the web app.
//!
//! The server keeps its state in the store, so any number of replicas can share one store.

mod api;
mod bearer;
mod error_response;
mod memory_budget;
mod monitoring;
mod oauth;
mod op_stream;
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
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tokio::net::TcpSocket;
use tokio::sync::{mpsc, watch};

use self::monitoring::Metrics;
use self::origin_guard::OriginGuard;
use self::tunnels::TunnelRegistry;
use crate::client::AppContext;
use crate::client::stream_frame::STREAM_PATH;
use crate::client::{DatabaseLocation, OPS_PATH, SecretKey, device_flow, tunnel};
use crate::error::{Error, Result};
use crate::model::address::ServerAddress;
use crate::model::profile::Profile;
use crate::model::release_target::ReleaseTarget;
use crate::ops::accounts::auth;
use crate::ops::tunnels::relay;
use crate::ops::{housekeeping, release};
use crate::store::{PoolProfile, Store};
use crate::sys::{process, signals};

/// The default limit for a request's body, which applies to forms. Operations and MCP messages have
/// their own limits.
const MAX_FORM_BYTES: usize = 16 << 10;
/// The time for which a connection may be idle, or may take to send a request's headers.
const HEADER_READ_TIMEOUT: Duration = Duration::from_secs(30);
/// The time that requests in progress have to finish after the server is told to stop.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(20);
/// The time that the store has to close its connections after the last request has ended.
const STORE_CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
/// The number of connections that may be waiting to be accepted.
const LISTEN_BACKLOG: u32 = 4096;

/// The paths of the certificate chain and of its private key, in that order.
type TlsFiles = (PathBuf, PathBuf);

/// The settings with which a server starts.
pub struct ServerSettings {
    /// The IP address and port to listen on.
    pub listen: SocketAddr,
    pub database: DatabaseLocation,
    pub secret_key: SecretKey,
    /// The folder of the sentence model, which need not be installed.
    pub models_dir: PathBuf,
    /// The address at which clients reach the server, such as the address of a proxy.
    pub public_url: Option<ServerAddress>,
    /// The certificate and key files, if the server itself terminates TLS.
    pub tls: Option<TlsFiles>,
    /// Whether plain HTTP is allowed beyond this machine.
    pub allows_http: bool,
    /// The domain under which each tunnel gets a subdomain.
    pub tunnel_domain: Option<String>,
    /// The host and port at which other replicas reach this one.
    pub replica_address: Option<String>,
    /// The release that workers should run. If this is `None`, the store keeps its current target,
    /// unless `clears_release` is set.
    pub release_target: Option<ReleaseTarget>,
    /// Whether to remove the stored release target if `release_target` is `None`.
    pub clears_release: bool,
    /// The context of the user who has started the server, if it serves that user's embedded store.
    /// The store's first owner is then shown this machine's history.
    pub owners_machine: Option<AppContext>,
    pub profile: Profile,
}

/// The state that all request handlers share.
struct App {
    store: Store,
    origin_guard: OriginGuard,
    tunnels: TunnelRegistry,
    metrics: Metrics,
    /// Whether the server is stopping. Each open stream holds a receiver.
    stop_signal: watch::Sender<bool>,
    /// See [`ServerSettings::owners_machine`].
    owners_machine: Option<AppContext>,
    profile: Profile,
}

type AppState = axum::extract::State<Arc<App>>;

/// A server that has bound its port and opened its store, but is not yet serving requests.
pub struct Server {
    /// The address at which clients reach the server.
    pub address: ServerAddress,
    /// The link at which the first owner sets a password. It is `None` once an owner has a
    /// password.
    pub sign_in_link: Option<String>,
    /// The release that workers are told to run. Another replica may have set it.
    pub release_target: Option<ReleaseTarget>,
    app: Arc<App>,
    listener: TcpListener,
    tls: Option<Tls>,
    signals: mpsc::UnboundedReceiver<i32>,
}

/// The TLS configuration in use, and the files from which it can be reloaded.
struct Tls {
    config: RustlsConfig,
    files: TlsFiles,
}

impl Server {
    /// Checks the settings, binds the port, opens the store, and installs the signal handlers.
    pub async fn open(settings: ServerSettings) -> Result<Self> {
        settings.check_transport_security()?;
        let tls = match settings.tls {
            Some(files) => Some(Tls::load(files).await?),
            None => None,
        };
        let listen = settings.listen;
        let listen_error = |error| {
            Error::failed(format!("cannot listen on {listen}: {error}"))
                .with_source(error)
                .hint("stop what is using that address, or choose another `--listen`")
        };
        let listener = bind(listen).map_err(listen_error)?;
        let local_addr = listener.local_addr().map_err(listen_error)?;
        let mut origin_guard = OriginGuard::new(local_addr, settings.public_url, tls.is_some())?;

        // Other replicas can use the listening address only if it is a specific IP without TLS.
        let mut replica_address = settings.replica_address;
        if replica_address.is_none() && !local_addr.ip().is_unspecified() && tls.is_none() {
            replica_address = Some(local_addr.to_string());
        }
        let address = origin_guard.base_url().clone();
        let tunnels =
            TunnelRegistry::new(&address, settings.tunnel_domain.as_deref(), replica_address)?;
        origin_guard.allow_form_action(&tunnels.origin_pattern)?;

        let store =
            Store::open(&settings.database, settings.secret_key, PoolProfile::Server).await?;
        let store = store.with_models_dir(settings.models_dir);
        let password_link = auth::bootstrap(&store, &address).await?;
        let sign_in_link = password_link.map(|link| format!("{address}{}", link.path));
        relay::set_origin_pattern(&store, &tunnels.origin_pattern).await?;
        if settings.release_target.is_some() || settings.clears_release {
            release::set_target(&store, settings.release_target.as_ref()).await?;
        }
        let release_target = release::get_target(&store).await?;

        let signals = listen_for_signals()?;
        let app = Arc::new(App {
            store,
            origin_guard,
            tunnels,
            metrics: Metrics::default(),
            stop_signal: watch::Sender::new(false),
            owners_machine: settings.owners_machine,
            profile: settings.profile,
        });
        Ok(Self { address, sign_in_link, release_target, app, listener, tls, signals })
    }

    /// Serves requests until SIGINT or SIGTERM, and then lets the requests in progress finish.
    pub async fn run(self) -> Result<()> {
        let Self { app, listener, tls, signals, address, .. } = self;
        let serve_error =
            |error| Error::failed(format!("cannot serve: {error}")).with_source(error);
        tracing::info!(
            %address,
            listen = %listener.local_addr().map_err(serve_error)?,
            database = %app.store.database(),
            "listening",
        );
        let handle = Handle::new();
        // `http1_only` is not set, because it would disable connection upgrades.
        let mut server =
            axum_server::from_tcp(listener).map_err(serve_error)?.handle(handle.clone());
        server
            .http_builder()
            .http1()
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_READ_TIMEOUT);
        // The server does not offer HTTP/2. If a client uses it anyway, its requests are refused,
        // and these keep-alive settings close its connection when it stops responding.
        server
            .http_builder()
            .http2()
            .timer(TokioTimer::new())
            .keep_alive_interval(HEADER_READ_TIMEOUT / 2)
            .keep_alive_timeout(HEADER_READ_TIMEOUT / 2);
        let service = routes(&app).into_make_service_with_connect_info::<SocketAddr>();
        let tls_acceptor = tls
            .as_ref()
            .map(|tls| RustlsAcceptor::new(tls.config.clone()).acceptor(NoDelayAcceptor));

        let housekeeping = tokio::spawn(housekeeping::run_periodically(app.store.clone()));
        let signal_handler = tokio::spawn(handle_signals(signals, tls, app.clone(), handle));
        let result = match tls_acceptor {
            Some(acceptor) => server.acceptor(acceptor).serve(service).await,
            None => server.acceptor(NoDelayAcceptor).serve(service).await,
        };
        // The HTTP server does not wait for the connections that it has upgraded to streams.
        let streams_closed = tokio::time::timeout(DRAIN_TIMEOUT, app.stop_signal.closed());
        tokio::select! {
            _ = streams_closed => {}
            _ = signal_handler => {}
        }
        housekeeping.abort();
        let _ = tokio::time::timeout(STORE_CLOSE_TIMEOUT, app.store.close()).await;
        result.map_err(serve_error)
    }
}

impl ServerSettings {
    /// Fails if the server would use plain HTTP beyond this machine without `--allow-http`, or if
    /// it would use TLS behind a plain HTTP public URL.
    fn check_transport_security(&self) -> Result<()> {
        let clients_use_https = match &self.public_url {
            Some(public_url) => public_url.is_https(),
            None => self.tls.is_some(),
        };
        if self.tls.is_some() && !clients_use_https {
            let message = "the server would speak TLS, but its `--public-url` is plain HTTP";
            return Err(Error::usage(message).hint("start the public URL with https://"));
        }

        let has_insecure_url = self.public_url.as_ref().is_some_and(ServerAddress::is_insecure);
        let has_insecure_listener = !clients_use_https && !self.listen.ip().is_loopback();
        if (has_insecure_url || has_insecure_listener) && !self.allows_http {
            let message =
                "plain HTTP beyond this machine would let others read passwords, tokens and notes";
            return Err(Error::usage(message).hint(
                "give `--tls-cert` and `--tls-key`, or the https `--public-url` of a proxy; on a \
                 network that you trust, `--allow-http`",
            ));
        }
        Ok(())
    }
}

impl Tls {
    async fn load(files: TlsFiles) -> Result<Self> {
        let config = read_tls_config(&files).await?;
        Ok(Self { config, files })
    }

    /// Reads the files again. On failure, logs the error and keeps the current certificate.
    async fn reload(&self) {
        match read_tls_config(&self.files).await {
            Ok(new_config) => self.config.reload_from_config(new_config.get_inner()),
            Err(error) => {
                tracing::error!(error = error.message, "the old certificate stays in use");
            }
        }
    }
}

/// Reads a PEM certificate chain and its key into a configuration that offers only HTTP/1.1.
async fn read_tls_config((certificate, key): &TlsFiles) -> Result<RustlsConfig> {
    let loaded = RustlsConfig::from_pem_file(certificate, key).await.map_err(|error| {
        let message =
            format!("cannot use {} and {} for TLS: {error}", certificate.display(), key.display());
        Error::invalid(message).hint("give a PEM certificate chain and its PEM key")
    })?;
    let mut config = Arc::unwrap_or_clone(loaded.get_inner());
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(RustlsConfig::from_config(Arc::new(config)))
}

/// Returns a channel that receives every SIGHUP, SIGINT and SIGTERM that is sent to this process.
fn listen_for_signals() -> Result<mpsc::UnboundedReceiver<i32>> {
    let (sender, receiver) = mpsc::unbounded_channel();
    signals::spawn_handler(&[SIGHUP, SIGINT, SIGTERM], move |signal| {
        let _ = sender.send(signal);
    })?;
    Ok(receiver)
}

/// Reloads the TLS certificate on each SIGHUP, and starts a graceful shutdown on any other signal.
/// One more signal after that stops the server immediately.
async fn handle_signals(
    mut signals: mpsc::UnboundedReceiver<i32>,
    tls: Option<Tls>,
    app: Arc<App>,
    server_handle: Handle<SocketAddr>,
) {
    while signals.recv().await == Some(SIGHUP) {
        if let Some(tls) = &tls {
            tls.reload().await;
        }
    }
    tracing::info!("stopping");
    app.stop_signal.send_replace(true);
    // This ends the long polls, which would otherwise delay the shutdown.
    app.store.close_listeners();
    server_handle.graceful_shutdown(Some(DRAIN_TIMEOUT));
    signals.recv().await;
    server_handle.shutdown();
}

/// Listens on `address`, with a long backlog and with the open file limit raised to its maximum.
///
/// Both are needed for a fleet of workers, which hold two connections each and may all connect at
/// the same time.
fn bind(address: SocketAddr) -> std::io::Result<TcpListener> {
    process::raise_open_file_limit()?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(LISTEN_BACKLOG)?.into_std()
}

fn routes(app: &Arc<App>) -> Router {
    Router::new()
        .route(&format!("{OPS_PATH}{{*name}}"), post(api::handle_op))
        .route(STREAM_PATH, get(op_stream::accept))
        .route("/mcp", any(api::handle_mcp))
        .route("/metrics", get(monitoring::metrics))
        .route("/healthz", get(monitoring::health))
        .route("/readyz", get(monitoring::readiness))
        .route(device_flow::AUTHORIZATION_PATH, post(oauth::authorize))
        .route(device_flow::TOKEN_PATH, post(oauth::token))
        .route(&format!("{}{{id}}", tunnel::CONNECT_PATH), get(tunnels::accept))
        .merge(pages::routes())
        .layer(DefaultBodyLimit::max(MAX_FORM_BYTES))
        .layer(from_fn_with_state(app.clone(), request_middleware))
        .with_state(app.clone())
}

/// Proxies a request for a tunnel. Passes any other request through the origin guard, and records
/// it in the log and the metrics.
///
/// These steps share one layer, because each further layer would add a copy of the request and of
/// the layers inside it.
async fn request_middleware(app: AppState, request: Request, next: Next) -> Response {
    // This check comes first, so that no part of the app is served on a tunnel's origin.
    if let Some(subdomain) = app.tunnels.subdomain_for(&request) {
        return Box::pin(tunnels::proxy_request(&app, &subdomain, request)).await;
    }
    let timer = monitoring::RequestTimer::start(&request);
    let response = origin_guard::guard_request(&app, request, next).await;
    timer.record(&app.metrics, &response);
    response
}
