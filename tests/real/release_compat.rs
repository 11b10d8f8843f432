//! Tests that this build can read all the data that a published release stored. The script
//! `tests/released/make` created the fixtures by running that release.

use std::io::Read;

use flate2::read::GzDecoder;
use rig::{RunExt, Server, World, new_database, repo_path};
use serde_json::Value;

const FIXTURE_DIR: &str = "tests/released/0.1.0";

fn read_gzipped_fixture(name: &str) -> Vec<u8> {
    let file = std::fs::File::open(repo_path(FIXTURE_DIR).join(name)).unwrap();
    let mut bytes = Vec::new();
    GzDecoder::new(file).read_to_end(&mut bytes).unwrap();
    bytes
}

fn parse_dump(dump: &str) -> Vec<Value> {
    dump.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Returns whether `current` has every value that `released` has. Objects may have gained fields.
fn is_superset(current: &Value, released: &Value) -> bool {
    let Value::Object(released_fields) = released else {
        return current == released;
    };
    released_fields.iter().all(|(name, released_value)| {
        current.get(name).is_some_and(|current_value| is_superset(current_value, released_value))
    })
}

/// Asserts that the store of `world` has all the release's data, and that it still works.
fn assert_store_is_intact(world: World) {
    assert_export_matches_released_dump(&world);
    assert_store_works_through_server(world);
}

/// Compares each exported record with the same line of the dump that the release wrote.
fn assert_export_matches_released_dump(world: &World) {
    let released_dump = String::from_utf8(read_gzipped_fixture("dump.jsonl.gz")).unwrap();
    let mut released_records = parse_dump(&released_dump);
    released_records[0]["cyborgy_dump"] = 2.into();
    // Format 1 marked the turn that removed a worktree. Such a removal is not a turn any more.
    for record in &mut released_records {
        if let Some(Value::Object(session)) = record.pointer_mut("/session/session") {
            session.shift_remove("chore");
        }
    }
    let current_records = parse_dump(&world.run_ok("cyborgy export --direct"));
    assert_eq!(current_records.len(), released_records.len());
    for (index, (current, released)) in current_records.iter().zip(&released_records).enumerate() {
        let line = index + 1;
        assert!(
            is_superset(current, released),
            "line {line} differs: {:.400}",
            current.to_string()
        );
    }
}

/// Serves the store, searches its notes and APIs, pulls a skill, and continues a stored session.
fn assert_store_works_through_server(server_world: World) {
    let server = Server::start_in(server_world, "--listen 127.0.0.1:0");
    let mut client = server.new_client("after-upgrade --full");
    client.set_env("CYBORGY_WORKSPACE", "example.com/acme/app");
    assert_eq!(
        client.json_column("cyborgy memory search redis", "text"),
        ["Tests need Redis on port 6380"]
    );
    assert_eq!(client.json_column("cyborgy memory search 用户", "scope"), ["user"]);
    assert_eq!(client.json_column("cyborgy apis search pets", "operation"), ["get_pets"]);

    client.run_ok("cyborgy skills pull ship");
    assert_eq!(client.read("app/ship/large.txt").len(), 600_000);

    let sessions = client.run_json("cyborgy sessions list");
    let worker_session =
        sessions.as_array().unwrap().iter().find(|session| session["kind"] == "worker").unwrap();
    let id = worker_session["id"].as_str().unwrap();
    let _worker = client.start_worker("--name new");
    client.run_ok(&format!("cyborgy sessions send {id} --worker new --wait more"));
}

/// Returns a machine that is configured for an empty PostgreSQL database, and that database's URL.
fn postgres_world() -> (World, String) {
    let mut world = World::with_local_store();
    let database_url = new_database();
    world.set_env("CYBORGY_DATABASE_URL", &database_url);
    (world, database_url)
}

#[test]
fn a_released_sqlite_store_opens_intact() {
    let world = World::with_local_store();
    world.write("home/.cyborgy/store.db", read_gzipped_fixture("store.db.gz"));
    assert_store_is_intact(world);
}

#[test]
fn a_released_postgres_store_opens_intact() {
    let (world, database_url) = postgres_world();
    let mut psql = world.command("/usr/bin/psql");
    psql.args(["--set", "ON_ERROR_STOP=1", &database_url]);
    psql.run_with_input(&read_gzipped_fixture("postgres.sql.gz")).assert_success();
    assert_store_is_intact(world);
}

#[test]
fn a_released_dump_is_imported_intact_into_both_databases() {
    let sqlite = World::with_local_store();
    let (postgres, _) = postgres_world();
    for world in [sqlite, postgres] {
        let dump = read_gzipped_fixture("dump.jsonl.gz");
        world.command_line("cyborgy import - --direct").run_with_input(&dump).assert_success();
        assert_store_is_intact(world);
    }
}

#[test]
fn a_released_run_is_resumed_with_its_objective_and_context() {
    let world = World::with_local_store();
    for (name, dir) in [("cybervisor.yaml", "app"), ("run.json", "app/.cybervisor")] {
        let content = std::fs::read(repo_path(FIXTURE_DIR).join(name)).unwrap();
        world.write(&format!("{dir}/{name}"), content);
    }
    assert_eq!(world.run_json("cybervisor resume")["total"]["attempts"], 2);
    assert_eq!(world.read("app/built"), "Add rate limiting The mock's Steps.\n");
}
