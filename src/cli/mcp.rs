//! `cyborgy-mcp`.

use std::ffi::OsString;

use clap::{Args, Command};

use crate::backend::AppContext;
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

pub fn command() -> Command {
    ServeArgs::augment_args(Command::default())
        .about("Serve the current folder's memory, skills and role over MCP, on stdin and stdout")
}

pub async fn run(args: ServeArgs, site: &AppContext) -> Result<()> {
    // Another agent that the wrapped one starts inherits the variable, and must not get its brief.
    let is_wrapped = args.agent.is_some() && args.agent == site.env.var_string(env::AGENT);
    let from_wrapper = site.env.var(env::INSTRUCTIONS_FILE).filter(|_| is_wrapped).map(Into::into);
    let file = args.instructions_file.filter(|path| !path.is_empty()).or(from_wrapper);
    let instructions =
        file.map(|path| fs::read_text(path.as_ref(), limits::CONFIG_FILE_BYTES)).transpose()?;
    let mut site = site.clone();
    site.agent_name = args.agent;
    crate::mcp::serve(site, instructions).await
}
