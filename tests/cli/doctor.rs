//! `cyborgy doctor`.

use std::fs::{self, OpenOptions};
use std::os::unix::fs::FileExt;

use rig::World;

#[test]
fn a_healthy_machine_passes_and_one_with_no_agent_does_not() {
    let world = World::new();
    let bare = world.run("cyborgy doctor").assert_failure(1, "1 check failed");
    assert!(bare.stdout.contains("fix: install one"), "{bare}");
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
    mcp           ok      13 tools, in workspace local:[DEVICE]:[WORLD]/app
    ");
}

#[test]
fn each_failed_check_has_a_fix() {
    let world = World::new();
    world.install_script("codex", "echo 'Error: no module' >&2; exit 1");
    world.write("home/.gemini/settings.json", "{");
    world.install_binary();
    world.run_ok("cyborgy mcp install --target pi");
    let config = "home/.pi/agent/mcp.json";
    world.write(config, world.read(config).replace("bin/cyborgy", "gone/cyborgy"));

    world.run_ok("cyborgy memory add note");
    let store = world.path("home/.cyborgy/store.db");
    let last_page = fs::metadata(&store).unwrap().len() - 4096;
    OpenOptions::new()
        .write(true)
        .open(store)
        .unwrap()
        .write_all_at(&[0xff; 4096], last_page)
        .unwrap();

    let ran = world.run("cyborgy doctor --json").assert_failure(1, "4 checks failed");
    let checks: Vec<serde_json::Value> = serde_json::from_str(&ran.stdout).unwrap();
    let failed = checks.iter().filter(|check| check["status"] == "failed");
    let fixes: Vec<_> =
        failed.map(|check| format!("{}: {}", check["name"], check["fix"])).collect();
    assert_output!(fixes.join("\n"), @r#"
    "codex": "reinstall it with `npm install -g @openai/codex`"
    "gemini config": "correct the file"
    "pi config": "run `cyborgy mcp install --target pi`, or `cyborgy mcp uninstall --target pi`"
    "store": "restore store.db from a backup, or move it aside to start afresh"
    "#);
}
