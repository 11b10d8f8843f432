//! The form with which an owner adds an extension API, from an address or from an uploaded document.

use maud::{Markup, html};

use super::extractors::{BrowserUser, VerifiedForm};
use crate::client::openapi::{ApiRegistration, LoadedApi};
use crate::error::{Error, Result};
use crate::model::name::Name;
use crate::model::text;
use crate::openapi::ApiOperation;

/// Registers the API that an owner's form describes. Returns a card that summarises the result.
pub async fn add(form: &VerifiedForm) -> Result<Markup> {
    let name: Name = form.text("name").trim().parse()?;
    let registration = ApiRegistration {
        name: name.clone(),
        base_url: form.non_empty("base_url"),
        auth: form.parsed("auth")?,
        secret: form.non_empty("secret"),
        force: form.is_ticked("force"),
        allows_http: form.is_ticked("allow_http"),
    };
    let LoadedApi { add, skipped, .. } = match (form.non_empty("spec"), form.text("document")) {
        (Some(address), document) if document.is_empty() => registration.load_url(&address).await?,
        (None, document) if !document.is_empty() => registration.load_text(document).await?,
        _ => {
            return Err(Error::usage("an API needs one OpenAPI document")
                .hint("give either its address, or a file that is not empty"));
        }
    };
    let operation_count = text::plural(ApiOperation::count_callable(&add.operations), "operation");
    let summary = format!(
        "{operation_count} at {}. A credential is sent {}.",
        add.base_url,
        add.auth.describe()
    );
    form.user.call(add).await?;
    Ok(html! {
        section.card.reveal role="status" {
            h2 { "Added " (name) }
            p { (summary) }
            @for reason in &skipped {
                p.muted { "Left out " (reason) }
            }
        }
    })
}

pub fn render_form(user: &BrowserUser) -> Markup {
    html! {
        details.card {
            summary { "Add an API" }
            form.stack method="post" action="/add-api" enctype="multipart/form-data" {
                (user.csrf_field())
                div.pair {
                    label {
                        "Name"
                        input name="name" required autocapitalize="none" autocomplete="off";
                    }
                    label {
                        "Address of its OpenAPI document"
                        input type="url" name="spec";
                    }
                    label { "Or the document's file" input type="file" name="document"; }
                    label {
                        "Credential"
                        input type="password" name="secret" autocomplete="new-password"
                            placeholder="None";
                    }
                    label {
                        "How it is sent: bearer, basic, header:NAME or query:NAME"
                        input name="auth" placeholder="As the document says" autocapitalize="none";
                    }
                    label {
                        "Base address"
                        input type="url" name="base_url" placeholder="The document's first server";
                    }
                }
                label.check { input type="checkbox" name="force"; "Replace an API that has this name" }
                label.check {
                    input type="checkbox" name="allow_http";
                    "Send the credential over plain HTTP too, as I trust the network"
                }
                div.buttons { button { "Add" } }
            }
        }
    }
}
