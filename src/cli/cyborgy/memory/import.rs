//! Implements `cyborgy memory import`, which stores the notes in Markdown or JSON Lines files.

use std::path::{Path, PathBuf};

use clap::Args;

use crate::cli::ui::{OutputFormat, Ui};
use crate::client::AppContext;
use crate::client::note_import::{self, NoteFile};
use crate::error::{Error, Result};
use crate::model::memory::MemoryScope;
use crate::model::{limits, note_file};
use crate::project::Project;
use crate::sys::{fs, git, markdown_imports};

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

    let report = note_import::store(&app.client()?, files, args.scope.unwrap_or_default()).await?;
    for file in &report {
        ui.status(file.to_string());
    }
    ui.json_if_requested(args.format, &report)
}

/// Reads the notes in a file, in the format that its extension indicates, and in the files that it
/// imports.
fn read_files(path: &Path, args: &ImportArgs, app: &AppContext, ui: &Ui) -> Result<Vec<NoteFile>> {
    let name = path.display().to_string();
    if note_file::is_markdown(path) {
        return read_markdown_files(path, args, app, ui);
    }
    let text = fs::read_text(path, limits::IMPORT_FILE_BYTES)?;
    let with_name = |error: Error| error.with_context(&name);
    let format = note_file::Format::detect(path, &text).map_err(with_name)?;
    // A pipe cannot be read twice, and is not the same file the next time.
    if format == note_file::Format::Markdown && path.is_file() && !path.starts_with("/dev") {
        return read_markdown_files(path, args, app, ui);
    }
    let notes = format.parse(&text).map_err(with_name)?;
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
