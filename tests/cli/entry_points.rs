//! Dispatch, profiles and the conventions that all commands share.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use rig::{RunExt, World, snapshot_tree};

#[test]
fn the_name_chooses_the_entry_point() {
    let world = World::new();
    world.symlink("bin/cyborgy-0.1.0-x86_64", rig::binary());
    for (line, name) in [
        ("cyborgy-dev", "cyborgy-dev"),
        ("cyborgy-mcp", "cyborgy-mcp"),
        ("cyborgy-0.1.0-x86_64", "cyborgy"),
        ("cyborgy run-as cyborgy-mcp-dev", "cyborgy-mcp-dev"),
    ] {
        assert_eq!(
            world.run_ok(&format!("{line} --version")),
            format!("{name} {}", env!("CARGO_PKG_VERSION"))
        );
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

    let mode = |path| fs::metadata(world.path(path)).unwrap().permissions().mode() & 0o777;
    assert_eq!([mode("home/.cyborgy-dev"), mode("home/.cyborgy/store.db")], [0o700, 0o600]);
}

#[test]
fn variables_move_every_folder() {
    let mut world = World::new();
    world.set_env("CYBORGY_HOME", world.path("state?#%41"));
    world.set_env("CYBORGY_CACHE_HOME", world.path("cache"));
    world.run_ok("cyborgy memory add note");
    world.run_ok("cyborgy workspace sync --target codex");
    assert!(world.path("state?#%41/store.db").metadata().unwrap().len() > 0);
    assert!(world.path("cache/prod/workspaces").is_dir());
    assert!(snapshot_tree(&world.path("home")).is_empty());
}

#[test]
fn a_closed_pipe_ends_quietly_and_a_full_disk_does_not() {
    let world = World::new();
    world.run_ok("cyborgy memory add note");
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let list =
        |stdout: Stdio| world.command_line("cyborgy memory list").stdout(stdout).output().unwrap();

    let closed = list(writer.into());
    assert!(closed.status.success() && closed.stderr.is_empty());
    let full = list(fs::File::create("/dev/full").unwrap().into());
    assert_eq!(full.status.code(), Some(1));
}

#[test]
fn tracing_goes_to_stderr_without_the_text_of_notes() {
    let world = World::new();
    let ran = world
        .command_line("cyborgy memory add hush")
        .env("RUST_LOG", "debug")
        .run()
        .assert_success();
    assert!(ran.stderr.contains("memory/remember") && !ran.stderr.contains("hush"), "{ran}");
    assert_eq!(ran.stdout.lines().count(), 1);
}
