//! Tests `cyborgy gemini` with the real Gemini CLI, which the wrapper runs in a substitute home
//! folder that links to the user's own.

use rig::ModelReply;
use serde_json::json;

use crate::{real_world, seed_skill_and_role};

#[test]
fn the_users_policies_extensions_and_skills_still_apply() {
    let (world, model) = real_world();
    seed_skill_and_role(&world);
    let deny_forget_policy =
        "[[rule]]\nmcpName = 'cyborgy'\ntoolName = 'forget'\ndecision = 'deny'\npriority = 1\n";
    world.write("home/.gemini/policies/mine.toml", deny_forget_policy);
    world.write(
        "home/.gemini/extensions/mine/gemini-extension.json",
        r#"{"name": "mine", "version": "1.0.0"}"#,
    );
    world.write("home/.gemini/extensions/mine/GEMINI.md", "USERS_EXTENSION");
    world.write_skill("home/.agents/skills/own", "USERS_SKILL");

    // An `@` import is followed recursively, unless it is in a code span or leaves `.gemini`.
    world.write("home/.gemini/GEMINI.md", "@./rules/a.md and `@./code.md` @../outside.md");
    world.write("home/.gemini/rules/a.md", "@b.md");
    world.write("home/.gemini/rules/b.md", "USERS_IMPORT");
    world.write("home/.gemini/code.md", "NO_IMPORT");
    world.write("home/outside.md", "NO_IMPORT");

    model.set_script([
        ModelReply::tool_call("activate_skill", json!({"name": "release"})),
        ModelReply::tool_call("activate_skill", json!({"name": "own"})),
    ]);
    world.run_ok("cyborgy gemini -e mine -p hello");
    model.assert_received(&[
        "USERS_EXTENSION",
        "USERS_IMPORT",
        "USERS_SKILL",
        "mcp_cyborgy_recall",
        "The steps of release.",
    ]);
    assert!(!model.received("mcp_cyborgy_forget"), "our approval beat the user's rule");
    assert!(!model.received("The steps of own."), "we approved a skill that is not ours");
    assert!(!model.received("NO_IMPORT"));

    // The role still applies with extensions turned off, and plan mode hides a tool that writes.
    model.set_script([]);
    world.run_ok("cyborgy gemini -e none --approval-mode plan -p hello");
    assert!(model.received("OUR_ROLE_INSTRUCTIONS"));
    assert!(!model.received("USERS_EXTENSION"));
    assert!(!model.received("mcp_cyborgy_remember"));
}

#[test]
fn files_that_gemini_writes_reach_the_real_home() {
    let (world, model) = real_world();

    // A new file stays in the substitute home until the next launch.
    world.run_ok("cyborgy gemini -p FIRST_TURN");
    assert!(!world.path("home/.gemini/projects.json").exists());
    world.run_ok("cyborgy gemini --resume latest -p SECOND_TURN");
    assert!(world.read("home/.gemini/projects.json").contains("app"));

    // Gemini can resume the conversation without the wrapper, which leaves no extension behind.
    model.set_script([]);
    world.run_ok("gemini --resume latest -p again");
    model.assert_received(&["FIRST_TURN", "SECOND_TURN"]);
    assert!(!world.path("home/.gemini/extensions/cyborgy-workspace").exists());
}
