//! Decides how a run goes on after a usage limit: with another agent, after a wait, or not at all.
//! This module does no I/O.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use crate::pipeline::graph::outcome::UsageLimit;

/// The time that is added to a reset time, because the vendor's clock may be behind ours.
const RESET_MARGIN: SignedDuration = SignedDuration::from_secs(2);
/// The first wait for a limit with no known reset time. Each further wait is twice as long.
const FIRST_WAIT: SignedDuration = SignedDuration::from_mins(1);
const LONGEST_WAIT: SignedDuration = SignedDuration::from_mins(30);
/// The number of such waits in a row after which the run gives up, which take about a day. An
/// account that is out of credit never resets.
const MAX_WAITS_WITHOUT_RESET_TIME: u32 = 50;

/// The agents that have reached a usage limit during this run.
#[derive(Default)]
pub struct LimitedAgents {
    /// The reset time of each, if it is known.
    resets_at: BTreeMap<&'static str, Option<Timestamp>>,
    /// The number of waits without a known reset time since an attempt last met no limit.
    blind_wait_count: u32,
}

impl LimitedAgents {
    /// Notes that an agent has reached `limit`.
    pub fn add(&mut self, limit: &UsageLimit, now: Timestamp) {
        if let Some(agent) = limit.agent {
            // A time that has passed says nothing about when to try again.
            self.resets_at.insert(agent, limit.resets_at.filter(|time| *time > now));
        }
    }

    /// Notes that an attempt has ended without reaching a limit.
    pub fn record_progress(&mut self) {
        self.blind_wait_count = 0;
    }

    /// Returns whether `agent` is worth trying at the time `now`.
    pub fn is_available(&self, agent: &str, now: Timestamp) -> bool {
        match self.resets_at.get(agent) {
            Some(resets_at) => resets_at.is_some_and(|time| time <= now),
            None => true,
        }
    }

    /// Returns the time at which to try again, when all of `agents` are at their limits or the
    /// verifier is at `limit`. Returns `None` if the run has waited long enough.
    pub fn plan_wait(
        &mut self,
        agents: &[&str],
        limit: &UsageLimit,
        now: Timestamp,
    ) -> Option<Timestamp> {
        let reset_times: Vec<Option<Timestamp>> = match limit.agent {
            Some(_) => {
                agents.iter().filter_map(|agent| self.resets_at.get(agent).copied()).collect()
            }
            None => vec![limit.resets_at.filter(|time| *time > now)],
        };
        let known_time = reset_times.iter().flatten().min();
        let mut wake_time = known_time.and_then(|time| time.checked_add(RESET_MARGIN).ok());
        if reset_times.contains(&None) && self.blind_wait_count < MAX_WAITS_WITHOUT_RESET_TIME {
            let wait = FIRST_WAIT.saturating_mul(2_i32.saturating_pow(self.blind_wait_count));
            let next_try = now.checked_add(wait.min(LONGEST_WAIT)).ok()?;
            wake_time = Some(wake_time.map_or(next_try, |time| time.min(next_try)));
            self.blind_wait_count += 1;
        }
        // The agents with no reset time are tried again after any wait.
        self.resets_at.retain(|_, resets_at| resets_at.is_some());
        wake_time
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Timestamp = Timestamp::UNIX_EPOCH;

    fn limit(agent: &'static str, reset_second: Option<i64>) -> UsageLimit {
        let resets_at = reset_second.map(|second| Timestamp::from_second(second).unwrap());
        UsageLimit { agent: Some(agent), message: String::new(), resets_at }
    }

    #[test]
    fn the_run_waits_for_the_first_agent_to_reset() {
        let mut agents = LimitedAgents::default();
        agents.add(&limit("claude", Some(500)), NOW);
        agents.add(&limit("codex", Some(900)), NOW);
        assert!(!agents.is_available("claude", NOW) && agents.is_available("pi", NOW));

        let wake_time =
            agents.plan_wait(&["claude", "codex"], &limit("codex", Some(900)), NOW).unwrap();
        assert_eq!(wake_time.as_second(), 502);
        assert!(
            agents.is_available("claude", wake_time) && !agents.is_available("codex", wake_time)
        );
    }

    #[test]
    fn without_a_reset_time_the_waits_grow_and_end_after_about_a_day() {
        let mut agents = LimitedAgents::default();
        let mut waits = Vec::new();
        let past_limit = limit("claude", Some(-1));
        loop {
            agents.add(&past_limit, NOW);
            let Some(wake_time) = agents.plan_wait(&["claude"], &past_limit, NOW) else { break };
            assert!(agents.is_available("claude", wake_time));
            waits.push(wake_time.as_second() / 60);
        }
        assert_eq!(waits[..7], [1, 2, 4, 8, 16, 30, 30]);
        assert_eq!(waits.iter().sum::<i64>() / 60, 23);
    }
}
