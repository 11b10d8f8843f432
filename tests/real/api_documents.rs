//! Tests extension APIs on real vendors' OpenAPI documents.
//!
//! `scripts/test` installs GitHub's. The ignored test takes a folder of others.

use std::collections::BTreeMap;
use std::fs;
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use rig::{RunExt, World};
use serde_json::{Value, json};

use crate::api_inputs::{InputGenerator, UPLOADED_FILE};

const SEED: u64 = 24;
const MIN_CALLABLE_SHARE: f64 = 0.99;
const MIN_ACCEPTED_SHARE: f64 = 0.99;
const MIN_FIRST_SHARE: f64 = 0.85;
const VALIDATOR_START_SECONDS: u32 = 120;

/// A number of successes, and a line about each failure.
#[derive(Default)]
struct Tally {
    success_count: usize,
    failures: Vec<String>,
}

impl Tally {
    fn add(&mut self, result: Result<(), String>) {
        match result {
            Ok(()) => self.success_count += 1,
            Err(failure) => self.failures.push(failure),
        }
    }

    /// Prints the failures, and returns the share of the successes.
    #[allow(clippy::print_stdout, reason = "the figures are read with `--nocapture`")]
    fn report(&self, title: &str) -> f64 {
        let total = self.success_count + self.failures.len();
        println!("{title}: {} of {total}", self.success_count);
        for failure in &self.failures {
            println!("  {failure}");
        }
        self.success_count as f64 / total as f64
    }
}

#[test]
fn githubs_operations_are_found_and_their_requests_are_valid() {
    check_documents(&[validator_dir().join("github.json")]);
}

#[test]
#[ignore = "needs a folder of documents in CYBORGY_TEST_API_DOCUMENTS"]
fn other_vendors_operations_are_found_and_their_requests_are_valid() {
    let folder = std::env::var_os("CYBORGY_TEST_API_DOCUMENTS").unwrap();
    let mut paths: Vec<_> =
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    check_documents(&paths);
}

fn validator_dir() -> PathBuf {
    std::env::var_os("CYBORGY_TEST_VALIDATOR").unwrap().into()
}

fn check_documents(paths: &[PathBuf]) {
    let mut callable = Tally::default();
    let mut accepted = Tally::default();
    let mut first_by_set = BTreeMap::new();
    for path in paths {
        let mut world = World::with_local_store();
        world.append_to_path(std::env::var_os("CYBORGY_TEST_PATH").unwrap());
        world.write(&format!("app/{UPLOADED_FILE}"), "Some text.");
        let name = path.file_stem().unwrap().to_str().unwrap();
        let validator = Validator::start(&world, path);

        let mut add = world.command_line(&format!(
            "cyborgy apis add {name} --json --secret-stdin --base-url {} --spec",
            validator.url
        ));
        let output = add.arg(path).run_with_input(b"a-user:a-dummy-password").assert_success();
        let report: Value = serde_json::from_str(&output.stdout).unwrap();
        callable.success_count += report["operations"].as_u64().unwrap() as usize;
        callable
            .failures
            .extend(report["skipped"].as_array().unwrap().iter().map(Value::to_string));
        world.run_ok(&format!("cyborgy roles create caller --api {name}"));
        world.run_ok("cyborgy roles assign caller");

        run_queries(&world, name, &mut first_by_set);
        call_every_operation(&world, name, &mut accepted);
    }

    let callable_share = callable.report("Operations that can be called");
    let accepted_share = accepted.report("Requests that the validator accepts");
    let report_set = |(set, tally): (&&str, &Tally)| tally.report(&format!("Queries of `{set}`"));
    let first_shares: Vec<_> = first_by_set.iter().map(report_set).collect();
    assert!(callable_share >= MIN_CALLABLE_SHARE);
    assert!(accepted_share >= MIN_ACCEPTED_SHARE);
    assert!(first_shares.iter().all(|share| *share >= MIN_FIRST_SHARE));
}

/// Counts, for each set of queries, how often the expected operation of `api` comes first.
fn run_queries(world: &World, api: &str, first_by_set: &mut BTreeMap<&str, Tally>) {
    let mut mcp = world.connect_mcp();
    for line in include_str!("api_queries.txt").lines().filter(|line| !line.starts_with('#')) {
        let [set, document, query, expected] =
            Vec::from_iter(line.split(" | ")).try_into().unwrap();
        if document != api {
            continue;
        }
        let best = mcp.call("search_apis", json!({"query": query}))["operations"][0].take();
        let [method, path] = ["method", "path"].map(|key| best[key].as_str().unwrap_or_default());
        let is_expected = format!("{method} {path}") == expected;
        let result = if is_expected { Ok(()) } else { Err(format!("{query}: {method} {path}")) };
        first_by_set.entry(set).or_default().add(result);
    }
}

