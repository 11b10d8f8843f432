//! Works out the `developer_instructions` that Codex would use if the user ran it directly.
//!
//! The instructions that we pass to Codex replace the user's instructions, so our value has to
//! include the user's text. Asking Codex for that text would add about 400 ms to each launch. This
//! module therefore repeats Codex's rules for layering its config, and a test checks that the real
//! Codex arrives at the same instructions.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use toml_edit::DocumentMut;

use crate::agent::AgentArgs;
use crate::config_edit::toml_text;
use crate::error::Result;
use crate::model::limits;
use crate::sys::env::Env;
use crate::sys::fs;
use crate::sys::git::Repository;

/// The config key that holds the instructions.
pub const INSTRUCTIONS_KEY: &str = "developer_instructions";
/// The flags that override a config key with a `key=value` assignment.
pub const OVERRIDE_FLAGS: [&str; 2] = ["-c", "--config"];

/// Returns the user's `developer_instructions`, or an empty string if no config layer sets them.
///
/// From lowest to highest precedence, the layers are the system config, the user's config, the
/// profile, the config in each trusted project directory, and the command line.
pub fn developer_instructions(env: &Env, working_dir: &Path, args: &AgentArgs) -> Result<String> {
    let codex_home = home_dir(env)?;
    let mut layers = Vec::new();
    layers.extend(load_layer(Path::new("/etc/codex/config.toml"))?);
    if !args.has_any(&["--ignore-user-config"]) {
        layers.extend(load_layer(&codex_home.join("config.toml"))?);
    }
    if let Some(profile) = args.option_values(&["-p", "--profile"]).pop() {
        let profile_path = codex_home.join(format!("{}.config.toml", profile.display()));
        layers.extend(load_layer(&profile_path)?);
    }
    let overrides: Vec<_> = args
        .option_values(&OVERRIDE_FLAGS)
        .iter()
        .filter_map(|assignment| parse_override(assignment))
        .collect();

    // A project's own config has no say in whether the project is trusted.
    let non_project_layers: Vec<_> = layers.iter().chain(&overrides).collect();
    let trust_by_default = args.has_any(&["--trust"]);
    for dir in trusted_project_dirs(working_dir, &non_project_layers, trust_by_default) {
        let config_dir = dir.join(".codex");
        if config_dir != codex_home {
            layers.extend(load_layer(&config_dir.join("config.toml"))?);
        }
    }
    layers.extend(overrides);

    let instructions = layers.iter().rev().find_map(|layer| layer.get(INSTRUCTIONS_KEY)?.as_str());
    Ok(instructions.unwrap_or_default().to_owned())
}

/// Returns whether a `key=value` override sets `developer_instructions`.
pub fn sets_instructions(assignment: &OsStr) -> bool {
    parse_override(assignment).is_some_and(|layer| layer.contains_key(INSTRUCTIONS_KEY))
}

/// Returns the directory that holds the user's Codex config and sessions.
pub fn home_dir(env: &Env) -> Result<PathBuf> {
    env.var_dir_or_home("CODEX_HOME", ".codex")
}

/// Returns the directories whose config Codex reads, from the project root down to `working_dir`.
///
/// Codex reads only trusted directories. A directory's trust level is the first one that `layers`
/// set for the directory itself, the project root, or the repository's main worktree. If none of
/// the three has a trust level, `trust_by_default` decides.
fn trusted_project_dirs(
    working_dir: &Path,
    layers: &[&DocumentMut],
    trust_by_default: bool,
) -> Vec<PathBuf> {
    let working_dir = working_dir.canonicalize().unwrap_or_else(|_| working_dir.to_owned());
    let repository = Repository::discover(&working_dir);
    let project_root =
        find_project_root(&working_dir, repository.as_ref(), layers).unwrap_or(&working_dir);
    let project_trust_level = trust_level(layers, project_root)
        .or_else(|| trust_level(layers, repository.as_ref()?.main_worktree_dir()));

    let mut trusted_dirs = Vec::new();
    for dir in working_dir.ancestors().take_while(|dir| dir.starts_with(project_root)) {
        let is_trusted = match trust_level(layers, dir).or(project_trust_level) {
            Some(level) => level == "trusted",
            None => trust_by_default,
        };
        if is_trusted {
            trusted_dirs.push(dir.to_owned());
        }
    }
    trusted_dirs.reverse();
    trusted_dirs
}

/// Returns the nearest directory at or above `working_dir` that holds one of the configured
/// `project_root_markers`. If that key is not set, returns the root of the Git repository.
fn find_project_root<'a>(
    working_dir: &'a Path,
    repository: Option<&'a Repository>,
    layers: &[&DocumentMut],
) -> Option<&'a Path> {
    let markers =
        layers.iter().rev().find_map(|layer| layer.get("project_root_markers")?.as_array());
    let Some(markers) = markers else {
        return repository.map(|repository| repository.root.as_path());
    };
    working_dir.ancestors().find(|dir| {
        markers.iter().filter_map(|marker| marker.as_str()).any(|name| dir.join(name).exists())
    })
}

/// Returns the trust level of `dir` from the last of `layers` that sets one.
fn trust_level<'a>(layers: &[&'a DocumentMut], dir: &Path) -> Option<&'a str> {
    let dir = dir.to_str()?;
    layers.iter().rev().find_map(|layer| {
        let project = layer.get("projects")?.get(dir)?;
        project.get("trust_level")?.as_str()
    })
}

/// Reads a config file. Returns `None` if there is no file at `path`.
fn load_layer(path: &Path) -> Result<Option<DocumentMut>> {
    if !path.is_file() {
        return Ok(None);
    }
    let text = fs::read_text(path, limits::CONFIG_FILE_BYTES)?;
    let document = toml_text::parse_document(&text).map_err(|error| {
        error.with_context(path.display()).hint("correct it: Codex cannot read this file either")
    })?;
    Ok(Some(document.into_mut()))
}

/// Parses a `key=value` override into a config layer. A value that is not valid TOML is taken as a
/// string.
fn parse_override(assignment: &OsStr) -> Option<DocumentMut> {
    let assignment = assignment.to_str()?;
    if let Ok(layer) = assignment.parse() {
        return Some(layer);
    }
    let (key, value) = assignment.split_once('=')?;
    let unquoted_value = value.trim().trim_matches(['"', '\'']);
    let mut layer = DocumentMut::new();
    layer.insert(key.trim(), unquoted_value.into());
    Some(layer)
}
