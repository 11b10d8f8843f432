//! Notes: searching, adding, editing, pinning and forgetting.

use axum::extract::Query;
use maud::{Markup, html};
use serde::Deserialize;

use super::PageResult;
use super::components::{
    Tone, badge, empty_state, heading, relative_time, select_option, text_area, url_with_query,
};
use super::extractors::{BrowserUser, NO_WORKSPACE, VerifiedForm, redirect};
use super::layout::NavSection;
use crate::model::memory::{Memory, MemoryScope, NewNote};
use crate::model::workspace::LOCAL_ID_PREFIX;
use crate::ops::memory::{EditMemory, ForgetMemory, ListMemories, Recall, Remember, RestoreMemory};
use crate::ops::workspace::ListWorkspaces;

const SHOWN: u32 = 100;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct MemoryQuery {
    workspace: String,
    q: String,
    /// The note that has just been forgotten.
    forgot: String,
}

pub async fn list(visitor: BrowserUser, Query(mut view): Query<MemoryQuery>) -> PageResult<Markup> {
    let mut workspaces = visitor.call(ListWorkspaces).await?;
    if view.workspace.is_empty() {
        view.workspace = workspaces.first().map_or(NO_WORKSPACE, String::as_str).to_owned();
    } else if view.workspace != NO_WORKSPACE && !workspaces.contains(&view.workspace) {
        workspaces.push(view.workspace.clone());
    }
    let (MemoryQuery { workspace, q, forgot }, has_workspace) =
        (&view, view.workspace != NO_WORKSPACE);
    let notes = match q.trim() {
        "" => {
            visitor
                .call_in_workspace(
                    workspace,
                    ListMemories { limit: Some(SHOWN), ..ListMemories::default() },
                )
                .await?
        }
        query => {
            visitor
                .call_in_workspace(workspace, Recall { query: query.to_owned(), limit: SHOWN })
                .await?
        }
    };
    let here = &url_with_query("/memory", &[("workspace", workspace), ("q", q)]);
    let content = html! {
        (heading("Memory", "What your agents have learned, and recall in later sessions.", html! {}))
        div.stack {
            form.search role="search" {
                @if !workspaces.is_empty() {
                    select name="workspace" aria-label="Workspace" data-submit {
                        @for id in &workspaces { (select_option(id, label(id), workspace)) }
                    }
                }
                input type="search" name="q" value=(q) aria-label="Search the notes" placeholder="Search the notes";
                button.quiet { "Search" }
            }
            @if !forgot.is_empty() {
                div.card.line role="status" {
                    span.grow { "The note is forgotten. It can be restored for 30 days." }
                    (visitor.action_form(
                        here,
                        &[("do", "restore"), ("id", forgot)],
                        "",
                        html! { button.quiet { "Undo" } },
                    ))
                }
            }
            details.card {
                summary { "Add a note" }
                form.stack method="post" action=(here) {
                    (visitor.csrf_field())
                    (fields("", ""))
                    @if has_workspace {
                        label.check {
                            input type="checkbox" name="everywhere"; "For me, in every workspace"
                        }
                    }
                    @else { input type="hidden" name="everywhere" value="on"; }
                    div.buttons { button name="do" value="add" { "Remember" } }
                }
            }
            @if !notes.is_empty() {
                ul.rows { @for note in &notes { (row(&visitor, note, here)) } }
                @if notes.len() == SHOWN as usize {
                    p.muted { "These are the first " (SHOWN) ". Search to find the others." }
                }
            } @else if q.trim().is_empty() {
                (empty_state(
                    "No notes yet",
                    "Agents add them as they work. So can you, in a project's folder:",
                    &[visitor.cli_command("memory add \"Tests need Redis on port 6380\"")],
                ))
            } @else {
                (empty_state("Nothing matches", "Search matches words, not meaning. Try others.", &[]))
            }
        }
    };
    Ok(visitor.render_page(NavSection::Memory, "Memory", content))
}

pub async fn submit(
    Query(MemoryQuery { workspace, q, .. }): Query<MemoryQuery>,
    form: VerifiedForm,
) -> PageResult {
    let (visitor, id, mut forgot) = (&form.user, form.text("id"), String::new());
    let tags = form.text("tags").split(',').map(str::to_owned).collect();
    let edit = EditMemory {
        id: id.clone(),
        text: None,
        scope: None,
        tags: None,
        pinned: None,
        base_digest: form.non_empty("basis"),
    };
    match &*form.text("do") {
        "add" => {
            let note = NewNote {
                tags,
                scope: form.non_empty("everywhere").map(|_| MemoryScope::User),
                ..NewNote::new(form.text("text"))
            };
            visitor.call_in_workspace(&workspace, Remember { note, replaces: None }).await?;
        }
        "edit" => {
            _ = visitor
                .call_in_workspace(
                    &workspace,
                    EditMemory { text: Some(form.text("text")), tags: Some(tags), ..edit },
                )
                .await?
        }
        verb @ ("pin" | "unpin") => {
            _ = visitor
                .call_in_workspace(&workspace, EditMemory { pinned: Some(verb == "pin"), ..edit })
                .await?
        }
        "forget" => forgot = visitor.call_in_workspace(&workspace, ForgetMemory { id }).await?.id,
        "restore" => _ = visitor.call_in_workspace(&workspace, RestoreMemory { id }).await?,
        _ => return Err(form.unknown_action()),
    }
    redirect(&url_with_query(
        "/memory",
        &[("workspace", &workspace), ("q", &q), ("forgot", &forgot)],
    ))
}

fn row(visitor: &BrowserUser, note: &Memory, here: &str) -> Markup {
    let action = |verb, label| {
        visitor.action_form(
            here,
            &[("do", verb), ("id", &note.id)],
            "",
            html! { button.plain { (label) } },
        )
    };
    html! {
        li.note {
            p.text { (note.text) }
            div.line.muted {
                @if note.pinned { (badge(Tone::Busy, "pinned")) }
                @if note.scope == MemoryScope::User { (badge(Tone::Plain, "everywhere")) }
                @for tag in &note.tags { bdi { "#" (tag) } }
                span {
                    bdi { (note.author) }
                    @if let Some(agent) = &note.agent { " with " bdi { (agent) } }
                    ", " (relative_time(note.created_at))
                }
            }
            @if note.author == visitor.principal.user {
                div.tools {
                    @if note.pinned { (action("unpin", "Unpin")) } @else { (action("pin", "Pin")) }
                    (action("forget", "Forget"))
                    details {
                        summary { "Edit" }
                        form.stack method="post" action=(here) {
                            (visitor.csrf_field())
                            input type="hidden" name="id" value=(note.id);
                            input type="hidden" name="basis" value=(note.digest());
                            (fields(
                                &note.text,
                                &Vec::from_iter(note.tags.iter().map(String::as_str)).join(", "),
                            ))
                            div.buttons { button name="do" value="edit" { "Save" } }
                        }
                    }
                }
            }
        }
    }
}

fn fields(text: &str, tags: &str) -> Markup {
    html! {
        label { "Note" (text_area("text", 3, text)) }
        label { "Tags, with commas between them" input name="tags" value=(tags); }
    }
}

/// A project with no origin goes by its folder.
fn label(workspace: &str) -> &str {
    workspace
        .strip_prefix(LOCAL_ID_PREFIX)
        .and_then(|rest| rest.split_once(':'))
        .map_or(workspace, |(_, folder)| folder)
}
