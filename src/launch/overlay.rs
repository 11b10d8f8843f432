//! Manages overlays, which are generated folders outside the repository that hold a launch's files.
//! An overlay never changes once it exists.
//!
//! The cache directory has this layout:
//!
//! ```text
//! workspaces/KEY/overlays/NAME/         an overlay, named after its contents for safe sharing
//! workspaces/KEY/launches/PROCESS       a usage record: the names of the overlays a process uses
//! workspaces/KEY/launches/PROCESS.ID    the usage record of one session of a worker process
//! workspaces/KEY/launches/PROCESS.XXX/  an overlay that the process is building or removing
//! ```
//!
//! A launch records its use of an overlay before it looks for that overlay. Garbage collection
//! reads the usage records under the same lock, so it never removes an overlay that is in use.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use tempfile::TempDir;

use crate::error::{IoContext, Result};
use crate::model::skill::SkillFiles;
use crate::model::text;
use crate::sys::dirs::Dirs;
use crate::sys::fs::{self, FileAccess, age, has_non_empty_file, list_dir, modified_at};
use crate::sys::process::ProcessId;

const WORKSPACES_DIR: &str = "workspaces";
const OVERLAYS_DIR: &str = "overlays";
const LAUNCHES_DIR: &str = "launches";
/// The file whose modification time says when garbage was last collected in all workspaces.
const FULL_COLLECTION_STAMP_FILE: &str = "collected";
/// The prefix of the names of overlays that may hold a prompt, and therefore notes.
const PROMPT_OVERLAY_PREFIX: &str = "launch-";

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// The time between two garbage collections that cover all workspaces.
const FULL_COLLECTION_INTERVAL: Duration = DAY;
/// The number of unused overlays that each workspace keeps, because a later launch may reuse them.
/// That is enough for every agent to be launched in turn without building one again.
const MAX_UNUSED_OVERLAYS: usize = 16;
/// The time for which an unused overlay is kept after a launch last acquired it.
const MAX_UNUSED_OVERLAY_AGE: Duration = DAY.saturating_mul(7);

/// The overlays of one workspace, as used by this process.
#[derive(Debug)]
pub struct OverlayStore {
    cache_dir: PathBuf,
    /// The workspace's folder inside the cache directory.
    workspace_dir: PathBuf,
    process: ProcessId,
    /// The name of the file that lists the overlays that this process or session uses.
    usage_record_name: String,
    /// Whether the overlays are released when this is dropped, rather than when the process ends.
    is_released_on_drop: bool,
}

impl Drop for OverlayStore {
    fn drop(&mut self) {
        if self.is_released_on_drop {
            let _ =
                fs::remove(&self.workspace_dir.join(LAUNCHES_DIR).join(&self.usage_record_name));
        }
    }
}

impl OverlayStore {
    /// Returns the store for a workspace. It does not create any files.
    pub fn new(dirs: &Dirs, workspace_id: &str) -> Result<Self> {
        let workspace_key = text::short_digest([workspace_id]);
        let process = ProcessId::current()?;
        Ok(Self {
            cache_dir: dirs.cache.clone(),
            workspace_dir: dirs.cache.join(WORKSPACES_DIR).join(workspace_key),
            process,
            usage_record_name: process.to_string(),
            is_released_on_drop: false,
        })
    }

    /// Makes the store hold its overlays only until the store is dropped. This is for a session's
    /// agent, because the process that starts such an agent may keep running for months.
    pub fn until_dropped(mut self) -> Result<Self> {
        self.usage_record_name = format!("{}.{}", self.process, crate::sys::new_id()?);
        self.is_released_on_drop = true;
        Ok(self)
    }

    /// Returns the folder that holds this workspace's overlays.
    pub fn folder(&self) -> PathBuf {
        self.workspace_dir.join(OVERLAYS_DIR)
    }

