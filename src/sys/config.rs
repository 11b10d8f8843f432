//! The operator's settings for a profile, in `config.toml`.

use std::path::PathBuf;

use serde::Deserialize;
use toml_edit::{DocumentMut, Item, Table};

use super::dirs::Dirs;
use super::fs;
use crate::error::{Error, Result};
use crate::model::address::Address;
use crate::model::limits;

const FILE: &str = "config.toml";
const KEYS: &str = "`[server]` takes `url` and `allow_http`; `[release]` takes `url` and a list of `keys`; \
    `[worker]` takes a list of `allowed_dirs`, and the numbers `max_turns`, `rollover_percent` and `lease_seconds`";

/// Other tables are passed over, so that an older release can still be rolled back to.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Config {
    #[serde(skip)]
    pub path: PathBuf,
    pub server: Server,
    pub release: Release,
    pub worker: Worker,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Server {
    pub url: Option<String>,
    pub allow_http: bool,
}

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Release {
    /// Minisign public keys.
    pub keys: Option<Vec<String>>,
    pub url: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Worker {
    pub allowed_dirs: Option<Vec<PathBuf>>,
    pub max_turns: Option<u64>,
    pub rollover_percent: Option<u64>,
    pub lease_seconds: Option<u64>,
}

impl Config {
    pub fn read(dirs: &Dirs) -> Result<Self> {
        let path = dirs.home.join(FILE);
        let config: Self =
            serde_json::from_value(fs::read_config(&path)?.into()).map_err(|error| {
                // Any other message would quote the value, which may be a secret.
                let cause =
                    Some(error.to_string()).filter(|cause| cause.starts_with("unknown field"));
                Error::invalid(cause.unwrap_or_else(|| "a value is of the wrong type".to_owned()))
                    .within(path.display())
                    .hint(KEYS)
            })?;
        Ok(Self { path, ..config })
    }

    /// Saves the server to use, or none. The rest of the file, comments too, stays as it is.
    pub fn save_server(dirs: &Dirs, server: Option<(&Address, bool)>) -> Result<()> {
        let (_lock, path) = (fs::lock_dir(&dirs.home)?, dirs.home.join(FILE));
        let text = fs::read_text_if_exists(&path, limits::CONFIG)?.unwrap_or_default();
        let unreadable = |_| {
            Error::invalid("it is not valid TOML").within(path.display()).hint("correct the file")
        };
        let mut document: DocumentMut = text.parse().map_err(unreadable)?;
        match server {
            Some((address, allows_http)) => {
                let mut table = Table::from_iter([("url", address.to_string())]);
                table.extend(allows_http.then_some(("allow_http", true)));
                if let Some(old) = document.get("server").and_then(Item::as_table) {
                    *table.decor_mut() = old.decor().clone();
                }
                document["server"] = table.into();
            }
            None => _ = document.remove("server"),
        }
        fs::replace(&path, document.to_string().as_bytes())
    }
}
