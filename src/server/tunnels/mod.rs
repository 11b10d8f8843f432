//! The server's end of tunnels, which give a local port on another machine a web address.
//!
//! The process that opens a tunnel (its "opener") connects to the server and stays connected. This
//! file accepts and holds those connections, and [`proxy`] sends visitors' requests through them.
//! The heartbeat in this file is the tunnel's: it tells the store that the opener is connected.

mod proxy;

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use axum::extract::{Path, Request};
use axum::http::StatusCode;
use axum::http::header::{AUTHORIZATION, CONNECTION, UPGRADE};
use axum::response::{IntoResponse, Response};
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::sync::{oneshot, watch};

pub use self::proxy::{ENTER_PATH, proxy_request};
use super::AppState;
use crate::client::tunnel::{COPY_BUFFER_BYTES, PING_INTERVAL, UPGRADE_PROTOCOL};
use crate::error::{Error, Result};
use crate::model::address::ServerAddress;
use crate::model::ids::TunnelId;
use crate::ops::tunnels::relay;
use crate::sys;

/// The capacity of the in-memory pipe between an opener's socket and the HTTP/2 client.
const PIPE_BYTES: usize = 4 * COPY_BUFFER_BYTES;
/// The HTTP/2 flow-control window of one stream.
const STREAM_WINDOW_BYTES: u32 = 1 << 20;
/// The HTTP/2 flow-control window of a whole connection. It is far larger than a stream's, so that
/// a few visitors who stop reading do not block the others.
const CONNECTION_WINDOW_BYTES: u32 = 64 << 20;

/// The handle for sending requests to an opener. It is `None` until the HTTP/2 handshake is done.
type OpenerClient = Option<SendRequest<String>>;

/// The server's settings for tunnels, and the openers' connections that this replica holds.
pub struct TunnelRegistry {
    /// A tunnel's origin, with `*` in place of its subdomain. It is empty if the server has no
    /// domain for tunnels.
    pub origin_pattern: String,
    /// The address at which other replicas of the server reach this one.
    replica: Option<String>,
    /// The client for each opener's connection, by the connection's id.
    connections: Mutex<HashMap<String, watch::Receiver<OpenerClient>>>,
}

impl TunnelRegistry {
    /// Creates a registry with no connections, for tunnels that are subdomains of `domain`.
    ///
    /// If `domain` is `None`, a server on a loopback address uses `localhost`, and any other server
    /// has no tunnels.
    pub fn new(
        server: &ServerAddress,
        domain: Option<&str>,
        replica: Option<String>,
    ) -> Result<Self> {
        let origin_pattern = match domain {
            Some(domain) => build_origin_pattern(server, domain.trim_start_matches("*."))?,
            None if server.is_loopback() => build_origin_pattern(server, "localhost")?,
            None => String::new(),
        };
        Ok(Self { origin_pattern, replica, connections: Mutex::default() })
    }

