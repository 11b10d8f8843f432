//! The History pages, on which the owner of this machine searches and reads its conversations.

use axum::extract::{Path, Query};
use maud::{Markup, html};
use serde::Deserialize;

use super::PageResult;
use super::components::{checkbox, empty_state, heading, relative_time, search_box};
use super::extractors::{BrowserUser, VerifiedForm, redirect};
use super::folder_task::{Place, live_workers};
use super::history_filter::FilterQuery;
use super::layout::NavSection;
use super::paging::{self, Page};
use super::sessions::agent_field;
use crate::client::AppContext;
use crate::error::{Error, Result};
use crate::history::{Conversation, Filter, History, Hit, Message};
use crate::launch;
use crate::model::folder_task::FolderTask;
use crate::sys::caller;

const MAX_PAGE_BYTES: usize = 200_000;
const FORGET_QUESTION: &str = "Erase this conversation from the history, for good?";

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct HistoryQuery {
    /// The words to search for.
    q: String,
    /// The number of a conversation's messages that come before the page.
    after: usize,
    /// The number of pages of the list before the one that is shown.
    page: u32,
}

/// Renders the latest conversations of all workspaces, or those that match the search.
pub async fn list(
    user: BrowserUser,
    Query(query): Query<HistoryQuery>,
    Query(filter_query): Query<FilterQuery>,
) -> PageResult<Markup> {
    let words = query.q.trim().to_owned();
    let limit = paging::items_before(query.page).saturating_add(paging::READ_LIMIT) as usize;
    let filter = filter_query.to_filter();
    let hits = History::run_blocking(own_machine(&user)?, move |history| {
        if !words.is_empty() {
            return history.search(&words, &filter, limit);
        }
        let latest = history.list(&filter, limit)?.into_iter();
        Ok(latest.map(|conversation| Hit { conversation, passages: Vec::new() }).collect())
    });
    let page = Page::from_whole_list(hits.await?, query.page);
    let hits = &page.items;
    let content = html! {
        (heading(
            "History",
            "The conversations that agents have saved on this machine.",
            html! { a.button.quiet href="/usage" { "Tokens and cost" } },
        ))
        div.stack {
            form.stack role="search" {
                div.search { (search_box("Search the conversations", &query.q)) }
                div.filters { (filter_query.menus(&user).await?) }
            }
            @if !hits.is_empty() {
                ul.rows { @for hit in hits { (hit_row(hit)) } }
                (page.links("/history", &filter_query.params(("q", &query.q))))
                (forget_all_form(&user, &filter_query.workspace))
            } @else if filter_query.params(("q", &query.q)).iter().all(|(_, value)| value.is_empty()) {
                (empty_state("No conversations yet", "They appear here once an agent has saved one.", &[]))
            } @else {
                (empty_state("Nothing matches", "Search matches words, not meaning. Try others.", &[]))
            }
        }
    };
    Ok(user.render_page(NavSection::History, "History", content))
}

/// Renders the button that erases the conversations of `workspace`, or all if that is empty.
fn forget_all_form(user: &BrowserUser, workspace: &str) -> Markup {
    let label = if workspace.is_empty() {
        "Forget every conversation"
    } else {
        "Forget every conversation of this project"
    };
    let question = format!("{label}, of any agent and time, for good? The agents' own files stay.");
    let button = html! { button.plain.danger { (label) } };
    user.action_form("/history", &[("workspace", workspace)], &question, button)
}

/// Erases the conversations of the form's workspace, or all, and redirects to the list.
pub async fn forget_all(form: VerifiedForm) -> PageResult {
    let app = own_machine(&form.user)?;
    let workspace = form.non_empty("workspace");
    let erased = History::run_blocking(app, move |history| match workspace {
        Some(workspace) => history.forget_workspace(&workspace),
        None => history.forget_everything(),
    });
    erased.await?;
    launch::discard_cached_notes(app)?;
    redirect("/history")
}

