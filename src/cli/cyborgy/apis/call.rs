//! Implements `cyborgy apis call` and `log`.

use std::ops::Range;

use serde_json::{Map, Value};

use crate::cli::cyborgy::comma_separated;
use crate::cli::stdin;
use crate::cli::ui::{OutputFormat, Ui};
use crate::client::AppContext;
use crate::client::sendable_file::read_api_files;
use crate::error::{Error, Result};
use crate::model::name::Name;
use crate::model::{limits, text};
use crate::ops::apis::{ApiResponse, CallApi, ListApiCalls};

/// The HTTP status codes for which a call counts as successful.
const SUCCESS_STATUSES: Range<u16> = 200..300;
const UNAUTHORIZED_STATUS: u16 = 401;

/// Calls an operation and prints the response. Fails unless the response has a 2xx status.
pub async fn call(
    api: Name,
    operation: String,
    inputs: Option<String>,
    format: OutputFormat,
    app: &AppContext,
    ui: &Ui,
) -> Result<()> {
    let inputs_json = if inputs.as_deref() == Some("-") {
        stdin::read_text(ui, limits::API_INPUT_BYTES)?
    } else {
        inputs.unwrap_or("{}".to_owned())
    };
    let inputs: Map<String, Value> = serde_json::from_str(&inputs_json).map_err(|error| {
        Error::usage(format!("the inputs are not a JSON object: {error}"))
            .hint("write them as in '{\"id\": 7}'")
    })?;

    let files = read_api_files(&inputs, app)?;

    // An agent that we run without a terminal is not given the key to the stored credentials. If
    // such an agent ran this command, send the call through its runner, which has the key.
    let app = app.through_runner();
    let request = CallApi { api: api.clone(), operation, inputs, files, is_unapproved: false };
    let response = app.call(request).await?;
    ui.show(format, &response, |response| {
        ui.line(response.text())?;
        print_details(response, ui);
        Ok(())
    })?;
    if SUCCESS_STATUSES.contains(&response.status) {
        return Ok(());
    }
    let redirect =
        response.location.map(|target| format!(", redirecting to {target}")).unwrap_or_default();
    let error =
        Error::failed(format!("the API responded with status {}{redirect}", response.status));
    if response.status == UNAUTHORIZED_STATUS {
        return Err(error.hint(format!(
            "`cyborgy apis show {api}` says how the credential is sent, and `cyborgy apis set-key \
             {api}` changes it"
        )));
    }
    Err(error)
}

/// Prints what a response says besides its body.
fn print_details(response: &ApiResponse, ui: &Ui) {
    for (name, value) in &response.headers {
        ui.status(format!("{name}: {value}"));
    }
    for note in &response.left_out {
        ui.warn(format!("the answer is too long: {note}"));
    }
    if let Some(note) = &response.note {
        ui.warn(note);
    }
    if let Some(inputs) = &response.next_inputs {
        let inputs = text::shell_quote(&Value::from(inputs.clone()).to_string());
        ui.status(format!("There is a next page. Its inputs are {inputs}"));
    }
}

/// Prints the most recent API calls, including those that were refused.
pub async fn log(limit: u32, format: OutputFormat, app: &AppContext, ui: &Ui) -> Result<()> {
    let calls = app.call(ListApiCalls { limit, skip: 0 }).await?;
    ui.show(format, &calls, |calls| {
        let rows = calls.iter().map(|call| {
            [
                call.called_at.strftime("%F %T").to_string(),
                call.user.clone(),
                comma_separated(&call.agent),
                comma_separated(&call.role),
                call.result.clone(),
                format!("{} {}", call.api, call.operation),
            ]
        });
        ui.table(["TIME (UTC)", "USER", "AGENT", "ROLE", "RESULT", "CALL"], rows, "No calls yet.")
    })
}
