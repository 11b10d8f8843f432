//! Tests sessions on a worker, with the `mock` agent and a scripted Claude Code. `scripts/test`
//! also runs these tests through a server, on both SQLite and PostgreSQL.
//!
//! Prompts such as `ASK` and `HANG` select a behaviour of `tests/rig/scripted-claude`.

use std::fs::{self, File};
use std::process::Stdio;
use std::thread;

use rig::{McpClient, RunExt, World, eventually};
use serde_json::{Value, json};

/// A config with a short worker lease, so that a test does not wait long for the lease to expire.
const SHORT_LEASE_CONFIG: &str = "[worker]\nlease_seconds = 6";

fn world_with_claude() -> World {
    World::new().with_scripted_claude()
}

/// Runs `cyborgy sessions start` with `args`, and returns the new session's id.
fn start_session(world: &World, args: &str) -> String {
    world.run_ok(&format!("cyborgy sessions start {args}"))
}

/// Returns the last prompt that the scripted Claude Code received.
fn last_prompt(world: &World) -> String {
    let prompt_log = world.read("home/prompts");
    let last_line: Value = serde_json::from_str(prompt_log.lines().last().unwrap()).unwrap();
    last_line["message"]["content"].as_str().unwrap().to_owned()
}

/// Waits until a session has no turn left to run, and returns the status of each of its turns.
fn turn_statuses(world: &World, session_id: &str) -> Vec<String> {
    world.event_values(session_id, "turn_ended", "/outcome/status")
}

/// Waits until a session's agent asks for approval, and returns the id of that request.
fn wait_for_approval_request(world: &World, session_id: &str) -> String {
    let session = world.wait_for_session(session_id, |session| session["status"] == "waiting");
    session["approvals"][0]["id"].as_str().unwrap().to_owned()
}

/// Returns whether a process of an agent that got the `HANG` prompt is still running.
pub fn has_hanging_agent(world: &World) -> bool {
    // That agent runs `sleep 987` and `sleep 988`. A NUL separates the arguments of a process.
    world.processes().iter().any(|command_line| command_line.starts_with("sleep\098"))
}

