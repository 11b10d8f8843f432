//! Tests how a worker updates itself when its server advertises good and bad releases.
//!
//! A runtime is a binary that the manager runs the worker from: either a release that the manager
//! has installed, or the manager's own binary.

use std::path::{Path, PathBuf};

use rig::{RunExt, Server, World, eventually};
use serde_json::Value;

use crate::fixtures::{self, DownloadBehavior, TestRelease};
use crate::{VERSION, bare_world, key_file, public_key, sha256, tree_name};

/// The prefix of the server's environment variables that describe the advertised release.
const RELEASE_VAR_PREFIX: &str = "CYBORGY_CLI_";

/// The environment variable that makes a debug build's manager kill itself at the named step.
const KILL_AT_VAR: &str = "CYBORGY_TEST_KILL_AT";

/// The directory, relative to a world's root, in which the manager installs releases.
const RUNTIMES_DIR: &str = "home/.local/share/cyborgy/prod/runtimes";

/// Starts a server, and returns it with a world in which a worker for that server can be started.
fn server_and_worker_world() -> (Server, World) {
    World::assert_offline();
    let server = Server::start();
    let mut world = World::with_local_store().with_scripted_claude();
    world.set_env("CYBORGY_API_URL", &server.url);
    world.set_env("CYBORGY_TOKEN", server.create_token("worker --full"));
    (server, world)
}

/// Returns a release of the built binary under this version, signed with the trusted key.
fn signed_release<'a>(release_world: &'a World, version: &'a str) -> TestRelease<'a> {
    TestRelease::unsigned(release_world, version, version).signed()
}

/// Returns a signed release whose binary is a shell script. The script can run the real binary as
/// `$REAL`.
fn script_release<'a>(release_world: &'a World, version: &'a str, script: &str) -> TestRelease<'a> {
    let contents = format!("#!/bin/sh\nREAL='{}'\n{script}\n", rig::binary().display());
    let program = release_world.write("program", contents);
    TestRelease::unsigned(release_world, version, version)
        .edited(&format!("cat '{}' >$TREE/bin/cyborgy", program.display()))
        .signed()
}

/// Serves `release` over HTTP, and restarts the server so that it advertises the release.
/// `overrides` replaces some of the variables that describe it, named without their prefix.
fn advertise(server: &mut Server, release: &TestRelease<'_>, overrides: &[(&str, &str)]) {
    let base_url = fixtures::serve(&release.folder, DownloadBehavior::Complete);
    let tarball = release.tarball();
    let variables = [
        ("LATEST_VERSION", release.version),
        ("ARTIFACT_URL", &format!("{base_url}/{}", tarball.file_name().unwrap().display())),
        ("ARTIFACT_SHA256", &sha256(release.world, &tarball)),
        ("ARTIFACT_INDEX_URL", &format!("{base_url}/SHA256SUMS")),
        ("ARTIFACT_FILENAME", ""),
    ];
    for (name, value) in variables.iter().chain(overrides) {
        server.world.set_env(&format!("{RELEASE_VAR_PREFIX}{name}"), value);
    }
    server.kill();
    server.restart();
}

/// Restarts the server so that it advertises no release.
fn withdraw_release(server: &mut Server) {
    for name in [
        "LATEST_VERSION",
        "ARTIFACT_URL",
        "ARTIFACT_SHA256",
        "ARTIFACT_INDEX_URL",
        "ARTIFACT_FILENAME",
    ] {
        server.world.unset_env(&format!("{RELEASE_VAR_PREFIX}{name}"));
    }
    server.kill();
    server.restart_with("--withdraw-release");
}

/// Starts a file server that has no release, and returns the URL of the index that it lacks.
fn missing_index_url(release_world: &World) -> String {
    let base_url = fixtures::serve(&release_world.path("tmp"), DownloadBehavior::Complete);
    format!("{base_url}/SHA256SUMS")
}

/// Returns the output of `cyborgy worker status --json`, whatever its exit code is.
fn worker_status(world: &World) -> Value {
    let output = world.command_line("cyborgy worker status --json").run();
    serde_json::from_str(&output.stdout).unwrap()
}

