//! Sessions on the real agents, and in real Git worktrees.

use rig::{Model, Run, Server, Step, World, eventually};
use serde_json::json;

use crate::driver::shell;
use crate::real_world;

/// A machine with just these agents, as a worker starts all that it has, to ask for their models.
pub fn world_with_agents(agents: &[&str], server: Option<(&Server, &str)>) -> (World, Model) {
    let (mut world, model) = real_world();
    for program in agents.iter().chain(&["node"]) {
        world.link(&format!("bin/{program}"), world.ok(&format!("sh -c 'command -v {program}'")));
    }
    world.set("PATH", format!("{}:/usr/bin:/bin", world.path("bin").display()));
    if let Some((server, token)) = server {
        world.set("CYBORGY_API_URL", &server.url);
        world.set("CYBORGY_TOKEN", token);
    }
    (world, model)
}

#[test]
fn a_session_is_approved_rolls_over_and_moves_from_claude_to_codex_on_another_worker() {
    let database = rig::new_database();
    let replicas = [&database; 2].map(|database| Server::on_postgres(database));
    let token = replicas[0].token("mine --full");
    let ((desk, claude), (farm, codex)) = (
        machine(&["claude"], Some((&replicas[0], &token))),
        machine(&["codex"], Some((&replicas[1], &token))),
    );
    let _workers = (desk.worker("--name desk"), farm.worker("--name farm"));

    claude.script([shell("claude", "touch approved"), Step::Say("FIRST_ANSWER".into())]);
    let id =
        farm.ok("cyborgy sessions start --agent claude --dir . --context-limit 1 FIRST_REQUEST");
    farm.session_once(&id, |session| session["status"] == "waiting");
    assert!(!desk.path("app/approved").exists());
    farm.ok(&format!("cyborgy sessions approve {id}"));
    assert_eq!(farm.ok(&format!("cyborgy sessions attach {id}")), "FIRST_ANSWER");
    assert!(desk.path("app/approved").exists());

    claude.script([
        Step::call("mcp__cyborgy__session_history", json!({})),
        Step::Say("LATEST_ANSWER".into()),
    ]);
    let ran = farm.run(&format!("cyborgy sessions send {id} --wait LATEST_REQUEST")).succeeded();
    assert!(ran.stderr.contains("Rollover: the context is full"), "{ran}");
    claude.assert_received(&[
        "first request: \"FIRST_REQUEST\"",
        "Agent: \"FIRST_ANSWER\"",
        "\"type\":\"approval_request\"",
    ]);

    codex.script([
        crate::every_agent::case("codex").call("session_history", json!({})),
        Step::Say("From Codex.".into()),
    ]);
    assert_eq!(
        desk.ok(&format!("cyborgy sessions send {id} --agent codex --worker farm --wait NEXT")),
        "From Codex."
    );
    let first = &codex.requests()[0];
    assert!(
        ["FIRST_REQUEST", "LATEST_REQUEST", "LATEST_ANSWER", "NEXT"]
            .iter()
            .all(|text| first.contains(text))
    );
    assert!(codex.received("approval_request") && !codex.received(&token));
    assert_eq!(desk.of_events(&id, "rollover", "/reason"), ["context_full", "agent_changed"]);
    assert_eq!(desk.session(&id)["work_folder"], farm.cwd.to_str().unwrap());

    let offers = || {
        desk.json("cyborgy worker list")
            .as_array()
            .unwrap()
            .iter()
            .map(|worker| worker["agents"][0].clone())
            .collect::<Vec<_>>()
    };
    assert!(
        eventually(|| offers()
            .iter()
            .all(|offer| offer["models"]["status"] == "ok" && offer["usage"].is_object())),
        "{:?}",
        offers()
    );
}

#[test]
fn a_usage_limit_moves_a_session_to_its_fallback() {
    let (mut world, codex) = machine(&["claude", "codex"], None);
    let claude = Model::start();
    world.set("ANTHROPIC_BASE_URL", claude.url());
    let _worker = world.worker("");
    claude.script([Step::Say("FIRST_ANSWER".into()), Step::Refuse(429)]);
    let id = world.ok(
        "cyborgy sessions start --agent claude --model claude-opus-4-8 --fallback codex FIRST_REQUEST"
    );
    assert_eq!(world.ok(&format!("cyborgy sessions send {id} --wait SECOND_REQUEST")), "Done.");
    codex.assert_received(&["FIRST_REQUEST", "FIRST_ANSWER", "SECOND_REQUEST", "\nscripted\n"]);
    assert_eq!(
        (world.of_events(&id, "rollover", "/reason"), &world.session(&id)["agent"]),
        (vec!["usage_limit".to_owned()], &json!("codex"))
    );
}

