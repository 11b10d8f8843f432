//! Implements `cyborgy setup`, which brings in what the user's agents have, so that all of them get it.

mod findings;
mod record;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::json;

use self::findings::{Findings, FoundSkill};
use self::record::Record;
use super::skills::SaveBatch;
use super::{history, instructions, mcp};
use crate::cli::ui::{OutputFormat, Ui};
use crate::client::AppContext;
use crate::client::note_import::{self, NoteFile};
use crate::error::{Error, Result};
use crate::model::memory::{MemoryScope, NewNote};
use crate::model::{limits, note_file, text};
use crate::ops::memory::ListMemories;
use crate::ops::skills::{EnableSkills, ListSkills};
use crate::ops::workspace::SummarizeWorkspaces;
use crate::sys::fs;

/// The file in which Claude Code lists its other notes. It may hold short notes too.
const MEMORY_INDEX: &str = "MEMORY.md";

#[derive(Debug, Args)]
pub struct SetupArgs {
    /// Bring everything in without asking
    #[arg(long, short)]
    yes: bool,
    /// Also offer what was brought in before, even if you have removed it since
    #[arg(long)]
    again: bool,
    #[command(flatten)]
    format: OutputFormat,
}

/// Returns whether the agents have something to bring in, and `setup` has never done so.
pub fn is_worth_suggesting(app: &AppContext) -> bool {
    Record::read(app).is_ok_and(|record| !record.exists()) && Findings::is_anything_to_share(app)
}

/// Shows what the agents have, and brings in each kind of thing that the user agrees to.
pub async fn run(args: SetupArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    app.refuse_agent("run the setup")?;
    let mut record = Record::read(app)?;
    let stored_skills = app.call(ListSkills::default()).await?;
    let mut findings = Findings::search(app, stored_skills, mcp::find_user_servers(app, ui), ui)?;
    let known_count = if args.again { 0 } else { findings.remove_known(&record) };
    if known_count > 0 {
        let known = text::plural(known_count, "thing");
        ui.status(format!("Skipping {known} from an earlier setup. `--again` includes them."));
    }
    let rows = findings.rows(app);
    let mut objects = Vec::new();
    for [kind, name, scope, from] in &rows {
        objects.push(json!({"kind": kind, "name": name, "scope": scope, "from": from}));
    }
    let when_empty = "The agents have nothing new to bring in.";
    ui.show(args.format, &objects, |_| {
        ui.table(["WHAT", "NAME", "FOR", "FROM"], rows.clone(), when_empty)
    })?;
    if rows.is_empty() {
        return Ok(());
    }
    if !args.yes && !ui.can_ask() {
        return Err(Error::usage("nothing was brought in, as there is no terminal to ask on")
            .hint("add `--yes`"));
    }

    let is_agreed = |count: usize, question: &str| count > 0 && (args.yes || ui.confirm(question));
    let mut errors = Vec::new();
    let mut failure_count = 0;
    if let Some(remote) = app.backend.remote().filter(|_| !findings.skills.is_empty()) {
        ui.warn(format!("every user of {} can read the skills that you bring in", remote.address));
    }
    if is_agreed(findings.skills.len(), "Give the skills and slash commands to every agent?") {
        failure_count += add_skills(&findings.skills, &mut record, app, ui).await?;
    }
    if is_agreed(findings.instructions.len(), "Have every agent follow the instructions?") {
        for path in &findings.instructions {
            match instructions::add(path, app, ui).await {
                Ok(()) => record.versions.extend([findings::file_entry(path)]),
                Err(error) => errors.push(error),
            }
        }
    }
    if is_agreed(findings.memories.len(), "Let every agent recall the notes?") {
        for (project, files) in &findings.memories {
            errors.extend(add_notes(project, files, app, ui).await.err());
        }
    }
    let servers: Vec<_> =
        findings.servers.iter().filter(|server| server.definition.is_ok()).collect();
    if is_agreed(servers.len(), "Give the MCP servers to every agent?") {
        for server in servers {
            // A server that has changed in the agent's config replaces the copy from an earlier setup.
            let (origin, version) = findings::server_entry(server);
            let force = record.versions.contains_key(&origin);
            match server.add(None, force, app, ui).await {
                Ok(_) => record.versions.extend([(origin, version)]),
                Err(error) => errors.push(error),
            }
        }
    }
    if is_agreed(
        findings.transcript_count,
        "Index the conversations now, privately on this machine?",
    ) {
        errors.extend(history::open(app, ui).err());
    }

    for error in &errors {
        ui.error(error);
    }
    record.save()?;
    failure_count += errors.len();
    if failure_count > 0 {
        let message = format!(
            "{} could not be brought in; the rest was",
            text::plural(failure_count, "thing")
        );
        return Err(Error::failed(message));
    }
    ui.status(
        "Done. The agents' own files are as they were. `cyborgy workspace show` says what applies \
         here.",
    );
    Ok(())
}

