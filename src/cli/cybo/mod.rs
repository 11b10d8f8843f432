//! Defines the `cybo` command line and dispatches its subcommands.
//!
//! A cybo is a saved persona, and its slug is the short name that selects it. A cybo runs on an
//! engine, which is an agent CLI or the mock.

mod chat;
mod doctor;
mod init;
mod model;
mod registry;

use std::ffi::OsString;

use clap::{Args, Command, Subcommand};

use super::ui::OutputFormat;
use super::{Exit, Ui, engine_parser};
use crate::agent::{ALL_AGENTS, Engine};
use crate::client::AppContext;
use crate::cybo::{CyboFolder, CyboRegistry};
use crate::error::{Error, ErrorKind, Result};
use crate::model::name::Name;

/// The character that is put before a prompt argument that would otherwise be parsed as an option
/// or a slug. A real argument cannot contain NUL, so the marker can safely be removed afterwards.
const LITERAL_MARKER: char = '\0';

/// The options that take free text. Their values may start with `@` without being a slug.
const FREE_TEXT_OPTIONS: [&str; 3] = ["--name", "--role", "--description"];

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

/// Builds the clap definition of the `cybo` command line.
pub fn command() -> Command {
    CyboArgs::augment_args(Command::default())
        .about("Run a reusable personality: a cybo.json and a soul.md")
        .override_usage("cybo [@SLUG] [OPTIONS] [PROMPT]...\n       cybo [@SLUG] <COMMAND>")
        .disable_help_subcommand(true)
}

/// Rewrites the arguments before clap parses them.
///
/// If there is a subcommand, `@slug` becomes `--agent=slug`. If there is none, prompt text that
/// only looks like an option or a slug is prefixed with [`LITERAL_MARKER`].
pub fn preprocess_args(args: &mut [OsString]) {
    if has_subcommand(args) {
        rewrite_slugs_as_options(args);
    } else {
        mark_literal_args(args);
    }
}

/// Returns whether the first argument, not counting a leading `@slug`, names a subcommand.
fn has_subcommand(args: &[OsString]) -> bool {
    let arg_at = |index: usize| args.get(index).and_then(|arg| arg.to_str()).unwrap_or_default();
    let subcommand_index = if arg_at(1).starts_with('@') { 2 } else { 1 };
    Commands::has_subcommand(arg_at(subcommand_index))
}

/// Replaces each `@slug` with `--agent=slug`, unless it is the value of a free-text option.
fn rewrite_slugs_as_options(args: &mut [OsString]) {
    let mut next_is_free_text = false;
    for arg in args.iter_mut().skip(1) {
        let Some(text) = arg.to_str() else { continue };
        let is_free_text = next_is_free_text;
        next_is_free_text = FREE_TEXT_OPTIONS.contains(&text);
        if !is_free_text && let Some(slug) = text.strip_prefix('@') {
            *arg = format!("--agent={slug}").into();
        }
    }
}

/// Puts [`LITERAL_MARKER`] before each argument that follows `--`, and before each sentence that
/// starts with `-` or `@`.
fn mark_literal_args(args: &mut [OsString]) {
    let mut is_after_separator = false;
    for arg in args.iter_mut().skip(1) {
        let Some(text) = arg.to_str() else { continue };
        // Whitespace after an `=` does not count, because it may be in the value of a real option.
        let before_equals = text.split('=').next().unwrap_or_default();
        let is_sentence = before_equals.contains(char::is_whitespace);
        if is_after_separator || (is_sentence && text.starts_with(['-', '@'])) {
            *arg = format!("{LITERAL_MARKER}{text}").into();
        } else if text == "--" {
            is_after_separator = true;
        }
    }
}

/// Runs the chosen subcommand, or chats with the cybo if there is none.
pub async fn run(mut args: CyboArgs, app: &AppContext, ui: &Ui) -> Result<Exit> {
    let slug_in_prompt = args.chat.take_slug()?;
    if let Some(name) = &args.agent
        && name.as_str().parse::<Engine>().is_ok()
        && CyboRegistry::resolve(&app.env, Some(name)).is_err()
    {
        return Err(Error::not_found(format!(
            "`--agent` chooses a cybo, and none is named `{name}`"
        ))
        .hint(format!("to run the cybo on that agent, use `--engine {name}`")));
    }
    let slug = args.agent.or(slug_in_prompt);
    let selection = CyboSelection { app, slug, engine: args.engine };
    if args.command.is_some() && args.chat != chat::ChatArgs::default() {
        return Err(Error::usage("an option before the command would have no effect")
            .hint("put it after the command"));
    }
    match args.command {
        None => return chat::run(args.chat, &selection, ui).await,
        Some(Commands::Link(_) | Commands::Init(_)) if selection.slug.is_some() => {
            return Err(Error::usage("this acts on a folder, and not on a linked cybo")
                .hint("run it in the folder, with no slug"));
        }
        Some(Commands::Init(args)) => init::run(args, &selection, ui)?,
        Some(Commands::Link(format)) => registry::link(format, app, ui)?,
        Some(Commands::Unlink { slug }) => {
            let selected_slug = selection.slug.map(|slug| slug.to_string());
            registry::unlink(slug.or(selected_slug), app, ui)?;
        }
        Some(Commands::List(format)) => registry::list(format, app, ui)?,
        Some(Commands::Doctor(format)) => doctor::run(format, &selection, ui)?,
        Some(Commands::Model(args)) => model::run(args, &selection, ui)?,
    }
    Ok(Exit::SUCCESS)
}

/// The cybo and the engine that the command line selects.
struct CyboSelection<'a> {
    app: &'a AppContext,
    /// The slug from `--agent` or `@slug`, if one was given.
    slug: Option<Name>,
    /// The engine from `--engine`, if one was given.
    engine: Option<Engine>,
}

impl CyboSelection<'_> {
    /// Loads the cybo with the selected slug. Without a slug, loads the nearest cybo in the current
    /// directory or above it, or else the default cybo.
    fn load_cybo(&self) -> Result<CyboFolder> {
        CyboRegistry::resolve(&self.app.env, self.slug.as_ref())
    }

    /// Returns the engine from `--engine`, or else the cybo's own, or else the default engine.
    fn resolve_engine(&self, cybo_folder: Option<&CyboFolder>) -> Result<Engine> {
        match self.engine {
            Some(engine) => Ok(engine),
            None => Engine::for_cybo(cybo_folder.map(|folder| &folder.cybo)),
        }
    }

    /// If `error` is about a missing agent, extends its installation hint with the alternative of
    /// using an agent that is already installed. Returns any other error unchanged.
    fn suggest_installed_agent(&self, error: Error) -> Error {
        if error.kind != ErrorKind::AgentMissing {
            return error;
        }
        let installed_agent =
            ALL_AGENTS.into_iter().find(|agent| agent.find_executable(&self.app.env).is_ok());
        let name = installed_agent.map_or("AGENT", |agent| agent.name);
        let install_hint = error.joined_hints().unwrap_or_default();
        let hint =
            format!("{install_hint}, or run the cybo on another agent with `--engine {name}`");
        error.replace_hint(hint)
    }
}
