//! Takes a task through a pipeline of stages while nobody watches.
//!
//! [`Definition`] reads the file, [`Plan`] finds out before the first stage whether the run can
//! work, and [`run`] visits the stages. A stage passes only by a verdict of ours: its contract, its
//! command's exit code or the verifier, and never by an agent's word.

mod attempt;
mod brakes;
mod casting;
mod command;
mod comments;
mod context;
mod contract;
mod definition;
mod ending;
#[cfg(test)]
mod fuzz;
pub mod hook;
mod journal;
mod mock;
mod objections;
mod pattern;
mod plan;
mod progress;
mod prompt;
mod reader;
mod record;
mod recording;
mod run;
pub mod scaffold;
mod script;
pub mod sealed_record;
mod settings;
mod source;
mod speckit;
mod status;
mod template;
mod verifier;
mod workbench;

pub use self::brakes::Brakes;
pub use self::ending::Ending;
pub use self::journal::{Entry, Screen, Status};
pub use self::plan::Plan;
pub use self::progress::Boundary;
pub use self::reader::{Problem, Severity};
pub use self::record::{Record, Tally};
pub use self::recording::Recording;
pub use self::run::{Start, run};
pub use self::settings::{Settings, choose_agent};
pub use self::source::Definition;
pub use self::workbench::{AUDIT_LOG, Workbench};

/// A word as it has to be typed in a shell.
pub fn quoted(word: &str) -> String {
    shlex::try_quote(word).unwrap_or_default().into_owned()
}
