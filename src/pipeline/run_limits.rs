//! What keeps a run from going on for ever.

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub const DEFAULT_MAX_VISITS: u32 = 10;
const REPAIRS: u32 = 3;
const STAGE_TIMEOUT: Duration = Duration::from_secs(2 * 60 * 60);
const STALL_TIMEOUT: Duration = Duration::from_secs(20 * 60);
/// Stands for no timeout, and can still be added to the clock.
const NEVER: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

/// As one place sets them: the command line, a stage, or the file. A zero releases a brake.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub max_visits: Option<u32>,
    /// Zero means none: this one cannot be released.
    pub max_repairs: Option<u32>,
    pub stage_timeout: Option<Duration>,
    pub stall_timeout: Option<Duration>,
}

impl Limits {
    pub fn or(self, other: Self) -> Self {
        Self {
            max_visits: self.max_visits.or(other.max_visits),
            max_repairs: self.max_repairs.or(other.max_repairs),
            stage_timeout: self.stage_timeout.or(other.stage_timeout),
            stall_timeout: self.stall_timeout.or(other.stall_timeout),
        }
    }

    pub fn allows_visit(self, number: u32) -> bool {
        self.max_visits == Some(0) || number <= self.max_visits.unwrap_or(DEFAULT_MAX_VISITS)
    }

    pub fn effective_max_repairs(self) -> u32 {
        self.max_repairs.unwrap_or(REPAIRS)
    }

    pub fn effective_stage_timeout(self) -> Duration {
        released(self.stage_timeout.unwrap_or(STAGE_TIMEOUT))
    }

    pub fn effective_stall_timeout(self) -> Duration {
        released(self.stall_timeout.unwrap_or(STALL_TIMEOUT))
    }
}

fn released(timeout: Duration) -> Duration {
    if timeout.is_zero() { NEVER } else { timeout.min(NEVER) }
}
