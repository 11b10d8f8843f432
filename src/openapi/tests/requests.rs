//! Tests the requests that are built for the operations of small documents.

use percent_encoding::percent_decode_str;
use proptest::prelude::*;

use super::*;

/// A document with one operation that can be called, and two that have to be skipped.
const PETS_DOCUMENT: &str = "
openapi: 3.1.0
servers: [{url: 'https://api.example/{version}', variables: {version: {default: v1}}}]
paths:
  /pets/{id}/{a}{b}:
    parameters: [{name: id, in: path}, {name: X-Trace, in: header}, {name: Host, in: header}]
    put:
      parameters:
        - {name: id, in: query, schema: {type: array}}
        - {name: filter, in: query, style: deepObject}
        - {name: country, in: query, schema: {enum: [no, se]}}
      requestBody: {content: {application/xml: {}, application/json: {schema: {$ref: \
                            '#/components/schemas/Pet'}}}}
      responses: {200: {description: ok}}
    post: {parameters: [{name: Cookie, in: header, required: true}]}
    get: {parameters: [{$ref: 'other.yaml#/p'}]}
components:
  schemas:
    Pet:
      type: object
      required: [id, name]
      properties: {id: {readOnly: true}, name: {type: string, nullable: true}, parent: {$ref: \
                            '#/components/schemas/Pet'}}
";

/// Builds a request for the one callable operation in [`PETS_DOCUMENT`].
fn build_put_request(inputs: Value) -> Result<ApiRequest> {
    let spec = parse(PETS_DOCUMENT)?;
    assert_eq!(spec.skipped.len(), 2);
    build(&spec, "put_pets_by_id_by_a_by_b", inputs)
}

fn url_of(request: &ApiRequest) -> Url {
    request.url(&Url::parse("https://api.example/v1/").unwrap())
}

/// Returns the media type and the text of a body that is not a form.
fn bytes_of(request: ApiRequest) -> (String, String) {
    let Some(RequestBody::Bytes { media_type, bytes }) = request.body else { unreachable!() };
    (media_type, String::from_utf8(bytes).unwrap())
}

