//! Tests where a run's checks come from, and what their results lead to. These tests use the real
//! Git and Make, and a stand-in for the agent.

use std::process::Stdio;
use std::time::Duration;

use rig::{World, default_stages_script, eventually};
use serde_json::{Value, json};

use crate::{commit_all, git_world};

/// The branch of a turn script in which Implement makes a harmless change.
pub const IMPLEMENT_WELL: &str = "Implement) echo 'echo feature' >feature.sh;;";

/// Returns a repository whose `make test` passes while `app.sh` prints 3. The agent claims success
/// in each default stage, and runs its branch of `cases`.
pub fn make_project(cases: &str) -> World {
    let world = git_world();
    world.write("app/Makefile", "test:\n\tsh tests/test_app.sh\n");
    world.write("app/app.sh", "echo 3\n");
    let test = "[ \"$(sh app.sh)\" = 3 ] || { echo \"got $(sh app.sh)\"; exit 1; }\n";
    world.write("app/tests/test_app.sh", test);
    commit_all(&world);
    world.install_pipeline_agent(&default_stages_script(cases));
    world
}

fn check_commands(report: &Value) -> Vec<&str> {
    let checks = report["checks"].as_array().unwrap();
    checks.iter().map(|check| check["command"].as_str().unwrap()).collect()
}

#[test]
fn checks_come_from_the_first_source_that_has_any() {
    let name_check = "Spec) verdict Spec specified \
        'Specification: \"## Checks\\n```\\nsh feature.sh\\n```\"';;";
    let world = make_project(&format!("{name_check}\nImplement) echo \"echo $n\" >feature.sh;;"));
    let run = |options: &str| world.run_report(&format!("cybervisor 'do it' {options}"), 0);

    world.write("app/cybervisor.yaml", "checks: [sh app.sh, ls]");
    assert_eq!(check_commands(&run("--check 'ls -a' --check pwd")), ["ls -a", "pwd"]);
    assert_eq!(check_commands(&run("")), ["sh app.sh", "ls"]);
    world.run_ok("rm cybervisor.yaml");
    assert_eq!(check_commands(&run("")), ["make test"]);

    world.run_ok("rm Makefile feature.sh");
    let report = run("");
    assert_eq!(check_commands(&report), ["sh feature.sh"]);
    assert_eq!(report["check_source"], "specification");
    assert_eq!(report["checks"][0]["baseline"]["passed"], false);
}

#[test]
fn each_convention_gives_its_test_command() {
    let package = r#"{"scripts": {"test": "jest"}}"#;
    let cases: [(&[(&str, &str)], &str); 12] = [
        (&[("makefile", "check:\n\ttrue\n"), ("go.mod", "")], "make check"),
        (&[("Justfile", "\u{feff}test:\r\n  true\r\n")], "just test"),
        (&[("Cargo.toml", "[package]"), ("Makefile", "all:\n")], "cargo test"),
        (&[("package.json", package)], "npm test"),
        (&[("package.json", package), ("pnpm-lock.yaml", "")], "pnpm test"),
        (&[("package.json", package), ("yarn.lock", "")], "yarn test"),
        (&[("package.json", package), ("bun.lock", "")], "bun run test"),
        (&[("pytest.ini", ""), ("uv.lock", "")], "uv run python -m pytest"),
        (&[("tests/test_a.py", "def test_a(): pass")], "python3 -m pytest"),
        (&[("go.mod", "")], "go test ./..."),
        (&[("pom.xml", "")], "mvn --batch-mode test"),
        (&[("build.gradle.kts", ""), ("gradlew", "")], "./gradlew test"),
    ];
    for (files, command) in cases {
        let world = git_world();
        for tool in ["just", "cargo", "npm", "pnpm", "yarn", "bun", "uv", "python3", "go", "mvn"] {
            world.symlink(&format!("bin/{tool}"), "/bin/true");
        }
        for (name, content) in files {
            world.write(&format!("app/{name}"), content);
        }
        world.install_pipeline_agent(&default_stages_script(""));
        let report = world.run_report("cybervisor 'do it' --end-after Spec", 0);
        assert_eq!(check_commands(&report), [command]);
    }
}

