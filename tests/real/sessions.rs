//! Tests worker sessions on the real agents, and in real Git worktrees.

use rig::{MockModel, ModelReply, RunExt, Server, World, eventually};
use serde_json::{Value, json};

use crate::driver::{shell_tool_call, wait_for_turn_summary};
use crate::every_agent::agent_case;
use crate::{commit_all, real_world};

/// Returns a machine that has only the given agents on `PATH`, because a worker starts every agent
/// that it finds to list its models. If `server` is given, the machine uses that server and token.
pub fn world_with_agents(agents: &[&str], server: Option<(&Server, &str)>) -> (World, MockModel) {
    let (mut world, model) = real_world();
    for program in agents.iter().chain(&["node"]) {
        let program_path = world.run_ok(&format!("sh -c 'command -v {program}'"));
        world.symlink(&format!("bin/{program}"), program_path);
    }
    world.set_env("PATH", format!("{}:/usr/bin:/bin", world.path("bin").display()));
    if let Some((server, token)) = server {
        world.set_env("CYBORGY_API_URL", &server.url);
        world.set_env("CYBORGY_TOKEN", token);
    }
    (world, model)
}

/// Waits until every worker has reported the models and the usage of its first agent.
pub fn wait_for_agent_reports(world: &World) {
    let first_agents = || -> Vec<Value> {
        let workers = world.run_json("cyborgy worker list");
        workers.as_array().unwrap().iter().map(|worker| worker["agents"][0].clone()).collect()
    };
    let is_reported =
        |agent: &Value| agent["models"]["status"] == "ok" && agent["usage"].is_object();
    assert!(eventually(|| first_agents().iter().all(is_reported)), "{:?}", first_agents());
}

#[test]
fn a_session_is_approved_rolls_over_and_moves_from_claude_to_codex_on_another_worker() {
    let database_url = rig::new_database();
    let replicas =
        [Server::start_on_postgres(&database_url), Server::start_on_postgres(&database_url)];
    let token = replicas[0].create_token("mine --full");
    let (claude_world, claude_model) = world_with_agents(&["claude"], Some((&replicas[0], &token)));
    let (codex_world, codex_model) = world_with_agents(&["codex"], Some((&replicas[1], &token)));
    let _workers =
        [claude_world.start_worker("--name desk"), codex_world.start_worker("--name farm")];

    // The first turn runs on Claude's machine, but is started and approved from the other one.
    claude_model.set_script([
        shell_tool_call("claude", "touch approved"),
        ModelReply::Text("FIRST_ANSWER".into()),
    ]);
    let id = codex_world
        .run_ok("cyborgy sessions start --agent claude --dir . --context-limit 1 FIRST_REQUEST");
    codex_world.wait_for_session(&id, |session| session["status"] == "waiting");
    assert!(!claude_world.path("app/approved").exists());
    codex_world.run_ok(&format!("cyborgy sessions approve {id}"));
    assert_eq!(codex_world.run_ok(&format!("cyborgy sessions attach {id}")), "FIRST_ANSWER");
    assert!(claude_world.path("app/approved").exists());

    // The tiny context limit makes the second turn roll over to a fresh conversation.
    claude_model.set_script([
        ModelReply::tool_call("mcp__cyborgy__session_history", json!({})),
        ModelReply::Text("LATEST_ANSWER".into()),
    ]);
    let output = codex_world
        .run(&format!("cyborgy sessions send {id} --wait LATEST_REQUEST"))
        .assert_success();
    assert!(output.stderr.contains("Rollover: the context is full"), "{output}");
    claude_model.assert_received(&[
        "first request: \"FIRST_REQUEST\"",
        "Agent: \"FIRST_ANSWER\"",
        "\"type\":\"approval_request\"",
    ]);

    // The third turn moves to Codex on the other worker, which gets the history so far.
    codex_model.set_script([
        agent_case("codex").tool_call("session_history", json!({})),
        ModelReply::Text("From Codex.".into()),
    ]);
    let send_to_codex =
        format!("cyborgy sessions send {id} --agent codex --worker farm --wait NEXT");
    assert_eq!(claude_world.run_ok(&send_to_codex), "From Codex.");
    let first_request = &codex_model.requests()[0];
    for text in ["FIRST_REQUEST", "LATEST_REQUEST", "LATEST_ANSWER", "NEXT"] {
        assert!(first_request.contains(text));
    }
    assert!(codex_model.received("approval_request"));
    assert!(!codex_model.received(&token));
    assert_eq!(
        claude_world.event_values(&id, "rollover", "/reason"),
        ["context_full", "agent_changed"]
    );
    assert_eq!(claude_world.session(&id)["work_folder"], codex_world.cwd.to_str().unwrap());

    wait_for_agent_reports(&claude_world);
}

