//! What is purged or removed is gone from the disk, and a damaged row costs only itself.

use rig::{RunExt, World, snapshot_tree};

use crate::dump::execute_sql;

/// Returns the files of Cyborgy's own that hold `text`.
fn files_with(world: &World, text: &str) -> Vec<std::path::PathBuf> {
    let files = snapshot_tree(&world.path("home")).into_iter();
    let has_text = |content: &[u8]| String::from_utf8_lossy(content).to_lowercase().contains(text);
    files.filter(|(_, content)| has_text(content)).map(|(path, _)| path).collect()
}

#[test]
fn a_purged_note_is_in_no_file_and_no_older_dump_brings_it_back() {
    let world = World::with_local_store();
    world.install_stand_in("claude");
    world
        .write("notes.md", (0..300).map(|number| format!("- Note {number}\n")).collect::<String>());
    world.run_ok("cyborgy memory import ../notes.md");
    let id = world.run_ok("cyborgy memory add 'The word was xyzzyq'");
    let id = world.run_ok(&format!("cyborgy memory add 'The word is xyzzyq' --replaces {id}"));
    world.run_ok("cyborgy claude");
    world.run_ok("cyborgy export --output dump.jsonl");
    // A process that keeps the store open also keeps its journal.
    let _worker = world.start_worker("");
    world.run_ok(&format!("cyborgy memory forget {id}"));
    assert!(files_with(&world, "xyzzyq").len() > 1);

    world.run_ok(&format!("cyborgy memory forget {id} --purge"));
    assert_eq!(files_with(&world, "xyzzyq"), [""; 0].map(std::path::PathBuf::from));
    world.run_ok("cyborgy import dump.jsonl");
    assert!(!world.run_ok("cyborgy export").contains("xyzzyq"));
    assert_eq!(world.json_column("cyborgy memory list", "id").len(), 300);
}

#[test]
fn a_removed_session_is_in_no_file_and_gives_its_space_back() {
    let world = World::with_local_store();
    let _worker = world.start_worker("");
    let prompt = "xyzzyq ".repeat(100_000);
    world
        .command_line("cyborgy sessions start --agent mock --wait -")
        .run_with_input(prompt.as_bytes())
        .assert_success();
    let id = world.json_column("cyborgy sessions list", "id").remove(0);
    world.run_ok(&format!("cyborgy sessions remove {id}"));
    assert_eq!(files_with(&world, "xyzzyq"), [""; 0].map(std::path::PathBuf::from));
    let size: usize = snapshot_tree(&world.path("home/.cyborgy")).values().map(Vec::len).sum();
    assert!(size < prompt.len(), "{size}");
}

#[test]
fn a_damaged_session_is_named_left_out_of_an_export_and_removed() {
    let world = World::with_local_store();
    world.install_stand_in("claude");
    let worker = world.start_worker("");
    for prompt in ["FIRST", "DAMAGED", "THIRD"] {
        world.run_ok(&format!("cyborgy sessions start --agent mock --wait {prompt}"));
    }
    drop(worker);
    let id = world.json_column("cyborgy sessions list", "id").remove(1);
    world.run_ok("cyborgy export --output backup.jsonl");
    let backup = world.read("app/backup.jsonl");
    execute_sql(
        &world,
        "UPDATE sessions SET session = substr(session, 1, 40) WHERE session LIKE '%DAMAGED%'",
    );

    let doctor = world.run("cyborgy doctor");
    assert!(
        !doctor.status.success() && doctor.stdout.contains(&format!("session {id} is damaged")),
        "{doctor}"
    );
    assert!(world.run("cyborgy sessions list").assert_success().stderr.contains(&id));
    world.run("cyborgy export --output backup.jsonl").assert_failure(1, &id);
    assert_eq!(world.read("app/backup.jsonl"), backup);
    let copy = World::with_local_store();
    copy.command_line("cyborgy import")
        .arg(world.path("app/backup.jsonl.partial"))
        .run()
        .assert_success();
    assert_eq!(copy.json_column("cyborgy sessions list", "title"), ["THIRD", "FIRST"]);

    world.run(&format!("cyborgy sessions remove {id}")).assert_failure(1, "--force");
    world.run_ok(&format!("cyborgy sessions remove {} --force", &id[..10]));
    world.run_ok("cyborgy export");
}

#[test]
fn a_row_that_is_cut_inside_a_character_costs_only_itself() {
    for (table, column) in [("sessions", "session"), ("events", "event"), ("memories", "text")] {
        let world = World::with_local_store();
        let worker = world.start_worker("");
        for text in ["FIRST", "DAMAGED", "THIRD"] {
            world.run_ok(&format!("cyborgy sessions start --agent mock --wait {text}"));
            world.run_ok(&format!("cyborgy memory add {text}"));
        }
        drop(worker);
        let cut = format!("{column} = CAST(x'7b22e7' AS TEXT) WHERE {column} LIKE '%DAMAGED%'");
        execute_sql(&world, &format!("UPDATE {table} SET {cut}"));

        assert!(world.run_ok("cyborgy sessions list").contains("THIRD"));
        let export = world.run("cyborgy export").assert_failure(1, "is damaged");
        assert!(export.stdout.contains("FIRST") && export.stdout.contains("THIRD"), "{table}");
        let remedy = export.stderr.split('`').find(|part| part.starts_with("cyborgy ")).unwrap();
        assert!(world.run("cyborgy doctor").stdout.contains(remedy), "{table}");
        world.run_ok(remedy);
        world.run_ok("cyborgy export");
    }
}

#[test]
fn a_damaged_note_is_named_and_can_be_purged() {
    let world = World::with_local_store();
    let id = world.run_ok("cyborgy memory add damaged --tag a");
    world.run_ok("cyborgy memory add sound");
    execute_sql(&world, "UPDATE memories SET tags = '[' WHERE text = 'damaged'");
    let purge = format!("cyborgy memory forget {id} --purge");
    assert!(world.run("cyborgy export").assert_failure(1, &purge).stdout.contains("sound"));
    world.run_ok(&purge);
    assert_eq!(world.json_column("cyborgy memory list", "text"), ["sound"]);
}
