//! Extension APIs: finding and calling operations, the record of calls, and for owners the registry.

use axum::extract::Query;
use axum::response::IntoResponse;
use maud::{Markup, html};
use serde::Deserialize;

use super::Page;
use super::layout::Section;
use super::parts::{Tone, badge, editor, empty, heading, option, when};
use super::visitor::{Posted, Visitor, see};
use crate::backend::openapi::Registration;
use crate::error::{Error, Result};
use crate::model::access::Access;
use crate::model::name::Name;
use crate::model::text;
use crate::ops::apis::{
    Answer, Api, Call, CallApi, Found, ListApis, ListCalls, RemoveApi, SearchApis,
};
use crate::ops::roles::ListRoles;

const SHOWN: u32 = 20;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct View {
    q: String,
    role: String,
}

pub async fn list(visitor: Visitor, Query(view): Query<View>) -> Page<Markup> {
    page(&visitor, &view, html! {}).await
}

pub async fn change(Query(view): Query<View>, form: Posted) -> Page {
    let (visitor, name): (_, Name) = (&form.visitor, form.text("name").trim().parse()?);
    let news = match &*form.text("do") {
        "add" => add(name, &form).await?,
        "call" => {
            let inputs = serde_json::from_str(&form.given("inputs").unwrap_or("{}".to_owned()));
            let inputs = inputs.map_err(|error| {
                Error::invalid(format!("the inputs are no JSON object: {error}"))
            })?;
            let operation = form.text("operation");
            answer(
                &operation.clone(),
                &visitor
                    .call_as(
                        view.role()?,
                        CallApi { is_unapproved: false, api: name, operation, inputs },
                    )
                    .await?,
            )
        }
        "remove" => return visitor.call(RemoveApi { name }).await.map(|()| see("/apis"))?,
        _ => return Err(form.unknown_action()),
    };
    Ok(page(visitor, &view, news).await?.into_response())
}

async fn add(name: Name, form: &Posted) -> Result<Markup> {
    // Before the fetch, or any member could have the server make a request.
    form.visitor.require(Access::Owner)?;
    let (base_url, header, secret) =
        (form.given("base_url"), form.given("header"), form.given("secret"));
    let registration = Registration {
        name: name.clone(),
        base_url,
        header,
        secret,
        force: false,
        allows_http: false,
    };
    let (add, skipped) = registration.fetch(form.text("spec").trim()).await?;
    let summary =
        format!("{} at {}", text::plural(add.operations.len(), "operation"), add.base_url);
    form.visitor.call(add).await?;
    Ok(html! {
        section.card.reveal role="status" {
            h2 { "Added " (name) }
            p { (summary) }
            @for cause in &skipped { p.muted { "Left out " (cause) } }
        }
    })
}

async fn page(visitor: &Visitor, view: &View, news: Markup) -> Page<Markup> {
    let (apis, roles) = (visitor.call(ListApis).await?, visitor.call(ListRoles).await?);
    let found =
        visitor.call_as(view.role()?, SearchApis { query: view.q.clone(), limit: SHOWN }).await?;
    let calls = visitor.call(ListCalls { limit: SHOWN }).await?;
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
                        (option("", "With no role: reading only", &view.role))
                        @for role in &roles {
                            (option(role.name.as_str(), &format!("As {}", role.name), &view.role))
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
                (empty("Nothing matches", "Only what the chosen role may call is searched.", &[]))
            }
            @if visitor.principal.is_owner { (add_form(visitor)) }
            @if apis.is_empty() {
                (empty(
                    "No APIs yet",
                    "An owner adds one from its OpenAPI document:",
                    &[
                        format!(
                            "printenv API_KEY | {}",
                            visitor.command("apis add NAME --spec openapi.yaml --secret-stdin"),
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
    Ok(visitor.page(Section::Apis, "APIs", content))
}

fn add_form(visitor: &Visitor) -> Markup {
    html! {
        details.card {
            summary { "Add an API" }
            form.stack method="post" {
                (visitor.proof())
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
    visitor: &Visitor,
    Found { api, operation, method, path, summary, inputs }: &Found,
) -> Markup {
    html! {
        li.note {
            p.title { (operation) " " span.muted { (api) } }
            p { code { (method) " " (path) } }
            p.muted { (summary) }
            div.tools { details {
                summary { "Call it" }
                form.stack method="post" {
                    (visitor.proof())
                    input type="hidden" name="name" value=(api);
                    input type="hidden" name="operation" value=(operation);
                    pre { (format!("{inputs:#}")) }
                    label { "Inputs, as a JSON object" (editor("inputs", 3, "{}")) }
                    div.buttons { button name="do" value="call" { "Call" } }
                }
            } }
        }
    }
}

fn api_row(visitor: &Visitor, api: &Api) -> Markup {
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
                (visitor.action(
                    "/apis",
                    &[("do", "remove"), ("name", &api.name)],
                    "Remove it, with its credential and its grants?",
                    html! { button.quiet aria-label={ "Remove " (api.name) } { "Remove" } },
                ))
            }
        }
    }
}

fn call_row(call: &Call) -> Markup {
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
            div.end { (result(&call.result)) span.muted { (when(call.called_at)) } }
        }
    }
}

fn answer(operation: &str, answer @ Answer { status, is_cut, .. }: &Answer) -> Markup {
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

impl View {
    fn role(&self) -> Result<Option<Name>> {
        (!self.role.is_empty()).then(|| self.role.parse()).transpose()
    }
}
