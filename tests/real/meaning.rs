//! Tests the search by meaning, with the real sentence model.

use std::io::Write;
use std::path::PathBuf;

use rig::{MockHttpServer, RunExt, Server, World, eventually};
use serde_json::json;

const NOTES: [&str; 5] = [
    "The staging database is wiped every Sunday night",
    "Never force-push to the main branch",
    "The borrow checker gives E0502 in the parser",
    "Mutable and immutable references conflict when compiling",
    "使用Redis缓存之前必须验证用户身份",
];
/// A query that has no word of the first note.
const PARAPHRASE: &str = "when does the test DB get erased?";

fn model_dir() -> PathBuf {
    let dir = std::env::var_os("CYBORGY_TEST_MODEL");
    assert!(dir.is_some(), "run this through scripts/test, which downloads the model");
    dir.unwrap().into()
}

fn install_model(world: &World) {
    world
        .command_line("cyborgy memory model install --from")
        .arg(model_dir())
        .run()
        .assert_success();
}

fn add_notes(world: &World) {
    for note in NOTES {
        world.run_ok(&format!("cyborgy memory add '{note}'"));
    }
}

fn search(world: &World, query: &str) -> Vec<String> {
    world.json_column(&format!("cyborgy memory search '{query}'"), "text")
}

#[test]
fn notes_skills_and_operations_are_found_by_meaning_while_the_model_is_installed() {
    let world = World::with_local_store();
    add_notes(&world);
    assert!(search(&world, PARAPHRASE).is_empty());
    install_model(&world);
    assert_eq!(search(&world, PARAPHRASE)[0], NOTES[0]);
    assert_eq!(search(&world, "E0502")[0], NOTES[2]);
    for query in ["用户身份", "redis"] {
        assert_eq!(search(&world, query)[0], NOTES[4]);
    }
    for note in
        ["each trace has a key header", "Send x-trace-key with every call to the billing gateway"]
    {
        world.run_ok(&format!("cyborgy memory add '{note}'"));
    }
    assert!(search(&world, "x-trace-key")[0].contains("gateway"));
    assert!(search(&world, "a recipe for apple pie").is_empty());

    // These are written after the installation, and so get their vectors from the search itself.
    world.write_skill("skills/rollback", "Reverts a bad deployment in production.");
    world.write_skill("skills/i18n", "Translates the interface into other languages.");
    world.run_ok("cyborgy skills install ../skills");
    assert_eq!(
        world.json_column("cyborgy skills search 'undo the broken release'", "name")[0],
        "rollback"
    );
    let paths = json!({"/cars": {"get": {"summary": "List cars"}}, "/bills": {"get": {"summary": "List bills"}}});
    world.write("api.json", json!({"openapi": "3.1.0", "paths": paths}).to_string());
    world.run_ok("cyborgy apis add shop --spec ../api.json --base-url https://shop.example");
    assert_eq!(world.json_column("cyborgy apis search invoices", "operation")[0], "get_bills");

    let reworded = "Every Sunday night, all data in the staging DB is deleted";
    let result = world.connect_mcp().call("remember", json!({"text": reworded}));
    assert_eq!(result["similar_note"]["text"], NOTES[0]);
    let count_vectors = || -> i64 {
        let store = rusqlite::Connection::open(world.path("home/.cyborgy/store.db")).unwrap();
        store.query_row("SELECT count(*) FROM search_vectors", [], |row| row.get(0)).unwrap()
    };
    let count_before = count_vectors();
    world.run_ok(&format!(
        "cyborgy memory forget {} --purge",
        result["similar_note"]["id"].as_str().unwrap()
    ));
    assert_eq!(count_vectors(), count_before - 1);
    assert_eq!(search(&world, "when is staging reset")[0], reworded);

    world.run_ok("cyborgy memory model update --rebuild");

    // A search that cannot store a missing vector goes on without it.
    world.write("new.md", "Lunch is at noon");
    world.run_ok("cyborgy memory import ../new.md");
    let other_writer = rusqlite::Connection::open(world.path("home/.cyborgy/store.db")).unwrap();
    other_writer.execute_batch("BEGIN IMMEDIATE").unwrap();
    assert_eq!(search(&world, "lunch")[0], "Lunch is at noon");
    drop(other_writer);
    assert_eq!(search(&world, "rewriting history on trunk with git")[0], NOTES[1]);
    world.run_ok("cyborgy memory model remove");
    assert!(search(&world, "rewriting history on trunk with git").is_empty());
}

#[test]
fn the_download_is_checked_and_a_damaged_model_leaves_the_search_by_words() {
    let serve = |is_tampered: bool| {
        MockHttpServer::start(move |request, stream| {
            let path = request.split(' ').nth(1).unwrap().splitn(6, '/').last().unwrap();
            let mut body = std::fs::read(model_dir().join(path))?;
            body.extend(is_tampered.then_some(b' '));
            write!(
                stream,
                "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n",
                body.len()
            )?;
            stream.write_all(&body)
        })
    };
    let mut world = World::with_local_store();
    add_notes(&world);
    world.run("cyborgy memory model install").assert_failure(1, "--from DIR");
    world.run("cyborgy memory model install --from ..").assert_failure(1, "config.json");
    world.set_env("HF_ENDPOINT", serve(true).url());
    world.run("cyborgy memory model install").assert_failure(1, "SHA-256");
    assert!(world.run_json("cyborgy memory model status")["model"].is_null());

    world.set_env("HF_ENDPOINT", serve(false).url());
    world.run_ok("cyborgy memory model install");
    assert_eq!(search(&world, PARAPHRASE)[0], NOTES[0]);

    let id = world.run_json("cyborgy memory model status")["model"].take();
    let weights =
        format!("home/.local/share/cyborgy/prod/models/{}/model.safetensors", id.as_str().unwrap());
    let mut bytes = std::fs::read(world.path(&weights)).unwrap();
    bytes[60_000_000..].fill(0);
    world.write(&weights, bytes);
    assert!(world.run("cyborgy doctor").stdout.contains("the copy is incomplete"));
    assert_eq!(search(&world, "staging"), [NOTES[0]]);
    world.run("cyborgy memory model status").assert_failure(1, "model install");
}

#[test]
fn a_server_on_postgres_fills_a_backlog_in_the_background_for_all_its_clients() {
    let server = Server::start_on_postgres(&rig::new_database());
    let client = server.new_client("laptop --full");
    let filler = |number| {
        json!({"text": format!("Team {number} meets in room {number}")}).to_string() + "\n"
    };
    client.write("notes.jsonl", (0..300).map(filler).collect::<String>());
    client.run_ok("cyborgy memory import ../notes.jsonl");
    add_notes(&client);

    install_model(&server.world);
    assert_eq!(search(&client, "staging")[0], NOTES[0]);
    assert!(eventually(|| client.run_json("cyborgy memory model status")["missing_vectors"] == 0));
    assert_eq!(search(&client, PARAPHRASE)[0], NOTES[0]);
    let id = client.json_column("cyborgy memory search staging", "id").remove(0);
    client.run_ok(&format!("cyborgy memory forget {id}"));
    assert!(!search(&client, PARAPHRASE).contains(&NOTES[0].to_owned()));
    assert_eq!(search(&client, "rewriting history on trunk with git")[0], NOTES[1]);
}
