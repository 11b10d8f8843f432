//! Tests of authorization: which tokens may call each operation, and whose data they can reach.

use std::collections::BTreeSet;

use rig::http::{HttpResponse, send};
use rig::{RunExt, Server, World};
use serde_json::{Value, json};

const WORKSPACE: &str = "example.com/acme/app";
/// A marker in Ana's private data. No response to another user may contain it.
const PRIVATE_MARKER: &str = "ANAS_SECRET";

/// The kinds of token, ordered from the fewest rights to the most.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
enum TokenLevel {
    /// A token that is limited to one workspace.
    Limited,
    /// A token that was created with no options.
    Plain,
    /// A member's token that was created with `--full`.
    Full,
    /// A server owner's token that was created with `--full`.
    Owner,
}

/// Returns a request for every op, as its name, the lowest token level it accepts and its body.
///
/// Wherever it can, a request targets something of Ana's: her note, token, session or worker.
fn requests(
    note_id: &str,
    token_id: &str,
    session: &Value,
) -> Vec<(&'static str, TokenLevel, Value)> {
    use TokenLevel::*;
    let new_note = json!({"text": "mine", "tags": [], "pinned": false});
    let skill_files = json!([{"path": "SKILL.md", "content": "U2hpcA==", "executable": false}]);
    let forged_note = json!({
        "id": note_id,
        "text": "forged",
        "scope": "workspace",
        "tags": [],
        "pinned": true,
        "author": "ana",
        "created_at": "2026-01-01T00:00:00Z",
    });
    let forged_records = json!([
        {"memory": {"workspace": WORKSPACE, "is_shared": false, "memory": forged_note}},
        {"share": {"owner": "ana", "workspace": WORKSPACE}},
        {"user": {"name": "spy", "is_owner": 1}},
    ]);
    // The session's id also serves wherever a request needs some other well-formed id.
    let id = &session["id"];
    let worker_epoch = json!({"id": session["worker"]["id"], "generation": 1});
    let lease = json!({"session": id, "key": ""});
    let capabilities = json!({"version": "1", "agents": []});
    let overrides = json!({"agent": "mock", "worker": session["worker"]["name"]});
    let worker_info = json!({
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
                "auth": ["bearer"],
                "operations": [],
                "definitions": {},
                "force": true,
                "allows_http": false,
            }),
        ),
        ("apis/get", Limited, json!({"name": "a"})),
        ("apis/get-operation", Limited, json!({"api": "a", "operation": "o", "max_bytes": 999})),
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
        (
            "dump/import",
            Plain,
            json!({"user": "nobody", "publish": false, "records": forged_records}),
        ),
        ("files/send", Limited, json!({"id": id, "session": id, "name": "n", "content": "00"})),
        ("files/list", Full, json!({"limit": 9})),
        ("files/get", Full, json!({"id": id})),
        ("instructions/save", Full, json!({"name": "~/a.md", "text": "mine"})),
        ("instructions/list", Limited, json!(null)),
        ("instructions/remove", Full, json!({"name": "~/rules.md"})),
        (
            "mcp/add",
            Full,
            json!({"scope": "global", "name": "a", "definition": {"command": "a"}, "force": true}),
        ),
        ("mcp/list", Limited, json!(null)),
        ("mcp/remove", Full, json!({"scope": "global", "name": "anas"})),
        (
            "memory/forget-removed",
            Limited,
            json!({"source": "a.md", "scope": "workspace", "current_digests": []}),
        ),
        ("memory/recall-for-prompt", Limited, json!({"prompt": "anas secret"})),
        ("model/status", Full, json!(null)),
        ("model/update-vectors", Full, json!(null)),
        ("model/delete-vectors", Owner, json!(null)),
        ("memory/recall", Limited, json!({"query": "anas secret", "limit": 10})),
        ("memory/list", Limited, json!({"forgotten": false, "unpinned": false})),
        ("memory/remember", Limited, json!({"note": new_note, "replaces": note_id})),
        ("memory/remember-all", Limited, json!({"notes": [new_note]})),
        ("memory/edit", Limited, json!({"id": note_id, "pinned": true})),
        ("memory/forget", Limited, json!({"id": note_id})),
        ("memory/purge", Limited, json!({"id": note_id})),
        ("memory/restore", Limited, json!({"id": note_id})),
        ("release/await", Full, json!({"waits": false})),
        ("roles/create", Plain, json!({"name": "r", "instructions": "", "skills": [], "apis": []})),
        (
            "roles/edit",
            Plain,
            json!({
                "name": "r",
                "add_skills": [],
                "remove_skills": [],
                "add_apis": [],
                "remove_apis": [],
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
                "overrides": overrides,
                "has_worktree": false,
                "approve": "all",
                "fallbacks": [],
            }),
        ),
        (
            "sessions/open",
            Limited,
            json!({"session_key": id, "lease_key": id, "kind": "launch", "title": "", "folder": "/"}),
        ),
        ("sessions/list", Full, json!({"limit": 9})),
        ("sessions/get", Full, json!({"id": id})),
        ("sessions/events", Limited, json!({"session": id, "after": 0, "long_poll": false})),
        ("sessions/send", Full, json!({"session": id, "id": id, "prompt": "x", "overrides": {}})),
        ("sessions/decide", Full, json!({"session": id, "request": "", "is_allowed": true})),
        ("sessions/claim", Full, json!({"worker": worker_epoch, "turn": 2, "lease": lease})),
        ("sessions/remove-worktree", Full, json!({"session": id, "force": true})),
        (
            "sessions/await-maintenance",
            Full,
            json!({"session": id, "kind": "end_agent", "worker": worker_epoch["id"]}),
        ),
        (
            "sessions/finish-maintenance",
            Full,
            json!({
                "worker": worker_epoch["id"],
                "job": {"id": id, "session": id, "task": "end_agent"},
                "result": {"Ok": {"has_ended_agent": true, "notices": []}},
            }),
        ),
        (
            "sessions/set-work-folder",
            Full,
            json!({"lease": lease, "workspace": "w", "folder": "/"}),
        ),
        ("sessions/record", Limited, json!({"lease": lease, "offset": 0, "events": []})),
        ("sessions/save-diff", Full, json!({"lease": lease, "diff": ""})),
        ("sessions/diff", Full, json!({"session": id})),
        ("sessions/release", Full, json!({"session": id})),
        ("sessions/clear-approvals", Full, json!({"session": id})),
        ("sessions/count-waiting", Full, json!(null)),
        ("sessions/open-prompts", Full, json!({"session": id})),
        ("sessions/withdraw", Full, json!({"session": id, "turn": 1})),
        ("sessions/merge", Full, json!({"session": id})),
        (
            "sessions/folder-task",
            Full,
            json!({"id": id, "worker": id, "folder": {"path": "."}, "task": "revoke_trust"}),
        ),
        (
            "sessions/control-run",
            Full,
            json!({"session": id, "seen_turns": 1, "action": {"undo": {"is_undone": true}}}),
        ),
        (
            "sessions/record-undo",
            Limited,
            json!({"session_key": id, "report": "", "run": {
                "id": "", "device": "", "folder": "",
                "is_resumable": false, "has_changes": false, "is_undone": false,
            }}),
        ),
        ("users/change-password", Full, json!({"old_password": "a", "new_password": "b"})),
        ("sessions/retention", Full, json!(null)),
        ("sessions/set-retention", Full, json!({"days": 1})),
        ("notify/get", Full, json!(null)),
        ("notify/set", Full, json!({})),
        ("notify/test", Full, json!(null)),
        ("roles/count-uses", Plain, json!({"name": "anas"})),
        ("workspace/projects", Full, json!(null)),
        ("workers/remove", Full, json!({"worker": session["worker"]["id"]})),
        ("sessions/stop", Full, json!({"session": id})),
        ("sessions/remove", Full, json!({"session": id})),
        ("workers/list", Full, json!(null)),
        (
            "workers/register",
            Full,
            json!({
                "info": worker_info,
                "capabilities": capabilities,
                "instance": id,
                "lease_seconds": 60,
            }),
        ),
        ("workers/describe", Full, json!({"worker": worker_epoch, "capabilities": capabilities})),
        ("workers/poll", Full, json!({"worker": worker_epoch, "known_digest": ""})),
        ("workers/sign-off", Full, json!({"worker": worker_epoch})),
        (
            "skills/save",
            Plain,
            json!({"name": "s", "files": skill_files, "origin": {"Edited": null}, "force": true}),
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
        ("tokens/revoke", Full, json!({"token": token_id})),
        ("users/invite", Owner, json!({"name": "cy", "is_owner": false})),
        ("users/list", Owner, json!(null)),
        ("users/reset", Owner, json!({"name": "cy"})),
        ("users/remove", Owner, json!({"name": "cy", "unshare": false})),
        ("workspace/briefing", Limited, json!({"known_files": []})),
        ("workspace/get", Limited, json!(null)),
        ("workspace/preview", Limited, json!({"max_skills": 1})),
        ("workspace/list", Plain, json!(null)),
        ("workspace/summarize", Plain, json!(null)),
        ("workspace/left-behind", Limited, json!(null)),
        ("workspace/merge", Full, json!({"old": "anas-other", "publish": true})),
        ("workspace/sharers", Limited, json!(null)),
        ("workspace/share", Full, json!({"is_shared": true})),
        // This op comes last because it revokes the token that calls it.
        ("tokens/log-out", Limited, json!(null)),
    ]
}

