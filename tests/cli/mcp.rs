//! Tests of the MCP server, `cyborgy-mcp`.

use rig::{McpClient, RunExt, World, snapshot_tree};
use serde_json::{Value, json};

/// The limit on the size of the tool list, which takes up room in every agent's context.
const MAX_TOOL_LIST_BYTES: usize = 8000;
const MAX_TOOL_NAME_BYTES: usize = 40;

/// Returns request parameters for protocol version 2026-07-28, in which each request describes the
/// client and no `initialize` request is needed.
fn stateless_params() -> Value {
    json!({
        "_meta": {
            "io.modelcontextprotocol/protocolVersion": "2026-07-28",
            "io.modelcontextprotocol/clientInfo": {"name": "rig", "version": "1"},
            "io.modelcontextprotocol/clientCapabilities": {},
        },
    })
}

#[test]
fn every_protocol_version_can_list_the_tools_without_creating_files() {
    let world = World::new();
    for version in ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25"] {
        let mut mcp = McpClient::spawn(world.command_line("cyborgy mcp serve"));
        assert_eq!(mcp.initialize(version)["protocolVersion"], version);
        assert_eq!(mcp.request("tools/list", json!({}))["tools"][0]["name"], "remember");
        assert!(mcp.close().success());
    }

    let mut mcp = McpClient::spawn(world.command("cyborgy-mcp"));
    let discovery = mcp.request("server/discover", stateless_params());
    assert!(discovery["supportedVersions"].as_array().unwrap().contains(&json!("2026-07-28")));
    assert_eq!(mcp.request("tools/list", stateless_params())["tools"][0]["name"], "remember");
    assert!(mcp.close().success());
    assert!(snapshot_tree(&world.path("home")).is_empty());
}

#[test]
fn a_client_may_discover_and_then_initialize_or_disconnect() {
    let world = World::new();
    let spawn_and_discover = || {
        let mut mcp = McpClient::spawn(world.command("cyborgy-mcp-dev"));
        mcp.request("server/discover", stateless_params());
        mcp
    };
    assert_eq!(spawn_and_discover().initialize("2025-06-18")["serverInfo"]["name"], "cyborgy-dev");
    assert!(spawn_and_discover().close().success());

    // A client may also disconnect without sending anything.
    assert_eq!(world.command("cyborgy-mcp").run().assert_success().stderr, "");
}

