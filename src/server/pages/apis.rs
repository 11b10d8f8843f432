//! Extension APIs: finding and calling operations, the record of calls, and for owners the registry.

use axum::extract::Query;
use axum::response::IntoResponse;
use maud::{Markup, html};
use serde::Deserialize;

use super::PageResult;
use super::components::{
    Tone, badge, empty_state, heading, relative_time, select_option, text_area,
};
use super::extractors::{BrowserUser, VerifiedForm, redirect};
use super::layout::NavSection;
use crate::backend::openapi::ApiRegistration;
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::name::Name;
use crate::model::text;
use crate::ops::apis::{
    Api, ApiCallRecord, ApiResponse, CallApi, ListApiCalls, ListApis, OperationMatch, RemoveApi,
    SearchApis,
};
use crate::ops::roles::ListRoles;

const SHOWN: u32 = 20;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ApisQuery {
    q: String,
    role: String,
}

pub async fn list(visitor: BrowserUser, Query(view): Query<ApisQuery>) -> PageResult<Markup> {
    page(&visitor, &view, html! {}).await
}

pub async fn submit(Query(view): Query<ApisQuery>, form: VerifiedForm) -> PageResult {
    let (visitor, name): (_, Name) = (&form.user, form.text("name").trim().parse()?);
    let news = match &*form.text("do") {
        "add" => add(name, &form).await?,
        "call" => {
            let inputs = serde_json::from_str(&form.non_empty("inputs").unwrap_or("{}".to_owned()));
            let inputs = inputs.map_err(|error| {
                Error::invalid(format!("the inputs are no JSON object: {error}"))
            })?;
            let operation = form.text("operation");
            answer(
                &operation.clone(),
                &visitor
                    .call_with_role(
                        view.role()?,
                        CallApi { is_unapproved: false, api: name, operation, inputs },
                    )
                    .await?,
            )
        }
        "remove" => return visitor.call(RemoveApi { name }).await.map(|()| redirect("/apis"))?,
        _ => return Err(form.unknown_action()),
    };
    Ok(page(visitor, &view, news).await?.into_response())
}

async fn add(name: Name, form: &VerifiedForm) -> Result<Markup> {
    // Before the fetch, or any member could have the server make a request.
    form.user.require_access(AccessLevel::Owner)?;
    let (base_url, header, secret) =
        (form.non_empty("base_url"), form.non_empty("header"), form.non_empty("secret"));
    let registration = ApiRegistration {
        name: name.clone(),
        base_url,
        auth_header: header,
        secret,
        force: false,
        allows_http: false,
    };
    let (add, skipped) = registration.load_url(form.text("spec").trim()).await?;
    let summary =
        format!("{} at {}", text::plural(add.operations.len(), "operation"), add.base_url);
    form.user.call(add).await?;
    Ok(html! {
        section.card.reveal role="status" {
            h2 { "Added " (name) }
            p { (summary) }
            @for cause in &skipped { p.muted { "Left out " (cause) } }
        }
    })
}

async fn page(visitor: &BrowserUser, view: &ApisQuery, news: Markup) -> PageResult<Markup> {
    let (apis, roles) = (visitor.call(ListApis).await?, visitor.call(ListRoles).await?);
    let found = visitor
        .call_with_role(view.role()?, SearchApis { query: view.q.clone(), limit: SHOWN })
        .await?;
    let calls = visitor.call(ListApiCalls { limit: SHOWN }).await?;
    let content = html! {
        (heading(
            "APIs",
            "The team's HTTP APIs, which agents call without being given their keys.",
            html! {},
        ))
        div.stack {
            (news)
            @if !apis.is_empty() {
                form.search role="search" {
                    select name="role" aria-label="Act as" data-submit {
                        (select_option("", "With no role: reading only", &view.role))
                        @for role in &roles {
                            (select_option(role.name.as_str(), &format!("As {}", role.name), &view.role))
                        }
                    }
                    input type="search" name="q" value=(view.q) aria-label="Search the operations" placeholder="Search the operations";
                    button.quiet { "Search" }
                }
            }
            @if !found.is_empty() {
                ul.rows { @for operation in &found { (operation_row(visitor, operation)) } }
            }
            @else if !view.q.trim().is_empty() {
                (empty_state("Nothing matches", "Only what the chosen role may call is searched.", &[]))
            }
            @if visitor.principal.is_owner { (add_form(visitor)) }
            @if apis.is_empty() {
                (empty_state(
                    "No APIs yet",
                    "An owner adds one from its OpenAPI document:",
                    &[
                        format!(
                            "printenv API_KEY | {}",
                            visitor.cli_command("apis add NAME --spec openapi.yaml --secret-stdin"),
                        )
                    ],
                ))
            } @else {
                section {
                    h2 { "Registered" } ul.rows { @for api in &apis { (api_row(visitor, api)) } }
                }
            }
            @if !calls.is_empty() {
                section {
                    h2 { "Latest calls" } ul.rows { @for call in &calls { (call_row(call)) } }
                }
            }
        }
    };
    Ok(visitor.render_page(NavSection::Apis, "APIs", content))
}

