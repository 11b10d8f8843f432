//! Tests how the real agents' requests are shown, and that the user's replies reach them.

use rig::{MockModel, ModelReply, World};
use serde_json::json;

use crate::driver::shell_tool_call;
use crate::sessions::world_with_agents;

/// Waits until the session has a request, and returns how `sessions show` prints it.
fn wait_for_request(world: &World, id: &str) -> String {
    world.wait_for_session(id, |session| session["status"] == "waiting");
    let output = world.run(&format!("cyborgy sessions show {id}")).assert_success();
    output.stdout + &output.stderr
}

/// Returns a call with which `agent` asks to run `command`.
pub fn ask_to_run(agent: &str, command: &str) -> ModelReply {
    if agent != "codex" {
        return shell_tool_call(agent, command);
    }
    let input = json!({"cmd": command, "sandbox_permissions": "require_escalated", "justification": "It writes"});
    ModelReply::tool_call("exec_command", input)
}

fn check_denial_with_reason(agent: &str, _: (World, MockModel)) {
    let (world, model) = world_with_agents(&[agent], None);
    let _worker = world.start_worker("");
    model.set_script([ask_to_run(agent, "echo x >made")]);
    let id = world.run_ok(&format!("cyborgy sessions start --agent {agent} go"));
    let shown = wait_for_request(&world, &id);
    assert!(shown.contains("wants to run a command") && shown.contains("echo x >made"), "{shown}");

    world.run_ok(&format!("cyborgy sessions deny {id} --reason USE_STAGING"));
    let session = world.wait_for_session(&id, |session| session["status"] == "idle");
    assert!(model.received("USE_STAGING"), "{session}");
    assert!(!world.path("app/made").exists());
}

crate::test_each_agent!(check_denial_with_reason: claude, codex, gemini, opencode, copilot, grok, pi);

#[test]
fn claude_asks_a_question_has_its_plan_accepted_and_shows_an_edit_as_a_diff() {
    let (world, model) = world_with_agents(&["claude"], None);
    let _worker = world.start_worker("");
    let readme = world.path("app/README.md");
    model.set_script([
        ModelReply::tool_call("EnterPlanMode", json!({})),
        ask_for_colour("claude"),
        ModelReply::tool_call("ExitPlanMode", json!({})),
        ModelReply::tool_call("Read", json!({"file_path": readme})),
        ModelReply::tool_call(
            "Edit",
            json!({"file_path": readme, "old_string": "An app.", "new_string": "A tool."}),
        ),
    ]);
    let id = world.run_ok("cyborgy sessions start --agent claude go");
    assert!(wait_for_request(&world, &id).contains("- Blue: A colour"));
    write_claude_plan(&world, &model, "First THE_STEP.");
    world.run(&format!("cyborgy sessions approve {id}")).assert_failure(2, "--answer");
    world.run_ok(&format!("cyborgy sessions approve {id} --answer TURQUOISE"));

    let shown = wait_for_request(&world, &id);
    assert!(shown.contains("has a plan") && shown.contains("First THE_STEP."), "{shown}");
    assert!(model.received("TURQUOISE"));
    world.run(&format!("cyborgy sessions approve {id} --always")).assert_failure(1, "each time");
    world.run_ok(&format!("cyborgy sessions approve {id}"));

    // Accepting a plan does not allow its edits.
    let shown = wait_for_request(&world, &id);
    assert!(shown.contains("-An app.") && shown.contains("+A tool."), "{shown}");
    world.run_ok(&format!("cyborgy sessions approve {id}"));
    world.wait_for_session(&id, |session| session["status"] == "idle");
    assert_eq!(world.read("app/README.md"), "A tool.\n");
}

/// Returns a call with which `agent` asks which colour to use.
pub fn ask_for_colour(agent: &str) -> ModelReply {
    let options = ["Red", "Blue"].map(|label| json!({"label": label, "description": "A colour"}));
    let mut question = json!({"question": "Which?", "header": "Colour", "options": options});
    let tool = match agent {
        "codex" => {
            question["id"] = json!("colour");
            "request_user_input"
        }
        "grok" => "ask_user_question",
        _ => {
            question["multiSelect"] = json!(false);
            "AskUserQuestion"
        }
    };
    ModelReply::tool_call(tool, json!({"questions": [question]}))
}

fn check_question(agent: &str) {
    let (world, model) = world_with_agents(&[agent], None);
    let _worker = world.start_worker("");
    model.set_script([ask_for_colour(agent), ask_for_colour(agent)]);
    let id = world.run_ok(&format!("cyborgy sessions start --agent {agent} go"));
    assert!(wait_for_request(&world, &id).contains("- Blue: A colour"));
    world.run_ok(&format!("cyborgy sessions approve {id} --answer TURQUOISE"));
    wait_for_request(&world, &id);
    world.run_ok(&format!("cyborgy sessions deny {id} --reason YOU_CHOOSE"));
    world.wait_for_session(&id, |session| session["status"] == "idle");
    model.assert_received(&["TURQUOISE", "YOU_CHOOSE"]);
}

#[test]
fn codex_asks_a_question() {
    check_question("codex");
}

#[test]
fn grok_asks_a_question() {
    check_question("grok");
}

#[test]
fn grok_works_only_once_its_plan_is_accepted() {
    let (world, model) = world_with_agents(&["grok"], None);
    let _worker = world.start_worker("");
    let call = |tool| ModelReply::tool_call(tool, json!({}));
    model.set_script([call("enter_plan_mode")]);
    let id = world.run_ok("cyborgy sessions start --agent grok go");
    world.wait_for_session(&id, |session| session["status"] == "idle");
    // Grok tells its model the file in which the plan has to be.
    let request = model.requests().pop().unwrap();
    let plan_dir = request.rsplit_once("/plan.md").unwrap().0.rsplit("home/.grok/").next().unwrap();
    world.write(&format!("home/.grok/{plan_dir}/plan.md"), "First THE_STEP.");

    let edit = json!({"file_path": world.path("app/made"), "content": "x"});
    model.set_script([
        call("exit_plan_mode"),
        ModelReply::tool_call("write", edit),
        call("exit_plan_mode"),
    ]);
    world.run_ok(&format!("cyborgy sessions send {id} Show it"));
    let shown = wait_for_request(&world, &id);
    assert!(shown.contains("has a plan") && shown.contains("First THE_STEP."), "{shown}");
    world.run_ok(&format!("cyborgy sessions deny {id}"));
    assert!(wait_for_request(&world, &id).contains("has a plan"));
    assert!(!world.path("app/made").exists());
    world.run_ok(&format!("cyborgy sessions approve {id}"));
    world.wait_for_session(&id, |session| session["status"] == "idle");
    assert!(model.requests().pop().unwrap().contains("plan has been approved"));
}

/// Writes a plan to the file that Claude Code has named to its model.
pub fn write_claude_plan(world: &World, model: &MockModel, plan: &str) {
    let last_request = model.requests().pop().unwrap();
    let name = last_request.split("/.claude/plans/").nth(1).unwrap().split(".md").next().unwrap();
    world.write(&format!("home/.claude/plans/{name}.md"), plan);
}
