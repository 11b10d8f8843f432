//! Tests how an API's operations are read, found, shown and called.

use rig::{MockHttpServer, World};
use serde_json::{Map, Value, json};

use crate::apis::{register, start_echo_api};

const KEY: &str = "THE_KEY_1";

#[test]
fn a_document_may_refer_only_to_its_own_folder_or_origin() {
    let other_origin = start_echo_api();
    let document = format!(
        "openapi: 3.0.0\nservers: [{{url: 'https://a.example'}}]\npaths:\n  \
         /in: {{post: {{$ref: 'the parts/add.yaml'}}}}\n  \
         /up: {{post: {{$ref: ../out.yaml}}}}\n  \
         /link: {{post: {{$ref: link.yaml}}}}\n  \
         /web: {{post: {{$ref: '{}/add.yaml'}}}}",
        other_origin.url()
    );
    let operation = "\u{feff}parameters:\r\n  - {name: size, in: query}\r\n";
    let world = World::new();
    world.write("app/spec/api.yaml", &document);
    world.write("app/spec/the parts/add.yaml", operation);
    world.symlink("app/spec/link.yaml", world.write("app/out.yaml", operation));
    let other_url = other_origin.url();
    let site =
        MockHttpServer::start(move |request, stream| match request.split(' ').nth(1).unwrap() {
            "/spec/api.yaml" => MockHttpServer::reply(stream, "200 OK", &document),
            "/spec/the%20parts/add.yaml" => MockHttpServer::reply(stream, "200 OK", operation),
            _ => MockHttpServer::reply(stream, &format!("302 Found\r\nLocation: {other_url}/"), ""),
        });

    for spec in ["spec/api.yaml".to_owned(), format!("{}/spec/api.yaml", site.url())] {
        let report = world.run_json(&format!("cyborgy apis add x --force --spec {spec}"));
        assert_eq!(report["operations"], 1);
        assert_eq!(report["skipped"].as_array().unwrap().len(), 3);
        let shown = world.run_json("cyborgy apis show x post_in");
        assert_eq!(shown["inputs"]["properties"], json!({"size": {}}));
    }
    assert!(other_origin.take_requests().is_empty());
}

#[test]
fn the_plainest_operation_comes_first_and_a_missing_role_is_named() {
    let mut paths = Map::new();
    for part in ["members", "hooks", "labels", "issues", "releases", "forks"] {
        let summary = format!("List a project's {part}");
        paths.insert(format!("/projects/{{project}}/{part}"), json!({"get": {"summary": summary}}));
    }
    let list = json!({"summary": "Get all that the user can see, in the order of their creation"});
    paths.insert("/projects".to_owned(), json!({"get": list, "post": {}}));
    let world = World::new();
    register(&world, &json!({"paths": paths}), &start_echo_api(), KEY);
    let best = |query: &str| {
        world.json_column(&format!("cyborgy apis search {query}"), "operation").remove(0)
    };
    assert_eq!(best("list projects"), "get_projects");
    assert_eq!(best("make a new project"), "post_projects");

    world.run_ok("cyborgy roles unassign");
    let found = world.connect_mcp().call("search_apis", json!({"query": "create a project"}));
    assert_eq!(found["operations"][0]["method"], "GET");
    let note = found["note"].as_str().unwrap();
    assert!(
        note.contains("`post_projects`") && note.contains("a role that is granted `x`"),
        "{note}"
    );
    assert_eq!(world.run("cyborgy apis search list projects").stderr, "");
}

