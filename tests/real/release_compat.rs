//! What a release stored opens whole. `tests/released/make` made these files with that release.

use std::io::Read;

use flate2::read::GzDecoder;
use rig::{Run, World, new_database, project};
use serde_json::Value;

const FOLDER: &str = "tests/released/0.1.0";

fn unzipped(name: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    let file = std::fs::File::open(project(FOLDER).join(name)).unwrap();
    GzDecoder::new(file).read_to_end(&mut bytes).unwrap();
    bytes
}

/// Returns whether `now` has all that `released` has. It may have gained fields.
fn contains(now: &Value, released: &Value) -> bool {
    match released {
        Value::Object(fields) => {
            fields.iter().all(|(name, value)| now.get(name).is_some_and(|now| contains(now, value)))
        }
        other => now == other,
    }
}

/// Checks every record against the release's own dump, and then uses the store through a server.
fn assert_is_whole(machine: World) {
    let records = |dump: &str| {
        Vec::from_iter(dump.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()))
    };
    let released = records(&String::from_utf8(unzipped("dump.jsonl.gz")).unwrap());
    let now = records(&machine.ok("cyborgy export --direct"));
    assert_eq!(now.len(), released.len());
    for (line, (now, released)) in now.iter().zip(&released).enumerate() {
        assert!(contains(now, released), "line {} differs: {:.400}", line + 1, now.to_string());
    }

    let server = rig::Server::on(machine, "--listen 127.0.0.1:0");
    let mut user = server.client("after-upgrade --full");
    user.set("CYBORGY_WORKSPACE", "example.com/acme/app");
    assert_eq!(
        user.column("cyborgy memory search redis", "text"),
        ["Tests need Redis on port 6380"]
    );
    assert_eq!(user.column("cyborgy memory search 用户", "scope"), ["user"]);
    assert_eq!(user.column("cyborgy apis search pets", "operation"), ["get_pets"]);
    user.ok("cyborgy skills pull ship");
    assert_eq!(user.read("app/ship/large.txt").len(), 600_000);
    let sessions = user.json("cyborgy sessions list");
    let session =
        sessions.as_array().unwrap().iter().find(|session| session["kind"] == "worker").unwrap();
    let _worker = user.worker("--name new");
    user.ok(&format!(
        "cyborgy sessions send {} --worker new --wait more",
        session["id"].as_str().unwrap()
    ));
}

fn on_postgres() -> (World, String) {
    let mut world = World::embedded();
    let database = new_database();
    world.set("CYBORGY_DATABASE_URL", &database);
    (world, database)
}

#[test]
fn a_released_sqlite_store_opens_whole() {
    let world = World::embedded();
    world.write("home/.cyborgy/store.db", unzipped("store.db.gz"));
    assert_is_whole(world);
}

#[test]
fn a_released_postgres_store_opens_whole() {
    let (world, database) = on_postgres();
    let mut psql = world.command("/usr/bin/psql");
    psql.args(["--set", "ON_ERROR_STOP=1", &database])
        .run_with_input(&unzipped("postgres.sql.gz"))
        .succeeded();
    assert_is_whole(world);
}

#[test]
fn a_released_dump_is_imported_whole_on_both_databases() {
    for world in [World::embedded(), on_postgres().0] {
        world
            .line("cyborgy import - --direct")
            .run_with_input(&unzipped("dump.jsonl.gz"))
            .succeeded();
        assert_is_whole(world);
    }
}

#[test]
fn a_released_run_is_resumed_with_its_objective_and_context() {
    let world = World::embedded();
    for (name, folder) in [("cybervisor.yaml", "app"), ("run.json", "app/.cybervisor")] {
        world
            .write(&format!("{folder}/{name}"), std::fs::read(project(FOLDER).join(name)).unwrap());
    }
    assert_eq!(world.json("cybervisor resume")["total"]["attempts"], 2);
    assert_eq!(world.read("app/built"), "Add rate limiting The mock's Steps.\n");
}
