//! Tests `cyborgy models list` and `cyborgy usage` against scripted agents that respond properly,
//! hang, or print garbage.

use std::process::Stdio;

use jiff::{SignedDuration, Timestamp};
use rig::{World, eventually};
use serde_json::{Value, json};

/// Shell code for an agent that is hard to stop. It ignores signals, leaves a descendant in a
/// separate process session, and hangs.
const HANG_SCRIPT: &str =
    "trap '' TERM HUP INT; (setsid sleep 1000 &); touch \"$HOME/hanging\"; sleep 1000";

/// Returns a script for an agent with a terminal UI.
///
/// The script asks the terminal for the cursor position, and shows its prompt only after the reply.
/// It then reads and echoes a six-byte slash command, runs the shell code `on_command`, and records
/// all further keystrokes in `~/keys`.
fn terminal_ui_script(on_command: &str) -> String {
    format!(
        r#"stty raw -echo; printf '\033[6n'; dd bs=1 count=6 >/dev/null 2>&1
        printf 'Tip: try Decoy Model\r\n> '; command=$(dd bs=1 count=6 2>/dev/null); printf %s "$command"
        {on_command}
        exec cat >>"$HOME/keys""#
    )
}

/// Runs `cyborgy models list` with `args`, and returns the model catalog of the first agent.
fn first_catalog(world: &World, args: &str) -> Value {
    let mut listing = world.run_json(&format!("cyborgy models list {args}"));
    listing["catalogs"][0].take()
}

/// Installs a Claude Code that reports its rate limits over stream-json.
fn install_claude_with_usage(world: &World) {
    let rate_limits = json!({
        "five_hour": {"utilization": 12.5, "resets_at": "2030-01-01T10:00:00.000+01:00"},
        "seven_day": null,
        "extra_usage": {"utilization": null},
        "model_scoped": [{"display_name": "Opus", "utilization": 104, "resets_at": null}],
    });
    let response = json!({
        "type": "control_response",
        "response": {"response": {"rate_limits": rate_limits}},
    });
    world.install_script("claude", &format!("read -r request; echo '{response}'; sleep 1000"));
}

/// Installs a Copilot that reports one unlimited quota and one limited quota over JSON-RPC.
fn install_copilot_with_usage(world: &World) {
    let quota = |is_unlimited, percent_left| {
        json!({
            "isUnlimitedEntitlement": is_unlimited,
            "remainingPercentage": percent_left,
            "resetDate": "2030-02-01T00:00:00Z",
        })
    };
    let quotas = json!({"chat": quota(true, 100), "premium_interactions": quota(false, 30)});
    let response = json!({"id": 1, "result": {"quotaSnapshots": quotas}}).to_string();
    let length = response.len();
    let script = format!(r"printf 'Content-Length: {length}\r\n\r\n%s' '{response}'; sleep 1000");
    world.install_script("copilot", &script);
}

/// Installs a Cursor that offers `/usage` in its terminal UI, and shows the usage after one more
/// keystroke.
fn install_cursor_with_usage(world: &World) {
    let show_usage = concat!(
        r"printf '\r\n/usage  Show usage'; dd bs=1 count=1 >/dev/null 2>&1; ",
        r"printf '\r\nMonthly  40%% used  Resets Feb 1\r\nContext 3%% used'",
    );
    world.install_script("cursor-agent", &terminal_ui_script(show_usage));
}

