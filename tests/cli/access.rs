//! Who may do what, for every operation.

use std::collections::BTreeSet;

use rig::http::{HttpResponse, send};
use rig::{RunExt, Server, World};
use serde_json::{Value, json};

const WORKSPACE: &str = "example.com/acme/app";
const PRIVATE: &str = "ANAS_SECRET";

/// The least token that an op takes, in the order of their rights.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
enum Needs {
    Limited,
    Plain,
    Full,
    Owner,
}

/// Every op, aimed at what is Ana's wherever it can be: her note, token, session and worker.
fn requests(note: &str, token: &str, session: &Value) -> Vec<(&'static str, Needs, Value)> {
    use Needs::*;
    let new_note = json!({"text": "mine", "tags": [], "pinned": false});
    let files = json!([{"path": "SKILL.md", "content": "U2hpcA==", "executable": false}]);
    let forged = json!({
        "id": note,
        "text": "forged",
        "scope": "workspace",
        "tags": [],
        "pinned": true,
        "author": "ana",
        "created_at": "2026-01-01T00:00:00Z",
    });
    let records = json!([
        {"memory": {"workspace": WORKSPACE, "is_shared": false, "memory": forged}},
        {"share": {"owner": "ana", "workspace": WORKSPACE}},
        {"user": {"name": "spy", "is_owner": 1}},
    ]);
    let (id, badge) = (&session["id"], json!({"id": session["worker"]["id"], "generation": 1}));
    let (lease, facts) =
        (json!({"session": id, "epoch": 2, "key": ""}), json!({"version": "1", "agents": []}));
    let wish = json!({"agent": "mock", "worker": session["worker"]["name"]});
    let place = json!({
        "id": session["worker"]["id"],
        "name": "mine",
        "device": "",
        "root": "/",
        "home": "/",
    });
    vec![
        (
            "apis/add",
            Owner,
            json!({
                "name": "a",
                "title": "",
                "base_url": "https://a.example",
                "operations": [],
                "force": true,
                "allows_http": false,
            }),
        ),
        ("apis/list", Limited, json!(null)),
        ("apis/search", Limited, json!({"query": "a", "limit": 9})),
        ("apis/call", Limited, json!({"api": "a", "operation": "o", "inputs": {}})),
        ("apis/log", Full, json!({"limit": 9})),
        ("apis/set-key", Owner, json!({"name": "a", "secret": "k", "allows_http": false})),
        ("apis/remove", Owner, json!({"name": "a"})),
        (
            "tunnels/open",
            Limited,
            json!({
                "id": id,
                "key": "",
                "port": 1,
                "seconds": 1,
                "is_public": false,
                "session": [id, null],
            }),
        ),
        ("tunnels/list", Full, json!({})),
        ("tunnels/close", Full, json!({"id": id})),
        ("cybos/import", Plain, json!({"cybo": {"slug": "c", "name": "C"}, "force": true})),
        ("cybos/find", Limited, json!({"slug": "c"})),
        ("cybos/list", Limited, json!(null)),
        ("cybos/remove", Plain, json!({"slug": "c"})),
        ("dump/count", Plain, json!(null)),
        ("dump/find-damage", Plain, json!(null)),
        (
            "dump/export",
            Plain,
            json!({"cursor": {"section": 9, "after": ""}, "is_personal": false}),
        ),
        ("dump/import", Plain, json!({"user": "nobody", "publish": false, "records": records})),
        ("files/send", Limited, json!({"id": id, "session": id, "name": "n", "content": "00"})),
        ("files/list", Full, json!({"limit": 9})),
        ("files/get", Full, json!({"id": id})),
        ("memory/recall", Limited, json!({"query": "anas secret", "limit": 10})),
        ("memory/list", Limited, json!({"forgotten": false, "unpinned": false})),
        ("memory/remember", Limited, json!({"note": new_note, "replaces": note})),
        ("memory/remember-all", Limited, json!({"notes": [new_note]})),
        ("memory/edit", Limited, json!({"id": note, "pinned": true})),
        ("memory/forget", Limited, json!({"id": note})),
        ("memory/purge", Limited, json!({"id": note})),
        ("memory/restore", Limited, json!({"id": note})),
        ("release/await", Full, json!({"waits": false})),
        ("roles/create", Plain, json!({"name": "r", "instructions": "", "skills": [], "apis": []})),
        (
            "roles/edit",
            Plain,
            json!({
                "name": "r", "add_skills": [], "remove_skills": [],
                "add_apis": [], "remove_apis": [],
            }),
        ),
        ("roles/assign", Plain, json!({"name": null})),
        ("roles/get", Limited, json!({"name": "r"})),
        ("roles/list", Limited, json!(null)),
        ("roles/remove", Plain, json!({"name": "r"})),
        (
            "sessions/start",
            Full,
            json!({
                "id": id,
                "prompt": "x",
                "overrides": wish,
                "has_worktree": false,
                "approve": "all",
                "fallbacks": [],
            }),
        ),
        (
            "sessions/open",
            Limited,
            json!({"lease": lease, "kind": "launch", "title": "", "folder": "/"}),
        ),
        ("sessions/list", Full, json!({"limit": 9})),
        ("sessions/get", Full, json!({"id": id})),
        ("sessions/events", Limited, json!({"session": id, "after": 0, "long_poll": false})),
        (
            "sessions/send",
            Full,
            json!({"session": id, "id": id, "task": {"prompt": "x"}, "overrides": {}}),
        ),
        ("sessions/decide", Full, json!({"session": id, "request": "", "is_allowed": true})),
        ("sessions/claim", Full, json!({"worker": badge, "lease": lease})),
        ("sessions/admit-agent", Full, json!({"lease": lease, "workspace": "w", "folder": "/"})),
        ("sessions/record", Limited, json!({"lease": lease, "offset": 0, "events": []})),
        ("sessions/save-diff", Full, json!({"lease": lease, "diff": ""})),
        ("sessions/diff", Full, json!({"session": id})),
        ("sessions/release", Full, json!({"session": id})),
        ("sessions/stop", Full, json!({"session": id})),
        ("sessions/remove", Full, json!({"session": id})),
        ("workers/list", Full, json!(null)),
        (
            "workers/register",
            Full,
            json!({"info": place, "capabilities": facts, "instance": id, "lease_seconds": 60}),
        ),
        ("workers/describe", Full, json!({"worker": badge, "capabilities": facts})),
        ("workers/await-orders", Full, json!({"worker": badge, "known_digest": ""})),
        ("workers/sign-off", Full, json!({"worker": badge})),
        (
            "skills/save",
            Plain,
            json!({"name": "s", "files": files, "origin": {"Edited": null}, "force": true}),
        ),
        ("skills/enable", Limited, json!({"names": ["s"], "global": false})),
        ("skills/disable", Limited, json!({"name": "anas", "global": false})),
        ("skills/get", Limited, json!({"name": "anas"})),
        ("skills/file", Limited, json!({"name": "s", "version": "0", "path": "SKILL.md"})),
        ("skills/pieces", Limited, json!({"name": "s", "version": "0"})),
        ("skills/list", Limited, json!({})),
        ("skills/search", Limited, json!({"query": "anas", "limit": 10, "for_agent": false})),
        ("skills/remove", Plain, json!({"name": "s"})),
        ("store/check", Owner, json!(null)),
        ("tokens/who-am-i", Limited, json!(null)),
        ("tokens/create", Full, json!({"name": "t", "grant": {"is_full": false}})),
        ("tokens/list", Full, json!(null)),
        ("tokens/revoke", Full, json!({"token": token})),
        ("users/invite", Owner, json!({"name": "cy", "is_owner": false})),
        ("users/list", Owner, json!(null)),
        ("users/reset", Owner, json!({"name": "cy"})),
        ("users/remove", Owner, json!({"name": "cy", "unshare": false})),
        ("workspace/briefing", Limited, json!(null)),
        ("workspace/get", Limited, json!(null)),
        ("workspace/list", Plain, json!(null)),
        ("workspace/summarize", Plain, json!(null)),
        ("workspace/left-behind", Limited, json!(null)),
        ("workspace/merge", Full, json!({"old": "anas-other", "publish": true})),
        ("workspace/sharers", Limited, json!(null)),
        ("workspace/share", Full, json!({"is_shared": true})),
        ("tokens/log-out", Limited, json!(null)),
    ]
}

