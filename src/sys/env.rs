//! Captures the process environment once, so that it can be passed down as a value.
//!
//! This module also defines the names of Cyborgy's environment variables. Several are set by a
//! wrapper: a command that sets up an agent's CLI for Cyborgy and then replaces itself with it.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use super::access_policy::AccessPolicy;
use crate::error::{Error, Result};
use crate::model::mask::{self, Secrets};

/// The workspace to use instead of the one that the current folder belongs to.
pub const WORKSPACE: &str = "CYBORGY_WORKSPACE";
/// The role of this launch. Wrappers set it for the MCP server.
pub const ROLE: &str = "CYBORGY_ROLE";
/// The agent on whose behalf this process runs. Wrappers set it.
pub const AGENT: &str = "CYBORGY_AGENT";
/// The session for which an agent is running a turn. A worker sets it.
pub const SESSION: &str = "CYBORGY_SESSION";
/// The secret that identifies the session of a new pipeline run. A worker sets it for a run that it
/// starts, so that the run's page is known beforehand.
pub const RUN_SESSION_KEY: &str = "CYBORGY_RUN_SESSION_KEY";
/// The path of the socket to which an agent sends its store requests. The runner that started the
/// agent listens on it.
pub const SOCKET: &str = "CYBORGY_SOCKET";
/// The flag that makes the MCP server offer no tools and no instructions. It is set for an agent
/// that acts as cybervisor's verifier.
pub const NO_TOOLS: &str = "CYBORGY_NO_TOOLS";
/// The flag that tells a process that it is in the sandbox, which hides Cyborgy's own files.
pub const SANDBOX: &str = "CYBORGY_SANDBOX";
/// The newest version of Landlock's interface that the sandbox may use. Zero means no Landlock.
pub const LANDLOCK_ABI: &str = "CYBORGY_LANDLOCK_ABI";
/// The number of wrappers that have run on the way to this process.
pub const WRAPPER_DEPTH: &str = "CYBORGY_DEPTH";
/// The folder for the store, the config file and the device id.
pub const CYBORGY_HOME: &str = "CYBORGY_HOME";
/// The folder that holds the data folder of each profile.
pub const CYBORGY_DATA_HOME: &str = "CYBORGY_DATA_HOME";
/// The folder that holds the cache folder of each profile.
pub const CYBORGY_CACHE_HOME: &str = "CYBORGY_CACHE_HOME";
/// The address of the server to use. It overrides the one in the config file.
pub const API_URL: &str = "CYBORGY_API_URL";
/// The token to send to the server instead of the saved one.
pub const TOKEN: &str = "CYBORGY_TOKEN";
/// The flag that allows plain HTTP to a server on another machine.
pub const ALLOW_HTTP: &str = "CYBORGY_ALLOW_HTTP";
/// The database that `serve` uses. Unlike a command-line option, it keeps a password out of argv.
pub const DATABASE_URL: &str = "CYBORGY_DATABASE_URL";
/// The key that encrypts API credentials. It is used instead of the key file.
pub const SECRET_KEY: &str = "CYBORGY_SECRET_KEY";
/// The flag that a wrapper sets if it could not wait for the server. It makes the MCP server
/// catch up by syncing the skills in the background.
pub const STALE_CACHE: &str = "CYBORGY_STALE";
/// The file that holds the MCP server's instructions, for an agent that cannot be given a prompt in
/// any other way.
pub const INSTRUCTIONS_FILE: &str = "CYBORGY_INSTRUCTIONS_FILE";
/// The folder that holds the definitions of a launch's third-party MCP servers.
pub const MCP_SERVERS_DIR: &str = "CYBORGY_MCP_SERVERS";
/// The flag that stands for `cyborgy trust` where nobody can be asked, as in CI.
pub const TRUST: &str = "CYBORGY_TRUST";
/// The folder that says what is trusted, and holds the pinned skills. The sandbox sets it.
pub const PROJECTS_DIR: &str = "CYBORGY_PROJECTS_DIR";
/// The SHA-256 digest that this binary must have in order to run.
pub const PIN_SHA256: &str = "CYBORGY_PIN_SHA256";
/// The ids of the notes that an agent was given at its launch, with commas between them.
pub const BRIEFED_NOTES: &str = "CYBORGY_BRIEFED_NOTES";
/// The folder in which an agent was launched. Its hooks may be run in another.
pub const LAUNCH_DIR: &str = "CYBORGY_LAUNCH_DIR";
/// The address of a mirror of Hugging Face, as its own tools read it.
pub const HF_ENDPOINT: &str = "HF_ENDPOINT";
/// The API key of cybervisor's verifier. It is not passed to a pipeline's agents or scripts.
pub const VERIFIER_KEY: &str = "CYBERVISOR_LLM_API_KEY";

