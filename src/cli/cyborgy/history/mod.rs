//! Implements `cyborgy history`, which searches, shows and erases the agents' conversations.

mod usage;

use std::cell::OnceCell;
use std::num::NonZeroUsize;
use std::ops::ControlFlow;

use clap::{Args, Subcommand};
use indicatif::{ProgressBar, ProgressStyle};
use jiff::civil::Date;
use jiff::tz::Offset;
use jiff::{Span, Timestamp};
use serde_json::json;

use super::agent_parser;
use crate::agent::{Agent, AgentArgs};
use crate::cli::ui::{OutputFormat, Ui};
use crate::client::AppContext;
use crate::error::{Error, Result};
use crate::history::{Conversation, Filter, History, Hit, Message, SyncReport};
use crate::launch;
use crate::model::text;
use crate::sys::fs;

/// The number of bytes to read from which a progress bar is worth showing.
const MIN_PROGRESS_BYTES: u64 = 8 << 20;

#[derive(Debug, Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Find conversations by their words, the best first
    Search {
        /// The words to look for
        #[arg(value_name = "QUERY", required = true)]
        words: Vec<String>,
        #[command(flatten)]
        filter: FilterArgs,
        /// Show at most this many
        #[arg(long, value_name = "N", default_value = "10")]
        limit: NonZeroUsize,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// List conversations, the latest first
    List {
        #[command(flatten)]
        filter: FilterArgs,
        /// Show at most this many
        #[arg(long, value_name = "N", default_value = "20")]
        limit: NonZeroUsize,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Print a conversation's prompts, answers and commands
    Show {
        /// `last`, or the conversation's id, or the start of that
        id: String,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Show the tokens that all conversations have used, and their cost
    Usage(usage::UsageArgs),
    /// Read what is new now, and name the files that cannot be read; other commands do this too
    Sync(OutputFormat),
    /// Erase conversations from the index for good; the agents' own files stay
    Forget(ForgetArgs),
}

#[derive(Debug, Args)]
pub struct FilterArgs {
    /// Include every workspace, and not only this one
    #[arg(long)]
    all: bool,
    /// Include only this agent's
    #[arg(long, value_parser = agent_parser())]
    agent: Option<&'static Agent>,
    /// Include only those that were active in this time, such as 7d, or since this date
    #[arg(long, value_name = "WHEN", value_parser = parse_since)]
    since: Option<Timestamp>,
}

#[derive(Debug, Args)]
#[group(required = true, multiple = false)]
pub struct ForgetArgs {
    /// `last`, or the conversation's id, or the start of that
    id: Option<String>,
    /// Erase all those of this workspace
    #[arg(long)]
    workspace: bool,
    /// Erase all of them
    #[arg(long)]
    all: bool,
}

pub fn run(command: Command, app: &AppContext, ui: &Ui) -> Result<()> {
    match command {
        Command::Search { words, filter, limit, format } => {
            let selection = filter.to_filter(app)?;
            let search =
                |history: &History| history.search(&words.join(" "), &selection, limit.get());
            let (_history, hits, report) = open_with_progress(app, search)?;
            warn_of_unreadable_files(&report, ui);
            ui.show(format, &hits, |hits| print_hits(hits, &filter, ui))
        }
        Command::List { filter, limit, format } => {
            let limit = limit.get();
            let history = open(app, ui)?;
            let mut conversations =
                history.list(&filter.to_filter(app)?, limit.saturating_add(1))?;
            let has_more = conversations.len() > limit;
            conversations.truncate(limit);
            ui.show(format, &conversations, |conversations| {
                print_list(conversations, &filter, ui)
            })?;
            if has_more {
                ui.status(format!("These are the latest {limit}. `--limit N` shows more."));
            }
            Ok(())
        }
        Command::Show { id, format } => show(&id, format, app, ui),
        Command::Usage(args) => usage::run(&args, &open(app, ui)?, ui),
        Command::Sync(format) => sync(format, app, ui),
        Command::Forget(args) => forget(&args, app, ui),
    }
}

/// Opens the index and brings it up to date. Warns if a transcript is missing from it.
pub fn open(app: &AppContext, ui: &Ui) -> Result<History> {
    let (history, (), report) = open_with_progress(app, |_| Ok(()))?;
    warn_of_unreadable_files(&report, ui);
    Ok(history)
}

fn warn_of_unreadable_files(report: &SyncReport, ui: &Ui) {
    let unreadable_count = report.problems.iter().filter(|problem| problem.is_unreadable).count();
    if unreadable_count > 0 {
        let files = text::plural(unreadable_count, "file");
        ui.warn(format!("{files} of the agents cannot be read; `cyborgy history sync` says why"));
    }
}

/// Returns the conversation that the user has named: the last in this workspace, or any by its id.
pub fn find(history: &History, name: &str, app: &AppContext) -> Result<Conversation> {
    history.find(name, &this_workspace(app)?, &Filter::default())
}

/// Returns the text with which `agent`, started with `args`, carries on the conversation `name`.
pub fn hand_over(
    name: &str,
    agent: &Agent,
    args: &AgentArgs,
    app: &AppContext,
    ui: &Ui,
) -> Result<String> {
    let folder = agent.working_dir(args, &app.env)?;
    let app = &app.in_folder(&folder, app.role.clone());
    let history = open(app, ui)?;
    let conversation = find(&history, name, app)?;
    ui.status(format!("Carrying on {}", heading(&conversation)));
    let workspace_ids = this_workspace(app)?.workspace_ids.unwrap_or_default();
    if !conversation.workspace.as_ref().is_some_and(|id| workspace_ids.contains(id)) {
        ui.warn(
            "it is from another workspace, so the agent gets its summary, but cannot read the rest",
        );
    }
    history.hand_over(&conversation, agent.name, &fs::canonicalize_lenient(&folder))
}

/// Shows a progress bar if there is much to read. It appears only on a terminal.
fn open_with_progress<T>(
    app: &AppContext,
    query: impl Fn(&History) -> Result<T>,
) -> Result<(History, T, SyncReport)> {
    let progress_bar = OnceCell::new();
    let new_bar = |total_bytes| {
        let style =
            ProgressStyle::with_template("Reading conversations {wide_bar} {bytes}/{total_bytes}");
        ProgressBar::new(total_bytes)
            .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
    };
    let on_progress = |read_bytes, total_bytes| {
        if total_bytes >= MIN_PROGRESS_BYTES {
            progress_bar.get_or_init(|| new_bar(total_bytes)).set_position(read_bytes);
        }
    };
    let result = History::open_current(app, &on_progress, query);
    if let Some(progress_bar) = progress_bar.get() {
        progress_bar.finish_and_clear();
    }
    result
}

fn this_workspace(app: &AppContext) -> Result<Filter> {
    Filter::for_workspace(&app.client()?.caller.workspace, app)
}

impl FilterArgs {
    fn to_filter(&self, app: &AppContext) -> Result<Filter> {
        let filter = if self.all { Filter::default() } else { this_workspace(app)? };
        Ok(Filter { agent: self.agent.map(|agent| agent.name), since: self.since, ..filter })
    }

    /// Returns `sentence`, with the way to look further if there is one.
    fn explain_nothing(&self, sentence: &str) -> String {
        let mut explanation = sentence.to_owned();
        if self.agent.is_some() || self.since.is_some() {
            explanation += " with those options";
        }
        if !self.all {
            explanation += " in this workspace. `--all` looks in every one";
        }
        explanation + "."
    }
}

/// Parses a length of time before now, such as `7d` or `12h`, or the start of a day in UTC.
fn parse_since(text: &str) -> Result<Timestamp> {
    let now = Offset::UTC.to_datetime(Timestamp::now());
    let start = match (text.trim().parse::<Date>(), text.trim().parse::<Span>()) {
        (Ok(date), _) => Some(date.into()),
        (_, Ok(span)) => now.checked_sub(span.abs()).ok(),
        _ => None,
    };
    let invalid =
        || Error::usage("write it as 12h, 7d, 2w or 3mo, or as a date such as 2026-12-01");
    start.and_then(|start| Offset::UTC.to_timestamp(start).ok()).ok_or_else(invalid)
}

/// Describes a conversation on one line.
pub fn heading(conversation: &Conversation) -> String {
    let Conversation { id, agent, title, updated_at, .. } = conversation;
    format!("{id}  {agent}  {}  {title}", text::format_time(*updated_at))
}

fn print_hits(hits: &[Hit], filter: &FilterArgs, ui: &Ui) -> Result<()> {
    if hits.is_empty() {
        ui.status(filter.explain_nothing("No conversation has those words"));
    }
    let paragraphs: Vec<_> = hits.iter().map(|hit| describe_hit(hit, ui)).collect();
    ui.stream(&paragraphs.join("\n"))
}

/// Returns the lines that show a hit, each with its line break.
fn describe_hit(Hit { conversation, passages }: &Hit, ui: &Ui) -> String {
    let mut lines = format!("{}\n", heading(conversation));
    for passage in passages {
        lines += &format!("  {}: {}\n", passage.from, passage.text);
    }
    lines + &format!("  $ {}\n", resume_command(conversation, ui))
}

fn resume_command(conversation: &Conversation, ui: &Ui) -> String {
    let command = ui.rewrite_commands(&format!("`{}`", conversation.resume));
    text::one_line(&command[1..command.len() - 1])
}

fn print_list(conversations: &[Conversation], filter: &FilterArgs, ui: &Ui) -> Result<()> {
    let rows = conversations.iter().map(|conversation| {
        let Conversation { id, agent, title, folder, updated_at, .. } = conversation.clone();
        [id, agent, text::format_time(updated_at), folder.unwrap_or_default(), title]
    });
    let when_empty = filter.explain_nothing("There is no conversation");
    ui.table(["ID", "AGENT", "LAST ACTIVE", "FOLDER", "FIRST PROMPT"], rows, &when_empty)
}

fn show(name: &str, format: OutputFormat, app: &AppContext, ui: &Ui) -> Result<()> {
    let history = open(app, ui)?;
    let conversation = find(&history, name, app)?;
    let mut messages = Vec::new();
    history.read(&conversation, &Filter::default(), |event| {
        messages.push(Message::new(&event));
        ControlFlow::Continue(())
    })?;

    let mut whole = json!(conversation);
    whole["messages"] = json!(messages);
    ui.show(format, &whole, |_| {
        ui.fields(&[
            ("Conversation", conversation.id.clone()),
            ("Agent", conversation.agent.clone()),
            ("Folder", conversation.folder.clone().unwrap_or_default()),
            ("Started", text::format_time(conversation.started_at)),
            ("Last active", text::format_time(conversation.updated_at)),
            ("Resume", resume_command(&conversation, ui)),
        ])?;
        for Message { from, text, .. } in &messages {
            // Further lines are indented, so that no text can pose as another message.
            let lines: Vec<_> = text.trim_end().lines().collect();
            ui.line(format!("\n{from}: {}", lines.join("\n  ")))?;
        }
        Ok(())
    })
}

fn sync(format: OutputFormat, app: &AppContext, ui: &Ui) -> Result<()> {
    let (history, (), report) = open_with_progress(app, |_| Ok(()))?;
    for problem in &report.problems {
        ui.warn(&problem.message);
    }
    for folder in history.missing_excluded_folders() {
        let folder = folder.display();
        ui.warn(format!(
            "the excluded folder {folder} does not exist; check its name in config.toml"
        ));
    }
    let conversation_count = history.list(&Filter::default(), usize::MAX)?.len();
    ui.status(format!(
        "Read {}. The history has {}.",
        text::plural(report.read_count, "new or changed transcript"),
        text::plural(conversation_count, "conversation")
    ));
    let summary = json!({
        "read": report.read_count,
        "conversations": conversation_count,
        "problems": report.problems,
    });
    ui.json_if_requested(format, &summary)
}

fn forget(args: &ForgetArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    app.refuse_agent("erase the history")?;
    // What is the last conversation, and what belongs to a workspace, is known only after a sync.
    let needs_sync =
        args.workspace || args.id.as_ref().is_some_and(|id| id.trim().eq_ignore_ascii_case("last"));
    let history = if needs_sync || (History::is_turned_on(app)? && !args.all) {
        open(app, ui)
            .map_err(|error| error.hint("`forget --all` works without reading anything"))?
    } else {
        History::open(app)?
    };
    let count = match &args.id {
        Some(name) => forget_one(&history, &find(&history, name, app)?, ui)?,
        None if args.workspace => history.forget_matching(&this_workspace(app)?)?,
        None => history.forget_everything()?,
    };
    // A launch with `--from` has left a copy in its prompt.
    launch::discard_cached_notes(app)?;
    let conversations = text::plural(count, "conversation");
    ui.status(format!(
        "Erased {conversations} from the history. The agents' own files are as they were."
    ));
    Ok(())
}

/// Erases one conversation, and says where copies of it are left.
fn forget_one(history: &History, conversation: &Conversation, ui: &Ui) -> Result<usize> {
    let count = history.forget(conversation)?;
    ui.status(heading(conversation));
    for copy in history.copies_of(conversation)? {
        ui.warn(format!(
            "a fork shares its beginning; `cyborgy history forget {}` erases that",
            copy.id
        ));
    }
    if let Some(session) = &conversation.session {
        ui.warn(format!("its session has a copy; `cyborgy sessions remove {session}` erases that"));
    }
    Ok(count)
}
