//! The Memory page, on which a user searches, adds, edits, pins and forgets notes.

use axum::extract::Query;
use maud::{Markup, html};
use serde::Deserialize;

use super::components::{
    Tone, badge, empty_state, heading, project_label, project_url, relative_time, search_box,
    select_option, text_area, url_with_query,
};
use super::extractors::{BrowserUser, NO_WORKSPACE, VerifiedForm, ok_if_gone, redirect};
use super::layout::NavSection;
use super::paging::{self, Page};
use super::{PageResult, note_import, projects};
use crate::model::limits;
use crate::model::memory::{Memory, MemoryScope, NewNote};
use crate::ops::memory::{
    EditMemory, ForgetMemory, ListMemories, PurgeMemory, Recall, Remember, RestoreMemory,
};
use crate::ops::workspace::{GetSharers, ListProjects};

/// The query string of the Memory page.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct MemoryQuery {
    /// The id of the workspace whose notes are shown. An empty id selects the first workspace.
    workspace: String,
    /// The words to search for.
    q: String,
    /// The id of the note that has just been forgotten, so that the page can offer to restore it.
    forgot: String,
    /// Whether to list the forgotten notes that can still be restored.
    forgotten: bool,
    /// The number of pages of search results before the one that is shown.
    page: u32,
    /// The id of the last note on the previous page of the list, and whether that is pinned. Unlike a
    /// page's number, this takes no longer to find in a long list.
    after: String,
    after_pinned: bool,
}

impl MemoryQuery {
    /// Returns the address of the same list, from the note after `after` on.
    fn url(&self, after: &str, is_pinned: bool) -> String {
        let flag = |is_set: bool| if is_set { "true" } else { "" };
        let page = if self.page == 0 { String::new() } else { self.page.to_string() };
        let params = [
            ("workspace", self.workspace.as_str()),
            ("q", &self.q),
            ("page", &page),
            ("forgotten", flag(self.forgotten)),
            ("after", after),
            ("after_pinned", flag(is_pinned)),
            ("forgot", &self.forgot),
        ];
        url_with_query("/memory", &params)
    }
}

/// Renders a workspace's notes, or only those that match the search.
pub async fn list(user: BrowserUser, Query(query): Query<MemoryQuery>) -> PageResult<Markup> {
    memory_page(&user, query, html! {}).await
}

/// Imports an uploaded file, and renders the notes of its workspace.
pub async fn import(mut form: VerifiedForm) -> PageResult<Markup> {
    let result_card = note_import::import(&mut form).await?;
    let query = MemoryQuery { workspace: form.text("workspace"), ..MemoryQuery::default() };
    memory_page(&form.user, query, result_card).await
}

async fn memory_page(
    user: &BrowserUser,
    mut query: MemoryQuery,
    result_card: Markup,
) -> PageResult<Markup> {
    let mut workspaces = user.call(ListProjects).await?;
    if query.workspace.is_empty() {
        query.workspace = workspaces.first().map_or(NO_WORKSPACE, String::as_str).to_owned();
    } else if query.workspace != NO_WORKSPACE && !workspaces.contains(&query.workspace) {
        // An unused workspace is not listed, but the menu has to show the selected one.
        workspaces.push(query.workspace.clone());
    }

    let search_words = query.q.trim();
    let page = if search_words.is_empty() {
        let after_id =
            Some(&query.after).filter(|id| !id.is_empty()).map(|id| id.parse()).transpose()?;
        let list_notes = ListMemories {
            limit: Some(paging::READ_LIMIT),
            forgotten: query.forgotten,
            after: after_id.map(|id| (query.after_pinned, id)),
            ..ListMemories::default()
        };
        Page::new(user.call_in_workspace(&query.workspace, list_notes).await?, 0)
    } else if query.forgotten {
        // Forgotten notes are not in the search index.
        let list_notes = ListMemories { forgotten: true, ..ListMemories::default() };
        let mut notes = user.call_in_workspace(&query.workspace, list_notes).await?;
        notes.retain(|note| note.text.to_lowercase().contains(&search_words.to_lowercase()));
        Page::from_whole_list(notes, query.page)
    } else {
        let needed = paging::items_before(query.page).saturating_add(paging::READ_LIMIT);
        let limit = needed.min(limits::SEARCH_RESULTS.max as u32);
        let recall = Recall { query: search_words.to_owned(), limit };
        Page::from_whole_list(user.call_in_workspace(&query.workspace, recall).await?, query.page)
    };

    let sharers = user.call_in_workspace(&query.workspace, GetSharers).await?;
    let forgotten_id = std::mem::take(&mut query.forgot);
    let page_url = query.url(&query.after, query.after_pinned);
    let content = html! {
        (heading(
            "Memory",
            "What your agents have learned, and recall in later sessions.",
            html! {},
        ))
        div.stack {
            (result_card)
            (search_form(&workspaces, &query))
            (workspace_links(user, &query, &sharers))
            @if !forgotten_id.is_empty() {
                (undo_notice(user, &forgotten_id, &page_url))
            }
            @if query.forgotten {
                h2.title { "Forgotten notes" }
            } @else {
                (add_note_form(user, &query.workspace, &page_url))
                @let scope_field = scope_field(&query.workspace, MemoryScope::Workspace);
                (note_import::render_form(user, &query.workspace, scope_field))
            }
            @if !page.items.is_empty() {
                ul.rows {
                    @for note in &page.items { (note_row(user, note, &query.workspace, &page_url)) }
                }
                @if search_words.is_empty() {
                    (list_links(&query, &page))
                } @else {
                    (page.links("/memory", &[("workspace", &query.workspace), ("q", &query.q), ("forgotten", &query.forgotten.to_string())]))
                }
            } @else if query.forgotten && search_words.is_empty() {
                (empty_state("No forgotten notes", "A forgotten note stays here for 30 days.", &[]))
            } @else if search_words.is_empty() {
                (empty_state(
                    "No notes yet",
                    "Agents add them as they work. So can you, in a project's folder:",
                    &[user.cli_command("memory add \"Tests need Redis on port 6380\"")],
                ))
            } @else {
                (empty_state(
                    "Nothing matches",
                    "Try other words.",
                    &[],
                ))
            }
        }
    };
    Ok(user.render_page(NavSection::Memory, "Memory", content))
}

