//! What the `mock` agent answers to a contract.

use super::contract::{Contract, ContractRoute};
use super::definition::Pipeline;
use super::progress::RunProgress;

/// It takes the first route that leads onward. Routes that each look like progress can still form a
/// circle, so at a stage that it has seen before it takes the shortest way to the end.
pub fn generate_artifact(
    pipeline: &Pipeline,
    at: usize,
    contract: &Contract,
    progress: &RunProgress,
) -> String {
    let name = &pipeline.stages[at].name;
    let distances = (progress.visit_number(name) > 1).then(|| pipeline.distances_to_end());
    let rank = |route: &&ContractRoute| {
        let destination =
            pipeline.resolve_next_stage(at, Some(route), progress.iteration_number(name));
        let distance = distances.as_ref().map(|distances| match destination {
            Some(to) => distances[to].map_or(usize::MAX, |distance| distance + 1),
            None if route.blocks_success() => pipeline.stages.len(),
            None => 0,
        });
        // An ending that is no success still beats going round for ever, which its distance says.
        let is_avoided = route.blocks_success() && (distance.is_none() || destination.is_some());
        (is_avoided, distance, route.next_stage.is_some_and(|to| pipeline.is_back_edge(at, to)))
    };
    let route = contract.routes.iter().min_by_key(rank);
    route
        .map(|route| contract.example_artifact(route, |name| format!("The mock's {name}.")))
        .unwrap_or_default()
}
