//! Defines the record of a run, which is saved before each attempt so that `resume` can continue.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Add, AddAssign};
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::commits;
use crate::checkpoint::FilePath;
use crate::error::{Error, Result};
use crate::model::budget::{Budget, Spending};
use crate::model::event::TokenUsage;
use crate::model::name::Name;
use crate::pipeline::checks::{CheckOption, CheckSet};
use crate::pipeline::config::run_limits::Limits;
use crate::pipeline::graph::progress::{RunProgress, StopPoint};
use crate::pipeline::inspection::Concern;

/// The version of the record format that this release writes, and the newest that it reads.
const FORMAT_VERSION: u32 = 2;

/// The result of a stage whose attempt has started and has not ended.
pub const UNFINISHED_RESULT: &str = "stopped";

/// The lengths of the date, the time and the random suffix in a run id.
const RUN_ID_PART_LENGTHS: [usize; 3] = [8, 6, 4];

/// The state of a run, as stored in `.cybervisor/run.json`.
///
/// `serde(rename)` keeps the JSON keys that are used in stored records.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RunRecord {
    /// The format version of the release that wrote the record.
    format: u32,
    /// The id of the run, from [`new_run_id`].
    pub id: String,
    /// The secret that identifies the run's session, so that a resumed run continues that session.
    /// It is `None` until the run first starts.
    #[serde(default)]
    pub session_key: Option<String>,
    /// The task that the user gave to the run.
    pub objective: String,
    /// The value of `--config`.
    #[serde(rename = "config")]
    pub config_path: Option<String>,
    /// The value of `--agent`.
    pub agent: Option<String>,
    /// The value of `--model`.
    pub model: Option<String>,
    /// The value of `--role`.
    pub role: Option<Name>,
    /// The values of `--fallback`.
    #[serde(default)]
    pub fallbacks: Vec<String>,
    /// Whether `--wait-for-reset` was given.
    #[serde(default)]
    pub waits_for_reset: bool,
    #[serde(default)]
    pub check_option: CheckOption,
    /// The caps that were set on the command line.
    #[serde(default)]
    pub budget_option: Budget,
    /// The caps in force, which include those of the pipeline file.
    #[serde(default)]
    pub budget: Budget,
    /// The run's own worktree, if it has one.
    pub worktree: Option<RunWorktree>,
    /// Where in the pipeline the run should stop, from `--end-before` or `--end-after`.
    #[serde(rename = "boundary")]
    pub stop_point: StopPoint,
    /// The limits that were set on the command line.
    #[serde(rename = "brakes")]
    pub limits: Limits,
    /// The run's position in its pipeline.
    pub progress: RunProgress,
    /// The number of failed attempts since the run last entered its current stage.
    #[serde(rename = "spent")]
    pub failed_attempts: u32,
    /// The reason why the previous attempt did not pass. The next attempt's prompt includes it.
    pub feedback: Option<String>,
    /// The statistics of each stage, in the order in which the stages were first attempted.
    #[serde(rename = "stages")]
    pub stage_stats: Vec<StageStats>,
    /// The state of Git when the run entered its current stage, if that stage has read-only paths.
    #[serde(default)]
    pub git_baseline: Option<commits::GitBaseline>,
    /// The checks, once they have been fixed.
    pub checks: Option<CheckSet>,
    /// The checks that `resume` has replaced or turned off. Altering them is still a concern.
    #[serde(default)]
    pub replaced_checks: Vec<CheckSet>,
    /// Whether the pipeline has asked for checks. A later edit of its file does not clear this.
    #[serde(default)]
    pub pipeline_needs_checks: bool,
    /// Whether a concern about the work keeps the run from succeeding. It is never cleared either.
    #[serde(default)]
    pub fails_on_concerns: bool,
    /// The stage that has done the work, to which a failing check goes back.
    pub implementing_stage: Option<String>,
    /// Whether `resume` can go on although no stage is left, by verifying the work again.
    #[serde(default)]
    pub awaits_verification: bool,
    /// What the user has answered with `resume`, each with the reason for which the run had stopped.
    #[serde(default)]
    pub answers: Vec<String>,
    /// What the stages have reported, oldest first, with secrets masked.
    #[serde(default)]
    pub findings: Vec<StageFindings>,
    /// The edits that read-only stages have made. They were put back, so the end cannot show them.
    #[serde(default)]
    pub forbidden_edits: Vec<Concern>,
    /// What the sandbox enforces, in sentences. It is `None` for a run that starts no process.
    pub sandbox: Option<String>,
    /// What the sandbox has denied or put back, with secrets masked.
    #[serde(default)]
    pub sandbox_notices: Vec<String>,
    /// The time until which the run is waiting for a usage limit to reset, if it is.
    pub waiting_until: Option<Timestamp>,
    /// How the run has stopped. It is `None` while the run lasts, and after it was killed.
    pub result: Option<RunResult>,
    /// The encrypted originals of this record's fields in which secrets were masked, such as the
    /// objective. See [`super::sealed_record`].
    #[serde(rename = "sealed", default, skip_serializing_if = "Option::is_none")]
    pub encrypted_originals: Option<String>,
}

