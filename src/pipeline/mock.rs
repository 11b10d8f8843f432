//! What the `mock` agent answers to a contract.

use super::contract::{Contract, Route};
use super::definition::Pipeline;
use super::progress::Progress;

/// It takes the first route that leads onward. Routes that each look like progress can still form a
/// circle, so at a stage that it has seen before it takes the shortest way to the end.
pub fn artifact(
    pipeline: &Pipeline,
    at: usize,
    contract: &Contract,
    progress: &Progress,
) -> String {
    let name = &pipeline.stages[at].name;
    let distances = (progress.visit(name) > 1).then(|| pipeline.distances());
    let rank = |route: &&Route| {
        let destination = pipeline.destination(at, Some(route), progress.iteration(name));
        let distance = distances.as_ref().map(|distances| match destination {
            Some(to) => distances[to].map_or(usize::MAX, |distance| distance + 1),
            None if route.is_objection() => pipeline.stages.len(),
            None => 0,
        });
        // An ending that is no success still beats going round for ever, which its distance says.
        let is_avoided = route.is_objection() && (distance.is_none() || destination.is_some());
        (is_avoided, distance, route.next.is_some_and(|to| pipeline.sends_back(at, to)))
    };
    let route = contract.routes.iter().min_by_key(rank);
    route
        .map(|route| contract.example(route, |name| format!("The mock's {name}.")))
        .unwrap_or_default()
}
