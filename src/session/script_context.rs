//! Prepares the sandbox around a script that runs unattended, such as a pipeline's check.

use super::agent::context_for_agent;
use super::recorder::Recorder;
use super::socket::AgentSocket;
use crate::client::AppContext;
use crate::error::Result;
use crate::sandbox::{Sandbox, ScratchDir};
use crate::sys::env::Env;

/// The environment of one script, with what that needs while the script runs.
pub struct ScriptContext {
    pub env: Env,
    /// The socket through which the script's `cyborgy` commands reach the store, which is hidden.
    _socket: Option<AgentSocket>,
    _scratch_dir: Option<ScratchDir>,
}

impl ScriptContext {
    /// Returns the context for a script in `sandbox`. If the sandbox is enforced, the script has the
    /// rights of an agent in the session of `recorder`, and otherwise those of the user.
    pub async fn new(app: &AppContext, sandbox: &Sandbox, recorder: &Recorder) -> Result<Self> {
        if !sandbox.is_enforced() {
            return Ok(Self { env: app.env.clone(), _socket: None, _scratch_dir: None });
        }
        // If the session cannot be opened, each of the script's commands reports its own error.
        let _ = recorder.wait_until_open().await;
        let lease = Some(recorder.lease());
        let socket = AgentSocket::listen(app)?;
        socket.grant_access(&app.client()?.caller, lease);
        let mut env = context_for_agent(app, &socket, lease).env;
        let agent = None;
        let scratch_dir = sandbox.confine(&mut env, agent)?;
        Ok(Self { env, _socket: Some(socket), _scratch_dir: scratch_dir })
    }
}
