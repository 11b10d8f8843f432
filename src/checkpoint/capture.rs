//! Takes a checkpoint: lists the files, and finds or saves the content of each.

use std::cell::OnceCell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use super::committed;
use super::file_path::FilePath;
use super::listing::{Coverage, ExtraFiles, ListedFile, Listing, Walk};
use super::pack::Pack;
use super::snapshot::{Checkpoint, Content, FileState};
use super::store::{CheckpointStore, Origin};
use crate::error::{IoContext, Result};
use crate::sys::env::Env;
use crate::sys::fs;
use crate::sys::git::{self, Repository};

/// The most content that one checkpoint copies, apart from extra files. Small files go first.
pub const MAX_COPIED_BYTES: u64 = 1 << 30;
/// How long copying goes on after an interruption. That is enough for the usual few changed files.
const INTERRUPT_GRACE_PERIOD: Duration = Duration::from_millis(150);

/// The choices for taking one checkpoint.
#[derive(Clone, Copy)]
pub struct CaptureOptions<'a> {
    pub extra_files: Option<&'a dyn ExtraFiles>,
    /// Once this returns true, the contents that have yet to be copied are soon left unsaved.
    pub is_interrupted: &'a dyn Fn() -> bool,
}

impl CaptureOptions<'_> {
    /// The options for a checkpoint of the work tree alone, which nothing interrupts.
    pub const WORK_TREE: Self = Self { extra_files: None, is_interrupted: &|| false };
}

impl CheckpointStore {
    /// Creates a store in `dir`, and takes its first checkpoint. The caller has to save that.
    pub async fn create(
        env: &Env,
        dir: &Path,
        coverage: Coverage,
        is_interrupted: &dyn Fn() -> bool,
    ) -> Result<Self> {
        let listed_at = SystemTime::now();
        let ignored_at_start = &BTreeSet::new();
        let walk = Walk {
            coverage: &coverage,
            store_dir: dir,
            is_known: &|_| false,
            ignored_at_start,
            extra_files: None,
        };
        let mut listing = walk.run();

        // Git is asked after the walk. If a file changes in between, its state in the listing is
        // out of date, and so the next checkpoint reads it again.
        let mut commits = Vec::new();
        let mut blobs = HashMap::new();
        let repositories = find_repositories(env, &coverage, &listing);
        for repository in &repositories {
            let (commit, tracked_files) = committed::read_repository(env, repository).await?;
            for file in tracked_files {
                let Some(path) = path_in_checkpoint(&coverage, repository, file.path) else {
                    continue;
                };
                listing.include(&coverage, &path);
                if let Some(blob) = file.unchanged_blob.filter(|_| commit.is_some()) {
                    blobs.insert(path, blob);
                }
            }
            commits.extend(commit);
        }

        fs::create_private_dir(dir)?;
        let origin = Origin {
            coverage,
            ignored: std::mem::take(&mut listing.ignored),
            has_asked_git: !repositories.is_empty(),
            commits,
            checkpoint: Checkpoint::default(),
        };
        let mut store =
            Self { env: env.clone(), dir: dir.to_owned(), origin, pack: Pack::open(dir)? };
        let mut checkpoint = build_checkpoint(listing, listed_at, |path, _| {
            blobs.remove(path).map_or(Content::NotSaved, Content::Committed)
        });
        let unsaved_paths = checkpoint.unsaved_paths().into_iter().cloned().collect();
        let options = CaptureOptions { extra_files: None, is_interrupted };
        store.copy_contents(&mut checkpoint, unsaved_paths, options)?;
        store.origin.checkpoint = checkpoint;
        Ok(store)
    }

    /// Takes a checkpoint. It reads only the files that may have changed since `previous`.
    pub async fn capture(
        &mut self,
        previous: &Checkpoint,
        options: CaptureOptions<'_>,
    ) -> Result<Checkpoint> {
        let listed_at = SystemTime::now();
        let listing = self.list_files(previous, options.extra_files);

        let mut unread_paths = Vec::new();
        let mut checkpoint = build_checkpoint(listing, listed_at, |path, listed| {
            let earlier = previous.files.get(path);
            let unchanged = earlier.filter(|file| file.is_unchanged(listed.stat));
            let content = unchanged.map(|file| file.content.clone());
            let is_wanted_now = content == Some(Content::NotSaved) && self.must_save(path, options);
            if content.is_none() || is_wanted_now {
                unread_paths.push(path.clone());
            }
            content.unwrap_or(Content::NotSaved)
        });

        let as_committed = self.find_files_as_committed(&checkpoint, &unread_paths).await?;
        unread_paths.retain(|path| !as_committed.contains(path));
        for path in as_committed {
            if let Some(file) = checkpoint.files.get_mut(&path) {
                file.content = self.start().files[&path].content.clone();
            }
        }
        self.copy_contents(&mut checkpoint, unread_paths, options)?;
        Ok(checkpoint)
    }

