//! Where the stages can lead.

use std::collections::BTreeSet;

use super::{Pipeline, Stage};
use crate::pipeline::contract::ContractRoute;
use crate::pipeline::status::{self, StatusMeaning};

/// How every stage stands to one of them.
#[derive(Debug, Clone)]
pub struct Reachability {
    /// Whether it can lead to that one.
    leads_here: Vec<bool>,
    /// Whether it can lead to a good end without that one, and with no cap's help.
    gets_by: Vec<bool>,
}

impl Stage {
    /// A stage without a contract has one way on, which is no route.
    pub(super) fn transitions(&self) -> Vec<(Option<&ContractRoute>, Option<usize>)> {
        match &self.contract {
            Some(contract) => {
                contract.routes.iter().map(|route| (Some(route), route.next_stage)).collect()
            }
            None => vec![(None, self.next_stage)],
        }
    }

    fn successors(&self) -> impl Iterator<Item = usize> {
        self.transitions()
            .into_iter()
            .map(|(_, next)| next)
            .chain(self.iteration_cap.map(|cap| cap.next_stage))
            .flatten()
    }
}

impl Pipeline {
    /// Whether going from `from` to `to` is a loop's way round, after which `from` runs again.
    ///
    /// The order of the list does not tell: a stage that fixes may come after its review. Where
    /// that stage can also leave the loop, the way back is the one that objects to the work, or
    /// that a stage with a cap takes in place of its success.
    pub fn is_back_edge(&self, from: usize, to: usize) -> bool {
        let Reachability { leads_here, gets_by } = self.bearings(from);
        let ways = self.stages[from].transitions();
        let mut there = ways.iter().filter(|(_, next)| *next == Some(to)).peekable();
        let is_success = |route: &ContractRoute| route.meaning == StatusMeaning::Success;
        // A review has another way, by which it lets the work pass.
        let is_capped_review = self.stages[from].iteration_cap.is_some_and(|cap| {
            ways.iter().filter(|(_, next)| *next != Some(to)).any(|(route, next)| {
                let leaves_loop =
                    *next == cap.next_stage || next.is_none_or(|next| !leads_here[next]);
                route.is_some_and(|route| {
                    is_success(route) || (leaves_loop && !route.blocks_success())
                })
            })
        });
        let is_way_of_cap =
            self.stages[from].iteration_cap.is_some_and(|cap| cap.next_stage == Some(to));
        let asks_for_work = |route: &ContractRoute| {
            route.blocks_success() || (is_capped_review && !is_success(route) && !is_way_of_cap)
        };
        let is_requested =
            there.peek().is_some() && there.all(|(route, _)| route.is_some_and(asks_for_work));
        leads_here[to] && (to <= from || !gets_by[to] || is_requested)
    }

    /// Makes the only ending that a run can reach a success, as there is no other way to have one.
    pub(super) fn mark_sole_exit_as_success(&mut self) {
        let reachable = self.reachable_stages(0, |_, _| true);
        let stages = || (0..self.stages.len()).filter(|at| reachable[*at]);
        let endings = |at: usize| {
            self.stages[at].transitions().iter().filter(|(_, next)| next.is_none()).count()
        };
        if stages().map(endings).sum::<usize>() != 1 {
            return;
        }
        let Some(last) = stages().find(|at| endings(*at) == 1) else { return };
        for route in self.stages[last].contract.iter_mut().flat_map(|contract| &mut contract.routes)
        {
            let is_undeclared_ending =
                route.next_stage.is_none() && route.meaning == StatusMeaning::Undeclared;
            if is_undeclared_ending && !status::may_be_failure(&route.status) {
                route.meaning = StatusMeaning::Success;
            }
        }
    }

    pub fn can_reach(&self, from: usize, to: usize) -> bool {
        self.bearings(to).leads_here[from]
    }

    /// Whether the stage could choose to leave its loops. One that cannot only hands its work back.
    pub fn can_approve(&self, at: usize) -> bool {
        let is_onward = |route: &ContractRoute| {
            !route.blocks_success() && !route.next_stage.is_some_and(|to| self.is_back_edge(at, to))
        };
        self.stages[at]
            .contract
            .as_ref()
            .is_some_and(|contract| contract.routes.iter().any(is_onward))
    }

