//! Tests on machines that lack disk space, memory, permissions or a home directory.

use std::fs::{self, Permissions};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};

use rig::http::send;
use rig::{Server, World};
use serde_json::json;

/// The prefix that runs a command without root's privileges, under a user id that has no account.
const AS_UNPRIVILEGED_USER: &str = "unshare --user --map-user=54321 --map-group=54321";

const MIB: usize = 1 << 20;

/// Returns a machine with the system's tools, fakes for Claude Code and Codex, and a project folder
/// that looks like a Git repository.
pub fn world_with_fake_agents() -> World {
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

/// Returns the peak resident memory of the server's process, in MiB.
pub fn peak_memory_mib(server: &Server) -> usize {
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
