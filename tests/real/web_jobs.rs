//! Does a whole job through the web app's screens alone, in Chromium, with the real agents.

use rig::{MockHttpServer, ModelReply, Server, eventually};

use crate::approvals::ask_to_run;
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
    model.set_script([ask_to_run(agent, "rm README.md")]);
    open_section("Sessions");
    chromium.click("New session");
    chromium.fill("prompt", "Extend the README");
    chromium.click("More options");
    chromium.click("Work in a Git worktree of its own");
    chromium.click("Start session");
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
    assert!(model.received("ONLY_APPEND") && !model.received("NEVER_SENT"));
    chromium.wait_for_text(".fold .badge", "denied");

    model.set_script([append_line(), done("Appended once.")]);
    chromium.fill("prompt", "Go on");
    chromium.click("Send");
    chromium.wait_for_text(".request", "echo more");
    chromium.click("Always allow");
    chromium.wait_for_text("#transcript", "Appended once.");
    chromium.wait_for_text("#vitals", "idle");

    server.kill();
    server.restart();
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
