//! Extension APIs, against one on loopback.

use rig::{MockHttpServer, RunExt, Server, World};
use serde_json::{Value, json};

const KEY: &str = "sk-live/5ecret+key=";

pub fn openapi_document() -> Value {
    let plain = |summary: &str| json!({"summary": summary});
    let pet = json!({
        "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Pet"}}},
        "required": true,
    });
    json!({"openapi": "3.0.3", "info": {"title": "Pets"}, "servers": [{"url": "/v1"}], "paths": {
        "/pets/{id}": {"get": {"operationId": "getPet", "summary": "Look up a pet"}},
        "/pets": {"post": {"operationId": "addPet", "summary": "Add a pet", "requestBody": pet}},
        "/photos": {"post": {"requestBody": {"content": {"multipart/form-data": {}}}}},
        "/busy": {"get": plain("Busy"), "delete": plain("Busy")},
    }, "components": {"schemas": {"Pet": {"type": "object", "required": ["name"],
        "properties": {"name": {"type": "string"}, "parent": {"$ref": "#/components/schemas/Pet"}}}}}})
}

/// It repeats each request, credential and all, and `elsewhere` is where it redirects to.
fn api(elsewhere: String) -> MockHttpServer {
    MockHttpServer::start(move |request, stream| {
        match request.split(' ').nth(1).unwrap_or_default() {
            "/openapi.json" => {
                MockHttpServer::reply(stream, "200 OK", &openapi_document().to_string())
            }
            _ if !request.contains(KEY) => MockHttpServer::reply(stream, "401 No", ""),
            "/v1/busy" => MockHttpServer::reply(stream, "503 Busy", ""),
            "/v1/pets/away" => MockHttpServer::reply(
                stream,
                &format!("302 Found\r\nLocation: {elsewhere}/v1/?key={KEY}"),
                "",
            ),
            "/v1/pets/moved" => {
                MockHttpServer::reply(stream, "302 Found\r\nLocation: /v1/pets/7", "")
            }
            "/v1/pets/big" => MockHttpServer::reply(stream, "200 OK", "[12345678901234567890123]"),
            "/v1/pets/long" => MockHttpServer::reply(
                stream,
                "200 OK",
                &format!("{}{}", "x".repeat(65_530), KEY.repeat(9000)),
            ),
            _ => MockHttpServer::reply(
                stream,
                "200 OK",
                &json!({"request": request}).to_string().replace('/', "\\/"),
            ),
        }
    })
}

fn add(world: &World, api: &MockHttpServer, more: &str) -> rig::RunOutput {
    let line =
        format!("cyborgy apis add pets --spec {}/openapi.json --secret-stdin {more}", api.url());
    world.command_line(&line).run_with_input(format!("\u{feff}{KEY}\r\n").as_bytes())
}