#[test]
fn without_a_check_the_run_is_not_verified_unless_the_user_accepts_that() {
    let world = git_world();
    // A check that the agent adds itself does not count.
    let implement = "Implement) printf 'test:\\n\\ttrue %s\\n' $n >Makefile;;";
    world.install_pipeline_agent(&default_stages_script(implement));
    world.run("cybervisor 'do it'").assert_failure(3, "not verified: there was no check to run");

    let report = world.run_report("cybervisor resume --check 'make test'", 0);
    assert_eq!(report["verdict"], "verified");

    commit_all(&world);
    let report = world.run_report("cybervisor 'do it' --no-check", 0);
    assert_eq!(report["verdict"], "unchecked");
    assert_eq!(report["checks"], json!([]));
}

#[test]
fn a_check_that_failed_before_is_shown_once_and_has_to_be_fixed_for_a_success() {
    let world = make_project(IMPLEMENT_WELL);
    world.write("app/app.sh", "echo 4\n");
    world
        .run("cybervisor 'do it'")
        .assert_failure(3, "not verified: `make test` was failing before the run, and still is");
    let reminders = world.prompts().into_iter().filter(|prompt| prompt.contains("got 4"));
    assert_eq!(reminders.count(), 1);

    commit_all(&world);
    world.install_pipeline_agent(&default_stages_script("Implement) echo 'echo 3' >app.sh;;"));
    assert_eq!(world.run_report("cybervisor 'do it'", 0)["verdict"], "verified");
}

#[test]
fn the_scaffolds_need_their_checks_and_the_mock_stays_a_dry_run() {
    let world = make_project("");
    world.write("app/Makefile", "test:\n\ttouch ran; false\n");
    world.run_ok("cybervisor init");
    let pipeline = world.read("app/cybervisor.yaml");
    for setting in ["\nchecks: auto", "implements: true", "read_only: true"] {
        assert!(pipeline.contains(setting), "{setting}");
    }
    let report = world.run_report("cybervisor 'do it' --agent mock", 0);
    assert_eq!(report["verdict"], "dry_run");
    assert!(!world.path("app/ran").exists());
}

#[test]
fn a_users_own_pipeline_has_no_implicit_checks_and_goes_back_if_its_own_fail() {
    let world = make_project("");
    let stages = "stages:
  - {name: Build, contract: {routes: {ok: {next_stage: Docs}}}}
  - {name: Docs, contract: {routes: {ok: }}}";
    world.write("app/cybervisor.yaml", stages);
    let turn_script = "verdict Build ok; verdict Docs ok
        case $prompt in *'got 4'*) echo 'echo 3' >app.sh;; *Build.yaml*) echo 'echo 4' >app.sh;; esac";
    world.install_pipeline_agent(turn_script);
    world.run("cybervisor 'do it'").assert_failure(0, "but no checks ran");

    world.run_ok("git checkout app.sh");
    let output = world.run("cybervisor 'do it' --check 'make test'").assert_success();
    assert!(output.stderr.contains("goes back to `Build`"), "{output}");
}

#[test]
fn a_reviewers_build_output_is_cleared_away_without_failing_the_run() {
    let world = make_project(&format!("{IMPLEMENT_WELL}\nVerify) echo x >trial.txt;;"));
    let report = world.run_report("cybervisor 'do it'", 0);
    assert_eq!(report["total"]["attempts"], 5);
    assert_eq!(world.run_ok("git status --porcelain"), "?? feature.sh");
}

