//! `cybo init`.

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

pub fn run(args: InitArgs, choice: &CyboSelection<'_>, ui: &Ui) -> Result<()> {
    let folder = choice.site.env.cwd()?;
    if folder.join(MANIFEST_FILE).symlink_metadata().is_ok() {
        return Err(Error::conflict(format!(
            "{} already exists",
            folder.join(MANIFEST_FILE).display()
        ))
        .hint("edit it, or run this in another folder"));
    }

    let wizard = Wizard { ui, is_asking: args.name.is_none() && io::stdin().is_terminal() };
    let text = |text: &str| Ok(text.to_owned());
    let folder_name = folder.file_name().map_or("Cybo".into(), |name| name.to_string_lossy());
    let name = wizard
        .ask(args.name.filter(|name| !name.trim().is_empty()), "Name", &folder_name, text)?
        .unwrap_or(folder_name.to_string());
    let usual_slug = Name::slugify(&name).map_or_else(|| "cybo".parse(), Ok)?;
    let cybo = Cybo {
        author: None,
        slug: wizard.ask(args.slug, "Slug", usual_slug.as_str(), str::parse)?.unwrap_or(usual_slug),
        name,
        role: wizard.ask(args.role, "Role, such as Code Reviewer", "none", text)?,
        description: wizard.ask(args.description, "Description", "none", text)?,
        model: wizard
            .ask(args.model, "Model, as provider/model", "the agent's default", parse_model_choice)?
            .unwrap_or_default(),
        engine: choice.engine.map(|engine| engine.name().to_owned()),
        avatar: None,
        soul: None,
    };
    CyboFolder::create(folder, &cybo)?;
    ui.status(format!(
        "Made {} (@{}). Write its personality in soul.md, then try `cybo \"Hello\"`.",
        cybo.name, cybo.slug
    ));
    ui.json_if_requested(args.format, &CyboFolder::load(folder)?.cybo)
}

struct Wizard<'a> {
    ui: &'a Ui,
    is_asking: bool,
}

impl Wizard<'_> {
    /// Asks for what was not `given`, until the answer is valid. `None` means the default.
    fn ask<T>(
        &self,
        given: Option<T>,
        question: &str,
        default: &str,
        parse: impl Fn(&str) -> Result<T>,
    ) -> Result<Option<T>> {
        if given.is_some() || !self.is_asking {
            return Ok(given);
        }
        loop {
            self.ui.write_stderr(&format!("{question} [{default}]: "));
            let Some(Ok(answer)) = io::stdin().lines().next() else {
                return Err(Error::failed("no answer, so nothing was written"));
            };
            match Some(answer.trim()).filter(|answer| !answer.is_empty()).map(&parse).transpose() {
                Ok(answer) => return Ok(answer),
                Err(error) => self.ui.error(&error),
            }
        }
    }
}
