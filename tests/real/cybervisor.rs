//! Tests `cybervisor` pipelines with the real agents.

use std::process::Stdio;

use rig::{ModelReply, RunExt, World, eventually};
use serde_json::json;

use crate::driver::shell_tool_call;
use crate::every_agent::agent_case;
use crate::{commit_all, real_world, seed_skill_and_role};

/// The first words of the instructions that a verifier gets.
const VERIFIER_PROMPT: &str = "You check the work of a coding agent";

/// Returns the path, relative to the project, of the file in which a stage reports its result.
fn artifact_path(stage: &str) -> String {
    format!(".cybervisor/contracts/artifacts/{stage}.yaml")
}

/// Returns a reply that writes a project file with the file tool of `agent`, which is either Claude
/// Code or Gemini.
fn write_tool_call(world: &World, agent: &str, path: &str, content: &str) -> ModelReply {
    let tool = if agent == "claude" { "Write" } else { "write_file" };
    ModelReply::tool_call(tool, json!({"file_path": world.cwd.join(path), "content": content}))
}

/// Returns a text reply, which ends the agent's turn.
fn final_reply() -> ModelReply {
    ModelReply::Text("Finished.".into())
}

/// Makes `agent` the verifier.
fn use_agent_as_verifier(world: &World, agent: &str) {
    world.write("home/.cybervisor/config.yaml", format!("llm: {{agent: {agent}}}"));
}

#[test]
fn claude_implements_and_codex_requests_rework_once() {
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
    use_agent_as_verifier(&world, "claude");

    let readme_path = world.cwd.join("README.md");
    let implement_replies = |old: &str, new: &str| {
        let edit = json!({"file_path": readme_path, "old_string": old, "new_string": new});
        let verdict = r#"{"decision": "approve", "reason": "It made the edit."}"#;
        [
            ModelReply::tool_call("Read", json!({"file_path": readme_path})),
            ModelReply::tool_call("Edit", edit),
            final_reply(),
            // The verifier uses the same model, so its verdict is part of the script.
            ModelReply::Text(verdict.into()),
        ]
    };
    // The review approves the README if it has no typo, and otherwise requests rework.
    let review_command = format!(
        "(grep -q 'A fine app' README.md && echo 'status: approved' || \
         printf 'status: rework\\nFindings: Fix the typo in %s' \"$(cat README.md)\") >{}",
        artifact_path("Review")
    );
    let review_replies = [shell_tool_call("codex", &review_command), final_reply()];

    let mut script = Vec::new();
    script.extend(implement_replies("An app", "A fien app"));
    script.extend(review_replies.clone());
    script.extend(implement_replies("fien", "fine"));
    script.extend(review_replies);
    model.set_script(script);

    let summary = world.run_json("cybervisor 'Praise the app'");
    assert_eq!(world.read("app/README.md"), "A fine app.\n");
    model.assert_received(&["## Findings\nFix the typo in A fien app."]);
    let stages = summary["stages"].as_array().unwrap();
    for (stage, agent) in stages.iter().zip(["claude", "codex"]) {
        assert_eq!(stage["agent"], agent, "{summary}");
        assert_eq!(stage["attempts"], 2, "{summary}");
        assert!(stage["input_tokens"].as_u64().is_some_and(|count| count > 0), "{summary}");
    }
    assert_eq!(world.run_ok("git status --porcelain"), " M README.md");
    assert_eq!(world.processes(), Vec::<String>::new());
}

#[test]
fn the_default_stages_run_on_gemini() {
    let (world, model) = real_world();
    let finish_stage = |stage: &str, artifact: &str| {
        [write_tool_call(&world, "gemini", &artifact_path(stage), artifact), final_reply()]
    };
    let mut script = Vec::new();
    script.extend(finish_stage("Spec", "status: specified\nSpecification: THE_SPECIFICATION"));
    script.extend(finish_stage("Review Spec", "status: approved"));
    script.push(write_tool_call(&world, "gemini", "limit.txt", "10 a second\n"));
    script.extend(finish_stage("Implement", "status: implemented\nSummary: THE_SUMMARY"));
    script.extend(finish_stage("Review Code", "status: approved"));
    script.extend(finish_stage("Verify", "status: verified\nEvidence: It ran."));
    model.set_script(script);

    world.run_ok("cybervisor use gemini");
    let output = world.run("cybervisor 'Add rate limiting' --check true").assert_success();
    assert!(output.stderr.contains("so the default stages are used"), "{output}");
    assert!(!output.stderr.contains("attempt 2"), "{output}");

    // The results of earlier stages are passed on to later ones.
    assert!(model.requests().last().unwrap().contains("THE_SPECIFICATION"));
    assert!(model.received("## Summary\nTHE_SUMMARY"));
    assert_eq!(world.run_ok("git status --porcelain"), "?? limit.txt");
}

