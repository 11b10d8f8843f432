//! Defines the command line of `cyborgy-mcp`, which is the MCP server that agents start.

use std::ffi::OsString;
use std::path::Path;

use clap::{Args, Command};

use crate::client::AppContext;
use crate::error::Result;
use crate::model::limits;
use crate::sys::{env, fs};

#[derive(Debug, Args)]
pub struct ServeArgs {
    /// Record this agent on new notes
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Give the client this file's text as the server's instructions, unless FILE is empty
    #[arg(long, value_name = "FILE")]
    instructions_file: Option<OsString>,
}

/// Builds the clap definition of the `cyborgy-mcp` command line.
pub fn command() -> Command {
    ServeArgs::augment_args(Command::default())
        .about("Serve the current folder's memory, skills and role over MCP, on stdin and stdout")
}

/// Serves MCP on stdin and stdout.
pub async fn run(args: ServeArgs, app: &AppContext) -> Result<()> {
    let instructions = match find_instructions_file(&args, app) {
        Some(path) => Some(fs::read_text(path, limits::CONFIG_FILE_BYTES)?),
        None => None,
    };
    let mut app = app.through_runner();
    app.agent_name = args.agent;
    crate::mcp::serve(app, instructions).await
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