/// Waits until `condition` is true for the worker's status, and then returns the status.
#[track_caller]
fn wait_for_status(world: &World, condition: impl Fn(&Value) -> bool) -> Value {
    assert!(
        eventually(|| condition(&worker_status(world))),
        "{:#}\n{}",
        worker_status(world),
        world.run_ok("cyborgy worker logs")
    );
    worker_status(world)
}

/// Waits until the first runtime in the quarantine has a reason that contains `expected_reason`.
#[track_caller]
fn wait_for_quarantine(world: &World, expected_reason: &str) {
    wait_for_status(world, |status| {
        let reason = status["quarantine"][0]["reason"].as_str();
        reason.is_some_and(|reason| reason.contains(expected_reason))
    });
}

/// Waits until the worker runs `version` with no update pending, and checks that turns run on that
/// runtime. Returns the path of the runtime's binary.
#[track_caller]
fn wait_for_version(world: &World, version: &str) -> String {
    let status = wait_for_status(world, |status| {
        let running = &status["running"];
        running["version"] == version && running["reason"] == "it is the wanted one"
    });
    let program = status["running"]["program"].as_str().unwrap().to_owned();
    assert_eq!(program_of_next_turn(world), program);
    program
}

/// Runs a turn, and returns the path of the binary that started its agent.
fn program_of_next_turn(world: &World) -> String {
    world.run_ok("cyborgy sessions start --agent claude --wait RUNTIME")
}

/// Waits until exactly these versions are installed.
#[track_caller]
fn wait_for_installed_versions(world: &World, versions: &[&str]) {
    assert!(
        eventually(|| installed_versions(world) == versions),
        "{:?}",
        installed_versions(world)
    );
}

/// Returns the versions of the releases that the worker's manager has installed, sorted.
fn installed_versions(world: &World) -> Vec<String> {
    let status = worker_status(world);
    let worker_id = status["id"].as_str().unwrap();
    let Ok(entries) = world.path(RUNTIMES_DIR).join(worker_id).read_dir() else {
        return Vec::new();
    };

    let mut versions = Vec::new();
    for entry in entries {
        // Each directory is named VERSION-DIGEST.
        let dir_name = entry.unwrap().file_name().into_string().unwrap();
        let version = dir_name.split('-').next().unwrap();
        versions.push(version.to_owned());
    }
    versions.sort();
    versions
}

/// Returns the path of the debug build. In this suite, [`rig::binary`] is the release build.
fn debug_binary() -> PathBuf {
    std::env::var_os("CARGO_BIN_EXE_cyborgy").unwrap().into()
}

