//! Tests the forms whose work is done by a worker: runs, installing skills, trust and adoption.

use rig::{Server, World};

use crate::pages::{add_member, sign_in_as_owner};

/// Returns the fields that choose the only worker of `world`, with `key` as the form's key.
fn worker_fields(world: &World, key: u32) -> String {
    let worker_id = world.json_column("cyborgy worker list", "id").remove(0);
    format!("idempotency_key={key}&worker={worker_id}")
}

#[test]
fn a_run_is_started_once_with_its_options_and_a_mistake_is_an_error_on_the_form() {
    let server = Server::start();
    let (world, browser) = add_member(&server, "ana");
    assert!(browser.page(&server, "/pipelines/new").contains("No worker is running"));
    let _worker = world.start_worker("");
    let stage = "{name: Build, command: 'echo \"[$CYBORGY_RUN_SESSION_KEY]\" >>built'}";
    world.write("app/own.yaml", format!("stages: [{stage}]"));
    let form = |fields: &str| format!("{}&prompt=--help me&{fields}", worker_fields(&world, 1));
    for (fields, cause) in [
        ("folder=mistyped", "has no folder"),
        ("folder=/etc", "allowed_dirs"),
        ("config=missing.yaml", "missing.yaml"),
        ("checks=true&no_check=on", "untick the box"),
    ] {
        let response = browser.post(&server, "/pipelines/new", &form(fields));
        assert!(response.status >= 400 && response.body.contains(cause), "{}", response.body);
    }

    let good_form = form("config=own.yaml&checks=test -e built&no_sandbox=on");
    let [first, second] = [(); 2].map(|()| browser.post(&server, "/pipelines/new", &good_form));
    assert_eq!(first.status, 303, "{}", first.body);
    assert_eq!(first.header("location"), second.header("location"));
    let id = first.header("location").trim_start_matches("/sessions/");
    world.wait_for_session(id, |session| session["status"] == "ended");
    assert_eq!(world.read("app/built"), "[]\n");
    assert_eq!(world.json_column("cyborgy sessions list", "id"), [id]);
    assert!(browser.page(&server, first.header("location")).contains("test -e built"));
}

#[test]
fn a_worker_installs_and_updates_skills_but_only_from_where_it_may_work() {
    let server = Server::start();
    let (world, browser) = add_member(&server, "ana");
    let _worker = world.start_worker("");
    world.write_skill("app/library/ship", "Ships.");
    world.write_skill("elsewhere/leak", "Leaks.");
    let install = |source: &str| {
        let form = format!("{}&source={source}", worker_fields(&world, 1));
        browser.post(&server, "/add-skills", &form).body
    };
    for (source, cause) in [
        ("../elsewhere", "allowed_dirs"),
        ("file:///etc", "has no folder"),
        ("https://ana:SECRET@example.com/skills.git", "a password or a token"),
    ] {
        let page = install(source);
        assert!(page.contains(cause) && !page.contains("SECRET"), "{source}: {page}");
    }
    assert!(install("library").contains("Enabled 1 skill for this workspace"));
    assert_eq!(world.json_column("cyborgy skills list", "name"), ["ship"]);

    world.write_skill("app/library/ship", "Ships faster.");
    world.write("app/cyborgy.toml", "skills.ship = \"./library/ship\"");
    let update = format!("{}&do=update", worker_fields(&world, 2));
    let page = browser.post(&server, "/skills/ship", &update).body;
    assert!(page.contains("Updated ship") && page.contains("Ships faster."), "{page}");

    world.run_ok("cyborgy skills install ../elsewhere");
    world.write_skill("elsewhere/leak", "PRIVATE");
    assert!(browser.post(&server, "/skills/leak", &update).body.contains("allowed_dirs"));
    assert!(browser.post(&server, "/add-skills", &update).body.contains("Left out leak"));
    assert!(!browser.page(&server, "/skills/leak").contains("PRIVATE"));
}

