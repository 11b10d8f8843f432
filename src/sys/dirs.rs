//! Where a profile keeps its files.

use std::path::PathBuf;

use super::env::{self, Env};
use crate::error::Result;
use crate::model::profile::Profile;

#[derive(Debug, Clone)]
pub struct Dirs {
    /// The store and the device id.
    pub home: PathBuf,
    /// What agents write through us, and records of what we changed elsewhere.
    pub data: PathBuf,
    /// What can be made again.
    pub cache: PathBuf,
}

impl Dirs {
    pub fn resolve(env: &Env, profile: Profile) -> Result<Self> {
        let root = |own: &str, base: &str, default: &str| -> Result<PathBuf> {
            let root = env.var_path(own).map_or_else(
                || xdg_base_dir(env, base, default).map(|base| base.join("cyborgy")),
                Ok,
            )?;
            Ok(root.join(profile.name()))
        };
        Ok(Self {
            home: env.var_dir_or_home(env::CYBORGY_HOME, &format!(".{}", profile.program()))?,
            data: root(env::CYBORGY_DATA_HOME, "XDG_DATA_HOME", ".local/share")?,
            cache: root(env::CYBORGY_CACHE_HOME, "XDG_CACHE_HOME", ".cache")?,
        })
    }

    pub fn store_path(&self) -> PathBuf {
        self.home.join("store.db")
    }
}

/// An XDG base directory. The specification has relative values ignored.
pub fn xdg_base_dir(env: &Env, variable: &str, default: &str) -> Result<PathBuf> {
    match env.var(variable).map(PathBuf::from).filter(|path| path.is_absolute()) {
        Some(path) => Ok(path),
        None => Ok(env.user_home()?.join(default)),
    }
}
