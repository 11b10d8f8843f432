//! A worker whose server advertises releases, good and bad.

use std::path::PathBuf;

use rig::{Run, Server, World, eventually};
use serde_json::Value;

use crate::fixtures::{self, Delivery, Release};
use crate::{VERSION, bare_world, key_file, public_key, sha256};

const PREFIX: &str = "CYBORGY_CLI_";
const KILL_SWITCH: &str = "CYBORGY_TEST_KILL_AT";

fn fleet() -> (Server, World) {
    World::assert_offline();
    let (server, mut world) = (Server::start(), World::embedded().with_scripted_claude());
    world.set("CYBORGY_API_URL", &server.url);
    world.set("CYBORGY_TOKEN", server.token("worker --full"));
    (server, world)
}

/// Starts the server again with this release, of which `changes` replace some variables.
fn advertise(server: &mut Server, release: &Release<'_>, changes: &[(&str, &str)]) {
    let (host, tarball) = (fixtures::serve(&release.folder, Delivery::Whole), release.tarball());
    let variables = [
        ("LATEST_VERSION", release.version),
        ("ARTIFACT_URL", &format!("{host}/{}", tarball.file_name().unwrap().display())),
        ("ARTIFACT_SHA256", &sha256(release.world, &tarball)),
        ("ARTIFACT_INDEX_URL", &format!("{host}/SHA256SUMS")),
        ("ARTIFACT_FILENAME", ""),
    ];
    variables
        .iter()
        .chain(changes)
        .for_each(|(name, value)| server.world.set(&format!("{PREFIX}{name}"), value));
    server.kill();
    server.restart();
}

fn withdraw(server: &mut Server) {
    for name in [
        "LATEST_VERSION",
        "ARTIFACT_URL",
        "ARTIFACT_SHA256",
        "ARTIFACT_INDEX_URL",
        "ARTIFACT_FILENAME",
    ] {
        server.world.unset(&format!("{PREFIX}{name}"));
    }
    server.kill();
    server.restart_with("--withdraw-release");
}

/// A release whose program is a script, with the real one at hand as `$REAL`.
fn scripted<'a>(shop: &'a World, version: &'a str, script: &str) -> Release<'a> {
    let program =
        shop.write("program", format!("#!/bin/sh\nREAL='{}'\n{script}\n", rig::binary().display()));
    Release::draft(shop, version, version)
        .edited(&format!("cat '{}' >$TREE/bin/cyborgy", program.display()))
        .signed()
}

fn status(world: &World) -> Value {
    serde_json::from_str(&world.line("cyborgy worker status --json").run().stdout).unwrap()
}

#[track_caller]
fn status_once(world: &World, holds: impl Fn(&Value) -> bool) -> Value {
    assert!(
        eventually(|| holds(&status(world))),
        "{:#}\n{}",
        status(world),
        world.ok("cyborgy worker logs")
    );
    status(world)
}

/// Answers the program that then serves.
#[track_caller]
fn settles_on(world: &World, version: &str) -> String {
    let is_settled = |status: &Value| {
        status["running"]["version"] == version
            && status["running"]["reason"] == "it is the wanted one"
    };
    let program = status_once(world, is_settled)["running"]["program"].as_str().unwrap().to_owned();
    assert_eq!(serving(world), program);
    program
}

/// The program of the worker that runs a turn.
fn serving(world: &World) -> String {
    world.ok("cyborgy sessions start --agent claude --wait RUNTIME")
}

#[track_caller]
fn keeps_only(world: &World, versions: &[&str]) {
    assert!(eventually(|| runtimes(world) == versions), "{:?}", runtimes(world));
}

fn runtimes(world: &World) -> Vec<String> {
    let folder = world
        .path("home/.local/share/cyborgy/prod/runtimes")
        .join(status(world)["id"].as_str().unwrap());
    let names = folder
        .read_dir()
        .into_iter()
        .flatten()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut versions: Vec<_> =
        names.map(|name| name.split('-').next().unwrap().to_owned()).collect();
    versions.sort();
    versions
}

