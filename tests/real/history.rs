//! Tests the history with the conversations that the real agents save.

use rig::{MockModel, ModelReply, World, snapshot_tree};
use serde_json::{Value, json};

use crate::driver::{shell_tool_call, wait_for_turn_summary};
use crate::every_agent::agent_case;
use crate::real_world;

/// The tokens that the scripted model bills for each reply.
const BILLED: [(&str, u64); 2] = [("input", 50), ("output", 5)];

fn reply(text: &str) -> ModelReply {
    ModelReply::Text(text.into())
}

#[track_caller]
fn only_hit(world: &World, word: &str) -> Value {
    let mut hits = world.run_json(&format!("cyborgy history search {word}"));
    assert_eq!(hits.as_array().unwrap().len(), 1, "{word}: {hits}");
    hits[0].take()
}

#[track_caller]
fn assert_billed(world: &World, reply_count: u64) {
    let rows = world.run_json("cyborgy history usage --by agent");
    for (kind, tokens) in BILLED {
        assert_eq!(rows[0][kind], tokens * reply_count, "{rows}");
    }
}

/// Runs `agent` by itself with `args` and a prompt, for a turn in which the model gives `replies`.
fn run_bare(
    world: &World,
    model: &MockModel,
    agent: &str,
    args: &str,
    prompt: &str,
    replies: &[ModelReply],
) {
    model.set_script(replies.to_vec());
    let line = args.replace("PROMPT", &agent_case(agent).headless_args.replace("hello", prompt));
    world.run_ok(&format!("{agent} {line}"));
}

/// Takes `agent` through a first turn, a resumed one and, if it can fork, a forked one.
fn run_scenario(agent: &str, allow_args: &str, fork_args: Option<&str>) {
    let (world, model) = real_world();
    world.write("app/AGENTS.md", "giraffe");
    world.write("app/CLAUDE.md", "giraffe");
    let replies = [shell_tool_call(agent, "echo llama | tr l m"), reply("The walrus.")];
    run_bare(&world, &model, agent, &format!("PROMPT {allow_args}"), "zebra", &replies);
    let agents_files = || {
        [".claude", ".local/share/opencode"].map(|dir| {
            let dir = world.path("home").join(dir);
            dir.exists().then(|| snapshot_tree(&dir))
        })
    };
    let files_before = agents_files();

    let hit = only_hit(&world, "zebra");
    assert_eq!((&hit["agent"], &hit["title"]), (&json!(agent), &json!("zebra")));
    assert_eq!(only_hit(&world, "walrus")["id"], hit["id"]);
    assert_eq!(only_hit(&world, "llama")["id"], hit["id"]);
    assert_eq!(world.run_json("cyborgy history search giraffe mmama"), json!([]));
    assert_billed(&world, 2);
    assert!(agents_files() == files_before);

    // The command that the hit gives resumes the conversation.
    let resume = hit["resume"].as_str().unwrap();
    let (_, resume_args) = resume.split_once(&format!("&& cyborgy {agent} ")).unwrap();
    let resume_line = match agent {
        "codex" => format!("exec {resume_args} otter"),
        _ => format!("PROMPT {resume_args}"),
    };
    run_bare(&world, &model, agent, &resume_line, "otter", &[reply("The badger.")]);
    model.assert_received(&["The walrus."]);
    assert_eq!(only_hit(&world, "badger")["id"], hit["id"]);
    assert_eq!(
        world.run_json("cyborgy history show last")["messages"].as_array().unwrap().len(),
        5
    );
    assert_billed(&world, 3);

    if let Some(fork_args) = fork_args {
        let fork_line = fork_args.replace("ID", hit["native_id"].as_str().unwrap());
        run_bare(&world, &model, agent, &fork_line, "heron", &[reply("The stoat.")]);
        assert_ne!(only_hit(&world, "stoat")["id"], hit["id"]);
        only_hit(&world, "walrus");
        assert_eq!(
            world.run_json("cyborgy history show last")["messages"].as_array().unwrap().len(),
            7
        );
        assert_billed(&world, 4);
    }
    assert_eq!(world.run_json("cyborgy history sync")["problems"], json!([]));
}

#[test]
fn claude() {
    run_scenario("claude", "--allowedTools=Bash", Some("PROMPT --resume ID --fork-session"));
}

#[test]
fn codex() {
    run_scenario("codex", "", Some("exec fork ID heron"));
}

#[test]
fn gemini() {
    run_scenario("gemini", "--yolo", None);
}

#[test]
fn opencode() {
    run_scenario("opencode", "", Some("PROMPT --session ID --fork"));
}

#[test]
fn copilot() {
    run_scenario("copilot", "--allow-all-tools", None);
}

#[test]
fn grok() {
    run_scenario("grok", "--always-approve", Some("PROMPT --resume ID --fork-session"));
}

#[test]
fn pi() {
    run_scenario("pi", "", Some("PROMPT --fork ID"));
}