/// Adds, edits, pins, unpins, forgets or restores a note, and redirects back to the list.
pub async fn submit(Query(mut query): Query<MemoryQuery>, form: VerifiedForm) -> PageResult {
    let user = &form.user;
    let workspace = &query.workspace.clone();
    let id = form.text("id");
    let tags = form.text("tags").split(',').map(str::to_owned).collect();
    let scope = form.non_empty("everywhere").map(|_| MemoryScope::User);
    let empty_edit = EditMemory {
        id: id.clone(),
        text: None,
        scope: None,
        tags: None,
        pinned: None,
        base_digest: form.non_empty("base_digest"),
    };

    match form.text("do").as_str() {
        "add" => {
            let note = NewNote { tags, scope, ..NewNote::new(form.text("text")) };
            user.call_in_workspace(workspace, Remember { note, replaces: None }).await?;
            return redirect(&url_with_query("/memory", &[("workspace", workspace)]));
        }
        "edit" => {
            let scope = Some(scope.unwrap_or(MemoryScope::Workspace));
            let edit =
                EditMemory { text: Some(form.text("text")), tags: Some(tags), scope, ..empty_edit };
            user.call_in_workspace(workspace, edit).await?;
        }
        action @ ("pin" | "unpin") => {
            let edit = EditMemory { pinned: Some(action == "pin"), ..empty_edit };
            user.call_in_workspace(workspace, edit).await?;
        }
        "forget" => {
            let forgotten = user.call_in_workspace(workspace, ForgetMemory { id }).await?;
            query.forgot = forgotten.id.into();
        }
        "restore" => {
            user.call_in_workspace(workspace, RestoreMemory { id }).await?;
        }
        "purge" => ok_if_gone(user.call_in_workspace(workspace, PurgeMemory { id }).await)?,
        _ => return Err(form.unknown_action()),
    }
    redirect(&query.url(&query.after, query.after_pinned))
}

/// Renders the links to the start of the list, and to the page after this one.
fn list_links(query: &MemoryQuery, page: &Page<Memory>) -> Markup {
    let last_note = page.items.last().filter(|_| page.has_more);
    html! {
        @if !query.after.is_empty() || page.has_more {
            p.line {
                @if !query.after.is_empty() { a.button.quiet href=(query.url("", false)) { "Newest" } }
                @if let Some(note) = last_note {
                    a.button.quiet href=(query.url(note.id.as_str(), note.pinned)) { "Older" }
                }
            }
        }
    }
}

