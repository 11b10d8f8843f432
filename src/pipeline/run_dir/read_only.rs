//! Decides which files a stage must not change, by its `read_only_paths` and its `read_only`.
//!
//! Running a project's tests can fill `src/` with caches, so files that Git ignores are not
//! covered. There are two exceptions: a file that Git tracks anyway, and a pattern that is clearly
//! aimed at ignored files, such as `.env*` or `dist/**`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{ARTIFACT_DIRS, INTERNAL_PATHS};
use crate::checkpoint::{ExtraFiles, IgnoreRules};
use crate::error::{IoContext, Result};
use crate::pipeline::config::definition::Stage;
use crate::pipeline::config::pattern::PathPattern;
use crate::pipeline::paths::artifact_path;
use crate::sys::env::Env;
use crate::sys::{fs, git};

/// The rules that decide which paths are read-only during one attempt at a stage.
///
/// The paths that its methods take and return are relative to `root`, unless stated otherwise.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ReadOnlyRules {
    /// The absolute path of the project.
    pub(super) root: PathBuf,
    /// The name of the stage. A stage may always write its own artifact (its YAML result file).
    stage: String,
    /// The stage's `read_only_paths`, followed by their equivalents with symlinks resolved.
    patterns: Vec<PathPattern>,
    /// Whether the stage has `read_only`, and so must leave the whole work tree as it is.
    pub(super) covers_work_tree: bool,
    /// Git's ignore rules as they were when the attempt began.
    ignored: IgnoreRules,
    /// The files that match a pattern and that Git tracks even though an ignore rule matches them.
    tracked_though_ignored: BTreeSet<String>,
}

impl ReadOnlyRules {
    /// Builds the rules for `stage` from the current state of the project at `root`.
    ///
    /// A pattern that passes through a symlink also covers the symlink's target, if that target is
    /// inside the project.
    pub async fn new(env: &Env, root: &Path, stage: &Stage) -> Result<Self> {
        if !stage.has_read_only_files() {
            return Ok(Self::default());
        }
        let mut patterns = stage.read_only_paths.clone();
        for pattern in &stage.read_only_paths {
            if let Some(resolved) = resolve_symlinks_in_pattern(root, pattern) {
                patterns.push(resolved);
            }
        }
        let mut prefixes: Vec<_> = patterns.iter().map(PathPattern::literal_prefix).collect();
        if stage.is_read_only {
            prefixes.push(PathBuf::new());
        }
        let ignored = load_ignore_rules(root, &prefixes)?;

        let mut tracked_ignored_paths = Vec::new();
        if !patterns.is_empty()
            && let Some(git) = git::GitRunner::open(env, root).await?
        {
            tracked_ignored_paths = git.tracked_ignored_paths().await?;
        }
        let tracked_though_ignored = tracked_ignored_paths
            .iter()
            .map(|path| path.to_string_lossy().into_owned())
            .filter(|path| patterns.iter().any(|pattern| pattern.matches(path.as_ref())))
            .collect();
        Ok(Self {
            root: root.to_owned(),
            stage: stage.name.clone(),
            patterns,
            covers_work_tree: stage.is_read_only,
            ignored,
            tracked_though_ignored,
        })
    }

    /// Returns whether the stage has no `read_only_paths`.
    pub fn has_no_patterns(&self) -> bool {
        self.patterns.is_empty()
    }

    /// Returns whether a write to the absolute `path` would change something that is read-only.
    pub fn forbids_write(&self, path: &Path) -> bool {
        // Agents resolve `..` lexically, before they follow any symlink, so this does the same.
        let mut normalized = PathBuf::new();
        for component in path {
            if component == ".." {
                normalized.pop();
            } else {
                normalized.push(component);
            }
        }
        let resolved = fs::canonicalize_lenient(&normalized);
        [resolved, normalized]
            .iter()
            .any(|path| self.contains(path) || self.is_in_read_only_work_tree(path))
    }

    /// Returns whether the stage has `read_only`, and the absolute `path` is a file of the project.
    fn is_in_read_only_work_tree(&self, path: &Path) -> bool {
        let Ok(path) = path.strip_prefix(&self.root) else { return false };
        let is_own_file = is_under_any(path, &INTERNAL_PATHS) || is_under_any(path, &ARTIFACT_DIRS);
        let project_dir = Path::new("");
        let is_dir = false;
        self.covers_work_tree && !is_own_file && !self.is_ignored_below(project_dir, path, is_dir)
    }

    /// Returns whether a path that Git tracks is read-only. Ignore rules do not exempt such a path.
    pub(super) fn covers_tracked(&self, path: &Path) -> bool {
        let is_tracked = true;
        self.is_read_only(path, is_tracked)
    }

    /// Returns whether `path` is read-only. An ignored path counts as tracked only if Git tracked
    /// it when the attempt began.
    fn covers(&self, path: &Path) -> bool {
        let is_tracked = self.tracked_though_ignored.contains(&*path.to_string_lossy());
        self.is_read_only(path, is_tracked)
    }

