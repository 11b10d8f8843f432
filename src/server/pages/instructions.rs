//! The card on which a user adds and removes the instructions that every agent follows.

use maud::{Markup, html};

use super::extractors::{BrowserUser, VerifiedForm, ok_if_gone};
use crate::error::{Error, Result};
use crate::model::instructions::Instructions;
use crate::model::text;
use crate::ops::instructions::{ListInstructions, RemoveInstructions, SaveInstructions};

const MAX_SUMMARY_CHARS: usize = 200;

pub async fn card(user: &BrowserUser) -> Result<Markup> {
    let all = user.call(ListInstructions).await?;
    Ok(html! {
        section.card.stack {
            h2.title { "Standing instructions" }
            p { "Every agent follows these files, in every project." }
            @for Instructions { name, text } in &all {
                @let button = html! { button.plain aria-label={ "Remove " (name) } { "Remove" } };
                div.line {
                    div.grow {
                        code { (name) }
                        p.muted { (text::truncate(text, MAX_SUMMARY_CHARS)) }
                    }
                    (user.action_form("/account", &[("do", "remove-instructions"), ("name", name)], "", button))
                }
            }
            details {
                summary { "Add a file, or replace its text" }
                form.stack method="post" action="/account" {
                    (user.csrf_field())
                    label {
                        "Its path"
                        input name="name" required placeholder="~/.claude/CLAUDE.md"
                            autocapitalize="none" spellcheck="false";
                    }
                    label {
                        "Its text, for the machines that do not have the file"
                        textarea name="text" rows="4" required {}
                    }
                    div.buttons { button name="do" value="add-instructions" { "Add" } }
                }
            }
        }
    })
}

pub async fn add(form: &VerifiedForm) -> Result<()> {
    let name = form.text("name").trim().to_owned();
    let is_in_a_home = name.starts_with("/home/") || name.starts_with("/root/");
    if is_in_a_home || !(name.starts_with("~/") || name.starts_with('/')) {
        let hint = "start it with `~/` for your home folder, or else with `/`";
        return Err(Error::invalid("that path would not hold on every machine").hint(hint));
    }
    let text = form.non_empty("text").ok_or_else(|| Error::invalid("the text is empty"))?;
    form.user.call(SaveInstructions(Instructions { name, text })).await
}

pub async fn remove(form: &VerifiedForm) -> Result<()> {
    ok_if_gone(form.user.call(RemoveInstructions { name: form.text("name") }).await)
}
