//! Overlays: generated folders outside the repository, which never change once they exist.
//!
//! ```text
//! workspaces/KEY/overlays/NAME/         named after its contents, so launches share it safely
//! workspaces/KEY/launches/PROCESS       the names of the overlays that this process uses
//! workspaces/KEY/launches/PROCESS.ID    likewise for one of its sessions, if it is a worker
//! workspaces/KEY/launches/PROCESS.XXX/  an overlay that it is building or removing
//! ```
//!
//! A launch records its use before it looks for the overlay, and collection reads the records
//! under the same lock, so nothing in use is ever removed.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, FileType, statat};
use tempfile::TempDir;

use crate::error::{IoContext, Result};
use crate::model::skill::SkillFiles;
use crate::model::text;
use crate::sys::dirs::Dirs;
use crate::sys::fs::{self, FileAccess, age, list_dir, modified_at};
use crate::sys::process::ProcessId;

const OVERLAYS: &str = "overlays";
const LAUNCHES: &str = "launches";
/// Starts the name of an overlay that may hold notes.
const PROMPT_PREFIX: &str = "launch-";

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// Each workspace keeps this many unused overlays for this long, as the next launch may want them.
const SPARES: usize = 8;
const SPARE_FOR: Duration = DAY.saturating_mul(7);

/// The overlays of one workspace, as used by this process.
#[derive(Debug)]
pub struct OverlayStore {
    cache: PathBuf,
    workspace: PathBuf,
    process: ProcessId,
    /// The name of the file that lists what is in use.
    record: String,
}

impl OverlayStore {
    pub fn new(dirs: &Dirs, workspace_id: &str) -> Result<Self> {
        let workspace = dirs.cache.join("workspaces").join(text::short_digest([workspace_id]));
        let process = ProcessId::current()?;
        Ok(Self { cache: dirs.cache.clone(), workspace, process, record: process.to_string() })
    }

    /// A worker outlives its sessions' turns, so each holds its own overlays, until [`Self::release`].
    pub fn for_session(self, session: Option<String>) -> Self {
        let Some(session) = session else { return self };
        Self { record: format!("{}.{}", self.process, text::short_digest([session])), ..self }
    }

    pub fn release(&self) {
        let _ = fs::remove(&self.workspace.join(LAUNCHES).join(&self.record));
    }

    pub fn folder(&self) -> PathBuf {
        self.workspace.join(OVERLAYS)
    }

    /// The overlay that holds `files`, and with a `base` all of that overlay too.
    pub fn publish(&self, files: &SkillFiles, base: Option<&Path>) -> Result<PathBuf> {
        let base_name = base.and_then(Path::file_name).unwrap_or_default();
        let name = text::short_digest([files.version().as_bytes(), base_name.as_encoded_bytes()]);
        let overlay = self.acquire(&format!("{PROMPT_PREFIX}{name}"), files.0.keys())?;
        if overlay.exists() {
            return Ok(overlay);
        }
        let draft = self.new_draft()?;
        base.map(|base| draft.share(base)).transpose()?;
        draft.add("", files)?;
        draft.commit(overlay)
    }

    /// Keeps the overlay of this name from collection, and answers where it is or will be.
    /// One that lost any of its `vital` files, to a cache cleaner or a power cut, is discarded.
    pub fn acquire(
        &self,
        name: &str,
        vital: impl IntoIterator<Item = impl AsRef<Path>>,
    ) -> Result<PathBuf> {
        let _lock = fs::lock_dir(&self.workspace)?;
        let record = self.launches()?.join(&self.record);
        let file = File::options().create(true).append(true).open(&record);
        file.and_then(|mut file| file.write_all(format!("{name}\n").as_bytes()))
            .io_context("write", &record)?;

        let overlay = self.folder().join(name);
        if let Ok(handle) = File::open(&overlay) {
            handle.set_modified(SystemTime::now()).io_context("touch", &overlay)?;
            let is_there = |path: &Path| {
                statat(&handle, path, AtFlags::empty()).is_ok_and(|file| {
                    FileType::from_raw_mode(file.st_mode).is_file() && file.st_size > 0
                })
            };
            if !vital.into_iter().all(|path| is_there(path.as_ref())) {
                self.discard(&overlay)?;
            }
        }
        Ok(overlay)
    }

