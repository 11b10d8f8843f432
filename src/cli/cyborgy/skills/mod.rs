//! `cyborgy skills`.

mod edit;
mod install;

use clap::{Args, Subcommand};
use serde::Serialize;

use super::comma_separated;
use crate::backend::AppContext;
use crate::cli::ui::{OutputFormat, Ui};
use crate::error::Result;
use crate::model::name::Name;
use crate::model::skill::{SKILL_MD, Skill};
use crate::model::text;
use crate::ops::skills::{
    DisableSkill, GetSkill, ListSkills, RemoveSkill, SearchSkills, SkillHistory,
};

#[derive(Debug, Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Store skills from a folder or Git, and enable them for this workspace
    Install(install::InstallArgs),
    /// List the stored skills, and how each is enabled here
    List(OutputFormat),
    /// Find stored skills, the best match first
    Search {
        /// Words from a skill's name or description
        #[arg(required = true)]
        query: Vec<String>,
        /// Show at most this many
        #[
            arg(
                long,
                value_name = "N",
                default_value_t = 10,
                value_parser = clap::value_parser!(u32).range(1..),
            )
        ]
        limit: u32,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Show a skill's source, versions, files and instructions
    Show {
        /// The skill's name
        name: Name,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Fetch skills again from where they were installed from
    Update(install::UpdateArgs),
    /// Disable a skill for this workspace
    Remove(RemoveArgs),
    /// Copy a skill into a folder, to edit it
    Pull(edit::PullArgs),
    /// Store a folder as a skill's new version
    Push(edit::PushArgs),
}

#[derive(Debug, Args)]
pub struct RemoveArgs {
    /// The skill's name
    name: Name,
    /// Undo `install --global` instead
    #[arg(long)]
    global: bool,
    /// Delete it from the store and from every workspace, with all its versions
    #[arg(long)]
    purge: bool,
}

#[derive(Serialize)]
struct Shown {
    #[serde(flatten)]
    history: SkillHistory,
    files: Vec<String>,
    content: String,
}

pub async fn run(command: Command, site: &AppContext, ui: &Ui) -> Result<()> {
    match command {
        Command::Install(args) => install::install(args, site, ui).await,
        Command::List(format) => {
            ui.show(format, &site.call(ListSkills::default()).await?, |skills| {
                table(ui, skills, "No skills yet. Add some with `cyborgy skills install SOURCE`.")
            })
        }
        Command::Search { query, limit, format } => {
            let skills =
                site.call(SearchSkills { query: query.join(" "), limit, for_agent: false }).await?;
            ui.show(format, &skills, |skills| table(ui, skills, "No stored skill matches."))
        }
        Command::Show { name, format } => show(name, format, site, ui).await,
        Command::Update(args) => install::update(args, site, ui).await,
        Command::Remove(args) => remove(args, site, ui).await,
        Command::Pull(args) => edit::pull(args, site, ui).await,
        Command::Push(args) => edit::push(args, site, ui).await,
    }
}

async fn show(name: Name, format: OutputFormat, site: &AppContext, ui: &Ui) -> Result<()> {
    let history = site.call(GetSkill { name: name.clone() }).await?;
    let files = site.client()?.skill_files(&name, &history.skill.version).await?.0;
    let content = files
        .get(SKILL_MD)
        .map(|file| text::decode(&file.content))
        .transpose()?
        .unwrap_or_default();
    let shown = Shown { history, files: files.into_keys().collect(), content };
    ui.show(
        format,
        &shown,
        |Shown { history: SkillHistory { skill, versions }, files, content }| {
            let others = versions.iter().filter(|other| other.version != skill.version);
            ui.fields(&[
                ("Name", skill.name.to_string()),
                ("Version", skill.version.clone()),
                (
                    "History",
                    comma_separated(
                        others.map(|old| {
                            format!("{} ({})", old.version, old.created_at.strftime("%F"))
                        }),
                    ),
                ),
                ("Source", skill.source.as_ref().map(ToString::to_string).unwrap_or_default()),
                ("Enabled", enabled(skill)),
                ("Files", comma_separated(files)),
            ])?;
            ui.line(format!("\n{}", content.trim_end()))
        },
    )
}

async fn remove(
    RemoveArgs { name, global, purge }: RemoveArgs,
    site: &AppContext,
    ui: &Ui,
) -> Result<()> {
    if purge {
        site.call(RemoveSkill { name: name.clone() }).await?;
        ui.status(format!("Removed {name} from the store."));
        return Ok(());
    }
    let remaining = site.call(DisableSkill { name: name.clone(), global }).await?;
    let place = if global { "globally" } else { "for this workspace" };
    ui.status(format!("Disabled {name} {place}. It stays in the store until you add `--purge`."));
    if !remaining.is_empty() {
        ui.warn(format!(
            "{name} is still enabled here: {}",
            comma_separated(remaining.iter().map(|via| via.label()))
        ));
    }
    Ok(())
}

fn table(ui: &Ui, skills: &[Skill], when_empty: &str) -> Result<()> {
    let rows = skills.iter().map(|skill| {
        [
            skill.name.to_string(),
            enabled(skill),
            text::truncate(&skill.description, 120).into_owned(),
        ]
    });
    ui.table(["NAME", "ENABLED", "DESCRIPTION"], rows, when_empty)
}

fn enabled(skill: &Skill) -> String {
    if skill.enabled.is_empty() {
        "no".to_owned()
    } else {
        comma_separated(skill.enabled.iter().map(|via| via.label()))
    }
}
