//! Implements `cyborgy files`, which lists and downloads the files that agents have sent.

use std::io::Write;
use std::path::PathBuf;

use clap::Subcommand;

use crate::cli::ui::{OutputFormat, Ui};
use crate::client::AppContext;
use crate::error::{Error, Result};
use crate::model::file_content::FileContent;
use crate::model::text;
use crate::ops::files::{GetFile, ListFiles};
use crate::ops::sessions::GetSession;
use crate::sys::fs;

/// The permissions of a file that a download creates, before the umask is applied.
const NEW_FILE_MODE: u32 = 0o666;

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

/// Runs a subcommand of `cyborgy files`.
pub async fn run(command: Command, app: &AppContext, ui: &Ui) -> Result<()> {
    match command {
        Command::List { session, limit, format } => list(session, limit, format, app, ui).await,
        Command::Get { id, output } => download(id, output, app, ui).await,
    }
}

async fn list(
    session: Option<String>,
    limit: u32,
    format: OutputFormat,
    app: &AppContext,
    ui: &Ui,
) -> Result<()> {
    let session = match session {
        Some(id) => Some(app.call(GetSession { id }).await?.id),
        None => None,
    };
    let files = app.call(ListFiles { session, limit }).await?;
    ui.show(format, &files, |files| {
        let rows = files.iter().map(|file| {
            [
                file.id.to_string(),
                file.session.to_string(),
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

/// Writes a file to `output`, where `-` means stdout. Without an output, saves the file in the
/// current directory under its own name.
async fn download(id: String, output: Option<PathBuf>, app: &AppContext, ui: &Ui) -> Result<()> {
    let (file, FileContent(content)) = app.call(GetFile { id }).await?;
    let path = match output {
        Some(path) if path.as_os_str() == "-" => return ui.write_bytes(&content),
        Some(path) => app.env.cwd()?.join(path),
        None => default_output_path(&file.name, app)?,
    };
    fs::write_atomic_with(&path, NEW_FILE_MODE, |writer| writer.write_all(&content))?;
    ui.status(format!("Saved {} ({}).", path.display(), text::format_bytes(file.size)));
    Ok(())
}

/// Returns the path for a new file called `name` in the current directory.
///
/// An agent chose the name, so it is not trusted. It must not replace a file, lead to another
/// directory, or be hidden, because a hidden file such as `.bashrc` could be run automatically.
fn default_output_path(name: &str, app: &AppContext) -> Result<PathBuf> {
    let path = app.env.cwd()?.join(name);
    let problem = if name.starts_with('.') || name.contains('/') {
        "would be hidden, or outside the current folder"
    } else if path.symlink_metadata().is_ok() {
        "exists"
    } else {
        return Ok(path);
    };
    Err(Error::conflict(format!("{} {problem}", path.display()))
        .hint("say where it goes with `--output`"))
}
