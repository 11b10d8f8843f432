//! Tests `self update`. Whatever goes wrong, the existing installation must keep working.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use rig::{RunExt, World, eventually};

use crate::fixtures::{DownloadBehavior, TestRelease, create_untrusted_key, serve};
use crate::{
    VERSION, bare_world, dist, install_from, installed_world, key_file, public_key, run_smoke_test,
    sha256,
};

/// Verifies the installed binary, and returns the version that it was signed as.
fn installed_version(world: &World) -> String {
    let verification = world.run_json("cyborgy self verify");
    verification["version"].as_str().unwrap().to_owned()
}

/// Returns the directories in the installation, including the `current` link to one of them.
fn installation_dirs(world: &World) -> Vec<PathBuf> {
    let entries = world.path("home/.local/lib/cyborgy").read_dir().unwrap();
    entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()).collect()
}

/// Starts a server for `release`, and returns the command line that updates from that server.
fn update_command(release: &TestRelease<'_>) -> String {
    update_command_with(release, DownloadBehavior::Complete)
}

/// Does the same as [`update_command`], with a server that delivers the tarball as `behavior` says.
fn update_command_with(release: &TestRelease<'_>, behavior: DownloadBehavior) -> String {
    format!("cyborgy self update --from {}", serve(&release.folder, behavior))
}

#[test]
fn an_update_switches_and_goes_back_only_when_asked() {
    let world = installed_world();
    let newer = TestRelease::unsigned(&world, "newer", "10.0.0-rc.1")
        .edited("ln -s cyborgy $TREE/bin/new-name")
        .signed();
    let update = update_command(&newer);
    assert_eq!(
        world.run_ok(&format!("{update} --check")),
        format!("installed  {VERSION}\noffered    10.0.0-rc.1")
    );

    // This MCP server keeps running the first release during the updates that follow.
    let mut mcp = world.connect_mcp();
    let mut terminal = world.spawn_terminal(&update);
    terminal.wait_for("Downloading");
    assert_eq!(terminal.exit_code(), Some(0));
    assert_eq!(installed_version(&world), "10.0.0-rc.1");
    world.run_ok("new-name --version");
    run_smoke_test(&world);
    let repeated_update = world.run(&update).assert_success();
    assert!(repeated_update.stderr.contains("is installed already"));

    // The config points at the older release. It has a byte order mark and CRLF line endings.
    world.write(
        "home/.cyborgy/config.toml",
        format!("\u{feff}[release]\r\nurl = '{}'\r\n", dist().display()),
    );
    world.run("cyborgy self update").assert_failure(1, "older than the installed 10.0.0-rc.1");
    install_from(&world, dist().to_str().unwrap(), &[])
        .assert_failure(1, "older than the installed");
    world.run_ok("cyborgy self update --allow-downgrade");
    assert_eq!(installed_version(&world), VERSION);
    assert!(!world.path("home/.local/bin/new-name").is_symlink());

    // An old release is removed only once no process runs it.
    assert_eq!(
        installation_dirs(&world).len(),
        4,
        "the link, the new and the last release, and the one that still runs"
    );
    mcp.process.kill().unwrap();
    mcp.process.wait().unwrap();
    world.run_ok(&update);
    assert_eq!(installation_dirs(&world).len(), 3);
}

#[test]
fn an_update_repairs_an_installation_made_with_a_symlinked_lib_and_a_strict_umask() {
    let world = bare_world();
    std::fs::create_dir(world.path("big")).unwrap();
    world.symlink("home/.local/lib", world.path("big"));
    let install = "umask 077; sh \"$0/install.sh\" --from \"$0\"";
    world.command("sh").args(["-c", install]).arg(dist()).run().assert_success();
    let unreadable_by_others =
        world.run_ok("find ../big ../home/.local/share ../home/.local/bin ! -perm -o=r");
    assert_eq!(unreadable_by_others, "");

    for damage in ["rm ~/.local/bin/cybo", "echo >>~/.local/bin/cyborgy"] {
        world.command("sh").args(["-c", damage]).run().assert_success();
        world.command_line("cyborgy self update --from").arg(dist()).run().assert_success();
        world.run_ok("cybo run-as cyborgy self verify");
    }
    world.run("cyborgy self stage ../big").assert_failure(1, "already holds files");
}

