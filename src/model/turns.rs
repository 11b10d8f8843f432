//! Implements the state machine that decides which turn of a session runs, and who may write its
//! events. All rules about turns and leases are here.
//!
//! Turns are numbered from 1 and end in that order. A process claims a turn with a key that it
//! generates, and becomes the holder of the turn's lease, which is the exclusive, expiring right to
//! write the turn's events. Each turn is claimed at most once. Every write renews the lease, so
//! writes are also the lease's heartbeat. All times are on the store's clock.
//!
//! If the holder dies, its lease expires and its turn ends as interrupted. A holder that is alive
//! but late can be let back in: by [`TurnQueue::extend_lease`] before the turn is ended, or by
//! [`TurnQueue::continue_after_expiry`] afterwards.
//!
//! `serde(rename)` keeps the JSON keys that are used in stored data.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::event::TurnOutcome;
use super::ids::LeaseKey;
use super::time::{UnixMicros, duration_as_micros};

/// An expiry time that is always in the past. On a lease, it also marks the lease as revoked.
const ALREADY_EXPIRED: UnixMicros = UnixMicros::EPOCH;
/// A renewal rounds the expiry time up to a multiple of the lease's TTL divided by this number.
/// With the default TTL of 60 seconds, the expiry time therefore changes at most once a second.
const EXPIRY_STEPS_PER_LEASE: u32 = 60;

/// The queue of a session's turns, and the lease on the one that is running.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TurnQueue {
    /// The number of turns that have been enqueued.
    #[serde(rename = "sent")]
    pub enqueued_count: u32,
    /// The number of turns that have ended.
    #[serde(rename = "ended")]
    pub ended_count: u32,
    /// The last turn that the user has stopped. Every turn up to this one is to be cancelled.
    #[serde(rename = "stopped")]
    pub stopped_through: u32,
    /// The number of turns after `stopped_through` that are withdrawn, and have not ended yet.
    #[serde(default, rename = "withdrawn")]
    pub withdrawn_count: u32,
    /// The lease on the current turn, which is turn `ended_count + 1`.
    #[serde(rename = "hold")]
    pub lease: Option<LeaseRecord>,
    /// The most recently expired lease, which is kept for [`Self::continue_after_expiry`] until
    /// another turn is enqueued. A revoked lease is not kept.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expired_lease: Option<LeaseRecord>,
    /// Whether the queued turns wait for the user to unpause them, because the turn before them did
    /// not complete.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_paused: bool,
}

/// The store's record of a lease that has been granted.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeaseRecord {
    /// The secret that identifies the holder.
    pub key: LeaseKey,
    /// The time for which the lease stays valid after each renewal.
    #[serde(with = "duration_as_micros")]
    #[serde(rename = "length")]
    pub ttl: Duration,
    pub expires_at: UnixMicros,
    /// The number of the holder's events that have been stored.
    #[serde(rename = "written")]
    pub stored_event_count: u64,
}

impl LeaseRecord {
    /// Returns whether the lease was revoked, as opposed to being valid or having timed out.
    fn is_revoked(&self) -> bool {
        self.expires_at == ALREADY_EXPIRED
    }
}

/// The result of a successful [`TurnQueue::claim`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ClaimResult {
    /// The claim created the lease.
    Acquired,
    /// The same key already holds the lease. The holder missed the response to its first claim, and
    /// is retrying the store call.
    AlreadyHeld,
}

impl TurnQueue {
    /// Returns the number of turns that have been enqueued, including those that have ended.
    pub fn sent_count(&self) -> u32 {
        self.enqueued_count
    }

    /// Returns whether the counters and the lease agree with each other, as they do unless the
    /// store or a dump is damaged.
    pub fn is_consistent(&self) -> bool {
        let has_turn_for_lease = self.lease.is_none() || self.current().is_some();
        self.ended_count <= self.enqueued_count
            && self.stopped_through <= self.enqueued_count
            && has_turn_for_lease
    }

