//! Tests that a worker keeps each real agent running between the turns of a session.

use std::fs;
use std::path::{Path, PathBuf};

use rig::{ModelReply, Server, World, eventually};
use serde_json::json;

use crate::driver::{shell_tool_call, wait_for_turn_summary};
use crate::every_agent::agent_case;
use crate::sessions::{wait_for_agent_reports, world_with_agents};

/// A command that leaves a process running in a session of its own, and writes down its pid. It
/// waits for that session to exist, because an agent may end the shell's own processes at its exit.
const START_SLEEP: &str = "setsid nohup sleep 987 >/dev/null 2>&1 </dev/null & \
                           echo $! >sleep.pid && \
                           until grep -qx sleep /proc/$!/comm; do sleep 0.05; done";

/// Returns whether the process that [`START_SLEEP`] has started is still running.
fn is_sleep_running(world: &World) -> bool {
    let pid = world.read("app/sleep.pid");
    // `/proc` ends each argument of a command line with a NUL.
    read_proc_file(&Path::new("/proc").join(pid.trim()), "cmdline") == "sleep\u{0}987\0"
}

/// Returns the `/proc` directory of each process that was started as `agent`.
fn agent_processes(world: &World, agent: &str) -> Vec<PathBuf> {
    let program_arg = format!("{}\0", world.path("bin").join(agent).display());
    let mut proc_dirs = world.proc_dirs();
    proc_dirs.retain(|proc_dir| read_proc_file(proc_dir, "cmdline").contains(&program_arg));
    proc_dirs
}

/// Returns the text of a file of a process, or an empty string if the process has ended.
fn read_proc_file(proc_dir: &Path, name: &str) -> String {
    fs::read_to_string(proc_dir.join(name)).unwrap_or_default()
}

/// Asserts that a second turn runs in the process of the first, that a stop ends the agent with all
/// that it has started, and that a third turn then resumes the conversation.
fn assert_stays_warm_until_stopped(agent: &str) {
    let server = Server::start();
    let token = server.create_token("mine --full");
    let (world, model) = world_with_agents(&[agent], Some((&server, &token)));
    let _worker = world.start_worker("");
    // The worker's probes start the agent too, and must not be taken for the session's agent.
    wait_for_agent_reports(&world);
    let idle_processes = world.proc_dirs();

    model.set_script([shell_tool_call(agent, START_SLEEP), ModelReply::Text("FIRST_REPLY".into())]);
    let id =
        world.run_ok(&format!("cyborgy sessions start --agent {agent} --approve all FIRST_PROMPT"));
    assert_eq!(world.run_ok(&format!("cyborgy sessions attach {id}")), "FIRST_REPLY");
    wait_for_turn_summary(agent, &model, 2);
    assert!(is_sleep_running(&world), "{:?}\n{:?}", world.processes(), world.events(&id));
    let first_processes = agent_processes(&world, agent);
    assert!(!first_processes.is_empty(), "{:?}", world.processes());
    let conversation_id = world.session(&id)["conversation"]["id"].take();
    assert!(conversation_id.is_string(), "{}", world.session(&id));

    // The agent has no token, so its note can reach the server only through the runner's socket.
    for proc_dir in &first_processes {
        assert!(!read_proc_file(proc_dir, "environ").contains(&token));
    }
    model.set_script([
        agent_case(agent).tool_call("remember", json!({"text": "THE_NOTE"})),
        ModelReply::Text("SECOND_REPLY".into()),
    ]);
    let send = |prompt: &str| world.run_ok(&format!("cyborgy sessions send {id} --wait {prompt}"));
    assert_eq!(send("SECOND_PROMPT"), "SECOND_REPLY");
    wait_for_turn_summary(agent, &model, 2);
    model.assert_received(&["FIRST_PROMPT", "FIRST_REPLY", "SECOND_PROMPT"]);
    assert_eq!(agent_processes(&world, agent), first_processes);
    assert!(is_sleep_running(&world));
    assert_eq!(world.json_column("cyborgy memory list", "text"), ["THE_NOTE"]);

    world.run_ok(&format!("cyborgy sessions stop {id}"));
    assert!(!is_sleep_running(&world));
    assert_eq!(agent_processes(&world, agent), [] as [PathBuf; 0]);
    assert!(eventually(|| world.proc_dirs() == idle_processes), "{:?}", world.processes());

    model.set_script([ModelReply::Text("THIRD_REPLY".into())]);
    assert_eq!(send("THIRD_PROMPT"), "THIRD_REPLY");
    model.assert_received(&["FIRST_PROMPT", "FIRST_REPLY", "SECOND_REPLY", "THIRD_PROMPT"]);
    assert_eq!(world.event_values(&id, "rollover", "/reason"), [""; 0]);
    assert_eq!(world.session(&id)["conversation"]["id"], conversation_id);

    if agent == "claude" {
        // Claude reports a running total, but each turn must be charged only for its own requests.
        let events = world.events(&id);
        let costs: Vec<_> = events.iter().filter_map(|event| event["cost_usd"].as_f64()).collect();
        let request_counts: Vec<_> = costs.iter().map(|cost| (cost / costs[2]).round()).collect();
        assert_eq!(request_counts, [2.0, 2.0, 1.0], "{costs:?}");
    }
}

/// Defines one test for each agent, named after it, that calls [`assert_stays_warm_until_stopped`].
macro_rules! warm_tests {
    ($($agent:ident),*) => {$(
        #[test]
        fn $agent() {
            assert_stays_warm_until_stopped(stringify!($agent));
        }
    )*};
}

warm_tests!(claude, codex, gemini, opencode, copilot, grok, pi);