#[test]
fn inputs_are_validated_and_written_to_their_locations() -> Result<()> {
    let build_with = |overrides: Value| {
        // The path's `id` has the key `id_4`, because the query parameter took the key `id`.
        let mut inputs = json!({"id_4": "a/b c", "a": 1, "b": 2});
        for (key, value) in overrides.as_object().unwrap() {
            inputs[key] = value.clone();
        }
        build_put_request(inputs)
    };
    let request = build_with(json!({
        "id": [1, "&"],
        "filter": {"x": 1},
        "country": "no",
        "X-Trace": "t",
        "body": {"name": null, "parent": {"name": "a"}},
    }))?;
    assert_eq!(
        url_of(&request).as_str(),
        "https://api.example/v1/pets/a%2Fb%20c/12?id=1&id=%26&filter%5Bx%5D=1&country=no"
    );
    assert_eq!(request.headers.len(), 1);
    assert_eq!(bytes_of(request).1, r#"{"name":null,"parent":{"name":"a"}}"#);

    for (overrides, cause) in [
        (json!({"Host": "x"}), "no input `Host`"),
        (json!({"X-Trace": "a\r\nHost: x"}), "one line"),
        (json!({"a": null}), "`a` is missing"),
        (json!({"body": {}}), "`body.name` is missing"),
        (json!({"body": {"name": "", "parent": 1}}), "`body.parent` has to be of type object"),
        (json!({"country": "dk"}), "one of"),
    ] {
        let result = build_with(overrides);
        assert!(result.is_err_and(|error| error.message.contains(cause)), "{cause}");
    }
    Ok(())
}

/// A document with the irregularities that occur in real ones.
const QUIRKY_DOCUMENT: &str = "
openapi: 3.1.0
servers: [{url: 'https://api.example/v1'}]
x-odd: {sha: 553e7981, card: 89014103211118510720, most: .inf, null: ~}
paths:
  /form:
    post:
      requestBody:
        content: {application/x-www-form-urlencoded: {encoding: {expand: {style: deepObject}}}}
  /lines: {post: {requestBody: {content: {application/x-ndjson: {}}}}}
  /find/{url}:
    post:
      parameters:
        - {name: f, in: query, schema: {allOf: [{properties: {page: {enum: [01, 1.10]}}}]}}
        - {name: Connection-Id, in: header, required: true}
  /pets:
    post:
      requestBody:
        content:
          application/json:
            schema:
              required: [id, born, name]
              properties:
                id: {$ref: '#/text', readOnly: true}
                born: {allOf: [{$ref: '#/given'}]}
                name: {$ref: '#/text', nullable: true}
text: {type: string}
given: {readOnly: true}
";

#[test]
fn requests_are_built_correctly_from_a_quirky_document() -> Result<()> {
    let spec = parse(QUIRKY_DOCUMENT)?;
    let form_inputs = json!({
        "body": {"expand": ["a"], "ids": [1, 2], "items": [{"n": 1}], "note": null},
    });
    let Some(RequestBody::Form(pairs)) = build(&spec, "post_form", form_inputs)?.body else {
        unreachable!()
    };
    let pairs: Vec<_> = pairs.iter().map(|(name, value)| format!("{name}={value}")).collect();
    assert_eq!(pairs.join("&"), "expand[0]=a&ids=1&ids=2&items[0][n]=1&note=");
    let override_method = build(&spec, "post_form", json!({"body": {"_method": "DELETE"}}));
    assert!(override_method.is_err_and(|error| error.message.contains("another operation")));

    assert_eq!(bytes_of(build(&spec, "post_lines", json!({"body": "{}\n"}))?).1, "{}\n");

    for page in ["01", "1.10"] {
        let inputs = json!({"url": "a://b", "f": {"page": page}, "Connection-Id": 1});
        assert_eq!(
            url_of(&build(&spec, "post_find_by_url", inputs)?).as_str(),
            format!("https://api.example/v1/find/a%3A%2F%2Fb?page={page}")
        );
    }

    // The read-only `id` and `born` are not required, and `name` may be null.
    build(&spec, "post_pets", json!({"body": {"name": null}}))?;
    Ok(())
}

const BODIES_DOCUMENT: &str = "
openapi: 3.0.3
servers: [{url: 'https://api.example/v1'}]
paths:
  /things/{path}:
    get:
      parameters:
        - {name: page, in: query, schema: {type: integer}}
        - {name: Accept, in: header, required: true, schema: {default: application/x.v2+json}}
    delete: {}
    patch:
      requestBody:
        content:
          application/json-patch+json: {schema: &object {type: object, required: [b], properties: {a: {type: integer}, b: {}}}}
          application/merge-patch+json: {schema: *object}
          application/strategic-merge-patch+json: {schema: *object}
    post:
      requestBody:
        content:
          application/json-patch+json: {}
          application/json: {}
          multipart/form-data: {schema: {properties: {photo: {type: string, format: binary}}}}
    put: {requestBody: {content: {image/*: {}}}}
";

#[test]
fn the_media_type_follows_the_shape_of_the_body() -> Result<()> {
    let spec = parse(BODIES_DOCUMENT)?;
    let plain_merge = "application/merge-patch+json";
    let changes = json!([{"op": "remove", "path": "/a"}]);
    for (method, mut inputs, media_type) in [
        ("patch", json!({"body": {"a": null}}), "application/strategic-merge-patch+json"),
        ("patch", json!({"body": changes}), "application/json-patch+json"),
        ("patch", json!({"body": {}, "content_type": plain_merge}), plain_merge),
        ("patch", json!({"body": changes.to_string()}), "application/json-patch+json"),
        ("post", json!({"body": [1]}), "application/json"),
        ("put", json!({"body": {"$file": "a/b.png"}}), "image/png"),
    ] {
        inputs["path"] = "x".into();
        let request = build(&spec, &format!("{method}_things_by_path"), inputs)?;
        assert_eq!(bytes_of(request).0, media_type);
    }

    let inputs = json!({"path": "x", "body": {"photo": {"$file": "a/b.png"}, "size": 2}});
    let only_name = build(
        &spec,
        "post_things_by_path",
        json!({"path": "x", "content_type": "multipart/form-data", "body": {"photo": "b.png"}}),
    );
    assert!(only_name.is_err_and(|error| error.message.contains(r#"{"$file":"b.png"}"#)));
    let photo = FormPart {
        name: "photo".to_owned(),
        file_name: Some("b.png".to_owned()),
        media_type: Some("image/png".to_owned()),
        bytes: b"FILE".to_vec(),
    };
    let parts = vec![FormPart::text("size".to_owned(), "2".to_owned()), photo];
    assert_eq!(
        build(&spec, "post_things_by_path", inputs)?.body,
        Some(RequestBody::Multipart(parts))
    );
    Ok(())
}

#[test]
fn a_version_is_filled_in_and_only_reading_can_leave_the_last_part_empty() -> Result<()> {
    let spec = parse(BODIES_DOCUMENT)?;
    let request = build(&spec, "get_things_by_path", json!({"path": "", "page": 2.0}))?;
    assert_eq!(url_of(&request).as_str(), "https://api.example/v1/things/?page=2");
    assert_eq!(request.headers, [("Accept".to_owned(), "application/x.v2+json".to_owned())]);
    assert!(build(&spec, "delete_things_by_path", json!({"path": ""})).is_err());
    assert!(build(&spec, "get_things_by_path", json!({"path": "x", "page": "two"})).is_err());
    Ok(())
}

proptest! {
    #![proptest_config(crate::model::proptest_config())]

    #[test]
    fn no_input_leaves_the_path(
        values in prop::array::uniform3(r"(\.|\.\.|/|\\|%2e|%2F|\?|#|@|;|\{a\}|\t|x){0,4}"),
    ) {
        let inputs = json!({"id_4": values[0], "a": values[1], "b": values[2]});
        if let Ok(request) = build_put_request(inputs) {
            let url = url_of(&request);
            prop_assert!(url.as_str().starts_with("https://api.example/v1/pets/"));
            prop_assert!(url.query().is_none());
            prop_assert!(url.fragment().is_none());
            prop_assert_eq!(url.path().matches('/').count(), 4);
            let decoded_path = percent_decode_str(url.path()).decode_utf8_lossy();
            prop_assert!(!decoded_path.split(['/', '\\']).any(|segment| segment == ".."));
        }
    }
}
