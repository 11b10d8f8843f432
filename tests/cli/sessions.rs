//! Sessions on a worker, with `mock` and a scripted Claude Code. These also run through servers.

use rig::{RunExt, World, eventually};
use serde_json::json;

fn world() -> World {
    World::new().with_scripted_claude()
}

fn start(world: &World, args: &str) -> String {
    world.run_ok(&format!("cyborgy sessions start {args}"))
}

fn last_prompt(world: &World) -> String {
    let line: serde_json::Value =
        serde_json::from_str(world.read("home/prompts").lines().last().unwrap()).unwrap();
    line["message"]["content"].as_str().unwrap().to_owned()
}

pub fn has_agent(world: &World) -> bool {
    world.processes().iter().any(|process| process.starts_with("sleep\098"))
}

#[test]
fn a_session_is_started_followed_continued_and_removed() {
    let world = world();
    assert_output!(world.run("cyborgy sessions start --agent mock hello"), @"
    exit status: 1
    --- stderr
    error: you have no worker running
    hint: run `cyborgy worker start` on the machine where the agent is to work
    ");
    let _worker = world.start_worker("--name desk");
    assert_output!(world.run("cyborgy sessions start --agent mock --wait Fix the build"), @"
    exit status: 0
    --- stdout
    The mock agent was asked: Fix the build
    --- stderr
    Session [ID------------]: mock on `desk`, in [WORLD]/app
    ");
    let id = world.json_column("cyborgy sessions list", "id").remove(0);
    assert_output!(world.run(&format!("cyborgy sessions send {} --agent claude Test it", &id[..6])), @"
    exit status: 0
    --- stderr
    Sent turn 2. Follow it with `cyborgy sessions attach [ID------------]`.
    ");
    assert_output!(world.run(&format!("cyborgy sessions attach {id}")), @"
    exit status: 0
    --- stdout
    The mock agent was asked: Fix the build
    Done.
    --- stderr
    > Fix the build
    > Test it
    Rollover: the agent has changed, so claude carries on in a fresh conversation.
    ");
    assert!(world.run_ok("cyborgy sessions list").contains("idle    claude  desk"));

    world
        .run("cyborgy sessions start --agent codex go")
        .assert_failure(1, "has no `codex`, only claude, mock");
    world
        .run("cyborgy sessions start --agent mock --worker nope go")
        .assert_failure(1, "no worker named `nope`");
    world.run("cyborgy sessions start --agent mock --role nope go").assert_failure(1, "nope");
    world.run("cyborgy sessions start --agent mock ' '").assert_failure(2, "the prompt is empty");
    world.run_ok(&format!("cyborgy sessions remove {id}"));
    world.run(&format!("cyborgy sessions show {id}")).assert_failure(1, "you have no session");
}

#[test]
fn input_sent_before_during_and_after_a_workers_start_arrives_once_in_order() {
    let world = world();
    let id = {
        let _worker = world.start_worker("");
        let id = start(&world, "--agent claude 0");
        world.events(&id);
        id
    };
    let send =
        |number: u32| world.run(&format!("cyborgy sessions send {id} {number}")).assert_success();
    assert!(send(1).stderr.contains("is not running, and the turn waits for it"));
    let _worker = std::thread::scope(|scope| {
        scope.spawn(|| (2..12).for_each(|number| _ = send(number)));
        world.start_worker("")
    });
    send(12);
    assert_eq!(world.event_values(&id, "turn_ended", "/outcome/status"), ["completed"; 13]);
    let prompts = world.read("home/prompts");
    assert!(
        prompts
            .lines()
            .map(|line| line.rsplit('"').nth(1).unwrap().parse::<u32>().unwrap())
            .eq(0..13),
        "{prompts}"
    );
}

#[test]
fn a_request_waits_for_the_user_and_is_answered_once() {
    let world = world();
    let _worker = world.start_worker("");
    let id = start(&world, "--agent claude ASK");
    let waiting = || {
        world.wait_for_session(&id, |session| session["status"] == "waiting")["approvals"][0]["id"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    let first = waiting();
    let watcher = world
        .command_line(&format!("cyborgy sessions attach {id}"))
        .stderr(std::fs::File::create(world.path("told")).unwrap())
        .stdout(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    assert!(eventually(|| world
        .read("told")
        .contains(&format!("`cyborgy sessions approve {id} {first}`"))));

    let answers = std::thread::scope(|scope| {
        let threads = ["approve", "deny"].map(|verb| {
            let line = format!("cyborgy sessions {verb} {id} {first}");
            let world = &world;
            scope.spawn(move || world.run(&line).status.success())
        });
        threads.map(|thread| thread.join().unwrap())
    });
    let said = String::from_utf8(watcher.wait_with_output().unwrap().stdout).unwrap();
    assert_eq!(answers, [said == "It was allowed.\n", said == "It was denied.\n"]);
    assert_ne!(answers[0], answers[1]);

    world.run_ok(&format!("cyborgy sessions send {id} ASK"));
    let second = waiting();
    world.run(&format!("cyborgy sessions approve {id} {first}")).assert_failure(1, "expired");
    world.run_ok(&format!("cyborgy sessions stop {id}"));
    world.run(&format!("cyborgy sessions approve {id} {second}")).assert_failure(1, "expired");
    assert_eq!(
        world.run_ok("cyborgy sessions start --agent claude --approve all --wait ASK"),
        "It was allowed."
    );
}

#[test]
fn a_terminal_is_asked_unless_another_answers_first() {
    let world = world();
    let _worker = world.start_worker("");
    let mut terminal = world.spawn_terminal("cyborgy sessions start --agent claude --wait ASK");
    terminal.wait_and_type("Allow? [y/N] ", "y\r");
    terminal.wait_and_type("It was allowed.", "");
    assert_eq!(terminal.exit_code(), Some(0));

    let id = world.json_column("cyborgy sessions list", "id").remove(0);
    let mut terminal = world.spawn_terminal(&format!("cyborgy sessions send {id} --wait ASK"));
    terminal.wait_and_type("Allow? [y/N] ", "\x03");
    assert_eq!(
        (terminal.exit_code(), &world.session(&id)["status"]),
        (Some(130), &json!("waiting"))
    );
    let mut terminal = world.spawn_terminal(&format!("cyborgy sessions attach {id}"));
    terminal.wait_and_type("Allow? [y/N] ", "");
    world.run_ok(&format!("cyborgy sessions deny {id}"));
    terminal.wait_and_type("It was denied.", "");
    assert_eq!(terminal.exit_code(), Some(0));
}

#[test]
fn stop_ends_an_agent_that_ignores_signals_while_other_sessions_run() {
    let world = world();
    let _worker = world.start_worker("");
    let id = start(&world, "--agent claude HANG");
    assert!(eventually(|| has_agent(&world)));
    world.run_ok(&format!("cyborgy sessions send {id} NEVER"));
    assert_eq!(world.run_ok("cyborgy sessions start --agent claude --wait other"), "Done.");
    world.run(&format!("cyborgy sessions remove {id}")).assert_failure(1, "still at work");

    world.run_ok(&format!("cyborgy sessions stop {id}"));
    assert!(!has_agent(&world));
    world.run(&format!("cyborgy sessions attach {id}")).assert_failure(1, "the turn was cancelled");
    assert_eq!(world.run_ok(&format!("cyborgy sessions send {id} --wait again")), "Done.");
    assert_eq!(
        world.event_values(&id, "turn_ended", "/outcome/status"),
        ["cancelled", "cancelled", "completed"]
    );
    assert!(!world.read("home/prompts").contains("NEVER"));
    let launches = rig::snapshot_tree(&world.path("home/.cache")).into_keys();
    assert_eq!(
        launches.filter(|path| path.parent().unwrap().ends_with("launches")).count(),
        0,
        "an overlay is still held"
    );
}

#[test]
fn a_killed_worker_interrupts_its_turn_and_leaves_no_agent() {
    let world = world();
    world.write("home/.cyborgy/config.toml", "[worker]\nlease_seconds = 6");
    let worker = world.start_worker("");
    let id = start(&world, "--agent claude HANG");
    assert!(eventually(|| has_agent(&world)));
    // With its manager, so that it is the lease that ends the turn.
    world.signal("KILL", worker.pid);
    assert!(eventually(|| world.processes().is_empty()), "{:?}", world.processes());
    world
        .run(&format!("cyborgy sessions attach {id}"))
        .assert_failure(1, "the turn was interrupted");

    let worker = world.start_worker("");
    world.run_ok(&format!("cyborgy sessions send {id} HANG"));
    assert!(eventually(|| has_agent(&world)));
    worker.signal("KILL");
    world.wait_for_session(&id, |session| session["status"] == "idle");
    assert_eq!(world.run_ok(&format!("cyborgy sessions send {id} --wait again")), "Done.");
    assert_eq!(
        world.event_values(&id, "turn_ended", "/outcome/status"),
        ["interrupted", "interrupted", "completed"]
    );
    assert!(
        eventually(|| !has_agent(&world))
            && world.read("home/prompts").matches("HANG\"}}").count() == 2
    );
}

#[test]
fn a_paused_worker_is_refused_once_its_lease_has_passed_and_runs_the_next_turn() {
    let world = world();
    world.write("home/.cyborgy/config.toml", "[worker]\nlease_seconds = 6");
    let worker = world.start_worker("");
    let id = start(&world, "--agent claude COUNT");
    world.wait_for_session(&id, |session| {
        session["conversation"]["bytes"] == "COUNT1,2,3,4,5,6,7,8,9,10,".len()
    });
    worker.signal("STOP");
    world.write("home/more", "");
    world
        .run(&format!("cyborgy sessions attach {id}"))
        .assert_failure(1, "the turn was interrupted");
    world.run_ok(&format!("cyborgy sessions send {id} again"));

    worker.signal("CONT");
    assert_eq!(world.event_values(&id, "text", "/text").concat(), "1,2,3,4,5,6,7,8,9,10,Done.");
    assert!(
        world.run_ok("cyborgy worker logs").contains("the store refuses this write"),
        "{}",
        world.run_ok("cyborgy worker logs")
    );
}

#[test]
fn every_rollover_is_an_event_and_carries_the_first_request_and_the_latest_turn() {
    let world = world();
    let _worker = world.start_worker("");
    let id = start(&world, "--agent claude --context-limit 5000 --fallback mock THE_FIRST");
    let send = |prompt: &str| {
        world
            .command_line(&format!("cyborgy sessions send {id} --wait -"))
            .run_with_input(prompt.as_bytes())
            .assert_success()
            .stdout
    };
    send("resumed");
    assert_eq!(last_prompt(&world), "resumed");

    // Past a page of history, and with a prompt at its limit.
    let large = "x".repeat((1 << 20) - 10);
    for number in 1..=3 {
        send(&format!("{large}LARGE_{number}"));
    }
    send("full");
    let prompt = last_prompt(&world);
    assert!(
        prompt.contains("THE_FIRST")
            && prompt.contains("LARGE_3")
            && prompt.ends_with("\nfull")
            && prompt.len() < 16_000
    );

    std::fs::remove_dir_all(world.path("home/.claude")).unwrap();
    assert_eq!(send("lost"), "Done.\n");
    assert!(last_prompt(&world).contains("User: \"full\"\nAgent: \"Done.\""));
    assert_eq!(send("LONG"), "It fits.\n");
    let answer = send("LIMIT");
    assert!(
        answer.contains("THE_FIRST")
            && answer.contains("carry on from there\nAgent: \"Half done.\""),
        "{answer}"
    );
    assert_eq!(world.session(&id)["agent"], "mock");

    let reasons = world.event_values(&id, "rollover", "/reason");
    assert_eq!(
        reasons[reasons.len() - 4..],
        ["context_full", "cannot_resume", "context_full", "usage_limit"]
    );
    world
        .run("cyborgy sessions start --agent claude --wait LIMIT")
        .assert_failure(1, "claude has reached a usage limit");
}

#[test]
fn a_session_works_only_in_the_allowed_folders() {
    let world = world();
    world.write("home/src/README.md", "");
    world.write("app/sub/README.md", "");
    world.symlink("app/out", world.path("tmp"));
    let run_in =
        |dir: &str| world.run(&format!("cyborgy sessions start --agent claude --wait {dir} WHERE"));
    let worker = world.start_worker("");
    for (dir, folder) in [("", "app"), ("--dir sub", "app/sub"), ("--dir ~/src", "home/src")] {
        assert_eq!(run_in(dir).assert_success().stdout, format!("[WORLD]/{folder}\n"));
    }
    for dir in ["--dir ../tmp", "--dir out", "--dir /", "--dir missing/../../tmp"] {
        let ran = run_in(dir).assert_failure(1, "the turn failed");
        assert!(ran.stdout.is_empty(), "{ran}");
    }
    drop(worker);

    world.write("home/.cyborgy/config.toml", "\u{feff}[worker]\r\nallowed_dirs = ['~/src']\r\n");
    world.run("cyborgy worker start").assert_failure(1, "is not within `worker.allowed_dirs`");
    let _worker = world.start_worker("--root ../home/src");
    run_in("--dir .").assert_failure(1, "is not within `worker.allowed_dirs`");
}

#[test]
fn a_spawned_cybo_has_the_prompt_of_a_standalone_one() {
    let world = world();
    for line in [
        "cybo init --name Atlas --engine claude",
        "cyborgy roles create r --instructions THE_ROLE",
        "cyborgy memory add A_NOTE --scope user",
    ] {
        world.run_ok(line);
    }
    world.write("app/soul.md", "THE_SOUL");
    world.run_ok("cyborgy cybo import");
    world.command_line("cybo hello").env("CYBORGY_ROLE", "r").run().assert_success();
    let standalone = world.read("home/system-prompt");
    assert!(["THE_SOUL", "THE_ROLE", "A_NOTE"].iter().all(|text| standalone.contains(text)));

    let _worker = world.start_worker("");
    world.write("home/system-prompt", "");
    let id = world.run_ok("cyborgy cybo:spawn atlas --role r");
    world.run_ok("cyborgy cybo remove atlas");
    assert_eq!(world.run_ok(&format!("cyborgy sessions send {id} --wait hello")), "Done.");
    assert_eq!(world.read("home/system-prompt"), standalone);
    world.run("cyborgy cybo spawn atlas hello").assert_failure(1, "no stored cybo");
}

#[test]
fn session_history_pages_through_its_own_session_or_begins_one() {
    let world = world();
    let _worker = world.start_worker("");
    let id = start(&world, "--agent mock first");
    for number in 0..8 {
        world.run_ok(&format!("cyborgy sessions send {id} --wait {number}{}", "x".repeat(9000)));
    }
    let mut command = world.command("cyborgy-mcp");
    command.env("CYBORGY_SESSION", &id);
    let (mut mcp, mut cursor, mut prompts, mut pages) =
        (rig::McpClient::spawn(command), json!(0), String::new(), 0);
    mcp.initialize("2025-11-25");
    while !cursor.is_null() {
        let page = mcp.call("session_history", json!({"cursor": cursor}));
        let sent =
            page["events"].as_array().unwrap().iter().filter(|event| event["type"] == "prompt");
        prompts.extend(sent.map(|event| &event["text"].as_str().unwrap()[..1]));
        (cursor, pages) = (page["next_cursor"].clone(), pages + 1);
    }
    assert!(prompts == "f01234567" && pages > 4, "{prompts} in {pages}");

    let mut mcp = world.connect_mcp();
    mcp.call("recall", json!({"query": "x"}));
    assert_eq!(world.json_column("cyborgy sessions list", "kind"), ["worker"]);
    let [first, again] = [(); 2]
        .map(|()| mcp.call("session_history", json!({}))["session"].as_str().unwrap().to_owned());
    assert_eq!((&first, &world.session(&first)["status"]), (&again, &json!("running")));
    world
        .run(&format!("cyborgy sessions send {first} hello"))
        .assert_failure(1, "can only be read");
    mcp.close();
    assert_eq!(
        [&world.session(&first)["kind"], &world.session(&first)["status"]],
        ["launch", "ended"]
    );
}

#[test]
fn a_conversation_rolls_over_at_a_share_of_its_window_or_when_it_is_refused_twice() {
    let world = world();
    let _worker = world.start_worker("");
    let id = start(&world, "--agent claude FULL");
    let send = |prompt: &str| world.run(&format!("cyborgy sessions send {id} --wait {prompt}"));
    send("next").assert_success();
    send("POISON").assert_failure(1, "Bad request");
    assert_eq!(send("POISON").assert_success().stdout, "Fresh.\n");
    assert_eq!(world.event_values(&id, "rollover", "/reason"), ["context_full", "cannot_resume"]);
}

#[test]
fn a_deeply_nested_request_is_stored_and_a_closed_pipe_is_no_success() {
    let world = world();
    let _worker = world.start_worker("");
    let mut waiting = world.command_line("cyborgy sessions start --agent claude --wait DEEP");
    let (_, closed) = std::io::pipe().map(|(reader, writer)| (drop(reader), writer)).unwrap();
    assert_eq!(waiting.stdout(closed).output().unwrap().status.code(), Some(141));
    let id = world.json_column("cyborgy sessions list", "id").remove(0);
    let session = world.wait_for_session(&id, |session| session["status"] == "waiting");
    assert_eq!(session["approvals"][0]["input"].as_str().unwrap().len(), 248);
}

#[test]
fn a_workspace_that_the_worker_was_given_is_only_its_roots() {
    let mut world = world();
    world.set_env("CYBORGY_WORKSPACE", "named");
    let _worker = world.start_worker("");
    let is_named = ["", "--dir ~"].map(|dir| {
        let id = start(&world, &format!("--agent mock {dir} go"));
        world.wait_for_session(&id, |session| session["status"] == "idle")["workspace"] == "named"
    });
    assert_eq!(is_named, [true, false]);
}

#[test]
fn an_agent_that_is_installed_later_is_offered_without_a_restart() {
    let world = World::new();
    let _worker = world.start_worker("");
    let start = "cyborgy sessions start --agent claude --wait hello";
    world.run(start).assert_failure(1, "has no `claude`");
    world.symlink("bin/claude", rig::repo_path("tests/rig/scripted-claude"));
    assert!(eventually(|| world.run(start).status.success()));
}
