//! Records what the real agents say, for the tests in `src/agent/protocol/replay_tests.rs`.
//!
//! To record again after a change of an agent's version, run
//! `scripts/test real recordings:: --ignored`, and then review the changed snapshots.

use std::fs;

use rig::{MockModel, ModelReply, World, eventually, repo_path};
use serde_json::json;

use crate::driver::shell_tool_call;
use crate::real_world;

/// A well-formed id of a conversation that no agent has.
const UNKNOWN_ID: &str = "01234567-89ab-4def-8123-456789abcdef";
/// The same in OpenCode's format.
const UNKNOWN_OPENCODE_ID: &str = "ses_0123456789abCDEFGHIJKLMNOP";

/// A world in which one agent runs behind `recorder.mjs`.
struct Recorder {
    agent: &'static str,
    version: String,
    world: World,
    model: MockModel,
}

impl Recorder {
    fn new(agent: &'static str) -> Self {
        let (world, model) = real_world();
        let codex_config_path = "home/.codex/config.toml";
        let codex_config = world.read(codex_config_path);
        let codex_config = format!("sandbox_mode = 'danger-full-access'\n{codex_config}");
        world.write(codex_config_path, codex_config);
        world.run_ok(&format!("cybo init --name Atlas --engine {agent}"));

        let version_output = world.run_ok(&format!("{agent} --version"));
        let version = version_output.lines().next().unwrap().to_owned();
        let agent_path = world.run_ok(&format!("sh -c 'command -v {agent}'"));
        let recorder_path = repo_path("tests/real/recorder.mjs");
        let script = format!(
            r#"exec node '{}' '{}' '{agent_path}' "$@""#,
            recorder_path.display(),
            world.cwd.parent().unwrap().display(),
        );
        world.install_script(agent, &script);
        Self { agent, version, world, model }
    }

    /// Records a turn with an approved shell command, and a second turn in the same process.
    fn record_two_turns(&self) {
        self.model.set_script([
            shell_tool_call(self.agent, "cp -v README.md copy.md"),
            ModelReply::Text("It is copied.".into()),
        ]);
        let mut chat = self.world.spawn_terminal("cybo");
        chat.wait_and_type("> ", "Copy the README.\r");
        chat.wait_and_type("Allow? [y/N", "y\r");
        chat.wait_for("It is copied.");

        // Grok sends an extra request to summarize each turn. Wait for it, so that it cannot use up
        // the next scripted reply.
        let request_count = if self.agent == "grok" { 3 } else { 2 };
        assert!(eventually(|| self.model.requests().len() >= request_count));

        self.model.set_script([ModelReply::Text("You are welcome.".into())]);
        chat.wait_and_type("> ", "Thanks.\r");
        chat.wait_for("You are welcome.");
        chat.wait_and_type("> ", "/exit\r");
        assert_eq!(chat.exit_code(), Some(0));
        self.save("two-turns");
    }

    /// Records an attempt to resume a conversation that the agent does not have.
    fn record_unknown_conversation(&self) {
        let id = if self.agent == "opencode" { UNKNOWN_OPENCODE_ID } else { UNKNOWN_ID };
        self.model.set_script([]);
        let output = self.world.run(&format!("cybo --session {id} Hello."));
        self.save("unknown-conversation");
        // An agent that started afresh would lose the history without anyone noticing.
        output.assert_failure(1, "failed");
    }

    fn record_model_error(&self) {
        self.model.set_script([ModelReply::HttpError(400)]);
        self.world.run("cybo Hello.").assert_failure(1, "failed");
        self.save("model-error");
    }

    /// Copies the recording of the agent's last run into the checkout.
    fn save(&self, case: &str) {
        let header = json!({"version": self.version});
        let entries = self.world.read("recording.jsonl");
        let path = repo_path(&format!("src/agent/protocol/recordings/{}-{case}.jsonl", self.agent));
        fs::write(path, format!("{header}\n{entries}")).unwrap();
    }
}

fn record_every_case(agent: &'static str) {
    let recorder = Recorder::new(agent);
    recorder.record_two_turns();
    recorder.record_unknown_conversation();
    recorder.record_model_error();
}

/// Defines one ignored test per agent, which is named after the agent and records it.
macro_rules! record_each_agent {
    ($($agent:ident),*) => {$(
        #[test]
        #[ignore = "it overwrites the recordings"]
        fn $agent() {
            record_every_case(stringify!($agent));
        }
    )*};
}

record_each_agent!(claude, codex, gemini, opencode, copilot, grok, pi);
