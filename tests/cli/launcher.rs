//! `cyborgy worker`: one for each scope, and no signal to any other process.

use std::path::PathBuf;

use rig::{RunExt, World, eventually};
use serde_json::Value;

fn record(world: &World) -> PathBuf {
    let id = world.run("cyborgy worker status --json").stdout;
    world.path(format!(
        "home/.cyborgy/launcher/{}.json",
        serde_json::from_str::<Value>(&id).unwrap()["id"].as_str().unwrap()
    ))
}

fn workers(world: &World) -> usize {
    world.processes().iter().filter(|process| process.contains("worker\0run\0")).count()
}

#[test]
fn twenty_starts_at_once_leave_one_worker() {
    let world = World::with_local_store();
    let reports: Vec<_> = std::thread::scope(|scope| {
        let world = &world;
        let starts = Vec::from_iter((0..20).map(|n| {
            scope.spawn(move || world.run_json(&format!("cyborgy worker start --name w{n}")))
        }));
        starts.into_iter().map(|start| start.join().unwrap()).collect()
    });
    let worker = world.start_worker("--root ../tmp");
    assert!(reports.iter().all(|report| report["pid"] == worker.pid && report["generation"] == 1));
    assert_eq!(reports.iter().filter(|report| report["status"] == "started").count(), 1);
    assert_eq!((workers(&world), world.json_column("cyborgy worker list", "name").len()), (1, 1));

    let again = world.run("cyborgy worker start").assert_success().stderr;
    assert!(
        again.starts_with("already-running")
            && again.contains(&format!("pid {}, log [WORLD]/home/.cyborgy/launcher/", worker.pid)),
        "{again}"
    );
    world.run("cyborgy worker start --foreground").assert_failure(1, "already-running");
    drop(worker);
    assert_eq!(
        (world.processes(), &world.run_json("cyborgy worker list")[0]["is_live"]),
        (Vec::new(), &Value::from(false))
    );
    world.run("cyborgy worker status").assert_failure(1, "No worker is running");
}

#[test]
fn a_profile_or_a_config_folder_is_a_scope_of_its_own() {
    let world = World::with_local_store();
    let worker = world.start_worker("");
    for (program, home) in [("cyborgy-dev", ""), ("cyborgy", "relative home")] {
        let run = |verb: &str| {
            world
                .command_line(&format!("{program} worker {verb}"))
                .env("CYBORGY_HOME", home)
                .run()
                .assert_success()
        };
        assert!(run("start --root ../tmp").stderr.starts_with("started"));
        assert!(run("stop").stderr.starts_with("Stopped"));
    }
    assert_eq!(world.run_json("cyborgy worker status")["pid"], worker.pid);
}

#[test]
fn a_restart_keeps_the_name_and_root_unless_given_others() {
    let world = World::with_local_store();
    let worker = world.start_worker("--name desk --root ../tmp");
    world.run("cyborgy worker restart --root missing").assert_failure(1, "cannot work in");
    assert_eq!(world.run_json("cyborgy worker status")["pid"], worker.pid);

    let restarted = world.run_json("cyborgy worker restart --name lap");
    assert!(
        restarted["pid"] != worker.pid && restarted["root"].as_str().unwrap().ends_with("/tmp")
    );
    assert_eq!(
        (world.json_column("cyborgy worker list", "name"), workers(&world)),
        (vec!["lap".to_owned()], 1)
    );
    assert!(world.run_ok("cyborgy worker logs").contains("registered as `lap`, generation 2"));
}

#[test]
fn a_record_whose_pid_is_now_anothers_causes_no_signal() {
    let world = World::with_local_store();
    let (path, worker) = (record(&world), world.start_worker(""));
    let mut stale: Value = serde_json::from_str(&world.read(&path)).unwrap();
    world.signal("KILL", worker.pid);
    assert!(eventually(|| world.processes().is_empty()));

    let mut bystander = world.command_line("/bin/sleep 600").spawn().unwrap();
    stale["pid"] = bystander.id().into();
    let mut from_another_boot = stale.clone();
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", bystander.id())).unwrap();
    from_another_boot["start_time"] =
        stat.split(' ').nth(21).unwrap().parse::<u64>().unwrap().into();
    from_another_boot["boot"] = "another".into();
    stale["start_time"] = (from_another_boot["start_time"].as_u64().unwrap() - 1).into();
    for stale in [stale, from_another_boot] {
        for (verb, says) in
            [("stop", "No worker is running"), ("restart", "restarted"), ("start", "started")]
        {
            std::fs::write(&path, stale.to_string()).unwrap();
            assert!(
                world
                    .run(&format!("cyborgy worker {verb}"))
                    .assert_success()
                    .stderr
                    .starts_with(says)
            );
            world.run_ok("cyborgy worker stop");
        }
    }
    assert!(bystander.try_wait().unwrap().is_none());
    bystander.kill().and_then(|()| bystander.wait()).unwrap();
}

