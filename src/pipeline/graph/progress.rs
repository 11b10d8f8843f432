//! Tracks a run's progress through its stages, as a state machine that does no I/O.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::context::RoutedContext;
use super::findings::UnresolvedFindings;
use super::outcome::RunOutcome;
use crate::error::{Error, Result};
use crate::pipeline::config::contract::Artifact;
use crate::pipeline::config::definition::Pipeline;
use crate::pipeline::config::status::StatusMeaning;

/// The position of a run in its pipeline, and what its stages have produced so far.
///
/// Stages are identified by name and not by index, so that a run can be resumed after its pipeline
/// file has been edited. `serde(rename)` keeps the older JSON keys, so that saved runs still load.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RunProgress {
    /// The stage that runs next, or `None` once the run has reached the end.
    #[serde(rename = "next")]
    pub next_stage: Option<String>,
    /// The values that earlier stages have produced for the placeholders of later ones.
    pub context: RoutedContext,
    /// The number of completed visits to each stage.
    visits: BTreeMap<String, u32>,
    /// The number of completed visits to each stage since a `reset_iterations` last cleared it.
    iterations: BTreeMap<String, u32>,
    /// The problems that stages have reported and that are not resolved yet.
    #[serde(rename = "objections")]
    findings: UnresolvedFindings,
}

/// The point at which the user wants the run to stop.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StopPoint {
    /// The run continues to the end of the pipeline.
    #[default]
    None,
    /// The run stops before the stage with this name.
    Before(String),
    /// The run stops after the stage with this name.
    After(String),
}

/// The effect that a stage's successful attempt had on the run.
#[derive(Debug)]
pub struct StageTransition {
    /// Whether the stage's `max_iterations` sent the run to a different stage than was asked for.
    pub hit_iteration_cap: bool,
    /// The outcome of the run if it stops here, or `None` if it continues.
    pub outcome: Option<RunOutcome>,
}

impl RunProgress {
    /// Returns the number of the next visit to `stage`, counting from 1.
    pub fn visit_number(&self, stage: &str) -> u32 {
        self.visits.get(stage).map_or(1, |count| count.saturating_add(1))
    }

    /// Returns the number of the next iteration of `stage`, counting from 1. Unlike the visit
    /// number, it starts again when a stage lists `stage` in its `reset_iterations`.
    pub fn iteration_number(&self, stage: &str) -> u32 {
        self.iterations.get(stage).map_or(1, |count| count.saturating_add(1))
    }

    /// Records that the stage at `stage_index` has passed, and moves on to the next stage.
    ///
    /// `artifact` is the stage's YAML result file, if the stage has a contract. If its status ends
    /// the run without success, nothing is recorded and only the outcome is returned.
    pub fn advance(
        &mut self,
        pipeline: &Pipeline,
        stage_index: usize,
        artifact: Option<&Artifact<'_>>,
        stop_point: &StopPoint,
    ) -> StageTransition {
        let stage = &pipeline.stages[stage_index];
        let name = &stage.name;
        let route = artifact.map(|artifact| artifact.route);
        if let Some(route) = route
            && route.next_stage.is_none()
            && route.blocks_success()
        {
            // The progress stays as it is, so that `resume` runs this stage again once the user has
            // fixed whatever blocked it.
            let outcome = match route.meaning {
                StatusMeaning::Failure => RunOutcome::from_failure_status(name, &route.status),
                _ => RunOutcome::from_undeclared_status(name, &route.status),
            };
            return StageTransition { hit_iteration_cap: false, outcome: Some(outcome) };
        }

        let iteration = self.iteration_number(name);
        self.visits.insert(name.clone(), self.visit_number(name));
        self.iterations.insert(name.clone(), iteration);
        self.context.handoff = None;

        let requested_index = route.map_or(stage.next_stage, |route| route.next_stage);
        let next_index = pipeline.resolve_next_stage(stage_index, route, iteration);
        let hit_iteration_cap = next_index != requested_index;
        self.findings.record_stage_result(pipeline, stage_index, route, hit_iteration_cap);
        self.next_stage = next_index.map(|index| pipeline.stages[index].name.clone());

        if let Some(artifact) = artifact {
            self.context.record_artifact(name, artifact);
            if !hit_iteration_cap {
                self.context.set_handoff(name, artifact);
            }
        }
        if !hit_iteration_cap {
            for &index in &stage.reset_iterations {
                self.iterations.remove(&pipeline.stages[index].name);
            }
        }

        let should_stop =
            next_index.is_none_or(|next| stop_point.stops_between(pipeline, stage_index, next));
        let outcome = should_stop.then(|| self.final_outcome(pipeline));
        StageTransition { hit_iteration_cap, outcome }
    }

    /// Makes `stage` the next one, whatever the routes have said.
    pub fn go_back_to(&mut self, stage: &str) {
        self.next_stage = Some(stage.to_owned());
        self.context.handoff = None;
    }

