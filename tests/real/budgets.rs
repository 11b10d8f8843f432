//! Tests that caps on tokens and cost, and the limit on repeated tool calls, stop the real agents
//! in the middle of a turn.

use rig::{MockModel, ModelReply, World};
use serde_json::{Value, json};

use crate::driver::shell_tool_call;
use crate::real_world;
use crate::sessions::world_with_agents;

/// The tokens that the mock model reports for each call.
const TOKENS_PER_CALL: usize = 55;

/// Returns a world with a one-stage pipeline, in which `agent` makes tool calls without end.
fn world_with_endless_agent(agent: &str) -> (World, MockModel) {
    let (world, model) = real_world();
    world.write("app/cybervisor.yaml", "stages: [{name: A, contract: {routes: {ok: }}}]");
    model.set_script(endless_calls(agent));
    (world, model)
}

/// Returns more tool calls than any test needs. Each takes a moment, as a real call would.
fn endless_calls(agent: &str) -> impl Iterator<Item = ModelReply> {
    (0..200).map(move |step| shell_tool_call(agent, &format!("sleep 0.2; echo step {step}")))
}

#[test]
fn a_token_cap_stops_an_endless_agent_within_one_model_call() {
    let calls_to_reach_cap = 4;
    let cap = TOKENS_PER_CALL * calls_to_reach_cap - 10;
    for agent in ["claude", "codex", "gemini", "grok", "pi"] {
        let (world, model) = world_with_endless_agent(agent);
        let command = format!("cybervisor 'do it' --agent {agent} --max-tokens {cap}");
        let report = world.run_report(&command, 1);
        assert_eq!(report["ending"], "over_budget", "{agent}");
        let call_count = model.requests().len();
        assert!(call_count <= calls_to_reach_cap + 1, "{agent} made {call_count} calls");
        assert!(call_count >= calls_to_reach_cap - 1, "{agent} made {call_count} calls");
        assert_eq!(world.processes(), Vec::<String>::new());

        // The cap holds across a resume, until it is raised.
        world.run_report("cybervisor resume", 1);
        assert_eq!(model.requests().len(), call_count, "{agent}");
    }
}

#[test]
fn a_cost_cap_stops_claude_and_pi() {
    for agent in ["claude", "pi"] {
        let (world, model) = world_with_endless_agent(agent);
        // PI takes its prices, in dollars for a million tokens, from the user's list of models.
        let models_path = "home/.pi/agent/models.json";
        let mut models: Value = serde_json::from_str(&world.read(models_path)).unwrap();
        models["providers"]["lab"]["models"][0]["cost"] =
            json!({"input": 5, "output": 25, "cacheRead": 0, "cacheWrite": 0});
        world.write(models_path, models.to_string());

        let command = format!("cybervisor 'do it' --agent {agent} --max-cost 0.002");
        let report = world.run_report(&command, 1);
        assert_eq!(report["ending"], "over_budget", "{report}");
        let cost = report["total"]["cost_usd"].as_f64().unwrap();
        let cost_per_call = cost / model.requests().len() as f64;
        assert!((0.002..0.002 + 2.0 * cost_per_call).contains(&cost), "{agent}: {cost}");
    }
}

#[test]
fn a_cap_that_an_agent_cannot_support_is_refused_before_the_start() {
    for (agent, option, figure) in [
        ("codex", "--max-cost 5", "cost"),
        ("opencode", "--max-tokens 5k", "tokens"),
        ("copilot", "--max-tokens 5k", "tokens"),
        ("claude", "--max-cost 5 --fallback gemini", "cost"),
    ] {
        let (world, model) = world_with_endless_agent(agent);
        world
            .run(&format!("cybervisor 'do it' --agent {agent} {option}"))
            .assert_failure(2, &format!("does not report its {figure} during a turn"));
        assert_eq!(model.requests().len(), 0);
    }
}

#[test]
fn an_agent_that_repeats_one_call_is_stopped_by_default() {
    for agent in ["claude", "codex"] {
        let (world, model) = real_world();
        let stage = "{name: A, max_retries: 1, contract: {routes: {ok: }}}";
        world.write("app/cybervisor.yaml", format!("stages: [{stage}]"));
        model.set_script(vec![shell_tool_call(agent, "sleep 0.05; cat README.md"); 100]);
        world.run(&format!("cybervisor 'do it' --agent {agent}")).assert_failure(1, "10 times");
        assert!(model.requests().len() <= 12, "{agent}: {}", model.requests().len());
    }
}

#[test]
fn a_sessions_token_cap_holds_across_turns_until_it_is_raised() {
    let (world, model) = world_with_agents(&["claude"], None);
    let _worker = world.start_worker("");
    model.set_script(endless_calls("claude"));
    world
        .run("cyborgy sessions start --agent claude --approve all --max-tokens 150 --wait go")
        .assert_failure(1, "of 150 tokens");
    let call_count = model.requests().len();
    assert!(call_count <= 4, "{call_count}");

    let id = world.json_column("cyborgy sessions list", "id").remove(0);
    world.run(&format!("cyborgy sessions send {id} --wait again")).assert_failure(1, "of 150");
    assert_eq!(model.requests().len(), call_count);

    model.set_script([ModelReply::Text("THE_ANSWER".into())]);
    let answer = world.run_ok(&format!("cyborgy sessions send {id} --max-tokens 1k --wait again"));
    assert_eq!(answer, "THE_ANSWER");
}
