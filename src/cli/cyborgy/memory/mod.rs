//! `cyborgy memory`.

mod import;

use std::path::Path;

use clap::{ArgGroup, Args, Subcommand};
use serde_json::json;

use super::comma_separated;
use crate::backend::AppContext;
use crate::cli::ui::{OutputFormat, Ui};
use crate::error::Result;
use crate::launch;
use crate::model::memory::{Memory, MemoryScope, NewNote};
use crate::model::{limits, text};
use crate::ops::memory::{
    EditMemory, ForgetMemory, ListMemories, PurgeMemory, Recall, Remember, RestoreMemory,
};
use crate::sys::fs;

/// How much of a note a table shows.
const TEXT_CHARS: usize = 1000;

#[derive(Debug, Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Store a note, and print its id
    Add(AddArgs),
    /// Find notes, the best match first
    Search(SearchArgs),
    /// List notes, the pinned first and then the newest
    List(ListArgs),
    /// Change a note
    Edit(EditArgs),
    /// Forget a note; it can be restored for 30 days
    Forget {
        #[command(flatten)]
        note: NoteIdArgs,
        /// Erase it for good, also if it was forgotten before
        #[arg(long)]
        purge: bool,
    },
    /// Bring back a forgotten or replaced note
    Restore(NoteIdArgs),
    /// Store the notes in Markdown or JSON Lines files
    Import(import::ImportArgs),
}

#[derive(Debug, Args)]
pub struct AddArgs {
    /// The note, or `-` to read it from stdin
    #[arg(allow_hyphen_values = true)]
    text: String,
    /// Keep it for this workspace (the default), or for you everywhere
    #[arg(long)]
    scope: Option<MemoryScope>,
    /// Add a word to find it by; repeatable
    #[arg(long = "tag", value_name = "TAG")]
    tags: Vec<String>,
    /// Put it first among the notes that agents get at launch
    #[arg(long)]
    pin: bool,
    /// Forget this older note in its favour
    #[arg(long, value_name = "ID")]
    replaces: Option<String>,
    #[command(flatten)]
    format: OutputFormat,
}

#[derive(Debug, Args)]
pub struct SearchArgs {
    /// Words, identifiers or paths; put `--` before one that starts with a hyphen
    #[arg(required = true)]
    query: Vec<String>,
    /// Show at most this many
    #[
        arg(
            long,
            value_name = "N",
            default_value_t = 10,
            value_parser = clap::value_parser!(u32).range(1..),
        )
    ]
    limit: u32,
    #[command(flatten)]
    format: OutputFormat,
}

#[derive(Debug, Args)]
pub struct ListArgs {
    /// Show only this scope
    #[arg(long)]
    scope: Option<MemoryScope>,
    /// Show the notes that can be restored
    #[arg(long)]
    forgotten: bool,
    /// Show at most this many
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    limit: Option<u32>,
    #[command(flatten)]
    format: OutputFormat,
}

#[derive(Debug, Args)]
#[command(group = ArgGroup::new("change").required(true).multiple(true))]
pub struct EditArgs {
    /// The note's id
    #[arg(index = 1)]
    id: String,
    /// The new text, or `-` to read it from stdin
    #[arg(index = 2, group = "change")]
    text: Option<String>,
    /// Move it to this scope
    #[arg(long, group = "change")]
    scope: Option<MemoryScope>,
    /// Replace its tags; repeatable, and `--tag ''` leaves none
    #[arg(long = "tag", value_name = "TAG", group = "change")]
    tags: Option<Vec<String>>,
    /// Put it first among the notes that agents get at launch
    #[arg(long, group = "change")]
    pin: bool,
    /// Undo `--pin`
    #[arg(long, group = "change", conflicts_with = "pin")]
    unpin: bool,
    #[command(flatten)]
    format: OutputFormat,
}

#[derive(Debug, Args)]
pub struct NoteIdArgs {
    /// The note's id
    id: String,
    #[command(flatten)]
    format: OutputFormat,
}