/// The file to which a step of a GitHub Actions job appends Markdown for the job's page.
pub const GITHUB_STEP_SUMMARY: &str = "GITHUB_STEP_SUMMARY";

/// The CPU architecture that this binary was built for, such as `x86_64`.
pub const ARCHITECTURE: &str = std::env::consts::ARCH;

/// The variables that override the locations of Cyborgy's own folders.
const DIR_VARIABLES: [&str; 3] = [CYBORGY_HOME, CYBORGY_DATA_HOME, CYBORGY_CACHE_HOME];

/// A snapshot of the environment variables, the current folder, the user's home folder and the path
/// of this binary. Changing it does not affect the environment of this process.
#[derive(Debug, Clone)]
pub struct Env {
    vars: BTreeMap<OsString, OsString>,
    cwd: Option<PathBuf>,
    user_home: Option<PathBuf>,
    executable: Option<PathBuf>,
    /// The secrets to redact that no variable holds, as pairs of a placeholder name and a secret.
    extra_secrets: Vec<(&'static str, String)>,
    /// The files that the guarded programs which are started from this snapshot may use. If this is
    /// `None`, they are not confined.
    pub access_policy: Option<AccessPolicy>,
}

impl Env {
    /// Takes a snapshot of this process's environment.
    pub fn capture() -> Self {
        Self {
            vars: std::env::vars_os().collect(),
            cwd: std::env::current_dir().ok(),
            user_home: std::env::home_dir(),
            executable: std::env::current_exe().ok(),
            extra_secrets: Vec::new(),
            access_policy: None,
        }
    }

    /// Returns a variable's value. An empty variable counts as unset.
    pub fn var(&self, name: &str) -> Option<&OsStr> {
        self.vars.get(OsStr::new(name)).map(OsString::as_os_str).filter(|value| !value.is_empty())
    }

    /// Returns a variable's value as a string, with any invalid UTF-8 replaced.
    pub fn var_string(&self, name: &str) -> Option<String> {
        self.var(name).map(|value| value.to_string_lossy().into_owned())
    }

    /// Returns a variable's value as a path. A relative path is joined to the current folder.
    pub fn var_path(&self, name: &str) -> Option<PathBuf> {
        let value = self.var(name)?;
        let cwd = self.cwd.as_deref().unwrap_or(Path::new(""));
        Some(cwd.join(value))
    }

    /// Returns the folder that a variable names, or else `default` in the user's home.
    pub fn var_dir_or_home(&self, name: &str, default: &str) -> Result<PathBuf> {
        if let Some(path) = self.var_path(name) {
            return Ok(path);
        }
        let path = self.user_home()?.join(default);
        // Rebuilding the path from its components removes redundant slashes and `.` segments.
        Ok(path.components().collect())
    }

    /// Sets a variable in this snapshot, and so for the agents that are started from it.
    pub fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.vars.insert(name.into(), value.into());
    }

    /// Removes a variable from this snapshot.
    pub fn unset(&mut self, name: &str) {
        self.vars.remove(OsStr::new(name));
    }

    /// Returns all variables, including the empty ones.
    pub fn vars(&self) -> &BTreeMap<OsString, OsString> {
        &self.vars
    }

    /// Returns a copy whose current folder is `folder`. The variables that name Cyborgy's own
    /// folders are made absolute, so that they still point to the same places.
    pub fn with_cwd(&self, folder: &Path) -> Self {
        let mut env = Self { cwd: Some(folder.to_owned()), ..self.clone() };
        for name in DIR_VARIABLES {
            if let Some(path) = self.var_path(name) {
                env.set(name, path);
            }
        }
        env.set("PWD", folder);
        env
    }

