//! Manages the registry of cybos (saved personas) in `~/.cybo/agents/`.
//!
//! Each entry is a cybo's folder or a symlink to one. The entry's file name is the cybo's slug,
//! which is the short id that users type, as in `cybo @slug`.

use std::path::{Path, PathBuf};

use super::{CyboFolder, MANIFEST_FILE};
use crate::error::{Error, IoContext, Result};
use crate::model::name::Name;
use crate::sys::env::Env;
use crate::sys::fs;

/// The user's registry of cybos.
pub struct CyboRegistry {
    registry_dir: PathBuf,
}

/// One symlink or folder in the registry.
pub struct RegistryEntry {
    pub slug: String,
    /// The target of the symlink, or the entry's own path if it is not a symlink.
    pub path: PathBuf,
    /// The loaded cybo, or the reason why it cannot be used.
    pub cybo: Result<CyboFolder>,
}

impl CyboRegistry {
    /// Returns the registry in the user's home directory.
    pub fn from_env(env: &Env) -> Result<Self> {
        Ok(Self { registry_dir: env.user_home()?.join(".cybo/agents") })
    }

    /// Loads the cybo that is registered under `slug`. Without a slug, loads the nearest cybo from
    /// the current directory upward, or else the default cybo.
    pub fn resolve(env: &Env, slug: Option<&Name>) -> Result<CyboFolder> {
        let cwd = env.cwd()?;
        if let Some(slug) = slug {
            return Self::from_env(env)?.get(slug);
        }
        if let Some(folder) = CyboFolder::find_nearest(cwd) {
            return CyboFolder::load(folder);
        }
        Self::from_env(env)?.default_cybo()
    }

    /// Loads the first registered cybo whose manifest sets `isDefault`.
    fn default_cybo(&self) -> Result<CyboFolder> {
        match self.entries().into_iter().find(|entry| self.is_default(entry)) {
            Some(entry) => entry.cybo,
            None => {
                Err(Error::not_found("there is no cybo.json here or above, and no default cybo")
                    .hint("run `cybo init` to create a cybo, or pass `@SLUG` from `cybo list`"))
            }
        }
    }

    /// Returns whether the entry's manifest sets `isDefault`. It reads the raw manifest instead of
    /// the loaded cybo, so that an invalid default cybo is reported and not skipped.
    fn is_default(&self, entry: &RegistryEntry) -> bool {
        let manifest = self.registry_dir.join(&entry.slug).join(MANIFEST_FILE);
        let Ok(fields) = fs::read_config(&manifest) else {
            return false;
        };
        fields.get("isDefault").is_some_and(|flag| flag == true)
    }

    /// Loads the cybo that is registered under `slug`.
    pub fn get(&self, slug: &Name) -> Result<CyboFolder> {
        let entry_path = self.registry_dir.join(slug.as_str());
        if entry_path.symlink_metadata().is_err() {
            return Err(Error::not_found(format!("no cybo is named `{slug}`"))
                .hint("run `cybo list` to see yours, or `cybo link` in its folder"));
        }
        load_entry(&entry_path)
    }

    /// Returns all entries except hidden files, sorted by slug.
    pub fn entries(&self) -> Vec<RegistryEntry> {
        let mut paths = fs::list_dir(&self.registry_dir);
        paths.sort();

        let mut entries = Vec::new();
        for entry_path in paths {
            let Some(file_name) = entry_path.file_name() else {
                continue;
            };
            let slug = file_name.to_string_lossy().into_owned();
            if slug.starts_with('.') {
                continue;
            }
            let cybo = load_entry(&entry_path);
            let path = entry_path.read_link().unwrap_or(entry_path);
            entries.push(RegistryEntry { slug, path, cybo });
        }
        entries
    }

    /// Registers a cybo under its slug, and returns whether the symlink is new. An existing symlink
    /// whose target is gone is replaced.
    pub fn link(&self, cybo_folder: &CyboFolder) -> Result<bool> {
        let slug = &cybo_folder.cybo.slug;
        let entry_path = self.registry_dir.join(slug.as_str());
        let _lock = fs::lock_dir(&self.registry_dir)?;
        if let Ok(target) = entry_path.canonicalize() {
            if target == cybo_folder.path {
                return Ok(false);
            }
            let message = format!("`{slug}` is already registered for {}", target.display());
            return Err(Error::conflict(message)
                .hint(format!("change the slug in cybo.json, or run `cybo unlink {slug}`")));
        }
        if entry_path.is_symlink() {
            fs::remove(&entry_path)?;
        }
        std::os::unix::fs::symlink(&cybo_folder.path, &entry_path)
            .io_context("create", &entry_path)?;
        Ok(true)
    }

    /// Removes the symlink for `slug`, ignoring case. It never removes a cybo's own files.
    pub fn unlink(&self, slug: &str) -> Result<()> {
        let has_slug =
            |path: &PathBuf| path.file_name().is_some_and(|name| name.eq_ignore_ascii_case(slug));
        let Some(entry_path) = fs::list_dir(&self.registry_dir).into_iter().find(has_slug) else {
            return Err(Error::not_found(format!("no cybo is named `{slug}`"))
                .hint("run `cybo list` to see yours"));
        };
        if !entry_path.is_symlink() {
            let message = format!("{} is the cybo itself, not a link to it", entry_path.display());
            return Err(Error::conflict(message).hint("move or delete it yourself"));
        }
        fs::remove(&entry_path)
    }
}

/// Loads the cybo behind a registry entry, with a specific error for a dangling symlink.
fn load_entry(entry_path: &Path) -> Result<CyboFolder> {
    if let Ok(target) = entry_path.read_link()
        && !entry_path.exists()
    {
        return Err(Error::not_found(format!("the cybo's folder, {}, is gone", target.display()))
            .hint("run `cybo link` in the folder's new location, or `cybo unlink SLUG`"));
    }
    CyboFolder::load(entry_path)
}
