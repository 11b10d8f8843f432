//! `self update`: whatever goes wrong, the old install keeps working.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use rig::{Run, World, eventually};

use crate::fixtures::{Delivery, Release, other_key, serve};
use crate::{
    VERSION, bare_world, dist, do_the_main_job, installed_world, key_file, public_key, sha256,
};

/// The version that the installed binary proves to be.
fn installed(world: &World) -> String {
    world.json("cyborgy self verify")["version"].as_str().unwrap().to_owned()
}

fn entries(world: &World) -> Vec<PathBuf> {
    world
        .path("home/.local/lib/cyborgy")
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|entry| entry.is_dir())
        .collect()
}

fn update(release: &Release<'_>, delivery: Delivery) -> String {
    format!("cyborgy self update --from {}", serve(&release.folder, delivery))
}

#[test]
fn an_update_switches_and_goes_back_only_when_asked() {
    let world = installed_world();
    let newer = Release::draft(&world, "newer", "10.0.0-rc.1")
        .edited("ln -s cyborgy $TREE/bin/new-name")
        .signed();
    let line = update(&newer, Delivery::Whole);
    assert_eq!(
        world.ok(&format!("{line} --check")),
        format!("installed  {VERSION}\noffered    10.0.0-rc.1")
    );
    let mut server = world.mcp();
    let mut terminal = world.terminal(&line);
    terminal.after("Downloading", "");
    assert_eq!((terminal.exit_code(), &*installed(&world)), (Some(0), "10.0.0-rc.1"));
    world.ok("new-name --version");
    do_the_main_job(&world);
    assert!(world.run(&line).succeeded().stderr.contains("is installed already"));

    world.write(
        "home/.cyborgy/config.toml",
        format!("\u{feff}[release]\r\nurl = '{}'\r\n", dist().display()),
    );
    world.run("cyborgy self update").failed(1, "older than the installed 10.0.0-rc.1");
    crate::install_from(&world, dist().to_str().unwrap(), &[])
        .failed(1, "older than the installed");
    world.ok("cyborgy self update --allow-downgrade");
    assert!(installed(&world) == VERSION && !world.path("home/.local/bin/new-name").is_symlink());

    assert_eq!(
        entries(&world).len(),
        4,
        "the link, the new and the last release, and the one that still runs"
    );
    server.process.kill().and_then(|()| server.process.wait()).unwrap();
    world.ok(&line);
    assert_eq!(entries(&world).len(), 3);
}

#[test]
fn an_update_mends_an_install_also_under_a_linked_lib_and_a_strict_umask() {
    let world = bare_world();
    std::fs::create_dir(world.path("big")).unwrap();
    world.link("home/.local/lib", world.path("big"));
    world
        .command("sh")
        .args(["-c", "umask 077; sh \"$0/install.sh\" --from \"$0\""])
        .arg(dist())
        .run()
        .succeeded();
    assert_eq!(world.ok("find ../big ../home/.local/share ../home/.local/bin ! -perm -o=r"), "");
    for damage in ["rm ~/.local/bin/cybo", "echo >>~/.local/bin/cyborgy"] {
        world.command("sh").args(["-c", damage]).run().succeeded();
        world.line("cyborgy self update --from").arg(dist()).run().succeeded();
        world.ok("cybo run-as cyborgy self verify");
    }
    world.run("cyborgy self stage ../big").failed(1, "already holds files");
}

#[test]
fn a_bad_release_changes_nothing() {
    let world = installed_world();
    let before = entries(&world);
    let refused = |line: &str, message: &str| {
        world.run(line).failed(1, message);
        assert_eq!((&*installed(&world), &entries(&world)), (VERSION, &before));
    };
    let good = Release::draft(&world, "good", "9.0.0").signed();
    refused(&update(&good, Delivery::Cut), "cannot download");
    refused(
        &format!("{} --sha256 {}", update(&good, Delivery::Whole), "0".repeat(64)),
        "but the pin says",
    );
    let foreign =
        Release { secret_key: other_key(&world), ..Release::draft(&world, "foreign", "9.0.0") }
            .signed();
    refused(&update(&foreign, Delivery::Whole), "is not from a trusted key");
    refused(
        &format!(
            "{} --sha256 {}",
            update(&foreign, Delivery::Whole),
            sha256(&world, &foreign.tarball())
        ),
        "is not from a trusted key",
    );

    for (number, (damage, message)) in [
        ("echo >>$TREE.tar.gz", "but the release says"),
        ("rm SHA256SUMS.minisig", "404 Not Found"),
        (
            "minisign -S -s \"$KEY\" -m SHA256SUMS -t 'cyborgy 9.0.0 other'",
            "was made for something else",
        ),
        (
            "minisign -S -s \"$KEY\" -m SHA256SUMS -t 'cyborgy 99.0.0 SHA256SUMS'",
            "has no release for",
        ),
        (
            "touch escaped; tar -Pczf $TREE.tar.gz $TREE $TREE/../escaped; index",
            "leaves its folder",
        ),
        (
            "ln -s ../.. $TREE/up; tar -czf $TREE.tar.gz $TREE; index",
            "nor a link within its folder",
        ),
        ("truncate -s 2000000 $TREE.tar.gz; index", ".tar.gz: "),
        (
            "echo >>$TREE/bin/cyborgy; tar -czf $TREE.tar.gz $TREE; index",
            "but its signed digest says",
        ),
    ]
    .into_iter()
    .enumerate()
    {
        let folder = world.path(format!("releases/{number}"));
        world.command("cp").arg("-a").args([&good.folder, &folder]).run().succeeded();
        refused(&update(&good.moved_to(folder).edited(damage), Delivery::Whole), message);
    }
    let crashing = Release::draft(&world, "crashing", "9.0.0")
        .edited("cp /bin/false $TREE/bin/cyborgy")
        .signed();
    refused(&update(&crashing, Delivery::Whole), "does not run here");
    do_the_main_job(&world);

    world.write(
        "home/.cyborgy/config.toml",
        format!("release.keys = ['{}']", public_key(&world.path("other.pub"))),
    );
    world.run(&update(&good, Delivery::Whole)).failed(1, "is not from a trusted key");
    world
        .run(&update(&good, Delivery::Whole).replace("cyborgy ", "cyborgy-dev "))
        .failed(1, "is not from a trusted key");
    world.ok(&update(&foreign, Delivery::Whole));
    assert_eq!(installed(&world), "9.0.0");
}

