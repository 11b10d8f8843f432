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
        let distance = distances
            .as_ref()
            .zip(destination)
            .map(|(distances, to)| distances[to].unwrap_or(usize::MAX));
        (route.is_failure(), distance, route.next.is_some_and(|to| pipeline.sends_back(at, to)))
    };
    let route = contract.routes.iter().min_by_key(rank);
    route
        .map(|route| contract.example(route, |name| format!("The mock's {name}.")))
        .unwrap_or_default()
}