/// Renders a page of one conversation.
pub async fn show(
    user: BrowserUser,
    Path(id): Path<String>,
    Query(query): Query<HistoryQuery>,
) -> PageResult<Markup> {
    let page = History::run_blocking(own_machine(&user)?, move |history| {
        let everything = Filter::default();
        let conversation = history.find(&id, &everything, &everything)?;
        let page = history.read_page(&conversation, &everything, query.after, MAX_PAGE_BYTES)?;
        Ok((conversation, page))
    });
    let (conversation, (messages, next_cursor)) = page.await?;
    let path = format!("/history/{}", conversation.id);
    let forget_button = html! { button.quiet { "Forget" } };
    let content = html! {
        (heading(title(&conversation), "", user.action_form(&path, &[], FORGET_QUESTION, forget_button)))
        div.stack {
            (details(&conversation))
            @if let Some(session) = &conversation.session {
                p { a href={ "/sessions/" (session) } { "Open its session" } }
            } @else {
                details.card {
                    summary { "Carry it on as a session" }
                    form.stack method="post" {
                        (user.idempotent_form_fields()?)
                        (agent_field("Its own", ""))
                        (checkbox("approve_all", "Allow every tool without asking, in a sandbox"))
                        div.buttons { button name="do" value="adopt" { "Start session" } }
                    }
                }
            }
            ul.rows { @for message in &messages { li.note { (message_text(message)) } } }
            @if let Some(after) = next_cursor {
                p { a href={ (path) "?after=" (after) } { "Later messages" } }
            }
        }
    };
    Ok(user.render_page(NavSection::History, title(&conversation), content))
}

pub async fn submit(Path(id): Path<String>, form: VerifiedForm) -> PageResult {
    if form.text("do") == "adopt" { adopt(id, &form).await } else { forget(id, &form).await }
}

/// Has this machine's worker turn a conversation into a session, and redirects to that.
async fn adopt(id: String, form: &VerifiedForm) -> PageResult {
    let device = caller::device_id(&own_machine(&form.user)?.dirs)?;
    let workers = live_workers(&form.user).await?;
    let Some(worker) = workers.iter().find(|worker| worker.info.device == device) else {
        let error = Error::conflict("no worker is running on the server's machine");
        return Err(error.hint("run `cyborgy worker start` there").into());
    };
    let place = Place { worker: worker.info.id.to_string(), ..Place::default() };
    let approves_all = form.is_ticked("approve_all");
    let task = FolderTask::AdoptConversation { id, agent: form.non_empty("agent"), approves_all };
    let session = place.start_session(form, task).await?;
    redirect(&format!("/sessions/{session}"))
}

/// Erases a conversation, and redirects to the list.
async fn forget(id: String, form: &VerifiedForm) -> PageResult {
    let erased = History::run_blocking(own_machine(&form.user)?, move |history| {
        let everything = Filter::default();
        history.forget(&history.find(&id, &everything, &everything)?)
    });
    erased.await?;
    // A launch with `--from` has left a copy in its prompt.
    launch::discard_cached_notes(own_machine(&form.user)?)?;
    redirect("/history")
}

pub fn own_machine(user: &BrowserUser) -> Result<&AppContext> {
    user.own_machine().ok_or_else(|| {
        Error::not_found("the history stays on each machine, and this server has none of yours")
            .hint("run `cyborgy history search WORDS` on your machine")
    })
}

fn title(conversation: &Conversation) -> &str {
    if conversation.title.is_empty() {
        "A conversation with no prompt"
    } else {
        &conversation.title
    }
}

fn hit_row(Hit { conversation, passages }: &Hit) -> Markup {
    html! {
        li.note {
            a href={ "/history/" (conversation.id) } { bdi { (title(conversation)) } }
            @for passage in passages { (message_text(passage)) }
            (details(conversation))
        }
    }
}

fn details(conversation: &Conversation) -> Markup {
    html! {
        div.line.muted {
            span { (conversation.agent) ", " (relative_time(conversation.updated_at)) }
            @if let Some(folder) = &conversation.folder { bdi { (folder) } }
        }
    }
}

fn message_text(message: &Message) -> Markup {
    html! { p.text { strong { (message.from) ": " } bdi { (message.text) } } }
}
