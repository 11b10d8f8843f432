//! Tests running a cybo on the real PI, which is the default engine, and on the other agents.

use rig::{MockModel, ModelReply, RunExt, World, eventually};
use serde_json::{Value, json};

use crate::{real_world, seed_skill_and_role};

/// The contents of the `soul.md` of Atlas, the cybo in these tests.
const ATLAS_SOUL: &str = "# Atlas\n\nKeep plans short.\n";

/// The system prompt that is built from the manifest and the soul of Atlas.
const ATLAS_PROMPT: &str = "You are Atlas, a Research & Project Assistant.\n\
                            Plans work and keeps the team unblocked.\n\n\
                            # Atlas\n\nKeep plans short.\n";

/// Returns a world whose current folder defines the cybo Atlas, and the world's mock model.
fn world_with_atlas() -> (World, MockModel) {
    let (world, model) = real_world();
    let manifest = json!({
        "slug": "atlas",
        "name": "Atlas",
        "role": "Research & Project Assistant",
        "description": "Plans work and keeps the team unblocked.",
        "avatar": "🗺️",
        "provider": "claude",
        "model": "claude-opus-4-8",
        "soul": "soul.md",
    });
    world.write("app/cybo.json", manifest.to_string());
    world.write("app/soul.md", ATLAS_SOUL);

    // Atlas uses a Claude model, so point PI's `anthropic` provider at the mock model. Its entry is
    // inserted before that of the existing `lab` provider.
    let pi_models_path = "home/.pi/agent/models.json";
    let anthropic_provider = json!({"baseUrl": model.url()});
    let pi_models = world
        .read(pi_models_path)
        .replace("\"lab\":", &format!("\"anthropic\":{anthropic_provider},\"lab\":"));
    world.write(pi_models_path, pi_models);
    (world, model)
}

#[test]
fn current_and_old_pi_get_the_cybos_prompt_as_well_as_the_users_own() {
    let (world, model) = world_with_atlas();
    seed_skill_and_role(&world);
    world.write("home/.pi/agent/APPEND_SYSTEM.md", "USERS_APPENDED");

    let run_and_check_turn = || {
        model.set_script([
            ModelReply::tool_call("mcp__cyborgy__remember", json!({"text": "planned"})),
            ModelReply::Text("A plan.".into()),
        ]);
        assert_eq!(world.run_ok("cybo '- plan the week'"), "A plan.");
        model.assert_received(&[
            "claude-opus-4-8",
            "- plan the week",
            "OUR_SKILL_DESCRIPTION",
            "OUR_ROLE_INSTRUCTIONS",
        ]);
        for text in [&format!("\n{ATLAS_PROMPT}"), "USERS_APPENDED"] {
            assert_eq!(model.requests()[0].matches(text).count(), 1, "{text}");
        }
        assert_eq!(world.json_column("cyborgy memory list", "text"), ["planned"]);
    };
    run_and_check_turn();
    world.use_pi_0_73();
    run_and_check_turn();
}

#[test]
fn claude_gets_the_same_prompt_from_the_wrapper_and_from_cybo() {
    let (mut world, model) = world_with_atlas();
    world.run_ok("cybo link");
    world.enter_dir("elsewhere");
    for line in ["cyborgy --cybo atlas claude -p hello", "cybo @atlas --engine claude hello"] {
        model.set_script([]);
        assert_eq!(world.run_ok(line), "Done.");
        model.assert_received(&[&format!("\n{ATLAS_PROMPT}")]);
    }
}

#[test]
fn a_huge_soul_and_a_huge_prompt_reach_the_model_in_full() {
    let (world, model) = real_world();
    world.run_ok("cybo init --name 地图");

    // The soul has about 300 KiB and the piped input 140 KB. Linux limits a single argument to
    // 128 KiB, so neither fits on a command line.
    let sentence = "A long soul, with é. ";
    let soul = sentence.repeat(300 * 1024 / sentence.chars().count()) + "The end.";
    let piped_input = "Some context. ".repeat(10_000) + "Its end.";
    world.write("app/soul.md", &soul);

    for engine in ["pi", "claude", "codex", "gemini", "opencode", "copilot", "grok"] {
        model.set_script([]);
        world
            .command_line(&format!("cybo --engine {engine} summarise"))
            .run_with_input(piped_input.as_bytes())
            .assert_success();
        assert!(model.received(&format!("You are 地图.\n\n{soul}")), "{engine} lost the soul");
        // Grok moves the middle of a long prompt to a file, so its model gets only a part.
        if engine != "grok" {
            assert!(model.received(&piped_input), "{engine} lost the prompt");
        }
    }
}

