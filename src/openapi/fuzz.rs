//! Feeds the OpenAPI parser and the request builder mutated input.

use proptest::prelude::*;

use super::parse_spec;
use crate::model::fuzz::{json_from_literals, mutated};

const OPENAPI_DOCUMENT: &str = "\
openapi: 3.0.3
servers: [{url: 'https://{h}/v1', variables: {h: {default: a.example}}}]
paths:
  /pets/{id}:
    parameters: [{name: id, in: path}, {name: q, in: query, style: deepObject}]
    put: {requestBody: {content: {application/json: {schema: {$ref: '#/components/schemas/Pet'}}}}}
components:
  schemas:
    Pet: &a {allOf: [{$ref: '#/components/schemas/Pet'}], properties: {id: {enum: [1]}}}
";

/// The samples must be valid, or their mutations would never get past the first check.
#[test]
fn the_unmodified_samples_are_valid() {
    let spec = parse_spec(OPENAPI_DOCUMENT, None, None, "authorization").unwrap();
    assert_eq!(spec.operations[0].inputs.len(), 3);
}

proptest! {
    #![proptest_config(crate::model::proptest_config())]

    #[test]
    fn every_request_goes_to_the_origin_of_its_api(
        source in mutated(&[OPENAPI_DOCUMENT]),
        value in json_from_literals(include_str!("request.rs")),
    ) {
        let Ok(spec) = parse_spec(&source, None, None, "authorization") else {
            return Ok(());
        };
        for operation in &spec.operations {
            let inputs = operation.inputs.iter().map(|input| (input.key.clone(), value.clone()));
            if let Ok(request) = operation.build_request(&spec.base_url, &inputs.collect()) {
                prop_assert_eq!(request.url.origin(), spec.base_url.origin());
            }
        }
    }
}
