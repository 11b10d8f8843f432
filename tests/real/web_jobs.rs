//! Does a whole job through the web app's screens alone, in Chromium, with the real agents.

use rig::{MockHttpServer, ModelReply, Server, eventually};
use serde_json::json;

use crate::approvals::{ask_for_colour, ask_to_run, write_claude_plan};
use crate::sessions::{wait_for_agent_reports, world_with_agents};
use crate::web::{DESKTOP_WIDTH_PX, PHONE_WIDTH_PX, signed_in_browser};

/// Sets up notifications, starts work, steers it, reviews it, merges it and removes the session.
fn steer_from_start_to_merge(agent: &str, width: u32) {
    let mut server = Server::start();
    let token = server.create_token("desk --full");
    let (world, model) = world_with_agents(&[agent], Some((&server, &token)));
    let chromium = signed_in_browser(&mut server);
    chromium.emulate(width, "light");
    let _worker = world.start_worker("");
    wait_for_agent_reports(&world);
    let is_phone = width == PHONE_WIDTH_PX;
    let open_section = |name: &str| {
        if is_phone {
            chromium.click("Menu");
        }
        chromium.click(name);
        chromium.wait_for_text("h1", name);
    };

    let webhook = MockHttpServer::start(|_, stream| MockHttpServer::reply(stream, "200 OK", ""));
    open_section("Account");
    chromium.fill("url", &webhook.url());
    chromium.click("Notify me there");
    chromium.wait_for_text("main", "They go to ntfy");

    let append_line = || ask_to_run(agent, "echo more >>README.md");
    let done = |text: &str| ModelReply::Text(text.to_owned());
    model.set_script([ask_for_colour(agent), ask_to_run(agent, "rm README.md")]);
    open_section("Sessions");
    chromium.click("New session");
    chromium.fill("prompt", "Extend the README");
    chromium.click("More options");
    chromium.click("Work in a Git worktree of its own");
    chromium.fill("folder", "mistyped");
    chromium.click("Start session");
    chromium.wait_for_text(".error", "has no folder");
    chromium.fill("folder", "");
    chromium.click("Start session");
    chromium.wait_for_text(".request", "Which?");
    assert!(eventually(|| chromium.eval("requests.inert") == false));
    chromium.eval("document.querySelector('[placeholder=\"Your own answer\"]').focus()");
    chromium.type_keys("TURQUOISE");
    chromium.click("Answer");
    chromium.wait_for_text(".request", "rm README.md");
    assert!(eventually(|| webhook.take_requests().concat().contains("needs+you")));
    assert!(eventually(|| chromium.eval("document.title.startsWith('(1)')") == true));
    chromium.fill("prompt", "NEVER_SENT");
    chromium.click("Send");
    chromium.click("Withdraw");
    chromium.wait_for_text("#transcript", "withdrawn");
    chromium.fill("reason", "ONLY_APPEND");
    chromium.click("Deny");
    chromium.wait_for_text("#vitals", "idle");
    model.assert_received(&["TURQUOISE", "ONLY_APPEND"]);
    assert!(!model.received("NEVER_SENT"));
    chromium.wait_for_text(".fold .badge", "denied");

    model.set_script([append_line(), done("Appended once.")]);
    chromium.fill("prompt", "Go on");
    chromium.click("Send");
    chromium.wait_for_text(".request", "echo more");
    chromium.click("Always allow");
    chromium.wait_for_text("#transcript", "Appended once.");
    chromium.wait_for_text("#vitals", "idle");

    // The notice can move the tabs when it comes or goes, so the next click waits until it has gone.
    server.kill();
    chromium.wait_for_text("#offline:not([hidden])", "The connection is lost");
    server.restart();
    assert!(eventually(|| chromium.eval("offline.hidden") == true));
    model.set_script([append_line(), done("Appended twice.")]);
    chromium.click("Changes");
    chromium.click("2");
    chromium.fill("prompt", "Once more");
    chromium.click("Send to the agent");
    chromium.wait_for_text("#transcript", "Appended twice.");
    chromium.wait_for_text("#vitals", "idle");
    assert!(model.received("In README.md, at line 2"));

    chromium.click("Changes");
    chromium.wait_for_text(".diff summary", "+2");
    chromium.eval("void (window.confirm = () => true)");
    chromium.click("Merge");
    chromium.wait_for_text(".reveal", "Merged into");
    assert_eq!(world.read("app/README.md"), "An app.\nmore\nmore\n");

    chromium.click(if is_phone { "Details" } else { "Conversation" });
    chromium.wait_for_text("#facts", "Always allowed");
    chromium.eval("void (window.confirm = () => true)");
    chromium.click("Delete session");
    chromium.wait_for_text(".empty", "No sessions yet");
    assert_eq!(world.run_ok("git worktree list").lines().count(), 1);
}