    /// The stages that a run from `start` can visit, taking only the steps that `goes_on` allows.
    pub fn reachable_stages(
        &self,
        start: usize,
        goes_on: impl Fn(usize, usize) -> bool,
    ) -> Vec<bool> {
        let steps = self
            .steps(|stage| stage.successors().collect())
            .filter(|(from, to)| goes_on(*from, *to));
        self.spread(vec![start], steps)
    }

    /// Where the stage `at` leads in its `iteration`th success, by `route` if it has a contract.
    pub fn resolve_next_stage(
        &self,
        at: usize,
        route: Option<&ContractRoute>,
        iteration: u32,
    ) -> Option<usize> {
        let stage = &self.stages[at];
        let wanted = route.map_or(stage.next_stage, |route| route.next_stage);
        let is_exempt = route.is_some_and(|route| {
            route.ignores_iteration_cap || (route.next_stage.is_none() && route.blocks_success())
        });
        let Some(cap) =
            stage.iteration_cap.filter(|cap| iteration >= cap.max_iterations && !is_exempt)
        else {
            return wanted;
        };
        // A cap is there to leave a loop, so it never turns a way out into a way back.
        let is_way_out = !wanted.is_some_and(|to| self.is_back_edge(at, to));
        if is_way_out && cap.next_stage.is_some_and(|next| self.can_reach(next, at)) {
            wanted
        } else {
            cap.next_stage
        }
    }

    /// For each stage, the fewest steps to an end once the caps are reached. `None` in an endless loop.
    pub fn distances_to_end(&self) -> Vec<Option<usize>> {
        let (mut sources, mut waiting) = (vec![Vec::new(); self.stages.len()], BTreeSet::new());
        for (at, stage) in self.stages.iter().enumerate() {
            for (route, _) in stage.transitions() {
                match self.resolve_next_stage(at, route, u32::MAX) {
                    Some(to) => sources[to].push(at),
                    // A failure is an end too, but further than any other.
                    None if route.is_some_and(ContractRoute::blocks_success) => {
                        _ = waiting.insert((self.stages.len(), at))
                    }
                    None => _ = waiting.insert((0, at)),
                }
            }
        }
        let mut distances = vec![None; self.stages.len()];
        while let Some((distance, at)) = waiting.pop_first() {
            if distances[at].is_none() {
                distances[at] = Some(distance);
                waiting.extend(sources[at].iter().map(|source| (distance + 1, *source)));
            }
        }
        distances
    }

    fn bearings(&self, at: usize) -> &Reachability {
        self.stages[at].reachability.get_or_init(|| {
            let backward = |(from, to)| (to, from);
            let uncapped = self.steps(|stage| {
                stage.transitions().into_iter().filter_map(|(_, next)| next).collect()
            });
            let ends_well = |other: &usize| {
                self.stages[*other].transitions().into_iter().any(|(route, next)| {
                    next.is_none() && !route.is_some_and(ContractRoute::blocks_success)
                })
            };
            let good_ends =
                (0..self.stages.len()).filter(|other| *other != at).filter(ends_well).collect();
            Reachability {
                leads_here: self.spread(
                    vec![at],
                    self.steps(|stage| stage.successors().collect()).map(backward),
                ),
                gets_by: self
                    .spread(good_ends, uncapped.filter(|(from, _)| *from != at).map(backward)),
            }
        })
    }

    fn steps(&self, targets: fn(&Stage) -> Vec<usize>) -> impl Iterator<Item = (usize, usize)> {
        self.stages
            .iter()
            .enumerate()
            .flat_map(move |(from, stage)| targets(stage).into_iter().map(move |to| (from, to)))
    }

    /// Marks the stages that `steps` lead to from those that are `waiting`.
    fn spread(
        &self,
        mut waiting: Vec<usize>,
        steps: impl Iterator<Item = (usize, usize)>,
    ) -> Vec<bool> {
        let (mut targets, mut marked) =
            (vec![Vec::new(); self.stages.len()], vec![false; self.stages.len()]);
        steps.for_each(|(from, to)| targets[from].push(to));
        while let Some(at) = waiting.pop() {
            marked[at] = true;
            waiting.append(&mut targets[at]);
        }
        marked
    }
}
