//! Feeds the OpenAPI parser, the request builder and the ranking mutated input.

use proptest::prelude::*;

use super::*;
use crate::model::fuzz::{json_from_literals, mutated};

const OPENAPI_DOCUMENT: &str = "\
openapi: 3.0.3
servers: [{url: 'https://{h}/v1', variables: {h: {default: a.example}}}]
security: [{k: []}]
paths:
  /pets/{id}:
    parameters: [{name: id, in: path}, {name: q, in: query, style: deepObject}]
    put: {requestBody: {content: {application/json: {schema: {$ref: '#/components/schemas/Pet'}}}}}
components:
  securitySchemes: {k: {type: apiKey, in: query, name: key}}
  schemas:
    Pet: &a {allOf: [{$ref: '#/components/schemas/Pet'}], properties: {id: {enum: [1]}}}
";

const SWAGGER_DOCUMENT: &str = "\
swagger: 2.0
host: a.example
securityDefinitions: {k: {type: oauth2, flow: application, tokenUrl: /t}}
paths:
  /pets/{id}:
    post:
      summary: Add a pet to a list. Soon
      parameters: [{name: f, in: formData, type: file}, {name: q, in: query, type: array}]
";

/// The samples must be valid, or their mutations would never get past the first check.
#[test]
fn the_unmodified_samples_are_valid() {
    for document in [OPENAPI_DOCUMENT, SWAGGER_DOCUMENT] {
        assert_eq!(parse(document).unwrap().operations[0].inputs.len(), 3);
    }
}

proptest! {
    #![proptest_config(crate::model::proptest_config())]

    #[test]
    fn every_request_goes_to_the_origin_of_its_api(
        source in mutated(&[OPENAPI_DOCUMENT, SWAGGER_DOCUMENT]),
        value in json_from_literals(include_str!("requests.rs")),
    ) {
        let Ok(spec) = parse(&source) else { return Ok(()) };
        for operation in &spec.operations {
            let inputs = operation.inputs.iter().map(|input| (input.key.clone(), value.clone()));
            if let Ok(request) = build(&spec, &operation.id, inputs.collect()) {
                prop_assert_eq!(request.url(&spec.base_url).origin(), spec.base_url.origin());
            }
        }
    }

    #[test]
    fn a_shown_schema_keeps_to_its_size(
        source in mutated(&[OPENAPI_DOCUMENT, SWAGGER_DOCUMENT]),
        max_bytes in 20..600_usize,
    ) {
        let Ok(spec) = parse(&source) else { return Ok(()) };
        let shown = definitions_of(&spec).show(&spec.operations[0].input_schema(), max_bytes);
        let json = shown.schema.to_string();
        prop_assert!(json.len() <= max_bytes);
        prop_assert_eq!(shown.is_cut, json.contains(r#""cut":true"#));
    }

    #[test]
    fn any_query_gives_a_finite_score_or_none(query in mutated(&["refund a pet", "list 字 pets"])) {
        let operation = serde_json::to_value(&parse(SWAGGER_DOCUMENT).unwrap().operations[0]).unwrap();
        let summary: OperationSummary = serde_json::from_value(operation).unwrap();
        prop_assert!(score_operations(&query, &[("a", &summary)])[0].is_none_or(f64::is_finite));
    }
}
