//! `cyborgy doctor`.

use std::time::Instant;

use clap::Args;
use serde_json::json;

use super::ProbeTimeoutArgs;
use crate::agent::{self, Agent, Framing, Probe};
use crate::backend::AppContext;
use crate::cli::checks::{self, Check, CheckStatus};
use crate::cli::ui::{OutputFormat, Ui};
use crate::error::{Error, ErrorKind, IoContext, Result};
use crate::launch::McpRegistration;
use crate::model::{text, tool_names};
use crate::ops::accounts::tokens::WhoAmI;
use crate::ops::dump::FindDamagedRows;
use crate::ops::health::CheckStore;
use crate::sys::fs;

#[derive(Debug, Args)]
pub struct DoctorArgs {
    #[command(flatten)]
    timeout: ProbeTimeoutArgs,
    #[command(flatten)]
    format: OutputFormat,
}

pub async fn run(args: DoctorArgs, site: &AppContext, ui: &Ui) -> Result<()> {
    let survey = args.timeout.prober(site);
    let mut checks =
        survey.map_parallel(&agent::ALL_AGENTS, |survey, agent| match survey.version(agent) {
            Err(error) if error.kind == ErrorKind::AgentMissing => {
                Check::absent(agent.name, "not installed")
            }
            version => Check::new(
                agent.name,
                version,
                &format!("reinstall it with `{}`", agent.install_command),
            ),
        });
    if checks.iter().all(|check| check.status == CheckStatus::Absent) {
        let fix =
            format!("install one, for example with `{}`", agent::ALL_AGENTS[0].install_command);
        checks.push(Check::new("agents", Err(Error::not_found("none is on PATH")), &fix));
    }
    checks.extend(agent::ALL_AGENTS.iter().filter_map(|agent| {
        let fix = format!(
            "run `cyborgy mcp install --target {0}`, or `cyborgy mcp uninstall --target {0}`",
            agent.name
        );
        Some(Check::new(
            &format!("{} config", agent.name),
            registration(site, agent).transpose()?,
            &fix,
        ))
    }));

    checks.push(match site.backend.remote() {
        Some(remote) => Check::new(
            "server",
            site.call(WhoAmI)
                .await
                .map(|principal| format!("{}, as {}", remote.address, principal.user)),
            "run `cyborgy login`",
        ),
        None => Check::new(
            "store",
            site.call(CheckStore).await.map(|()| site.dirs.store_path().display().to_string()),
            "restore store.db from a backup, or move it aside to start afresh",
        ),
    });
    let is_store_usable = checks.last().is_some_and(|check| check.status == CheckStatus::Ok);
    let damaged = match site.call(FindDamagedRows).await {
        Ok(damaged) => damaged,
        // The check above has named the cause, or else this token may not ask.
        Err(error) if !is_store_usable || error.kind == ErrorKind::Forbidden => Vec::new(),
        Err(error) => vec![error],
    };
    for damage in damaged {
        checks.push(Check::new("records", Err(damage), "restore the store from a backup"));
    }
    checks.push(Check::new(
        "folders",
        writable_folders(site),
        "free some space, or check their owner and permissions",
    ));
    let round_trip = mcp_round_trip(site, Instant::now() + survey.timeout);
    checks.push(Check::new(
        "mcp",
        round_trip,
        "fix the other failures first; `RUST_LOG=debug cyborgy mcp serve` shows more",
    ));

    checks::report(&checks, args.format, ui)
}

/// What the agent's own config says about us, if anything.
fn registration(site: &AppContext, agent: &Agent) -> Result<Option<String>> {
    let registration = McpRegistration::for_user(site, agent)?;
    if !registration.has_entry()? {
        return Ok(None);
    }
    let path = registration.config_path.display();
    if registration.registered_program()?.is_some() {
        return Ok(Some(format!("our server is in {path}")));
    }
    Err(Error::failed(format!("our entry in {path} is out of date, or its program is gone")))
}

fn writable_folders(site: &AppContext) -> Result<String> {
    for folder in [&site.dirs.cache, &site.dirs.data] {
        fs::create_private_dir(folder)?;
        let trial = tempfile::tempfile_in(folder);
        trial
            .and_then(|mut file| std::io::Write::write_all(&mut file, &[0; 4096]))
            .io_context("write in", folder)?;
    }
    Ok(format!("{} and {}", site.dirs.cache.display(), site.dirs.data.display()))
}

/// Starts the server as an agent would, and calls a tool that reads the store.
fn mcp_round_trip(site: &AppContext, deadline: Instant) -> Result<String> {
    let env = &site.env;
    let probe = Probe {
        env,
        program: env.executable()?.to_owned(),
        working_dir: env.cwd()?.to_owned(),
        deadline,
    };
    let mut server = probe.spawn_piped(&["run-as", site.profile.mcp_program()], Framing::Lines)?;
    let client = json!({"name": "cyborgy-doctor", "version": env!("CARGO_PKG_VERSION")});
    server.request(
        "initialize",
        json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client}),
    )?;
    server.send(&json!({"jsonrpc": "2.0", "method": "notifications/initialized"}));
    let tools = server.request("tools/list", json!({}))?["tools"].as_array().map_or(0, Vec::len);

    let answer = &server.request("tools/call", json!({"name": tool_names::GET_WORKSPACE}))?["structuredContent"];
    match answer["id"].as_str() {
        Some(workspace) => Ok(format!("{}, in workspace {workspace}", text::plural(tools, "tool"))),
        None => Err(Error::failed(answer["error"].as_str().unwrap_or("it gave no workspace"))),
    }
}
