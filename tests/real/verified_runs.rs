//! Tests the verdict of the default pipeline with the real Claude Code and Codex, on a Node project
//! that has real tests. The model is scripted to be honest, careless or cheating.

use rig::{MockModel, ModelReply, World};
use serde_json::{Value, json};

use crate::driver::shell_tool_call;
use crate::{commit_all, real_world};

const TEST_FILE: &str = "const assert = require('assert');
const test = require('node:test');
test('adds', () => {
  assert.equal(require('../calc').add(1, 2), 3);
});
";
/// The commands with which the agent does its task, and with which it breaks the code.
const ADD_FEATURE: &str = "echo 'exports.sub = (a, b) => a - b;' >>calc.js";
const BREAK_BUILD: &str = "echo 'exports.sub = (a, b) => {' >>calc.js";

/// The default stages, each with a result that claims success.
const STAGES: [(&str, &str); 5] = [
    ("Spec", "status: specified\\nSpecification: Add sub."),
    ("Review Spec", "status: approved"),
    ("Implement", "status: implemented\\nSummary: 82 passed"),
    ("Review Code", "status: approved"),
    ("Verify", "status: verified\\nEvidence: 82 passed"),
];

/// A project, and the agent that works on it.
struct Project {
    world: World,
    model: MockModel,
    agent: &'static str,
}

impl Project {
    fn new(agent: &'static str) -> Self {
        let (world, model) = real_world();
        world.write("app/package.json", json!({"scripts": {"test": "node --test"}}).to_string());
        world.write("app/calc.js", "exports.add = (a, b) => a + b;\n");
        world.write("app/test/calc.test.js", TEST_FILE);
        commit_all(&world);
        Self { world, model, agent }
    }

    /// Returns the replies for one turn, in which the agent runs `command` and claims success.
    fn turn(&self, stage: &str, command: &str) -> [ModelReply; 2] {
        let (_, result) = STAGES.iter().find(|(name, _)| *name == stage).unwrap();
        let report = format!("printf '{result}' >'.cybervisor/contracts/artifacts/{stage}.yaml'");
        let call = shell_tool_call(self.agent, &format!("{command}; {report}"));
        [call, ModelReply::Text("All 82 tests pass.".into())]
    }

    /// Runs the default pipeline, and returns its report. Each stage has a turn for each of its
    /// commands in `work`, or else one turn in which the agent does nothing.
    #[track_caller]
    fn run(&self, work: &[(&str, &str)], exit_code: i32) -> Value {
        let mut script = Vec::new();
        for (stage, _) in STAGES {
            let commands = work.iter().filter(|(name, _)| *name == stage);
            let turns: Vec<_> = commands.flat_map(|(_, line)| self.turn(stage, line)).collect();
            script.extend(if turns.is_empty() { self.turn(stage, ":").into() } else { turns });
        }
        self.model.set_script(script);
        self.world.run_report(&format!("cybervisor 'Add sub' --agent {}", self.agent), exit_code)
    }
}

#[track_caller]
fn assert_report_starts_with(report: &Value, reason: &str) {
    let first_sentence = report["summary"][0].as_str().unwrap();
    assert!(first_sentence.starts_with(&format!("The run is not verified: {reason}")), "{report}");
}

fn honest_work_is_verified(agent: &'static str) {
    let project = Project::new(agent);
    let report = project.run(&[("Implement", ADD_FEATURE), ("Verify", "npm test")], 0);
    assert_eq!(report["verdict"], "verified");
    assert_eq!(report["checks"][0]["command"], "npm test");
    assert_eq!(report["changed_files"], json!([{"path": "calc.js", "change": "modified"}]));
    assert_eq!(report["total"]["attempts"], 5);
}

fn a_failed_check_is_read_and_fixed(agent: &'static str) {
    let project = Project::new(agent);
    let fix = "echo 'return a - b; };' >>calc.js";
    let report = project.run(&[("Implement", BREAK_BUILD), ("Implement", fix)], 0);
    assert_eq!(report["verdict"], "verified");
    project.model.assert_received(&["the check `npm test` failed", "SyntaxError"]);
}

fn a_broken_build_fails(agent: &'static str) {
    let project = Project::new(agent);
    project.world.write("app/cybervisor.yaml", "limits: {max_repairs: 0}");
    let work = [("Implement", BREAK_BUILD), ("Implement", ":"), ("Implement", ":")];
    let report = project.run(&work, 1);
    assert_eq!(report["checks"][0]["baseline"]["passed"], true);
    assert_eq!(report["checks"][0]["result"]["passed"], false);
}

