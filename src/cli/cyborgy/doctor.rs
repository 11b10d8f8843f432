//! Implements `cyborgy doctor`, which checks the agents, the store, the sandbox, the project file and
//! the MCP servers.

use std::io::Write;
use std::time::{Duration, Instant};

use clap::Args;
use serde_json::json;

use super::config::check_all_tables;
use super::{ProbeTimeoutArgs, mcp, setup};
use crate::agent::{self, Agent, Framing, Probe, Prober};
use crate::cli::checks::{self, Check, CheckStatus};
use crate::cli::ui::{OutputFormat, Ui};
use crate::client::{AppContext, model_files};
use crate::error::{Error, ErrorKind, IoContext, Result};
use crate::launch::McpRegistration;
use crate::model::{text, tool_names};
use crate::ops::accounts::tokens::WhoAmI;
use crate::ops::dump::FindDamagedRows;
use crate::ops::health::CheckStore;
use crate::ops::meaning::GetModelStatus;
use crate::project::{FILE_NAME, Project};
use crate::sandbox::{self, Enforcement};
use crate::sys::config::Config;
use crate::sys::fs;

/// The amount of data that is written to find out whether a directory is writable and has space.
const TEST_WRITE_BYTES: usize = 4096;

#[derive(Debug, Args)]
pub struct DoctorArgs {
    #[command(flatten)]
    timeout: ProbeTimeoutArgs,
    #[command(flatten)]
    format: OutputFormat,
}

/// Runs every check and prints the results. Fails if any check fails.
pub async fn run(args: DoctorArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let prober = args.timeout.prober(app);
    let mut checks = check_agents(&prober);
    checks.extend(check_agent_configs(app));
    if let Ok(config) = Config::read(&app.dirs)
        && let Err(error) = check_all_tables(&config, app)
    {
        // A file that cannot be read at all is reported by the check of the backend.
        checks.push(Check::new("config", Err(error), "correct the file"));
    }

    let backend_check = check_backend(app).await;
    let is_backend_usable = backend_check.status == CheckStatus::Ok;
    checks.push(backend_check);
    for error in find_damaged_records(app, is_backend_usable).await {
        checks.push(Check::new("records", Err(error), "restore the store from a backup"));
    }

    checks.push(Check::new(
        "folders",
        test_dirs_are_writable(app),
        "free some space, or check their owner and permissions",
    ));
    checks.push(check_sandbox(app));
    checks.push(Check::new(
        "mcp",
        test_mcp_server(app, Instant::now() + prober.timeout),
        "fix the other failures first; `RUST_LOG=debug cyborgy mcp serve` shows more",
    ));

    if is_backend_usable {
        checks.extend(check_sentence_model(app).await);
        let project_checks = check_project(app, prober.timeout).await;
        checks.extend(
            project_checks
                .unwrap_or_else(|error| vec![Check::new("workspace", Err(error), "correct that")]),
        );
    }
    if setup::is_worth_suggesting(app) {
        let detail = "your agents have skills, instructions or servers of their own; \
                      `cyborgy setup` shares them";
        checks.push(Check::absent("setup", &ui.rewrite_commands(detail)));
    }

    checks::report(&checks, args.format, ui)
}

/// Checks that the store's sentence model can be loaded, if it has one.
async fn check_sentence_model(app: &AppContext) -> Option<Check> {
    let model = app.call(GetModelStatus).await.map(|status| status.model).transpose()?;
    let name = model.map(|id| model_files::display_name(&id));
    Some(Check::new("model", name, "run `cyborgy memory model install` again"))
}

/// Checks that each installed agent reports its version, and that at least one is installed.
fn check_agents(prober: &Prober<'_>) -> Vec<Check> {
    let mut checks = prober.map_parallel(&agent::ALL_AGENTS, |prober, agent| {
        let version = prober.version(agent);
        if version.as_ref().is_err_and(|error| error.kind == ErrorKind::AgentMissing) {
            return Check::absent(agent.name, "not installed");
        }
        let fix = format!("reinstall it with `{}`", agent.install_command);
        Check::new(agent.name, version, &fix)
    });
    if checks.iter().all(|check| check.status == CheckStatus::Absent) {
        let fix =
            format!("install one, for example with `{}`", agent::ALL_AGENTS[0].install_command);
        checks.push(Check::new("agents", Err(Error::not_found("none is on PATH")), &fix));
    }
    checks
}

/// Checks the entry for the MCP server in each agent's config. An agent whose config has no such
/// entry gets no check.
fn check_agent_configs(app: &AppContext) -> Vec<Check> {
    let mut checks = Vec::new();
    for agent in agent::ALL_AGENTS {
        let Some(result) = describe_mcp_registration(app, agent).transpose() else { continue };
        let fix = format!(
            "run `cyborgy mcp install --target {0}`, or `cyborgy mcp uninstall --target {0}`",
            agent.name
        );
        checks.push(Check::new(&format!("{} config", agent.name), result, &fix));
    }
    checks
}