    /// Returns the path of an overlay that holds `files`, and builds it if it does not exist. If a
    /// `base` overlay is given, the result holds all of that overlay's files too.
    pub fn publish(&self, files: &SkillFiles, base: Option<&Path>) -> Result<PathBuf> {
        let base_name = base.and_then(Path::file_name).unwrap_or_default();
        let digest = text::short_digest([files.version().as_bytes(), base_name.as_encoded_bytes()]);
        let overlay = self.acquire(&format!("{PROMPT_OVERLAY_PREFIX}{digest}"), files.0.keys())?;
        if overlay.exists() {
            return Ok(overlay);
        }

        let draft = self.new_draft()?;
        if let Some(base) = base {
            draft.hard_link_from(base)?;
        }
        let top_folder = "";
        draft.add(top_folder, files)?;
        draft.commit(overlay)
    }

    /// Protects the named overlay from garbage collection, and returns its path, which may not
    /// exist yet.
    ///
    /// A cache cleaner or a power cut can damage an overlay. If any of `required_files` is missing
    /// or empty, the overlay is discarded so that the caller builds it again.
    pub fn acquire(
        &self,
        name: &str,
        required_files: impl IntoIterator<Item = impl AsRef<Path>>,
    ) -> Result<PathBuf> {
        let _lock = fs::lock_dir(&self.workspace_dir)?;
        self.record_usage(name)?;

        let overlay = self.folder().join(name);
        if let Ok(dir) = File::open(&overlay) {
            // Garbage collection takes the modification time as the time of the last use.
            dir.set_modified(SystemTime::now()).io_context("touch", &overlay)?;
            let is_intact =
                required_files.into_iter().all(|path| has_non_empty_file(&dir, path.as_ref()));
            if !is_intact {
                self.discard(&overlay)?;
            }
        }
        Ok(overlay)
    }

    /// Appends an overlay's name to the usage record. The caller must hold the workspace's lock.
    fn record_usage(&self, overlay_name: &str) -> Result<()> {
        let path = self.create_launches_dir()?.join(&self.usage_record_name);
        let mut file =
            File::options().create(true).append(true).open(&path).io_context("write", &path)?;
        file.write_all(format!("{overlay_name}\n").as_bytes()).io_context("write", &path)
    }

    /// Creates an empty temporary folder in which to build an overlay.
    pub fn new_draft(&self) -> Result<OverlayDraft> {
        fs::create_private_dir(&self.folder())?;
        let launches_dir = self.create_launches_dir()?;
        let temp_dir = TempDir::with_prefix_in(format!("{}.", self.process), &launches_dir)
            .io_context("write in", &launches_dir)?;
        Ok(OverlayDraft(temp_dir))
    }

    /// Removes old overlays that no launch uses. Every call covers this workspace, and one call a
    /// day covers all workspaces.
    ///
    /// A failure costs only disk space, so it is logged and does not stop a launch.
    pub fn collect_garbage(&self) {
        let stamp_file = self.cache_dir.join(FULL_COLLECTION_STAMP_FILE);
        let is_full_collection_due = age(&stamp_file) > FULL_COLLECTION_INTERVAL;
        let workspace_dirs = if is_full_collection_due && std::fs::write(&stamp_file, "\n").is_ok()
        {
            list_dir(&self.cache_dir.join(WORKSPACES_DIR))
        } else {
            vec![self.workspace_dir.clone()]
        };
        for workspace_dir in workspace_dirs.iter().filter(|dir| is_overlay_workspace(dir)) {
            let must_discard = |_: &Path| false;
            if let Err(error) = self.collect_garbage_in(workspace_dir, must_discard) {
                tracing::warn!(%error, "cannot collect old overlays");
            }
        }
    }

    /// Removes the overlays that may hold notes from every workspace, except for those that a
    /// launch still uses.
    pub fn discard_unused_prompts(&self) -> Result<()> {
        let mut workspace_dirs = list_dir(&self.cache_dir.join(WORKSPACES_DIR));
        workspace_dirs.retain(|dir| is_overlay_workspace(dir));
        for workspace_dir in &workspace_dirs {
            self.collect_garbage_in(workspace_dir, is_prompt_overlay)?;
        }
        Ok(())
    }

