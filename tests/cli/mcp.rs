//! `cyborgy-mcp`.

use rig::{McpClient, RunExt, World, snapshot_tree};
use serde_json::{Value, json};

fn modern_request() -> Value {
    json!({"_meta": {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientInfo": {"name": "rig", "version": "1"},
        "io.modelcontextprotocol/clientCapabilities": {},
    }})
}

#[test]
fn every_handshake_is_answered_without_touching_the_disk() {
    let world = World::new();
    for version in ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25"] {
        let mut mcp = McpClient::spawn(world.command_line("cyborgy mcp serve"));
        assert_eq!(mcp.initialize(version)["protocolVersion"], version);
        assert_eq!(mcp.request("tools/list", json!({}))["tools"][0]["name"], "remember");
        assert!(mcp.close().success());
    }

    let mut mcp = McpClient::spawn(world.command("cyborgy-mcp"));
    let discovered = mcp.request("server/discover", modern_request());
    assert!(discovered["supportedVersions"].as_array().unwrap().contains(&json!("2026-07-28")));
    assert_eq!(mcp.request("tools/list", modern_request())["tools"][0]["name"], "remember");
    assert!(mcp.close().success());
    assert!(snapshot_tree(&world.path("home")).is_empty());
}

#[test]
fn a_client_may_discover_and_then_initialize_or_leave() {
    let world = World::new();
    let discovered = || {
        let mut mcp = McpClient::spawn(world.command("cyborgy-mcp-dev"));
        mcp.request("server/discover", modern_request());
        mcp
    };
    assert_eq!(discovered().initialize("2025-06-18")["serverInfo"]["name"], "cyborgy-dev");
    assert!(discovered().close().success());
    assert_eq!(world.command("cyborgy-mcp").run().assert_success().stderr, "");
}

#[test]
fn the_tool_list_is_small_plain_and_truthful() {
    let listed = World::new().connect_mcp().request("tools/list", json!({}));
    let text = listed.to_string();
    assert!(text.len() < 6000);
    assert!(
        ["anyOf", "oneOf", "$ref", "null", "format"].iter().all(|word| !text.contains(word)),
        "{text}"
    );

    let mut writers = Vec::new();
    for tool in listed["tools"].as_array().unwrap() {
        let name = tool["name"].as_str().unwrap();
        assert!(name.len() < 40 && name.chars().all(|c| c.is_ascii_lowercase() || c == '_'));
        assert!(
            tool["inputSchema"]["type"] == "object"
                && tool["inputSchema"]["properties"].is_object()
        );
        writers.extend((tool["annotations"]["readOnlyHint"] == false).then_some(name));
    }
    assert_eq!(
        writers,
        [
            "remember",
            "forget",
            "send_file_to_user",
            "show_file",
            "call_api",
            "open_tunnel",
            "close_tunnel"
        ]
    );
}

#[test]
fn agents_remember_recall_replace_and_forget() {
    let mut world = World::new();
    world.set_env("CYBORGY_AGENT", "codex");
    let mut mcp = world.connect_mcp();
    let old = mcp.call(
        "remember",
        json!({"text": "tests need redis", "tags": ["ci"], "replaces": "", "scope": ""}),
    );
    let new = mcp.call("remember", json!({"text": "tests need valkey", "replaces": old["id"]}));

    let found = mcp.call("recall", json!({"query": "testing"}));
    let expected = json!({"memories": [{
        "id": new["id"], "text": "tests need valkey", "scope": "workspace", "tags": ["ci"], "pinned": false,
        "author": "owner", "agent": "codex", "created_at": found["memories"][0]["created_at"],
    }]});
    assert_eq!(found, expected);
    mcp.call("forget", new);
    assert_eq!(mcp.call("recall", json!({"query": "testing"})), json!({"memories": []}));
}

#[test]
fn mistakes_are_tool_errors_and_the_server_goes_on() {
    let world = World::new();
    let mut mcp = world.connect_mcp();
    for (tool, arguments, message) in [
        ("remember", json!({}), "missing field `text`"),
        ("remember", json!({"text": "a", "scope": "team"}), "expected `workspace` or `user`"),
        ("remember", json!({"text": "a\0b"}), "NUL"),
        ("remember", json!({"text": "a".repeat(70_000)}), "limited to 64 KiB"),
        ("forget", json!({"id": "x"}), "no memory here"),
        ("load_skill", json!({"name": "../x"}), "no skill named"),
    ] {
        let error = mcp.try_call(tool, arguments).unwrap_err();
        assert!(error.contains(message), "{error}");
    }

    mcp.write_line("not json");
    let id = mcp.send("ping", json!({}));
    assert!(std::iter::from_fn(|| mcp.receive()).any(|answer| answer["id"] == id));
}