#[test]
fn an_upgrade_finishes_the_running_turn_on_the_old_runtime_and_the_next_on_the_new() {
    let release_world = bare_world();
    let (mut server, world) = server_and_worker_world();
    let old = signed_release(&release_world, "7.0.0");
    let new = signed_release(&release_world, "7.1.0");
    let newest = signed_release(&release_world, "7.2.0");

    advertise(&mut server, &old, &[]);
    let worker = world.start_worker("");
    let old_program = wait_for_version(&world, "7.0.0");
    assert!(Path::new(&old_program).starts_with(world.path(RUNTIMES_DIR)));

    // Advertise an upgrade while one turn is running and another is queued behind it.
    let id = world.run_ok("cyborgy sessions start --agent claude SLOW_RUNTIME");
    world.wait_for_session(&id, |session| session["conversation"].is_object());
    world.run_ok(&format!("cyborgy sessions send {id} RUNTIME"));
    advertise(&mut server, &new, &[]);

    // The first drain in the log was the switch from the manager's own binary to 7.0.0.
    let drain_count = || world.run_ok("cyborgy worker logs").matches("finish its turns").count();
    assert!(eventually(|| drain_count() == 2));
    let draining_status = worker_status(&world);
    assert_eq!(draining_status["running"]["version"], "7.0.0");
    assert_eq!(draining_status["wanted"]["version"], "7.1.0");

    // This file lets the running turn finish.
    world.write("home/more", "");
    let new_program = wait_for_version(&world, "7.1.0");
    let text = world.event_values(&id, "text", "/text").concat();
    assert_eq!(text, format!("On {old_program}{new_program}"));
    assert_eq!(world.event_values(&id, "turn_ended", "/outcome/status"), ["completed"; 2]);
    assert_eq!(worker_status(&world)["pid"], worker.pid);
    assert_eq!(world.json_column("cyborgy worker list", "version"), ["7.1.0"]);

    // The server pins the tarball of another architecture, at a URL that does not end in its name.
    let foreign_tarball = "cyborgy-7.2.0-riscv64-unknown-linux-musl.tar.gz";
    let newest = newest.edited(&format!(
        "echo >{foreign_tarball}; \
         sha256sum *.tar.gz >SHA256SUMS; \
         minisign -S -s \"$KEY\" -m SHA256SUMS -t \"cyborgy $VERSION SHA256SUMS\""
    ));
    let pin = sha256(&release_world, &newest.folder.join(foreign_tarball));
    let overrides = [
        ("ARTIFACT_URL", "http://127.0.0.1/42?SECRET"),
        ("ARTIFACT_FILENAME", foreign_tarball),
        ("ARTIFACT_SHA256", &pin),
    ];
    advertise(&mut server, &newest, &overrides);
    let newest_program = wait_for_version(&world, "7.2.0");
    let manifest = world.read(newest_program.replace("bin/cyborgy", "manifest.json"));
    assert!(manifest.contains(&pin) && !manifest.contains("http"), "{manifest}");
    wait_for_installed_versions(&world, &["7.1.0", "7.2.0"]);

    // Without a release, the worker returns to the manager's own binary.
    withdraw_release(&mut server);
    assert_eq!(wait_for_version(&world, VERSION), rig::binary().to_str().unwrap());
    wait_for_installed_versions(&world, &[]);

    // It still refuses a release that is older than one that it has run.
    advertise(&mut server, &new, &[]);
    wait_for_status(&world, |status| {
        status["wanted"]["reason"] == "the advertised 7.1.0 is refused, as it is older than 7.2.0"
    });
}

#[test]
fn a_bad_release_leaves_the_old_runtime_serving() {
    let release_world = bare_world();
    let (mut server, world) = server_and_worker_world();
    advertise(&mut server, &signed_release(&release_world, "7.0.0"), &[]);
    let _worker = world.start_worker("");
    let program = wait_for_version(&world, "7.0.0");
    let worker_pid = worker_status(&world)["running"]["pid"].take();

    let older = signed_release(&release_world, "6.0.0");
    advertise(&mut server, &older, &[]);
    wait_for_status(&world, |status| {
        let reason = status["wanted"]["reason"].as_str().unwrap();
        reason.contains("6.0.0 is refused, as it is older than 7.0.0")
    });

    let mut assert_rejected =
        |release: &TestRelease<'_>, overrides: &[(&str, &str)], reason: &str| {
            advertise(&mut server, release, overrides);
            wait_for_quarantine(&world, reason);
            assert!(world.run_ok("cyborgy worker status").contains(reason));
            assert_eq!(program_of_next_turn(&world), program);
        };

    // The server passes off the older release as a newer one.
    let false_name = format!("{}.tar.gz", tree_name("8.0.0"));
    let overrides = [("LATEST_VERSION", "8.0.0"), ("ARTIFACT_FILENAME", &false_name)];
    assert_rejected(&older, &overrides, "signed for version 6.0.0");

    let newer = signed_release(&release_world, "7.1.0");
    let wrong_pin = "0".repeat(64);
    assert_rejected(&newer, &[("ARTIFACT_SHA256", &wrong_pin)], "but the server's pin says");

    let original_pin = sha256(&release_world, &newer.tarball());
    let tampered = newer.edited("echo >>$TREE.tar.gz");
    assert_rejected(&tampered, &[("ARTIFACT_SHA256", &original_pin)], "but the release says");

    let without_signature = tampered.edited("index; rm SHA256SUMS.minisig");
    assert_rejected(&without_signature, &[], "404");

    let forged = TestRelease {
        secret_key: fixtures::create_untrusted_key(&release_world),
        ..TestRelease::unsigned(&release_world, "forged", "7.2.0")
    };
    assert_rejected(&forged.signed(), &[], "is not from a trusted key");

    let unhealthy = script_release(&release_world, "7.3.0", "echo 'error: no libc' >&2; exit 3");
    assert_rejected(&unhealthy, &[], "health check: it exited with code 3: error: no libc");
    assert_eq!(
        worker_status(&world)["running"]["pid"],
        worker_pid,
        "so far, the worker was not even disturbed"
    );

    // The next two releases pass the health check, in which `$4` is `check`, and fail only after
    // the old worker has made way for them.
    let crash_at_start = r#"[ "$4" = check ] || { /bin/sleep 987 & kill -SEGV $$; }"#;
    let crashing = script_release(&release_world, "7.4.0", crash_at_start);
    assert_rejected(&crashing, &[], "it did not register: signal: 11");

    let crash_after_a_second = concat!(
        "PATH=$PATH:/usr/bin; ",
        r#"[ "$4" = check ] && exit; "#,
        r#"exec timeout --foreground --signal KILL 1 "$REAL" "$@""#,
    );
    let crash_looping = script_release(&release_world, "7.5.0", crash_after_a_second);
    assert_rejected(&crash_looping, &[], "it keeps crashing");

    advertise(&mut server, &signed_release(&release_world, "7.6.0"), &[]);
    wait_for_version(&world, "7.6.0");
    wait_for_installed_versions(&world, &["7.0.0", "7.6.0"]);
}

