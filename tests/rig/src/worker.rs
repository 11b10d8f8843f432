//! A worker in the background, and the sessions that it runs.

use serde_json::Value;

use crate::{RunExt, World, eventually, repo_path};

/// Dropping it stops the worker.
pub struct Worker<'a> {
    world: &'a World,
    /// Its manager's.
    pub pid: u64,
}

impl World {
    /// Puts `tests/rig/scripted-claude` on PATH as Claude Code.
    pub fn with_scripted_claude(self) -> Self {
        self.symlink("bin/claude", repo_path("tests/rig/scripted-claude"));
        self
    }

    pub fn start_worker(&self, options: &str) -> Worker<'_> {
        Worker {
            world: self,
            pid: self.run_json(&format!("cyborgy worker start {options}"))["pid"].as_u64().unwrap(),
        }
    }

    pub fn signal(&self, name: &str, pid: u64) {
        self.command("/bin/sh").args(["-c", &format!("kill -{name} {pid}")]).run().assert_success();
    }

    pub fn session(&self, id: &str) -> Value {
        self.run_json(&format!("cyborgy sessions show {id}"))
    }

    /// Waits until `holds` of the session, and answers it.
    #[track_caller]
    pub fn wait_for_session(&self, id: &str, holds: impl Fn(&Value) -> bool) -> Value {
        assert!(eventually(|| holds(&self.session(id))), "{}", self.session(id));
        self.session(id)
    }

    /// All its events, once no turn is left.
    pub fn events(&self, id: &str) -> Vec<Value> {
        let lines = self.command_line(&format!("cyborgy sessions attach {id} --json")).run().stdout;
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// What the events of one type have at a JSON pointer.
    pub fn event_values(&self, id: &str, kind: &str, pointer: &str) -> Vec<String> {
        let events = self.events(id).into_iter().filter(|event| event["type"] == kind);
        events.map(|event| event.pointer(pointer).unwrap().as_str().unwrap().to_owned()).collect()
    }
}

impl Worker<'_> {
    /// Signals the worker itself, and not its manager.
    pub fn signal(&self, name: &str) {
        self.world.signal(
            name,
            self.world.run_json("cyborgy worker status")["running"]["pid"].as_u64().unwrap(),
        );
    }
}

impl Drop for Worker<'_> {
    fn drop(&mut self) {
        let _ = self.world.command_line("cyborgy worker stop").output();
    }
}
