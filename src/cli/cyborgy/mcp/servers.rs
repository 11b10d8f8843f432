//! Implements `cyborgy mcp add`, `list` and `remove`, for third-party MCP servers.

use std::path::PathBuf;

use clap::Args;
use serde::Serialize;
use serde_json::json;

use crate::agent::ALL_AGENTS;
use crate::cli::ui::{OutputFormat, Ui};
use crate::client::AppContext;
use crate::error::{Error, Result};
use crate::launch::McpRegistration;
use crate::model::mcp_server::{self, McpServer};
use crate::model::name::Name;
use crate::model::skill::EnabledBy;
use crate::ops::mcp_servers::{AddMcpServer, RemoveMcpServer, ServerScope};
use crate::project::{FILE_NAME, ListedServer, Project};
use crate::sys::fs;

#[derive(Debug, Args)]
#[command(
    group = clap::ArgGroup::new("transport").required(true),
    override_usage = "cyborgy mcp add [OPTIONS] <NAME> -- <COMMAND>...\n       \
                      cyborgy mcp add [OPTIONS] <NAME> --url <URL>"
)]
pub struct AddArgs {
    /// The name under which agents show its tools
    name: Name,
    #[command(flatten)]
    scope: ScopeArgs,
    /// Pass this variable on, or with `NAME=VALUE` set one that is no secret; with `--url`, send it as a bearer token
    #[arg(long, short, value_name = "NAME")]
    env: Vec<String>,
    /// The address of a server that speaks streamable HTTP
    #[arg(long, group = "transport")]
    url: Option<String>,
    /// Send this header, as in 'X-Api-Key: ${KEY}'
    #[arg(long = "header", value_name = "HEADER", conflicts_with = "command")]
    headers: Vec<String>,
    /// Replace a different server that has the same name
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    format: OutputFormat,
    /// The command that starts a server on stdio
    #[arg(last = true, group = "transport")]
    command: Vec<String>,
}

#[derive(Debug, Args)]
pub struct RemoveArgs {
    /// The server's name
    name: Name,
    #[command(flatten)]
    scope: ScopeArgs,
}

#[derive(Debug, Args)]
pub struct ScopeArgs {
    /// For you in every workspace, and not only in this one
    #[arg(long)]
    global: bool,
    /// For every launch with this role
    #[arg(long, conflicts_with = "global")]
    role: Option<Name>,
}

impl ScopeArgs {
    /// Returns the scope that the options choose, if they choose one.
    pub fn chosen(&self, app: &AppContext) -> Option<ServerScope> {
        if self.global {
            return Some(ServerScope::Global);
        }
        self.role.clone().or_else(|| app.role.clone()).map(ServerScope::Role)
    }
}

pub async fn add(args: AddArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    app.refuse_agent("add MCP servers")?;
    let definition = args.to_definition(app)?;
    mcp_server::validate_name(&args.name)?;
    definition.validate(&app.env.secrets())?;
    let scope = args.scope.chosen(app).unwrap_or(ServerScope::Workspace);
    let AddArgs { name, force, format, .. } = args;
    let request = AddMcpServer {
        scope: scope.clone(),
        name: name.clone(),
        definition: definition.clone(),
        force,
    };
    let has_changed = app.call(request).await?;
    if has_changed {
        let doctor = match &scope {
            ServerScope::Role(role) => format!("cyborgy --role {role} doctor"),
            ServerScope::Workspace | ServerScope::Global => "cyborgy doctor".to_owned(),
        };
        ui.status(format!("Added {name} {}. `{doctor}` tries it.", scope.describe()));
    } else {
        ui.status(format!("{name} is already there {}.", scope.describe()));
    }
    for variable in definition.missing_variables(|name| app.env.var(name).is_some()) {
        ui.warn(format!("agents get {name} only where {variable} is set, and it is not set here"));
    }
    ui.json_if_requested(format, &json!({"name": name, "changed": has_changed}))
}

