//! Tests whole documents, from their text to the requests of their operations.

mod documents;
mod fuzz;
mod requests;

use serde_json::{Value, json};
use url::Url;

use super::document::ApiSpec;
use super::*;
use crate::error::{Error, Result};

/// Parses a document that can refer to `files`, each of which is a path and its text.
fn parse_with(text: &str, files: &[(&str, &str)], options: SpecOptions<'_>) -> Result<ApiSpec> {
    let mut read_file = |url: &Url| {
        let file = files.iter().find(|(path, _)| *path == url.path());
        file.map(|(_, text)| (*text).to_owned()).ok_or(Error::not_found("there is no such file"))
    };
    parse_spec(text.to_owned(), Url::parse("file:///api.yaml").unwrap(), &mut read_file, options)
}

fn parse(text: &str) -> Result<ApiSpec> {
    parse_with(text, &[], SpecOptions::default())
}

fn definitions_of(spec: &ApiSpec) -> Definitions {
    let mut definitions = Definitions::default();
    for (name, json) in &spec.definitions {
        definitions.insert(name.clone(), json);
    }
    definitions
}

/// Builds the request of the operation `id`. Its inputs can name the file `a/b.png`.
fn build(spec: &ApiSpec, id: &str, inputs: Value) -> Result<ApiRequest> {
    let operation = spec.operations.iter().find(|operation| operation.id == id).unwrap();
    let files = Files::from([("a/b.png".to_owned(), b"FILE".to_vec())]);
    operation.build_request(inputs.as_object().unwrap(), &files, &definitions_of(spec))
}
