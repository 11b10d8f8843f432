//! Runs operations (ops), which are typed requests to the store, locally or on a server.
//!
//! The callers are the commands, the wrappers (`cyborgy AGENT`) and the MCP server. A runner is the
//! process that drives a session's agent, and it forwards the ops of that agent's subprocesses.

pub mod credential;
pub mod device_flow;
pub mod dump;
pub mod login;
pub mod model_files;
pub mod note_import;
mod op_stream;
pub mod openapi;
mod remote;
mod retry;
pub mod runner_socket;
pub mod sendable_file;
pub mod stream_frame;
pub mod tunnel;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::OnceCell;
use tracing::Instrument;

pub use self::remote::{CERTIFICATE_HINT, OPS_PATH, RemoteBackend};
pub use self::retry::{Backoff, retry};
use self::runner_socket::{RawRequest, RunnerBackend};
use crate::error::{Error, Result};
use crate::model::access::Principal;
use crate::model::address::ServerAddress;
use crate::model::name::Name;
use crate::model::profile::Profile;
use crate::model::session::Lease;
use crate::model::skill::SkillFiles;
use crate::model::workspace::Caller;
use crate::ops::registry::{self, OpRequest};
use crate::ops::{self, Op, skills};
pub use crate::store::{DatabaseLocation, LeaseLock, STORE_FORMAT, SecretKey};
use crate::store::{PoolProfile, Store};
use crate::sys::caller;
use crate::sys::dirs::Dirs;
use crate::sys::env::{self, Env};
use crate::sys::git::Repository;

/// The environment, folders and backend that every command and every tool call starts from.
#[derive(Debug, Clone)]
pub struct AppContext {
    /// The environment variables and the working directory.
    pub env: Env,
    /// The profile that this process runs under.
    pub profile: Profile,
    /// The folders in which that profile keeps its files.
    pub dirs: Dirs,
    /// The backend that runs operations.
    pub backend: Arc<Backend>,
    /// The role that was explicitly chosen for calls, if any.
    pub role: Option<Name>,
    /// The name of the agent that this process serves. If it is set, it overrides the name that is
    /// detected from the environment.
    pub agent_name: Option<String>,
}

impl AppContext {
    pub fn is_run_by_agent(&self) -> bool {
        self.env.var(env::AGENT).is_some()
    }

    /// Fails if an agent has run this command. `action` completes "an agent cannot …".
    pub fn refuse_agent(&self, action: &str) -> Result<()> {
        if self.is_run_by_agent() {
            let error = Error::usage(format!("an agent cannot {action}"));
            return Err(error.hint("ask the user to run this"));
        }
        Ok(())
    }

    /// Resolves the profile's folders and chooses the backend, without connecting to it.
    ///
    /// Invalid server settings do not fail here. They are reported when the backend is used.
    pub fn new(env: Env, profile: Profile, role: Option<Name>) -> Result<Self> {
        let dirs = Dirs::resolve(&env, profile)?;
        let backend = match (login::configured_server(&env, &dirs, profile), runner_backend(&env)) {
            // The sandbox hides the store and the login.
            (_, Some(runner)) if env.var(env::SANDBOX).is_some() => Backend::Runner(runner),
            (Ok(None), _) => {
                Backend::local(DatabaseLocation::Sqlite(dirs.store_path()), &env, &dirs)
            }
            (Ok(Some(_)), Some(runner)) => Backend::Runner(runner),
            (Ok(Some(remote)), None) => Backend::Remote(remote),
            (Err(error), _) => Backend::Misconfigured(error),
        };
        Ok(Self { backend: Arc::new(backend), env, profile, dirs, role, agent_name: None })
    }

    /// Returns a context that sends its ops to the runner of this process's agent, if any.
    ///
    /// This matters only with the embedded store and outside the sandbox, where the MCP server and
    /// `apis call` use it and other commands open the store directly. Otherwise [`Self::new`] has
    /// already chosen the runner. It is also used if the settings have become invalid since.
    pub fn through_runner(&self) -> Self {
        match (&*self.backend, runner_backend(&self.env)) {
            (Backend::Local { .. } | Backend::Misconfigured(_), Some(runner)) => {
                self.with_backend(Backend::Runner(runner))
            }
            _ => self.clone(),
        }
    }

    /// Returns a client like that of [`Self::client`], but one that can be moved into a task.
    pub fn shared_client(&self) -> Result<SharedClient> {
        Ok(SharedClient { backend: self.backend.clone(), caller: self.client()?.caller })
    }

    /// Returns a copy of this context that uses another backend.
    pub fn with_backend(&self, backend: Backend) -> Self {
        Self { backend: Arc::new(backend), ..self.clone() }
    }

    /// Returns a context that shares this one's backend, but works in `folder` and under `role`.
    pub fn in_folder(&self, folder: &Path, role: Option<Name>) -> Self {
        Self { env: self.env.with_cwd(folder), role, ..self.clone() }
    }

