//! Paths and globs in a pipeline file. They are relative to the project, and cannot leave it.

use std::path::{Component, Path, PathBuf};

use globset::{GlobBuilder, GlobMatcher};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

const WILDCARDS: [char; 4] = ['*', '?', '[', '{'];

/// `*` stays within a folder, and `**` crosses any number. A folder stands for all that is in it.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PathPattern {
    pub text: String,
    glob: GlobMatcher,
}

impl PathPattern {
    /// A path also matches as it is typed, so `app/[id]/page.tsx` needs no escapes.
    pub fn matches(&self, path: &Path) -> bool {
        path.starts_with(&self.text) || path.ancestors().any(|path| self.glob.is_match(path))
    }

    /// Whether it picks this file by its name, and does not sweep it up with a folder.
    pub fn matches_by_name(&self, path: &Path) -> bool {
        self.glob.is_match(path)
            && self.text.rsplit('/').next().is_some_and(|name| name.contains(|c| !"*?".contains(c)))
    }

    /// The part before the first wildcard.
    pub fn literal_prefix(&self) -> PathBuf {
        self.text.split('/').take_while(|part| !part.contains(WILDCARDS)).collect()
    }

    /// The same wildcards under another base.
    pub fn with_prefix(&self, base: &Path) -> Result<Self> {
        let rest =
            Path::new(&self.text).components().skip(self.literal_prefix().components().count());
        base.components().chain(rest).collect::<PathBuf>().to_string_lossy().into_owned().try_into()
    }
}

impl TryFrom<String> for PathPattern {
    type Error = Error;

    fn try_from(typed: String) -> Result<Self> {
        let text = parse_relative_path(&typed)?.to_string_lossy().into_owned();
        let glob = GlobBuilder::new(&text).literal_separator(true).build();
        let glob =
            glob.map_err(|error| Error::invalid(error.to_string()).hint("correct the pattern"))?;
        Ok(Self { text, glob: glob.compile_matcher() })
    }
}

impl From<PathPattern> for String {
    fn from(pattern: PathPattern) -> Self {
        pattern.text
    }
}

pub fn parse_relative_path(typed: &str) -> Result<PathBuf> {
    let parts = Path::new(typed).components().filter(|part| *part != Component::CurDir);
    let path: PathBuf = parts.collect();
    let is_inside = path.components().all(|part| matches!(part, Component::Normal(_)));
    if !is_inside || path.as_os_str().is_empty() || typed.starts_with("~/") {
        return Err(Error::invalid(format!("`{typed}` is not a path inside the project"))
            .hint("write it relative to the project's folder, without `..`"));
    }
    if typed.contains('\\') {
        return Err(
            Error::invalid(format!("`{typed}` has a backslash")).hint("separate folders with `/`")
        );
    }
    Ok(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_by_folder() {
        for (pattern, path, matches) in [
            ("src/*.rs", "src/a.rs", true),
            ("src/*.rs", "src/a/b.rs", false),
            ("./src/**/*.rs", "src/a.rs", true),
            ("src/**", "src/.a/b", true),
            ("docs/", "docs/a/b.md", true),
            ("docs", "docs2/a.md", false),
            ("app/[id]/page.tsx", "app/[id]/page.tsx", true),
        ] {
            assert_eq!(
                PathPattern::try_from(pattern.to_owned()).unwrap().matches(path.as_ref()),
                matches,
                "{pattern} {path}"
            );
        }
        for outside in ["/etc", "a/../..", ".", "~/x", "src\\**"] {
            assert!(parse_relative_path(outside).is_err(), "{outside}");
        }
    }
}
