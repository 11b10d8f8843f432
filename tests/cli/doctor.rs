//! Tests of `cyborgy doctor`.

use std::fs::{self, OpenOptions};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rig::World;
use serde_json::Value;

const SQLITE_PAGE_BYTES: usize = 4096;

/// Overwrites the last page of an SQLite database with garbage.
fn corrupt_last_page(database: &Path) {
    let last_page_offset = fs::metadata(database).unwrap().len() - SQLITE_PAGE_BYTES as u64;
    let file = OpenOptions::new().write(true).open(database).unwrap();
    file.write_all_at(&[0xff; SQLITE_PAGE_BYTES], last_page_offset).unwrap();
}

#[test]
fn doctor_fails_with_no_agent_and_passes_once_one_is_installed() {
    let world = World::new();
    let output = world.run("cyborgy doctor").assert_failure(1, "1 check failed");
    assert!(output.stdout.contains("fix: install one"), "{output}");

    world.install_script("codex", "echo codex-cli 1.2.3");
    assert_output!(world.run("cyborgy doctor"), @"
    exit status: 0
    --- stdout
    CHECK         STATUS  DETAIL
    claude        -       not installed
    codex         ok      codex-cli 1.2.3
    gemini        -       not installed
    opencode      -       not installed
    copilot       -       not installed
    cursor-agent  -       not installed
    devin         -       not installed
    grok          -       not installed
    pi            -       not installed
    store         ok      [WORLD]/home/.cyborgy/store.db
    folders       ok      [WORLD]/home/.cache/cyborgy/prod and [WORLD]/home/.local/share/cyborgy/prod
    sandbox       -       None, as this kernel has no usable Landlock. Agents and commands can read and write all that you can.
    mcp           ok      14 tools, in workspace local:[DEVICE]:[WORLD]/app
    ");
}

#[test]
fn each_failed_check_suggests_a_fix() {
    let world = World::new();
    // Break four things: an agent, an agent's config, an installed MCP entry and the store.
    world.install_script("codex", "echo 'Error: no module' >&2; exit 1");
    world.write("home/.gemini/settings.json", "{");
    world.install_binary();
    world.run_ok("cyborgy mcp install --target pi");
    let pi_config = "home/.pi/agent/mcp.json";
    world.write(pi_config, world.read(pi_config).replace("bin/cyborgy", "gone/cyborgy"));
    world.run_ok("cyborgy memory add note");
    corrupt_last_page(&world.path("home/.cyborgy/store.db"));

    let output = world.run("cyborgy doctor --json").assert_failure(1, "4 checks failed");
    let checks: Vec<Value> = serde_json::from_str(&output.stdout).unwrap();
    let fixes: Vec<_> = checks
        .iter()
        .filter(|check| check["status"] == "failed")
        .map(|check| format!("{}: {}", check["name"], check["fix"]))
        .collect();
    assert_output!(fixes.join("\n"), @r#"
    "codex": "reinstall it with `npm install -g @openai/codex`"
    "gemini config": "correct the file"
    "pi config": "run `cyborgy mcp install --target pi`, or `cyborgy mcp uninstall --target pi`"
    "store": "restore store.db from a backup, or move it aside to start afresh"
    "#);
}
