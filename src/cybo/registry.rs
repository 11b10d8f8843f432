//! `~/.cybo/agents/`: a link, or a folder, for each cybo that can be named by its slug.

use std::path::{Path, PathBuf};

use super::{CyboFolder, MANIFEST_FILE};
use crate::error::{Error, IoContext, Result};
use crate::model::name::Name;
use crate::sys::env::Env;
use crate::sys::fs;

pub struct CyboRegistry {
    folder: PathBuf,
}

/// A registered cybo, or why it cannot be used.
pub struct RegistryEntry {
    pub slug: String,
    pub path: PathBuf,
    pub cybo: Result<CyboFolder>,
}

impl CyboRegistry {
    pub fn from_env(env: &Env) -> Result<Self> {
        Ok(Self { folder: env.user_home()?.join(".cybo/agents") })
    }

    /// The cybo that is named, or else the nearest from here upward, or else the default.
    pub fn resolve(env: &Env, slug: Option<&Name>) -> Result<CyboFolder> {
        match (slug, CyboFolder::find_nearest(env.cwd()?)) {
            (Some(slug), _) => Self::from_env(env)?.get(slug),
            (None, Some(folder)) => CyboFolder::load(folder),
            (None, None) => {
                let registry = Self::from_env(env)?;
                // Judged by the manifest alone, so that a broken default is reported and not passed over.
                let is_default = |entry: &RegistryEntry| {
                    let manifest =
                        fs::read_config(&registry.folder.join(&entry.slug).join(MANIFEST_FILE));
                    manifest.is_ok_and(|fields| {
                        fields.get("isDefault").is_some_and(|flag| flag == true)
                    })
                };
                let none = || {
                    Error::not_found("there is no cybo.json here or above, and no default cybo")
                        .hint(
                            "run `cybo init` to make one, or name one from `cybo list` as `@slug`",
                        )
                };
                registry.entries().into_iter().find(is_default).ok_or_else(none)?.cybo
            }
        }
    }

    pub fn get(&self, slug: &Name) -> Result<CyboFolder> {
        let entry = self.folder.join(slug.as_str());
        if entry.symlink_metadata().is_err() {
            return Err(Error::not_found(format!("no cybo is named `{slug}`"))
                .hint("run `cybo list` to see yours, or `cybo link` in its folder"));
        }
        load(&entry)
    }

    pub fn entries(&self) -> Vec<RegistryEntry> {
        let mut paths = fs::list_dir(&self.folder);
        paths.sort();
        let entry = |path: PathBuf| {
            let slug = path.file_name()?.to_string_lossy().into_owned();
            (!slug.starts_with('.')).then(|| RegistryEntry {
                slug,
                cybo: load(&path),
                path: path.read_link().unwrap_or(path),
            })
        };
        paths.into_iter().filter_map(entry).collect()
    }

    /// Answers whether the link is new. One whose folder is gone gives way.
    pub fn link(&self, cybo: &CyboFolder) -> Result<bool> {
        let slug = &cybo.cybo.slug;
        let entry = self.folder.join(slug.as_str());
        let _lock = fs::lock_dir(&self.folder)?;
        match entry.canonicalize() {
            Ok(target) if target == cybo.path => return Ok(false),
            Ok(target) => {
                return Err(Error::conflict(format!(
                    "`{slug}` already names {}",
                    target.display()
                ))
                .hint(format!("change the slug in cybo.json, or run `cybo unlink {slug}`")));
            }
            Err(_) if entry.is_symlink() => fs::remove(&entry)?,
            Err(_) => {}
        }
        std::os::unix::fs::symlink(&cybo.path, &entry).io_context("create", &entry).map(|()| true)
    }

    /// Removes a link, and never a cybo's files.
    pub fn unlink(&self, slug: &str) -> Result<()> {
        let entry = fs::list_dir(&self.folder)
            .into_iter()
            .find(|entry| entry.file_name().is_some_and(|name| name.eq_ignore_ascii_case(slug)));
        match entry {
            Some(entry) if entry.is_symlink() => fs::remove(&entry),
            Some(entry) => Err(Error::conflict(format!(
                "{} is the cybo itself, not a link to it",
                entry.display()
            ))
            .hint("move or delete it yourself")),
            None => Err(Error::not_found(format!("no cybo is named `{slug}`"))
                .hint("run `cybo list` to see yours")),
        }
    }
}

fn load(entry: &Path) -> Result<CyboFolder> {
    match entry.read_link() {
        Ok(target) if !entry.exists() => {
            Err(Error::not_found(format!("its folder, {}, is gone", target.display()))
                .hint("run `cybo link` in its new place, or `cybo unlink SLUG`"))
        }
        _ => CyboFolder::load(entry),
    }
}
