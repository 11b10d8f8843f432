//! Tracks the objections to the work that stages have raised and not withdrawn. Such an objection
//! is called a finding, and the findings decide the run's exit code.
//!
//! A stage's iteration cap is its `max_iterations`, which forces the run out of a loop.

use serde::{Deserialize, Serialize};

use super::outcome::RunOutcome;
use crate::error::Error;
use crate::model::text::shell_quote;
use crate::pipeline::config::contract::ContractRoute;
use crate::pipeline::config::definition::Pipeline;
use crate::pipeline::config::status::StatusMeaning;

/// The findings that still stand, oldest first. There is at most one for each stage.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct UnresolvedFindings(Vec<Finding>);

/// A status with which a stage asked for more work, or did not let the work pass.
#[derive(Debug, Clone, Serialize, Deserialize)]
struct Finding {
    /// The name of the stage that reported the status.
    stage: String,
    status: String,
    /// Whether the status itself rules out a successful run. See [`ContractRoute::blocks_success`].
    is_failure: bool,
    kind: FindingKind,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum FindingKind {
    /// A request for more work, whose loop is still in progress.
    Open,
    /// A request for more work, whose loop was cut short by an iteration cap.
    Overridden,
    /// A status that is not declared a success or a failure, after which the run continued.
    Unmet,
    /// A status whose route has `fail: true`.
    Failed,
}

impl UnresolvedFindings {
    /// Updates the findings after the stage at `stage_index` has passed.
    ///
    /// `route` is the route that the stage's status selected, or `None` if it has no contract.
    /// `is_capped` says whether the iteration cap replaced the next stage that was requested.
    pub fn record_stage_result(
        &mut self,
        pipeline: &Pipeline,
        stage_index: usize,
        route: Option<&ContractRoute>,
        is_capped: bool,
    ) {
        let stage = &pipeline.stages[stage_index];
        self.withdraw_previous_finding(&stage.name);

        let requested_stage = route.map_or(stage.next_stage, |route| route.next_stage);
        let loop_target = requested_stage.filter(|to| pipeline.is_back_edge(stage_index, *to));

        // A stage that cannot approve only returns its work to a reviewer. Its cap therefore
        // overrides the request of the stage that asked for that work.
        let mut overrode_other_request = false;
        if let Some(loop_target) = loop_target
            && is_capped
            && !pipeline.can_approve(stage_index)
        {
            overrode_other_request = self.override_open_requests(pipeline, loop_target);
        }

        let Some(route) = route else { return };
        let requests_work = loop_target.is_some() && !overrode_other_request;
        if let Some(kind) = FindingKind::classify(route, requests_work, is_capped) {
            self.0.push(Finding {
                stage: stage.name.clone(),
                status: route.status.clone(),
                is_failure: route.blocks_success(),
                kind,
            });
        }
    }

    /// Removes the finding of a stage that has run again. That stage's loop is complete, and so is
    /// every loop nested in it, so later open requests are removed too unless they are failures.
    fn withdraw_previous_finding(&mut self, stage: &str) {
        let Some(index) = self.0.iter().position(|finding| finding.stage == stage) else { return };
        let still_stands =
            |finding: &Finding| finding.kind != FindingKind::Open || finding.is_failure;
        let later_findings = self.0.split_off(index).into_iter().skip(1);
        self.0.extend(later_findings.filter(still_stands));
    }

    /// Marks as overridden the open request of each stage that `loop_target` would have led back
    /// to. Returns whether there was any such request.
    fn override_open_requests(&mut self, pipeline: &Pipeline, loop_target: usize) -> bool {
        let mut overrode_any = false;
        for finding in &mut self.0 {
            if finding.kind == FindingKind::Open
                && let Ok(requester) = pipeline.stage_index(&finding.stage)
                && pipeline.can_reach(loop_target, requester)
            {
                finding.kind = FindingKind::Overridden;
                overrode_any = true;
            }
        }
        overrode_any
    }

    /// Returns the outcome of a run that stops now, or `None` if no finding keeps it from being a
    /// success. `is_paused` says whether it stops at the user's stop point rather than at the end.
    pub fn unsuccessful_outcome(&self, pipeline: &Pipeline, is_paused: bool) -> Option<RunOutcome> {
        if let Some(finding) = self.of_kind(FindingKind::Failed).next() {
            return Some(RunOutcome::from_failure_status(&finding.stage, &finding.status));
        }
        if let Some(finding) = self.of_kind(FindingKind::Overridden).next() {
            return Some(finding.overridden_outcome());
        }
        if let Some(finding) = self.of_kind(FindingKind::Unmet).next() {
            return Some(RunOutcome::from_undeclared_status(&finding.stage, &finding.status));
        }

        let mut open_requests = self.of_kind(FindingKind::Open);
        if !is_paused {
            let finding = open_requests.find(|finding| finding.is_failure)?;
            return Some(RunOutcome::from_undeclared_status(&finding.stage, &finding.status));
        }
        // A stage that cannot approve always loops back, so its open request is not an objection.
        let finding = open_requests.find(|finding| {
            let can_approve =
                pipeline.stage_index(&finding.stage).is_ok_and(|index| pipeline.can_approve(index));
            finding.is_failure || can_approve
        })?;
        Some(finding.paused_outcome())
    }

    fn of_kind(&self, kind: FindingKind) -> impl Iterator<Item = &Finding> {
        self.0.iter().filter(move |finding| finding.kind == kind)
    }
}

impl Finding {
    /// Returns the outcome of a run in which an iteration cap overrode this finding.
    fn overridden_outcome(&self) -> RunOutcome {
        let Self { stage, status, .. } = self;
        let message = format!(
            "`{stage}` still wanted more work ({status}) when a `max_iterations` moved the run on"
        );
        let hint = format!(
            "read its artifact; to go on, repeat the command with `--start-stage {}`",
            shell_quote(stage)
        );
        RunOutcome::Unresolved(Error::failed(message).hint(hint))
    }

    /// Returns the outcome of a run that reached its stop point while this request was open.
    fn paused_outcome(&self) -> RunOutcome {
        let Self { stage, status, .. } = self;
        let message =
            format!("the run stopped where you asked, but `{stage}` wants more work: {status}");
        let hint = "run `cybervisor resume` to have it done";
        RunOutcome::Unresolved(Error::failed(message).hint(hint))
    }
}

impl FindingKind {
    /// Returns the kind of finding that taking `route` raises, or `None` if it raises none.
    /// `requests_work` says whether the route loops back as the stage's own request for more work.
    fn classify(route: &ContractRoute, requests_work: bool, is_capped: bool) -> Option<Self> {
        if route.meaning == StatusMeaning::Failure {
            return Some(Self::Failed);
        }
        if !requests_work && !route.blocks_success() {
            return None;
        }
        if is_capped {
            return Some(Self::Overridden);
        }
        Some(if requests_work { Self::Open } else { Self::Unmet })
    }
}