    /// Removes each unused overlay of a workspace that is too old, is beyond the newest
    /// [`MAX_UNUSED_OVERLAYS`], or is selected by `must_discard`. Also removes the usage records
    /// and drafts of processes that have exited.
    fn collect_garbage_in(
        &self,
        workspace_dir: &Path,
        must_discard: fn(&Path) -> bool,
    ) -> Result<()> {
        let _lock = fs::lock_dir(workspace_dir)?;
        let mut in_use = BTreeSet::new();
        for record_or_draft in list_dir(&workspace_dir.join(LAUNCHES_DIR)) {
            if self.process.owner_may_be_alive(&record_or_draft) {
                let names = std::fs::read_to_string(&record_or_draft).unwrap_or_default();
                in_use.extend(names.lines().map(OsString::from));
            } else {
                fs::remove(&record_or_draft)?;
            }
        }

        let mut unused = list_dir(&workspace_dir.join(OVERLAYS_DIR));
        unused.retain(|overlay| overlay.file_name().is_some_and(|name| !in_use.contains(name)));
        unused.sort_by_cached_key(|overlay| Reverse(modified_at(overlay)));
        for (newer_count, overlay) in unused.iter().enumerate() {
            if newer_count >= MAX_UNUSED_OVERLAYS
                || age(overlay) > MAX_UNUSED_OVERLAY_AGE
                || must_discard(overlay)
            {
                self.discard(overlay)?;
            }
        }
        Ok(())
    }

    /// Removes an overlay by renaming it into a temporary folder, which is deleted when dropped.
    /// The rename is atomic, so a killed process cannot leave half an overlay under its name.
    fn discard(&self, overlay: &Path) -> Result<()> {
        let OverlayDraft(trash_dir) = self.new_draft()?;
        std::fs::rename(overlay, trash_dir.path().join("old")).io_context("remove", overlay)
    }

    /// Creates the folder for usage records and drafts if it is missing, and returns its path.
    fn create_launches_dir(&self) -> Result<PathBuf> {
        let launches_dir = self.workspace_dir.join(LAUNCHES_DIR);
        fs::create_private_dir(&launches_dir)?;
        Ok(launches_dir)
    }
}

/// Returns whether a folder under `workspaces/` was made by this module. The Python implementation
/// of Cyborgy keeps its own folders in the same place, and those must be left alone.
fn is_overlay_workspace(dir: &Path) -> bool {
    dir.join(LAUNCHES_DIR).is_dir()
}

fn is_prompt_overlay(overlay: &Path) -> bool {
    let name = overlay.file_name().unwrap_or_default();
    name.to_string_lossy().starts_with(PROMPT_OVERLAY_PREFIX)
}

/// An overlay that is being built in a temporary folder. Dropping it deletes that folder.
pub struct OverlayDraft(TempDir);

impl OverlayDraft {
    /// Writes `files`, as read-only files, into the draft's subfolder `folder`.
    pub fn add(&self, folder: &str, files: &SkillFiles) -> Result<()> {
        fs::write_files(&self.0.path().join(folder), files, FileAccess::ReadOnly)
    }

    /// Adds all files of the overlay `base` as hard links. Symlinks would not do, because agents
    /// distrust symlinks that lead out of a plugin.
    fn hard_link_from(&self, base: &Path) -> Result<()> {
        for entry in walkdir::WalkDir::new(base).min_depth(1) {
            let entry = entry.io_context("read", base)?;
            let relative_path = entry.path().strip_prefix(base).unwrap_or(entry.path());
            let destination = self.0.path().join(relative_path);
            let result = if entry.file_type().is_dir() {
                std::fs::create_dir(&destination)
            } else {
                std::fs::hard_link(entry.path(), &destination)
            };
            result.io_context("create", &destination)?;
        }
        Ok(())
    }

    /// Moves the draft to the path `overlay`, and returns that path.
    pub fn commit(self, overlay: PathBuf) -> Result<PathBuf> {
        let result = std::fs::rename(self.0.path(), &overlay);
        if result.is_err() && overlay.is_dir() {
            // Another launch has just put the same contents there.
            return Ok(overlay);
        }
        result.io_context("create", &overlay)?;
        Ok(overlay)
    }
}
