//! Tests of entry point dispatch, profiles, and the conventions that all commands share.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use rig::{RunExt, World, snapshot_tree};

#[test]
fn the_program_name_selects_the_entry_point() {
    let world = World::new();
    world.symlink("bin/cyborgy-0.1.0-x86_64", rig::binary());
    let version = env!("CARGO_PKG_VERSION");
    for (command, entry_point) in [
        ("cyborgy-dev", "cyborgy-dev"),
        ("cyborgy-mcp", "cyborgy-mcp"),
        ("cyborgy-0.1.0-x86_64", "cyborgy"),
        ("cyborgy run-as cyborgy-mcp-dev", "cyborgy-mcp-dev"),
    ] {
        let version_line = world.run_ok(&format!("{command} --version"));
        assert_eq!(version_line, format!("{entry_point} {version}"));
    }
    world.run("cyborgy run-as nothing").assert_failure(2, "possible values: cyborgy, cyborgy-mcp,");
    world.run("cyborgy memroy").assert_failure(2, "a similar subcommand exists: 'memory'");
    assert!(snapshot_tree(&world.path("home")).is_empty());
}

#[test]
fn profiles_keep_separate_private_state() {
    let world = World::new();
    world.run_ok("cyborgy memory add prod");
    world.run_ok("cyborgy-dev memory add dev");
    assert_eq!(world.json_column("cyborgy memory list", "text"), ["prod"]);
    assert_eq!(world.json_column("cyborgy run-as cyborgy-dev memory list", "text"), ["dev"]);
    world.run("cyborgy-dev roles show none").assert_failure(1, "run `cyborgy-dev roles list`");

    let permission_bits =
        |path| fs::metadata(world.path(path)).unwrap().permissions().mode() & 0o777;
    assert_eq!(permission_bits("home/.cyborgy-dev"), 0o700);
    assert_eq!(permission_bits("home/.cyborgy/store.db"), 0o600);
}

#[test]
fn environment_variables_relocate_the_state_and_cache_folders() {
    let mut world = World::new();
    // This name has characters that would be special if the path were treated as a URL.
    world.set_env("CYBORGY_HOME", world.path("state?#%41"));
    world.set_env("CYBORGY_CACHE_HOME", world.path("cache"));
    world.run_ok("cyborgy memory add note");
    world.run_ok("cyborgy workspace sync --target codex");
    assert!(world.path("state?#%41/store.db").metadata().unwrap().len() > 0);
    assert!(world.path("cache/prod/workspaces").is_dir());
    assert!(snapshot_tree(&world.path("home")).is_empty());
}

#[test]
fn writing_to_a_closed_pipe_succeeds_silently_but_a_full_disk_is_an_error() {
    let world = World::new();
    world.run_ok("cyborgy memory add note");
    let list_notes_to =
        |stdout: Stdio| world.command_line("cyborgy memory list").stdout(stdout).output().unwrap();

    let (reader, closed_pipe) = std::io::pipe().unwrap();
    drop(reader);
    let output = list_notes_to(closed_pipe.into());
    assert!(output.status.success());
    assert!(output.stderr.is_empty());

    let full_disk = fs::File::create("/dev/full").unwrap();
    let output = list_notes_to(full_disk.into());
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn tracing_goes_to_stderr_without_the_text_of_notes() {
    let world = World::new();
    let output = world
        .command_line("cyborgy memory add hush")
        .env("RUST_LOG", "debug")
        .run()
        .assert_success();
    assert!(output.stderr.contains("memory/remember"), "{output}");
    assert!(!output.stderr.contains("hush"), "{output}");
    assert_eq!(output.stdout.lines().count(), 1);
}
