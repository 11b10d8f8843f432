//! Tests that nothing is lost from the substitute home folder in which Gemini is launched.
//!
//! A stand-in agent writes to that folder in the ways that Gemini does.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use rig::{RunExt, World, snapshot_tree};

/// The file in the user's real home folder in which Gemini keeps its login.
const CREDENTIALS_PATH: &str = "home/.gemini/oauth_creds.json";

fn gemini_world() -> World {
    let world = World::new();
    world.install_stand_in("gemini");
    world
}

/// Launches the Gemini stand-in, which runs `script` in the `.gemini` folder of its substitute
/// home. Returns its stdout.
fn launch_gemini(world: &World, script: &str) -> String {
    let script = format!("PATH=$PATH:/bin; cd \"$GEMINI_CLI_HOME/.gemini\" && {script}");
    world.command_line("cyborgy gemini").env("STAND_IN", script).run().assert_success().stdout
}

/// Launches the stand-in with nothing to do. The launch itself copies what earlier launches left in
/// their substitute homes back to the real home.
fn trigger_write_back(world: &World) {
    launch_gemini(world, ":");
}

fn substitute_home_count(world: &World) -> usize {
    fs::read_dir(world.path("home/.local/share/cyborgy/prod/gemini/homes")).unwrap().count()
}

#[test]
fn a_login_survives_deleting_the_cache_and_a_logout_reaches_the_real_home() {
    let world = gemini_world();
    launch_gemini(
        &world,
        "umask 077; echo token >oauth_creds.json; mkdir -p new/deep; echo file >new/deep/file",
    );
    fs::remove_dir_all(world.path("home/.cache")).unwrap();
    let stdout = launch_gemini(&world, "cat oauth_creds.json new/deep/file");
    assert!(stdout.ends_with("token\nfile\n"));
    let permissions = world.path(CREDENTIALS_PATH).metadata().unwrap().permissions();
    assert_eq!(permissions.mode() & 0o777, 0o600);
    assert_eq!(substitute_home_count(&world), 1);

    launch_gemini(&world, "rm oauth_creds.json");
    launch_gemini(&world, "test ! -e oauth_creds.json");
    assert!(!world.path(CREDENTIALS_PATH).exists());
}

#[test]
fn a_running_launch_shares_its_login_and_keeps_its_home() {
    let world = gemini_world();
    // The first launch logs in, prints a line to say that it has, and then blocks on stdin.
    let script = r#"echo token >"$GEMINI_CLI_HOME/.gemini/oauth_creds.json"; echo; read -r line"#;
    let mut first_launch = world
        .command_line("cyborgy gemini")
        .env("STAND_IN", script)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    BufReader::new(first_launch.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();

    assert!(launch_gemini(&world, "cat oauth_creds.json").ends_with("token\n"));
    assert_eq!(substitute_home_count(&world), 2);
    first_launch.kill().unwrap();
    first_launch.wait().unwrap();
}

#[test]
fn a_file_that_replaces_a_symlink_is_written_back_and_a_conflict_keeps_both_versions() {
    let world = gemini_world();
    let settings_path = "home/.gemini/settings.json";
    world.symlink(settings_path, world.write("dotfiles/settings.json", "{}"));
    // The sleep gives any later write a later modification time.
    let save_settings_by_rename = |comment: &str| {
        let script = format!("echo '{{}} // {comment}' >draft; mv draft settings.json; sleep 0.05");
        launch_gemini(&world, &script);
    };
    save_settings_by_rename("by rename");
    trigger_write_back(&world);
    assert!(world.path(settings_path).is_symlink());
    assert!(world.read("dotfiles/settings.json").contains("by rename"));

    save_settings_by_rename("older");
    world.write(settings_path, "{} // newer");
    trigger_write_back(&world);
    assert_eq!(world.read(settings_path), "{} // newer");
    let backup_dir = world.path("home/.local/share/cyborgy/prod/gemini/superseded");
    let backups: Vec<_> = snapshot_tree(&backup_dir).into_values().collect();
    assert_eq!(backups, [b"{} // older\n"]);
}

#[test]
fn a_nested_launch_writes_back_to_the_real_home() {
    let world = gemini_world();
    let log_in = r#"echo token >"$GEMINI_CLI_HOME/.gemini/oauth_creds.json""#;
    launch_gemini(&world, &format!("STAND_IN='{log_in}' cyborgy gemini; true"));
    trigger_write_back(&world);
    assert_eq!(world.read(CREDENTIALS_PATH), "token\n");
}

#[test]
fn an_extension_is_installed_and_removed_with_all_its_contents() {
    let world = gemini_world();
    launch_gemini(
        &world,
        "mkdir -p extensions/e/bin extensions/e/empty; cd extensions/e; \
         echo x >uv.lock; ln -s ../uv.lock bin/l",
    );
    world.run_ok("cyborgy gemini mcp list");
    assert_eq!(world.read("home/.gemini/extensions/e/bin/l"), "x\n");
    assert!(world.path("home/.gemini/extensions/e/empty").is_dir());

    launch_gemini(&world, "rm extensions/e");
    world.run_ok("cyborgy gemini --version");
    assert!(!world.path("home/.gemini/extensions/e").exists());
}

#[test]
fn mcp_install_writes_back_pending_settings_before_editing_them() {
    let world = gemini_world();
    world.install_binary();
    launch_gemini(&world, r#"echo '{"mine": 1}' >settings.json"#);
    world.run_ok("cyborgy mcp install --target gemini");
    let settings = launch_gemini(&world, "cat settings.json");
    assert!(settings.contains("\"mine\""));
    assert!(settings.contains("mcpServers"));
}

#[test]
fn a_worker_does_not_accumulate_substitute_homes() {
    let world = gemini_world();
    let _worker = world.start_worker("");
    for _ in 0..4 {
        world.run("cyborgy sessions start --agent gemini --wait hello").assert_failure(1, "exited");
    }
    assert!(substitute_home_count(&world) <= 1);
}
