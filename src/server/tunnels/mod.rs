//! The server's end of tunnels. This file holds the openers' connections, and [`visit`] sends visitors down them.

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
use tokio::sync::watch;

pub use self::proxy::{ENTER_PATH, proxy_request};
use super::AppState;
use crate::backend::tunnel::{BUFFER_BYTES, PING_INTERVAL, UPGRADE_PROTOCOL};
use crate::error::{Error, Result};
use crate::model::address::ServerAddress;
use crate::ops::tunnels::relay;
use crate::sys;

pub struct TunnelRegistry {
    /// A tunnel's origin, with `*` for its subdomain. Empty if the server has no domain for them.
    pub origin_pattern: String,
    /// Where other replicas reach this one.
    replica: Option<String>,
    /// By the id of the connection. Each has its sender once the handshake is over.
    connections: Mutex<HashMap<String, watch::Receiver<Option<SendRequest<String>>>>>,
}

impl TunnelRegistry {
    /// A domain with no port has the server's.
    pub fn new(
        server: &ServerAddress,
        domain: Option<&str>,
        replica: Option<String>,
    ) -> Result<Self> {
        let (scheme, port) = (
            if server.is_https() { "https" } else { "http" },
            server.port().map(|port| format!(":{port}")).unwrap_or_default(),
        );
        let origins = match domain
            .map(|domain| domain.trim_start_matches("*."))
            .or(server.is_loopback().then_some("localhost"))
        {
            None => String::new(),
            Some(domain) => {
                let example = format!(
                    "{scheme}://a.{domain}{}",
                    if domain.contains(':') { "" } else { &port }
                )
                .parse::<ServerAddress>();
                let example = example.map_err(|_| {
                    Error::usage("`--tunnel-domain` is no domain")
                        .hint("write it as in tunnels.example.net")
                })?;
                example.to_string().replacen("://a.", "://*.", 1)
            }
        };
        Ok(Self { origin_pattern: origins, replica, connections: Mutex::default() })
    }

    fn connections(
        &self,
    ) -> MutexGuard<'_, HashMap<String, watch::Receiver<Option<SendRequest<String>>>>> {
        self.connections.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Takes an opener's connection. Its key is all that it needs.
pub async fn accept(
    app: AppState,
    Path(id): Path<String>,
    mut request: Request,
) -> Result<Response> {
    let upgrade = request.extensions_mut().remove::<OnUpgrade>().ok_or_else(|| {
        Error::invalid("the tunnel's connection was not upgraded")
            .hint("have the proxy before the server pass `Upgrade` requests on")
    })?;
    let key = request
        .headers()
        .get(AUTHORIZATION)
        .and_then(|key| key.to_str().ok()?.strip_prefix("Bearer "))
        .unwrap_or_default()
        .to_owned();
    let (connection, (ready, sender), (attached, is_attached)) =
        (sys::new_id()?, watch::channel(None), tokio::sync::oneshot::channel());
    tokio::spawn(async move {
        app.tunnels.connections().insert(connection.clone(), sender);
        let attaching =
            relay::attach(&app.store, &id, &key, &connection, app.tunnels.replica.as_deref()).await;
        let is_held = attaching.is_ok();
        let _ = attached.send(attaching);
        if is_held {
            let (store, held) = (app.store.clone(), connection.clone());
            // A task of its own, so that it ends its transaction whichever ends first.
            let holding =
                tokio::spawn(
                    async move { relay::keep_alive_until_closed(&store, &id, &held).await },
                );
            tokio::select! {
                _ = carry(upgrade, ready) => {}
                _ = holding => {}
            }
            let _ = relay::detach(&app.store, &connection).await;
        }
        app.tunnels.connections().remove(&connection);
    });
    is_attached.await.map_err(|error| Error::failed(error.to_string()))??;
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, UPGRADE_PROTOCOL)])
        .into_response())
}

/// The socket is ours and not the library's, so that dropping this future cuts every stream at once.
async fn carry(
    upgrade: OnUpgrade,
    ready: watch::Sender<Option<SendRequest<String>>>,
) -> Option<()> {
    let (mut socket, (mut ours, theirs)) =
        (TokioIo::new(upgrade.await.ok()?), tokio::io::duplex(4 * BUFFER_BYTES));
    let mut builder = Builder::new(TokioExecutor::new());
    builder
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_INTERVAL)
        .keep_alive_while_idle(true);
    // Far more than one stream's, so that a few visitors who do not read hold up no others.
    builder.initial_stream_window_size(1 << 20).initial_connection_window_size(64 << 20);
    let (sender, connection) = builder.handshake(TokioIo::new(theirs)).await.ok()?;
    ready.send_replace(Some(sender));
    tokio::select! {
        _ = connection => None,
        _ = tokio::io::copy_bidirectional_with_sizes(
            &mut socket,
            &mut ours,
            BUFFER_BYTES,
            BUFFER_BYTES,
        ) => None,
    }
}
