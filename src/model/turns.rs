//! Whose turn it is in a session, and who may write it: the one state machine of leases and turns.
//!
//! Turns are numbered from 1 and end in that order. Each is claimed at most once, so its number is
//! also the epoch of its lease. There is one way to recover: a lease lapses, and its turn ends as
//! interrupted. Times are microseconds by the store's clock.

use serde::{Deserialize, Serialize};

use super::event::TurnOutcome;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TurnQueue {
    sent: u32,
    ended: u32,
    /// The turns up to this one are to be cancelled.
    stopped: u32,
    /// On the turn after `ended`.
    #[serde(rename = "hold")]
    lease: Option<Hold>,
    /// Whether the waiting turns need the user's word, as the turn before them did not complete.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_paused: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Hold {
    key: String,
    length: i64,
    expires_at: i64,
    /// How many of its holder's events are stored.
    written: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ClaimResult {
    Acquired,
    /// By this very key, whose holder has missed our answer.
    AlreadyHeld,
}

impl TurnQueue {
    pub fn sent_count(&self) -> u32 {
        self.sent
    }

    /// The turn that runs, or else the next that waits.
    pub fn current(&self) -> Option<u32> {
        (self.ended < self.sent).then_some(self.ended + 1)
    }

    pub fn is_leased(&self) -> bool {
        self.lease.is_some()
    }

    pub fn is_leased_with(&self, key: &str) -> bool {
        self.lease.as_ref().is_some_and(|hold| hold.key == key)
    }

    pub fn is_stopped(&self) -> bool {
        self.ended < self.stopped
    }

    /// Returns the last turn that has ended or is to be cancelled.
    pub fn last_ended_or_stopped(&self) -> u32 {
        self.ended.max(self.stopped)
    }

    /// Returns how many turns wait until the user releases them.
    pub fn paused_count(&self) -> u32 {
        if self.is_paused { self.sent - self.ended } else { 0 }
    }

    /// Keeps the waiting turns from running, after a turn that did not complete. They were written
    /// for its success, unless the user has stopped it and sent them since.
    pub fn pause(&mut self) {
        self.is_paused = self.current().is_some() && self.stopped < self.ended;
    }

    pub fn unpause(&mut self) {
        self.is_paused = false;
    }

    /// When [`Self::settle`] next has something to do.
    pub fn next_expiry(&self) -> Option<i64> {
        self.lease.as_ref().map(|hold| hold.expires_at).or(self.is_stopped().then_some(0))
    }

    /// Answers the new turn's number.
    pub fn enqueue(&mut self) -> u32 {
        self.unpause();
        self.sent += 1;
        self.sent
    }

    /// Has the turn that runs cancelled, and then all that now wait.
    pub fn stop(&mut self) {
        self.unpause();
        self.stopped = self.sent;
    }

    /// Makes the lease lapse now, as its holder is known to be gone.
    pub fn revoke_lease(&mut self) {
        self.lease.iter_mut().for_each(|hold| hold.expires_at = 0);
    }

    /// For a copy, in which nothing may run that may run in the original.
    pub fn cancel_all_and_revoke(&mut self) {
        if self.current().is_some() {
            self.stop();
            self.revoke_lease();
            self.lease.iter_mut().for_each(|hold| hold.key.clear());
        }
    }

    /// Ends the next turn that nobody else will, and answers it. Call this until it answers `None`.
    pub fn expire_next(&mut self, now: i64) -> Option<(u32, TurnOutcome)> {
        self.next_expiry().filter(|due| *due <= now)?;
        let outcome =
            if self.is_leased() { TurnOutcome::Interrupted } else { TurnOutcome::Cancelled };
        self.end_turn();
        self.pause();
        Some((self.ended, outcome))
    }

    pub fn claim(&mut self, turn: u32, key: &str, length: i64, now: i64) -> Option<ClaimResult> {
        if self.is_leased() {
            return self.renew(turn, key, now).map(|_| ClaimResult::AlreadyHeld);
        }
        (self.current() == Some(turn) && !self.is_stopped() && !self.is_paused).then(|| {
            let expires_at = now.saturating_add(length);
            self.lease = Some(Hold { key: key.to_owned(), length, expires_at, written: 0 });
            ClaimResult::Acquired
        })
    }

    /// Renews a lease for `count` events, of which its holder sent `first` before. It answers how
    /// many of these are stored already, or `None` if the lease is not the holder's to write under.
    pub fn record_write(
        &mut self,
        epoch: u32,
        key: &str,
        first: u64,
        count: u64,
        now: i64,
    ) -> Option<u64> {
        let hold = self.renew(epoch, key, now)?;
        let stored = hold.written.checked_sub(first)?;
        hold.written = hold.written.max(first + count);
        Some(stored)
    }

    /// Ends the current turn, and its lease.
    pub fn end_turn(&mut self) {
        (self.ended, self.lease) = (self.ended + 1, None);
    }

    fn renew(&mut self, epoch: u32, key: &str, now: i64) -> Option<&mut Hold> {
        let is_current = self.current() == Some(epoch);
        let hold = self
            .lease
            .as_mut()
            .filter(|hold| is_current && hold.key == key && now < hold.expires_at)?;
        // In steps, so that a busy turn seldom moves it, and with it the store's indexes.
        let (due, step) = (now.saturating_add(hold.length), (hold.length / 60).max(1));
        hold.expires_at = due.saturating_add((-due).rem_euclid(step));
        Some(hold)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    const LENGTH: i64 = 600;
    /// With the step to which a lease is rounded up.
    const LONGEST: i64 = LENGTH + LENGTH / 60;

    /// Workers pause, lose answers and repeat requests, so any of these may come at any time.
    #[derive(Debug, Clone)]
    enum Step {
        Send,
        Stop,
        Release,
        Revoke,
        Wait(i64),
        Settle,
        /// A turn around the current one.
        Claim {
            offset: i32,
            key: u8,
        },
        /// By one of those who were ever granted a lease, counted from the last.
        Write {
            holder: usize,
            repeats: u64,
            count: u64,
            ends: bool,
        },
    }

    fn step() -> impl Strategy<Value = Step> {
        let write = (0..3usize, 0..3u64, 0..3u64, any::<bool>());
        prop_oneof![
                    4 => Just(Step::Send),
                    1 => Just(Step::Stop),
                    2 => Just(Step::Release),
        1 => Just(Step::Revoke),
                    2 => (0..2 * LENGTH).prop_map(Step::Wait),
                    3 => Just(Step::Settle),
                    6 => (-1..=1, 0..3u8).prop_map(|(offset, key)| Step::Claim { offset, key }),
                    6 => write.prop_map(
                        |(holder, repeats, count, ends)| Step::Write { holder, repeats, count, ends }
                    ),
                ]
    }

    struct Holder {
        turn: u32,
        key: String,
        renewed_at: i64,
        stored: Vec<u64>,
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn no_turn_runs_twice_and_each_ends_once_in_order(steps in prop::collection::vec(
            step(),
            0..200,
        )) {
            let (mut turns, mut now, mut stopped) = (TurnQueue::default(), 1, 0);
            let (mut holders, mut ends) = (Vec::<Holder>::new(), Vec::new());
            let mut runs = BTreeMap::new();
            let mut needs_user = false;
            for step in steps {
                needs_user &= !matches!(step, Step::Send | Step::Stop | Step::Release);
                match step {
                    Step::Release => turns.unpause(),
                    Step::Send => _ = turns.enqueue(),
                    Step::Stop => {
                        turns.stop();
                        stopped = turns.sent_count();
                    }
                    Step::Revoke => turns.revoke_lease(),
                    Step::Wait(time) => now += time,
                    Step::Settle => {
                        if let Some((turn, outcome)) = turns.expire_next(now) {
                            prop_assert_eq!(outcome == TurnOutcome::Interrupted, runs.contains_key(&turn));
                            prop_assert!(
                                runs.contains_key(&turn) || turn <= stopped,
                                "a turn was lost",
                            );
                            needs_user = turn > stopped && turn < turns.sent_count();
                            ends.push(turn);
                        }
                    }
                    Step::Claim { offset, key } => {
                        let (turn, key) = (
                            (ends.len() as u32 + 1).saturating_add_signed(offset),
                            key.to_string(),
                        );
                        match turns.claim(turn, &key, LENGTH, now) {
                            Some(ClaimResult::Acquired) => {
                                prop_assert!(!needs_user, "it ran behind an interrupted turn");
                                prop_assert!(runs.insert(turn, key.clone()).is_none(), "it ran twice");
                                prop_assert!(turn == ends.len() as u32 + 1 && turn > stopped);
                                holders.push(Holder { turn, key, renewed_at: now, stored: Vec::new() });
                            }
                            Some(ClaimResult::AlreadyHeld) => {
                                prop_assert!(runs[&turn] == key && !ends.contains(&turn));
                                holders.last_mut().into_iter().for_each(
                                    |holder| holder.renewed_at = now
                                );
                            }
                            None => {}
                        }
                    }
                    Step::Write { holder, repeats, count, ends: is_last } => {
                        let Some(holder) = holders.iter_mut().rev().nth(holder) else { continue };
                        let first = (holder.stored.len() as u64).saturating_sub(repeats);
                        let Some(skipped) = turns.record_write(
                            holder.turn,
                            &holder.key,
                            first,
                            count,
                            now,
                        ) else { continue };
                        prop_assert!(!ends.contains(&holder.turn) && now < holder.renewed_at + LONGEST);
                        holder.renewed_at = now;
                        holder.stored.extend((first..first + count).skip(skipped as usize));
                        prop_assert!(holder.stored.iter().copied().eq(0..holder.stored.len() as u64));
                        if is_last {
                            turns.end_turn();
                            ends.push(holder.turn);
                        }
                    }
                }
            }
            turns.stop();
            ends.extend(std::iter::from_fn(|| turns.expire_next(now + LONGEST)).map(|(turn, _)| turn));
            prop_assert!(ends.into_iter().eq(1..=turns.sent_count()));
        }
    }
}
