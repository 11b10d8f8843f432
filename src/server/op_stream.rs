//! Serves op streams: the WebSockets on which workers and readers send their frequent ops.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::WebSocketUpgrade;
use axum::extract::ws::{Message, WebSocket};
use axum::http::StatusCode;
use axum::response::Response;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::bearer::{self, Token};
use super::{App, AppState, error_response};
use crate::client::stream_frame::{
    Frame, MAX_JSON_BYTES, MAX_MESSAGE_BYTES, READ_BUFFER_BYTES, Status,
};
use crate::error::Result;
use crate::model::access::Principal;
use crate::ops::registry;

/// The time for which a check of the token holds. A revoked token works for at most this long.
const TOKEN_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The time for which a stream may be idle, or may take to accept a response.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// The number of ops in progress at which a stream is not read until one has ended.
const MAX_RUNNING_OPS: usize = 256;
/// The number of bytes that may wait for a client to read them. Without this limit, the answers to
/// its pings could fill the memory.
const MAX_UNSENT_BYTES: usize = 2 * MAX_MESSAGE_BYTES;

/// One client's stream.
struct Stream {
    app: Arc<App>,
    token: Token,
    principal: Principal,
    token_checked_at: Instant,
    running_ops: JoinSet<EndedOp>,
}

struct EndedOp {
    /// The id of its request.
    id: u64,
    name: &'static str,
    started_at: Instant,
    result: Result<Vec<u8>>,
}

/// Checks the token, and upgrades the connection to a stream.
pub async fn accept(app: AppState, token: Token, upgrade: WebSocketUpgrade) -> Result<Response> {
    let principal = bearer::authenticate(&app, &token).await?;
    let stream = Stream {
        app: app.0,
        token,
        principal,
        token_checked_at: Instant::now(),
        running_ops: JoinSet::new(),
    };
    let upgrade = upgrade
        .read_buffer_size(READ_BUFFER_BYTES)
        // This is the size at which a write is made. It has to be under the maximum.
        .write_buffer_size(0)
        .max_write_buffer_size(MAX_UNSENT_BYTES)
        .max_frame_size(MAX_MESSAGE_BYTES)
        .max_message_size(MAX_MESSAGE_BYTES);
    Ok(upgrade.on_upgrade(|socket| stream.serve(socket)))
}

impl Stream {
    /// Runs ops until the client leaves. When the server stops, it first answers those in progress.
    async fn serve(mut self, mut socket: WebSocket) {
        let mut stop_signal = self.app.stop_signal.subscribe();
        let mut stop_requested = pin!(async {
            let _ = stop_signal.wait_for(|is_stopping| *is_stopping).await;
        });
        let mut is_stopping = false;
        while !is_stopping || !self.running_ops.is_empty() {
            let can_read = !is_stopping && self.running_ops.len() < MAX_RUNNING_OPS;
            let response = tokio::select! {
                biased;
                Some(ended) = self.running_ops.join_next() => match ended {
                    Ok(op) => Some(self.finish_op(op).await),
                    Err(_) => None,
                },
                () = &mut stop_requested, if !is_stopping => {
                    is_stopping = true;
                    None
                }
                message = socket.recv(), if can_read => match message {
                    Some(Ok(Message::Binary(message))) => {
                        let Some(request) = Frame::decode(&message) else { break };
                        self.start_op(request).await
                    }
                    Some(Ok(_)) => None,
                    Some(Err(_)) | None => break,
                },
                () = sleep(IDLE_TIMEOUT), if self.running_ops.is_empty() => break,
            };
            if let Some(response) = response {
                let sent = timeout(IDLE_TIMEOUT, socket.send(response.into())).await;
                if !matches!(sent, Ok(Ok(()))) {
                    break;
                }
            }
        }
        // An op runs to its end, so that a transaction in it ends properly.
        self.running_ops.detach_all();
    }

    /// Starts the op that `request` names. Returns the response if the op cannot be started.
    async fn start_op(&mut self, request: Frame<'_>) -> Option<Vec<u8>> {
        let started_at = Instant::now();
        let id = request.id;
        let Some(handler) = registry::find(request.label).filter(|handler| handler.is_frequent)
        else {
            return Some(encode_response(id, Status::UseRequest, b""));
        };
        let op_future = self
            .check_token()
            .await
            .map(|()| (handler.run)(self.app.store.clone(), self.principal.clone(), request.json));
        self.running_ops.spawn(async move {
            let result = match op_future {
                Ok(op_future) => op_future.await,
                Err(error) => Err(error),
            };
            EndedOp { id, name: handler.name, started_at, result }
        });
        None
    }

    /// Counts an op that has ended, and returns its response.
    async fn finish_op(&mut self, EndedOp { id, name, started_at, result }: EndedOp) -> Vec<u8> {
        // A long poll may have outlasted its token.
        let result = self.check_token().await.and(result);
        let status_code =
            result.as_ref().map_or_else(error_response::status_code, |_| StatusCode::OK);
        self.app.metrics.record_streamed_op(name, status_code, started_at, &self.principal.user);
        match result {
            Ok(json) => encode_response(id, Status::Output, &json),
            Err(error) => {
                let json = serde_json::to_vec(&error).unwrap_or_default();
                encode_response(id, Status::Error, &json)
            }
        }
    }

    /// Looks the token up again if its last check is too old.
    async fn check_token(&mut self) -> Result<()> {
        if self.token_checked_at.elapsed() >= TOKEN_CHECK_INTERVAL {
            let checked_at = Instant::now();
            self.principal = Box::pin(bearer::authenticate(&self.app, &self.token)).await?;
            self.token_checked_at = checked_at;
        }
        Ok(())
    }
}

fn encode_response(id: u64, status: Status, json: &[u8]) -> Vec<u8> {
    if json.len() > MAX_JSON_BYTES {
        return Frame { id, label: Status::UseRequest.into(), json: b"" }.encode();
    }
    Frame { id, label: status.into(), json }.encode()
}