#[test]
fn an_upgrade_finishes_the_running_turn_on_the_old_runtime_and_the_next_on_the_new() {
    let (shop, (mut server, world)) = (bare_world(), fleet());
    let [old, new, newest] =
        ["7.0.0", "7.1.0", "7.2.0"].map(|version| Release::draft(&shop, version, version).signed());
    advertise(&mut server, &old, &[]);
    let worker = world.worker("");
    let old_program = settles_on(&world, "7.0.0");
    assert!(
        PathBuf::from(&old_program)
            .starts_with(world.path("home/.local/share/cyborgy/prod/runtimes"))
    );

    let id = world.ok("cyborgy sessions start --agent claude SLOW_RUNTIME");
    world.session_once(&id, |session| session["conversation"].is_object());
    world.ok(&format!("cyborgy sessions send {id} RUNTIME"));
    advertise(&mut server, &new, &[]);
    assert!(
        eventually(|| world.ok("cyborgy worker logs").matches("finish its turns").count() == 2)
    );
    let draining = status(&world);
    assert_eq!(
        [&draining["running"]["version"], &draining["wanted"]["version"]],
        ["7.0.0", "7.1.0"]
    );
    world.write("home/more", "");
    let new_program = settles_on(&world, "7.1.0");
    assert_eq!(
        world.of_events(&id, "text", "/text").concat(),
        format!("On {old_program}{new_program}")
    );
    assert_eq!(world.of_events(&id, "turn_ended", "/outcome/status"), ["completed"; 2]);
    assert_eq!(
        (&status(&world)["pid"], world.column("cyborgy worker list", "version")),
        (&worker.pid.into(), vec!["7.1.0".to_owned()])
    );

    // The pin is another architecture's, and its address does not name it.
    let other = "cyborgy-7.2.0-riscv64-unknown-linux-musl.tar.gz";
    let newest = newest.edited(&format!(
        r#"echo >{other}; sha256sum *.tar.gz >SHA256SUMS; minisign -S -s "$KEY" -m SHA256SUMS -t "cyborgy $VERSION SHA256SUMS""#
    ));
    let pin = sha256(&shop, &newest.folder.join(other));
    advertise(
        &mut server,
        &newest,
        &[
            ("ARTIFACT_URL", "http://127.0.0.1/42?SECRET"),
            ("ARTIFACT_FILENAME", other),
            ("ARTIFACT_SHA256", &pin),
        ],
    );
    let manifest = world.read(settles_on(&world, "7.2.0").replace("bin/cyborgy", "manifest.json"));
    assert!(manifest.contains(&pin) && !manifest.contains("http"), "{manifest}");
    keeps_only(&world, &["7.1.0", "7.2.0"]);

    withdraw(&mut server);
    assert_eq!(settles_on(&world, VERSION), rig::binary().to_str().unwrap());
    keeps_only(&world, &[]);
    advertise(&mut server, &new, &[]);
    status_once(&world, |status| {
        status["wanted"]["reason"] == "the advertised 7.1.0 is refused, as it is older than 7.2.0"
    });
}

#[test]
fn a_bad_release_leaves_the_old_runtime_serving() {
    let (shop, (mut server, world)) = (bare_world(), fleet());
    let good = |version| Release::draft(&shop, version, version).signed();
    advertise(&mut server, &good("7.0.0"), &[]);
    let _worker = world.worker("");
    let (program, pid) = (settles_on(&world, "7.0.0"), status(&world)["running"]["pid"].take());

    let older = good("6.0.0");
    advertise(&mut server, &older, &[]);
    status_once(&world, |status| {
        status["wanted"]["reason"]
            .as_str()
            .unwrap()
            .contains("6.0.0 is refused, as it is older than 7.0.0")
    });

    let mut refuses = |release: &Release<'_>, changes: &[(&str, &str)], reason: &str| {
        advertise(&mut server, release, changes);
        status_once(&world, |status| {
            status["quarantine"][0]["reason"].as_str().is_some_and(|given| given.contains(reason))
        });
        assert!(world.ok("cyborgy worker status").contains(reason));
        assert_eq!(serving(&world), program);
    };
    let disguise = format!("{}.tar.gz", crate::tree_name("8.0.0"));
    refuses(
        &older,
        &[("LATEST_VERSION", "8.0.0"), ("ARTIFACT_FILENAME", &disguise)],
        "signed for version 6.0.0",
    );
    let next = good("7.1.0");
    refuses(&next, &[("ARTIFACT_SHA256", &"0".repeat(64))], "but the server's pin says");
    let pin = sha256(&shop, &next.tarball());
    let next = next.edited("echo >>$TREE.tar.gz");
    refuses(&next, &[("ARTIFACT_SHA256", &pin)], "but the release says");
    refuses(&next.edited("index; rm SHA256SUMS.minisig"), &[], "404");
    let forged = Release {
        secret_key: fixtures::other_key(&shop),
        ..Release::draft(&shop, "forged", "7.2.0")
    };
    refuses(&forged.signed(), &[], "is not from a trusted key");
    refuses(
        &scripted(&shop, "7.3.0", "echo 'error: no libc' >&2; exit 3"),
        &[],
        "health check: it exited with code 3: error: no libc",
    );
    assert_eq!(status(&world)["running"]["pid"], pid, "so far, the worker was not even disturbed");

    refuses(
        &scripted(&shop, "7.4.0", r#"[ "$4" = check ] || { /bin/sleep 987 & kill -SEGV $$; }"#),
        &[],
        "it did not register: signal: 11",
    );
    let relapses =
        r#"[ "$4" = check ] && exit; exec timeout --foreground --signal KILL 1 "$REAL" "$@""#;
    refuses(
        &scripted(&shop, "7.5.0", &format!("PATH=$PATH:/usr/bin; {relapses}")),
        &[],
        "it keeps crashing",
    );
    advertise(&mut server, &good("7.6.0"), &[]);
    settles_on(&world, "7.6.0");
    keeps_only(&world, &["7.0.0", "7.6.0"]);
}

