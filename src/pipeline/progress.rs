//! The way of a run through its stages, as a state machine with no I/O.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::context::RoutedContext;
use super::contract::Artifact;
use super::definition::Pipeline;
use super::findings::UnresolvedFindings;
use super::outcome::RunOutcome;
use super::status::StatusMeaning;
use crate::error::{Error, Result};

/// Stages go by name here, so that a run can be resumed after its file was edited.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RunProgress {
    /// The stage that runs next. `None` once the run has reached the end.
    #[serde(rename = "next")]
    pub next_stage: Option<String>,
    pub context: RoutedContext,
    visits: BTreeMap<String, u32>,
    /// Like `visits`, but `reset_iterations` clears them.
    iterations: BTreeMap<String, u32>,
    #[serde(rename = "objections")]
    findings: UnresolvedFindings,
}

/// Where the user wants the run to stop.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StopPoint {
    #[default]
    None,
    Before(String),
    After(String),
}

/// What a stage's success led to.
#[derive(Debug)]
pub struct StageTransition {
    pub hit_iteration_cap: bool,
    pub outcome: Option<RunOutcome>,
}

impl RunProgress {
    /// The number of the coming visit.
    pub fn visit_number(&self, stage: &str) -> u32 {
        self.visits.get(stage).map_or(1, |count| count.saturating_add(1))
    }

    pub fn iteration_number(&self, stage: &str) -> u32 {
        self.iterations.get(stage).map_or(1, |count| count.saturating_add(1))
    }

    /// Takes the success of the stage `at`, with its artifact if it has a contract.
    pub fn advance(
        &mut self,
        pipeline: &Pipeline,
        at: usize,
        artifact: Option<&Artifact<'_>>,
        boundary: &StopPoint,
    ) -> StageTransition {
        let (stage, route) = (&pipeline.stages[at], artifact.map(|artifact| artifact.route));
        let (name, iteration) = (&stage.name, self.iteration_number(&stage.name));
        if let Some(route) =
            route.filter(|route| route.next_stage.is_none() && route.blocks_success())
        {
            // Nothing moves: `resume` runs this stage again, once the user has cleared its way.
            let ending = match route.meaning {
                StatusMeaning::Failure => RunOutcome::from_failure_status(name, &route.status),
                _ => RunOutcome::from_undeclared_status(name, &route.status),
            };
            return StageTransition { hit_iteration_cap: false, outcome: Some(ending) };
        }
        self.visits.insert(name.clone(), self.visit_number(name));
        self.iterations.insert(name.clone(), iteration);
        self.context.handoff = None;

        let next = pipeline.resolve_next_stage(at, route, iteration);
        let is_capped = next != route.map_or(stage.next_stage, |route| route.next_stage);
        self.findings.record_stage_result(pipeline, at, route, is_capped);
        self.next_stage = next.map(|next| pipeline.stages[next].name.clone());

        if let Some(artifact) = artifact {
            self.context.record_artifact(name, artifact);
            if !is_capped {
                self.context.set_handoff(name, artifact);
            }
        }
        for other in stage.reset_iterations.iter().filter(|_| !is_capped) {
            self.iterations.remove(&pipeline.stages[*other].name);
        }

        let stops = next.is_none_or(|next| boundary.stops_between(pipeline, at, next));
        let well = || self.next_stage.clone().map_or(RunOutcome::Completed, RunOutcome::Paused);
        StageTransition {
            hit_iteration_cap: is_capped,
            outcome: stops.then(|| {
                self.findings.unsuccessful_outcome(pipeline, next.is_some()).unwrap_or_else(well)
            }),
        }
    }
}

