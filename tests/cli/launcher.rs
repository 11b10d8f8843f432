//! Tests that `cyborgy worker` keeps one worker for each scope, and never signals another process.
//!
//! A scope is one combination of device, profile, server address and config folder.

use std::path::PathBuf;
use std::{fs, thread};

use rig::{RunExt, Server, World, eventually};
use serde_json::Value;

/// Returns the path of the launcher's record, which holds the pid and start time of the manager.
fn record_path(world: &World) -> PathBuf {
    // The command prints the scope's id even when it fails because no worker is running.
    let output = world.run("cyborgy worker status --json");
    let status: Value = serde_json::from_str(&output.stdout).unwrap();
    let scope_id = status["id"].as_str().unwrap();
    world.path(format!("home/.cyborgy/launcher/{scope_id}.json"))
}

fn worker_process_count(world: &World) -> usize {
    world.processes().iter().filter(|command_line| command_line.contains("worker\0run\0")).count()
}

/// Returns the time at which a process started, in clock ticks since boot.
fn process_start_time(pid: u32) -> u64 {
    const START_TIME_FIELD_INDEX: usize = 21;
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    stat.split(' ').nth(START_TIME_FIELD_INDEX).unwrap().parse().unwrap()
}

#[test]
fn twenty_concurrent_starts_leave_one_worker() {
    let world = World::with_local_store();
    let reports: Vec<_> = thread::scope(|scope| {
        let world = &world;
        let mut threads = Vec::new();
        for number in 0..20 {
            let line = format!("cyborgy worker start --name w{number}");
            threads.push(scope.spawn(move || world.run_json(&line)));
        }
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    // This finds the worker that is already running, and stops it when it is dropped.
    let worker = world.start_worker("--root ../tmp");
    for report in &reports {
        assert_eq!(report["pid"], worker.pid);
        assert_eq!(report["generation"], 1);
    }
    assert_eq!(reports.iter().filter(|report| report["status"] == "started").count(), 1);
    assert_eq!(worker_process_count(&world), 1);
    assert_eq!(world.json_column("cyborgy worker list", "name").len(), 1);

    let stderr = world.run("cyborgy worker start").assert_success().stderr;
    assert!(stderr.starts_with("already-running"), "{stderr}");
    let pid_and_log = format!("pid {}, log [WORLD]/home/.cyborgy/launcher/", worker.pid);
    assert!(stderr.contains(&pid_and_log), "{stderr}");
    world.run("cyborgy worker start --foreground").assert_failure(1, "already-running");

    drop(worker);
    assert_eq!(world.processes(), Vec::<String>::new());
    assert_eq!(world.run_json("cyborgy worker list")[0]["is_live"], false);
    world.run("cyborgy worker status").assert_failure(1, "No worker is running");
}

#[test]
fn each_profile_and_each_config_folder_has_its_own_worker() {
    let world = World::with_local_store();
    let worker = world.start_worker("");
    for (program, cyborgy_home) in [("cyborgy-dev", ""), ("cyborgy", "relative home")] {
        let run_worker_command = |args: &str| {
            world
                .command_line(&format!("{program} worker {args}"))
                .env("CYBORGY_HOME", cyborgy_home)
                .run()
                .assert_success()
        };
        assert!(run_worker_command("start --root ../tmp").stderr.starts_with("started"));
        assert!(run_worker_command("stop").stderr.starts_with("Stopped"));
    }
    assert_eq!(world.run_json("cyborgy worker status")["pid"], worker.pid);
}

#[test]
fn a_restart_keeps_the_name_and_root_unless_they_are_overridden() {
    let world = World::with_local_store();
    let worker = world.start_worker("--name desk --root ../tmp");
    // A restart with an invalid root fails before it stops the running worker.
    world.run("cyborgy worker restart --root missing").assert_failure(1, "cannot work in");
    assert_eq!(world.run_json("cyborgy worker status")["pid"], worker.pid);

    let restarted = world.run_json("cyborgy worker restart --name lap");
    assert_ne!(restarted["pid"], worker.pid);
    assert!(restarted["root"].as_str().unwrap().ends_with("/tmp"));
    assert_eq!(world.json_column("cyborgy worker list", "name"), ["lap"]);
    assert_eq!(worker_process_count(&world), 1);
    assert!(world.run_ok("cyborgy worker logs").contains("registered as `lap`, generation 2"));
}

#[test]
fn a_record_whose_pid_is_now_anothers_causes_no_signal() {
    let world = World::with_local_store();
    let path = record_path(&world);
    let worker = world.start_worker("");
    let mut record: Value = serde_json::from_str(&world.read(&path)).unwrap();
    world.signal("KILL", worker.pid);
    assert!(eventually(|| world.processes().is_empty()));

    // Simulate pid reuse with two records that have the pid of an unrelated process. One has a
    // different start time, and the other has the same start time but is from another boot.
    let mut unrelated_process = world.command_line("/bin/sleep 600").spawn().unwrap();
    record["pid"] = unrelated_process.id().into();
    let start_time = process_start_time(unrelated_process.id());
    let mut started_earlier = record.clone();
    started_earlier["start_time"] = (start_time - 1).into();
    let mut from_another_boot = record;
    from_another_boot["start_time"] = start_time.into();
    from_another_boot["boot"] = "another".into();

    for stale_record in [started_earlier, from_another_boot] {
        for (subcommand, expected_message) in
            [("stop", "No worker is running"), ("restart", "restarted"), ("start", "started")]
        {
            fs::write(&path, stale_record.to_string()).unwrap();
            let output = world.run(&format!("cyborgy worker {subcommand}")).assert_success();
            assert!(output.stderr.starts_with(expected_message));
            world.run_ok("cyborgy worker stop");
        }
    }
    let is_still_running = unrelated_process.try_wait().unwrap().is_none();
    assert!(is_still_running);
    unrelated_process.kill().unwrap();
    unrelated_process.wait().unwrap();
}

#[test]
fn a_corrupt_unreadable_or_ambiguous_record_is_reported_and_the_worker_is_left_alone() {
    let world = World::with_local_store();
    let path = record_path(&world);
    let worker = world.start_worker("");
    let valid_record = world.read(&path);
    let file_name = path.file_name().unwrap().to_str().unwrap();
    let assert_commands_fail = |expected_error: &str| {
        for args in ["start", "stop", "restart", "start --foreground"] {
            let output = world.run(&format!("cyborgy worker {args}")).assert_failure(1, file_name);
            assert!(output.stderr.contains(expected_error), "{args}");
        }
    };

    for (invalid_record, expected_error) in [
        (valid_record[..20].to_owned(), "is corrupt"),
        (valid_record.replace("\"scope\": \"", "\"scope\": \"x"), "another scope"),
        (valid_record.replace("\"pid_namespace\": ", "\"pid_namespace\": 1"), "is ambiguous"),
    ] {
        fs::write(&path, invalid_record).unwrap();
        assert_commands_fail(expected_error);
    }
    fs::remove_file(&path).unwrap();
    assert_commands_fail("is ambiguous");
    fs::create_dir(&path).unwrap();
    assert_commands_fail("cannot read");

    fs::remove_dir(&path).unwrap();
    fs::write(&path, valid_record).unwrap();
    assert_eq!(world.run_json("cyborgy worker status")["pid"], worker.pid);
    assert_eq!(worker_process_count(&world), 1);
}

#[test]
fn start_fails_if_the_worker_cannot_register() {
    let mut server = Server::start();
    let mut world = World::with_local_store();
    world.set_env("CYBORGY_API_URL", &server.url);
    world.set_env("CYBORGY_TOKEN", server.create_token("ci"));
    world.run("cyborgy worker start").assert_failure(1, "made with `--full`");

    world.set_env("CYBORGY_TOKEN", server.create_token("full --full"));
    let long_name = "n".repeat(2000);
    world
        .run(&format!("cyborgy worker start --name {long_name}"))
        .assert_failure(1, "a name is limited to");

    server.kill();
    world.run("cyborgy worker start").assert_failure(1, "cannot use the server");

    world.write("home/.cyborgy/config.toml", "[worker]\nmax_turns = 0");
    world.run("cyborgy worker start").assert_failure(1, "`worker.max_turns` is out of range");
    assert_eq!(world.processes(), Vec::<String>::new());
}

/// Asserts that `cyborgy serve` refuses to start with these variables, and that its error does not
/// repeat a secret from them. Each variable's name is given without its `CYBORGY_CLI_` prefix.
#[track_caller]
fn assert_serve_fails(variables: &[(&str, &str)], expected_error: &str) {
    let world = World::with_local_store();
    let mut serve = world.command_line("cyborgy serve --listen 127.0.0.1:0");
    for (name, value) in variables {
        serve.env(format!("CYBORGY_CLI_{name}"), value);
    }
    let output = serve.run().assert_failure(1, expected_error);
    assert!(!output.stderr.contains("SECRET"), "{output}");
}

#[test]
fn a_server_with_an_incomplete_or_invalid_release_target_does_not_start() {
    let tarball_url = "https://example.com/cyborgy-1.2.3-x86_64-unknown-linux-musl.tar.gz";
    let valid_variables = [
        ("LATEST_VERSION", "1.2.3"),
        ("ARTIFACT_URL", tarball_url),
        ("ARTIFACT_SHA256", &"a".repeat(64)),
        ("ARTIFACT_INDEX_URL", "https://example.com/SHA256SUMS"),
    ];
    assert_serve_fails(
        &valid_variables[..2],
        "lacks CYBORGY_CLI_ARTIFACT_SHA256, CYBORGY_CLI_ARTIFACT_INDEX_URL\n",
    );
    assert_serve_fails(&[("ARTIFACT_FILENAME", "x")], "lacks CYBORGY_CLI_LATEST_VERSION, ");
    for (invalid_variable, expected_error) in [
        (("LATEST_VERSION", "1.2.4"), "names a tarball of version 1.2.4"),
        (("ARTIFACT_URL", "https://example.com/42?SECRET"), "set CYBORGY_CLI_ARTIFACT_FILENAME"),
        (("ARTIFACT_INDEX_URL", "file:///SECRET"), "CYBORGY_CLI_ARTIFACT_INDEX_URL is not valid"),
        (("ARTIFACT_SHA256", "abc"), "CYBORGY_CLI_ARTIFACT_SHA256 is not valid"),
        (("ARTIFACT_SOURCE_SHA", &"b".repeat(40)), "only for `cyborgy-dev serve`"),
    ] {
        // The invalid variable comes last, so that it overrides a valid one of the same name.
        let mut variables = valid_variables.to_vec();
        variables.push(invalid_variable);
        assert_serve_fails(&variables, expected_error);
    }
}

#[test]
fn a_misplaced_or_mistyped_setting_is_an_error_that_does_not_quote_its_value() {
    let world = World::new();
    for (config, expected_error) in [
        ("allowed_dirs = ['/srv']", "`allowed_dirs` is not inside a table"),
        ("[wroker]\nallowed_dirs = ['/srv']", "there is no table `[wroker]`"),
        ("[worker]\nmax_turns = 'THE_SECRET'", "`worker.max_turns` has to be a whole number"),
        ("[worker]\nwarm_seconds = -1", "`worker.warm_seconds` has to be a whole number, 0 or"),
        ("[worker]\nwarm_second = 5", "there is no setting `worker.warm_second`"),
        ("[worker]\nallowed_dirs = 'THE_SECRET'", "`worker.allowed_dirs` has to be a list"),
        ("[release]\nkeys = [1]", "`release.keys[0]` has to be text in quotes"),
        ("[server]\nallow_http = 'THE_SECRET'", "`server.allow_http` has to be true or false"),
        ("worker = 'THE_SECRET'", "`worker` has to be a table"),
    ] {
        world.write("home/.cyborgy/config.toml", config);
        let output = world.run("cyborgy worker start").assert_failure(1, expected_error);
        assert!(!output.stderr.contains("THE_SECRET"));
    }
}

#[test]
fn a_mistake_in_the_workers_settings_does_not_keep_it_from_being_stopped() {
    let world = World::new();
    let _worker = world.start_worker("");
    for (setting, error) in [
        ("max_turns = 0", "`worker.max_turns` is out of range"),
        ("allowed_dirs = ['src']", "`src` in `worker.allowed_dirs` is relative"),
        ("warm_second = 5", "there is no setting `worker.warm_second`"),
    ] {
        world.write("home/.cyborgy/config.toml", format!("[worker]\n{setting}"));
        world.run("cyborgy worker restart").assert_failure(1, error);
        world.run("cyborgy config show").assert_failure(1, error);
        assert!(world.run("cyborgy doctor").stdout.contains(error));
    }

    world.run_ok("cyborgy sessions start --agent mock --wait hello");
    world.run_ok("cyborgy worker stop");
    assert_eq!(worker_process_count(&world), 0);
}

#[test]
fn a_worker_of_an_older_release_has_to_be_restarted_before_it_is_given_work() {
    let world = World::new();
    world.run_ok("cyborgy worker start");
    // The record of a 0.1.0 manager is the same but for this field.
    let path = record_path(&world);
    let mut record: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    record.as_object_mut().unwrap().remove("store_format").unwrap();
    fs::write(&path, record.to_string()).unwrap();

    let start_session = "cyborgy sessions start --agent mock --wait hello";
    for command in
        [start_session, "cyborgy memory list", "cyborgy worker status", "cyborgy worker start"]
    {
        world.run(command).assert_failure(1, "run `cyborgy worker restart`");
    }
    world.run_ok("cyborgy worker restart");
    world.run_ok(start_session);
    world.run_ok("cyborgy worker stop");
}