#[test]
fn a_manager_that_is_killed_at_any_step_leaves_a_whole_runtime_and_the_next_carries_on() {
    let shop = bare_world();
    let [first, old, new] =
        ["6.0.0", "7.0.0", "7.1.0"].map(|version| Release::draft(&shop, version, version).signed());
    for (step, active) in [
        ("unpacked", "7.0.0"),
        ("installed", "7.0.0"),
        ("checked", "7.0.0"),
        ("draining", "7.0.0"),
        ("drained", "7.0.0"),
        ("started", "7.0.0"),
        ("registered", "7.0.0"),
        ("switched", "7.1.0"),
        ("collecting", "7.1.0"),
    ] {
        let (mut server, world) = fleet();
        let worker = world.worker("");
        for release in [&first, &old] {
            advertise(&mut server, release, &[]);
            settles_on(&world, release.version);
        }
        drop(worker);
        advertise(&mut server, &new, &[]);
        // Only a debug build can be killed at a step, and it has no key built in.
        let config = format!("release.keys = ['{}']", public_key(&key_file("pub")));
        world.write("home/.cyborgy/config.toml", config);
        let mut manager = world.command(std::env::var_os("CARGO_BIN_EXE_cyborgy").unwrap());
        let killed = manager.args(["worker", "start", "--foreground"]).env(KILL_SWITCH, step).run();
        assert_eq!(killed.status.code(), None, "{step}: {killed}");
        assert!(eventually(|| world.processes().is_empty()), "{step}: {:?}", world.processes());

        // With the release out of reach, it is what was left that serves.
        advertise(
            &mut server,
            if active == old.version { &old } else { &new },
            &[("ARTIFACT_INDEX_URL", &server_of_nothing(&shop))],
        );
        let _worker = world.worker("");
        settles_on(&world, active);
        advertise(&mut server, &new, &[]);
        settles_on(&world, "7.1.0");
        keeps_only(&world, &["7.0.0", "7.1.0"]);
    }
}

#[test]
fn the_released_binary_has_no_kill_switch() {
    let has_switch = |binary: PathBuf| {
        String::from_utf8_lossy(&std::fs::read(binary).unwrap()).contains(KILL_SWITCH)
    };
    assert!(has_switch(std::env::var_os("CARGO_BIN_EXE_cyborgy").unwrap().into()));
    assert!(!has_switch(rig::binary()));
}

fn server_of_nothing(shop: &World) -> String {
    format!("{}/SHA256SUMS", fixtures::serve(&shop.path("tmp"), Delivery::Whole))
}

#[test]
fn a_runtime_is_checked_before_each_launch_and_a_pin_or_no_key_means_our_own_binary() {
    let (shop, (mut server, mut world)) = (bare_world(), fleet());
    advertise(&mut server, &Release::draft(&shop, "good", "7.0.0").signed(), &[]);
    let worker = world.worker("");
    let program = settles_on(&world, "7.0.0");
    std::fs::remove_file(&program).unwrap();
    world.command("/usr/bin/install").args(["/bin/true", &program]).run().succeeded();
    world.signal("KILL", status(&world)["running"]["pid"].as_u64().unwrap());
    status_once(&world, |status| {
        status["quarantine"][0]["reason"]
            .as_str()
            .is_some_and(|reason| reason.contains("but its manifest says"))
    });
    assert_eq!(serving(&world), rig::binary().to_str().unwrap());
    world.ok("cyborgy worker restart");
    assert_eq!(settles_on(&world, "7.0.0"), program);
    drop(worker);

    let wants_own = |world: &World, reason: &str| {
        let _worker = world.worker("");
        assert_eq!(
            (&status(world)["wanted"]["reason"], serving(world)),
            (&reason.into(), rig::binary().to_str().unwrap().to_owned())
        );
    };
    world.set("CYBORGY_PIN_SHA256", sha256(&shop, &rig::binary()));
    wants_own(&world, "CYBORGY_PIN_SHA256 is set");
    world.unset("CYBORGY_PIN_SHA256");
    world.write("home/.cyborgy/config.toml", "release.keys = []");
    wants_own(&world, "this machine trusts no signing key");
}

#[test]
fn a_turn_that_waits_for_its_user_holds_up_the_upgrade_but_not_other_sessions() {
    let (shop, (mut server, world)) = (bare_world(), fleet());
    let release = Release::draft(&shop, "good", "7.0.0").signed();
    world.write("home/.cyborgy/config.toml", "[worker]\nlease_seconds = 10");
    let _worker = world.worker("");
    let id = world.ok("cyborgy sessions start --agent claude ASK");
    world.session_once(&id, |session| session["status"] == "waiting");
    advertise(&mut server, &release, &[]);
    assert!(eventually(|| world.ok("cyborgy worker logs").contains("finish its turns")));
    assert_eq!(serving(&world), rig::binary().to_str().unwrap());
    world.ok(&format!("cyborgy sessions approve {id}"));
    settles_on(&world, "7.0.0");
    assert_eq!(world.of_events(&id, "text", "/text"), ["It was allowed."]);
}
