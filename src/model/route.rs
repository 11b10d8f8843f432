//! The way that a pipeline run has taken through its stages.

use serde::{Deserialize, Serialize};

use super::event::StageState;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    pub stages: Vec<Stop>,
    /// Each once, in the order in which they were first taken.
    pub moves: Vec<Move>,
    /// The stage of the last attempt.
    at: Option<usize>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stop {
    pub name: String,
    /// Of its last attempt.
    pub state: Option<StageState>,
    pub attempts: u32,
}

/// Between places in `stages`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Move {
    pub from: usize,
    pub to: usize,
    pub times: u32,
}

impl Route {
    pub fn through(stages: &[String]) -> Self {
        let stages =
            stages.iter().map(|name| Stop { name: name.clone(), state: None, attempts: 0 });
        Self { stages: stages.collect(), ..Self::default() }
    }

    pub fn note(&mut self, name: &str, state: StageState) {
        let Some((to, stop)) =
            self.stages.iter_mut().enumerate().find(|(_, stop)| stop.name == name)
        else {
            return;
        };
        stop.state = Some(state);
        stop.attempts += u32::from(state == StageState::Running);
        let Some(from) = self.at.replace(to).filter(|from| *from != to) else { return };
        match self.moves.iter_mut().find(|taken| (taken.from, taken.to) == (from, to)) {
            Some(taken) => taken.times += 1,
            None => self.moves.push(Move { from, to, times: 1 }),
        }
    }
}