/// Returns the name of every op that is declared under `src/ops`.
fn op_names_in_source() -> BTreeSet<String> {
    let source: String = rig::snapshot_tree(&rig::repo_path("src/ops"))
        .into_values()
        .map(|content| String::from_utf8(content).unwrap())
        .collect();
    source
        .split("const NAME: &'static str = \"")
        .skip(1)
        .map(|rest| rest.split('"').next().unwrap().to_owned())
        .collect()
}

/// Sends an op over HTTP, as a caller who claims that the workspace used to be Ana's other one.
fn post_op(server: &Server, token: Option<&str>, op_name: &str, op: &Value) -> HttpResponse {
    let authorization = token.map(|token| format!("Bearer {token}"));
    let mut headers = Vec::new();
    if let Some(authorization) = &authorization {
        headers.push(("Authorization", authorization.as_str()));
    }
    let caller = json!({
        "workspace": {"id": WORKSPACE, "formerly": ["anas-other"], "previous_ids": ["anas-other"]},
    });
    let url = format!("{}/api/ops/{op_name}", server.url);
    let body = json!({"caller": caller, "op": op}).to_string();
    send("POST", &url, &headers, &body)
}

/// Adds a member to the server, and returns a world in which they are logged in to [`WORKSPACE`].
fn member_world(server: &Server, name: &str) -> World {
    let mut world = World::with_local_store();
    world.set_env("CYBORGY_WORKSPACE", WORKSPACE);
    server.add_member(name, &world);
    world
}

