//! The opener's end of a tunnel.
//!
//! We connect outward and upgrade, and then speak HTTP/2 the other way round: the server opens a
//! stream for each visit, and we join each to a new connection to the one port.

use std::convert::Infallible;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::header::{CONNECTION, UPGRADE};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use reqwest::Upgraded;
use tokio::net::TcpStream;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::{AppContext, Backend, Backoff};
use crate::error::{Error, ErrorKind, Result};
use crate::model::address::ServerAddress;
use crate::model::workspace::Caller;
use crate::ops::tunnels::{CloseTunnel, OpenTunnel, Tunnel, relay};
use crate::sys::{self, http};

/// A tunnel's id follows it.
pub const CONNECT_PATH: &str = "/api/tunnels/";
pub const UPGRADE_PROTOCOL: &str = "cyborgy-tunnel";
pub const DEFAULT_LIFETIME: Duration = Duration::from_secs(15 * 60);
/// Each end pings the other this often, and gives it as long to answer.
pub const PING_INTERVAL: Duration = Duration::from_secs(10);
pub const BUFFER_BYTES: usize = 64 << 10;
const LAST_WORDS: Duration = Duration::from_secs(2);

/// It carries traffic for as long as this lives.
pub struct TunnelHandle {
    pub tunnel: Tunnel,
    key: String,
    backend: Arc<Backend>,
    caller: Caller,
    carrier: JoinHandle<()>,
}

impl TunnelHandle {
    pub async fn open(
        site: &AppContext,
        port: u16,
        lifetime: Duration,
        is_public: bool,
        session: Option<(String, Option<String>)>,
    ) -> Result<Self> {
        let (client, key) = (site.client()?, hex::encode(sys::random_bytes::<32>()?));
        let open = OpenTunnel {
            id: sys::new_id()?,
            key: key.clone(),
            port,
            seconds: lifetime.as_secs(),
            is_public,
            session,
        };
        let (tunnel, own_server) = client.call(open).await?;
        let server =
            site.backend.server_address()?.cloned().map_or_else(|| own_server.parse(), Ok)?;
        let line = Line {
            client: http::client_for(&server)?,
            server,
            id: tunnel.id.clone(),
            key: key.clone(),
        };
        let first = match line.connect().await {
            Ok(first) => first,
            Err(error) => {
                let _ = client.call(CloseTunnel { id: tunnel.id, key: Some(key) }).await;
                return Err(if site.backend.remote().is_some() {
                    error
                } else {
                    let message =
                        format!("no server answers at {}: {}", line.server, error.message);
                    Error { message, ..relay::no_server_error() }
                });
            }
        };
        // The server ends it. Our own limit is for when that cannot be reached.
        let carrier = tokio::spawn(async move {
            _ = timeout(lifetime + PING_INTERVAL, line.carry(first, port)).await
        });
        Ok(Self {
            tunnel: Tunnel { is_connected: true, ..tunnel },
            key,
            backend: site.backend.clone(),
            caller: client.caller,
            carrier,
        })
    }

    /// Waits until it has expired, or someone else has closed it.
    pub async fn wait_closed(&mut self) {
        let _ = (&mut self.carrier).await;
    }

    pub fn is_closed(&self) -> bool {
        self.carrier.is_finished()
    }

    /// Dropping it ends the traffic too. This also takes it off the list at once.
    pub async fn close(self) {
        self.carrier.abort();
        let close = CloseTunnel { id: self.tunnel.id.clone(), key: Some(self.key.clone()) };
        let _ = timeout(LAST_WORDS, self.backend.call(&self.caller, close)).await;
    }
}

impl Drop for TunnelHandle {
    fn drop(&mut self) {
        self.carrier.abort();
    }
}

struct Line {
    client: reqwest::Client,
    server: ServerAddress,
    id: String,
    key: String,
}

impl Line {
    async fn carry(self, mut connection: Upgraded, port: u16) {
        loop {
            let mut builder = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
            builder
                .timer(TokioTimer::new())
                .keep_alive_interval(PING_INTERVAL)
                .keep_alive_timeout(PING_INTERVAL)
                .max_concurrent_streams(1000);
            builder.initial_connection_window_size(64 << 20);
            let _ = builder
                .serve_connection(
                    TokioIo::new(connection),
                    hyper::service::service_fn(|visit| join(visit, port)),
                )
                .await;
            let mut backoff = Backoff::default();
            connection = loop {
                backoff.sleep().await;
                match self.connect().await {
                    Ok(connection) => break connection,
                    Err(error) if error.kind == ErrorKind::NotFound => return,
                    Err(_) => {}
                }
            };
        }
    }

    async fn connect(&self) -> Result<Upgraded> {
        let request = self
            .client
            .get(format!("{}{CONNECT_PATH}{}", self.server, self.id))
            .bearer_auth(&self.key);
        let answering = timeout(
            PING_INTERVAL,
            request.header(CONNECTION, "upgrade").header(UPGRADE, UPGRADE_PROTOCOL).send(),
        )
        .await;
        let answer = answering
            .map_err(|_| Error::failed(format!("{} does not answer", self.server)))?
            .map_err(http::request_error)?;
        match answer.status() {
            StatusCode::SWITCHING_PROTOCOLS => answer.upgrade().await.map_err(http::request_error),
            status => Err(answer
                .json()
                .await
                .unwrap_or_else(|_| Error::failed(format!("{} answered {status}", self.server)))),
        }
    }
}

async fn join(visit: Request<Incoming>, port: u16) -> Result<Response<String>, Infallible> {
    // Which of the two a dev server takes for `localhost` depends on the machine.
    let loopback: [SocketAddr; 2] =
        [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()];
    let mut answer = Response::default();
    match TcpStream::connect(&loopback[..])
        .await
        .and_then(|local| local.set_nodelay(true).map(|()| local))
    {
        Ok(mut local) => drop(tokio::spawn(async move {
            let mut stream = TokioIo::new(hyper::upgrade::on(visit).await.ok()?);
            tokio::io::copy_bidirectional_with_sizes(
                &mut stream,
                &mut local,
                BUFFER_BYTES,
                BUFFER_BYTES,
            )
            .await
            .ok()
        })),
        Err(_) => *answer.status_mut() = StatusCode::BAD_GATEWAY,
    }
    Ok(answer)
}
