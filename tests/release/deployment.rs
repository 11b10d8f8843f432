//! Tests the systemd units and the Compose file. Their own tools validate them without starting a
//! service, and the tests then run the commands that they contain directly.

use std::process::Stdio;

use rig::{RunExt, Server, World, eventually};
use serde_json::Value;

use crate::bare_world;

/// Checks a systemd unit from `packaging/` with `systemd-analyze`, and returns the unit's text.
fn verify_unit(name: &str) -> String {
    let world = bare_world();
    let unit = world.read(rig::repo_path("packaging").join(name));
    // `systemd-analyze` checks that the executable exists, so the copy names the binary under test.
    let unit_copy = unit.replace("/usr/local/bin/cyborgy", rig::binary().to_str().unwrap());
    world.write(&format!("app/{name}"), unit_copy);

    let verify = format!("systemd-analyze verify --recursive-errors=no ./{name}");
    let output = world.run(&verify).assert_success();
    assert!(!output.stderr.contains("cyborgy"), "{output}");
    unit
}

/// Returns the rest of the first line in `unit` that starts with `prefix`.
fn line_after_prefix<'a>(unit: &'a str, prefix: &str) -> &'a str {
    unit.lines().find_map(|line| line.strip_prefix(prefix)).unwrap()
}

#[test]
fn the_worker_unit_is_valid_and_its_command_runs_turns_until_it_is_stopped() {
    let unit = verify_unit("cyborgy-worker@.service");
    let world = World::with_local_store();
    let command = line_after_prefix(&unit, "ExecStart=/usr/local/bin/");
    let mut worker = world.command_line(command).stderr(Stdio::null()).spawn().unwrap();

    let run_turn = || world.run("cyborgy sessions start --agent mock --wait go");
    assert!(eventually(|| run_turn().status.success()));

    world.signal("TERM", worker.id().into());
    assert!(worker.wait().unwrap().success());
}

#[test]
fn the_server_unit_is_valid_and_its_command_starts_a_server() {
    let unit = verify_unit("cyborgy.service");
    let options = line_after_prefix(&unit, "ExecStart=/usr/local/bin/cyborgy serve")
        .replace("${PUBLIC_URL}", "https://a.example");
    let server = Server::start_in(World::with_local_store(), &options);
    assert_eq!(server.url, "https://a.example");
}

#[test]
fn the_compose_file_is_valid_and_its_command_starts_a_server() {
    let world = bare_world();
    let mut compose = world.command(std::env::var_os("CYBORGY_TEST_COMPOSE").unwrap());
    compose.arg("--file").arg(rig::repo_path("packaging/compose.yaml"));
    compose.args(["config", "--format", "json"]);
    compose.env("PUBLIC_URL", "https://a.example");
    compose.run().assert_failure(1, "choose a password");

    compose.env("DATABASE_PASSWORD", "p");
    let output = compose.run().assert_success();
    let config: Value = serde_json::from_str(&output.stdout).unwrap();

    // The first word is `serve`, which `Server::start_in` adds itself. Port 0 picks a free port.
    let command = config["services"]["server"]["command"].as_array().unwrap();
    let options: Vec<_> =
        command.iter().skip(1).map(|word| word.as_str().unwrap().replace(":7420", ":0")).collect();
    let server = Server::start_in(World::with_local_store(), &options.join(" "));
    assert_eq!(server.url, "https://a.example");
}