#[test]
fn a_session_is_started_followed_continued_and_removed() {
    let world = world_with_claude();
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
    let id_prefix = &id[..6];
    let output = world.run(&format!("cyborgy sessions send {id_prefix} --agent claude Test it"));
    assert_output!(output, @"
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
fn prompts_sent_before_during_and_after_a_workers_start_arrive_once_and_in_order() {
    let world = world_with_claude();
    let worker = world.start_worker("");
    let id = start_session(&world, "--agent claude 0");
    // Reading the events waits for the turn to end.
    world.events(&id);
    drop(worker);

    // Prompt 1 is sent while no worker runs, 2 to 11 while one starts, and 12 after that.
    let send =
        |number: u32| world.run(&format!("cyborgy sessions send {id} {number}")).assert_success();
    assert!(send(1).stderr.contains("is not running, and the turn waits for it"));
    let _worker = thread::scope(|scope| {
        scope.spawn(|| {
            for number in 2..12 {
                send(number);
            }
        });
        world.start_worker("")
    });
    send(12);
    assert_eq!(turn_statuses(&world, &id), ["completed"; 13]);

    // Each line is a JSON object whose last string is the prompt.
    let prompt_log = world.read("home/prompts");
    let received_numbers =
        prompt_log.lines().map(|line| line.rsplit('"').nth(1).unwrap().parse::<u32>().unwrap());
    assert!(received_numbers.eq(0..13), "{prompt_log}");
}

#[test]
fn an_approval_request_waits_for_the_user_and_is_decided_only_once() {
    let world = world_with_claude();
    let _worker = world.start_worker("");
    let id = start_session(&world, "--agent claude ASK");
    let first_request = wait_for_approval_request(&world, &id);
    let attach = world
        .command_line(&format!("cyborgy sessions attach {id}"))
        .stderr(File::create(world.path("told")).unwrap())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let approve_hint = format!("`cyborgy sessions approve {id} {first_request}`");
    assert!(eventually(|| world.read("told").contains(&approve_hint)));

    // An approval races with a denial. Exactly one succeeds, and that is the one the agent gets.
    let try_decide = |decision: &str| {
        world.run(&format!("cyborgy sessions {decision} {id} {first_request}")).status.success()
    };
    let (was_approved, was_denied) = thread::scope(|scope| {
        let approval = scope.spawn(|| try_decide("approve"));
        let denial = scope.spawn(|| try_decide("deny"));
        (approval.join().unwrap(), denial.join().unwrap())
    });
    let reply = String::from_utf8(attach.wait_with_output().unwrap().stdout).unwrap();
    assert_eq!(was_approved, reply == "It was allowed.\n");
    assert_eq!(was_denied, reply == "It was denied.\n");
    assert_ne!(was_approved, was_denied);

    // A request cannot be approved once it has been decided, or once its turn has been stopped.
    world.run_ok(&format!("cyborgy sessions send {id} ASK"));
    let second_request = wait_for_approval_request(&world, &id);
    let approve = |request: &str| world.run(&format!("cyborgy sessions approve {id} {request}"));
    approve(&first_request).assert_failure(1, "expired");
    world.run_ok(&format!("cyborgy sessions stop {id}"));
    approve(&second_request).assert_failure(1, "expired");

    let reply = world.run_ok("cyborgy sessions start --agent claude --approve all --wait ASK");
    assert_eq!(reply, "It was allowed.");
}

#[test]
fn a_terminal_prompts_for_approval_until_any_client_decides() {
    const APPROVAL_PROMPT: &str = "Allow? [y/N";
    const CTRL_C: &str = "\x03";

    let world = world_with_claude();
    let _worker = world.start_worker("");
    let mut terminal = world.spawn_terminal("cyborgy sessions start --agent claude --wait ASK");
    terminal.wait_and_type(APPROVAL_PROMPT, "y\r");
    terminal.wait_for("It was allowed.");
    assert_eq!(terminal.exit_code(), Some(0));

    // Ctrl-C detaches the terminal, and leaves the request undecided.
    let id = world.json_column("cyborgy sessions list", "id").remove(0);
    let mut terminal = world.spawn_terminal(&format!("cyborgy sessions send {id} --wait ASK"));
    terminal.wait_and_type(APPROVAL_PROMPT, CTRL_C);
    assert_eq!(terminal.exit_code(), Some(130));
    assert_eq!(world.session(&id)["status"], "waiting");

    // A terminal stops prompting when another client decides.
    let mut terminal = world.spawn_terminal(&format!("cyborgy sessions attach {id}"));
    terminal.wait_for(APPROVAL_PROMPT);
    world.run_ok(&format!("cyborgy sessions deny {id}"));
    terminal.wait_for("It was denied.");
    assert_eq!(terminal.exit_code(), Some(0));
}

#[test]
fn stop_ends_an_agent_that_ignores_signals_while_other_sessions_run() {
    let world = world_with_claude();
    let _worker = world.start_worker("");
    let id = start_session(&world, "--agent claude HANG");
    assert!(eventually(|| has_hanging_agent(&world)));
    world.run_ok(&format!("cyborgy sessions send {id} NEVER"));
    assert_eq!(world.run_ok("cyborgy sessions start --agent claude --wait other"), "Done.");
    world.run(&format!("cyborgy sessions remove {id}")).assert_failure(1, "still running");

    // `stop` cancels both the running turn and the queued one.
    world.run_ok(&format!("cyborgy sessions stop {id}"));
    assert!(!has_hanging_agent(&world));
    world.run(&format!("cyborgy sessions attach {id}")).assert_failure(1, "the turn was cancelled");
    assert_eq!(world.run_ok(&format!("cyborgy sessions send {id} --wait again")), "Done.");
    assert_eq!(turn_statuses(&world, &id), ["cancelled", "cancelled", "completed"]);
    assert!(!world.read("home/prompts").contains("NEVER"));

    for id in world.json_column("cyborgy sessions list", "id") {
        world.run_ok(&format!("cyborgy sessions stop {id}"));
    }
    // A file in `launches` records that an overlay is in use, and keeps it from being collected.
    let cache = rig::snapshot_tree(&world.path("home/.cache"));
    let usage_records = cache.keys().filter(|path| path.parent().unwrap().ends_with("launches"));
    assert_eq!(usage_records.count(), 0, "an overlay is still held");
}

#[test]
fn a_killed_worker_interrupts_its_turn_and_leaves_no_agent() {
    let world = world_with_claude();
    world.write("home/.cyborgy/config.toml", SHORT_LEASE_CONFIG);
    let worker = world.start_worker("");
    let id = start_session(&world, "--agent claude HANG");
    assert!(eventually(|| has_hanging_agent(&world)));

    // `worker.pid` is the manager's, and the worker dies with its manager. Nothing respawns the
    // worker, so only the expiry of its lease can end the turn.
    world.signal("KILL", worker.pid);
    assert!(eventually(|| world.processes().is_empty()), "{:?}", world.processes());
    world
        .run(&format!("cyborgy sessions attach {id}"))
        .assert_failure(1, "the turn was interrupted");

    // This time only the worker is killed, and its manager respawns it.
    let worker = world.start_worker("");
    world.run_ok(&format!("cyborgy sessions send {id} HANG"));
    assert!(eventually(|| has_hanging_agent(&world)));
    worker.signal("KILL");
    world.wait_for_session(&id, |session| session["status"] == "idle");
    assert_eq!(world.run_ok(&format!("cyborgy sessions send {id} --wait again")), "Done.");
    assert_eq!(turn_statuses(&world, &id), ["interrupted", "interrupted", "completed"]);
    assert!(eventually(|| !has_hanging_agent(&world)));

    // Neither interrupted turn was run a second time.
    let hang_prompt_count = world.read("home/prompts").matches("HANG\"}}").count();
    assert_eq!(hang_prompt_count, 2);
}

#[test]
fn every_rollover_is_an_event_and_carries_the_first_request_and_the_latest_turn() {
    const MAX_PROMPT_BYTES: usize = 1 << 20;

    let world = world_with_claude();
    let _worker = world.start_worker("");
    let id = start_session(&world, "--agent claude --context-limit 5000 --fallback mock THE_FIRST");
    let send_and_wait = |prompt: &str| {
        let mut command = world.command_line(&format!("cyborgy sessions send {id} --wait -"));
        command.run_with_input(prompt.as_bytes()).assert_success().stdout
    };

    // While the conversation can be resumed, the agent gets the prompt with nothing added.
    send_and_wait("resumed");
    assert_eq!(last_prompt(&world), "resumed");

    // These prompts are just under the size limit, and together they exceed one page of history.
    let padding = "x".repeat(MAX_PROMPT_BYTES - 10);
    for number in 1..=3 {
        send_and_wait(&format!("{padding}LARGE_{number}"));
    }
    send_and_wait("full");
    let rollover_prompt = last_prompt(&world);
    assert!(rollover_prompt.contains("THE_FIRST"));
    assert!(rollover_prompt.contains("LARGE_3"));
    assert!(rollover_prompt.ends_with("\nfull"));
    assert!(rollover_prompt.len() < 16_000);

    // An agent that starts again cannot resume the conversation without its transcript.
    world.run_ok(&format!("cyborgy sessions stop {id}"));
    fs::remove_dir_all(world.path("home/.claude")).unwrap();
    assert_eq!(send_and_wait("lost"), "Done.\n");
    assert!(last_prompt(&world).contains("User: \"full\"\nAgent: \"Done.\""));

    // The agent rejects this prompt as too long, unless the conversation is a fresh one.
    assert_eq!(send_and_wait("LONG"), "It fits.\n");

    // At a usage limit the session falls back to the mock agent, which repeats its prompt.
    let reply = send_and_wait("LIMIT");
    assert!(reply.contains("THE_FIRST"), "{reply}");
    assert!(reply.contains("carry on from there\nAgent: \"Half done.\""), "{reply}");
    assert_eq!(world.session(&id)["agent"], "mock");

    let reasons = world.event_values(&id, "rollover", "/reason");
    let last_four_reasons = &reasons[reasons.len() - 4..];
    assert_eq!(last_four_reasons, ["context_full", "cannot_resume", "context_full", "usage_limit"]);

    // Without a fallback, a usage limit fails the turn.
    world
        .run("cyborgy sessions start --agent claude --wait LIMIT")
        .assert_failure(75, "claude has reached a usage limit");
}

#[test]
fn a_session_works_only_in_the_allowed_folders() {
    let world = world_with_claude();
    world.write("home/src/README.md", "");
    world.write("app/sub/README.md", "");
    world.symlink("app/out", world.path("tmp"));
    let print_working_dir = |dir_option: &str| {
        world.run(&format!("cyborgy sessions start --agent claude --wait {dir_option} WHERE"))
    };

    let worker = world.start_worker("");
    for (dir_option, expected_dir) in
        [("", "app"), ("--dir sub", "app/sub"), ("--dir ~/src", "home/src")]
    {
        let output = print_working_dir(dir_option).assert_success();
        assert_eq!(output.stdout, format!("[WORLD]/{expected_dir}\n"));
    }
    for dir_option in ["--dir ../tmp", "--dir out", "--dir /", "--dir missing/../../tmp"] {
        let output = print_working_dir(dir_option).assert_failure(1, "the turn failed");
        assert!(output.stdout.is_empty(), "{output}");
    }
    drop(worker);

    // `allowed_dirs` restricts both the worker's root and the folder of each session.
    world.write("home/.cyborgy/config.toml", "\u{feff}[worker]\r\nallowed_dirs = ['~/src']\r\n");
    world.run("cyborgy worker start").assert_failure(1, "is not within `worker.allowed_dirs`");
    let _worker = world.start_worker("--root ../home/src");
    print_working_dir("--dir .").assert_failure(1, "is not within `worker.allowed_dirs`");
}

#[test]
fn a_spawned_cybo_has_the_same_system_prompt_as_a_standalone_one() {
    let world = world_with_claude();
    world.run_ok("cybo init --name Atlas --engine claude");
    world.run_ok("cyborgy roles create r --instructions THE_ROLE");
    world.run_ok("cyborgy memory add A_NOTE --scope user");
    world.write("app/soul.md", "THE_SOUL");
    world.run_ok("cyborgy cybo import");
    world.command_line("cybo hello").env("CYBORGY_ROLE", "r").run().assert_success();
    let standalone_prompt = world.read("home/system-prompt");
    for expected in ["THE_SOUL", "THE_ROLE", "A_NOTE"] {
        assert!(standalone_prompt.contains(expected));
    }

    let _worker = world.start_worker("");
    world.write("home/system-prompt", "");
    let id = world.run_ok("cyborgy cybo:spawn atlas --role r");
    // Removing the cybo prevents new sessions, but does not affect one that already exists.
    world.run_ok("cyborgy cybo remove atlas");
    assert_eq!(world.run_ok(&format!("cyborgy sessions send {id} --wait hello")), "Done.");
    assert_eq!(world.read("home/system-prompt"), standalone_prompt);
    world.run("cyborgy cybo spawn atlas hello").assert_failure(1, "no stored cybo");
}

#[test]
fn the_session_history_tool_pages_through_its_own_session_or_begins_one() {
    let world = world_with_claude();
    let _worker = world.start_worker("");
    let id = start_session(&world, "--agent mock first");
    let padding = "x".repeat(9000);
    for number in 0..8 {
        world.run_ok(&format!("cyborgy sessions send {id} --wait {number}{padding}"));
    }

    // Inside a session, the tool returns the events of that session a page at a time.
    let mut command = world.command("cyborgy-mcp");
    command.env("CYBORGY_SESSION", &id);
    let mut session_mcp = McpClient::spawn(command);
    session_mcp.initialize("2025-11-25");
    let mut cursor = json!(0);
    let mut prompt_initials = String::new();
    let mut page_count = 0;
    while !cursor.is_null() {
        let page = session_mcp.call("session_history", json!({"cursor": cursor}));
        for event in page["events"].as_array().unwrap() {
            if event["type"] == "prompt" {
                let text = event["text"].as_str().unwrap();
                prompt_initials.push_str(&text[..1]);
            }
        }
        cursor = page["next_cursor"].clone();
        page_count += 1;
    }
    assert_eq!(prompt_initials, "f01234567");
    assert!(page_count > 4, "{prompt_initials} in {page_count}");

    // Outside a session, another tool does not begin one, but the first `session_history` does.
    let mut standalone_mcp = world.connect_mcp();
    standalone_mcp.call("recall", json!({"query": "x"}));
    assert_eq!(world.json_column("cyborgy sessions list", "kind"), ["worker"]);
    let first_page = standalone_mcp.call("session_history", json!({}));
    let repeated_page = standalone_mcp.call("session_history", json!({}));
    let new_id = first_page["session"].as_str().unwrap();
    assert_eq!(repeated_page["session"], new_id);
    assert_eq!(world.session(new_id)["status"], "running");
    world
        .run(&format!("cyborgy sessions send {new_id} hello"))
        .assert_failure(1, "can only be read");

    standalone_mcp.close();
    let session = world.session(new_id);
    assert_eq!(session["kind"], "launch");
    assert_eq!(session["status"], "ended");
}

#[test]
fn an_mcp_server_that_is_stopped_by_a_signal_ends_the_session_that_it_began() {
    let world = World::new();
    for signal in ["INT", "TERM"] {
        let mut mcp = world.connect_mcp();
        let first_page = mcp.call("session_history", json!({}));
        world.signal(signal, mcp.process.id().into());
        assert!(mcp.process.wait().unwrap().success());
        assert_eq!(world.session(first_page["session"].as_str().unwrap())["status"], "ended");
    }
}

#[test]
fn a_conversation_rolls_over_when_its_context_is_nearly_full_or_it_is_rejected_twice() {
    let world = world_with_claude();
    let _worker = world.start_worker("");
    // The agent reports that it has used 80% of its context window.
    let id = start_session(&world, "--agent claude FULL");
    let send_and_wait =
        |prompt: &str| world.run(&format!("cyborgy sessions send {id} --wait {prompt}"));
    send_and_wait("next").assert_success();

    // The agent rejects this prompt in a resumed conversation, and accepts it in a fresh one.
    send_and_wait("POISON").assert_failure(1, "Bad request");
    assert_eq!(send_and_wait("POISON").assert_success().stdout, "Fresh.\n");
    assert_eq!(world.event_values(&id, "rollover", "/reason"), ["context_full", "cannot_resume"]);
}

#[test]
fn a_deeply_nested_request_is_stored_and_a_closed_stdout_is_a_failure() {
    const SIGPIPE_EXIT_CODE: i32 = 141;
    // The agent's tool input is this many arrays inside each other.
    const NESTING_DEPTH: usize = 124;

    let world = world_with_claude();
    let _worker = world.start_worker("");
    let mut command = world.command_line("cyborgy sessions start --agent claude --wait DEEP");
    let (pipe_reader, pipe_writer) = std::io::pipe().unwrap();
    drop(pipe_reader);
    let output = command.stdout(pipe_writer).output().unwrap();
    assert_eq!(output.status.code(), Some(SIGPIPE_EXIT_CODE));

    // Input that is nested this deeply is stored as a string, with two brackets for each level.
    let id = world.json_column("cyborgy sessions list", "id").remove(0);
    let session = world.wait_for_session(&id, |session| session["status"] == "waiting");
    let stored_input = session["approvals"][0]["input"].as_str().unwrap();
    assert_eq!(stored_input.len(), 2 * NESTING_DEPTH);
}

#[test]
fn a_workspace_in_the_workers_environment_applies_only_to_its_root() {
    let mut world = world_with_claude();
    world.set_env("CYBORGY_WORKSPACE", "named");
    let _worker = world.start_worker("");
    let workspace_of_session = |dir_option: &str| {
        let id = start_session(&world, &format!("--agent mock {dir_option} go"));
        let mut session = world.wait_for_session(&id, |session| session["status"] == "idle");
        session["workspace"].take()
    };
    assert_eq!(workspace_of_session(""), "named");
    assert_ne!(workspace_of_session("--dir ~"), "named");
}

#[test]
fn an_agent_that_is_installed_later_is_available_without_a_restart() {
    let world = World::new();
    let _worker = world.start_worker("");
    let start_command = "cyborgy sessions start --agent claude --wait hello";
    world.run(start_command).assert_failure(1, "has no `claude`");

    world.symlink("bin/claude", rig::repo_path("tests/rig/scripted-claude"));
    assert!(eventually(|| world.run(start_command).status.success()));
}

#[test]
fn retention_removes_only_the_sessions_that_are_older() {
    let world = World::with_local_store();
    let worker = world.start_worker("");
    for title in ["old", "kept", "new"] {
        world.run_ok(&format!("cyborgy sessions start --agent mock --wait {title}"));
    }
    drop(worker);
    crate::dump::execute_sql(&world, "UPDATE sessions SET updated_at = 1 WHERE title <> 'new'");
    crate::dump::execute_sql(&world, "UPDATE sessions SET has_worktree = 1 WHERE title = 'kept'");
    assert!(world.run_ok("cyborgy sessions retention 30").contains("30 days"));

    let _worker = world.start_worker("");
    assert!(eventually(|| world.json_column("cyborgy sessions list", "title") == ["new", "kept"]));
}
