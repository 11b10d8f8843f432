//! Finds the instructions, skills, plugins and notes that Claude Code loads by itself.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::config_dir;
use crate::agent::native_setup::{NativeSetup, SetupPaths};
use crate::agent::probe::array_items;
use crate::error::Result;
use crate::model::{limits, note_file};
use crate::sys::env::Env;
use crate::sys::fs;
use crate::sys::git::Repository;

pub const SETUP: NativeSetup = NativeSetup {
    user_paths,
    project_paths,
    follows_imports: true,
    skill_keys: &[
        "agent",
        "argument-hint",
        "arguments",
        "context",
        "disallowed-tools",
        "effort",
        "hooks",
        "model",
        "paths",
        "shell",
        "user-invocable",
        "when_to_use",
    ],
};

fn user_paths(env: &Env) -> Result<SetupPaths> {
    let dir = config_dir(env)?;
    let mut paths = paths_in(&dir);
    for plugin in enabled_plugins(&dir) {
        paths = paths.and(SetupPaths::new(&plugin, &[], &["skills"], &["commands"]));
    }
    Ok(paths)
}

fn project_paths(env: &Env, dir: &Path) -> SetupPaths {
    let mut paths = SetupPaths::new(dir, &["CLAUDE.md", "CLAUDE.local.md"], &[], &[]);
    if let Ok(config_dir) = config_dir(env) {
        // All the work trees of a repository share one folder of notes.
        let repository = Repository::open(dir);
        let project = repository.as_ref().map_or(dir, Repository::main_worktree_dir);
        let name = project.to_string_lossy().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        paths.memory_files = markdown_files(&config_dir.join("projects").join(name).join("memory"));
    }
    paths.and(paths_in(&dir.join(".claude")))
}

/// Returns what Claude Code loads from the user's or a project's `.claude` folder.
fn paths_in(dir: &Path) -> SetupPaths {
    let mut paths = SetupPaths::new(dir, &["CLAUDE.md"], &["skills"], &["commands"]);
    // A rule with `paths` in its front matter applies only while the agent works on those.
    let always_applies = |rule: &PathBuf| {
        let text = fs::read_text(rule, limits::PROMPT_BYTES).unwrap_or_default();
        !text[..note_file::front_matter_length(&text)].contains("\npaths:")
    };
    paths
        .instructions
        .extend(markdown_files(&dir.join("rules")).into_iter().filter(always_applies));
    paths
}

fn markdown_files(dir: &Path) -> Vec<PathBuf> {
    let mut files = fs::list_dir(dir);
    files.retain(|file| file.extension().is_some_and(|extension| extension == "md"));
    files.sort();
    files
}

/// Returns the folders of the plugins that the user has enabled for every project.
fn enabled_plugins(dir: &Path) -> Vec<PathBuf> {
    let read = |name| Value::Object(fs::read_config(&dir.join(name)).unwrap_or_default());
    let installed = read("plugins/installed_plugins.json");
    let Some(plugins) = installed["plugins"].as_object() else { return Vec::new() };
    let settings = read("settings.json");
    let enabled = plugins.iter().filter(|(id, _)| settings["enabledPlugins"][id] == true);
    let installations = enabled.flat_map(|(_, installations)| array_items(installations));
    let for_user = installations.filter(|installation| installation["scope"] == "user");
    for_user
        .filter_map(|installation| installation["installPath"].as_str().map(PathBuf::from))
        .collect()
}
