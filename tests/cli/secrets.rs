//! Tests that secrets are redacted before anything is stored, and that other text is left alone.

use rig::{RunExt, World};
use serde_json::json;

/// The value that the tests give to an environment variable whose name marks it as a secret.
const SECRET: &str = "hunter2hunter2";

/// Returns a fake token in GitHub's format. It is assembled at run time, so that secret scanners do
/// not flag this file.
pub fn github_token() -> String {
    format!("ghp_{}", "a1B2".repeat(9))
}

#[test]
fn no_note_holds_a_variables_secret_or_a_well_known_key() {
    let mut world = World::new();
    world.set_env("DEPLOY_TOKEN", SECRET);
    let note_from = |source: &str| format!("{source} uses {SECRET} and {}.", github_token());

    // Each note is written in a different way: through MCP, added, edited, and imported.
    world.connect_mcp().call("remember", json!({"text": note_from("mcp"), "tags": [SECRET]}));
    world.run_ok(&format!("cyborgy memory add '{}'", note_from("add")));
    let id = world.run_ok("cyborgy memory add plain");
    world.run_ok(&format!("cyborgy memory edit {id} '{}'", note_from("edit")));
    world.write("notes.md", note_from("import"));
    world.run_ok("cyborgy memory import ../notes.md");

    let expected_notes = ["import", "edit", "add", "mcp"]
        .map(|source| format!("{source} uses [hidden:DEPLOY_TOKEN] and [hidden:GITHUB_TOKEN]."));
    assert_eq!(world.json_column("cyborgy memory list", "text"), expected_notes);
    assert!(!world.run_ok("cyborgy export").contains(SECRET));
}

#[test]
fn a_secret_in_a_prompt_reaches_the_agent_but_is_redacted_in_the_store() {
    let mut world = World::new();
    world.set_env("DEPLOY_TOKEN", SECRET);
    let world = world.with_scripted_claude();
    let _worker = world.start_worker("");
    let prompt = format!("Use {SECRET} and {}", github_token());
    world.run_ok(&format!("cyborgy sessions start --agent claude --wait '{prompt}'"));
    assert!(world.read("home/prompts").contains(&prompt));

    let dump = world.run_ok("cyborgy export");
    assert!(dump.contains("Use [hidden:DEPLOY_TOKEN] and [hidden:GITHUB_TOKEN]"), "{dump}");
    assert!(!dump.contains(SECRET), "{dump}");
}

#[test]
fn a_request_shows_what_is_no_secret_and_names_what_is() {
    let mut world = World::new();
    // This variable has "KEY" in its name, but its value is not a secret.
    world.set_env("KEYCLOAK_REALM", "production");
    world.set_env("KUBE_TOKEN", SECRET);
    let command = format!("kubectl --context production --token {SECRET} delete");
    let approval_request = json!({
        "type": "control_request",
        "request": {"subtype": "can_use_tool", "input": {"command": command}},
    });
    let script = format!("read -r prompt; echo '{approval_request}'; read -r answer");
    world.install_script("claude", &script);
    world.run_ok("cybo init --engine claude");

    let events = world.command_line("cybo --json go").run().stdout;
    assert!(events.contains("--context production --token [hidden:KUBE_TOKEN] delete"), "{events}");
}
