//! Implements `cyborgy instructions`, which manages the files that every agent is to follow.

use std::path::{Path, PathBuf};

use clap::Subcommand;

use crate::cli::ui::{OutputFormat, Ui};
use crate::client::AppContext;
use crate::error::Result;
use crate::launch;
use crate::model::instructions::Instructions;
use crate::model::text;
use crate::ops::instructions::{ListInstructions, RemoveInstructions, SaveInstructions};
use crate::prompt::brief;
use crate::sys::fs;

/// The length at which the list cuts off a file's text.
const MAX_LISTED_CHARS: usize = 100;

#[derive(Debug, Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Have every agent follow a Markdown file, in every workspace
    Add {
        /// The file, which is read again at each launch
        file: PathBuf,
    },
    /// List those files
    List(OutputFormat),
    /// Undo `add`; the file stays
    Remove {
        /// The file
        file: String,
    },
}

/// Runs a subcommand of `cyborgy instructions`.
pub async fn run(command: Command, app: &AppContext, ui: &Ui) -> Result<()> {
    if !matches!(command, Command::List(_)) {
        app.refuse_agent("change the instructions")?;
    }
    match command {
        Command::Add { file } => add(&file, app, ui).await,
        Command::List(format) => {
            let all = app.call(ListInstructions).await?;
            let rows = all.iter().map(|Instructions { name, text }| {
                [name.clone(), text::truncate(&text::one_line(text), MAX_LISTED_CHARS).into_owned()]
            });
            let when_empty = "No instructions yet. Add some with `cyborgy instructions add FILE`.";
            ui.show(format, &all, |_| ui.table(["FILE", "TEXT WHEN ADDED"], rows, when_empty))
        }
        Command::Remove { file } => {
            let name = name_of(&app.env.expand_home(&file)?, app)?;
            app.call(RemoveInstructions { name: name.clone() }).await?;
            ui.status(format!("Agents no longer get {name} from Cyborgy."));
            Ok(())
        }
    }
}

/// Stores the file at `path` as instructions.
pub async fn add(path: &Path, app: &AppContext, ui: &Ui) -> Result<()> {
    let files = launch::read_instructions(&app.env, path)?;
    let text =
        app.env.secrets().masked(&brief::join_sections(files.iter().map(|file| &*file.text)));
    let name = name_of(path, app)?;
    app.call(SaveInstructions(Instructions { name: name.clone(), text })).await?;
    ui.status(format!("Every agent now follows {name}"));
    Ok(())
}

/// Returns the name of the file at `path`. The file itself stays a link, as that may be moved.
fn name_of(path: &Path, app: &AppContext) -> Result<String> {
    let path = app.env.cwd()?.join(path);
    let folder = fs::canonicalize_lenient(&path.with_file_name(""));
    Ok(app.env.abbreviate_home(&folder.join(path.file_name().unwrap_or_default())))
}