/// The worktree that `--worktree` has made for a run.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RunWorktree {
    /// The folder in which the run was started, which has its pipeline file.
    pub source_dir: PathBuf,
    pub branch: String,
    /// The commit from which the branch was made.
    pub base_commit: Option<String>,
    /// Whether the branch has all the work that is in the worktree.
    #[serde(default)]
    pub is_committed: bool,
}

/// The result file of one visit to a stage.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StageFindings {
    pub stage: String,
    pub visit: u32,
    pub status: String,
    /// The text of each other field, which may be shortened.
    pub fields: BTreeMap<String, String>,
}

/// The way in which a run has stopped. Its texts have their secrets masked.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RunResult {
    /// The name of the outcome.
    pub ending: String,
    pub exit_code: u8,
    pub verdict: Verdict,
    /// The verdict and its reasons in sentences, the most important first.
    pub summary: Vec<String>,
    pub error: Option<String>,
    pub hints: Vec<String>,
    pub concerns: Vec<Concern>,
}

/// What the supervisor can say of a run's work.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Verdict {
    /// The run succeeded, and its checks passed on the final tree.
    Verified,
    /// The run succeeded, but no check was run.
    Unchecked,
    /// The mock took the stages, so there is no work.
    DryRun,
    NotVerified,
    Failed,
    /// The run is under way, or has stopped where it can be resumed.
    Unfinished,
}

/// The attempts, time and tokens that a stage has used over all its visits.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct StageStats {
    /// The name of the stage.
    pub name: String,
    /// The agent that ran the stage's last attempt, or `command` if the stage runs a command.
    pub agent: String,
    /// The result of the stage's last attempt.
    pub result: String,
    /// The number of attempts that were started.
    pub attempts: u32,
    /// The total duration of the attempts.
    pub seconds: f64,
    /// The total tokens and cost of the attempts.
    #[serde(flatten)]
    pub usage: UsageTotals,
}

/// Totals of tokens and cost. Each field is `None` unless an agent has reported a value for it.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct UsageTotals {
    pub input_tokens: Option<u64>,
    pub output_tokens: Option<u64>,
    pub cost_usd: Option<f64>,
}

impl RunRecord {
    /// Creates an empty record with a new run id.
    pub fn new() -> Result<Self> {
        Ok(Self::with_id(new_run_id()?))
    }

    /// Creates an empty record for the run with this id.
    pub fn with_id(id: String) -> Self {
        Self { format: FORMAT_VERSION, id, ..Self::default() }
    }

    /// Returns the files that running the checks changes, as far as that is known.
    pub fn check_by_products(&self) -> BTreeSet<FilePath> {
        self.all_check_sets().flat_map(|checks| checks.by_products.clone()).collect()
    }

    /// Returns the checks that are in force, after those that were earlier in the run.
    pub fn all_check_sets(&self) -> impl Iterator<Item = &CheckSet> {
        self.replaced_checks.iter().chain(&self.checks)
    }

    /// Returns whether an agent other than the mock has made an attempt.
    pub fn has_used_real_agent(&self) -> bool {
        self.stage_stats.iter().any(|stats| !["mock", "command"].contains(&stats.agent.as_str()))
    }

    /// Replaces what the command line says about checks. Other checks are no longer run.
    pub fn set_check_option(&mut self, option: CheckOption) {
        let fixed_commands = self.checks.as_ref().map(CheckSet::commands);
        if fixed_commands.map(CheckOption::Commands).as_ref() != Some(&option) {
            self.replaced_checks.extend(self.checks.take());
        }
        self.check_option = option;
    }

    /// Gives the following stages the user's `answer` to the way in which the run has stopped. A run
    /// that has got to its end goes back to the stage that did the work.
    pub fn add_answer(&mut self, answer: &str) -> Result<()> {
        if self.progress.next_stage.is_none() {
            let Some(stage) = &self.implementing_stage else {
                return Err(Error::usage("this run has no stage left that could take an answer")
                    .hint("run `cybervisor resume` without one"));
            };
            self.progress.go_back_to(stage);
            self.awaits_verification = false;
        }
        let stop = match self.result.as_ref().and_then(|result| result.error.as_ref()) {
            Some(error) => format!("The run had stopped: {error}\n"),
            None => String::new(),
        };
        self.answers.push(format!("{stop}The user says: {answer}"));
        Ok(())
    }

