//! Implements `cyborgy memory import`, which stores the notes in Markdown or JSON Lines files.

use std::path::{Path, PathBuf};

use clap::Args;
use serde::Serialize;

use super::note_file;
use crate::cli::ui::{OutputFormat, Ui};
use crate::client::AppContext;
use crate::error::{Error, Result};
use crate::model::mask::Secrets;
use crate::model::memory::{MemoryScope, NewNote};
use crate::model::{limits, text};
use crate::ops::memory::RememberAll;
use crate::sys::fs;

/// The largest number of notes that one transaction stores. It is small so that running agents
/// hardly have to wait for an import.
const MAX_BATCH_NOTES: usize = 250;

#[derive(Debug, Args)]
pub struct ImportArgs {
    /// Markdown such as CLAUDE.md or AGENTS.md, or `.jsonl` with `{"text": …}` on each line
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Keep them for this workspace (the default), or for you everywhere
    #[arg(long)]
    scope: Option<MemoryScope>,
    /// Add a word to find them by; repeatable
    #[arg(long = "tag", value_name = "TAG")]
    tags: Vec<String>,
    #[command(flatten)]
    format: OutputFormat,
}

/// The result of importing one file, as `--json` prints it.
#[derive(Serialize)]
struct ImportedFile {
    /// The path of the file, as it was given.
    name: String,
    /// The number of notes in the file.
    notes: usize,
    /// The number of those notes that were not already stored.
    new: usize,
}

/// Stores the notes in each file, and prints how many of them were new.
pub async fn run(args: ImportArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    // Every file is read before any note is stored, so that a mistake in one file imports nothing.
    let secrets = app.env.secrets();
    let mut files = Vec::new();
    for path in &args.files {
        let notes = read_notes(path, &args, &secrets)?;
        files.push((path.display().to_string(), notes));
    }

    let client = app.client()?;
    let mut report = Vec::new();
    for (name, notes) in files {
        let mut new_count = 0;
        for batch in notes.chunks(MAX_BATCH_NOTES) {
            new_count += client.call(RememberAll { notes: batch.to_vec() }).await?;
        }
        ui.status(format!("{name}: {}, {new_count} new", text::plural(notes.len(), "note")));
        report.push(ImportedFile { name, notes: notes.len(), new: new_count });
    }
    ui.json_if_requested(args.format, &report)
}

/// Reads the notes in a file, applies `--scope` and `--tag` to them, and redacts their secrets.
fn read_notes(path: &Path, args: &ImportArgs, secrets: &Secrets) -> Result<Vec<NewNote>> {
    let source = fs::read_text(path, limits::IMPORT_FILE_BYTES)?;
    let with_path = |error: Error| error.with_context(path.display());
    let mut notes = Vec::new();
    for mut note in parse_notes(path, &source).map_err(with_path)? {
        note.scope = args.scope.or(note.scope);
        note.tags.extend(args.tags.iter().cloned());
        notes.push(note.masked(secrets).normalized().map_err(with_path)?);
    }
    Ok(notes)
}

/// Parses `source` in the format that the extension of `path` indicates. For a `.txt` file or a
/// file with no extension, the format is guessed from the content.
fn parse_notes(path: &Path, source: &str) -> Result<Vec<NewNote>> {
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    match extension.as_str() {
        "jsonl" | "ndjson" | "json" => note_file::from_json_lines(source),
        "md" | "markdown" | "mdc" | "mdx" => note_file::from_markdown(source),
        "" | "txt" if looks_like_json(source) => note_file::from_json_lines(source),
        "" | "txt" => note_file::from_markdown(source),
        _ => Err(Error::invalid("the file is neither Markdown nor JSON Lines")
            .hint("if the file is in one of those formats, end its name in `.md` or `.jsonl`")),
    }
}

/// Returns whether `source` starts like a JSON object or an array of objects.
fn looks_like_json(source: &str) -> bool {
    source.trim_start_matches(['[', ' ', '\t', '\n']).starts_with('{')
}
