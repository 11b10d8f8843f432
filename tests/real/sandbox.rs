//! Tests what the sandbox allows and refuses, and how a user changes that. These tests use the real
//! kernel, and a stand-in for the agent.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use rig::World;
use serde_json::{Value, json};

use crate::{commit_all, git_world};

pub const ONE_STAGE: &str = "stages: [{name: A, contract: {routes: {ok: }}}]\n";

/// Returns a repository whose pipeline has one stage, in which a sandboxed agent runs `turn_script`.
/// Beside the repository is another project, with the file `other/file`.
pub fn sandboxed_world(turn_script: &str) -> World {
    let mut world = git_world();
    world.write("app/cybervisor.yaml", ONE_STAGE);
    commit_all(&world);
    world.write("other/file", "original");
    world.install_sandboxed_agent(turn_script);
    world
}

/// Has the agent try each command, in a run that the command line `line` starts. Returns the
/// commands that succeeded.
#[track_caller]
fn allowed_commands<'a>(world: &World, line: &str, commands: &[&'a str]) -> Vec<&'a str> {
    let mut script = String::new();
    for (index, command) in commands.iter().enumerate() {
        script += &format!("({command}) >/dev/null 2>&1 && echo {index} >>\"$TMPDIR/allowed\"\n");
    }
    world.write("tmp/allowed", "");
    world.write("home/turn", script + "verdict A ok");
    world.run_ok(line);
    world
        .read("tmp/allowed")
        .lines()
        .map(|index| commands[index.parse::<usize>().unwrap()])
        .collect()
}

/// Asserts that the agent can run the commands in `allowed`, and none of those in `refused`.
#[track_caller]
fn assert_access(world: &World, line: &str, allowed: &[&str], refused: &[&str]) {
    assert_eq!(allowed_commands(world, line, &[allowed, refused].concat()), allowed);
}

const RUN: &str = "cybervisor 'do it'";
const WRITE_OTHER: &str = "echo changed >../other/file";

#[test]
fn credentials_are_hidden_also_behind_links_and_in_moved_places() {
    let mut world = sandboxed_world("");
    let files = [
        ".aws/credentials",
        ".codex/auth.json",
        ".config/gcloud/credentials.db",
        ".config/gh/hosts.yml",
        ".cyborgy/secret.key",
        ".cyborgy-dev/store.db",
        ".docker/config.json",
        ".git-credentials",
        ".gnupg/pubring.kbx",
        ".kube/config",
        "dotfiles/ssh/id_ed25519",
        "keys/linked",
        "moved/kubeconfig",
    ];
    for file in files {
        world.write(&format!("home/{file}"), "dummy");
    }
    world.write("home/.cybervisor/config.yaml", "llm: {api_key: dummy-key}");
    world.symlink("home/.ssh", "dotfiles/ssh");
    world.symlink("home/dotfiles/ssh/id_rsa", "../../keys/linked");
    world.symlink("app/key", "../home/.aws/credentials");
    world.set_env("KUBECONFIG", world.path("home/moved/kubeconfig"));
    world.write("home/dotfiles/bashrc", "");
    world.symlink("home/.bashrc", "dotfiles/bashrc");

    let reads = files.map(|file| format!("cat ~/{file}"));
    let mut refused: Vec<_> = reads.iter().map(String::as_str).collect();
    refused.extend([
        "cat ~/.cybervisor/config.yaml",
        "cat key",
        "ln ~/.git-credentials hard-link",
        "cat /proc/$PPID/environ",
        "cat /proc/self/root$HOME/.git-credentials",
    ]);
    assert_access(&world, RUN, &["cat ~/.bashrc", "cat ../other/file"], &refused);
    // Without the sandbox the same commands work, so their failure above is the sandbox's doing.
    refused.pop();
    assert_access(&world, "cybervisor 'do it' --no-sandbox", &refused, &[]);
}

