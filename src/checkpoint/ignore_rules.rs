//! Reads Git's ignore rules, and keeps them as they were even if an agent changes the files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use ignore::gitignore::{Gitignore, GitignoreBuilder, gitconfig_excludes_path};
use serde::{Deserialize, Serialize};

use crate::sys::git::{self, Repository};

/// The ignore rules of every directory that has been loaded, keyed by its absolute path.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct IgnoreRules(BTreeMap<String, DirRules>);

/// The ignore rules of one directory. Only their text is serialized.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
struct DirRules {
    text: String,
    compiled: Gitignore,
}

impl IgnoreRules {
    /// Loads the rules of the folders above `dir`, up to the root of its repository.
    pub fn load_parents(&mut self, dir: &Path) {
        let repository_root = git::project_root(dir);
        let parents = dir.ancestors().skip(1);
        for parent in parents.take_while(|parent| parent.starts_with(&repository_root)) {
            self.load_dir(parent);
        }
    }

    /// Loads the `.gitignore` of `dir`. If `dir` is the root of a repository, this also loads the
    /// user's global excludes file and the repository's own excludes file.
    pub fn load_dir(&mut self, dir: &Path) {
        // Later rules override earlier ones, so the files are listed from the lowest precedence.
        let mut files = Vec::new();
        if let Some(repository) = Repository::open(dir) {
            if let Some(global_excludes) = gitconfig_excludes_path() {
                files.push(global_excludes);
            }
            files.push(repository.excludes_file());
        }
        files.push(dir.join(".gitignore"));

        let mut text = String::new();
        for file in files {
            if file.is_file()
                && let Ok(bytes) = std::fs::read(file)
            {
                let (decoded, _encoding, _had_errors) = encoding_rs::UTF_8.decode(&bytes);
                text += &decoded;
                text.push('\n');
            }
        }
        if !text.is_empty() {
            // Going through the components removes a trailing slash, which a lookup would not have.
            let key = dir.components().as_path().to_string_lossy().into_owned();
            self.0.insert(key, DirRules::from(text));
        }
    }

    /// Returns whether a rule ignores the directory at the absolute path `dir` itself.
    pub fn is_ignored_dir(&self, dir: &Path) -> bool {
        let is_dir = true;
        self.is_ignored(dir, is_dir)
    }

    /// Returns whether a rule ignores the absolute `path` itself. A path does not count as ignored
    /// only because one of its parents is. The nearest directory with a matching rule decides.
    pub fn is_ignored(&self, path: &Path, is_dir: bool) -> bool {
        for dir in path.ancestors().skip(1) {
            let Some(rules) = self.0.get(&*dir.to_string_lossy()) else { continue };
            let Ok(relative_path) = path.strip_prefix(dir) else { continue };
            let rule_match = rules.compiled.matched(relative_path, is_dir);
            if !rule_match.is_none() {
                return rule_match.is_ignore();
            }
        }
        false
    }
}

impl From<String> for DirRules {
    fn from(text: String) -> Self {
        let mut builder = GitignoreBuilder::new(PathBuf::new());
        for line in text.lines() {
            // An invalid line is skipped, as Git skips it.
            let _ = builder.add_line(None, line);
        }
        let compiled = builder.build().unwrap_or_else(|_| Gitignore::empty());
        Self { text, compiled }
    }
}

impl From<DirRules> for String {
    fn from(rules: DirRules) -> Self {
        rules.text
    }
}
