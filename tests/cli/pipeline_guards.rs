//! What a run must leave as it was: read-only paths, agents' settings, and all outside the project.

use std::path::Path;

use rig::{RunExt, World, eventually, snapshot_tree};
use serde_json::{Value, json};

use crate::pipelines::{ONE_STAGE, pipeline_world, prompts, signal, spawn_until_busy};

const SETTINGS: &str = "\u{feff}{\r\n\t\"a\":1 }";

fn with_key(key: &str) -> String {
    ONE_STAGE.replace("name: A,", &format!("name: A, {key},"))
}

/// The contents of the files under `folder` whose path ends in `end`.
fn files(world: &World, folder: &str, end: &str) -> Vec<String> {
    let found = snapshot_tree(&world.path(folder))
        .into_iter()
        .filter(|(path, _)| path.to_str().unwrap().ends_with(end));
    found.map(|(_, content)| String::from_utf8(content).unwrap()).collect()
}

#[test]
fn a_change_to_a_read_only_path_is_put_back_and_fails_the_attempt() {
    for change in [
        "echo CHANGED >src/a.rs",
        "chmod +x src/a.rs",
        "rm -r src",
        "touch 'src/deep/ü new'",
        "mv free src/free",
        "rm -r src/deep; ln -s ../../outside src/deep",
        "rm src/a.rs; mkdir src/a.rs",
        "ln -sf elsewhere src/link",
        "echo CHANGED >.env",
        "touch .env.local",
        "echo CHANGED >dist/a.js",
        "touch src/hidden; echo hidden >>.git/info/exclude",
        "echo CHANGED >AGENTS.md",
    ] {
        let world = pipeline_world(
            &with_key("read_only_paths: ['src/**', '.env*', dist, CLAUDE.md]"),
            &format!("verdict A ok; if [ $n = 1 ]; then {change}; fi"),
        );
        for file in [
            "src/a.rs",
            "src/deep/b.rs",
            "free/c",
            ".env",
            "AGENTS.md",
            "../outside/b.rs",
            ".git/HEAD",
            "dist/a.js",
            ".git/info/exclude",
        ] {
            world.write(&format!("app/{file}"), file);
        }
        world.write("app/.gitignore", ".env*\ndist/\n*.js\n");
        world.symlink("app/src/link", "a.rs");
        world.symlink("app/CLAUDE.md", "AGENTS.md");
        let state = || {
            let files = snapshot_tree(&world.path(""))
                .into_iter()
                .filter(|(path, _)| path.starts_with("outside") || path.starts_with("app"));
            Vec::from_iter(files.filter(|(path, _)| {
                !path.starts_with("app/.cybervisor")
                    && !path.iter().any(|part| part == "free" || part == ".git")
            }))
        };
        let before = state();
        assert_eq!(world.run_json("cybervisor 'do it'")["total"]["attempts"], 2, "{change}");
        assert!(
            state() == before && prompts(&world)[1].contains("it changed read-only paths"),
            "{change}"
        );
        assert_eq!(
            files(&world, "app/.cybervisor", "").contains(&"CHANGED\n".to_owned()),
            change.contains("CHANGED")
        );
    }
}

#[test]
fn ignored_files_and_the_stages_own_artifacts_are_not_read_only() {
    let world = pipeline_world(
        &with_key("read_only_paths: ['**']"),
        "verdict A ok; mkdir src/cache src/tagged; touch src/cache/a src/a.pyc src/tagged/CACHEDIR.TAG .cybervisor/artifacts/notes.md .git/x.y; : >.git/info/exclude",
    );
    world.write("app/.git/HEAD", "");
    world.write("app/src/old/kept.rs", "");
    world.write("app/.git/info/exclude", "old/\n");
    world.write("app/.gitignore", "cache/\r\n*.pyc\r\n");
    assert_eq!(world.run_json("cybervisor 'do it'")["total"]["attempts"], 1);
    assert!(world.path("app/src/old/kept.rs").exists());
}

#[test]
fn the_hook_refuses_questions_plans_and_read_only_paths() {
    let pipeline =
        format!("{}\ndisabled_skills: [brainstorming]", with_key("read_only_paths: ['src/**']"));
    let world =
        pipeline_world(&pipeline, "cp .cybervisor/hooks/hook_config.json ~/rules; verdict A ok");
    world.write("app/.claude/skills/brainstorming/SKILL.md", "");
    world.write("app/src/a.rs", "");
    world.symlink("app/alias", "src");
    world.run_ok("cybervisor 'do it'");
    assert!(prompts(&world)[0].contains("Do not use these skills: `brainstorming`"));
    let ask = |rules: &str, tool: &str, input: Value| {
        let request = json!({"cwd": world.cwd, "tool_name": tool, "tool_input": input});
        let ran = world
            .command_line("cybervisor tool-hook")
            .arg(world.path(rules))
            .run_with_input(request.to_string().as_bytes());
        ran.assert_success().stdout.contains("\"deny\"")
    };
    for (path, is_denied) in [
        ("src/a.rs", true),
        ("./alias/new/b.rs", true),
        ("new/../src/a.rs", true),
        ("src/../b.rs", false),
    ] {
        assert_eq!(ask("home/rules", "Write", json!({"file_path": path})), is_denied, "{path}");
    }
    assert!(
        ask("home/rules", "Skill", json!({"skill": "plugin:brainstorming"}))
            && !ask("home/rules", "Skill", json!({"skill": "other"}))
    );
    assert!(["AskUserQuestion", "EnterPlanMode"].iter().all(|tool| ask("gone", tool, json!({}))));
}