#[test]
fn the_tool_list_is_small_has_simple_schemas_and_marks_the_tools_that_write() {
    let tool_list = World::new().connect_mcp().request("tools/list", json!({}));
    let text = tool_list.to_string();
    assert!(text.len() < MAX_TOOL_LIST_BYTES);
    for schema_keyword in ["anyOf", "oneOf", "$ref", "null", "format"] {
        assert!(!text.contains(schema_keyword), "{text}");
    }

    let mut tools_that_write = Vec::new();
    for tool in tool_list["tools"].as_array().unwrap() {
        let name = tool["name"].as_str().unwrap();
        assert!(name.len() < MAX_TOOL_NAME_BYTES);
        assert!(name.chars().all(|c| c.is_ascii_lowercase() || c == '_'));
        assert_eq!(tool["inputSchema"]["type"], "object");
        assert!(tool["inputSchema"]["properties"].is_object());
        if tool["annotations"]["readOnlyHint"] == false {
            tools_that_write.push(name);
        }
    }
    assert_eq!(
        tools_that_write,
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
fn an_agent_can_remember_recall_replace_and_forget_a_note() {
    let mut world = World::new();
    world.set_env("CYBORGY_AGENT", "codex");
    let mut mcp = world.connect_mcp();
    let old_note = mcp.call(
        "remember",
        json!({"text": "tests need redis", "tags": ["ci"], "replaces": "", "scope": ""}),
    );
    let new_note =
        mcp.call("remember", json!({"text": "tests need valkey", "replaces": old_note["id"]}));

    let found = mcp.call("recall", json!({"query": "testing"}));
    let expected_note = json!({
        "id": new_note["id"],
        "text": "tests need valkey",
        "scope": "workspace",
        "tags": ["ci"],
        "pinned": false,
        "author": "owner",
        "agent": "codex",
        "created_at": found["memories"][0]["created_at"],
        "age": "just now",
    });
    assert_eq!(found, json!({"memories": [expected_note]}));

    mcp.call("forget", new_note);
    assert_eq!(mcp.call("recall", json!({"query": "testing"})), json!({"memories": []}));
}

#[test]
fn invalid_arguments_are_tool_errors_and_the_server_keeps_running() {
    let world = World::new();
    let mut mcp = world.connect_mcp();
    for (tool, arguments, expected_error) in [
        ("remember", json!({}), "missing field `text`"),
        ("remember", json!({"text": "a", "scope": "team"}), "expected `workspace` or `user`"),
        ("remember", json!({"text": "a\0b"}), "NUL"),
        ("remember", json!({"text": "a".repeat(70_000)}), "limited to 64 KiB"),
        ("recall", json!({"query": "a", "limit": "many"}), "limit: invalid type"),
        ("forget", json!({"id": "x"}), "no note here"),
        ("load_skill", json!({"name": "../x"}), "no skill named"),
    ] {
        let error = mcp.try_call(tool, arguments).unwrap_err();
        assert!(error.contains(expected_error), "{error}");
    }

    mcp.write_line("not json");
    let ping_id = mcp.send("ping", json!({}));
    let mut responses = std::iter::from_fn(|| mcp.receive());
    assert!(responses.any(|response| response["id"] == ping_id));
}

#[test]
fn an_agent_finds_and_loads_only_the_skills_of_its_workspace() {
    let mut world = World::new();
    world.write_skill("lib/pdf", "Fill in forms");
    world.write("lib/pdf/docs/fields.md", "Field names");
    world.write("lib/pdf/logo.png", [0x89, 0, 0xff]);
    world.write_skill("lib/deploy", "Deploy forms\ndisable-model-invocation: true");
    world.run_ok("cyborgy skills install ../lib");

    // A skill with `disable-model-invocation` is not listed, but it can be loaded by name.
    let mut mcp = world.connect_mcp();
    let listed_skills = json!([{"name": "pdf", "description": "Fill in forms"}]);
    assert_eq!(mcp.call("search_skills", json!({"query": "form"}))["skills"], listed_skills);
    assert_eq!(mcp.call("get_workspace", json!({}))["skills"], listed_skills);
    assert_eq!(mcp.call("load_skill", json!({"name": "deploy"}))["file"], "SKILL.md");

    let loaded =
        mcp.call("load_skill", json!({"name": "cyborgy-workspace:pdf", "file": "docs/fields.md"}));
    assert_eq!(loaded["content"], "Field names");
    assert_eq!(loaded["files"], json!(["SKILL.md", "docs/fields.md", "logo.png"]));
    let skill_dir = loaded["folder"].as_str().unwrap();
    assert_eq!(world.read(format!("{skill_dir}/docs/fields.md")), "Field names");
    let mut error_from_loading =
        |file| mcp.try_call("load_skill", json!({"name": "pdf", "file": file})).unwrap_err();
    assert!(error_from_loading("logo.png").contains("use it at"));
    assert!(error_from_loading("../../../../etc/passwd").contains("has no file"));

    world.enter_dir("other");
    let mut other_mcp = world.connect_mcp();
    assert_eq!(other_mcp.call("search_skills", json!({"query": "form"}))["skills"], json!([]));
    assert!(other_mcp.try_call("load_skill", json!({"name": "pdf"})).is_err());
}

#[test]
fn recall_truncates_long_notes_to_limit_the_size_of_its_result() {
    let world = World::new();
    let mut mcp = world.connect_mcp();
    let filler = "word ".repeat(12_000);
    for number in 0..5 {
        mcp.call("remember", json!({"text": format!("{filler}end {number}")}));
    }
    let result = mcp.call("recall", json!({"query": "word"})).to_string();
    assert!(result.len() < 70_000);
    // The newest note is returned in full, and the other four are truncated.
    assert!(result.contains("end 4"));
    assert_eq!(result.matches("[cut").count(), 4);
}

#[test]
fn an_agent_cannot_pin_replace_or_forget_a_pinned_note() {
    let mut world = World::new();
    let id = world.run_ok("cyborgy memory add 'Never push to main' --pin");
    let notes_before = world.run_json("cyborgy memory list");
    let mut mcp = world.connect_mcp();
    for (tool, arguments) in
        [("remember", json!({"text": "Push", "replaces": id})), ("forget", json!({"id": id}))]
    {
        let error = mcp.try_call(tool, arguments).unwrap_err();
        assert!(error.contains("ask the user"));
    }
    // Remembering the same text succeeds, but must not add the tag to the pinned note.
    mcp.call("remember", json!({"text": "Never push to main", "tags": ["outdated"]}));

    // A wrapper sets this variable, so it identifies the commands that an agent runs in its shell.
    world.set_env("CYBORGY_AGENT", "claude");
    for args in [
        "add Push --pin",
        &format!("edit {id} Push"),
        &format!("edit {id} --unpin"),
        &format!("forget {id}"),
        &format!("forget {id} --purge"),
    ] {
        world.run(&format!("cyborgy memory {args}")).assert_failure(1, "an agent cannot");
    }
    assert_eq!(world.run_json("cyborgy memory list"), notes_before);
}

#[test]
fn an_argument_of_the_wrong_json_type_is_converted() {
    let world = World::new();
    let mut mcp = world.connect_mcp();
    mcp.call("remember", json!({"text": "Port 6380", "tags": "[\"db\"]"}));
    mcp.call("remember", json!({"text": "Port 6380", "tags": "cache, redis"}));
    let found = mcp.call("recall", json!({"query": 6380, "limit": "1"}));
    assert_eq!(found["memories"][0]["tags"], json!(["cache", "db", "redis"]));
}