/// Scripts for [`TestRelease::edited`] that damage a signed release, each with the error that an
/// update to the damaged release must report.
const DAMAGE_CASES: [(&str, &str); 8] = [
    ("echo >>$TREE.tar.gz", "but the release says"),
    ("rm SHA256SUMS.minisig", "404 Not Found"),
    (
        "minisign -S -s \"$KEY\" -m SHA256SUMS -t 'cyborgy 9.0.0 other'",
        "was made for a different file",
    ),
    ("minisign -S -s \"$KEY\" -m SHA256SUMS -t 'cyborgy 99.0.0 SHA256SUMS'", "has no release for"),
    ("touch escaped; tar -Pczf $TREE.tar.gz $TREE $TREE/../escaped; index", "leaves its folder"),
    ("ln -s ../.. $TREE/up; tar -czf $TREE.tar.gz $TREE; index", "nor a link within its folder"),
    ("truncate -s 2000000 $TREE.tar.gz; index", ".tar.gz: "),
    ("echo >>$TREE/bin/cyborgy; tar -czf $TREE.tar.gz $TREE; index", "but its signed digest says"),
];

#[test]
fn a_bad_release_changes_nothing() {
    let world = installed_world();
    let dirs_before = installation_dirs(&world);
    let assert_refused = |line: &str, expected_error: &str| {
        world.run(line).assert_failure(1, expected_error);
        assert_eq!(installed_version(&world), VERSION);
        assert_eq!(installation_dirs(&world), dirs_before);
    };

    let good = TestRelease::unsigned(&world, "good", "9.0.0").signed();
    assert_refused(&update_command_with(&good, DownloadBehavior::Truncated), "cannot download");
    let wrong_pin = "0".repeat(64);
    assert_refused(&format!("{} --sha256 {wrong_pin}", update_command(&good)), "but the pin says");

    // A release that an untrusted key signed is refused, even with a pin that matches it.
    let secret_key = create_untrusted_key(&world);
    let untrusted =
        TestRelease { secret_key, ..TestRelease::unsigned(&world, "foreign", "9.0.0") }.signed();
    assert_refused(&update_command(&untrusted), "is not from a trusted key");
    let matching_pin = sha256(&world, &untrusted.tarball());
    assert_refused(
        &format!("{} --sha256 {matching_pin}", update_command(&untrusted)),
        "is not from a trusted key",
    );

    for (index, (damage, expected_error)) in DAMAGE_CASES.into_iter().enumerate() {
        let folder = world.path(format!("releases/{index}"));
        world.command("cp").arg("-a").args([&good.folder, &folder]).run().assert_success();
        let damaged = good.moved_to(folder).edited(damage);
        assert_refused(&update_command(&damaged), expected_error);
    }
    let crashing = TestRelease::unsigned(&world, "crashing", "9.0.0")
        .edited("cp /bin/false $TREE/bin/cyborgy")
        .signed();
    assert_refused(&update_command(&crashing), "does not run here");
    run_smoke_test(&world);

    // The keys in the config replace the built-in key, for the development profile as well.
    let other_public_key = public_key(&world.path("other.pub"));
    world.write("home/.cyborgy/config.toml", format!("release.keys = ['{other_public_key}']"));
    world.run(&update_command(&good)).assert_failure(1, "is not from a trusted key");
    let dev_update = update_command(&good).replace("cyborgy ", "cyborgy-dev ");
    world.run(&dev_update).assert_failure(1, "is not from a trusted key");
    world.run_ok(&update_command(&untrusted));
    assert_eq!(installed_version(&world), "9.0.0");
}

/// Starts the command line `update`, kills it once `should_kill` returns true, and asserts that the
/// installation still runs. Returns the version that is installed afterwards.
fn kill_update_when(world: &World, update: &str, should_kill: impl Fn() -> bool) -> String {
    let mut child = world.command_line(update).stderr(Stdio::null()).spawn().unwrap();
    assert!(eventually(should_kill));
    child.kill().unwrap();
    child.wait().unwrap();
    world.run_ok("cybervisor --version");
    installed_version(world)
}

