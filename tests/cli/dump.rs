//! `export` and `import`.

use std::collections::BTreeMap;

use rig::{Browser, Run, Server, World};
use sqlx::{Connection, Row};

/// The tables that a dump does not have, and why.
const LEFT_OUT: [(&str, &str); 4] = [
    ("migrations", "the store that takes a dump has its own"),
    ("devices", "a login waits for minutes"),
    ("attempts", "a throttle lasts for minutes"),
    ("server_facts", "each server writes its own"),
];

/// Fills every table that is exported.
pub fn furnish(world: &World) {
    for description in ["Ships it.", "Ships it well."] {
        world.write_skill("ship", description);
        world.write("ship/data.bin", [0, 255]);
        world.ok("cyborgy skills install ../ship");
    }
    world.write(
        "notes.md",
        (0..450).map(|number| format!("- Note {number} é\n")).collect::<String>(),
    );
    let old = world.ok("cyborgy memory add old --tag a --pin --scope user");
    for line in [
        "memory import ../notes.md",
        &format!("memory add new --replaces {old}"),
        "roles create r --skill ship --instructions Go",
        "roles assign r",
        "workspace share",
        "tokens create ci --role r --days 9",
    ] {
        world.ok(&format!("cyborgy {line}"));
    }
    world.ok("cybo init --name Atlas");
    world.ok("cyborgy cybo import");
}

/// Every row of every table, as text.
fn tables(world: &World) -> BTreeMap<String, Vec<String>> {
    let options =
        sqlx::sqlite::SqliteConnectOptions::new().filename(world.path("home/.cyborgy/store.db"));
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
        let (mut db, mut tables) = (sqlx::SqliteConnection::connect_with(&options).await.unwrap(), BTreeMap::new());
        let columns = "SELECT t.name, string_agg('quote(' || c.name || ')', ' || ') FROM sqlite_schema t, pragma_table_info(t.name) c WHERE t.type = 'table' GROUP BY t.name";
        for table in sqlx::query(columns).fetch_all(&mut db).await.unwrap() {
            let (name, columns): (String, String) = (table.get(0), table.get(1));
            // A browser's session and a link are not worth keeping.
            let filter = if name == "tokens" { "WHERE kind IN ('login', 'created')" } else { "" };
            let rows = sqlx::query_scalar(sqlx::AssertSqlSafe(format!("SELECT {columns} FROM {name} {filter} ORDER BY 1")));
            tables.insert(name, rows.fetch_all(&mut db).await.unwrap());
        }
        tables
    })
}

#[test]
fn every_table_comes_back_from_a_dump_or_is_listed_as_left_out() {
    let (server, ana, restored) = (Server::start(), World::embedded(), World::embedded());
    server.add_member("ana", &ana);
    furnish(&ana);
    server.world.ok("cyborgy memory add owners");
    Browser::join(&server.world.ok("cyborgy users reset owner"));
    let dump = server.world.ok("cyborgy export");
    for added in ["Added 1 cybo, 453 notes", "Added nothing."] {
        assert!(
            restored
                .line("cyborgy import -")
                .run_with_input(dump.as_bytes())
                .succeeded()
                .stderr
                .starts_with(added)
        );
    }

    let (mut original, mut restored) = (tables(&server.world), tables(&restored));
    for (table, _) in LEFT_OUT {
        original.remove(table).and(restored.remove(table)).unwrap();
    }
    for (table, rows) in &original {
        assert!(!rows.is_empty(), "fill `{table}` in `furnish`, or list it in LEFT_OUT");
        assert!(*rows == restored[table], "`{table}` is not exported whole");
    }
}

#[test]
fn a_laptops_dump_becomes_each_users_own_on_a_server() {
    let (server, laptop) = (Server::start(), World::embedded());
    furnish(&laptop);
    laptop.ok("cyborgy export --output dump.jsonl");
    let dump = format!("\u{feff}{}", laptop.read("app/dump.jsonl").replace('\n', "\r\n"));
    server.world.ok("cyborgy roles create r --instructions Theirs");
    for name in ["ana", "bo"] {
        let mut world = World::embedded();
        world.set(
            "CYBORGY_WORKSPACE",
            laptop.json("cyborgy workspace show")["id"].as_str().unwrap(),
        );
        server.add_member(name, &world);
        world.write("app/my dump.jsonl", &dump);
        let ran = world.run("cyborgy import 'my dump.jsonl'").succeeded();
        assert!(
            ran.stderr.contains("a different role `r`")
                && ran.stderr.contains("left out 1 token, 1 user, 1 workspace setting"),
            "{ran}"
        );
        assert_eq!(world.json("cyborgy import 'my dump.jsonl'")["added"], serde_json::json!({}));
        assert_eq!(
            (
                world.column("cyborgy memory list", "author"),
                world.column("cyborgy memory search 449", "text")
            ),
            (vec![name.to_owned(); 451], vec!["Note 449 é".to_owned()])
        );
        assert_eq!(world.json("cyborgy workspace show")["role"]["instructions"], "Theirs");
    }
}

#[test]
fn a_dump_that_is_not_whole_is_no_success() {
    let (laptop, world) = (World::embedded(), World::embedded());
    furnish(&laptop);
    let dump = laptop.ok("cyborgy export");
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
        world.line("cyborgy import -").run_with_input(damaged.as_bytes()).failed(1, message);
    }
    world.line("cyborgy import -").run_with_input(dump.as_bytes()).succeeded();
    assert_eq!(world.ok("cyborgy export"), dump);
}