#[test]
fn agents_find_and_load_only_their_own_skills() {
    let mut world = World::new();
    world.write_skill("lib/pdf", "Fill in forms");
    world.write("lib/pdf/docs/fields.md", "Field names");
    world.write("lib/pdf/logo.png", [0x89, 0, 0xff]);
    world.write_skill("lib/deploy", "Deploy forms\ndisable-model-invocation: true");
    world.run_ok("cyborgy skills install ../lib");

    let mut mcp = world.connect_mcp();
    let skills = json!([{"name": "pdf", "description": "Fill in forms"}]);
    assert_eq!(mcp.call("search_skills", json!({"query": "form"}))["skills"], skills);
    assert_eq!(mcp.call("get_workspace", json!({}))["skills"], skills);
    assert_eq!(mcp.call("load_skill", json!({"name": "deploy"}))["file"], "SKILL.md");

    let loaded =
        mcp.call("load_skill", json!({"name": "cyborgy-workspace:pdf", "file": "docs/fields.md"}));
    assert_eq!(loaded["content"], "Field names");
    assert_eq!(loaded["files"], json!(["SKILL.md", "docs/fields.md", "logo.png"]));
    assert_eq!(
        world.read(format!("{}/docs/fields.md", loaded["folder"].as_str().unwrap())),
        "Field names"
    );
    let mut load =
        |file| mcp.try_call("load_skill", json!({"name": "pdf", "file": file})).unwrap_err();
    assert!(load("logo.png").contains("use it at"));
    assert!(load("../../../../etc/passwd").contains("has no file"));

    world.enter_dir("other");
    let mut mcp = world.connect_mcp();
    assert_eq!(mcp.call("search_skills", json!({"query": "form"}))["skills"], json!([]));
    assert!(mcp.try_call("load_skill", json!({"name": "pdf"})).is_err());
}

#[test]
fn long_notes_do_not_flood_the_agent() {
    let world = World::new();
    let mut mcp = world.connect_mcp();
    for number in 0..5 {
        mcp.call("remember", json!({"text": format!("{}end {number}", "word ".repeat(12_000))}));
    }
    let answer = mcp.call("recall", json!({"query": "word"})).to_string();
    assert!(
        answer.len() < 70_000 && answer.contains("end 4") && answer.matches("[cut").count() == 4
    );
}

#[test]
fn an_agent_cannot_pin_replace_or_forget_a_pinned_note() {
    let mut world = World::new();
    let id = world.run_ok("cyborgy memory add 'Never push to main' --pin");
    let before = world.run_json("cyborgy memory list");
    let mut mcp = world.connect_mcp();
    for (tool, arguments) in
        [("remember", json!({"text": "Push", "replaces": id})), ("forget", json!({"id": id}))]
    {
        assert!(mcp.try_call(tool, arguments).unwrap_err().contains("ask the user"));
    }
    mcp.call("remember", json!({"text": "Never push to main", "tags": ["outdated"]}));
    // A wrapper sets this, so it marks the commands that an agent runs in its shell.
    world.set_env("CYBORGY_AGENT", "claude");
    for line in
        ["add Push --pin", "edit ID Push", "edit ID --unpin", "forget ID", "forget ID --purge"]
    {
        world
            .run(&format!("cyborgy memory {}", line.replace("ID", &id)))
            .assert_failure(1, "an agent cannot");
    }
    assert_eq!(world.run_json("cyborgy memory list"), before);
}

#[test]
fn an_argument_that_a_client_sends_as_a_string_is_accepted() {
    let world = World::new();
    let mut mcp = world.connect_mcp();
    mcp.call("remember", json!({"text": "Port 6380", "tags": "[\"db\"]"}));
    mcp.call("remember", json!({"text": "Port 6380", "tags": "cache, redis"}));
    let found = mcp.call("recall", json!({"query": 6380, "limit": "1"}));
    assert_eq!(found["memories"][0]["tags"], json!(["cache", "db", "redis"]));
}