#[test]
fn a_manager_killed_at_any_step_leaves_a_working_runtime_and_the_next_one_finishes_the_update() {
    let release_world = bare_world();
    let oldest = signed_release(&release_world, "6.0.0");
    let old = signed_release(&release_world, "7.0.0");
    let new = signed_release(&release_world, "7.1.0");

    // Each case is a step of the update, and the release that is active after a kill at that step.
    for (step, active_release) in [
        ("unpacked", &old),
        ("installed", &old),
        ("checked", &old),
        ("draining", &old),
        ("worker_exited", &old),
        ("started", &old),
        ("registered", &old),
        ("switched", &new),
        ("collecting", &new),
    ] {
        // Run two releases first, so that the update has an outdated runtime to remove.
        let (mut server, world) = server_and_worker_world();
        let worker = world.start_worker("");
        for release in [&oldest, &old] {
            advertise(&mut server, release, &[]);
            wait_for_version(&world, release.version);
        }
        drop(worker);

        advertise(&mut server, &new, &[]);
        // Only a debug build can be killed at a step, and a debug build has no key built in.
        let config = format!("release.keys = ['{}']", public_key(&key_file("pub")));
        world.write("home/.cyborgy/config.toml", config);
        let mut manager = world.command(debug_binary());
        manager.args(["worker", "start", "--foreground"]).env(KILL_AT_VAR, step);
        let output = manager.run();
        assert_eq!(output.status.code(), None, "{step}: {output}");
        assert!(eventually(|| world.processes().is_empty()), "{step}: {:?}", world.processes());

        // Make the download fail, so that the worker has to run from what was left on disk.
        let index_url = missing_index_url(&release_world);
        advertise(&mut server, active_release, &[("ARTIFACT_INDEX_URL", &index_url)]);
        let _worker = world.start_worker("");
        wait_for_version(&world, active_release.version);

        advertise(&mut server, &new, &[]);
        wait_for_version(&world, "7.1.0");
        wait_for_installed_versions(&world, &["7.0.0", "7.1.0"]);
    }
}

#[test]
fn the_released_binary_has_no_kill_switch() {
    let has_kill_switch = |binary: PathBuf| {
        let bytes = std::fs::read(binary).unwrap();
        String::from_utf8_lossy(&bytes).contains(KILL_AT_VAR)
    };
    assert!(has_kill_switch(debug_binary()));
    assert!(!has_kill_switch(rig::binary()));
}

