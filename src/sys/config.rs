//! Reads and edits `config.toml`, which holds the operator's settings for a profile (production or
//! development).

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use toml_edit::{DocumentMut, Item, Table};

use super::dirs::Dirs;
use super::env::Env;
use super::fs;
use crate::error::{Error, Result};
use crate::model::address::ServerAddress;
use crate::model::profile::Profile;
use crate::model::{limits, text};

const CONFIG_FILE: &str = "config.toml";
const KNOWN_TABLES: [&str; 6] = ["server", "release", "memory", "history", "sandbox", "worker"];
const VALID_KEYS_HINT: &str = "`[server]` takes `url` and `allow_http`; \
                               `[release]` takes `url` and a list of `keys`; \
                               `[memory]` takes `recall_with_prompts`; \
                               `[history]` takes `enabled`, a list to `exclude`, and `prices` with \
                               `input`, `output`, `cache_read` and `cache_write` for each model's quoted name; \
                               `[sandbox]` takes `required`, and the lists `write` and `read`; \
                               `[worker]` takes a list of `allowed_dirs`, and the numbers \
                               `max_turns`, `max_warm_agents`, `warm_seconds`, \
                               `rollover_percent` and `lease_seconds`";

/// The settings in `config.toml`.
///
/// Each table is checked only by the commands that use it. A mistake under `[worker]` therefore
/// does not keep a user from stopping the worker. Unknown tables are ignored, so that a release can
/// still read the file after a rollback from a newer one.
#[derive(Debug)]
pub struct Config {
    /// The path of the file, which need not exist.
    pub path: PathBuf,
    tables: Map<String, Value>,
}

/// The `[server]` table, which selects the server to use.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ServerSection {
    /// The address of the server.
    pub url: Option<String>,
    /// Whether plain HTTP may be used to reach a server on another machine.
    pub allow_http: bool,
}

/// The `[release]` table, which says where updates come from and who may sign them.
#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ReleaseSection {
    /// The Minisign public keys that are trusted to sign releases.
    pub keys: Option<Vec<String>>,
    /// The address from which releases are downloaded.
    pub url: Option<String>,
}

/// The `[memory]` table.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MemorySection {
    /// Whether the notes that match a prompt are added to it, which is the default.
    pub recall_with_prompts: Option<bool>,
}

/// The `[history]` table.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HistorySection {
    pub enabled: Option<bool>,
    /// The folders whose conversations are not indexed.
    pub exclude: Vec<String>,
    /// The prices of models, by name.
    pub prices: BTreeMap<String, ModelPrices>,
}

/// What a model costs, in US dollars for a million tokens.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelPrices {
    pub input: f64,
    pub output: f64,
    pub cache_read: Option<f64>,
    pub cache_write: Option<f64>,
}

/// The `[sandbox]` table, which applies to all unattended work on this machine.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SandboxSection {
    /// Whether work without a sandbox is refused.
    pub required: bool,
    /// The further paths that may be written.
    pub write: Vec<String>,
    /// The paths that may be read although the sandbox would hide them.
    pub read: Vec<String>,
}

/// The `[worker]` table. The worker supplies a default for each setting that is missing.
#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WorkerSection {
    /// The folders within which a session may start.
    pub allowed_dirs: Option<Vec<PathBuf>>,
    /// The maximum number of turns that run at the same time.
    pub max_turns: Option<u64>,
    /// The maximum number of agents that are kept running between turns.
    pub max_warm_agents: Option<u64>,
    /// How long an agent is kept running after a turn.
    pub warm_seconds: Option<u64>,
    /// The percentage of the agent's context window at which a session rolls over to a new
    /// conversation that starts from a summary.
    pub rollover_percent: Option<u64>,
    /// How long the worker's lease (its exclusive right to run a turn) is valid without renewal.
    pub lease_seconds: Option<u64>,
}

