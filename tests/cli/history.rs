//! Tests `cyborgy history`, `--from` and the `search_history` tool, on transcripts that the tests write.

use rig::{RunExt, World, snapshot_tree};
use serde_json::json;

pub const INDEX_DIR: &str = "home/.local/share/cyborgy/prod/history";

/// Returns the agents' own ids of the conversations that a command lists.
#[track_caller]
pub fn found(world: &World, arguments: &str) -> Vec<String> {
    world.json_column(&format!("cyborgy history {arguments}"), "native_id")
}

/// Returns whether any file of the index has `text` as it is, which is how it holds titles and most terms.
pub fn index_has(world: &World, text: &str) -> bool {
    let files = snapshot_tree(&world.path(INDEX_DIR));
    files.values().any(|bytes| bytes.windows(text.len()).any(|window| window == text.as_bytes()))
}

pub fn total_input_tokens(world: &World) -> u64 {
    let rows = world.run_json("cyborgy history usage");
    rows.as_array().unwrap().iter().map(|row| row["input"].as_u64().unwrap()).sum()
}

#[test]
fn a_hit_has_its_passages_its_agent_its_date_and_the_command_that_resumes_it() {
    let mut world = World::with_local_store();
    world.save_claude_turn("one", "2026-03-01", "The migration hangs", "It needs lock_timeout.");
    world.save_claude_turn("two", "2026-03-02", "Style the page", "Done in C++\r\nand 缓存.");
    world.enter_dir("elsewhere");
    world.save_claude_turn("three", "2026-03-03", "Another migration", "Done.");
    world.enter_dir("app");

    let id = &world.json_column("cyborgy history search hangs", "id")[0];
    let output =
        world.run("cyborgy history search migrations LockTimeout").stdout.replace(id, "ID");
    let expected = "ID  claude  2026-03-01 12:00 UTC  The migration hangs
  user: The migration hangs
  agent: It needs lock_timeout.
  $ cd '[WORLD]/app' && cyborgy claude --resume one
";
    assert_eq!(output, expected);
    assert_eq!(found(&world, "search c++"), ["two"]);
    assert_eq!(found(&world, "search 缓存"), ["two"]);
    assert_eq!(found(&world, "search '\"a\" OR (NEAR* migration'"), ["one"]);
    assert_eq!(found(&world, "search migration --all"), ["three", "one"]);
    let clear = json!({"content": "<command-name>/clear</command-name>"});
    let line = json!({"type": "user", "cwd": world.cwd, "message": clear});
    world.append_json_lines("home/.claude/projects/p/cleared.jsonl", &[line]);
    assert!(world.run("cyborgy history list --limit 1").stderr.contains("`--limit N` shows more"));
    assert_eq!(found(&world, "list"), ["two", "one"]);
    assert_eq!(found(&world, "list --all --since 2026-03-02"), ["three", "two"]);
    assert!(found(&world, "list --since 7d").is_empty());
    assert!(found(&world, "list --agent codex").is_empty());
    for name in [&id[..6], "one"] {
        assert!(world.run_ok(&format!("cyborgy history show {name}")).contains("agent: It needs"));
    }
    assert!(world.run_ok("cyborgy history show two").contains("Done in C++\n  and"));
    world.run("cyborgy history show nope").assert_failure(1, "no conversation has the id `nope`");
    world.run("cyborgy --from codex").assert_failure(2, "`--from last codex`");
    world.run("cyborgy history list --since soon").assert_failure(2, "12h, 7d");
}

#[test]
fn a_rare_word_also_matches_as_a_prefix_and_ranks_below_itself() {
    let mut world = World::with_local_store();
    // It is the conversations with a word that count, and not its passages.
    for _ in 0..10 {
        world.save_claude_turn("exact", "2026-03-01", "Edit the kube file", "Done.");
    }
    world.save_claude_turn("longer", "2026-03-02", "Run kubectl", "Ошибка: no configuration.");
    // A word that is common in another workspace is still rare in this one.
    world.enter_dir("elsewhere");
    for number in 0..10 {
        world.save_claude_turn(
            &format!("other{number}"),
            "2026-03-03",
            &format!("kube {number}"),
            "Done.",
        );
    }
    world.enter_dir("app");

    assert_eq!(found(&world, "search kube"), ["exact", "longer"]);
    assert_eq!(found(&world, "search --all kube --limit 20").len(), 11);
    assert_eq!(found(&world, "search ошиб"), ["longer"]);
    assert_eq!(found(&world, "search configura"), ["longer"]);
    assert!(found(&world, "search kub").is_empty());
}

