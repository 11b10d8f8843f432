//! A pipeline as its file describes it. Nothing here does I/O.

mod graph;
mod load;
mod placeholders;
mod stage;

use std::cell::OnceCell;
use std::path::PathBuf;

pub use self::load::{load, parse_hooks};
use super::agent_selection::AgentPreferences;
use super::command::StageCommand;
use super::contract::Contract;
use super::pattern::PathPattern;
use super::run_limits::Limits;
use super::template::Template;
use super::yaml_reader::did_you_mean;
use crate::error::{Error, ErrorKind, Result};

/// Stages refer to each other by their place in `stages`.
#[derive(Debug, Clone, Default)]
pub struct Pipeline {
    pub stages: Vec<Stage>,
    /// Whether the file names no stages, and so has ours.
    pub uses_default_stages: bool,
    pub instructions: String,
    pub hooks: LifecycleHooks,
    pub disabled_skills: Vec<String>,
    pub limits: Limits,
}

#[derive(Debug, Clone)]
pub struct Stage {
    pub name: String,
    pub action: StageAction,
    /// Attempts in one visit, the first included.
    pub max_attempts: u32,
    /// Where a stage without a contract leads. `None` ends the run.
    pub next_stage: Option<usize>,
    pub contract: Option<Contract>,
    pub iteration_cap: Option<IterationCap>,
    pub reset_iterations: Vec<usize>,
    pub read_only_paths: Vec<PathPattern>,
    pub keep_artifacts: Vec<PathPattern>,
    pub backup_artifacts: Vec<PathPattern>,
    pub cleanup: Vec<PathBuf>,
    pub agent_preferences: AgentPreferences,
    pub limits: Limits,
    reachability: OnceCell<graph::Reachability>,
}

#[derive(Debug, Clone)]
pub enum StageAction {
    Prompt(Template),
    Command(StageCommand),
}

/// From its `iterations`th success on, a stage leads to `next` whatever its route says.
#[derive(Debug, Clone, Copy)]
pub struct IterationCap {
    pub max_iterations: u32,
    pub next_stage: Option<usize>,
}

/// Scripts around each attempt. An empty one switches off that of the global config.
#[derive(Debug, Clone, Default)]
pub struct LifecycleHooks {
    pub before_stage: Option<String>,
    pub after_stage: Option<String>,
}

impl Pipeline {
    pub fn stage_index(&self, name: &str) -> Result<usize> {
        find_stage_index(&self.stages.iter().map(|stage| &*stage.name).collect::<Vec<_>>(), name)
            .map_err(|error| Error { kind: ErrorKind::Usage, ..error })
    }
}

impl Stage {
    pub fn needs_objective(&self) -> bool {
        match &self.action {
            StageAction::Prompt(template) => {
                template.placeholders().any(|slot| slot.name == "objective")
            }
            StageAction::Command(command) => {
                command.placeholders.iter().any(|slot| slot.name == "objective")
            }
        }
    }
}

fn find_stage_index(names: &[&str], name: &str) -> Result<usize> {
    let unknown =
        || Error::invalid(format!("no stage is named `{name}`")).hint(did_you_mean(name, names));
    names.iter().position(|known| *known == name.trim()).ok_or_else(unknown)
}
