//! Starts a run, and deals with whatever the previous run left in the project.

use std::path::Path;

use serde_json::json;

use super::{Run, confinement, interruption};
use crate::checkpoint::MAX_COPIED_BYTES;
use crate::client::AppContext;
use crate::error::{Error, Result};
use crate::model::text;
use crate::pipeline::config::contract::Artifact;
use crate::pipeline::config::definition::Stage;
use crate::pipeline::graph::outcome::RunOutcome;
use crate::pipeline::paths;
use crate::pipeline::run_dir::checkpoints::RunCheckpoints;
use crate::pipeline::run_dir::journal::{self, JournalStatus};
use crate::pipeline::run_dir::record::{self, RunRecord};
use crate::pipeline::run_dir::{self, RunDir, StartMode, read_only_guard};
use crate::sandbox;
use crate::sys::fs;

/// The length to which the objective is truncated in the audit log.
const MAX_LOGGED_OBJECTIVE_CHARS: usize = 2000;

impl Run<'_> {
    /// Archives the previous run, saves this run's record in its place, and logs the start.
    pub(super) async fn begin(&mut self, start_mode: StartMode) -> Result<()> {
        let run_dir = self.journal.run_dir;
        let mut warnings = Vec::new();
        // A damaged record is not an error here. It is archived below, like any other record.
        let last_run = RunDir::read_last_record(&run_dir.root).ok().flatten();
        if let Some(last_run) = &last_run
            && let Some(warning) =
                check_killed_attempt(&self.plan.app, last_run, run_dir, start_mode).await?
        {
            warnings.push(warning);
        }
        let confinement = confinement::open(self.plan, self.record, run_dir)?;
        if let Some(confinement) = &confinement {
            self.record.sandbox = Some(confinement.sandbox.describe());
            // A path that was denied before a `resume` may be allowed now.
            self.record.sandbox_notices.retain(|notice| !sandbox::is_denial_notice(notice));
        }
        if start_mode == StartMode::FromArtifacts {
            self.load_context_from_artifacts();
        }

        journal::add_unfinished_usage(self.record, &run_dir.root);
        self.record.result = None;
        self.record.waiting_until = None;
        self.record.budget = self.plan.budget;
        self.fix_verification_rules();
        if let Some(worktree) = &mut self.record.worktree {
            worktree.is_committed = false;
        }

        // The new record is written before anything is archived. If the write fails, the previous
        // run can still be resumed.
        let pending_record = run_dir.write_pending_record(self.record, &self.plan.app)?;
        let last_run_id = match &last_run {
            Some(last_run) => last_run.id.clone(),
            None => record::new_run_id()?,
        };
        let backup_dir = run_dir.archive_last_run(&last_run_id, start_mode)?;
        if let Some(confinement) = &confinement {
            confinement::save_settings(self.plan, self.record, run_dir, &confinement.settings)?;
        }
        pending_record.commit()?;
        run_dir.remove_if_exists(run_dir::REPORT_FILE.as_ref())?;
        let pruned_count = run_dir.prune_old_runs()?;

        if let Some(last_run) = &last_run
            && let Some(warning) = self.reuse_warning(last_run, start_mode)
        {
            warnings.push(warning);
        }
        self.log_start(start_mode, backup_dir.as_deref(), pruned_count)?;
        if let Some(confinement) = confinement {
            confinement::log_start(&self.journal, &confinement)?;
            self.sandbox = Some(confinement.sandbox);
        }
        for warning in warnings {
            self.journal.log(JournalStatus::Warning, warning)?;
        }
        Ok(())
    }

    /// Opens the checkpoints of a resumed run, or takes the first one. Says what they cannot do.
    pub(super) async fn open_checkpoints(&mut self) -> Result<(), RunOutcome> {
        let app = &self.plan.app;
        let run_dir = self.journal.run_dir;
        let run_id = &self.record.id;
        self.checkpoints = RunCheckpoints::resume(app, run_dir, self.record).await?;
        if self.checkpoints.is_some() || !(self.plan.can_change_files() || self.requires_checks()) {
            return Ok(());
        }

        let is_interrupted = &|| *self.interrupted.borrow();
        let needs_work_tree = self.record.fails_on_concerns;
        let start = RunCheckpoints::start(app, run_dir, run_id, needs_work_tree, is_interrupted);
        let started = interruption::unless_interrupted(&self.interrupted, start).await?;
        let started = started.map_err(|error| error.with_context("no checkpoint can be taken"))?;
        let store = &self.checkpoints.insert(started.ok_or(RunOutcome::Interrupted)?).store;

        if !store.has_work_tree() {
            let notice = "This is not a project in Git, so the run takes no checkpoints: `diff`, \
                          `undo` and the inspection of its changes are not available.";
            self.journal.log(JournalStatus::Notice, notice)?;
        } else if !store.knows_uncommitted_files() {
            let notice = "This is not a project in Git, or Git is not installed, so checkpoints copy \
                          every file, and the check for discarded work is not available.";
            self.journal.log(JournalStatus::Notice, notice)?;
        }
        let unsaved_paths = store.start().unsaved_paths();
        if !unsaved_paths.is_empty() {
            let warning = format!(
                "`undo` cannot bring back these files, as they cannot be read or are beyond the {} \
                 GiB that a checkpoint copies: {}",
                MAX_COPIED_BYTES >> 30,
                text::format_paths(&unsaved_paths)
            );
            self.journal.log(JournalStatus::Warning, warning)?;
        }
        Ok(())
    }

    /// Returns a warning if the user may not expect this run to drop, or to reuse, the results of
    /// the previous run.
    fn reuse_warning(&self, last_run: &RunRecord, start_mode: StartMode) -> Option<String> {
        let results_dropped_warning =
            |reason| format!("the last run {reason}, so this one does not use its stages' results");
        let was_unfinished = last_run.progress.next_stage.is_some();
        let used_mock = last_run.stage_stats.iter().any(|stats| stats.agent == "mock");
        let concern = last_run.result.as_ref().and_then(|result| result.concerns.first());
        if let (StartMode::FromArtifacts, Some(concern)) = (start_mode, concern) {
            return Some(format!(
                "this run takes the work tree as it is, and does not look again at what was found \
                 of the last run: {}",
                concern.message
            ));
        }
        match start_mode {
            StartMode::KeepFilesOnly => Some(results_dropped_warning("had another objective")),
            StartMode::Fresh if was_unfinished => Some(results_dropped_warning("was not finished")),
            StartMode::FromArtifacts if used_mock && self.plan.has_real_agent() => {
                Some("this run goes on from artifacts that the mock wrote".to_owned())
            }
            StartMode::Fresh | StartMode::FromArtifacts | StartMode::Resumed => None,
        }
    }

    fn log_start(
        &self,
        start_mode: StartMode,
        backup_dir: Option<&Path>,
        pruned_count: usize,
    ) -> Result<()> {
        let is_resumed = start_mode == StartMode::Resumed;
        // Secrets are masked first, because truncation could cut a secret and leave half unmasked.
        let mut objective = self.record.objective.clone();
        self.journal.secrets.mask(&mut objective);
        let details = json!({
            "objective": text::truncate(&objective, MAX_LOGGED_OBJECTIVE_CHARS),
            "config": self.record.config_path,
            "first_stage": self.record.progress.next_stage,
            "resumed": is_resumed,
        });

        let verb = if is_resumed { "Resuming" } else { "Starting" };
        let mut message = format!("{verb} run {}.", self.record.id);
        if let Some(backup_dir) = backup_dir {
            message += &format!(" The last run's artifacts are kept in {}.", backup_dir.display());
        }
        if pruned_count > 0 {
            message += &format!(" Pruned {} of old runs.", text::plural(pruned_count, "folder"));
        }
        self.journal.log_with_details(None, JournalStatus::RunStarted, message, details)
    }

    /// Rebuilds the placeholders' values from the artifacts (the stages' YAML result files).
    ///
    /// The files are read from the oldest to the newest, which is the order in which the previous
    /// run recorded them. The handoff (the fields that are passed on to the next stage) comes from
    /// the newest artifact that routes to this run's first stage.
    fn load_context_from_artifacts(&mut self) {
        let run_dir = self.journal.run_dir;
        let pipeline = &self.plan.pipeline;
        let progress = &mut self.record.progress;

        let mut stages: Vec<_> = pipeline.stages.iter().collect();
        stages.sort_by_cached_key(|stage| {
            fs::modified_at(&run_dir.root.join(paths::artifact_path(&stage.name)))
        });

        let mut handoff = None;
        for stage in stages {
            let Some(artifact) = read_valid_artifact(run_dir, stage) else { continue };
            progress.context.record_artifact(&stage.name, &artifact);
            progress.context.set_handoff(&stage.name, &artifact);
            let routed_to = artifact.route.next_stage.map(|index| &pipeline.stages[index].name);
            if routed_to == progress.next_stage.as_ref() {
                handoff = progress.context.handoff.take();
            }
        }
        progress.context.handoff = handoff;
    }
}