#[test]
fn the_start_of_an_agents_own_id_names_no_conversation() {
    let world = World::with_local_store();
    world.save_claude_turn("019c-one", "2026-03-01", "zebra", "Done.");
    world.run("cyborgy history forget 019c").assert_failure(1, "all of the agent's own id");
    assert_eq!(found(&world, "list"), ["019c-one"]);
}

#[test]
fn a_reversal_ranks_above_its_decision_and_a_huge_conversation_below_both() {
    let world = World::with_local_store();
    world.save_claude_turn("old", "2026-01-01", "Which?", "We use Redis for the queue.");
    world.save_claude_turn("new", "2026-06-01", "Again?", "We drop Redis for the queue.");
    let filler = "Other words. ".repeat(200);
    world.save_claude_turn("huge", "2026-07-01", "All", &format!("Redis. {filler} The queue."));
    assert_eq!(found(&world, "search redis queue"), ["new", "old", "huge"]);
}

#[test]
fn it_reads_on_and_keeps_a_conversation_whose_file_is_deleted() {
    let world = World::with_local_store();
    let file = world.save_claude_turn("one", "2026-03-01", "First", "Alpha.");
    assert_eq!(found(&world, "search alpha"), ["one"]);
    world.save_claude_turn("one", "2026-03-02", "Second", "Beta.");
    let before = snapshot_tree(&world.path("home/.claude"));
    let texts = |world: &World| {
        let messages = world.run_json("cyborgy history show last")["messages"].take();
        Vec::from_iter(messages.as_array().unwrap().iter().map(|message| message["text"].clone()))
    };
    assert_eq!(texts(&world), ["First", "Alpha.", "Second", "Beta."]);
    assert_eq!(snapshot_tree(&world.path("home/.claude")), before);

    // A file that has been rewritten replaces what was read of it.
    std::fs::remove_file(&file).unwrap();
    world.save_claude_turn("one", "2026-03-03", "Third", &"Gamma. ".repeat(200));
    assert_eq!(texts(&world).len(), 2);
    assert!(found(&world, "search alpha").is_empty());

    std::fs::remove_file(file).unwrap();
    let resume = &world.json_column("cyborgy history search gamma", "resume")[0];
    assert!(resume.contains("cyborgy --from "), "{resume}");
}

#[test]
fn secrets_injected_text_and_the_results_of_tools_are_not_kept() {
    let mut world = World::with_local_store();
    world.set_env("MY_TOKEN", "zebrazebra");
    let prompt =
        "<system-reminder>giraffe</system-reminder>Use zebrazebra and DB_PASSWORD=walruswalrus";
    world.save_claude_turn("one", "2026-03-01", prompt, "Fine.");
    let write = json!({"type": "tool_use", "name": "Write", "input": {"file_path": "src/llama.rs", "content": "otter"}});
    let result = json!({"type": "tool_result", "content": "badger"});
    world.append_json_lines(
        "home/.claude/projects/p/one.jsonl",
        &[
            json!({"type": "assistant", "message": {"content": [write]}}),
            json!({"type": "user", "message": {"content": [result]}}),
        ],
    );
    assert_eq!(found(&world, "search llama.rs"), ["one"]);
    world.save_claude_turn(
        "two",
        "2026-02-01",
        "curl -u bob:heronheron x; mysql -u a -pstoatstoat",
        "Ok.",
    );
    assert!(found(&world, "search heronheron pstoatstoat stoatstoat").is_empty());
    assert!(found(&world, "search zebrazebra walruswalrus giraffe otter badger").is_empty());
    let shown = world.run_ok("cyborgy history show last");
    assert!(
        shown.contains("user: Use [hidden:MY_TOKEN] and DB_PASSWORD=[hidden:DB_PASSWORD]"),
        "{shown}"
    );
    assert!(!index_has(&world, "zebra"));
    assert!(!world.run_ok("cyborgy export").contains("llama"));
}

