//! Defines a pipeline as its file describes it. Nothing in this module does I/O.

mod graph;
mod load;
pub mod on_failure;
mod placeholders;
mod stage;

use std::cell::OnceCell;
use std::path::PathBuf;

pub use self::load::{load, parse_hooks};
use super::agent_preferences::AgentPreferences;
use super::command::StageCommand;
use super::contract::Contract;
use super::pattern::PathPattern;
use super::run_limits::Limits;
use super::template::{Placeholder, Template};
use super::yaml_reader::did_you_mean;
use crate::error::{Error, ErrorKind, Result};
use crate::model::budget::Budget;
use crate::model::sandbox::SandboxSettings;

/// A parsed pipeline file.
#[derive(Debug, Clone, Default)]
pub struct Pipeline {
    /// The stages in the order of the file. They refer to each other by their index in this list.
    pub stages: Vec<Stage>,
    /// Whether the file lists no stages, so that the built-in ones are used.
    pub uses_default_stages: bool,
    /// The text that is added to the prompt of every stage.
    pub instructions: String,
    pub hooks: LifecycleHooks,
    /// The names of the skills that the agents must not use.
    pub disabled_skills: Vec<String>,
    /// The limits that apply wherever the command line and the stage set none.
    pub limits: Limits,
    /// The caps that apply wherever the command line sets none.
    pub budget: Budget,
    pub checks: ChecksSetting,
    /// The script that prepares a run's own worktree.
    pub worktree_setup: Option<String>,
    pub sandbox: SandboxSettings,
}

/// The value of a pipeline's `checks` key.
#[derive(Debug, Clone, Default, PartialEq)]
pub enum ChecksSetting {
    /// The pipeline needs no checks.
    #[default]
    Unset,
    /// The checks come from the project's convention, or else from the specification.
    Auto,
    Commands(Vec<String>),
}

/// One step of a pipeline, which runs either an agent or a command.
#[derive(Debug, Clone)]
pub struct Stage {
    pub name: String,
    pub action: StageAction,
    /// The number of attempts allowed each time the run reaches this stage, including the first.
    /// The pipeline file calls it `max_retries`.
    pub max_attempts: u32,
    /// The index of the stage that follows if this one has no contract. `None` ends the run.
    pub next_stage: Option<usize>,
    /// The rules for the stage's YAML result file, whose status selects the next stage. A command
    /// stage has them if it has `on_failure`, and the supervisor then writes that file.
    pub contract: Option<Contract>,
    pub iteration_cap: Option<IterationCap>,
    /// The indexes of the stages whose iteration counts are reset when this one passes.
    pub reset_iterations: Vec<usize>,
    /// Whether this is a stage that does the run's work. It has to make the checks pass.
    pub implements: bool,
    /// Whether the stage must leave the whole work tree as it is.
    pub is_read_only: bool,
    /// The paths that the stage must not change.
    pub read_only_paths: Vec<PathPattern>,
    /// The files that the stage has to leave behind. Each pattern has to match at least one file.
    pub keep_artifacts: Vec<PathPattern>,
    /// The files that are backed up after the stage has passed.
    pub backup_artifacts: Vec<PathPattern>,
    /// The directories to empty and the files to remove before each attempt.
    pub cleanup: Vec<PathBuf>,
    pub agent_preferences: AgentPreferences,
    /// The limits that the stage sets for itself.
    pub limits: Limits,
    /// A cache of how the other stages relate to this one, which is filled on first use.
    reachability: OnceCell<graph::Reachability>,
}

/// The work that a stage does.
#[derive(Debug, Clone)]
pub enum StageAction {
    /// The stage gives this prompt to an agent.
    Prompt(Template),
    /// The stage runs this shell script.
    Command(StageCommand),
}

/// A limit on the rounds of a loop. Once a stage has passed `max_iterations` times, it leads to
/// `next_stage` instead of following its route. For the exceptions, see
/// [`Pipeline::resolve_next_stage`].
#[derive(Debug, Clone, Copy)]
pub struct IterationCap {
    pub max_iterations: u32,
    /// The index of the stage that follows once the cap is reached. `None` ends the run.
    pub next_stage: Option<usize>,
}

/// The scripts that run before and after each attempt. An empty script in a pipeline file turns off
/// the same hook of the global config.
#[derive(Debug, Clone, Default)]
pub struct LifecycleHooks {
    pub before_stage: Option<String>,
    pub after_stage: Option<String>,
}

impl Pipeline {
    /// Returns the index of the stage called `name`, or a usage error if there is no such stage.
    pub fn stage_index(&self, name: &str) -> Result<usize> {
        let names: Vec<&str> = self.stages.iter().map(|stage| stage.name.as_str()).collect();
        find_stage_index(&names, name).map_err(|error| Error { kind: ErrorKind::Usage, ..error })
    }
}

impl Stage {
    /// Returns whether this is a command stage whose failure leads to another stage.
    pub fn has_on_failure(&self) -> bool {
        matches!(self.action, StageAction::Command(_)) && self.contract.is_some()
    }
    /// Returns whether there are any files that the stage must not change.
    pub fn has_read_only_files(&self) -> bool {
        self.is_read_only || !self.read_only_paths.is_empty()
    }

    /// Returns whether the stage's prompt or command uses the `{objective}` placeholder.
    pub fn needs_objective(&self) -> bool {
        let is_objective = |placeholder: &Placeholder| placeholder.name == "objective";
        match &self.action {
            StageAction::Prompt(template) => template.placeholders().any(is_objective),
            StageAction::Command(command) => command.placeholders.iter().any(is_objective),
        }
    }
}

/// Returns the index of `name` in `names`, or an error that suggests a similar name.
fn find_stage_index(names: &[&str], name: &str) -> Result<usize> {
    names.iter().position(|known| *known == name.trim()).ok_or_else(|| {
        Error::invalid(format!("no stage is named `{name}`")).hint(did_you_mean(name, names))
    })
}
