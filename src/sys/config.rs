//! The operator's settings for a profile, in `config.toml`.

use std::path::PathBuf;

use serde::Deserialize;
use toml_edit::{DocumentMut, Item, Table};

use super::dirs::Dirs;
use super::env::Env;
use super::fs;
use crate::error::{Error, Result};
use crate::model::address::ServerAddress;
use crate::model::profile::Profile;
use crate::model::{limits, text};

const FILE: &str = "config.toml";
const TABLES: [&str; 3] = ["server", "release", "worker"];
const KEYS: &str = "`[server]` takes `url` and `allow_http`; `[release]` takes `url` and a list \
                    of `keys`; `[worker]` takes a list of `allowed_dirs`, and the numbers \
                    `max_turns`, `rollover_percent` and `lease_seconds`";

/// Other tables are passed over, so that an older release can still be rolled back to.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Config {
    #[serde(skip)]
    pub path: PathBuf,
    pub server: ServerSection,
    pub release: ReleaseSection,
    pub worker: WorkerSection,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ServerSection {
    pub url: Option<String>,
    pub allow_http: bool,
}

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ReleaseSection {
    /// Minisign public keys.
    pub keys: Option<Vec<String>>,
    pub url: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WorkerSection {
    pub allowed_dirs: Option<Vec<PathBuf>>,
    pub max_turns: Option<u64>,
    pub rollover_percent: Option<u64>,
    pub lease_seconds: Option<u64>,
}

impl Config {
    pub fn read(dirs: &Dirs) -> Result<Self> {
        let path = dirs.home.join(FILE);
        let tables = fs::read_config(&path)?;
        let invalid = |cause: String| Error::invalid(cause).with_context(path.display()).hint(KEYS);
        // Passed over, a slip would leave a worker without its `allowed_dirs`.
        for (name, value) in tables.iter().filter(|(name, _)| !TABLES.contains(&name.as_str())) {
            if !value.is_object() {
                return Err(invalid(format!("`{name}` is under no table")));
            } else if text::closest_match(name, TABLES).is_some() {
                return Err(invalid(format!("there is no table `[{name}]`")));
            }
        }
        let config: Self = serde_json::from_value(tables.into()).map_err(|error| {
            // The message of any other would quote the value, which may be a secret.
            let cause = error.to_string();
            invalid(match cause.rsplit_once(", expected ") {
                Some((_, kind)) if !cause.starts_with("unknown field") => format!(
                    "a value is of the wrong type: it has to be {}",
                    kind.replace("u64", "a number")
                ),
                _ => cause,
            })
        })?;
        Ok(Self { path, ..config })
    }

    /// Both profiles are one binary, so both trust the same keys.
    pub fn read_for_releases(env: &Env) -> Result<Self> {
        Self::read(&Dirs::resolve(env, Profile::Prod)?)
    }

    /// Saves the server to use, or none. The rest of the file, comments too, stays as it is.
    pub fn save_server(dirs: &Dirs, server: Option<(&ServerAddress, bool)>) -> Result<()> {
        let (_lock, path) = (fs::lock_dir(&dirs.home)?, dirs.home.join(FILE));
        let text = fs::read_text_if_exists(&path, limits::CONFIG_FILE_BYTES)?.unwrap_or_default();
        let unreadable = |_| {
            Error::invalid("it is not valid TOML")
                .with_context(path.display())
                .hint("correct the file")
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
        fs::write_atomic(&path, document.to_string().as_bytes())
    }
}