#[test]
fn only_what_the_page_has_shown_is_trusted() {
    let server = Server::start();
    let (world, browser) = add_member(&server, "ana");
    let _worker = world.start_worker("");
    let post = |key, fields: &str| {
        browser.post(&server, "/trust", &format!("{}&{fields}", worker_fields(&world, key)))
    };
    assert!(post(1, "").body.contains("Nothing needs trust"));
    let is_trusted = || world.run("cyborgy trust").stdout.contains("(trusted)");

    world.write("app/cyborgy.toml", "[mcp.docs]\ncommand = \"shown\"\n");
    let shown = post(2, "");
    assert!(shown.body.contains("shown") && !is_trusted());
    world.write("app/cyborgy.toml", "[mcp.docs]\ncommand = \"swapped\"\n");
    let changed = post(3, &format!("digest={}", shown.form_field("digest")));
    assert!(changed.body.contains("swapped") && !is_trusted());

    for _ in 0..2 {
        post(4, &format!("digest={}", changed.form_field("digest")));
        assert!(is_trusted());
        post(5, "do=revoke");
        assert!(!is_trusted());
    }

    let looks_like_a_secret =
        r#"mcp.docs = {command = "env", args = ['a=A_TOKEN="x', "sh", "HIDDEN"]}"#;
    world.write("app/cyborgy.toml", looks_like_a_secret);
    assert!(post(6, "").body.contains("HIDDEN"));
}

#[test]
fn a_conversation_is_adopted_once_from_its_page_and_its_tokens_are_shown() {
    let server = Server::start();
    let world = &server.world;
    world.save_claude_turn("one", "2026-03-01", "zebra", "The walrus.");
    let owner = sign_in_as_owner(&server);
    let (_, member) = add_member(&server, "ana");
    assert!(owner.page(&server, "/usage").contains("2026-03-01"));
    assert!(owner.page(&server, "/usage?by=agent").contains("claude"));
    assert_eq!(member.send("GET", &format!("{}/usage", server.url), "").status, 404);

    let path = format!("/history/{}", world.json_column("cyborgy history list", "id")[0]);
    let adopt = || owner.post(&server, &path, "do=adopt&idempotency_key=1");
    assert!(adopt().body.contains("no worker is running"));
    world.install_stand_in("claude");
    let _worker = world.start_worker("");
    let [first, second] = [adopt(), adopt()];
    assert_eq!(first.status, 303, "{}", first.body);
    assert_eq!(first.header("location"), second.header("location"));
    assert!(owner.page(&server, first.header("location")).contains("The walrus."));
}

#[test]
fn the_history_is_filtered_and_erased_on_its_page() {
    let server = Server::start();
    server.world.save_claude_turn("one", "2026-03-01", "zebra", "The walrus.");
    let owner = sign_in_as_owner(&server);
    let is_listed =
        |query: &str| owner.page(&server, &format!("/history?{query}")).contains("zebra");
    assert_eq!(
        ["agent=claude", "agent=codex", "days=1", "workspace=x"].map(is_listed),
        [true, false, false, false]
    );
    owner.post(&server, "/history", "workspace=example.com/other");
    assert!(is_listed(""));
    // The conversation is from before the project had an origin.
    server.world.write("app/.git/HEAD", "ref: refs/heads/main\n");
    server
        .world
        .write("app/.git/config", "[remote \"origin\"]\nurl = https://example.com/acme/app\n");
    owner.post(&server, "/history", "workspace=example.com/acme/app");
    assert!(!is_listed(""));

    server.world.save_claude_turn("two", "2026-03-02", "zebra", "The walrus.");
    assert!(is_listed(""));
    owner.post(&server, "/history", "workspace=");
    assert!(!is_listed(""));
}

#[test]
fn a_message_can_change_the_model_and_a_projects_links_lead_to_its_own_folder() {
    let server = Server::start();
    let (world, browser) = add_member(&server, "ana");
    let _worker = world.start_worker("");
    assert!(
        browser
            .page(&server, "/project?id=example.com/acme/other")
            .contains("/trust?folder=%7E%2Fother")
    );
    let id = world.run_ok("cyborgy sessions start --agent claude Hello");
    browser.post(
        &server,
        &format!("/sessions/{id}"),
        "do=send&idempotency_key=1&prompt=Again&model=haiku",
    );
    world.wait_for_session(&id, |session| session["model"] == "haiku");
}