impl AddArgs {
    fn to_definition(&self, app: &AppContext) -> Result<McpServer> {
        for variable in &self.env {
            // A shell has already replaced a `$NAME` here with the secret itself.
            if app.env.secrets().masked(variable) != *variable && !variable.contains('=') {
                return Err(Error::invalid("`--env` was given a secret")
                    .hint("give the variable's name, with no `$`"));
            }
        }

        let mut command_line = Vec::new();
        if let Some((program, args)) = self.command.split_first() {
            let cwd = app.env.cwd()?;
            let is_path = program.contains('/') && cwd.join(program).exists();
            if !is_path && program.contains([' ', '=']) {
                let hint = "give the program and each argument as a word of its own, and variables \
                            with `--env`";
                return Err(Error::usage("the command does not start with a program").hint(hint));
            }
            // The server may be started from any folder.
            let to_absolute = |word: &String, is_path: bool| -> Result<String> {
                let path: PathBuf = cwd.join(word).components().collect();
                Ok(if is_path { fs::path_to_str(&path)?.to_owned() } else { word.clone() })
            };
            command_line.push(to_absolute(program, is_path)?);
            for arg in args {
                let is_script = arg.contains('.') && cwd.join(arg).is_file();
                command_line.push(to_absolute(arg, is_script)?);
            }
        }
        McpServer::from_parts(self.url.clone(), command_line, &self.env, &self.headers)
    }
}

pub async fn remove(args: RemoveArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    app.refuse_agent("remove MCP servers")?;
    let scope = args.scope.chosen(app).unwrap_or(ServerScope::Workspace);
    app.call(RemoveMcpServer { scope: scope.clone(), name: args.name.clone() }).await?;
    ui.status(format!("Removed {} {}.", args.name, scope.describe()));
    for agent in ALL_AGENTS.into_iter().filter(|agent| agent.native_config.needs_registration) {
        // An entry that stays does nothing, and a launch that still has the server adds it again.
        let registration = McpRegistration::for_user(app, agent);
        let _ =
            registration.and_then(|found| found.uninstall_other_servers(|name| *name == args.name));
    }
    Ok(())
}

/// One server, as `mcp list --json` prints it.
#[derive(Serialize)]
struct ServerReport<'a> {
    name: &'a Name,
    via: EnabledBy,
    state: String,
    from: String,
    #[serde(flatten)]
    definition: &'a McpServer,
}

pub async fn list(format: OutputFormat, app: &AppContext, ui: &Ui) -> Result<()> {
    let servers = Project::find(app, app.env.cwd()?)?.list_servers(&app.client()?).await?;
    let mut rows = Vec::new();
    let mut objects = Vec::new();
    for listed in &servers {
        let server = &listed.server;
        let missing =
            Vec::from_iter(server.definition.missing_variables(|name| app.env.var(name).is_some()));
        let state = match missing.as_slice() {
            _ if !listed.is_trusted() => "not trusted".to_owned(),
            _ if listed.is_overridden => "overridden".to_owned(),
            [] => "ready".to_owned(),
            _ => format!("needs {}", missing.join(", ")),
        };
        objects.push(ServerReport {
            name: &server.name,
            via: server.enabled_by,
            state: state.clone(),
            from: describe_origin(listed),
            definition: &server.definition,
        });
        let shown = listed
            .trust_item
            .as_ref()
            .map_or_else(|| server.definition.to_string(), |item| item.detail.clone());
        rows.push([server.name.to_string(), describe_origin(listed), state, shown]);
    }
    let when_empty = "No MCP servers yet. Add one with `cyborgy mcp add`, or `cyborgy mcp import`.";
    ui.show(format, &objects, |_| ui.table(["NAME", "FROM", "STATE", "SERVER"], rows, when_empty))
}

/// Says where a server is defined.
pub fn describe_origin(listed: &ListedServer) -> String {
    let level = listed.server.enabled_by.label();
    match &listed.server.other_author {
        _ if listed.is_from_project_file => FILE_NAME.to_owned(),
        Some(author) => format!("{level}, by {author}"),
        None => level.to_owned(),
    }
}
