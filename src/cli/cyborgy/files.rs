//! `cyborgy files`.

use std::io::Write;
use std::path::PathBuf;

use clap::Subcommand;

use crate::backend::AppContext;
use crate::cli::ui::{OutputFormat, Ui};
use crate::error::{Error, Result};
use crate::model::text;
use crate::ops::files::{FileContent, GetFile, ListFiles};
use crate::ops::sessions::GetSession;
use crate::sys::fs;

#[derive(Debug, Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// List the files that agents have sent you, the latest first
    List {
        /// Only those of this session
        #[arg(long, value_name = "ID")]
        session: Option<String>,
        /// Show at most this many
        #[arg(long, value_name = "N", default_value_t = 50)]
        limit: u32,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Save one in the current folder, where it replaces nothing
    Get {
        /// The file's id
        id: String,
        /// Write it here instead, over what is there; `-` is stdout
        #[arg(long, short, value_name = "FILE")]
        output: Option<PathBuf>,
    },
}

pub async fn run(command: Command, site: &AppContext, ui: &Ui) -> Result<()> {
    match command {
        Command::List { mut session, limit, format } => {
            if let Some(id) = session.take() {
                session = Some(site.call(GetSession { id }).await?.id);
            }
            ui.show(format, &site.call(ListFiles { session, limit }).await?, |files| {
                let rows = files.iter().map(|file| {
                    [
                        file.id.clone(),
                        file.session.clone(),
                        file.sent_at.strftime("%F %R").to_string(),
                        text::format_bytes(file.size),
                        file.name.clone(),
                    ]
                });
                ui.table(
                    ["ID", "SESSION", "SENT (UTC)", "SIZE", "NAME"],
                    rows,
                    "No files. Ask an agent to send you one.",
                )
            })
        }
        Command::Get { id, output } => {
            let (file, FileContent(content)) = site.call(GetFile { id }).await?;
            let path = match output {
                Some(path) if path.as_os_str() == "-" => return ui.write_bytes(&content),
                Some(path) => site.env.cwd()?.join(path),
                None => new_path(&file.name, site)?,
            };
            fs::write_atomic_with(&path, 0o666, |file| file.write_all(&content))?;
            ui.status(format!("Saved {} ({}).", path.display(), text::format_bytes(file.size)));
            Ok(())
        }
    }
}

/// An agent has chosen the name, and a hidden file such as `.bashrc` could run by itself.
fn new_path(name: &str, site: &AppContext) -> Result<PathBuf> {
    let path = site.env.cwd()?.join(name);
    let cause = match path.symlink_metadata() {
        _ if name.starts_with('.') || name.contains('/') => "would be hidden, or elsewhere",
        Ok(_) => "exists",
        Err(_) => return Ok(path),
    };
    Err(Error::conflict(format!("{} {cause}", path.display()))
        .hint("say where it goes with `--output`"))
}
