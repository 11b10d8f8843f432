//! Secrets are hidden before anything is stored, and nothing else is.

use rig::{RunExt, World};
use serde_json::json;

const TOKEN: &str = "hunter2hunter2";

/// Returns a key in a well-known format. It is put together here, so that no scanner finds one in this file.
pub fn github_token() -> String {
    format!("ghp_{}", "a1B2".repeat(9))
}

#[test]
fn no_note_holds_a_variables_secret_or_a_well_known_key() {
    let mut world = World::new();
    world.set_env("DEPLOY_TOKEN", TOKEN);
    let text = |writer: &str| format!("{writer} uses {TOKEN} and {}.", github_token());
    world.connect_mcp().call("remember", json!({"text": text("mcp"), "tags": [TOKEN]}));
    world.run_ok(&format!("cyborgy memory add '{}'", text("add")));
    let id = world.run_ok("cyborgy memory add plain");
    world.run_ok(&format!("cyborgy memory edit {id} '{}'", text("edit")));
    world.write("notes.md", text("import"));
    world.run_ok("cyborgy memory import ../notes.md");

    let stored = world.json_column("cyborgy memory list", "text");
    let hidden = " uses [hidden:DEPLOY_TOKEN] and [hidden:GITHUB_TOKEN].";
    assert_eq!(stored, ["import", "edit", "add", "mcp"].map(|writer| format!("{writer}{hidden}")));
    assert!(!world.run_ok("cyborgy export").contains(TOKEN));
}

#[test]
fn a_sessions_agent_gets_the_secret_in_a_prompt_and_its_record_does_not() {
    let mut world = World::new();
    world.set_env("DEPLOY_TOKEN", TOKEN);
    let world = world.with_scripted_claude();
    let _worker = world.start_worker("");
    let prompt = format!("Use {TOKEN} and {}", github_token());
    world.run_ok(&format!("cyborgy sessions start --agent claude --wait '{prompt}'"));
    assert!(world.read("home/prompts").contains(&prompt));
    let dump = world.run_ok("cyborgy export");
    assert!(
        dump.contains("Use [hidden:DEPLOY_TOKEN] and [hidden:GITHUB_TOKEN]")
            && !dump.contains(TOKEN),
        "{dump}"
    );
}

#[test]
fn a_request_shows_what_is_no_secret_and_names_what_is() {
    let mut world = World::new();
    world.set_env("KEYCLOAK_REALM", "production");
    world.set_env("KUBE_TOKEN", TOKEN);
    let input = json!({"command": format!("kubectl --context production --token {TOKEN} delete")});
    let request =
        json!({"type": "control_request", "request": {"subtype": "can_use_tool", "input": input}});
    world.install_script("claude", &format!("read -r prompt; echo '{request}'; read -r answer"));
    world.run_ok("cybo init --engine claude");
    let events = world.command_line("cybo --json go").run().stdout;
    assert!(events.contains("--context production --token [hidden:KUBE_TOKEN] delete"), "{events}");
}
