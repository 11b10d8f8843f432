//! The library of skills. They are installed and edited from a terminal, where their files are.

use axum::extract::{Path, Query};
use maud::{Markup, html};
use serde::Deserialize;

use super::components::{Tone, badge, empty_state, heading, relative_time};
use super::extractors::{BrowserUser, VerifiedForm, redirect};
use super::layout::NavSection;
use super::{PageResult, markdown};
use crate::model::name::Name;
use crate::model::skill::{EnabledBy, SKILL_MD};
use crate::model::skill_md::SkillMd;
use crate::model::text;
use crate::ops::skills::{
    DisableSkill, EnableSkills, GetSkill, GetSkillFile, ListSkills, RemoveSkill, SearchSkills,
    SkillFile, SkillHistory,
};

const SHOWN_BYTES: usize = 256 << 10;
const SHOWN: u32 = 100;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct SkillsQuery {
    q: String,
}

pub async fn list(
    visitor: BrowserUser,
    Query(SkillsQuery { q }): Query<SkillsQuery>,
) -> PageResult<Markup> {
    let skills = match q.trim().to_owned() {
        query if query.is_empty() => visitor.call(ListSkills { limit: Some(SHOWN) }).await?,
        query => visitor.call(SearchSkills { query, limit: SHOWN, for_agent: false }).await?,
    };
    let content = html! {
        (heading("Skills", "The team's library, which every agent can load from.", html! {}))
        div.stack {
        @if !skills.is_empty() || !q.is_empty() {
            form.search role="search" {
                input type="search" name="q" value=(q) aria-label="Search the skills" placeholder="Search the skills";
                button.quiet { "Search" }
            }
        }
        @if skills.is_empty() && !q.trim().is_empty() {
            (empty_state("Nothing matches", "Search matches words, not meaning. Try others.", &[]))
        } @else if skills.is_empty() {
            (empty_state(
                "No skills yet",
                "Install some from a folder or a Git repository:",
                &[visitor.cli_command("skills install ./my-skills")],
            ))
        } @else {
            ul.rows { @for skill in &skills { li {
                div.grow {
                    a.cover href={ "/skills/" (skill.name) } { (skill.name) }
                    p.muted { (text::truncate(&skill.description, 240)) }
                }
                div.end {
                    @if skill.enabled.contains(&EnabledBy::Global) { (badge(Tone::Good, "everywhere")) }
                    span.muted { (relative_time(skill.updated_at)) }
                }
            } } }
            @if skills.len() == SHOWN as usize {
                p.muted { "These are the first " (SHOWN) ". Search to find the others." }
            }
        }
        }
    };
    Ok(visitor.render_page(NavSection::Skills, "Skills", content))
}

pub async fn show(visitor: BrowserUser, Path(name): Path<String>) -> PageResult<Markup> {
    let SkillHistory { skill, versions } = visitor.call(GetSkill { name: name.parse()? }).await?;
    let read = GetSkillFile {
        name: skill.name.clone(),
        version: skill.version.clone(),
        path: SKILL_MD.to_owned(),
    };
    let SkillFile { sizes, pieces } = visitor.call(read).await?;
    let source = text::decode(&pieces.concat()).unwrap_or_default();
    let body = SkillMd::parse(&source).map_or(source, |parsed| parsed.body);
    let path = format!("/skills/{}", skill.name);
    let (verb, label) = if skill.enabled.contains(&EnabledBy::Global) {
        ("disable", "Stop using everywhere")
    } else {
        ("enable", "Use in all my workspaces")
    };
    let content = html! {
        (heading(
            skill.name.as_str(),
            &skill.description,
            visitor.action_form(&path, &[("do", verb)], "", html! { button.quiet { (label) } }),
        ))
        div.session.after {
            section.card {
                h2 { (SKILL_MD) }
                (markdown::render(&text::truncate_middle(&body, SHOWN_BYTES), markdown::LineBreaks::Reflowed))
            }
            aside.stack aria-label="About this skill" {
                section {
                    h2 { "Files" }
                    @for (path, size) in &sizes {
                        p.line {
                            code.grow { (path) }
                            span.muted { (text::format_bytes(*size as u64)) }
                        }
                    }
                }
                section {
                    h2 { "Versions" }
                    @for version in &versions {
                        p.line {
                            code.grow { (format!("{:.8}", version.version)) }
                            span.muted { (version.author) ", " (relative_time(version.created_at)) }
                        }
                    }
                }
                p.muted {
                    "To edit it: " code {
                        (visitor.cli_command(&format!("skills pull {}", skill.name)))
                    }
                }
                (visitor.action_form(
                    &path,
                    &[("do", "delete")],
                    "Delete this skill and all its versions, for the whole team?",
                    html! { button.plain.danger { "Delete skill" } },
                ))
            }
        }
    };
    Ok(visitor.render_page(NavSection::Skills, skill.name.as_str(), content))
}

pub async fn submit(Path(name): Path<String>, form: VerifiedForm) -> PageResult {
    let (visitor, name): (_, Name) = (&form.user, name.parse()?);
    match &*form.text("do") {
        "enable" => {
            visitor.call(EnableSkills { names: [name.clone()].into(), global: true }).await?
        }
        "disable" => _ = visitor.call(DisableSkill { name: name.clone(), global: true }).await?,
        "delete" => {
            return visitor.call(RemoveSkill { name }).await.map(|()| redirect("/skills"))?;
        }
        _ => return Err(form.unknown_action()),
    }
    redirect(&format!("/skills/{name}"))
}