impl Config {
    /// Reads a profile's settings. A missing file gives the defaults.
    pub fn read(dirs: &Dirs) -> Result<Self> {
        let path = dirs.home.join(CONFIG_FILE);
        let tables = fs::read_config(&path)?;

        // Reject what looks like a mistake, although other unknown tables are ignored. Ignoring a
        // misspelled `[worker]` would silently leave a worker without its `allowed_dirs`.
        for (name, value) in &tables {
            if KNOWN_TABLES.contains(&name.as_str()) {
                continue;
            }
            if !value.is_object() {
                return Err(invalid_config(&path, format!("`{name}` is not inside a table")));
            }
            if text::closest_match(name, KNOWN_TABLES).is_some() {
                return Err(invalid_config(&path, format!("there is no table `[{name}]`")));
            }
        }

        Ok(Self { path, tables })
    }

    pub fn server(&self) -> Result<ServerSection> {
        self.parse_table("server")
    }

    pub fn release(&self) -> Result<ReleaseSection> {
        self.parse_table("release")
    }

    pub fn memory(&self) -> Result<MemorySection> {
        self.parse_table("memory")
    }

    pub fn history(&self) -> Result<HistorySection> {
        self.parse_table("history")
    }

    pub fn sandbox(&self) -> Result<SandboxSection> {
        self.parse_table("sandbox")
    }

    pub fn worker(&self) -> Result<WorkerSection> {
        self.parse_table("worker")
    }

    /// Parses the table with this name. A missing table gives the defaults.
    fn parse_table<T: DeserializeOwned + Default>(&self, name: &str) -> Result<T> {
        let Some(table) = self.tables.get(name) else { return Ok(T::default()) };
        serde_path_to_error::deserialize(table)
            .map_err(|error| invalid_config(&self.path, describe_without_value(name, &error)))
    }

    /// Reads the settings that apply to releases, which are always those of the production profile.
    /// Both profiles run the same binary, so both have to trust the same keys.
    pub fn read_for_releases(env: &Env) -> Result<Self> {
        Self::read(&Dirs::resolve(env, Profile::Prod)?)
    }

    /// Saves the server to use, given as its address and whether plain HTTP is allowed. `None`
    /// removes the setting. The rest of the file, including its comments, is preserved.
    pub fn save_server(dirs: &Dirs, server: Option<(&ServerAddress, bool)>) -> Result<()> {
        let _lock = fs::lock_dir(&dirs.home)?;
        let path = dirs.home.join(CONFIG_FILE);
        let text = fs::read_text_if_exists(&path, limits::CONFIG_FILE_BYTES)?.unwrap_or_default();
        let Ok(mut document) = text.parse::<DocumentMut>() else {
            let error = Error::invalid("it is not valid TOML").with_context(path.display());
            return Err(error.hint("correct the file"));
        };

        if let Some((address, allows_http)) = server {
            let mut table = Table::from_iter([("url", address.to_string())]);
            if allows_http {
                table.extend([("allow_http", true)]);
            }
            // The decor holds the comments and whitespace around the table's header.
            if let Some(old_table) = document.get("server").and_then(Item::as_table) {
                *table.decor_mut() = old_table.decor().clone();
            }
            document["server"] = table.into();
        } else {
            document.remove("server");
        }
        fs::write_atomic(&path, document.to_string().as_bytes())
    }
}

fn invalid_config(path: &Path, message: String) -> Error {
    Error::invalid(message).with_context(path.display()).hint(VALID_KEYS_HINT)
}

/// Describes an error in the table `table_name` without quoting the value, which may be a secret.
fn describe_without_value(
    table_name: &str,
    error: &serde_path_to_error::Error<serde_json::Error>,
) -> String {
    if error.path().iter().next().is_none() {
        return format!("`{table_name}` has to be a table");
    }
    let key = format!("{table_name}.{}", error.path());
    let message = error.inner().to_string();
    if message.starts_with("unknown field") {
        return format!("there is no setting `{key}`");
    }
    let expected_type = match message.rsplit_once(", expected ").map(|(_, expected)| expected) {
        Some("u64") => "a whole number, 0 or more",
        Some("a boolean") => "true or false",
        Some("a sequence") => "a list",
        _ => "text in quotes",
    };
    format!("`{key}` has to be {expected_type}")
}
