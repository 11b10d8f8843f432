//! Tests that a pipeline run leaves read-only paths, the agents' settings files and everything
//! outside the project unchanged.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use rig::{RunExt, World, eventually, snapshot_tree};
use serde_json::{Value, json};

use crate::pipelines::{ONE_STAGE, pipeline_world, send_signal};

/// A settings file with a byte order mark and odd whitespace, which only an exact copy preserves.
const ORIGINAL_SETTINGS: &str = "\u{feff}{\r\n\t\"a\":1 }";

/// Returns [`ONE_STAGE`] with a `key: value` setting added to its stage.
fn one_stage_with(setting: &str) -> String {
    ONE_STAGE.replace("name: A,", &format!("name: A, {setting},"))
}

/// Returns the contents of the files under `dir` whose paths end in `suffix`, ordered by path.
fn read_files_with_suffix(world: &World, dir: &str, suffix: &str) -> Vec<String> {
    snapshot_tree(&world.path(dir))
        .into_iter()
        .filter(|(path, _)| path.to_str().unwrap().ends_with(suffix))
        .map(|(_, content)| String::from_utf8(content).unwrap())
        .collect()
}

/// Returns the paths and contents in `app` and `outside`, except for those that a run may change:
/// cybervisor's own folder, `.git`, and anything named `free`.
fn snapshot_protected_files(world: &World) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = snapshot_tree(&world.path(""));
    files.retain(|path, _| {
        let is_compared = path.starts_with("outside") || path.starts_with("app");
        let may_change = path.starts_with("app/.cybervisor")
            || path.iter().any(|part| part == "free" || part == ".git");
        is_compared && !may_change
    });
    files
}

#[test]
fn a_change_to_a_read_only_path_is_put_back_and_fails_the_attempt() {
    let pipeline = one_stage_with("read_only_paths: ['src/**', '.env*', dist, CLAUDE.md]");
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
        // The agent makes the change only in its first turn, so the second attempt passes.
        let turn_script = format!("verdict A ok; if [ $n = 1 ]; then {change}; fi");
        let world = pipeline_world(&pipeline, &turn_script);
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
        let files_before = snapshot_protected_files(&world);

        let summary = world.run_json("cybervisor 'do it'");
        assert_eq!(summary["total"]["attempts"], 2, "{change}");
        assert!(snapshot_protected_files(&world) == files_before, "{change}");
        assert!(world.prompts()[1].contains("it changed read-only paths"), "{change}");

        // Whatever the agent wrote is saved under `.cybervisor` instead of being discarded.
        let saved_contents = read_files_with_suffix(&world, "app/.cybervisor", "");
        let is_change_saved = saved_contents.iter().any(|content| content == "CHANGED\n");
        assert_eq!(is_change_saved, change.contains("CHANGED"));
    }
}

#[test]
fn ignored_files_and_the_stages_own_artifacts_are_not_read_only() {
    let turn_script = "verdict A ok; mkdir src/cache src/tagged; \
        touch src/cache/a src/a.pyc src/tagged/CACHEDIR.TAG \
        .cybervisor/artifacts/notes.md .git/x.y; \
        : >.git/info/exclude";
    let world = pipeline_world(&one_stage_with("read_only_paths: ['**']"), turn_script);
    world.write("app/.git/HEAD", "");
    world.write("app/src/old/kept.rs", "");
    world.write("app/.git/info/exclude", "old/\n");
    world.write("app/.gitignore", "cache/\r\n*.pyc\r\n");

    let summary = world.run_json("cybervisor 'do it'");
    assert_eq!(summary["total"]["attempts"], 1);
    // The agent removed the rule that ignored this file, which must not make the file look new.
    assert!(world.path("app/src/old/kept.rs").exists());
}

#[test]
fn the_tool_hook_denies_questions_plans_disabled_skills_and_read_only_paths() {
    let stages = one_stage_with("read_only_paths: ['src/**']");
    let pipeline = format!("{stages}\ndisabled_skills: [brainstorming]");
    // The agent copies the hook's rules, so that the test can call the hook after the run.
    let turn_script = "cp .cybervisor/hooks/hook_config.json ~/rules; verdict A ok";
    let world = pipeline_world(&pipeline, turn_script);
    world.write("app/.claude/skills/brainstorming/SKILL.md", "");
    world.write("app/src/a.rs", "");
    world.symlink("app/alias", "src");
    world.run_ok("cybervisor 'do it'");
    assert!(world.prompts()[0].contains("Do not use these skills: `brainstorming`"));

    let hook_denies = |rules_path: &str, tool: &str, input: Value| {
        let request = json!({"cwd": world.cwd, "tool_name": tool, "tool_input": input});
        let output = world
            .command_line("cybervisor tool-hook")
            .arg(world.path(rules_path))
            .run_with_input(request.to_string().as_bytes())
            .assert_success();
        output.stdout.contains("\"deny\"")
    };
    for (path, should_deny) in [
        ("src/a.rs", true),
        ("./alias/new/b.rs", true),
        ("new/../src/a.rs", true),
        ("src/../b.rs", false),
    ] {
        let is_denied = hook_denies("home/rules", "Write", json!({"file_path": path}));
        assert_eq!(is_denied, should_deny, "{path}");
    }
    assert!(hook_denies("home/rules", "Skill", json!({"skill": "plugin:brainstorming"})));
    assert!(!hook_denies("home/rules", "Skill", json!({"skill": "other"})));

    // These tools wait for a person, so they are denied even if the rules file is missing.
    for tool in ["AskUserQuestion", "EnterPlanMode"] {
        assert!(hook_denies("gone", tool, json!({})));
    }
}