pub async fn run(command: Command, site: &AppContext, ui: &Ui) -> Result<()> {
    let confirm = |format, memory: Memory, status: String| {
        ui.status(status);
        ui.json_if_requested(format, &memory)
    };
    super::workspace::warn_if_workspace_changed(site, ui).await?;
    let secrets = site.env.secrets();
    match command {
        Command::Add(AddArgs { text, scope, tags, pin, replaces, format }) => {
            let note = NewNote {
                text: text_or_stdin(text)?,
                scope,
                tags: tags.into_iter().collect(),
                pinned: pin,
            };
            let typed = note.text.clone();
            let note = note.masked(&secrets);
            let had_secret = note.text != typed;
            let remembered = site.call(Remember { note, replaces }).await?;
            if had_secret {
                ui.warn("a secret in the note is hidden, as every agent here is given your notes");
            }
            if !remembered.is_new {
                ui.status("That note was already stored.");
            }
            ui.show(format, &remembered.memory, |memory| ui.line(&memory.id))
        }
        Command::Search(SearchArgs { query, limit, format }) => {
            let memories = site.call(Recall { query: query.join(" "), limit }).await?;
            ui.show(format, &memories, |memories| table(ui, memories, "No note matches."))
        }
        Command::List(ListArgs { scope, forgotten, limit, format }) => {
            let memories =
                site.call(ListMemories { scope, forgotten, limit, unpinned: false }).await?;
            let none = if forgotten {
                "No forgotten notes."
            } else {
                "No notes yet. Add one with `cyborgy memory add TEXT`."
            };
            ui.show(format, &memories, |memories| table(ui, memories, none))
        }
        Command::Edit(EditArgs { id, text, scope, tags, pin, unpin, format }) => {
            let text = text.map(text_or_stdin).transpose()?.map(|text| secrets.masked(&text));
            let tags = tags.map(|tags| tags.iter().map(|tag| secrets.masked(tag)).collect());
            let pinned = (pin || unpin).then_some(pin);
            let status = format!("Changed {id}.");
            confirm(
                format,
                site.call(EditMemory { base_digest: None, id, text, scope, tags, pinned }).await?,
                status,
            )
        }
        Command::Forget { note: NoteIdArgs { id, format }, purge: true } => {
            site.call(PurgeMemory { id: id.clone() }).await?;
            launch::discard_cached_notes(site)?;
            ui.status(format!("Erased {id}, with its earlier versions. A session or an agent's own transcript that quotes it still does."));
            ui.json_if_requested(format, &json!({"id": id, "purged": true}))
        }
        Command::Forget { note: NoteIdArgs { id, format }, purge: false } => {
            let status =
                format!("Forgot {id}. For 30 days, `cyborgy memory restore {id}` brings it back.");
            confirm(format, site.call(ForgetMemory { id }).await?, status)
        }
        Command::Restore(NoteIdArgs { id, format }) => {
            let status = format!("Restored {id}.");
            confirm(format, site.call(RestoreMemory { id }).await?, status)
        }
        Command::Import(args) => import::run(args, site, ui).await,
    }
}

fn text_or_stdin(text: String) -> Result<String> {
    if text == "-" {
        fs::read_text_from(std::io::stdin(), Path::new("stdin"), limits::NOTE_BYTES)
    } else {
        Ok(text)
    }
}

fn table(ui: &Ui, memories: &[Memory], when_empty: &str) -> Result<()> {
    let rows = memories.iter().map(|memory| {
        let marks = [(memory.pinned, "pinned"), (memory.scope == MemoryScope::User, "user")];
        let marks =
            marks.into_iter().filter(|(applies, _)| *applies).map(|(_, mark)| mark.to_owned());
        let marks = comma_separated(marks.chain(memory.tags.iter().map(|tag| format!("#{tag}"))));
        let note = text::truncate(&text::one_line(&memory.text), TEXT_CHARS).into_owned();
        [
            memory.id.clone(),
            memory.created_at.strftime("%F").to_string(),
            memory.agent.clone().unwrap_or_else(|| memory.author.clone()),
            if marks.is_empty() { note } else { format!("{note} [{marks}]") },
        ]
    });
    ui.table(["ID", "DATE", "BY", "NOTE"], rows, when_empty)
}