    /// Runs one operation in the workspace of the working directory.
    pub async fn call<O: Op>(&self, op: O) -> Result<O::Output> {
        self.client()?.call(op).await
    }

    /// Returns a client for the workspace of the working directory.
    pub fn client(&self) -> Result<BackendClient<'_>> {
        self.client_in(self.env.cwd()?)
    }

    /// Returns the workspace id of `folder`, or `None` if the folder is not in a Git repository.
    pub fn repository_workspace_id(&self, folder: &Path) -> Result<Option<String>> {
        if Repository::discover(folder).is_none() {
            return Ok(None);
        }
        let client = self.client_in(folder)?;
        Ok(Some(client.caller.workspace.id))
    }

    /// Returns a client for the workspace of `folder`.
    ///
    /// The workspace is not cached, because a repository may gain an `origin` remote while this
    /// process runs.
    pub fn client_in(&self, folder: &Path) -> Result<BackendClient<'_>> {
        let mut caller = caller::identify(&self.env, &self.dirs, folder, self.role.clone())?;
        if let Some(agent_name) = &self.agent_name {
            caller.agent = Some(agent_name.clone());
        }
        Ok(BackendClient { backend: &self.backend, caller })
    }
}

/// Returns the backend for the runner's socket, if the environment names one. Returns `None` if
/// the environment also has a token. A runner never passes its own token on, so that token was set
/// deliberately and takes precedence.
fn runner_backend(env: &Env) -> Option<RunnerBackend> {
    if env.var_string(env::TOKEN).is_some() {
        return None;
    }
    let socket_path = env.var_path(env::SOCKET)?;
    // A runner puts its server's address in the environment. The config may have changed since.
    let server_address = login::address_from_env(env).ok()?;
    Some(RunnerBackend { socket_path, server_address })
}

/// The place where operations run.
#[derive(Debug)]
pub enum Backend {
    /// A store that this process accesses directly.
    Local {
        /// The database that holds the store.
        database: DatabaseLocation,
        /// The key that the store is opened with, which encrypts its secrets.
        secret_key: SecretKey,
        /// The folder of the sentence model that the store searches with.
        models_dir: PathBuf,
        /// The store, which is opened on first use.
        store: OnceCell<Store>,
        /// The identity whose rights the operations run with.
        principal: Principal,
    },
    /// A server that is reached over HTTP.
    Remote(RemoteBackend),
    /// The session runner that started this process's agent. It forwards ops to its own backend.
    Runner(RunnerBackend),
    /// No backend, because the settings that choose one are invalid. Every call fails with this
    /// error, instead of falling back to another store.
    Misconfigured(Error),
}

impl Backend {
    /// Creates a backend that opens `database` on first use, and acts as its local owner.
    pub fn local(database: DatabaseLocation, env: &Env, dirs: &Dirs) -> Self {
        Self::Local {
            database,
            models_dir: dirs.models_dir(),
            secret_key: SecretKey(env.var_string(env::SECRET_KEY)),
            store: OnceCell::new(),
            principal: Principal::local_owner(),
        }
    }

    /// Creates a backend on a server's open store, which acts for one of the server's users.
    pub fn for_principal(store: &Store, principal: Principal) -> Self {
        Self::Local {
            database: store.database().clone(),
            secret_key: SecretKey::default(),
            models_dir: PathBuf::new(),
            store: OnceCell::new_with(Some(store.clone())),
            principal,
        }
    }

    /// Runs one operation on behalf of `caller`.
    pub async fn call<O: Op>(&self, caller: &Caller, op: O) -> Result<O::Output> {
        match self {
            Self::Local { database, secret_key, models_dir, store, principal } => {
                let store = open_once(store, database, secret_key, models_dir).await?;
                let span =
                    tracing::debug_span!("op", name = O::NAME, workspace = caller.workspace.id);
                ops::run(store, principal, caller, op).instrument(span).await
            }
            Self::Remote(remote) => remote.call(caller, &op).await,
            Self::Runner(runner) => runner.call(caller, op).await,
            Self::Misconfigured(error) => Err(error.clone()),
        }
    }

    /// Runs an operation that is given as JSON, and returns the JSON of its output.
    pub async fn call_raw(&self, request: RawRequest) -> Result<Vec<u8>> {
        let body = || serde_json::to_vec(&OpRequest { caller: &request.caller, op: &request.op });
        // The name becomes part of a URL, so only the names of known operations are accepted.
        let Some(handler) = registry::find(&request.name) else {
            let message = format!("there is no operation `{}`", request.name);
            return Err(Error::not_found(message).hint("use the same release throughout"));
        };
        match self {
            Self::Local { database, secret_key, models_dir, store, principal } => {
                let store = open_once(store, database, secret_key, models_dir).await?;
                (handler.run)(store.clone(), principal.clone(), &body()?).await
            }
            Self::Remote(remote) => remote.post_json(handler.name, body()?, request.max_wait).await,
            Self::Runner(runner) => runner.call_raw(&request).await,
            Self::Misconfigured(error) => Err(error.clone()),
        }
    }

