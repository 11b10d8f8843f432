//! Manages cybos (saved personas) on disk: their folders, and the registry of links to them.

mod folder;
mod registry;

pub use self::folder::{CyboFolder, MANIFEST_FILE};
pub use self::registry::CyboRegistry;
use crate::client::{AppContext, RemoteBackend};
use crate::error::Result;
use crate::model::cybo::Cybo;
use crate::model::name::Name;
use crate::model::text;
use crate::ops::cybos::FindCybo;

/// Finds the cybo that has this slug. It looks in the store first, then in the nearest cybo folder
/// from the current directory upward, and then in the registry.
pub async fn find_by_slug(slug: &Name, app: &AppContext) -> Result<Cybo> {
    let stored = app.client()?.call_or_cached(FindCybo { slug: slug.clone() }).await?;
    if let Some(cybo) = stored.flatten() {
        return Ok(cybo);
    }

    find_on_disk(slug, app).map(|folder| folder.cybo).map_err(|error| {
        // If the server is unavailable, the cybo may be stored on it, so report the outage.
        app.backend.remote().and_then(RemoteBackend::recent_outage).unwrap_or(error)
    })
}

/// Returns a warning if the folder of `cybo` on this machine has changed since it was imported.
pub fn describe_difference(cybo: &Cybo, app: &AppContext) -> Option<String> {
    let folder = find_on_disk(&cybo.slug, app).ok()?;
    let path = text::shell_quote(&folder.path.to_string_lossy());
    (!folder.cybo.eq_ignoring_author(cybo)).then(|| {
        format!(
            "the stored cybo `{}` is used, and the one in {path} differs from it. \
             `cyborgy cybo import {path} --force` stores that one",
            cybo.slug
        )
    })
}

fn find_on_disk(slug: &Name, app: &AppContext) -> Result<CyboFolder> {
    if let Some(path) = CyboFolder::find_nearest(app.env.cwd()?)
        && let Ok(folder) = CyboFolder::load(path)
        && folder.cybo.slug == *slug
    {
        return Ok(folder);
    }
    CyboRegistry::from_env(&app.env)?.get(slug)
}
