//! Tests that concurrent launches get the right overlays, and that unused overlays are garbage
//! collected. An overlay is a generated folder in the cache that holds the files of a launch.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::thread;
use std::time::{Duration, SystemTime};

use rig::{RunExt, World};

/// The option that gives Claude Code its system prompt, which is a file in an overlay.
const PROMPT_FILE_OPTION: &str = "--append-system-prompt-file=";

/// An age above the seven days for which an unused overlay is kept.
const EXPIRED_AGE: Duration = Duration::from_secs(8 * 24 * 3600);

/// Launches the stand-in for Claude Code, and returns the path of its system prompt file.
fn launch(world: &World) -> PathBuf {
    let output = world.command_line("cyborgy claude").run().assert_success();
    PathBuf::from(output.agent_arg(PROMPT_FILE_OPTION))
}

/// Launches the agent `count` times. A note is added before each launch, so that each one has a
/// different prompt and needs a new overlay.
fn launch_with_new_overlays(world: &World, count: usize, note_prefix: &str) {
    for number in 0..count {
        world.run_ok(&format!("cyborgy memory add '{note_prefix} {number}'"));
        launch(world);
    }
}

/// Sets the modification time of `path` to [`EXPIRED_AGE`] ago.
fn backdate(path: &Path) {
    let file = File::open(path).unwrap();
    file.set_modified(SystemTime::now() - EXPIRED_AGE).unwrap();
}

#[test]
fn concurrent_launches_each_get_their_own_role() {
    const ROLE_COUNT: usize = 12;
    const LAUNCH_COUNT: usize = 2 * ROLE_COUNT;

    let world = World::new();
    world.install_stand_in("claude");
    for role in 0..ROLE_COUNT {
        world.write_skill(&format!("lib/skill-{role}"), "A skill");
    }
    world.run_ok("cyborgy skills install ../lib --global");
    for role in 0..ROLE_COUNT {
        world.run_ok(&format!("cyborgy skills remove skill-{role} --global"));
        world.run_ok(&format!(
            "cyborgy roles create role-{role} --instructions 'Be number {role}.' \
             --skill skill-{role}"
        ));
    }

    // The stand-in sleeps first, so that it reads its overlays while the other launches are
    // building their own and collecting garbage.
    let print_overlays_script =
        r#"/bin/sleep 0.2; /bin/cat "${4#*=}"; /bin/ls "${3#*=}/skills"; echo "$CYBORGY_ROLE""#;
    thread::scope(|scope| {
        for role in (0..ROLE_COUNT).cycle().take(LAUNCH_COUNT) {
            let mut command = world.command_line(&format!("cyborgy --role role-{role} claude"));
            scope.spawn(move || {
                let output = command.env("STAND_IN", print_overlays_script).run().assert_success();
                let expected_suffix = format!("Be number {role}.\nskill-{role}\nrole-{role}\n");
                assert!(output.stdout.ends_with(&expected_suffix), "{output}");
            });
        }
    });
}

#[test]
fn an_overlay_is_collected_only_after_its_agent_has_exited() {
    let world = World::new();
    world.install_stand_in("claude");

    // The stand-in prints its arguments, each followed by a NUL, and then blocks on stdin.
    let mut command = world.command_line("cyborgy claude");
    let mut agent = command
        .env("STAND_IN", "read -r line")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let agent_stdout = BufReader::new(agent.stdout.take().unwrap());
    let mut args = agent_stdout.split(b'\0').map(|arg| String::from_utf8(arg.unwrap()).unwrap());
    let prompt_file =
        args.find_map(|arg| arg.strip_prefix(PROMPT_FILE_OPTION).map(PathBuf::from)).unwrap();
    // Wait until the agent has printed the argument that follows the prompt file.
    args.next();
    let overlay_dir = prompt_file.parent().unwrap();
    let overlays_dir = overlay_dir.parent().unwrap();

    backdate(overlay_dir);
    launch_with_new_overlays(&world, 20, "while it runs");
    assert!(prompt_file.exists());

    agent.kill().unwrap();
    agent.wait().unwrap();
    launch_with_new_overlays(&world, 1, "after its death");
    assert!(!prompt_file.exists());

    // The last launch uses two overlays, and a workspace keeps up to 16 unused ones.
    let overlay_count = fs::read_dir(overlays_dir).unwrap().count();
    assert_eq!(overlay_count, 2 + 16, "the last launch's two, and the spares");
    let launches_dir = overlays_dir.with_file_name("launches");
    assert_eq!(fs::read_dir(launches_dir).unwrap().count(), 1);
}

#[test]
fn abandoned_workspaces_are_collected_and_foreign_folders_are_not() {
    let mut world = World::new();
    world.install_stand_in("claude");
    let abandoned_prompt_file = launch(&world);
    let foreign_file =
        world.write("home/.cache/cyborgy/prod/workspaces/workspace-00ff/runtime/mcp.json", "{}");
    backdate(abandoned_prompt_file.parent().unwrap());
    // The age of this file decides whether a launch also collects garbage in other workspaces.
    backdate(&world.path("home/.cache/cyborgy/prod/collected"));

    world.enter_dir("other");
    launch(&world);
    assert!(!abandoned_prompt_file.exists());
    assert!(foreign_file.exists());
}

#[test]
fn the_cache_is_safe_to_delete() {
    let world = World::new();
    world.install_stand_in("claude");
    let prompt_file = launch(&world);

    fs::remove_file(&prompt_file).unwrap();
    assert_eq!(launch(&world), prompt_file);
    assert!(prompt_file.exists());

    fs::remove_dir_all(world.path("home/.cache")).unwrap();
    assert_eq!(launch(&world), prompt_file);
    assert!(prompt_file.exists());
}

#[test]
fn launching_every_agent_in_turn_builds_no_overlay_twice() {
    let agents =
        ["claude", "codex", "gemini", "opencode", "copilot", "cursor-agent", "devin", "grok", "pi"];
    let world = World::new();
    world.write_skill("pdf", "Reads PDFs");
    world.run_ok("cyborgy skills install ../pdf");
    world.run_ok("cyborgy mcp add lab -- lab");
    for agent in agents {
        world.install_stand_in(agent);
        world.run_ok(&format!("cyborgy {agent}"));
    }
    let overlays_dir = launch(&world).parent().unwrap().with_file_name("");
    let list_overlays = || -> BTreeSet<_> {
        fs::read_dir(&overlays_dir).unwrap().map(|entry| entry.unwrap().path()).collect()
    };
    let overlays = list_overlays();
    assert!(overlays.len() > agents.len(), "{overlays:?}");
    for agent in agents {
        world.run_ok(&format!("cyborgy {agent}"));
        assert_eq!(list_overlays(), overlays, "{agent}");
    }
}
