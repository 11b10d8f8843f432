//! A pipeline as its file describes it. Nothing here does I/O.

mod graph;
mod load;
mod placeholders;
mod stage;

use std::cell::OnceCell;
use std::path::PathBuf;

pub use self::load::{load, read_hooks};
use super::brakes::Brakes;
use super::casting::Wishes;
use super::command::Command;
use super::contract::Contract;
use super::pattern::Pattern;
use super::reader::suggest;
use super::template::Template;
use crate::error::{Error, Kind, Result};

/// Stages refer to each other by their place in `stages`.
#[derive(Debug, Clone, Default)]
pub struct Pipeline {
    pub stages: Vec<Stage>,
    /// Whether the file names no stages, and so has ours.
    pub is_default: bool,
    pub instructions: String,
    pub hooks: Hooks,
    pub disabled_skills: Vec<String>,
    pub brakes: Brakes,
}

#[derive(Debug, Clone)]
pub struct Stage {
    pub name: String,
    pub work: Work,
    /// Attempts in one visit, the first included.
    pub max_retries: u32,
    /// Where a stage without a contract leads. `None` ends the run.
    pub next: Option<usize>,
    pub contract: Option<Contract>,
    pub cap: Option<Cap>,
    pub reset_iterations: Vec<usize>,
    pub read_only_paths: Vec<Pattern>,
    pub keep_artifacts: Vec<Pattern>,
    pub backup_artifacts: Vec<Pattern>,
    pub cleanup: Vec<PathBuf>,
    pub wishes: Wishes,
    pub brakes: Brakes,
    bearings: OnceCell<graph::Bearings>,
}

#[derive(Debug, Clone)]
pub enum Work {
    Prompt(Template),
    Command(Command),
}

/// From its `iterations`th success on, a stage leads to `next` whatever its route says.
#[derive(Debug, Clone, Copy)]
pub struct Cap {
    pub iterations: u32,
    pub next: Option<usize>,
}

/// Scripts around each attempt. An empty one switches off that of the global config.
#[derive(Debug, Clone, Default)]
pub struct Hooks {
    pub before_stage: Option<String>,
    pub after_stage: Option<String>,
}

impl Pipeline {
    pub fn position(&self, name: &str) -> Result<usize> {
        position(&self.stages.iter().map(|stage| &*stage.name).collect::<Vec<_>>(), name)
            .map_err(|error| Error { kind: Kind::Usage, ..error })
    }
}

impl Stage {
    pub fn needs_objective(&self) -> bool {
        match &self.work {
            Work::Prompt(template) => template.slots().any(|slot| slot.name == "objective"),
            Work::Command(command) => command.slots.iter().any(|slot| slot.name == "objective"),
        }
    }
}

fn position(names: &[&str], name: &str) -> Result<usize> {
    let unknown =
        || Error::invalid(format!("no stage is named `{name}`")).hint(suggest(name, names));
    names.iter().position(|known| *known == name.trim()).ok_or_else(unknown)
}
