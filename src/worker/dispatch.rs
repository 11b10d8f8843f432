//! Starts a job for each turn and each maintenance task that the worker is assigned.
//!
//! A session has at most one job at a time. A turn also needs one of `worker.max_turns` slots, but
//! gives its slot up while it waits for an approval.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::context::WorkerContext;
use super::ipc::RunState;
use super::{maintenance, turn};
use crate::model::ids::{JobId, SessionId};
use crate::ops::workers::WorkerAssignments;

/// The jobs that a worker is running.
pub struct Dispatcher {
    worker: Arc<WorkerContext>,
    /// Each job returns the id of its session.
    jobs: JoinSet<SessionId>,
    sessions_in_turn: BTreeSet<SessionId>,
    sessions_in_maintenance: BTreeSet<SessionId>,
    /// The turns that were started since the assignments last changed. Assignments that have not
    /// caught up with a turn still show it as unclaimed.
    started_turns: BTreeSet<(SessionId, u32)>,
    /// The ids of the maintenance tasks that were started, for as long as they are assigned.
    started_maintenance: BTreeSet<JobId>,
}

impl Dispatcher {
    pub fn new(worker: Arc<WorkerContext>) -> Self {
        Self {
            worker,
            jobs: JoinSet::new(),
            sessions_in_turn: BTreeSet::new(),
            sessions_in_maintenance: BTreeSet::new(),
            started_turns: BTreeSet::new(),
            started_maintenance: BTreeSet::new(),
        }
    }

    /// Starts jobs until the worker has been told to drain, and no job is left.
    ///
    /// To drain is to finish the running jobs and then exit. New turns are held back meanwhile, but
    /// only for `lease_duration`, because a turn that waits all night for an approval must not
    /// block all other turns.
    pub async fn run_until_drained(&mut self) {
        let mut assignments = self.worker.assignments.clone();
        let mut run_state = self.worker.run_state.clone();
        let mut is_draining = false;
        let mut hold_turns_until = Instant::now();
        while !is_draining || !self.jobs.is_empty() {
            let latest = assignments.borrow_and_update().clone();
            self.start_maintenance(&latest);
            let is_holding_turns = Instant::now() < hold_turns_until;
            if !is_holding_turns {
                self.start_turns(&latest);
            }

            tokio::select! {
                _ = assignments.changed() => self.started_turns.clear(),
                _ = run_state.wait_for(|state| *state == RunState::Drain), if !is_draining => {
                    is_draining = true;
                    hold_turns_until = Instant::now() + self.worker.settings.lease_duration;
                }
                () = sleep_until(hold_turns_until), if is_holding_turns => {}
                Some(Ok(session)) = self.jobs.join_next() => self.on_job_finished(&session),
            }
        }
    }

    /// Waits until every job has ended.
    pub async fn join_all(self) {
        self.jobs.join_all().await;
    }

    fn start_maintenance(&mut self, assignments: &WorkerAssignments) {
        let is_assigned = |id: &JobId| assignments.maintenance.iter().any(|job| job.id == *id);
        self.started_maintenance.retain(is_assigned);
        for job in &assignments.maintenance {
            if self.is_busy(&job.session) || self.started_maintenance.contains(&job.id) {
                continue;
            }
            self.started_maintenance.insert(job.id.clone());
            self.sessions_in_maintenance.insert(job.session.clone());
            let job = job.clone();
            self.spawn(job.session.clone(), async |worker| maintenance::run(worker, job).await);
        }
    }

    fn start_turns(&mut self, assignments: &WorkerAssignments) {
        let waiting_for_user = assignments.turns.iter().filter(|assignment| {
            assignment.needs_approval && self.sessions_in_turn.contains(&assignment.session)
        });
        let used_slots = self.sessions_in_turn.len() - waiting_for_user.count();
        let mut free_slots = self.worker.settings.max_turns.saturating_sub(used_slots);

        for assignment in &assignments.turns {
            let session = assignment.session.clone();
            let turn = assignment.turn;
            let is_taken =
                assignment.is_claimed || self.started_turns.contains(&(session.clone(), turn));
            if free_slots == 0 || is_taken || self.is_busy(&session) {
                continue;
            }
            free_slots -= 1;
            self.started_turns.insert((session.clone(), turn));
            self.sessions_in_turn.insert(session.clone());
            self.spawn(session.clone(), async move |worker| {
                turn::run(worker, &session, turn).await
            });
        }
    }

    /// Runs a job on a thread of its own, because ending an agent blocks until the agent is gone.
    fn spawn(
        &mut self,
        session: SessionId,
        job: impl AsyncFnOnce(&WorkerContext) + Send + 'static,
    ) {
        let worker = self.worker.clone();
        let runtime = Handle::current();
        self.jobs.spawn_blocking(move || {
            runtime.block_on(job(&worker));
            session
        });
    }

    fn on_job_finished(&mut self, session: &SessionId) {
        self.sessions_in_maintenance.remove(session);
        if self.sessions_in_turn.remove(session) {
            self.worker.inventory.session_finished.notify_one();
        }
    }

    fn is_busy(&self, session: &SessionId) -> bool {
        self.sessions_in_turn.contains(session) || self.sessions_in_maintenance.contains(session)
    }
}
