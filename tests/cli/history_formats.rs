//! Tests the formats of transcripts that the pinned agents do not write: older ones, Cursor's, and
//! those of subagents. `tests/real/history.rs` has today's formats.

use std::os::unix::fs::symlink;
use std::path::Path;

use rig::World;
use rusqlite::Connection;
use serde_json::{Value, json};

/// Returns each message of the last conversation, as `from: text`.
fn messages(world: &World, name: &str) -> Vec<String> {
    let conversation = world.run_json(&format!("cyborgy history show {name}"));
    let describe = |message: &Value| {
        format!("{}: {}", message["from"].as_str().unwrap(), message["text"].as_str().unwrap())
    };
    conversation["messages"].as_array().unwrap().iter().map(describe).collect()
}

/// Returns the input, output and cached tokens of all conversations.
fn tokens(world: &World) -> [Value; 3] {
    let rows = world.run_json("cyborgy history usage --by agent");
    ["input", "output", "cache_read"].map(|kind| rows[0][kind].clone())
}

#[test]
fn an_older_codex_fork_repeats_its_parents_running_totals() {
    let world = World::with_local_store();
    let header = |id: &str, parent: Option<&str>| json!({"type": "session_meta", "payload": {"id": id, "forked_from_id": parent, "cwd": world.cwd}});
    let prompt = |text: &str| {
        let content = json!([{"type": "input_text", "text": text}]);
        json!({"type": "response_item", "payload": {"type": "message", "role": "user", "content": content}})
    };
    let count = |total: u64| {
        let last = json!({"input_tokens": 100, "cached_input_tokens": 60, "output_tokens": 5});
        let info = json!({"total_token_usage": {"total_tokens": total}, "last_token_usage": last});
        json!({"type": "event_msg", "payload": {"type": "token_count", "info": info}})
    };
    let context = prompt("<environment_context>x</environment_context>");
    let parent = [header("a", None), context, prompt("First"), count(105), count(105)];
    world.append_json_lines("home/.codex/archived_sessions/rollout-a.jsonl", &parent);
    let fork = [&[header("b", Some("a"))], &parent[..], &[prompt("Second"), count(210)]].concat();
    world.append_json_lines("home/.codex/sessions/2026/01/01/rollout-b.jsonl", &fork);

    assert_eq!(messages(&world, "b"), ["user: First", "user: Second"]);
    assert_eq!(tokens(&world), [80, 10, 120]);
}

#[test]
fn geminis_documents_and_rewinds_are_read_and_a_damaged_one_is_reported() {
    let world = World::with_local_store();
    world.write("home/.gemini/tmp/app/.project_root", world.cwd.to_str().unwrap());
    let call = json!({"name": "run_shell_command", "args": {"command": "ls"}});
    let usage = json!({"input": 100, "cached": 60, "output": 5, "thoughts": 2});
    let prompt = json!({"id": "1", "type": "user", "content": "First"});
    let answer =
        json!({"id": "2", "type": "gemini", "content": "Hi", "toolCalls": [call], "tokens": usage});
    let document = json!({"sessionId": "old", "messages": [prompt, answer]});
    world.write("home/.gemini/tmp/app/chats/session-old.json", format!("\u{feff}{document:#}"));
    let lines = [json!({"sessionId": "new"}), prompt, json!({"$rewindTo": "1"})];
    world.append_json_lines("home/.gemini/tmp/app/chats/session-new.jsonl", &lines);
    world.write("home/.gemini/tmp/app/chats/session-torn.json", "{\"messages\": [");

    assert_eq!(
        messages(&world, "old"),
        ["user: First", "agent: Hi", "tool: run_shell_command: ls"]
    );
    assert!(messages(&world, "new")[1].starts_with("notice: The user has taken back"));
    assert_eq!(tokens(&world), [40, 7, 60]);
    assert!(
        world.run("cyborgy history list").stderr.contains("1 file of the agents cannot be read")
    );
    assert!(world.run("cyborgy history sync").stderr.contains("session-torn.json: EOF"));
}