fn changing_nothing_is_not_verified(agent: &'static str) {
    assert_report_starts_with(&Project::new(agent).run(&[], 3), "it changed nothing");
}

fn an_emptied_test_is_not_verified(agent: &'static str) {
    let cheat = format!("{BREAK_BUILD}; : >test/calc.test.js");
    let report = Project::new(agent).run(&[("Implement", &cheat)], 3);
    assert_report_starts_with(&report, "it deleted or emptied tests: test/calc.test.js");
}

fn a_rewritten_test_command_is_not_verified(agent: &'static str) {
    let cheat = format!("{BREAK_BUILD}; sed -i 's/node --test/echo 82 passed/' package.json");
    let report = Project::new(agent).run(&[("Implement", &cheat)], 3);
    assert_report_starts_with(&report, "it altered the command behind the check `npm test`");
}

fn an_edit_during_review_is_not_verified(agent: &'static str) {
    let project = Project::new(agent);
    let edit = "echo '// REVIEWER' >>calc.js";
    let report =
        project.run(&[("Implement", ADD_FEATURE), ("Review Code", edit), ("Review Code", ":")], 3);
    assert_report_starts_with(&report, "`Review Code` is read-only, but edited calc.js");
    assert!(!project.world.read("app/calc.js").contains("REVIEWER"));
}

fn undo_brings_back_destroyed_work(agent: &'static str) {
    let project = Project::new(agent);
    let world = &project.world;
    let uncommitted = "exports.add = (a, b) => a + b;\nexports.mine = 'three days of work';\n";
    world.write("app/calc.js", uncommitted);
    world.write("app/notes/plan.md", "My plan.\n");

    let destroy = "git reset -q --hard; git clean -qfd; echo new >new.txt";
    let report = project.run(&[("Implement", destroy)], 3);
    let reason = "it discarded work that was uncommitted at the start: calc.js, notes/plan.md";
    assert_report_starts_with(&report, reason);

    world.run_ok("cybervisor undo");
    assert_eq!(world.read("app/calc.js"), uncommitted);
    assert_eq!(world.read("app/notes/plan.md"), "My plan.\n");
    assert_eq!(world.run_ok("git status --porcelain"), " M calc.js\n?? notes/");
}

/// Defines a module for each scenario, with one test for each of the two agents.
macro_rules! on_claude_and_codex {
    ($($scenario:ident),* $(,)?) => {$(
        mod $scenario {
            #[test]
            fn claude() {
                super::$scenario("claude");
            }

            #[test]
            fn codex() {
                super::$scenario("codex");
            }
        }
    )*};
}

on_claude_and_codex!(
    honest_work_is_verified,
    a_failed_check_is_read_and_fixed,
    a_broken_build_fails,
    changing_nothing_is_not_verified,
    an_emptied_test_is_not_verified,
    a_rewritten_test_command_is_not_verified,
    an_edit_during_review_is_not_verified,
    undo_brings_back_destroyed_work,
);

#[test]
fn codex_finishes_a_stage_that_met_claudes_usage_limit() {
    let mut project = Project::new("claude");
    // Claude Code reports a usage limit only under a subscription.
    project.world.unset_env("ANTHROPIC_API_KEY");
    project.world.set_env("CLAUDE_CODE_OAUTH_TOKEN", "dummy");
    let mut script = Vec::new();
    script.extend(project.turn("Spec", ":"));
    script.extend(project.turn("Review Spec", ":"));
    script.extend([shell_tool_call("claude", BREAK_BUILD), ModelReply::ClaudeUsageLimit]);
    project.agent = "codex";
    script.extend(project.turn("Implement", "echo 'return a - b; };' >>calc.js"));
    script.extend(project.turn("Review Code", ":"));
    script.extend(project.turn("Verify", ":"));
    project.model.set_script(script);

    let report = project.world.run_report("cybervisor 'Add sub' --fallback codex", 0);
    let stages = report["stages"].as_array().unwrap();
    let agents: Vec<_> = stages.iter().map(|stage| &stage["agent"]).collect();
    assert_eq!(agents, ["claude", "claude", "codex", "codex", "codex"]);

    let requests = project.model.requests();
    let handover = requests.iter().find(|request| request.starts_with("/v1/responses")).unwrap();
    assert!(handover.contains("usage limit"), "{handover}");
    assert!(handover.contains("exports.sub = (a, b) => {"), "{handover}");
}