#[test]
fn a_usage_limit_moves_a_session_to_its_fallback() {
    let (mut world, codex_model) = world_with_agents(&["claude", "codex"], None);
    let claude_model = MockModel::start();
    world.set_env("ANTHROPIC_BASE_URL", claude_model.url());
    let _worker = world.start_worker("");
    claude_model.set_script([ModelReply::Text("FIRST_ANSWER".into()), ModelReply::HttpError(429)]);
    let id = world.run_ok(
        "cyborgy sessions start --agent claude --model claude-opus-4-8 --fallback codex \
         FIRST_REQUEST",
    );

    assert_eq!(world.run_ok(&format!("cyborgy sessions send {id} --wait SECOND_REQUEST")), "Done.");
    codex_model.assert_received(&[
        "FIRST_REQUEST",
        "FIRST_ANSWER",
        "SECOND_REQUEST",
        "\nscripted\n",
    ]);
    assert_eq!(world.event_values(&id, "rollover", "/reason"), ["usage_limit"]);
    assert_eq!(world.session(&id)["agent"], "codex");
}

/// Asserts that a session resumes the agent's conversation, and that it rolls over once the
/// agent's own records are deleted. `record_paths` are shell patterns, relative to the home.
///
/// This runs on every agent, because each one reports an unknown conversation in its own way.
fn assert_resumes_then_rolls_over(agent: &str, record_paths: &[&str]) {
    let server = Server::start();
    let token = server.create_token("mine --full");
    let (world, model) = world_with_agents(&[agent], Some((&server, &token)));
    let _worker = world.start_worker("");
    let id = world.run_ok(&format!("cyborgy sessions start --agent {agent} FIRST_REQUEST"));
    let run_turn = |prompt: &str, replies: Vec<ModelReply>| {
        model.set_script(replies);
        world.run_ok(&format!("cyborgy sessions send {id} --wait {prompt}"));
        model.assert_received(&["FIRST_REQUEST", prompt]);
    };
    let rollover_reasons = || world.event_values(&id, "rollover", "/reason");
    world.run_ok(&format!("cyborgy sessions attach {id}"));
    wait_for_turn_summary(agent, &model, 1);

    // Without its warm agent, the second turn has to resume the conversation from the records.
    world.run_ok(&format!("cyborgy sessions stop {id}"));
    run_turn("SECOND", vec![agent_case(agent).tool_call("session_history", json!({}))]);
    assert_eq!(rollover_reasons(), [""; 0]);
    model.assert_received(&["turn_started"]);
    if agent == "claude" {
        let events = world.events(&id);
        let costs: Vec<_> = events.iter().filter_map(|event| event["cost_usd"].as_f64()).collect();
        let ratio = costs[1] / costs[0];
        assert!(
            (ratio - 2.0).abs() < 0.01,
            "a turn of two requests costs twice one of one: {costs:?}"
        );
    }

    world.run_ok("cyborgy worker stop");
    let delete_records = format!("cd ../home && rm -r {}", record_paths.join(" "));
    world.command("sh").args(["-c", &delete_records]).run().assert_success();
    let _worker = world.start_worker("");
    run_turn("THIRD", Vec::new());
    assert_eq!(rollover_reasons(), ["cannot_resume"]);
}

/// Defines one test for each agent, named after it, that calls [`assert_resumes_then_rolls_over`].
macro_rules! resume_tests {
    ($($agent:ident: $record_paths:expr),*) => {$(
        #[test]
        fn $agent() {
            assert_resumes_then_rolls_over(stringify!($agent), &$record_paths);
        }
    )*};
}

resume_tests!(
    claude: [".claude/projects"],
    codex: [".codex/sessions"],
    gemini: [".gemini/tmp/*"],
    opencode: [".local/share/opencode"],
    copilot: [".copilot/session-state"],
    grok: [".grok/sessions"],
    pi: [".pi/agent/sessions"]
);

