//! Tests of `cyborgy export` and `cyborgy import`, and helpers that access a store directly.

use std::collections::BTreeMap;

use rig::{RunExt, RunOutput, Server, WebSession, World};
use serde_json::json;
use sqlx::sqlite::{SqliteConnectOptions, SqliteConnection};
use sqlx::{AssertSqlSafe, Connection};

/// The tables that are not exported, each with the reason.
const LEFT_OUT: [(&str, &str); 22] = [
    ("search_vectors", "a vector is made again from its text"),
    ("search_sketches", "so is its sketch"),
    ("retention", "a restored backup must not start to delete its old sessions"),
    ("notify_targets", "a copy must not notify, and a target is sealed with this store's key"),
    ("outbox", "a notification is about a turn of the original store"),
    ("approvals", "a request expires with its turn, and no turn runs in a copy"),
    ("maintenance", "a task is for a worker of the original store"),
    ("api_calls", "the log of calls stays on the server that made them"),
    ("api_tokens", "an OAuth token is fetched again"),
    ("tunnels", "a tunnel expires within minutes"),
    ("tunnel_passes", "a pass expires with its tunnel"),
    ("diffs", "the changes are in the session's folder"),
    ("workers", "each worker registers again"),
    ("turns", "no turn runs in a copy, and the events describe every turn"),
    ("withdrawn", "a dump has only current data, and these rows are tombstones"),
    ("migrations", "the store that imports a dump tracks its own migrations"),
    ("devices", "a pending login expires within minutes"),
    ("attempts", "a throttle expires within minutes"),
    ("search_shelves", "an import rebuilds the search index"),
    ("search_documents", "an import rebuilds the search index"),
    ("search_postings", "an import rebuilds the search index"),
    ("server_facts", "each server writes its own values"),
];

/// Adds skills, notes, a role, a token, a cybo, a file and sessions, to fill the exported tables.
pub fn seed_all_tables(world: &World) {
    // Installing the skill twice gives it two versions.
    for description in ["Ships it.", "Ships it well."] {
        world.write_skill("ship", description);
        world.write("ship/data.bin", [0, 255]);
        world.run_ok("cyborgy skills install ../ship");
    }

    let notes: String = (0..450).map(|number| format!("- Note {number} é\n")).collect();
    world.write("notes.md", notes);
    let old_note_id = world.run_ok("cyborgy memory add old --tag a --pin --scope user");
    world.run_ok("cyborgy memory import ../notes.md");
    world.run_ok(&format!("cyborgy memory add new --replaces {old_note_id}"));

    world.run_ok("cyborgy roles create r --skill ship --instructions Go");
    world.run_ok("cyborgy mcp add mine --global -- a");
    world.run_ok("cyborgy mcp add pager --role r -- b");
    world.write("home/rules.md", "Be brief.");
    world.run_ok("cyborgy instructions add ../home/rules.md");
    world.run_ok("cyborgy roles assign r");
    world.run_ok("cyborgy workspace share");
    world.run_ok("cyborgy tokens create ci --role r --days 9");
    world.run_ok("cybo init --name Atlas");
    world.run_ok("cyborgy cybo import");

    let mut mcp = world.connect_mcp();
    mcp.call("send_file_to_user", json!({"path": "soul.md"}));
    mcp.close();

    let _worker = world.start_worker("");
    let session_id = world.run_ok("cyborgy cybo spawn atlas --agent mock");
    for turn in 0..12 {
        world.run_ok(&format!("cyborgy sessions send {session_id} --wait {turn}"));
    }
}

/// Calls `work` with a direct connection to the world's local store, and returns its result.
pub fn with_store<T>(world: &World, work: impl AsyncFnOnce(&mut SqliteConnection) -> T) -> T {
    let options = SqliteConnectOptions::new().filename(world.path("home/.cyborgy/store.db"));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async {
        let mut db = SqliteConnection::connect_with(&options).await.unwrap();
        work(&mut db).await
    })
}

/// Runs SQL directly on the world's local store.
pub fn execute_sql(world: &World, sql: &str) {
    with_store(world, async |db| sqlx::query(AssertSqlSafe(sql)).execute(db).await.unwrap());
}

