//! Tests how documents are read.

use super::*;

const SERVERS: &str = "servers: [{url: 'https://api.example/v1'}]";

#[test]
fn the_credential_is_sent_as_the_document_and_its_own_form_say() -> Result<()> {
    let basic = "basic: {type: http, scheme: Basic}";
    let bearer = "bearer: {type: http, scheme: bearer}";
    let header = "key: {type: apiKey, in: header, name: X-Key}";
    let query = "token: {type: apiKey, in: query, name: t}";
    let described = "a: {type: apiKey, in: header, name: authorization, description: Bearer token}";
    let oauth = "oauth: {type: oauth2, flows: {clientCredentials: {tokenUrl: /token}}}";
    for (schemes, security, credential, expected) in [
        (vec![], "[]", "KEY", "bearer"),
        (vec![header], "[]", "KEY", "header:X-Key"),
        (vec![header, query], "[{token: []}]", "KEY", "query:t"),
        (vec![header, query], "[{key: [], token: []}]", "A\r\nB", "header:X-Key+query:t"),
        (vec![header, query], "[]", "A\nB", "header:X-Key+query:t"),
        (vec![basic, bearer], "[{basic: []}, {bearer: []}]", "KEY", "bearer"),
        (vec![basic, bearer], "[{basic: []}, {bearer: []}]", "ana:KEY", "basic"),
        (vec![header, bearer], "[{key: []}]", "Bearer KEY", "bearer"),
        (vec![described], "[]", "KEY", "bearer"),
        (vec![oauth], "[]", "ID:SECRET", "oauth:https://api.example/token"),
        (vec![oauth], "[]", "TOKEN", "bearer"),
    ] {
        let schemes = schemes.join(", ");
        let text = format!(
            "openapi: 3.0.0\n{SERVERS}\nsecurity: {security}\n\
             components: {{securitySchemes: {{{schemes}}}}}\n\
             paths: {{/a: {{get: {{parameters: [{{name: x-key, in: header}}]}}}}}}"
        );
        let options = SpecOptions { credential: Some(credential), ..SpecOptions::default() };
        let spec = parse_with(&text, &[], options)?;
        assert_eq!(spec.auth.to_string(), expected, "{schemes} for {credential}");
        assert_eq!(spec.operations[0].inputs.is_empty(), schemes.contains("X-Key"));
    }
    Ok(())
}

#[test]
fn swagger_2_is_read_and_a_token_that_all_operations_ask_for_is_not_an_input() -> Result<()> {
    let spec = parse(
        "
swagger: '2.0'
host: api.example
basePath: /v1
produces: [application/xml]
securityDefinitions: {login: {type: oauth2, flow: accessCode}}
parameters: {token: {name: token, in: query, required: true, description: For authentication}}
paths:
  /list: {get: {parameters: [$ref: '#/parameters/token', {name: ids, in: query, type: array}]}}
  /pets:
    post:
      parameters:
        - $ref: '#/parameters/token'
        - {name: pet, in: body, required: true, schema: {$ref: '#/definitions/Pet'}}
  /photos:
    post:
      parameters:
        - {name: token, in: formData, required: true, description: For authentication}
        - {name: photo, in: formData, required: true, type: file}
definitions: {Pet: {required: [name], properties: {name: {type: string}}}}
",
    )?;
    assert_eq!(spec.base_url.as_str(), "https://api.example/v1");
    assert_eq!(spec.operations[0].answer_type.as_deref(), Some("application/xml"));
    assert_eq!(spec.operations[0].key_parameters, [KeyPlace::Query("token".to_owned())]);
    assert_eq!(spec.operations[2].key_parameters, [KeyPlace::FormField("token".to_owned())]);
    let list = build(&spec, "get_list", json!({"ids": [1, 2]}))?;
    assert_eq!(list.query, [("ids".to_owned(), "1,2".to_owned())]);
    let no_name = build(&spec, "post_pets", json!({"body": {}}));
    assert!(no_name.is_err_and(|error| error.message.contains("`body.name` is missing")));
    let photo = build(&spec, "post_photos", json!({"body": {"photo": {"$file": "a/b.png"}}}))?;
    assert!(matches!(photo.body, Some(RequestBody::Multipart(_))));
    Ok(())
}

#[test]
fn references_are_relative_to_the_file_that_has_them() -> Result<()> {
    let text = format!(
        "openapi: 3.0.0\n{SERVERS}\nname: {{type: string}}\npaths:\n  \
         /pets: {{post: {{$ref: pets/add.yaml}}, get: {{$ref: gone.yaml}}}}\n  \
         /loop: {{$ref: '#/paths/~1loop'}}"
    );
    let files = [
        (
            "/pets/add.yaml",
            "requestBody: {content: {application/json: {schema: {$ref: 'm.json#/Pet'}}}}",
        ),
        (
            "/pets/m.json",
            r##"{"Pet": {"properties": {"name": {"$ref": "../api.yaml#/name"},
                 "parent": {"$ref": "#/Pet"}, "toy": {"$ref": "#/Toy"}}}}"##,
        ),
    ];
    let spec = parse_with(&text, &files, SpecOptions::default())?;
    let wrong = build(&spec, "post_pets", json!({"body": {"parent": {"name": 1}}}));
    assert!(wrong.is_err_and(|error| error.message.contains("`body.parent.name` has to be")));
    assert_eq!(
        spec.skipped,
        [
            "GET /pets: its `$ref` to `gone.yaml` was not followed: there is no such file",
            "/loop: its `$ref`s lead in a circle",
        ]
    );
    assert_eq!(Vec::from_iter(spec.unread_schemas), ["its `$ref` to `#/Toy` leads nowhere"]);
    Ok(())
}

#[test]
fn a_query_in_the_path_is_fixed_and_another_server_is_reported() -> Result<()> {
    let text = format!(
        "openapi: 3.0.0\n{SERVERS}\npaths:\n  \
         '/a?action=list&q={{q}}': {{get: {{parameters: [{{name: action, in: query}}]}}}}\n  \
         /up: {{servers: [{{url: 'https://up.example'}}], post: {{}}}}"
    );
    let options =
        SpecOptions { base_url: Some("https://api.example/v1/"), ..SpecOptions::default() };
    let spec = parse_with(&text, &[], options)?;
    let url = build(&spec, "get_a", json!({"q": 1}))?.url(&spec.base_url);
    assert_eq!(url.as_str(), "https://api.example/v1/a?action=list&q=1");
    assert!(build(&spec, "get_a", json!({"q": 1, "action": "delete"})).is_err());
    assert!(spec.skipped[0].ends_with("`--base-url https://up.example`"));

    let options = SpecOptions { base_url: Some("https://up.example"), ..SpecOptions::default() };
    let second = parse_with(&text, &[], options)?;
    assert_eq!(second.operations[0].id, "post_up");
    assert_eq!(second.skipped.len(), 1);
    Ok(())
}

#[test]
fn a_parameter_that_is_only_named_like_a_key_stays_an_input() -> Result<()> {
    for name in ["key", "token"] {
        let text = format!(
            "openapi: 3.0.0\n{SERVERS}\npaths: {{/kv: {{get: {{}}, put: {{}}, delete: {{}}, \
             parameters: [{{name: {name}, in: query, required: true}}]}}}}"
        );
        let options = SpecOptions { credential: Some("KEY"), ..SpecOptions::default() };
        let spec = parse_with(&text, &[], options)?;
        assert_eq!(spec.auth, Auth::default());
        assert!(build(&spec, "delete_kv", json!({})).is_err());
    }
    Ok(())
}
