//! Runs the state machine in a simulation, which checks each action against the worker that is
//! running and the runtimes that are on disk.

use proptest::prelude::*;

use super::*;
use crate::model::release_target::PinnedRelease;

/// The major version of the manager's own binary. All versions here have only a major part.
const OWN_MAJOR: u64 = 2;
const MILLISECOND: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_mins(1);

/// Something that happens in the simulation.
#[derive(Debug, Clone)]
enum Input {
    /// This much time passes, and then the worker sends a heartbeat.
    Wait(Duration),
    /// This much time passes without a heartbeat.
    WaitSilently(Duration),
    /// The server advertises the release with this major version, or no release.
    Advertise(Option<u64>),
    PrepareFinishes {
        is_ok: bool,
    },
    WorkerRegisters,
    WorkerExits(WorkerExit),
    StopRequested,
    /// The manager is killed after this many more actions, and is then started again.
    KillManagerAfter(usize),
}

/// A state machine together with the processes and files that its actions affect.
struct Simulation {
    machine: StateMachine,
    now: Timestamp,
    saved_state: ManagerState,
    installed: Vec<Runtime>,
    /// The runtime that is being prepared.
    preparing: Option<Runtime>,
    /// The runtime of the worker that is running.
    running: Option<Runtime>,
    /// Whether the last worker that was started has been drained, stopped or killed.
    is_worker_exiting: bool,
    /// The oldest major version that may be installed.
    min_major: u64,
    actions_until_kill: Option<usize>,
    /// The number of workers that have been started.
    start_count: usize,
}

fn release(major: u64) -> PinnedRelease {
    PinnedRelease { version: Version::new(major, 0, 0), sha256: [0; 32] }
}

fn release_runtime(major: u64) -> Runtime {
    Runtime::Release(release(major))
}

fn new_machine(state: ManagerState, now: Timestamp) -> StateMachine {
    StateMachine::new(state, release(OWN_MAJOR).version, None, now)
}

impl Simulation {
    fn new() -> Self {
        Self {
            machine: new_machine(ManagerState::default(), Timestamp::UNIX_EPOCH),
            now: Timestamp::UNIX_EPOCH,
            saved_state: ManagerState::default(),
            installed: vec![Runtime::Own],
            preparing: None,
            running: None,
            is_worker_exiting: false,
            min_major: OWN_MAJOR,
            actions_until_kill: None,
            start_count: 0,
        }
    }

    fn apply_all(&mut self, inputs: impl IntoIterator<Item = Input>) {
        for input in inputs {
            self.apply(input);
        }
    }

    /// Passes `input` to the state machine, and performs and checks the actions that it returns.
    fn apply(&mut self, input: Input) {
        let Some(event) = self.simulate(input) else { return };
        let was_fenced = matches!(event, ManagerEvent::Exited(WorkerExit::Fenced));
        for action in self.machine.step(event, self.now) {
            if was_fenced {
                assert!(matches!(
                    action,
                    ManagerAction::Save(_) | ManagerAction::Exit(ManagerOutcome::Fenced)
                ));
            }
            if self.actions_until_kill == Some(0) {
                self.restart_manager();
                return;
            }
            let is_manager_running = self.perform(action);
            if !is_manager_running {
                self.restart_manager();
                return;
            }
            if let Some(remaining) = &mut self.actions_until_kill {
                *remaining -= 1;
            }
            self.assert_needed_runtimes_are_installed();
        }
    }

    /// Updates the simulation for `input`. Returns the event that the manager sees, if any.
    fn simulate(&mut self, input: Input) -> Option<ManagerEvent> {
        match input {
            Input::Wait(duration) => {
                self.now += duration;
                Some(ManagerEvent::Heartbeat)
            }
            Input::WaitSilently(duration) => {
                self.now += duration;
                Some(ManagerEvent::Tick)
            }
            Input::Advertise(major) => {
                self.preparing = None;
                let digest = format!("{major:?}");
                Some(ManagerEvent::ReleaseTargetChanged(major.map(release), digest))
            }
            Input::PrepareFinishes { is_ok } => {
                let runtime = self.preparing.take()?;
                if !is_ok {
                    return Some(ManagerEvent::Prepared(Err("bad".to_owned())));
                }
                self.installed.push(runtime);
                Some(ManagerEvent::Prepared(Ok(())))
            }
            Input::WorkerRegisters if self.running.is_some() => Some(ManagerEvent::Registered),
            Input::WorkerExits(exit) if self.running.is_some() => {
                self.running = None;
                Some(ManagerEvent::Exited(exit))
            }
            Input::WorkerRegisters | Input::WorkerExits(_) => None,
            Input::StopRequested => Some(ManagerEvent::StopRequested),
            Input::KillManagerAfter(action_count) => {
                self.actions_until_kill = Some(action_count);
                None
            }
        }
    }