#[test]
fn agent_settings_are_restored_exactly_and_the_changed_versions_are_saved() {
    // Every turn changes the settings. The first turn then ends, and any later one hangs.
    let turn_script = "echo '{broken' >.claude/settings.json; \
        mkdir -p .gemini; echo NEW >.gemini/settings.json; \
        verdict A ok; [ $n = 1 ] && return; touch ~/busy; sleep 1000";
    let world = pipeline_world(ONE_STAGE, turn_script);
    world.write("dotfiles/claude.json", ORIGINAL_SETTINGS);
    world.symlink("app/.claude/settings.json", "../../dotfiles/claude.json");
    let settings_are_restored = || {
        world.read("dotfiles/claude.json") == ORIGINAL_SETTINGS
            && world.path("app/.claude/settings.json").is_symlink()
            && !world.path("app/.gemini/settings.json").exists()
    };

    // This holds even if the sandbox is off.
    let output = world.run("cybervisor 'do it' --no-sandbox").assert_success();
    assert!(settings_are_restored(), "{output}");
    let notice = "their changes were undone: .gemini/settings.json, [WORLD]/dotfiles/claude.json";
    assert!(output.stderr.contains(notice), "{output}");
    let changed_dir = "home/.local/share/cyborgy/prod/protected/changed";
    assert_eq!(read_files_with_suffix(&world, changed_dir, ".json"), ["NEW\n", "{broken\n"]);

    // The settings are also restored when the run is interrupted.
    let mut run = world.spawn_until_busy("cybervisor 'do it'");
    send_signal(&world, &run, "TERM");
    assert_eq!(run.wait().unwrap().code(), Some(130));
    assert!(settings_are_restored());
}

#[test]
fn resuming_a_killed_run_reports_changed_files_and_does_not_overwrite_them() {
    let turn_script =
        "verdict A ok; [ $n = 1 ] || return 0; echo CHANGED >src/a.rs; touch ~/busy; sleep 1000";
    let world = pipeline_world(&one_stage_with("read_only_paths: [src]"), turn_script);
    world.write("app/src/a.rs", "ORIGINAL");
    world.write("app/.claude/settings.json", ORIGINAL_SETTINGS);
    let mut run = world.spawn_until_busy("cybervisor 'do it'");
    run.kill().unwrap();
    run.wait().unwrap();
    assert!(eventually(|| world.processes().is_empty()));
    let users_settings = "{\"mine\": 1}";
    world.write("app/.claude/settings.json", users_settings);

    // After a kill, a change could be the agent's or the user's, so the user has to decide.
    world.run("cybervisor resume").assert_failure(1, "was cut off: .claude/settings.json");
    world.run("cybervisor resume").assert_failure(
        1,
        "read-only paths changed in or since an attempt that did not finish: src/a.rs",
    );
    let originals = read_files_with_suffix(&world, "home/.local/share", "originals/src/a.rs");
    assert_eq!(originals, ["ORIGINAL"]);

    world.write("app/src/a.rs", "ORIGINAL");
    world.run_ok("cybervisor resume");
    assert_eq!(world.read("app/.claude/settings.json"), users_settings);
}

#[test]
fn clean_up_follows_no_link() {
    let pipeline = one_stage_with("cleanup: [tmp, build/artifacts]");
    for (link_path, expected_exit_code) in [
        (".cybervisor/artifacts", 0),
        (".cybervisor/contracts/artifacts", 0),
        ("tmp", 0),
        ("tmp/inner", 0),
        ("build", 1),
        (".cybervisor/contracts", 1),
        (".cybervisor/logs", 1),
        (".cybervisor", 1),
    ] {
        let world = pipeline_world(&pipeline, "verdict A ok");
        world.write("outside/artifacts/file", "precious");
        let outside_dir = world.path("outside");
        world.symlink(&format!("app/{link_path}"), &outside_dir);
        let files_before = snapshot_tree(&outside_dir);

        let output = world.run("cybervisor 'do it'");
        assert_eq!(output.status.code(), Some(expected_exit_code), "{link_path}: {output}");
        assert!(snapshot_tree(&outside_dir) == files_before, "{link_path}: {output}");
    }
}

#[test]
fn artifacts_are_reset_cleaned_and_backed_up() {
    let pipeline = "stages: [\
        {name: Z, command: 'test ! -e .cybervisor/artifacts/old'}, \
        {name: A, cleanup: [tmp, .cybervisor], backup_artifacts: [tmp, none.md], \
        contract: {routes: {ok: }}}]";
    let world = pipeline_world(pipeline, "echo $n >tmp/new; verdict A ok");
    for file in [".cybervisor/artifacts/old", "tmp/deep/old", ".cybervisor/contracts/prompts/A.md"]
    {
        world.write(&format!("app/{file}"), "");
    }

    let output = world.run("cybervisor 'do it'").assert_success();
    assert!(output.stderr.contains("nothing to back up at none.md"));
    let paths_in_tmp: Vec<_> = snapshot_tree(&world.path("app/tmp")).into_keys().collect();
    assert_eq!(paths_in_tmp, [Path::new("new")]);
    assert_eq!(read_files_with_suffix(&world, "app/.cybervisor/backups/A", "tmp/new"), ["1\n"]);

    // Cleaning up `.cybervisor` keeps the prompts, the audit log and the log of each stage.
    assert!(world.path("app/.cybervisor/contracts/prompts/A.md").exists());
    assert_eq!(read_files_with_suffix(&world, "app/.cybervisor/logs", ".jsonl").len(), 3);
}