#[test]
fn claude_and_gemini_cannot_enter_plan_mode_or_write_to_a_read_only_path() {
    for (agent, plan_mode_tool) in [("claude", "EnterPlanMode"), ("gemini", "enter_plan_mode")] {
        let (world, model) = real_world();
        world.write(
            "app/cybervisor.yaml",
            "stages: [{name: A, max_retries: 1, read_only_paths: ['src/**'], \
             contract: {routes: {ok: }}}]",
        );
        model.set_script([
            ModelReply::tool_call(plan_mode_tool, json!({})),
            write_tool_call(&world, agent, "src/new.rs", "forbidden"),
            write_tool_call(&world, agent, &artifact_path("A"), "status: ok"),
            final_reply(),
        ]);
        world.run_ok(&format!("cybervisor 'do it' --agent {agent}"));

        // A hook blocks the write before it happens, so there is nothing to undo.
        let expected_errors = if agent == "claude" {
            ["No such tool available: EnterPlanMode", "src/new.rs is read-only in this stage"]
        } else {
            ["\"enter_plan_mode\" not found", "\"write_file\" was canceled"]
        };
        model.assert_received(&expected_errors);
        assert!(!world.path("app/src").exists());
        assert!(!world.path(format!("app/.{agent}")).exists());
    }
}

#[test]
fn every_agent_is_told_about_a_missing_artifact_and_has_read_only_paths_restored() {
    for agent in ["claude", "codex", "gemini", "opencode", "copilot", "grok", "pi"] {
        let (world, model) = real_world();
        world.write(
            "app/cybervisor.yaml",
            "stages: [{name: A, max_retries: 1, read_only_paths: [README.md], \
             contract: {routes: {ok: }}}]",
        );

        // The agent first ends its turn with a question. When it is prompted again, it writes the
        // artifact, but also changes a read-only file.
        let command = format!("echo CHANGED >README.md; echo 'status: ok' >{}", artifact_path("A"));
        let mut script =
            vec![ModelReply::Text("Shall I?".into()), shell_tool_call(agent, &command)];
        if agent == "grok" {
            // Grok asks its model to summarize each turn, which uses up one scripted reply.
            script.push(shell_tool_call(agent, &command));
        }
        model.set_script(script);
        world
            .run(&format!("cybervisor run THE_TASK --agent {agent}"))
            .assert_failure(1, "it changed read-only paths: README.md");

        // The reminder continues the conversation, so its request also has the first turn.
        let is_reminder = |request: &String| {
            ["THE_TASK", "Shall I?", "has not been written"]
                .iter()
                .all(|text| request.contains(text))
        };
        assert!(model.requests().iter().any(is_reminder), "{agent}");
        assert_eq!(world.read("app/README.md"), "An app.\n");
        assert_eq!(world.processes(), Vec::<String>::new());
    }
}

