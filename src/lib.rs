//! Cyborgy gives every coding agent the same memory, skills and roles.
//!
//! `docs/development/architecture.md` describes how this crate is organized.

// To lay out a command's future, the compiler recurses through every async function that the
// command awaits, which takes more than the default limit.
#![recursion_limit = "256"]

mod agent;
mod checkpoint;
mod cli;
mod client;
mod config_edit;
mod cybo;
mod error;
mod error_log;
mod history;
mod launch;
mod mcp;
mod model;
mod openapi;
mod ops;
mod pipeline;
mod project;
mod prompt;
mod release;
mod sandbox;
mod server;
mod session;
mod skills;
mod store;
mod sys;
mod worker;

use std::process::ExitCode;

pub use self::cli::entry_points;
use self::cli::{Exit, Ui};
use self::sys::env::Env;

/// Captures the environment once, and runs the entry point that argv selects. The entry point
/// either returns an exit code, or asks for this process to be replaced by an agent.
pub fn main() -> ExitCode {
    let env = Env::capture();
    let ui = Ui::new(&env);
    let error = match cli::run(env, std::env::args_os().collect(), &ui) {
        Ok(Exit::Code(code)) => return ExitCode::from(code),
        // `exec` returns only if it fails.
        Ok(Exit::Exec(mut command)) => sys::process::exec(&mut command),
        Err(error) => error,
    };
    error_log::log_sources(&error);
    ui.error(&error);
    ExitCode::from(error.exit_code())
}
