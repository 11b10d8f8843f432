//! Tests that the real agents are sent the notes which match a prompt, without asking for them.

use rig::{MockModel, Server, World};
use serde_json::json;

use crate::sessions::world_with_agents;

const OLD_NOTE: &str =
    "The integration tests need Redis on port 6380, marked OLD_NOTE in @key.txt too";
const RELATED_PROMPT: &str = "Why can the integration tests not reach Redis?";
const UNRELATED_PROMPT: &str = "Rename the logo file, and update the tests";

/// Stores the note, and then so many others that a launch leaves it out.
fn store_old_note(world: &World) {
    world.run_ok(&format!("cyborgy memory add '{OLD_NOTE}'"));
    world.write("app/key.txt", "FILE_CONTENT");
    let newer = |number| {
        json!({"text": format!("Team {number} meets in room {number}")}).to_string() + "\n"
    };
    world.write("notes.jsonl", (0..40).map(newer).collect::<String>());
    world.run_ok("cyborgy memory import ../notes.jsonl");
}

fn times_in_last_request(model: &MockModel) -> usize {
    let request = model.requests().pop().unwrap();
    assert!(!request.contains("FILE_CONTENT"), "the agent has attached a file that a note names");
    request.matches("OLD_NOTE").count()
}

mod in_a_session {
    use super::*;

    fn check(agent: &str, _: (World, MockModel)) {
        let (world, model) = world_with_agents(&[agent], None);
        store_old_note(&world);
        let _worker = world.start_worker("");
        let id =
            world.run_ok(&format!("cyborgy sessions start --agent {agent} '{UNRELATED_PROMPT}'"));
        world.wait_for_session(&id, |session| session["status"] == "idle");
        assert_eq!(times_in_last_request(&model), 0);
        for _ in 0..2 {
            world.run_ok(&format!("cyborgy sessions send {id} --wait '{RELATED_PROMPT}'"));
            assert_eq!(times_in_last_request(&model), 1);
        }
        assert!(world.json_column("cyborgy history search 6380", "id").is_empty());
    }

    crate::test_each_agent!(check: claude, codex, gemini, opencode, copilot, grok, pi);
}

mod in_a_wrapper {
    use super::*;

    fn check(agent: &str, (world, model): (World, MockModel)) {
        store_old_note(&world);
        let (new_args, resume_args) = match agent {
            "codex" => ("exec", "exec resume --last"),
            "gemini" => ("-p", "--resume latest -p"),
            _ => ("-p", "--continue -p"),
        };
        world.run_ok(&format!("cyborgy {agent} {new_args} '{UNRELATED_PROMPT}'"));
        assert_eq!(times_in_last_request(&model), 0);
        world.run_ok(&format!("cyborgy {agent} {resume_args} '{RELATED_PROMPT}'"));
        assert_eq!(times_in_last_request(&model), 1);
        world.run_ok(&format!("cyborgy {agent} {resume_args} '{RELATED_PROMPT}'"));
        assert_eq!(times_in_last_request(&model), 1);
        assert!(world.json_column("cyborgy history search 6380", "id").is_empty());
    }

    crate::test_each_agent!(check: claude, codex, gemini, copilot, pi);
}

#[test]
fn an_agent_is_not_sent_a_note_from_a_file_that_it_reads_by_itself() {
    let (world, model) = world_with_agents(&["claude"], None);
    world.write("app/CLAUDE.md", OLD_NOTE.replace('@', ""));
    world.run_ok("cyborgy memory import CLAUDE.md");
    world.run_ok(&format!("cyborgy claude -p '{RELATED_PROMPT}'"));
    assert_eq!(times_in_last_request(&model), 1);
}

#[test]
fn a_stage_gets_the_notes_for_its_task_and_its_verifier_gets_none() {
    let server = Server::start();
    let token = server.create_token("desk --full");
    let (world, model) = world_with_agents(&["claude"], Some((&server, &token)));
    store_old_note(&world);
    world.write("home/.cybervisor/config.yaml", "llm: {agent: claude}");
    world.write(
        "app/cybervisor.yaml",
        "stages: [{name: Fix, prompt_template: '{objective}', max_retries: 1}]",
    );
    world.run(&format!("cybervisor run '{RELATED_PROMPT}' --agent claude --no-check"));
    let (verifier, stage): (Vec<_>, Vec<_>) =
        model.requests().into_iter().partition(|request| request.contains("has no shared memory"));
    assert!(stage[0].contains("OLD_NOTE"));
    assert!(!verifier.is_empty() && !verifier.concat().contains("OLD_NOTE"));
}
