//! Gives an account of a run: its verdict and why, its checks, its changes, what its stages found,
//! what it cost, and what to type next.

mod document;
mod markdown;

use std::path::{Path, PathBuf};

use serde::Serialize;

pub use self::document::{Block, Detail};
use super::graph::outcome::RunOutcome;
use crate::checkpoint::{Change, ChangeKind};
use crate::model::budget::Budget;
use crate::model::mask::Secrets;
use crate::model::text;
use crate::pipeline::checks::{CheckResult, CheckSource};
use crate::pipeline::inspection::Concern;
use crate::pipeline::run_dir::record::{
    RunRecord, RunWorktree, StageFindings, StageStats, Verdict,
};
use crate::sandbox;
use crate::sys::git;

/// The length to which the task is shortened.
const MAX_OBJECTIVE_CHARS: usize = 2000;
/// The subcommands that act on one run, and so need `--run` if a folder has several.
const RUN_SUBCOMMANDS: [&str; 4] = ["resume", "report", "diff", "undo"];

/// The account of one run. Its JSON form is what `--json` prints.
#[derive(Debug, Serialize)]
pub struct Report {
    pub id: String,
    pub verdict: Verdict,
    /// The name of the outcome, or else `running`, `killed` or `unknown`.
    ending: String,
    /// The code with which the run has exited, if it has.
    pub exit_code: Option<u8>,
    error: Option<String>,
    /// The verdict and its reasons in sentences, the most important first.
    summary: Vec<String>,
    concerns: Vec<Concern>,
    objective: String,
    /// The folder in which the run works.
    folder: PathBuf,
    /// The branch of the run's own worktree, if it has one.
    branch: Option<String>,
    check_source: Option<CheckSource>,
    checks: Vec<CheckReport>,
    /// The changes to the work tree, or `None` if there is no checkpoint to tell them from.
    changed_files: Option<Vec<ChangedFile>>,
    pub is_undone: bool,
    findings: Vec<StageFindings>,
    stages: Vec<StageStats>,
    total: StageStats,
    budget: Budget,
    /// What the sandbox enforced, or `None` if the run started no process.
    sandbox: Option<String>,
    /// What the sandbox has denied or put back.
    sandbox_notices: Vec<String>,
    /// What the user can do now, the most likely step first.
    next_steps: Vec<String>,
}

/// The state that a run is in, as far as its record cannot say.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RunState {
    Running,
    Stopped,
    /// The run has stopped, and `undo` has taken its changes back.
    Undone,
    /// The run has stopped, and its branch has been merged.
    Merged,
}

#[derive(Debug, Serialize)]
struct CheckReport {
    command: String,
    /// The result before any change.
    baseline: Option<CheckResult>,
    /// The most recent result after that.
    result: Option<CheckResult>,
}

#[derive(Debug, Serialize)]
struct ChangedFile {
    path: String,
    change: ChangeKind,
}

impl Report {
    /// Builds the report on the run that works in `folder`.
    pub fn new(
        record: &RunRecord,
        folder: &Path,
        state: RunState,
        changes: Option<Vec<Change>>,
        secrets: &Secrets,
    ) -> Self {
        let checks =
            record.checks.iter().flat_map(|check_set| &check_set.checks).map(|check| CheckReport {
                command: secrets.masked(&check.command),
                baseline: check.baseline.clone(),
                result: check.latest.clone(),
            });
        let to_changed_file = |change: Change| ChangedFile {
            path: change.path.to_string_lossy().into_owned(),
            change: change.kind,
        };
        let (ending, summary) = describe_unfinished(record, state);
        let mut report = Self {
            id: record.id.clone(),
            verdict: Verdict::Unfinished,
            ending: ending.to_owned(),
            exit_code: None,
            error: None,
            summary: vec![summary],
            concerns: Vec::new(),
            objective: text::truncate(&secrets.masked(&record.objective), MAX_OBJECTIVE_CHARS)
                .into_owned(),
            folder: folder.to_owned(),
            branch: record.worktree.as_ref().map(|worktree| worktree.branch.clone()),
            check_source: record.checks.as_ref().map(|check_set| check_set.source),
            checks: checks.collect(),
            changed_files: changes
                .map(|changes| changes.into_iter().map(to_changed_file).collect()),
            is_undone: state == RunState::Undone,
            findings: record.findings.clone(),
            stages: record.stage_stats.clone(),
            total: record.total_stats(),
            budget: record.budget,
            sandbox: record.sandbox.clone(),
            sandbox_notices: record.sandbox_notices.clone(),
            next_steps: Vec::new(),
        };
        if let Some(result) = &record.result {
            report.verdict = result.verdict;
            report.ending.clone_from(&result.ending);
            report.exit_code = Some(result.exit_code);
            report.error.clone_from(&result.error);
            report.summary.clone_from(&result.summary);
            report.concerns.clone_from(&result.concerns);
        }
        if report.is_undone {
            report.summary.insert(0, "The run's changes have been undone.".to_owned());
        }
        if state == RunState::Merged {
            report.summary.push("Its branch has been merged.".to_owned());
        }
        report.next_steps = report.choose_next_steps(record, state);
        if report.branch.is_some() {
            report.name_run_in_next_steps();
            // The user is not in the worktree, which has the run's files.
            for step in &mut report.next_steps {
                *step =
                    step.replace(" .cybervisor/", &format!(" {}/.cybervisor/", folder.display()));
            }
        }
        report
    }

