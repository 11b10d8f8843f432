//! Tries the limits on input, just under and far over, with little memory.

use std::fs::{self, File};
use std::path::Path;

use rig::{MockHttpServer, RunExt, RunOutput, Server, World};
use serde_json::{Map, Value, json};

use crate::commit_all;
use crate::resource_limits::{peak_memory_mib, world_with_fake_agents};

/// The limit that [`run_with_memory_limit`] puts on a command's address space.
const MAX_ADDRESS_SPACE_KIB: usize = 900_000;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const GIB: u64 = 1 << 30;

/// Runs a shell command line with at most [`MAX_ADDRESS_SPACE_KIB`] of address space.
fn run_with_memory_limit(world: &World, line: &str) -> RunOutput {
    let script = format!("ulimit -v {MAX_ADDRESS_SPACE_KIB}; {line}");
    world.command("/bin/sh").args(["-c", &script]).run()
}

/// Makes a file far larger than any limit. It is sparse, so it takes no more disk space.
fn enlarge(path: &Path) {
    File::options().write(true).open(path).unwrap().set_len(64 * GIB).unwrap();
}

#[test]
fn a_file_at_its_limit_is_taken_and_a_far_larger_one_refused_within_little_memory() {
    let api_spec = concat!(
        r#"{"openapi": "3.0.3", "servers": [{"url": "https://a.example"}], "#,
        r#""paths": {"/a": {"get": {}}}}"#,
    );
    let pipeline = "stages: [{name: A, command: 'true'}]\n";
    for (file, content, max_bytes, line) in [
        ("note", "A note", 64 * KIB, "cyborgy memory add - <note"),
        ("notes.md", "A note\n", 8 * MIB, "cyborgy memory import notes.md"),
        ("a.jsonl", r#"{"text": "A note"}"#, 64 * MIB, "cyborgy memory import a.jsonl"),
        ("ship/data", "", 50 * MIB - KIB, "cyborgy skills install ./ship"),
        ("role.md", "Review", MIB, "cyborgy roles create r --instructions-file role.md"),
        ("prompt", "Do it", MIB, "cybervisor run --agent mock --end-after Spec <prompt"),
        ("cybervisor.yaml", pipeline, 4 * MIB, "cybervisor validate"),
        ("../home/.cyborgy/config.toml", "", 4 * MIB, "cyborgy config show"),
        ("cyborgy.toml", "", 4 * MIB, "cyborgy trust --yes"),
        ("rules.md", "Write tests", 95 * KIB, "cyborgy instructions add rules.md"),
        ("api.json", api_spec, 32 * MIB, "cyborgy apis add a --spec api.json"),
    ] {
        let world = world_with_fake_agents();
        world.write_skill("app/ship", "Ships it.");
        let padding = " ".repeat(max_bytes - content.len());
        let path = world.write(&format!("app/{file}"), content.to_owned() + &padding);
        run_with_memory_limit(&world, line).assert_success();

        enlarge(&path);
        run_with_memory_limit(&world, line).assert_failure(1, " is limited to ");
    }
}

fn write_skill_with_files(world: &World, file_count: usize) {
    world.write_skill("app/ship", "Ships it.");
    // The numbers start at 1 because `SKILL.md` counts as a file.
    for number in 1..file_count {
        world.write(&format!("app/ship/{number}"), "data");
    }
}

fn write_api_with_operations(world: &World, operation_count: usize) {
    let paths: Map<_, _> =
        (0..operation_count).map(|number| (format!("/{number}"), json!({"get": {}}))).collect();
    world.write("app/api.json", json!({"openapi": "3.0.3", "paths": paths}).to_string());
}

fn write_pipeline_with_stages(world: &World, stage_count: usize) {
    let stages: Vec<_> = (0..stage_count)
        .map(|number| json!({"name": format!("S{number}"), "command": "true"}))
        .collect();
    world.write("app/cybervisor.yaml", json!({"stages": stages}).to_string());
}

fn write_api_in_files(world: &World, file_count: usize) {
    let mut paths = Map::new();
    // The numbers start at 1 because `api.json` counts as a file.
    for number in 1..file_count {
        world.write(&format!("app/{number}.json"), json!({"get": {}}).to_string());
        paths.insert(format!("/{number}"), json!({"$ref": format!("{number}.json")}));
    }
    world.write("app/api.json", json!({"openapi": "3.0.3", "paths": paths}).to_string());
}

fn write_allowed_paths(world: &World, path_count: usize) {
    let mut options = String::new();
    for number in 0..path_count {
        world.write(&format!("app/{number}/file"), "");
        options += &format!("--allow-write {number} ");
    }
    world.write("app/options", options);
}

fn write_mcp_server_names(world: &World, server_count: usize) {
    world.write(
        "app/names",
        String::from_iter((0..server_count).map(|number| format!("s{number} "))),
    );
}

#[test]
fn a_count_at_its_limit_is_accepted_and_a_far_larger_one_is_refused_in_little_memory() {
    type WriteInput = fn(&World, usize);
    let cases: [(WriteInput, usize, &str); 6] = [
        (
            write_api_in_files,
            10_000,
            "cyborgy apis add a --spec api.json --base-url https://a.example",
        ),
        (write_allowed_paths, 100, "cybervisor run it --agent mock $(cat options)"),
        (
            write_mcp_server_names,
            100,
            "for name in $(cat names); do cyborgy mcp add $name -- server || exit; done",
        ),
        (write_skill_with_files, 5000, "cyborgy skills install ./ship"),
        (
            write_api_with_operations,
            20_000,
            "cyborgy apis add a --spec api.json --base-url https://a.example",
        ),
        (write_pipeline_with_stages, 1000, "cybervisor validate"),
    ];
    for (write_input, max_count, line) in cases {
        let world = world_with_fake_agents();
        write_input(&world, 5 * max_count);
        run_with_memory_limit(&world, line).assert_failure(1, " is limited to ");

        let world = world_with_fake_agents();
        write_input(&world, max_count);
        run_with_memory_limit(&world, line).assert_success();
    }
}

#[test]
fn an_overlong_line_is_refused_or_skipped_in_little_memory() {
    let world = world_with_fake_agents();
    run_with_memory_limit(&world, "cyborgy import - </dev/zero")
        .assert_failure(1, " is limited to 128 MiB");

    // This agent prints a line of 1000 MiB, and then ends its turn normally.
    let result = json!({"type": "result", "subtype": "success", "is_error": false});
    fs::remove_file(world.path("bin/claude")).unwrap();
    world.install_script("claude", &format!("head -c 1000M /dev/zero; echo; echo '{result}'"));
    world.write("app/cybo.json", json!({"slug": "a", "name": "A", "engine": "claude"}).to_string());
    let output = run_with_memory_limit(&world, "cybo hello").assert_success();
    assert!(output.stderr.contains("a line was skipped"));
}

#[test]
fn an_api_whose_operations_share_a_large_schema_takes_little_memory() {
    let world = world_with_fake_agents();
    let fields: Map<_, _> =
        (0..150).map(|number| (format!("field{number}"), json!({"type": "string"}))).collect();
    let body = json!({"content": {"application/json": {"schema": {"$ref": "#/thing"}}}});
    let paths: Map<_, _> = (0..9000)
        .map(|number| (format!("/things{number}"), json!({"put": {"requestBody": body}})))
        .collect();
    let api_spec = json!({"openapi": "3.0.3", "paths": paths, "thing": {"properties": fields}});
    world.write("app/api.json", api_spec.to_string());

    let line = "cyborgy apis add a --spec api.json --base-url https://a.example";
    run_with_memory_limit(&world, line).assert_success();
}

#[test]
fn an_api_document_at_its_limit_is_added_or_refused_within_256_mib() {
    let head = r#"{"openapi": "3.0.3", "servers": [{"url": "https://a.example"}], "paths": {"#;
    let fields: Map<_, _> =
        (0..54).map(|number| (format!("field{number}"), json!({"type": "string"}))).collect();
    let operation = |number: usize| {
        let schema = json!({"description": format!("Thing {number}"), "properties": fields});
        let body = json!({"content": {"application/json": {"schema": schema}}});
        format!(r#""/things{number}": {}"#, json!({"put": {"requestBody": body}}))
    };
    let many_operations = Vec::from_iter((0..20_000).map(operation)).join(",");
    let many_values = format!(r#""/a": {{"get": {{"tags": [{}0]}}}}"#, "0,".repeat(15 * MIB));
    let many_paths =
        Vec::from_iter((0..2 * MIB).map(|number| format!(r#""/{number}":0"#))).join(",");

    for (paths, is_accepted) in [(many_operations, true), (many_values, false), (many_paths, false)]
    {
        let world = world_with_fake_agents();
        assert!((24 * MIB..32 * MIB).contains(&paths.len()), "{}", paths.len());
        world.write("app/api.json", format!("{head}{paths}}}}}"));
        let output = world.run("time --format %M cyborgy apis add a --spec api.json");
        assert_eq!(output.status.success(), is_accepted, "{}", output.stderr);
        let peak_kib: usize = output.stderr.lines().last().unwrap().parse().unwrap();
        assert!(peak_kib * KIB < 256 * MIB, "{peak_kib} KiB");
    }
}

#[test]
fn references_that_lead_to_too_much_text_are_refused_in_little_memory() {
    // Each operation has the one large response, which is read again for it.
    let add_api = |operation_count: usize| {
        let world = world_with_fake_agents();
        let operation = json!({"get": {"responses": {"200": {"$ref": "#/large"}}}});
        let paths: Map<_, _> =
            (0..operation_count).map(|number| (format!("/{number}"), operation.clone())).collect();
        let response = json!({"description": "a".repeat(4 * MIB)});
        let api_spec = json!({"openapi": "3.0.3", "paths": paths, "large": response});
        world.write("app/api.json", api_spec.to_string());
        let line = "cyborgy apis add a --spec api.json --base-url https://a.example";
        run_with_memory_limit(&world, line)
    };
    add_api(250).assert_success();
    add_api(20_000).assert_failure(1, "references lead to is limited to 1");
}

#[test]
fn a_small_file_that_would_swell_is_refused_within_little_memory() {
    let world = world_with_fake_agents();

    // Each of the many tiny notes would get its own copy of the long headings above it.
    let headings: String =
        (1..=6).map(|level| format!("{} {}\n", "#".repeat(level), "a".repeat(200))).collect();
    world.write("app/notes.md", headings + &"- a\n".repeat(500_000));

    // Each variable expands to the next one twice, so the URL would double in length 40 times.
    let mut variables = Map::new();
    for number in 0..40 {
        let next_twice = format!("{{v{0}}}{{v{0}}}", number + 1);
        variables.insert(format!("v{number}"), json!({"default": next_twice}));
    }
    let server = json!({"url": "https://a.example/{v0}", "variables": variables});
    world.write("app/api.json", json!({"openapi": "3.0.3", "servers": [server]}).to_string());

    run_with_memory_limit(&world, "cyborgy memory import notes.md")
        .assert_failure(1, " is limited to ");
    run_with_memory_limit(&world, "cyborgy apis add a --spec api.json")
        .assert_failure(1, "variable");
}

#[test]
fn a_servers_definition_and_a_reply_are_limited() {
    let world = world_with_fake_agents();
    let add_server = |bytes| {
        let line = format!("cyborgy mcp add s{bytes} -- server {}", "a".repeat(bytes));
        run_with_memory_limit(&world, &line)
    };
    add_server(15 * KIB).assert_success();
    add_server(100 * KIB).assert_failure(1, " is limited to 16 KiB");

    let _worker = world.start_worker("");
    let id = world.run_ok("cyborgy sessions start --agent claude ASK");
    world.wait_for_session(&id, |session| session["status"] == "waiting");
    let deny = |bytes| {
        let line = format!("cyborgy sessions deny {id} --reason {}", "a".repeat(bytes));
        run_with_memory_limit(&world, &line)
    };
    deny(100 * KIB).assert_failure(1, " is limited to 16 KiB");
    deny(15 * KIB).assert_success();
}

#[test]
fn a_request_beyond_the_limit_of_standing_approvals_can_still_be_allowed_once() {
    let world = world_with_fake_agents();
    let _worker = world.start_worker("");
    let id = world.run_ok("cyborgy sessions start --agent claude ASK_FOREVER");
    let approve = |options: &str| {
        world.wait_for_session(&id, |session| session["status"] == "waiting");
        run_with_memory_limit(&world, &format!("cyborgy sessions approve {id} {options}"))
    };
    for _ in 0..200 {
        approve("--always").assert_success();
    }
    approve("--always").assert_failure(1, " is limited to 200 standing approvals");
    approve("").assert_success();
}

#[test]
fn team_notes_over_their_limit_are_named_and_do_not_stop_a_launch() {
    let world = world_with_fake_agents();
    world.write("app/cyborgy.toml", r#"notes = ["notes.md"]"#);
    let notes: String = (0..40_000).map(|number| format!("- Service n{number:<40}\n")).collect();
    assert!((2 * MIB - 64 * KIB..2 * MIB).contains(&notes.len()));
    let path = world.write("app/notes.md", notes);
    let search = "cyborgy trust --yes && cyborgy memory search n39999";
    assert!(run_with_memory_limit(&world, search).assert_success().stdout.contains("n39999"));

    enlarge(&path);
    let output = run_with_memory_limit(&world, "cyborgy codex").assert_success();
    assert!(output.stderr.contains(" is limited to 2 MiB"), "{output}");
}

#[test]
fn the_files_of_an_api_call_are_limited() {
    let world = world_with_fake_agents();
    let api = MockHttpServer::start(|_, stream| MockHttpServer::reply(stream, "200 OK", "{}"));
    let put = json!({"operationId": "put", "requestBody": {"content": {"application/zip": {}}}});
    let spec =
        json!({"openapi": "3.0.3", "servers": [{"url": api.url()}], "paths": {"/a": {"put": put}}});
    world.write("app/api.json", spec.to_string());
    world.run_ok("cyborgy apis add a --spec api.json");
    world.run_ok("cyborgy roles create writer --api a");
    world.run_ok("cyborgy roles assign writer");
    let path = world.write("app/data", "a".repeat(25 * MIB));
    let line = r#"cyborgy apis call a put '{"body": {"$file": "data"}}'"#;
    run_with_memory_limit(&world, line).assert_success();
    assert!(api.take_requests()[0].len() > 25 * MIB);

    enlarge(&path);
    run_with_memory_limit(&world, line).assert_failure(1, " is limited to 25 MiB");
}

#[test]
fn a_transcripts_record_over_its_limit_is_passed_over_and_reported() {
    let world = world_with_fake_agents();
    let long_prompt = format!("first {}", "word ".repeat(31 * MIB / 5));
    let path = world.save_claude_turn("one", "2026-03-01", "A prompt", &long_prompt);
    let search = |word| {
        run_with_memory_limit(&world, &format!("cyborgy history search {word}")).assert_success()
    };
    assert!(search("first").stdout.contains("A prompt"));

    // This adds a line of 2 GiB, and then a turn.
    File::options().write(true).open(&path).unwrap().set_len(2 * GIB).unwrap();
    world.append_json_lines("home/.claude/projects/p/one.jsonl", &[Value::Null]);
    world.save_claude_turn("one", "2026-03-02", "Another", "second");
    assert!(search("second").stdout.contains("A prompt"));
    let output = run_with_memory_limit(&world, "cyborgy history sync");
    assert!(output.stderr.contains("passed over 1 record"), "{output}");
}

#[test]
fn a_very_long_conversation_is_adopted_by_its_latest_events() {
    let world = world_with_fake_agents();
    let line = |number| json!({"type": "user", "cwd": world.cwd, "message": {"content": format!("n{number}")}});
    world.append_json_lines(
        "home/.claude/projects/p/one.jsonl",
        &Vec::from_iter((0..100_000).map(line)),
    );
    let _worker = world.start_worker("");
    let output = run_with_memory_limit(&world, "cyborgy sessions adopt last").assert_success();
    let prompts = world.event_values(output.stdout.trim(), "prompt", "/text");
    assert!(prompts.len() <= 5000 && prompts.contains(&"n99999".to_owned()), "{}", prompts.len());
}

#[test]
fn a_sessions_diff_and_a_checkpoint_of_huge_files_take_little_memory() {
    let world = world_with_fake_agents();
    fs::remove_dir_all(world.path("app/.git")).unwrap();
    world.write("home/.gitconfig", "[user]\nname = Test\nemail = test@example.com\n");
    commit_all(&world);
    world.write("home/script", "seq 4000000 >long; truncate -s 64G huge; echo small >small");
    run_with_memory_limit(&world, "cyborgy worker start").assert_success();
    let _worker = world.start_worker("");
    let id = world.run_ok("cyborgy sessions start --agent claude SCRIPT");
    world.wait_for_session(&id, |session| session["outcome"]["status"] == "completed");
    let diff = run_with_memory_limit(&world, &format!("cyborgy sessions diff {id}"))
        .assert_success()
        .stdout;
    assert!(diff.len() < 8 * MIB);
    assert!(["huge", "long", "+small"].iter().all(|text| diff.contains(text)), "{diff}");

    world.write("app/cybervisor.yaml", "stages: [{name: A, command: rm long}]");
    let output = run_with_memory_limit(&world, "cybervisor run it");
    assert!(output.stderr.contains("1 GiB"), "{output}");
    run_with_memory_limit(&world, "cybervisor undo").assert_success();
    assert!(world.read("app/long").ends_with("\n4000000\n"));
}

#[test]
fn an_upload_at_its_limit_is_taken_and_a_far_larger_one_refused_in_little_memory() {
    let mut server = Server::start();
    let browser = server.join_as_owner();
    let upload = |bytes: usize| {
        let note = r#"{"text": "A note"}"#;
        let content = note.to_owned() + &" ".repeat(bytes - note.len());
        let fields = [("workspace", "app"), ("tags", ""), ("replace", "")];
        browser.upload(&server, "/import-notes", &fields, ["file", "a.jsonl", &content]).body
    };
    assert!(upload(32 * MIB).contains("1 note, 1 new"));
    assert!(upload(300 * MIB).contains(" is limited to 32 MiB"));
    let peak_mib = peak_memory_mib(&server);
    assert!(peak_mib < 200, "the server took {peak_mib} MiB");
}
