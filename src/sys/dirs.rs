//! Locates the folders in which a profile (production or development) keeps its files.

use std::path::PathBuf;

use super::env::{self, Env};
use crate::error::Result;
use crate::model::profile::Profile;

/// The folders of one profile. They need not exist yet.
#[derive(Debug, Clone)]
pub struct Dirs {
    /// The folder for the store, the config file and the device id.
    pub home: PathBuf,
    /// The folder for what agents write through Cyborgy, and for records of the changes that
    /// Cyborgy has made elsewhere.
    pub data: PathBuf,
    /// The folder for files that can be recreated.
    pub cache: PathBuf,
    /// The folder for what the user has trusted, and for the skills that project files pin.
    pub projects: PathBuf,
}

impl Dirs {
    /// Returns the folders of `profile`. Cyborgy's own environment variables override the defaults.
    pub fn resolve(env: &Env, profile: Profile) -> Result<Self> {
        let profile_dir = |variable: &str, xdg_variable: &str, default: &str| -> Result<PathBuf> {
            let root = match env.var_path(variable) {
                Some(root) => root,
                None => xdg_base_dir(env, xdg_variable, default)?.join("cyborgy"),
            };
            Ok(root.join(profile.name()))
        };
        let data = profile_dir(env::CYBORGY_DATA_HOME, "XDG_DATA_HOME", ".local/share")?;
        Ok(Self {
            projects: env.var_path(env::PROJECTS_DIR).unwrap_or_else(|| data.join("projects")),
            home: env.var_dir_or_home(env::CYBORGY_HOME, &format!(".{}", profile.program()))?,
            data,
            cache: profile_dir(env::CYBORGY_CACHE_HOME, "XDG_CACHE_HOME", ".cache")?,
        })
    }

    /// Returns the folder in which the sentence model is installed.
    pub fn models_dir(&self) -> PathBuf {
        self.data.join("models")
    }

    /// Returns the path of the profile's SQLite store.
    pub fn store_path(&self) -> PathBuf {
        self.home.join("store.db")
    }
}

/// Returns the XDG base directory that `variable` names, or else `default` in the user's home. A
/// relative value is ignored, as the XDG specification requires.
pub fn xdg_base_dir(env: &Env, variable: &str, default: &str) -> Result<PathBuf> {
    match env.var(variable).map(PathBuf::from) {
        Some(path) if path.is_absolute() => Ok(path),
        _ => Ok(env.user_home()?.join(default)),
    }
}