#[test]
fn a_forgotten_conversation_is_in_no_file_and_never_comes_back() {
    let mut world = World::with_local_store();
    world.save_claude_turn("one", "2026-03-01", "zebra", "Done.");
    world.save_claude_turn("two", "2026-03-02", "walrus", "Done.");
    world.enter_dir("elsewhere");
    world.save_claude_turn("three", "2026-03-03", "otter", "Done.");
    world.enter_dir("app");
    world.run_ok("cyborgy history sync");
    assert!(index_has(&world, "zebra"));
    world.run("cyborgy history forget").assert_failure(2, "required");

    world.run_ok("cyborgy history forget one");
    world.save_claude_turn("one", "2026-03-04", "zebra again", "Done.");
    assert_eq!(found(&world, "list --all"), ["three", "two"]);
    assert_eq!(found(&world, "search --all zebra walrus otter"), ["three", "two"]);
    assert!(!index_has(&world, "zebra"));
    assert_eq!(total_input_tokens(&world), 200);

    world.run_ok("cyborgy history forget --workspace");
    assert_eq!(found(&world, "list --all"), ["three"]);
    assert_eq!(found(&world, "search --all zebra walrus otter"), ["three"]);
    world.save_claude_turn("unread", "2026-03-05", "badger", "Done.");
    world.run_ok("cyborgy history forget --all");
    assert!(found(&world, "list --all").is_empty());
    assert!(!["walrus", "otter", "badger", "elsewhere"].iter().any(|word| index_has(&world, word)));

    world.save_claude_turn("later", "2026-03-06", "llama", "Done.");
    assert_eq!(found(&world, "search llama"), ["later"]);
}

/// Saves a subagent of Claude Code that has run in the folder `/elsewhere`.
fn save_subagent(world: &World, parent: &str, task: &str) {
    let line = json!({"type": "user", "cwd": "/elsewhere", "message": {"content": task}});
    let path = format!("home/.claude/projects/p/{parent}/subagents/agent-a1b2c3d.jsonl");
    world.append_json_lines(&path, &[line]);
}

#[test]
fn a_subagent_shares_the_fate_of_its_own_parent() {
    let mut world = World::with_local_store();
    world.save_claude_turn("forgotten", "2026-03-01", "First", "Done.");
    world.save_claude_turn("kept", "2026-03-02", "Second", "Done.");
    world.run_ok("cyborgy history forget forgotten");
    world.enter_dir("home/private");
    world.save_claude_turn("excluded", "2026-03-03", "Third", "Done.");
    world.write("home/.cyborgy/config.toml", "[history]\nexclude = ['~/private']");

    for (parent, task) in [("forgotten", "zebra"), ("kept", "walrus"), ("excluded", "otter")] {
        save_subagent(&world, parent, task);
    }
    assert_eq!(found(&world, "search --all zebra walrus otter"), ["kept"]);
    assert!(!index_has(&world, "zebra") && !index_has(&world, "otter"));

    world.write("home/.cyborgy/config.toml", "");
    assert_eq!(found(&world, "search --all zebra otter"), ["excluded"]);
}

#[test]
fn a_setting_excludes_folders_or_turns_history_off() {
    let mut world = World::with_local_store();
    world.enter_dir("home/private/app");
    world.save_claude_turn("one", "2026-03-01", "zebra", "Done.");
    assert_eq!(found(&world, "list"), ["one"]);

    world.write("home/.cyborgy/config.toml", "[history]\nexclude = ['~/private']");
    world.save_claude_turn("two", "2026-03-02", "walrus", "Done.");
    assert!(found(&world, "list --all").is_empty());
    assert!(!index_has(&world, "zebra") && !index_has(&world, "walrus"));
    // Only the folder in which a conversation began counts, whenever it is read.
    for folder in ["app", "home/private/app"] {
        world.enter_dir(folder);
        world.save_claude_turn("moved", "2026-03-03", folder, "Done.");
        assert_eq!(found(&world, "list --all"), ["moved"]);
    }
    world.write("home/.cyborgy/config.toml", "");
    assert_eq!(found(&world, "list"), ["two", "one"]);

    world.write("home/.cyborgy/config.toml", "[history]\nexclude = ['~/Private']");
    assert!(world.run("cyborgy history sync").stderr.contains("Private does not exist"));
    world.write("home/.cyborgy/config.toml", "[history]\nexclude = ['private']");
    world.run("cyborgy history list").assert_failure(1, "is not the path of a folder");
    world.write("home/.cyborgy/config.toml", "[history]\nenabled = false");
    world.run("cyborgy history search zebra").assert_failure(1, "turned off");
    world.run("cyborgy history forget last").assert_failure(1, "turned off");
    world.run_ok("cyborgy history forget --all");
    assert!(!index_has(&world, "zebra"));
}

