//! Implements `cyborgy cybo`, which manages the cybos (saved personas) that are kept in the store.

use std::path::PathBuf;

use clap::Subcommand;

use super::sessions::start::{SpawnArgs, spawn};
use crate::cli::Exit;
use crate::cli::ui::{OutputFormat, Ui};
use crate::client::AppContext;
use crate::cybo::{CyboFolder, CyboRegistry, MANIFEST_FILE};
use crate::error::Result;
use crate::model::name::Name;
use crate::ops::cybos::{ImportCybo, ListCybos, RemoveCybo};
use crate::ops::skills::SaveOutcome;

#[derive(Debug, Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Copy a cybo from disk into the store; later edits on either side stay there
    Import {
        /// Its folder or cybo.json, or `@SLUG`; by default, the one that `cybo` would run here
        path: Option<PathBuf>,
        /// Replace a stored cybo that differs
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// List the stored cybos
    List(OutputFormat),
    /// Start a session as a stored cybo
    Spawn(Box<SpawnArgs>),
    /// Delete a stored cybo; its files on disk stay
    Remove {
        /// The cybo's slug
        slug: Name,
    },
}

/// Runs a subcommand of `cyborgy cybo`.
pub async fn run(command: Command, app: &AppContext, ui: &Ui) -> Result<Exit> {
    match command {
        Command::Spawn(args) => return spawn(*args, app, ui).await,
        Command::Import { path, force, format } => import(path, force, format, app, ui).await?,
        Command::List(format) => list(format, app, ui).await?,
        Command::Remove { slug } => {
            app.call(RemoveCybo { slug: slug.clone() }).await?;
            ui.status(format!("Removed {slug} from the store."));
        }
    }
    Ok(Exit::SUCCESS)
}

/// Copies a cybo from disk into the store.
async fn import(
    path: Option<PathBuf>,
    force: bool,
    format: OutputFormat,
    app: &AppContext,
    ui: &Ui,
) -> Result<()> {
    let cybo = load_from_disk(path, app)?.cybo;
    let outcome = app.call(ImportCybo { base_digest: None, cybo: cybo.clone(), force }).await?;
    let action = match outcome {
        SaveOutcome::Added => "Imported",
        SaveOutcome::Updated => "Replaced",
        SaveOutcome::Unchanged => "Unchanged:",
    };
    let slug = &cybo.slug;
    ui.status(format!("{action} {slug}. Use it with `cyborgy --cybo {slug} AGENT`."));
    ui.json_if_requested(format, &cybo)
}

/// Loads the cybo at `path`, which is the cybo's directory, its manifest or an `@slug`. Without a
/// path, loads the nearest cybo in or above the current directory, or else the default cybo.
fn load_from_disk(path: Option<PathBuf>, app: &AppContext) -> Result<CyboFolder> {
    let Some(path) = path else {
        return CyboRegistry::resolve(&app.env, None);
    };
    if let Some(slug) = path.to_str().and_then(|text| text.strip_prefix('@')) {
        let slug: Name = slug.parse()?;
        return CyboRegistry::resolve(&app.env, Some(&slug));
    }
    let path = app.env.cwd()?.join(path);
    let dir = if path.ends_with(MANIFEST_FILE) { path.with_file_name("") } else { path };
    CyboFolder::load(&dir)
}

async fn list(format: OutputFormat, app: &AppContext, ui: &Ui) -> Result<()> {
    let cybos = app.call(ListCybos).await?;
    ui.show(format, &cybos, |cybos| {
        let rows = cybos.iter().map(|cybo| {
            [
                cybo.slug.to_string(),
                cybo.name.clone(),
                cybo.model.label(),
                cybo.author.clone().unwrap_or_default(),
                cybo.role.clone().unwrap_or_default(),
            ]
        });
        ui.table(
            ["SLUG", "NAME", "MODEL", "AUTHOR", "ROLE"],
            rows,
            "No stored cybos. Add one with `cyborgy cybo import`.",
        )
    })
}