    /// Starts a new manager from the saved state. The worker dies with the old manager.
    fn restart_manager(&mut self) {
        self.machine = new_machine(self.saved_state.clone(), self.now);
        self.preparing = None;
        self.running = None;
        self.actions_until_kill = None;
    }

    fn assert_needed_runtimes_are_installed(&self) {
        let ManagerState { active, previous, .. } = &self.saved_state;
        assert!(self.installed.contains(active), "the active runtime was collected");
        assert!(self.installed.contains(previous), "there is nothing to roll back to");
        if let Some(running) = &self.running {
            assert!(self.installed.contains(running), "a running one was collected");
        }
    }

    /// Checks and performs `action`. Returns whether the manager is still running.
    fn perform(&mut self, action: ManagerAction) -> bool {
        match action {
            ManagerAction::Save(state) => self.save(*state),
            ManagerAction::Prepare(runtime) => {
                let is_new_enough =
                    runtime.version().is_none_or(|version| version.major >= self.min_major);
                assert!(is_new_enough, "an older one is installed");
                let is_in_use =
                    runtime == self.saved_state.active || self.running.as_ref() == Some(&runtime);
                assert!(!is_in_use, "one in use is installed again");
                assert!(self.preparing.is_none());
                self.preparing = Some(runtime);
            }
            ManagerAction::Start(runtime) => {
                assert!(self.running.is_none(), "two workers serve at once");
                self.running = Some(runtime);
                self.is_worker_exiting = false;
                self.start_count += 1;
            }
            ManagerAction::Drain | ManagerAction::Stop | ManagerAction::Kill => {
                self.is_worker_exiting = self.running.is_some();
            }
            ManagerAction::PruneRuntimes(keep) => {
                assert!(self.preparing.is_none());
                self.installed.retain(|runtime| *runtime == Runtime::Own || keep.contains(runtime));
            }
            ManagerAction::Exit(_) => {
                assert!(self.running.is_none(), "a worker outlives its manager");
                return false;
            }
        }
        true
    }

    fn save(&mut self, state: ManagerState) {
        let old_active = &self.saved_state.active;
        let is_rollback = state.active != *old_active
            && state.quarantine.first().is_some_and(|entry| entry.runtime == *old_active);
        if is_rollback {
            self.min_major = OWN_MAJOR;
        }
        if let Some(version) = state.active.version() {
            self.min_major = self.min_major.max(version.major);
        }

        let latest_retry_at = self.now + QUARANTINE_BACKOFF.max;
        assert!(state.quarantine.iter().all(|entry| entry.retry_at <= latest_retry_at));
        self.saved_state = state;
    }

    /// Simulates several minutes in which the server advertises `major` and nothing fails.
    fn settle_on_release(&mut self, major: u64) {
        self.actions_until_kill = None;
        for _ in 0..8 {
            if self.is_worker_exiting {
                self.apply(worker_exits());
            }
            self.apply_all([
                Input::WorkerRegisters,
                Input::Wait(MINUTE),
                Input::Advertise(Some(major)),
                Input::PrepareFinishes { is_ok: true },
                Input::WorkerRegisters,
            ]);
        }
    }
}

/// Returns an ordinary exit of the worker. It counts as a crash unless the worker was told to exit.
fn worker_exits() -> Input {
    Input::WorkerExits(WorkerExit::Ended("it crashed".to_owned()))
}

fn any_input() -> impl Strategy<Value = Input> {
    let wait = prop::sample::select(vec![Duration::ZERO, SECOND, MINUTE, 20 * MINUTE]);
    let silence = prop::sample::select(vec![MINUTE, 20 * MINUTE]);
    let unusual_exit = prop::sample::select(vec![
        WorkerExit::Fenced,
        WorkerExit::LaunchFailed(String::new()),
        WorkerExit::InvalidSettings(String::new()),
    ]);
    prop_oneof![
        6 => wait.prop_map(Input::Wait),
        4 => prop::option::weighted(0.85, 1..7u64).prop_map(Input::Advertise),
        8 => prop::bool::weighted(0.8).prop_map(|is_ok| Input::PrepareFinishes { is_ok }),
        1 => silence.prop_map(Input::WaitSilently),
        8 => Just(Input::WorkerRegisters),
        8 => Just(worker_exits()),
        1 => unusual_exit.prop_map(Input::WorkerExits),
        1 => Just(Input::StopRequested),
        1 => (0..4usize).prop_map(Input::KillManagerAfter),
    ]
}

