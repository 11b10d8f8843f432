//! Tests of `cyborgy mcp install` and `uninstall`, which edit config files that belong to an agent.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use rig::{World, snapshot_tree};
use serde_json::Value;

const AGENTS: [&str; 9] =
    ["claude", "codex", "gemini", "opencode", "copilot", "cursor-agent", "devin", "grok", "pi"];

/// Returns a world in which the binary is installed outside the build folder. `mcp install` refuses
/// to record a path in a build folder.
fn world_with_installed_binary() -> World {
    let world = World::new();
    world.install_binary();
    world
}

fn write_read_only_file(world: &World, relative_path: &str, content: &str) {
    let path = world.write(relative_path, content);
    fs::set_permissions(path, Permissions::from_mode(0o444)).unwrap();
}

#[test]
fn install_changes_only_the_cyborgy_entry_and_uninstall_restores_the_exact_bytes() {
    let world = world_with_installed_binary();
    let toml = concat!(
        "# mine\r\n",
        "unknown = 1\r\n",
        "\r\n",
        "[mcp_servers.other] # keep\r\n",
        "startup_timeout_sec = 30\r\n",
        "[mcp_servers.other.env]\r\n",
        "A = 'b'\r\n",
    );
    let json = "\u{feff}{\n\t// mine\n\t\"z\": 1.0,\n\t\"mcpServers\": {},\n\t\"a\": [1,2],\n}";
    for (agent, config_path, original) in
        [("codex", "home/.codex/config.toml", toml), ("gemini", "home/.gemini/settings.json", json)]
    {
        let dotfile = world.write(&format!("dotfiles/{agent}"), original);
        fs::set_permissions(&dotfile, Permissions::from_mode(0o640)).unwrap();
        world.symlink(config_path, &dotfile);
        let reports_change = |subcommand: &str| {
            let report = world.run_json(&format!("cyborgy mcp {subcommand} --target {agent}"));
            report["changed"] == true
        };

        assert!(reports_change("install"));
        let edited = world.read(config_path);
        assert!(edited.contains(world.path("bin/cyborgy").to_str().unwrap()), "{edited}");
        assert!(!reports_change("install"));
        assert_eq!(world.read(config_path), edited);

        assert!(reports_change("uninstall"));
        assert!(!reports_change("uninstall"));
        assert_eq!(world.read(&dotfile), original);
        assert!(world.path(config_path).is_symlink());
        assert_eq!(dotfile.metadata().unwrap().permissions().mode() & 0o777, 0o640);
    }
}

#[test]
fn uninstall_removes_a_config_file_that_install_created() {
    let world = world_with_installed_binary();
    let non_empty_file_count = || {
        let files = snapshot_tree(&world.path("home"));
        files.values().filter(|content| !content.is_empty()).count()
    };
    for agent in AGENTS {
        world.run_ok(&format!("cyborgy mcp install --target {agent}"));
        assert!(non_empty_file_count() > 0);
        world.run_ok(&format!("cyborgy mcp uninstall --target {agent}"));
        assert_eq!(non_empty_file_count(), 0, "{agent}");
    }
}

#[test]
fn an_outdated_entry_is_updated_but_an_unrelated_server_of_the_same_name_is_not() {
    let world = world_with_installed_binary();
    let config_path = "home/.codex/config.toml";
    let outdated_entry = concat!(
        "[mcp_servers.cyborgy]\n",
        "command = '/old/cyborgy-worker'\n",
        "args = ['mcp-serve']\n",
        "tool_timeout_sec = 9\n",
    );
    world.write(config_path, outdated_entry);
    world.run_ok("cyborgy mcp install --target codex");
    let updated = world.read(config_path);
    assert!(updated.contains("tool_timeout_sec = 9"));
    assert!(!updated.contains("/old/"));

    world.write(config_path, "[mcp_servers.cyborgy]\nurl = 'https://example.com'\n");
    for subcommand in ["install", "uninstall"] {
        world
            .run(&format!("cyborgy mcp {subcommand} --target codex"))
            .assert_failure(1, "has another server named `cyborgy`");
    }
}

#[test]
fn an_invalid_or_read_only_config_is_reported_and_left_unchanged() {
    let world = world_with_installed_binary();
    let invalid_json = "{\n  \"key\": \"hunter2\"\n  \"mcpServers\": {}\n}";
    world.write("home/.claude.json", invalid_json);
    assert_output!(world.run("cyborgy mcp install --target claude"), @"
    exit status: 1
    --- stderr
    error: [WORLD]/home/.claude.json: line 2: Expected comma
    hint: correct the file and try again; it was not changed
    ");
    assert_eq!(world.read("home/.claude.json"), invalid_json);

    write_read_only_file(&world, "home/.cursor/mcp.json", "{}");
    world.run("cyborgy mcp install --target cursor-agent").assert_failure(1, "is read-only");
    assert_eq!(world.read("home/.cursor/mcp.json"), "{}");
}

#[test]
fn install_refuses_to_record_a_binary_in_a_cache_folder() {
    let world = world_with_installed_binary();
    world.write("opt/CACHEDIR.TAG", "");
    assert_output!(world.run("cyborgy mcp install --target codex"), @"
    exit status: 1
    --- stderr
    error: [WORLD]/opt/cyborgy-1.0 is in a location that an upgrade or a cleanup may remove
    hint: install it with `cyborgy self install`, and run this again from there
    ");
    assert!(!world.path("home/.codex").exists());
}

#[test]
fn concurrent_writers_lose_no_update_and_a_reader_never_sees_a_partial_file() {
    const WRITERS_PER_PROFILE: usize = 5;
    let world = &world_with_installed_binary();
    let config_path = "home/.claude.json";
    world.write(config_path, format!(r#"{{"history": "{}"}}"#, "x".repeat(200_000)));
    let writers_are_done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !writers_are_done.load(Ordering::Relaxed) {
                let config: Value = serde_json::from_str(&world.read(config_path)).unwrap();
                assert!(config["history"].is_string());
            }
        });

        // Each of the two profiles has its own entry, so a lost update would change the count.
        let programs = ["cyborgy", "cyborgy run-as cyborgy-dev"].repeat(WRITERS_PER_PROFILE);
        let mut results = Vec::new();
        for subcommand in ["install", "uninstall", "install"] {
            let mut writers = Vec::new();
            for program in &programs {
                let line = format!("{program} mcp {subcommand}");
                writers.push(scope.spawn(move || world.run(&line).status.success()));
            }
            let all_succeeded = writers.into_iter().all(|writer| writer.join().unwrap());
            let entry_count = world.read(config_path).matches("--agent=claude").count();
            results.push((all_succeeded, entry_count));
        }

        // Stop the reader before asserting. Otherwise a failure would wait for it forever.
        writers_are_done.store(true, Ordering::Relaxed);
        assert_eq!(results, [(true, 2), (true, 0), (true, 2)]);
    });
}

#[test]
fn uninstall_finds_the_entry_in_whichever_config_file_has_it() {
    let world = world_with_installed_binary();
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
    write_read_only_file(&world, "home/.grok/config.toml", "");
    let warning = world.run("cyborgy grok").assert_success().stderr;
    assert!(warning.contains("starts without memory"), "{warning}");
    assert!(warning.contains("[mcp_servers.cyborgy]"), "{warning}");
}
