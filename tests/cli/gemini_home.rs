//! Gemini's substitute home loses nothing. The stand-in writes there as Gemini does.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use rig::{RunExt, World, snapshot_tree};

const LOGIN: &str = "home/.gemini/oauth_creds.json";

fn world() -> World {
    let world = World::new();
    world.install_stand_in("gemini");
    world
}

fn launch(world: &World, script: &str) -> String {
    let script = format!("PATH=$PATH:/bin; cd \"$GEMINI_CLI_HOME/.gemini\" && {script}");
    world.command_line("cyborgy gemini").env("STAND_IN", script).run().assert_success().stdout
}

fn homes(world: &World) -> usize {
    fs::read_dir(world.path("home/.local/share/cyborgy/prod/gemini/homes")).unwrap().count()
}

#[test]
fn a_login_survives_a_deleted_cache_and_a_logout_counts() {
    let world = world();
    launch(
        &world,
        "umask 077; echo token >oauth_creds.json; mkdir -p new/deep; echo file >new/deep/file",
    );
    fs::remove_dir_all(world.path("home/.cache")).unwrap();
    assert!(launch(&world, "cat oauth_creds.json new/deep/file").ends_with("token\nfile\n"));
    assert_eq!(world.path(LOGIN).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(homes(&world), 1);

    launch(&world, "rm oauth_creds.json");
    launch(&world, "test ! -e oauth_creds.json");
    assert!(!world.path(LOGIN).exists());
}

#[test]
fn a_launch_that_still_runs_shares_its_login_and_keeps_its_home() {
    let world = world();
    let script = r#"echo token >"$GEMINI_CLI_HOME/.gemini/oauth_creds.json"; echo; read -r line"#;
    let mut first = world
        .command_line("cyborgy gemini")
        .env("STAND_IN", script)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    BufReader::new(first.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();

    assert!(launch(&world, "cat oauth_creds.json").ends_with("token\n"));
    assert_eq!(homes(&world), 2);
    first.kill().and_then(|()| first.wait()).unwrap();
}

#[test]
fn a_replaced_link_is_written_back_and_a_conflict_keeps_both() {
    let world = world();
    let settings = "home/.gemini/settings.json";
    world.symlink(settings, world.write("dotfiles/settings.json", "{}"));
    let replace_with = |text: &str| {
        launch(&world, &format!("echo '{{}} // {text}' >draft; mv draft settings.json; sleep 0.05"))
    };
    replace_with("by rename");
    launch(&world, ":");
    assert!(
        world.path(settings).is_symlink()
            && world.read("dotfiles/settings.json").contains("by rename")
    );

    replace_with("older");
    world.write(settings, "{} // newer");
    launch(&world, ":");
    assert_eq!(world.read(settings), "{} // newer");
    let shelved = snapshot_tree(&world.path("home/.local/share/cyborgy/prod/gemini/superseded"));
    assert_eq!(shelved.into_values().collect::<Vec<_>>(), [b"{} // older\n"]);
}

#[test]
fn a_launch_inside_another_uses_the_real_home() {
    let world = world();
    launch(
        &world,
        r#"STAND_IN='echo token >"$GEMINI_CLI_HOME/.gemini/oauth_creds.json"' cyborgy gemini; true"#,
    );
    launch(&world, ":");
    assert_eq!(world.read(LOGIN), "token\n");
}

#[test]
fn an_extension_is_installed_and_removed_whole() {
    let world = world();
    launch(
        &world,
        "mkdir -p extensions/e/bin extensions/e/empty; cd extensions/e; echo x >uv.lock; ln -s ../uv.lock bin/l",
    );
    world.run_ok("cyborgy gemini mcp list");
    assert_eq!(world.read("home/.gemini/extensions/e/bin/l"), "x\n");
    assert!(world.path("home/.gemini/extensions/e/empty").is_dir());

    launch(&world, "rm extensions/e");
    world.run_ok("cyborgy gemini --version");
    assert!(!world.path("home/.gemini/extensions/e").exists());
}

#[test]
fn installing_the_server_first_takes_in_waiting_settings() {
    let world = world();
    world.install_binary();
    launch(&world, r#"echo '{"mine": 1}' >settings.json"#);
    world.run_ok("cyborgy mcp install --target gemini");
    let settings = launch(&world, "cat settings.json");
    assert!(settings.contains("\"mine\"") && settings.contains("mcpServers"));
}

#[test]
fn a_worker_does_not_pile_up_homes() {
    let world = world();
    let _worker = world.start_worker("");
    for _ in 0..4 {
        world.run("cyborgy sessions start --agent gemini --wait hello").assert_failure(1, "exited");
    }
    assert!(homes(&world) <= 1);
}