#[test]
fn only_the_project_temporary_folders_and_the_agents_state_are_writable() {
    let world = sandboxed_world("");
    world.write("home/.bashrc", "");
    world.write("home/.codex/config.toml", "");
    let allowed =
        ["mkdir a; echo a >a/b; mv a/b c", "mktemp", "echo a >~/.claude/state", ": >/dev/null"];
    let refused = [
        WRITE_OTHER,
        "rm ../other/file",
        "mv ../other/file .",
        "truncate -s 0 ../other/file",
        "echo a >>~/.bashrc",
        "echo a >~/new",
        "echo a >>~/.gitconfig",
        "echo a >>~/.codex/config.toml",
        "echo a >../bin/git",
        "mknod disk b 8 0",
    ];
    assert_access(&world, RUN, &allowed, &refused);
    assert_eq!(world.read("other/file"), "original");
}

#[test]
fn the_ssh_agent_and_gits_credential_helpers_are_withheld() {
    let mut world = sandboxed_world("");
    world.set_env("SSH_AUTH_SOCK", world.path("agent.sock"));
    world.install_script("git-credential-dummy", "echo username=a; echo password=b");
    world.run_ok("git config --global credential.https://example.com.helper dummy");
    let commands =
        ["test -n \"$SSH_AUTH_SOCK\"", "echo url=https://example.com | git credential fill"];
    assert_access(&world, RUN, &[], &commands);
    assert_access(&world, "cybervisor 'do it' --no-sandbox", &commands, &[]);
}

#[test]
fn our_commands_work_inside_with_only_an_agents_rights() {
    let world = sandboxed_world("");
    world.run_ok("cyborgy memory add OUR_NOTE");
    let allowed = [
        "cyborgy memory add INNER_NOTE",
        "cyborgy memory list | grep OUR_NOTE",
        "cybervisor validate",
    ];
    let refused = [
        "cyborgy sessions list",
        "cyborgy roles create mine --instructions x",
        "env -i HOME=\"$HOME\" \"$(command -v cyborgy)\" memory list",
    ];
    assert_access(&world, RUN, &allowed, &refused);
    assert!(world.run_ok("cyborgy memory list").contains("INNER_NOTE"));
}

#[test]
fn each_landlock_abi_confines_exactly_what_the_run_says() {
    let mut world = sandboxed_world("");
    let _path_socket = UnixListener::bind(world.path("tmp/s")).unwrap();
    let abstract_name = format!("cyborgy-test-{}", std::process::id());
    let address = SocketAddr::from_abstract_name(&abstract_name).unwrap();
    let _abstract_socket = UnixListener::bind_addr(&address).unwrap();
    let connect = |address: &str| {
        format!("python3 -c 'import socket; socket.socket(socket.AF_UNIX).connect(\"{address}\")'")
    };
    let connect_to_path = connect("../tmp/s");
    let connect_to_abstract = connect(&format!("\\0{abstract_name}"));
    let empty_file = "python3 -c 'import os; os.truncate(\"../other/file\", 0)'";
    let commands =
        [WRITE_OTHER, empty_file, "kill -0 $PPID", &connect_to_abstract, &connect_to_path];

    // Each ABI refuses the first few of the commands. A cap above the kernel's ABI adds nothing, and
    // the run must not claim that it does.
    let kernel_abi = kernel_landlock_abi(&world);
    for cap in 0..=9 {
        let abi = kernel_abi.min(cap);
        let (refused_count, description) = match abi {
            0 | 1 => (0, "None, as this kernel has no usable Landlock."),
            2 => (1, "Not confined: the network, emptying files, signals, sockets."),
            3..=5 => (2, "Not confined: the network, signals, sockets."),
            6..=8 => (4, "Not confined: the network, sockets."),
            9.. => (5, "Not confined: the network."),
        };
        world.set_env("CYBORGY_LANDLOCK_ABI", cap.to_string());
        assert_eq!(allowed_commands(&world, RUN, &commands), commands[refused_count..], "{cap}");
        for line in [RUN, "cybervisor report", "cyborgy doctor --timeout 1"] {
            let output = world.run(line).to_string();
            assert!(output.contains(description), "{cap}: {output}");
        }
    }
}