/// Returns whether a response contains [`PRIVATE_MARKER`], or the token name derived from it.
fn leaks_private_marker(response: &HttpResponse) -> bool {
    // An error may repeat the worker name that the request itself supplied, which is not a leak.
    let body = response.body.replace(&format!("no worker named `{PRIVATE_MARKER}`"), "");
    body.to_uppercase().replace('-', "_").contains(PRIVATE_MARKER)
}

#[test]
fn every_op_refuses_no_token_a_revoked_one_too_few_rights_and_anothers_data() {
    let server = Server::start();
    let mut ana = member_world(&server, "ana");
    let bo = member_world(&server, "bo");

    // Give Ana private data of every kind.
    ana.write_skill("anas", "For anas work.");
    ana.run_ok("cyborgy skills install ../anas");
    ana.run_ok("cyborgy roles create anas");
    ana.run_ok("cyborgy roles assign anas");
    ana.run_ok(&format!("cyborgy memory add --scope user --pin '{PRIVATE_MARKER} everywhere'"));
    let note_id = ana.run_ok(&format!("cyborgy memory add {PRIVATE_MARKER}"));
    ana.run_ok(&format!("cyborgy mcp add anas --global -- {PRIVATE_MARKER}"));
    ana.write("home/rules.md", PRIVATE_MARKER);
    ana.run_ok("cyborgy instructions add ../home/rules.md");
    let token_name = PRIVATE_MARKER.to_lowercase().replace('_', "-");
    let anas_token = ana.run_json(&format!("cyborgy tokens create {token_name}"));
    ana.set_env("CYBORGY_WORKSPACE", "anas-other");
    ana.run_ok(&format!("cyborgy memory add '{PRIVATE_MARKER} elsewhere'"));
    ana.set_env("CYBORGY_WORKSPACE", WORKSPACE);
    let _worker = ana.start_worker(&format!("--name {PRIVATE_MARKER}"));
    ana.run_ok(&format!("cyborgy sessions start --agent mock --wait {PRIVATE_MARKER}"));
    let session = ana.run_json("cyborgy sessions list")[0].take();
    let snapshot_anas_data = || {
        [
            ana.run_ok("cyborgy export"),
            ana.run_ok("cyborgy tokens list --json"),
            ana.run_ok("cyborgy worker list"),
        ]
    };
    let anas_data_before = snapshot_anas_data();

    let requests = requests(&note_id, anas_token["id"].as_str().unwrap(), &session);
    let tested_ops: BTreeSet<_> = requests.iter().map(|(name, ..)| name.to_string()).collect();
    assert_eq!(tested_ops, op_names_in_source(), "add the new op to `requests`");

    // Send every request with no token, with a revoked token, and with other users' valid tokens.
    let revoked_token = bo.run_ok("cyborgy tokens create revoked --full");
    bo.run_ok("cyborgy tokens revoke revoked");
    let valid_tokens = [
        (TokenLevel::Limited, bo.run_ok("cyborgy tokens create limited --workspace .")),
        (TokenLevel::Plain, bo.run_ok("cyborgy tokens create plain")),
        (TokenLevel::Full, bo.run_ok("cyborgy tokens create full --full")),
        (TokenLevel::Owner, server.create_token("owners --full")),
    ];
    for (name, required_level, op) in &requests {
        assert_eq!(post_op(&server, None, name, op).status, 401, "{name}");
        assert_eq!(post_op(&server, Some(&revoked_token), name, op).status, 401, "{name}");
        for (level, token) in &valid_tokens {
            let response = post_op(&server, Some(token), name, op);
            let context = format!("{name} with {level:?}: {response:?}");
            // A request that the server cannot parse would say nothing about authorization.
            assert!([200, 403, 404, 409].contains(&response.status), "{context}");
            assert!(!response.body.contains("upgrade the server"), "{context}");

            let is_forbidden = response.status == 403;
            assert_eq!(is_forbidden, level < required_level, "{context}");
            assert!(!leaks_private_marker(&response), "{context}");
            assert!(!response.body.contains("\"via\":\"role\""), "{context}");
        }
    }
    assert_eq!(snapshot_anas_data(), anas_data_before);

    // Even Ana needs a full token to export her sessions.
    let export_includes_sessions = |token_args: &str| {
        let token = ana.run_ok(&format!("cyborgy tokens create {token_args}"));
        let export = ana.command_line("cyborgy export").env("CYBORGY_TOKEN", token).run();
        export.stdout.contains("turn_ended")
    };
    assert!(!export_includes_sessions("plain"));
    assert!(export_includes_sessions("full --full"));

    // The forged import records neither added a user nor shared Ana's notes.
    let user_names = server.world.json_column("cyborgy users list", "name");
    assert_eq!(user_names, ["ana", "bo", "cy", "owner"]);
    assert_eq!(bo.run_json("cyborgy workspace show")["shared_by"], json!(["bo", "owner"]));
}

