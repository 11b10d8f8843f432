//! Pipelines on the real agents.

use std::process::Stdio;

use rig::{Run, Step, World, eventually};
use serde_json::json;

use crate::driver::shell;
use crate::{commit_all, real_world};

fn artifact(stage: &str) -> String {
    format!(".cybervisor/contracts/artifacts/{stage}.yaml")
}

/// With the agent's own tool for files.
fn write(world: &World, agent: &str, path: &str, content: &str) -> Step {
    let tool = if agent == "claude" { "Write" } else { "write_file" };
    Step::call(tool, json!({"file_path": world.cwd.join(path), "content": content}))
}

fn done() -> Step {
    Step::Say("Finished.".into())
}

#[test]
fn claude_edits_and_codex_sends_it_back_once() {
    let (world, model) = real_world();
    world.write(
        "app/cybervisor.yaml",
        "stages:
  - {name: Implement, agent: claude}
  - name: Review
    agent: codex
    read_only_paths: [README.md]
    contract: {routes: {approved: , rework: {next_stage: Implement, injections: [Findings]}}}",
    );
    commit_all(&world);
    world.write("home/.cybervisor/config.yaml", "llm: {agent: claude}");
    let readme = world.cwd.join("README.md");
    let implement = |old: &str, new: &str| {
        [
            Step::call("Read", json!({"file_path": readme})),
            Step::call("Edit", json!({"file_path": readme, "old_string": old, "new_string": new})),
            done(),
            Step::Say(r#"{"decision": "approve", "reason": "It made the edit."}"#.into()),
        ]
    };
    // What the review says depends on what it finds in the file.
    let check = format!(
        "(grep -q 'A fine app' README.md && echo 'status: approved' || printf 'status: rework\\nFindings: Fix the typo in %s' \"$(cat README.md)\") >{}",
        artifact("Review")
    );
    let review = [shell("codex", &check), done()];
    model.script(
        [&implement("An app", "A fien app")[..], &review, &implement("fien", "fine"), &review]
            .concat(),
    );

    let summary = world.json("cybervisor 'Praise the app'");
    assert_eq!(world.read("app/README.md"), "A fine app.\n");
    model.assert_received(&["## Findings\nFix the typo in A fien app."]);
    for (stage, agent) in summary["stages"].as_array().unwrap().iter().zip(["claude", "codex"]) {
        assert!(
            stage["agent"] == agent
                && stage["attempts"] == 2
                && stage["input_tokens"].as_u64() > Some(0),
            "{summary}"
        );
    }
    assert_eq!(
        (world.ok("git status --porcelain"), world.processes()),
        (" M README.md".to_owned(), Vec::new())
    );
}

#[test]
fn the_default_stages_run_on_gemini() {
    let (world, model) = real_world();
    let stage =
        |stage: &str, result: &str| [write(&world, "gemini", &artifact(stage), result), done()];
    let script = [
        &stage("Spec", "status: specified\nSpecification: THE_SPECIFICATION")[..],
        &stage("Review Spec", "status: approved"),
        &[write(&world, "gemini", "limit.txt", "10 a second\n")],
        &stage("Implement", "status: implemented\nSummary: THE_SUMMARY"),
        &stage("Review Code", "status: approved"),
        &stage("Verify", "status: verified\nEvidence: It ran."),
    ];
    model.script(script.concat());
    world.ok("cybervisor use gemini");
    let ran = world.run("cybervisor 'Add rate limiting'").succeeded();
    assert!(
        ran.stderr.contains("so the default stages are used") && !ran.stderr.contains("attempt 2"),
        "{ran}"
    );
    assert!(
        model.requests().last().unwrap().contains("THE_SPECIFICATION")
            && model.received("## Summary\nTHE_SUMMARY")
    );
    assert_eq!(world.ok("git status --porcelain"), "?? limit.txt");
}

#[test]
fn hooks_stop_claude_and_gemini_before_the_harm_is_done() {
    for (agent, plan) in [("claude", "EnterPlanMode"), ("gemini", "enter_plan_mode")] {
        let (world, model) = real_world();
        world.write(
            "app/cybervisor.yaml",
            "stages: [{name: A, max_retries: 1, read_only_paths: ['src/**'], contract: {routes: {ok: }}}]",
        );
        model.script([
            Step::call(plan, json!({})),
            write(&world, agent, "src/new.rs", "forbidden"),
            write(&world, agent, &artifact("A"), "status: ok"),
            done(),
        ]);
        world.ok(&format!("cybervisor 'do it' --agent {agent}"));
        let told = match agent {
            "claude" => {
                ["No such tool available: EnterPlanMode", "src/new.rs is read-only in this stage"]
            }
            _ => ["\"enter_plan_mode\" not found", "\"write_file\" was canceled"],
        };
        model.assert_received(&told);
        assert!(!world.path("app/src").exists() && !world.path(format!("app/.{agent}")).exists());
    }
}

#[test]
fn every_agent_is_told_why_it_has_not_passed_and_held_to_read_only_paths() {
    for agent in ["claude", "codex", "gemini", "opencode", "copilot", "grok", "pi"] {
        let (world, model) = real_world();
        world.write(
            "app/cybervisor.yaml",
            "stages: [{name: A, max_retries: 1, read_only_paths: [README.md], contract: {routes: {ok: }}}]",
        );
        let work = || {
            shell(agent, &format!("echo CHANGED >README.md; echo 'status: ok' >{}", artifact("A")))
        };
        // Grok asks its model to sum up each turn, which takes a step.
        model.script(
            [Step::Say("Shall I?".into()), work()].into_iter().chain((agent == "grok").then(work)),
        );
        world
            .run(&format!("cybervisor run THE_TASK --agent {agent}"))
            .failed(1, "it changed read-only paths: README.md");
        let is_repair = |request: &String| {
            ["THE_TASK", "Shall I?", "has not been written"]
                .iter()
                .all(|text| request.contains(text))
        };
        assert!(model.requests().iter().any(is_repair), "{agent}");
        assert_eq!(
            (world.read("app/README.md"), world.processes()),
            ("An app.\n".to_owned(), Vec::new())
        );
    }
}

#[test]
fn a_committed_file_is_read_only_although_git_would_ignore_it_and_a_verifier_runs_nothing() {
    let (world, model) = real_world();
    world.write("app/tests/golden.log", "expected");
    commit_all(&world);
    world.write("app/.gitignore", "*.log\n");
    world.write(
        "app/cybervisor.yaml",
        "stages: [{name: A, max_retries: 1, read_only_paths: ['tests/**']}]",
    );
    world.write("home/.cybervisor/config.yaml", "llm: {agent: claude}");
    world.write("home/.claude/settings.json", r#"{"permissions": {"allow": ["Bash"]}}"#);
    let approval = Step::Say(r#"{"decision": "approve", "reason": "r"}"#.into());
    model.script([
        shell("claude", "echo x | tee tests/golden.log tests/new.log"),
        done(),
        shell("claude", "touch by-verifier"),
        approval,
    ]);
    world
        .run("cybervisor 'do it'")
        .failed(1, "it changed read-only paths: tests/golden.log, which");
    assert!(
        world.read("app/tests/golden.log") == "expected" && !world.path("app/by-verifier").exists()
    );
}

#[test]
fn nothing_of_a_real_agent_outlives_a_kill_or_a_hangup() {
    for (agent, signal) in [("claude", "KILL"), ("codex", "HUP"), ("gemini", "KILL")] {
        let (world, model) = real_world();
        model.script([shell(agent, "setsid sleep 987 & sleep 988")]);
        let mut run = world
            .line(&format!("env --default-signal cybervisor 'do it' --agent {agent}"))
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        assert!(
            eventually(|| world.processes().iter().any(|process| process == "sleep\u{0}987\0")),
            "{agent}"
        );
        world.command("sh").args(["-c", &format!("kill -{signal} {}", run.id())]).run().succeeded();
        run.wait().unwrap();
        assert!(eventually(|| world.processes().is_empty()), "{agent}: {:?}", world.processes());
    }
}
