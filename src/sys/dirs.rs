//! Where a profile keeps its files.

use std::path::PathBuf;

use super::env::{self, Env};
use crate::error::Result;
use crate::model::profile::Profile;

#[derive(Debug, Clone)]
pub struct Dirs {
    /// The store and the device id.
    pub home: PathBuf,
    /// What can be made again.
    pub cache: PathBuf,
}

impl Dirs {
    pub fn resolve(env: &Env, profile: Profile) -> Result<Self> {
        let home = match env.path(env::HOME) {
            Some(home) => home,
            None => env.user_home()?.join(format!(".{}", profile.program())),
        };
        let cache = match env.path(env::CACHE_HOME) {
            Some(cache) => cache,
            None => xdg(env, "XDG_CACHE_HOME", ".cache")?.join("cyborgy"),
        };
        Ok(Self { home, cache: cache.join(profile.name()) })
    }

    pub fn store(&self) -> PathBuf {
        self.home.join("store.db")
    }
}

/// An XDG base directory. The specification has relative values ignored.
pub fn xdg(env: &Env, variable: &str, default: &str) -> Result<PathBuf> {
    match env.var(variable).map(PathBuf::from).filter(|path| path.is_absolute()) {
        Some(path) => Ok(path),
        None => Ok(env.user_home()?.join(default)),
    }
}