    /// Adds `--run` to the suggested commands, for a run that they might not choose by themselves.
    pub fn name_run_in_next_steps(&mut self) {
        let option = format!(" --run {}", self.id);
        for step in self.next_steps.iter_mut().filter(|step| !step.contains(&option)) {
            for subcommand in RUN_SUBCOMMANDS {
                let command = format!("`cybervisor {subcommand}");
                *step = step.replace(&command, &format!("{command}{option}"));
            }
        }
    }

    /// Returns whether the run has changed a file, or was interrupted before that could be told.
    pub fn may_have_changed_files(&self) -> bool {
        self.has_changed_files()
            || (self.changed_files.is_none() && self.ending == RunOutcome::Interrupted.name())
    }

    pub fn has_changed_files(&self) -> bool {
        self.changed_files.as_ref().is_some_and(|files| !files.is_empty())
    }

    /// Returns the report as a Markdown document.
    pub fn to_markdown(&self) -> String {
        markdown::render(&self.to_blocks(Detail::Full))
    }

    fn choose_next_steps(&self, record: &RunRecord, state: RunState) -> Vec<String> {
        if state == RunState::Undone {
            return vec!["run `cybervisor undo` again to bring the changes back".to_owned()];
        }
        if state == RunState::Running {
            return vec![
                "wait for it; `cybervisor diff` shows the work of the finished attempts".to_owned(),
            ];
        }
        let mut steps =
            record.result.as_ref().map(|result| result.hints.clone()).unwrap_or_default();
        let was_denied = self.sandbox_notices.iter().any(|text| sandbox::is_denial_notice(text));
        if was_denied && record.is_resumable() {
            steps.insert(0, "if the work needs a path that was denied, allow it first".to_owned());
        }
        let is_suggested =
            |steps: &[String], command: &str| steps.iter().any(|step| step.contains(command));
        if record.progress.next_stage.is_some() && !is_suggested(&steps, "cybervisor resume") {
            steps.push("run `cybervisor resume` to go on".to_owned());
        } else if record.awaits_verification && self.verdict == Verdict::Unfinished {
            steps.push("run `cybervisor resume` to have the work verified".to_owned());
        }
        let has_changes = self.has_changed_files() && state != RunState::Merged;
        if self.verdict == Verdict::DryRun {
            steps.push("to have the work done, run the same command on a real agent".to_owned());
        } else if has_changes && !is_suggested(&steps, "cybervisor diff") {
            steps.push(
                "run `cybervisor diff` to see the changes, and `cybervisor undo` to take them back"
                    .to_owned(),
            );
        }
        if let Some(worktree) = &record.worktree {
            self.add_worktree_steps(&mut steps, worktree, has_changes);
        }
        steps
    }

    fn add_worktree_steps(
        &self,
        steps: &mut Vec<String>,
        worktree: &RunWorktree,
        has_changes: bool,
    ) {
        let root = git::project_root(&self.folder);
        if !worktree.is_committed {
            if has_changes || self.changed_files.is_none() {
                steps.push(format!("keep {}, as its work is not committed yet", root.display()));
            }
            return;
        }
        let merge = format!("run `git merge {}`", worktree.branch);
        if has_changes && matches!(self.verdict, Verdict::Verified | Verdict::Unchecked) {
            steps.insert(0, format!("{merge} to take the work"));
        } else if has_changes && self.verdict == Verdict::NotVerified {
            steps.push(format!("if you find the work right all the same, {merge}"));
        }
        // Git removes a worktree that has submodules or build output only if it is forced to.
        let command =
            format!("git worktree remove --force {}", text::shell_quote(&root.to_string_lossy()));
        steps.push(format!(
            "once you need only what is committed, and not this report, run `{command}`"
        ));
    }
}

/// Returns the ending and the summary for a run whose record has no result.
fn describe_unfinished(record: &RunRecord, state: RunState) -> (&'static str, String) {
    let position = match &record.progress.next_stage {
        Some(stage) => format!("at the stage `{stage}`"),
        None => "at its final checks".to_owned(),
    };
    match (state, record.waiting_until) {
        (RunState::Running, Some(time)) => {
            let time = text::format_time(time);
            (
                "running",
                format!("The run is waiting {position} for a usage limit to reset, until {time}."),
            )
        }
        (RunState::Running, None) => ("running", format!("The run is under way, {position}.")),
        _ if record.is_resumable() => {
            ("killed", format!("The run was cut off {position}, and has no verdict."))
        }
        _ => ("unknown", "The run has ended, but there is no record of its verdict.".to_owned()),
    }
}