/// Returns how many different authors a user sees in a search, in the list of notes, and in the
/// list of forgotten notes.
fn visible_author_counts(world: &World) -> [usize; 3] {
    ["search redis", "list", "list --forgotten"].map(|subcommand| {
        let authors = world.json_column(&format!("cyborgy memory {subcommand}"), "author");
        BTreeSet::from_iter(authors).len()
    })
}

#[test]
fn notes_are_private_until_shared_and_then_only_for_reading() {
    let server = Server::start();
    let ana = member_world(&server, "ana");
    let mut bo = member_world(&server, "bo");
    let note_id = ana.run_ok("cyborgy memory add 'Tests need Redis' --pin");
    ana.run_ok("cyborgy memory add 'I like Redis' --scope user");
    let forgotten_id = ana.run_ok("cyborgy memory add 'Redis is gone'");
    ana.run_ok(&format!("cyborgy memory forget {forgotten_id}"));
    bo.run_ok("cyborgy memory add 'Redis is slow'");
    assert_eq!(visible_author_counts(&bo), [1, 1, 0]);

    // Sharing shows Bo the workspace note, but neither the user note nor the forgotten one.
    let output = ana.run("cyborgy workspace share").assert_success();
    assert!(output.stderr.contains("1 note so far"));
    assert_eq!(
        bo.json_column("cyborgy memory list", "text"),
        ["Tests need Redis", "Redis is slow"]
    );
    assert_eq!(visible_author_counts(&bo), [2, 2, 0]);
    assert_eq!(visible_author_counts(&ana), [1, 1, 1]);
    assert_eq!(bo.json_column("cyborgy memory search redis", "text").len(), 2);
    for subcommand in ["forget", "edit --unpin", "add other --replaces"] {
        bo.run(&format!("cyborgy memory {subcommand} {note_id}"))
            .assert_failure(1, "is ana's, and only they can change it");
    }
    assert!(!bo.run_ok("cyborgy export").contains("Tests need"));
    ana.run_ok("cyborgy workspace unshare");
    assert_eq!(visible_author_counts(&bo), [1, 1, 0]);

    // Shared notes stay visible after their author is removed, but only in that workspace.
    ana.run_ok("cyborgy workspace share");
    server.world.run_ok("cyborgy users remove ana");
    ana.run("cyborgy memory list").assert_failure(1, "revoked");
    server.world.run("cyborgy users invite ana").assert_failure(1, "there is, or was, a user");
    assert_eq!(visible_author_counts(&bo), [2, 2, 0]);
    bo.set_env("CYBORGY_WORKSPACE", "another");
    assert_eq!(visible_author_counts(&bo), [0, 0, 0]);
}

