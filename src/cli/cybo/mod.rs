//! `cybo`.

mod chat;
mod doctor;
mod init;
mod model;
mod registry;

use std::ffi::OsString;

use clap::{Args, Command, Subcommand};

use super::ui::OutputFormat;
use super::{Exit, Ui, engine_parser};
use crate::agent::{Agent, Engine};
use crate::backend::AppContext;
use crate::cybo::{CyboFolder, CyboRegistry};
use crate::error::{Error, ErrorKind, Result};
use crate::model::name::Name;

/// Put before a word of the prompt that would pass for an option or a slug. No argument holds it.
const LITERAL_MARKER: char = '\0';

#[derive(Debug, Args)]
pub struct CyboArgs {
    /// Use this linked cybo, as `@SLUG` does, and not the nearest cybo.json or the default
    #[arg(long, value_name = "SLUG", global = true)]
    agent: Option<Name>,
    /// Run it on this agent, in place of its own `engine` or PI
    #[arg(long, value_name = "AGENT", global = true, value_parser = engine_parser())]
    engine: Option<Engine>,
    #[command(flatten)]
    chat: chat::ChatArgs,
    #[command(subcommand)]
    command: Option<Commands>,
}

#[derive(Debug, Subcommand)]
enum Commands {
    /// Make a cybo.json and a soul.md in this folder
    Init(init::InitArgs),
    /// Register the nearest cybo, so that `@SLUG` finds it from anywhere
    Link(OutputFormat),
    /// Undo `link`; the cybo's files stay
    Unlink {
        /// By default, that of the nearest cybo
        slug: Option<String>,
    },
    /// List the linked cybos
    List(OutputFormat),
    /// Check the manifest, the agent, its login and the model
    Doctor(OutputFormat),
    /// Show or change the cybo's model
    Model(model::ModelArgs),
}

pub fn command() -> Command {
    CyboArgs::augment_args(Command::default())
        .about("Run a reusable personality: a cybo.json and a soul.md")
        .override_usage("cybo [@SLUG] [OPTIONS] [PROMPT]...\n       cybo [@SLUG] <COMMAND>")
        .disable_help_subcommand(true)
}

/// Their values may start with `@`.
const TEXT_OPTIONS: [&str; 3] = ["--name", "--role", "--description"];

/// Spells `@slug` as an option where there is a command, and marks the words that only look like one or the other.
pub fn preprocess_args(args: &mut [OsString]) {
    let word = |index: usize| args.get(index).and_then(|arg| arg.to_str()).unwrap_or_default();
    let has_command = Commands::has_subcommand(word(usize::from(word(1).starts_with('@')) + 1));
    let (mut is_literal, mut follows_option) = (false, false);
    for arg in args.iter_mut().skip(1) {
        let Some(word) = arg.to_str() else { continue };
        let is_value = std::mem::replace(&mut follows_option, TEXT_OPTIONS.contains(&word));
        let is_sentence =
            word.split('=').next().is_some_and(|start| start.contains(char::is_whitespace));
        if !has_command && (is_literal || (is_sentence && word.starts_with(['-', '@']))) {
            *arg = format!("{LITERAL_MARKER}{word}").into();
        } else if let Some(slug) = word.strip_prefix('@').filter(|_| has_command && !is_value) {
            *arg = format!("--agent={slug}").into();
        } else {
            is_literal |= word == "--";
        }
    }
}

pub async fn run(mut args: CyboArgs, site: &AppContext, ui: &Ui) -> Result<Exit> {
    let slug = args.chat.take_slug()?;
    let choice = CyboSelection { site, slug: args.agent.or(slug), engine: args.engine };
    if args.command.is_some() && args.chat != chat::ChatArgs::default() {
        return Err(Error::usage("an option before the command would have no effect")
            .hint("put it after the command"));
    }
    match args.command {
        None => return chat::run(args.chat, &choice, ui).await,
        Some(Commands::Link(_) | Commands::Init(_)) if choice.slug.is_some() => {
            return Err(Error::usage("this acts on a folder, and not on a linked cybo")
                .hint("run it in the folder, with no slug"));
        }
        Some(Commands::Init(args)) => init::run(args, &choice, ui)?,
        Some(Commands::Link(format)) => registry::link(format, site, ui)?,
        Some(Commands::Unlink { slug }) => {
            registry::unlink(slug.or(choice.slug.map(|slug| slug.to_string())), site, ui)?
        }
        Some(Commands::List(format)) => registry::list(format, site, ui)?,
        Some(Commands::Doctor(format)) => doctor::run(format, &choice, ui)?,
        Some(Commands::Model(args)) => model::run(args, &choice, ui)?,
    }
    Ok(Exit::SUCCESS)
}

/// Which cybo and engine the command line asks for.
struct CyboSelection<'a> {
    site: &'a AppContext,
    slug: Option<Name>,
    engine: Option<Engine>,
}

impl CyboSelection<'_> {
    fn load_cybo(&self) -> Result<CyboFolder> {
        CyboRegistry::resolve(&self.site.env, self.slug.as_ref())
    }

    fn resolve_engine(&self, cybo: Option<&CyboFolder>) -> Result<Engine> {
        self.engine.map_or_else(|| Engine::for_cybo(cybo.map(|folder| &folder.cybo)), Ok)
    }

    /// Offers the installed agents beside the command that installs the missing one.
    fn suggest_installed_agent(&self, error: Error) -> Error {
        if error.kind != ErrorKind::AgentMissing {
            return error;
        }
        let is_installed = |agent: &&Agent| agent.find_executable(&self.site.env).is_ok();
        let other = crate::agent::ALL_AGENTS
            .into_iter()
            .find(is_installed)
            .map_or("AGENT", |agent| agent.name);
        let hint = format!(
            "{}, or run the cybo on another agent with `--engine {other}`",
            error.hint.as_deref().unwrap_or_default()
        );
        error.hint(hint)
    }
}
