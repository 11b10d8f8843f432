//! `cyborgy models list` and `usage`, against scripts that answer, hang or garble.

use std::process::Stdio;

use rig::{World, eventually};
use serde_json::{Value, json};

/// Ignores signals, and leaves a descendant in a session of its own.
const HANG: &str =
    "trap '' TERM HUP INT; (setsid sleep 1000 &); touch \"$HOME/hanging\"; sleep 1000";

/// Asks the terminal a question, shows a prompt only once answered, and records every key after.
fn interactive(on_command: &str) -> String {
    format!(
        r#"stty raw -echo; printf '\033[6n'; dd bs=1 count=6 >/dev/null 2>&1
        printf 'Tip: try Decoy Model\r\n> '; command=$(dd bs=1 count=6 2>/dev/null); printf %s "$command"
        {on_command}
        exec cat >>"$HOME/keys""#
    )
}

fn catalog(world: &World, args: &str) -> Value {
    world.run_json(&format!("cyborgy models list {args}"))["catalogs"][0].take()
}

#[test]
fn bad_agents_cost_only_their_own_answer_and_leave_nothing() {
    let mut world = World::new();
    world.set_env("SOME_API_KEY", "hunter2hunter2");
    world.install_script(
        "cursor-agent",
        r"printf 'Available models\n\nauto - Auto\ngpt-6 - GPT-6 \033[31m (current)\n\nTip: use --model - it helps\n'",
    );
    world.install_script("claude", HANG);
    world.install_script("codex", r"printf '\377\376{ nonsense'; sleep 1000 &");
    world.install_script("gemini", "echo \"Error: bad key $SOME_API_KEY\" >&2; exit 3");
    world.install_script("opencode", "exec yes");
    world.install_script("pi", "echo '[1, 2]'");
    world.install_script("devin", HANG);
    assert_output!(world.run("cyborgy models list --timeout 5"), @r"
    exit status: 0
    --- stdout
    claude, a fallback from its usual aliases (initialize over stream-json: it did not answer in time)
      opus
      sonnet
      haiku
    codex: failed (codex debug models: its answer could not be read)
    gemini: failed (gemini --list-models: it exited with code 3: Error: bad key [hidden:SOME_API_KEY])
    opencode: failed (opencode models: an agent's answer is limited to 64 MiB)
    cursor-agent, from cursor-agent models
      auto   Auto
      gpt-6  GPT-6 \u{1b}[31m
    devin: failed (the /model selector: it did not answer in time; the model in its config: it listed no models)
    pi: failed (get_available_models over RPC: it ended without an answer)
    --- stderr
    Not installed: copilot, grok
    ");
    assert_eq!(world.processes(), [""; 0]);
    assert_eq!(catalog(&world, "--tool claude --no-fallback --timeout 0.2")["status"], "error");
}

#[test]
fn nothing_outlives_a_killed_probe() {
    let world = World::new();
    world.install_script("codex", HANG);
    let mut probe =
        world.command_line("cyborgy models list").stdout(Stdio::null()).spawn().unwrap();
    assert!(eventually(|| world.path("home/hanging").exists()));
    assert!(world.processes().len() >= 4);
    probe.kill().and_then(|()| probe.wait()).unwrap();
    assert!(eventually(|| world.processes().is_empty()), "{:?}", world.processes());
}

#[test]
fn a_selector_is_read_once_visible_and_nothing_in_it_is_chosen() {
    let world = World::new();
    let selector = r"dd bs=1 count=1 >/dev/null 2>&1
        printf '\033[2J\033[HSelect model\r\n❯ 1. SWE-2 (current)  Fast\r\n  2. Old\033[3;6HOpus 5  Deep\r\nEnter to select, Esc to cancel\r\nStatus bar'";
    world.install_script("devin", &interactive(selector));
    let listed = catalog(&world, "--tool devin");
    assert_eq!(
        listed["models"],
        json!([{"id": "SWE-2", "display_name": "SWE-2"}, {"id": "Opus 5", "display_name": "Opus 5"}])
    );
    assert_eq!(world.read("home/keys"), "");

    world.install_script("devin", &interactive(""));
    world.write("home/.config/devin/config.json", r#"{"agent": {"model": "swe-2"}}"#);
    let listed = catalog(&world, "--tool devin --timeout 3");
    assert_eq!(
        (&listed["status"], &listed["models"][0]["id"]),
        (&json!("fallback"), &json!("swe-2"))
    );
    assert_eq!(
        catalog(&world, "--tool devin --no-interactive-probe --no-fallback")["status"],
        "unknown"
    );
}

#[test]
fn a_catalog_is_cached_for_fifteen_minutes() {
    let world = World::new();
    let offer = |model: &str| world.install_script("opencode", &format!("echo lab/{model}"));
    let listed =
        |args: &str| catalog(&world, &format!("--tool opencode {args}"))["models"][0]["id"].take();
    offer("first");
    assert_eq!(listed(""), "lab/first");
    offer("second");

    let file = world
        .path("home/.cache/cyborgy/prod/models")
        .read_dir()
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    for (minutes, expected) in [(14, "lab/first"), (16, "lab/second")] {
        let mut cached: Value = serde_json::from_str(&world.read(&file)).unwrap();
        cached["fetched_at"] =
            json!(jiff::Timestamp::now() - jiff::SignedDuration::from_mins(minutes));
        std::fs::write(&file, cached.to_string()).unwrap();
        assert_eq!(listed("--cached"), expected);
    }
    offer("third");
    assert_eq!(listed(""), "lab/third");
}

#[test]
fn usage_is_one_table_with_unknown_where_an_agent_says_nothing() {
    let world = World::new();
    let limits = json!({
        "five_hour": {"utilization": 12.5, "resets_at": "2030-01-01T10:00:00.000+01:00"},
        "seven_day": null,
        "extra_usage": {"utilization": null},
        "model_scoped": [{"display_name": "Opus", "utilization": 104, "resets_at": null}],
    });
    let answer =
        json!({"type": "control_response", "response": {"response": {"rate_limits": limits}}});
    world.install_script("claude", &format!("read -r request; echo '{answer}'; sleep 1000"));

    let quota = |unlimited, left| {
        json!({
            "isUnlimitedEntitlement": unlimited,
            "remainingPercentage": left,
            "resetDate": "2030-02-01T00:00:00Z",
        })
    };
    let answer = json!({
        "id": 1,
        "result": {
            "quotaSnapshots": {"chat": quota(true, 100), "premium_interactions": quota(false, 30)}
        },
    })
    .to_string();
    world.install_script(
        "copilot",
        &format!(r"printf 'Content-Length: {}\r\n\r\n%s' '{answer}'; sleep 1000", answer.len()),
    );
    let screen = r"printf '\r\n/usage  Show usage'; dd bs=1 count=1 >/dev/null 2>&1; printf '\r\nMonthly  40%% used  Resets Feb 1\r\nContext 3%% used'";
    world.install_script("cursor-agent", &interactive(screen));
    world.install_script("pi", "exit 1");
    assert_output!(world.run("cyborgy usage"), @"
    exit status: 0
    --- stdout
    AGENT         WINDOW                USED     LEFT     RESETS
    claude        five hour             12.5%    87.5%    [DATE----] 09:00 UTC
    claude        Opus                  104%     0%       unknown
    copilot       premium interactions  70%      30%      [DATE----] 00:00 UTC
    cursor-agent  Monthly               40%      60%      Feb 1
    pi            -                     unknown  unknown  unknown
    --- stderr
    pi: it reports no quota
    Not installed: codex, gemini, opencode, devin, grok
    ");
}

#[test]
fn a_command_that_the_agent_does_not_offer_is_never_sent() {
    let world = World::new();
    world.install_script("cursor-agent", &interactive(""));
    assert_eq!(
        world.json_column("cyborgy usage --tool cursor-agent", "reason"),
        ["it does not offer `/usage`"]
    );
    assert_eq!(world.read("home/keys"), "");
}