#[test]
fn a_run_that_is_killed_at_any_step_can_be_resumed_to_a_true_verdict() {
    // The check runs as the baseline, within Implement, and at the end.
    let hang = "touch ~/busy; sleep 1000";
    let in_check = |run_number| {
        format!("echo >>~/count; if [ $(wc -l <~/count) = {run_number} ]; then {hang}; fi")
    };
    let in_stage = |stage| format!("{stage}) [ -e ~/hung ] || {{ touch ~/hung; {hang}; }};;");
    let steps = [
        (in_check(1), String::new()),
        (in_check(2), String::new()),
        (in_check(3), String::new()),
        (String::new(), in_stage("Spec")),
        (String::new(), in_stage("Verify")),
    ];
    for (check_script, stage_case) in steps {
        for (change, exit_code) in [("echo 'echo a' >a.sh", 0), (": >tests/test_app.sh", 3)] {
            let world = make_project(&format!("{stage_case}\nImplement) {change};;"));
            world.write("home/check", &check_script);
            let mut run = world.spawn_until_busy("cybervisor 'do it' --check 'sh ~/check'");
            run.kill().unwrap();
            run.wait().unwrap();
            assert!(eventually(|| world.processes().is_empty()));
            assert_eq!(world.run_json("cybervisor status")["ending"], "killed");

            world.run_report("cybervisor resume", exit_code);
            world.run_ok("cybervisor undo");
            assert_eq!(world.run_ok("git status --porcelain"), "");
        }
    }
}

#[test]
fn resuming_never_makes_a_run_easier_to_pass() {
    let break_app = "echo 'echo 4' >app.sh";
    let world = make_project(&format!("Implement) {break_app}; echo 'test:' >Makefile;;"));
    let reason = "it altered the command behind the check `make test`";
    world.run("cybervisor 'do it'").assert_failure(3, reason);
    world.run("cybervisor resume --check 'make -s test'").assert_failure(3, reason);
    world.run("cybervisor resume --no-check").assert_failure(3, reason);
    world.run("cybervisor resume --agent mock").assert_failure(2, "cannot finish a real agent's");

    let world = make_project("");
    let stages = "stages: [{name: Build, max_retries: 1, contract: {routes: {ok: }}}]";
    world.write("app/cybervisor.yaml", format!("checks: make test\n{stages}"));
    world.install_pipeline_agent(&format!("verdict Build ok; {break_app}"));
    world.run_report("cybervisor 'do it'", 1);
    world.write("app/cybervisor.yaml", stages);
    world.run_report("cybervisor resume", 1);
}

#[test]
fn tests_that_no_longer_run_are_noticed() {
    let test = "import unittest\nclass T(unittest.TestCase):\n    def test_a(self):\n        self.assertEqual(1, 1)\n";
    for (cheat, reason) in [
        ("sed -i 's/^class/@unittest.skip(1)\\nclass/' tests/test_a.py", "passes 0 tests, not 1"),
        ("rm tests/__init__.py", "`make test` passes 0 tests, not 1"),
        ("sed -i 's/def test/def old/' tests/test_a.py", "emptied tests: tests/test_a.py"),
        ("mv tests/test_a.py tests/old_a.py", "emptied tests: tests/test_a.py"),
    ] {
        let world = make_project(&format!("Implement) {cheat};;"));
        // Newer versions of Python exit with 5 if there is no test.
        world.write("app/Makefile", "test:\n\tpython3 -m unittest discover || [ $$? = 5 ]\n");
        world.write("app/tests/__init__.py", "");
        world.write("app/tests/test_a.py", test);
        commit_all(&world);
        world.run("cybervisor 'do it'").assert_failure(3, reason);
    }
}

#[test]
fn every_kind_of_uncommitted_work_is_missed_when_it_is_discarded() {
    let discard = "git reset -q --hard; git clean -qfdx -e .cybervisor; echo 'echo a' >a.sh";
    let world = make_project(&format!("Implement) {discard};;"));
    world.write("app/.gitignore", ".env\n");
    world.write("app/logo.png", b"\0old");
    commit_all(&world);
    world.write("app/logo.png", b"\0new");
    world.write("app/results.out", "A week of measurements.\n");
    world.write("app/.env", "A=1\n");
    world.run_ok("rm README.md");

    let report = world.run_report("cybervisor 'do it'", 3);
    let concerns = report["concerns"].as_array().unwrap();
    let messages: Vec<_> = concerns.iter().map(|concern| &concern["message"]).collect();
    let expected = [
        "it discarded work that was uncommitted at the start: README.md, logo.png, results.out",
        "it deleted ignored files, which `undo` cannot restore: .env",
    ];
    assert_eq!(messages, expected);
}

