//! Takes a task through a pipeline of stages, unattended.
//!
//! [`LoadedPipeline`] reads the pipeline file, [`RunPlan`] checks before the first stage that the
//! run has everything it needs, and [`run()`] visits the stages. Whether a stage passes is decided
//! by its contract (the rules for its YAML result file), its command's exit code or the verifier (a
//! model that judges the work). An agent's own claim is never enough.
//!
//! Each module imports only from those before it in this list: `paths`, `scaffold`, `config`,
//! `graph`, `run_dir`, `agent_selection`, `verifier`, `run`.

mod agent_selection;
mod config;
#[cfg(test)]
mod fuzz;
mod graph;
mod paths;
mod run;
mod run_dir;
pub mod scaffold;
mod verifier;

pub use self::config::run_limits::Limits;
pub use self::config::settings::{PipelineSettings, set_default_agent};
pub use self::config::source::LoadedPipeline;
pub use self::config::yaml_reader::{Diagnostic, Severity};
pub use self::graph::outcome::RunOutcome;
pub use self::graph::progress::StopPoint;
pub use self::run::plan::RunPlan;
pub use self::run::{run, tool_hook};
pub use self::run_dir::journal::{JournalEntry, JournalStatus, RunReporter};
pub use self::run_dir::record::{RunRecord, StageStats};
pub use self::run_dir::{AUDIT_LOG, RunDir, StartMode, sealed_record};

/// Quotes `word`, if necessary, so that it can be typed into a shell as a single argument.
pub fn shell_quote(word: &str) -> String {
    shlex::try_quote(word).unwrap_or_default().into_owned()
}
