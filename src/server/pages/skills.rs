//! The pages that list, show, enable and delete the skills in the team's library.

use axum::extract::{Path, Query};
use axum::response::IntoResponse;
use maud::{Markup, html};

use super::components::{Tone, badge, empty_state, heading, relative_time, search_box};
use super::extractors::{BrowserUser, VerifiedForm, ok_if_gone, redirect};
use super::layout::NavSection;
use super::paging::{self, ListQuery, Page};
use super::{PageResult, markdown, skill_editor, skill_install};
use crate::error::Result;
use crate::model::name::Name;
use crate::model::skill::{EnabledBy, SKILL_MD, Skill};
use crate::model::skill_md::SkillMd;
use crate::model::text;
use crate::ops::skills::{
    DisableSkill, EnableSkills, GetSkill, GetSkillFile, ListSkills, RemoveSkill, SearchSkills,
    SkillFile, SkillHistory,
};

/// The size limit for showing the body of a `SKILL.md`. The middle of a longer one is left out.
const MAX_BODY_BYTES: usize = 256 << 10;
/// The length to which a skill's description is shortened in the list.
const MAX_SUMMARY_CHARS: usize = 240;
const MAX_RANKED_SKILLS: u32 = 100;

/// Renders the list of skills, or only those that match the search.
pub async fn list(user: BrowserUser, Query(query): Query<ListQuery>) -> PageResult<Markup> {
    let search_words = query.q.trim();
    let page = if search_words.is_empty() {
        let list = ListSkills {
            limit: Some(paging::READ_LIMIT),
            skip: paging::items_before(query.page),
            ..ListSkills::default()
        };
        Page::new(user.call(list).await?, query.page)
    } else {
        Page::from_whole_list(search(&user, search_words, query.page).await?, query.page)
    };
    let skills = &page.items;
    let content = html! {
        (heading(
            "Skills",
            "The team's library, which every agent can load from.",
            html! { a.button href="/add-skills" { "Add skills" } },
        ))
        div.stack {
            @if !skills.is_empty() || !query.q.is_empty() {
                form.search role="search" { (search_box("Search the skills", &query.q)) }
            }
            @if skills.is_empty() && !search_words.is_empty() {
                (empty_state(
                    "Nothing matches",
                    "Try other words.",
                    &[],
                ))
            } @else if skills.is_empty() {
                (empty_state(
                    "No skills yet",
                    "Add some with the button above, or from a terminal:",
                    &[user.cli_command("skills install ./my-skills")],
                ))
            } @else {
                ul.rows {
                    @for skill in skills {
                        li {
                            div.grow {
                                a.cover href={ "/skills/" (skill.name) } { (skill.name) }
                                p.muted { (text::truncate(&skill.description, MAX_SUMMARY_CHARS)) }
                            }
                            div.end {
                                @if skill.enabled.contains(&EnabledBy::Global) {
                                    (badge(Tone::Good, "everywhere"))
                                }
                                span.muted { (relative_time(skill.updated_at)) }
                            }
                        }
                    }
                }
                (page.links("/skills", &[("q", &query.q)]))
            }
        }
    };
    Ok(user.render_page(NavSection::Skills, "Skills", content))
}

/// Returns the skills that match `words`, and then those that have them as a part of a word. There
/// are enough to fill the page with the index `page`, and to show whether another follows.
async fn search(user: &BrowserUser, words: &str, page: u32) -> Result<Vec<Skill>> {
    let search =
        SearchSkills { query: words.to_owned(), limit: MAX_RANKED_SKILLS, for_agent: false };
    let mut found = user.call(search).await?;
    let limit = paging::items_before(page).saturating_add(paging::READ_LIMIT);
    let list = ListSkills { limit: Some(limit), skip: 0, containing: words.to_owned() };
    let mut others = user.call(list).await?;
    others.retain(|skill| found.iter().all(|ranked| ranked.name != skill.name));
    found.append(&mut others);
    Ok(found)
}

pub async fn show(user: BrowserUser, Path(name): Path<String>) -> PageResult<Markup> {
    skill_page(&user, name.parse()?, None).await
}