/// Returns the rows of every table, by table name. Each row is one string, and they are sorted.
fn read_all_tables(world: &World) -> BTreeMap<String, Vec<String>> {
    // For each table, this builds an SQL expression that concatenates all the columns of a row.
    const ROW_EXPRESSIONS_SQL: &str = "
        SELECT tables.name, string_agg('quote(' || columns.name || ')', ' || ')
        FROM sqlite_schema AS tables, pragma_table_info(tables.name) AS columns
        WHERE tables.type = 'table'
        GROUP BY tables.name";

    with_store(world, async |db| {
        let row_expressions: Vec<(String, String)> =
            sqlx::query_as(ROW_EXPRESSIONS_SQL).fetch_all(&mut *db).await.unwrap();
        let mut rows_by_table = BTreeMap::new();
        for (table, row_expression) in row_expressions {
            // The tokens behind browser sessions and sign-in links are not worth exporting.
            let filter = if table == "tokens" { "WHERE kind IN ('login', 'created')" } else { "" };
            let sql = format!("SELECT {row_expression} FROM {table} {filter} ORDER BY 1");
            let rows = sqlx::query_scalar(AssertSqlSafe(sql)).fetch_all(&mut *db).await.unwrap();
            rows_by_table.insert(table, rows);
        }
        rows_by_table
    })
}

fn import_from_stdin(world: &World, dump: &str) -> RunOutput {
    world.command_line("cyborgy import -").run_with_input(dump.as_bytes())
}

/// Adds a member to the server, and returns a world in which they are logged in. All members use
/// the same workspace.
fn member_world(server: &Server, name: &str) -> World {
    let mut world = World::with_local_store();
    world.set_env("CYBORGY_WORKSPACE", "github.com/acme/app");
    server.add_member(name, &world);
    world
}

#[test]
fn every_table_is_restored_from_a_dump_or_is_listed_as_left_out() {
    let server = Server::start();
    let ana = World::with_local_store();
    let copy = World::with_local_store();
    server.add_member("ana", &ana);
    seed_all_tables(&ana);

    // Add the owner's data: a note, an API that is granted to a role, and a password.
    server.world.run_ok("cyborgy memory add owners");
    server.world.write("app/api.json", crate::apis::openapi_document().to_string());
    let mut add_api = server.world.command_line(
        "cyborgy apis add pets --spec api.json --base-url https://a.example --secret-stdin",
    );
    add_api.run_with_input(b"a-key").assert_success();
    server.world.run_ok("cyborgy roles edit r --api pets");
    WebSession::accept_invite(&server.world.run_ok("cyborgy users reset owner"));

    let dump = server.world.run_ok("cyborgy export");
    let first_import = import_from_stdin(&copy, &dump).assert_success();
    assert!(first_import.stderr.starts_with(
        "Added 1 API, 2 MCP servers, 1 cybo, 62 events, 1 file, 1 instructions file, 453 notes"
    ));
    let second_import = import_from_stdin(&copy, &dump).assert_success();
    assert!(second_import.stderr.starts_with("Added nothing."));

    let mut original = read_all_tables(&server.world);
    let mut restored = read_all_tables(&copy);
    for (table, _reason) in LEFT_OUT {
        original.remove(table).unwrap();
        restored.remove(table).unwrap();
    }
    for (table, rows) in &original {
        assert!(!rows.is_empty(), "fill `{table}` in `seed_all_tables`, or list it in LEFT_OUT");
        assert!(*rows == restored[table], "`{table}` is not exported whole");
    }
    assert_eq!(copy.json_column("cyborgy skills search ships", "name"), ["ship"]);
}

#[test]
fn a_local_dump_imported_on_a_server_belongs_to_the_user_who_imports_it() {
    let server = Server::start();
    let laptop = World::with_local_store();
    seed_all_tables(&laptop);
    laptop.run_ok("cyborgy export --output dump.jsonl");
    // Add a byte order mark and CRLF line endings, as an editor on Windows might.
    let dump = format!("\u{feff}{}", laptop.read("app/dump.jsonl").replace('\n', "\r\n"));
    server.world.run_ok("cyborgy roles create r --instructions Theirs");

    for name in ["ana", "bo"] {
        let mut world = World::with_local_store();
        let workspace = laptop.run_json("cyborgy workspace show");
        world.set_env("CYBORGY_WORKSPACE", workspace["id"].as_str().unwrap());
        server.add_member(name, &world);
        world.write("app/my dump.jsonl", &dump);

        let output = world.run("cyborgy import 'my dump.jsonl'").assert_success();
        assert!(output.stderr.contains("a different role `r`"), "{output}");
        assert!(
            output.stderr.contains("left out 1 token, 1 user, 1 workspace setting"),
            "{output}"
        );
        let second_import = world.run_json("cyborgy import 'my dump.jsonl'");
        assert_eq!(second_import["added"], json!({}));

        assert_eq!(world.json_column("cyborgy memory list", "author"), vec![name; 451]);
        assert_eq!(world.json_column("cyborgy memory search 449", "text"), ["Note 449 é"]);
        assert_eq!(world.run_json("cyborgy workspace show")["role"]["instructions"], "Theirs");
    }
}

