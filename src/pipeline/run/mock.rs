//! Generates the artifact (the YAML result file) that the mock agent writes for a stage.
//!
//! The stage's contract declares the artifact's fields, and its routes. A route is a status that
//! the artifact may report, together with the stage that it leads to.

use crate::pipeline::config::contract::{Contract, ContractRoute};
use crate::pipeline::config::definition::Pipeline;
use crate::pipeline::graph::progress::RunProgress;

/// The cost of a route. The mock takes the cheapest route, and compares the fields in the order in
/// which they are declared.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct RouteCost {
    /// Whether the route is a last resort, because the run cannot succeed while the stage has this
    /// status. It is `false` for a route that ends the run on a later visit to the stage.
    is_avoided: bool,
    /// The number of steps to the end of the run, or `None` on the first visit to the stage.
    /// An unsuccessful end counts as `stages.len()`, which is more than any successful path. An
    /// endless loop counts as `usize::MAX`.
    distance_to_end: Option<usize>,
    loops_back: bool,
}

/// Returns an artifact that meets `contract`, the contract of the stage at `stage_index`.
///
/// On its first visit to a stage, the mock takes the first route that moves forward. Routes that
/// each look like progress can still form a cycle, so on later visits it takes the shortest way to
/// the end of the run.
pub fn generate_artifact(
    pipeline: &Pipeline,
    stage_index: usize,
    contract: &Contract,
    progress: &RunProgress,
) -> String {
    let stage_name = &pipeline.stages[stage_index].name;
    let iteration = progress.iteration_number(stage_name);
    // A pipeline can reset a stage's iteration number, but never its visit number.
    let is_revisit = progress.visit_number(stage_name) > 1;
    let distances = is_revisit.then(|| pipeline.distances_to_end());

    let cost = |route: &ContractRoute| {
        let next_stage = pipeline.resolve_next_stage(stage_index, Some(route), iteration);
        let distance_to_end = distances.as_ref().map(|distances| match next_stage {
            Some(to) => distances[to].map_or(usize::MAX, |distance| distance + 1),
            None if route.blocks_success() => pipeline.stages.len(),
            None => 0,
        });
        // An unsuccessful end is better than looping forever. On a revisit such a route is
        // therefore ranked by its distance, which puts it after any successful end and before an
        // endless loop.
        let is_exit_on_revisit = is_revisit && next_stage.is_none();
        RouteCost {
            is_avoided: route.blocks_success() && !is_exit_on_revisit,
            distance_to_end,
            loops_back: route.next_stage.is_some_and(|to| pipeline.is_back_edge(stage_index, to)),
        }
    };
    let Some(route) = contract.routes.iter().min_by_key(|route| cost(route)) else {
        return String::new();
    };
    contract.example_artifact(route, |field| format!("The mock's {field}."))
}