/// Starts a session in the folder `sub` of a new worktree, and asserts that the agent runs there.
/// Returns the session's id and that folder, relative to the world's root.
fn start_session_in_worktree(world: &World) -> (String, String) {
    // The prompt `WHERE` makes the scripted Claude reply with its working directory.
    let id = world.run_ok("cyborgy sessions start --agent claude --worktree --dir sub WHERE");
    let work_dir = format!("home/.local/share/cyborgy/prod/worktrees/{id}/sub");
    let reply = world.run_ok(&format!("cyborgy sessions attach {id}"));
    assert_eq!(reply, world.path(&work_dir).to_str().unwrap());
    (id, work_dir)
}

#[test]
fn a_worktree_persists_and_loses_no_work_unless_its_removal_is_forced() {
    let (world, _model) = world_with_agents(&[], None);
    let world = world.with_scripted_claude();
    world.write("app/sub/file", "");
    commit_all(&world);
    // This setting must not hide an untracked file from the check for uncommitted work.
    world.run_ok("git config status.showUntrackedFiles no");
    let worker = world.start_worker("");
    let (id, work_dir) = start_session_in_worktree(&world);
    let (other_id, other_work_dir) = start_session_in_worktree(&world);
    let git = |args: &str| {
        let mut command = world.command_line(&format!("git {args}"));
        command.current_dir(world.path(&work_dir)).run().assert_success().stdout
    };
    assert_eq!(git("branch --show-current").trim(), format!("cyborgy/{id}"));

    world.write(&format!("{work_dir}/new"), "work");
    world.write(&format!("{other_work_dir}/file"), "work");
    world
        .run(&format!("cyborgy sessions send {id} --dir . go"))
        .assert_failure(1, "would be left behind");

    // The worktree outlives both its worker and the cache directory.
    drop(worker);
    let remove = format!("cyborgy sessions remove {id}");
    world.run(&remove).assert_failure(1, "is not running");
    std::fs::remove_dir_all(world.path("home/.cache")).unwrap();
    let _worker = world.start_worker("");
    world.run(&remove).assert_failure(1, "has uncommitted work");

    git("checkout --detach");
    git("add new");
    git("commit --message work");
    git("update-index --assume-unchanged new");
    world.run(&remove).assert_failure(1, "told not to look for");

    // A commit on a detached HEAD is kept on a branch when the worktree is removed.
    git("update-index --no-assume-unchanged new");
    assert_eq!(world.session(&id)["turns"], 1, "a refused removal is not a turn");
    world.run_ok(&remove);
    assert_eq!(world.run_ok(&format!("git show cyborgy/{id}-detached:sub/new")), "work");

    world.run_ok(&format!("cyborgy sessions remove {other_id} --force"));
    assert!(!world.path(work_dir).exists());
    assert!(!world.path(other_work_dir).exists());
    assert_eq!(world.run_ok("git worktree list").lines().count(), 1);
    assert_eq!(world.run_ok("git branch").lines().count(), 2);

    world
        .run("cyborgy sessions start --agent mock --worktree --dir ~ --wait go")
        .assert_failure(1, "is not in a Git repository");
}

#[test]
fn a_hung_checkout_can_be_stopped_and_the_next_turn_redoes_it() {
    let server = Server::start();
    let token = server.create_token("mine --full");
    let (world, _model) = world_with_agents(&[], Some((&server, &token)));
    // On its first run only, the hook damages the checkout, records the token it sees, and hangs.
    let hook = concat!(
        r#"[ -e "$HOME/hooked" ] && exit; rm README.md; "#,
        r#"echo "[$CYBORGY_TOKEN]" >"$HOME/hooked"; sleep 987"#,
    );
    world.install_script("hook", hook);
    world.symlink("app/.git/hooks/post-checkout", world.path("bin/hook"));
    let _worker = world.start_worker("");

    let id = world.run_ok("cyborgy sessions start --agent mock --worktree go");
    assert!(eventually(|| world.processes().iter().any(|process| process.starts_with("sleep"))));
    world.run_ok(&format!("cyborgy sessions stop {id}"));
    assert_eq!(world.read("home/hooked"), "[]\n");

    world.run_ok(&format!("cyborgy sessions send {id} --wait go"));
    let session = world.session(&id);
    let work_dir = session["work_folder"].as_str().unwrap();
    assert_eq!(world.read(format!("{work_dir}/README.md")), "An app.\n");
}
