//! The process environment, read once and passed down.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::model::mask::{self, Secrets};

/// Names a workspace outright.
pub const WORKSPACE: &str = "CYBORGY_WORKSPACE";
/// The role of this launch. Wrappers set it for the MCP server.
pub const ROLE: &str = "CYBORGY_ROLE";
/// The agent on whose behalf we run. Wrappers set it.
pub const AGENT: &str = "CYBORGY_AGENT";
/// The session whose turn an agent runs. A worker sets it.
pub const SESSION: &str = "CYBORGY_SESSION";
/// How many wrappers have run on the way to this process.
pub const WRAPPER_DEPTH: &str = "CYBORGY_DEPTH";
pub const CYBORGY_HOME: &str = "CYBORGY_HOME";
pub const CYBORGY_DATA_HOME: &str = "CYBORGY_DATA_HOME";
pub const CYBORGY_CACHE_HOME: &str = "CYBORGY_CACHE_HOME";
/// These choose a server.
pub const API_URL: &str = "CYBORGY_API_URL";
pub const TOKEN: &str = "CYBORGY_TOKEN";
pub const ALLOW_HTTP: &str = "CYBORGY_ALLOW_HTTP";
/// The store that `serve` serves. Unlike an option, it keeps a password out of argv.
pub const DATABASE_URL: &str = "CYBORGY_DATABASE_URL";
/// What the credentials of APIs are sealed under, in place of a file.
pub const SECRET_KEY: &str = "CYBORGY_SECRET_KEY";
/// A wrapper sets it if it could not wait for the server, so that the MCP server catches up.
pub const STALE_CACHE: &str = "CYBORGY_STALE";
/// The file with the MCP server's instructions, for an agent that cannot be given a prompt otherwise.
pub const INSTRUCTIONS_FILE: &str = "CYBORGY_INSTRUCTIONS_FILE";
/// The SHA-256 that this program has to have.
pub const PIN_SHA256: &str = "CYBORGY_PIN_SHA256";
/// The key of cybervisor's verifier, which no agent or script of a pipeline gets.
pub const VERIFIER_KEY: &str = "CYBERVISOR_LLM_API_KEY";

pub const ARCHITECTURE: &str = std::env::consts::ARCH;

#[derive(Debug, Clone)]
pub struct Env {
    vars: BTreeMap<OsString, OsString>,
    cwd: Option<PathBuf>,
    user_home: Option<PathBuf>,
    executable: Option<PathBuf>,
    /// Secrets that no variable holds, each with the name to show for it.
    hidden: Vec<(&'static str, String)>,
}

impl Env {
    pub fn capture() -> Self {
        Self {
            vars: std::env::vars_os().collect(),
            cwd: std::env::current_dir().ok(),
            user_home: std::env::home_dir(),
            executable: std::env::current_exe().ok(),
            hidden: Vec::new(),
        }
    }

    /// A variable's value. An empty one counts as unset.
    pub fn var(&self, name: &str) -> Option<&OsStr> {
        self.vars.get(OsStr::new(name)).map(OsString::as_os_str).filter(|value| !value.is_empty())
    }

    pub fn var_string(&self, name: &str) -> Option<String> {
        self.var(name).map(|value| value.to_string_lossy().into_owned())
    }

    /// A variable that names a file or folder, made absolute.
    pub fn var_path(&self, name: &str) -> Option<PathBuf> {
        Some(self.cwd.as_deref().unwrap_or(Path::new("")).join(self.var(name)?))
    }

    /// The folder that a variable names, or else `default` in the user's home.
    pub fn var_dir_or_home(&self, name: &str, default: &str) -> Result<PathBuf> {
        self.var_path(name)
            .map_or_else(|| Ok(self.user_home()?.join(default).components().collect()), Ok)
    }

    /// Changes a variable for this copy, and for the agents that are started from it.
    pub fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.vars.insert(name.into(), value.into());
    }

    pub fn unset(&mut self, name: &str) {
        self.vars.remove(OsStr::new(name));
    }

    pub fn vars(&self) -> &BTreeMap<OsString, OsString> {
        &self.vars
    }

    /// The same in another folder, where our own folders still are where they were.
    pub fn with_cwd(&self, folder: &Path) -> Self {
        let mut env = Self { cwd: Some(folder.to_owned()), ..self.clone() };
        for name in [CYBORGY_HOME, CYBORGY_DATA_HOME, CYBORGY_CACHE_HOME] {
            if let Some(path) = self.var_path(name) {
                env.set(name, path);
            }
        }
        env.set("PWD", folder);
        env
    }

    /// Counts these among the secrets from now on.
    pub fn add_secrets(&mut self, name: &'static str, secrets: impl IntoIterator<Item = String>) {
        self.hidden.extend(secrets.into_iter().map(|secret| (name, secret)));
    }

    pub fn secrets(&self) -> Secrets {
        let variables =
            self.vars.iter().filter_map(|(name, value)| Some((name.to_str()?, value.to_str()?)));
        Secrets::from_env_vars(
            variables.chain(self.hidden.iter().map(|(name, value)| (*name, &**value))),
        )
    }

    /// Returns the names of the variables that hold a secret.
    pub fn secret_names(&self) -> impl Iterator<Item = &str> {
        self.var_names().filter(|name| {
            self.var_string(name).is_some_and(|value| mask::extract_secret(name, &value).is_some())
        })
    }

    pub fn var_names(&self) -> impl Iterator<Item = &str> {
        self.vars.keys().filter_map(|name| name.to_str())
    }

    pub fn cwd(&self) -> Result<&Path> {
        self.cwd.as_deref().ok_or_else(|| {
            Error::not_found("the current folder no longer exists").hint("change to another")
        })
    }

    pub fn temp_dir(&self) -> PathBuf {
        self.var_path("TMPDIR").unwrap_or_else(|| "/tmp".into())
    }

    pub fn user_home(&self) -> Result<&Path> {
        self.user_home.as_deref().ok_or_else(|| {
            let step = match [CYBORGY_HOME, CYBORGY_DATA_HOME, CYBORGY_CACHE_HOME]
                .map(|name| self.var(name))
            {
                [Some(_), Some(_), Some(_)] => "set HOME".to_owned(),
                _ => format!(
                    "set HOME, or {CYBORGY_HOME}, {CYBORGY_DATA_HOME} and {CYBORGY_CACHE_HOME}"
                ),
            };
            Error::not_found("this user has no home folder").hint(step)
        })
    }

    /// This binary, with links resolved.
    pub fn executable(&self) -> Result<&Path> {
        self.executable.as_deref().ok_or_else(|| {
            Error::failed("cannot find the path of this program").hint("mount /proc")
        })
    }
}
