//! Implements `cyborgy memory`, which stores, searches, edits and forgets notes.

#[cfg(test)]
mod fuzz;
mod hook;
mod import;
mod model;

use std::path::Path;

use clap::{ArgGroup, Args, Subcommand};
use serde_json::json;

use super::comma_separated;
use crate::cli::ui::{OutputFormat, Ui};
use crate::client::AppContext;
use crate::error::Result;
use crate::launch;
use crate::model::memory::{Memory, MemoryScope, NewNote};
use crate::model::{age, limits, text};
use crate::ops::memory::{
    EditMemory, ForgetMemory, ListMemories, PurgeMemory, Recall, Remember, RestoreMemory,
};
use crate::project::Project;
use crate::sys::fs;

/// The length at which the text of a note is truncated in a table.
const MAX_TABLE_NOTE_CHARS: usize = 1000;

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
    /// Install or remove the model with which notes are found by their meaning
    #[command(subcommand)]
    Model(model::Command),
    /// Answer an agent's prompt hook with the notes that match the prompt
    #[command(hide = true)]
    Hook,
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
    #[arg(
        long,
        value_name = "N",
        default_value_t = 10,
        value_parser = clap::value_parser!(u32).range(1..),
    )]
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

/// Runs a subcommand of `cyborgy memory`.
pub async fn run(command: Command, app: &AppContext, ui: &Ui) -> Result<()> {
    if !matches!(command, Command::Model(_) | Command::Hook) {
        super::workspace::warn_if_workspace_changed(app, ui).await?;
    }
    match command {
        Command::Add(args) => add(args, app, ui).await,
        Command::Search(args) => search(args, app, ui).await,
        Command::List(args) => list(args, app, ui).await,
        Command::Edit(args) => edit(args, app, ui).await,
        Command::Forget { note, purge: true } => purge(note, app, ui).await,
        Command::Forget { note, purge: false } => forget(note, app, ui).await,
        Command::Restore(args) => restore(args, app, ui).await,
        Command::Import(args) => import::run(args, app, ui).await,
        Command::Model(command) => model::run(command, app, ui).await,
        Command::Hook => hook::run(app, ui).await,
    }
}

/// Stores a note with its secrets redacted, and prints its id.
async fn add(args: AddArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let AddArgs { text, scope, tags, pin, replaces, format } = args;
    let secrets = app.env.secrets();
    let text = text_or_stdin(text)?;
    let note = NewNote { text: text.clone(), scope, tags: tags.into_iter().collect(), pinned: pin };
    let note = note.masked(&secrets);
    let had_secret = note.text != text;

    let stored = app.call(Remember { note, replaces }).await?;
    if had_secret {
        ui.warn("a secret in the note is hidden, as every agent here is given your notes");
    }
    if !stored.is_new {
        ui.status("That note was already stored.");
    }
    if let Some(similar) = &stored.similar {
        let id = &similar.id;
        ui.status(format!(
            "Note {id} says nearly the same: {}\nIf that is outdated, run `cyborgy memory forget {id}`.",
            text::truncate(&text::one_line(&similar.text), MAX_TABLE_NOTE_CHARS)
        ));
    }
    ui.show(format, &stored.memory, |memory| ui.line(&memory.id))
}

async fn search(args: SearchArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let SearchArgs { query, limit, format } = args;
    let project = Project::find(app, app.env.cwd()?)?;
    let memories = project.recall(&app.client()?, Recall { query: query.join(" "), limit }).await?;
    ui.show(format, &memories, |memories| print_table(ui, memories, "No note matches."))
}

async fn list(args: ListArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let ListArgs { scope, forgotten, limit, format } = args;
    let memories =
        app.call(ListMemories { scope, forgotten, limit, ..ListMemories::default() }).await?;
    let empty_message = if forgotten {
        "No forgotten notes."
    } else {
        "No notes yet. Add one with `cyborgy memory add TEXT`."
    };
    ui.show(format, &memories, |memories| print_table(ui, memories, empty_message))
}

/// Changes the given parts of a note. Secrets in the new text and tags are redacted.
async fn edit(args: EditArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let EditArgs { id, text, scope, tags, pin, unpin, format } = args;
    let secrets = app.env.secrets();
    let text = match text {
        Some(text) => Some(secrets.masked(&text_or_stdin(text)?)),
        None => None,
    };
    let tags = tags.map(|tags| tags.iter().map(|tag| secrets.masked(tag)).collect());
    let pinned = if pin || unpin { Some(pin) } else { None };

    let request = EditMemory { base_digest: None, id, text, scope, tags, pinned };
    let memory = app.call(request).await?;
    ui.status(format!("Changed {}.", memory.id));
    ui.json_if_requested(format, &memory)
}

/// Erases a note and its earlier versions permanently, and discards the cached notes.
async fn purge(args: NoteIdArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let NoteIdArgs { id, format } = args;
    let id = app.call(PurgeMemory { id }).await?;
    launch::discard_cached_notes(app)?;
    ui.status(format!(
        "Erased {id}, with its earlier versions. A session or an agent's own transcript that \
         quotes it still does."
    ));
    ui.json_if_requested(format, &json!({"id": id, "purged": true}))
}

/// Forgets a note in a way that [`restore`] can undo.
async fn forget(args: NoteIdArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let NoteIdArgs { id, format } = args;
    let memory = app.call(ForgetMemory { id }).await?;
    let id = &memory.id;
    ui.status(format!("Forgot {id}. For 30 days, `cyborgy memory restore {id}` brings it back."));
    ui.json_if_requested(format, &memory)
}

/// Brings back a note that was forgotten or replaced.
async fn restore(args: NoteIdArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let NoteIdArgs { id, format } = args;
    let memory = app.call(RestoreMemory { id: id.clone() }).await?;
    ui.status(format!("Restored {id}."));
    ui.json_if_requested(format, &memory)
}

/// Returns `text`, or the content of stdin if `text` is `-`.
fn text_or_stdin(text: String) -> Result<String> {
    if text == "-" {
        fs::read_text_from(std::io::stdin(), Path::new("stdin"), limits::NOTE_BYTES)
    } else {
        Ok(text)
    }
}

fn print_table(ui: &Ui, memories: &[Memory], empty_message: &str) -> Result<()> {
    let rows = memories.iter().map(|memory| {
        [
            memory.id.to_string(),
            memory.created_at.strftime("%F").to_string(),
            age::describe(memory.created_at).replace(" ago", ""),
            memory.agent.clone().unwrap_or_else(|| memory.author.clone()),
            format_note(memory),
        ]
    });
    ui.table(["ID", "DATE", "AGE", "BY", "NOTE"], rows, empty_message)
}

/// Formats a note as one line, followed by labels such as `[pinned, user, #tag]` if it has any.
fn format_note(memory: &Memory) -> String {
    let mut labels = Vec::new();
    if memory.pinned {
        labels.push("pinned".to_owned());
    }
    if memory.scope == MemoryScope::User {
        labels.push("user".to_owned());
    }
    for tag in &memory.tags {
        labels.push(format!("#{tag}"));
    }
    labels.extend(memory.source.iter().map(|source| format!("from {source}")));

    let line = text::truncate(&text::one_line(&memory.text), MAX_TABLE_NOTE_CHARS).into_owned();
    if labels.is_empty() {
        return line;
    }
    format!("{line} [{}]", comma_separated(labels))
}