    /// Returns the turn that is running, or else the next one in the queue.
    pub fn current(&self) -> Option<u32> {
        (self.ended_count < self.enqueued_count).then_some(self.ended_count + 1)
    }

    /// Returns whether the current turn has been claimed. The lease may be past its expiry time.
    pub fn is_leased(&self) -> bool {
        self.lease.is_some()
    }

    /// Returns whether the current turn has been claimed with `key`.
    pub fn is_leased_with(&self, key: &LeaseKey) -> bool {
        self.lease.as_ref().is_some_and(|lease| lease.key == *key)
    }

    /// Returns whether the current turn is to be cancelled.
    pub fn is_stopped(&self) -> bool {
        self.ended_count < self.stopped_through
    }

    /// Returns the last turn that has ended or is to be cancelled.
    pub fn last_ended_or_stopped(&self) -> u32 {
        self.ended_count.max(self.stopped_through)
    }

    /// Returns the number of turns that are waiting for the user to unpause them.
    pub fn paused_count(&self) -> u32 {
        let queued_count = self.enqueued_count - self.ended_count;
        if self.is_paused { queued_count.saturating_sub(self.withdrawn_count) } else { 0 }
    }

    /// Keeps the queued turns from running. Call this after a turn has ended without completing,
    /// because the queued prompts were written on the assumption that it would succeed.
    ///
    /// The queue is not paused if the user stopped that turn. In that case, each queued turn is
    /// either cancelled too, or was sent after the stop.
    pub fn pause_unless_stopped(&mut self) {
        let has_queued_turns = self.current().is_some();
        // This asks about turn `ended_count`, which has just ended. `is_stopped` asks about the
        // turn after it, and therefore compares with `<`.
        let last_turn_was_stopped = self.ended_count <= self.stopped_through;
        self.is_paused = has_queued_turns && !last_turn_was_stopped;
    }

    /// Ends the pause, so that the queued turns can be claimed.
    pub fn unpause(&mut self) {
        self.is_paused = false;
    }

    /// Returns the earliest time at which [`Self::expire_next`] would end the current turn, or
    /// `None` if it has no turn to end.
    pub fn next_expiry(&self) -> Option<UnixMicros> {
        if let Some(lease) = &self.lease {
            return Some(lease.expires_at);
        }
        // A stopped turn that nobody has claimed can be ended at once.
        self.is_stopped().then_some(ALREADY_EXPIRED)
    }

    /// Adds a turn, unpauses the queue, and returns the new turn's number.
    pub fn enqueue(&mut self) -> u32 {
        self.expired_lease = None;
        self.unpause();
        self.enqueued_count += 1;
        self.enqueued_count
    }

    /// Marks the running turn, and every turn that is queued so far, to be cancelled.
    pub fn stop(&mut self) {
        self.unpause();
        self.stopped_through = self.enqueued_count;
        self.withdrawn_count = 0;
    }

    /// Makes the lease expire immediately. Call this when its holder is known to be gone.
    pub fn revoke_lease(&mut self) {
        if let Some(lease) = &mut self.lease {
            lease.expires_at = ALREADY_EXPIRED;
        }
    }

    /// Stops every unfinished turn, revokes the lease and erases its key. This prepares a copy of a
    /// session, such as one in a dump, which must not run a turn that the original may also run.
    pub fn cancel_all_and_revoke(&mut self) {
        self.expired_lease = None;
        if self.current().is_none() {
            return;
        }
        self.stop();
        self.revoke_lease();
        // The key is a secret that still gives access to the original session.
        if let Some(lease) = &mut self.lease {
            lease.key = LeaseKey::default();
        }
    }

    /// Returns the lease's key if the lease is past its expiry time.
    pub fn overdue_lease_key(&self, now: UnixMicros) -> Option<&LeaseKey> {
        let lease = self.lease.as_ref().filter(|lease| lease.expires_at <= now)?;
        Some(&lease.key)
    }