    /// Tries to deliver the notifications that are due, if the backend is a local store that is open.
    /// Such a store may have no worker or server to do that.
    pub async fn deliver_notifications(&self) -> Result<()> {
        if let Self::Local { store, .. } = self
            && let Some(store) = store.get()
        {
            ops::notify::outbox::deliver_due(store).await?;
        }
        Ok(())
    }

    /// Starts periodic housekeeping if the backend is a local store that is already open. A server
    /// does the housekeeping of its own store.
    pub fn spawn_housekeeping(&self) {
        if let Self::Local { store, .. } = self
            && let Some(store) = store.get()
        {
            tokio::spawn(ops::housekeeping::run_periodically(store.clone()));
        }
    }

    /// Takes a lock that tells an embedded store that the holder of `lease` (the process that runs
    /// the turn) is alive. Returns `None` for any other backend.
    pub fn lock_lease(&self, lease: &Lease) -> Option<LeaseLock> {
        let Self::Local { database, .. } = self else { return None };
        database.lock_lease(&lease.key)
    }

    /// Returns the server's address, or `None` for a local store. Fails on invalid settings.
    pub fn server_address(&self) -> Result<Option<&ServerAddress>> {
        match self {
            Self::Local { .. } => Ok(None),
            Self::Remote(remote) => Ok(Some(&remote.address)),
            Self::Runner(runner) => Ok(runner.server_address.as_ref()),
            Self::Misconfigured(error) => Err(error.clone()),
        }
    }

    /// Returns the HTTP client, if this backend connects directly to a server.
    pub fn remote(&self) -> Option<&RemoteBackend> {
        match self {
            Self::Remote(remote) => Some(remote),
            Self::Local { .. } | Self::Runner(_) | Self::Misconfigured(_) => None,
        }
    }

    /// Closes the local store, if one has been opened.
    pub async fn close(&self) {
        if let Self::Local { store, .. } = self
            && let Some(store) = store.get()
        {
            store.close().await;
        }
    }
}

/// Returns the store in `cell`, and opens it if this is its first use.
async fn open_once<'a>(
    cell: &'a OnceCell<Store>,
    database: &DatabaseLocation,
    secret_key: &SecretKey,
    models_dir: &Path,
) -> Result<&'a Store> {
    let open = async || {
        let store = Store::open(database, secret_key.clone(), PoolProfile::SingleCommand).await?;
        Ok(store.with_models_dir(models_dir.to_owned()))
    };
    cell.get_or_try_init(open).await
}

/// A [`BackendClient`] that shares ownership of its backend, so that a task can keep it.
#[derive(Debug, Clone)]
pub struct SharedClient {
    pub backend: Arc<Backend>,
    pub caller: Caller,
}

impl SharedClient {
    pub fn as_client(&self) -> BackendClient<'_> {
        BackendClient { backend: &self.backend, caller: self.caller.clone() }
    }
}

/// A backend paired with a caller, for code that makes several calls as the same caller.
#[derive(Debug, Clone)]
pub struct BackendClient<'a> {
    /// The backend that runs the operations.
    pub backend: &'a Backend,
    /// The workspace, role and agent that the calls are made for.
    pub caller: Caller,
}

impl BackendClient<'_> {
    /// Runs one operation.
    pub async fn call<O: Op>(&self, op: O) -> Result<O::Output> {
        self.backend.call(&self.caller, op).await
    }

    /// Runs an operation, and caches a server's response for [`Self::call_or_cached`].
    pub async fn call_and_cache<O: Op>(&self, op: O) -> Result<O::Output> {
        match self.backend.remote() {
            Some(remote) => remote.call_and_cache(&self.caller, &op).await,
            None => self.call(op).await,
        }
    }

    /// Runs an operation, and retries it for up to `timeout` while the store is unavailable. The
    /// operation must be safe to repeat.
    pub async fn call_with_retry<O: Op + Clone + Sync>(
        &self,
        op: O,
        timeout: Duration,
    ) -> Result<O::Output> {
        retry(timeout, || self.call(op.clone())).await
    }

    /// Runs a read-only operation that an agent's launch is waiting for.
    ///
    /// If the server does not respond promptly, this returns its cached response to the same
    /// operation, or `None` if there is none. [`RemoteBackend::recent_outage`] then says why.
    pub async fn call_or_cached<O: Op>(&self, op: O) -> Result<Option<O::Output>> {
        if let Some(remote) = self.backend.remote() {
            return remote.call_or_cached(&self.caller, &op).await;
        }
        let output = self.call(op).await?;
        Ok(Some(output))
    }

    /// Returns the files of one version of a skill.
    ///
    /// A version is a hash of the files and so never changes. A server's copy is therefore
    /// downloaded only once, and then read from the cache.
    pub async fn skill_files(&self, name: &Name, version: &str) -> Result<SkillFiles> {
        let read_files = Box::pin(skills::read_files(name, version, |op| self.call(op)));
        match self.backend.remote() {
            Some(remote) => remote.skill_files(name, version, read_files).await,
            None => read_files.await,
        }
    }
}