impl StopPoint {
    /// Refuses a stage that the pipeline lacks, or that a run from `start` has already passed.
    pub fn validate(&self, pipeline: &Pipeline, start: usize) -> Result<()> {
        let (name, least) = match self {
            Self::None => return Ok(()),
            Self::Before(name) => (name, start + 1),
            Self::After(name) => (name, start),
        };
        if pipeline.stage_index(name)? < least {
            let start = &pipeline.stages[start].name;
            return Err(Error::usage(format!(
                "the run would end at `{name}` before it has started at `{start}`"
            ))
            .hint("name a later stage to end at"));
        }
        Ok(())
    }

    /// Also a route that leaps over the boundary stops there, unless it is a loop's way round.
    pub fn stops_between(&self, pipeline: &Pipeline, from: usize, to: usize) -> bool {
        let (name, at) = match self {
            Self::None => return false,
            Self::Before(name) => (name, to),
            Self::After(name) => (name, from),
        };
        pipeline.stage_index(name).is_ok_and(|boundary| {
            boundary == at || (from < boundary && boundary < to && !pipeline.is_back_edge(from, to))
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::pipeline::definition::load;
    use crate::pipeline::{Severity, mock};

    /// The stages visited and the exit code, when contract stages answer with `statuses` in turn.
    fn walk(stages: &str, statuses: &str, boundary: &StopPoint) -> (String, u8) {
        let (pipeline, problems) = load("", &format!("stages: [{stages}]"));
        assert!(
            problems.iter().all(|problem| problem.severity == Severity::Notice),
            "{problems:?}"
        );
        let (mut progress, mut statuses, mut path, mut at) =
            (RunProgress::default(), statuses.split(' '), String::new(), 0);
        loop {
            path += &pipeline.stages[at].name;
            let contract = pipeline.stages[at].contract.as_ref();
            let artifact = contract.map(|contract| {
                contract.validate_artifact(format!("status: {}", statuses.next().unwrap())).unwrap()
            });
            match progress.advance(&pipeline, at, artifact.as_ref(), boundary).outcome {
                Some(ending) => return (path, ending.exit_code()),
                None => at = pipeline.stage_index(progress.next_stage.as_ref().unwrap()).unwrap(),
            }
        }
    }

    #[test]
    fn the_exit_code_tells_the_last_word_of_every_stage() {
        let review = "{name: R, max_iterations: 2, contract: {routes: {ok: {next_stage: V}, \
                      again: {next_stage: I}, FAILED: {next_stage: I}, must: {next_stage: I, \
                      ignore_max_iterations: true}, blocked: , bad: {next_stage: V, fail: true}}}}";
        let verify = "{name: V, contract: {routes: {ok: , again: {next_stage: R}}}}";
        let stages = format!("{{name: I}}, {review}, {verify}");
        for (statuses, path, code) in [
            ("ok ok", "IRV", 0),
            ("again ok ok", "IRIRV", 0),
            ("again again ok", "IRIRV", 3),
            ("FAILED FAILED ok", "IRIRV", 3),
            ("again again again ok ok", "IRIRVRV", 0),
            ("again must ok ok", "IRIRIRV", 0),
            ("again blocked", "IRIR", 3),
            ("bad ok", "IRV", 1),
        ] {
            assert_eq!(
                walk(&stages, statuses, &StopPoint::None),
                (path.to_owned(), code),
                "{statuses}"
            );
        }
        let resetting = stages.replace("name: V,", "name: V, reset_iterations: [R],");
        assert_eq!(
            walk(&resetting, "ok again again ok ok", &StopPoint::None),
            ("IRVRIRV".to_owned(), 0)
        );
        for (statuses, code) in [("ok", 0), ("again", 3), ("FAILED", 3)] {
            assert_eq!(
                walk(&stages, statuses, &StopPoint::After("R".to_owned())),
                ("IR".to_owned(), code)
            );
        }
    }

    #[test]
    fn a_fixing_stage_later_in_the_list_is_still_a_way_back() {
        let stages = "{name: R, max_iterations: 2, contract: {routes: {ok: {next_stage: V}, skip: \
                      {next_stage: Z}, again: {next_stage: F}}}}, {name: V, next_stage: Z}, \
                      {name: F, next_stage: R}, {name: Z}";
        assert_eq!(walk(stages, "again again", &StopPoint::None), ("RFRVZ".to_owned(), 3));
        assert_eq!(walk(stages, "again skip", &StopPoint::None), ("RFRVZ".to_owned(), 0));
        assert_eq!(
            walk(stages, "again ok", &StopPoint::Before("V".to_owned())),
            ("RFR".to_owned(), 0)
        );
        assert_eq!(walk(stages, "skip", &StopPoint::Before("V".to_owned())), ("R".to_owned(), 0));
    }

    #[test]
    fn no_shape_of_loop_loses_an_objection() {
        let test = "{name: T, contract: {routes: {ok: {next_stage: S}, FAILED: {next_stage: F}, \
                    again: {next_stage: F}}}}";
        let fix = "contract: {routes: {fixed: {next_stage: T}}}";
        let lenient_fix =
            "{name: F, contract: {routes: {fixed: {next_stage: T}, skip: {next_stage: S}}}}";
        let review = "{name: T, max_iterations: 2, contract: {routes: {ok: {next_stage: S}, \
                      changes_requested: {next_stage: F}}}}";
        for (stages, statuses, path, code) in [
            (
                format!("{test}, {{name: F, max_iterations: 2, next_stage: T}}, {{name: S}}"),
                "FAILED FAILED",
                "TFTFS",
                3,
            ),
            (
                format!("{test}, {{name: F, max_iterations: 2, {fix}}}, {{name: S}}"),
                "again fixed again fixed",
                "TFTFS",
                3,
            ),
            (
                format!("{test}, {{name: F, max_iterations: 2, {fix}}}, {{name: S}}"),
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
            assert_eq!(
                walk(&stages, statuses, &StopPoint::None),
                (path.to_owned(), code),
                "{stages}"
            );
        }
    }

    /// Five stages, each with a cap or none, and up to three routes. A target of 5 is the end.
    fn any_stages() -> impl Strategy<Value = String> {
        prop::collection::vec((0..3, prop::collection::vec(0..6, 0..4)), 5).prop_map(|stages| {
            let stage = |(at, (cap, targets)): (usize, &(i32, Vec<i32>))| {
                let route = |(number, to): (usize, &i32)| {
                    format!(
                        "r{number}: {{next_stage: {}}},",
                        if *to < 5 { format!("S{to}") } else { "~".to_owned() }
                    )
                };
                let routes: String = targets.iter().enumerate().map(route).collect();
                let contract = if routes.is_empty() {
                    "~".to_owned()
                } else {
                    format!("{{routes: {{{routes}}}}}")
                };
                format!("{{name: S{at}, max_iterations: {cap}, contract: {contract}}},")
            };
            format!("stages: [{}]", stages.iter().enumerate().map(stage).collect::<String>())
        })
    }

    proptest! {
        #![proptest_config(proptest::test_runner::Config { cases: 500, ..crate::model::proptest_config() })]

        #[test]
        fn the_mock_reaches_the_end_of_any_valid_pipeline(source in any_stages()) {
            let (pipeline, problems) = load("", &source);
            let (mut progress, mut at) = (RunProgress::default(), 0);
            while problems.iter().all(|problem| problem.severity == Severity::Notice) {
                let (stage, visit) = (&pipeline.stages[at], progress.visit_number(&pipeline.stages[at].name));
                prop_assert!(pipeline.limits.allows_visit(visit));
                let artifact = stage.contract.as_ref().map(
                    |contract| contract.validate_artifact(mock::generate_artifact(
                        &pipeline,
                        at,
                        contract,
                        &progress,
                    )).unwrap()
                );
                match progress.advance(&pipeline, at, artifact.as_ref(), &StopPoint::None).outcome {
                    Some(_) => break,
                    None => at = pipeline.stage_index(progress.next_stage.as_ref().unwrap()).unwrap(),
                }
            }
        }
    }
}
