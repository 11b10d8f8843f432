//! Tests of extension APIs, using a mock API on loopback.

use rig::{MockHttpServer, RunExt, RunOutput, Server, World};
use serde_json::{Value, json};

const API_KEY: &str = "sk-live/5ecret+key=";
/// The start of [`API_KEY`]. Searching for it also finds a key that was truncated or escaped.
const API_KEY_PREFIX: &str = "sk-li";
/// The size at which Cyborgy truncates the body of an API's response.
const MAX_BODY_BYTES: usize = 65_536;

/// Returns the OpenAPI document of the mock "Pets" API.
pub fn openapi_document() -> Value {
    let pet_body = json!({
        "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Pet"}}},
        "required": true,
    });
    let pet_schema = json!({
        "type": "object",
        "required": ["name"],
        "properties": {"name": {"type": "string"}, "parent": {"$ref": "#/components/schemas/Pet"}},
    });
    json!({
        "openapi": "3.0.3",
        "info": {"title": "Pets"},
        "servers": [{"url": "/v1"}],
        "paths": {
            "/pets/{id}": {"get": {"operationId": "getPet", "summary": "Look up a pet"}},
            "/pets": {
                "post": {"operationId": "addPet", "summary": "Add a pet", "requestBody": pet_body},
            },
            "/echo": {"trace": {}},
            "/busy": {"get": {"summary": "Busy"}, "delete": {"summary": "Busy"}},
        },
        "components": {"schemas": {"Pet": pet_schema}},
    })
}

/// Starts the mock "Pets" API.
///
/// Apart from a few special paths, it echoes each request, including the API key. The path
/// `/v1/pets/away` redirects to `redirect_url`.
fn start_pets_api(redirect_url: String) -> MockHttpServer {
    MockHttpServer::start(move |request, stream| {
        let path = request.split(' ').nth(1).unwrap_or_default();
        let mut reply = |status: &str, body: &str| MockHttpServer::reply(stream, status, body);
        match path {
            "/openapi.json" => reply("200 OK", &openapi_document().to_string()),
            _ if !request.contains(API_KEY) => reply("401 No", ""),
            "/v1/busy" => reply("503 Busy", ""),
            "/v1/pets/away" => {
                reply(&format!("302 Found\r\nLocation: {redirect_url}/v1/?key={API_KEY}"), "")
            }
            "/v1/pets/moved" => reply("302 Found\r\nLocation: /v1/pets/7", ""),
            "/v1/pets/big" => reply("200 OK", "[12345678901234567890123]"),
            "/v1/pets/long" => {
                // The first copy of the key straddles the point at which the body is truncated.
                let padding = "x".repeat(MAX_BODY_BYTES - 6);
                reply("200 OK", &format!("{padding}{}", API_KEY.repeat(9000)))
            }
            _ => {
                // Escaping the slashes means that the key does not appear verbatim in the JSON.
                let echo = json!({"request": request}).to_string().replace('/', "\\/");
                reply("200 OK", &echo)
            }
        }
    })
}

/// Runs `cyborgy apis add` for the mock API. The key is piped in with a byte order mark and a CRLF.
fn add_pets_api(world: &World, api: &MockHttpServer, extra_args: &str) -> RunOutput {
    let url = api.url();
    let line =
        format!("cyborgy apis add pets --spec {url}/openapi.json --secret-stdin {extra_args}");
    world.command_line(&line).run_with_input(format!("\u{feff}{API_KEY}\r\n").as_bytes())
}

