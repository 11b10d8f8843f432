//! What stages have said against the work, and have not taken back. These decide the exit code.

use serde::{Deserialize, Serialize};

use super::contract::Route;
use super::definition::Pipeline;
use super::ending::Ending;
use crate::error::Error;

/// The oldest first.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Objections(Vec<Objection>);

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
    /// One that leads nowhere, and so has ended the run.
    Unmet,
    Failed,
}

impl Objections {
    /// Takes what the stage `at` has just said. `is_capped` if its cap overrides that.
    pub fn hear(&mut self, pipeline: &Pipeline, at: usize, route: Option<&Route>, is_capped: bool) {
        let stage = &pipeline.stages[at];
        // Its own loop has come round, and so has every loop that was opened inside it.
        if let Some(own) = self.0.iter().position(|objection| objection.stage == stage.name) {
            let later = self.0.split_off(own).into_iter().skip(1);
            self.0.extend(
                later.filter(|objection| objection.kind != Kind::Open || objection.is_failure),
            );
        }
        let back =
            route.map_or(stage.next, |route| route.next).filter(|to| pipeline.sends_back(at, *to));

        // The cap of a stage that only hands its work back cuts off whoever asked for that work.
        let mut is_anothers = false;
        if let Some(back) = back.filter(|_| is_capped && !pipeline.can_approve(at)) {
            for objection in self.0.iter_mut().filter(|objection| objection.kind == Kind::Open) {
                if pipeline
                    .position(&objection.stage)
                    .is_ok_and(|asker| pipeline.leads_to(back, asker))
                {
                    (objection.kind, is_anothers) = (Kind::Overridden, true);
                }
            }
        }

        let Some(route) = route else { return };
        let kind = match (back.is_some(), is_capped) {
            _ if route.fail == Some(true) => Kind::Failed,
            (true, false) => Kind::Open,
            (true, true) if !is_anothers => Kind::Overridden,
            (_, true) if route.is_failure() => Kind::Overridden,
            (false, false) if route.is_failure() => Kind::Failed,
            _ if route.next.is_none() && route.fail.is_none() && route.asks_for_work() => {
                Kind::Unmet
            }
            _ => return,
        };
        self.0.push(Objection {
            stage: stage.name.clone(),
            status: route.status.clone(),
            is_failure: route.is_failure(),
            kind,
        });
    }

    /// How a run that stops now has ended, if that is not well.
    pub fn verdict(&self, pipeline: &Pipeline, is_paused: bool) -> Option<Ending> {
        let of_kind = |kind| self.0.iter().filter(move |objection| objection.kind == kind);
        if let Some(Objection { stage, status, .. }) =
            of_kind(Kind::Failed).chain(of_kind(Kind::Open).filter(|open| open.is_failure)).next()
        {
            return Some(Ending::on_failure(stage, status));
        }
        if let Some(Objection { stage, status, .. }) = of_kind(Kind::Overridden).next() {
            let error = Error::failed(format!(
                "`{stage}` still wanted more work ({status}) when a `max_iterations` moved the \
                 run on"
            ));
            return Some(Ending::Unsatisfied(error.hint(format!(
                "read its artifact; to go on, repeat the command with `--start-stage {}`",
                super::quoted(stage)
            ))));
        }
        if let Some(Objection { stage, status, .. }) = of_kind(Kind::Unmet).next() {
            let error = Error::failed(format!(
                "the run has ended, but `{stage}` wants more work: {status}"
            ));
            return Some(Ending::Unsatisfied(error.hint(
                "read its artifact; if that status is a good end, give its route `fail: false`",
            )));
        }
        let has_asked = |open: &&Objection| {
            is_paused && pipeline.position(&open.stage).is_ok_and(|at| pipeline.can_approve(at))
        };
        let Objection { stage, status, .. } = of_kind(Kind::Open).find(has_asked)?;
        let error = Error::failed(format!(
            "the run stopped where you asked, but `{stage}` wants more work: {status}"
        ));
        Some(Ending::Unsatisfied(error.hint("run `cybervisor resume` to have it done")))
    }
}
