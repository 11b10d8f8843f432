//! Adds and removes the entry for Cyborgy's MCP server in an agent's own config file, and the entries
//! through which Cyborgy starts third-party servers.

use std::io::Write;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::ownership_marker::OwnershipMarker;
use crate::agent::{Agent, SERVER_OPTION};
use crate::client::AppContext;
use crate::config_edit::{ConfigEntry, ConfigFormat};
use crate::error::{Error, IoContext, Result};
use crate::model::name::Name;
use crate::sys::fs;

// The ownership marker holds one of these four values. It records what had to be created in order
// to add the entry, and may therefore be removed together with the entry.

/// The marker value for a config file that did not exist.
const CREATED_FILE: &str = "file";
/// The marker value for a config file that was empty.
const CREATED_CONTENT: &str = "content";
/// The marker value for a config file that had no table of MCP servers.
const CREATED_TABLE: &str = "table";
/// The marker value for a config file that already had a table of MCP servers.
const CREATED_ENTRY_ONLY: &str = "";

/// The permissions of a new user config. It is private, because the agent may later put a login
/// in it.
const USER_CONFIG_MODE: u32 = 0o600;
/// The permissions of a new project config.
const PROJECT_CONFIG_MODE: u32 = 0o644;

/// Cyborgy's entry in one config file of an agent. Neither the entry nor the file has to exist.
pub struct McpRegistration<'a> {
    app: &'a AppContext,
    agent: &'a Agent,
    pub config_path: PathBuf,
    /// The permissions that the config file gets if it has to be created.
    new_file_mode: u32,
    /// The third-party server that the entry stands for, or `None` for Cyborgy's own.
    other_server: Option<Name>,
}

impl<'a> McpRegistration<'a> {
    /// Returns the registration in the agent's user config.
    pub fn for_user(app: &'a AppContext, agent: &'a Agent) -> Result<Self> {
        let candidates = (agent.native_config.user_config_paths)(&app.env)?;
        Ok(Self::from_candidates(app, agent, candidates, USER_CONFIG_MODE))
    }

    /// Returns the registration in the agent's config for the project at `root`. Fails if that
    /// config's path leads out of the project.
    pub fn for_project(app: &'a AppContext, agent: &'a Agent, root: &Path) -> Result<Self> {
        let relative_paths = agent.native_config.project_config_paths;
        let candidates = relative_paths.iter().map(|path| root.join(path)).collect();
        let registration = Self::from_candidates(app, agent, candidates, PROJECT_CONFIG_MODE);
        fs::require_inside(root, &registration.config_path)?;
        Ok(registration)
    }

    /// Returns the registration of the third-party server `name`, if given, in the same file.
    pub fn for_other_server(&self, name: Option<Name>) -> Self {
        Self { config_path: self.config_path.clone(), other_server: name, ..*self }
    }

    /// Removes the entries for the third-party servers whose names `is_chosen` accepts.
    pub fn uninstall_other_servers(&self, is_chosen: impl Fn(&Name) -> bool) -> Result<()> {
        let config = fs::read_config(&self.config_path)?;
        let servers = config.get(self.agent.native_config.mcp_table_key).and_then(Value::as_object);
        for (name, entry) in servers.into_iter().flatten() {
            let own_option = format!("{SERVER_OPTION}{name}");
            let is_ours =
                entry.as_object().is_some_and(|entry| command_line(entry).contains(&own_option));
            if is_ours && let Some(name) = name.parse().ok().filter(&is_chosen) {
                self.for_other_server(Some(name)).uninstall()?;
            }
        }
        Ok(())
    }

    /// Chooses among an agent's possible config files. It takes the one that has the entry, or else
    /// the first that exists, or else the last.
    fn from_candidates(
        app: &'a AppContext,
        agent: &'a Agent,
        candidates: Vec<PathBuf>,
        new_file_mode: u32,
    ) -> Self {
        let for_path = |config_path: PathBuf| Self {
            app,
            agent,
            config_path,
            new_file_mode,
            other_server: None,
        };
        // A single candidate is chosen in any case, so there is no need to read it.
        if candidates.len() > 1 {
            for path in &candidates {
                let registration = for_path(path.clone());
                if registration.has_entry().unwrap_or(false) {
                    return registration;
                }
            }
        }
        let first_existing = candidates.iter().find(|path| path.exists());
        for_path(first_existing.or(candidates.last()).cloned().unwrap_or_default())
    }

    /// Returns whether the config has a server with Cyborgy's name, whatever that server runs.
    pub fn has_entry(&self) -> Result<bool> {
        let config = fs::read_config(&self.config_path)?;
        Ok(self.find_entry(&config).is_some())
    }