proptest! {
    #![proptest_config(crate::model::proptest_config())]

    #[test]
    fn invariants_hold_and_a_good_release_becomes_active_after_any_inputs(
        inputs in prop::collection::vec(any_input(), 0..300),
    ) {
        let mut simulation = Simulation::new();
        simulation.apply_all(inputs);
        simulation.settle_on_release(9);

        let ManagerState { active, previous, wanted, .. } = &simulation.saved_state;
        prop_assert_eq!(&simulation.running, &Some(release_runtime(9)));
        prop_assert_eq!(active, &release_runtime(9));
        let needed = [&Runtime::Own, previous, wanted];
        prop_assert!(simulation.installed.iter().all(|runtime| needed.contains(&runtime)));
    }
}

#[test]
fn a_release_that_keeps_crashing_is_rolled_back_and_retried_with_backoff() {
    let mut simulation = Simulation::new();
    simulation.settle_on_release(3);
    simulation.settle_on_release(4);

    let mut quarantine_minutes = Vec::new();
    for _ in 0..11 {
        for _ in 0..CRASHES_BEFORE_ROLLBACK {
            assert_eq!(simulation.running, Some(release_runtime(4)));
            simulation.apply_all([
                worker_exits(),
                Input::Wait(Duration::ZERO),
                Input::Wait(SECOND),
                Input::WorkerRegisters,
            ]);
        }
        assert_eq!(simulation.running, Some(release_runtime(3)));
        assert_eq!(simulation.preparing, None);

        // One second of the quarantine has already passed since the last crash.
        let retry_at = simulation.saved_state.quarantine[0].retry_at;
        let remaining = retry_at.duration_since(simulation.now).unsigned_abs();
        quarantine_minutes.push((remaining + SECOND).as_secs() / 60);
        simulation.apply_all([
            Input::Wait(remaining),
            Input::PrepareFinishes { is_ok: true },
            worker_exits(),
            Input::WorkerRegisters,
        ]);
    }
    assert_eq!(quarantine_minutes, [1, 2, 4, 8, 16, 32, 64, 128, 256, 360, 360]);
}

#[test]
fn the_managers_own_binary_is_restarted_with_backoff_and_killed_if_it_hangs() {
    let mut simulation = Simulation::new();
    // This release is older than the manager's own binary, so it is refused.
    simulation.settle_on_release(1);

    for delay_ms in [500, 1000, 2000, 4000, 8000, 16_000, 32_000, 60_000, 60_000] {
        let earlier_starts = simulation.start_count;
        simulation.apply_all([worker_exits(), Input::Wait(Duration::from_millis(delay_ms - 1))]);
        assert_eq!(simulation.start_count, earlier_starts);

        simulation.apply(Input::Wait(MILLISECOND));
        assert_eq!(simulation.start_count, earlier_starts + 1);
        assert_eq!(simulation.running, Some(Runtime::Own));
    }

    let after_timeout = simulation.now + HEARTBEAT_TIMEOUT + MILLISECOND;
    let actions = simulation.machine.step(ManagerEvent::Tick, after_timeout);
    assert_eq!(actions, [ManagerAction::Kill]);
}

#[test]
fn a_candidate_that_never_registers_is_replaced_by_the_active_runtime() {
    let mut simulation = Simulation::new();
    simulation.settle_on_release(3);
    simulation.apply_all([
        Input::Advertise(Some(4)),
        Input::PrepareFinishes { is_ok: true },
        worker_exits(),
        Input::Wait(STARTUP_TIMEOUT + MILLISECOND),
    ]);
    assert!(simulation.is_worker_exiting);

    simulation.apply(worker_exits());
    assert_eq!(simulation.running, Some(release_runtime(3)));
    assert_eq!(
        simulation.saved_state.quarantine[0].reason,
        "it did not register: it took too long to start"
    );
}

#[test]
fn an_active_release_that_hangs_at_startup_is_rolled_back_with_its_minimum_version() {
    let mut simulation = Simulation::new();
    simulation.settle_on_release(3);
    simulation.settle_on_release(5);
    simulation.apply_all([
        worker_exits(),
        Input::WaitSilently(SECOND),
        Input::WaitSilently(STARTUP_TIMEOUT + MILLISECOND),
    ]);
    assert!(simulation.is_worker_exiting);

    simulation.apply(worker_exits());
    assert_eq!(simulation.running, Some(release_runtime(3)));

    // Release 4 is accepted although it is older than release 5, which was rolled back.
    simulation.settle_on_release(4);
    assert_eq!(simulation.saved_state.active, release_runtime(4));
}
