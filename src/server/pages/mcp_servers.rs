//! The part of a project's page that lists, adds and removes its MCP servers.

use maud::{Markup, html};

use super::components::{project_url, select_option, text_area};
use super::extractors::{BrowserUser, VerifiedForm, ok_if_gone};
use crate::error::{Error, Result};
use crate::model::mcp_server::{ActiveServer, McpServer};
use crate::model::skill::EnabledBy;
use crate::ops::mcp_servers::{AddMcpServer, ListMcpServers, RemoveMcpServer, ServerScope};

/// The start of a `scope` field that names a role.
const ROLE_SCOPE_PREFIX: &str = "role:";

/// Renders the servers of the project `id`. `role` is the name of its role, or is empty.
pub async fn card(user: &BrowserUser, id: &str, role: &str) -> Result<Markup> {
    let servers = user.call_in_workspace(id, ListMcpServers).await?;
    Ok(html! {
        section.card.stack {
            h2.title { "MCP servers" }
            @for server in &servers { (server_row(user, id, role, server)) }
            (add_form(user, role))
            p.muted {
                "Servers and skills in the project's own " code { "cyborgy.toml" }
                " apply too, and are not listed here."
            }
        }
    })
}

pub async fn add(form: &VerifiedForm, id: &str) -> Result<()> {
    let target = form.text("target").trim().to_owned();
    let mut url = None;
    let mut command_line = Vec::new();
    if target.starts_with("http://") || target.starts_with("https://") {
        url = Some(target);
    } else {
        let program = target.split_whitespace().next().unwrap_or_default();
        if program.contains(['=', ':', '{']) {
            return Err(Error::invalid("that is neither an address nor a command")
                .hint("start an address with https://, and a command with its program; variables have a field of their own"));
        }
        // A phone's keyboard turns quotes into curly ones.
        command_line = shlex::split(&target.replace(['“', '”'], "\"").replace(['‘', '’'], "'"))
            .ok_or_else(|| Error::invalid("a quote in the command is not closed"))?;
    }
    let definition =
        McpServer::from_parts(url, command_line, &form.lines("variables"), &form.lines("headers"))?;
    let request = AddMcpServer {
        scope: parse_scope(form)?,
        name: form.text("name").trim().parse()?,
        definition,
        force: form.is_ticked("force"),
    };
    form.user.call_in_workspace(id, request).await?;
    Ok(())
}

pub async fn remove(form: &VerifiedForm, id: &str) -> Result<()> {
    let request = RemoveMcpServer { scope: parse_scope(form)?, name: form.text("name").parse()? };
    ok_if_gone(form.user.call_in_workspace(id, request).await)
}

fn parse_scope(form: &VerifiedForm) -> Result<ServerScope> {
    let scope = form.text("scope");
    Ok(match scope.strip_prefix(ROLE_SCOPE_PREFIX) {
        Some(role) => ServerScope::Role(role.parse()?),
        None if scope == "global" => ServerScope::Global,
        None => ServerScope::Workspace,
    })
}

fn server_row(user: &BrowserUser, id: &str, role: &str, server: &ActiveServer) -> Markup {
    let (scope, reach) = match server.enabled_by {
        EnabledBy::Role => (format!("{ROLE_SCOPE_PREFIX}{role}"), "everyone with this role"),
        EnabledBy::Global => ("global".to_owned(), "all your projects"),
        EnabledBy::Workspace | EnabledBy::Project => (String::new(), "this project"),
    };
    let fields = [("do", "remove-server"), ("name", server.name.as_str()), ("scope", &scope)];
    let question = format!("Remove {}, for {reach}?", server.name);
    let button = html! { button.plain aria-label={ "Remove " (server.name) } { "Remove" } };
    html! {
        div.line {
            div.grow {
                p.title { (server.name) " " span.muted { "for " (reach) } }
                p { code { (server.definition) } }
                @if let Some(author) = &server.other_author {
                    p.muted { "By " (author) ". It runs only where you have run " code { (user.cli_command("trust")) } "." }
                }
            }
            (user.action_form(&project_url(id), &fields, &question, button))
        }
    }
}

fn add_form(user: &BrowserUser, role: &str) -> Markup {
    html! {
        details {
            summary { "Add a server" }
            form.stack method="post" {
                (user.csrf_field())
                div.pair {
                    label { "Name" input name="name" required autocapitalize="none" autocomplete="off"; }
                    label {
                        "For"
                        select name="scope" {
                            (select_option("", "This project", ""))
                            (select_option("global", "All my projects", ""))
                            @if !role.is_empty() {
                                (select_option(&format!("{ROLE_SCOPE_PREFIX}{role}"), &format!("Everyone with the role {role}"), ""))
                            }
                        }
                    }
                }
                label {
                    "Its address, or the command that starts it"
                    input name="target" required autocapitalize="none" spellcheck="false"
                        placeholder="npx -y @playwright/mcp";
                }
                div.pair {
                    label { "Variables to pass on, one name on each line" (text_area("variables", 2, "")) }
                    label { "Headers, as in X-Api-Key: ${KEY}" (text_area("headers", 2, "")) }
                }
                p.muted { "A secret is never stored. It is read from its variable on the machine where the agent runs." }
                label.check { input type="checkbox" name="force"; "Replace a server that has this name" }
                div.buttons { button name="do" value="add-server" { "Add server" } }
            }
        }
    }
}
