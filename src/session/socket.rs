//! The Unix socket through which an agent's MCP server sends ops (requests to the store) to the
//! runner, which is the process that drives the agent.
//!
//! The runner runs each op on its own backend, but with no more than an agent's rights, and only in
//! the workspace and role that it has granted. The agent therefore needs neither the store nor a
//! login.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::client::runner_socket::{self, RawRequest};
use crate::client::{AppContext, Backend, Backoff};
use crate::error::{Error, ErrorKind, IoContext, Result};
use crate::history;
use crate::model::session::Lease;
use crate::model::workspace::{AgentScope, Caller, WorkspaceIdentity};
use crate::model::workspace_id::local_folder;
use crate::sys::git::Repository;
use crate::sys::process::ProcessId;
use crate::sys::{self, env, fs, unix_socket};

/// The listening socket of one agent. Dropping it closes and removes the socket.
pub struct AgentSocket {
    path: PathBuf,
    /// The caller that the agent's ops run as. While this is `None`, they are refused.
    granted_caller: watch::Sender<Option<Caller>>,
    accept_task: JoinHandle<()>,
}

impl AgentSocket {
    /// Creates a socket in a folder that only this user can open. It starts out refusing every op.
    pub fn listen(app: &AppContext) -> Result<Self> {
        let folder = app.dirs.cache.join("sockets");
        fs::create_private_dir(&folder)?;
        let process = ProcessId::current()?;
        // A process that was killed could not remove its sockets.
        for socket in fs::list_dir(&folder) {
            if !process.owner_may_be_alive(&socket) {
                let _ = fs::remove(&socket);
            }
        }

        let path = folder.join(format!("{process}.{:08x}", sys::random_u32()?));
        let listener = unix_socket::bind(&path).io_context("listen on", &path)?;
        let (granted_caller, receiver) = watch::channel(None);
        let accept_task =
            tokio::spawn(accept_connections(listener, Arc::new(app.clone()), receiver));
        Ok(Self { path, granted_caller, accept_task })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Lets the agent run ops in the workspace and role of `caller`, and in the session of `lease`.
    /// A lease is the runner's exclusive right to run that session's turn.
    pub fn grant_access(&self, caller: &Caller, lease: Option<&Lease>) {
        let agent_scope = Some(AgentScope { lease: lease.cloned() });
        self.granted_caller.send_replace(Some(Caller { agent_scope, ..caller.clone() }));
    }

    pub fn revoke_access(&self) {
        self.granted_caller.send_replace(None);
    }
}

impl Drop for AgentSocket {
    fn drop(&mut self) {
        self.accept_task.abort();
        let _ = std::fs::remove_file(&self.path);
    }
}

async fn accept_connections(
    listener: UnixListener,
    app: Arc<AppContext>,
    granted_caller: watch::Receiver<Option<Caller>>,
) {
    let mut backoff = Backoff::default();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // The usual cause is a temporary shortage of file descriptors.
            backoff.sleep().await;
            continue;
        };
        tokio::spawn(serve_connection(stream, app.clone(), granted_caller.clone()));
    }
}

async fn serve_connection(
    mut stream: UnixStream,
    app: Arc<AppContext>,
    granted_caller: watch::Receiver<Option<Caller>>,
) {
    let response = async {
        let mut request = runner_socket::read_request(&mut stream).await?;
        let granted = granted_caller.borrow().clone();
        check_server(&request, &app.backend)?;
        restrict_caller(&mut request, granted)?;
        if request.name == history::tool::REQUEST_NAME {
            let question = serde_json::from_str(request.op.get())?;
            let answer = history::tool::ask(&app, &request.caller, question).await?;
            return Ok(serde_json::to_vec(&answer)?);
        }
        app.backend.call_raw(request).await
    };
    let response = response.await;
    // The write fails if the agent has disconnected, and then no response is needed.
    let _ = runner_socket::write_response(&mut stream, response).await;
}

/// Fails if the request is for a different server than the runner's, and so for a different store.
fn check_server(request: &RawRequest, backend: &Backend) -> Result<()> {
    let own_server = backend.server_address()?.map(ToString::to_string);
    match &request.server {
        Some(server) if request.server != own_server => {
            let message = format!("an agent that Cyborgy runs cannot use another server, {server}");
            let hint = format!("set {} to a token for it", env::TOKEN);
            Err(Error::new(ErrorKind::Forbidden, message).hint(hint))
        }
        Some(_) | None => Ok(()),
    }
}

/// Replaces the caller in the agent's request with the `granted` one. Fails if no caller is
/// granted, or if the request asks for a different role or workspace.
fn restrict_caller(request: &mut RawRequest, granted: Option<Caller>) -> Result<()> {
    let Some(mut caller) = granted else {
        let message = "this agent has no turn running in which it may use Cyborgy";
        return Err(Error::new(ErrorKind::Forbidden, message).hint("try again during a turn"));
    };
    let claimed = &request.caller;
    if claimed.role.is_some() && claimed.role != caller.role {
        let message = "an agent cannot choose another role than the one that it was started with";
        return Err(Error::new(ErrorKind::Forbidden, message).hint("leave out `--role`"));
    }
    if !is_same_project(&claimed.workspace, &caller.workspace.id) {
        let message = format!(
            "this agent works in the workspace {}, and this is {}",
            caller.workspace.id, claimed.workspace.id
        );
        return Err(Error::new(ErrorKind::Forbidden, message).hint("run this in that project"));
    }
    caller.agent = claimed.agent.clone();
    caller.is_tool_call = claimed.is_tool_call;
    // The agent may run a pipeline of its own, whose agents then act in that pipeline's session.
    // It is safe to accept the agent's lease, because the store checks the lease's secret key.
    if claimed.agent_scope.as_ref().is_some_and(|scope| scope.lease.is_some()) {
        caller.agent_scope = claimed.agent_scope.clone();
    }
    request.caller = caller;
    Ok(())
}

/// Returns whether a command in the workspace `claimed` runs in the project of `granted_id`.
fn is_same_project(claimed: &WorkspaceIdentity, granted_id: &str) -> bool {
    // The workspace id changes if the agent adds a Git `origin` to the project. The agent's calls
    // then continue under the id that the turn began with.
    let former_ids = claimed.previous_ids.iter().chain(&claimed.auto_merge_ids);
    if former_ids.chain([&claimed.id]).any(|id| id == granted_id) {
        return true;
    }
    // Outside Git, each subfolder has an id of its own, but it is part of the agent's project.
    let Some(folder) = local_folder(&claimed.id).map(Path::new) else { return false };
    let Some(project) = local_folder(granted_id).map(Path::new) else { return false };
    folder == project || (folder.starts_with(project) && Repository::discover(folder).is_none())
}
