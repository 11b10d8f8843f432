//! Takes a task through a pipeline of stages, unattended.
//!
//! [`LoadedPipeline`] reads the pipeline file, [`RunPlan`] checks before the first stage that the
//! run has everything it needs, and [`run()`] visits the stages. Whether a stage passes is decided
//! by its contract (the rules for its YAML result file), its command's exit code or the verifier (a
//! model that judges the work). At the end, the run's checks and an inspection of its changes
//! decide whether it is verified. An agent's own claim is never enough.
//!
//! Each module imports only from those before it in this list: `paths`, `scaffold`, `config`,
//! `checks`, `inspection`, `graph`, `run_dir`, `agent_selection`, `verifier`, `report`,
//! `stored_run`, `run`.

mod agent_selection;
mod checks;
mod config;
#[cfg(test)]
mod fuzz;
mod graph;
mod inspection;
mod paths;
pub mod report;
mod run;
mod run_dir;
pub mod scaffold;
pub mod stored_run;
mod verifier;

pub use self::checks::CheckOption;
pub use self::config::run_limits::Limits;
pub use self::config::settings::{PipelineSettings, set_default_agent};
pub use self::config::source::{LoadedPipeline, render_guidance};
pub use self::config::yaml_reader::{Diagnostic, Severity};

pub use self::graph::progress::StopPoint;
pub use self::run::plan::RunPlan;
pub use self::run::{run, tool_hook, worktree};
pub use self::run_dir::journal::{JournalEntry, JournalStatus, RunReporter};
pub use self::run_dir::record::RunRecord;
pub use self::run_dir::{RunDir, StartMode, sealed_record};
