//! Overlays under concurrent launches, and their collection.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::thread;
use std::time::{Duration, SystemTime};

use rig::{RunExt, World};

const PROMPT: &str = "--append-system-prompt-file=";

fn launch(world: &World) -> PathBuf {
    world.command_line("cyborgy claude").run().assert_success().agent_arg(PROMPT).into()
}

fn churn(world: &World, launches: usize, label: &str) {
    for number in 0..launches {
        world.run_ok(&format!("cyborgy memory add '{label} {number}'"));
        launch(world);
    }
}

fn make_old(path: &Path) {
    File::open(path)
        .unwrap()
        .set_modified(SystemTime::now() - Duration::from_secs(8 * 24 * 3600))
        .unwrap();
}

#[test]
fn concurrent_launches_each_get_their_own_role() {
    let world = World::new();
    world.install_stand_in("claude");
    for role in 0..12 {
        world.write_skill(&format!("lib/skill-{role}"), "A skill");
    }
    world.run_ok("cyborgy skills install ../lib --global");
    for role in 0..12 {
        world.run_ok(&format!("cyborgy skills remove skill-{role} --global"));
        world.run_ok(&format!(
            "cyborgy roles create role-{role} --instructions 'Be number {role}.' --skill skill-{role}"
        ));
    }

    // The stand-in reads its overlays while the other launches build and collect theirs.
    let read =
        r#"/bin/sleep 0.2; /bin/cat "${3#*=}"; /bin/ls "${2#*=}/skills"; echo "$CYBORGY_ROLE""#;
    thread::scope(|scope| {
        for role in (0..12).cycle().take(24) {
            let mut command = world.command_line(&format!("cyborgy --role role-{role} claude"));
            scope.spawn(move || {
                let ran = command.env("STAND_IN", read).run().assert_success();
                assert!(
                    ran.stdout
                        .ends_with(&format!("Be number {role}.\nskill-{role}\nrole-{role}\n")),
                    "{ran}"
                );
            });
        }
    });
}

#[test]
fn an_overlay_is_collected_only_once_its_launch_is_gone() {
    let world = World::new();
    world.install_stand_in("claude");
    let mut waiting = world.command_line("cyborgy claude");
    let mut agent = waiting
        .env("STAND_IN", "read -r line")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut args = BufReader::new(agent.stdout.take().unwrap())
        .split(0)
        .map(|arg| String::from_utf8(arg.unwrap()).unwrap());
    let prompt = args.find_map(|arg| Some(PathBuf::from(arg.strip_prefix(PROMPT)?))).unwrap();
    args.next();
    let overlays = prompt.ancestors().nth(2).unwrap();

    make_old(prompt.parent().unwrap());
    churn(&world, 15, "while it runs");
    assert!(prompt.exists());

    agent.kill().and_then(|()| agent.wait()).unwrap();
    churn(&world, 1, "after its death");
    assert!(!prompt.exists());
    assert_eq!(
        fs::read_dir(overlays).unwrap().count(),
        2 + 8,
        "the last launch's two, and the spares"
    );
    assert_eq!(fs::read_dir(overlays.with_file_name("launches")).unwrap().count(), 1);
}

#[test]
fn abandoned_workspaces_are_collected_and_foreign_folders_are_not() {
    let mut world = World::new();
    world.install_stand_in("claude");
    let abandoned = launch(&world);
    let foreign =
        world.write("home/.cache/cyborgy/prod/workspaces/workspace-00ff/runtime/mcp.json", "{}");
    make_old(abandoned.parent().unwrap());
    make_old(&world.path("home/.cache/cyborgy/prod/collected"));

    world.enter_dir("other");
    launch(&world);
    assert!(!abandoned.exists() && foreign.exists());
}

#[test]
fn the_cache_is_safe_to_delete() {
    let world = World::new();
    world.install_stand_in("claude");
    let prompt = launch(&world);
    fs::remove_file(&prompt).unwrap();
    assert!(launch(&world) == prompt && prompt.exists());
    fs::remove_dir_all(world.path("home/.cache")).unwrap();
    assert!(launch(&world) == prompt && prompt.exists());
}
