//! `export` and `import`.

use std::collections::BTreeMap;

use rig::{RunExt, Server, WebSession, World};
use sqlx::sqlite::{SqliteConnectOptions, SqliteConnection};
use sqlx::{Connection, Row};

/// The tables that a dump does not have, and why.
const LEFT_OUT: [(&str, &str); 14] = [
    ("api_calls", "the record of calls stays where they were made"),
    ("tunnels", "one lasts for minutes"),
    ("tunnel_passes", "they go with their tunnel"),
    ("diffs", "the folder has it"),
    ("workers", "each registers again"),
    ("turns", "none runs in a copy, and the events tell each"),
    ("withdrawn", "a dump has only what stands"),
    ("migrations", "the store that takes a dump has its own"),
    ("devices", "a login waits for minutes"),
    ("attempts", "a throttle lasts for minutes"),
    ("search_shelves", "an import indexes anew"),
    ("search_documents", "likewise"),
    ("search_postings", "likewise"),
    ("server_facts", "each server writes its own"),
];

/// Fills every table that is exported.
pub fn seed_all_tables(world: &World) {
    for description in ["Ships it.", "Ships it well."] {
        world.write_skill("ship", description);
        world.write("ship/data.bin", [0, 255]);
        world.run_ok("cyborgy skills install ../ship");
    }
    world.write(
        "notes.md",
        (0..450).map(|number| format!("- Note {number} é\n")).collect::<String>(),
    );
    let old = world.run_ok("cyborgy memory add old --tag a --pin --scope user");
    for line in [
        "memory import ../notes.md",
        &format!("memory add new --replaces {old}"),
        "roles create r --skill ship --instructions Go",
        "roles assign r",
        "workspace share",
        "tokens create ci --role r --days 9",
    ] {
        world.run_ok(&format!("cyborgy {line}"));
    }
    world.run_ok("cybo init --name Atlas");
    world.run_ok("cyborgy cybo import");
    let mut mcp = world.connect_mcp();
    mcp.call("send_file_to_user", serde_json::json!({"path": "soul.md"}));
    mcp.close();
    let _worker = world.start_worker("");
    let id = world.run_ok("cyborgy cybo spawn atlas --agent mock");
    (0..12).for_each(|turn| _ = world.run_ok(&format!("cyborgy sessions send {id} --wait {turn}")));
}

pub fn with_store<T>(world: &World, work: impl AsyncFnOnce(&mut SqliteConnection) -> T) -> T {
    let options = SqliteConnectOptions::new().filename(world.path("home/.cyborgy/store.db"));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async {
        work(&mut SqliteConnection::connect_with(&options).await.unwrap()).await
    })
}

pub fn execute_sql(world: &World, sql: &str) {
    with_store(world, async |db| sqlx::query(sqlx::AssertSqlSafe(sql)).execute(db).await.unwrap());
}

/// Every row of every table, as text.
fn tables(world: &World) -> BTreeMap<String, Vec<String>> {
    with_store(world, async |db| {
        let mut tables = BTreeMap::new();
        let columns = "SELECT t.name, string_agg('quote(' || c.name || ')', ' || ') FROM sqlite_schema t, pragma_table_info(t.name) c WHERE t.type = 'table' GROUP BY t.name";
        for table in sqlx::query(columns).fetch_all(&mut *db).await.unwrap() {
            let (name, columns): (String, String) = (table.get(0), table.get(1));
            // A browser's session and a link are not worth keeping.
            let filter = if name == "tokens" { "WHERE kind IN ('login', 'created')" } else { "" };
            let rows = sqlx::query_scalar(sqlx::AssertSqlSafe(format!(
                "SELECT {columns} FROM {name} {filter} ORDER BY 1"
            )));
            tables.insert(name, rows.fetch_all(&mut *db).await.unwrap());
        }
        tables
    })
}

