//! Tests on machines that lack disk space, memory, permissions or a home directory.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};

use rig::http::send;
use rig::{RunExt, RunOutput, Server, World};
use serde_json::{Map, json};

/// The prefix that runs a command without root's privileges, under a user id that has no account.
const AS_UNPRIVILEGED_USER: &str = "unshare --user --map-user=54321 --map-group=54321";
/// The limit that [`run_with_memory_limit`] puts on a command's address space.
const MAX_ADDRESS_SPACE_KIB: usize = 900_000;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const GIB: u64 = 1 << 30;

/// Returns a machine with the system's tools, fakes for Claude Code and Codex, and a project folder
/// that looks like a Git repository.
fn world_with_fake_agents() -> World {
    let mut world = World::with_local_store().with_scripted_claude();
    world.append_to_path("/usr/bin:/bin");
    world.install_stand_in("codex");
    world.write("app/.git/HEAD", "ref: refs/heads/main\n");
    world
}

/// Points Cyborgy's own directories at locations outside the user's home.
fn use_dirs_outside_home(world: &mut World) {
    for variable in ["CYBORGY_HOME", "CYBORGY_DATA_HOME", "CYBORGY_CACHE_HOME"] {
        world.set_env(variable, world.path(variable));
    }
}

/// Runs a shell command line with at most [`MAX_ADDRESS_SPACE_KIB`] of address space.
fn run_with_memory_limit(world: &World, line: &str) -> RunOutput {
    let script = format!("ulimit -v {MAX_ADDRESS_SPACE_KIB}; {line}");
    world.command("/bin/sh").args(["-c", &script]).run()
}

#[test]
fn a_full_disk_is_named_and_loses_nothing() {
    let world = world_with_fake_agents();
    // The script mounts a small home and fills it. Changing the config, overwriting a backup and
    // adding a note must then each fail, and leave the existing data as it is.
    world.install_script(
        "fill",
        r#"mount -t tmpfs -o size=4m none "$HOME" && cyborgy memory add before >/dev/null
        cyborgy config set-url https://a.example 2>/dev/null && cyborgy export --direct -o ~/backup 2>/dev/null
        cat ~/.cyborgy/config.toml ~/backup >files; cat /dev/zero >~/filler 2>/dev/null
        for line in "config set-url https://b.example" "export --direct -o backup-link"; do
            ln -sf ~/backup backup-link; cyborgy $line 2>&1 && exit 1
        done
        cat ~/.cyborgy/config.toml ~/backup | cmp - files && rm ~/.cyborgy/config.toml || exit 1
        cat /dev/zero >>~/filler 2>/dev/null; cyborgy memory add during 2>&1 && exit 1
        rm ~/filler && cyborgy memory add after >/dev/null && cyborgy memory list"#,
    );
    let output = world.run_ok("unshare --mount fill");
    assert_eq!(output.matches("hint: free some disk space").count(), 3, "{output}");
    assert!(output.contains("before"), "{output}");
    assert!(output.contains("after"), "{output}");
    assert!(!output.contains("during"), "{output}");
}

#[test]
fn a_full_disk_leaves_no_partial_file_and_keeps_the_last_run_resumable() {
    let world = world_with_fake_agents();
    // The script mounts a small project folder, and fills it before `init` and before a second run.
    world.install_script(
        "fill",
        r#"set -e; mount -t tmpfs -o size=1m none "$PWD"; cd "$PWD"
        fill() { cat /dev/zero >filler || true; }
        fill; cybervisor init && exit 1; test -z "$(find . -type f -empty ! -name filler)"
        rm filler; cybervisor init; cybervisor run it --agent mock --end-before Implement
        fill; cybervisor other --agent mock && exit 1
        rm filler; cybervisor resume"#,
    );
    world.run_ok("unshare --mount fill");
}

#[test]
fn an_unprivileged_user_can_do_everything() {
    let world = world_with_fake_agents();
    world.write_skill("ship", "Ships it.");
    world.install_script(
        "work",
        "set -e; test $(id -u) = 54321; trap 'cyborgy worker stop' EXIT
        cyborgy memory add note; cyborgy skills install ../ship; cyborgy codex
        cyborgy skills remove ship; cyborgy codex; rm -r ~/.cache; cybervisor run it --agent mock
        cyborgy worker start; cyborgy sessions start --agent claude --wait hello",
    );
    let output = world.run_ok(&format!("{AS_UNPRIVILEGED_USER} work"));
    assert!(output.contains("Done."));
}

#[test]
fn a_read_only_home_is_reported_and_other_directories_can_replace_it() {
    let mut world = world_with_fake_agents();
    fs::set_permissions(world.path("home"), Permissions::from_mode(0o500)).unwrap();
    let lines = ["cyborgy memory add note", "cyborgy codex", "cybervisor run it --agent mock"];
    for line in lines {
        world.run(&format!("{AS_UNPRIVILEGED_USER} {line}")).assert_failure(1, "Permission denied");
    }

    use_dirs_outside_home(&mut world);
    for line in lines {
        world.run_ok(&format!("{AS_UNPRIVILEGED_USER} {line}"));
    }
}

