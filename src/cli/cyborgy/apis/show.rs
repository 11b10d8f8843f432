//! Implements `cyborgy apis list`, `show` and `search`.

use serde_json::json;

use crate::cli::cyborgy::comma_separated;
use crate::cli::ui::{OutputFormat, Ui};
use crate::client::AppContext;
use crate::error::Result;
use crate::model::name::Name;
use crate::model::text;
use crate::ops::apis::{Api, GetApi, GetApiOperation, ListApis, OperationDetails, SearchApis};

/// The length at which the input names of an operation are truncated in search results.
const MAX_INPUT_NAMES_CHARS: usize = 40;
/// The length at which a summary is truncated in a table.
const MAX_SUMMARY_CHARS: usize = 80;
/// The size within which one operation is shown.
const MAX_OPERATION_BYTES: usize = 1 << 20;

pub async fn list(format: OutputFormat, app: &AppContext, ui: &Ui) -> Result<()> {
    let apis = app.call(ListApis).await?;
    ui.show(format, &apis, |apis| {
        let rows = apis.iter().map(|api| {
            [
                api.name.clone(),
                api.operations.to_string(),
                api.allows.label().to_owned(),
                comma_separated(&api.roles),
                credential_column(api),
                api.base_url.clone(),
            ]
        });
        ui.table(
            ["NAME", "OPERATIONS", "YOU MAY", "GRANTED TO", "CREDENTIAL", "ADDRESS"],
            rows,
            "No APIs. Add one with `cyborgy apis add NAME --spec FILE`.",
        )
    })
}

fn credential_column(api: &Api) -> String {
    if api.has_credential { api.auth.clone() } else { "none".to_owned() }
}

/// Shows an API, and lists its operations.
pub async fn show_api(name: Name, format: OutputFormat, app: &AppContext, ui: &Ui) -> Result<()> {
    let (api, operations) = app.call(GetApi { name }).await?;
    let mut report = serde_json::to_value(&api)?;
    report["operation_list"] = json!(operations);
    ui.show(format, &report, |_| {
        let manner = api.parse_auth()?.describe();
        let state = if api.has_credential { "sent" } else { "none yet; it would be sent" };
        ui.fields(&[
            ("Name", api.name.clone()),
            ("Title", api.title.clone()),
            ("Address", api.base_url.clone()),
            ("Credential", format!("{state} {manner}")),
            ("Granted to", comma_separated(&api.roles)),
            ("You may call", api.allows.label().to_owned()),
        ])?;
        ui.line("")?;
        let rows = operations.iter().map(|operation| {
            let summary = text::truncate(&operation.summary, MAX_SUMMARY_CHARS).into_owned();
            [operation.id.clone(), operation.method.clone(), operation.path.clone(), summary]
        });
        let empty_text =
            "Its operations are shown only to a role that is granted it, or with none.";
        ui.table(["OPERATION", "METHOD", "PATH", "SUMMARY"], rows, empty_text)
    })
}

/// Shows one operation, with the schema of its inputs or of one field in them.
pub async fn show_operation(
    api: Name,
    operation: String,
    field: Option<String>,
    format: OutputFormat,
    app: &AppContext,
    ui: &Ui,
) -> Result<()> {
    let get = GetApiOperation { api, operation, field, max_bytes: MAX_OPERATION_BYTES };
    let details = app.call(get).await?;
    ui.show(format, &details, |details| {
        let deprecation = if details.is_deprecated { " (deprecated)" } else { "" };
        ui.line(format!(
            "{}: {} {}{deprecation}",
            details.operation, details.method, details.path
        ))?;
        ui.line(details.description.as_ref().unwrap_or(&details.summary))?;
        ui.line(format!("\n{:#}", details.inputs))
    })?;
    if details.is_cut {
        ui.status("A part that is marked `cut` is shown by `--field`, as in `--field body.items`.");
    }
    if let Some(note) = &details.note {
        ui.status(note);
    }
    Ok(())
}

pub async fn search(
    search: SearchApis,
    format: OutputFormat,
    app: &AppContext,
    ui: &Ui,
) -> Result<()> {
    let found = app.call(search).await?;
    ui.show(format, &found.operations, |operations| {
        ui.table(
            ["API", "OPERATION", "METHOD", "INPUTS", "SUMMARY"],
            operations.iter().map(search_result_row),
            "Nothing that you may call matches. `cyborgy apis list` shows your access.",
        )
    })?;
    if let Some(note) = found.note {
        ui.warn(note);
    }
    Ok(())
}

fn search_result_row(result: &OperationDetails) -> [String; 5] {
    let input_names = match result.inputs["properties"].as_object() {
        Some(properties) => comma_separated(properties.keys()),
        None => String::new(),
    };
    [
        result.api.clone(),
        result.operation.clone(),
        result.method.clone(),
        text::truncate(&input_names, MAX_INPUT_NAMES_CHARS).into_owned(),
        text::truncate(&result.summary, MAX_SUMMARY_CHARS).into_owned(),
    ]
}
