//! A cybo on the real PI, and the same cybo elsewhere.

use rig::{Model, Run, Step, World};
use serde_json::json;

use crate::{furnish, real_world};

const SOUL: &str = "# Atlas\n\nKeep plans short.\n";
const PROMPT: &str = "You are Atlas, a Research & Project Assistant.\nPlans work and keeps the team unblocked.\n\n# Atlas\n\nKeep plans short.\n";

fn with_atlas() -> (World, Model) {
    let (world, model) = real_world();
    let manifest = json!({
        "slug": "atlas", "name": "Atlas", "role": "Research & Project Assistant",
        "description": "Plans work and keeps the team unblocked.", "avatar": "🗺️",
        "provider": "claude", "model": "claude-opus-4-8", "soul": "soul.md",
    });
    world.write("app/cybo.json", manifest.to_string());
    world.write("app/soul.md", SOUL);
    let providers = world.read("home/.pi/agent/models.json").replace(
        "\"lab\":",
        &format!("\"anthropic\":{},\"lab\":", json!({"baseUrl": model.url()})),
    );
    world.write("home/.pi/agent/models.json", providers);
    (world, model)
}

#[test]
fn both_pis_get_the_built_prompt_beside_the_users_own() {
    let (world, model) = with_atlas();
    furnish(&world);
    world.write("home/.pi/agent/APPEND_SYSTEM.md", "USERS_APPENDED");
    let check = || {
        model.script([
            Step::call("mcp__cyborgy__remember", json!({"text": "planned"})),
            Step::Say("A plan.".into()),
        ]);
        assert_eq!(world.ok("cybo '- plan the week'"), "A plan.");
        model.assert_received(&[
            "claude-opus-4-8",
            "- plan the week",
            "OUR_SKILL_DESCRIPTION",
            "OUR_ROLE_INSTRUCTIONS",
        ]);
        for once in [&format!("\n{PROMPT}"), "USERS_APPENDED"] {
            assert_eq!(model.requests()[0].matches(once).count(), 1, "{once}");
        }
        assert_eq!(world.column("cyborgy memory list", "text"), ["planned"]);
    };
    check();
    world.use_old_pi();
    check();
}

#[test]
fn claude_gets_the_same_prompt_both_ways() {
    let (mut world, model) = with_atlas();
    world.ok("cybo link");
    world.enter("elsewhere");
    for line in ["cyborgy --cybo atlas claude -p hello", "cybo @atlas --engine claude hello"] {
        model.script([]);
        assert_eq!(world.ok(line), "Done.");
        model.assert_received(&[&format!("\n{PROMPT}")]);
    }
}

#[test]
fn a_huge_soul_and_a_huge_prompt_arrive_whole() {
    let (world, model) = real_world();
    world.ok("cybo init --name 地图");
    let soul = "A long soul, with é. ".repeat(300 * 1024 / 21) + "The end.";
    let context = "Some context. ".repeat(10_000) + "Its end.";
    world.write("app/soul.md", &soul);
    for engine in ["pi", "claude", "codex", "gemini", "opencode", "copilot", "grok"] {
        model.script([]);
        world
            .line(&format!("cybo --engine {engine} summarise"))
            .run_with_input(context.as_bytes())
            .succeeded();
        assert!(model.received(&format!("You are 地图.\n\n{soul}")), "{engine} lost the soul");
        // Grok moves the middle of a long prompt to a file.
        assert!(model.received(&context) || engine == "grok", "{engine} lost the prompt");
    }
}

#[test]
fn each_cybo_continues_its_own_conversation() {
    let (mut world, model) = real_world();
    for name in ["one", "two"] {
        world.enter(name);
        world.ok("cybo init");
        world.ok("cybo link");
    }
    world.enter("app");
    let first = world.ok("cybo @one --json FOR_ONE");
    world.ok("cybo @two FOR_TWO");
    let id =
        &serde_json::from_str::<serde_json::Value>(first.lines().next().unwrap()).unwrap()["id"];
    for args in ["--continue".to_owned(), format!("--session {}", id.as_str().unwrap())] {
        model.script([]);
        world.ok(&format!("cybo @one {args} again"));
        assert!(model.received("FOR_ONE") && !model.received("FOR_TWO"));
    }
    world.run("cybo @one --session nothing again").failed(1, "nothing");
}

#[test]
fn the_doctor_and_a_turn_agree_about_logins_and_models() {
    let (mut world, model) = with_atlas();
    assert!(world.ok("cybo doctor").contains("anthropic/claude-opus-4-8"));
    assert!(world.column("cybo model list", "id").contains(&"lab/scripted".to_owned()));
    world.ok("cybo model set claude/nothing");
    assert!(
        world
            .run("cybo doctor")
            .failed(1, "1 check failed")
            .stdout
            .contains("does not list claude/nothing")
    );

    world.ok("cybo model set claude");
    world.ok("cybo hello");
    model.assert_received(&["claude-"]);
    world.unset("ANTHROPIC_API_KEY");
    assert!(
        world
            .run("cybo doctor")
            .failed(1, "1 check failed")
            .stdout
            .contains("no login for provider `anthropic`")
    );
    world.run("cybo hello").failed(1, "is not signed in");
    world.run("cybo --model claude/claude-opus-4-8 hello").failed(1, "is not signed in");
}

#[test]
fn on_a_terminal_it_chats_asks_and_can_be_interrupted() {
    let (world, model) = real_world();
    world.ok("cybo init --name Atlas");
    let touch = |name: &str| Step::call("bash", json!({"command": format!("touch {name}")}));
    model.script([
        touch("yes"),
        touch("no"),
        Step::Say("One.".into()),
        Step::Hang,
        Step::Say("Two.".into()),
    ]);
    let mut terminal = world.terminal("cybo");
    for (shown, typed) in
        [("> ", "FIRST\n"), ("Allow?", "y\n"), ("Allow?", "\n"), ("One.", ""), ("> ", "SECOND\n")]
    {
        terminal.after(shown, typed);
    }
    assert!(rig::eventually(|| model.received("SECOND")));
    for (shown, typed) in [
        ("", "\x03"),
        ("was cancelled", ""),
        ("> ", "THIRD\n"),
        ("Two.", ""),
        ("> ", "/clear\n"),
        ("> ", "FOURTH\n"),
        ("Done.", ""),
        ("> ", "/exit\n"),
    ] {
        terminal.after(shown, typed);
    }
    assert_eq!(terminal.exit_code(), Some(0));
    assert!(world.path("app/yes").exists() && !world.path("app/no").exists());
    let remembers: Vec<_> =
        model.requests().iter().map(|request| request.contains("FIRST")).collect();
    assert_eq!(remembers, [true, true, true, true, true, false]);
}

#[test]
fn a_continued_conversation_reports_the_cost_of_its_own_turn() {
    let (world, _model) = with_atlas();
    let cost = |options: &str| {
        let events = world.ok(&format!("cybo --engine claude --json {options} hello"));
        let events = events.lines().map(|line| line.parse::<serde_json::Value>().unwrap());
        events.filter_map(|event| event["cost_usd"].as_f64()).sum::<f64>()
    };
    let [first, second] = ["", "--continue"].map(cost);
    assert!(first > 0.0 && (second - first).abs() < first / 2.0, "{first} {second}");
}