#[test]
fn skills_roles_and_cybos_are_shared_by_the_team_and_record_their_authors() {
    let server = Server::start();
    let ana = member_world(&server, "ana");
    let bo = member_world(&server, "bo");
    ana.write_skill("ship", "Ships it.");
    ana.run_ok("cyborgy skills install ../ship");
    ana.run_ok("cyborgy roles create reviewer --skill ship");
    ana.run_ok("cybo init --name Atlas");
    ana.run_ok("cyborgy cybo import");

    let skill = bo.run_json("cyborgy skills show ship");
    assert_eq!(skill["versions"][0]["author"], "ana");
    assert_eq!(bo.run_json("cyborgy roles show reviewer")["author"], "ana");
    assert_eq!(bo.run_json("cyborgy cybo list")[0]["author"], "ana");
    assert!(skill["source"].is_null(), "a folder on Ana's machine is no source on Bo's");
    assert_eq!(skill["enabled"], json!([]));

    bo.run_ok("cyborgy roles edit reviewer --instructions Mine");
    assert_eq!(ana.run_json("cyborgy roles show reviewer")["author"], "bo");
}

#[test]
fn a_limited_token_stays_within_its_workspace_and_role() {
    let server = Server::start();
    let mut world = member_world(&server, "ana");
    world.run_ok("cyborgy roles create ci");
    world.run_ok("cyborgy roles create admin");
    world.run_ok("cyborgy roles assign admin");
    world.run_ok("cyborgy memory add --scope user personal");
    world.run_ok("cyborgy memory add here");
    let limited_token = world.run_ok(
        "cyborgy tokens create ci --workspace https://example.com/Acme/app.git --role ci --days 1",
    );
    world.set_env("CYBORGY_TOKEN", limited_token);

    assert_eq!(world.json_column("cyborgy memory list", "text"), ["here"]);
    assert!(world.json_column("cyborgy memory search personal", "text").is_empty());
    assert_eq!(world.run_json("cyborgy workspace show")["role"]["name"], "ci");
    world.run("cyborgy --role admin workspace show").assert_failure(1, "limited to the role `ci`");
    for args in
        ["memory add --scope user x", "memory list --scope user", "roles edit ci --instructions x"]
    {
        world.run(&format!("cyborgy {args}")).assert_failure(1, "would reach beyond it");
    }

    world.set_env("CYBORGY_WORKSPACE", "another");
    world
        .run("cyborgy memory add x")
        .assert_failure(1, "this token is for the workspace example.com/acme/app");
    assert!(world.run_ok("cyborgy whoami").contains("only as ci"));
}
