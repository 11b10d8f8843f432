//! Expresses a command stage's `on_failure` as a contract with two routes, `passed` and `failed`.
//!
//! The command's result is then routed, handed on and counted towards the exit code exactly as an
//! agent's status is.

use std::collections::BTreeMap;

use serde_json::json;

use crate::pipeline::config::contract::{Artifact, Contract, ContractRoute, STATUS_FIELD};
use crate::pipeline::config::field_names::field_key;
use crate::pipeline::config::status::StatusMeaning;

const PASSED_STATUS: &str = "passed";
const FAILED_STATUS: &str = "failed";
/// The field that hands the failure, with the end of the command's output, to the next stage.
const OUTPUT_FIELD: &str = "Output";

/// Returns the contract of a command that leads to the stage `on_success` or `on_failure`.
pub fn contract(on_success: Option<usize>, on_failure: usize) -> Contract {
    let passed = ContractRoute {
        status: PASSED_STATUS.to_owned(),
        next_stage: on_success,
        description: String::new(),
        injected_fields: Vec::new(),
        ignores_iteration_cap: false,
        meaning: StatusMeaning::Success,
    };
    let failed = ContractRoute {
        status: FAILED_STATUS.to_owned(),
        next_stage: Some(on_failure),
        injected_fields: vec![OUTPUT_FIELD.to_owned()],
        meaning: StatusMeaning::Failure,
        ..passed.clone()
    };
    Contract { routes: vec![passed, failed], fields: BTreeMap::new(), required_tasks: Vec::new() }
}

/// Returns the result of a command under such a contract. `failure` is `None` if it has passed.
pub fn artifact(contract: &Contract, failure: Option<String>) -> Option<Artifact<'_>> {
    let status = if failure.is_some() { FAILED_STATUS } else { PASSED_STATUS };
    let route = contract.routes.iter().find(|route| route.status == status)?;
    let output = failure.unwrap_or_default();
    // JSON is valid YAML, and can hold any output.
    let source = json!({STATUS_FIELD: status, OUTPUT_FIELD: output}).to_string();
    Some(Artifact { route, source, fields: BTreeMap::from([(field_key(OUTPUT_FIELD), output)]) })
}