#[test]
fn a_missing_home_is_reported_and_other_directories_can_replace_it() {
    let mut world = world_with_fake_agents();
    world.unset_env("HOME");
    world
        .run(&format!("{AS_UNPRIVILEGED_USER} cyborgy memory list"))
        .assert_failure(1, "set HOME, or CYBORGY_HOME");

    use_dirs_outside_home(&mut world);
    for line in ["cyborgy memory add note", "cyborgy claude", "cybervisor run it --agent mock"] {
        world.run_ok(&format!("{AS_UNPRIVILEGED_USER} {line}"));
    }
}

#[test]
fn export_writes_to_a_named_pipe_without_replacing_it() {
    let world = world_with_fake_agents();
    let dump = world.run_ok("sh -c 'mkfifo pipe; cat pipe & cyborgy export --output pipe'");
    assert!(dump.starts_with("{\"cyborgy_dump\":2"));
    assert!(world.path("app/pipe").metadata().unwrap().file_type().is_fifo());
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
        ("api.json", api_spec, 32 * MIB, "cyborgy apis add a --spec api.json"),
    ] {
        let world = world_with_fake_agents();
        world.write_skill("app/ship", "Ships it.");
        let padding = " ".repeat(max_bytes - content.len());
        let path = world.write(&format!("app/{file}"), content.to_owned() + &padding);
        run_with_memory_limit(&world, line).assert_success();

        // The enlarged file is sparse, so it takes no more disk space.
        File::options().write(true).open(path).unwrap().set_len(64 * GIB).unwrap();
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

#[test]
fn a_count_at_its_limit_is_accepted_and_a_far_larger_one_is_refused_in_little_memory() {
    type WriteInput = fn(&World, usize);
    let cases: [(WriteInput, usize, &str); 3] = [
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

        fs::remove_dir_all(&world.cwd).unwrap();
        fs::create_dir(&world.cwd).unwrap();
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

/// Returns the peak resident memory of the server's process, in MiB.
fn peak_memory_mib(server: &Server) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", server.process.id())).unwrap();
    let field_kib = |name: &str| {
        let line = status.lines().find(|line| line.starts_with(name)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap()
    };
    // The code of a debug build alone takes tens of megabytes, so mapped files are not counted.
    let is_release = std::env::var_os("CYBORGY_TEST_BINARY").is_some();
    let ignored_kib = if is_release { 0 } else { field_kib("RssFile") };
    (field_kib("VmHWM") - ignored_kib) / 1024
}

/// Requests the skill `large` from eight threads at once, both over MCP and as a web page.
fn view_large_skill_concurrently(server: &mut Server) {
    let authorization = format!("Bearer {}", server.create_token("agent"));
    let web_session = server.join_as_owner();
    let params = json!({"name": "load_skill", "arguments": {"name": "large"}});
    let request = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params});
    let headers = [
        ("Authorization", authorization.as_str()),
        ("Content-Type", "application/json"),
        ("Accept", "application/json, text/event-stream"),
    ];
    let mcp_url = format!("{}/mcp?workspace=any", server.url);
    let page_url = format!("{}/skills/large", server.url);
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                let response = send("POST", &mcp_url, &headers, &request.to_string());
                assert!(response.body.contains("data.bin"));
                let page = web_session.send("GET", &page_url, "");
                assert!(page.body.contains("data.bin"));
            });
        }
    });
}

#[test]
fn a_server_delivers_a_large_skill_to_many_launches_in_little_memory() {
    let mut server = Server::start();
    let data: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(49 * MIB).collect();
    let author = server.new_client("author");
    let other_clients = ["a", "b", "c"].map(|name| server.new_client(name));
    author.write_skill("large", "A large skill.");
    author.write("large/data.bin", &data);
    author.run_ok("cyborgy skills install ../large --global");

    // The author syncs alone first, which shows how many requests one download takes.
    let count_skill_requests = || server.log().matches("\"skills/").count();
    let requests_before = count_skill_requests();
    let sync = |world: &World| world.run_ok("cyborgy workspace sync");
    let plugin_dir = sync(&author);
    assert!(fs::read(format!("{plugin_dir}/skills/large/data.bin")).unwrap() == data);
    let requests_per_download = count_skill_requests() - requests_before;

    std::thread::scope(|scope| {
        for launch in 0..12 {
            let world = &other_clients[launch % other_clients.len()];
            scope.spawn(move || sync(world));
        }
    });
    assert_eq!(
        count_skill_requests() - requests_before,
        4 * requests_per_download,
        "each machine downloads it once"
    );

    view_large_skill_concurrently(&mut server);
    assert!(other_clients[0].run_ok("cyborgy export").len() > 2 * data.len());
    let peak_mib = peak_memory_mib(&server);
    assert!(peak_mib < 150, "the server took {peak_mib} MiB");
}
