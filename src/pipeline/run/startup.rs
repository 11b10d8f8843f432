//! How a run begins, in a folder where another has been.

use serde_json::json;

use super::Run;
use crate::error::{Error, Result};
use crate::model::text;
use crate::pipeline::journal::JournalStatus;
use crate::pipeline::record::{self, RunRecord};
use crate::pipeline::run_dir::{self, AgentSettingsSnapshot, ReadOnlySnapshot, RunDir};
use crate::pipeline::shell_quote;
use crate::sys::fs;

/// What a run takes over from the one before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StartMode {
    Fresh,
    /// The files in `artifacts/` only: the stages' results are of another task.
    KeepFilesOnly,
    /// The artifacts, and the context that they hold.
    FromArtifacts,
    Resumed,
}

impl Run<'_> {
    pub(super) fn begin(&mut self, start: StartMode) -> Result<()> {
        let bench = self.journal.run_dir;
        let mut news = Vec::new();
        // A damaged record is set aside below, like any other.
        let last = RunDir::read_last_record(&bench.root).ok().flatten();
        if let Some(last) = &last
            && let Some((changed, originals)) =
                ReadOnlySnapshot::changes_since_killed_attempt(&last.id, bench)?
        {
            let finding = format!(
                "read-only paths changed in or since an attempt that did not finish: {}",
                run_dir::format_paths(&changed)
            );
            if start == StartMode::Resumed {
                let stage = shell_quote(last.progress.next_stage.as_deref().unwrap_or_default());
                return Err(Error::conflict(finding).hint(format!(
                    "undo that, with the originals in {}; or accept it by repeating the run's \
                     command with `--start-stage {stage}`",
                    originals.display()
                )));
            }
            news.push(format!("{finding}; the originals are in {}", originals.display()));
        }

        news.extend(AgentSettingsSnapshot::check_stale_snapshots(bench)?);
        if start == StartMode::FromArtifacts {
            self.recall_artifacts();
        }
        // First, so that a run which cannot start leaves the last one to be resumed.
        let draft = bench.write_pending_record(self.record, &self.plan.app)?;
        let last_id = last.as_ref().map_or_else(record::new_run_id, |last| Ok(last.id.clone()))?;
        let backup = bench.archive_last_run(&last_id, start)?;
        draft.commit()?;
        let pruned = bench.prune_old_runs()?;
        match (start, &last) {
            (StartMode::Fresh | StartMode::KeepFilesOnly, Some(last))
                if start == StartMode::KeepFilesOnly || last.progress.next_stage.is_some() =>
            {
                let reason = if start == StartMode::KeepFilesOnly {
                    "had another objective"
                } else {
                    "was not finished"
                };
                news.push(format!(
                    "the last run {reason}, so this one does not use its stages' results"
                ));
            }
            (StartMode::FromArtifacts, Some(last))
                if self.plan.has_real_agent()
                    && last.stage_stats.iter().any(|stage| stage.agent == "mock") =>
            {
                news.push("this run goes on from artifacts that the mock wrote".to_owned())
            }
            _ => {}
        }
        let RunRecord { id, objective, config_path: config, progress, .. } = &*self.record;
        // Before it is cut, or half a secret could be left.
        let mut objective = objective.clone();
        self.journal.secrets.mask(&mut objective);
        let details = json!({
            "objective": text::truncate(&objective, 2000), "config": config,
            "first_stage": progress.next_stage, "resumed": start == StartMode::Resumed,
        });
        let verb = if start == StartMode::Resumed { "Resuming" } else { "Starting" };
        let mut message = format!("{verb} run {id}.");
        if let Some(backup) = backup {
            message += &format!(" The last run's artifacts are kept in {}.", backup.display());
        }
        if pruned > 0 {
            message += &format!(" Pruned {} of old runs.", text::plural(pruned, "folder"));
        }
        self.journal.log_with_details(None, JournalStatus::RunStarted, message, details)?;
        news.into_iter().try_for_each(|news| self.journal.log(JournalStatus::Warning, news))
    }

    /// Learns from the artifacts in the order in which they were written, as the last run did.
    fn recall_artifacts(&mut self) {
        let (bench, pipeline, progress) =
            (self.journal.run_dir, &self.plan.pipeline, &mut self.record.progress);
        let mut stages: Vec<_> = pipeline
            .stages
            .iter()
            .map(|stage| (stage, run_dir::artifact_path(&stage.name)))
            .collect();
        stages.sort_by_cached_key(|(_, path)| fs::modified_at(&bench.root.join(path)));
        let mut handoff = None;
        for (stage, path) in stages {
            let read = || stage.contract.as_ref()?.validate_artifact(bench.read(&path).ok()??).ok();
            let Some(artifact) = read() else { continue };
            progress.context.record_artifact(&stage.name, &artifact);
            progress.context.set_handoff(&stage.name, &artifact);
            if artifact.route.next_stage.map(|next| &pipeline.stages[next].name)
                == progress.next_stage.as_ref()
            {
                handoff = progress.context.handoff.take();
            }
        }
        progress.context.handoff = handoff;
    }
}
