//! What is saved of a run before each attempt, so that `resume` can take it up.

use std::ops::AddAssign;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::progress::{RunProgress, StopPoint};
use super::run_dir::commits;
use super::run_limits::Limits;
use crate::error::{Error, Result};
use crate::model::event::TokenUsage;

const FORMAT: u32 = 1;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RunRecord {
    format: u32,
    pub id: String,
    pub objective: String,
    /// The values of `--config` and `--agent`.
    #[serde(rename = "config")]
    pub config_path: Option<String>,
    pub agent: Option<String>,
    #[serde(rename = "boundary")]
    pub stop_point: StopPoint,
    #[serde(rename = "brakes")]
    pub limits: Limits,
    pub progress: RunProgress,
    /// The attempts that the current visit has used up.
    #[serde(rename = "spent")]
    pub attempts_used: u32,
    /// What the next attempt is told about the one before.
    pub feedback: Option<String>,
    #[serde(rename = "stages")]
    pub stage_stats: Vec<StageStats>,
    /// Where Git stood when the current visit began, if its stage has read-only paths.
    #[serde(default)]
    pub git_baseline: Option<commits::GitBaseline>,
    /// The texts that were masked, as they were, and sealed. See [`super::sealed_record`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sealed: Option<String>,
}

/// What a stage has cost, over all its visits.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct StageStats {
    pub name: String,
    /// These two are of its last attempt.
    pub agent: String,
    pub result: String,
    pub attempts: u32,
    pub seconds: f64,
    #[serde(flatten)]
    pub usage: UsageTotals,
}

/// Each is `None` unless an agent reported it.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct UsageTotals {
    pub input_tokens: Option<u64>,
    pub output_tokens: Option<u64>,
    pub cost_usd: Option<f64>,
}

impl RunRecord {
    pub fn new() -> Result<Self> {
        Ok(Self { format: FORMAT, id: new_run_id()?, ..Self::default() })
    }

    pub fn parse(json: &[u8]) -> Result<Self> {
        let record: Self = serde_json::from_slice(json)?;
        if record.format > FORMAT {
            return Err(Error::invalid("it is from a newer release"));
        }
        // The id becomes the name of folders.
        if record.id.is_empty() || !record.id.chars().all(|c| c.is_ascii_hexdigit() || c == '-') {
            return Err(Error::invalid("its id is damaged"));
        }
        Ok(record)
    }

    /// Returns all the text that users and agents wrote, always in the same order.
    pub fn texts_mut(&mut self) -> impl Iterator<Item = &mut String> {
        let context = &mut self.progress.context;
        let handed = context.handoff.iter_mut().flat_map(|handoff| &mut handoff.fields);
        let texts = context.values.values_mut().chain(handed.map(|(_, value)| value));
        texts.chain([&mut self.objective]).chain(&mut self.feedback)
    }

    pub fn stage_stats_mut(&mut self, stage: &str) -> &mut StageStats {
        let at =
            self.stage_stats.iter().position(|tally| tally.name == stage).unwrap_or_else(|| {
                self.stage_stats
                    .push(StageStats { name: stage.to_owned(), ..StageStats::default() });
                self.stage_stats.len() - 1
            });
        &mut self.stage_stats[at]
    }

    pub fn total_stats(&self) -> StageStats {
        let mut total = StageStats { name: "total".to_owned(), ..StageStats::default() };
        for stage in &self.stage_stats {
            total.attempts = total.attempts.saturating_add(stage.attempts);
            total.seconds += stage.seconds;
            total.usage += stage.usage;
        }
        total
    }
}

/// Ids sort by time.
pub fn new_run_id() -> Result<String> {
    Ok(format!(
        "{}-{:04x}",
        Timestamp::now().strftime("%Y%m%d-%H%M%S"),
        crate::sys::random_u32()? >> 16
    ))
}

/// Returns whether `name` has the form that [`new_id`] gives.
pub fn is_run_id(name: &str) -> bool {
    let lengths = name.split('-').map(str::len);
    lengths.eq([8, 6, 4]) && name.chars().all(|c| c.is_ascii_hexdigit() || c == '-')
}

impl From<TokenUsage> for UsageTotals {
    fn from(tokens: TokenUsage) -> Self {
        Self { input_tokens: tokens.input, output_tokens: tokens.output, cost_usd: tokens.cost_usd }
    }
}

impl AddAssign for UsageTotals {
    fn add_assign(&mut self, more: Self) {
        let sum = |a: Option<u64>, b| a.into_iter().chain(b).reduce(u64::saturating_add);
        self.input_tokens = sum(self.input_tokens, more.input_tokens);
        self.output_tokens = sum(self.output_tokens, more.output_tokens);
        self.cost_usd = self.cost_usd.into_iter().chain(more.cost_usd).reduce(|a, b| a + b);
    }
}