fn names_in_the_source() -> BTreeSet<String> {
    let sources: String = rig::snapshot_tree(&rig::repo_path("src/ops"))
        .into_values()
        .map(|text| String::from_utf8(text).unwrap())
        .collect();
    sources
        .split("const NAME: &'static str = \"")
        .skip(1)
        .map(|rest| rest.split('"').next().unwrap().to_owned())
        .collect()
}

fn post(server: &Server, token: Option<&str>, name: &str, op: &Value) -> HttpResponse {
    let (bearer, caller) = (
        token.map(|token| format!("Bearer {token}")),
        json!({"workspace": {"id": WORKSPACE, "formerly": ["anas-other"], "previous_ids": ["anas-other"]}}),
    );
    let headers = Vec::from_iter(bearer.as_deref().map(|bearer| ("Authorization", bearer)));
    send(
        "POST",
        &format!("{}/api/ops/{name}", server.url),
        &headers,
        &json!({"caller": caller, "op": op}).to_string(),
    )
}

fn member(server: &Server, name: &str) -> World {
    let mut world = World::with_local_store();
    world.set_env("CYBORGY_WORKSPACE", WORKSPACE);
    server.add_member(name, &world);
    world
}

#[test]
fn every_op_refuses_no_token_a_revoked_one_too_few_rights_and_anothers_data() {
    let server = Server::start();
    let (mut ana, bo) = (member(&server, "ana"), member(&server, "bo"));
    ana.write_skill("anas", "For anas work.");
    for line in [
        "skills install ../anas",
        "roles create anas",
        "roles assign anas",
        &format!("memory add --scope user --pin '{PRIVATE} everywhere'"),
    ] {
        ana.run_ok(&format!("cyborgy {line}"));
    }
    let (note, token) = (
        ana.run_ok(&format!("cyborgy memory add {PRIVATE}")),
        ana.run_json(&format!(
            "cyborgy tokens create {}",
            PRIVATE.to_lowercase().replace('_', "-")
        )),
    );
    ana.set_env("CYBORGY_WORKSPACE", "anas-other");
    ana.run_ok(&format!("cyborgy memory add '{PRIVATE} elsewhere'"));
    ana.set_env("CYBORGY_WORKSPACE", WORKSPACE);
    let _worker = ana.start_worker(&format!("--name {PRIVATE}"));
    ana.run_ok(&format!("cyborgy sessions start --agent mock --wait {PRIVATE}"));
    let session = ana.run_json("cyborgy sessions list")[0].take();
    let anas_view = || {
        ["export", "tokens list --json", "worker list"]
            .map(|line| ana.run_ok(&format!("cyborgy {line}")))
    };
    let before = anas_view();

    let requests = requests(&note, token["id"].as_str().unwrap(), &session);
    assert_eq!(
        BTreeSet::from_iter(requests.iter().map(|(name, ..)| name.to_string())),
        names_in_the_source(),
        "add the new op to `requests`"
    );
    let revoked = bo.run_ok("cyborgy tokens create revoked --full");
    bo.run_ok("cyborgy tokens revoke revoked");
    let holders = [
        (Needs::Limited, bo.run_ok("cyborgy tokens create limited --workspace .")),
        (Needs::Plain, bo.run_ok("cyborgy tokens create plain")),
        (Needs::Full, bo.run_ok("cyborgy tokens create full --full")),
        (Needs::Owner, server.create_token("owners --full")),
    ];
    for (name, needs, op) in &requests {
        assert_eq!(
            [None, Some(&*revoked)].map(|token| post(&server, token, name, op).status),
            [401; 2],
            "{name}"
        );
        for (has, token) in &holders {
            let answer = post(&server, Some(token), name, op);
            let is_understood = [200, 403, 404, 409].contains(&answer.status)
                && !answer.body.contains("upgrade the server");
            assert!(
                is_understood && (answer.status == 403) == (has < needs),
                "{name} with {has:?}: {answer:?}"
            );
            // A refusal may repeat the name that was asked for.
            let shows = |text: &str| {
                answer
                    .body
                    .replace(&format!("no worker named `{text}`"), "")
                    .to_uppercase()
                    .replace('-', "_")
                    .contains(text)
            };
            assert!(
                !shows(PRIVATE) && !answer.body.contains("\"via\":\"role\""),
                "{name} with {has:?}: {answer:?}"
            );
        }
    }
    assert_eq!(anas_view(), before);
    let exported = |token| {
        ana.command_line("cyborgy export")
            .env("CYBORGY_TOKEN", token)
            .run()
            .stdout
            .contains("turn_ended")
    };
    assert_eq!(
        ["plain", "full --full"]
            .map(|token| exported(ana.run_ok(&format!("cyborgy tokens create {token}")))),
        [false, true]
    );
    assert_eq!(
        server.world.json_column("cyborgy users list", "name"),
        ["ana", "bo", "cy", "owner"]
    );
    assert_eq!(bo.run_json("cyborgy workspace show")["shared_by"], json!(["bo", "owner"]));
}

