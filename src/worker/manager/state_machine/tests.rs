//! The machine in a simulated world, which checks each action against what really runs and is on disk.

use proptest::prelude::*;

use super::*;
use crate::model::release_target::PinnedRelease;

const OWN: u64 = 2;

#[derive(Debug, Clone)]
enum Happening {
    Wait(i64),
    Silence(i64),
    Advertise(Option<u64>),
    Prepared(bool),
    Registers,
    Exits(WorkerExit),
    AskedToStop,
    /// The manager is killed after this many more actions, and started again.
    KillAfter(usize),
}

struct World {
    machine: StateMachine,
    now: i64,
    saved: ManagerState,
    on_disk: Vec<Runtime>,
    preparing: Option<Runtime>,
    running: Option<Runtime>,
    is_leaving: bool,
    newest: u64,
    fuse: Option<usize>,
    starts: usize,
}

fn release(major: u64) -> PinnedRelease {
    PinnedRelease { version: Version::new(major, 0, 0), sha256: [0; 32] }
}

impl World {
    fn new() -> Self {
        let machine = StateMachine::new(ManagerState::default(), release(OWN).version, None, 0);
        let (saved, on_disk) = (ManagerState::default(), vec![Runtime::Own]);
        Self {
            machine,
            now: 0,
            saved,
            on_disk,
            preparing: None,
            running: None,
            is_leaving: false,
            newest: OWN,
            fuse: None,
            starts: 0,
        }
    }

    fn happen(&mut self, happening: Happening) {
        let fact = match happening {
            Happening::Wait(time) => {
                self.now += time;
                ManagerEvent::Heartbeat
            }
            Happening::Advertise(major) => {
                self.preparing = None;
                ManagerEvent::ReleaseTargetChanged(major.map(release), format!("{major:?}"))
            }
            Happening::Silence(time) => {
                self.now += time;
                ManagerEvent::Tick
            }
            Happening::Prepared(is_good) => {
                let Some(runtime) = self.preparing.take() else { return };
                self.on_disk.extend(is_good.then_some(runtime));
                ManagerEvent::Prepared(if is_good { Ok(()) } else { Err("bad".to_owned()) })
            }
            Happening::Registers if self.running.is_some() => ManagerEvent::Registered,
            Happening::Exits(exit) if self.running.take().is_some() => ManagerEvent::Exited(exit),
            Happening::Registers | Happening::Exits(_) => return,
            Happening::AskedToStop => ManagerEvent::StopRequested,
            Happening::KillAfter(actions) => return self.fuse = Some(actions),
        };
        let was_fenced = matches!(fact, ManagerEvent::Exited(WorkerExit::Fenced));
        for action in self.machine.step(fact, self.now) {
            assert!(
                !was_fenced
                    || matches!(
                        action,
                        ManagerAction::Save(_) | ManagerAction::Exit(ManagerOutcome::Fenced)
                    )
            );
            if self.fuse == Some(0) || !self.perform(action) {
                self.machine =
                    StateMachine::new(self.saved.clone(), release(OWN).version, None, self.now);
                return (self.preparing, self.running, self.fuse) = (None, None, None);
            }
            self.fuse = self.fuse.map(|left| left - 1);
            assert!(self.on_disk.contains(&self.saved.active), "the active runtime was collected");
            assert!(
                self.on_disk.contains(&self.saved.previous),
                "there is nothing to roll back to"
            );
            assert!(
                self.running.iter().all(|running| self.on_disk.contains(running)),
                "a running one was collected"
            );
        }
    }

    /// Answers whether the manager is still there.
    fn perform(&mut self, action: ManagerAction) -> bool {
        match action {
            ManagerAction::Save(state) => {
                let major =
                    |runtime: &Runtime| runtime.version().map_or(0, |version| version.major);
                let is_rollback = state
                    .quarantine
                    .first()
                    .is_some_and(|entry| entry.runtime == self.saved.active)
                    && state.active != self.saved.active;
                self.newest = if is_rollback { OWN } else { self.newest }.max(major(&state.active));
                assert!(
                    state.quarantine.iter().all(|entry| entry.retry_at <= self.now + QUARANTINES.1)
                );
                self.saved = *state;
            }
            ManagerAction::Prepare(runtime) => {
                assert!(
                    runtime.version().is_none_or(|version| version.major >= self.newest),
                    "an older one is installed"
                );
                assert!(
                    runtime != self.saved.active && Some(&runtime) != self.running.as_ref(),
                    "one in use is installed again"
                );
                assert!(self.preparing.replace(runtime).is_none());
            }
            ManagerAction::Start(runtime) => {
                assert!(self.running.replace(runtime).is_none(), "two workers serve at once");
                (self.is_leaving, self.starts) = (false, self.starts + 1);
            }
            ManagerAction::Drain | ManagerAction::Stop | ManagerAction::Kill => {
                self.is_leaving = self.running.is_some()
            }
            ManagerAction::PruneRuntimes(keep) => {
                assert!(self.preparing.is_none());
                self.on_disk.retain(|runtime| *runtime == Runtime::Own || keep.contains(runtime));
            }
            ManagerAction::Exit(_) => {
                assert!(self.running.is_none(), "a worker outlives its manager");
                return false;
            }
        }
        true
    }