#[test]
fn an_api_is_registered_found_and_called_and_its_key_never_shows() {
    let (world, elsewhere) = (
        World::new(),
        MockHttpServer::start(|_, stream| MockHttpServer::reply(stream, "200 OK", "")),
    );
    let (api, mut mcp) = (api(elsewhere.url()), world.connect_mcp());
    let tools = mcp.request("tools/list", json!({}));
    assert!(
        add(&world, &api, "")
            .assert_success()
            .stderr
            .contains("left out POST /photos: its body has to be multipart/form-data")
    );
    add(&world, &api, "").assert_failure(1, "add `--force`");
    assert_eq!(world.connect_mcp().request("tools/list", json!({})), tools);
    assert_output!(world.run("cyborgy apis search pet"), @"
    exit status: 0
    --- stdout
    API   OPERATION  METHOD  INPUTS  SUMMARY
    pets  getPet     GET     id      Look up a pet
    pets  get_busy   GET             Busy
    ");

    let mut call = |id: &str| {
        mcp.call("call_api", json!({"api": "pets", "operation": "getPet", "inputs": {"id": id}}))
    };
    assert!(
        call("7")["body"]["request"].as_str().unwrap().contains("authorization: Bearer [hidden]")
    );
    assert!(call("moved")["body"]["request"].as_str().unwrap().starts_with("GET /v1/pets/7 "));
    assert_eq!(call("big")["body"], "[12345678901234567890123]");
    let (away, long) = (call("away"), call("long"));
    assert_eq!(
        (&away["status"], elsewhere.take_requests().len(), &long["is_cut"]),
        (&json!(302), 0, &json!(true))
    );
    assert!(long["body"].as_str().unwrap().len() <= 65_536);
    world
        .run(r#"cyborgy apis call pets getPet '{"id": "../admin"}'"#)
        .assert_failure(1, "would lead off");

    let stored =
        rig::snapshot_tree(&world.path("home")).into_values().flatten().collect::<Vec<_>>();
    for shown in [
        away.to_string(),
        long.to_string(),
        world.run_ok("cyborgy export"),
        world.run_ok("cyborgy apis log --json"),
        String::from_utf8_lossy(&stored).into_owned(),
    ] {
        assert!(!shown.contains("sk-li"));
    }
    assert_eq!(
        world.json_column("cyborgy apis log", "result"),
        ["invalid", "200", "302", "200", "200", "200"]
    );
    world.run_ok("cyborgy apis remove pets");
    assert_eq!(world.run_json("cyborgy apis search pet"), json!([]));
}

#[test]
fn a_role_has_what_it_is_granted_and_only_what_is_safe_is_retried() {
    let (world, api) = (World::new(), api(String::new()));
    add(&world, &api, "--header X-Api-Key").assert_success();
    world.run_ok("cyborgy roles create keeper --api pets");
    world.run_ok("cyborgy roles create other");
    api.take_requests();
    let add_pet = r#"apis call pets addPet '{"body": {"name": "Rex"}}'"#;
    world
        .run(&format!("cyborgy {add_pet}"))
        .assert_failure(1, "takes a role that is granted `pets`");
    world
        .run(r#"cyborgy --role other apis call pets getPet '{"id": 1}'"#)
        .assert_failure(1, "the role `other` is not granted `pets`");
    world
        .run(r#"cyborgy --role keeper apis call pets addPet '{"body": {}}'"#)
        .assert_failure(1, "`body.name` is missing");
    assert_eq!(api.take_requests(), [""; 0]);
    assert_eq!(
        ["", "--role other", "--role keeper"].map(|role| world
            .json_column(&format!("cyborgy {role} apis search add pet"), "operation")
            .contains(&"addPet".to_owned())),
        [false, false, true]
    );

    world.run_ok("cyborgy roles assign keeper");
    world.run_ok(&format!("cyborgy {add_pet}"));
    assert!(api.take_requests()[0].contains(&format!("x-api-key: {KEY}\r\n")));
    for (operation, attempts) in [("get_busy", 3), ("delete_busy", 1)] {
        world.run(&format!("cyborgy apis call pets {operation}")).assert_failure(1, "answered 503");
        assert_eq!(api.take_requests().len(), attempts);
    }
    world.run_ok("cyborgy roles edit keeper --remove-api pets");
    world.run(&format!("cyborgy {add_pet}")).assert_failure(1, "is not granted");
    assert_eq!(
        world
            .json_column("cyborgy apis log", "result")
            .iter()
            .filter(|result| *result == "refused")
            .count(),
        3
    );
}

#[test]
fn only_an_owner_registers_or_grants_and_another_key_opens_nothing() {
    let (mut server, ana, api) = (Server::start(), World::with_local_store(), api(String::new()));
    let browser = server.add_member("ana", &ana);
    add(&ana, &api, "").assert_failure(1, "only an owner");
    add(&server.world, &api, "").assert_success();
    ana.run("cyborgy roles create mine --api pets").assert_failure(1, "only an owner");
    server.world.run_ok("cyborgy roles create keeper --api pets");
    let dump = ana.run_ok("cyborgy export").replace("keeper", "copy");
    ana.command_line("cyborgy import -").run_with_input(dump.as_bytes()).assert_success();
    assert_eq!(ana.run_json("cyborgy apis list")[0]["roles"], json!(["keeper"]));

    let page = format!("{}/apis", server.url);
    let form = format!(
        "proof={}&do=add&name=x&spec={}/fetched",
        browser.send("GET", &page, "").form_field("proof"),
        api.url()
    );
    assert_eq!(browser.send("POST", &page, &form).status, 403);
    assert!(!api.take_requests().concat().contains("fetched"));

    let get_pet = r#"cyborgy apis call pets getPet '{"id": 1}'"#;
    ana.run_ok(get_pet);
    server
        .world
        .run(&format!(
            "cyborgy apis add pets --force --spec {}/openapi.json --base-url http://127.0.0.1:1",
            api.url()
        ))
        .assert_failure(1, "for another address");
    add(&server.world, &api, "--force --base-url http://api.example")
        .assert_failure(1, "in plain HTTP");
    server.world.set_env("CYBORGY_SECRET_KEY", "k".repeat(32));
    server.kill();
    server.restart();
    ana.run(get_pet).assert_failure(1, "sealed under another key");
    assert!(!server.log().contains("sk-li"));
}

#[test]
fn a_document_that_cannot_be_used_says_why() {
    let world = World::new();
    let bomb: String = (1..40).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)).collect();
    for (document, cause) in [
        (openapi_document().to_string(), "give `--base-url"),
        ("swagger: '2.0'".to_owned(), "convert it from Swagger 2"),
        ("{\"openapi\": ".to_owned(), "my api.yaml: EOF"),
        (format!("a0: &a0 x\n{bomb}"), "my api.yaml: "),
        (
            "openapi: 3.1.0\nservers: [{url: 'https://a.example'}]\npaths: {'/../x': {get: {}}}"
                .to_owned(),
            "not a plain one",
        ),
    ] {
        world.write("app/my api.yaml", document);
        world.run("cyborgy apis add x --spec 'my api.yaml'").assert_failure(1, cause);
    }
    world.run("cyborgy apis add x --spec /dev/zero").assert_failure(1, "limited to 32 MiB");
}
