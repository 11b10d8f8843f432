//! `cyborgy mcp install` and `uninstall`: editing someone else's config.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use rig::{World, snapshot_tree};
use serde_json::Value;

const AGENTS: [&str; 9] =
    ["claude", "codex", "gemini", "opencode", "copilot", "cursor-agent", "devin", "grok", "pi"];

fn installed() -> World {
    let world = World::new();
    world.install_binary();
    world
}

#[test]
fn only_our_entry_changes_and_uninstall_restores_the_bytes() {
    let world = installed();
    let toml = "# mine\r\nunknown = 1\r\n\r\n[mcp_servers.other] # keep\r\nstartup_timeout_sec = 30\r\n[mcp_servers.other.env]\r\nA = 'b'\r\n";
    let json = "\u{feff}{\n\t// mine\n\t\"z\": 1.0,\n\t\"mcpServers\": {},\n\t\"a\": [1,2],\n}";
    for (agent, config, original) in
        [("codex", "home/.codex/config.toml", toml), ("gemini", "home/.gemini/settings.json", json)]
    {
        let dotfile = world.write(&format!("dotfiles/{agent}"), original);
        fs::set_permissions(&dotfile, Permissions::from_mode(0o640)).unwrap();
        world.symlink(config, &dotfile);

        let change = |verb: &str| {
            world.run_json(&format!("cyborgy mcp {verb} --target {agent}"))["changed"] == true
        };
        assert!(change("install"));
        let edited = world.read(config);
        assert!(edited.contains(world.path("bin/cyborgy").to_str().unwrap()), "{edited}");
        assert!(!change("install") && world.read(config) == edited);
        assert!(change("uninstall") && !change("uninstall"));

        assert_eq!(world.read(&dotfile), original);
        assert!(world.path(config).is_symlink());
        assert_eq!(dotfile.metadata().unwrap().permissions().mode() & 0o777, 0o640);
    }
}

#[test]
fn a_file_that_we_created_goes_with_our_entry() {
    let world = installed();
    let files = || {
        snapshot_tree(&world.path("home"))
            .into_iter()
            .filter(|(_, content)| !content.is_empty())
            .count()
    };
    for agent in AGENTS {
        world.run_ok(&format!("cyborgy mcp install --target {agent}"));
        assert!(files() > 0);
        world.run_ok(&format!("cyborgy mcp uninstall --target {agent}"));
        assert_eq!(files(), 0, "{agent}");
    }
}

#[test]
fn an_older_entry_is_updated_and_a_strangers_is_not() {
    let world = installed();
    let config = "home/.codex/config.toml";
    world.write(
        config,
        "[mcp_servers.cyborgy]\ncommand = '/old/cyborgy-worker'\nargs = ['mcp-serve']\ntool_timeout_sec = 9\n",
    );
    world.run_ok("cyborgy mcp install --target codex");
    assert!(
        world.read(config).contains("tool_timeout_sec = 9")
            && !world.read(config).contains("/old/")
    );

    world.write(config, "[mcp_servers.cyborgy]\nurl = 'https://example.com'\n");
    for verb in ["install", "uninstall"] {
        world
            .run(&format!("cyborgy mcp {verb} --target codex"))
            .assert_failure(1, "has another server named `cyborgy`");
    }
}

#[test]
fn a_broken_or_read_only_file_is_reported_and_left_alone() {
    let world = installed();
    let broken = "{\n  \"key\": \"hunter2\"\n  \"mcpServers\": {}\n}";
    world.write("home/.claude.json", broken);
    assert_output!(world.run("cyborgy mcp install --target claude"), @"
    exit status: 1
    --- stderr
    error: [WORLD]/home/.claude.json: line 2: Expected comma
    hint: correct the file and try again; it was not changed
    ");
    assert_eq!(world.read("home/.claude.json"), broken);

    fs::set_permissions(world.write("home/.cursor/mcp.json", "{}"), Permissions::from_mode(0o444))
        .unwrap();
    world.run("cyborgy mcp install --target cursor-agent").assert_failure(1, "is read-only");
    assert_eq!(world.read("home/.cursor/mcp.json"), "{}");
}

#[test]
fn a_path_that_will_not_last_is_not_recorded() {
    let world = installed();
    world.write("opt/CACHEDIR.TAG", "");
    assert_output!(world.run("cyborgy mcp install --target codex"), @"
    exit status: 1
    --- stderr
    error: [WORLD]/opt/cyborgy-1.0 is in a place that does not last
    hint: install it with `cyborgy self install`, and run this again from there
    ");
    assert!(!world.path("home/.codex").exists());
}

#[test]
fn writers_at_once_lose_nothing_and_a_reader_never_sees_half() {
    let world = installed();
    let config = "home/.claude.json";
    world.write(config, format!(r#"{{"history": "{}"}}"#, "x".repeat(200_000)));
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                assert!(
                    serde_json::from_str::<Value>(&world.read(config)).unwrap()["history"]
                        .is_string()
                );
            }
        });
        // The two profiles have an entry each, so a lost update would show.
        let rounds = ["install", "uninstall", "install"].map(|verb| {
            let lines = ["cyborgy", "cyborgy run-as cyborgy-dev"]
                .repeat(5)
                .into_iter()
                .map(|program| format!("{program} mcp {verb}"));
            let world = &world;
            let writers: Vec<_> =
                lines.map(|line| scope.spawn(move || world.run(&line).status.success())).collect();
            let all_succeeded = writers.into_iter().all(|writer| writer.join().unwrap());
            (all_succeeded, world.read(config).matches("--agent=claude").count())
        });
        is_done.store(true, Ordering::Relaxed);
        assert_eq!(rounds, [(true, 2), (true, 0), (true, 2)]);
    });
}

#[test]
fn our_entry_is_found_in_whichever_file_has_it() {
    let world = installed();
    world.write("home/.config/opencode/opencode.json", "");
    world.run_ok("cyborgy mcp install --target opencode");
    world.write("home/.config/opencode/opencode.jsonc", "{}");
    assert_eq!(world.run_json("cyborgy mcp uninstall --target opencode")["changed"], true);
    assert_eq!(world.read("home/.config/opencode/opencode.json"), "");
}

#[test]
fn an_agent_whose_config_is_read_only_still_starts() {
    let world = World::new();
    world.install_stand_in("grok");
    fs::set_permissions(world.write("home/.grok/config.toml", ""), Permissions::from_mode(0o444))
        .unwrap();
    let warning = world.run("cyborgy grok").assert_success().stderr;
    assert!(
        warning.contains("starts without memory") && warning.contains("[mcp_servers.cyborgy]"),
        "{warning}"
    );
}