    /// Lets all go well for some minutes.
    fn calm(&mut self, advert: u64) {
        self.fuse = None;
        for _ in 0..8 {
            if self.is_leaving {
                self.happen(crash());
            }
            [
                Happening::Registers,
                Happening::Wait(MINUTE),
                Happening::Advertise(Some(advert)),
                Happening::Prepared(true),
                Happening::Registers,
            ]
            .into_iter()
            .for_each(|happening| self.happen(happening));
        }
    }
}

fn crash() -> Happening {
    Happening::Exits(WorkerExit::Ended("it crashed".to_owned()))
}

fn happening() -> impl Strategy<Value = Happening> {
    prop_oneof![
        6 => prop::sample::select(vec![0, SECOND, MINUTE, 20 * MINUTE]).prop_map(Happening::Wait),
        4 => prop::option::weighted(0.85, 1..7u64).prop_map(Happening::Advertise),
        8 => prop::bool::weighted(0.8).prop_map(Happening::Prepared),
        1 => prop::sample::select(vec![MINUTE, 20 * MINUTE]).prop_map(Happening::Silence),
        8 => Just(Happening::Registers),
        8 => Just(crash()),
        1 => prop::sample::select(vec![
            WorkerExit::Fenced,
            WorkerExit::LaunchFailed(String::new()),
            WorkerExit::InvalidSettings(String::new()),
        ]).prop_map(Happening::Exits),
        1 => Just(Happening::AskedToStop),
        1 => (0..4usize).prop_map(Happening::KillAfter),
    ]
}

proptest! {
    #![proptest_config(crate::model::proptest_config())]

    #[test]
    fn one_worker_serves_the_active_runtime_stays_and_a_good_release_wins(happenings in prop::collection::vec(
        happening(),
        0..300,
    )) {
        let mut world = World::new();
        happenings.into_iter().for_each(|happening| world.happen(happening));
        world.calm(9);
        prop_assert_eq!(world.running.as_ref(), Some(&Runtime::Release(release(9))));
        prop_assert_eq!(world.saved.active, Runtime::Release(release(9)));
        prop_assert!(
            world.on_disk.iter().all(
                |runtime| [
                    &Runtime::Own,
                    &world.saved.previous,
                    &world.saved.wanted,
                ].contains(&runtime)
            )
        );
    }
}

#[test]
fn a_release_that_keeps_crashing_is_rolled_back_and_retried_ever_less_often() {
    let mut world = World::new();
    [3, 4].into_iter().for_each(|major| world.calm(major));
    let mut pauses = Vec::new();
    for _ in 0..11 {
        for _ in 0..CRASHES {
            assert_eq!(world.running, Some(Runtime::Release(release(4))));
            [crash(), Happening::Wait(0), Happening::Wait(SECOND), Happening::Registers]
                .into_iter()
                .for_each(|next| world.happen(next));
        }
        assert_eq!(
            (&world.running, &world.preparing),
            (&Some(Runtime::Release(release(3))), &None)
        );
        let pause = world.saved.quarantine[0].retry_at - world.now;
        pauses.push((pause + SECOND) / MINUTE);
        [Happening::Wait(pause), Happening::Prepared(true), crash(), Happening::Registers]
            .into_iter()
            .for_each(|next| world.happen(next));
    }
    assert_eq!(pauses, [1, 2, 4, 8, 16, 32, 64, 128, 256, 360, 360]);
}

#[test]
fn our_own_binary_is_restarted_with_backoff_and_killed_if_it_hangs() {
    let mut world = World::new();
    world.calm(1);
    for pause in [500, 1000, 2000, 4000, 8000, 16_000, 32_000, 60_000, 60_000] {
        let starts = world.starts;
        [crash(), Happening::Wait(pause - 1)].into_iter().for_each(|next| world.happen(next));
        assert_eq!(world.starts, starts);
        world.happen(Happening::Wait(1));
        assert_eq!((world.starts, &world.running), (starts + 1, &Some(Runtime::Own)));
    }
    assert_eq!(
        world.machine.step(ManagerEvent::Tick, world.now + SILENCE_LIMIT + 1),
        [ManagerAction::Kill]
    );
}

#[test]
fn a_candidate_that_never_registers_gives_way_to_the_old_runtime() {
    let mut world = World::new();
    world.calm(3);
    for next in [
        Happening::Advertise(Some(4)),
        Happening::Prepared(true),
        crash(),
        Happening::Wait(REGISTRATION_LIMIT + 1),
    ] {
        world.happen(next);
    }
    assert!(world.is_leaving);
    world.happen(crash());
    assert_eq!(
        (world.running, &*world.saved.quarantine[0].reason),
        (Some(Runtime::Release(release(3))), "it did not register: it took too long to start")
    );
}

#[test]
fn an_active_release_that_hangs_at_its_start_is_rolled_back_and_does_not_keep_the_floor() {
    let mut world = World::new();
    [3, 5].into_iter().for_each(|major| world.calm(major));
    [crash(), Happening::Silence(SECOND), Happening::Silence(REGISTRATION_LIMIT + 1)]
        .into_iter()
        .for_each(|next| world.happen(next));
    assert!(world.is_leaving);
    world.happen(crash());
    assert_eq!(world.running, Some(Runtime::Release(release(3))));
    world.calm(4);
    assert_eq!(world.saved.active, Runtime::Release(release(4)));
}
