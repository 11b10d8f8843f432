//! Records the path that a pipeline run has taken through its stages.
//!
//! `serde(rename)` keeps the JSON keys that are used in stored data.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::event::StageState;
use super::run_handle::RunHandle;

/// The progress of each stage of a run, and the transitions that the run has made between them.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PipelineTrace {
    pub stages: Vec<StageProgress>,
    /// The distinct transitions, in the order in which they were first taken.
    #[serde(rename = "moves")]
    pub transitions: Vec<TraceEdge>,
    /// The index in `stages` of the stage that was attempted last.
    #[serde(rename = "at")]
    current_stage: Option<usize>,
    /// Where the run is, if it has said so.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<RunHandle>,
}

/// The progress of one stage in a run.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StageProgress {
    pub name: String,
    /// The state of the stage's last attempt, or `None` if the run has not reached the stage.
    pub state: Option<StageState>,
    /// The number of attempts that have started.
    pub attempts: u32,
}

/// A transition from one stage to another. Both are indexes into [`PipelineTrace::stages`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TraceEdge {
    pub from: usize,
    pub to: usize,
    /// The number of times that the run has taken this transition.
    #[serde(rename = "times")]
    pub count: u32,
}

impl PipelineTrace {
    /// Adds each of `stage_names` that the trace does not have yet. A resumed run reports its
    /// stages again, and its pipeline file may have gained new ones.
    pub fn add_stages(&mut self, stage_names: &[String]) {
        let known: BTreeSet<String> = self.stages.iter().map(|stage| stage.name.clone()).collect();
        for name in stage_names.iter().filter(|name| !known.contains(*name)) {
            self.stages.push(StageProgress { name: name.clone(), state: None, attempts: 0 });
        }
    }

    /// Records that the stage called `name` has entered `state`. An unknown name is ignored.
    pub fn record(&mut self, name: &str, state: StageState) {
        let Some(index) = self.stages.iter().position(|stage| stage.name == name) else {
            return;
        };
        let stage = &mut self.stages[index];
        stage.state = Some(state);
        if state == StageState::Running {
            stage.attempts += 1;
        }

        let previous_stage = self.current_stage.replace(index);
        if let Some(previous_index) = previous_stage
            && previous_index != index
        {
            self.count_transition(previous_index, index);
        }
    }

    fn count_transition(&mut self, from: usize, to: usize) {
        match self.transitions.iter_mut().find(|edge| edge.from == from && edge.to == to) {
            Some(edge) => edge.count += 1,
            None => self.transitions.push(TraceEdge { from, to, count: 1 }),
        }
    }
}
