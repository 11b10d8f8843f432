//! What Git ignores, by the rules as they were before an agent could change them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use ignore::gitignore::{Gitignore, GitignoreBuilder, gitconfig_excludes_path};
use serde::{Deserialize, Serialize};

use crate::sys::git::Repository;

/// The rules of each folder that has been looked at, by its full path.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct IgnoreRules(BTreeMap<String, Rules>);

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
struct Rules {
    text: String,
    compiled: Gitignore,
}

impl IgnoreRules {
    /// Reads the rules of `folder`, with the user's and the repository's own if it is the top of one.
    pub fn load_dir(&mut self, folder: &Path) {
        let beyond = Repository::open(folder)
            .map(|repository| [gitconfig_excludes_path(), Some(repository.excludes_file())]);
        let files = beyond.into_iter().flatten().flatten().chain([folder.join(".gitignore")]);
        let texts = files.filter(|file| file.is_file()).filter_map(|file| std::fs::read(file).ok());
        let text: String =
            texts.map(|text| format!("{}\n", encoding_rs::UTF_8.decode(&text).0)).collect();
        if !text.is_empty() {
            self.0
                .insert(folder.components().as_path().to_string_lossy().into_owned(), text.into());
        }
    }

    /// Whether a rule is for this very path. The nearest folder's rule decides.
    pub fn is_ignored(&self, path: &Path, is_folder: bool) -> bool {
        let rule = |folder: &Path| {
            let found = self
                .0
                .get(&*folder.to_string_lossy())?
                .compiled
                .matched(path.strip_prefix(folder).ok()?, is_folder);
            (!found.is_none()).then(|| found.is_ignore())
        };
        path.ancestors().skip(1).find_map(rule).unwrap_or(false)
    }
}

/// As Git does, this passes over a line that it cannot read.
impl From<String> for Rules {
    fn from(text: String) -> Self {
        let mut builder = GitignoreBuilder::new(PathBuf::new());
        text.lines().for_each(|line| _ = builder.add_line(None, line));
        Self { compiled: builder.build().unwrap_or_else(|_| Gitignore::empty()), text }
    }
}

impl From<Rules> for String {
    fn from(rules: Rules) -> Self {
        rules.text
    }
}