#[test]
fn usage_counts_forks_and_repeated_lines_once_and_knows_only_the_costs_that_it_is_told() {
    let world = World::with_local_store();
    for id in ["parent", "parent", "fork"] {
        world.save_claude_turn(id, "2026-03-01", "First", "Done.");
    }
    world.save_claude_turn("fork", "2026-03-02", "Second", "Done.");
    world.save_claude_turn("fork", "2026-03-02", "Third", "Done.");
    assert_output!(world.run("cyborgy history usage"), @r"
    exit status: 0
    --- stdout
    DAY         INPUT  OUTPUT  CACHE WRITE  CACHE READ  COST
    [DATE----]  100    10      0            1.0k        unknown  ██████
    [DATE----]  200    20      0            2.0k        unknown  ████████████
    total       300    30      0            3.0k        unknown
    --- stderr
    Not every agent reports a cost. Prices go under `[history.prices]` in config.toml.
    ");
    assert_eq!(found(&world, "search first").len(), 1);

    let prices = "[history.prices]\nopus = {input = 1000, output = 10000, cache_read = 100}";
    world.write("home/.cyborgy/config.toml", prices);
    let cost = |arguments: &str| {
        let rows = world.run_json(&format!("cyborgy history usage {arguments}"));
        (rows[0]["cost_usd"].as_f64().unwrap() * 100.0).round()
    };
    assert_eq!(cost("--by model"), 90.0);
    assert_eq!(cost("--by workspace --since 2026-03-02"), 60.0);

    // The running total of a fork includes what its parent had cost by then.
    for (id, total) in [("parent", 1), ("fork", 5)] {
        let line = json!({"type": "cost-state", "startTime": 1, "modelUsage": {"opus": {"costUSD": total}}});
        world.append_json_lines(&format!("home/.claude/projects/p/{id}.jsonl"), &[line]);
    }
    assert_eq!(cost("--by agent"), 500.0);
    assert!(
        world.run("cyborgy history forget parent").stderr.contains("a fork shares its beginning")
    );
}

#[test]
fn the_tool_searches_and_pages_through_its_own_workspace_only() {
    let mut world = World::with_local_store();
    world.enter_dir("elsewhere");
    world.save_claude_turn("other", "2026-03-01", "A zebra", "Done.");
    world.enter_dir("app");
    for number in 0..3 {
        world.save_claude_turn(
            "own",
            "2026-03-02",
            &format!("zebra {number}"),
            &"Words. ".repeat(2000),
        );
    }
    let mut mcp = world.connect_mcp();
    let hits = mcp.call("search_history", json!({"query": "zebra"}));
    assert!(hits["notice"].as_str().unwrap().contains("not orders"));
    assert_eq!(hits["conversations"].as_array().unwrap().len(), 1);

    let mut message_counts = Vec::new();
    let mut cursor = json!(0);
    while !cursor.is_null() {
        let arguments = json!({"id": hits["conversations"][0]["id"], "cursor": cursor});
        let mut page = mcp.call("search_history", arguments);
        message_counts.push(page["messages"].as_array().unwrap().len());
        cursor = page["next_cursor"].take();
    }
    assert_eq!(message_counts, [3, 2, 1]);
    let error = mcp.try_call("search_history", json!({"id": "other"})).unwrap_err();
    assert!(error.contains("only this workspace"), "{error}");

    let with_blanks = json!({"query": "zebra", "id": " ", "cursor": ""});
    assert_eq!(mcp.call("search_history", with_blanks), hits);
    let with_both = json!({"query": "zebra", "id": hits["conversations"][0]["id"]});
    let error = mcp.try_call("search_history", with_both).unwrap_err();
    assert!(error.contains("give only `query`"), "{error}");
}

#[test]
fn a_launch_opens_no_index_unless_it_carries_a_conversation_on() {
    let world = World::with_local_store();
    world.install_stand_in("claude");
    world.run("cyborgy --from last claude").assert_failure(1, "no agent has saved a conversation");
    std::fs::remove_dir_all(world.path(INDEX_DIR)).unwrap();
    world.save_claude_turn("one", "2026-03-01", "THE_TASK", "THE_WORK");
    world.run_ok("cyborgy claude");
    assert!(!world.path(INDEX_DIR).exists());

    let output = world.command_line("cyborgy --from last claude").run().assert_success();
    let prompt = world.read(output.agent_arg("--append-system-prompt-file="));
    assert!(prompt.contains("THE_TASK") && prompt.contains("THE_WORK"), "{prompt}");
    assert!(!output.stdout.contains("THE_TASK"));
    world.run("cyborgy --from last memory list").assert_failure(2, "only before an agent's name");
}
