//! Starts each third-party MCP server as an agent would, for `cyborgy doctor`.

use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::agent::{Framing, PipeProbe, Probe, SERVER_OPTION};
use crate::cli::checks::Check;
use crate::client::AppContext;
use crate::error::{Error, IoContext, Result};
use crate::launch;
use crate::mcp::third_party::LOGIN_NEEDED;
use crate::model::mcp_server::ActiveServer;
use crate::model::text;
use crate::project::{ListedServer, Project};
use crate::sys::env;
use crate::sys::fs::{self, FileAccess};

/// Returns a check for each server that a launch here would have, if it were trusted.
pub async fn check_servers(
    project: &Project<'_>,
    app: &AppContext,
    timeout: Duration,
) -> Result<Vec<Check>> {
    let mut servers = project.list_servers(&app.client()?).await?;
    servers.retain(|listed| !listed.is_overridden);
    let deadline = Instant::now() + timeout;
    Ok(std::thread::scope(|scope| {
        let threads: Vec<_> = servers
            .iter()
            .map(|listed| scope.spawn(move || check(listed, app, deadline)))
            .collect();
        threads.into_iter().filter_map(|thread| thread.join().ok()).collect()
    }))
}

fn check(listed: &ListedServer, app: &AppContext, deadline: Instant) -> Check {
    let server = &listed.server;
    let name = format!("mcp {}", server.name);
    if !listed.is_trusted() {
        return Check::new(
            &name,
            Err(Error::failed("it is not trusted, so it was not started")),
            "run `cyborgy trust`",
        );
    }
    let missing =
        Vec::from_iter(server.definition.missing_variables(|name| app.env.var(name).is_some()));
    if !missing.is_empty() {
        let error = Error::failed(format!("it needs {} to be set", missing.join(" and ")));
        return Check::new(&name, Err(error), "export that where you start agents");
    }
    match count_tools(server, app, deadline) {
        Err(error) if error.message == LOGIN_NEEDED && server.definition.plain_url().is_some() => {
            Check::absent(&name, "it asks for a login, which you give in each agent")
        }
        result => {
            let result = result.map(|count| text::plural(count, "tool"));
            let masked = |error: Error| Error::failed(app.env.secrets().masked(&error.message));
            Check::new(&name, result.map_err(masked), "check what `cyborgy mcp list` shows for it")
        }
    }
}

fn count_tools(server: &ActiveServer, app: &AppContext, deadline: Instant) -> Result<usize> {
    let dir = tempfile::tempdir().io_context("create", Path::new("a temporary folder"))?;
    let files = launch::definition_files(std::slice::from_ref(server))?;
    fs::write_files(dir.path(), &files, FileAccess::ReadOnly)?;
    let mut env = app.env.clone();
    env.set(env::MCP_SERVERS_DIR, dir.path());
    let program = env.executable()?.to_owned();
    let probe = Probe { env: &env, program, working_dir: env.cwd()?.to_owned(), deadline };
    let args = ["run-as", app.profile.mcp_program(), &format!("{SERVER_OPTION}{}", server.name)];
    let mut pipe = probe.spawn_piped(&args, Framing::Lines)?;

    // A server may offer only resources or prompts.
    if initialize(&mut pipe)?["capabilities"].get("tools").is_none() {
        return Ok(0);
    }
    let mut count = 0;
    let mut params = json!({});
    loop {
        let page = pipe.request("tools/list", params)?;
        count += page["tools"].as_array().map_or(0, Vec::len);
        let Some(cursor) = page["nextCursor"].as_str() else { return Ok(count) };
        params = json!({"cursor": cursor});
    }
}

/// Opens the connection to an MCP server, and returns what the server says of itself.
pub fn initialize(server: &mut PipeProbe) -> Result<Value> {
    let params = json!({
        "protocolVersion": "2025-11-25",
        "capabilities": {},
        "clientInfo": {"name": "cyborgy-doctor", "version": env!("CARGO_PKG_VERSION")},
    });
    let response = server.request("initialize", params)?;
    server.send(&json!({"jsonrpc": "2.0", "method": "notifications/initialized"}));
    Ok(response)
}
