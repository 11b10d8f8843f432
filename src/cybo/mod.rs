//! Cybos on disk: their two files, and the registry of links to them.

mod folder;
mod registry;

pub use self::folder::{CyboFolder, MANIFEST};
pub use self::registry::Registry;
use crate::backend::{Remote, Site};
use crate::error::Result;
use crate::model::cybo::Cybo;
use crate::model::name::Name;
use crate::ops::cybos::FindCybo;

/// The stored cybo of this slug, or else the nearest if it has that slug, or else the linked one.
pub async fn named(slug: &Name, site: &Site) -> Result<Cybo> {
    if let Some(stored) =
        site.client()?.call_for_launch(FindCybo { slug: slug.clone() }).await?.flatten()
    {
        return Ok(stored);
    }
    let nearest =
        CyboFolder::nearest(site.env.cwd()?).and_then(|folder| CyboFolder::load(folder).ok());
    let found = nearest
        .filter(|folder| folder.cybo.slug == *slug)
        .map_or_else(|| Registry::of(&site.env)?.get(slug), Ok);
    // It may well be on the server that is away.
    found
        .map(|folder| folder.cybo)
        .map_err(|error| site.backend.remote().and_then(Remote::outage).unwrap_or(error))
}