/// Stores and enables the skills. Returns the number of those that could not be stored.
async fn add_skills(
    skills: &[FoundSkill],
    record: &mut Record,
    app: &AppContext,
    ui: &Ui,
) -> Result<usize> {
    let mut failure_count = 0;
    for global in [true, false] {
        let force = false;
        let mut batch = SaveBatch::new(app, ui, force)?;
        for FoundSkill { name, source, .. } in
            skills.iter().filter(|skill| skill.is_global == global)
        {
            batch.save_local(source, name).await?;
        }
        let names: BTreeSet<_> = batch.saved.iter().map(|saved| saved.name.clone()).collect();
        let saved = skills.iter().filter(|skill| names.contains(&skill.name));
        let entries: Vec<_> = saved.map(FoundSkill::entry).collect();
        batch.client.call(EnableSkills { names, global }).await?;
        record.versions.extend(entries);
        failure_count += batch.failure_count;
    }
    Ok(failure_count)
}

/// Stores the files of an agent's own notes in the workspace of the folder `project`.
async fn add_notes(project: &Path, paths: &[PathBuf], app: &AppContext, ui: &Ui) -> Result<()> {
    let client = app.client_in(project)?;
    let workspaces = client.call(SummarizeWorkspaces).await?;
    if workspaces.iter().any(|known| known.id == client.caller.workspace.id && known.is_shared) {
        ui.warn(format!(
            "left out the notes for {}, as you share that workspace and others would read them. \
             `cyborgy memory import FILE` there shares one",
            project.display()
        ));
        return Ok(());
    }

    let secrets = app.env.secrets();
    let mut files = Vec::new();
    for path in paths {
        let name = app.env.abbreviate_home(&fs::canonicalize_lenient(path));
        let prepare = |note: NewNote| note.masked(&secrets).normalized();
        let notes = read_memory_file(path)?.into_iter().map(prepare).collect::<Result<_>>();
        let notes = notes.map_err(|error| error.with_context(&name))?;
        files.push(NoteFile { source: Some(name.clone()), name, notes });
    }
    // The notes of a file that the agent has deleted are forgotten.
    let request = ListMemories { scope: Some(MemoryScope::Workspace), ..ListMemories::default() };
    let stored = client.call(request).await?;
    for name in stored.into_iter().filter_map(|note| note.source).collect::<BTreeSet<_>>() {
        let is_beside =
            |file: &NoteFile| Path::new(&file.name).parent() == Path::new(&name).parent();
        if files.iter().any(is_beside) && files.iter().all(|file| file.name != name) {
            files.push(NoteFile { source: Some(name.clone()), name, notes: Vec::new() });
        }
    }
    let report = note_import::store(&client, files, MemoryScope::Workspace).await?;
    let new_notes = text::plural(report.iter().map(|file| file.new).sum(), "new note");
    ui.status(format!("Stored {new_notes} for {}", project.display()));
    Ok(())
}

/// Returns the notes in one of Claude Code's files. A short file is one fact with its reasons.
fn read_memory_file(path: &Path) -> Result<Vec<NewNote>> {
    /// The size above which a file is taken to hold several facts.
    const MAX_SINGLE_NOTE_BYTES: usize = 2000;
    let text = fs::read_text(path, limits::IMPORT_MARKDOWN_BYTES)?;
    let body = text[note_file::front_matter_length(&text)..].trim();
    if !path.ends_with(MEMORY_INDEX) && (1..=MAX_SINGLE_NOTE_BYTES).contains(&body.len()) {
        return Ok(vec![NewNote::new(body)]);
    }
    let is_link_to_note = |line: &&str| line.starts_with("- [") && line.contains(".md)");
    let lines: Vec<_> = text.lines().filter(|line| !is_link_to_note(line)).collect();
    let has_text = lines.iter().any(|line| !line.trim().is_empty() && !line.starts_with('#'));
    if !has_text {
        return Ok(Vec::new());
    }
    note_file::from_markdown(&lines.join("\n")).map_err(|error| error.with_context(path.display()))
}
