//! The client's end of a tunnel, which makes one local port reachable through the server.
//!
//! The client connects to the server and upgrades the connection. The two then speak HTTP/2 with
//! their roles reversed: the server opens a stream for each visitor's connection, and the client
//! forwards each stream over a new connection to the local port.

use std::convert::Infallible;
use std::io;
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
use crate::model::ids::{LeaseKey, SessionId, TunnelId};
use crate::model::workspace::Caller;
use crate::ops::tunnels::{CloseTunnel, OpenTunnel, Tunnel, relay};
use crate::sys::{self, http};

/// The start of the URL path that the client connects to, which the tunnel's id completes.
pub const CONNECT_PATH: &str = "/api/tunnels/";
/// The value of the `Upgrade` header that turns a request into a tunnel connection.
pub const UPGRADE_PROTOCOL: &str = "cyborgy-tunnel";
/// The time for which a tunnel stays open if no other lifetime is requested.
pub const DEFAULT_LIFETIME: Duration = Duration::from_mins(15);
/// The time between the HTTP/2 pings that each end sends as the tunnel's heartbeat. It is also the
/// timeout for a ping's reply, and for connecting.
pub const PING_INTERVAL: Duration = Duration::from_secs(10);
/// The size of the buffer that is used to copy each direction of a stream.
pub const COPY_BUFFER_BYTES: usize = 64 << 10;
/// The time to wait for the backend to confirm that a tunnel is closed.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// The number of random bytes in a tunnel's key.
const KEY_BYTES: usize = 32;
const MAX_CONCURRENT_STREAMS: u32 = 1000;
/// The size of the HTTP/2 flow-control window that all streams share.
const CONNECTION_WINDOW_BYTES: u32 = 64 << 20;

/// An open tunnel. Dropping the handle stops the traffic.
pub struct TunnelHandle {
    /// The server's description of the tunnel.
    pub tunnel: Tunnel,
    /// The secret that proves that this process opened the tunnel.
    key: String,
    backend: Arc<Backend>,
    caller: Caller,
    /// The task that forwards the traffic, and finishes when the tunnel closes.
    forwarding_task: JoinHandle<()>,
}

impl TunnelHandle {
    /// Registers a tunnel to the local `port`, connects to the server and starts forwarding.
    ///
    /// `session` is the id of the session that the tunnel belongs to, together with the key of that
    /// session's lease if the caller holds it.
    pub async fn open(
        app: &AppContext,
        port: u16,
        lifetime: Duration,
        is_public: bool,
        session: Option<(SessionId, Option<LeaseKey>)>,
    ) -> Result<Self> {
        let client = app.client()?;
        let key = hex::encode(sys::random_bytes::<KEY_BYTES>()?);
        let open_tunnel = OpenTunnel {
            id: sys::new_id()?.parse()?,
            key: key.clone(),
            port,
            seconds: lifetime.as_secs(),
            is_public,
            session,
        };
        let (tunnel, last_server_address) = client.call(open_tunnel).await?;
        let server = match app.backend.server_address()? {
            Some(address) => address.clone(),
            // With a local store, use the server that most recently started on that store.
            None => last_server_address.parse()?,
        };

        let connector = TunnelConnector {
            client: http::client_for(&server)?,
            server,
            tunnel_id: tunnel.id.clone(),
            key: key.clone(),
        };
        let connection = match connector.connect().await {
            Ok(connection) => connection,
            Err(error) => {
                let _ = client.call(CloseTunnel { id: tunnel.id.into(), key: Some(key) }).await;
                if app.backend.remote().is_some() {
                    return Err(error);
                }
                let message =
                    format!("no server answers at {}: {}", connector.server, error.message);
                return Err(Error { message, source: error.source, ..relay::no_server_error() });
            }
        };
        // The server closes the tunnel when it expires. This timeout, which is slightly longer,
        // ends the forwarding if the server cannot be reached.
        let forwarding_task = tokio::spawn(async move {
            let _ = timeout(lifetime + PING_INTERVAL, connector.run(connection, port)).await;
        });
        Ok(Self {
            tunnel: Tunnel { is_connected: true, ..tunnel },
            key,
            backend: app.backend.clone(),
            caller: client.caller,
            forwarding_task,
        })
    }

    /// Waits until the tunnel expires or someone else closes it.
    pub async fn wait_closed(&mut self) {
        let _ = (&mut self.forwarding_task).await;
    }

