//! Choosing a server, logging in to it, and getting by when it is away.

use std::os::unix::fs::PermissionsExt;

use rig::{RunExt, Server, WebSession, World, eventually};
use serde_json::json;

#[test]
fn login_offers_the_local_store_and_logout_revokes() {
    let (server, world) = (Server::start(), World::with_local_store());
    world.write("home/.cyborgy/config.toml", "# Mine\n[release]\nkeys = []\n");
    world.run_ok("cyborgy memory add local");
    world.run_ok("cyborgy roles create reviewer");
    let (browser, login) = (
        WebSession::accept_invite(&server.world.run_ok("cyborgy users invite ana")),
        format!("cyborgy login {}", server.url),
    );
    let (is_in, said) = browser.run_device_login(&world, &login, "deny");
    assert!(
        !is_in
            && said.contains("denied")
            && world.run_json("cyborgy config show")["server"].is_null()
    );

    let (_, said) = browser.run_device_login(&world, &login, "approve");
    assert!(
        said.contains("as ana")
            && said.contains("holds 1 note, 1 role")
            && world.json_column("cyborgy memory list", "id").is_empty(),
        "{said}"
    );
    assert!(
        browser
            .run_device_login(&world, "cyborgy login --copy", "approve")
            .1
            .contains("Added 1 note, 1 role.")
    );
    assert_eq!(
        (
            world.json_column("cyborgy memory list", "author"),
            world.json_column("cyborgy tokens list", "kind")
        ),
        (vec!["ana".to_owned()], ["browser", "login"].map(str::to_owned).into())
    );
    let saved = world.path("home/.cyborgy/credentials.json");
    assert!(
        saved.metadata().unwrap().permissions().mode() & 0o777 == 0o600
            && !world.run_ok("cyborgy config show --json").contains("cyb_")
    );

    let token = serde_json::from_str::<serde_json::Value>(&world.read(&saved)).unwrap()
        [&server.url]
        .as_str()
        .unwrap()
        .to_owned();
    world.run_ok("cyborgy logout");
    world
        .command_line("cyborgy whoami")
        .env("CYBORGY_API_URL", &server.url)
        .env("CYBORGY_TOKEN", token)
        .run()
        .assert_failure(1, "revoked");
    assert_eq!(
        (
            world.json_column("cyborgy memory list", "author"),
            &*world.read("home/.cyborgy/config.toml")
        ),
        (vec!["owner".to_owned()], "# Mine\n[release]\nkeys = []\n")
    );
}

#[test]
fn a_token_goes_only_to_its_own_server_and_the_variable_wins() {
    let (server, other, mut world) = (Server::start(), Server::start(), World::with_local_store());
    server.add_member("ana", &world);
    world.run_ok(&format!("cyborgy config set-url {}", other.url));
    world
        .run("cyborgy memory add x")
        .assert_failure(1, &format!("you are not logged in to {}", other.url));
    assert!(!other.log().contains("\"request\"") && !world.path("home/.cyborgy/store.db").exists());
    world.set_env("CYBORGY_API_URL", format!("{}/", server.url));
    assert_eq!(world.run_json("cyborgy whoami")["name"], "ana");

    world.set_env("CYBORGY_API_URL", "http://team.example");
    world.run("cyborgy whoami").assert_failure(1, "is plain HTTP to another machine");
    world.unset_env("CYBORGY_API_URL");
    world.run("cyborgy login http://team.example").assert_failure(1, "--allow-http");
    world.run_ok("cyborgy config set-url http://team.example --allow-http");
    assert_eq!(world.run_json("cyborgy config show")["server"], "http://team.example");

    world.run("cyborgy config set-url localhost:7421").assert_failure(2, "the dev profile");
    for (program, home, port) in
        [("cyborgy", ".cyborgy", 7421), ("cyborgy-dev", ".cyborgy-dev", 7420)]
    {
        world.write(
            &format!("home/{home}/config.toml"),
            format!("[server]\nurl = 'http://localhost:{port}'"),
        );
        assert!(world.run_json(&format!("{program} config show"))["server"].is_null());
    }
    world.write("home/.cyborgy/config.toml", "[server]\nurll = 'x'");
    world.run("cyborgy memory add x").assert_failure(1, "unknown field `urll`");
    world.write("home/.cyborgy/config.toml", "");
    world.set_env("CYBORGY_TOKEN", "given");
    assert_eq!(world.run_json("cyborgy config show")["server"], "http://127.0.0.1:7420");
}

#[test]
fn with_the_server_away_an_agent_starts_from_its_last_launch_and_tools_recover() {
    let (mut server, mut world) = (Server::start(), World::with_local_store());
    server.add_member("ana", &world);
    world.install_stand_in("claude");
    world.write_skill("ship", "Ships it.");
    for line in [
        "skills install ../ship",
        "roles create reviewer --instructions THE_ROLE",
        "roles assign reviewer",
        "memory add THE_NOTE",
        "workspace sync",
    ] {
        world.run_ok(&format!("cyborgy {line}"));
    }
    let launch = |world: &World| {
        let ran = world.command_line("cyborgy claude").run().assert_success();
        let has_skill = std::path::Path::new(ran.agent_arg("--plugin-dir="))
            .join("skills/ship/SKILL.md")
            .exists();
        (world.read(ran.agent_arg("--append-system-prompt-file=")), has_skill, ran.stderr)
    };
    let mut mcp = world.connect_mcp();
    mcp.call("recall", json!({"query": "note"}));

    for stop in [|server: &mut Server| server.signal("STOP"), Server::kill] {
        stop(&mut server);
        let (prompt, has_skill, said) = launch(&world);
        assert!(
            prompt.contains("THE_ROLE")
                && prompt.contains("THE_NOTE")
                && has_skill
                && said.contains("of its last launch here"),
            "{said}"
        );
        assert!(
            mcp.try_call("remember", json!({"text": "lost"}))
                .unwrap_err()
                .contains("cannot use the server")
        );
    }
    world.run("cyborgy logout").assert_failure(1, "the token is not revoked");
    world.enter_dir("other");
    let (prompt, has_skill, said) = launch(&world);
    assert!(
        !prompt.contains("THE_")
            && !has_skill
            && said.contains("without the notes, skills and role"),
        "{said}"
    );
    assert!(!world.path("home/.cyborgy/store.db").exists());

    server.restart();
    mcp.call("remember", json!({"text": "back"}));
    // What a launch was too hurried to learn, its MCP server finds out for the next one.
    world.run_ok("cyborgy memory add LEARNED_LATE");
    world.set_env("CYBORGY_STALE", "1");
    let _catching_up = world.connect_mcp();
    assert!(eventually(|| rig::snapshot_tree(&world.path("home/.cache"))
        .values()
        .any(|file| String::from_utf8_lossy(file).contains("LEARNED_LATE"))));

    server.world.run_ok("cyborgy users remove ana");
    world.run("cyborgy claude").assert_failure(1, "revoked");
}

#[test]
fn a_skill_is_fetched_once_for_each_version() {
    let (server, world) = (Server::start(), World::with_local_store());
    server.add_member("ana", &world);
    for (name, description) in [("one", "First."), ("two", "Second."), ("two", "Changed.")] {
        world.write_skill(name, description);
        world.run_ok(&format!("cyborgy skills install ../{name}"));
        world.run_ok("cyborgy workspace sync");
    }
    assert_eq!(server.log().matches("skills/pieces").count(), 3);
}
