//! Prepares the variables and the scratch folder of a confined process.

use std::path::PathBuf;

use crate::error::{IoContext, Result};
use crate::sys::access_policy::{Access, AccessPolicy};
use crate::sys::dirs::Dirs;
use crate::sys::env::{self, Env};
use crate::sys::process::ProcessId;
use crate::sys::{self, caller, fs};

/// Cyborgy's own credentials, and the variables that lead to a program which would sign in on the
/// user's behalf.
const WITHHELD_VARIABLES: [&str; 12] = [
    "SSH_AUTH_SOCK",
    "SSH_AGENT_PID",
    "SSH_ASKPASS",
    "GIT_ASKPASS",
    "SUDO_ASKPASS",
    "GPG_AGENT_INFO",
    "DBUS_SESSION_BUS_ADDRESS",
    "VSCODE_GIT_IPC_HANDLE",
    env::DATABASE_URL,
    env::SECRET_KEY,
    env::TOKEN,
    env::VERIFIER_KEY,
];

/// The variable in which Git passes `-c` settings on to other Git commands.
const GIT_SETTINGS_VARIABLE: &str = "GIT_CONFIG_PARAMETERS";
/// The settings that turn off Git's credential helpers, and signing, whose keys are hidden.
const GIT_SETTINGS: &str = "'credential.helper=' 'commit.gpgsign=false' 'tag.gpgsign=false'";

/// The folder that a confined process has in place of Cyborgy's own, and perhaps of `/tmp`. Dropping
/// this removes the folder.
pub struct ScratchDir(PathBuf);

/// Does the same as [`restrict`], and gives the processes what they need to use Cyborgy.
pub(super) fn prepare(env: &mut Env, dirs: &Dirs, mut policy: AccessPolicy) -> Result<ScratchDir> {
    let scratch_dir = ScratchDir::create(dirs)?;
    let ScratchDir(path) = &scratch_dir;
    policy.allow(path, Access::Write);
    if let Some(socket) = env.var_path(env::SOCKET) {
        policy.allow(fs::canonicalize_lenient(&socket), Access::Connect);
    }

    // Cyborgy's commands keep working inside, as they send their requests to the runner's socket.
    env.set(env::SANDBOX, "1");
    for name in [env::CYBORGY_HOME, env::CYBORGY_DATA_HOME, env::CYBORGY_CACHE_HOME] {
        env.set(name, path);
    }
    // They may see what is trusted, but cannot add to it.
    env.set(env::PROJECTS_DIR, &dirs.projects);
    if let Ok(projects_dir) = dirs.projects.canonicalize() {
        policy.allow(projects_dir, Access::Read);
    }
    caller::copy_device_id(dirs, path)?;
    if policy.access_to(&fs::canonicalize_lenient(&env.temp_dir())) < Access::Write {
        fs::create_private_dir(&path.join("tmp"))?;
        env.set("TMPDIR", path.join("tmp"));
    }

    restrict(env, policy);
    Ok(scratch_dir)
}

/// Makes `env` start its processes under `policy`, and without the user's credentials.
pub(super) fn restrict(env: &mut Env, policy: AccessPolicy) {
    env.access_policy = Some(policy);
    for name in WITHHELD_VARIABLES {
        env.withhold(name);
    }
    // Some tools fail if `~/.netrc` exists and cannot be read.
    env.set("NETRC", "/dev/null");
    env.set("GIT_TERMINAL_PROMPT", "0");
    let git_settings = match env.var_string(GIT_SETTINGS_VARIABLE) {
        Some(inherited) => format!("{inherited} {GIT_SETTINGS}"),
        None => GIT_SETTINGS.to_owned(),
    };
    env.set(GIT_SETTINGS_VARIABLE, git_settings);
}

impl ScratchDir {
    fn create(dirs: &Dirs) -> Result<Self> {
        let parent_dir = dirs.cache.join("sandboxes");
        let process = ProcessId::current()?;
        // A process that was killed could not remove its folders.
        for dir in fs::list_dir(&parent_dir) {
            if !process.owner_may_be_alive(&dir) {
                let _ = fs::remove(&dir);
            }
        }
        let path = parent_dir.join(format!("{process}.{:08x}", sys::random_u32()?));
        fs::create_private_dir(&path)?;
        Ok(Self(path.canonicalize().io_context("create", &path)?))
    }
}

impl Drop for ScratchDir {
    fn drop(&mut self) {
        let _ = fs::remove(&self.0);
    }
}