    /// Returns whether the tunnel has expired or has been closed by someone else.
    pub fn is_closed(&self) -> bool {
        self.forwarding_task.is_finished()
    }

    /// Stops the traffic. Unlike dropping the handle, this also removes the tunnel from the list of
    /// open tunnels immediately.
    pub async fn close(self) {
        self.forwarding_task.abort();
        let close_tunnel =
            CloseTunnel { id: self.tunnel.id.to_string(), key: Some(self.key.clone()) };
        let _ = timeout(CLOSE_TIMEOUT, self.backend.call(&self.caller, close_tunnel)).await;
    }
}

impl Drop for TunnelHandle {
    fn drop(&mut self) {
        self.forwarding_task.abort();
    }
}

/// Everything that is needed to connect a registered tunnel to its server, and to reconnect it.
struct TunnelConnector {
    client: reqwest::Client,
    server: ServerAddress,
    tunnel_id: TunnelId,
    key: String,
}

impl TunnelConnector {
    /// Forwards traffic to `port`, and reconnects whenever the connection ends. Returns once the
    /// server says that the tunnel does not exist.
    async fn run(self, mut connection: Upgraded, port: u16) {
        loop {
            serve_streams(connection, port).await;
            let Some(new_connection) = self.reconnect().await else {
                return;
            };
            connection = new_connection;
        }
    }

    /// Retries with backoff until it is connected. Returns `None` if the tunnel does not exist.
    async fn reconnect(&self) -> Option<Upgraded> {
        let mut backoff = Backoff::default();
        loop {
            backoff.sleep().await;
            match self.connect().await {
                Ok(connection) => return Some(connection),
                Err(error) if error.kind == ErrorKind::NotFound => return None,
                Err(_) => {}
            }
        }
    }

    /// Connects to the server, and upgrades the connection to the tunnel protocol.
    async fn connect(&self) -> Result<Upgraded> {
        let request = self
            .client
            .get(format!("{}{CONNECT_PATH}{}", self.server, self.tunnel_id))
            .bearer_auth(&self.key)
            .header(CONNECTION, "upgrade")
            .header(UPGRADE, UPGRADE_PROTOCOL);
        let Ok(result) = timeout(PING_INTERVAL, request.send()).await else {
            return Err(Error::failed(format!("{} does not answer", self.server)));
        };
        let response = result.map_err(http::request_error)?;
        let status = response.status();
        if status == StatusCode::SWITCHING_PROTOCOLS {
            return response.upgrade().await.map_err(http::request_error);
        }
        match response.json::<Error>().await {
            Ok(server_error) => Err(server_error),
            Err(_) => Err(Error::failed(format!("{} answered {status}", self.server))),
        }
    }
}

/// Acts as the HTTP/2 server on `connection` until it ends, and forwards each stream to `port`.
async fn serve_streams(connection: Upgraded, port: u16) {
    let mut builder = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
    builder
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_INTERVAL)
        .max_concurrent_streams(MAX_CONCURRENT_STREAMS)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES);
    let service = hyper::service::service_fn(|request| accept_stream(request, port));
    let _ = builder.serve_connection(TokioIo::new(connection), service).await;
}

/// Connects a new stream to the local port, or responds with 502 if the port cannot be reached.
async fn accept_stream(
    request: Request<Incoming>,
    port: u16,
) -> Result<Response<String>, Infallible> {
    let mut response = Response::default();
    match connect_to_localhost(port).await {
        Ok(socket) => {
            tokio::spawn(forward_stream(request, socket));
        }
        Err(_) => *response.status_mut() = StatusCode::BAD_GATEWAY,
    }
    Ok(response)
}

async fn connect_to_localhost(port: u16) -> io::Result<TcpStream> {
    // Whether a development server on `localhost` listens on IPv4 or IPv6 depends on the machine.
    let addresses: [SocketAddr; 2] =
        [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()];
    let socket = TcpStream::connect(addresses.as_slice()).await?;
    socket.set_nodelay(true)?;
    Ok(socket)
}

/// Copies bytes between a stream and the local socket, until both directions end or one fails.
async fn forward_stream(request: Request<Incoming>, mut socket: TcpStream) {
    let Ok(upgraded) = hyper::upgrade::on(request).await else {
        return;
    };
    let mut stream = TokioIo::new(upgraded);
    let _ = tokio::io::copy_bidirectional_with_sizes(
        &mut stream,
        &mut socket,
        COPY_BUFFER_BYTES,
        COPY_BUFFER_BYTES,
    )
    .await;
}
