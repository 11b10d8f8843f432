//! Implements `cyborgy mcp import`, which adds the MCP servers that agents have in their own configs.

use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::json;

use super::servers::ScopeArgs;
use crate::agent::{ALL_AGENTS, NativeServer};
use crate::cli::ui::{OutputFormat, Ui};
use crate::client::AppContext;
use crate::error::{Error, IoContext, Result};
use crate::model::mcp_server::{self, McpServer};
use crate::model::name::Name;
use crate::model::text;
use crate::ops::mcp_servers::{AddMcpServer, ServerScope};
use crate::sys::git;

#[derive(Debug, Args)]
pub struct ImportArgs {
    /// Config files in any agent's format, such as .mcp.json; by default, your agents' own
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    scope: ScopeArgs,
    /// Replace different servers that have the same names
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    format: OutputFormat,
}

/// A server from an agent's config, as it would be added.
pub struct FoundServer {
    pub name: Name,
    pub config_path: PathBuf,
    /// The folder of the one workspace that it is for, or `None` if it is for all.
    pub project: Option<PathBuf>,
    /// The definition without its secrets, or why it cannot be added.
    pub definition: Result<McpServer>,
    /// The variables that have to hold what were secrets in the config.
    secret_variables: Vec<String>,
}

pub async fn run(args: ImportArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    app.refuse_agent("add MCP servers")?;
    let mut servers = if args.files.is_empty() { find_user_servers(app, ui) } else { Vec::new() };
    for path in &args.files {
        path.metadata().io_context("read", path)?;
        for mut server in NativeServer::read_all(path)? {
            server.project = server.project.or(Some(app.env.cwd()?.to_owned()));
            servers.push(FoundServer::new(server, app));
        }
    }
    if servers.is_empty() {
        ui.status("No MCP server was found.");
    }

    let mut report = Vec::new();
    let mut failure_count = 0;
    for server in &servers {
        match server.add(args.scope.chosen(app), args.force, app, ui).await {
            Ok(has_changed) => report.push(json!({"name": server.name, "changed": has_changed})),
            Err(error) => {
                ui.error(&error);
                failure_count += 1;
            }
        }
    }
    ui.json_if_requested(args.format, &report)?;
    if failure_count > 0 {
        return Err(Error::failed(format!(
            "{} could not be added",
            text::plural(failure_count, "server")
        )));
    }
    Ok(())
}

/// Returns the servers that the user has turned on in the agents' own configs, each name once.
///
/// The configs in the current project are only pointed out. They may be a stranger's.
pub fn find_user_servers(app: &AppContext, ui: &Ui) -> Vec<FoundServer> {
    let mut servers: Vec<FoundServer> = Vec::new();
    for agent in ALL_AGENTS {
        for path in (agent.native_config.user_config_paths)(&app.env).unwrap_or_default() {
            let entries =
                NativeServer::read_all(&path).inspect_err(|error| ui.warn(&error.message));
            for server in entries.into_iter().flatten() {
                let is_off = server.entry["enabled"] == false || server.entry["disabled"] == true;
                let is_gone = server.project.as_deref().is_some_and(|dir| !dir.is_dir());
                let is_known = servers
                    .iter()
                    .any(|other| other.name == server.name && other.project == server.project);
                if !is_off && !is_gone && !is_known {
                    servers.push(FoundServer::new(server, app));
                }
            }
        }
    }

    let root = app.env.cwd().map(git::project_root).unwrap_or_default();
    for name in ALL_AGENTS.iter().flat_map(|agent| agent.native_config.project_config_paths) {
        let path = root.join(name);
        let has_servers = NativeServer::read_all(&path).is_ok_and(|found| !found.is_empty());
        if has_servers && servers.iter().all(|server| server.config_path != path) {
            let quoted_path = text::shell_quote(&path.to_string_lossy());
            ui.status(format!(
                "This project's {name} has MCP servers too. If you trust them, run \
                 `cyborgy mcp import {quoted_path}`."
            ));
        }
    }
    servers
}

impl FoundServer {
    fn new(
        NativeServer { name, entry, config_path, project }: NativeServer,
        app: &AppContext,
    ) -> Self {
        let secrets = app.env.secrets();
        let mut definition = McpServer::from_native_entry(&entry);
        let secret_variables = definition.replace_secrets(&name, &secrets);
        let validate = || {
            if entry["type"] == "sse" || entry["type"] == "ws" {
                let hint = "add it with `cyborgy mcp add`, by its address for streamable HTTP";
                return Err(
                    Error::invalid("its transport is neither stdio nor streamable HTTP").hint(hint)
                );
            }
            mcp_server::validate_name(&name)?;
            definition.validate(&secrets)
        };
        let definition = validate().map(|()| definition);
        Self { name, config_path, project, definition, secret_variables }
    }

    /// Adds the server in `scope`, or else where it was defined. Returns whether that changed anything.
    pub async fn add(
        &self,
        scope: Option<ServerScope>,
        force: bool,
        app: &AppContext,
        ui: &Ui,
    ) -> Result<bool> {
        let Self { name, config_path, project, .. } = self;
        let with_name =
            |error: Error| error.with_context(format!("{name} in {}", config_path.display()));
        let definition = self.definition.clone().map_err(with_name)?;
        let (scope, folder): (_, &Path) = match (scope, project) {
            (Some(scope), _) => (scope, app.env.cwd()?),
            (None, Some(folder)) => (ServerScope::Workspace, folder),
            (None, None) => (ServerScope::Global, app.env.cwd()?),
        };
        let place = match &scope {
            ServerScope::Workspace => format!("for {}", folder.display()),
            ServerScope::Global | ServerScope::Role(_) => scope.describe(),
        };
        let request = AddMcpServer { scope, name: name.clone(), definition, force };
        let has_changed = app.client_in(folder)?.call(request).await.map_err(|error| {
            let is_conflict = error.kind == crate::error::ErrorKind::Conflict;
            with_name(if is_conflict {
                error.replace_hint("`cyborgy mcp import --force` replaces it")
            } else {
                error
            })
        })?;
        ui.status(if has_changed {
            format!("Added the MCP server {name}, {place}")
        } else {
            format!("The MCP server {name} is already there, {place}")
        });
        for variable in self.secret_variables.iter().filter(|name| app.env.var(name).is_none()) {
            ui.warn(format!(
                "the secret of {name} was not copied. Other agents get the server once you export \
                 {variable}, with the secret from {}",
                config_path.display()
            ));
        }
        Ok(has_changed)
    }
}
