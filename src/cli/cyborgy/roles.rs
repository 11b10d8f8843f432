//! Implements `cyborgy roles`, which defines roles and assigns them to workspaces.

use std::path::PathBuf;

use clap::{ArgGroup, Args, Subcommand};

use super::comma_separated;
use crate::cli::ui::{OutputFormat, Ui};
use crate::client::AppContext;
use crate::error::Result;
use crate::model::name::Name;
use crate::model::role::Role;
use crate::model::{limits, text};
use crate::ops::roles::{AssignRole, CreateRole, EditRole, GetRole, ListRoles, RemoveRole};
use crate::project::{FILE_NAME, Project};
use crate::sys::fs;

/// The length at which the list of roles cuts off a role's skills.
const MAX_LISTED_SKILLS_CHARS: usize = 40;
/// The length at which the list of roles cuts off a role's instructions.
const MAX_LISTED_INSTRUCTIONS_CHARS: usize = 100;

#[derive(Debug, Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Define a role
    Create(RoleArgs),
    /// List the roles
    List(OutputFormat),
    /// Show a role's skills and instructions
    Show {
        /// The role's name
        name: Name,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Replace a role's instructions, or add or remove skills and APIs
    #[command(group = ArgGroup::new("change").required(true).multiple(true).args([
        "instructions",
        "instructions_file",
        "skills",
        "remove_skills",
        "apis",
        "remove_apis",
    ]))]
    Edit {
        #[command(flatten)]
        role: RoleArgs,
        /// Take this skill away from it; repeatable
        #[arg(long = "remove-skill", value_name = "SKILL")]
        remove_skills: Vec<Name>,
        /// Take this API away from it; repeatable
        #[arg(long = "remove-api", value_name = "API")]
        remove_apis: Vec<Name>,
    },
    /// Delete a role, and unassign it everywhere
    Remove {
        /// The role's name
        name: Name,
    },
    /// Use a role for every agent that is started in this workspace
    Assign {
        /// The role's name
        name: Name,
    },
    /// Leave this workspace without a role
    Unassign,
}

#[derive(Debug, Args)]
pub struct RoleArgs {
    /// The role's name
    name: Name,
    /// What an agent in this role is told
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    instructions: Option<String>,
    /// Read the instructions from this file
    #[arg(long, value_name = "FILE", conflicts_with = "instructions")]
    instructions_file: Option<PathBuf>,
    /// Give it this stored skill; repeatable
    #[arg(long = "skill", value_name = "SKILL")]
    skills: Vec<Name>,
    /// Let the role call every operation of this API (server owners only); repeatable
    #[arg(long = "api", value_name = "API")]
    apis: Vec<Name>,
    #[command(flatten)]
    format: OutputFormat,
}

impl RoleArgs {
    /// Returns the text from `--instructions-file` or `--instructions`, if either was given.
    fn read_instructions(&self) -> Result<Option<String>> {
        match &self.instructions_file {
            Some(path) => Ok(Some(fs::read_text(path, limits::PROMPT_BYTES)?)),
            None => Ok(self.instructions.clone()),
        }
    }
}