#[test]
fn notes_are_private_until_shared_and_then_only_for_reading() {
    let server = Server::start();
    let (ana, mut bo) = (member(&server, "ana"), member(&server, "bo"));
    let note = ana.run_ok("cyborgy memory add 'Tests need Redis' --pin");
    ana.run_ok("cyborgy memory add 'I like Redis' --scope user");
    ana.run_ok(&format!(
        "cyborgy memory forget {}",
        ana.run_ok("cyborgy memory add 'Redis is gone'")
    ));
    bo.run_ok("cyborgy memory add 'Redis is slow'");
    let seen = |world: &World| {
        ["search redis", "list", "list --forgotten"].map(|line| {
            BTreeSet::from_iter(world.json_column(&format!("cyborgy memory {line}"), "author"))
                .len()
        })
    };
    assert_eq!(seen(&bo), [1, 1, 0]);

    assert!(ana.run("cyborgy workspace share").assert_success().stderr.contains("1 note so far"));
    assert_eq!(
        (bo.json_column("cyborgy memory list", "text"), seen(&bo), seen(&ana)),
        (["Tests need Redis", "Redis is slow"].map(str::to_owned).into(), [2, 2, 0], [1, 1, 1])
    );
    assert_eq!(bo.json_column("cyborgy memory search redis", "text").len(), 2);
    for line in ["forget", "edit --unpin", "add other --replaces"] {
        bo.run(&format!("cyborgy memory {line} {note}"))
            .assert_failure(1, "is ana's, and only they can change it");
    }
    assert!(!bo.run_ok("cyborgy export").contains("Tests need"));
    ana.run_ok("cyborgy workspace unshare");
    assert_eq!(seen(&bo), [1, 1, 0]);

    ana.run_ok("cyborgy workspace share");
    server.world.run_ok("cyborgy users remove ana");
    ana.run("cyborgy memory list").assert_failure(1, "revoked");
    server.world.run("cyborgy users invite ana").assert_failure(1, "there is, or was, a user");
    assert_eq!(seen(&bo), [2, 2, 0]);
    bo.set_env("CYBORGY_WORKSPACE", "another");
    assert_eq!(seen(&bo), [0, 0, 0]);
}