fn add_form(visitor: &BrowserUser) -> Markup {
    html! {
        details.card {
            summary { "Add an API" }
            form.stack method="post" {
                (visitor.csrf_field())
                div.pair {
                    label {
                        "Name" input name="name" required autocapitalize="none" autocomplete="off";
                    }
                    label { "Address of its OpenAPI document" input type="url" name="spec" required; }
                    label {
                        "Credential" input type="password" name="secret" autocomplete="new-password" placeholder="None";
                    }
                    label {
                        "Its header" input name="header" placeholder="A bearer token" autocapitalize="none";
                    }
                    label {
                        "Base address" input type="url" name="base_url" placeholder="The document's first server";
                    }
                }
                div.buttons { button name="do" value="add" { "Add" } }
            }
        }
    }
}

fn operation_row(
    visitor: &BrowserUser,
    OperationMatch { api, operation, method, path, summary, inputs }: &OperationMatch,
) -> Markup {
    html! {
        li.note {
            p.title { (operation) " " span.muted { (api) } }
            p { code { (method) " " (path) } }
            p.muted { (summary) }
            div.tools { details {
                summary { "Call it" }
                form.stack method="post" {
                    (visitor.csrf_field())
                    input type="hidden" name="name" value=(api);
                    input type="hidden" name="operation" value=(operation);
                    pre { (format!("{inputs:#}")) }
                    label { "Inputs, as a JSON object" (text_area("inputs", 3, "{}")) }
                    div.buttons { button name="do" value="call" { "Call" } }
                }
            } }
        }
    }
}

fn api_row(visitor: &BrowserUser, api: &Api) -> Markup {
    html! {
        li {
            div.grow {
                p.title { (api.name) " " span.muted { bdi { (api.title) } } }
                p.muted {
                    (text::plural(api.operations, "operation")) " at " (api.base_url) " · "
                    @if api.roles.is_empty() { "granted to no role" } @else {
                        "granted to " (api.roles.join(", "))
                    }
                }
            }
            @if visitor.principal.is_owner {
                (visitor.action_form(
                    "/apis",
                    &[("do", "remove"), ("name", &api.name)],
                    "Remove it, with its credential and its grants?",
                    html! { button.quiet aria-label={ "Remove " (api.name) } { "Remove" } },
                ))
            }
        }
    }
}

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
            div.end { (result(&call.result)) span.muted { (relative_time(call.called_at)) } }
        }
    }
}

fn answer(operation: &str, answer @ ApiResponse { status, is_cut, .. }: &ApiResponse) -> Markup {
    html! {
        section.card.stack role="status" {
            h2.title { (operation) " " (result(&status.to_string())) }
            pre { (answer.text()) }
            @if *is_cut { p.muted { "The answer is longer, and was cut." } }
        }
    }
}

fn result(result: &str) -> Markup {
    badge(if result.starts_with('2') { Tone::Good } else { Tone::Bad }, result)
}

impl ApisQuery {
    fn role(&self) -> Result<Option<Name>> {
        (!self.role.is_empty()).then(|| self.role.parse()).transpose()
    }
}
