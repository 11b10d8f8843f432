//! `cyborgy cybo`.

use std::path::PathBuf;

use clap::Subcommand;

use super::sessions::start::{SpawnArgs, spawn};
use crate::backend::AppContext;
use crate::cli::Exit;
use crate::cli::ui::{OutputFormat, Ui};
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
    Spawn(SpawnArgs),
    /// Delete a stored cybo; its files on disk stay
    Remove {
        /// The cybo's slug
        slug: Name,
    },
}

pub async fn run(command: Command, site: &AppContext, ui: &Ui) -> Result<Exit> {
    let done = match command {
        Command::Spawn(args) => return spawn(args, site, ui).await,
        Command::Import { path, force, format } => {
            let cybo = on_disk(path, site)?.cybo;
            let verb =
                match site.call(ImportCybo { base_digest: None, cybo: cybo.clone(), force }).await?
                {
                    SaveOutcome::Added => "Imported",
                    SaveOutcome::Updated => "Replaced",
                    SaveOutcome::Unchanged => "Unchanged:",
                };
            ui.status(format!("{verb} {0}. Use it with `cyborgy --cybo {0} AGENT`.", cybo.slug));
            ui.json_if_requested(format, &cybo)
        }
        Command::List(format) => ui.show(format, &site.call(ListCybos).await?, |cybos| {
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
        }),
        Command::Remove { slug } => {
            site.call(RemoveCybo { slug: slug.clone() }).await?;
            ui.status(format!("Removed {slug} from the store."));
            Ok(())
        }
    };
    done.map(|()| Exit::SUCCESS)
}

fn on_disk(path: Option<PathBuf>, site: &AppContext) -> Result<CyboFolder> {
    let slug = path
        .as_ref()
        .and_then(|path| path.to_str()?.strip_prefix('@'))
        .map(str::parse::<Name>)
        .transpose()?;
    match path
        .filter(|_| slug.is_none())
        .map(|path| site.env.cwd().map(|cwd| cwd.join(path)))
        .transpose()?
    {
        Some(path) if path.ends_with(MANIFEST_FILE) => CyboFolder::load(&path.with_file_name("")),
        Some(path) => CyboFolder::load(&path),
        None => CyboRegistry::resolve(&site.env, slug.as_ref()),
    }
}
