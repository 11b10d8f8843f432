//! The operator's settings for a profile, in `config.toml`.

use std::path::PathBuf;

use serde::Deserialize;

use super::dirs::Dirs;
use super::fs;
use crate::error::{Error, Result};

/// Other tables are passed over, so that an older release can still be rolled back to.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Config {
    #[serde(skip)]
    pub path: PathBuf,
    pub release: Release,
}

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Release {
    /// Minisign public keys.
    pub keys: Option<Vec<String>>,
    pub url: Option<String>,
}

impl Config {
    pub fn read(dirs: &Dirs) -> Result<Self> {
        let path = dirs.home.join("config.toml");
        let config: Self =
            serde_json::from_value(fs::read_config(&path)?.into()).map_err(|error| {
                Error::invalid(error.to_string())
                    .within(path.display())
                    .hint("under `[release]`, write `keys = [\"RW…\"]` and `url = \"https://…\"`")
            })?;
        Ok(Self { path, ..config })
    }
}