#[test]
fn importing_a_damaged_dump_fails_and_the_intact_one_can_still_be_imported() {
    let laptop = World::with_local_store();
    let world = World::with_local_store();
    seed_all_tables(&laptop);
    let dump = laptop.run_ok("cyborgy export");
    let lines: Vec<_> = dump.lines().collect();
    for (damaged_dump, expected_error) in [
        (lines[..100].join("\n"), "stdin:100: the dump is cut short"),
        (dump[..dump.len() - 40].to_owned(), "damaged or cut short"),
        ([&lines[..50], &lines[51..]].concat().join("\n"), "lost or gained lines"),
        (dump.replace("\"data.bin\"", "\"../data.bin\""), "is not a path inside the skill"),
        (dump.replacen(":2,", ":3,", 1), "the dump has format 3"),
        ("- a note".to_owned(), "cyborgy memory import"),
        (String::new(), "this is not a Cyborgy dump"),
    ] {
        import_from_stdin(&world, &damaged_dump).assert_failure(1, expected_error);
    }
    import_from_stdin(&world, &dump).assert_success();
    assert_eq!(world.run_ok("cyborgy export"), dump);
}

#[test]
fn an_import_publishes_no_private_note_or_rival_skill() {
    let server = Server::start();
    let mut laptop = World::with_local_store();
    let ana = member_world(&server, "ana");
    let bo = member_world(&server, "bo");
    laptop.set_env("CYBORGY_WORKSPACE", "https://github.com/Acme/App.git");
    laptop.run_ok("cyborgy memory add private");
    // Ana's laptop has two versions of a skill with the same name as the one that Bo installs.
    for (world, description) in [(&laptop, "An old draft."), (&laptop, "A draft."), (&bo, "Ships.")]
    {
        world.write_skill("ship", description);
        world.run_ok("cyborgy skills install ../ship");
    }
    ana.write("app/dump.jsonl", laptop.run_ok("cyborgy export"));
    ana.run_ok("cyborgy workspace share");
    let bos_export_before = bo.run_ok("cyborgy export");

    let output = ana.run("cyborgy import dump.jsonl").assert_success();
    assert!(output.stderr.contains("left out 1 private note of github.com/acme/app"), "{output}");
    assert!(bo.json_column("cyborgy memory list", "text").is_empty());
    assert_eq!(bo.run_ok("cyborgy export"), bos_export_before);

    ana.run_ok("cyborgy import dump.jsonl --publish");
    assert_eq!(bo.json_column("cyborgy memory list", "text"), ["private"]);
    server.world.run_ok("cyborgy users remove ana --unshare");
    assert!(bo.json_column("cyborgy memory list", "text").is_empty());
}

#[test]
fn an_old_backup_brings_back_no_token_or_sharing_that_was_ended() {
    let server = Server::start();
    let mut ana = member_world(&server, "ana");
    let bo = member_world(&server, "bo");
    ana.run_ok("cyborgy memory add mine");
    ana.run_ok("cyborgy workspace share");
    let ci_token = ana.run_ok("cyborgy tokens create ci");
    server.world.run_ok("cyborgy export --direct --output backup.jsonl");

    ana.run_ok("cyborgy tokens revoke ci");
    ana.run_ok("cyborgy workspace unshare");
    // Resetting Ana's account revokes her login token as well.
    WebSession::accept_invite(&server.world.run_ok("cyborgy users reset ana"));

    let output = server.world.run("cyborgy import backup.jsonl --direct").assert_success();
    assert!(output.stderr.contains("left out 2 tokens, 1 workspace setting"), "{output}");
    assert!(bo.json_column("cyborgy memory list", "text").is_empty());
    ana.run("cyborgy whoami").assert_failure(1, "token");
    ana.set_env("CYBORGY_TOKEN", ci_token);
    ana.run("cyborgy whoami").assert_failure(1, "token");
}

#[test]
fn a_members_dump_imported_by_an_owner_is_restored_to_that_member() {
    let old_server = Server::start();
    let new_server = Server::start();
    let ana_on_old_server = member_world(&old_server, "ana");
    let ana_on_new_server = member_world(&new_server, "ana");
    ana_on_old_server.run_ok("cyborgy memory add private --scope user");

    new_server.world.write("app/ana.jsonl", ana_on_old_server.run_ok("cyborgy export"));
    new_server.world.run_ok("cyborgy import ana.jsonl --direct");
    assert!(new_server.world.json_column("cyborgy memory list", "text").is_empty());
    assert_eq!(ana_on_new_server.json_column("cyborgy memory list", "text"), ["private"]);
}

#[test]
fn exporting_a_store_that_does_not_exist_fails() {
    let world = World::with_local_store();
    for options in ["--direct", "--database typo.db"] {
        world.run(&format!("cyborgy export {options}")).assert_failure(1, "there is no store at");
    }
}
