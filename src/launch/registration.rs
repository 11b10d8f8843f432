//! Our entry in an agent's own config file.

use std::io::Write;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::ownership_marker::OwnershipMarker;
use crate::agent::Agent;
use crate::backend::AppContext;
use crate::error::{Error, IoContext, Result};
use crate::model::config_text::{ConfigEntry, ConfigFormat};
use crate::sys::fs;

/// What we had to create to add the entry, and may take away with it.
const CREATED_FILE: &str = "file";
const CREATED_CONTENT: &str = "content";
const CREATED_TABLE: &str = "table";

pub struct McpRegistration<'a> {
    site: &'a AppContext,
    agent: &'a Agent,
    pub config_path: PathBuf,
    /// For a file that we create. An agent may later put a login in its user config.
    new_mode: u32,
}

impl<'a> McpRegistration<'a> {
    pub fn for_user(site: &'a AppContext, agent: &'a Agent) -> Result<Self> {
        Ok(Self::among(site, agent, (agent.native_config.user_config_paths)(&site.env)?, 0o600))
    }

    pub fn for_project(site: &'a AppContext, agent: &'a Agent, root: &Path) -> Result<Self> {
        let files =
            agent.native_config.project_config_paths.iter().map(|file| root.join(file)).collect();
        let registration = Self::among(site, agent, files, 0o644);
        fs::require_inside(root, &registration.config_path).map(|()| registration)
    }

    fn among(site: &'a AppContext, agent: &'a Agent, files: Vec<PathBuf>, new_mode: u32) -> Self {
        let at = |path: &PathBuf| Self { site, agent, config_path: path.clone(), new_mode };
        let with_entry =
            files.iter().find(|file| files.len() > 1 && at(file).has_entry().unwrap_or(false));
        at(with_entry
            .or(files.iter().find(|file| file.exists()))
            .or(files.last())
            .unwrap_or(&PathBuf::new()))
    }

    pub fn has_entry(&self) -> Result<bool> {
        Ok(self.entry_in(&fs::read_config(&self.config_path)?).is_some())
    }

    /// The program that the entry runs, if it exists and is started the way that we would have it.
    pub fn registered_program(&self) -> Result<Option<PathBuf>> {
        let line = self
            .entry_in(&fs::read_config(&self.config_path)?)
            .map(command_line)
            .unwrap_or_default();
        let Some(command) =
            line.first().filter(|_| line.get(1..) == command_line(&self.entry("")).get(1..))
        else {
            return Ok(None);
        };
        // Grok's is `${VARIABLE:-PROGRAM}`.
        let program = Path::new(
            command
                .split_once(":-")
                .map_or(command.as_str(), |(_, default)| default.trim_end_matches('}')),
        );
        Ok((program.is_relative() || program.exists()).then(|| program.to_owned()))
    }

    /// Makes the entry run `command`, and answers whether that changed the file.
    pub fn install(&self, command: &str) -> Result<bool> {
        let (table, name) = (self.agent.native_config.mcp_table_key, self.name());
        let wanted = self.entry(command);
        let folder = fs::canonicalize_lenient(&self.config_path).with_file_name("");
        std::fs::create_dir_all(&folder).io_context("create", &folder)?;
        let _lock = fs::lock_dir(&folder)?;

        let (text, config) = self.read()?;
        let present = self.own_entry_in(&config)?;
        let missing: ConfigEntry = wanted
            .into_iter()
            .filter(|(key, value)| present.and_then(|entry| entry.get(key)) != Some(value))
            .collect();
        if missing.is_empty() {
            return Ok(false);
        }
        if present.is_none() {
            let created = match text.as_deref() {
                None => CREATED_FILE,
                Some("") => CREATED_CONTENT,
                Some(_) if config.contains_key(table) => "",
                Some(_) => CREATED_TABLE,
            };
            self.receipt().write(created)?;
        }
        let edited = self.syntax().set(&text.unwrap_or_default(), table, name, &missing);
        self.write(&edited.map_err(|error| self.unreadable(error))?).map(|()| true)
    }

