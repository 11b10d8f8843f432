//! Tests what a caller gets back from an API: its pages, its limits and its long answers.

use rig::{MockHttpServer, World};
use serde_json::{Value, json};

use crate::apis::register;

#[test]
fn a_list_is_paged_with_the_inputs_that_its_answer_gives() {
    let api = MockHttpServer::start(|request, stream| {
        let headers = "200 OK\r\nX-RateLimit-Remaining: 9\r\nSet-Cookie: a=b";
        if request.starts_with("GET /pets?tag=dog&page=2&key=THE_KEY_1 ") {
            return MockHttpServer::reply(stream, headers, "[2]");
        }
        let link = "Link: </pets?tag=dog&page=2&key=THE_KEY_1>; rel=\"next\"";
        MockHttpServer::reply(stream, &format!("{headers}\r\n{link}"), "[1]")
    });
    let parameters = json!([
        {"name": "tag", "in": "query"},
        {"name": "page", "in": "query", "schema": {"type": "integer"}},
    ]);
    let document = json!({
        "components": {"securitySchemes": {"a": {"type": "apiKey", "in": "query", "name": "key"}}},
        "paths": {"/pets": {"get": {"parameters": parameters}}},
    });
    let world = World::new();
    register(&world, &document, &api, "THE_KEY_1");

    assert_output!(world.run(r#"cyborgy apis call x get_pets '{"tag": "dog"}'"#), @r#"
    exit status: 0
    --- stdout
    [
      1
    ]
    --- stderr
    link: </pets?tag=dog&page=2&key=[hidden]>; rel="next"
    x-ratelimit-remaining: 9
    There is a next page. Its inputs are '{"tag":"dog","page":"2"}'
    "#);
    let inputs = json!({"tag": "dog", "page": "2"});
    let call = json!({"api": "x", "operation": "GET /pets", "inputs": inputs});
    assert_eq!(
        world.connect_mcp().call("call_api", call),
        json!({"status": 200, "headers": {"x-ratelimit-remaining": "9"}, "is_cut": false, "body": [2]})
    );
}

#[test]
fn a_long_json_answer_stays_json_and_says_what_it_lacks() {
    let api = MockHttpServer::start(|request, stream| {
        let body = match request.split(' ').nth(1).unwrap() {
            "/list" => json!({"items": vec![json!({"text": "x".repeat(990)}); 500], "cursor": "c"}),
            "/text" => json!({"text": "THE_KEY_1".repeat(20_000)}),
            _ => json!(["x".repeat(17 << 20)]),
        };
        MockHttpServer::reply(stream, "200 OK\r\nContent-Type: application/json", &body.to_string())
    });
    let world = World::new();
    register(
        &world,
        &json!({"paths": {"/{name}": {"get": {"operationId": "get"}}}}),
        &api,
        "THE_KEY_1",
    );
    let get = |name: &str| -> Value {
        let answer = world.run_json(&format!(r#"cyborgy apis call x get '{{"name": "{name}"}}'"#));
        assert_eq!(answer["is_cut"], true);
        assert!(answer["body"].to_string().len() <= 64 << 10);
        answer
    };

    let list = get("list");
    assert_eq!(list["body"]["cursor"], "c");
    assert_eq!(list["body"]["items"].as_array().unwrap().len(), 65);
    assert!(list["left_out"][0].as_str().unwrap().contains("the first 65 of its 500 items"));
    assert_eq!(get("text")["body"]["text"].as_str().unwrap().replace("[hidden]", ""), "");
    assert!(get("huge")["left_out"][0].as_str().unwrap().contains("larger than 16"));
}

#[test]
fn a_long_retry_after_is_passed_on_and_not_retried() {
    let api = MockHttpServer::start(|_, stream| {
        MockHttpServer::reply(stream, "429 Slow down\r\nRetry-After: 60", "")
    });
    let world = World::new();
    register(&world, &json!({"paths": {"/a": {"get": {}}}}), &api, "THE_KEY_1");
    world.run("cyborgy apis call x get_a").assert_failure(1, "retry-after: 60");
    assert_eq!(api.take_requests().len(), 1);
}
