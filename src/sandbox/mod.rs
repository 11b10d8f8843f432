//! Confines an unattended agent, and the code that it has written.
//!
//! The kernel's Landlock limits what such a process may write and read (`policy`). Landlock cannot
//! protect a file inside a writable folder, so the files there that could run code later are put
//! back after each step (`protected`). `docs/reference/sandbox.md` says what holds, and what does not.

mod denials;
mod enforcement;
mod environment;
mod findings;
mod known_paths;
mod policy;
mod protected;
mod user_paths;
mod work_tree;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use self::denials::is_denial_notice;
pub use self::enforcement::Enforcement;
pub use self::environment::ScratchDir;
use self::findings::Findings;
use self::policy::BasePolicy;
pub use self::protected::{
    ProtectedFiles, check_interrupted_steps, restore_records_of_killed_runs,
};
use self::protected::{ProtectedPaths, Scope};
pub use self::user_paths::anchor_outside_paths;
use self::work_tree::WorkTree;
use crate::agent::Agent;
use crate::client::AppContext;
use crate::error::{Error, Result};
use crate::model::sandbox::SandboxSettings;
use crate::model::text;
use crate::sys::config::Config;
use crate::sys::dirs::Dirs;
use crate::sys::env::Env;
use crate::sys::fs;

/// The advice for an agent that finds no login, which may be in a place that the sandbox hides.
pub const LOGIN_HINT: &str = "The sandbox hides keyrings and other tools' logins. If the agent's \
                              login is kept there, set an API key, or list that file under the \
                              sandbox's `read`.";

/// The sandbox of one run, or of one session's turn. Its clones share what it has found.
#[derive(Clone)]
pub struct Sandbox(Arc<SandboxState>);

struct SandboxState {
    env: Env,
    dirs: Dirs,
    work_tree: WorkTree,
    enforcement: Enforcement,
    /// The policy that every confined process starts from, or `None` if nothing is enforced.
    policy: Option<BasePolicy>,
    /// The absolute paths that the user has made writable. Nothing in them is put back.
    user_writable: Vec<PathBuf>,
    /// The absolute paths that the user has made readable.
    user_readable: Vec<PathBuf>,
    /// The files of the run that uses this sandbox.
    run_files: RunFiles,
    findings: Mutex<Findings>,
}

/// The files that decide how a pipeline's run goes on, by their absolute paths.
#[derive(Default)]
pub struct RunFiles {
    /// The pipeline file, if it has a name other than the usual one.
    pub pipeline_file: Option<PathBuf>,
    /// The files that only the supervisor writes.
    pub records: Vec<PathBuf>,
}

/// Returns the settings under `[sandbox]` in `config.toml`, which apply to all work on this machine.
pub fn machine_settings(app: &AppContext) -> Result<SandboxSettings> {
    let config = Config::read(&app.dirs)?;
    let section = config.sandbox()?;
    let settings = SandboxSettings {
        is_disabled: false,
        is_required: section.required,
        write: section.write,
        read: section.read,
    };
    settings.validate().map_err(|error| error.with_context(config.path.display()))?;
    Ok(settings)
}

impl Sandbox {
    /// Returns the sandbox for a session or a cybo that works in the current folder of `app`, with
    /// the machine's settings added to `settings`. Returns `None` if the user has turned it off.
    ///
    /// `source_dir` is the folder from which the current one was made, if that is a worktree.
    pub fn for_session(
        app: &AppContext,
        settings: &SandboxSettings,
        source_dir: &Path,
    ) -> Result<Option<Self>> {
        let mut settings = settings.clone();
        settings.merge(&machine_settings(app)?);
        anchor_outside_paths(&mut settings, source_dir);
        if settings.is_disabled {
            Enforcement::choose(&app.env, &settings)?;
            return Ok(None);
        }
        check_interrupted_steps(app)?;
        Self::new(app, &settings, RunFiles::default()).map(Some)
    }

    /// Returns the sandbox for work in the current folder of `app`. If `settings` turn it off, it
    /// still protects `run_files` and the project's settings for agents.
    pub fn new(app: &AppContext, settings: &SandboxSettings, run_files: RunFiles) -> Result<Self> {
        let env = &app.env;
        let enforcement = Enforcement::choose(env, settings)?;
        let work_tree = WorkTree::around(env)?;
        let mut policy = match enforcement {
            Enforcement::Landlock { abi } => Some(BasePolicy::new(app, &work_tree, abi)?),
            Enforcement::Off | Enforcement::Unavailable => None,
        };
        let mut user_writable = user_paths::to_absolute(env, &settings.write)?;
        let mut user_readable = user_paths::to_absolute(env, &settings.read)?;
        let mut findings = Findings::default();
        if let Some(policy) = &mut policy {
            for dir in policy.add_user_paths(&user_writable, &user_readable)? {
                let dir = text::format_paths(&[dir]);
                findings.add(format!("{dir} did not exist, so it was created as a folder."));
            }
        }
        for path in user_writable.iter_mut().chain(&mut user_readable) {
            *path = fs::canonicalize_lenient(path);
        }
        Ok(Self(Arc::new(SandboxState {
            env: env.clone(),
            dirs: app.dirs.clone(),
            work_tree,
            enforcement,
            policy,
            user_writable,
            user_readable,
            run_files,
            findings: Mutex::new(findings),
        })))
    }