/// Renders the menu of workspaces and the search box.
fn search_form(workspaces: &[String], query: &MemoryQuery) -> Markup {
    html! {
        form.search role="search" {
            @if !workspaces.is_empty() {
                select name="workspace" aria-label="Workspace" data-submit {
                    @for id in workspaces {
                        (select_option(id, project_label(id), &query.workspace))
                    }
                }
            }
            @if query.forgotten { input type="hidden" name="forgotten" value="true"; }
            (search_box("Search the notes", &query.q))
        }
    }
}

/// Says whether the notes are shared, and links to the project and to the other list of its notes.
fn workspace_links(user: &BrowserUser, query: &MemoryQuery, sharers: &[String]) -> Markup {
    let (forgotten, label) =
        if query.forgotten { ("", "Current notes") } else { ("true", "Forgotten notes") };
    let other_list =
        url_with_query("/memory", &[("workspace", &query.workspace), ("forgotten", forgotten)]);
    html! {
        p.muted {
            @if query.workspace != NO_WORKSPACE {
                (projects::describe_sharing(user, sharers)) " "
                a href=(project_url(&query.workspace)) { "Project" } " · "
            }
            a href=(other_list) { (label) }
        }
    }
}

/// Renders the notice that a note has been forgotten, with a button that restores it.
fn undo_notice(user: &BrowserUser, note_id: &str, page_url: &str) -> Markup {
    let button = html! { button.quiet { "Undo" } };
    html! {
        div.card.line role="status" {
            span.grow { "The note is forgotten. It can be restored for 30 days." }
            (user.action_form(page_url, &[("do", "restore"), ("id", note_id)], "", button))
        }
    }
}

/// Renders the form for a new note. If no workspace is selected, the note applies everywhere.
fn add_note_form(user: &BrowserUser, workspace: &str, page_url: &str) -> Markup {
    html! {
        details.card {
            summary { "Add a note" }
            form.stack method="post" action=(page_url) {
                (user.csrf_field())
                (note_fields("", ""))
                (scope_field(workspace, MemoryScope::Workspace))
                div.buttons { button name="do" value="add" { "Remember" } }
            }
        }
    }
}

/// Renders a note as an item of the list. Only the note's author gets the editing controls.
fn note_row(user: &BrowserUser, note: &Memory, workspace: &str, page_url: &str) -> Markup {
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
            @if note.forgotten_at.is_some() {
                @let fields = |action| [("do", action), ("id", note.id.as_str())];
                div.tools {
                    (user.action_form(page_url, &fields("restore"), "", html! { button.plain { "Restore" } }))
                    (user.action_form(
                        page_url,
                        &fields("purge"),
                        "Erase this note and its earlier versions, for good?",
                        html! { button.plain.danger { "Erase" } },
                    ))
                }
            } @else if note.author == user.principal.user {
                (note_controls(user, note, workspace, page_url))
            }
        }
    }
}

/// Renders the buttons that pin and forget a note, and the form that edits it.
fn note_controls(user: &BrowserUser, note: &Memory, workspace: &str, page_url: &str) -> Markup {
    let action_button = |action, label| {
        let button = html! { button.plain { (label) } };
        user.action_form(page_url, &[("do", action), ("id", note.id.as_str())], "", button)
    };
    let tags: Vec<&str> = note.tags.iter().map(String::as_str).collect();
    html! {
        div.tools {
            @if note.pinned {
                (action_button("unpin", "Unpin"))
            } @else {
                (action_button("pin", "Pin"))
            }
            (action_button("forget", "Forget"))
            details {
                summary { "Edit" }
                form.stack method="post" action=(page_url) {
                    (user.csrf_field())
                    input type="hidden" name="id" value=(note.id);
                    input type="hidden" name="base_digest" value=(note.digest());
                    (note_fields(&note.text, &tags.join(", ")))
                    (scope_field(workspace, note.scope))
                    div.buttons { button name="do" value="edit" { "Save" } }
                }
            }
        }
    }
}

/// Renders the fields that the forms for adding and for editing a note have in common.
fn note_fields(text: &str, tags: &str) -> Markup {
    html! {
        label { "Note" (text_area("text", 3, text)) }
        label {
            "Tags, with commas between them"
            input name="tags" value=(tags);
        }
    }
}

/// Renders the choice of a note's scope. Without a workspace, a note can only apply everywhere.
fn scope_field(workspace: &str, scope: MemoryScope) -> Markup {
    html! {
        @if workspace == NO_WORKSPACE {
            input type="hidden" name="everywhere" value="on";
            p.muted { "It applies in every project, as you have none yet." }
        } @else {
            label.check {
                input type="checkbox" name="everywhere" checked[scope == MemoryScope::User];
                "For me, in every workspace"
            }
        }
    }
}
