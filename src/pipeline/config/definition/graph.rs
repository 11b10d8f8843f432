//! Treats a pipeline as a directed graph of stages, to find its loops, its exits and the stages
//! that a run can reach.
//!
//! A stage's cap is its `max_iterations`, which forces the run out of a loop. A route is one status
//! in a stage's contract, together with the stage that the status leads to.

use std::collections::BTreeSet;

use super::{Pipeline, Stage};
use crate::pipeline::config::contract::ContractRoute;
use crate::pipeline::config::status::{self, StatusMeaning};

/// How every stage relates to one particular stage, the target. Both lists are indexed by stage.
#[derive(Debug, Clone)]
pub struct Reachability {
    /// Whether each stage can lead to the target.
    reaches_target: Vec<bool>,
    /// Whether each stage can lead to a successful end without visiting the target, and without
    /// being redirected by an iteration cap.
    succeeds_without_target: Vec<bool>,
}

impl Stage {
    /// Returns each way in which the stage can continue, as a route and the stage that it leads to.
    /// A stage without a contract has a single transition, which has no route.
    pub(super) fn transitions(&self) -> Vec<(Option<&ContractRoute>, Option<usize>)> {
        match &self.contract {
            Some(contract) => {
                contract.routes.iter().map(|route| (Some(route), route.next_stage)).collect()
            }
            None => vec![(None, self.next_stage)],
        }
    }

    /// Returns the stages that can follow this one, including the one that its cap leads to.
    fn successors(&self) -> Vec<usize> {
        let mut successors = self.successors_without_cap();
        if let Some(cap) = self.iteration_cap
            && let Some(next_stage) = cap.next_stage
        {
            successors.push(next_stage);
        }
        successors
    }

    fn successors_without_cap(&self) -> Vec<usize> {
        self.transitions().into_iter().filter_map(|(_, next_stage)| next_stage).collect()
    }

    /// Returns the number of transitions that end the run.
    fn exit_count(&self) -> usize {
        self.transitions().iter().filter(|(_, next_stage)| next_stage.is_none()).count()
    }

    /// Returns whether the stage has a transition that ends the run and allows it to be a success.
    fn has_successful_exit(&self) -> bool {
        self.transitions().into_iter().any(|(route, next_stage)| {
            next_stage.is_none() && !route.is_some_and(ContractRoute::blocks_success)
        })
    }
}

impl Pipeline {
    /// Returns whether going from `from` to `to` starts another round of a loop, so that `from`
    /// runs again.
    ///
    /// The order of the stages is not enough to tell, because a stage that makes fixes may be
    /// listed after its review. If the fixing stage can also lead to a successful end without the
    /// review, the edge to that stage is a back edge only if the edge is a request for more work.
    pub fn is_back_edge(&self, from: usize, to: usize) -> bool {
        let reachability = self.reachability(from);
        if !reachability.reaches_target[to] {
            return false;
        }
        to <= from || !reachability.succeeds_without_target[to] || self.requests_work(from, to)
    }

    /// Returns whether `from` has routes to `to`, and all of them ask for more work. A route asks
    /// for more work if it blocks success, or if a review with a cap chooses it over an approval.
    fn requests_work(&self, from: usize, to: usize) -> bool {
        let stage = &self.stages[from];
        let is_cap_target = stage.iteration_cap.is_some_and(|cap| cap.next_stage == Some(to));
        let replaces_approval = !is_cap_target && self.is_capped_review(from, to);
        let is_request = |route: &ContractRoute| {
            route.blocks_success() || (replaces_approval && route.meaning != StatusMeaning::Success)
        };

        let mut transitions = stage.transitions();
        transitions.retain(|(_, next_stage)| *next_stage == Some(to));
        !transitions.is_empty()
            && transitions.iter().all(|(route, _)| route.is_some_and(is_request))
    }

    /// Returns whether `from` has an iteration cap, and a route that lets the work pass without
    /// going to `to`.
    fn is_capped_review(&self, from: usize, to: usize) -> bool {
        let stage = &self.stages[from];
        let Some(cap) = stage.iteration_cap else { return false };
        let Some(contract) = &stage.contract else { return false };
        let reaches_review = &self.reachability(from).reaches_target;

        let mut other_routes = contract.routes.iter().filter(|route| route.next_stage != Some(to));
        other_routes.any(|route| {
            let leaves_loop = route.next_stage == cap.next_stage
                || route.next_stage.is_none_or(|next_stage| !reaches_review[next_stage]);
            route.meaning == StatusMeaning::Success || (leaves_loop && !route.blocks_success())
        })
    }

    /// Treats an undeclared status as a success if it is the only exit that a run can reach, since
    /// the run could never succeed otherwise. A status that reads like a failure stays undeclared.
    pub(super) fn mark_sole_exit_as_success(&mut self) {
        let is_reachable = self.reachable_from_first_stage();
        let stages_with_exits: Vec<usize> = (0..self.stages.len())
            .filter(|index| is_reachable[*index] && self.stages[*index].exit_count() > 0)
            .collect();
        let [last_index] = stages_with_exits[..] else { return };
        let last_stage = &mut self.stages[last_index];
        if last_stage.exit_count() != 1 {
            return;
        }

        let Some(contract) = &mut last_stage.contract else { return };
        for route in &mut contract.routes {
            let is_undeclared_exit =
                route.next_stage.is_none() && route.meaning == StatusMeaning::Undeclared;
            if is_undeclared_exit && !status::may_be_failure(&route.status) {
                route.meaning = StatusMeaning::Success;
            }
        }
    }

    /// Returns whether a run can get from stage `from` to stage `to`, in zero or more steps.
    pub fn can_reach(&self, from: usize, to: usize) -> bool {
        self.reachability(to).reaches_target[from]
    }