    /// Returns a sandbox that is as strict as this one, for work in the current folder of `app`.
    /// Nothing that the user has made writable in this one is writable in that.
    pub fn for_other_folder(&self, app: &AppContext) -> Result<Self> {
        let readable = self.0.user_readable.iter().chain(&self.0.user_writable);
        let settings = SandboxSettings {
            is_disabled: self.0.enforcement == Enforcement::Off,
            read: readable.map(|path| path.to_string_lossy().into_owned()).collect(),
            ..SandboxSettings::default()
        };
        Self::new(app, &settings, RunFiles::default())
    }

    pub fn enforcement(&self) -> Enforcement {
        self.0.enforcement
    }

    /// Returns whether the kernel confines anything.
    pub fn is_enforced(&self) -> bool {
        self.0.policy.is_some()
    }

    /// Says in whole sentences what holds on this machine, and what the user has allowed besides.
    pub fn describe(&self) -> String {
        let mut description = self.0.enforcement.describe();
        let lists = [("writable", &self.0.user_writable), ("readable", &self.0.user_readable)];
        for (adjective, paths) in lists {
            if !paths.is_empty() && self.0.enforcement != Enforcement::Off {
                description += &format!(" Also {adjective}: {}.", text::format_paths(paths));
            }
        }
        let read_only_dirs = self.0.policy.iter().flat_map(|policy| &policy.read_only_dirs);
        let read_only_dirs: Vec<_> = read_only_dirs.collect();
        if !read_only_dirs.is_empty() {
            let dirs = text::format_paths(&read_only_dirs);
            description +=
                &format!(" These folders hold private files, so they stay read-only: {dirs}.");
        }
        description
    }

    /// Confines the processes that are started from `env`: `agent`, or else a script. They need the
    /// returned folder for as long as they run. It is `None` if nothing is enforced.
    pub fn confine(&self, env: &mut Env, agent: Option<&Agent>) -> Result<Option<ScratchDir>> {
        let Some(base_policy) = &self.0.policy else { return Ok(None) };
        let policy = match agent {
            Some(agent) => base_policy.for_agent(agent, env)?,
            None => base_policy.policy.clone(),
        };
        environment::prepare(env, &self.0.dirs, policy).map(Some)
    }

    /// Returns the environment for the supervisor's own commands in the work tree, such as Git,
    /// which the files there could make run other programs.
    pub fn restrict(&self, env: &Env) -> Env {
        let mut env = env.clone();
        if let Some(base_policy) = &self.0.policy {
            environment::restrict(&mut env, base_policy.policy.clone());
        }
        env
    }

    /// Saves the protected files as they are now, before a step by `agent`, or else by a script.
    pub fn protect(&self, agent: Option<&'static Agent>) -> Result<ProtectedFiles> {
        let state = &*self.0;
        let scope = match state.enforcement {
            Enforcement::Off => Scope::RunOnly,
            Enforcement::Unavailable | Enforcement::Landlock { .. } => Scope::All { agent },
        };
        let paths = ProtectedPaths::find(state, scope);
        ProtectedFiles::save(self, paths)
    }

    /// Looks in a command's output for paths on which it has failed because of this sandbox.
    pub fn note_denials(&self, output: &str) {
        let Some(base_policy) = &self.0.policy else { return };
        for message in denials::explain(output, &base_policy.policy, &self.0.env) {
            self.findings().add(self.0.env.secrets().masked(&message));
        }
    }

    /// Returns what the user should be told, and has not been told yet.
    pub fn take_notices(&self) -> Vec<String> {
        self.findings().take_new_messages()
    }

    /// Returns all that the user has been, or should be, told.
    pub fn all_notices(&self) -> Vec<String> {
        self.findings().messages.clone()
    }

    /// Returns the absolute paths of the files that were put back since the last call.
    pub fn take_restored_paths(&self) -> Vec<PathBuf> {
        std::mem::take(&mut self.findings().restored_paths)
    }

    /// Returns a text that differs between two sandboxes if a process in them would be confined
    /// differently by the user's choice.
    pub fn fingerprint(&self) -> String {
        let SandboxState { enforcement, user_writable, user_readable, .. } = &*self.0;
        format!("{enforcement:?} {user_writable:?} {user_readable:?}")
    }

    fn findings(&self) -> MutexGuard<'_, Findings> {
        self.0.findings.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Returns the error for a place in which the sandbox cannot be set up.
fn unconfinable_error(message: String, hint: &str) -> Error {
    Error::invalid(message).hint(format!("{hint}, or do without the sandbox: `--no-sandbox`"))
}
