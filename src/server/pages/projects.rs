//! The list of a user's projects, and the page that has all there is to one of them.

use std::collections::BTreeSet;

use axum::extract::Query;
use maud::{Markup, html};
use serde::Deserialize;

use super::components::{
    empty_state, heading, hidden_field, project_label, project_url, search_box, select_option,
    url_with_query,
};
use super::extractors::{BrowserUser, VerifiedForm, ok_if_gone, redirect};
use super::folder_task::{Place, live_workers};
use super::layout::NavSection;
use super::paging::ListQuery;
use super::{PageResult, mcp_servers, project_merge, sessions};
use crate::error::Result;
use crate::model::session::Session;
use crate::model::skill::{ActiveSkill, EnabledBy};
use crate::model::text;
use crate::model::workspace_id::{LOCAL_ID_PREFIX, local_folder};
use crate::ops::memory::ListMemories;
use crate::ops::roles::{AssignRole, ListRoles};
use crate::ops::sessions::{ListSessions, SessionFilter};
use crate::ops::skills::{DisableSkill, EnableSkills, ListSkills};
use crate::ops::workspace::{GetSharers, ListProjects, PreviewWorkspace, ShareWorkspace};

/// The number of sessions, and of notes, on a project's page.
const MAX_LATEST_ITEMS: u32 = 5;
const MAX_SHOWN_SKILLS: u32 = 30;
const MAX_NOTE_CHARS: usize = 200;

/// The query string of a project's page.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ProjectQuery {
    /// The id of the project's workspace.
    id: String,
    /// The text to search the skills for.
    q: String,
}

pub async fn list(user: BrowserUser, Query(query): Query<ListQuery>) -> PageResult<Markup> {
    let ids = user.call(ListProjects).await?;
    let rows = |ids: &[String]| {
        html! {
            ul.rows { @for id in ids { li { a.cover href=(project_url(id)) { bdi { (project_label(id)) } } } } }
        }
    };
    let content = html! {
        (heading("Projects", "Each repository or folder in which your agents have worked.", html! {}))
        div.stack {
            @if ids.is_empty() {
                (empty_state(
                    "No projects yet",
                    "Start a session, or run this in a project's folder:",
                    &[user.cli_command("memory add \"Tests need Redis on port 6380\"")],
                ))
            } @else {
                (query.render("/projects", "projects", ids, String::clone, rows))
            }
        }
    };
    Ok(user.render_page(NavSection::Projects, "Projects", content))
}

pub async fn show(
    user: BrowserUser,
    Query(ProjectQuery { id, q }): Query<ProjectQuery>,
) -> PageResult<Markup> {
    // A search has to see every skill. Otherwise one more than is shown tells that there are others.
    let max_skills = if q.trim().is_empty() { MAX_SHOWN_SKILLS + 1 } else { u32::MAX };
    let workspace = user.call_in_workspace(&id, PreviewWorkspace { max_skills }).await?;
    let filter = SessionFilter { workspace: id.clone(), ..SessionFilter::default() };
    let latest =
        user.call(ListSessions { limit: MAX_LATEST_ITEMS, kind: None, filter }).await?.sessions;
    let place = find_place(&user, &id, &latest).await?;
    let url_in_place =
        |path| url_with_query(path, &[("worker", &place.worker), ("folder", &place.folder)]);
    let new_session_button =
        html! { a.button href=(url_in_place("/sessions/new")) { "New session" } };
    let role_name = workspace.role.as_ref().map_or("", |role| role.name.as_str());
    let content = html! {
        (heading(project_label(&id), "", new_session_button))
        div.stack {
            @if !latest.is_empty() {
                section.stack {
                    (section_heading("Sessions and runs", &url_with_query("/", &[("workspace", &id)]), "All"))
                    (sessions::session_list(&latest, false))
                }
            }
            (notes_card(&user, &id).await?)
            (role_card(&user, role_name).await?)
            (skills_card(&user, &id, &workspace.skills, q.trim()).await?)
            (mcp_servers::card(&user, &id, role_name).await?)
            div.buttons {
                a.button.quiet href=(url_in_place("/pipelines/new")) { "New run" }
                a.button.quiet href=(url_in_place("/trust")) { "Trust its project file" }
                a.button.quiet href=(project_merge::url(&id)) { "Merge another project into it" }
            }
        }
    };
    Ok(user.render_page(NavSection::Projects, project_label(&id), content))
}

/// Returns the worker and the folder in which the project is most likely to be.
async fn find_place(user: &BrowserUser, id: &str, sessions: &[Session]) -> Result<Place> {
    for session in sessions {
        if let Some(worker) = session.settings.worker_id() {
            return Ok(Place {
                worker: worker.to_string(),
                folder: session.settings.folder.clone(),
            });
        }
    }
    let mut workers = live_workers(user).await?.into_iter().map(|worker| worker.info);
    if let Some(folder) = local_folder(id) {
        let worker =
            workers.find(|one| id.starts_with(&format!("{LOCAL_ID_PREFIX}{}:", one.device)));
        let worker = worker.map(|worker| worker.id.into()).unwrap_or_default();
        return Ok(Place { worker, folder: folder.to_owned() });
    }
    if let Some(worker) = workers.find(|worker| worker.repository.as_deref() == Some(id)) {
        return Ok(Place { worker: worker.id.into(), folder: worker.root });
    }
    // An empty folder would mean a worker's root, which is another project.
    let guess = || format!("~/{}", id.rsplit('/').next().unwrap_or(id));
    let folder = sessions.first().map_or_else(guess, |session| session.settings.folder.clone());
    Ok(Place { worker: String::new(), folder })
}