#[test]
fn every_table_comes_back_from_a_dump_or_is_listed_as_left_out() {
    let (server, ana, copy) =
        (Server::start(), World::with_local_store(), World::with_local_store());
    server.add_member("ana", &ana);
    seed_all_tables(&ana);
    server.world.run_ok("cyborgy memory add owners");
    server.world.write("app/api.json", crate::apis::openapi_document().to_string());
    let mut add = server.world.command_line(
        "cyborgy apis add pets --spec api.json --base-url https://a.example --secret-stdin",
    );
    add.run_with_input(b"a-key").assert_success();
    server.world.run_ok("cyborgy roles edit r --api pets");
    WebSession::accept_invite(&server.world.run_ok("cyborgy users reset owner"));
    let dump = server.world.run_ok("cyborgy export");
    for added in ["Added 1 API, 1 cybo, 62 events, 1 file, 453 notes", "Added nothing."] {
        assert!(
            copy.command_line("cyborgy import -")
                .run_with_input(dump.as_bytes())
                .assert_success()
                .stderr
                .starts_with(added)
        );
    }

    let (mut original, mut restored) = (tables(&server.world), tables(&copy));
    for (table, _) in LEFT_OUT {
        original.remove(table).and(restored.remove(table)).unwrap();
    }
    for (table, rows) in &original {
        assert!(!rows.is_empty(), "fill `{table}` in `furnish`, or list it in LEFT_OUT");
        assert!(*rows == restored[table], "`{table}` is not exported whole");
    }
    assert_eq!(copy.json_column("cyborgy skills search ships", "name"), ["ship"]);
}

#[test]
fn a_laptops_dump_becomes_each_users_own_on_a_server() {
    let (server, laptop) = (Server::start(), World::with_local_store());
    seed_all_tables(&laptop);
    laptop.run_ok("cyborgy export --output dump.jsonl");
    let dump = format!("\u{feff}{}", laptop.read("app/dump.jsonl").replace('\n', "\r\n"));
    server.world.run_ok("cyborgy roles create r --instructions Theirs");
    for name in ["ana", "bo"] {
        let mut world = World::with_local_store();
        world.set_env(
            "CYBORGY_WORKSPACE",
            laptop.run_json("cyborgy workspace show")["id"].as_str().unwrap(),
        );
        server.add_member(name, &world);
        world.write("app/my dump.jsonl", &dump);
        let ran = world.run("cyborgy import 'my dump.jsonl'").assert_success();
        assert!(
            ran.stderr.contains("a different role `r`")
                && ran.stderr.contains("left out 1 token, 1 user, 1 workspace setting"),
            "{ran}"
        );
        assert_eq!(
            world.run_json("cyborgy import 'my dump.jsonl'")["added"],
            serde_json::json!({})
        );
        assert_eq!(
            (
                world.json_column("cyborgy memory list", "author"),
                world.json_column("cyborgy memory search 449", "text")
            ),
            (vec![name.to_owned(); 451], vec!["Note 449 é".to_owned()])
        );
        assert_eq!(world.run_json("cyborgy workspace show")["role"]["instructions"], "Theirs");
    }
}

#[test]
fn a_dump_that_is_not_whole_is_no_success() {
    let (laptop, world) = (World::with_local_store(), World::with_local_store());
    seed_all_tables(&laptop);
    let dump = laptop.run_ok("cyborgy export");
    let lines: Vec<_> = dump.lines().collect();
    for (damaged, message) in [
        (lines[..100].join("\n"), "stdin:100: the dump is cut short"),
        (dump[..dump.len() - 40].to_owned(), "damaged or cut short"),
        ([&lines[..50], &lines[51..]].concat().join("\n"), "lost or gained lines"),
        (dump.replace("\"data.bin\"", "\"../data.bin\""), "is not a path inside the skill"),
        (dump.replacen(":1,", ":2,", 1), "the dump has format 2"),
        ("- a note".to_owned(), "cyborgy memory import"),
        (String::new(), "this is no dump"),
    ] {
        world
            .command_line("cyborgy import -")
            .run_with_input(damaged.as_bytes())
            .assert_failure(1, message);
    }
    world.command_line("cyborgy import -").run_with_input(dump.as_bytes()).assert_success();
    assert_eq!(world.run_ok("cyborgy export"), dump);
}