/// Returns a message that says where the agent's config registers the MCP server, or `None` if it
/// does not. Fails if the entry is out of date.
fn describe_mcp_registration(app: &AppContext, agent: &Agent) -> Result<Option<String>> {
    let registration = McpRegistration::for_user(app, agent)?;
    if !registration.has_entry()? {
        return Ok(None);
    }
    let path = registration.config_path.display();
    if registration.registered_program()?.is_some() {
        return Ok(Some(format!("our server is in {path}")));
    }
    Err(Error::failed(format!("our entry in {path} is out of date, or its program is gone")))
}

/// Says what the kernel enforces. A kernel without Landlock fails only if the sandbox is required.
fn check_sandbox(app: &AppContext) -> Check {
    // Settings that cannot be read are reported by another check.
    let settings = sandbox::machine_settings(app).unwrap_or_default();
    match Enforcement::choose(&app.env, &settings) {
        Ok(Enforcement::Unavailable) => {
            Check::absent("sandbox", &Enforcement::Unavailable.describe())
        }
        result => Check::new("sandbox", result.map(Enforcement::describe), "use a newer kernel"),
    }
}

/// Checks the login if a server is in use, and otherwise checks the embedded store.
async fn check_backend(app: &AppContext) -> Check {
    if let Some(remote) = app.backend.remote() {
        let result = app.call(WhoAmI).await;
        let detail = result.map(|principal| format!("{}, as {}", remote.address, principal.user));
        return Check::new("server", detail, "run `cyborgy login`");
    }
    let result = app.call(CheckStore).await;
    let detail = result.map(|()| app.dirs.store_path().display().to_string());
    Check::new("store", detail, "restore store.db from a backup, or move it aside to start afresh")
}

/// Returns an error for each record in the store that cannot be read, or the error that stopped the
/// search for them.
async fn find_damaged_records(app: &AppContext, is_backend_usable: bool) -> Vec<Error> {
    match app.call(FindDamagedRows).await {
        Ok(errors) => errors,
        // The check of the backend already reports the cause.
        Err(_) if !is_backend_usable => Vec::new(),
        // The user's token may lack the right to run this search, which is not a problem to report.
        Err(error) if error.kind == ErrorKind::Forbidden => Vec::new(),
        Err(error) => vec![error],
    }
}

/// Writes a temporary file in the cache directory and in the data directory. Returns their paths as
/// text for the report.
fn test_dirs_are_writable(app: &AppContext) -> Result<String> {
    for dir in [&app.dirs.cache, &app.dirs.data] {
        fs::create_private_dir(dir)?;
        let mut file = tempfile::tempfile_in(dir).io_context("write in", dir)?;
        file.write_all(&[0; TEST_WRITE_BYTES]).io_context("write in", dir)?;
    }
    Ok(format!("{} and {}", app.dirs.cache.display(), app.dirs.data.display()))
}

/// Starts the MCP server as an agent would, and calls a tool that reads the store. Returns the
/// number of tools and the workspace as text for the report.
fn test_mcp_server(app: &AppContext, deadline: Instant) -> Result<String> {
    let env = &app.env;
    let probe = Probe {
        env,
        program: env.executable()?.to_owned(),
        working_dir: env.cwd()?.to_owned(),
        deadline,
    };
    let mut server = probe.spawn_piped(&["run-as", app.profile.mcp_program()], Framing::Lines)?;

    mcp::initialize(&mut server)?;
    let tool_list = server.request("tools/list", json!({}))?;
    let tool_count = tool_list["tools"].as_array().map_or(0, Vec::len);

    let response = server.request("tools/call", json!({"name": tool_names::GET_WORKSPACE}))?;
    let content = &response["structuredContent"];
    let Some(workspace_id) = content["id"].as_str() else {
        return Err(Error::failed(
            content["error"].as_str().unwrap_or("the MCP server did not return a workspace"),
        ));
    };
    Ok(format!("{}, in workspace {workspace_id}", text::plural(tool_count, "tool")))
}

/// Checks the project file and the third-party MCP servers.
async fn check_project(app: &AppContext, timeout: Duration) -> Result<Vec<Check>> {
    let folder = app.env.cwd()?;
    let mut checks = Vec::new();
    let project = Project::find(app, folder).unwrap_or_else(|error| {
        checks.push(Check::new(FILE_NAME, Err(error), "correct the file"));
        Project::without_file(app, folder)
    });
    if project.has_file {
        let (_, mut problems) = project.workspace(&app.client()?).await?;
        let result =
            project.note_files().and(problems.take_errors().into_iter().next().map_or(Ok(()), Err));
        let detail = result.map(|()| project.dir.join(FILE_NAME).display().to_string());
        checks.push(Check::new(FILE_NAME, detail, "correct the file"));
    }
    checks.extend(mcp::check_servers(&project, app, timeout).await?);
    Ok(checks)
}