    /// Returns whether `resume` has anything to do.
    pub fn is_resumable(&self) -> bool {
        self.progress.next_stage.is_some() || self.awaits_verification
    }

    /// Parses a stored record. Fails if a newer release wrote it or if its id is invalid.
    pub fn parse(json: &[u8]) -> Result<Self> {
        let record: Self = serde_json::from_slice(json)?;
        if record.format > FORMAT_VERSION {
            return Err(Error::invalid("it is from a newer release"));
        }
        // The id is used as a directory name, so it must not contain anything like `/` or `..`.
        if record.id.is_empty() || !record.id.chars().all(is_run_id_char) {
            return Err(Error::invalid("its id is damaged"));
        }
        // An older release must not resume the run once it may have a budget or checks.
        Ok(Self { format: FORMAT_VERSION, ..record })
    }

    /// Returns every text in the record that a user or an agent wrote, always in the same order.
    pub fn texts_mut(&mut self) -> impl Iterator<Item = &mut String> {
        let context = &mut self.progress.context;
        let mut texts: Vec<&mut String> = context.values.values_mut().collect();
        if let Some(handoff) = &mut context.handoff {
            texts.extend(handoff.fields.iter_mut().map(|(_name, value)| value));
        }
        texts.push(&mut self.objective);
        if let Some(feedback) = &mut self.feedback {
            texts.push(feedback);
        }
        // A stored record refers to its texts by position, so new kinds are added at the end.
        texts.extend(&mut self.answers);
        if let CheckOption::Commands(commands) = &mut self.check_option {
            texts.extend(commands);
        }
        for check_set in self.checks.iter_mut().chain(&mut self.replaced_checks) {
            texts.extend(check_set.checks.iter_mut().map(|check| &mut check.command));
        }
        texts.into_iter()
    }

    /// Returns the statistics of `stage`, adding an empty entry if it has none yet.
    pub fn stage_stats_mut(&mut self, stage: &str) -> &mut StageStats {
        let index = match self.stage_stats.iter().position(|stats| stats.name == stage) {
            Some(index) => index,
            None => {
                let stats = StageStats { name: stage.to_owned(), ..StageStats::default() };
                self.stage_stats.push(stats);
                self.stage_stats.len() - 1
            }
        };
        &mut self.stage_stats[index]
    }

    /// Returns the sum of all stages' statistics, under the name `total`.
    pub fn total_stats(&self) -> StageStats {
        let mut total = StageStats { name: "total".to_owned(), ..StageStats::default() };
        for stats in &self.stage_stats {
            total.attempts = total.attempts.saturating_add(stats.attempts);
            total.seconds += stats.seconds;
            total.usage += stats.usage;
        }
        total
    }
}

/// Generates a run id from the current time and 16 random bits, so that ids sort by time.
pub fn new_run_id() -> Result<String> {
    let timestamp = Timestamp::now().strftime("%Y%m%d-%H%M%S");
    let random_suffix = crate::sys::random_u32()? >> 16;
    Ok(format!("{timestamp}-{random_suffix:04x}"))
}

/// Returns whether `name` has the form of an id from [`new_run_id`].
pub fn is_run_id(name: &str) -> bool {
    let part_lengths = name.split('-').map(str::len);
    part_lengths.eq(RUN_ID_PART_LENGTHS) && name.chars().all(is_run_id_char)
}

fn is_run_id_char(c: char) -> bool {
    c.is_ascii_hexdigit() || c == '-'
}

impl From<TokenUsage> for UsageTotals {
    fn from(tokens: TokenUsage) -> Self {
        Self { input_tokens: tokens.input, output_tokens: tokens.output, cost_usd: tokens.cost_usd }
    }
}

impl From<UsageTotals> for Spending {
    fn from(totals: UsageTotals) -> Self {
        let tokens =
            totals.input_tokens.unwrap_or(0).saturating_add(totals.output_tokens.unwrap_or(0));
        Self { cost_usd: totals.cost_usd.unwrap_or(0.0), tokens }
    }
}

impl AddAssign for UsageTotals {
    fn add_assign(&mut self, other: Self) {
        self.input_tokens = sum_present(self.input_tokens, other.input_tokens, u64::saturating_add);
        self.output_tokens =
            sum_present(self.output_tokens, other.output_tokens, u64::saturating_add);
        self.cost_usd = sum_present(self.cost_usd, other.cost_usd, f64::add);
    }
}

/// Adds up the values that are present. Returns `None` only if both are missing.
fn sum_present<T>(left: Option<T>, right: Option<T>, add: fn(T, T) -> T) -> Option<T> {
    match (left, right) {
        (Some(left), Some(right)) => Some(add(left, right)),
        (left, right) => left.or(right),
    }
}