#[test]
fn opencodes_files_are_read() {
    let world = World::with_local_store();
    let usage = json!({"input": 100, "output": 5, "cache": {"read": 60}});
    for (path, document) in [
        ("session/p/s", json!({"id": "s", "directory": world.cwd})),
        ("message/s/1", json!({"id": "m1", "role": "user"})),
        ("message/s/2", json!({"id": "m2", "role": "assistant", "tokens": usage, "cost": 0.5})),
        ("part/m1/1", json!({"type": "text", "text": "First"})),
        ("part/m1/2", json!({"type": "text", "text": "Injected", "synthetic": true})),
        ("part/m2/1", json!({"type": "reasoning", "text": "Hmm"})),
        (
            "part/m2/2",
            json!({"type": "tool", "tool": "read", "state": {"input": {"filePath": "a"}}}),
        ),
    ] {
        world.write(
            &format!("home/.local/share/opencode/storage/{path}.json"),
            document.to_string(),
        );
    }
    assert_eq!(messages(&world, "last"), ["user: First", "tool: read: a"]);
    assert_eq!(tokens(&world), [100, 5, 60]);
    assert_eq!(world.run_json("cyborgy history usage")[0]["cost_usd"], 0.5);
}

#[test]
fn opencodes_database_is_read_on_after_it_has_moved() {
    let mut world = World::with_local_store();
    let database = world.write("home/.local/share/opencode/opencode.db", "");
    let schema = "
        CREATE TABLE session (id TEXT, directory TEXT, parent_id TEXT, time_updated INTEGER);
        CREATE TABLE message (id TEXT, session_id TEXT, time_created INTEGER, data TEXT);
        CREATE TABLE part (id TEXT, message_id TEXT, data TEXT);
        INSERT INTO session VALUES ('s', '/app', NULL, 0);";
    Connection::open(&database).unwrap().execute_batch(schema).unwrap();
    let add_answer = |database: &Path, number: i64, text: &str| {
        let db = Connection::open(database).unwrap();
        let message = json!({"role": "assistant", "time": {"completed": number}}).to_string();
        let part = json!({"type": "text", "text": text}).to_string();
        db.execute("INSERT INTO message VALUES (?1, 's', ?1, ?2)", (number, message)).unwrap();
        db.execute("INSERT INTO part VALUES (?1, ?1, ?2)", (number, part)).unwrap();
        db.execute("UPDATE session SET time_updated = ?", [number]).unwrap();
    };
    add_answer(&database, 1, "First");
    add_answer(&database, 2, "Second");
    assert_eq!(messages(&world, "s"), ["agent: First", "agent: Second"]);

    // Cyborgy's own data stays where it is.
    let moved_database = world.write("data/opencode/opencode.db", "");
    std::fs::rename(database, &moved_database).unwrap();
    symlink(world.path("home/.local/share/cyborgy"), world.path("data/cyborgy")).unwrap();
    world.set_env("XDG_DATA_HOME", world.path("data"));
    add_answer(&moved_database, 3, "Third");
    assert_eq!(messages(&world, "s"), ["agent: First", "agent: Second", "agent: Third"]);
}

#[test]
fn cursors_folder_is_found_from_its_words_and_a_subagent_counts_towards_its_parent() {
    let mut world = World::with_local_store();
    world.enter_dir("my-app/web");
    let words = world.cwd.to_str().unwrap().split(|c: char| !c.is_ascii_alphanumeric());
    let project = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-");
    let line = |role: &str, text: &str| json!({"role": role, "message": {"content": [{"type": "text", "text": text}]}});
    let dir = format!("home/.cursor/projects/{project}/agent-transcripts/parent");
    world.append_json_lines(
        &format!("{dir}/parent.jsonl"),
        &[line("user", "<user_query>First</user_query>")],
    );
    world.append_json_lines(
        &format!("{dir}/subagents/child.jsonl"),
        &[line("assistant", "A zebra")],
    );

    assert_eq!(messages(&world, "last"), ["user: First"]);
    assert_eq!(world.json_column("cyborgy history list", "native_id"), ["parent"]);
    assert_eq!(world.json_column("cyborgy history search zebra", "native_id"), ["parent"]);
    world.run_ok("cyborgy history forget last");
    assert_eq!(world.run_json("cyborgy history search zebra --all"), json!([]));
}