    fn is_read_only(&self, path: &Path, is_tracked: bool) -> bool {
        // Cybervisor has to write its own files, and the stage has to write its artifact.
        if is_under_any(path, &INTERNAL_PATHS) || path == Path::new(&artifact_path(&self.stage)) {
            return false;
        }
        self.patterns
            .iter()
            .any(|pattern| pattern.matches(path) && !self.is_exempt(path, pattern, is_tracked))
    }

    /// Returns whether `path` stays writable even though `pattern` matches it.
    fn is_exempt(&self, path: &Path, pattern: &PathPattern, is_tracked: bool) -> bool {
        let prefix = pattern.literal_prefix();
        let is_ignored = if pattern.matches_by_name(path) {
            // A pattern such as `.env*` selects files by name, so it covers an ignored file too.
            // Only an ignored directory above the file exempts it.
            let parent_dir = path.with_file_name("");
            let is_dir = true;
            self.is_ignored_below(&prefix, &parent_dir, is_dir)
        } else {
            let is_dir = false;
            self.is_ignored_below(&prefix, path, is_dir)
        };
        if is_ignored && !is_tracked && !self.is_ignored_prefix(&prefix) {
            return true;
        }
        // A file in an artifact directory is covered only by a pattern that points into one.
        is_under_any(path, &ARTIFACT_DIRS) && !is_under_any(&prefix, &ARTIFACT_DIRS)
    }

    /// Returns whether the literal prefix of a pattern is itself ignored, as `dist` may be in
    /// `dist/**`. Such a pattern is aimed at ignored files, so it covers them.
    fn is_ignored_prefix(&self, prefix: &Path) -> bool {
        let project_dir = Path::new("");
        let is_dir = true;
        self.is_ignored_below(project_dir, prefix, is_dir)
    }

    /// Returns whether `path`, or any directory between `base` and `path`, is ignored. `base`
    /// itself does not count.
    fn is_ignored_below(&self, base: &Path, path: &Path, is_dir: bool) -> bool {
        let mut paths_below_base =
            path.ancestors().take_while(|ancestor| ancestor.starts_with(base) && *ancestor != base);
        paths_below_base.any(|ancestor| {
            let ancestor_is_dir = is_dir || ancestor != path;
            self.ignored.is_ignored(&self.root.join(ancestor), ancestor_is_dir)
        })
    }
}

/// The files that the patterns cover are in every checkpoint of the stage, even the ignored ones.
impl ExtraFiles for ReadOnlyRules {
    fn may_be_in(&self, full_dir: &Path) -> bool {
        let Ok(dir) = full_dir.strip_prefix(&self.root) else {
            return self.root.starts_with(full_dir);
        };
        let has_tracked_file =
            self.tracked_though_ignored.iter().any(|path| Path::new(path).starts_with(dir));
        has_tracked_file
            || self.patterns.iter().map(PathPattern::literal_prefix).any(|prefix| {
                let is_searched =
                    || self.is_ignored_prefix(&prefix) || !self.ignored.is_ignored_dir(full_dir);
                prefix.starts_with(dir) || (dir.starts_with(&prefix) && is_searched())
            })
    }

    fn contains(&self, file: &Path) -> bool {
        file.strip_prefix(&self.root).is_ok_and(|relative_path| self.covers(relative_path))
    }
}

/// Returns `pattern` with the symlinks in its literal prefix resolved. Returns `None` if that
/// changes nothing, or if the result is not a valid pattern inside the project.
fn resolve_symlinks_in_pattern(root: &Path, pattern: &PathPattern) -> Option<PathPattern> {
    let prefix = pattern.literal_prefix();
    let real_path = fs::canonicalize_lenient(&root.join(&prefix));
    let real_prefix = real_path.strip_prefix(root).ok()?;
    if real_prefix == prefix {
        return None;
    }
    pattern.with_prefix(real_prefix).ok()
}

/// Loads the ignore rules that can apply below `prefixes`. These are the rules of each prefix, of
/// its parents up to the repository's root, and of the directories below it that are not ignored.
fn load_ignore_rules(root: &Path, prefixes: &[PathBuf]) -> Result<IgnoreRules> {
    let mut rules = IgnoreRules::default();
    for prefix in prefixes {
        let full_prefix = root.join(prefix);
        rules.load_parents(&full_prefix);
        let is_behind_symlink = prefix.ancestors().any(|dir| root.join(dir).is_symlink());
        let mut pending = Vec::from_iter((!is_behind_symlink).then_some(full_prefix));
        while let Some(dir) = pending.pop() {
            rules.load_dir(&dir);
            let Ok(entries) = dir.read_dir() else { continue };
            for entry in entries {
                let entry = entry.io_context("read", &dir)?;
                let is_dir = entry.file_type().is_ok_and(|file_type| file_type.is_dir());
                if is_dir && entry.file_name() != ".git" && !rules.is_ignored_dir(&entry.path()) {
                    pending.push(entry.path());
                }
            }
        }
    }
    Ok(rules)
}

/// Returns whether `path` is one of `bases` or is inside one of them.
fn is_under_any(path: &Path, bases: &[&str]) -> bool {
    bases.iter().any(|base| path.starts_with(base))
}
