//! Parses the paths and globs in a pipeline file. They are relative to the project's root, and
//! cannot point outside it.

use std::path::{Component, Path, PathBuf};

use globset::{GlobBuilder, GlobMatcher};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// The characters that start a wildcard in a glob.
const WILDCARDS: [char; 4] = ['*', '?', '[', '{'];

/// A path or a glob. `*` matches within one directory, and `**` crosses any number of them. A
/// pattern that matches a directory also matches everything in it.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PathPattern {
    /// The normalized pattern, without `./` or a trailing slash.
    pub text: String,
    glob: GlobMatcher,
}

impl PathPattern {
    /// Returns whether the pattern matches `path` or a directory that contains it. The pattern is
    /// also tried as a literal path, so `app/[id]/page.tsx` needs no escapes.
    pub fn matches(&self, path: &Path) -> bool {
        let matches_literally = path.starts_with(&self.text);
        matches_literally || path.ancestors().any(|ancestor| self.glob.is_match(ancestor))
    }

    /// Returns whether the pattern selects `path` by its file name, as `src/*.rs` does, rather than
    /// as part of a whole directory, as `src` and `src/*` do.
    pub fn matches_by_name(&self, path: &Path) -> bool {
        let last_component = self.text.rsplit('/').next().unwrap_or_default();
        let is_only_wildcards = last_component.chars().all(|c| c == '*' || c == '?');
        self.glob.is_match(path) && !is_only_wildcards
    }

    /// Returns the leading components of the pattern, up to the first one that has a wildcard.
    pub fn literal_prefix(&self) -> PathBuf {
        self.text.split('/').take_while(|component| !component.contains(WILDCARDS)).collect()
    }

    /// Returns this pattern with its literal prefix replaced by `prefix`.
    pub fn with_prefix(&self, prefix: &Path) -> Result<Self> {
        let literal_components = self.literal_prefix().components().count();
        let glob_components = Path::new(&self.text).components().skip(literal_components);
        let pattern: PathBuf = prefix.components().chain(glob_components).collect();
        Self::try_from(pattern.to_string_lossy().into_owned())
    }
}

impl TryFrom<String> for PathPattern {
    type Error = Error;

    fn try_from(input: String) -> Result<Self> {
        let text = parse_relative_path(&input)?.to_string_lossy().into_owned();
        let glob = GlobBuilder::new(&text)
            .literal_separator(true)
            .build()
            .map_err(|error| Error::invalid(error.to_string()).hint("correct the pattern"))?;
        Ok(Self { text, glob: glob.compile_matcher() })
    }
}

impl From<PathPattern> for String {
    fn from(pattern: PathPattern) -> Self {
        pattern.text
    }
}

/// Normalizes a path from a pipeline file. Fails if the path has a backslash, or does not name
/// something below the project's root.
pub fn parse_relative_path(input: &str) -> Result<PathBuf> {
    let path: PathBuf =
        Path::new(input).components().filter(|component| *component != Component::CurDir).collect();
    let is_inside = path.components().all(|component| matches!(component, Component::Normal(_)));
    if !is_inside || path.as_os_str().is_empty() || input.starts_with("~/") {
        return Err(Error::invalid(format!("`{input}` is not a path inside the project"))
            .hint("write it relative to the project's folder, without `..`"));
    }
    if input.contains('\\') {
        let error = Error::invalid(format!("`{input}` has a backslash"));
        return Err(error.hint("separate folders with `/`"));
    }
    Ok(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_respect_directory_boundaries() {
        for (text, path, expected) in [
            ("src/*.rs", "src/a.rs", true),
            ("src/*.rs", "src/a/b.rs", false),
            ("./src/**/*.rs", "src/a.rs", true),
            ("src/**", "src/.a/b", true),
            ("docs/", "docs/a/b.md", true),
            ("docs", "docs2/a.md", false),
            ("app/[id]/page.tsx", "app/[id]/page.tsx", true),
        ] {
            let pattern = PathPattern::try_from(text.to_owned()).unwrap();
            assert_eq!(pattern.matches(Path::new(path)), expected, "{text} {path}");
        }
    }

    #[test]
    fn rejects_backslashes_and_paths_that_are_not_inside_the_project() {
        for path in ["/etc", "a/../..", ".", "~/x", "src\\**"] {
            assert!(parse_relative_path(path).is_err(), "{path}");
        }
    }
}