/// Runs a subcommand of `cyborgy roles`.
pub async fn run(command: Command, app: &AppContext, ui: &Ui) -> Result<()> {
    if let Command::Edit { role: RoleArgs { name, .. }, .. }
    | Command::Remove { name }
    | Command::Assign { name } = &command
        && Project::find(app, app.env.cwd()?).is_ok_and(|project| project.has_role(name))
    {
        ui.warn(format!(
            "{FILE_NAME} defines `{name}` here, and this acts only on the store. Edit that file, \
             or choose its role with `--role {name}`"
        ));
    }
    match command {
        Command::Create(args) => create(args, app, ui).await,
        Command::List(format) => {
            let project = Project::find(app, app.env.cwd()?)?;
            let mut roles = app.call(ListRoles).await?;
            roles.retain(|role| !project.has_role(&role.name));
            roles.extend(project.roles()?);
            roles.sort_by(|a, b| a.name.cmp(&b.name));
            ui.show(format, &roles, |roles| print_table(roles, ui))
        }
        Command::Show { name, format } => {
            let role = match Project::find(app, app.env.cwd()?)?.role(&name)? {
                Some(role) => role,
                None => app.call(GetRole { name }).await?,
            };
            ui.show(format, &role, |role| print_details(role, ui))
        }
        Command::Edit { role, remove_skills, remove_apis } => {
            edit(role, remove_skills, remove_apis, app, ui).await
        }
        Command::Remove { name } => remove(name, app, ui).await,
        Command::Assign { name } => {
            app.call(AssignRole { name: Some(name.clone()) }).await?;
            ui.status(format!("This workspace now has role {name}."));
            Ok(())
        }
        Command::Unassign => {
            let previous_role = app.call(AssignRole { name: None }).await?;
            match previous_role {
                Some(name) => ui.status(format!("This workspace no longer has role {name}.")),
                None => ui.status("This workspace has no role."),
            }
            Ok(())
        }
    }
}

async fn create(args: RoleArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let instructions = args.read_instructions()?.unwrap_or_default();
    let role = Role {
        name: args.name,
        instructions,
        skills: args.skills.into_iter().collect(),
        apis: args.apis.into_iter().collect(),
        author: None,
    };
    let role = app.call(CreateRole(role)).await?;
    let name = &role.name;
    ui.status(format!(
        "Created role {name}. Use it with `cyborgy roles assign {name}` or `cyborgy \
         --role {name} AGENT`."
    ));
    ui.json_if_requested(args.format, &role)
}

async fn edit(
    args: RoleArgs,
    remove_skills: Vec<Name>,
    remove_apis: Vec<Name>,
    app: &AppContext,
    ui: &Ui,
) -> Result<()> {
    let request = EditRole {
        base_digest: None,
        instructions: args.read_instructions()?,
        name: args.name,
        add_skills: args.skills.into_iter().collect(),
        remove_skills: remove_skills.into_iter().collect(),
        add_apis: args.apis.into_iter().collect(),
        remove_apis: remove_apis.into_iter().collect(),
    };
    let role = app.call(request).await?;
    ui.status(format!("Changed role {}.", role.name));
    ui.json_if_requested(args.format, &role)
}

async fn remove(name: Name, app: &AppContext, ui: &Ui) -> Result<()> {
    let unassigned_count = app.call(RemoveRole { name: name.clone() }).await?;
    if unassigned_count == 0 {
        ui.status(format!("Removed role {name}."));
    } else {
        let workspaces = text::plural(unassigned_count, "workspace");
        ui.status(format!("Removed role {name}, and unassigned it from {workspaces}."));
    }
    Ok(())
}

fn print_table(roles: &[Role], ui: &Ui) -> Result<()> {
    let rows = roles.iter().map(|role| {
        let skills = comma_separated(&role.skills);
        let instructions = text::one_line(&role.instructions);
        [
            role.name.to_string(),
            text::truncate(&skills, MAX_LISTED_SKILLS_CHARS).into_owned(),
            text::truncate(&instructions, MAX_LISTED_INSTRUCTIONS_CHARS).into_owned(),
        ]
    });
    ui.table(
        ["NAME", "SKILLS", "INSTRUCTIONS"],
        rows,
        "No roles yet. Define one with `cyborgy roles create NAME`.",
    )
}

fn print_details(role: &Role, ui: &Ui) -> Result<()> {
    ui.fields(&[
        ("Name", role.name.to_string()),
        ("Skills", comma_separated(&role.skills)),
        ("APIs", comma_separated(&role.apis)),
        ("Author", role.author.clone().unwrap_or_default()),
    ])?;
    if !role.instructions.is_empty() {
        ui.line(format!("\n{}", role.instructions))?;
    }
    Ok(())
}
