//! The files for running a server or a worker, as far as their own tools can check them without starting one.

use rig::{Run, Server, World};

use crate::bare_world;

/// Answers its text.
fn verify_unit(name: &str) -> String {
    let world = bare_world();
    let unit = world.read(rig::project("packaging").join(name));
    world.write(
        &format!("app/{name}"),
        unit.replace("/usr/local/bin/cyborgy", rig::binary().to_str().unwrap()),
    );
    let verified =
        world.run(&format!("systemd-analyze verify --recursive-errors=no ./{name}")).succeeded();
    assert!(!verified.stderr.contains("cyborgy"), "{verified}");
    unit
}

#[test]
fn the_workers_unit_is_valid_and_its_command_runs_turns_until_it_is_stopped() {
    let (unit, world) = (verify_unit("cyborgy-worker@.service"), World::embedded());
    let command =
        unit.lines().find_map(|line| line.strip_prefix("ExecStart=/usr/local/bin/")).unwrap();
    let mut worker = world.line(command).stderr(std::process::Stdio::null()).spawn().unwrap();
    assert!(rig::eventually(|| world
        .run("cyborgy sessions start --agent mock --wait go")
        .status
        .success()));
    world.signal("TERM", worker.id().into());
    assert!(worker.wait().unwrap().success());
}

#[test]
fn the_unit_is_valid_and_its_command_serves() {
    let unit = verify_unit("cyborgy.service");
    let options = unit
        .lines()
        .find_map(|line| line.strip_prefix("ExecStart=/usr/local/bin/cyborgy serve"))
        .unwrap();
    assert_eq!(
        Server::on(World::embedded(), &options.replace("${PUBLIC_URL}", "https://a.example")).url,
        "https://a.example"
    );
}

#[test]
fn the_compose_file_is_valid_and_its_command_serves() {
    let world = bare_world();
    let mut compose = world.command(std::env::var_os("CYBORGY_TEST_COMPOSE").unwrap());
    compose
        .arg("--file")
        .arg(rig::project("packaging/compose.yaml"))
        .args(["config", "--format", "json"]);
    compose.env("PUBLIC_URL", "https://a.example").run().failed(1, "choose a password");
    let config: serde_json::Value =
        serde_json::from_str(&compose.env("DATABASE_PASSWORD", "p").run().succeeded().stdout)
            .unwrap();

    let command = config["services"]["server"]["command"].as_array().unwrap();
    let options: Vec<_> =
        command.iter().skip(1).map(|word| word.as_str().unwrap().replace(":7420", ":0")).collect();
    assert_eq!(Server::on(World::embedded(), &options.join(" ")).url, "https://a.example");
}
