//! Keeps the session and the tunnels that a local MCP server has opened.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, Notify};

use crate::client::AppContext;
use crate::client::tunnel::TunnelHandle;
use crate::error::Result;
use crate::model::event::TurnOutcome;
use crate::model::session::{Lease, SessionKind};
use crate::session::Recorder;
use crate::sys::{self, signals};

/// The time for which shutdown waits for the session's last events to be uploaded.
const SHUTDOWN_FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// The state that a local MCP server keeps for as long as it runs.
#[derive(Default)]
pub struct LocalServerState {
    /// The session that this server opens itself, when a tool first needs one. It is not used if a
    /// `session::Runner` started the agent and gave it a session.
    session: Mutex<Option<Recorder>>,
    /// The tunnels that the agent has opened.
    pub tunnels: Mutex<Vec<TunnelHandle>>,
    /// Notified when a signal asks the server to stop, once the server has a session to end.
    pub stop_signal: Arc<Notify>,
}

impl LocalServerState {
    /// Returns the lease (the right to write events) on this server's session. Opens a session if
    /// there is none, or if the lease was lost, as happens when the session is removed.
    pub async fn lease(&self, app: &AppContext) -> Result<Lease> {
        let mut session = self.session.lock().await;
        if session.is_none() {
            // Some agents end an MCP server with a signal, and not by closing its stdin.
            let stop_signal = self.stop_signal.clone();
            signals::on_shutdown(move || stop_signal.notify_one())?;
        }
        let recorder = match session.clone() {
            Some(recorder) if !recorder.is_lease_lost() => recorder,
            Some(_) | None => open_launch_session(app)?,
        };
        let recorder = session.insert(recorder);
        recorder.wait_until_open().await?;
        Ok(recorder.lease().clone())
    }

    /// Closes the tunnels and ends the session's turn. Otherwise the session would appear to be
    /// running until its lease expires.
    pub async fn shutdown(&self) {
        for tunnel in self.tunnels.lock().await.drain(..) {
            tunnel.close().await;
        }
        if let Some(recorder) = self.session.lock().await.take() {
            let _ = recorder.finish_within(TurnOutcome::Completed, SHUTDOWN_FLUSH_TIMEOUT).await;
        }
    }
}

fn open_launch_session(app: &AppContext) -> Result<Recorder> {
    let folder_name = app.env.cwd()?.file_name().unwrap_or_default().to_string_lossy();
    let agent_name = app.client()?.caller.agent;
    let title = format!("{} in {folder_name}", agent_name.as_deref().unwrap_or("An agent"));
    Recorder::open(app, SessionKind::Launch, &title, sys::new_id()?)
}
