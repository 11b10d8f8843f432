//! Tests of choosing a server, logging in to it, and working while it is unavailable.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rig::{RunExt, Server, WebSession, World, eventually, snapshot_tree};
use serde_json::{Value, json};

#[test]
fn login_offers_to_copy_the_local_store_and_logout_revokes_the_token() {
    let server = Server::start();
    let world = World::with_local_store();
    let original_config = "# Mine\n[release]\nkeys = []\n";
    world.write("home/.cyborgy/config.toml", original_config);
    world.run_ok("cyborgy memory add local");
    world.run_ok("cyborgy roles create reviewer");
    let browser = WebSession::accept_invite(&server.world.run_ok("cyborgy users invite ana"));
    let login_command = format!("cyborgy login {}", server.url);

    let (is_logged_in, stderr) = browser.run_device_login(&world, &login_command, "deny");
    assert!(!is_logged_in);
    assert!(stderr.contains("denied"));
    assert!(world.run_json("cyborgy config show")["server"].is_null());

    // A plain login mentions the local data, but does not copy it to the server.
    let (_, stderr) = browser.run_device_login(&world, &login_command, "approve");
    assert!(stderr.contains("as ana"), "{stderr}");
    assert!(stderr.contains("holds 1 note, 1 role"), "{stderr}");
    assert!(world.json_column("cyborgy memory list", "id").is_empty(), "{stderr}");

    let (_, stderr) = browser.run_device_login(&world, "cyborgy login --copy", "approve");
    assert!(stderr.contains("Added 1 note, 1 role."));
    assert_eq!(world.json_column("cyborgy memory list", "author"), ["ana"]);
    assert_eq!(world.json_column("cyborgy tokens list", "kind"), ["browser", "login"]);
    let credentials_path = world.path("home/.cyborgy/credentials.json");
    assert_eq!(credentials_path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(!world.run_ok("cyborgy config show --json").contains("cyb_"));

    let credentials: Value = serde_json::from_str(&world.read(&credentials_path)).unwrap();
    let token = credentials[&server.url].as_str().unwrap();
    world.run_ok("cyborgy logout");
    world
        .command_line("cyborgy whoami")
        .env("CYBORGY_API_URL", &server.url)
        .env("CYBORGY_TOKEN", token)
        .run()
        .assert_failure(1, "revoked");
    // After logging out, commands use the local store again.
    assert_eq!(world.json_column("cyborgy memory list", "author"), ["owner"]);
    assert_eq!(world.read("home/.cyborgy/config.toml"), original_config);
}

#[test]
fn a_token_goes_only_to_its_own_server_and_the_variable_wins() {
    let server = Server::start();
    let other_server = Server::start();
    let mut world = World::with_local_store();
    server.add_member("ana", &world);

    // Without a token for the configured server, a command neither calls it nor uses a local store.
    world.run_ok(&format!("cyborgy config set-url {}", other_server.url));
    world
        .run("cyborgy memory add x")
        .assert_failure(1, &format!("you are not logged in to {}", other_server.url));
    assert!(!other_server.log().contains("\"request\""));
    assert!(!world.path("home/.cyborgy/store.db").exists());
    world.set_env("CYBORGY_API_URL", format!("{}/", server.url));
    assert_eq!(world.run_json("cyborgy whoami")["name"], "ana");

    // Plain HTTP to another machine needs `--allow-http`.
    world.set_env("CYBORGY_API_URL", "http://team.example");
    world.run("cyborgy whoami").assert_failure(1, "is plain HTTP to another machine");
    world.unset_env("CYBORGY_API_URL");
    world.run("cyborgy login http://team.example").assert_failure(1, "--allow-http");
    world.run_ok("cyborgy config set-url http://team.example --allow-http");
    assert_eq!(world.run_json("cyborgy config show")["server"], "http://team.example");

    // Neither profile uses the default address of the other profile's server.
    world.run("cyborgy config set-url localhost:7421").assert_failure(2, "the dev profile");
    for (program, config_dir, other_profiles_port) in
        [("cyborgy", ".cyborgy", 7421), ("cyborgy-dev", ".cyborgy-dev", 7420)]
    {
        world.write(
            &format!("home/{config_dir}/config.toml"),
            format!("[server]\nurl = 'http://localhost:{other_profiles_port}'"),
        );
        assert!(world.run_json(&format!("{program} config show"))["server"].is_null());
    }

    world.write("home/.cyborgy/config.toml", "[server]\nurll = 'x'");
    world.run("cyborgy memory add x").assert_failure(1, "there is no setting `server.urll`");

    // A token without a URL selects the profile's default server.
    world.write("home/.cyborgy/config.toml", "");
    world.set_env("CYBORGY_TOKEN", "given");
    assert_eq!(world.run_json("cyborgy config show")["server"], "http://127.0.0.1:7420");
}

/// What one run of `cyborgy claude` gave to the agent and printed.
struct LaunchResult {
    system_prompt: String,
    /// Whether the agent's plugin folder contains the skill named `ship`.
    has_skill: bool,
    stderr: String,
}

fn launch_claude(world: &World) -> LaunchResult {
    let output = world.command_line("cyborgy claude").run().assert_success();
    let plugin_dir = Path::new(output.agent_arg("--plugin-dir="));
    let has_skill = plugin_dir.join("skills/ship/SKILL.md").exists();
    let system_prompt = world.read(output.agent_arg("--append-system-prompt-file="));
    LaunchResult { system_prompt, has_skill, stderr: output.stderr }
}

/// Returns whether any file in the world's cache folder contains `text`.
fn cache_contains(world: &World, text: &str) -> bool {
    let files = snapshot_tree(&world.path("home/.cache"));
    files.values().any(|content| String::from_utf8_lossy(content).contains(text))
}

#[test]
fn while_the_server_is_unavailable_an_agent_starts_from_the_cache_and_its_tools_recover_later() {
    let mut server = Server::start();
    let mut world = World::with_local_store();
    server.add_member("ana", &world);
    world.install_stand_in("claude");
    world.write_skill("ship", "Ships it.");
    world.run_ok("cyborgy skills install ../ship");
    world.run_ok("cyborgy roles create reviewer --instructions THE_ROLE");
    world.run_ok("cyborgy roles assign reviewer");
    world.run_ok("cyborgy memory add THE_NOTE");
    world.run_ok("cyborgy workspace sync");
    let mut mcp = world.connect_mcp();
    mcp.call("recall", json!({"query": "note"}));

    // A suspended server makes requests time out, and a killed one refuses connections.
    let suspend = |server: &mut Server| server.signal("STOP");
    for make_unavailable in [suspend, Server::kill] {
        make_unavailable(&mut server);
        let LaunchResult { system_prompt, has_skill, stderr } = launch_claude(&world);
        assert!(system_prompt.contains("THE_ROLE"), "{stderr}");
        assert!(system_prompt.contains("THE_NOTE"), "{stderr}");
        assert!(has_skill, "{stderr}");
        assert!(stderr.contains("of its last launch here"), "{stderr}");
        let error = mcp.try_call("remember", json!({"text": "lost"})).unwrap_err();
        assert!(error.contains("cannot use the server"));
    }
    world.run("cyborgy logout").assert_failure(1, "the token is not revoked");

    // Nothing is cached for another workspace, so there the agent starts without any context.
    world.enter_dir("other");
    let LaunchResult { system_prompt, has_skill, stderr } = launch_claude(&world);
    assert!(!system_prompt.contains("THE_"), "{stderr}");
    assert!(!has_skill, "{stderr}");
    assert!(stderr.contains("without the notes, skills and role"), "{stderr}");
    assert!(!world.path("home/.cyborgy/store.db").exists());

    server.restart();
    mcp.call("remember", json!({"text": "back"}));

    // A launch that could not wait for the server sets `CYBORGY_STALE`. Its MCP server then
    // refreshes the cache for the next launch.
    world.run_ok("cyborgy memory add LEARNED_LATE");
    world.set_env("CYBORGY_STALE", "1");
    let _refreshing_mcp = world.connect_mcp();
    assert!(eventually(|| cache_contains(&world, "LEARNED_LATE")));

    // A revoked token is an error, and not a reason to fall back to the cache.
    server.world.run_ok("cyborgy users remove ana");
    world.run("cyborgy claude").assert_failure(1, "revoked");
}

#[test]
fn each_version_of_a_skill_is_downloaded_only_once() {
    let server = Server::start();
    let world = World::with_local_store();
    server.add_member("ana", &world);
    for (name, description) in [("one", "First."), ("two", "Second."), ("two", "Changed.")] {
        world.write_skill(name, description);
        world.run_ok(&format!("cyborgy skills install ../{name}"));
        // With its folder at hand, a skill would not be downloaded at all.
        std::fs::remove_dir_all(world.path(name)).unwrap();
        world.run_ok("cyborgy workspace sync");
    }
    let download_count = server.log().matches("skills/pieces").count();
    assert_eq!(download_count, 3);
}