#[test]
fn a_committed_file_is_read_only_despite_gitignore_and_a_verifier_cannot_run_commands() {
    let (world, model) = real_world();
    world.write("app/tests/golden.log", "expected");
    commit_all(&world);
    world.write("app/.gitignore", "*.log\n");
    world.write(
        "app/cybervisor.yaml",
        "stages: [{name: A, max_retries: 1, read_only_paths: ['tests/**']}]",
    );
    use_agent_as_verifier(&world, "claude");
    world.write("home/.claude/settings.json", r#"{"permissions": {"allow": ["Bash"]}}"#);
    model.set_script([
        // The stage's agent gets these two replies.
        shell_tool_call("claude", "echo x | tee tests/golden.log tests/new.log"),
        final_reply(),
        // These two are meant for the verifier.
        shell_tool_call("claude", "touch by-verifier"),
        ModelReply::Text(r#"{"decision": "approve", "reason": "r"}"#.into()),
    ]);

    world
        .run("cybervisor 'do it'")
        .assert_failure(1, "it changed read-only paths: tests/golden.log, which");
    assert_eq!(world.read("app/tests/golden.log"), "expected");
    assert!(!world.path("app/by-verifier").exists());
}

#[test]
fn nothing_of_a_real_agent_outlives_a_kill_or_a_hangup() {
    // `/proc` ends each argument of a command line with a NUL.
    const DETACHED_SLEEP_CMDLINE: &str = "sleep\u{0}987\0";

    for (agent, signal) in [("claude", "KILL"), ("codex", "HUP"), ("gemini", "KILL")] {
        let (world, model) = real_world();
        model.set_script([shell_tool_call(agent, "setsid sleep 987 & sleep 988")]);
        // `--default-signal` keeps the pipeline from inheriting an ignored SIGHUP.
        let mut pipeline = world
            .command_line(&format!("env --default-signal cybervisor 'do it' --agent {agent}"))
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let is_detached_sleep_running =
            || world.processes().iter().any(|cmdline| cmdline == DETACHED_SLEEP_CMDLINE);
        assert!(eventually(is_detached_sleep_running), "{agent}");

        let kill_command = format!("kill -{signal} {}", pipeline.id());
        world.command("sh").args(["-c", &kill_command]).run().assert_success();
        pipeline.wait().unwrap();
        assert!(eventually(|| world.processes().is_empty()), "{agent}: {:?}", world.processes());
    }
}

/// Asserts that `agent` can use our tools in the run's session when it works on a stage, and that
/// it gets none of the workspace's context and none of our tools when it is the verifier.
fn assert_stage_has_tools_and_verifier_is_bare(agent: &str) {
    let (world, model) = real_world();
    seed_skill_and_role(&world);
    for name in ["AGENTS.md", "CLAUDE.md", "GEMINI.md"] {
        world.write(&format!("app/{name}"), "PROJECT_INSTRUCTIONS");
    }
    // Only the second stage is verified, as it has no contract. The verifier is shown the tool
    // calls of the stage that it judges, so the note is saved in the first.
    world.write(
        "app/cybervisor.yaml",
        "stages:
  - {name: A, max_retries: 1, contract: {routes: {ok: {next_stage: B}}}}
  - {name: B, max_retries: 1}",
    );
    commit_all(&world);
    if agent == "grok" {
        // Grok reads a project's instructions only after the user has trusted its folder.
        world.run_ok("grok --trust inspect");
    }
    use_agent_as_verifier(&world, agent);
    // The agent's own config starts our server as well, and that must not give the verifier tools.
    world.install_binary();
    world.run_ok(&format!("cyborgy mcp install --target {agent}"));

    let case = agent_case(agent);
    let mut script = vec![
        case.tool_call("remember", json!({"text": "THE_NOTE"})),
        case.tool_call("send_file_to_user", json!({"path": "README.md"})),
        shell_tool_call(agent, &format!("echo 'status: ok' >{}", artifact_path("A"))),
    ];
    // The verdict ends each of the three turns, and also serves for Grok's summary of each.
    let verdict = ModelReply::Text(r#"{"decision": "approve", "reason": "r"}"#.into());
    script.extend(vec![verdict; 6]);
    model.set_script(script);
    world.run_ok(&format!("cybervisor run THE_TASK --agent {agent}"));

    assert_eq!(world.json_column("cyborgy memory list", "text"), ["THE_NOTE"]);
    assert_eq!(world.json_column("cyborgy sessions list", "kind"), ["pipeline"]);
    assert_eq!(world.json_column("cyborgy files list", "name"), ["README.md"]);
    assert_eq!(
        world.json_column("cyborgy files list", "session"),
        world.json_column("cyborgy sessions list", "id")
    );

    let (verifier_requests, stage_requests): (Vec<_>, Vec<_>) =
        model.requests().into_iter().partition(|request| request.contains(VERIFIER_PROMPT));
    assert!(!verifier_requests.is_empty());
    // Grok lists the servers, and other agents name each tool.
    let tool_marker = if agent == "grok" { "- cyborgy (" } else { "send_file_to_user" };
    let markers = ["THE_NOTE", "OUR_ROLE_INSTRUCTIONS", "PROJECT_INSTRUCTIONS", tool_marker];
    let other_markers = ["OUR_SKILL", "`recall`", "get_workspace", "load_skill", "session_history"];
    let has_marker =
        |line: &&str| markers.iter().chain(&other_markers).any(|marker| line.contains(marker));
    let verifier_lines = verifier_requests.iter().flat_map(|request| request.lines());
    assert_eq!(verifier_lines.filter(has_marker).collect::<Vec<_>>(), [""; 0]);

    // The second stage does get these, which shows that the check above could find them.
    let last_request = stage_requests.last().unwrap();
    let missing: Vec<_> = markers.iter().filter(|marker| !last_request.contains(*marker)).collect();
    assert!(missing.is_empty(), "the second stage never got {missing:?}");
}

/// Defines one test for each agent, named after it, that calls
/// [`assert_stage_has_tools_and_verifier_is_bare`].
macro_rules! stage_and_verifier_tests {
    ($($agent:ident),*) => {
        mod a_stage_has_our_tools_and_a_verifier_is_bare {$(
            #[test]
            fn $agent() {
                super::assert_stage_has_tools_and_verifier_is_bare(stringify!($agent));
            }
        )*}
    };
}

stage_and_verifier_tests!(claude, codex, gemini, opencode, copilot, grok, pi);