#[test]
fn claude_on_a_phone() {
    steer_from_start_to_merge("claude", PHONE_WIDTH_PX);
}

#[test]
fn claude_on_a_desktop() {
    steer_from_start_to_merge("claude", DESKTOP_WIDTH_PX);
}

#[test]
fn codex_on_a_phone() {
    steer_from_start_to_merge("codex", PHONE_WIDTH_PX);
}

#[test]
fn codex_on_a_desktop() {
    steer_from_start_to_merge("codex", DESKTOP_WIDTH_PX);
}

#[test]
fn a_draft_survives_the_posting_of_another_form() {
    let mut server = Server::start();
    let chromium = signed_in_browser(&mut server);
    server.new_client("laptop --full").run_ok("cyborgy memory add Stored");
    chromium.click("Memory");
    chromium.click("Add a note");
    chromium.fill("text", "Half typed");
    chromium.click("Pin");
    chromium.wait_for_text(".badge", "pinned");
    chromium.click("Remember");
    chromium.wait_for_text(".rows", "Half typed");
}

#[test]
fn a_plan_is_read_and_accepted_on_a_phone() {
    let mut server = Server::start();
    let token = server.create_token("desk --full");
    let (world, model) = world_with_agents(&["claude"], Some((&server, &token)));
    let chromium = signed_in_browser(&mut server);
    chromium.emulate(PHONE_WIDTH_PX, "dark");
    let _worker = world.start_worker("");
    let call = |tool| ModelReply::tool_call(tool, json!({}));
    model.set_script([
        call("EnterPlanMode"),
        ask_for_colour("claude"),
        call("ExitPlanMode"),
        call("ExitPlanMode"),
    ]);
    let id = world.run_ok("cyborgy sessions start --agent claude go");
    chromium.open(&format!("{}/sessions/{id}", server.url));
    chromium.wait_for_text(".request", "Which?");
    write_claude_plan(&world, &model, "1. **THE_STEP**");
    chromium.click("Blue A colour");
    chromium.click("Answer");
    chromium.wait_for_text(".request li strong", "THE_STEP");
    chromium.fill("reason", "ADD_TESTS");
    chromium.click("Keep planning");
    assert!(eventually(|| model.received("ADD_TESTS")));
    chromium.wait_for_text("#transcript", "ADD_TESTS");
    chromium.click("Accept the plan");
    chromium.wait_for_text("#vitals", "idle");
    model.assert_received(&["\"Which?\"=\"Blue\"", "approved your plan"]);
}

