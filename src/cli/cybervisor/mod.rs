//! Defines the `cybervisor` command line and dispatches its subcommands.

mod inspect;
mod reporter;
mod run;
mod setup;
mod validate;

use std::io;
use std::path::{Path, PathBuf};

use clap::{Args, Command, Subcommand};

use super::{Exit, Ui};
use crate::client::AppContext;
use crate::error::{Error, Result};
use crate::model::{limits, text};

use crate::pipeline::tool_hook;
use crate::sys::fs;

/// The most characters that count as one word in a writing system without spaces, such as Chinese.
/// A longer text is taken to be a sentence rather than a mistyped command.
const MAX_UNSPACED_WORD_CHARS: usize = 3;

/// The length of the shortest prefix that counts as an abbreviation of a subcommand.
const MIN_ABBREVIATION_BYTES: usize = 3;

/// The subcommands that can be suggested in place of a mistyped one.
const SUBCOMMAND_NAMES: [&str; 9] =
    ["run", "resume", "status", "report", "diff", "undo", "init", "use", "validate"];

/// The commands of the Python cybervisor that this program lacks, with advice on what to do
/// instead.
const UNSUPPORTED_COMMANDS: [(&[&str], &str); 5] = [
    (
        &["serve", "submit", "attach", "cancel", "logs", "end"],
        "there is no daemon: start a run with `cybervisor \"the task\"`; its logs are in \
         .cybervisor/logs",
    ),
    (
        &["sandbox", "sandbox-service"],
        "every run is in a sandbox already; `--allow-write PATH` widens it",
    ),
    (&["doctor", "usage"], "`cyborgy doctor` and `cyborgy usage` report on your agents"),
    (&["completion"], "run `cyborgy completions SHELL`"),
    (&["restore-skills"], "skills are never moved, so there are none to restore"),
];

#[derive(Debug, Args)]
pub struct CybervisorArgs {
    #[command(flatten)]
    run: run::RunArgs,
    #[command(subcommand)]
    command: Option<Commands>,
}

#[derive(Debug, Subcommand)]
enum Commands {
    /// Take a task through the pipeline, as a bare PROMPT does
    Run(run::RunArgs),
    /// Continue the run that stopped or was killed in this folder
    Resume(run::ResumeArgs),
    /// Show a run's verdict, checks, changed files and cost, and what to do next
    Status(inspect::StatusArgs),
    /// Show all that, with each stage's findings and the output of failed checks
    Report(inspect::ReportArgs),
    /// Show what a run has changed, as a patch
    Diff(inspect::DiffArgs),
    /// Put the files that a run has changed back as they were; a second undo reverses that
    Undo(inspect::UndoArgs),
    /// Write a pipeline and its guidance files into this folder
    Init(setup::InitArgs),
    /// Choose the agent for stages that name none
    Use(setup::UseArgs),
    /// Find the mistakes in the pipeline and the global config
    Validate(validate::ValidateArgs),
    #[command(name = tool_hook::SUBCOMMAND, hide = true)]
    Hook { rules: PathBuf },
}

/// Builds the clap definition of the `cybervisor` command line.
pub fn command() -> Command {
    CybervisorArgs::augment_args(Command::default())
        .about("Take a task through a pipeline of agents, unattended")
        .override_usage("cybervisor [OPTIONS] [PROMPT]\n       cybervisor <COMMAND>")
        .arg_required_else_help(true)
        .disable_help_subcommand(true)
}

/// Runs the chosen subcommand, or starts a pipeline run if there is none.
pub async fn run(args: CybervisorArgs, app: &AppContext, ui: &Ui) -> Result<Exit> {
    if args.command.is_some() && args.run != run::RunArgs::default() {
        return Err(Error::usage("what comes before the command would have no effect")
            .hint("put options after the command, and a prompt in quotes"));
    }
    match args.command {
        None => {
            if let Some(prompt) = &args.run.prompt {
                reject_single_word_prompt(prompt)?;
            }
            return run::start(args.run, app, ui).await;
        }
        Some(Commands::Run(args)) => return run::start(args, app, ui).await,
        Some(Commands::Resume(args)) => return run::resume(args, app, ui).await,
        Some(Commands::Status(args)) => inspect::status(args, app, ui).await?,
        Some(Commands::Report(args)) => inspect::report(args, app, ui).await?,
        Some(Commands::Diff(args)) => inspect::diff(args, app, ui).await?,
        Some(Commands::Undo(args)) => inspect::undo(args, app, ui).await?,
        Some(Commands::Init(args)) => setup::init(args, app, ui)?,
        Some(Commands::Use(args)) => setup::set_default_agent(args, app, ui)?,
        Some(Commands::Validate(args)) => validate::run(args, app, ui)?,
        Some(Commands::Hook { rules }) => run_tool_hook(&rules, ui)?,
    }
    Ok(Exit::SUCCESS)
}

/// Runs the hook that Claude Code calls before a tool: reads the tool request from stdin, and
/// prints a response that may deny the call.
fn run_tool_hook(rules_file: &Path, ui: &Ui) -> Result<()> {
    // An unreadable request is treated as empty. The hook must not fail, because Claude Code would
    // either take the failure as an objection to the tool call or show it to the model.
    let request = fs::read_limited(io::stdin(), Path::new("stdin"), limits::AGENT_OUTPUT_BYTES)
        .unwrap_or_default();
    ui.json_line(&tool_hook::handle_request(rules_file, &request))
}

/// Fails if the prompt is a single word. Such a word is more likely to be a mistyped command than
/// a task that an agent should spend hours on.
fn reject_single_word_prompt(prompt: &str) -> Result<()> {
    let word = prompt.trim().to_lowercase();
    if !is_single_word(&word) {
        return Ok(());
    }
    let suggestion = suggest_command(&word);
    let quoted_prompt = text::shell_quote(prompt);
    let hint = format!("{suggestion} If it is the task, run `cybervisor run {quoted_prompt}`");
    Err(Error::usage(format!("`{}` is not a command", prompt.trim())).hint(hint))
}

fn is_single_word(text: &str) -> bool {
    if text.is_empty() || text.contains(char::is_whitespace) {
        return false;
    }
    // Some languages, such as Chinese and Japanese, write a whole sentence without a space.
    let is_unspaced_sentence = text.contains(crate::model::text::is_unspaced_script)
        && text.chars().count() > MAX_UNSPACED_WORD_CHARS;
    !is_unspaced_sentence
}

/// Returns a sentence that tells the user what to run instead of the unknown command `word`.
fn suggest_command(word: &str) -> String {
    let misspelled = text::closest_match(word, SUBCOMMAND_NAMES);
    let abbreviated = SUBCOMMAND_NAMES
        .into_iter()
        .find(|name| word.len() >= MIN_ABBREVIATION_BYTES && name.starts_with(word));
    if let Some(name) = misspelled.or(abbreviated) {
        return format!("did you mean `cybervisor {name}`?");
    }
    for (names, advice) in UNSUPPORTED_COMMANDS {
        if text::closest_match(word, names.iter().copied()).is_some() {
            return format!("{advice}.");
        }
    }
    "run `cybervisor --help`.".to_owned()
}