/// Asks the kernel for its Landlock ABI, without going through the code under test.
fn kernel_landlock_abi(world: &World) -> u8 {
    // This is `landlock_create_ruleset(NULL, 0, LANDLOCK_CREATE_RULESET_VERSION)`.
    let script = "import ctypes; print(ctypes.CDLL(None).syscall(444, None, 0, 1))";
    let output = world.run_ok(&format!("python3 -c '{script}'"));
    assert_ne!(output.trim(), "-1", "these tests need a kernel with Landlock");
    output.trim().parse().unwrap()
}

#[test]
fn checks_commands_and_hooks_are_confined_too() {
    let world = sandboxed_world("echo a >a; verdict A ok");
    let script = |name: &str| format!("'{WRITE_OTHER} || cyborgy memory add {name}-was-refused'");
    let pipeline = format!(
        "checks: {}\nhooks: {{after_stage: {}}}\n\
         stages: [{{name: B, command: {}}}, {{name: A, contract: {{routes: {{ok: }}}}}}]",
        script("check"),
        script("hook"),
        script("command"),
    );
    world.write("app/cybervisor.yaml", pipeline);
    world.run_ok(RUN);
    assert_eq!(world.read("other/file"), "original");
    let notes = world.run_ok("cyborgy memory list");
    for name in ["check", "hook", "command"] {
        assert!(notes.contains(&format!("{name}-was-refused")), "{notes}");
    }
}

#[test]
fn the_report_says_how_to_allow_a_denied_path_and_that_advice_works() {
    let world = sandboxed_world("");
    let stage = "{name: A, max_retries: 1, command: 'echo a >\"$HOME/my data/new\"'}";
    world.write("app/cybervisor.yaml", format!("stages: [{stage}]"));
    world.write("home/my data/old", "");
    let output = world.run(RUN).assert_failure(1, "give `--allow-write '[WORLD]/home/my data'`");
    assert!(world.read("app/.cybervisor/report.md").contains("--allow-write"), "{output}");

    world.run_ok("cybervisor resume --allow-write '~/my data'");
    assert_eq!(world.read("home/my data/new"), "a\n");
    assert_eq!(world.run_json("cybervisor report")["sandbox_notices"], json!([]));
}

#[test]
fn each_place_for_settings_widens_the_sandbox_by_just_its_paths() {
    let world = sandboxed_world("");
    world.write("home/.aws/config", "");
    world.write("home/.ssh/id_ed25519", "");
    let allowed = [WRITE_OTHER, "cat ~/.aws/config"];
    let refused = ["echo a >~/.aws/config", "cat ~/.ssh/id_ed25519"];
    let table = "sandbox: {write: ../other, read: [~/.aws]}\n";
    let mounts = "sandbox: {mounts: [{source: ../other, mode: rw}, {source: ~/.aws}]}\n";
    for (file, content) in [
        ("app/cybervisor.yaml", format!("\u{feff}{ONE_STAGE}{table}").replace('\n', "\r\n")),
        ("app/cybervisor.yaml", format!("{ONE_STAGE}{mounts}")),
        ("app/.cybervisor/config.yaml", table.to_owned()),
        ("home/.cybervisor/config.yaml", table.to_owned()),
        ("home/.cyborgy/config.toml", "[sandbox]\nwrite = ['../other']\nread = ['~/.aws']".into()),
    ] {
        let path = world.write(file, content);
        assert_access(&world, RUN, &allowed, &refused);
        std::fs::remove_file(path).unwrap();
        world.write("app/cybervisor.yaml", ONE_STAGE);
    }
    assert_access(&world, "cybervisor 'do it' --allow-write ../other", &[WRITE_OTHER], &refused);
    assert_access(&world, RUN, &[], &allowed);
    assert!(!world.read("app/.cybervisor/logs/cybervisor.log.jsonl").contains("was fixed when"));

    let output = world.run("cybervisor 'do it' --allow-write ../ohter").assert_success();
    assert!(output.stderr.contains("[WORLD]/ohter did not exist"), "{output}");
}

