//! Takes a task through a pipeline of stages, unattended.
//!
//! [`LoadedPipeline`] reads the pipeline file, [`RunPlan`] checks before the first stage that the
//! run has everything it needs, and [`run()`] visits the stages. Whether a stage passes is decided
//! by its contract, its command's exit code or the verifier. An agent's own claim is never enough.

mod agent_selection;
mod attempt;
mod command;
mod context;
mod contract;
mod definition;
mod findings;
#[cfg(test)]
mod fuzz;
mod journal;
mod mock;
mod outcome;
mod pattern;
mod plan;
mod progress;
mod prompt;
mod record;
mod recording;
mod run;
mod run_dir;
mod run_limits;
pub mod scaffold;
mod script;
pub mod sealed_record;
mod settings;
mod source;
mod speckit;
mod status;
mod template;
pub mod tool_hook;
mod verifier;
mod yaml_comments;
mod yaml_reader;

pub use self::journal::{JournalEntry, JournalStatus, RunReporter};
pub use self::outcome::RunOutcome;
pub use self::plan::RunPlan;
pub use self::progress::StopPoint;
pub use self::record::{RunRecord, StageStats};
pub use self::recording::RecordingReporter;
pub use self::run::{StartMode, run};
pub use self::run_dir::{AUDIT_LOG, RunDir};
pub use self::run_limits::Limits;
pub use self::settings::{PipelineSettings, set_default_agent};
pub use self::source::LoadedPipeline;
pub use self::yaml_reader::{Diagnostic, Severity};

/// Quotes `word`, if necessary, so that it can be typed into a shell as a single argument.
pub fn shell_quote(word: &str) -> String {
    shlex::try_quote(word).unwrap_or_default().into_owned()
}