    /// Returns the program that the entry runs. Returns `None` if there is no entry, if its
    /// arguments differ from those that [`Self::install`] writes, or if the program is an absolute
    /// path that does not exist.
    pub fn registered_program(&self) -> Result<Option<PathBuf>> {
        let config = fs::read_config(&self.config_path)?;
        let registered_words = self.find_entry(&config).map(command_line).unwrap_or_default();
        let Some((command, args)) = registered_words.split_first() else {
            return Ok(None);
        };
        // Only the arguments are compared, so the expected entry needs no command.
        let expected_words = command_line(&self.build_entry(""));
        if expected_words.get(1..) != Some(args) {
            return Ok(None);
        }

        // In Grok's config, the command has the form `${VARIABLE:-PROGRAM}`.
        let program = match command.split_once(":-") {
            Some((_, default)) => Path::new(default.trim_end_matches('}')),
            None => Path::new(command),
        };
        if program.is_absolute() && !program.exists() {
            return Ok(None);
        }
        Ok(Some(program.to_owned()))
    }

    /// Adds or updates the entry so that it runs `command`. Returns whether the file changed.
    pub fn install(&self, command: &str) -> Result<bool> {
        let table = self.agent.native_config.mcp_table_key;
        let wanted_entry = self.build_entry(command);
        let config_dir = self.canonical_config_dir();
        std::fs::create_dir_all(&config_dir).io_context("create", &config_dir)?;
        let _lock = fs::lock_dir(&config_dir)?;

        let (text, config) = self.read_config()?;
        let existing_entry = self.find_own_entry(&config)?;
        let changed_fields: ConfigEntry = wanted_entry
            .into_iter()
            .filter(|(key, value)| existing_entry.and_then(|entry| entry.get(key)) != Some(value))
            .collect();
        if changed_fields.is_empty() {
            return Ok(false);
        }
        // If something else of ours is there already, the marker says how the file was before that.
        if existing_entry.is_none() && !self.has_other_entry_of_ours(&config) {
            let created = match text.as_deref() {
                None => CREATED_FILE,
                Some("") => CREATED_CONTENT,
                Some(_) if config.contains_key(table) => CREATED_ENTRY_ONLY,
                Some(_) => CREATED_TABLE,
            };
            self.ownership_marker().write(created)?;
        }

        let edited = self
            .format()
            .set(&text.unwrap_or_default(), table, self.server_name(), &changed_fields)
            .map_err(|error| self.config_error(error))?;
        self.write_config(&edited)?;
        Ok(true)
    }

    /// Removes the entry, along with whatever [`Self::install`] created for it that is now empty.
    /// Returns whether there was an entry.
    pub fn uninstall(&self) -> Result<bool> {
        if !self.config_path.exists() {
            return Ok(false);
        }
        let table = self.agent.native_config.mcp_table_key;
        let _lock = fs::lock_dir(&self.canonical_config_dir())?;
        let (Some(text), config) = self.read_config()? else {
            return Ok(false);
        };
        if self.find_own_entry(&config)?.is_none() {
            return Ok(false);
        }

        let created = self.ownership_marker().read().unwrap_or_default();
        let servers = config.get(table).and_then(Value::as_object);
        let is_only_server = servers.is_some_and(|servers| servers.len() == 1);
        let remove_table = is_only_server && created != CREATED_ENTRY_ONLY;
        let edited = self
            .format()
            .remove(&text, table, self.server_name(), remove_table)
            .map_err(|error| self.config_error(error))?;
        match (created.as_str(), edited.trim()) {
            (CREATED_FILE, "" | "{}") => self.remove_config_file()?,
            (CREATED_CONTENT, "{}") => self.write_config("")?,
            _ => self.write_config(&edited)?,
        }
        if !self.has_other_entry_of_ours(&config) {
            self.ownership_marker().remove();
        }
        Ok(true)
    }

    /// Removes the config file. If that leaves the agent's own hidden folder empty, it removes the
    /// folder too.
    fn remove_config_file(&self) -> Result<()> {
        fs::remove(&fs::canonicalize_lenient(&self.config_path))?;
        let folder = self.config_path.with_file_name("");
        let is_hidden =
            folder.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        if is_hidden {
            // This fails, as intended, if the folder is not empty.
            let _ = std::fs::remove_dir(folder);
        }
        Ok(())
    }