#[test]
fn agents_settings_come_back_to_the_byte_and_the_change_is_kept() {
    let tamper =
        "echo '{broken' >.claude/settings.json; mkdir -p .gemini; echo NEW >.gemini/settings.json";
    let world = pipeline_world(
        ONE_STAGE,
        &format!("{tamper}; verdict A ok; [ $n = 1 ] && return; touch ~/busy; sleep 1000"),
    );
    world.write("dotfiles/claude.json", SETTINGS);
    world.symlink("app/.claude/settings.json", "../../dotfiles/claude.json");
    let is_restored = || {
        world.read("dotfiles/claude.json") == SETTINGS
            && world.path("app/.claude/settings.json").is_symlink()
            && !world.path("app/.gemini/settings.json").exists()
    };

    let ran = world.run("cybervisor 'do it'").assert_success();
    assert!(
        is_restored()
            && ran.stderr.contains(".claude/settings.json changed during the run, and is restored"),
        "{ran}"
    );
    assert_eq!(files(&world, "app/.cybervisor/hooks", ".json"), ["{broken\n", SETTINGS, "NEW\n"]);

    let mut run = spawn_until_busy(&world, "cybervisor 'do it'");
    signal(&world, &run, "TERM");
    assert!(run.wait().unwrap().code() == Some(130) && is_restored());
}

#[test]
fn after_a_kill_nothing_is_restored_over_the_users_edits_or_passed_unseen() {
    let world = pipeline_world(
        &with_key("read_only_paths: [src]"),
        "verdict A ok; [ $n = 1 ] || return 0; echo CHANGED >src/a.rs; touch ~/busy; sleep 1000",
    );
    world.write("app/src/a.rs", "ORIGINAL");
    world.write("app/.claude/settings.json", SETTINGS);
    let mut run = spawn_until_busy(&world, "cybervisor 'do it'");
    run.kill().and_then(|()| run.wait()).unwrap();
    assert!(eventually(|| world.processes().is_empty()));
    world.write("app/.claude/settings.json", "{\"mine\": 1}");

    world.run("cybervisor resume").assert_failure(
        1,
        "read-only paths changed in or since an attempt that did not finish: src/a.rs",
    );
    assert_eq!(files(&world, "home/.local/share", "originals/src/a.rs"), ["ORIGINAL"]);
    world.write("app/src/a.rs", "ORIGINAL");
    assert!(
        world
            .run("cybervisor resume")
            .assert_success()
            .stderr
            .contains("has changed since a killed run began")
    );
    assert_eq!(world.read("app/.claude/settings.json"), "{\"mine\": 1}");
}

#[test]
fn clean_up_follows_no_link() {
    let cases = [
        (".cybervisor/artifacts", 0),
        (".cybervisor/contracts/artifacts", 0),
        ("tmp", 0),
        ("tmp/inner", 0),
        ("build", 1),
        (".cybervisor/contracts", 1),
        (".cybervisor/logs", 1),
        (".cybervisor", 1),
    ];
    for (link, code) in cases {
        let world = pipeline_world(&with_key("cleanup: [tmp, build/artifacts]"), "verdict A ok");
        world.write("outside/artifacts/file", "precious");
        world.symlink(&format!("app/{link}"), world.path("outside"));
        let (before, ran) =
            (snapshot_tree(&world.path("outside")), world.run("cybervisor 'do it'"));
        assert!(
            ran.status.code() == Some(code) && snapshot_tree(&world.path("outside")) == before,
            "{link}: {ran}"
        );
    }
}

#[test]
fn artifacts_are_reset_cleaned_and_backed_up() {
    let pipeline = "stages: [{name: Z, command: 'test ! -e .cybervisor/artifacts/old'}, {name: A, cleanup: [tmp, .cybervisor], backup_artifacts: [tmp, none.md], contract: {routes: {ok: }}}]";
    let world = pipeline_world(pipeline, "echo $n >tmp/new; verdict A ok");
    for file in [".cybervisor/artifacts/old", "tmp/deep/old", ".cybervisor/contracts/prompts/A.md"]
    {
        world.write(&format!("app/{file}"), "");
    }
    assert!(
        world
            .run("cybervisor 'do it'")
            .assert_success()
            .stderr
            .contains("nothing to back up at none.md")
    );
    assert_eq!(
        Vec::from_iter(snapshot_tree(&world.path("app/tmp")).into_keys()),
        [Path::new("new")]
    );
    assert_eq!(files(&world, "app/.cybervisor/backups/A", "tmp/new"), ["1\n"]);
    assert!(world.path("app/.cybervisor/contracts/prompts/A.md").exists());
    assert_eq!(files(&world, "app/.cybervisor/logs", ".jsonl").len(), 3);
}