    /// Returns a copy in which no variable moves Cyborgy's own folders.
    pub fn with_default_dirs(&self) -> Self {
        let mut env = self.clone();
        for name in DIR_VARIABLES.into_iter().chain(["XDG_DATA_HOME", "XDG_CACHE_HOME"]) {
            env.unset(name);
        }
        env
    }

    /// Adds `secrets` to those that [`Env::secrets`] returns, as if a variable `name` held each.
    pub fn add_secrets(&mut self, name: &'static str, secrets: impl IntoIterator<Item = String>) {
        self.extra_secrets.extend(secrets.into_iter().map(|secret| (name, secret)));
    }

    /// Removes a variable, but goes on redacting any secret that it held.
    pub fn withhold(&mut self, name: &'static str) {
        self.add_secrets(name, self.var_string(name));
        self.unset(name);
    }

    /// Returns the secrets to redact: those in variables, and those from [`Env::add_secrets`].
    pub fn secrets(&self) -> Secrets {
        let variables =
            self.vars.iter().filter_map(|(name, value)| Some((name.to_str()?, value.to_str()?)));
        let extra_secrets = self.extra_secrets.iter().map(|(name, value)| (*name, value.as_str()));
        Secrets::from_env_vars(variables.chain(extra_secrets))
    }

    /// Returns the names of the variables that hold a secret.
    pub fn secret_names(&self) -> impl Iterator<Item = &str> {
        self.var_names().filter(|name| {
            self.var_string(name).is_some_and(|value| mask::extract_secret(name, &value).is_some())
        })
    }

    /// Returns the names of all variables, except names that are not UTF-8.
    pub fn var_names(&self) -> impl Iterator<Item = &str> {
        self.vars.keys().filter_map(|name| name.to_str())
    }

    /// Returns the current folder. Fails if it no longer existed when the snapshot was taken.
    pub fn cwd(&self) -> Result<&Path> {
        self.cwd.as_deref().ok_or_else(|| {
            Error::not_found("the current folder no longer exists").hint("change to another")
        })
    }

    /// Returns the folder for temporary files: `TMPDIR`, or else `/tmp`.
    pub fn temp_dir(&self) -> PathBuf {
        self.var_path("TMPDIR").unwrap_or_else(|| "/tmp".into())
    }

    /// Returns the user's home folder.
    pub fn user_home(&self) -> Result<&Path> {
        if let Some(user_home) = &self.user_home {
            return Ok(user_home);
        }
        let has_all_dir_variables = DIR_VARIABLES.iter().all(|name| self.var(name).is_some());
        let hint = if has_all_dir_variables {
            "set HOME".to_owned()
        } else {
            format!("set HOME, or {CYBORGY_HOME}, {CYBORGY_DATA_HOME} and {CYBORGY_CACHE_HOME}")
        };
        Err(Error::not_found("this user has no home folder").hint(hint))
    }

    /// Returns `path` with a leading `~` replaced by the user's home folder.
    pub fn expand_home(&self, path: &str) -> Result<PathBuf> {
        match Path::new(path).strip_prefix("~") {
            Ok(path_in_home) => Ok(self.user_home()?.join(path_in_home)),
            Err(_) => Ok(path.into()),
        }
    }

    /// Returns a path that has no links as text, with `~` in place of the user's home folder.
    pub fn abbreviate_home(&self, path: &Path) -> String {
        let home = self.user_home.as_ref().and_then(|home| home.canonicalize().ok());
        match home.and_then(|home| path.strip_prefix(home).ok()) {
            Some(path_in_home) => format!("~/{}", path_in_home.display()),
            None => path.display().to_string(),
        }
    }

    /// Returns the path of this binary, with links resolved.
    pub fn executable(&self) -> Result<&Path> {
        self.executable.as_deref().ok_or_else(|| {
            Error::failed("cannot find the path of this program").hint("mount /proc")
        })
    }
}
