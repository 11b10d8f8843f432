//! Works out the `developer_instructions` that Codex would use by itself, as ours replace them.
//!
//! Asking Codex would cost each launch some 400 ms, so its layers are repeated here, and a test
//! compares the two.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use toml_edit::DocumentMut;

use crate::agent::AgentArgs;
use crate::error::{Error, Result};
use crate::model::{limits, toml_text};
use crate::sys::env::Env;
use crate::sys::fs;
use crate::sys::git::Repository;

pub const INSTRUCTIONS_KEY: &str = "developer_instructions";
pub const OVERRIDE_FLAGS: [&str; 2] = ["-c", "--config"];

/// From the weakest layer: system, user, profile, trusted project folders, command line.
pub fn developer_instructions(env: &Env, folder: &Path, args: &AgentArgs) -> Result<String> {
    let home = home_dir(env)?;
    let mut layers = Vec::from_iter(load(Path::new("/etc/codex/config.toml"))?);
    if !args.has_any(&["--ignore-user-config"]) {
        layers.extend(load(&home.join("config.toml"))?);
    }
    if let Some(profile) = args.option_values(&["-p", "--profile"]).pop() {
        layers.extend(load(&home.join(format!("{}.config.toml", profile.display())))?);
    }
    let overrides: Vec<_> = args
        .option_values(&OVERRIDE_FLAGS)
        .iter()
        .filter_map(|value| parse_override(value))
        .collect();

    let settings: Vec<_> = layers.iter().chain(&overrides).collect();
    let trusted = trusted_folders(folder, &settings, args.has_any(&["--trust"]));
    for config_dir in trusted.iter().map(|folder| folder.join(".codex")).filter(|dir| *dir != home)
    {
        layers.extend(load(&config_dir.join("config.toml"))?);
    }
    let strongest = layers
        .iter()
        .chain(&overrides)
        .rev()
        .find_map(|layer| layer.get(INSTRUCTIONS_KEY)?.as_str());
    Ok(strongest.unwrap_or_default().to_owned())
}

pub fn sets_instructions(assignment: &OsStr) -> bool {
    parse_override(assignment).is_some_and(|layer| layer.contains_key(INSTRUCTIONS_KEY))
}

pub fn home_dir(env: &Env) -> Result<PathBuf> {
    env.var_dir_or_home("CODEX_HOME", ".codex")
}

/// The folders from the project's top down to `folder` whose configuration Codex reads.
fn trusted_folders(folder: &Path, settings: &[&DocumentMut], by_default: bool) -> Vec<PathBuf> {
    let folder = folder.canonicalize().unwrap_or_else(|_| folder.to_owned());
    let repository = Repository::discover(&folder);
    let markers =
        settings.iter().rev().find_map(|layer| layer.get("project_root_markers")?.as_array());
    let top = match markers {
        Some(markers) => folder.ancestors().find(|dir| {
            markers
                .iter()
                .filter_map(|marker| marker.as_str())
                .any(|marker| dir.join(marker).exists())
        }),
        None => repository.as_ref().map(|repository| repository.root.as_path()),
    };
    let top = top.unwrap_or(&folder);

    let trust = |dir: &Path| {
        let mut layers = settings.iter().rev();
        layers.find_map(|layer| {
            layer.get("projects")?.get(dir.to_str()?)?.get("trust_level")?.as_str()
        })
    };
    let project_trust = trust(top).or_else(|| trust(repository.as_ref()?.main_worktree_dir()));
    let is_trusted =
        |dir: &&Path| trust(dir).or(project_trust).map_or(by_default, |level| level == "trusted");
    let mut trusted: Vec<_> = folder
        .ancestors()
        .take_while(|dir| dir.starts_with(top))
        .filter(is_trusted)
        .map(Path::to_owned)
        .collect();
    trusted.reverse();
    trusted
}

fn load(path: &Path) -> Result<Option<DocumentMut>> {
    if !path.is_file() {
        return Ok(None);
    }
    let text = fs::read_text(path, limits::CONFIG_FILE_BYTES)?;
    let unreadable = |error: Error| {
        error.with_context(path.display()).hint("correct it: Codex cannot read this file either")
    };
    toml_text::parse_document(&text).map(|tree| Some(tree.into_mut())).map_err(unreadable)
}

/// `key=value`, where a value that is not TOML is a string.
fn parse_override(assignment: &OsStr) -> Option<DocumentMut> {
    let assignment = assignment.to_str()?;
    assignment.parse().ok().or_else(|| {
        let (key, value) = assignment.split_once('=')?;
        let mut layer = DocumentMut::new();
        layer.insert(key.trim(), value.trim().trim_matches(['"', '\'']).into());
        Some(layer)
    })
}
