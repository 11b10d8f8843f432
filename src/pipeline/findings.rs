//! What stages have said against the work, and have not taken back. These decide the exit code.

use serde::{Deserialize, Serialize};

use super::contract::ContractRoute;
use super::definition::Pipeline;
use super::outcome::RunOutcome;
use super::status::StatusMeaning;
use crate::error::Error;

/// The oldest first.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct UnresolvedFindings(Vec<Objection>);

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Objection {
    stage: String,
    status: String,
    is_failure: bool,
    kind: Kind,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    /// A request for more work, whose loop is under way.
    Open,
    /// One whose loop a cap has broken off.
    Overridden,
    /// An undeclared status, after which the run went on.
    Unmet,
    Failed,
}

impl UnresolvedFindings {
    /// Takes what the stage `at` has just said. `is_capped` if its cap overrides that.
    pub fn record_stage_result(
        &mut self,
        pipeline: &Pipeline,
        at: usize,
        route: Option<&ContractRoute>,
        is_capped: bool,
    ) {
        let stage = &pipeline.stages[at];
        // Its own loop has come round, and so has every loop that was opened inside it.
        if let Some(own) = self.0.iter().position(|objection| objection.stage == stage.name) {
            let later = self.0.split_off(own).into_iter().skip(1);
            self.0.extend(
                later.filter(|objection| objection.kind != Kind::Open || objection.is_failure),
            );
        }
        let back = route
            .map_or(stage.next_stage, |route| route.next_stage)
            .filter(|to| pipeline.is_back_edge(at, *to));

        // The cap of a stage that only hands its work back cuts off whoever asked for that work.
        let mut is_anothers = false;
        if let Some(back) = back.filter(|_| is_capped && !pipeline.can_approve(at)) {
            for objection in self.0.iter_mut().filter(|objection| objection.kind == Kind::Open) {
                if pipeline
                    .stage_index(&objection.stage)
                    .is_ok_and(|asker| pipeline.can_reach(back, asker))
                {
                    (objection.kind, is_anothers) = (Kind::Overridden, true);
                }
            }
        }

        let Some(route) = route else { return };
        let kind = match (back.is_some(), is_capped) {
            _ if route.meaning == StatusMeaning::Failure => Kind::Failed,
            (true, false) => Kind::Open,
            (true, true) if !is_anothers => Kind::Overridden,
            (_, true) if route.blocks_success() => Kind::Overridden,
            (false, false) if route.blocks_success() => Kind::Unmet,
            _ => return,
        };
        self.0.push(Objection {
            stage: stage.name.clone(),
            status: route.status.clone(),
            is_failure: route.blocks_success(),
            kind,
        });
    }

    /// How a run that stops now has ended, if that is not well.
    pub fn unsuccessful_outcome(&self, pipeline: &Pipeline, is_paused: bool) -> Option<RunOutcome> {
        let of_kind = |kind| self.0.iter().filter(move |objection| objection.kind == kind);
        if let Some(Objection { stage, status, .. }) = of_kind(Kind::Failed).next() {
            return Some(RunOutcome::from_failure_status(stage, status));
        }
        if let Some(Objection { stage, status, .. }) = of_kind(Kind::Overridden).next() {
            let error = Error::failed(format!(
                "`{stage}` still wanted more work ({status}) when a `max_iterations` moved the \
                 run on"
            ));
            return Some(RunOutcome::Unresolved(error.hint(format!(
                "read its artifact; to go on, repeat the command with `--start-stage {}`",
                super::shell_quote(stage)
            ))));
        }
        let unanswered = of_kind(Kind::Open).filter(|open| open.is_failure && !is_paused);
        if let Some(Objection { stage, status, .. }) = of_kind(Kind::Unmet).chain(unanswered).next()
        {
            return Some(RunOutcome::from_undeclared_status(stage, status));
        }
        let has_asked = |open: &&Objection| {
            let can_approve =
                pipeline.stage_index(&open.stage).is_ok_and(|at| pipeline.can_approve(at));
            is_paused && (open.is_failure || can_approve)
        };
        let Objection { stage, status, .. } = of_kind(Kind::Open).find(has_asked)?;
        let error = Error::failed(format!(
            "the run stopped where you asked, but `{stage}` wants more work: {status}"
        ));
        Some(RunOutcome::Unresolved(error.hint("run `cybervisor resume` to have it done")))
    }
}
