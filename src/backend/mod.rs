//! Runs operations for the commands, the wrappers and the MCP server: here, or on a server.

pub mod device_flow;
pub mod login;
pub mod openapi;
mod recorder;
mod remote;
mod retry;
pub mod tunnel;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::OnceCell;
use tracing::Instrument;

pub use self::recorder::EventRecorder;
pub use self::remote::{OPS_PATH, RemoteBackend};
pub use self::retry::{Backoff, retry};
use crate::error::{Error, Result};
use crate::model::access::Principal;
use crate::model::address::ServerAddress;
use crate::model::name::Name;
use crate::model::profile::Profile;
use crate::model::skill::SkillFiles;
use crate::model::workspace::Caller;
use crate::ops::skills;
use crate::ops::{self, Op};
pub use crate::store::{DatabaseLocation, SecretKey};
use crate::store::{PoolProfile, Store};
use crate::sys::caller;
use crate::sys::dirs::Dirs;
use crate::sys::env::{self, Env};
use crate::sys::git::Repository;

/// Where this process runs: all that a command or a tool call starts from.
#[derive(Debug, Clone)]
pub struct AppContext {
    pub env: Env,
    pub profile: Profile,
    pub dirs: Dirs,
    pub backend: Arc<Backend>,
    role: Option<Name>,
    /// The agent that we serve, where it is known better than from the environment.
    pub agent_name: Option<String>,
}

impl AppContext {
    pub fn new(env: Env, profile: Profile, role: Option<Name>) -> Result<Self> {
        let dirs = Dirs::resolve(&env, profile)?;
        let backend = match login::configured_server(&env, &dirs, profile) {
            Ok(None) => Backend::local(DatabaseLocation::Sqlite(dirs.store_path()), &env),
            Ok(Some(remote)) => Backend::Remote(remote),
            Err(error) => Backend::Misconfigured(error),
        };
        Ok(Self { backend: Arc::new(backend), env, profile, dirs, role, agent_name: None })
    }

    pub fn with_backend(&self, backend: Backend) -> Self {
        Self { backend: Arc::new(backend), ..self.clone() }
    }

    /// The same backend, for work in another folder and under this role.
    pub fn in_folder(&self, folder: &Path, role: Option<Name>) -> Self {
        Self { env: self.env.with_cwd(folder), role, ..self.clone() }
    }

    pub async fn call<O: Op>(&self, op: O) -> Result<O::Output> {
        self.client()?.call(op).await
    }

    pub fn client(&self) -> Result<BackendClient<'_>> {
        self.client_in(self.env.cwd()?)
    }

    /// Returns the workspace of `folder`, if that is in a Git repository.
    pub fn repository_workspace_id(&self, folder: &Path) -> Result<Option<String>> {
        let client = Repository::discover(folder).map(|_| self.client_in(folder)).transpose()?;
        Ok(client.map(|client| client.caller.workspace.id))
    }

    /// Looks for the workspace anew each time, as a repository may gain an origin while we run.
    pub fn client_in(&self, folder: &Path) -> Result<BackendClient<'_>> {
        let mut caller = caller::identify(&self.env, &self.dirs, folder, self.role.clone())?;
        caller.agent = self.agent_name.clone().or(caller.agent);
        Ok(BackendClient { backend: &self.backend, caller })
    }
}

#[derive(Debug)]
pub enum Backend {
    /// A store that this process opens, on first use.
    Local {
        database: DatabaseLocation,
        secret_key: SecretKey,
        store: OnceCell<Store>,
        principal: Principal,
    },
    Remote(RemoteBackend),
    /// The settings that choose one are wrong. Every call fails, and none goes elsewhere.
    Misconfigured(Error),
}

impl Backend {
    pub fn local(database: DatabaseLocation, env: &Env) -> Self {
        Self::Local {
            database,
            secret_key: SecretKey(env.var_string(env::SECRET_KEY)),
            store: OnceCell::new(),
            principal: Principal::local_owner(),
        }
    }

    /// A server's store, for one of its users.
    pub fn for_principal(store: &Store, principal: Principal) -> Self {
        Self::Local {
            database: store.database().clone(),
            secret_key: SecretKey::default(),
            store: OnceCell::new_with(Some(store.clone())),
            principal,
        }
    }

    pub async fn call<O: Op>(&self, caller: &Caller, op: O) -> Result<O::Output> {
        match self {
            Self::Local { database, secret_key, store, principal } => {
                let store = store
                    .get_or_try_init(|| {
                        Store::open(database, secret_key.clone(), PoolProfile::SingleCommand)
                    })
                    .await?;
                let span =
                    tracing::debug_span!("op", name = O::NAME, workspace = caller.workspace.id);
                ops::run(store, principal, caller, op).instrument(span).await
            }
            Self::Remote(remote) => remote.call(caller, &op).await,
            Self::Misconfigured(error) => Err(error.clone()),
        }
    }

    /// That of the server, if one is used.
    pub fn server_address(&self) -> Result<Option<&ServerAddress>> {
        match self {
            Self::Local { .. } => Ok(None),
            Self::Remote(remote) => Ok(Some(&remote.address)),
            Self::Misconfigured(error) => Err(error.clone()),
        }
    }

    pub fn remote(&self) -> Option<&RemoteBackend> {
        if let Self::Remote(remote) = self { Some(remote) } else { None }
    }

    pub async fn close(&self) {
        if let Self::Local { store, .. } = self
            && let Some(store) = store.get()
        {
            store.close().await;
        }
    }
}

/// A backend and a caller, for code that makes several calls as one caller.
#[derive(Debug, Clone)]
pub struct BackendClient<'a> {
    pub backend: &'a Backend,
    pub caller: Caller,
}

impl BackendClient<'_> {
    pub async fn call<O: Op>(&self, op: O) -> Result<O::Output> {
        self.backend.call(&self.caller, op).await
    }

    /// For a request that is safe to repeat: asks again while the store is away, for up to `patience`.
    pub async fn call_with_retry<O: Op + Clone + Sync>(
        &self,
        op: O,
        patience: Duration,
    ) -> Result<O::Output> {
        retry(patience, || self.call(op.clone())).await
    }

    /// A read that an agent's start waits for. If the server does not answer at once, this is what
    /// it answered last time, or `None`; and [`Remote::outage`] says why.
    pub async fn call_or_cached<O: Op>(&self, op: O) -> Result<Option<O::Output>> {
        match self.backend.remote() {
            Some(remote) => remote.call_or_cached(&self.caller, &op).await,
            None => self.call(op).await.map(Some),
        }
    }

    /// A version is a hash of the files, so a server is asked for each only once.
    pub async fn skill_files(&self, name: &Name, version: &str) -> Result<SkillFiles> {
        let read = Box::pin(skills::read_files(name, version, |op| self.call(op)));
        match self.backend.remote() {
            Some(remote) => remote.skill_files(name, version, read).await,
            None => read.await,
        }
    }
}