    /// Returns whether the stage can choose to leave its loops, by a route that does not block
    /// success. Any other stage can only loop back or block success.
    pub fn can_approve(&self, stage_index: usize) -> bool {
        let Some(contract) = &self.stages[stage_index].contract else { return false };
        contract.routes.iter().any(|route| {
            let loops_back = route.next_stage.is_some_and(|to| self.is_back_edge(stage_index, to));
            !route.blocks_success() && !loops_back
        })
    }

    /// Returns, for each stage, whether a run that starts at the first stage can visit it.
    pub(super) fn reachable_from_first_stage(&self) -> Vec<bool> {
        self.reachable_stages(0, |_from, _to| true)
    }

    /// Returns, for each stage, whether a run from `start` can visit it. The run only goes from one
    /// stage to another if `allows_edge(from, to)` is true.
    pub fn reachable_stages(
        &self,
        start: usize,
        allows_edge: impl Fn(usize, usize) -> bool,
    ) -> Vec<bool> {
        let edges = self.edges(Stage::successors).filter(|(from, to)| allows_edge(*from, *to));
        self.mark_reachable(vec![start], edges)
    }

    /// Returns the stage that runs after the one at `stage_index` has passed in `iteration`, or
    /// `None` if the run ends. `route` is the route that the stage chose, if it has a contract.
    pub fn resolve_next_stage(
        &self,
        stage_index: usize,
        route: Option<&ContractRoute>,
        iteration: u32,
    ) -> Option<usize> {
        let stage = &self.stages[stage_index];
        let requested = route.map_or(stage.next_stage, |route| route.next_stage);
        let Some(cap) = stage.iteration_cap else { return requested };
        let is_exempt_from_cap = route.is_some_and(|route| {
            let is_unsuccessful_exit = route.next_stage.is_none() && route.blocks_success();
            route.ignores_iteration_cap || is_unsuccessful_exit
        });
        if iteration < cap.max_iterations || is_exempt_from_cap {
            return requested;
        }

        // A cap exists to leave a loop, so it never sends a run that is leaving back into the loop.
        let is_leaving_loop = !requested.is_some_and(|to| self.is_back_edge(stage_index, to));
        if is_leaving_loop && cap.next_stage.is_some_and(|to| self.can_reach(to, stage_index)) {
            return requested;
        }
        cap.next_stage
    }

    /// Returns, for each stage, the fewest steps to an end of the run once every iteration cap has
    /// been reached. The distance is `None` for a stage that can only lead into an endless loop.
    pub fn distances_to_end(&self) -> Vec<Option<usize>> {
        // An unsuccessful exit is an end too, but counts as further away than any successful one.
        // No shortest path has as many steps as there are stages, so that number is large enough.
        let unsuccessful_exit_distance = self.stages.len();
        let iteration_past_every_cap = u32::MAX;
        let mut predecessors = vec![Vec::new(); self.stages.len()];
        // This is a priority queue of distances and stage indexes, with the nearest stage first.
        let mut queue = BTreeSet::new();
        for (index, stage) in self.stages.iter().enumerate() {
            for (route, _) in stage.transitions() {
                if let Some(to) = self.resolve_next_stage(index, route, iteration_past_every_cap) {
                    predecessors[to].push(index);
                } else if route.is_some_and(ContractRoute::blocks_success) {
                    queue.insert((unsuccessful_exit_distance, index));
                } else {
                    queue.insert((0, index));
                }
            }
        }

        let mut distances = vec![None; self.stages.len()];
        while let Some((distance, index)) = queue.pop_first() {
            if distances[index].is_some() {
                continue;
            }
            distances[index] = Some(distance);
            for predecessor in &predecessors[index] {
                queue.insert((distance + 1, *predecessor));
            }
        }
        distances
    }

    /// Returns how every stage relates to the stage `target`. The result is cached in that stage.
    fn reachability(&self, target: usize) -> &Reachability {
        self.stages[target].reachability.get_or_init(|| self.compute_reachability(target))
    }

    fn compute_reachability(&self, target: usize) -> Reachability {
        // Both searches start at the destination, and follow the edges backwards.
        let reverse = |(from, to)| (to, from);
        let all_edges = self.edges(Stage::successors);
        let reaches_target = self.mark_reachable(vec![target], all_edges.map(reverse));

        let successful_ends = (0..self.stages.len())
            .filter(|index| *index != target && self.stages[*index].has_successful_exit())
            .collect();
        let other_edges =
            self.edges(Stage::successors_without_cap).filter(|(from, _)| *from != target);
        let succeeds_without_target =
            self.mark_reachable(successful_ends, other_edges.map(reverse));

        Reachability { reaches_target, succeeds_without_target }
    }

    /// Returns a `(from, to)` pair of indexes for every stage and each of its `successors`.
    fn edges(&self, successors: fn(&Stage) -> Vec<usize>) -> impl Iterator<Item = (usize, usize)> {
        self.stages
            .iter()
            .enumerate()
            .flat_map(move |(from, stage)| successors(stage).into_iter().map(move |to| (from, to)))
    }

    /// Returns, for each stage, whether it is in `starts` or can be reached from them by `edges`.
    fn mark_reachable(
        &self,
        starts: Vec<usize>,
        edges: impl Iterator<Item = (usize, usize)>,
    ) -> Vec<bool> {
        let mut successors = vec![Vec::new(); self.stages.len()];
        for (from, to) in edges {
            successors[from].push(to);
        }

        let mut is_reachable = vec![false; self.stages.len()];
        let mut pending = starts;
        while let Some(index) = pending.pop() {
            is_reachable[index] = true;
            // `append` empties the list, so each edge is followed once even if there are loops.
            pending.append(&mut successors[index]);
        }
        is_reachable
    }
}
