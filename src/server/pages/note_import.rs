//! The form that imports the notes in an uploaded file.

use std::path::Path;

use maud::{Markup, html};

use super::components::{checkbox, hidden_field, result_card};
use super::extractors::{BrowserUser, VerifiedForm};
use crate::client::note_import::{self, NoteFile};
use crate::error::{Error, Result};
use crate::model::mask::Secrets;
use crate::model::memory::{MemoryScope, NewNote};
use crate::model::note_file::Format;
use crate::sys;

/// Renders the form. `scope_field` is the choice of where the notes apply.
pub fn render_form(user: &BrowserUser, workspace: &str, scope_field: Markup) -> Markup {
    html! {
        details.card {
            summary { "Import notes" }
            form.stack method="post" action="/import-notes" enctype="multipart/form-data" {
                (user.csrf_field())
                (hidden_field("workspace", workspace))
                label {
                    "A Markdown file, such as CLAUDE.md, or JSON Lines"
                    input type="file" name="file" required;
                }
                label { "Tags, with commas between them" input name="tags"; }
                (scope_field)
                (checkbox("replace", "Forget the notes that an earlier upload with this name had, and this lacks"))
                div.buttons { button { "Import" } }
            }
        }
    }
}

/// Stores the notes in the form's file, and returns a card that says how many were new.
pub async fn import(form: &mut VerifiedForm) -> Result<Markup> {
    let (name, content) = form.take_file()?;
    let with_name = |error: Error| error.with_context(&name);
    let format = Format::detect(Path::new(&name), &content).map_err(with_name)?;
    let scope = form.is_ticked("everywhere").then_some(MemoryScope::User);
    let tags = form.text("tags");
    let prepare = |mut note: NewNote| {
        note.scope = scope.or(note.scope);
        note.tags.extend(tags.split(',').map(str::to_owned));
        note.masked(&Secrets::default()).normalized()
    };
    let notes = format.parse(&content).map_err(with_name)?;
    let notes = notes.into_iter().map(prepare).collect::<Result<_>>().map_err(with_name)?;

    // The name of an upload says nothing of its folder, so it must not pass for a file in a project.
    let source = (format == Format::Markdown).then(|| format!("{name} (uploaded)"));
    let file = NoteFile { name, source, notes };
    let replaces_earlier = form.is_ticked("replace");
    let client = form.user.client_in(&form.text("workspace"));
    let imported = sys::run_detached(async move {
        let client = client.as_client();
        let mut removed = 0;
        if replaces_earlier {
            removed =
                note_import::forget_removed(&client, &file, scope.unwrap_or_default()).await?;
        }
        note_import::add(&client, &file, removed).await
    });
    let imported = imported.await?;
    let mut lines = vec![imported.to_string()];
    if imported.removed > 0 {
        lines.push("Those are now under Forgotten notes, where you can restore them.".to_owned());
    }
    Ok(result_card("Imported", &lines))
}
