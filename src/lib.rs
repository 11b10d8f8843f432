//! Cyborgy gives every coding agent the same memory, skills and roles.
//!
//! `docs/architecture.md` is the map of this crate.

// The compiler lays out each command's future through all the async functions that it awaits.
#![recursion_limit = "256"]

mod agent;
mod backend;
mod cli;
mod cybo;
mod error;
mod launch;
mod mcp;
mod model;
mod ops;
mod pipeline;
mod release;
mod server;
mod skills;
mod store;
mod sys;
mod worker;

use std::process::ExitCode;

pub use self::cli::entry_points;
use self::cli::{Exit, Ui};
use self::sys::env::Env;

/// Reads the outside world once, runs the entry point that argv names, and ends as it says.
pub fn main() -> ExitCode {
    let env = Env::capture();
    let ui = Ui::new(&env);
    let outcome = cli::run(env, std::env::args_os().collect(), &ui).and_then(|exit| match exit {
        Exit::Code(code) => Ok(code),
        Exit::Exec(mut agent) => Err(sys::process::exec(&mut agent)),
    });
    ExitCode::from(outcome.unwrap_or_else(|error| {
        ui.error(&error);
        error.exit_code()
    }))
}