/// Checks whether read-only paths have changed since the start of an attempt that was killed.
///
/// Such a change is an error for a resumed run. For a new run, this returns a warning.
async fn check_killed_attempt(
    app: &AppContext,
    last_run: &RunRecord,
    run_dir: &RunDir,
    start_mode: StartMode,
) -> Result<Option<String>> {
    let by_products = last_run.check_by_products();
    let changes =
        read_only_guard::changes_since_killed_attempt(app, run_dir, &last_run.id, &by_products)
            .await?;
    let Some((changed_paths, originals_dir)) = changes else { return Ok(None) };
    let message = format!(
        "read-only paths changed in or since an attempt that did not finish: {}",
        text::format_paths(&changed_paths)
    );
    if start_mode == StartMode::Resumed {
        let stage = text::shell_quote(last_run.progress.next_stage.as_deref().unwrap_or_default());
        let hint = format!(
            "undo that, with the originals in {}; or accept it by repeating the run's command with \
             `--start-stage {stage}`",
            originals_dir.display()
        );
        return Err(Error::conflict(message).hint(hint));
    }
    Ok(Some(format!("{message}; the originals are in {}", originals_dir.display())))
}

/// Returns the artifact of `stage`, if the stage has a contract and its artifact file meets it.
fn read_valid_artifact<'a>(run_dir: &RunDir, stage: &'a Stage) -> Option<Artifact<'a>> {
    let contract = stage.contract.as_ref()?;
    let source = run_dir.read(paths::artifact_path(&stage.name)).ok().flatten()?;
    contract.validate_artifact(source).ok()
}