#[test]
fn a_run_is_resumed_stopped_and_undone_from_its_page() {
    let mut server = Server::start();
    let token = server.create_token("desk --full");
    let (world, model) = world_with_agents(&["claude"], Some((&server, &token)));
    let chromium = signed_in_browser(&mut server);
    chromium.emulate(PHONE_WIDTH_PX, "light");
    world.write(
        "app/cybervisor.yaml",
        "stages:
          - {name: Edit, command: 'echo more >>README.md'}
          - {name: Ask, prompt_template: Go, contract: {routes: {approved: }}}",
    );
    crate::commit_all(&world);
    world.run("cybervisor run Extend --agent claude --no-check --end-after Edit");
    let press = |button: &str| {
        chromium.eval("void (window.confirm = () => true)");
        chromium.click(button);
    };
    let id = world.json_column("cyborgy sessions list", "id").remove(0);
    chromium.open(&format!("{}/sessions/{id}", server.url));
    chromium.fill("answer", "USE_STAGING");
    press("Resume");
    chromium.wait_for_text(".error", "o worker is running");

    let _worker = world.start_worker("");
    model.set_script([ModelReply::Hang]);
    press("Resume");
    assert!(eventually(|| model.received("USE_STAGING")), "{}", chromium.text("main"));
    chromium.wait_for_text("#vitals", "running");
    press("Stop");
    chromium.wait_for_text("#vitals", "stopped");
    let report_status = "echo 'status: approved' >.cybervisor/contracts/artifacts/Ask.yaml";
    model.set_script([ask_to_run("claude", report_status)]);
    chromium.click("Change its options");
    chromium.fill("model", "claude-other-model");
    chromium.fill("stall_timeout", "1h 30m");
    press("Resume");
    chromium.wait_for_text("#vitals", "completed");
    model.assert_received(&["claude-other-model"]);

    for (button, status, readme) in [
        ("Undo the changes", "undone", "An app.\n"),
        ("Bring the changes back", "completed", "An app.\nmore\n"),
    ] {
        press(button);
        chromium.click("Back to the run");
        chromium.wait_for_text("#vitals", status);
        assert_eq!(world.read("app/README.md"), readme);
    }
    // A worker that repeats a request does not reverse it.
    world.run_ok("cybervisor undo --undone=false");
    assert_eq!(world.read("app/README.md"), "An app.\nmore\n");
    // A page that is stale must not undo the run again.
    let stale = json!({"session": id, "seen_turns": 3, "action": {"undo": {"is_undone": true}}});
    assert_eq!(server.post_op(&token, "sessions/control-run", stale).status, 409);
}

#[test]
fn a_run_is_started_on_a_phone_and_is_stopped_reviewed_and_merged() {
    let mut server = Server::start();
    let token = server.create_token("desk --full");
    let (world, model) = world_with_agents(&["claude"], Some((&server, &token)));
    world.write(
        "app/cybervisor.yaml",
        "stages: [{name: Build, prompt_template: '{objective}', contract: {routes: {done: }}}]",
    );
    crate::commit_all(&world);
    let _worker = world.start_worker("");
    let chromium = signed_in_browser(&mut server);
    chromium.emulate(PHONE_WIDTH_PX, "light");

    model.set_script([ask_to_run("claude", "echo HALF_DONE >>README.md"), ModelReply::Hang]);
    chromium.open(&format!("{}/pipelines", server.url));
    chromium.click("New run");
    chromium.fill("prompt", "THE_TASK");
    chromium.fill("agent", "Claude");
    chromium.fill("checks", "touch coverage.xml; grep -q HALF_DONE README.md");
    chromium.click("Work on a branch of its own, and commit there");
    chromium.click("Start run");
    chromium.wait_for_text("#vitals", "running");
    assert!(eventually(|| model.received("tool_result")));
    model.assert_received(&["THE_TASK"]);

    chromium.eval("void (window.confirm = () => true)");
    chromium.click("Stop");
    chromium.wait_for_text("#vitals", "stopped");
    chromium.click("Changes");
    chromium.wait_for_text("main", "HALF_DONE");
    assert_eq!(world.read("app/README.md"), "An app.\n");
    assert!(!chromium.text("main").contains("Merge"));

    let finish = "echo 'status: done' >.cybervisor/contracts/artifacts/Build.yaml";
    model.set_script([ask_to_run("claude", finish)]);
    chromium.click("Run");
    chromium.click("Resume");
    chromium.wait_for_text("#vitals", "completed");
    chromium.click("Changes");
    chromium.wait_for_text("main", "Merge");
    chromium.eval("void (window.confirm = () => true)");
    chromium.click("Merge");
    chromium.wait_for_text(".reveal", "Merged into");
    assert_eq!(world.read("app/README.md"), "An app.\nHALF_DONE\n");
    assert!(!world.path("app/coverage.xml").exists());
    assert_eq!(world.run_ok("git worktree list").lines().count(), 2);
}

