//! Runs a worker in the background, and inspects the sessions that it runs.

use std::process::Command;

use serde_json::Value;

use crate::McpClient;

use crate::{RunExt, World, eventually, repo_path};

/// A worker that runs in the background. Dropping it stops the worker.
pub struct Worker<'a> {
    world: &'a World,
    /// The process id of the worker's manager.
    pub pid: u64,
}

impl World {
    /// Puts `tests/rig/scripted-claude` on PATH as `claude`.
    pub fn with_scripted_claude(self) -> Self {
        self.symlink("bin/claude", repo_path("tests/rig/scripted-claude"));
        self
    }

    /// Returns a command as an agent would run it, with the `CYBORGY_` variables that the agent has
    /// saved with `env >"$HOME/agent-env"` in place of this world's.
    pub fn command_as_agent(&self, line: &str) -> Command {
        let mut command = self.command_line(line);
        command.env_remove("CYBORGY_TOKEN");
        let agent_env = self.read("home/agent-env");
        let variables = agent_env.lines().filter_map(|line| line.split_once('='));
        command.envs(variables.filter(|(name, _)| name.starts_with("CYBORGY_")));
        command
    }

    /// Connects to an MCP server that is started as [`Self::command_as_agent`] describes.
    pub fn connect_mcp_as_agent(&self) -> McpClient {
        let mut mcp = McpClient::spawn(self.command_as_agent("cyborgy-mcp"));
        mcp.initialize("2025-06-18");
        mcp
    }

    /// Runs `cyborgy worker start` with these options.
    pub fn start_worker(&self, options: &str) -> Worker<'_> {
        let status = self.run_json(&format!("cyborgy worker start {options}"));
        Worker { world: self, pid: status["pid"].as_u64().unwrap() }
    }

    /// Sends a process the signal with this name, such as `KILL`.
    pub fn signal(&self, name: &str, pid: u64) {
        let kill_command = format!("kill -{name} {pid}");
        self.command("/bin/sh").args(["-c", &kill_command]).run().assert_success();
    }

    /// Suspends a process at a moment when it does not hold the local store's write lock.
    pub fn suspend_outside_a_write(&self, pid: u64) {
        loop {
            self.signal("STOP", pid);
            // SQLite's write lock is a POSIX lock on byte 120 of the store's `-shm` file.
            let locks = std::fs::read_to_string("/proc/locks").unwrap();
            let holder = format!(" WRITE {pid} ");
            if !locks.lines().any(|lock| lock.contains(&holder) && lock.contains(" 120 ")) {
                return;
            }
            self.signal("CONT", pid);
        }
    }

    /// Returns a session as `cyborgy sessions show --json` prints it.
    pub fn session(&self, id: &str) -> Value {
        self.run_json(&format!("cyborgy sessions show {id}"))
    }

    /// Waits until `condition` is true for a session, and then returns the session.
    #[track_caller]
    pub fn wait_for_session(&self, id: &str, condition: impl Fn(&Value) -> bool) -> Value {
        assert!(eventually(|| condition(&self.session(id))), "{}", self.session(id));
        self.session(id)
    }

    /// Waits until a session has no turn left to run, and returns all of its events.
    pub fn events(&self, id: &str) -> Vec<Value> {
        let output = self.command_line(&format!("cyborgy sessions attach {id} --json")).run();
        output.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Returns the string at a JSON pointer in each of a session's events of this type. It waits as
    /// [`Self::events`] does.
    pub fn event_values(&self, id: &str, event_type: &str, pointer: &str) -> Vec<String> {
        self.events(id)
            .into_iter()
            .filter(|event| event["type"] == event_type)
            .map(|event| event.pointer(pointer).unwrap().as_str().unwrap().to_owned())
            .collect()
    }
}

impl Worker<'_> {
    /// Suspends a worker on the local store at a moment when it does not hold the store's write
    /// lock. Other processes could otherwise not write until it continues.
    pub fn suspend_outside_a_write(&self) {
        let status = self.world.run_json("cyborgy worker status");
        self.world.suspend_outside_a_write(status["running"]["pid"].as_u64().unwrap());
    }

    /// Sends the signal with this name to the worker process, and not to its manager.
    pub fn signal(&self, name: &str) {
        let status = self.world.run_json("cyborgy worker status");
        let worker_pid = status["running"]["pid"].as_u64().unwrap();
        self.world.signal(name, worker_pid);
    }
}

impl Drop for Worker<'_> {
    fn drop(&mut self) {
        let _ = self.world.command_line("cyborgy worker stop").output();
    }
}
