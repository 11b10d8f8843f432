//! Implements `cybo link`, `cybo unlink` and `cybo list`, which manage the registry of cybos.
//!
//! A cybo is a saved persona, kept in a directory with a `cybo.json` manifest. The registry maps
//! each linked cybo's slug (its short name) to that directory. The nearest cybo is the one in the
//! current directory, or else in the closest parent directory that has one.

use std::path::Path;

use serde_json::json;

use crate::cli::ui::{OutputFormat, Ui};
use crate::client::AppContext;
use crate::cybo::{CyboFolder, CyboRegistry};
use crate::error::{Error, Result};

/// Adds the nearest cybo to the registry, so that `@slug` selects it from any directory.
pub fn link(format: OutputFormat, app: &AppContext, ui: &Ui) -> Result<()> {
    let folder = load_nearest_cybo(app)?;
    let is_new = CyboRegistry::from_env(&app.env)?.link(&folder)?;

    let slug = &folder.cybo.slug;
    let action = if is_new { "Linked" } else { "Already linked:" };
    ui.status(format!("{action} {}. Use it anywhere as `cybo @{slug}`.", folder.path.display()));
    let report = json!({
        "slug": slug,
        "name": folder.cybo.name,
        "path": folder.path.to_string_lossy(),
    });
    ui.json_if_requested(format, &report)
}

/// Removes the cybo with this slug from the registry, or the nearest cybo if there is no slug.
pub fn unlink(slug: Option<String>, app: &AppContext, ui: &Ui) -> Result<()> {
    let registry = CyboRegistry::from_env(&app.env)?;
    let slug = match slug {
        Some(slug) => slug,
        None => linked_slug_of_nearest_cybo(&registry, app)?,
    };
    registry.unlink(&slug)?;
    ui.status(format!("Unlinked {slug}. Its files stay where they are."));
    Ok(())
}

/// Returns the slug under which the nearest cybo is linked.
///
/// The entry is looked up by directory, because the slug in the manifest may have changed since
/// the cybo was linked, or may belong to another linked cybo.
fn linked_slug_of_nearest_cybo(registry: &CyboRegistry, app: &AppContext) -> Result<String> {
    let cybo_dir = CyboFolder::find_nearest(app.env.cwd()?).and_then(|dir| dir.canonicalize().ok());
    for entry in registry.entries() {
        if cybo_dir.as_ref() == Some(&entry.path) {
            return Ok(entry.slug);
        }
    }
    Err(Error::not_found("no linked cybo is here").hint("name one from `cybo list`"))
}

/// Prints the linked cybos, including those that cannot be loaded.
pub fn list(format: OutputFormat, app: &AppContext, ui: &Ui) -> Result<()> {
    let entries = CyboRegistry::from_env(&app.env)?.entries();
    let mut report = Vec::new();
    for entry in &entries {
        let folder = entry.cybo.as_ref().ok();
        report.push(json!({
            "slug": entry.slug,
            "name": folder.map(|folder| &folder.cybo.name),
            "model": folder.map(|folder| folder.cybo.model.label()),
            "path": entry.path.to_string_lossy(),
            "is_default": folder.is_some_and(|folder| folder.is_default),
            "error": entry.cybo.as_ref().err().map(|error| &error.message),
        }));
    }
    ui.show(format, &report, |_| {
        ui.table(
            ["SLUG", "NAME", "MODEL", "PATH"],
            entries.iter().map(|entry| table_row(&entry.slug, &entry.path, &entry.cybo)),
            "No cybo is linked. Run `cybo link` in a cybo's folder.",
        )
    })
}

/// Formats one row of the table. A cybo that cannot be loaded shows its error in place of its path.
fn table_row(slug: &str, path: &Path, load_result: &Result<CyboFolder>) -> [String; 4] {
    match load_result {
        Ok(folder) => {
            let suffix = if folder.is_default { " (default)" } else { "" };
            [
                slug.to_owned(),
                format!("{}{suffix}", folder.cybo.name),
                folder.cybo.model.label(),
                path.display().to_string(),
            ]
        }
        Err(error) => {
            [slug.to_owned(), "(broken)".to_owned(), "-".to_owned(), error.message.clone()]
        }
    }
}

/// Loads the cybo in the current directory, or in the closest parent directory that has one.
fn load_nearest_cybo(app: &AppContext) -> Result<CyboFolder> {
    let Some(dir) = CyboFolder::find_nearest(app.env.cwd()?) else {
        return Err(Error::not_found("there is no cybo.json here or above")
            .hint("run `cybo init` to make one"));
    };
    CyboFolder::load(dir)
}