#[test]
fn a_kill_at_any_moment_leaves_the_old_release_or_the_new() {
    const TIMED_KILLS: u32 = 25;
    const KILL_DELAY_STEP: Duration = Duration::from_millis(15);

    // The first kill comes halfway through the download.
    let world = installed_world();
    let good = TestRelease::unsigned(&world, "good", "9.0.0").signed();
    let stalling_update = update_command_with(&good, DownloadBehavior::Stalled);
    let has_stalled = || good.folder.join("stalled").exists();
    assert_eq!(kill_update_when(&world, &stalling_update, has_stalled), VERSION);

    // The second comes during the trial run of the new binary, the last step before the switch.
    let hanging = TestRelease::unsigned(&world, "hanging", "9.0.0")
        .edited("printf '#!/bin/sh\\ntouch ~/tried; exec sleep 1000' >$TREE/bin/cyborgy")
        .signed();
    let is_in_trial_run = || world.path("home/tried").exists();
    assert_eq!(kill_update_when(&world, &update_command(&hanging), is_in_trial_run), VERSION);
    run_smoke_test(&world);

    // The remaining kills come after increasing delays, so that they hit different steps.
    let update = update_command(&good);
    for step in 0..TIMED_KILLS {
        let after_delay = || {
            std::thread::sleep(KILL_DELAY_STEP * step);
            true
        };
        let version = kill_update_when(&world, &update, after_delay);
        assert!(version == VERSION || version == "9.0.0");
    }

    // An uninterrupted update succeeds, and no draft directory or process is left behind.
    world.run_ok(&update);
    assert_eq!(installed_version(&world), "9.0.0");
    for dir in installation_dirs(&world) {
        assert!(!dir.to_str().unwrap().contains(".draft"));
    }
    assert!(eventually(|| world.processes().is_empty()));
}

#[test]
fn a_build_from_source_has_no_built_in_key_and_needs_a_pin_or_a_configured_key() {
    let world = bare_world();
    let run_source_build =
        |args: &str| world.command(env!("CARGO_BIN_EXE_cyborgy")).args(args.split(' ')).run();
    run_source_build("self verify").assert_failure(1, "was built from source");
    run_source_build("self update")
        .assert_failure(1, "was not installed by `cyborgy self install`");

    // Another program with the name of an entry point blocks the installation.
    let other_program = world.write("home/.local/bin/cybervisor", "the Python one");
    run_source_build("self install").assert_failure(1, "something else is in the way");
    assert_eq!(world.read(&other_program), "the Python one");
    assert!(!world.path("home/.local/lib").exists());
    std::fs::remove_file(other_program).unwrap();

    // The user's own man page does not block it, and must survive until after the uninstall.
    let users_man_page = world.write("home/.local/share/man/man1/cybo.1", "mine");
    let output = run_source_build("self install").assert_success();
    assert!(output.stderr.contains("cybo.1 is not ours"));
    run_smoke_test(&world);

    let good = TestRelease::unsigned(&world, "good", "9.0.0").signed();
    let update = update_command(&good);
    world.run(&update).assert_failure(1, "this build trusts no signing key");
    let wrong_pin = "0".repeat(64);
    world.run(&format!("{update} --sha256 {wrong_pin}")).assert_failure(1, "but the pin says");
    let binary_pin = sha256(&world, &world.path("home/.local/bin/cyborgy"));
    let output = world.command_line(&update).env("CYBORGY_PIN_SHA256", binary_pin).run();
    output.assert_failure(1, "is pinned");

    // A key in the config is enough to verify the release.
    let release_key = public_key(&key_file("pub"));
    world.write("home/.cyborgy/config.toml", format!("release.keys = ['{release_key}']"));
    world.run_ok(&format!("{update} --check"));

    // Without any key, the tarball's SHA-256 is enough.
    world.write("home/.cyborgy/config.toml", "");
    let tarball_pin = sha256(&world, &good.tarball());
    world.run_ok(&format!("{update} --sha256 {tarball_pin}"));
    assert_eq!(installed_version(&world), "9.0.0");

    world.run_ok("cyborgy self uninstall");
    assert_eq!(world.read(users_man_page), "mine");
}

#[test]
fn a_binary_in_the_nix_store_points_the_user_to_nix_commands() {
    let world = bare_world();
    // The script copies the binary to a private `/nix`, and runs it from there.
    let script = "mount -t tmpfs tmpfs /nix; install -D \"$0\" /nix/store/x/bin/cyborgy; \
                  /nix/store/x/bin/cyborgy \"$@\"";
    let run_from_nix_store = |args: &str| {
        let mut unshare = world.command("unshare");
        unshare.args(["--mount", "sh", "-ec", script]).arg(rig::binary());
        unshare.args(args.split(' ')).run()
    };
    std::fs::create_dir_all("/nix").unwrap();
    run_from_nix_store("self update").assert_failure(1, "run `nix profile upgrade cyborgy`");
    run_from_nix_store("mcp install --target codex").assert_failure(1, "nix profile install");
}
