//! Simulates users who run commands in a loop. Some of their commands are killed or paused midway.

use std::io::Read;
use std::process::{Child, Output, Stdio};
use std::thread;
use std::time::Instant;

use fastrand::Rng;
use rig::{RunExt, World, eventually};
use serde_json::Value;

use crate::{project, sleep_up_to};

// The longest time that each kind of client waits between two commands.
const MAX_NOTE_INTERVAL_MILLIS: u64 = 100;
const MAX_PROMPT_INTERVAL_MILLIS: u64 = 2500;
const MAX_ATTACH_INTERVAL_MILLIS: u64 = 500;
const MAX_START_INTERVAL_MILLIS: u64 = 6000;
const MAX_RUN_INTERVAL_MILLIS: u64 = 2000;

// Roughly how long each kind of command runs. A fault is injected at some point within that time.
const TYPICAL_WRITE_MILLIS: u64 = 15;
const TYPICAL_ATTACH_MILLIS: u64 = 1500;
const TYPICAL_RUN_MILLIS: u64 = 400;
const TYPICAL_UNDO_MILLIS: u64 = 50;

/// The cap of a session with a budget. A `SPEND` turn of `tests/rig/scripted-claude` exceeds it.
const MAX_TOKENS: u64 = 250;

/// The longest time for which a command is paused.
const MAX_PAUSE_MILLIS: u64 = 1000;

/// The longest time between two checks of whether a command has exited.
const MAX_POLL_INTERVAL_MILLIS: u64 = 20;

/// One simulated user.
pub struct Client<'a> {
    pub world: &'a World,
    pub rng: Rng,
    /// The time at which the client stops.
    pub deadline: Instant,
}

impl Client<'_> {
    /// Adds notes until the deadline, and returns the texts of those that were acknowledged.
    pub fn write_notes(self, writer_index: usize) -> Vec<String> {
        self.write_repeatedly("memory add", MAX_NOTE_INTERVAL_MILLIS, |number| {
            format!("note w{writer_index}n{number}")
        })
    }

    /// Sends prompts to a session until the deadline, and returns those that were acknowledged.
    pub fn send_turns(self, session_id: &str) -> Vec<String> {
        let subcommand = format!("sessions send {session_id}");
        self.write_repeatedly(&subcommand, MAX_PROMPT_INTERVAL_MILLIS, |number| {
            format!("Do #{session_id}-{number} SOAK")
        })
    }

    /// Starts sessions with a budget on a worker until the deadline. Returns the prompts of those that
    /// were acknowledged.
    pub fn start_budgeted_sessions(self, worker_name: &str) -> Vec<String> {
        let subcommand = format!(
            "sessions start --agent claude --worker {worker_name} --max-tokens {MAX_TOKENS}"
        );
        self.write_repeatedly(&subcommand, MAX_START_INTERVAL_MILLIS, |number| {
            format!("Do #budget-{number} SPEND")
        })
    }

    /// Runs a pipeline that changes the project, and undoes it, until the deadline. Asserts each time
    /// that the files are back as they were. Returns the number of runs that were undone.
    pub fn run_and_undo(mut self) -> usize {
        let original_files = project::files(self.world);
        let mut undone_count = 0;
        while Instant::now() < self.deadline {
            self.run_with_faults("cybervisor run it", TYPICAL_RUN_MILLIS);
            assert!(eventually(|| self.world.processes().is_empty()), "a stage outlived its run");
            if project::files(self.world) != original_files {
                let status = self.run_with_faults("cybervisor undo", TYPICAL_UNDO_MILLIS).status;
                let was_killed = status.code().is_none();
                if was_killed && project::files(self.world) != original_files {
                    self.world.command_line("cybervisor undo").run().assert_success();
                }
                assert_eq!(project::files(self.world), original_files, "{status}");
                undone_count += 1;
            }
            sleep_up_to(&mut self.rng, MAX_RUN_INTERVAL_MILLIS);
        }
        undone_count
    }

    /// Attaches to a session again and again until the deadline, and returns every event that it
    /// saw. Each command resumes after the last complete line that an earlier one printed.
    pub fn follow(mut self, session_id: &str) -> Vec<Value> {
        let mut events = Vec::<Value>::new();
        while Instant::now() < self.deadline {
            let last_number = events.last().map_or(0, |event| event["number"].as_u64().unwrap());
            let line = format!("cyborgy sessions attach {session_id} --json --after {last_number}");
            let output = self.run_with_faults(&line, TYPICAL_ATTACH_MILLIS);

            let stdout = String::from_utf8(output.stdout).unwrap();
            let complete_lines = stdout.split_inclusive('\n').filter(|line| line.ends_with('\n'));
            for line in complete_lines {
                events.push(serde_json::from_str(line).unwrap());
            }
            sleep_up_to(&mut self.rng, MAX_ATTACH_INTERVAL_MILLIS);
        }
        events
    }

    /// Runs `cyborgy SUBCOMMAND TEXT` until the deadline, each time with the next text from
    /// `make_text`. Returns the texts for which the command succeeded.
    fn write_repeatedly(
        mut self,
        subcommand: &str,
        max_interval_millis: u64,
        make_text: impl Fn(usize) -> String,
    ) -> Vec<String> {
        let mut acknowledged = Vec::new();
        for number in 0.. {
            if Instant::now() > self.deadline {
                break;
            }
            let text = make_text(number);
            let line = format!("cyborgy {subcommand} '{text}'");
            let output = self.run_with_faults(&line, TYPICAL_WRITE_MILLIS);
            if output.status.success() {
                acknowledged.push(text);
            }
            sleep_up_to(&mut self.rng, max_interval_millis);
        }
        acknowledged
    }

    /// Runs a command line, and may kill or pause it at a random moment within `typical_millis`.
    /// Returns its exit status and its stdout.
    fn run_with_faults(&mut self, line: &str, typical_millis: u64) -> Output {
        let mut command = self.world.command_line(line);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = command.spawn().unwrap();
        let mut stdout = child.stdout.take().unwrap();
        let stdout_reader = thread::spawn(move || {
            let mut bytes = Vec::new();
            stdout.read_to_end(&mut bytes).unwrap();
            bytes
        });

        sleep_up_to(&mut self.rng, typical_millis);
        self.maybe_inject_fault(&mut child);

        // Wait only until the deadline, because `sessions attach` would keep following its session
        // for as long as a worker is down.
        while child.try_wait().unwrap().is_none() && Instant::now() < self.deadline {
            sleep_up_to(&mut self.rng, MAX_POLL_INTERVAL_MILLIS);
        }
        child.kill().unwrap();
        let status = child.wait().unwrap();
        Output { status, stdout: stdout_reader.join().unwrap(), stderr: Vec::new() }
    }

    /// Kills `child` in two cases out of ten, and pauses it for a while in one case out of ten.
    fn maybe_inject_fault(&mut self, child: &mut Child) {
        match self.rng.u8(..10) {
            0 | 1 => child.kill().unwrap(),
            2 => {
                self.world.signal("STOP", child.id().into());
                sleep_up_to(&mut self.rng, MAX_PAUSE_MILLIS);
                self.world.signal("CONT", child.id().into());
            }
            _ => {}
        }
    }
}
