//! The forms that write a new skill, and that change a skill's files. Each change is a new version.

use axum::extract::{Path, Query};
use maud::{Markup, html};
use serde::Deserialize;
use serde_json::json;

use super::PageResult;
use super::components::{heading, hidden_field, text_area, url_with_query};
use super::extractors::{BrowserUser, VerifiedForm, redirect};
use super::layout::NavSection;
use crate::error::{Error, ErrorKind, Result};
use crate::model::limits;
use crate::model::name::Name;
use crate::model::skill::{SKILL_MD, SkillFileData, SkillFiles, may_hold_secrets};
use crate::ops::skills::{GetSkill, GetSkillFile, SaveSkill, SkillOrigin, read_files};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct EditorQuery {
    /// The path of the file to edit. It is empty for a new file.
    file: String,
}

/// Returns the address of the page that edits `file` of a skill, or adds a file if that is empty.
pub fn url(name: &Name, file: &str) -> String {
    url_with_query(&format!("/skills/{name}/edit"), &[("file", file)])
}

pub fn new_skill_form(user: &BrowserUser) -> Markup {
    html! {
        form.card.stack method="post" action="/skills" {
            h2.title { "Write a new skill" }
            (user.csrf_field())
            label { "Name" input name="name" required placeholder="release" autocapitalize="none"; }
            label { "What it does, and when an agent should use it" input name="description" required; }
            label { "Instructions" (text_area("instructions", 6, "")) }
            div.buttons { button { "Create skill" } }
        }
    }
}

/// Stores a new skill, and redirects to its page.
pub async fn create(form: VerifiedForm) -> PageResult {
    let name: Name = form.text("name").trim().parse()?;
    // A JSON string is also a YAML string.
    let description = json!(form.text("description").trim());
    let instructions = form.text("instructions");
    let skill_md =
        format!("---\nname: {}\ndescription: {description}\n---\n\n{instructions}\n", json!(name));
    let files = SkillFiles::default().with_file(SKILL_MD, skill_md);
    let if_taken = Error::conflict(format!("there is a skill named `{name}` already"));
    save(&form.user, &name, &files, None, if_taken.hint("choose another name")).await
}

/// Renders the form that edits one file of a skill, or adds one.
pub async fn show(
    user: BrowserUser,
    Path(name): Path<String>,
    Query(EditorQuery { file }): Query<EditorQuery>,
) -> PageResult<Markup> {
    let skill = user.call(GetSkill { name: name.parse()? }).await?.skill;
    let is_new = file.is_empty();
    let content = if is_new {
        Some(String::new())
    } else {
        read_text(&user, &skill.name, &skill.version, &file).await?
    };
    let title = if is_new { "A new file" } else { &file };
    let back_link =
        html! { a.button.quiet href={ "/skills/" (skill.name) } { "Back to " (skill.name) } };
    let page = html! {
        (heading(title, "Saving makes a new version of the skill, for the whole team.", back_link))
        form.card.stack method="post" {
            (user.csrf_field())
            (hidden_field("base_version", &skill.version))
            @if is_new {
                label {
                    "Path"
                    input name="new_path" required placeholder="references/checklist.md"
                        autocapitalize="none" spellcheck="false";
                }
            }
            @if let Some(content) = &content {
                label.source { "Text" (text_area("text", 18, content)) }
            } @else {
                p.muted { "This file is not UTF-8 text, or is too large to edit here." }
            }
            div.buttons.pinned {
                @if content.is_some() { button name="do" value="save" { "Save" } }
                @if !is_new && file != SKILL_MD {
                    button.quiet.danger name="do" value="delete" { "Delete file" }
                }
            }
        }
    };
    Ok(user.render_page(NavSection::Skills, title, page))
}

/// Saves, adds or deletes a file, and redirects to the skill's page.
pub async fn submit(
    Path(name): Path<String>,
    Query(EditorQuery { file }): Query<EditorQuery>,
    form: VerifiedForm,
) -> PageResult {
    let user = &form.user;
    let name: Name = name.parse()?;
    let base_version = form.text("base_version");
    let mut files = read_files(&name, &base_version, |op| user.call(op)).await?;
    let path = match form.non_empty("new_path") {
        Some(path) => check_new_path(path, &files)?,
        None => file,
    };
    let old_file = files.0.remove(&path);
    match form.text("do").as_str() {
        "save" => {
            let mut content = form.text("text");
            limits::PROMPT_BYTES.check(content.len())?;
            let has_crlf =
                |file: &SkillFileData| file.content.windows(2).any(|pair| pair == b"\r\n");
            if old_file.as_ref().is_some_and(has_crlf) {
                content = content.replace('\n', "\r\n");
            }
            let executable = old_file.map_or(content.starts_with("#!"), |file| file.executable);
            files.0.insert(path, SkillFileData { content: content.into_bytes(), executable });
        }
        "delete" => {}
        _ => return Err(form.unknown_action()),
    }
    save(user, &name, &files, Some(base_version), changed_meanwhile_error()).await
}

/// Makes the earlier version that the form names the current one, and redirects to the skill's page.
pub async fn restore(name: &Name, form: &VerifiedForm) -> PageResult {
    let files = read_files(name, &form.text("version"), |op| form.user.call(op)).await?;
    save(&form.user, name, &files, Some(form.text("base_version")), changed_meanwhile_error()).await
}

/// Returns the text of a skill's file, or `None` if it cannot be edited in a form.
async fn read_text(
    user: &BrowserUser,
    name: &Name,
    version: &str,
    path: &str,
) -> Result<Option<String>> {
    let request =
        GetSkillFile { name: name.clone(), version: version.to_owned(), path: path.to_owned() };
    let file = user.call(request).await?;
    let Some(size) = file.sizes.get(path) else {
        return Err(Error::not_found(format!("the skill `{name}` has no such file")));
    };
    let text = String::from_utf8(file.pieces.concat()).ok();
    Ok(text.filter(|text| *size <= limits::PROMPT_BYTES.max && !text.contains('\0')))
}

fn check_new_path(path: String, files: &SkillFiles) -> Result<String> {
    if may_hold_secrets(&path) {
        let error = Error::invalid(format!("`{path}` may hold secrets, which the team would get"));
        return Err(error.hint("keep secrets in each machine's variables"));
    }
    let is_inside = |inner: &str, outer: &str| {
        std::path::Path::new(&inner.to_lowercase()).starts_with(outer.to_lowercase())
    };
    if let Some(other) = files.0.keys().find(|old| is_inside(old, &path) || is_inside(&path, old)) {
        let error = Error::conflict(format!("the skill has a file `{other}` already"));
        return Err(error.hint("choose another path"));
    }
    Ok(path)
}

/// Stores `files` as an edit of `base_version`. Fails with `conflict` if the skill has another version.
async fn save(
    user: &BrowserUser,
    name: &Name,
    files: &SkillFiles,
    base_version: Option<String>,
    conflict: Error,
) -> PageResult {
    let origin = SkillOrigin::Edited(base_version);
    let request = SaveSkill { name: name.clone(), files: files.into(), origin, force: false };
    match user.call(request).await {
        Ok(_) => redirect(&format!("/skills/{name}")),
        Err(error) if error.kind == ErrorKind::Conflict => Err(conflict.into()),
        Err(error) => Err(error.into()),
    }
}

fn changed_meanwhile_error() -> Error {
    Error::conflict("someone has changed this skill since you opened it")
        .hint("copy your text, and open the page again")
}
