//! Defines the command line of `cyborgy-mcp`, which is the MCP server that agents start.

use std::ffi::OsString;
use std::path::Path;

use clap::{Args, Command};

use super::Exit;
use crate::client::AppContext;
use crate::error::Result;
use crate::mcp::{self, third_party};
use crate::model::limits;
use crate::model::name::Name;
use crate::sys::{env, fs};

#[derive(Debug, Args)]
pub struct ServeArgs {
    /// Record this agent on new notes
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Give the client this file's text as the server's instructions, unless FILE is empty
    #[arg(long, value_name = "FILE")]
    instructions_file: Option<OsString>,
    /// Stand for this third-party server of the launch
    #[arg(long, value_name = "NAME", hide = true)]
    server: Option<Name>,
}

/// Builds the clap definition of the `cyborgy-mcp` command line.
pub fn command() -> Command {
    ServeArgs::augment_args(Command::default())
        .about("Serve the current folder's memory, skills and role over MCP, on stdin and stdout")
}

/// Serves MCP on stdin and stdout.
pub async fn run(args: ServeArgs, app: &AppContext) -> Result<Exit> {
    if let Some(name) = &args.server {
        return stand_for(name, app)
            .await
            .map_err(|error| error.with_context(format!("MCP server `{name}`")));
    }
    let instructions = match find_instructions_file(&args, app) {
        Some(path) => Some(fs::read_text(path, limits::CONFIG_FILE_BYTES)?),
        None => None,
    };
    let mut app = app.through_runner();
    app.agent_name = args.agent;
    mcp::serve(app, instructions).await?;
    Ok(Exit::SUCCESS)
}

/// Acts as the third-party server `name`.
async fn stand_for(name: &Name, app: &AppContext) -> Result<Exit> {
    let Some(server) = third_party::find(&app.env, name)? else {
        // An entry in an agent's own config is also started by launches that do not have the server.
        let mut app = app.clone();
        app.env.set(env::NO_TOOLS, "1");
        app.env.unset(env::STALE_CACHE);
        mcp::serve(app, None).await?;
        return Ok(Exit::SUCCESS);
    };
    if let Some(command) = third_party::command(&app.env, &server)? {
        return Ok(Exit::Exec(Box::new(command)));
    }
    third_party::relay(&app.env, &server).await?;
    Ok(Exit::SUCCESS)
}

/// Returns the file that holds the server's instructions: the one from `--instructions-file`, or
/// else the one that `cyborgy AGENT` has named in the environment.
fn find_instructions_file<'a>(args: &'a ServeArgs, app: &'a AppContext) -> Option<&'a Path> {
    if let Some(path) = &args.instructions_file
        && !path.is_empty()
    {
        return Some(Path::new(path));
    }
    // If the launched agent starts a second agent, the second inherits `env::INSTRUCTIONS_FILE`,
    // but must not get the instructions that were meant for the first.
    let is_launched_agent = args.agent.is_some() && args.agent == app.env.var_string(env::AGENT);
    if !is_launched_agent {
        return None;
    }
    app.env.var(env::INSTRUCTIONS_FILE).map(Path::new)
}