    /// Removes the entry, and answers whether it was there.
    pub fn uninstall(&self) -> Result<bool> {
        if !self.config_path.exists() {
            return Ok(false);
        }
        let table = self.agent.native_config.mcp_table_key;
        let _lock = fs::lock_dir(&fs::canonicalize_lenient(&self.config_path).with_file_name(""))?;
        let (Some(text), config) = self.read()? else { return Ok(false) };
        if self.own_entry_in(&config)?.is_none() {
            return Ok(false);
        }

        let created = self.receipt().read().unwrap_or_default();
        let is_alone =
            config.get(table).and_then(Value::as_object).is_some_and(|servers| servers.len() == 1);
        let edited =
            self.syntax().remove(&text, table, self.name(), is_alone && !created.is_empty());
        let edited = edited.map_err(|error| self.unreadable(error))?;
        match (&*created, edited.trim()) {
            (CREATED_FILE, "" | "{}") => {
                fs::remove(&fs::canonicalize_lenient(&self.config_path))?;
                // An agent's own folder goes too, if that leaves it empty.
                let folder = self.config_path.with_file_name("");
                if folder.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
                {
                    let _ = std::fs::remove_dir(folder);
                }
            }
            (CREATED_CONTENT, "{}") => self.write("")?,
            _ => self.write(&edited)?,
        }
        self.receipt().remove();
        Ok(true)
    }

    fn entry(&self, command: &str) -> ConfigEntry {
        match (self.agent.native_config.build_mcp_entry)(
            command,
            &super::mcp_server_args(self.site, self.agent),
        ) {
            Value::Object(entry) => entry,
            _ => ConfigEntry::new(),
        }
    }

    fn entry_in<'c>(&self, config: &'c ConfigEntry) -> Option<&'c ConfigEntry> {
        config.get(self.agent.native_config.mcp_table_key)?.get(self.name())?.as_object()
    }

    /// The entry with our name, which may be of another release or of the Python tool.
    fn own_entry_in<'c>(&self, config: &'c ConfigEntry) -> Result<Option<&'c ConfigEntry>> {
        match self.entry_in(config) {
            Some(entry) if !command_line(entry).concat().contains("cyborgy") => {
                let message = format!(
                    "{} has another server named `{}`",
                    self.config_path.display(),
                    self.name()
                );
                Err(Error::conflict(message).hint("rename or remove that entry"))
            }
            entry => Ok(entry),
        }
    }

    /// The exact text, if the file exists, and what it holds.
    fn read(&self) -> Result<(Option<String>, ConfigEntry)> {
        let Some(bytes) = fs::read_if_exists(
            &self.config_path,
            ConfigFormat::from_path(&self.config_path).size_limit(),
        )?
        else {
            return Ok((None, ConfigEntry::new()));
        };
        let text = String::from_utf8(bytes)
            .map_err(|_| self.unreadable(Error::invalid("not UTF-8 text")))?;
        let config = self.syntax().parse(&text).map_err(|error| self.unreadable(error))?;
        Ok((Some(text), config))
    }

    fn write(&self, text: &str) -> Result<()> {
        let is_read_only =
            self.config_path.metadata().is_ok_and(|file| file.permissions().readonly());
        if is_read_only {
            let entry = self.syntax().set(
                "",
                self.agent.native_config.mcp_table_key,
                self.name(),
                &self.entry(super::ProjectInstaller::PORTABLE_COMMAND),
            )?;
            return Err(Error::failed(format!("{} is read-only", self.config_path.display()))
                .hint(format!(
                    "make it writable, or add or remove this yourself:\n{}",
                    entry.trim_end()
                )));
        }
        fs::write_atomic_with(&self.config_path, self.new_mode, |file| {
            file.write_all(text.as_bytes())
        })
    }

    fn unreadable(&self, error: Error) -> Error {
        error
            .with_context(self.config_path.display())
            .hint("correct the file and try again; it was not changed")
    }

    fn name(&self) -> &'static str {
        self.site.profile.program()
    }

    fn syntax(&self) -> ConfigFormat {
        ConfigFormat::from_path(&self.config_path)
    }

    fn receipt(&self) -> OwnershipMarker {
        OwnershipMarker::for_path(&self.site.dirs, &self.config_path)
    }
}

/// OpenCode has the arguments in `command`, and the others in `args`.
fn command_line(entry: &ConfigEntry) -> Vec<String> {
    let words =
        ["command", "args"].iter().filter_map(|key| entry.get(*key)).flat_map(
            |value| match value {
                Value::Array(words) => words.as_slice(),
                word => std::slice::from_ref(word),
            },
        );
    words.filter_map(|word| Some(word.as_str()?.to_owned())).collect()
}