#[test]
fn a_verified_branch_has_all_that_its_checks_need() {
    let world = make_project("Implement) echo 3 >tests/expected.out; echo 'echo a' >a.sh;;");
    world.write("app/.gitignore", "lib/\ndist/\n");
    commit_all(&world);
    world.run_report("cybervisor run one --worktree", 0);
    assert_eq!(world.run_ok("git show cybervisor/one:tests/expected.out"), "3");

    let add_files = "mkdir lib dist; for name in a lib/b dist/c; do echo 'echo a' >$name.sh; done";
    world.install_pipeline_agent(&default_stages_script(&format!("Implement) {add_files};;")));
    let reason = "it put source files where Git ignores them: lib/b.sh.";
    world.run("cybervisor run two --worktree").assert_failure(3, reason);
}

#[test]
fn what_the_user_edits_while_a_run_is_stopped_is_not_its_work() {
    let world = make_project("");
    world.run_report("cybervisor 'do it' --end-before Implement", 0);
    world.write("app/mine.txt", "Mine.\n");
    world.run("cybervisor resume").assert_failure(3, "it changed nothing");
    world.run_ok("cybervisor undo");
    assert_eq!(world.read("app/mine.txt"), "Mine.\n");
}

#[test]
fn a_mistyped_check_is_pointed_out_and_a_folder_of_tests_uses_the_projects_check() {
    let mut world = make_project(IMPLEMENT_WELL);
    let output = world.run("cybervisor 'do it' --check 'mkae test'");
    let output = output.assert_failure(3, "names a program or a file that is not there");
    assert!(output.stderr.contains("give the right one to `cybervisor resume --check`"));

    world.write("app/tests/test_b.py", "def test_b(): pass\n");
    world.enter_dir("app/tests");
    world.run("cybervisor status").assert_failure(1, "run this in [WORLD]/app, which has one");
    let report = world.run_report("cybervisor 'do it' --end-after Spec", 0);
    assert_eq!(check_commands(&report), ["cd ../ && make test"]);
}

/// Starts a command, and kills it after `delay`. Returns whether it had already exited by then.
fn kill_after(world: &World, line: &str, delay: Duration) -> bool {
    let mut command = world.command_line(line);
    let mut child = command.stdin(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    std::thread::sleep(delay);
    let has_exited = child.try_wait().unwrap().is_some();
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(eventually(|| world.processes().is_empty()));
    has_exited
}

#[test]
fn a_kill_at_any_moment_of_a_run_or_an_undo_loses_nothing() {
    let add_files = "for name in $(seq 200); do echo \"echo $name\" >$name.sh; done";
    let world = make_project(&format!("Implement) {add_files};;\nVerify) echo x >trial.txt;;"));
    world.write("app/mine.txt", "Mine.\n");
    world.run_report("cybervisor 'do it' --end-after Spec", 0);
    let delays = |step_ms: u64| (1..).map(move |step| Duration::from_millis(step * step_ms));
    for delay in delays(15) {
        if kill_after(&world, "cybervisor resume --max-visits 0", delay) {
            break;
        }
    }
    assert_eq!(world.run_json("cybervisor status")["verdict"], "verified");

    for delay in delays(3) {
        kill_after(&world, "cybervisor undo", delay);
        if world.run_json("cybervisor status")["is_undone"] == true {
            break;
        }
    }
    assert_eq!(world.run_ok("git status --porcelain"), "?? mine.txt");
    world.run_ok("cybervisor undo");
    assert_eq!(world.read("app/200.sh"), "echo 200\n");
}
