//! Tests of `cyborgy memory`.

use rig::{RunExt, World};
use serde_json::{Value, json};

const MAX_NOTE_BYTES: usize = 64 * 1024;
const MAX_QUERY_BYTES: usize = 8 * 1024;

/// Runs `cyborgy memory search`, and returns the text of each note that it finds, best match first.
fn search(world: &World, query: &str) -> Vec<String> {
    let output =
        world.command_line("cyborgy memory search --json --").arg(query).run().assert_success();
    let notes: Vec<Value> = serde_json::from_str(&output.stdout).unwrap();
    notes.iter().map(|note| note["text"].as_str().unwrap().to_owned()).collect()
}

/// Returns a text of exactly `byte_count` bytes that is made of numbered words: `w0 w1 w2 ...`.
fn numbered_words(byte_count: usize) -> String {
    let mut text = String::new();
    let mut number = 0;
    while text.len() < byte_count {
        text += &format!("w{number} ");
        number += 1;
    }
    text.truncate(byte_count);
    text
}

#[test]
fn list_shows_pinned_notes_first_and_then_the_newest() {
    let world = World::new();
    world.run_ok("cyborgy memory add 'Deploy on Fridays' --pin --tag Ops");
    world.run_ok("cyborgy memory add 'I like tabs' --scope user");
    world
        .command_line("cyborgy memory add -")
        .run_with_input(b"Two\r\nlines \x1b[31mred\n")
        .assert_success();
    assert_output!(world.run("cyborgy memory list"), @r"
    exit status: 0
    --- stdout
    ID                DATE        AGE       BY     NOTE
    [ID------------]  [DATE----]  just now  owner  Deploy on Fridays [pinned, #ops]
    [ID------------]  [DATE----]  just now  owner  Two lines \u{1b}[31mred
    [ID------------]  [DATE----]  just now  owner  I like tabs [user]
    ");
}

#[test]
fn search_ranks_the_closest_note_first() {
    let world = World::new();
    let notes = [
        "ParseConfig panics on an empty file",
        "The config is slow to parse",
        "Flags are read in src/main.rs",
        "The main branch holds src and rs files",
        "ABC-123 is fixed, don't reopen it",
        "Le café ferme à midi",
        "系统必须验证用户身份之后才能登录",
        "Ratios are written a:b",
        "Escape \" AND *",
    ];
    for note in notes {
        world.command_line("cyborgy memory add").arg(note).run().assert_success();
    }
    world.run_ok("cyborgy memory add 'Rotate keys monthly' --tag security");

    for (query, best_match) in [
        ("parse_config", notes[0]),
        ("emptied", notes[0]),
        ("src/main.rs", notes[2]),
        ("ABC-123", notes[4]),
        ("don't", notes[4]),
        ("CAFE", notes[5]),
        ("用户身份", notes[6]),
        ("用户", notes[6]),
        ("a:b", notes[7]),
        ("\"", notes[8]),
        ("AND", notes[8]),
        ("security", "Rotate keys monthly"),
    ] {
        let results = search(&world, query);
        assert_eq!(results.first().map(String::as_str), Some(best_match), "{query}");
    }
    // Characters that are special in SQL or in a search syntax are treated as ordinary text.
    for query in ["", "'", "NEAR(", "zebra*", "-x", "%", "\\", "$1"] {
        assert_eq!(search(&world, query), Vec::<String>::new(), "{query}");
    }
    assert_eq!(world.json_column("cyborgy memory search config --limit 1", "text").len(), 1);
}

#[test]
fn adding_a_duplicate_merges_it_into_the_existing_note() {
    let world = World::new();
    let id = world.run_ok("cyborgy memory add 'café first' --tag a");
    // The duplicate differs only in its surrounding whitespace and its Unicode normalization.
    let duplicate_id = world.run_ok("cyborgy memory add ' cafe\u{301} first\r\n' --tag b --pin");
    assert_eq!(duplicate_id, id);

    let notes = world.run_json("cyborgy memory list");
    assert_eq!(notes.as_array().unwrap().len(), 1);
    assert_eq!(notes[0]["tags"], json!(["a", "b"]));
    assert_eq!(notes[0]["pinned"], true);
}

#[test]
fn a_replacement_supersedes_a_note_and_inherits_its_pin_tags_and_scope() {
    let world = World::new();
    let old_id = world.run_ok("cyborgy memory add 'port is 80' --pin --tag net --scope user");
    let replace_command = format!("cyborgy memory add 'port is 81' --replaces {old_id}");
    let new_note = world.run_json(&replace_command);
    assert_eq!(new_note["pinned"], true);
    assert_eq!(new_note["tags"], json!(["net"]));
    assert_eq!(new_note["scope"], "user");

    // Repeating the same replacement succeeds, but a different replacement is refused.
    assert_eq!(world.run_json(&replace_command), new_note);
    world
        .run(&format!("cyborgy memory add 'port is 82' --replaces {old_id}"))
        .assert_failure(1, "already replaced");
    world
        .run("cyborgy memory add 'port is 83' --replaces nothing")
        .assert_failure(1, "no note here has the id");
    assert_eq!(search(&world, "port"), ["port is 81"]);
}

#[test]
fn a_forgotten_note_can_be_restored() {
    let world = World::new();
    let id = world.run_ok("cyborgy memory add 'use pnpm'");
    assert_output!(world.run(&format!("cyborgy memory forget {id}")), @"
    exit status: 0
    --- stderr
    Forgot [ID------------]. For 30 days, `cyborgy memory restore [ID------------]` brings it back.
    ");
    assert_eq!(search(&world, "pnpm"), Vec::<String>::new());
    assert_eq!(world.json_column("cyborgy memory list --forgotten", "id"), [id.as_str()]);
    world.run(&format!("cyborgy memory edit {id} --pin")).assert_failure(1, "is forgotten");
    world.run_ok(&format!("cyborgy memory restore {id}"));
    assert_eq!(search(&world, "pnpm"), ["use pnpm"]);
}

#[test]
fn editing_a_note_updates_its_search_terms_and_its_scope() {
    let mut world = World::new();
    let id = world.run_ok("cyborgy memory add 'use npm' --tag js --pin");
    world.run_ok("cyborgy memory add 'use yarn'");
    world
        .run(&format!("cyborgy memory edit {id} 'use yarn'"))
        .assert_failure(1, "already has this text");
    world.run(&format!("cyborgy memory edit {id}")).assert_failure(2, "required");

    let edited = world
        .run_json(&format!("cyborgy memory edit {id} 'use bun' --scope user --tag '' --unpin"));
    assert_eq!(edited["tags"], json!([]));
    assert_eq!(edited["pinned"], false);
    assert_eq!(search(&world, "npm js"), Vec::<String>::new());
    // The note is found from another workspace because it has moved to the `user` scope.
    world.enter_dir("elsewhere");
    assert_eq!(search(&world, "use"), ["use bun"]);
}

#[test]
fn import_reads_markdown_and_json_lines_even_with_a_byte_order_mark_and_crlf() {
    let world = World::new();
    let markdown = "# CLAUDE.md\n\n## Build\n- Run make\n- Never push\n";
    world.write("app/CLAUDE.md", markdown);
    world.write("app/AGENTS.MD", format!("\u{feff}{}", markdown.replace('\n', "\r\n")));
    world.write(
        "app/my notes.jsonl",
        "\u{feff}{\"text\": \"one\", \"tags\": [\"x\"]}\r\n\r\n{\"text\": \"two\"}",
    );
    assert_output!(world.run("cyborgy memory import CLAUDE.md AGENTS.MD 'my notes.jsonl'"), @"
    exit status: 0
    --- stderr
    CLAUDE.md: 2 notes, 2 new
    AGENTS.MD: 2 notes, 0 new
    my notes.jsonl: 2 notes, 2 new
    ");
    assert_eq!(
        world.json_column("cyborgy memory list", "text"),
        ["two", "one", "Build: Never push", "Build: Run make"]
    );
}

#[test]
fn nothing_is_imported_if_any_file_is_invalid() {
    let world = World::new();
    world.write("app/good.md", "A note");
    world.write("app/bad.jsonl", "{\"text\": \"fine\"}\n{\"text\": 1}\n");
    world.write("app/latin1.md", b"caf\xe9");
    assert_output!(world.run("cyborgy memory import good.md bad.jsonl"), @r#"
    exit status: 1
    --- stderr
    error: bad.jsonl: line 2: invalid type: integer `1`, expected a string at column 10
    hint: write one object on each line: {"text": "…"}
    "#);
    world.run("cyborgy memory import good.md latin1.md").assert_failure(1, "latin1.md: not UTF-8");
    world
        .run("cyborgy memory import good.md missing.md")
        .assert_failure(1, "cannot read missing.md");
    assert_eq!(world.run_json("cyborgy memory list"), json!([]));
}

#[test]
fn oversized_or_empty_input_is_refused() {
    let world = World::new();
    world.run_ok(&format!("cyborgy memory add '{}'", numbered_words(MAX_NOTE_BYTES)));
    assert_eq!(search(&world, &numbered_words(MAX_QUERY_BYTES)).len(), 1);

    world
        .run(&format!("cyborgy memory add '{}'", numbered_words(MAX_NOTE_BYTES + 1)))
        .assert_failure(1, "limited to 64 KiB");
    world
        .run(&format!("cyborgy memory search '{}'", numbered_words(MAX_QUERY_BYTES + 1)))
        .assert_failure(1, "limited to 8 KiB");
    world.run("cyborgy memory import /dev/zero").assert_failure(1, "limited to 64 MiB");
    world.run("cyborgy memory add ' '").assert_failure(1, "the note is empty");
}

#[test]
fn importing_a_file_again_does_not_bring_back_a_replaced_note() {
    let world = World::new();
    world.write("app/AGENTS.md", "- Use npm");
    world.run_ok("cyborgy memory import AGENTS.md");
    let id = world.json_column("cyborgy memory list", "id").concat();
    world.run_ok(&format!("cyborgy memory add '- Use pnpm' --replaces {id}"));
    assert_eq!(world.run_json("cyborgy memory import AGENTS.md")[0]["new"], 0);
    assert_eq!(search(&world, "use"), ["- Use pnpm"]);
}

#[test]
fn a_prefix_finds_its_word_and_its_id_and_a_close_note_is_pointed_out() {
    let world = World::new();
    let id = world
        .run_ok("cyborgy memory add 'The kubernetes cluster for staging listens on port 6443'");
    world.run_ok("cyborgy memory add 'kube is our alias for kubectl'");
    let found = world.json_column("cyborgy memory search kube", "text");
    assert!(found.len() == 2 && found[0].contains("alias"), "{found:?}");
    world.run_ok("cyborgy memory add 'Error E4021 means that the configuration has expired'");
    assert_eq!(world.json_column("cyborgy memory search configura", "text").len(), 1);

    let mut mcp = world.connect_mcp();
    let stored = mcp.call(
        "remember",
        json!({"text": "The kubernetes cluster for staging listens on port 8443"}),
    );
    assert_eq!(stored["similar_note"]["id"], id);
    assert!(
        mcp.call("remember", json!({"text": "Staging has no backups"}))["similar_note"].is_null()
    );
    let other_code = json!({"text": "Error E4022 means that the configuration has expired"});
    assert!(mcp.call("remember", other_code)["similar_note"].is_null());
    assert_eq!(mcp.call("recall", json!({"query": "backups"}))["memories"][0]["age"], "just now");

    world
        .run(&format!("cyborgy memory forget {}", &id[..4]))
        .assert_failure(1, &format!("such as {id}"));
    assert_eq!(world.run_json(&format!("cyborgy memory forget --purge {}", &id[..13]))["id"], id);
}
