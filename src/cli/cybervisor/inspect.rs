//! Implements the commands that act on a run afterwards: `status`, `report`, `diff` and `undo`.

use std::io::{self, IsTerminal};
use std::time::Duration;

use clap::Args;

use super::reporter::QUOTE_PREFIX;
use crate::checkpoint::PatchFormat;
use crate::cli::ui::{OutputFormat, Ui};
use crate::client::AppContext;
use crate::error::{Error, ErrorKind, Result};
use crate::model::{session, text};
use crate::ops::sessions::RecordRunUndo;
use crate::pipeline::report::{Block, Detail, Report};
use crate::pipeline::stored_run::{self, StoredRun, UndoResult};

/// How long an undo waits for the store.
const RECORD_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, Args)]
pub struct RunChoice {
    /// The run's id or branch [default: the latest in this folder or its worktrees]
    #[arg(long = "run", value_name = "ID")]
    pub name: Option<String>,
}

#[derive(Debug, Args)]
pub struct StatusArgs {
    #[command(flatten)]
    run: RunChoice,
    #[command(flatten)]
    format: OutputFormat,
}

#[derive(Debug, Args)]
pub struct UndoArgs {
    #[command(flatten)]
    run: RunChoice,
    /// Do nothing if the run is in this state already. A worker may have to repeat its request.
    #[arg(long, hide = true)]
    undone: Option<bool>,
    #[command(flatten)]
    format: OutputFormat,
}

#[derive(Debug, Args)]
pub struct ReportArgs {
    #[command(flatten)]
    run: RunChoice,
    /// Print Markdown, as in .cybervisor/report.md
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
    #[command(flatten)]
    format: OutputFormat,
}

#[derive(Debug, Args)]
pub struct DiffArgs {
    #[command(flatten)]
    run: RunChoice,
    /// Show only the number of changed lines in each file
    #[arg(long)]
    stat: bool,
    /// Show only what this attempt changed; its number is in the name of its log
    #[arg(long, value_name = "N")]
    attempt: Option<u32>,
}

impl RunChoice {
    fn find(&self, app: &AppContext) -> Result<StoredRun> {
        StoredRun::find(app, self.name.as_deref())
    }
}

/// Prints the short form of a run's report, and lists the folder's other runs.
pub async fn status(args: StatusArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let report = args.run.find(app)?.report().await?;
    ui.show(args.format, &report, |report| {
        ui.line(render_report(report, Detail::Brief))?;
        print_other_runs(&report.id, app, ui)
    })
}

/// Prints a run's whole report.
pub async fn report(args: ReportArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let report = args.run.find(app)?.report().await?;
    if args.markdown {
        return ui.stream(&report.to_markdown());
    }
    ui.show(args.format, &report, |report| ui.line(render_report(report, Detail::Full)))
}

/// Prints a run's changes as a patch.
pub async fn diff(args: DiffArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let run = args.run.find(app)?;
    let format = if args.stat {
        PatchFormat::Stat
    } else if io::stdout().is_terminal() {
        PatchFormat::Text
    } else {
        PatchFormat::Binary
    };
    let patch = run.patch(args.attempt, format).await?;
    if run.is_running()? {
        ui.status("The run is under way, so this is the work of its finished attempts.");
    }
    if patch.is_empty() {
        ui.status("No file was changed.");
    }
    ui.write_bytes(&patch)
}

