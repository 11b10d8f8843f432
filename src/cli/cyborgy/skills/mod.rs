//! Implements `cyborgy skills`, which manages the stored skills and where they are enabled.

mod batch;
mod edit;
mod install;

use clap::{Args, Subcommand};
use serde::Serialize;

pub use self::batch::SaveBatch;
pub use self::install::{local_source, update_pins};
use super::comma_separated;
use crate::cli::ui::{OutputFormat, Ui};
use crate::client::AppContext;
use crate::error::Result;
use crate::model::name::Name;
use crate::model::skill::{SKILL_MD, Skill};
use crate::model::text;
use crate::ops::skills::{
    DisableSkill, GetSkill, ListSkills, RemoveSkill, SearchSkills, SkillHistory,
};
use crate::project::{FILE_NAME, Project};

/// The length at which a list of skills cuts off a skill's description.
const MAX_LISTED_DESCRIPTION_CHARS: usize = 120;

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
        #[arg(
            long,
            value_name = "N",
            default_value_t = 10,
            value_parser = clap::value_parser!(u32).range(1..),
        )]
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

/// The output of `cyborgy skills show`.
#[derive(Serialize)]
struct SkillDetails {
    #[serde(flatten)]
    history: SkillHistory,
    /// The paths of the files in the current version.
    files: Vec<String>,
    /// The text of the current version's SKILL.md.
    content: String,
}

/// Runs a subcommand of `cyborgy skills`.
pub async fn run(command: Command, app: &AppContext, ui: &Ui) -> Result<()> {
    match command {
        Command::Install(args) => install::install(args, app, ui).await,
        Command::List(format) => {
            let skills = app.call(ListSkills::default()).await?;
            if Project::find(app, app.env.cwd()?).is_ok_and(|project| project.has_file) {
                ui.status(format!(
                    "`cyborgy workspace show` also lists the skills of {FILE_NAME}."
                ));
            }
            let when_empty = "No skills yet. Add some with `cyborgy skills install SOURCE`.";
            ui.show(format, &skills, |skills| print_table(skills, when_empty, ui))
        }
        Command::Search { query, limit, format } => {
            let request = SearchSkills { query: query.join(" "), limit, for_agent: false };
            let skills = app.call(request).await?;
            ui.show(format, &skills, |skills| print_table(skills, "No stored skill matches.", ui))
        }
        Command::Show { name, format } => show(name, format, app, ui).await,
        Command::Update(args) => install::update(args, app, ui).await,
        Command::Remove(args) => remove(args, app, ui).await,
        Command::Pull(args) => edit::pull(args, app, ui).await,
        Command::Push(args) => edit::push(args, app, ui).await,
    }
}

async fn show(name: Name, format: OutputFormat, app: &AppContext, ui: &Ui) -> Result<()> {
    let history = app.call(GetSkill { name: name.clone() }).await?;
    let files = app.client()?.skill_files(&name, &history.skill.version).await?.0;
    let content = match files.get(SKILL_MD) {
        Some(file) => text::decode(&file.content)?,
        None => String::new(),
    };
    let details = SkillDetails { history, files: files.into_keys().collect(), content };
    ui.show(format, &details, |details| print_details(details, ui))
}

fn print_details(details: &SkillDetails, ui: &Ui) -> Result<()> {
    let SkillHistory { skill, versions } = &details.history;
    let other_versions = versions
        .iter()
        .filter(|entry| entry.version != skill.version)
        .map(|entry| format!("{} ({})", entry.version, entry.created_at.strftime("%F")));
    ui.fields(&[
        ("Name", skill.name.to_string()),
        ("Version", skill.version.clone()),
        ("History", comma_separated(other_versions)),
        ("Source", skill.source.as_ref().map(ToString::to_string).unwrap_or_default()),
        ("Enabled", describe_enabled(skill)),
        ("Files", comma_separated(&details.files)),
    ])?;
    ui.line(format!("\n{}", details.content.trim_end()))
}

/// Disables a skill. With `--purge`, deletes it from the store instead.
async fn remove(args: RemoveArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let RemoveArgs { name, global, purge } = args;
    if Project::find(app, app.env.cwd()?).is_ok_and(|project| project.has_skill(&name)) {
        ui.warn(format!("agents get {name} here for as long as {FILE_NAME} has it"));
    }
    if purge {
        app.call(RemoveSkill { name: name.clone() }).await?;
        ui.status(format!("Removed {name} from the store."));
        return Ok(());
    }
    let still_enabled_by = app.call(DisableSkill { name: name.clone(), global }).await?;
    let scope = if global { "globally" } else { "for this workspace" };
    ui.status(format!("Disabled {name} {scope}. It stays in the store until you add `--purge`."));
    if !still_enabled_by.is_empty() {
        let labels = comma_separated(still_enabled_by.iter().map(|enabled_by| enabled_by.label()));
        ui.warn(format!("{name} is still enabled here: {labels}"));
    }
    Ok(())
}

fn print_table(skills: &[Skill], when_empty: &str, ui: &Ui) -> Result<()> {
    let rows = skills.iter().map(|skill| {
        [
            skill.name.to_string(),
            describe_enabled(skill),
            text::truncate(&skill.description, MAX_LISTED_DESCRIPTION_CHARS).into_owned(),
        ]
    });
    ui.table(["NAME", "ENABLED", "DESCRIPTION"], rows, when_empty)
}

/// Lists the ways in which a skill is enabled in this workspace, or returns "no" if there are none.
fn describe_enabled(skill: &Skill) -> String {
    if skill.enabled.is_empty() {
        return "no".to_owned();
    }
    comma_separated(skill.enabled.iter().map(|enabled_by| enabled_by.label()))
}