    /// Locks the map of connections.
    fn connections(&self) -> MutexGuard<'_, HashMap<String, watch::Receiver<OpenerClient>>> {
        self.connections.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Returns a pattern such as `https://*.tunnels.example.net`. It has the server's scheme, and also
/// the server's port unless `domain` includes one.
fn build_origin_pattern(server: &ServerAddress, domain: &str) -> Result<String> {
    let scheme = if server.is_https() { "https" } else { "http" };
    let port_suffix = match server.port() {
        Some(port) if !domain.contains(':') => format!(":{port}"),
        _ => String::new(),
    };
    // The domain is validated and normalized by parsing an address with the example subdomain `a`.
    let example: ServerAddress =
        format!("{scheme}://a.{domain}{port_suffix}").parse().map_err(|_| {
            Error::usage("`--tunnel-domain` is not a valid domain")
                .hint("write it as in tunnels.example.net")
        })?;
    Ok(example.to_string().replacen("://a.", "://*.", 1))
}

/// Accepts an opener's connection, and holds it in a background task until it ends.
///
/// The only credential that the opener needs is the tunnel's key, which it sends as a bearer token.
pub async fn accept(
    app: AppState,
    Path(tunnel_id): Path<String>,
    mut request: Request,
) -> Result<Response> {
    let upgrade = request.extensions_mut().remove::<OnUpgrade>().ok_or_else(|| {
        Error::invalid("the tunnel's connection was not upgraded")
            .hint("have the proxy before the server pass `Upgrade` requests on")
    })?;
    let tunnel_id: TunnelId = tunnel_id.parse()?;
    let key = bearer_token(&request).unwrap_or_default().to_owned();
    let connection_id = sys::new_id()?;
    let (client_tx, client_rx) = watch::channel(None);
    let (attach_result_tx, attach_result_rx) = oneshot::channel();

    tokio::spawn(async move {
        app.tunnels.connections().insert(connection_id.clone(), client_rx);
        let replica = app.tunnels.replica.as_deref();
        let attach_result =
            relay::attach(&app.store, &tunnel_id, &key, &connection_id, replica).await;
        let is_attached = attach_result.is_ok();
        let _ = attach_result_tx.send(attach_result);
        if is_attached {
            hold_connection(&app, tunnel_id, &connection_id, upgrade, client_tx).await;
        }
        app.tunnels.connections().remove(&connection_id);
    });

    let attach_result = attach_result_rx.await.map_err(|error| Error::failed(error.to_string()))?;
    attach_result?;
    let headers = [(CONNECTION, "upgrade"), (UPGRADE, UPGRADE_PROTOCOL)];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
}

fn bearer_token(request: &Request) -> Option<&str> {
    let header = request.headers().get(AUTHORIZATION)?;
    header.to_str().ok()?.strip_prefix("Bearer ")
}

/// Runs an opener's connection, and then marks the tunnel as disconnected. The connection is cut
/// when the tunnel expires, is closed or gets another connection, or when the server stops.
async fn hold_connection(
    app: &AppState,
    tunnel_id: TunnelId,
    connection_id: &str,
    upgrade: OnUpgrade,
    client_tx: watch::Sender<OpenerClient>,
) {
    // The heartbeat has a task of its own, so that it finishes its transaction even if the
    // connection ends first.
    let heartbeat = tokio::spawn({
        let store = app.store.clone();
        let connection_id = connection_id.to_owned();
        async move { relay::keep_alive_until_closed(&store, &tunnel_id, &connection_id).await }
    });
    tokio::select! {
        () = run_http2_client(upgrade, client_tx) => {}
        _ = heartbeat => {}
    }
    let _ = relay::detach(&app.store, connection_id).await;
}

/// Runs an HTTP/2 client over the opener's upgraded connection, until the connection ends or fails.
/// The client is published on `client_tx` once the handshake is done.
async fn run_http2_client(upgrade: OnUpgrade, client_tx: watch::Sender<OpenerClient>) {
    let Ok(upgraded) = upgrade.await else { return };
    // This future owns the socket, and hyper gets only one end of a pipe. Dropping the future
    // therefore closes the socket, which cuts every stream at once.
    let mut socket = TokioIo::new(upgraded);
    let (mut socket_end, hyper_end) = tokio::io::duplex(PIPE_BYTES);

    let mut builder = Builder::new(TokioExecutor::new());
    builder
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_INTERVAL)
        .keep_alive_while_idle(true)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES);
    let Ok((client, connection)) = builder.handshake(TokioIo::new(hyper_end)).await else { return };
    client_tx.send_replace(Some(client));

    let copy_bytes = tokio::io::copy_bidirectional_with_sizes(
        &mut socket,
        &mut socket_end,
        COPY_BUFFER_BYTES,
        COPY_BUFFER_BYTES,
    );
    tokio::select! {
        _ = connection => {}
        _ = copy_bytes => {}
    }
}