fn call_every_operation(world: &World, api: &str, accepted: &mut Tally) {
    let mut mcp = world.connect_mcp();
    let mut rng = Rng::with_seed(SEED);
    let listing = world.run_json(&format!("cyborgy apis show {api}"));
    for summary in listing["operation_list"].as_array().unwrap() {
        let operation = summary["id"].as_str().unwrap();
        let inputs = InputGenerator { mcp: &mut mcp, api, operation, rng: &mut rng }.generate();
        let call = json!({"api": api, "operation": operation, "inputs": inputs});
        let result = mcp.try_call("call_api", call).and_then(|answer| {
            let body = &answer["body"];
            let cause = body["validation"].get(0).unwrap_or(&body["title"]);
            if answer["status"] == 200 {
                Ok(())
            } else {
                Err(format!("{} {cause}", answer["status"]))
            }
        });
        accepted.add(result.map_err(|cause| format!("{api} {operation}: {cause}")));
    }
}

/// A Prism server, which answers 200 only to a request that its document allows, with a credential.
struct Validator {
    process: Child,
    url: String,
}

impl Validator {
    fn start(world: &World, document_path: &Path) -> Self {
        let copy_path = world.write("validator.json", without_responses(document_path).to_string());
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut command = world.command(validator_dir().join("node_modules/.bin/prism"));
        command.args(["mock", "--multiprocess=false", "--port", &port.to_string()]).arg(copy_path);
        let mut process = command.stdout(Stdio::null()).spawn().unwrap();
        for _ in 0..VALIDATOR_START_SECONDS {
            if TcpStream::connect(("127.0.0.1", port)).is_ok() {
                break;
            }
            assert_eq!(process.try_wait().unwrap(), None, "Prism has exited");
            thread::sleep(Duration::from_secs(1));
        }
        Self { process, url: format!("http://127.0.0.1:{port}") }
    }
}

impl Drop for Validator {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Returns a document in which every operation answers with an empty 200. Prism would otherwise
/// spend minutes on making up answers, and hide its verdict behind the document's own errors.
fn without_responses(path: &Path) -> Value {
    let text = fs::read_to_string(path).unwrap();
    let mut document: Value = if path.extension().unwrap() == "json" {
        serde_json::from_str(&text).unwrap()
    } else {
        let options = serde_saphyr::options! { strict_booleans: true, budget: None };
        serde_saphyr::from_str_with_options(&text, options).unwrap()
    };
    for path_item in document["paths"].as_object_mut().unwrap().values_mut() {
        for operation in path_item.as_object_mut().unwrap().values_mut() {
            if let Some(responses) = operation.get_mut("responses") {
                *responses = json!({"200": {"description": "Accepted"}});
            }
            let form = "/requestBody/content/application~1x-www-form-urlencoded/schema";
            if let Some(schema) = operation.pointer_mut(form) {
                relax_optional_objects(schema, true);
            }
            let parameters = operation.get_mut("parameters").and_then(Value::as_array_mut);
            for parameter in
                parameters.into_iter().flatten().filter(|one| one["style"] == "deepObject")
            {
                let is_required = parameter["required"] == true;
                relax_optional_objects(&mut parameter["schema"], is_required);
            }
        }
    }
    document.as_object_mut().unwrap().retain(|key, _| !key.starts_with("x-"));
    remove_unused_schemas(&mut document);
    document
}

/// Removes the schemas that only responses used. Prism never finishes resolving some of their cycles.
fn remove_unused_schemas(document: &mut Value) {
    let Some(schemas) = document.pointer_mut("/components/schemas") else { return };
    let mut unused = std::mem::replace(schemas, json!({}));
    let mut pending_texts = vec![document.to_string()];
    while let Some(text) = pending_texts.pop() {
        for reference in text.split("#/components/schemas/").skip(1) {
            let name = reference.split(['"', '/']).next().unwrap();
            if let Some(schema) = unused.as_object_mut().unwrap().remove(name) {
                pending_texts.push(schema.to_string());
                document["components"]["schemas"][name] = schema;
            }
        }
    }
}

/// Removes `required` from the optional objects in a form or a query. Prism makes up an empty object
/// for each one that was not sent, and then misses its fields.
fn relax_optional_objects(schema: &mut Value, is_required: bool) {
    let Some(keywords) = schema.as_object_mut() else { return };
    if !is_required {
        keywords.remove("required");
    }
    let required = keywords.get("required").and_then(Value::as_array).cloned().unwrap_or_default();
    for (name, field) in
        keywords.get_mut("properties").and_then(Value::as_object_mut).into_iter().flatten()
    {
        relax_optional_objects(field, required.contains(&json!(name)));
    }
}
