//! Serves the page on which users search and call extension APIs and see the latest calls, and on
//! which owners add and remove APIs.
//!
//! An extension API is an HTTP API that is registered from its OpenAPI document. In this file, an
//! operation is one of the endpoints of such an API.

use axum::extract::{FromRequest, Query, Request, State};
use axum::response::IntoResponse;
use maud::{Markup, html};
use serde::Deserialize;

use super::components::{
    Tone, badge, empty_state, heading, relative_time, render_inline_code, search_box,
    select_option, text_area,
};
use super::extractors::{BrowserUser, VerifiedForm, ok_if_gone, redirect};
use super::layout::NavSection;
use super::paging::{self, Page};
use super::{PageResult, api_registration};
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::name::Name;
use crate::model::text;
use crate::ops::apis::{
    Api, ApiCallRecord, ApiResponse, CallApi, ListApiCalls, ListApis, OperationDetails, RemoveApi,
    SearchApis,
};
use crate::ops::roles::ListRoles;
use crate::server::AppState;

/// The maximum number of search results that the page shows.
const MAX_ROWS: u32 = 20;

/// The query string of the page.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ApisQuery {
    /// The text to search the operations for.
    q: String,
    /// The role with which to search and call operations, or an empty string for no role.
    role: String,
    /// The page of the log of calls.
    page: u32,
}

impl ApisQuery {
    fn parse_role(&self) -> Result<Option<Name>> {
        if self.role.is_empty() {
            return Ok(None);
        }
        Ok(Some(self.role.parse()?))
    }
}

/// Shows the search results, the registered APIs and the latest calls.
pub async fn list(user: BrowserUser, Query(query): Query<ApisQuery>) -> PageResult<Markup> {
    apis_page(&user, &query, html! {}).await
}

/// Adds an API. Only an owner can make the server fetch a document, or read so large a body.
pub async fn add(State(app): AppState, user: BrowserUser, request: Request) -> PageResult {
    user.require_access(AccessLevel::Owner)?;
    let form = match VerifiedForm::from_request(request, &app).await {
        Ok(form) => form,
        Err(response) => return Ok(response),
    };
    let card = api_registration::add(&form).await?;
    Ok(apis_page(&user, &ApisQuery::default(), card).await?.into_response())
}

/// Removes an API, or calls one of its operations, depending on the form's `do` field.
pub async fn submit(Query(query): Query<ApisQuery>, form: VerifiedForm) -> PageResult {
    let api_name: Name = form.text("name").trim().parse()?;
    let result_card = match form.text("do").as_str() {
        "call" => call_operation(api_name, &query, &form).await?,
        "remove" => {
            ok_if_gone(form.user.call(RemoveApi { name: api_name }).await)?;
            return redirect("/apis");
        }
        _ => return Err(form.unknown_action()),
    };
    let page = apis_page(&form.user, &query, result_card).await?;
    Ok(page.into_response())
}

/// Calls the operation that the form names. Returns a card that shows the API's response.
async fn call_operation(api: Name, query: &ApisQuery, form: &VerifiedForm) -> Result<Markup> {
    let inputs_json = form.non_empty("inputs").unwrap_or("{}".to_owned());
    let inputs = serde_json::from_str(&inputs_json).map_err(|error| {
        Error::invalid(format!("the inputs are not a JSON object: {error}")).with_source(error)
    })?;
    let operation = form.text("operation");
    let role = query.parse_role()?;
    let call = CallApi {
        is_unapproved: false,
        api,
        operation: operation.clone(),
        inputs,
        files: Default::default(),
    };
    let response = form.user.call_with_role(role, call).await?;
    Ok(response_card(&operation, &response))
}