#[test]
fn the_library_is_the_teams_and_names_its_authors() {
    let server = Server::start();
    let (ana, bo) = (member(&server, "ana"), member(&server, "bo"));
    ana.write_skill("ship", "Ships it.");
    for line in [
        "cyborgy skills install ../ship",
        "cyborgy roles create reviewer --skill ship",
        "cybo init --name Atlas",
        "cyborgy cybo import",
    ] {
        ana.run_ok(line);
    }
    let skill = bo.run_json("cyborgy skills show ship");
    assert_eq!(
        [
            &skill["versions"][0]["author"],
            &bo.run_json("cyborgy roles show reviewer")["author"],
            &bo.run_json("cyborgy cybo list")[0]["author"]
        ],
        ["ana"; 3]
    );
    assert!(
        skill["source"].is_null() && skill["enabled"] == json!([]),
        "a folder on Ana's machine is no source on Bo's"
    );
    bo.run_ok("cyborgy roles edit reviewer --instructions Mine");
    assert_eq!(ana.run_json("cyborgy roles show reviewer")["author"], "bo");
}

#[test]
fn a_limited_token_stays_within_its_workspace_and_role() {
    let server = Server::start();
    let mut world = member(&server, "ana");
    for line in [
        "roles create ci",
        "roles create admin",
        "roles assign admin",
        "memory add --scope user personal",
        "memory add here",
    ] {
        world.run_ok(&format!("cyborgy {line}"));
    }
    world.set_env(
        "CYBORGY_TOKEN",
        world.run_ok(
            "cyborgy tokens create ci --workspace https://example.com/Acme/app.git --role ci --days 1"
        ),
    );
    assert_eq!(world.json_column("cyborgy memory list", "text"), ["here"]);
    assert!(
        world.json_column("cyborgy memory search personal", "text").is_empty()
            && world.run_json("cyborgy workspace show")["role"]["name"] == "ci"
    );
    world.run("cyborgy --role admin workspace show").assert_failure(1, "limited to the role `ci`");
    for line in
        ["memory add --scope user x", "memory list --scope user", "roles edit ci --instructions x"]
    {
        world.run(&format!("cyborgy {line}")).assert_failure(1, "would reach beyond it");
    }
    world.set_env("CYBORGY_WORKSPACE", "another");
    world
        .run("cyborgy memory add x")
        .assert_failure(1, "this token is for the workspace example.com/acme/app");
    assert!(world.run_ok("cyborgy whoami").contains("only as ci"));
}
