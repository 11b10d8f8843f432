//! Understands the Claude Code plugins and marketplaces in which skills are published.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::SkillTree;
use crate::error::Result;
use crate::model::name::Name;
use crate::model::skill::{PLUGIN_FILES_DIR, PLUGIN_ROOT_VARIABLE, SkillFiles};
use crate::model::source::{SkillSource, SourceRoot};
use crate::model::text;
use crate::sys::fs;

const PLUGIN_MANIFEST: &str = ".claude-plugin/plugin.json";
const MARKETPLACE_MANIFEST: &str = ".claude-plugin/marketplace.json";
/// The parts of a plugin that are not skills, each with what the user can do about it.
const OTHER_PARTS: [(&str, &str); 4] = [
    ("commands", "slash commands; to get one as a skill, install its file"),
    ("agents", "subagents, which only Claude Code has"),
    ("hooks", "the plugin's own hooks, which only Claude Code runs"),
    (".mcp.json", "MCP servers; `cyborgy mcp import FILE` adds them"),
];

/// Returns the plugin whose `skills` or `commands` folder is or holds `path`.
pub fn plugin_around(path: &Path) -> Option<&Path> {
    let part = path.ancestors().find(|dir| dir.ends_with("skills") || dir.ends_with("commands"))?;
    part.parent().filter(|plugin| plugin.join(PLUGIN_MANIFEST).is_file())
}

impl SkillTree {
    /// Returns the name of the plugin that has the skill at `path`, if it is in one.
    pub fn plugin_name(&self, path: &Path) -> Option<Name> {
        let plugin = self.plugin_dir(path)?;
        let manifest = self.read_manifest(&plugin.join(PLUGIN_MANIFEST));
        let folder_name = self.root.join(plugin).file_name()?.to_string_lossy().into_owned();
        Name::slugify(manifest["name"].as_str().unwrap_or(&folder_name))
    }

    /// Returns a message for each part of the plugins in `folder` that is not installed with their
    /// skills. `skills` are the folders of the skills that were found there.
    pub fn describe_other_plugin_parts(&self, folder: &Path, skills: &[PathBuf]) -> Vec<String> {
        let mut messages = Vec::new();
        let skills_plugins = skills.iter().filter_map(|skill| self.plugin_dir(skill));
        let mut plugins: Vec<_> = skills_plugins.chain([folder]).map(Path::to_owned).collect();
        plugins.retain(|dir| dir.starts_with(folder));
        plugins.retain(|dir| self.resolve(&dir.join(PLUGIN_MANIFEST)).is_ok());

        let marketplace = self.read_manifest(&folder.join(MARKETPLACE_MANIFEST));
        for entry in marketplace["plugins"].as_array().into_iter().flatten() {
            match &entry["source"] {
                Value::String(path) => plugins.push(folder.join(path.trim_start_matches("./"))),
                source => messages.push(describe_remote_plugin(&entry["name"], source)),
            }
        }
        plugins.sort();
        plugins.dedup();
        for plugin in plugins {
            for (name, advice) in OTHER_PARTS {
                let part = plugin.join(name);
                if self.resolve(&part).is_ok() {
                    messages.push(format!("{}: {advice}", part.display()));
                }
            }
        }
        messages
    }

    /// Adds to `files` the parts of its plugin to which the skill at `path` refers, directly or through
    /// another part. Returns the paths that it has read.
    pub(super) fn add_plugin_files(
        &self,
        path: &Path,
        files: &mut SkillFiles,
        skipped: &mut Vec<String>,
    ) -> Result<Vec<PathBuf>> {
        let mut read_paths = Vec::new();
        let mut unsearched_texts = texts_of(files);
        unsearched_texts.retain(|text| text.contains(PLUGIN_ROOT_VARIABLE));
        let is_complete = files.0.keys().any(|file| file.starts_with(PLUGIN_FILES_DIR));
        if unsearched_texts.is_empty() || is_complete {
            return Ok(read_paths);
        }
        let Some(plugin) = self.plugin_dir(path) else {
            skipped.push(format!("it uses {PLUGIN_ROOT_VARIABLE}, but it is not in a plugin"));
            return Ok(read_paths);
        };

        let plugin = self.resolve(plugin)?;
        let mut parts = [fs::list_dir(&plugin), fs::list_dir(&plugin.join("skills"))].concat();
        parts.retain(|part| *part != plugin.join("skills") && self.resolve(part).is_ok());
        while let Some(text) = unsearched_texts.pop() {
            let is_mentioned = |part: &mut PathBuf| {
                mentions_part(&text, &part.strip_prefix(&plugin).unwrap_or(part).to_string_lossy())
            };
            for part in parts.extract_if(.., is_mentioned) {
                let listing = self.list_files(&part)?;
                let part_files = self.read_files(&plugin, &listing.files)?;
                unsearched_texts.extend(texts_of(&part_files));
                for (name, file) in part_files.0 {
                    files.0.insert(format!("{PLUGIN_FILES_DIR}/{name}"), file);
                }
                skipped.extend(listing.skipped);
                read_paths.extend(listing.files.into_iter().chain(listing.folders));
            }
        }
        Ok(read_paths)
    }

