//! Measures how much of a turn's time is saved when the worker has kept the agent running.
//!
//! The agents are the real ones. Their model is scripted and replies at once.

use rig::{MockModel, ModelReply, World, eventually};

use crate::Target;
use crate::timing::{medians_of_rounds, time_ms};

const AGENTS: [&str; 7] = ["claude", "codex", "gemini", "opencode", "copilot", "grok", "pi"];
/// The agents that have to meet [`MAX_RATIO`]. The others are only reported.
const AGENTS_WITH_TARGET: [&str; 3] = ["codex", "gemini", "opencode"];
/// The longest that a follow-up turn may take, as a share of a turn that starts the agent.
const MAX_RATIO: f64 = 0.25;

const WARM_UP_ROUNDS: usize = 1;
const MEASURED_ROUNDS: usize = 15;

/// Measures each agent, one after the other.
pub fn measure() -> Vec<Target> {
    AGENTS.into_iter().map(measure_agent).collect()
}

/// Times, in one session, turns that have to start `agent` and turns that find it running.
fn measure_agent(agent: &str) -> Target {
    let (world, model) = world_with_agent(agent);
    let _worker = world.start_worker("");
    wait_for_probes(&world);
    let id = world.run_ok(&format!("cyborgy sessions start --agent {agent} hello"));
    world.run_ok(&format!("cyborgy sessions attach {id}"));

    let medians = medians_of_rounds(WARM_UP_ROUNDS, MEASURED_ROUNDS, || {
        let output = world.run(&format!("cyborgy sessions stop {id}")).assert_success();
        assert!(output.stderr.contains("Stopped."), "{agent} was not kept warm: {output}");
        let starting_ms = time_turn_ms(&world, &model, &id, "The agent has started.");
        let follow_up_ms = time_turn_ms(&world, &model, &id, "The agent was warm.");
        vec![starting_ms, follow_up_ms]
    });
    let rollovers = world.event_values(&id, "rollover", "/reason");
    assert!(rollovers.is_empty(), "{agent} did not resume its conversation: {rollovers:?}");

    let starting_ms = medians[0];
    let follow_up_ms = medians[1];
    let ratio = follow_up_ms / starting_ms;
    let has_target = AGENTS_WITH_TARGET.contains(&agent);
    Target {
        description: format!("Follow-up turn on a warm agent, {agent}"),
        result: format!("{follow_up_ms:.0} ms, a ratio of {ratio:.2}"),
        compared_with: format!("a turn that starts the agent: {starting_ms:.0} ms"),
        target: if has_target { "a ratio of 0.25" } else { "none" },
        is_met: !has_target || ratio <= MAX_RATIO,
    }
}

/// Returns a world whose current folder is a Git repository, and the model that its agent uses.
/// No other agent is on `PATH`, because a worker probes every agent that it finds.
fn world_with_agent(agent: &str) -> (World, MockModel) {
    let mut world = World::with_local_store();
    let model = world.with_real_agents();
    for program in [agent, "node"] {
        let program_path = world.run_ok(&format!("sh -c 'command -v {program}'"));
        world.symlink(&format!("bin/{program}"), program_path);
    }
    world.set_env("PATH", format!("{}:/usr/bin:/bin", world.path("bin").display()));

    world.write("home/.gitconfig", "[user]\nname = Bench\nemail = bench@example.com\n");
    world.write("app/README.md", "An app.\n");
    world.run_ok("git init --quiet");
    world.run_ok("git add --all");
    world.run_ok("git commit --quiet --message start");
    (world, model)
}

/// Waits until the worker has asked its agent for its models and its usage.
fn wait_for_probes(world: &World) {
    let agent_info = || world.run_json("cyborgy worker list")[0]["agents"][0].take();
    assert!(eventually(|| agent_info()["usage"].is_object()), "{}", agent_info());
}

/// Runs one turn that must complete with the text `reply`, and returns how many milliseconds
/// `sessions send --wait` took.
fn time_turn_ms(world: &World, model: &MockModel, id: &str, reply: &str) -> f64 {
    // Grok asks its model to summarize each turn, and that request for the last turn may come late.
    model.set_script(vec![ModelReply::Text(reply.into()); 2]);
    let send = format!("cyborgy sessions send {id} --wait hello");
    time_ms(|| assert_eq!(world.run_ok(&send), reply))
}
