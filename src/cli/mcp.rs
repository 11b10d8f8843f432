//! `cyborgy-mcp`.

use std::path::PathBuf;

use clap::{Args, Command};

use super::Exit;
use crate::backend::Site;
use crate::error::Result;
use crate::model::limits;
use crate::sys::fs;

#[derive(Debug, Args)]
pub struct ServeArgs {
    /// Give the client this file's text as the server's instructions
    #[arg(long, value_name = "FILE")]
    instructions_file: Option<PathBuf>,
}

pub fn command() -> Command {
    ServeArgs::augment_args(Command::default())
        .about("Serve the current folder's memory, skills and role over MCP, on stdin and stdout")
}

pub async fn run(args: ServeArgs, site: &Site) -> Result<Exit> {
    let instructions =
        args.instructions_file.map(|path| fs::read_text(&path, limits::CONFIG)).transpose()?;
    crate::mcp::serve(site.clone(), instructions).await?;
    Ok(Exit::SUCCESS)
}
