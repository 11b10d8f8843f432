//! The files for running a server, as far as their own tools can check them without starting one.

use rig::{Run, Server, World};

use crate::bare_world;

#[test]
fn the_unit_is_valid_and_its_command_serves() {
    let world = bare_world();
    let unit = world.read(rig::project("packaging/cyborgy.service"));
    world.write(
        "app/cyborgy.service",
        unit.replace("/usr/local/bin/cyborgy", rig::binary().to_str().unwrap()),
    );
    let verified =
        world.run("systemd-analyze verify --recursive-errors=no ./cyborgy.service").succeeded();
    assert!(!verified.stderr.contains("cyborgy"), "{verified}");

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
