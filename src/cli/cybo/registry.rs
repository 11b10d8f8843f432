//! `cybo link`, `unlink` and `list`.

use serde_json::json;

use crate::backend::AppContext;
use crate::cli::ui::{OutputFormat, Ui};
use crate::cybo::{CyboFolder, CyboRegistry};
use crate::error::{Error, Result};

pub fn link(format: OutputFormat, site: &AppContext, ui: &Ui) -> Result<()> {
    let cybo = nearest(site)?;
    let was_new = CyboRegistry::from_env(&site.env)?.link(&cybo)?;
    let slug = &cybo.cybo.slug;
    ui.status(format!(
        "{} {}. Use it anywhere as `cybo @{slug}`.",
        if was_new { "Linked" } else { "Already linked:" },
        cybo.path.display()
    ));
    ui.json_if_requested(
        format,
        &json!({"slug": slug, "name": cybo.cybo.name, "path": cybo.path.to_string_lossy()}),
    )
}

pub fn unlink(slug: Option<String>, site: &AppContext, ui: &Ui) -> Result<()> {
    let registry = CyboRegistry::from_env(&site.env)?;
    let slug = match slug {
        Some(slug) => slug,
        None => {
            // By folder, as its slug may have changed, or may name another cybo.
            let here = CyboFolder::find_nearest(site.env.cwd()?)
                .and_then(|folder| folder.canonicalize().ok());
            let linked =
                registry.entries().into_iter().find(|entry| Some(&entry.path) == here.as_ref());
            linked
                .ok_or_else(|| {
                    Error::not_found("no linked cybo is here").hint("name one from `cybo list`")
                })?
                .slug
        }
    };
    registry.unlink(&slug)?;
    ui.status(format!("Unlinked {slug}. Its files stay where they are."));
    Ok(())
}

pub fn list(format: OutputFormat, site: &AppContext, ui: &Ui) -> Result<()> {
    let entries = CyboRegistry::from_env(&site.env)?.entries();
    let described = entries.iter().map(|entry| {
        let folder = entry.cybo.as_ref().ok();
        json!({
            "slug": entry.slug,
            "name": folder.map(|folder| &folder.cybo.name),
            "model": folder.map(|folder| folder.cybo.model.label()),
            "path": entry.path.to_string_lossy(),
            "is_default": folder.is_some_and(|folder| folder.is_default),
            "error": entry.cybo.as_ref().err().map(|error| &error.message),
        })
    });
    ui.show(format, &described.collect::<Vec<_>>(), |_| {
        let rows = entries.iter().map(|entry| match &entry.cybo {
            Ok(folder) => {
                let mark = if folder.is_default { " (default)" } else { "" };
                [
                    entry.slug.clone(),
                    format!("{}{mark}", folder.cybo.name),
                    folder.cybo.model.label(),
                    entry.path.display().to_string(),
                ]
            }
            Err(error) => {
                [entry.slug.clone(), "(broken)".to_owned(), "-".to_owned(), error.message.clone()]
            }
        });
        ui.table(
            ["SLUG", "NAME", "MODEL", "PATH"],
            rows,
            "No cybo is linked. Run `cybo link` in the folder of one.",
        )
    })
}

fn nearest(site: &AppContext) -> Result<CyboFolder> {
    let missing = || {
        Error::not_found("there is no cybo.json here or above").hint("run `cybo init` to make one")
    };
    CyboFolder::load(CyboFolder::find_nearest(site.env.cwd()?).ok_or_else(missing)?)
}
