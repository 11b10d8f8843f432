//! The way that a pipeline run has taken through its stages.

use serde::{Deserialize, Serialize};

use super::event::StageState;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PipelineTrace {
    pub stages: Vec<StageProgress>,
    /// Each once, in the order in which they were first taken.
    #[serde(rename = "moves")]
    pub transitions: Vec<TraceEdge>,
    /// The stage of the last attempt.
    #[serde(rename = "at")]
    current_stage: Option<usize>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StageProgress {
    pub name: String,
    /// Of its last attempt.
    pub state: Option<StageState>,
    pub attempts: u32,
}

/// Between places in `stages`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TraceEdge {
    pub from: usize,
    pub to: usize,
    #[serde(rename = "times")]
    pub count: u32,
}

impl PipelineTrace {
    pub fn new(stages: &[String]) -> Self {
        let stages = stages.iter().map(|name| StageProgress {
            name: name.clone(),
            state: None,
            attempts: 0,
        });
        Self { stages: stages.collect(), ..Self::default() }
    }

    pub fn record(&mut self, name: &str, state: StageState) {
        let Some((to, stop)) =
            self.stages.iter_mut().enumerate().find(|(_, stop)| stop.name == name)
        else {
            return;
        };
        stop.state = Some(state);
        stop.attempts += u32::from(state == StageState::Running);
        let Some(from) = self.current_stage.replace(to).filter(|from| *from != to) else { return };
        match self.transitions.iter_mut().find(|taken| (taken.from, taken.to) == (from, to)) {
            Some(taken) => taken.count += 1,
            None => self.transitions.push(TraceEdge { from, to, count: 1 }),
        }
    }
}