#[test]
fn each_cybo_continues_its_own_conversation() {
    let (mut world, model) = real_world();
    for name in ["one", "two"] {
        world.enter_dir(name);
        world.run_ok("cybo init");
        world.run_ok("cybo link");
    }
    world.enter_dir("app");
    let event_lines = world.run_ok("cybo @one --json FOR_ONE");
    world.run_ok("cybo @two FOR_TWO");

    let first_event: Value = serde_json::from_str(event_lines.lines().next().unwrap()).unwrap();
    let session_id = first_event["id"].as_str().unwrap();
    for options in ["--continue", &format!("--session {session_id}")] {
        model.set_script([]);
        world.run_ok(&format!("cybo @one {options} again"));
        assert!(model.received("FOR_ONE"));
        assert!(!model.received("FOR_TWO"));
    }
    world.run("cybo @one --session nothing again").assert_failure(1, "nothing");
}

#[test]
fn the_doctor_and_a_turn_agree_about_logins_and_models() {
    let (mut world, model) = world_with_atlas();
    assert!(world.run_ok("cybo doctor").contains("anthropic/claude-opus-4-8"));
    let model_ids = world.json_column("cybo model list", "id");
    assert!(model_ids.iter().any(|id| id == "lab/scripted"));

    world.run_ok("cybo model set claude/nothing");
    let doctor = world.run("cybo doctor").assert_failure(1, "1 check failed");
    assert!(doctor.stdout.contains("does not list claude/nothing"));

    // Naming only a provider selects one of its models.
    world.run_ok("cybo model set claude");
    world.run_ok("cybo hello");
    model.assert_received(&["claude-"]);

    world.unset_env("ANTHROPIC_API_KEY");
    let doctor = world.run("cybo doctor").assert_failure(1, "1 check failed");
    assert!(doctor.stdout.contains("no login for provider `anthropic`"));
    world.run("cybo hello").assert_failure(1, "is not signed in");
    world.run("cybo --model claude/claude-opus-4-8 hello").assert_failure(1, "is not signed in");
}

#[test]
fn a_chat_on_a_terminal_asks_for_approval_and_can_be_interrupted_and_cleared() {
    const CTRL_C: &str = "\x03";

    let (world, model) = real_world();
    world.run_ok("cybo init --name Atlas");
    let touch =
        |name: &str| ModelReply::tool_call("bash", json!({"command": format!("touch {name}")}));
    model.set_script([
        touch("yes"),
        touch("no"),
        ModelReply::Text("One.".into()),
        ModelReply::Hang,
        ModelReply::Text("Two.".into()),
    ]);
    let mut terminal = world.spawn_terminal("cybo");

    // Approve the first command, and deny the second by pressing only Enter.
    terminal.wait_and_type("> ", "FIRST\n");
    terminal.wait_and_type("Allow?", "y\n");
    terminal.wait_and_type("Allow?", "\n");
    terminal.wait_for("One.");

    // Cancel the turn in which the model hangs. The chat continues afterwards.
    terminal.wait_and_type("> ", "SECOND\n");
    assert!(eventually(|| model.received("SECOND")));
    terminal.wait_and_type("", CTRL_C);
    terminal.wait_for("was cancelled");
    terminal.wait_and_type("> ", "THIRD\n");
    terminal.wait_for("Two.");

    terminal.wait_and_type("> ", "/clear\n");
    terminal.wait_and_type("> ", "FOURTH\n");
    terminal.wait_for("Done.");
    terminal.wait_and_type("> ", "/exit\n");
    assert_eq!(terminal.exit_code(), Some(0));

    assert!(world.path("app/yes").exists());
    assert!(!world.path("app/no").exists());
    // Only the request after `/clear` lacks the start of the conversation.
    let has_first_prompt: Vec<_> =
        model.requests().iter().map(|request| request.contains("FIRST")).collect();
    assert_eq!(has_first_prompt, [true, true, true, true, true, false]);
}

#[test]
fn a_continued_conversation_reports_only_the_cost_of_the_new_turn() {
    let (world, _model) = world_with_atlas();
    let run_turn_for_cost = |options: &str| {
        let event_lines = world.run_ok(&format!("cybo --engine claude --json {options} hello"));
        event_lines
            .lines()
            .map(|line| line.parse::<Value>().unwrap())
            .filter_map(|event| event["cost_usd"].as_f64())
            .sum::<f64>()
    };
    let first_cost = run_turn_for_cost("");
    let second_cost = run_turn_for_cost("--continue");

    // If the second turn reported the conversation's total, it would cost about twice as much.
    assert!(first_cost > 0.0, "{first_cost} {second_cost}");
    assert!((second_cost - first_cost).abs() < first_cost / 2.0, "{first_cost} {second_cost}");
}

#[test]
fn the_session_that_holds_a_cybos_file_ends_with_the_cybo() {
    let (world, model) = world_with_atlas();
    model.set_script([
        ModelReply::tool_call("mcp__cyborgy__send_file_to_user", json!({"path": "soul.md"})),
        ModelReply::Text("Sent.".into()),
    ]);
    assert_eq!(world.run_ok("cybo --engine claude --approve all send"), "Sent.");
    assert_eq!(world.json_column("cyborgy files list", "name"), ["soul.md"]);
    assert_eq!(world.json_column("cyborgy sessions list", "status"), ["ended"]);
}
