//! Implements `cybo init`, which creates a cybo (a saved persona) in the current directory.

use std::io::{self, IsTerminal};

use clap::Args;

use super::CyboSelection;
use super::model::parse_model_choice;
use crate::cli::ui::{OutputFormat, Ui};
use crate::cybo::{CyboFolder, MANIFEST_FILE};
use crate::error::{Error, Result};
use crate::model::cybo::{Cybo, ModelChoice};
use crate::model::name::Name;

#[derive(Debug, Args)]
pub struct InitArgs {
    /// What it is called; by default, as this folder is. With no `--name`, a terminal asks
    #[arg(long)]
    name: Option<String>,
    /// What `@SLUG` calls it; by default, made from the name
    #[arg(long)]
    slug: Option<Name>,
    /// What it is, as in "You are Atlas, a ROLE."
    #[arg(long)]
    role: Option<String>,
    /// One line on what it does
    #[arg(long)]
    description: Option<String>,
    /// Its model; by default, the engine's own
    #[arg(long, value_name = "PROVIDER[/MODEL]", value_parser = parse_model_choice)]
    model: Option<ModelChoice>,
    #[command(flatten)]
    format: OutputFormat,
}

/// Creates a cybo in the current directory. If `--name` was not given and stdin is a terminal, asks
/// for each value that is missing from the command line.
pub fn run(args: InitArgs, selection: &CyboSelection<'_>, ui: &Ui) -> Result<()> {
    let dir = selection.app.env.cwd()?;
    let manifest_path = dir.join(MANIFEST_FILE);
    if manifest_path.symlink_metadata().is_ok() {
        return Err(Error::conflict(format!("{} already exists", manifest_path.display()))
            .hint("edit it, or run this in another folder"));
    }

    let wizard = Wizard { ui, is_interactive: args.name.is_none() && io::stdin().is_terminal() };
    let any_text = |answer: &str| Ok(answer.to_owned());

    let default_name = dir.file_name().map_or("Cybo".into(), |name| name.to_string_lossy());
    let given_name = args.name.filter(|name| !name.trim().is_empty());
    let name = wizard.ask(given_name, "Name", &default_name, any_text)?;
    let name = name.unwrap_or(default_name.to_string());

    let default_slug = match Name::slugify(&name) {
        Some(slug) => slug,
        None => "cybo".parse()?,
    };
    let slug = wizard.ask(args.slug, "Slug", default_slug.as_str(), str::parse)?;
    let role = wizard.ask(args.role, "Role, such as Code Reviewer", "none", any_text)?;
    let description = wizard.ask(args.description, "Description", "none", any_text)?;
    let model_question = "Model, as provider/model";
    let model =
        wizard.ask(args.model, model_question, "the agent's default", parse_model_choice)?;

    let cybo = Cybo {
        author: None,
        slug: slug.unwrap_or(default_slug),
        name,
        role,
        description,
        model: model.unwrap_or_default(),
        engine: selection.engine.map(|engine| engine.name().to_owned()),
        avatar: None,
        soul: None,
    };
    CyboFolder::create(dir, &cybo)?;
    ui.status(format!(
        "Made {} (@{}). Write its personality in soul.md, then try `cybo \"Hello\"`.",
        cybo.name, cybo.slug
    ));
    ui.json_if_requested(args.format, &CyboFolder::load(dir)?.cybo)
}

/// A helper that asks the user for the values that are missing from the command line.
struct Wizard<'a> {
    ui: &'a Ui,
    /// Whether questions are asked at all. If they are not, each missing value takes its default.
    is_interactive: bool,
}

impl Wizard<'_> {
    /// Returns the `given` value if there is one, and otherwise asks `question` until the answer is
    /// valid. Returns `None` if the caller should use the default.
    fn ask<T>(
        &self,
        given: Option<T>,
        question: &str,
        default_label: &str,
        parse: impl Fn(&str) -> Result<T>,
    ) -> Result<Option<T>> {
        if given.is_some() || !self.is_interactive {
            return Ok(given);
        }
        loop {
            self.ui.write_stderr(&format!("{question} [{default_label}]: "));
            let Some(Ok(line)) = io::stdin().lines().next() else {
                return Err(Error::failed("no answer, so nothing was written"));
            };
            let answer = line.trim();
            if answer.is_empty() {
                return Ok(None);
            }
            match parse(answer) {
                Ok(value) => return Ok(Some(value)),
                Err(error) => self.ui.error(&error),
            }
        }
    }
}