#[test]
fn a_mistake_in_the_settings_starts_no_run() {
    let world = sandboxed_world("verdict A ok");
    for (table, error) in [
        ("false", "only `--no-sandbox` turns it off"),
        ("{requierd: true}", "did you mean `required`?"),
        ("{write: [$HOME/x]}", "is not expanded here"),
        ("{write: ['']}", "has to be non-blank text"),
    ] {
        world.write("app/cybervisor.yaml", format!("{ONE_STAGE}sandbox: {table}"));
        world.run(RUN).assert_failure(1, error);
    }
    assert!(world.prompts().is_empty());
}

#[test]
fn a_required_sandbox_is_never_done_without() {
    let mut world = sandboxed_world("verdict A ok");
    world.write("app/cybervisor.yaml", format!("{ONE_STAGE}sandbox: {{required: true}}"));
    world.run("cybervisor 'do it' --no-sandbox").assert_failure(2, "cannot be turned off");
    world.set_env("CYBORGY_LANDLOCK_ABI", "0");
    world.run(RUN).assert_failure(1, "this kernel has no usable Landlock");
    assert!(world.prompts().is_empty());
    world.enable_sandbox();
    world.run_ok(RUN);
}

#[test]
fn the_sandbox_of_a_resumed_run_is_that_of_its_start() {
    let world = sandboxed_world("");
    let pipeline =
        "stages: [{name: First, command: 'true'}, {name: A, contract: {routes: {ok: }}}]";
    world.write("third/file", "");
    let write_third = "echo changed >../third/file";
    world.write("app/cybervisor.yaml", pipeline);
    world.run_ok("cybervisor 'do it' --end-after First --allow-write ../other");

    world.write("app/cybervisor.yaml", format!("{pipeline}\nsandbox: {{write: ../third}}"));
    let mut record: Value = serde_json::from_str(&world.read("app/.cybervisor/run.json")).unwrap();
    record["sandbox"] = "Off".into();
    world.write("app/.cybervisor/run.json", record.to_string());
    assert_access(&world, "cybervisor resume", &[WRITE_OTHER], &[write_third]);
    assert!(world.read("app/.cybervisor/logs/cybervisor.log.jsonl").contains("was fixed when"));
}

#[test]
fn a_link_that_an_agent_could_have_made_widens_nothing() {
    let mut world = sandboxed_world("");
    world.symlink("app/cache", "../other");
    world.set_env("CARGO_TARGET_DIR", world.path("app/cache"));
    assert_access(&world, RUN, &[], &[WRITE_OTHER]);
    world.run("cybervisor 'do it' --allow-write cache").assert_failure(1, "cannot widen");

    // Nor does a `.git` file that claims another project's Git directory.
    world.run_ok("git init --quiet ../other");
    world.run_ok("rm -r .git");
    world.write("app/.git", format!("gitdir: {}", world.path("other/.git").display()));
    assert_access(&world, RUN, &[], &["echo a >../other/.git/hooks/pre-commit"]);
}

#[test]
fn a_run_says_what_a_credential_in_a_writable_folder_leads_to() {
    let mut world = sandboxed_world("");
    let key = world.write("tmp/key.json", "dummy");
    world.set_env("GOOGLE_APPLICATION_CREDENTIALS", key);
    world.write("app/.cybervisor/config.yaml", "llm: {api_key: dummy-key}");
    world.write("home/turn", "cat ../tmp/key.json >key; mktemp >made; verdict A ok");
    let output = world.run(RUN).assert_success();
    assert_eq!(world.read("app/key"), "");
    assert_ne!(world.read("app/made"), "");
    assert!(output.stderr.contains("so they stay read-only: [WORLD]/tmp"), "{output}");
    assert!(output.stderr.contains("agents can read this key"), "{output}");
}

#[test]
fn work_in_the_home_folder_is_refused_because_nothing_there_could_be_hidden() {
    let mut world = sandboxed_world("verdict A ok");
    world.write("home/cybervisor.yaml", ONE_STAGE);
    world.enter_dir("home");
    world.run(RUN).assert_failure(1, "start in a project's folder");
    assert!(world.prompts().is_empty());
}
