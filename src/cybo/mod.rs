//! Manages cybos (saved personas) on disk: their folders, and the registry of links to them.

mod folder;
mod registry;

pub use self::folder::{CyboFolder, MANIFEST_FILE};
pub use self::registry::CyboRegistry;
use crate::client::{AppContext, RemoteBackend};
use crate::error::Result;
use crate::model::cybo::Cybo;
use crate::model::name::Name;
use crate::ops::cybos::FindCybo;

/// Finds the cybo that has this slug. It looks in the store first, then in the nearest cybo folder
/// from the current directory upward, and then in the registry.
pub async fn find_by_slug(slug: &Name, app: &AppContext) -> Result<Cybo> {
    let stored = app.client()?.call_or_cached(FindCybo { slug: slug.clone() }).await?;
    if let Some(cybo) = stored.flatten() {
        return Ok(cybo);
    }

    if let Some(path) = CyboFolder::find_nearest(app.env.cwd()?)
        && let Ok(folder) = CyboFolder::load(path)
        && folder.cybo.slug == *slug
    {
        return Ok(folder.cybo);
    }

    match CyboRegistry::from_env(&app.env).and_then(|registry| registry.get(slug)) {
        Ok(folder) => Ok(folder.cybo),
        Err(error) => {
            // If the server is unavailable, the cybo may be stored on it, so report the outage.
            let outage = app.backend.remote().and_then(RemoteBackend::recent_outage);
            Err(outage.unwrap_or(error))
        }
    }
}
