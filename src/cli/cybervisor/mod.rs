//! `cybervisor`.

mod reporter;
mod run;
mod setup;
mod validate;

use std::io;
use std::path::{Path, PathBuf};

use clap::{Args, Command, Subcommand};

use super::{Exit, Ui};
use crate::backend::AppContext;
use crate::error::{Error, Result};
use crate::model::{limits, text, tokenizer};
use crate::pipeline::{self, tool_hook};
use crate::sys::fs;

/// In a script with no spaces, a longer text is a sentence and no command.
const LONGEST_UNSPACED_WORD: usize = 3;

/// Commands of the Python cybervisor that are not here, and what takes their place.
const ABSENT: [(&[&str], &str); 5] = [
    (
        &["serve", "submit", "attach", "status", "cancel", "logs", "end"],
        "there is no daemon: start a run with `cybervisor \"the task\"`; its logs are in \
         .cybervisor/logs",
    ),
    (
        &["sandbox", "sandbox-service"],
        "there is no sandbox: run in a container to confine the agents",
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
    Resume(run::RunOptions),
    /// Write a pipeline and its guidance files into this folder
    Init(setup::InitArgs),
    /// Choose the agent for stages that name none
    Use(setup::UseArgs),
    /// Find the mistakes in the pipeline and the global config
    Validate(validate::ValidateArgs),
    #[command(name = tool_hook::SUBCOMMAND, hide = true)]
    Hook { rules: PathBuf },
}

pub fn command() -> Command {
    CybervisorArgs::augment_args(Command::default())
        .about("Take a task through a pipeline of agents, unattended")
        .override_usage("cybervisor [OPTIONS] [PROMPT]\n       cybervisor <COMMAND>")
        .arg_required_else_help(true)
        .disable_help_subcommand(true)
}

pub async fn run(args: CybervisorArgs, site: &AppContext, ui: &Ui) -> Result<Exit> {
    if args.command.is_some() && args.run != run::RunArgs::default() {
        return Err(Error::usage("what comes before the command would have no effect")
            .hint("put options after the command, and a prompt in quotes"));
    }
    match args.command {
        None => {
            args.run.prompt.as_deref().map_or(Ok(()), refuse_stray_command)?;
            return run::start(args.run, site, ui).await;
        }
        Some(Commands::Run(args)) => return run::start(args, site, ui).await,
        Some(Commands::Resume(controls)) => return run::resume(controls, site, ui).await,
        Some(Commands::Init(args)) => setup::init(args, site, ui)?,
        Some(Commands::Use(args)) => setup::set_default_agent(args, site, ui)?,
        Some(Commands::Validate(args)) => validate::run(args, site, ui)?,
        Some(Commands::Hook { rules }) => {
            // Claude Code takes a hook's failure for an objection, or shows it to the model.
            let request =
                fs::read_limited(io::stdin(), Path::new("stdin"), limits::AGENT_OUTPUT_BYTES);
            ui.json_line(&tool_hook::handle_request(&rules, &request.unwrap_or_default()))?
        }
    }
    Ok(Exit::SUCCESS)
}

/// Refuses a single word, which is more often meant as a command than as hours of an agent's work.
fn refuse_stray_command(prompt: &str) -> Result<()> {
    let word = prompt.trim().to_lowercase();
    let commands = ["run", "resume", "init", "use", "validate"];
    let shortened =
        commands.into_iter().find(|command| word.len() >= 3 && command.starts_with(&word));
    let absent = ABSENT
        .iter()
        .find(|(names, _)| text::closest_match(&word, names.iter().copied()).is_some());
    let step = match (text::closest_match(&word, commands).or(shortened), absent) {
        // Chinese and Japanese, among others, write a whole sentence with no space.
        _ if word.is_empty()
            || word.contains(char::is_whitespace)
            || (word.contains(tokenizer::is_unspaced_script)
                && word.chars().count() > LONGEST_UNSPACED_WORD) =>
        {
            return Ok(());
        }
        (Some(meant), _) => format!("did you mean `cybervisor {meant}`?"),
        (None, Some((_, instead))) => format!("{instead}."),
        (None, None) => "run `cybervisor --help`.".to_owned(),
    };
    let hint =
        format!("{step} If it is the task, run `cybervisor run {}`", pipeline::shell_quote(prompt));
    Err(Error::usage(format!("`{}` is not a command", prompt.trim())).hint(hint))
}
