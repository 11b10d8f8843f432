//! Builds the command that runs one of the user's shell scripts.

use std::path::PathBuf;
use std::process::Command;

use super::env::{self, Env};
use super::guard;
use crate::error::Result;

/// The shell's options. They make a script fail as soon as one of its commands fails, even a
/// command whose output is piped into another.
const SHELL_OPTIONS: [&str; 4] = ["-e", "-o", "pipefail", "-c"];

/// Returns a command that runs `script` in the current folder and with the variables of `env`. It
/// runs under a guard, which ends the shell and everything that the shell has started.
pub fn command(env: &Env, script: &str) -> Result<Command> {
    let mut command = guard::command_in(env, &find_shell(env));
    command.args(SHELL_OPTIONS).arg(script).current_dir(env.cwd()?);
    command.env_clear().envs(env.vars()).env_remove(env::VERIFIER_KEY);
    Ok(command)
}

/// Returns the path of Bash, or of `sh` if Bash is not installed. A container image without Bash
/// has BusyBox, whose `sh` also supports `pipefail`.
fn find_shell(env: &Env) -> PathBuf {
    which::which_in("bash", env.var("PATH"), "/")
        .or_else(|_| which::which("/bin/bash"))
        .unwrap_or_else(|_| "/bin/sh".into())
}
