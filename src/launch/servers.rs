//! Describes to an agent how to start our MCP server, and the third-party ones.
//!
//! An agent starts a third-party server by running our binary with that server's name. The definition
//! is in an overlay, and the values of its variables are only ever in the environment.

use std::collections::BTreeSet;
use std::path::Path;

use crate::agent::{Agent, McpServerConfig, SERVER_OPTION};
use crate::client::AppContext;
use crate::error::Result;
use crate::model::mcp_server::{ActiveServer, McpServer, template};
use crate::model::name::Name;
use crate::model::skill::SkillFiles;
use crate::project::Problems;
use crate::sys::env::{self, Env};
use crate::sys::{fs, git};

/// The variables that say how to reach a registry or any other host, apart from the proxies.
const NETWORK_VARIABLES: [&str; 3] = ["NODE_EXTRA_CA_CERTS", "SSL_CERT_DIR", "SSL_CERT_FILE"];

/// Removes the servers that the agent has already, and those that lack a variable.
pub(super) fn keep_needed(
    servers: &mut Vec<ActiveServer>,
    env: &Env,
    agent: &Agent,
    working_dir: &Path,
    problems: &mut Problems,
) {
    if servers.is_empty() {
        return;
    }
    let own_servers = agent.own_servers(env, working_dir);
    let project_root = git::project_root(&fs::canonicalize_lenient(working_dir));
    servers.retain(|server| {
        let Some(own) = own_servers.iter().find(|own| own.is_same_as(server)) else { return true };
        let is_same = McpServer::from_native_entry(&own.entry).is_same_server(&server.definition);
        if !is_same && own.config_path.starts_with(&project_root) {
            problems.warnings.push(format!(
                "the MCP server {} is left out, as {} has another one with that name",
                server.name,
                own.config_path.display()
            ));
        }
        false
    });
    servers.retain(|ActiveServer { name, definition, .. }| {
        let missing = Vec::from_iter(definition.missing_variables(|name| env.var(name).is_some()));
        if !missing.is_empty() {
            let missing = missing.join(" and ");
            problems.warnings.push(format!(
                "the MCP server {name} is left out, as it needs {missing} to be set"
            ));
        }
        missing.is_empty()
    });
}

/// Returns the files of the folder that [`env::MCP_SERVERS_DIR`] names.
pub fn definition_files(servers: &[ActiveServer]) -> Result<SkillFiles> {
    let mut files = SkillFiles::default();
    for server in servers {
        files = files.with_file(
            &definition_file_name(&server.name),
            serde_json::to_vec(&server.definition)?,
        );
    }
    Ok(files)
}

pub fn definition_file_name(server: &Name) -> String {
    format!("{server}.json")
}

/// Returns the arguments that make Cyborgy's binary run as the third-party server `other`, or else as
/// our MCP server for `agent`.
pub(super) fn mcp_server_args(
    app: &AppContext,
    agent: &Agent,
    other: Option<&Name>,
) -> Vec<String> {
    let option = match other {
        Some(name) => format!("{SERVER_OPTION}{name}"),
        None => format!("--agent={}", agent.name),
    };
    vec!["run-as".to_owned(), app.profile.mcp_program().to_owned(), option]
}

/// Returns the description of how `agent` starts Cyborgy's MCP server.
pub(super) fn own_server_config(app: &AppContext, agent: &Agent) -> Result<McpServerConfig> {
    let mut forwarded = BTreeSet::from([env::AGENT, env::ROLE]);
    let is_needed = |name: &&str| {
        name.starts_with("CYBORGY_") || *name == "RUST_LOG" || is_for_every_server(name)
    };
    forwarded.extend(app.env.var_names().filter(is_needed));
    // The server can redact a secret from a note only if it knows the secret's value.
    forwarded.extend(app.env.secret_names().filter(|name| template::is_variable_name(name)));
    if app.backend.remote().is_some() {
        forwarded.insert(env::STALE_CACHE);
    }

    Ok(McpServerConfig {
        name: app.profile.program().to_owned(),
        command: fs::path_to_str(app.env.executable()?)?.to_owned(),
        args: mcp_server_args(app, agent, None),
        forwarded_env_vars: forwarded.into_iter().map(str::to_owned).collect(),
        url: None,
    })
}

/// Returns the description of how `agent` starts a third-party server.
pub(super) fn other_server_config(
    app: &AppContext,
    agent: &Agent,
    server: &ActiveServer,
) -> Result<McpServerConfig> {
    let named = server.definition.variables();
    let mut forwarded = BTreeSet::from([env::MCP_SERVERS_DIR]);
    forwarded.extend(
        app.env.var_names().filter(|name| named.contains(name) || is_for_every_server(name)),
    );
    Ok(McpServerConfig {
        name: server.name.to_string(),
        command: fs::path_to_str(app.env.executable()?)?.to_owned(),
        args: mcp_server_args(app, agent, Some(&server.name)),
        forwarded_env_vars: forwarded.into_iter().map(str::to_owned).collect(),
        url: server.definition.plain_url().map(str::to_owned),
    })
}

/// Returns whether the variable says where a program's files are, or how it reaches the network.
fn is_for_every_server(var_name: &str) -> bool {
    var_name.starts_with("XDG_")
        || var_name.to_uppercase().ends_with("_PROXY")
        || NETWORK_VARIABLES.contains(&var_name)
}