    pub fn new_draft(&self) -> Result<OverlayDraft> {
        fs::create_private_dir(&self.folder())?;
        let launches = self.launches()?;
        let draft = TempDir::with_prefix_in(format!("{}.", self.process), &launches);
        Ok(OverlayDraft(draft.io_context("write in", &launches)?))
    }

    /// Removes what no launch needs: here each time, and in the other workspaces once a day.
    /// A failure costs only disk space, so it does not stop a launch.
    pub fn collect_garbage(&self) {
        let stamp = self.cache.join("collected");
        let workspaces = if age(&stamp) > DAY && std::fs::write(&stamp, "\n").is_ok() {
            list_dir(&self.cache.join("workspaces"))
        } else {
            vec![self.workspace.clone()]
        };
        // The Python cyborgy keeps its own folders beside ours.
        for workspace in workspaces.iter().filter(|workspace| workspace.join(LAUNCHES).is_dir()) {
            if let Err(error) = self.collect_in(workspace, |_| false) {
                tracing::warn!(%error, "cannot collect old overlays");
            }
        }
    }

    /// Removes the overlays of every workspace that may hold notes, unless a launch still uses them.
    pub fn discard_unused_prompts(&self) -> Result<()> {
        let is_prompt = |overlay: &Path| {
            overlay
                .file_name()
                .is_some_and(|name| name.to_string_lossy().starts_with(PROMPT_PREFIX))
        };
        let mut workspaces = list_dir(&self.cache.join("workspaces"));
        workspaces.retain(|workspace| workspace.join(LAUNCHES).is_dir());
        workspaces.iter().try_for_each(|workspace| self.collect_in(workspace, is_prompt))
    }

    fn collect_in(&self, workspace: &Path, is_unwanted: fn(&Path) -> bool) -> Result<()> {
        let _lock = fs::lock_dir(workspace)?;
        let mut in_use = BTreeSet::new();
        for launch in list_dir(&workspace.join(LAUNCHES)) {
            if self.process.owner_may_be_alive(&launch) {
                let names = std::fs::read_to_string(&launch).unwrap_or_default();
                in_use.extend(names.lines().map(OsString::from));
            } else {
                fs::remove(&launch)?;
            }
        }

        let mut unused = list_dir(&workspace.join(OVERLAYS));
        unused.retain(|overlay| overlay.file_name().is_some_and(|name| !in_use.contains(name)));
        unused.sort_by_cached_key(|overlay| Reverse(modified_at(overlay)));
        for (newer, overlay) in unused.iter().enumerate() {
            if newer >= SPARES || age(overlay) > SPARE_FOR || is_unwanted(overlay) {
                self.discard(overlay)?;
            }
        }
        Ok(())
    }

    /// Takes it away in one step, so that a kill cannot leave half of it under its name.
    fn discard(&self, overlay: &Path) -> Result<()> {
        let OverlayDraft(bin) = self.new_draft()?;
        std::fs::rename(overlay, bin.path().join("old")).io_context("remove", overlay)
    }

    fn launches(&self) -> Result<PathBuf> {
        let launches = self.workspace.join(LAUNCHES);
        fs::create_private_dir(&launches).map(|()| launches)
    }
}

/// An overlay that is being built.
pub struct OverlayDraft(TempDir);

impl OverlayDraft {
    pub fn add(&self, folder: &str, files: &SkillFiles) -> Result<()> {
        fs::write_files(&self.0.path().join(folder), files, FileAccess::ReadOnly)
    }

    /// Takes in another overlay by hard links: agents distrust symlinks that leave a plugin.
    fn share(&self, base: &Path) -> Result<()> {
        for entry in walkdir::WalkDir::new(base).min_depth(1) {
            let entry = entry.io_context("read", base)?;
            let copy = self.0.path().join(entry.path().strip_prefix(base).unwrap_or(entry.path()));
            let made = if entry.file_type().is_dir() {
                std::fs::create_dir(&copy)
            } else {
                std::fs::hard_link(entry.path(), &copy)
            };
            made.io_context("create", &copy)?;
        }
        Ok(())
    }

    /// Moves it into place, unless another launch has just put the same there.
    pub fn commit(self, overlay: PathBuf) -> Result<PathBuf> {
        match std::fs::rename(self.0.path(), &overlay) {
            Err(_) if overlay.is_dir() => Ok(overlay),
            moved => moved.io_context("create", &overlay).map(|()| overlay),
        }
    }
}
