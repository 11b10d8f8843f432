//! `cyborgy memory import`.

use std::path::{Path, PathBuf};

use clap::Args;
use serde::Serialize;

use crate::backend::AppContext;
use crate::cli::ui::{OutputFormat, Ui};
use crate::error::{Error, Result};
use crate::model::mask::Secrets;
use crate::model::memory::{MemoryScope, NewNote};
use crate::model::{limits, note_file, text};
use crate::ops::memory::RememberAll;
use crate::sys::fs;

/// Notes stored by one transaction: few enough that running agents hardly wait for it.
const BATCH: usize = 250;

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

#[derive(Serialize)]
struct Imported {
    name: String,
    notes: usize,
    new: usize,
}

pub async fn run(args: ImportArgs, site: &AppContext, ui: &Ui) -> Result<()> {
    // Every file is read before any is stored, so that a mistake imports nothing.
    let secrets = site.env.secrets();
    let read = |path: &PathBuf| {
        read(path, &args, &secrets).map(|notes| (path.display().to_string(), notes))
    };
    let files: Vec<_> = args.files.iter().map(read).collect::<Result<_>>()?;

    let client = site.client()?;
    let mut report = Vec::new();
    for (name, notes) in files {
        let mut new = 0;
        for batch in notes.chunks(BATCH) {
            new += client.call(RememberAll { notes: batch.to_vec() }).await?;
        }
        ui.status(format!("{name}: {}, {new} new", text::plural(notes.len(), "note")));
        report.push(Imported { name, notes: notes.len(), new });
    }
    ui.json_if_requested(args.format, &report)
}

fn read(path: &Path, args: &ImportArgs, secrets: &Secrets) -> Result<Vec<NewNote>> {
    let source = fs::read_text(path, limits::IMPORT_FILE_BYTES)?;
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let notes = match extension.as_str() {
        "jsonl" | "ndjson" | "json" => note_file::from_json_lines(&source),
        "md" | "markdown" | "mdc" | "mdx" => note_file::from_markdown(&source),
        "" | "txt" if source.trim_start_matches(['[', ' ', '\t', '\n']).starts_with('{') => {
            note_file::from_json_lines(&source)
        }
        "" | "txt" => note_file::from_markdown(&source),
        _ => Err(Error::invalid("it is neither Markdown nor JSON Lines")
            .hint("if it is, end its name in `.md` or `.jsonl`")),
    };
    let with_options = |mut note: NewNote| {
        note.scope = args.scope.or(note.scope);
        note.tags.extend(args.tags.iter().cloned());
        note.masked(secrets).normalized()
    };
    notes
        .and_then(|notes| notes.into_iter().map(with_options).collect())
        .map_err(|error| error.with_context(path.display()))
}
