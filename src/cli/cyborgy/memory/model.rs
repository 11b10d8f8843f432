//! Implements `cyborgy memory model`, which turns the search by meaning on and off.

use std::path::PathBuf;

use clap::Subcommand;
use indicatif::{ProgressBar, ProgressStyle};

use crate::cli::ui::{OutputFormat, Ui};
use crate::client::{AppContext, model_files};
use crate::error::{Error, Result};
use crate::model::text;
use crate::ops::meaning::{DeleteVectors, GetModelStatus, ModelStatus, UpdateVectors};

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Download all-MiniLM-L6-v2 (91 MB) to this machine, and index the stored notes with it
    Install {
        /// Take the model from this sentence-transformers folder
        #[arg(long, value_name = "DIR")]
        from: Option<PathBuf>,
    },
    /// Show whether the store has a model, and how many items are not indexed yet
    Status(OutputFormat),
    /// Index the remaining items now, as after a large import
    Update {
        /// Delete all vectors first
        #[arg(long)]
        rebuild: bool,
    },
    /// Delete this machine's model, and search by words alone
    Remove,
}

pub async fn run(command: Command, app: &AppContext, ui: &Ui) -> Result<()> {
    match command {
        Command::Install { from } => install(from, app, ui).await,
        Command::Status(format) => {
            let status = app.call(GetModelStatus).await?;
            ui.show(format, &status, |status| ui.line(describe(status)))
        }
        Command::Update { rebuild } => {
            if app.call(GetModelStatus).await?.model.is_none() {
                return Err(Error::not_found("the store has no model")
                    .hint("run `cyborgy memory model install` on the machine that has the store"));
            }
            if rebuild {
                app.call(DeleteVectors).await?;
            }
            update(app, ui).await
        }
        Command::Remove => {
            app.refuse_agent("remove the model")?;
            let was_installed = model_files::remove(&app.dirs)?;
            if let Some(address) = app.backend.server_address()? {
                ui.warn(format!("your notes are searched by {address}, which keeps its model unless it runs here, as you"));
            } else {
                app.call(DeleteVectors).await?;
            }
            ui.status(if was_installed {
                "Removed the model."
            } else {
                "This machine has no model."
            });
            Ok(())
        }
    }
}

async fn install(from: Option<PathBuf>, app: &AppContext, ui: &Ui) -> Result<()> {
    app.refuse_agent("install a model")?;
    match from {
        Some(dir) => model_files::install_from(&app.dirs, &app.env.cwd()?.join(dir))?,
        None => {
            let bar = progress_bar(
                "Downloading {wide_bar} {bytes}/{total_bytes}",
                model_files::DOWNLOAD_BYTES,
            );
            let result = model_files::download(&app.env, &app.dirs, |bytes| bar.inc(bytes)).await;
            bar.finish_and_clear();
            result?;
        }
    }
    ui.status("Installed the model.");
    if let Some(address) = app.backend.server_address()? {
        ui.warn(format!("your notes are searched by {address}, so the model takes effect only if that server runs here, as you"));
        return Ok(());
    }
    update(app, ui).await
}

async fn update(app: &AppContext, ui: &Ui) -> Result<()> {
    let mut status = app.call(GetModelStatus).await?;
    let total = status.missing_vectors;
    let bar = progress_bar("Indexing {wide_bar} {pos}/{len}, {eta} left", total);
    while status.missing_vectors > 0 {
        status = app.call(UpdateVectors).await?;
        bar.set_position(total.saturating_sub(status.missing_vectors));
    }
    bar.finish_and_clear();
    ui.status(describe(&status));
    Ok(())
}

/// Returns a bar that appears only on a terminal.
fn progress_bar(template: &str, length: u64) -> ProgressBar {
    let style =
        ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(length).with_style(style)
}

fn describe(status: &ModelStatus) -> String {
    match (status.model.as_deref().map(model_files::display_name), status.missing_vectors) {
        (None, _) => "Searches go by words alone. `cyborgy memory model install` adds meaning, on the machine that has the store.".to_owned(),
        (Some(model), 0) => format!("Searches go by words and meaning, with {model}."),
        (Some(model), count) => format!(
            "Searches go by words and meaning, with {model}. It has {} left to index, which only words find so far. `cyborgy memory model update` indexes them now.",
            text::plural(count as usize, "item")
        ),
    }
}
