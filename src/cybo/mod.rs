//! Cybos on disk: their two files, and the registry of links to them.

mod folder;
mod registry;

pub use self::folder::{CyboFolder, MANIFEST_FILE};
pub use self::registry::CyboRegistry;
use crate::backend::{AppContext, RemoteBackend};
use crate::error::Result;
use crate::model::cybo::Cybo;
use crate::model::name::Name;
use crate::ops::cybos::FindCybo;

/// The stored cybo of this slug, or else the nearest if it has that slug, or else the linked one.
pub async fn find_by_slug(slug: &Name, site: &AppContext) -> Result<Cybo> {
    if let Some(stored) =
        site.client()?.call_or_cached(FindCybo { slug: slug.clone() }).await?.flatten()
    {
        return Ok(stored);
    }
    let nearest =
        CyboFolder::find_nearest(site.env.cwd()?).and_then(|folder| CyboFolder::load(folder).ok());
    let found = nearest
        .filter(|folder| folder.cybo.slug == *slug)
        .map_or_else(|| CyboRegistry::from_env(&site.env)?.get(slug), Ok);
    // It may well be on the server that is away.
    found.map(|folder| folder.cybo).map_err(|error| {
        site.backend.remote().and_then(RemoteBackend::recent_outage).unwrap_or(error)
    })
}
