//! Tests where a run's checks come from, and what their results lead to. These tests use the real
//! Git and Make, and a stand-in for the agent.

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