    fn list_files(&self, previous: &Checkpoint, extra_files: Option<&dyn ExtraFiles>) -> Listing {
        let Origin { coverage, ignored, checkpoint: start, .. } = &self.origin;
        let is_known = |path: &FilePath| {
            start.files.contains_key(path)
                || previous.files.get(path).is_some_and(|file| !file.is_extra)
        };
        let walk = Walk {
            coverage,
            store_dir: &self.dir,
            is_known: &is_known,
            ignored_at_start: ignored,
            extra_files,
        };
        let mut listing = walk.run();

        // The walk has seen every file that is not inside a folder that it left out.
        for dir in listing.ignored.clone() {
            for checkpoint in [start, previous] {
                for (path, file) in checkpoint.files_in(&dir) {
                    if !file.is_extra {
                        listing.include(coverage, path);
                    }
                }
            }
        }
        listing
    }

    /// Returns those of `paths` that were as committed at the start, and are so now. Such a file
    /// has only been touched, or has been changed and changed back.
    async fn find_files_as_committed(
        &self,
        checkpoint: &Checkpoint,
        paths: &[FilePath],
    ) -> Result<HashSet<FilePath>> {
        let mut blobs = HashMap::new();
        for path in paths {
            let stat = checkpoint.files[path].stat;
            if let Some(original) = self.start().files.get(path)
                && let Content::Committed(blob) = &original.content
                && original.stat.size == stat.size
                && !stat.is_symlink()
            {
                blobs.insert(path, blob.as_str());
            }
        }

        let mut as_committed = HashSet::new();
        for (commit, members) in self.group_by_commit(blobs.keys().copied()) {
            let scratch_dir = self.scratch_dir()?;
            let files =
                members.iter().map(|(path, inner)| (inner.as_path(), blobs[path])).collect();
            let matching =
                commit.files_matching_blobs(&self.env, scratch_dir.path(), files).await?;
            let matching: HashSet<&Path> = matching.into_iter().collect();
            for (path, path_in_repository) in &members {
                if matching.contains(path_in_repository.as_path()) {
                    as_committed.insert((*path).clone());
                }
            }
        }
        Ok(as_committed)
    }

    /// Reads the files at `paths`, and gives them their contents in `checkpoint`.
    fn copy_contents(
        &mut self,
        checkpoint: &mut Checkpoint,
        mut paths: Vec<FilePath>,
        options: CaptureOptions<'_>,
    ) -> Result<()> {
        let interrupted_at = OnceCell::new();
        let should_stop = || {
            (options.is_interrupted)()
                && interrupted_at.get_or_init(Instant::now).elapsed() > INTERRUPT_GRACE_PERIOD
        };
        paths.sort_by_cached_key(|path| checkpoint.files[path].stat.size);
        let mut copied_bytes = 0;
        for path in paths {
            if should_stop() {
                break;
            }
            let Some(file) = checkpoint.files.get_mut(&path) else { continue };
            let full_path = self.root().join(&path);
            copied_bytes += file.stat.size;
            if file.stat.is_symlink() {
                let target = full_path.read_link().io_context("read", &full_path)?;
                file.content = Content::Link(target.into());
            } else if copied_bytes <= MAX_COPIED_BYTES || self.must_save(&path, options) {
                file.content = self.pack.add(&full_path, &should_stop)?;
            }
        }
        Ok(())
    }

    fn must_save(&self, path: &Path, options: CaptureOptions<'_>) -> bool {
        options.extra_files.is_some_and(|files| files.contains(&self.root().join(path)))
    }
}

/// Turns a listing into a checkpoint, with the content that `content_of` gives for each file.
fn build_checkpoint(
    listing: Listing,
    listed_at: SystemTime,
    mut content_of: impl FnMut(&FilePath, &ListedFile) -> Content,
) -> Checkpoint {
    let files = listing.files.into_iter().map(|(path, listed)| {
        let content = content_of(&path, &listed);
        let ListedFile { stat, is_extra } = listed;
        (path, FileState { stat, content, is_extra, is_racy: stat.is_racy_at(listed_at) })
    });
    Checkpoint { files: files.collect(), ignored: listing.ignored }
}

/// Returns the repository around the work tree, followed by its submodules.
///
/// Any other nested repository is left out, so its files are copied. Its commits are inside the
/// work tree, and could be deleted along with the files.
fn find_repositories(env: &Env, coverage: &Coverage, listing: &Listing) -> Vec<Repository> {
    if !coverage.has_work_tree || !git::is_installed(env) {
        return Vec::new();
    }
    let Some(outer) = Repository::discover(&coverage.root) else { return Vec::new() };
    let nested = listing.nested_repositories.iter().filter_map(|dir| Repository::open(dir));
    let submodules: Vec<_> =
        nested.filter(|repository| repository.common_dir.starts_with(&outer.common_dir)).collect();
    [vec![outer], submodules].concat()
}

/// Converts the path of a tracked file to the path that a checkpoint has for it. Returns `None` if
/// the file is outside the covered folder.
fn path_in_checkpoint(
    coverage: &Coverage,
    repository: &Repository,
    path: FilePath,
) -> Option<FilePath> {
    if repository.root.as_os_str() == coverage.root.as_os_str() {
        return Some(path);
    }
    repository.root.join(path).strip_prefix(&coverage.root).ok().map(FilePath::from)
}