#[test]
fn an_operation_is_shown_in_full_or_field_by_field() {
    let object = |fields: Map<String, Value>| json!({"type": "object", "properties": fields});
    let fields =
        |field: Value| (0..60).map(|number| (format!("f{number}"), field.clone())).collect();
    let reference = |name: &str| json!({"$ref": format!("#/{name}")});
    let body = json!({"content": {"application/json": {"schema": reference("order")}}});
    let document = json!({
        "paths": {"/orders": {"post": {"operationId": "addOrder", "requestBody": body}}},
        "order": object(fields(json!({"type": "array", "items": reference("item")}))),
        "item": object(fields(json!({"type": "integer", "description": "A price."}))),
    });
    let world = World::new();
    register(&world, &document, &start_echo_api(), KEY);
    let price = json!({"type": "integer", "description": "A price."});

    let whole = world.run_json("cyborgy apis show x addOrder");
    assert_eq!(
        whole["inputs"]["properties"]["body"]["properties"]["f9"]["items"]["properties"]["f59"],
        price
    );
    assert_eq!(whole["is_cut"], Value::Null);

    let mut mcp = world.connect_mcp();
    let mut show = |field: &str| {
        let arguments = json!({"api": "x", "operation": "addOrder", "field": field});
        mcp.try_call("search_apis", arguments).map(|mut found| found["operations"][0].take())
    };
    let top = show("").unwrap();
    assert!(top.to_string().len() <= 32 << 10);
    assert_eq!(top["inputs"]["properties"]["body"]["properties"]["f9"]["items"]["cut"], true);
    assert_eq!(show("body.f9").unwrap()["inputs"]["items"]["properties"]["f59"], price);
    assert_eq!(show("body.f9[0].f59").unwrap()["inputs"], price);
    assert!(show("body.nothing").unwrap_err().contains("no field `body.nothing`"));
    world.run("cyborgy apis show x addorders").assert_failure(1, "did you mean `addOrder`?");
    world
        .run(r#"cyborgy apis call x addOrder '{"body": {"f9": [{"f59": "a"}]}}'"#)
        .assert_failure(1, "`body.f9[0].f59` has to be of type integer");
}

#[test]
fn an_input_cannot_turn_one_operation_into_another() {
    let paths = json!({
        "/users": {"get": {}},
        "/users/{id}": {"get": {"operationId": "getUser"}},
        "/users/export": {"get": {"operationId": "exportUsers"}},
        "/users/{id}/keys": {"get": {}},
        "/users/me": {"get": {"parameters": [{"name": "s", "in": "cookie", "required": true}]}},
        "/users/invite": {"post": {}},
        "/files/{path}": {"get": {"operationId": "getFile"}},
    });
    let api = start_echo_api();
    let world = World::new();
    register(&world, &json!({"paths": paths}), &api, KEY);
    let get_user =
        |id: &str| world.run(&format!(r#"cyborgy apis call x getUser '{{"id": "{id}"}}'"#));
    get_user("export").assert_failure(1, "belongs to `exportUsers`");
    for id in ["Export", "export/", "7/keys", "", "me"] {
        get_user(id).assert_failure(1, "belongs to");
    }
    assert!(api.take_requests().is_empty());
    get_user("invite").assert_success();
    assert!(
        world.run_ok(r#"cyborgy apis call x getFile '{"path": ""}'"#).starts_with("GET /files/ ")
    );
}

#[test]
fn a_file_is_uploaded_only_from_the_work_tree_or_the_temporary_folder() {
    let body = |media_type: &str| json!({"requestBody": {"content": {media_type: {}}}});
    let paths =
        json!({"/a": {"post": body("multipart/form-data"), "put": body("application/zip")}});
    let api = start_echo_api();
    let mut world = World::new();
    world.set_env("TMPDIR", world.path("app"));
    register(&world, &json!({"paths": paths}), &api, KEY);
    world.write("app/my report.csv", "THE_CONTENT");
    world.symlink("app/link", world.write("home/.ssh/key", "PRIVATE"));
    let mut mcp = world.connect_mcp();
    let mut call = |operation: &str, body: Value| {
        mcp.try_call(
            "call_api",
            json!({"api": "x", "operation": operation, "inputs": {"body": body}}),
        )
    };

    call("post_a", json!({"doc": {"$file": "my report.csv"}, "tags": ["a", "b"]})).unwrap();
    let form = api.take_requests().remove(0);
    assert!(
        form.contains(
            "filename=\"my report.csv\"\r\nContent-Type: text/csv\r\n\r\nTHE_CONTENT\r\n"
        )
    );
    assert_eq!(form.matches("name=\"tags\"").count(), 2);
    world.run_ok(r#"cyborgy apis call x put_a '{"body": {"$file": "my report.csv"}}'"#);
    let upload = api.take_requests().remove(0);
    assert!(
        upload.contains("content-type: application/zip") && upload.ends_with("\r\nTHE_CONTENT")
    );

    let misplaced = json!({"api": "x", "operation": "put_a", "body": "text"});
    assert!(
        world
            .connect_mcp()
            .try_call("call_api", misplaced)
            .unwrap_err()
            .contains("inside `inputs`")
    );
    for path in ["link", "../home/.ssh/key"] {
        assert!(
            call("put_a", json!({"$file": path})).unwrap_err().contains("outside the work tree")
        );
    }
    assert!(api.take_requests().is_empty());
}