#[test]
fn skills_notes_and_trust_are_managed_on_a_phone() {
    let mut server = Server::start();
    let token = server.create_token("desk --full");
    let (world, _model) = world_with_agents(&[], Some((&server, &token)));
    world.write_skill("app/library/ship", "Ships.");
    world.write("app/cyborgy.toml", "[mcp.docs]\ncommand = \"docs-server\"\n");
    world.write("My notes.md", "- Tests need Redis\r\n");
    let _worker = world.start_worker("");
    let chromium = signed_in_browser(&mut server);
    chromium.emulate(PHONE_WIDTH_PX, "light");
    let open = |path: &str| chromium.open(&format!("{}{path}", server.url));

    open("/skills");
    chromium.click("Add skills");
    chromium.fill("source", "library");
    chromium.click("Install");
    chromium.wait_for_text(".reveal", "Enabled 1 skill");
    open("/skills/ship");
    chromium.click("Edit");
    chromium.fill("text", "---\ndescription: Ships faster.\n---\nTag it.");
    chromium.click("Save");
    chromium.wait_for_text("main", "Versions");
    assert_eq!(
        world.run_json("cyborgy workspace show")["skills"][0]["description"],
        "Ships faster."
    );

    open("/memory");
    chromium.click("Import notes");
    chromium.fill("file", world.path("My notes.md").to_str().unwrap());
    chromium.click("Import");
    chromium.wait_for_text(".reveal", "My notes.md: 1 note, 1 new");
    assert_eq!(world.json_column("cyborgy memory list", "text"), ["Tests need Redis"]);

    chromium.click("Project");
    chromium.click("Trust its project file");
    chromium.click("Show what needs trust");
    chromium.wait_for_text("main", "docs-server");
    chromium.click("Trust these");
    chromium.wait_for_text("main", "Withdraw all trust");
    assert!(world.run_ok("cyborgy trust").contains("(trusted)"));
    assert_eq!(chromium.take_console_errors(), json!([]));
}

#[test]
fn a_double_tap_sends_any_form_once_and_a_roles_skills_are_filtered() {
    let mut server = Server::start();
    let chromium = signed_in_browser(&mut server);
    let world = server.new_client("laptop --full");
    for name in ["kubernetes", "release"] {
        world.write_skill(&format!("skills/{name}"), "Does it.");
    }
    world.run_ok("cyborgy skills install ../skills");
    chromium.click("Roles");
    chromium.click("Add a role");
    chromium.fill("name", "reviewer");
    // This taps again and again, until the next page has loaded.
    chromium.eval(
        "(send => { window.fetch = (url, options) => { \
             if (options?.method) sessionStorage.posts = Number(sessionStorage.posts ?? 0) + 1; \
             return send(url, options); }; \
           setInterval(() => document.querySelector('main form.stack').requestSubmit(), 1); })(fetch.bind(window))",
    );
    chromium.wait_for_text("h1", "reviewer");
    assert_eq!(chromium.eval("sessionStorage.posts"), "1");

    chromium.eval("document.querySelector('[data-filter]').focus()");
    chromium.type_keys("Kube");
    assert_eq!(chromium.text("#skills label:not([hidden])"), "kubernetes");
    chromium.click("kubernetes");
    chromium.click("Save");
    chromium.wait_for_text(".rows", "1 skill");
}
