//! `cyborgy roles`.

use std::path::PathBuf;

use clap::{ArgGroup, Args, Subcommand};

use super::comma_separated;
use crate::backend::AppContext;
use crate::cli::ui::{OutputFormat, Ui};
use crate::error::Result;
use crate::model::name::Name;
use crate::model::role::Role;
use crate::model::{limits, text};
use crate::ops::roles::{AssignRole, CreateRole, EditRole, GetRole, ListRoles, RemoveRole};
use crate::sys::fs;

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
    #[command(group = ArgGroup::new("change").required(true).multiple(true)
        .args(["instructions", "instructions_file", "skills", "remove_skills", "apis", "remove_apis"]))]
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
    /// Give every launch in this workspace a role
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
    /// Grant it all of this API, as only an owner may; repeatable
    #[arg(long = "api", value_name = "API")]
    apis: Vec<Name>,
    #[command(flatten)]
    format: OutputFormat,
}

impl RoleArgs {
    fn instructions(&self) -> Result<Option<String>> {
        let from_file =
            self.instructions_file.as_ref().map(|path| fs::read_text(path, limits::PROMPT_BYTES));
        Ok(from_file.transpose()?.or_else(|| self.instructions.clone()))
    }
}

pub async fn run(command: Command, site: &AppContext, ui: &Ui) -> Result<()> {
    match command {
        Command::Create(args) => {
            let instructions = args.instructions()?.unwrap_or_default();
            let role = Role {
                name: args.name,
                instructions,
                skills: args.skills.into_iter().collect(),
                apis: args.apis.into_iter().collect(),
                author: None,
            };
            let role = site.call(CreateRole(role)).await?;
            let name = &role.name;
            ui.status(format!(
                "Created role {name}. Use it with `cyborgy roles assign {name}` or `cyborgy \
                 --role {name} AGENT`."
            ));
            ui.json_if_requested(args.format, &role)?;
        }
        Command::List(format) => ui.show(format, &site.call(ListRoles).await?, |roles| {
            let rows = roles.iter().map(|role| {
                let summary = text::truncate(&text::one_line(&role.instructions), 100).into_owned();
                [
                    role.name.to_string(),
                    text::truncate(&comma_separated(&role.skills), 40).into_owned(),
                    summary,
                ]
            });
            ui.table(
                ["NAME", "SKILLS", "INSTRUCTIONS"],
                rows,
                "No roles yet. Define one with `cyborgy roles create NAME`.",
            )
        })?,
        Command::Show { name, format } => {
            ui.show(format, &site.call(GetRole { name }).await?, |role| {
                ui.fields(&[
                    ("Name", role.name.to_string()),
                    ("Skills", comma_separated(&role.skills)),
                    ("APIs", comma_separated(&role.apis)),
                    ("Author", role.author.clone().unwrap_or_default()),
                ])?;
                if role.instructions.is_empty() {
                    Ok(())
                } else {
                    ui.line(format!("\n{}", role.instructions))
                }
            })?
        }
        Command::Edit { role: args, remove_skills, remove_apis } => {
            let edit = EditRole {
                base_digest: None,
                instructions: args.instructions()?,
                name: args.name,
                add_skills: args.skills.into_iter().collect(),
                remove_skills: remove_skills.into_iter().collect(),
                add_apis: args.apis.into_iter().collect(),
                remove_apis: remove_apis.into_iter().collect(),
            };
            let role = site.call(edit).await?;
            ui.status(format!("Changed role {}.", role.name));
            ui.json_if_requested(args.format, &role)?;
        }
        Command::Remove { name } => match site.call(RemoveRole { name: name.clone() }).await? {
            0 => ui.status(format!("Removed role {name}.")),
            count => ui.status(format!(
                "Removed role {name}, and unassigned it from {}.",
                text::plural(count, "workspace")
            )),
        },
        Command::Assign { name } => {
            site.call(AssignRole { name: Some(name.clone()) }).await?;
            ui.status(format!("This workspace now has role {name}."));
        }
        Command::Unassign => match site.call(AssignRole { name: None }).await? {
            Some(name) => ui.status(format!("This workspace no longer has role {name}.")),
            None => ui.status("This workspace has no role."),
        },
    }
    Ok(())
}
