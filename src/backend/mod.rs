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

pub use self::recorder::Recorder;
pub use self::remote::{OPS_PATH, Remote};
pub use self::retry::{Backoff, insist};
use crate::error::{Error, Result};
use crate::model::access::Principal;
use crate::model::address::Address;
use crate::model::name::Name;
use crate::model::profile::Profile;
use crate::model::skill::Files;
use crate::model::workspace::Caller;
use crate::ops::skills;
use crate::ops::{self, Op};
pub use crate::store::{Database, SecretKey};
use crate::store::{Load, Store};
use crate::sys::caller;
use crate::sys::dirs::Dirs;
use crate::sys::env::{self, Env};
use crate::sys::git::Repository;

/// Where this process runs: all that a command or a tool call starts from.
#[derive(Debug, Clone)]
pub struct Site {
    pub env: Env,
    pub profile: Profile,
    pub dirs: Dirs,
    pub backend: Arc<Backend>,
    role: Option<Name>,
    /// The agent that we serve, where it is known better than from the environment.
    pub agent: Option<String>,
}

impl Site {
    pub fn new(env: Env, profile: Profile, role: Option<Name>) -> Result<Self> {
        let dirs = Dirs::resolve(&env, profile)?;
        let backend = match login::chosen_server(&env, &dirs, profile) {
            Ok(None) => Backend::direct(Database::Sqlite(dirs.store()), &env),
            Ok(Some(remote)) => Backend::Remote(remote),
            Err(error) => Backend::Unusable(error),
        };
        Ok(Self { backend: Arc::new(backend), env, profile, dirs, role, agent: None })
    }

    pub fn with_backend(&self, backend: Backend) -> Self {
        Self { backend: Arc::new(backend), ..self.clone() }
    }

    /// The same backend, for work in another folder and under this role.
    pub fn in_folder(&self, folder: &Path, role: Option<Name>) -> Self {
        Self { env: self.env.in_folder(folder), role, ..self.clone() }
    }

    pub async fn call<O: Op>(&self, op: O) -> Result<O::Output> {
        self.client()?.call(op).await
    }

    pub fn client(&self) -> Result<Client<'_>> {
        self.client_in(self.env.cwd()?)
    }

    /// Returns the workspace of `folder`, if that is in a Git repository.
    pub fn repository_in(&self, folder: &Path) -> Result<Option<String>> {
        let client = Repository::around(folder).map(|_| self.client_in(folder)).transpose()?;
        Ok(client.map(|client| client.caller.workspace.id))
    }

    /// Looks for the workspace anew each time, as a repository may gain an origin while we run.
    pub fn client_in(&self, folder: &Path) -> Result<Client<'_>> {
        let mut caller = caller::identify(&self.env, &self.dirs, folder, self.role.clone())?;
        caller.agent = self.agent.clone().or(caller.agent);
        Ok(Client { backend: &self.backend, caller })
    }
}

#[derive(Debug)]
pub enum Backend {
    /// A store that this process opens, on first use.
    Local {
        database: Database,
        secret_key: SecretKey,
        store: OnceCell<Store>,
        principal: Principal,
    },
    Remote(Remote),
    /// The settings that choose one are wrong. Every call fails, and none goes elsewhere.
    Unusable(Error),
}

impl Backend {
    pub fn direct(database: Database, env: &Env) -> Self {
        Self::Local {
            database,
            secret_key: SecretKey(env.text(env::SECRET_KEY)),
            store: OnceCell::new(),
            principal: Principal::direct(),
        }
    }

    /// A server's store, for one of its users.
    pub fn serving(store: &Store, principal: Principal) -> Self {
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
                    .get_or_try_init(|| Store::open(database, secret_key.clone(), Load::OneCommand))
                    .await?;
                let span =
                    tracing::debug_span!("op", name = O::NAME, workspace = caller.workspace.id);
                ops::run(store, principal, caller, op).instrument(span).await
            }
            Self::Remote(remote) => remote.call(caller, &op).await,
            Self::Unusable(error) => Err(error.clone()),
        }
    }

    /// That of the server, if one is used.
    pub fn address(&self) -> Result<Option<&Address>> {
        match self {
            Self::Local { .. } => Ok(None),
            Self::Remote(remote) => Ok(Some(&remote.address)),
            Self::Unusable(error) => Err(error.clone()),
        }
    }

    pub fn remote(&self) -> Option<&Remote> {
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
pub struct Client<'a> {
    pub backend: &'a Backend,
    pub caller: Caller,
}

impl Client<'_> {
    pub async fn call<O: Op>(&self, op: O) -> Result<O::Output> {
        self.backend.call(&self.caller, op).await
    }

    /// For a request that is safe to repeat: asks again while the store is away, for up to `patience`.
    pub async fn insist<O: Op + Clone + Sync>(
        &self,
        op: O,
        patience: Duration,
    ) -> Result<O::Output> {
        insist(patience, || self.call(op.clone())).await
    }

    /// A read that an agent's start waits for. If the server does not answer at once, this is what
    /// it answered last time, or `None`; and [`Remote::outage`] says why.
    pub async fn call_for_launch<O: Op>(&self, op: O) -> Result<Option<O::Output>> {
        match self.backend.remote() {
            Some(remote) => remote.call_or_recall(&self.caller, &op).await,
            None => self.call(op).await.map(Some),
        }
    }

    /// A version is a hash of the files, so a server is asked for each only once.
    pub async fn skill_files(&self, name: &Name, version: &str) -> Result<Files> {
        let read = Box::pin(skills::read_files(name, version, |op| self.call(op)));
        match self.backend.remote() {
            Some(remote) => remote.skill_files(name, version, read).await,
            None => read.await,
        }
    }
}
