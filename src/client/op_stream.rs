//! Sends frequent ops to a server over one WebSocket, which costs it far less than a request each.
//!
//! A stream is only a shortcut. If a proxy does not pass it on, or a message is too large for it, the
//! op goes as an ordinary request.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use reqwest::header::{CONNECTION, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION, UPGRADE};
use reqwest::{RequestBuilder, Upgraded};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until, timeout_at};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};

use super::stream_frame::{Frame, MAX_MESSAGE_BYTES, READ_BUFFER_BYTES, Status};

/// The time after which a stream with no op in progress is closed. It is under the server's own, and
/// under that of common proxies, so that no op is written to a stream that they are closing.
const IDLE_TIMEOUT: Duration = Duration::from_secs(20);

/// A handle to an open stream. The stream closes when its last handle is dropped.
#[derive(Debug, Clone)]
pub struct OpStream(mpsc::UnboundedSender<Call>);

/// The status and the JSON of a response, or the reason why none has come.
pub type Response = Result<(Status, Vec<u8>), StreamError>;

struct Call {
    op_name: &'static str,
    json: Vec<u8>,
    waiter: Waiter,
}

/// A caller who waits for a response.
struct Waiter {
    deadline: Instant,
    response: oneshot::Sender<Response>,
}

/// The reason why a stream has ended.
#[derive(Clone, Copy)]
pub enum StreamError {
    Closed,
    TimedOut,
}

impl OpStream {
    /// Sends `request` as a WebSocket's handshake, and starts the task that runs the stream. Returns
    /// `None` if the connection is not upgraded within `timeout`, whatever the reason.
    pub async fn open(request: RequestBuilder, timeout: Duration) -> Option<Self> {
        let request = request
            .header(CONNECTION, "Upgrade")
            .header(UPGRADE, "websocket")
            .header(SEC_WEBSOCKET_VERSION, "13")
            .header(SEC_WEBSOCKET_KEY, generate_key());
        let upgrade = async { request.send().await?.upgrade().await };
        let connection = tokio::time::timeout(timeout, upgrade).await.ok()?.ok()?;

        let config = WebSocketConfig::default()
            .read_buffer_size(READ_BUFFER_BYTES)
            .max_message_size(Some(MAX_MESSAGE_BYTES));
        let socket = WebSocketStream::from_raw_socket(connection, Role::Client, Some(config)).await;
        let (sender, calls) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            let mut waiters = HashMap::new();
            let cause = exchange_messages(socket, calls, &mut waiters).await;
            for waiter in waiters.into_values() {
                let _ = waiter.response.send(Err(cause));
            }
        });
        Some(Self(sender))
    }

    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    /// Sends an op. If no response comes within `timeout`, the whole stream is taken to be dead.
    pub async fn call(&self, op_name: &'static str, json: Vec<u8>, timeout: Duration) -> Response {
        let (response, receiver) = oneshot::channel();
        let waiter = Waiter { deadline: Instant::now() + timeout, response };
        let _ = self.0.send(Call { op_name, json, waiter });
        receiver.await.unwrap_or(Err(StreamError::Closed))
    }
}

/// Writes `calls` and delivers their responses until the stream ends. Returns why it has ended.
async fn exchange_messages(
    mut socket: WebSocketStream<Upgraded>,
    mut calls: mpsc::UnboundedReceiver<Call>,
    waiters: &mut HashMap<u64, Waiter>,
) -> StreamError {
    let mut last_id = 0;
    loop {
        let next_deadline = waiters.values().map(|waiter| waiter.deadline).min();
        let deadline = next_deadline.unwrap_or_else(|| Instant::now() + IDLE_TIMEOUT);
        tokio::select! {
            // A process that was suspended reads what has arrived before it looks at the clock.
            biased;
            message = socket.next() => match message {
                Some(Ok(Message::Binary(message))) => deliver(&message, waiters),
                Some(Ok(_)) => {}
                Some(Err(_)) | None => return StreamError::Closed,
            },
            call = calls.recv() => {
                let Some(Call { op_name, json, waiter }) = call else { return StreamError::Closed };
                last_id += 1;
                let message = Frame { id: last_id, label: op_name, json: &json }.encode();
                let send_deadline = waiter.deadline;
                waiters.insert(last_id, waiter);
                match timeout_at(send_deadline, socket.send(message.into())).await {
                    Ok(Ok(())) => {}
                    Ok(Err(_)) => return StreamError::Closed,
                    Err(_elapsed) => return StreamError::TimedOut,
                }
            }
            () = sleep_until(deadline) => return StreamError::TimedOut,
        }
    }
}

fn deliver(message: &[u8], waiters: &mut HashMap<u64, Waiter>) {
    if let Some(Frame { id, label, json }) = Frame::decode(message)
        && let Some(waiter) = waiters.remove(&id)
    {
        // A manager may talk to a server of a later release, which may have further statuses.
        let status = label.parse().unwrap_or(Status::UseRequest);
        let _ = waiter.response.send(Ok((status, json.to_vec())));
    }
}
