//! Tests that purged or removed data is erased from disk, and that a damaged row does not affect
//! other rows.

use std::path::PathBuf;

use rig::{RunExt, World, snapshot_tree};

use crate::dump::execute_sql;

/// Returns the files under the home folder that contain `text` in any case. `text` must be in
/// lowercase.
fn files_containing(world: &World, text: &str) -> Vec<PathBuf> {
    let contains_text =
        |content: &[u8]| String::from_utf8_lossy(content).to_lowercase().contains(text);
    snapshot_tree(&world.path("home"))
        .into_iter()
        .filter(|(_, content)| contains_text(content))
        .map(|(path, _)| path)
        .collect()
}

#[test]
fn a_purged_note_is_in_no_file_and_no_older_dump_brings_it_back() {
    let world = World::with_local_store();
    world.install_stand_in("claude");
    let other_notes: String = (0..300).map(|number| format!("- Note {number}\n")).collect();
    world.write("notes.md", other_notes);
    world.run_ok("cyborgy memory import ../notes.md");
    let old_id = world.run_ok("cyborgy memory add 'The word was xyzzyq'");
    let id = world.run_ok(&format!("cyborgy memory add 'The word is xyzzyq' --replaces {old_id}"));
    // Launching an agent copies the note into its prompt file.
    world.run_ok("cyborgy claude");
    world.run_ok("cyborgy export --output dump.jsonl");
    // While the worker keeps the store open, SQLite does not delete the store's journal.
    let _worker = world.start_worker("");
    world.run_ok(&format!("cyborgy memory forget {id}"));
    assert!(files_containing(&world, "xyzzyq").len() > 1);

    world.run_ok(&format!("cyborgy memory forget {id} --purge"));
    assert_eq!(files_containing(&world, "xyzzyq"), Vec::<PathBuf>::new());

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
    assert_eq!(files_containing(&world, "xyzzyq"), Vec::<PathBuf>::new());
    let state_files = snapshot_tree(&world.path("home/.cyborgy"));
    let total_bytes: usize = state_files.values().map(Vec::len).sum();
    assert!(total_bytes < prompt.len(), "{total_bytes}");
}

#[test]
fn a_damaged_session_is_reported_left_out_of_an_export_and_can_be_removed() {
    let world = World::with_local_store();
    world.install_stand_in("claude");
    let worker = world.start_worker("");
    for prompt in ["FIRST", "DAMAGED", "THIRD"] {
        world.run_ok(&format!("cyborgy sessions start --agent mock --wait {prompt}"));
    }
    drop(worker);
    let damaged_id = world.json_column("cyborgy sessions list", "id").remove(1);
    world.run_ok("cyborgy export --output backup.jsonl");
    let backup = world.read("app/backup.jsonl");
    execute_sql(
        &world,
        "UPDATE sessions SET worker = substr(worker, 1, 40) WHERE title = 'DAMAGED'",
    );

    let doctor = world.run("cyborgy doctor");
    assert!(!doctor.status.success(), "{doctor}");
    assert!(doctor.stdout.contains(&format!("session {damaged_id} is damaged")), "{doctor}");
    let list = world.run("cyborgy sessions list").assert_success();
    assert!(list.stderr.contains(&damaged_id));

    // The export keeps the earlier backup, and writes the undamaged sessions to a separate file.
    world.run("cyborgy export --output backup.jsonl").assert_failure(1, &damaged_id);
    assert_eq!(world.read("app/backup.jsonl"), backup);
    let copy = World::with_local_store();
    copy.command_line("cyborgy import")
        .arg(world.path("app/backup.jsonl.partial"))
        .run()
        .assert_success();
    assert_eq!(copy.json_column("cyborgy sessions list", "title"), ["THIRD", "FIRST"]);

    world.run(&format!("cyborgy sessions remove {damaged_id}")).assert_failure(1, "--force");
    let id_prefix = &damaged_id[..10];
    world.run_ok(&format!("cyborgy sessions remove {id_prefix} --force"));
    world.run_ok("cyborgy export");
}

#[test]
fn a_row_with_invalid_utf8_does_not_affect_other_rows() {
    // The bytes are `{"` followed by the first byte of a three-byte character.
    let invalid_utf8 = "CAST(x'7b22e7' AS TEXT)";
    for (table, column) in [("sessions", "title"), ("events", "event"), ("memories", "text")] {
        let world = World::with_local_store();
        let worker = world.start_worker("");
        for text in ["FIRST", "DAMAGED", "THIRD"] {
            world.run_ok(&format!("cyborgy sessions start --agent mock --wait {text}"));
            world.run_ok(&format!("cyborgy memory add {text}"));
        }
        drop(worker);
        let damage_row =
            format!("UPDATE {table} SET {column} = {invalid_utf8} WHERE {column} LIKE '%DAMAGED%'");
        execute_sql(&world, &damage_row);

        assert!(world.run_ok("cyborgy sessions list").contains("THIRD"));
        let export = world.run("cyborgy export").assert_failure(1, "is damaged");
        assert!(export.stdout.contains("FIRST"), "{table}");
        assert!(export.stdout.contains("THIRD"), "{table}");

        // The error and `doctor` suggest the same command, and that command repairs the store.
        let suggested_command =
            export.stderr.split('`').find(|part| part.starts_with("cyborgy ")).unwrap();
        assert!(world.run("cyborgy doctor").stdout.contains(suggested_command), "{table}");
        world.run_ok(suggested_command);
        world.run_ok("cyborgy export");
    }
}

#[test]
fn a_damaged_note_is_reported_and_can_be_purged() {
    let world = World::with_local_store();
    let damaged_id = world.run_ok("cyborgy memory add damaged --tag a");
    world.run_ok("cyborgy memory add sound");
    execute_sql(&world, "UPDATE memories SET tags = '[' WHERE text = 'damaged'");

    let purge_command = format!("cyborgy memory forget {damaged_id} --purge");
    let export = world.run("cyborgy export").assert_failure(1, &purge_command);
    assert!(export.stdout.contains("sound"));
    world.run_ok(&purge_command);
    assert_eq!(world.json_column("cyborgy memory list", "text"), ["sound"]);
}
