//! Defines the limits and timeouts that keep a run from going on forever.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::yaml_reader::{YamlField, YamlMap};
use crate::model::budget::{self, Budget};
use crate::session::DEFAULT_MAX_REPEATS;

/// The keys that [`parse_limits`] reads, either under `limits` or in a stage.
pub const LIMIT_KEYS: [&str; 5] =
    ["max_visits", "max_repairs", "max_repeats", "stage_timeout", "stall_timeout"];
/// The keys that [`parse_budget`] reads. A budget is for the whole run, so a stage cannot have them.
pub const BUDGET_KEYS: [&str; 2] = ["max_cost", "max_tokens"];

/// The number of times that a run may visit one stage, unless `max_visits` is set.
pub const DEFAULT_MAX_VISITS: u32 = 10;
const DEFAULT_MAX_REPAIRS: u32 = 3;
const DEFAULT_STAGE_TIMEOUT: Duration = Duration::from_secs(2 * 60 * 60);
const DEFAULT_STALL_TIMEOUT: Duration = Duration::from_secs(20 * 60);
/// A timeout of 100 years, which stands for no timeout. Unlike `Duration::MAX`, it can be added to
/// the current time without overflow.
const MAX_TIMEOUT: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

/// The limits that one source sets: the command line, a stage, or the pipeline file.
///
/// A field is `None` if that source does not set it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    /// The number of times that a run may visit one stage. Zero means no limit.
    pub max_visits: Option<u32>,
    /// The number of times that one attempt may ask its agent to repair work that did not pass.
    /// Zero means no repairs, so this limit cannot be turned off.
    pub max_repairs: Option<u32>,
    /// The number of identical tool calls in a row at which an agent is stopped. Zero means no limit.
    pub max_repeats: Option<u32>,
    /// The time that one visit to a stage may take, over all its attempts. Zero means no limit.
    pub stage_timeout: Option<Duration>,
    /// The time for which an agent or a script may produce no output. Zero means no limit.
    pub stall_timeout: Option<Duration>,
}

impl Limits {
    /// Returns these limits, with each unset field taken from `fallback`.
    pub fn or(self, fallback: Self) -> Self {
        Self {
            max_visits: self.max_visits.or(fallback.max_visits),
            max_repairs: self.max_repairs.or(fallback.max_repairs),
            max_repeats: self.max_repeats.or(fallback.max_repeats),
            stage_timeout: self.stage_timeout.or(fallback.stage_timeout),
            stall_timeout: self.stall_timeout.or(fallback.stall_timeout),
        }
    }

    /// Returns whether `max_visits` allows visit `visit_number` to a stage, counting from 1.
    pub fn allows_visit(self, visit_number: u32) -> bool {
        let max_visits = self.max_visits.unwrap_or(DEFAULT_MAX_VISITS);
        max_visits == 0 || visit_number <= max_visits
    }

    /// Returns `max_repairs`, or its default if it is unset.
    pub fn effective_max_repairs(self) -> u32 {
        self.max_repairs.unwrap_or(DEFAULT_MAX_REPAIRS)
    }

    /// Returns `max_repeats`, or its default if it is unset.
    pub fn effective_max_repeats(self) -> u32 {
        self.max_repeats.unwrap_or(DEFAULT_MAX_REPEATS)
    }

    /// Returns `stage_timeout`, or its default if it is unset. Zero becomes a very long timeout.
    pub fn effective_stage_timeout(self) -> Duration {
        normalize_timeout(self.stage_timeout.unwrap_or(DEFAULT_STAGE_TIMEOUT))
    }

    /// Returns `stall_timeout`, or its default if it is unset. Zero becomes a very long timeout.
    pub fn effective_stall_timeout(self) -> Duration {
        normalize_timeout(self.stall_timeout.unwrap_or(DEFAULT_STALL_TIMEOUT))
    }
}

/// Caps `timeout` at [`MAX_TIMEOUT`]. Zero means no timeout, so it also becomes [`MAX_TIMEOUT`].
fn normalize_timeout(timeout: Duration) -> Duration {
    if timeout.is_zero() { MAX_TIMEOUT } else { timeout.min(MAX_TIMEOUT) }
}

/// Reads the keys in [`LIMIT_KEYS`] from `map`, and reports any invalid values.
pub fn parse_limits(map: &YamlMap<'_>) -> Limits {
    Limits {
        max_visits: map.get("max_visits").and_then(|field| field.number(0)),
        max_repairs: map.get("max_repairs").and_then(|field| field.number(0)),
        max_repeats: map.get("max_repeats").and_then(|field| field.number(0)),
        stage_timeout: map.get("stage_timeout").and_then(YamlField::duration),
        stall_timeout: map.get("stall_timeout").and_then(YamlField::duration),
    }
}

/// Reads the keys in [`BUDGET_KEYS`] from `map`, and reports any invalid values.
pub fn parse_budget(map: &YamlMap<'_>) -> Budget {
    let read_cost =
        |field: YamlField<'_>| field.ok_or_report(budget::parse_max_cost(field.text()?));
    let read_tokens =
        |field: YamlField<'_>| field.ok_or_report(budget::parse_max_tokens(field.text()?));
    Budget {
        max_cost_usd: map.get("max_cost").and_then(read_cost),
        max_tokens: map.get("max_tokens").and_then(read_tokens),
    }
}
