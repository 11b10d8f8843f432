//! Which files a stage's `read_only_paths` cover.
//!
//! Running the tests fills `src/` with caches, so what Git ignores is left out: unless Git tracks it
//! all the same, or the pattern is plainly about it, as `.env*` and `dist/**` are.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::ignore_rules::IgnoreRules;
use super::{ARTIFACT_DIRS, INTERNAL_PATHS, artifact_path};
use crate::error::{IoContext, Result};
use crate::pipeline::definition::Stage;
use crate::pipeline::pattern::PathPattern;
use crate::sys::env::Env;
use crate::sys::{fs, git};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ReadOnlyRules {
    pub(super) root: PathBuf,
    stage: String,
    patterns: Vec<PathPattern>,
    ignored: IgnoreRules,
    tracked_though_ignored: BTreeSet<String>,
}

impl ReadOnlyRules {
    /// A pattern that leads through a link also covers where it leads, within the project.
    pub async fn new(env: &Env, root: &Path, stage: &Stage) -> Result<Self> {
        if stage.read_only_paths.is_empty() {
            return Ok(Self::default());
        }
        let behind_link = |pattern: &PathPattern| {
            let real = fs::canonicalize_lenient(&root.join(pattern.literal_prefix()));
            pattern
                .with_prefix(
                    real.strip_prefix(root)
                        .ok()
                        .filter(|real| *real != pattern.literal_prefix())?,
                )
                .ok()
        };
        let patterns = stage
            .read_only_paths
            .iter()
            .cloned()
            .chain(stage.read_only_paths.iter().filter_map(behind_link));
        let mut rules = Self {
            root: root.to_owned(),
            stage: stage.name.clone(),
            patterns: patterns.collect(),
            ..Self::default()
        };

        let (top, mut ignored) = (git::project_root(root), IgnoreRules::default());
        for base in rules.patterns.iter().map(PathPattern::literal_prefix) {
            root.join(&base)
                .ancestors()
                .take_while(|folder| folder.starts_with(&top))
                .for_each(|folder| ignored.load_dir(folder));
            descend(root, &base, |folder| {
                let enters = !ignored.is_ignored(&root.join(folder), true);
                if enters {
                    ignored.load_dir(&root.join(folder));
                }
                enters
            })?;
        }
        let tracked = match git::GitRunner::open(env, root).await? {
            Some(git) => git.tracked_ignored_paths().await?,
            None => Vec::new(),
        };
        rules.tracked_though_ignored = tracked
            .iter()
            .map(|path| path.to_string_lossy().into_owned())
            .filter(|path| rules.patterns.iter().any(|pattern| pattern.matches(path.as_ref())))
            .collect();
        Ok(Self { ignored, ..rules })
    }

    pub fn is_empty(&self) -> bool {
        self.patterns.is_empty()
    }

    /// Whether writing to this absolute path would change something read-only.
    pub fn forbids_write(&self, path: &Path) -> bool {
        // Agents take `..` by its letters, before any link.
        let mut plain = PathBuf::new();
        path.iter().for_each(|part| {
            if part == ".." {
                plain.pop();
            } else {
                plain.push(part)
            }
        });
        [fs::canonicalize_lenient(&plain), plain]
            .iter()
            .any(|path| path.strip_prefix(&self.root).is_ok_and(|path| self.covers(path)))
    }

    /// The covered files and links that exist now, in the folders that `enters` lets us into.
    pub(super) fn covered_files(
        &self,
        enters: impl Fn(&Path) -> bool,
    ) -> Result<BTreeSet<PathBuf>> {
        let mut files = BTreeSet::from_iter(self.tracked_though_ignored.iter().map(PathBuf::from));
        for base in self.patterns.iter().map(PathPattern::literal_prefix) {
            let is_meant = self.is_ignored_below(Path::new(""), &base, true);
            files.extend(descend(&self.root, &base, |folder| {
                enters(folder)
                    && (is_meant || !self.ignored.is_ignored(&self.root.join(folder), true))
            })?);
        }
        let is_file_or_link = |path: &Path| {
            self.root
                .join(path)
                .symlink_metadata()
                .is_ok_and(|now| now.is_file() || now.is_symlink())
        };
        Ok(files.into_iter().filter(|path| self.covers(path) && is_file_or_link(path)).collect())
    }

    /// Returns whether a path that Git tracks is read-only. No ignore rule excuses such a path.
    pub(super) fn covers_tracked(&self, path: &Path) -> bool {
        self.covers_as(path, true)
    }

    fn covers(&self, path: &Path) -> bool {
        self.covers_as(path, self.tracked_though_ignored.contains(&*path.to_string_lossy()))
    }

    fn covers_as(&self, path: &Path, is_tracked: bool) -> bool {
        let is_among =
            |path: &Path, folders: &[&str]| folders.iter().any(|folder| path.starts_with(folder));
        let is_excused = |pattern: &PathPattern| {
            let base = pattern.literal_prefix();
            let is_ignored = match pattern.matches_by_name(path) {
                true => self.is_ignored_below(&base, &path.with_file_name(""), true),
                false => self.is_ignored_below(&base, path, false),
            };
            (is_ignored && !is_tracked && !self.is_ignored_below(Path::new(""), &base, true))
                || (is_among(path, &ARTIFACT_DIRS) && !is_among(&base, &ARTIFACT_DIRS))
        };
        !is_among(path, &INTERNAL_PATHS)
            && path != Path::new(&artifact_path(&self.stage))
            && self.patterns.iter().any(|pattern| pattern.matches(path) && !is_excused(pattern))
    }

    /// Whether `path`, or a folder between `base` and it, is ignored.
    fn is_ignored_below(&self, base: &Path, path: &Path, is_folder: bool) -> bool {
        let mut parts = path.ancestors().take_while(|part| part.starts_with(base) && *part != base);
        parts.any(|part| self.ignored.is_ignored(&self.root.join(part), is_folder || part != path))
    }
}

/// All at or under `base` that is not a folder. It follows no link, also none on the way to `base`.
fn descend(
    root: &Path,
    base: &Path,
    mut enters: impl FnMut(&Path) -> bool,
) -> Result<Vec<PathBuf>> {
    let is_behind_link = base.ancestors().skip(1).any(|folder| root.join(folder).is_symlink());
    let (mut found, mut waiting) =
        (Vec::new(), Vec::from_iter((!is_behind_link).then(|| base.to_owned())));
    while let Some(path) = waiting.pop() {
        let full = root.join(&path);
        if !full.symlink_metadata().is_ok_and(|metadata| metadata.is_dir()) {
            found.push(path);
        } else if path == base || enters(&path) {
            for entry in full.read_dir().io_context("read", &full)? {
                let name = entry.io_context("read", &full)?.file_name();
                waiting.extend((name != ".git").then(|| path.join(name)));
            }
        }
    }
    Ok(found)
}
