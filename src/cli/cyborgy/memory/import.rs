//! Implements `cyborgy memory import`, which stores the notes in Markdown or JSON Lines files.

use std::path::{Path, PathBuf};

use clap::Args;
use serde::Serialize;

use crate::cli::ui::{OutputFormat, Ui};
use crate::client::{AppContext, BackendClient};
use crate::error::{Error, Result};
use crate::model::memory::{MemoryScope, NewNote};
use crate::model::{limits, note_file, text};
use crate::ops::memory::{ForgetRemovedNotes, RememberAll};
use crate::project::Project;
use crate::sys::{fs, git, markdown_imports};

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
    /// Keep the notes that an earlier import took from the same Markdown file
    #[arg(long)]
    append: bool,
    #[command(flatten)]
    format: OutputFormat,
}

/// The notes of one file.
pub struct NoteFile {
    /// The file's path as it is shown.
    pub name: String,
    /// The name under which the notes are stored, if they replace those of an earlier import.
    pub source: Option<String>,
    pub notes: Vec<NewNote>,
}

/// The result of importing one file, as `--json` prints it.
#[derive(Serialize)]
pub struct ImportedFile {
    name: String,
    /// The number of notes in the file.
    notes: usize,
    /// The number of those notes that were not already stored.
    pub new: usize,
    /// The number of notes that were forgotten because the file no longer has them.
    removed: usize,
}

/// Stores the notes in each file, and prints how many of them were new.
pub async fn run(args: ImportArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    // Every file is read before any note is stored, so that a mistake in one file imports nothing.
    let secrets = app.env.secrets();
    let mut files: Vec<NoteFile> = Vec::new();
    for path in &args.files {
        for mut file in read_files(path, &args, app, ui)? {
            for note in &mut file.notes {
                note.scope = args.scope.or(note.scope);
                note.tags.extend(args.tags.iter().cloned());
                let prepared = std::mem::take(note).masked(&secrets).normalized();
                *note = prepared.map_err(|error| error.with_context(&file.name))?;
            }
            if file.source.is_none() || files.iter().all(|other| other.source != file.source) {
                files.push(file);
            }
        }
    }

    let report = store(&app.client()?, files, args.scope.unwrap_or_default()).await?;
    for ImportedFile { name, notes, new, removed } in &report {
        let removed =
            if *removed > 0 { format!(", {removed} no longer there") } else { String::new() };
        ui.status(format!("{name}: {}, {new} new{removed}", text::plural(*notes, "note")));
    }
    ui.json_if_requested(args.format, &report)
}

/// Stores the notes of `files`, which are masked and normalized, in place of their earlier ones in `scope`.
pub async fn store(
    client: &BackendClient<'_>,
    files: Vec<NoteFile>,
    scope: MemoryScope,
) -> Result<Vec<ImportedFile>> {
    // All removals come first, so that a note which has moved from one file to another is kept.
    let mut report = Vec::new();
    for NoteFile { name, source, notes } in &files {
        let mut removed = 0;
        if let Some(source) = source.clone() {
            let current_digests =
                notes.iter().map(|note| text::short_digest([&note.text])).collect();
            removed = client.call(ForgetRemovedNotes { source, scope, current_digests }).await?;
        }
        report.push(ImportedFile { name: name.clone(), notes: notes.len(), new: 0, removed });
    }
    for (file, imported) in files.iter().zip(&mut report) {
        for batch in file.notes.chunks(MAX_BATCH_NOTES) {
            let request = RememberAll { notes: batch.to_vec(), source: file.source.clone() };
            imported.new += client.call(request).await?;
        }
    }
    Ok(report)
}

/// Reads the notes in a file, in the format that its extension indicates, and in the files that it
/// imports. For a `.txt` file or a file with no extension, the format is guessed from the content.
fn read_files(path: &Path, args: &ImportArgs, app: &AppContext, ui: &Ui) -> Result<Vec<NoteFile>> {
    let name = path.display().to_string();
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    if note_file::is_markdown(path) {
        return read_markdown_files(path, args, app, ui);
    }
    let text = fs::read_text(path, limits::IMPORT_FILE_BYTES)?;
    let notes = match extension.as_str() {
        "jsonl" | "ndjson" | "json" => note_file::from_json_lines(&text),
        "" | "txt" if looks_like_json(&text) => note_file::from_json_lines(&text),
        // A pipe cannot be read twice, and is not the same file the next time.
        "" | "txt" if path.is_file() && !path.starts_with("/dev") => {
            return read_markdown_files(path, args, app, ui);
        }
        "" | "txt" => note_file::from_markdown(&text),
        _ => Err(Error::invalid("the file is neither Markdown nor JSON Lines")
            .hint("if the file is in one of those formats, end its name in `.md` or `.jsonl`")),
    };
    let notes = notes.map_err(|error| error.with_context(&name))?;
    Ok(vec![NoteFile { name, source: None, notes }])
}

fn read_markdown_files(
    path: &Path,
    args: &ImportArgs,
    app: &AppContext,
    ui: &Ui,
) -> Result<Vec<NoteFile>> {
    let project = Project::without_file(app, app.env.cwd()?);
    // A cloned repository's file must not bring in whatever else is on this machine.
    let folder = fs::canonicalize_lenient(&app.env.cwd()?.join(path).with_file_name(""));
    let root = git::project_root(&folder);
    let may_follow = |import: &Path| {
        let is_allowed = import.starts_with(&root) && note_file::is_markdown(import);
        if !is_allowed {
            ui.warn(format!(
                "did not follow the import of {}, which is not Markdown in {}",
                import.display(),
                root.display()
            ));
        }
        is_allowed
    };

    let mut files = Vec::new();
    for file in markdown_imports::read(&app.env, path, limits::IMPORT_FILE_BYTES, &may_follow)? {
        let name = if files.is_empty() {
            path.display().to_string()
        } else {
            project.source_name(&file.path)
        };
        let source = match args.scope.unwrap_or_default() {
            MemoryScope::Workspace => project.source_name(&file.path),
            MemoryScope::User => app.env.abbreviate_home(&file.path),
        };
        let notes =
            note_file::from_markdown(&file.text).map_err(|error| error.with_context(&name))?;
        files.push(NoteFile { name, source: Some(source).filter(|_| !args.append), notes });
    }
    Ok(files)
}

/// Returns whether `source` starts like a JSON object or an array of objects.
fn looks_like_json(source: &str) -> bool {
    source.trim_start_matches(['[', ' ', '\t', '\n']).starts_with('{')
}