    /// Returns the folder of the plugin that has the skill at `path`. A plugin needs no manifest.
    fn plugin_dir<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        path.ancestors().find(|dir| {
            let is_skill_in = |part| path.starts_with(dir.join(part));
            is_skill_in("skills")
                || is_skill_in("commands")
                || self.root.join(dir).join(PLUGIN_MANIFEST).is_file()
        })
    }

    /// Returns the contents of a manifest, or null if it is missing or cannot be read.
    fn read_manifest(&self, path: &Path) -> Value {
        let manifest = self.resolve(path).and_then(|path| fs::read_config(&path));
        manifest.map(Value::Object).unwrap_or_default()
    }
}

fn texts_of(files: &SkillFiles) -> Vec<String> {
    let texts = files.0.values().filter_map(|file| str::from_utf8(&file.content).ok());
    texts.map(str::to_owned).collect()
}

/// Returns whether `text` refers to the entry `part` of a plugin, by the variable or from a sibling.
fn mentions_part(text: &str, part: &str) -> bool {
    let variable = PLUGIN_ROOT_VARIABLE;
    let prefixes = [variable, &format!("{variable}}}"), &format!("{variable}}}\""), ".."];
    // After `cd "${CLAUDE_PLUGIN_ROOT}"`, a path in the plugin needs no prefix.
    let uses_root_alone = text
        .split(variable)
        .skip(1)
        .any(|after| !after.trim_start_matches(['}', '"']).starts_with('/'));
    let is_path_in_part = |word: &str| Path::new(word.trim_start_matches("./")).starts_with(part);
    prefixes.iter().any(|prefix| text.contains(&format!("{prefix}/{part}")))
        || (uses_root_alone && text.split([' ', '\n', '"', '\'', '`']).any(is_path_in_part))
}

fn describe_remote_plugin(name: &Value, source: &Value) -> String {
    let name = text::one_line(name.as_str().unwrap_or_default());
    match source["repo"].as_str().or(source["url"].as_str()) {
        Some(address) => format!(
            "the plugin `{name}`, which is in another repository; run `cyborgy skills install {}`",
            text::shell_quote(address)
        ),
        None => format!("the plugin `{name}`, which is published elsewhere"),
    }
}

/// Returns whether `new` and `old` are the same skill in two versions of a plugin that Claude Code
/// has installed. It keeps each version in a folder of its own, `plugins/cache/MARKET/PLUGIN/VERSION`.
pub fn is_newer_plugin(new: &SkillSource, old: &SkillSource) -> bool {
    let (SourceRoot::Folder { folder: new_dir }, SourceRoot::Folder { folder: old_dir }) =
        (&new.root, &old.root)
    else {
        return false;
    };
    let is_installed = new_dir.ancestors().nth(3).is_some_and(|dir| dir.ends_with("plugins/cache"));
    is_installed && new_dir.parent() == old_dir.parent() && new.path == old.path
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_without_the_variable_counts_only_after_the_root_alone() {
        assert!(mentions_part("cd \"${CLAUDE_PLUGIN_ROOT}\" && ./scripts/go.sh", "scripts"));
        assert!(!mentions_part("${CLAUDE_PLUGIN_ROOT}/bin/go scripts/mine.sh", "scripts"));
    }
}