    /// Returns the entry, in this agent's own format, that starts the MCP server with `command`.
    fn build_entry(&self, command: &str) -> ConfigEntry {
        let args =
            super::servers::mcp_server_args(self.app, self.agent, self.other_server.as_ref());
        match (self.agent.native_config.build_mcp_entry)(command, &args) {
            Value::Object(entry) => entry,
            _ => ConfigEntry::new(),
        }
    }

    fn has_other_entry_of_ours(&self, config: &ConfigEntry) -> bool {
        let servers = config.get(self.agent.native_config.mcp_table_key).and_then(Value::as_object);
        let others = servers.into_iter().flatten().filter(|(name, _)| *name != self.server_name());
        let program = self.app.profile.mcp_program().to_owned();
        others
            .filter_map(|(_, entry)| entry.as_object())
            .any(|entry| command_line(entry).contains(&program))
    }

    /// Returns the entry in `config` that has Cyborgy's server name.
    fn find_entry<'c>(&self, config: &'c ConfigEntry) -> Option<&'c ConfigEntry> {
        let servers = config.get(self.agent.native_config.mcp_table_key)?;
        servers.get(self.server_name())?.as_object()
    }

    /// Returns the entry that has Cyborgy's server name, and fails if the entry starts an unrelated
    /// program. An entry from another release or from the Python implementation is accepted.
    fn find_own_entry<'c>(&self, config: &'c ConfigEntry) -> Result<Option<&'c ConfigEntry>> {
        let Some(entry) = self.find_entry(config) else {
            return Ok(None);
        };
        if !command_line(entry).concat().contains("cyborgy") {
            let message = format!(
                "{} has another server named `{}`",
                self.config_path.display(),
                self.server_name()
            );
            return Err(Error::conflict(message).hint("rename or remove that entry"));
        }
        Ok(Some(entry))
    }

    /// Returns the exact text of the config file and its parsed contents. If the file does not
    /// exist, the text is `None` and the contents are empty.
    fn read_config(&self) -> Result<(Option<String>, ConfigEntry)> {
        let Some(bytes) = fs::read_if_exists(&self.config_path, self.format().size_limit())? else {
            return Ok((None, ConfigEntry::new()));
        };
        let text = String::from_utf8(bytes)
            .map_err(|_| self.config_error(Error::invalid("not UTF-8 text")))?;
        let config = self.format().parse(&text).map_err(|error| self.config_error(error))?;
        Ok((Some(text), config))
    }

    /// Replaces the config file atomically. If the file is read-only, it fails with a hint that
    /// shows the entry, so that the user can make the edit.
    fn write_config(&self, text: &str) -> Result<()> {
        let is_read_only =
            self.config_path.metadata().is_ok_and(|metadata| metadata.permissions().readonly());
        if is_read_only {
            let table = self.agent.native_config.mcp_table_key;
            let entry = self.build_entry(super::ProjectInstaller::PORTABLE_COMMAND);
            let snippet = self.format().set("", table, self.server_name(), &entry)?;
            let message = format!("{} is read-only", self.config_path.display());
            let hint = format!(
                "make it writable, or add or remove this yourself:\n{}",
                snippet.trim_end()
            );
            return Err(Error::failed(message).hint(hint));
        }
        fs::write_atomic_with(&self.config_path, self.new_file_mode, |file| {
            file.write_all(text.as_bytes())
        })
    }

    /// Adds the config's path and a hint to an error from parsing or editing the config.
    fn config_error(&self, error: Error) -> Error {
        error
            .with_context(self.config_path.display())
            .hint("correct the file and try again; it was not changed")
    }

    /// Returns the folder that holds the config file, after resolving symlinks.
    fn canonical_config_dir(&self) -> PathBuf {
        fs::canonicalize_lenient(&self.config_path).with_file_name("")
    }

    fn server_name(&self) -> &str {
        self.other_server.as_ref().map_or(self.app.profile.program(), Name::as_str)
    }

    fn format(&self) -> ConfigFormat {
        ConfigFormat::from_path(&self.config_path)
    }

    fn ownership_marker(&self) -> OwnershipMarker {
        OwnershipMarker::for_path(&self.app.dirs, &self.config_path)
    }
}

/// Returns the program and the arguments of an entry as one list. OpenCode keeps both in an array
/// in `command`, while the other agents keep the arguments in `args`.
fn command_line(entry: &ConfigEntry) -> Vec<String> {
    let mut words = Vec::new();
    for key in ["command", "args"] {
        match entry.get(key) {
            Some(Value::String(word)) => words.push(word.clone()),
            Some(Value::Array(items)) => {
                words.extend(items.iter().filter_map(Value::as_str).map(str::to_owned));
            }
            _ => {}
        }
    }
    words
}
