//! Notes: searching, adding, editing, pinning and forgetting.

use axum::extract::Query;
use maud::{Markup, html};
use serde::Deserialize;

use super::Page;
use super::layout::Section;
use super::parts::{Tone, badge, editor, empty, heading, link, option, when};
use super::visitor::{NO_WORKSPACE, Posted, Visitor, see};
use crate::model::memory::{Memory, Note, Scope};

use crate::model::workspace::LOCAL;
use crate::ops::memory::{EditMemory, Forget, ListMemories, Recall, Remember, Restore};
use crate::ops::workspace::ListWorkspaces;

const SHOWN: u32 = 100;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct View {
    workspace: String,
    q: String,
    /// The note that has just been forgotten.
    forgot: String,
}

pub async fn list(visitor: Visitor, Query(mut view): Query<View>) -> Page<Markup> {
    let mut workspaces = visitor.call(ListWorkspaces).await?;
    if view.workspace.is_empty() {
        view.workspace = workspaces.first().map_or(NO_WORKSPACE, String::as_str).to_owned();
    } else if view.workspace != NO_WORKSPACE && !workspaces.contains(&view.workspace) {
        workspaces.push(view.workspace.clone());
    }
    let (View { workspace, q, forgot }, has_workspace) = (&view, view.workspace != NO_WORKSPACE);
    let notes = match q.trim() {
        "" => {
            visitor
                .call_in(workspace, ListMemories { limit: Some(SHOWN), ..ListMemories::default() })
                .await?
        }
        query => {
            visitor.call_in(workspace, Recall { query: query.to_owned(), limit: SHOWN }).await?
        }
    };
    let here = &link("/memory", &[("workspace", workspace), ("q", q)]);
    let content = html! {
        (heading("Memory", "What your agents have learned, and recall in later sessions.", html! {}))
        div.stack {
            form.search role="search" {
                @if !workspaces.is_empty() {
                    select name="workspace" aria-label="Workspace" data-submit {
                        @for id in &workspaces { (option(id, label(id), workspace)) }
                    }
                }
                input type="search" name="q" value=(q) aria-label="Search the notes" placeholder="Search the notes";
                button.quiet { "Search" }
            }
            @if !forgot.is_empty() {
                div.card.line role="status" {
                    span.grow { "The note is forgotten. It can be restored for 30 days." }
                    (visitor.action(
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
                    (visitor.proof())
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
                (empty(
                    "No notes yet",
                    "Agents add them as they work. So can you, in a project's folder:",
                    &[visitor.command("memory add \"Tests need Redis on port 6380\"")],
                ))
            } @else {
                (empty("Nothing matches", "Search matches words, not meaning. Try others.", &[]))
            }
        }
    };
    Ok(visitor.page(Section::Memory, "Memory", content))
}

pub async fn change(Query(View { workspace, q, .. }): Query<View>, form: Posted) -> Page {
    let (visitor, id, mut forgot) = (&form.visitor, form.text("id"), String::new());
    let tags = form.text("tags").split(',').map(str::to_owned).collect();
    let edit = EditMemory {
        id: id.clone(),
        text: None,
        scope: None,
        tags: None,
        pinned: None,
        basis: form.given("basis"),
    };
    match &*form.text("do") {
        "add" => {
            let note = Note {
                tags,
                scope: form.given("everywhere").map(|_| Scope::User),
                ..Note::new(form.text("text"))
            };
            visitor.call_in(&workspace, Remember { note, replaces: None }).await?;
        }
        "edit" => {
            _ = visitor
                .call_in(
                    &workspace,
                    EditMemory { text: Some(form.text("text")), tags: Some(tags), ..edit },
                )
                .await?
        }
        verb @ ("pin" | "unpin") => {
            _ = visitor
                .call_in(&workspace, EditMemory { pinned: Some(verb == "pin"), ..edit })
                .await?
        }
        "forget" => forgot = visitor.call_in(&workspace, Forget { id }).await?.id,
        "restore" => _ = visitor.call_in(&workspace, Restore { id }).await?,
        _ => return Err(form.unknown_action()),
    }
    see(&link("/memory", &[("workspace", &workspace), ("q", &q), ("forgot", &forgot)]))
}

fn row(visitor: &Visitor, note: &Memory, here: &str) -> Markup {
    let action = |verb, label| {
        visitor.action(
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
                @if note.scope == Scope::User { (badge(Tone::Plain, "everywhere")) }
                @for tag in &note.tags { bdi { "#" (tag) } }
                span {
                    bdi { (note.author) }
                    @if let Some(agent) = &note.agent { " with " bdi { (agent) } }
                    ", " (when(note.created_at))
                }
            }
            @if note.author == visitor.principal.user {
                div.tools {
                    @if note.pinned { (action("unpin", "Unpin")) } @else { (action("pin", "Pin")) }
                    (action("forget", "Forget"))
                    details {
                        summary { "Edit" }
                        form.stack method="post" action=(here) {
                            (visitor.proof())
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
        label { "Note" (editor("text", 3, text)) }
        label { "Tags, with commas between them" input name="tags" value=(tags); }
    }
}

/// A project with no origin goes by its folder.
fn label(workspace: &str) -> &str {
    workspace
        .strip_prefix(LOCAL)
        .and_then(|rest| rest.split_once(':'))
        .map_or(workspace, |(_, folder)| folder)
}