    /// Makes the lease valid for one more TTL, even if it is overdue. No key is checked, so the
    /// caller must already know that the holder is alive, as after the machine was suspended.
    ///
    /// Does nothing if the lease was revoked, or if the user has stopped the turn.
    pub fn extend_lease(&mut self, now: UnixMicros) {
        if !self.is_stopped()
            && let Some(lease) = &mut self.lease
            && !lease.is_revoked()
        {
            lease.expires_at = now + lease.ttl;
        }
    }

    /// Gives the holder of the most recently expired lease a new turn under the same key, so that
    /// the holder can continue writing events where it left off. Returns false, and changes
    /// nothing, if `key` is not the key of that lease.
    ///
    /// This is only for a session that nobody else could have taken over in the meantime.
    pub fn continue_after_expiry(&mut self, key: &LeaseKey, now: UnixMicros) -> bool {
        let Some(mut lease) = self.expired_lease.take_if(|lease| lease.key == *key) else {
            return false;
        };
        let was_stopped = self.stopped_through >= self.ended_count;
        self.enqueue();
        if was_stopped {
            self.stop();
        }
        lease.expires_at = now + lease.ttl;
        self.lease = Some(lease);
        true
    }

    /// Ends the current turn if its lease has expired, or if it was stopped before anyone claimed
    /// it. Returns the turn's number and outcome, and may pause the turns behind it.
    ///
    /// Call this repeatedly until it returns `None`.
    pub fn expire_next(&mut self, now: UnixMicros) -> Option<(u32, TurnOutcome)> {
        let expires_at = self.next_expiry()?;
        if now < expires_at {
            return None;
        }
        let outcome =
            if self.is_leased() { TurnOutcome::Interrupted } else { TurnOutcome::Cancelled };
        self.expired_lease = self.lease.take().filter(|lease| !lease.is_revoked());
        self.end_turn();
        self.pause_unless_stopped();
        Some((self.ended_count, outcome))
    }

    /// Gives `key` a lease on `turn`, or renews the lease if `key` already holds it.
    ///
    /// Returns `None` if the turn is not the current one, is stopped or paused, or has a lease that
    /// has expired or belongs to another key.
    pub fn claim(
        &mut self,
        turn: u32,
        key: &LeaseKey,
        lease_length: Duration,
        now: UnixMicros,
    ) -> Option<ClaimResult> {
        if self.current() != Some(turn) {
            return None;
        }
        if self.is_leased() {
            self.renew(key, now)?;
            return Some(ClaimResult::AlreadyHeld);
        }
        if self.is_stopped() || self.is_paused {
            return None;
        }
        self.lease = Some(LeaseRecord {
            key: key.clone(),
            ttl: lease_length,
            expires_at: now + lease_length,
            stored_event_count: 0,
        });
        Some(ClaimResult::Acquired)
    }

    /// Renews the lease, and records a batch of `count` events from its holder. `offset` is
    /// the number of events that the holder sent before this batch.
    ///
    /// Returns how many events from `offset` on were already stored, which the caller has to
    /// skip when a batch is retried. Returns `None` if the writer does not hold a valid lease, or
    /// if the batch would leave a gap.
    pub fn record_write(
        &mut self,
        key: &LeaseKey,
        offset: u64,
        count: u64,
        now: UnixMicros,
    ) -> Option<u64> {
        let lease = self.renew(key, now)?;
        let already_stored = lease.stored_event_count.checked_sub(offset)?;
        lease.stored_event_count = lease.stored_event_count.max(offset + count);
        Some(already_stored)
    }

    /// Ends the current turn and releases its lease.
    pub fn end_turn(&mut self) {
        self.ended_count += 1;
        self.lease = None;
    }