#[test]
fn an_api_is_registered_found_and_called_and_its_key_never_shows() {
    let world = World::new();
    let other_host = MockHttpServer::start(|_, stream| MockHttpServer::reply(stream, "200 OK", ""));
    let api = start_pets_api(other_host.url());
    let mut mcp = world.connect_mcp();
    let tools_before = mcp.request("tools/list", json!({}));

    let output = add_pets_api(&world, &api, "").assert_success();
    assert!(output.stderr.contains("left out TRACE /echo: a TRACE response would reveal"));
    add_pets_api(&world, &api, "").assert_failure(1, "`--force` replaces it");
    assert_eq!(world.connect_mcp().request("tools/list", json!({})), tools_before);
    assert_output!(world.run("cyborgy apis search pet"), @"
    exit status: 0
    --- stdout
    API   OPERATION  METHOD  INPUTS  SUMMARY
    pets  getPet     GET     id      Look up a pet
    pets  get_busy   GET             Busy
    ");

    let mut get_pet = |id: &str| {
        mcp.call("call_api", json!({"api": "pets", "operation": "getPet", "inputs": {"id": id}}))
    };
    let echoed = get_pet("7");
    assert!(echoed["body"]["request"].as_str().unwrap().contains("authorization: Bearer [hidden]"));
    let same_host_redirect = get_pet("moved");
    assert!(same_host_redirect["body"]["request"].as_str().unwrap().starts_with("GET /v1/pets/7 "));
    assert_eq!(get_pet("big")["body"], "[12345678901234567890123]");
    let other_host_redirect = get_pet("away");
    let truncated = get_pet("long");
    assert_eq!(other_host_redirect["status"], 302);
    assert!(other_host.take_requests().is_empty());
    assert_eq!(truncated["is_cut"], true);
    assert!(truncated["body"].as_str().unwrap().len() <= MAX_BODY_BYTES);
    world
        .run(r#"cyborgy apis call pets getPet '{"id": "../admin"}'"#)
        .assert_failure(1, "would lead off");

    let stored_bytes: Vec<_> =
        rig::snapshot_tree(&world.path("home")).into_values().flatten().collect();
    for text in [
        other_host_redirect.to_string(),
        truncated.to_string(),
        world.run_ok("cyborgy export"),
        world.run_ok("cyborgy apis log --json"),
        String::from_utf8_lossy(&stored_bytes).into_owned(),
    ] {
        assert!(!text.contains(API_KEY_PREFIX));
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
    let world = World::new();
    let api = start_pets_api(String::new());
    add_pets_api(&world, &api, "--header X-Api-Key").assert_success();
    world.run_ok("cyborgy roles create keeper --api pets");
    world.run_ok("cyborgy roles create other");
    // Discard the request that fetched the OpenAPI document.
    api.take_requests();

    // A refused or invalid call never reaches the API.
    let add_pet = r#"cyborgy apis call pets addPet '{"body": {"name": "Rex"}}'"#;
    world.run(add_pet).assert_failure(1, "requires a role that is granted `pets`");
    world
        .run(r#"cyborgy --role other apis call pets getPet '{"id": 1}'"#)
        .assert_failure(1, "the role `other` is not granted `pets`");
    world
        .run(r#"cyborgy --role keeper apis call pets addPet '{"body": {}}'"#)
        .assert_failure(1, "`body.name` is missing");
    assert_eq!(api.take_requests(), Vec::<String>::new());

    let search_finds_add_pet = |role_option: &str| {
        let search = format!("cyborgy {role_option} apis search add pet");
        world.json_column(&search, "operation").contains(&"addPet".to_owned())
    };
    assert!(!search_finds_add_pet(""));
    assert!(!search_finds_add_pet("--role other"));
    assert!(search_finds_add_pet("--role keeper"));

    world.run_ok("cyborgy roles assign keeper");
    world.run_ok(add_pet);
    assert!(api.take_requests()[0].contains(&format!("x-api-key: {API_KEY}\r\n")));
    for (operation, expected_attempts) in [("get_busy", 3), ("delete_busy", 1)] {
        world
            .run(&format!("cyborgy apis call pets {operation}"))
            .assert_failure(1, "responded with status 503");
        assert_eq!(api.take_requests().len(), expected_attempts);
    }

    world.run_ok("cyborgy roles edit keeper --remove-api pets");
    world.run(add_pet).assert_failure(1, "is not granted");
    let results = world.json_column("cyborgy apis log", "result");
    let refused_count = results.iter().filter(|result| *result == "refused").count();
    assert_eq!(refused_count, 3);
}

#[test]
fn only_an_owner_registers_or_grants_and_another_key_opens_nothing() {
    let mut server = Server::start();
    let ana = World::with_local_store();
    let api = start_pets_api(String::new());
    let api_url = api.url();
    let browser = server.add_member("ana", &ana);
    add_pets_api(&ana, &api, "").assert_failure(1, "only an owner");
    add_pets_api(&server.world, &api, "").assert_success();
    ana.run("cyborgy roles create mine --api pets").assert_failure(1, "only an owner");

    // A member cannot gain a grant by importing a renamed copy of a role that has one.
    server.world.run_ok("cyborgy roles create keeper --api pets");
    let dump = ana.run_ok("cyborgy export").replace("keeper", "copy");
    ana.command_line("cyborgy import -").run_with_input(dump.as_bytes()).assert_success();
    assert_eq!(ana.run_json("cyborgy apis list")[0]["roles"], json!(["keeper"]));

    // The web form refuses a member before the server fetches the URL that they gave.
    let page_url = format!("{}/apis", server.url);
    let page = browser.send("GET", &page_url, "");
    let csrf_token = page.form_field("csrf_token");
    let form = format!("csrf_token={csrf_token}&name=x&spec={api_url}/fetched");
    assert_eq!(browser.send("POST", &format!("{}/add-api", server.url), &form).status, 403);
    assert!(!api.take_requests().concat().contains("fetched"));

    let get_pet = r#"cyborgy apis call pets getPet '{"id": 1}'"#;
    ana.run_ok(get_pet);

    // A stored API key is not reused for another address, and a new one is not sent in plain HTTP.
    let change_address = format!(
        "cyborgy apis add pets --force --spec {api_url}/openapi.json --base-url http://127.0.0.1:1"
    );
    server.world.run(&change_address).assert_failure(1, "for another address");
    add_pets_api(&server.world, &api, "--force --base-url http://api.example")
        .assert_failure(1, "in plain HTTP");

    // A server with a different secret key cannot decrypt the stored API key.
    server.world.set_env("CYBORGY_SECRET_KEY", "k".repeat(32));
    server.kill();
    server.restart();
    ana.run(get_pet).assert_failure(1, "sealed under another key");
    assert!(!server.log().contains(API_KEY_PREFIX));
}

#[test]
fn an_unusable_openapi_document_is_rejected_with_the_reason() {
    let world = World::new();
    // Each level refers twice to the one before it, so the expanded size doubles with every line.
    let mut alias_bomb = "a0: &a0 x\n".to_owned();
    for level in 1..40 {
        let previous = level - 1;
        alias_bomb += &format!("a{level}: &a{level} [*a{previous}, *a{previous}]\n");
    }
    let path_traversal =
        "openapi: 3.1.0\nservers: [{url: 'https://a.example'}]\npaths: {'/../x': {get: {}}}";
    for (document, expected_error) in [
        (openapi_document().to_string(), "give `--base-url"),
        ("swagger: '1.2'".to_owned(), "neither OpenAPI 3 nor Swagger 2"),
        ("{\"openapi\": ".to_owned(), "my api.yaml: EOF"),
        (alias_bomb, "my api.yaml: "),
        (path_traversal.to_owned(), "or `.` or `..` segment"),
    ] {
        world.write("app/my api.yaml", document);
        world.run("cyborgy apis add x --spec 'my api.yaml'").assert_failure(1, expected_error);
    }
    world.run("cyborgy apis add x --spec /dev/zero").assert_failure(1, "limited to 32 MiB");
}

/// Registers `document` as the API `x` at `api`, with `key`, and assigns a role that is granted it.
pub fn register(world: &World, document: &Value, api: &MockHttpServer, key: &str) -> RunOutput {
    let mut document = document.clone();
    document["openapi"] = "3.0.3".into();
    document["servers"] = json!([{"url": api.url()}]);
    world.write("app/api.json", document.to_string());
    let mut add = world.command_line("cyborgy apis add x --spec api.json --secret-stdin");
    let output = add.run_with_input(key.as_bytes()).assert_success();
    world.run_ok("cyborgy roles create caller --api x");
    world.run_ok("cyborgy roles assign caller");
    output
}

/// Starts an API that answers each request with its text, as a JSON string.
pub fn start_echo_api() -> MockHttpServer {
    MockHttpServer::start(|request, stream| {
        MockHttpServer::reply(stream, "200 OK", &json!(request).to_string())
    })
}