/// Renders a skill's page: its `SKILL.md`, and the lists of its files and its versions.
async fn skill_page(
    user: &BrowserUser,
    name: Name,
    result_card: Option<Markup>,
) -> PageResult<Markup> {
    let SkillHistory { skill, versions } = user.call(GetSkill { name }).await?;
    let get_skill_md = GetSkillFile {
        name: skill.name.clone(),
        version: skill.version.clone(),
        path: SKILL_MD.to_owned(),
    };
    let SkillFile { sizes: file_sizes, pieces } = user.call(get_skill_md).await?;
    let source = text::decode(&pieces.concat()).unwrap_or_default();
    // The front matter is left out. If the file cannot be parsed, all of it is shown.
    let body = SkillMd::parse(&source).map_or(source, |parsed| parsed.body);
    let body = text::truncate_middle(&body, MAX_BODY_BYTES);

    let page_path = format!("/skills/{}", skill.name);
    let is_enabled_everywhere = skill.enabled.contains(&EnabledBy::Global);
    let toggle = toggle_form(user, &page_path, is_enabled_everywhere);
    let content = html! {
        (heading(skill.name.as_str(), &skill.description, toggle))
        div.session.after {
            div.stack {
                @if let Some(card) = result_card { (card) }
                section.card {
                    div.line {
                        h2.grow { (SKILL_MD) }
                        a href=(skill_editor::url(&skill.name, SKILL_MD)) { "Edit" }
                    }
                    (markdown::render(&body, markdown::LineBreaks::Reflowed))
                }
            }
            aside.stack aria-label="About this skill" {
                section {
                    h2 { "Files" }
                    @for (path, size) in &file_sizes {
                        p.line {
                            a.grow href=(skill_editor::url(&skill.name, path)) { code { (path) } }
                            span.muted { (text::format_bytes(*size as u64)) }
                        }
                    }
                    p { a href=(skill_editor::url(&skill.name, "")) { "Add a file" } }
                }
                section {
                    h2 { "Versions" }
                    @for version in &versions {
                        div.line {
                            code.grow { (format!("{:.8}", version.version)) }
                            span.muted { (version.author) ", " (relative_time(version.created_at)) }
                            @if version.version == skill.version {
                                (badge(Tone::Good, "current"))
                            } @else {
                                (restore_form(user, &skill, &version.version))
                            }
                        }
                    }
                }
                @if let Some(source) = &skill.source {
                    (skill_install::source_section(user, source).await?)
                }
                (user.action_form(
                    &page_path,
                    &[("do", "delete")],
                    "Delete this skill and all its versions, for the whole team?",
                    html! { button.plain.danger { "Delete skill" } },
                ))
            }
        }
    };
    Ok(user.render_page(NavSection::Skills, skill.name.as_str(), content))
}

/// Renders the button that makes an earlier version the current one.
fn restore_form(user: &BrowserUser, skill: &Skill, version: &str) -> Markup {
    let fields = [("do", "restore"), ("version", version), ("base_version", &skill.version)];
    let question = "Go back to this version, for the whole team?";
    let button = html! { button.plain aria-label={ "Restore " (version) } { "Restore" } };
    user.action_form(&format!("/skills/{}", skill.name), &fields, question, button)
}

/// Renders the button that enables or disables a skill in all of the user's workspaces.
fn toggle_form(user: &BrowserUser, page_path: &str, is_enabled: bool) -> Markup {
    let action = if is_enabled { "disable" } else { "enable" };
    let label = if is_enabled { "Stop using everywhere" } else { "Use in all my workspaces" };
    user.action_form(page_path, &[("do", action)], "", html! { button.quiet { (label) } })
}

/// Enables or disables a skill in all of the user's workspaces, or changes it in the library.
pub async fn submit(Path(name): Path<String>, form: VerifiedForm) -> PageResult {
    let user = &form.user;
    let name: Name = name.parse()?;
    match form.text("do").as_str() {
        "enable" => {
            user.call(EnableSkills { names: [name.clone()].into(), global: true }).await?;
        }
        "disable" => {
            ok_if_gone(user.call(DisableSkill { name: name.clone(), global: true }).await)?;
        }
        "restore" => return skill_editor::restore(&name, &form).await,
        "update" => {
            let result_card = skill_install::update(Some(name.clone()), &form).await?;
            return Ok(skill_page(user, name, Some(result_card)).await?.into_response());
        }
        "delete" => {
            ok_if_gone(user.call(RemoveSkill { name }).await)?;
            return redirect("/skills");
        }
        _ => return Err(form.unknown_action()),
    }
    redirect(&format!("/skills/{name}"))
}
