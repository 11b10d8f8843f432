//! `cyborgy gemini`, in its substitute home.

use rig::Step;
use serde_json::json;

use crate::{furnish, real_world};

#[test]
fn the_users_policies_extensions_and_skills_stay_in_force() {
    let (world, model) = real_world();
    furnish(&world);
    let deny =
        "[[rule]]\nmcpName = 'cyborgy'\ntoolName = 'forget'\ndecision = 'deny'\npriority = 1\n";
    world.write("home/.gemini/policies/mine.toml", deny);
    world.write(
        "home/.gemini/extensions/mine/gemini-extension.json",
        r#"{"name": "mine", "version": "1.0.0"}"#,
    );
    world.write("home/.gemini/extensions/mine/GEMINI.md", "USERS_EXTENSION");
    world.write_skill("home/.agents/skills/own", "USERS_SKILL");

    world.write("home/.gemini/GEMINI.md", "@./rules/a.md and `@./code.md` @../outside.md");
    world.write("home/.gemini/rules/a.md", "@b.md");
    for (file, text) in [
        (".gemini/rules/b.md", "USERS_IMPORT"),
        (".gemini/code.md", "NO_IMPORT"),
        ("outside.md", "NO_IMPORT"),
    ] {
        world.write(&format!("home/{file}"), text);
    }

    model.script([
        Step::call("activate_skill", json!({"name": "release"})),
        Step::call("activate_skill", json!({"name": "own"})),
    ]);
    world.ok("cyborgy gemini -e mine -p hello");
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

    model.script([]);
    world.ok("cyborgy gemini -e none --approval-mode plan -p hello");
    assert!(
        model.received("OUR_ROLE_INSTRUCTIONS")
            && !model.received("USERS_EXTENSION")
            && !model.received("mcp_cyborgy_remember")
    );
}

#[test]
fn what_it_writes_reaches_the_real_home() {
    let (world, model) = real_world();
    world.ok("cyborgy gemini -p FIRST_TURN");
    assert!(!world.path("home/.gemini/projects.json").exists());
    world.ok("cyborgy gemini --resume latest -p SECOND_TURN");
    assert!(world.read("home/.gemini/projects.json").contains("app"));

    model.script([]);
    world.ok("gemini --resume latest -p again");
    model.assert_received(&["FIRST_TURN", "SECOND_TURN"]);
    assert!(!world.path("home/.gemini/extensions/cyborgy-workspace").exists());
}
