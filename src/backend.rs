//! Runs operations for the commands, the wrappers and the MCP server.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::sync::OnceCell;
use tracing::Instrument;

use crate::error::Result;
use crate::model::name::Name;
use crate::model::profile::Profile;
use crate::model::workspace::Caller;
use crate::ops::{self, Op};
use crate::store::Store;
use crate::sys::caller;
use crate::sys::dirs::Dirs;
use crate::sys::env::Env;

/// The one user of an embedded store. It is not the login name, which differs between containers
/// that share a home.
const LOCAL_USER: &str = "owner";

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
    /// Touches no file.
    pub fn new(env: Env, profile: Profile, role: Option<Name>) -> Result<Self> {
        let dirs = Dirs::resolve(&env, profile)?;
        Ok(Self { backend: Arc::new(Backend::new(&dirs)), env, profile, dirs, role, agent: None })
    }

    pub async fn call<O: Op>(&self, op: O) -> Result<O::Output> {
        self.client()?.call(op).await
    }

    pub fn client(&self) -> Result<Client<'_>> {
        self.client_in(self.env.cwd()?)
    }

    /// Looks for the workspace anew each time, as a repository may gain an origin while we run.
    pub fn client_in(&self, folder: &Path) -> Result<Client<'_>> {
        let mut caller = caller::identify(&self.env, &self.dirs, folder, self.role.clone())?;
        caller.agent = self.agent.clone().or(caller.agent);
        Ok(Client { backend: &self.backend, caller })
    }
}

/// The embedded store, opened on first use.
#[derive(Debug)]
pub struct Backend {
    path: PathBuf,
    store: OnceCell<Store>,
}

impl Backend {
    pub fn new(dirs: &Dirs) -> Self {
        Self { path: dirs.store(), store: OnceCell::new() }
    }

    pub async fn call<O: Op>(&self, caller: &Caller, op: O) -> Result<O::Output> {
        let store = self.store.get_or_try_init(|| Store::open(&self.path)).await?;
        let span = tracing::debug_span!("op", name = O::NAME, workspace = caller.workspace.id);
        ops::run(store, LOCAL_USER, caller, op).instrument(span).await
    }

    pub async fn close(&self) {
        if let Some(store) = self.store.get() {
            store.close().await;
        }
    }
}

/// A backend and a caller, for code that makes several calls as one caller.
#[derive(Debug, Clone)]
pub struct Client<'a> {
    backend: &'a Backend,
    pub caller: Caller,
}

impl Client<'_> {
    pub async fn call<O: Op>(&self, op: O) -> Result<O::Output> {
        self.backend.call(&self.caller, op).await
    }
}