/// Takes a run's changes back, or brings them back if they have been taken back.
pub async fn undo(args: UndoArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let run = args.run.find(app)?;
    if let Some(wanted) = args.undone
        && run.report().await?.is_undone == wanted
    {
        ui.status("That has been done already.");
        return record_undo(&run).await;
    }
    let result = run.undo().await?;
    // The run may never have been recorded, or its session may have been removed.
    if let Err(error) = record_undo(&run).await
        && error.kind != ErrorKind::NotFound
    {
        ui.warn(format!("the run's page does not show this: {}", error.message));
    }
    ui.json_if_requested(args.format, &result)?;
    let UndoResult {
        id,
        folder,
        is_undone,
        restored_files,
        edited_files,
        lost_files,
        moved_to,
        start_commit,
    } = result;
    let files = text::plural(restored_files.len(), "file");
    let command = if args.run.name.is_some() {
        format!("cybervisor undo --run {id}")
    } else {
        "cybervisor undo".to_owned()
    };
    let is_elsewhere = !app.env.cwd()?.starts_with(&folder);
    let files = if is_elsewhere { format!("{files} of {}", folder.display()) } else { files };
    if restored_files.is_empty() && lost_files.is_empty() {
        ui.status(format!("Run {id} has no changed file to restore."));
    } else if is_undone {
        ui.status(format!(
            "Restored {files} to the start of run {id}. Run `{command}` again to reverse that."
        ));
    } else {
        ui.status(format!(
            "Brought the work of run {id} back in {files}. Run `{command}` again to reverse that."
        ));
    }
    if !edited_files.is_empty() {
        ui.warn(format!(
            "that includes later edits to {}, which come back if you do",
            text::format_paths(&edited_files)
        ));
    }
    if let Some(dir) = moved_to {
        ui.warn(format!("what was in the way is now in {}", dir.display()));
    }
    if let Some(commit) = start_commit.filter(|_| is_undone) {
        // Without the folder, the command would move the user's own branch, and not the run's.
        let folder = text::shell_quote(&folder.to_string_lossy());
        ui.warn(format!(
            "commits are left as they are, so merging the branch still brings their changes; if all \
             that `git log {commit:.12}..` lists are the run's, drop them with \
             `git -C {folder} reset {commit:.12}`"
        ));
    }
    if !lost_files.is_empty() {
        let message = format!("there is no copy to restore of {}", text::format_paths(&lost_files));
        return Err(
            Error::failed(message).hint("restore them from a backup, or from another clone")
        );
    }
    Ok(())
}

/// Adds the run's new report to its session.
async fn record_undo(run: &StoredRun) -> Result<()> {
    let Some(session_key) = run.record.session_key.clone() else { return Ok(()) };
    let report = run.report().await?;
    let mut handle = stored_run::run_handle(&run.app, &run.record, Some(&report))?;
    handle.is_resumable &= !run.is_superseded;
    let request = RecordRunUndo { session_key, run: handle, report: report.to_markdown() };
    let recorded = tokio::time::timeout(RECORD_TIMEOUT, run.app.call(request)).await;
    recorded.unwrap_or_else(|_| Err(Error::failed("the store has not answered")))
}

/// Returns a report as text for a terminal.
pub fn render_report(report: &Report, detail: Detail) -> String {
    let mut output = String::new();
    let mut is_after_heading = false;
    for block in report.to_blocks(detail) {
        let continues_last_block = is_after_heading || matches!(block, Block::Quote(_));
        if !output.is_empty() {
            output += if continues_last_block { "\n" } else { "\n\n" };
        }
        is_after_heading = matches!(block, Block::Heading(_));
        output += &render_block(block);
    }
    output
}

fn render_block(block: Block) -> String {
    let lines: Vec<String> = match block {
        Block::Heading(title) => vec![format!("{}:", text::one_line(&title))],
        Block::Paragraph(sentence) => vec![sentence],
        Block::Fields(fields) => {
            let width = fields.iter().map(|(label, _)| label.len()).max().unwrap_or_default();
            fields.iter().map(|(label, value)| format!("{label:width$}  {value}")).collect()
        }
        Block::List(items) => {
            items.iter().map(|item| format!("  - {}", item.replace('\n', " "))).collect()
        }
        Block::Table { header, rows } => vec![Ui::format_table(header, &rows)],
        Block::Quote(quoted) => {
            quoted.lines().map(|line| format!("{QUOTE_PREFIX}{line}")).collect()
        }
    };
    lines.join("\n")
}

fn print_other_runs(shown_id: &str, app: &AppContext, ui: &Ui) -> Result<()> {
    let mut rows = Vec::new();
    for run in StoredRun::list(app)?.iter().filter(|run| run.record.id != shown_id) {
        let record = &run.record;
        let state = match &record.result {
            Some(result) => <&str>::from(result.verdict),
            None if run.is_running()? => "running",
            None => "unfinished",
        };
        let branch = record.worktree.as_ref().map(|worktree| worktree.branch.clone());
        let task = session::title_from_prompt(&record.objective);
        rows.push(vec![record.id.clone(), state.to_owned(), branch.unwrap_or_default(), task]);
    }
    if rows.is_empty() {
        return Ok(());
    }
    let table = Ui::format_table(&["ID", "VERDICT", "BRANCH", "TASK"], &rows);
    ui.line(format!("\nOther runs, which `--run` chooses:\n{table}"))
}