#[test]
fn a_kill_at_any_moment_leaves_the_old_release_or_the_new() {
    let world = installed_world();
    let kill_when = |line: &str, is_due: &dyn Fn() -> bool| {
        let mut child = world.line(line).stderr(Stdio::null()).spawn().unwrap();
        assert!(eventually(is_due));
        child.kill().and_then(|()| child.wait()).unwrap();
        world.ok("cybervisor --version");
        installed(&world)
    };
    let good = Release::draft(&world, "good", "9.0.0").signed();
    assert_eq!(
        kill_when(&update(&good, Delivery::Stalled), &|| good.folder.join("stalled").exists()),
        VERSION
    );
    // Trying the new binary out is the last step before the switch.
    let hanging = Release::draft(&world, "hanging", "9.0.0")
        .edited("printf '#!/bin/sh\\ntouch ~/tried; exec sleep 1000' >$TREE/bin/cyborgy")
        .signed();
    assert_eq!(
        kill_when(&update(&hanging, Delivery::Whole), &|| world.path("home/tried").exists()),
        VERSION
    );
    do_the_main_job(&world);

    let line = update(&good, Delivery::Whole);
    for step in 0..25 {
        let after_a_while = || {
            std::thread::sleep(Duration::from_millis(step * 15));
            true
        };
        assert!([VERSION, "9.0.0"].contains(&&*kill_when(&line, &after_a_while)));
    }
    world.ok(&line);
    assert!(
        installed(&world) == "9.0.0"
            && !entries(&world).iter().any(|entry| entry.to_str().unwrap().contains(".draft"))
    );
    assert!(eventually(|| world.processes().is_empty()));
}

#[test]
fn a_build_from_source_trusts_no_key_and_takes_only_a_pin() {
    let world = bare_world();
    let from_source =
        |line: &str| world.command(env!("CARGO_BIN_EXE_cyborgy")).args(line.split(' ')).run();
    from_source("self verify").failed(1, "was built from source");
    from_source("self update").failed(1, "was not installed by `cyborgy self install`");
    let foreign = world.write("home/.local/bin/cybervisor", "the Python one");
    from_source("self install").failed(1, "something else is in the way");
    assert!(world.read(&foreign) == "the Python one" && !world.path("home/.local/lib").exists());
    std::fs::remove_file(foreign).unwrap();
    let own_page = world.write("home/.local/share/man/man1/cybo.1", "mine");
    assert!(from_source("self install").succeeded().stderr.contains("cybo.1 is not ours"));
    do_the_main_job(&world);

    let good = Release::draft(&world, "good", "9.0.0").signed();
    let line = update(&good, Delivery::Whole);
    world.run(&line).failed(1, "this build trusts no signing key");
    world.run(&format!("{line} --sha256 {}", "0".repeat(64))).failed(1, "but the pin says");
    let pin = sha256(&world, &world.path("home/.local/bin/cyborgy"));
    world.line(&line).env("CYBORGY_PIN_SHA256", pin).run().failed(1, "is pinned");
    world.write(
        "home/.cyborgy/config.toml",
        format!("release.keys = ['{}']", public_key(&key_file("pub"))),
    );
    world.ok(&format!("{line} --check"));
    world.write("home/.cyborgy/config.toml", "");
    world.ok(&format!("{line} --sha256 {}", sha256(&world, &good.tarball())));
    assert_eq!(installed(&world), "9.0.0");
    world.ok("cyborgy self uninstall");
    assert_eq!(world.read(own_page), "mine");
}

#[test]
fn in_the_nix_store_it_says_how_to_update_there() {
    let world = bare_world();
    let script = "mount -t tmpfs tmpfs /nix; install -D \"$0\" /nix/store/x/bin/cyborgy; /nix/store/x/bin/cyborgy \"$@\"";
    let in_store = |line: &str| {
        world
            .command("unshare")
            .args(["--mount", "sh", "-ec", script])
            .arg(rig::binary())
            .args(line.split(' '))
            .run()
    };
    std::fs::create_dir_all("/nix").unwrap();
    in_store("self update").failed(1, "run `nix profile upgrade cyborgy`");
    in_store("mcp install --target codex").failed(1, "nix profile install");
}