    /// Renews the lease and returns it, provided that it belongs to `key` and has not expired.
    fn renew(&mut self, key: &LeaseKey, now: UnixMicros) -> Option<&mut LeaseRecord> {
        let lease = self.lease.as_mut()?;
        if lease.key != *key || now >= lease.expires_at {
            return None;
        }
        // The store indexes the expiry time. Rounding it up means that a turn with many writes
        // seldom changes it, and so seldom updates those indexes.
        let exact_expiry = now + lease.ttl;
        lease.expires_at = exact_expiry.round_up_to(lease.ttl / EXPIRY_STEPS_PER_LEASE);
        Some(lease)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use proptest::test_runner::TestCaseResult;

    use super::*;

    const LEASE_MICROS: u64 = 600;
    const LEASE_LENGTH: Duration = Duration::from_micros(LEASE_MICROS);
    /// The longest that a lease can last, given that its expiry is rounded up by at most one step.
    const MAX_LEASE_LENGTH: Duration =
        Duration::from_micros(LEASE_MICROS + LEASE_MICROS / EXPIRY_STEPS_PER_LEASE as u64);

    /// Something that happens to a queue. Workers stall, miss responses and retry requests, so any
    /// action can come at any time.
    #[derive(Debug, Clone)]
    enum Action {
        Enqueue,
        Stop,
        Unpause,
        RevokeLease,
        AdvanceClock(Duration),
        ExpireNext,
        Claim {
            /// The distance of the claimed turn from the current one.
            turn_offset: i32,
            key: u8,
        },
        Write(WriteBatch),
    }

    #[derive(Debug, Clone)]
    struct WriteBatch {
        /// The writer, as an index among all who were ever granted a lease, the newest first.
        holder_index: usize,
        /// The number of already stored events that the batch sends again.
        repeated: u64,
        count: u64,
        ends_turn: bool,
    }

    fn any_action() -> impl Strategy<Value = Action> {
        let claim =
            (-1..=1, 0..3u8).prop_map(|(turn_offset, key)| Action::Claim { turn_offset, key });
        let write = (0..3usize, 0..3u64, 0..3u64, any::<bool>()).prop_map(
            |(holder_index, repeated, count, ends_turn)| {
                Action::Write(WriteBatch { holder_index, repeated, count, ends_turn })
            },
        );
        prop_oneof![
            4 => Just(Action::Enqueue),
            1 => Just(Action::Stop),
            2 => Just(Action::Unpause),
            1 => Just(Action::RevokeLease),
            2 => (0..2 * LEASE_MICROS).prop_map(Duration::from_micros).prop_map(Action::AdvanceClock),
            3 => Just(Action::ExpireNext),
            6 => claim,
            6 => write,
        ]
    }

    /// A worker that was granted a lease at some point.
    struct Holder {
        turn: u32,
        key: LeaseKey,
        renewed_at: UnixMicros,
        /// The indexes of this holder's events, in the order in which they were stored.
        stored_events: Vec<u64>,
    }

    /// A queue, and an independent record of what has happened to it, to check the queue against.
    #[derive(Default)]
    struct Simulation {
        queue: TurnQueue,
        now: UnixMicros,
        last_stopped_turn: u32,
        /// Whether the queued turns have to wait for the user.
        needs_user: bool,
        holders: Vec<Holder>,
        /// The key that each turn was claimed with.
        claimed_turns: BTreeMap<u32, LeaseKey>,
        ended_turns: Vec<u32>,
    }

    impl Simulation {
        fn apply(&mut self, action: Action) -> TestCaseResult {
            if matches!(action, Action::Enqueue | Action::Stop | Action::Unpause) {
                self.needs_user = false;
            }
            match action {
                Action::Enqueue => {
                    self.queue.enqueue();
                }
                Action::Stop => {
                    self.queue.stop();
                    self.last_stopped_turn = self.queue.sent_count();
                }
                Action::Unpause => self.queue.unpause(),
                Action::RevokeLease => self.queue.revoke_lease(),
                Action::AdvanceClock(duration) => self.now = self.now + duration,
                Action::ExpireNext => self.expire_next()?,
                Action::Claim { turn_offset, key } => self.claim(turn_offset, key.to_string())?,
                Action::Write(batch) => self.write(batch)?,
            }
            Ok(())
        }

        fn expire_next(&mut self) -> TestCaseResult {
            let Some((turn, outcome)) = self.queue.expire_next(self.now) else {
                return Ok(());
            };
            let was_claimed = self.claimed_turns.contains_key(&turn);
            let was_stopped = turn <= self.last_stopped_turn;
            prop_assert_eq!(outcome == TurnOutcome::Interrupted, was_claimed);
            prop_assert!(was_claimed || was_stopped, "a turn was lost");
            self.needs_user = !was_stopped && turn < self.queue.sent_count();
            self.ended_turns.push(turn);
            Ok(())
        }

        fn claim(&mut self, turn_offset: i32, key: String) -> TestCaseResult {
            let current_turn = self.ended_turns.len() as u32 + 1;
            let turn = current_turn.saturating_add_signed(turn_offset);
            // A holder generates a new key for each turn.
            let key: LeaseKey = format!("{turn}-{key}").parse().unwrap();
            match self.queue.claim(turn, &key, LEASE_LENGTH, self.now) {
                Some(ClaimResult::Acquired) => {
                    prop_assert!(!self.needs_user, "a turn ran while the queue should be paused");
                    let earlier_claim = self.claimed_turns.insert(turn, key.clone());
                    prop_assert!(earlier_claim.is_none(), "a turn ran twice");
                    prop_assert_eq!(turn, current_turn);
                    prop_assert!(turn > self.last_stopped_turn);
                    let renewed_at = self.now;
                    self.holders.push(Holder { turn, key, renewed_at, stored_events: Vec::new() });
                }
                Some(ClaimResult::AlreadyHeld) => {
                    prop_assert_eq!(&self.claimed_turns[&turn], &key);
                    prop_assert!(!self.ended_turns.contains(&turn));
                    if let Some(holder) = self.holders.last_mut() {
                        holder.renewed_at = self.now;
                    }
                }
                None => {}
            }
            Ok(())
        }

        fn write(&mut self, batch: WriteBatch) -> TestCaseResult {
            let Some(holder) = self.holders.iter_mut().rev().nth(batch.holder_index) else {
                return Ok(());
            };
            let offset = (holder.stored_events.len() as u64).saturating_sub(batch.repeated);
            let Some(already_stored) =
                self.queue.record_write(&holder.key, offset, batch.count, self.now)
            else {
                return Ok(());
            };
            prop_assert!(!self.ended_turns.contains(&holder.turn));
            prop_assert!(self.now < holder.renewed_at + MAX_LEASE_LENGTH);
            holder.renewed_at = self.now;

            // However batches overlap, each event has to be stored exactly once, and in order.
            let sent_events = offset..offset + batch.count;
            holder.stored_events.extend(sent_events.skip(already_stored as usize));
            let expected_events: Vec<u64> = (0..holder.stored_events.len() as u64).collect();
            prop_assert_eq!(&holder.stored_events, &expected_events);

            if batch.ends_turn {
                self.queue.end_turn();
                self.ended_turns.push(holder.turn);
            }
            Ok(())
        }

        /// Ends the remaining turns, by stopping them and waiting for any lease to expire.
        fn drain(&mut self) {
            self.queue.stop();
            self.now = self.now + MAX_LEASE_LENGTH;
            while let Some((turn, _)) = self.queue.expire_next(self.now) {
                self.ended_turns.push(turn);
            }
        }
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn no_turn_runs_twice_and_each_ends_once_in_order(
            actions in prop::collection::vec(any_action(), 0..200),
        ) {
            let now = UnixMicros::from_i64(1);
            let mut simulation = Simulation { now, ..Simulation::default() };
            for action in actions {
                simulation.apply(action)?;
            }
            simulation.drain();

            let all_turns: Vec<u32> = (1..=simulation.queue.sent_count()).collect();
            prop_assert_eq!(simulation.ended_turns, all_turns);
        }
    }
}