/// Renders the whole page. `result_card` shows the result of a submitted form, and may be empty.
async fn apis_page(
    user: &BrowserUser,
    query: &ApisQuery,
    result_card: Markup,
) -> PageResult<Markup> {
    let apis = user.call(ListApis).await?;
    let roles = user.call(ListRoles).await?;
    let search = SearchApis { query: query.q.clone(), api: None, limit: MAX_ROWS };
    let search_results = user.call_with_role(query.parse_role()?, search).await?;
    let list_calls =
        ListApiCalls { limit: paging::READ_LIMIT, skip: paging::items_before(query.page) };
    let calls = Page::new(user.call(list_calls).await?, query.page);

    let description = "The team's HTTP APIs, which agents call without being given their keys.";
    let content = html! {
        (heading("APIs", description, html! {}))
        div.stack {
            (result_card)
            @if !apis.is_empty() {
                form.search role="search" action="/apis" {
                    select name="role" aria-label="Act as" data-submit {
                        (select_option("", "With no role: reading only", &query.role))
                        @for role in &roles {
                            @let label = format!("As {}", role.name);
                            (select_option(role.name.as_str(), &label, &query.role))
                        }
                    }
                    (search_box("Search the operations", &query.q))
                }
            }
            @if let Some(note) = &search_results.note {
                p.muted role="status" { (render_inline_code(note)) }
            }
            @if !search_results.operations.is_empty() {
                ul.rows {
                    @for operation in &search_results.operations { (operation_row(user, operation)) }
                }
            } @else if !query.q.trim().is_empty() {
                (empty_state(
                    "Nothing matches",
                    "Only what the chosen role may call is searched.",
                    &[],
                ))
            }
            @if user.principal.is_owner { (api_registration::render_form(user)) }
            @if apis.is_empty() {
                (no_apis_notice(user))
            } @else {
                section {
                    h2 { "Registered" }
                    ul.rows {
                        @for api in &apis { (api_row(user, api)) }
                    }
                }
            }
            @if !calls.items.is_empty() {
                section {
                    h2 { "Latest calls" }
                    ul.rows {
                        @for call in &calls.items { (call_row(call)) }
                    }
                }
                (calls.links("/apis", &[]))
            }
        }
    };
    Ok(user.render_page(NavSection::Apis, "APIs", content))
}

fn no_apis_notice(user: &BrowserUser) -> Markup {
    let add_command = user.cli_command("apis add NAME --spec openapi.yaml --secret-stdin");
    let example = format!("printenv API_KEY | {add_command}");
    empty_state("No APIs yet", "An owner adds one from its OpenAPI document:", &[example])
}

/// Renders one search result, with a form for calling the operation.
fn operation_row(user: &BrowserUser, search_result: &OperationDetails) -> Markup {
    let OperationDetails { api, operation, method, path, summary, inputs, .. } = search_result;
    html! {
        li.note {
            p.title { (operation) " " span.muted { (api) } }
            p { code { (method) " " (path) } }
            p.muted { (summary) }
            div.tools {
                details {
                    summary { "Call it" }
                    form.stack method="post" {
                        (user.csrf_field())
                        input type="hidden" name="name" value=(api);
                        input type="hidden" name="operation" value=(operation);
                        pre { (format!("{inputs:#}")) }
                        label { "Inputs, as a JSON object" (text_area("inputs", 3, "{}")) }
                        div.buttons { button name="do" value="call" { "Call" } }
                    }
                }
            }
        }
    }
}

/// Renders one registered API. An owner also gets a button that removes it.
fn api_row(user: &BrowserUser, api: &Api) -> Markup {
    html! {
        li {
            div.grow {
                p.title { a href={ "/apis/" (api.name) } { (api.name) } " " span.muted { bdi { (api.title) } } }
                p.muted {
                    (text::plural(api.operations, "operation")) " at " (api.base_url) " · "
                    @if api.roles.is_empty() {
                        "granted to no role"
                    } @else {
                        "granted to " (api.roles.join(", "))
                    }
                }
            }
            @if user.principal.is_owner {
                (user.action_form(
                    "/apis",
                    &[("do", "remove"), ("name", &api.name)],
                    "Remove it, with its credential and its grants?",
                    html! { button.quiet aria-label={ "Remove " (api.name) } { "Remove" } },
                ))
            }
        }
    }
}

/// Renders one entry of the log of calls.
fn call_row(call: &ApiCallRecord) -> Markup {
    html! {
        li {
            div.grow {
                p.title { (call.operation) " " span.muted { (call.api) } }
                p.muted {
                    (call.user)
                    @if let Some(agent) = &call.agent { " with " bdi { (agent) } }
                    @if let Some(role) = &call.role { " as " (role) }
                }
            }
            div.end {
                (result_badge(&call.result))
                span.muted { (relative_time(call.called_at)) }
            }
        }
    }
}

fn response_card(operation: &str, response: &ApiResponse) -> Markup {
    html! {
        section.card.stack role="status" {
            h2.title { (operation) " " (result_badge(&response.status.to_string())) }
            pre { (response.text()) }
            @for note in &response.left_out { p.muted { (render_inline_code(note)) } }
            @for (name, value) in &response.headers { p.muted { (name) ": " (value) } }
            @if let Some(location) = &response.location { p.muted { "location: " (location) } }
        }
    }
}

/// Renders the result of a call, which is an HTTP status or a word such as `refused`. Only a 2xx
/// status is shown as a success.
fn result_badge(result: &str) -> Markup {
    let tone = if result.starts_with('2') { Tone::Good } else { Tone::Bad };
    badge(tone, result)
}