/// Changes the project's role, skills, MCP servers or sharing, and redirects back to its page.
pub async fn submit(
    Query(ProjectQuery { id, .. }): Query<ProjectQuery>,
    form: VerifiedForm,
) -> PageResult {
    let user = &form.user;
    match form.text("do").as_str() {
        "assign" => {
            user.call_in_workspace(&id, AssignRole { name: form.parsed("role")? }).await?;
        }
        "enable" => {
            let names = BTreeSet::from([form.text("skill").trim().parse()?]);
            user.call_in_workspace(&id, EnableSkills { names, global: false }).await?;
        }
        "disable" => {
            let name = form.text("skill").parse()?;
            ok_if_gone(user.call_in_workspace(&id, DisableSkill { name, global: false }).await)?;
        }
        action @ ("share" | "unshare") => {
            user.call_in_workspace(&id, ShareWorkspace { is_shared: action == "share" }).await?;
        }
        "add-server" => mcp_servers::add(&form, &id).await?,
        "remove-server" => mcp_servers::remove(&form, &id).await?,
        _ => return Err(form.unknown_action()),
    }
    redirect(&project_url(&id))
}

/// Says who can read the user's notes in a project, and whose they can read.
pub fn describe_sharing(user: &BrowserUser, sharers: &[String]) -> String {
    let (own, others): (Vec<_>, Vec<_>) =
        sharers.iter().cloned().partition(|name| *name == user.principal.user);
    let own_notes = if own.is_empty() {
        "Your notes in this project are private."
    } else {
        "Your notes in this project are shared with every user of this server."
    };
    if others.is_empty() {
        return own_notes.to_owned();
    }
    format!("{own_notes} You also see those of {}.", others.join(", "))
}

fn section_heading(title: &str, url: &str, link_text: &str) -> Markup {
    html! { div.line { h2.title.grow { (title) } a href=(url) { (link_text) } } }
}

async fn notes_card(user: &BrowserUser, id: &str) -> Result<Markup> {
    let list_notes = ListMemories { limit: Some(MAX_LATEST_ITEMS), ..ListMemories::default() };
    let notes = user.call_in_workspace(id, list_notes).await?;
    let sharers = user.call_in_workspace(id, GetSharers).await?;
    let (action, label, question) = if sharers.contains(&user.principal.user) {
        ("unshare", "Stop sharing", "")
    } else {
        ("share", "Share", "Let every user of this server read your notes in this project?")
    };
    Ok(html! {
        section.card.stack {
            (section_heading("Notes", &url_with_query("/memory", &[("workspace", id)]), "Add or search"))
            @for note in &notes { p { (text::truncate(&note.text, MAX_NOTE_CHARS)) } }
            div.line {
                p.muted.grow { (describe_sharing(user, &sharers)) }
                (user.action_form(&project_url(id), &[("do", action)], question, html! { button.quiet { (label) } }))
            }
        }
    })
}

async fn role_card(user: &BrowserUser, assigned: &str) -> Result<Markup> {
    let roles = user.call(ListRoles).await?;
    Ok(html! {
        section.card.stack {
            (section_heading("Role", "/roles", "All roles"))
            form.search method="post" {
                (user.csrf_field())
                select.short name="role" aria-label="Role" {
                    (select_option("", "None", assigned))
                    @for role in &roles { (select_option(role.name.as_str(), role.name.as_str(), assigned)) }
                }
                button.quiet name="do" value="assign" { "Assign" }
            }
        }
    })
}

/// Renders the first of the `enabled` skills that contain `words`, and a form to enable another.
async fn skills_card(
    user: &BrowserUser,
    id: &str,
    enabled: &[ActiveSkill],
    words: &str,
) -> Result<Markup> {
    let part = words.to_lowercase();
    let is_match = |skill: &&ActiveSkill| {
        part.is_empty()
            || format!("{} {}", skill.name, skill.description).to_lowercase().contains(&part)
    };
    let mut active: Vec<_> = enabled.iter().filter(is_match).collect();
    let has_hidden_skills = active.len() > MAX_SHOWN_SKILLS as usize;
    active.truncate(MAX_SHOWN_SKILLS as usize);

    let list =
        ListSkills { limit: Some(MAX_SHOWN_SKILLS + 1), skip: 0, containing: words.to_owned() };
    let mut others = user.call_in_workspace(id, list).await?;
    let is_cut = has_hidden_skills || others.len() > MAX_SHOWN_SKILLS as usize;
    others.retain(|skill| skill.enabled.is_empty());
    let disable_button = |name: &str| {
        let button = html! { button.plain aria-label={ "Disable " (name) } { "Disable" } };
        user.action_form(&project_url(id), &[("do", "disable"), ("skill", name)], "", button)
    };
    Ok(html! {
        section.card.stack #project-skills {
            (section_heading("Skills", "/skills", "The library"))
            @if is_cut || !words.is_empty() {
                form.search role="search" action="/project#project-skills" {
                    (hidden_field("id", id))
                    (search_box("Search the skills", words))
                }
            }
            @if !active.is_empty() { div.stack.scrolling { @for skill in active {
                div.line {
                    a.grow href={ "/skills/" (skill.name) } { (skill.name) }
                    @if skill.enabled_by == EnabledBy::Workspace {
                        (disable_button(skill.name.as_str()))
                    } @else {
                        span.muted { (skill.enabled_by.label()) }
                    }
                }
            } } }
            @if has_hidden_skills { p.muted { "Search to find the others that are enabled." } }
            @if is_cut || !others.is_empty() {
                form.search method="post" {
                    (user.csrf_field())
                    input name="skill" list="skills" required autocapitalize="none"
                        aria-label="A skill's name" placeholder="A skill's name";
                    datalist #skills { @for skill in &others { option value=(skill.name) {} } }
                    button.quiet name="do" value="enable" { "Enable" }
                }
            }
        }
    })
}
