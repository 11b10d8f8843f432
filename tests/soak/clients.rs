//! People at their terminals, whose commands are killed and paused too.

use std::process::{Output, Stdio};
use std::thread;
use std::time::Instant;

use fastrand::Rng;
use rig::World;
use serde_json::Value;

use crate::nap;

pub struct Client<'a> {
    pub world: &'a World,
    pub rng: Rng,
    pub until: Instant,
}

impl Client<'_> {
    /// Answers the texts that were acknowledged.
    pub fn write_notes(self, writer: usize) -> Vec<String> {
        self.repeat("memory add", 100, |number| format!("note w{writer}n{number}"))
    }

    /// Likewise.
    pub fn send_turns(self, session: &str) -> Vec<String> {
        let send = format!("sessions send {session}");
        self.repeat(&send, 2500, |number| format!("Do #{session}-{number} SOAK"))
    }

    /// Answers all that it has seen. Each reader goes on from the last whole line of the one before.
    pub fn follow(mut self, session: &str) -> Vec<Value> {
        let mut seen = Vec::<Value>::new();
        while Instant::now() < self.until {
            let after = seen.last().map_or(0, |event| event["number"].as_u64().unwrap());
            let line = format!("sessions attach {session} --json --after {after}");
            let output = String::from_utf8(self.run(&line, 1500).stdout).unwrap();
            let lines = output.split_inclusive('\n').filter(|line| line.ends_with('\n'));
            seen.extend(lines.map(|line| serde_json::from_str::<Value>(line).unwrap()));
            nap(&mut self.rng, 500);
        }
        seen
    }

    fn repeat(mut self, command: &str, pause: u64, text: impl Fn(usize) -> String) -> Vec<String> {
        let mut acknowledged = Vec::new();
        for text in (0..).map(text) {
            if Instant::now() > self.until {
                break;
            }
            if self.run(&format!("{command} '{text}'"), 15).status.success() {
                acknowledged.push(text);
            }
            nap(&mut self.rng, pause);
        }
        acknowledged
    }

    /// Some are killed or paused, within about the milliseconds that such a command takes.
    fn run(&mut self, line: &str, length: u64) -> Output {
        let mut command = self.world.line(&format!("cyborgy {line}"));
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = command.spawn().unwrap();
        let mut stdout = child.stdout.take().unwrap();
        let reading = thread::spawn(move || {
            let mut bytes = Vec::new();
            std::io::copy(&mut stdout, &mut bytes).map(|_| bytes)
        });
        nap(&mut self.rng, length);
        match self.rng.u8(..10) {
            0 | 1 => child.kill().unwrap(),
            2 => {
                self.world.signal("STOP", child.id().into());
                nap(&mut self.rng, 1000);
                self.world.signal("CONT", child.id().into());
            }
            _ => {}
        }
        // A reader would follow its session for as long as a worker is down.
        while child.try_wait().unwrap().is_none() && Instant::now() < self.until {
            nap(&mut self.rng, 20);
        }
        child.kill().unwrap();
        let status = child.wait().unwrap();
        Output { status, stdout: reading.join().unwrap().unwrap(), stderr: Vec::new() }
    }
}