    /// Returns the outcome of a run that stops at its current position.
    pub fn final_outcome(&self, pipeline: &Pipeline) -> RunOutcome {
        let is_paused = self.next_stage.is_some();
        if let Some(outcome) = self.findings.unsuccessful_outcome(pipeline, is_paused) {
            return outcome;
        }
        match &self.next_stage {
            Some(next_stage) => RunOutcome::Paused(next_stage.clone()),
            None => RunOutcome::Completed,
        }
    }
}

impl StopPoint {
    /// Checks that the pipeline has the named stage, and that a run which starts at the stage at
    /// `start_index` is not already past this stop point.
    pub fn validate(&self, pipeline: &Pipeline, start_index: usize) -> Result<()> {
        let (name, min_index) = match self {
            Self::None => return Ok(()),
            Self::Before(name) => (name, start_index + 1),
            Self::After(name) => (name, start_index),
        };
        if pipeline.stage_index(name)? < min_index {
            let start_name = &pipeline.stages[start_index].name;
            let message =
                format!("the run would end at `{name}` before it has started at `{start_name}`");
            return Err(Error::usage(message).hint("name a later stage to end at"));
        }
        Ok(())
    }

    /// Returns whether the run stops when it moves from stage index `from` to stage index `to`.
    ///
    /// A route that skips over the named stage also stops the run, unless that route starts
    /// another round of a loop.
    pub fn stops_between(&self, pipeline: &Pipeline, from: usize, to: usize) -> bool {
        let (name, compared_index) = match self {
            Self::None => return false,
            Self::Before(name) => (name, to),
            Self::After(name) => (name, from),
        };
        let Ok(stop_index) = pipeline.stage_index(name) else { return false };
        if stop_index == compared_index {
            return true;
        }
        let skips_stop_stage = from < stop_index && stop_index < to;
        skips_stop_stage && !pipeline.is_back_edge(from, to)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::pipeline::Severity;
    use crate::pipeline::config::definition::load;
    use crate::pipeline::run::mock;

    /// The number of stages in a generated pipeline. A route to this index ends the run.
    const GENERATED_STAGE_COUNT: usize = 5;

    /// Simulates a run, and returns the names of the visited stages, joined, and the exit code.
    ///
    /// Each visit to a stage with a contract takes the next of the space-separated `statuses`.
    fn simulate(stages: &str, statuses: &str, stop_point: &StopPoint) -> (String, u8) {
        let (pipeline, diagnostics) = load("", &format!("stages: [{stages}]"));
        let is_valid = diagnostics.iter().all(|diagnostic| diagnostic.severity == Severity::Notice);
        assert!(is_valid, "{diagnostics:?}");

        let mut progress = RunProgress::default();
        let mut statuses = statuses.split(' ');
        let mut visited = String::new();
        let mut index = 0;
        loop {
            let stage = &pipeline.stages[index];
            visited += &stage.name;
            let mut artifact = None;
            if let Some(contract) = &stage.contract {
                let source = format!("status: {}", statuses.next().unwrap());
                artifact = Some(contract.validate_artifact(source).unwrap());
            }
            let transition = progress.advance(&pipeline, index, artifact.as_ref(), stop_point);
            if let Some(outcome) = transition.outcome {
                return (visited, outcome.exit_code());
            }
            index = pipeline.stage_index(progress.next_stage.as_ref().unwrap()).unwrap();
        }
    }

    #[test]
    fn exit_code_reflects_the_last_status_of_every_stage() {
        let review = "{name: R, max_iterations: 2, contract: {routes: {ok: {next_stage: V}, \
                      again: {next_stage: I}, FAILED: {next_stage: I}, must: {next_stage: I, \
                      ignore_max_iterations: true}, blocked: , bad: {next_stage: V, fail: true}}}}";
        let verify = "{name: V, contract: {routes: {ok: , again: {next_stage: R}}}}";
        let stages = format!("{{name: I}}, {review}, {verify}");
        for (statuses, visited, exit_code) in [
            ("ok ok", "IRV", 0),
            ("again ok ok", "IRIRV", 0),
            ("again again ok", "IRIRV", 3),
            ("FAILED FAILED ok", "IRIRV", 3),
            ("again again again ok ok", "IRIRVRV", 0),
            ("again must ok ok", "IRIRIRV", 0),
            ("again blocked", "IRIR", 3),
            ("bad ok", "IRV", 1),
        ] {
            let actual = simulate(&stages, statuses, &StopPoint::None);
            assert_eq!(actual, (visited.to_owned(), exit_code), "{statuses}");
        }

        let stages_with_reset = stages.replace("name: V,", "name: V, reset_iterations: [R],");
        let actual = simulate(&stages_with_reset, "ok again again ok ok", &StopPoint::None);
        assert_eq!(actual, ("IRVRIRV".to_owned(), 0));

        let after_review = StopPoint::After("R".to_owned());
        for (statuses, exit_code) in [("ok", 0), ("again", 3), ("FAILED", 3)] {
            assert_eq!(simulate(&stages, statuses, &after_review), ("IR".to_owned(), exit_code));
        }
    }

    #[test]
    fn route_to_a_fix_stage_later_in_the_list_is_still_a_back_edge() {
        let stages = "{name: R, max_iterations: 2, contract: {routes: {ok: {next_stage: V}, skip: \
                      {next_stage: Z}, again: {next_stage: F}}}}, {name: V, next_stage: Z}, \
                      {name: F, next_stage: R}, {name: Z}";
        assert_eq!(simulate(stages, "again again", &StopPoint::None), ("RFRVZ".to_owned(), 3));
        assert_eq!(simulate(stages, "again skip", &StopPoint::None), ("RFRVZ".to_owned(), 0));

        let before_verify = StopPoint::Before("V".to_owned());
        assert_eq!(simulate(stages, "again ok", &before_verify), ("RFR".to_owned(), 0));
        assert_eq!(simulate(stages, "skip", &before_verify), ("R".to_owned(), 0));
    }

    #[test]
    fn unresolved_findings_survive_every_shape_of_loop() {
        let test = "{name: T, contract: {routes: {ok: {next_stage: S}, FAILED: {next_stage: F}, \
                    again: {next_stage: F}}}}";
        let fix_contract = "contract: {routes: {fixed: {next_stage: T}}}";
        let lenient_fix =
            "{name: F, contract: {routes: {fixed: {next_stage: T}, skip: {next_stage: S}}}}";
        let review = "{name: T, max_iterations: 2, contract: {routes: {ok: {next_stage: S}, \
                      changes_requested: {next_stage: F}}}}";
        for (stages, statuses, visited, exit_code) in [
            (
                format!("{test}, {{name: F, max_iterations: 2, next_stage: T}}, {{name: S}}"),
                "FAILED FAILED",
                "TFTFS",
                3,
            ),
            (
                format!("{test}, {{name: F, max_iterations: 2, {fix_contract}}}, {{name: S}}"),
                "again fixed again fixed",
                "TFTFS",
                3,
            ),
            (
                format!("{test}, {{name: F, max_iterations: 2, {fix_contract}}}, {{name: S}}"),
                "FAILED fixed ok",
                "TFTS",
                0,
            ),
            (format!("{test}, {{name: F}}, {{name: S}}"), "FAILED", "TFS", 3),
            (format!("{test}, {lenient_fix}, {{name: S}}"), "FAILED skip", "TFS", 3),
            (
                format!("{review}, {{name: S, contract: {{routes: {{ok: }}}}}}, {lenient_fix}"),
                "changes_requested fixed changes_requested ok",
                "TFTS",
                3,
            ),
        ] {
            let actual = simulate(&stages, statuses, &StopPoint::None);
            assert_eq!(actual, (visited.to_owned(), exit_code), "{stages}");
        }
    }

    /// Generates the YAML of a pipeline. Each stage has an optional iteration cap and up to three
    /// routes.
    fn any_pipeline_yaml() -> impl Strategy<Value = String> {
        let any_max_iterations = 0..3_u32;
        let any_route_targets = prop::collection::vec(0..=GENERATED_STAGE_COUNT, 0..4);
        let any_stage = (any_max_iterations, any_route_targets);
        prop::collection::vec(any_stage, GENERATED_STAGE_COUNT).prop_map(|stages| {
            let mut yaml = String::new();
            for (index, (max_iterations, targets)) in stages.iter().enumerate() {
                let contract = contract_yaml(targets);
                yaml += &format!(
                    "{{name: S{index}, max_iterations: {max_iterations}, contract: {contract}}},"
                );
            }
            format!("stages: [{yaml}]")
        })
    }

    /// Returns the YAML of a contract with one route to each target, or null if there are none.
    fn contract_yaml(targets: &[usize]) -> String {
        if targets.is_empty() {
            return "~".to_owned();
        }
        let mut routes = String::new();
        for (number, &target) in targets.iter().enumerate() {
            let next_stage =
                if target < GENERATED_STAGE_COUNT { format!("S{target}") } else { "~".to_owned() };
            routes += &format!("r{number}: {{next_stage: {next_stage}}},");
        }
        format!("{{routes: {{{routes}}}}}")
    }

    proptest! {
        #![proptest_config(proptest::test_runner::Config {
            cases: 500,
            ..crate::model::proptest_config()
        })]

        #[test]
        fn the_mock_reaches_the_end_of_any_valid_pipeline(source in any_pipeline_yaml()) {
            let (pipeline, diagnostics) = load("", &source);
            if diagnostics.iter().any(|diagnostic| diagnostic.severity != Severity::Notice) {
                return Ok(());
            }

            let mut progress = RunProgress::default();
            let mut index = 0;
            loop {
                let stage = &pipeline.stages[index];
                let visit = progress.visit_number(&stage.name);
                prop_assert!(pipeline.limits.allows_visit(visit));

                let artifact = stage.contract.as_ref().map(|contract| {
                    let yaml = mock::generate_artifact(&pipeline, index, contract, &progress);
                    contract.validate_artifact(yaml).unwrap()
                });
                let transition =
                    progress.advance(&pipeline, index, artifact.as_ref(), &StopPoint::None);
                if transition.outcome.is_some() {
                    break;
                }
                index = pipeline.stage_index(progress.next_stage.as_ref().unwrap()).unwrap();
            }
        }
    }
}