#[test]
fn a_corrupt_unreadable_or_ambiguous_record_is_named_and_nothing_is_done() {
    let world = World::with_local_store();
    let (path, worker) = (record(&world), world.start_worker(""));
    let (good, name) = (world.read(&path), path.file_name().unwrap().to_str().unwrap());
    let refuses = |cause: &str| {
        for verb in ["start", "stop", "restart", "start --foreground"] {
            assert!(
                world
                    .run(&format!("cyborgy worker {verb}"))
                    .assert_failure(1, name)
                    .stderr
                    .contains(cause),
                "{verb}"
            );
        }
    };
    for (bad, cause) in [
        (good[..20].to_owned(), "is corrupt"),
        (good.replace("\"scope\": \"", "\"scope\": \"x"), "another scope"),
        (good.replace("\"pid_namespace\": ", "\"pid_namespace\": 1"), "is ambiguous"),
    ] {
        std::fs::write(&path, bad).unwrap();
        refuses(cause);
    }
    std::fs::remove_file(&path).unwrap();
    refuses("is ambiguous");
    std::fs::create_dir(&path).unwrap();
    refuses("cannot read");
    std::fs::remove_dir(&path).and_then(|()| std::fs::write(&path, good)).unwrap();
    assert_eq!(
        (&world.run_json("cyborgy worker status")["pid"], workers(&world)),
        (&Value::from(worker.pid), 1)
    );
}

#[test]
fn a_worker_that_cannot_register_is_no_success() {
    let mut server = rig::Server::start();
    let mut world = World::with_local_store();
    world.set_env("CYBORGY_API_URL", &server.url);
    world.set_env("CYBORGY_TOKEN", server.create_token("ci"));
    world.run("cyborgy worker start").assert_failure(1, "made with `--full`");
    world.set_env("CYBORGY_TOKEN", server.create_token("full --full"));
    world
        .run(&format!("cyborgy worker start --name {}", "n".repeat(2000)))
        .assert_failure(1, "a name is limited to");
    server.kill();
    world.run("cyborgy worker start").assert_failure(1, "cannot use the server");
    world.write("home/.cyborgy/config.toml", "[worker]\nmax_turns = 0");
    world.run("cyborgy worker start").assert_failure(1, "`worker.max_turns` is out of range");
    assert_eq!(world.processes(), [""; 0]);
}

#[test]
fn a_server_with_half_a_release_does_not_start() {
    let tarball = "https://example.com/cyborgy-1.2.3-x86_64-unknown-linux-musl.tar.gz";
    let whole = [
        ("LATEST_VERSION", "1.2.3"),
        ("ARTIFACT_URL", tarball),
        ("ARTIFACT_SHA256", &"a".repeat(64)),
        ("ARTIFACT_INDEX_URL", "https://example.com/SHA256SUMS"),
    ];
    let refuses = |variables: &[(&str, &str)], message: &str| {
        let world = World::with_local_store();
        let variables =
            variables.iter().map(|(name, value)| (format!("CYBORGY_CLI_{name}"), value));
        let ran = world
            .command_line("cyborgy serve --listen 127.0.0.1:0")
            .envs(variables)
            .run()
            .assert_failure(1, message);
        assert!(!ran.stderr.contains("SECRET"), "{ran}");
    };
    refuses(&whole[..2], "lacks CYBORGY_CLI_ARTIFACT_SHA256, CYBORGY_CLI_ARTIFACT_INDEX_URL\n");
    refuses(&[("ARTIFACT_FILENAME", "x")], "lacks CYBORGY_CLI_LATEST_VERSION, ");
    for (change, message) in [
        (("LATEST_VERSION", "1.2.4"), "names a tarball of version 1.2.4"),
        (("ARTIFACT_URL", "https://example.com/42?SECRET"), "set CYBORGY_CLI_ARTIFACT_FILENAME"),
        (("ARTIFACT_INDEX_URL", "file:///SECRET"), "CYBORGY_CLI_ARTIFACT_INDEX_URL is not valid"),
        (("ARTIFACT_SHA256", "abc"), "CYBORGY_CLI_ARTIFACT_SHA256 is not valid"),
        (("ARTIFACT_SOURCE_SHA", &"b".repeat(40)), "only for `cyborgy-dev serve`"),
    ] {
        refuses(&[&whole[..], &[change]].concat(), message);
    }
}

#[test]
fn a_setting_in_the_wrong_place_is_not_passed_over() {
    let world = World::new();
    for (config, cause) in [
        ("allowed_dirs = ['/srv']", "`allowed_dirs` is under no table"),
        ("[wroker]\nallowed_dirs = ['/srv']", "there is no table `[wroker]`"),
        ("[worker]\nmax_turns = 'THE_SECRET'", "wrong type: it has to be a number"),
    ] {
        world.write("home/.cyborgy/config.toml", config);
        assert!(
            !world
                .run("cyborgy worker start")
                .assert_failure(1, cause)
                .stderr
                .contains("THE_SECRET")
        );
    }
}
