//! Where the stages can lead.

use std::collections::BTreeSet;

use super::{Pipeline, Stage};
use crate::pipeline::contract::Route;

impl Stage {
    /// The stages that can follow when no cap steps in, and whether the run can end well here.
    fn exits(&self) -> (Vec<usize>, bool) {
        let Some(contract) = &self.contract else {
            return (Vec::from_iter(self.next), self.next.is_none());
        };
        let routes = contract.routes.iter();
        let can_succeed = routes.clone().any(|route| route.next.is_none() && !route.is_failure());
        (routes.filter_map(|route| route.next).collect(), can_succeed)
    }

    fn successors(&self) -> Vec<usize> {
        self.exits().0.into_iter().chain(self.cap.and_then(|cap| cap.next)).collect()
    }
}

impl Pipeline {
    /// Whether going from `from` to `to` asks for more work, which `from` will see again.
    ///
    /// The order of the list does not tell: a stage that fixes comes after the review that it returns to.
    pub fn sends_back(&self, from: usize, to: usize) -> bool {
        let ahead = reach(to, |at| if at == from { Vec::new() } else { self.stages[at].exits().0 });
        let can_get_by = ahead.iter().any(|at| *at != from && self.stages[*at].exits().1);
        self.can_reach(to, from) && (to <= from || !can_get_by)
    }

    fn can_reach(&self, from: usize, to: usize) -> bool {
        self.reachable(from, |_, _| true).contains(&to)
    }

    /// The stages that a run from `start` can visit, taking only the steps that `goes_on` allows.
    pub fn reachable(
        &self,
        start: usize,
        goes_on: impl Fn(usize, usize) -> bool,
    ) -> BTreeSet<usize> {
        reach(start, |at| {
            self.stages[at].successors().into_iter().filter(|to| goes_on(at, *to)).collect()
        })
    }

    /// Where the stage `at` leads in its `iteration`th success, by `route` if it has a contract.
    pub fn destination(&self, at: usize, route: Option<&Route>, iteration: u32) -> Option<usize> {
        let stage = &self.stages[at];
        let wanted = route.map_or(stage.next, |route| route.next);
        let is_exempt = route
            .is_some_and(|route| route.ignores_cap || (route.next.is_none() && route.is_failure()));
        let Some(cap) = stage.cap.filter(|cap| iteration >= cap.iterations && !is_exempt) else {
            return wanted;
        };
        // A cap is there to leave a loop, so it never turns a way out into a way back.
        let is_way_out = !wanted.is_some_and(|to| self.sends_back(at, to));
        if is_way_out && cap.next.is_some_and(|next| self.can_reach(next, at)) {
            wanted
        } else {
            cap.next
        }
    }

    /// For each stage, the fewest steps to an end once the caps are reached. `None` in an endless loop.
    pub fn distances(&self) -> Vec<Option<usize>> {
        let mut sources = vec![Vec::new(); self.stages.len()];
        let mut waiting = BTreeSet::new();
        for (at, stage) in self.stages.iter().enumerate() {
            let routes = stage
                .contract
                .as_ref()
                .map_or(vec![None], |contract| contract.routes.iter().map(Some).collect());
            for route in routes {
                match self.destination(at, route, u32::MAX) {
                    Some(to) => sources[to].push(at),
                    // A failure is an end too, but further than any other.
                    None if route.is_some_and(Route::is_failure) => {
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
}

fn reach(start: usize, successors: impl Fn(usize) -> Vec<usize>) -> BTreeSet<usize> {
    let (mut seen, mut waiting) = (BTreeSet::new(), vec![start]);
    while let Some(at) = waiting.pop() {
        if seen.insert(at) {
            waiting.extend(successors(at));
        }
    }
    seen
}