#[test]
fn a_broken_agent_does_not_affect_the_others_and_leaves_no_process() {
    let mut world = World::new();
    world.set_env("SOME_API_KEY", "hunter2hunter2");
    let print_cursor_models = concat!(
        r"printf 'Available models\n\n",
        r"auto - Auto\ngpt-6 - GPT-6 \033[31m (current)\n\n",
        r"Tip: use --model - it helps\n'",
    );
    world.install_script("cursor-agent", print_cursor_models);
    world.install_script("claude", HANG_SCRIPT);
    world.install_script("codex", r"printf '\377\376{ nonsense'; sleep 1000 &");
    world.install_script("gemini", "echo \"Error: bad key $SOME_API_KEY\" >&2; exit 3");
    world.install_script("opencode", "exec yes");
    world.install_script("pi", "echo '[1, 2]'");
    world.install_script("devin", HANG_SCRIPT);

    assert_output!(world.run("cyborgy models list --timeout 5"), @r"
    exit status: 0
    --- stdout
    claude, a fallback from its usual aliases (initialize over stream-json: it did not respond in time)
      opus
      sonnet
      haiku
    codex: failed (codex debug models: its output could not be parsed)
    gemini: failed (gemini --list-models: it exited with code 3: Error: bad key [hidden:SOME_API_KEY])
    opencode: failed (opencode models: an agent's output is limited to 64 MiB)
    cursor-agent, from cursor-agent models
      auto   Auto
      gpt-6  GPT-6 \u{1b}[31m
    devin: failed (the /model selector: it did not respond in time; the model in its config: it listed no models)
    pi: failed (get_available_models over RPC: it exited without responding)
    --- stderr
    Not installed: copilot, grok
    ");
    assert_eq!(world.processes(), Vec::<String>::new());

    let catalog = first_catalog(&world, "--tool claude --no-fallback --timeout 0.2");
    assert_eq!(catalog["status"], "error");
}

#[test]
fn no_process_outlives_a_killed_probe() {
    let world = World::new();
    world.install_script("codex", HANG_SCRIPT);
    let mut probe =
        world.command_line("cyborgy models list").stdout(Stdio::null()).spawn().unwrap();
    assert!(eventually(|| world.path("home/hanging").exists()));
    assert!(world.processes().len() >= 4);

    probe.kill().unwrap();
    probe.wait().unwrap();
    assert!(eventually(|| world.processes().is_empty()), "{:?}", world.processes());
}

#[test]
fn a_model_selector_is_read_from_the_screen_without_choosing_a_model() {
    let world = World::new();
    // The selector moves the cursor to overwrite "Old", so only the rendered screen is correct.
    let show_selector = concat!(
        "dd bs=1 count=1 >/dev/null 2>&1\n",
        r"printf '\033[2J\033[HSelect model\r\n",
        r"❯ 1. SWE-2 (current)  Fast\r\n",
        r"  2. Old\033[3;6HOpus 5  Deep\r\n",
        r"Enter to select, Esc to cancel\r\nStatus bar'",
    );
    world.install_script("devin", &terminal_ui_script(show_selector));
    let catalog = first_catalog(&world, "--tool devin");
    let expected_models = json!([
        {"id": "SWE-2", "display_name": "SWE-2"},
        {"id": "Opus 5", "display_name": "Opus 5"},
    ]);
    assert_eq!(catalog["models"], expected_models);
    assert_eq!(world.read("home/keys"), "");

    // If no selector appears, the fallback is the model in the agent's config.
    world.install_script("devin", &terminal_ui_script(""));
    world.write("home/.config/devin/config.json", r#"{"agent": {"model": "swe-2"}}"#);
    let catalog = first_catalog(&world, "--tool devin --timeout 3");
    assert_eq!(catalog["status"], "fallback");
    assert_eq!(catalog["models"][0]["id"], "swe-2");

    let catalog = first_catalog(&world, "--tool devin --no-interactive-probe --no-fallback");
    assert_eq!(catalog["status"], "unknown");
}

#[test]
fn a_catalog_is_cached_for_fifteen_minutes() {
    let world = World::new();
    let set_agent_model =
        |model: &str| world.install_script("opencode", &format!("echo lab/{model}"));
    let listed_model = |args: &str| {
        let mut catalog = first_catalog(&world, &format!("--tool opencode {args}"));
        catalog["models"][0]["id"].take()
    };
    set_agent_model("first");
    assert_eq!(listed_model(""), "lab/first");

    set_agent_model("second");
    let mut cache_entries = world.path("home/.cache/cyborgy/prod/models").read_dir().unwrap();
    let cache_file = cache_entries.next().unwrap().unwrap().path();
    for (age_in_minutes, expected_model) in [(14, "lab/first"), (16, "lab/second")] {
        let mut cached: Value = serde_json::from_str(&world.read(&cache_file)).unwrap();
        cached["fetched_at"] = json!(Timestamp::now() - SignedDuration::from_mins(age_in_minutes));
        std::fs::write(&cache_file, cached.to_string()).unwrap();
        assert_eq!(listed_model("--cached"), expected_model);
    }

    // Without `--cached`, the agent is asked even though the cache is fresh.
    set_agent_model("third");
    assert_eq!(listed_model(""), "lab/third");
}

#[test]
fn usage_is_one_table_that_shows_unknown_for_what_an_agent_does_not_report() {
    let world = World::new();
    install_claude_with_usage(&world);
    install_copilot_with_usage(&world);
    install_cursor_with_usage(&world);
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
fn a_slash_command_that_the_agent_does_not_offer_is_never_submitted() {
    let world = World::new();
    world.install_script("cursor-agent", &terminal_ui_script(""));
    let reasons = world.json_column("cyborgy usage --tool cursor-agent", "reason");
    assert_eq!(reasons, ["it does not offer `/usage`"]);
    assert_eq!(world.read("home/keys"), "");
}
