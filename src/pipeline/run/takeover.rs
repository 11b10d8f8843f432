//! How a run begins, in a folder where another has been.

use serde_json::json;

use super::Run;
use crate::error::{Error, Result};
use crate::model::text;
use crate::pipeline::journal::Status;
use crate::pipeline::quoted;
use crate::pipeline::record::{self, Record};
use crate::pipeline::workbench::{self, AgentSettings, Snapshot, Workbench};
use crate::sys::fs;

/// What a run takes over from the one before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Start {
    Afresh,
    /// The files in `artifacts/` only: the stages' results are of another task.
    Midway,
    /// The artifacts, and the context that they hold.
    FromArtifacts,
    Resumed,
}

impl Run<'_> {
    pub(super) fn begin(&mut self, start: Start) -> Result<()> {
        let bench = self.journal.bench;
        let mut news = Vec::new();
        // A damaged record is set aside below, like any other.
        let last = Workbench::last_run(&bench.root).ok().flatten();
        if let Some(last) = &last
            && let Some((changed, originals)) = Snapshot::left_by(&last.id, bench)?
        {
            let finding = format!(
                "read-only paths changed in or since an attempt that did not finish: {}",
                workbench::list(&changed)
            );
            if start == Start::Resumed {
                let stage = quoted(last.progress.next.as_deref().unwrap_or_default());
                return Err(Error::conflict(finding).hint(format!(
                    "undo that, with the originals in {}; or accept it by repeating the run's \
                     command with `--start-stage {stage}`",
                    originals.display()
                )));
            }
            news.push(format!("{finding}; the originals are in {}", originals.display()));
        }

        news.extend(AgentSettings::left_behind(bench)?);
        if start == Start::FromArtifacts {
            self.recall_artifacts();
        }
        // First, so that a run which cannot start leaves the last one to be resumed.
        let draft = bench.draft(self.record, &self.plan.site)?;
        let last_id = last.as_ref().map_or_else(record::new_id, |last| Ok(last.id.clone()))?;
        let backup = bench.set_aside(&last_id, start)?;
        draft.finish()?;
        let pruned = bench.prune()?;
        match (start, &last) {
            (Start::Afresh | Start::Midway, Some(last))
                if start == Start::Midway || last.progress.next.is_some() =>
            {
                let reason = if start == Start::Midway {
                    "had another objective"
                } else {
                    "was not finished"
                };
                news.push(format!(
                    "the last run {reason}, so this one does not use its stages' results"
                ));
            }
            (Start::FromArtifacts, Some(last))
                if self.plan.has_real_agent()
                    && last.stages.iter().any(|stage| stage.agent == "mock") =>
            {
                news.push("this run goes on from artifacts that the mock wrote".to_owned())
            }
            _ => {}
        }
        let Record { id, objective, config, progress, .. } = &*self.record;
        // Before it is cut, or half a secret could be left.
        let mut objective = objective.clone();
        self.journal.secrets.hide(&mut objective);
        let details = json!({
            "objective": text::shorten(&objective, 2000), "config": config,
            "first_stage": progress.next, "resumed": start == Start::Resumed,
        });
        let verb = if start == Start::Resumed { "Resuming" } else { "Starting" };
        let mut message = format!("{verb} run {id}.");
        if let Some(backup) = backup {
            message += &format!(" The last run's artifacts are kept in {}.", backup.display());
        }
        if pruned > 0 {
            message += &format!(" Pruned {} of old runs.", text::plural(pruned, "folder"));
        }
        self.journal.write(None, Status::RunStarted, message, details)?;
        news.into_iter().try_for_each(|news| self.journal.note(Status::Warning, news))
    }

    /// Learns from the artifacts in the order in which they were written, as the last run did.
    fn recall_artifacts(&mut self) {
        let (bench, pipeline, progress) =
            (self.journal.bench, &self.plan.pipeline, &mut self.record.progress);
        let mut stages: Vec<_> = pipeline
            .stages
            .iter()
            .map(|stage| (stage, workbench::artifact_path(&stage.name)))
            .collect();
        stages.sort_by_cached_key(|(_, path)| fs::modified(&bench.root.join(path)));
        let mut handoff = None;
        for (stage, path) in stages {
            let read = || stage.contract.as_ref()?.check(bench.read(&path).ok()??).ok();
            let Some(artifact) = read() else { continue };
            progress.context.learn(&stage.name, &artifact);
            progress.context.inject(&stage.name, &artifact);
            if artifact.route.next.map(|next| &pipeline.stages[next].name) == progress.next.as_ref()
            {
                handoff = progress.context.handoff.take();
            }
        }
        progress.context.handoff = handoff;
    }
}