/// A member of the server, in the same workspace as everyone else.
fn member(server: &Server, name: &str) -> World {
    let mut world = World::with_local_store();
    world.set_env("CYBORGY_WORKSPACE", "github.com/acme/app");
    server.add_member(name, &world);
    world
}

#[test]
fn an_import_publishes_no_private_note_or_rival_skill() {
    let (server, mut laptop) = (Server::start(), World::with_local_store());
    let (ana, bo) = (member(&server, "ana"), member(&server, "bo"));
    laptop.set_env("CYBORGY_WORKSPACE", "https://github.com/Acme/App.git");
    laptop.run_ok("cyborgy memory add private");
    for (world, description) in [(&laptop, "An old draft."), (&laptop, "A draft."), (&bo, "Ships.")]
    {
        world.write_skill("ship", description);
        world.run_ok("cyborgy skills install ../ship");
    }
    ana.write("app/dump.jsonl", laptop.run_ok("cyborgy export"));
    ana.run_ok("cyborgy workspace share");
    let before = bo.run_ok("cyborgy export");

    let ran = ana.run("cyborgy import dump.jsonl").assert_success();
    assert!(ran.stderr.contains("left out 1 private note of github.com/acme/app"), "{ran}");
    assert!(bo.json_column("cyborgy memory list", "text").is_empty());
    assert_eq!(bo.run_ok("cyborgy export"), before);

    ana.run_ok("cyborgy import dump.jsonl --publish");
    assert_eq!(bo.json_column("cyborgy memory list", "text"), ["private"]);
    server.world.run_ok("cyborgy users remove ana --unshare");
    assert!(bo.json_column("cyborgy memory list", "text").is_empty());
}

#[test]
fn an_old_backup_brings_back_no_token_or_sharing_that_was_ended() {
    let server = Server::start();
    let (mut ana, bo) = (member(&server, "ana"), member(&server, "bo"));
    for line in ["memory add mine", "workspace share"] {
        ana.run_ok(&format!("cyborgy {line}"));
    }
    let token = ana.run_ok("cyborgy tokens create ci");
    server.world.run_ok("cyborgy export --direct --output backup.jsonl");
    for line in ["tokens revoke ci", "workspace unshare"] {
        ana.run_ok(&format!("cyborgy {line}"));
    }
    WebSession::accept_invite(&server.world.run_ok("cyborgy users reset ana"));

    let ran = server.world.run("cyborgy import backup.jsonl --direct").assert_success();
    assert!(ran.stderr.contains("left out 2 tokens, 1 workspace setting"), "{ran}");
    assert!(bo.json_column("cyborgy memory list", "text").is_empty());
    ana.run("cyborgy whoami").assert_failure(1, "token");
    ana.set_env("CYBORGY_TOKEN", token);
    ana.run("cyborgy whoami").assert_failure(1, "token");
}

#[test]
fn a_users_dump_is_restored_to_that_user() {
    let (server, other) = (Server::start(), Server::start());
    let (ana, moved) = (member(&server, "ana"), member(&other, "ana"));
    ana.run_ok("cyborgy memory add private --scope user");
    other.world.write("app/ana.jsonl", ana.run_ok("cyborgy export"));
    other.world.run_ok("cyborgy import ana.jsonl --direct");
    assert!(other.world.json_column("cyborgy memory list", "text").is_empty());
    assert_eq!(moved.json_column("cyborgy memory list", "text"), ["private"]);
}

#[test]
fn a_store_that_is_not_there_is_not_backed_up() {
    let world = World::with_local_store();
    for options in ["--direct", "--database typo.db"] {
        world.run(&format!("cyborgy export {options}")).assert_failure(1, "there is no store at");
    }
}