#[test]
fn codex_carries_on_where_claude_met_its_limit_and_hands_all_of_it_on() {
    let (mut world, model) = real_world();
    // Claude Code reports a usage limit only under a subscription.
    world.unset_env("ANTHROPIC_API_KEY");
    world.set_env("CLAUDE_CODE_OAUTH_TOKEN", "dummy");
    model.set_script([
        shell_tool_call("claude", "echo THE_WORK >half.txt"),
        ModelReply::ClaudeUsageLimit,
    ]);
    assert!(!world.run("cyborgy claude -p THE_TASK --allowedTools=Bash").status.success());

    let id = &world.json_column("cyborgy history list", "id")[0];
    let read_all = agent_case("codex").tool_call("search_history", json!({"id": id}));
    model.set_script([read_all, reply("THE_REST")]);
    assert_eq!(world.run_ok("cyborgy --from last codex exec --color=never"), "THE_REST");
    assert_eq!(world.json_column("cyborgy history list --agent codex", "title"), ["THE_REST"]);
    let requests = model.requests();
    for text in ["THE_TASK", "echo THE_WORK >half.txt", "limit"] {
        assert!(requests[0].contains(text), "{text}");
    }
    assert!(requests[1].contains("This is a record of earlier conversations"));

    for agent in ["claude", "gemini", "opencode", "copilot", "grok", "pi"] {
        let source = &only_hit(&world, "THE_REST --agent codex")["id"];
        let args = agent_case(agent).headless_args;
        model.set_script([]);
        world.run_ok(&format!("cyborgy --from {} {agent} {args}", source.as_str().unwrap()));
        model.assert_received(&["THE_TASK", "THE_REST"]);
    }
    // What Cyborgy has told the agents is not taken for something that the user has said.
    assert_eq!(only_hit(&world, "task")["id"], **id);
}

#[test]
fn last_is_the_users_conversation_and_not_that_of_a_later_run() {
    let (world, model) = real_world();
    run_bare(&world, &model, "claude", "PROMPT", "zebra", &[reply("The walrus.")]);
    world.write(
        "app/cybervisor.yaml",
        "stages: [{name: Build, prompt_template: otter, contract: {routes: {done: }}}]",
    );
    let last_title = || world.run_json("cyborgy history show last")["title"].take();
    model.set_script([shell_tool_call("claude", "echo badger"), ModelReply::Hang]);
    let mut run =
        world.command_line("cybervisor 'Build it' --agent claude --no-check").spawn().unwrap();
    // The stage is still in its first turn.
    let is_found =
        rig::eventually(|| world.json_column("cyborgy history search badger", "id").len() == 1);
    let title = last_title();
    run.kill().unwrap();
    run.wait().unwrap();
    assert!(is_found);
    assert_eq!(title, "zebra");
}

fn adopt(agent: &str) {
    let (world, model) = real_world();
    run_bare(&world, &model, agent, "PROMPT", "zebra", &[reply("The walrus.")]);
    world.run("cyborgy sessions adopt last").assert_failure(1, "cyborgy worker start");
    let _worker = world.start_worker("");
    let id = world.run_ok("cyborgy sessions adopt last --approve all");
    assert!(world.run_ok(&format!("cyborgy sessions attach {id}")).contains("The walrus."));
    world.run("cyborgy sessions adopt last").assert_failure(1, &format!("session {id} already"));

    // The agent is in the sandbox, so its search goes through the worker.
    let search = agent_case(agent).tool_call("search_history", json!({"query": "walrus"}));
    model.set_script([search, reply("The badger.")]);
    assert!(
        world.run_ok(&format!("cyborgy sessions send {id} --wait otter")).contains("The badger.")
    );
    wait_for_turn_summary(agent, &model, 2);
    assert!(model.requests()[0].contains("The walrus."));
    model.assert_received(&["This is a record of earlier conversations"]);
    assert_eq!(world.event_values(&id, "rollover", "/reason"), Vec::<String>::new());

    // After a rollover the session has two conversations, and is still found once.
    let other_agent = if agent == "pi" { "claude" } else { "pi" };
    model.set_script([reply("The other badger.")]);
    world.run_ok(&format!("cyborgy sessions send {id} --wait --agent {other_agent} heron"));
    model.assert_received(&["zebra", "The walrus."]);
    let hit = only_hit(&world, "badger zebra");
    assert_eq!((&hit["session"], &hit["title"]), (&json!(id), &json!("heron")));
    let messages = world.run_json("cyborgy history show last")["messages"].take();
    let prompts = messages.as_array().unwrap().iter().filter(|message| message["from"] == "user");
    assert_eq!(Vec::from_iter(prompts.map(|prompt| &prompt["text"])), ["zebra", "otter", "heron"]);

    world.run_ok(&format!("cyborgy sessions remove {id}"));
    assert_eq!(world.run_json("cyborgy history list --all"), json!([]));
}

/// Defines a test of [`adopt`] for each agent.
macro_rules! adopt_from {
    ($($agent:ident),*) => {
        mod an_adopted_conversation_resumes_natively {
            $(
                #[test]
                fn $agent() {
                    super::adopt(stringify!($agent));
                }
            )*
        }
    };
}

adopt_from!(claude, codex, gemini, opencode, copilot, grok, pi);