/// Each agent has its own way to say that it does not know a conversation.
fn resumes_or_rolls_over(agent: &str, records: &[&str]) {
    let server = Server::start();
    let (world, model) = machine(&[agent], Some((&server, &server.token("mine --full"))));
    let _worker = world.worker("");
    let id = world.ok(&format!("cyborgy sessions start --agent {agent} FIRST_REQUEST"));
    let send = |prompt: &str, steps: Vec<Step>| {
        model.script(steps);
        world.ok(&format!("cyborgy sessions send {id} --wait {prompt}"));
        model.assert_received(&["FIRST_REQUEST", prompt]);
        world.of_events(&id, "rollover", "/reason")
    };
    world.ok(&format!("cyborgy sessions attach {id}"));
    assert_eq!(
        send("SECOND", vec![crate::every_agent::case(agent).call("session_history", json!({}))]),
        [""; 0]
    );
    model.assert_received(&["turn_started"]);
    if agent == "claude" {
        let costs =
            Vec::from_iter(world.events(&id).iter().filter_map(|event| event["cost_usd"].as_f64()));
        assert!(
            (costs[1] / costs[0] - 2.0).abs() < 0.01,
            "a turn of two requests costs twice one of one: {costs:?}"
        );
    }

    world.ok("cyborgy worker stop");
    world
        .command("sh")
        .args(["-c", &format!("cd ../home && rm -r {}", records.join(" "))])
        .run()
        .succeeded();
    let _worker = world.worker("");
    assert_eq!(send("THIRD", Vec::new()), ["cannot_resume"]);
}

macro_rules! on_each_agent {
    ($($agent:ident: $records:expr),*) => {$(
        #[test]
        fn $agent() {
            resumes_or_rolls_over(stringify!($agent), &$records);
        }
    )*};
}

on_each_agent!(
    claude: [".claude/projects"],
    codex: [".codex/sessions"],
    gemini: [".gemini/tmp/*"],
    opencode: [".local/share/opencode"],
    copilot: [".copilot/session-state"],
    grok: [".grok/sessions"],
    pi: [".pi/agent/sessions"]
);

#[test]
fn a_worktree_lasts_and_loses_no_work_unless_forced() {
    let (world, _model) = machine(&[], None);
    let world = world.with_scripted_claude();
    world.write("app/sub/file", "");
    crate::commit_all(&world);
    world.ok("git config status.showUntrackedFiles no");
    let worker = world.worker("");
    let start = || {
        let id = world.ok("cyborgy sessions start --agent claude --worktree --dir sub WHERE");
        let folder = format!("home/.local/share/cyborgy/prod/worktrees/{id}/sub");
        assert_eq!(
            world.ok(&format!("cyborgy sessions attach {id}")),
            world.path(&folder).to_str().unwrap()
        );
        (id, folder)
    };
    let ((id, folder), (other, others_folder)) = (start(), start());
    let git = |line: &str| {
        world.line(&format!("git {line}")).current_dir(world.path(&folder)).run().succeeded().stdout
    };
    assert_eq!(git("branch --show-current").trim(), format!("cyborgy/{id}"));
    world.write(&format!("{folder}/new"), "work");
    world.write(&format!("{others_folder}/file"), "work");
    world.run(&format!("cyborgy sessions send {id} --dir . go")).failed(1, "would be left behind");

    drop(worker);
    let remove = format!("cyborgy sessions remove {id}");
    world.run(&remove).failed(1, "is not running");
    std::fs::remove_dir_all(world.path("home/.cache")).unwrap();
    let _worker = world.worker("");
    world.run(&remove).failed(1, "has uncommitted work");
    ["checkout --detach", "add new", "commit --message work"].iter().for_each(|line| _ = git(line));

    git("update-index --assume-unchanged new");
    world.run(&remove).failed(1, "told not to look for");
    git("update-index --no-assume-unchanged new");
    world.ok(&format!("cyborgy sessions attach {id}"));
    world.ok(&remove);
    assert_eq!(world.ok(&format!("git show cyborgy/{id}-detached:sub/new")), "work");

    world.ok(&format!("cyborgy sessions remove {other} --force"));
    assert!(!world.path(folder).exists() && !world.path(others_folder).exists());
    assert_eq!(
        (world.ok("git worktree list").lines().count(), world.ok("git branch").lines().count()),
        (1, 2)
    );
    world
        .run("cyborgy sessions start --agent mock --worktree --dir ~ --wait go")
        .failed(1, "is in no Git repository");
}

#[test]
fn a_checkout_that_hangs_can_be_stopped_and_is_made_anew() {
    let server = Server::start();
    let (world, _model) = machine(&[], Some((&server, &server.token("mine --full"))));
    world.script(
        "hook",
        r#"[ -e "$HOME/hooked" ] && exit; rm README.md; echo "[$CYBORGY_TOKEN]" >"$HOME/hooked"; sleep 987"#,
    );
    world.link("app/.git/hooks/post-checkout", world.path("bin/hook"));
    let _worker = world.worker("");
    let id = world.ok("cyborgy sessions start --agent mock --worktree go");
    assert!(eventually(|| world.processes().iter().any(|process| process.starts_with("sleep"))));
    world.ok(&format!("cyborgy sessions stop {id}"));
    assert_eq!(world.read("home/hooked"), "[]\n");
    world.ok(&format!("cyborgy sessions send {id} --wait go"));
    assert_eq!(
        world.read(format!("{}/README.md", world.session(&id)["work_folder"].as_str().unwrap())),
        "An app.\n"
    );
}
