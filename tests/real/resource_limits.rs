//! Machines that are short of disk, memory, rights or a home.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};

use rig::http::send;
use rig::{Ran, Run, Server, World};
use serde_json::{Map, json};

/// With a number that no account has, and none of root's powers.
const AS_NOBODY: &str = "unshare --user --map-user=54321 --map-group=54321";
/// Of address space, in KiB.
const MEMORY_CAP: usize = 900_000;

fn world() -> World {
    let mut world = World::embedded().with_scripted_claude();
    world.append_to_path("/usr/bin:/bin");
    world.stand_in("codex");
    world.write("app/.git/HEAD", "ref: refs/heads/main\n");
    world
}

#[test]
fn a_full_disk_is_named_and_loses_nothing() {
    let world = world();
    world.script(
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
    let said = world.ok("unshare --mount fill");
    assert_eq!(said.matches("hint: free some disk space").count(), 3, "{said}");
    assert!(
        said.contains("before") && said.contains("after") && !said.contains("during"),
        "{said}"
    );
}

#[test]
fn a_full_disk_leaves_no_half_file_and_the_last_run_resumable() {
    let world = world();
    world.script(
        "fill",
        r#"set -e; mount -t tmpfs -o size=1m none "$PWD"; cd "$PWD"
        fill() { cat /dev/zero >filler || true; }
        fill; cybervisor init && exit 1; test -z "$(find . -type f -empty ! -name filler)"
        rm filler; cybervisor init; cybervisor run it --agent mock --end-before Implement
        fill; cybervisor other --agent mock && exit 1
        rm filler; cybervisor resume"#,
    );
    world.ok("unshare --mount fill");
}

#[test]
fn an_ordinary_user_can_do_everything() {
    let world = world();
    world.write_skill("ship", "Ships it.");
    world.script(
        "work",
        "set -e; test $(id -u) = 54321; trap 'cyborgy worker stop' EXIT
        cyborgy memory add note; cyborgy skills install ../ship; cyborgy codex
        cyborgy skills remove ship; cyborgy codex; rm -r ~/.cache; cybervisor run it --agent mock
        cyborgy worker start; cyborgy sessions start --agent claude --wait hello",
    );
    assert!(world.ok(&format!("{AS_NOBODY} work")).contains("Done."));
}

#[test]
fn a_read_only_home_is_named_and_other_folders_will_do() {
    let mut world = world();
    fs::set_permissions(world.path("home"), Permissions::from_mode(0o500)).unwrap();
    let lines = ["cyborgy memory add note", "cyborgy codex", "cybervisor run it --agent mock"];
    for line in lines {
        world.run(&format!("{AS_NOBODY} {line}")).failed(1, "Permission denied");
    }
    elsewhere(&mut world);
    lines.iter().for_each(|line| _ = world.ok(&format!("{AS_NOBODY} {line}")));
}

#[test]
fn with_no_home_at_all_other_folders_will_do() {
    let mut world = world();
    world.unset("HOME");
    world.run(&format!("{AS_NOBODY} cyborgy memory list")).failed(1, "set HOME, or CYBORGY_HOME");
    elsewhere(&mut world);
    for line in ["cyborgy memory add note", "cyborgy claude", "cybervisor run it --agent mock"] {
        world.ok(&format!("{AS_NOBODY} {line}"));
    }
}

fn elsewhere(world: &mut World) {
    for name in ["CYBORGY_HOME", "CYBORGY_DATA_HOME", "CYBORGY_CACHE_HOME"] {
        world.set(name, world.path(name));
    }
}

#[test]
fn a_device_or_a_pipe_is_written_to_and_not_replaced() {
    let world = world();
    let dump = world.ok("sh -c 'mkfifo pipe; cat pipe & cyborgy export --output pipe'");
    assert!(dump.starts_with("{\"cyborgy_dump\":1"));
    assert!(world.path("app/pipe").metadata().unwrap().file_type().is_fifo());
}

#[test]
fn a_file_at_its_limit_is_taken_and_a_far_larger_one_refused_within_little_memory() {
    const KIB: usize = 1 << 10;
    const MIB: usize = 1 << 20;
    let api = r#"{"openapi": "3.0.3", "servers": [{"url": "https://a.example"}], "paths": {"/a": {"get": {}}}}"#;
    let pipeline = "stages: [{name: A, command: 'true'}]\n";
    // Each file is its start, and then blanks.
    for (file, start, limit, line) in [
        ("note", "A note", 64 * KIB, "cyborgy memory add - <note"),
        ("notes.md", "A note\n", 8 * MIB, "cyborgy memory import notes.md"),
        ("a.jsonl", r#"{"text": "A note"}"#, 64 * MIB, "cyborgy memory import a.jsonl"),
        ("ship/data", "", 50 * MIB - KIB, "cyborgy skills install ./ship"),
        ("role.md", "Review", MIB, "cyborgy roles create r --instructions-file role.md"),
        ("prompt", "Do it", MIB, "cybervisor run --agent mock --end-after Spec <prompt"),
        ("cybervisor.yaml", pipeline, 4 * MIB, "cybervisor validate"),
        ("../home/.cyborgy/config.toml", "", 4 * MIB, "cyborgy config show"),
        ("api.json", api, 32 * MIB, "cyborgy apis add a --spec api.json"),
    ] {
        let world = world();
        world.write_skill("app/ship", "Ships it.");
        let path = world
            .write(&format!("app/{file}"), start.to_owned() + &" ".repeat(limit - start.len()));
        capped(&world, line).succeeded();
        File::options().write(true).open(path).unwrap().set_len(64 << 30).unwrap();
        capped(&world, line).failed(1, " is limited to ");
    }
}

#[test]
fn a_count_at_its_limit_is_taken_and_a_far_larger_one_refused_within_little_memory() {
    let skill = |world: &World, files: usize| {
        world.write_skill("app/ship", "Ships it.");
        (1..files).for_each(|number| _ = world.write(&format!("app/ship/{number}"), "data"));
    };
    let api = |world: &World, operations: usize| {
        let paths = Map::from_iter((0..operations).map(|n| (format!("/{n}"), json!({"get": {}}))));
        world.write("app/api.json", json!({"openapi": "3.0.3", "paths": paths}).to_string());
    };
    let pipeline = |world: &World, stages: usize| {
        let stage = |number| json!({"name": format!("S{number}"), "command": "true"});
        let stages = Vec::from_iter((0..stages).map(stage));
        world.write("app/cybervisor.yaml", json!({"stages": stages}).to_string());
    };
    for (write, limit, line) in [
        (skill as fn(&World, usize), 5000, "cyborgy skills install ./ship"),
        (api, 20_000, "cyborgy apis add a --spec api.json --base-url https://a.example"),
        (pipeline, 1000, "cybervisor validate"),
    ] {
        let world = world();
        write(&world, 5 * limit);
        capped(&world, line).failed(1, " is limited to ");
        fs::remove_dir_all(&world.cwd).and_then(|()| fs::create_dir(&world.cwd)).unwrap();
        write(&world, limit);
        capped(&world, line).succeeded();
    }
}

#[test]
fn a_line_with_no_end_is_refused_within_little_memory() {
    let world = world();
    capped(&world, "cyborgy import - </dev/zero").failed(1, " is limited to 128 MiB");
    let result = json!({"type": "result", "subtype": "success", "is_error": false});
    fs::remove_file(world.path("bin/claude")).unwrap();
    world.script("claude", &format!("head -c 1000M /dev/zero; echo; echo '{result}'"));
    world.write("app/cybo.json", json!({"slug": "a", "name": "A", "engine": "claude"}).to_string());
    assert!(capped(&world, "cybo hello").succeeded().stderr.contains("a line was skipped"));
}

#[test]
fn an_api_whose_operations_share_a_large_schema_takes_little_memory() {
    let world = world();
    let fields = Map::from_iter((0..150).map(|n| (format!("field{n}"), json!({"type": "string"}))));
    let body = json!({"content": {"application/json": {"schema": {"$ref": "#/thing"}}}});
    let path = |n| (format!("/things{n}"), json!({"put": {"requestBody": body}}));
    let paths = Map::from_iter((0..9000).map(path));
    let api = json!({"openapi": "3.0.3", "paths": paths, "thing": {"properties": fields}});
    world.write("app/api.json", api.to_string());
    capped(&world, "cyborgy apis add a --spec api.json --base-url https://a.example").succeeded();
}

#[test]
fn a_small_file_that_would_swell_is_refused_within_little_memory() {
    let world = world();
    let headings: String =
        (1..=6).map(|level| format!("{} {}\n", "#".repeat(level), "a".repeat(200))).collect();
    world.write("app/notes.md", headings + &"- a\n".repeat(500_000));
    let variables =
        (0..40).map(|n| (format!("v{n}"), json!({"default": format!("{{v{0}}}{{v{0}}}", n + 1)})));
    let server = json!({
        "url": "https://a.example/{v0}",
        "variables": Map::from_iter(variables),
    });
    world.write("app/api.json", json!({"openapi": "3.0.3", "servers": [server]}).to_string());
    for (line, cause) in
        [("memory import notes.md", " is limited to "), ("apis add a --spec api.json", "variable")]
    {
        capped(&world, &format!("cyborgy {line}")).failed(1, cause);
    }
}

fn capped(world: &World, line: &str) -> Ran {
    world.command("/bin/sh").args(["-c", &format!("ulimit -v {MEMORY_CAP}; {line}")]).run()
}

#[test]
fn a_large_skill_reaches_many_launches_through_a_server_of_little_memory() {
    let mut server = Server::start();
    let status = format!("/proc/{}/status", server.process.id());
    let peak_mib = || {
        let status = std::fs::read_to_string(&status).unwrap();
        let kib = |name: &str| {
            let line = status.lines().find(|line| line.starts_with(name)).unwrap();
            line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap()
        };
        // The code of a debug build alone takes tens of megabytes.
        let is_release = std::env::var_os("CYBORGY_TEST_BINARY").is_some();
        (kib("VmHWM") - if is_release { 0 } else { kib("RssFile") }) >> 10
    };
    let data: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(49 << 20).collect();
    let machines = ["author", "a", "b", "c"].map(|name| server.client(name));
    machines[0].write_skill("large", "A large skill.");
    machines[0].write("large/data.bin", &data);
    machines[0].ok("cyborgy skills install ../large --global");
    let requests = || server.log().matches("\"skills/").count();
    let before = requests();
    let sync = |world: &World| world.ok("cyborgy workspace sync");
    let plugin = sync(&machines[0]);
    assert!(std::fs::read(format!("{plugin}/skills/large/data.bin")).unwrap() == data);
    let per_download = requests() - before;

    std::thread::scope(|scope| {
        for launch in 0..12 {
            let world = &machines[1 + launch % 3];
            scope.spawn(move || sync(world));
        }
    });
    assert_eq!(requests() - before, 4 * per_download, "each machine downloads it once");

    let token = format!("Bearer {}", server.token("agent"));
    let browser = server.join_as_owner();
    let load = json!({"name": "load_skill", "arguments": {"name": "large"}});
    let load = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": load});
    let headers = [
        ("Authorization", &*token),
        ("Content-Type", "application/json"),
        ("Accept", "application/json, text/event-stream"),
    ];
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                let url = format!("{}/mcp?workspace=any", server.url);
                assert!(send("POST", &url, &headers, &load.to_string()).body.contains("data.bin"));
                let page = browser.send("GET", &format!("{}/skills/large", server.url), "");
                assert!(page.body.contains("data.bin"));
            });
        }
    });
    assert!(machines[1].ok("cyborgy export").len() > 2 * data.len());
    assert!(peak_mib() < 150, "the server took {} MiB", peak_mib());
}