#[test]
fn a_tampered_runtime_a_pin_or_no_trusted_key_makes_the_manager_use_its_own_binary() {
    let release_world = bare_world();
    let (mut server, mut world) = server_and_worker_world();
    advertise(&mut server, &TestRelease::unsigned(&release_world, "good", "7.0.0").signed(), &[]);
    let worker = world.start_worker("");
    let program = wait_for_version(&world, "7.0.0");

    // Replace the installed binary, and kill the worker. The manager verifies a runtime before each
    // launch, so it notices.
    std::fs::remove_file(&program).unwrap();
    world.command("/usr/bin/install").args(["/bin/true", &program]).run().assert_success();
    let worker_pid = worker_status(&world)["running"]["pid"].as_u64().unwrap();
    world.signal("KILL", worker_pid);
    wait_for_quarantine(&world, "but its manifest says");
    assert_eq!(program_of_next_turn(&world), rig::binary().to_str().unwrap());

    // A restart clears the quarantine, and the release is installed again.
    world.run_ok("cyborgy worker restart");
    assert_eq!(wait_for_version(&world, "7.0.0"), program);
    drop(worker);

    let assert_uses_own_binary = |world: &World, reason: &str| {
        let _worker = world.start_worker("");
        assert_eq!(worker_status(world)["wanted"]["reason"], reason);
        assert_eq!(program_of_next_turn(world), rig::binary().to_str().unwrap());
    };
    world.set_env("CYBORGY_PIN_SHA256", sha256(&release_world, &rig::binary()));
    assert_uses_own_binary(&world, "CYBORGY_PIN_SHA256 is set");

    world.unset_env("CYBORGY_PIN_SHA256");
    world.write("home/.cyborgy/config.toml", "release.keys = []");
    assert_uses_own_binary(&world, "this machine trusts no signing key");
}

#[test]
fn a_turn_that_waits_for_approval_delays_the_upgrade_but_not_other_sessions() {
    let release_world = bare_world();
    let (mut server, world) = server_and_worker_world();
    let release = TestRelease::unsigned(&release_world, "good", "7.0.0").signed();
    // A worker takes new turns again once it has been draining for longer than a lease.
    world.write("home/.cyborgy/config.toml", "[worker]\nlease_seconds = 10");
    let _worker = world.start_worker("");
    let id = world.run_ok("cyborgy sessions start --agent claude ASK");
    world.wait_for_session(&id, |session| session["status"] == "waiting");

    advertise(&mut server, &release, &[]);
    assert!(eventually(|| world.run_ok("cyborgy worker logs").contains("finish its turns")));
    assert_eq!(program_of_next_turn(&world), rig::binary().to_str().unwrap());

    world.run_ok(&format!("cyborgy sessions approve {id}"));
    wait_for_version(&world, "7.0.0");
    assert_eq!(world.event_values(&id, "text", "/text"), ["It was allowed."]);
}

#[test]
fn a_warm_agent_does_not_delay_an_update_and_its_conversation_goes_on() {
    let (mut server, world) = server_and_worker_world();
    world.write("home/.cyborgy/config.toml", "[worker]\nwarm_seconds = 86400");
    let _worker = world.start_worker("");
    let id = world.run_ok("cyborgy sessions start --agent claude SERVE");
    let agent_pid = world.event_values(&id, "text", "/text").concat();
    let agent_dir = Path::new("/proc").join(agent_pid);
    assert!(agent_dir.exists());

    let release_world = bare_world();
    advertise(&mut server, &signed_release(&release_world, "9.0.0"), &[]);
    let program = wait_for_version(&world, "9.0.0");
    assert!(!agent_dir.exists());
    assert_eq!(world.run_ok(&format!("cyborgy sessions send {id} --wait RUNTIME")), program);
    assert!(world.event_values(&id, "rollover", "/reason").is_empty());
}
