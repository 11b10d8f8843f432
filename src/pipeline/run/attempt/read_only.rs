//! Runs an attempt's work so that it cannot leave a change to the stage's read-only files.

use serde_json::json;

use super::{Attempt, AttemptOutput};
use crate::checkpoint::FilePath;
use crate::error::Result;
use crate::model::text::format_paths;
use crate::pipeline::graph::outcome::{AttemptError, RunOutcome};
use crate::pipeline::run::confinement;
use crate::pipeline::run_dir::checkpoints::RunCheckpoints;
use crate::pipeline::run_dir::journal::JournalStatus;
use crate::pipeline::run_dir::read_only_guard::{ReadOnlyGuard, Restored};
use crate::pipeline::run_dir::{self, ReadOnlyRules, commits};
use crate::sandbox::Sandbox;

impl<'p> Attempt<'_, 'p> {
    /// Runs the stage's work, and fails the attempt if the work changed any read-only files.
    ///
    /// The files are restored however the work ends, and only after all its processes have ended.
    pub(super) async fn run_with_read_only_checks(
        &self,
        checkpoints: &mut RunCheckpoints,
    ) -> Result<AttemptOutput<'p>, AttemptError> {
        let run_dir = self.journal.run_dir;
        let env = &confinement::restricted_env(self.plan, self.sandbox);
        let rules = ReadOnlyRules::new(env, &run_dir.root, self.stage()).await?;
        let staged_before = commits::staged_read_only_paths(env, &rules).await?;
        let by_products = &self.record.check_by_products();
        let is_interrupted = &|| *self.interrupted.borrow();
        let guard = ReadOnlyGuard { rules: &rules, by_products, is_interrupted };
        let Some(before) = guard.begin(checkpoints).await? else {
            return Err(AttemptError::Fatal(RunOutcome::Interrupted));
        };

        // What earlier steps have changed is not this attempt's doing.
        if let Some(sandbox) = self.sandbox {
            sandbox.take_restored_paths();
        }
        let result = self.run_until(self.deadline, self.run_action(&rules)).await;

        let rejected_dir = run_dir::rejected_changes_dir(&self.transcript.path);
        let restored = guard.finish(checkpoints, &before, run_dir, &rejected_dir).await;
        let mut restored = restored.map_err(|error| {
            error.hint("clear that cause; `cybervisor resume` then says where the originals are")
        })?;
        restored.violations.extend(self.violations_that_sandbox_restored(&rules));
        let mut violations = Vec::from_iter(self.report_restored(restored)?);
        commits::unstage_changes(env, &rules, &staged_before).await?;
        if let Some(baseline) = &self.record.git_baseline {
            let committed = baseline.changed_since(env, &rules).await?;
            if !committed.is_empty() {
                violations.push(format!(
                    "a commit changes read-only paths: {}. The work tree has them as they should \
                     be, so amend or revert that commit",
                    format_paths(&committed)
                ));
            }
        }

        let may_retry = matches!(result, Ok(_) | Err(AttemptError::Retryable(_)));
        if may_retry && !violations.is_empty() {
            return Err(AttemptError::Retryable(violations.join("; ")));
        }
        result
    }

    /// Returns the read-only files that the sandbox has put back before the guard could see them.
    fn violations_that_sandbox_restored(&self, rules: &ReadOnlyRules) -> Vec<FilePath> {
        let restored_paths = self.sandbox.map(Sandbox::take_restored_paths).unwrap_or_default();
        let forbidden = restored_paths.iter().filter(|path| rules.forbids_write(path));
        let in_project = forbidden.filter_map(|path| path.strip_prefix(self.root()).ok());
        // Installing a project's dependencies may set Git's hooks, even in a review.
        in_project.filter(|path| !path.starts_with(".git")).map(FilePath::from).collect()
    }

    /// Logs what was put back. Returns the reason for failing the attempt, if there is one.
    fn report_restored(&self, restored: Restored) -> Result<Option<String>> {
        let rejected_dir = run_dir::rejected_changes_dir(&self.transcript.path);
        let mut where_kept = String::new();
        if self.root().join(&rejected_dir).exists() {
            where_kept =
                format!(", and the changed versions are kept in {}", rejected_dir.display());
        }
        if !restored.leftovers.is_empty() {
            let paths = format_paths(&restored.leftovers);
            let message = format!(
                "the stage is read-only, so these are as before it, or removed: {paths}{where_kept}"
            );
            self.log(JournalStatus::Notice, message, json!({}))?;
        }
        if !restored.lost.is_empty() {
            let message =
                format!("there is no copy to put back of {}", format_paths(&restored.lost));
            self.log(JournalStatus::Warning, message, json!({}))?;
        }
        self.results.borrow_mut().edited_sources = restored.edited_sources;
        if restored.violations.is_empty() {
            return Ok(None);
        }

        let changes = format!("it changed read-only paths: {}", format_paths(&restored.violations));
        let warning = format!("{changes}; they are put back{where_kept}");
        self.log(JournalStatus::Warning, warning, json!({}))?;
        Ok(Some(format!("{changes}, which were put back")))
    }
}
