//! Puts back the files in writable folders that could run code later, or sway a run's verdict.
//!
//! A step is one turn of an agent, or one script. The files are saved in a checkpoint before it, and
//! compared after it. All of this is kept in Cyborgy's data folder, which the sandbox hides:
//!
//! ```text
//! protected/steps/WORK_TREE/STEP/   the checkpoint of a step that is under way, or was killed
//! protected/changed/ID/             the versions that were replaced
//! protected/restored/FILE           what a file was last put back to
//! ```

mod git_config;
mod git_files;
mod harmless;
mod paths;

use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use self::git_config::ConfigChange;
pub(super) use self::paths::{ProtectedPaths, Scope};
use super::Sandbox;
use super::work_tree::WorkTree;
use crate::checkpoint::{CheckpointStore, FilePath};
use crate::client::AppContext;
use crate::error::{Error, Result};
use crate::model::{limits, text};
use crate::sys::dirs::Dirs;
use crate::sys::env::Env;
use crate::sys::git::{self, Repository};
use crate::sys::process::ProcessId;
use crate::sys::{self, fs};

/// The name under which a [`StepRecord`] is saved beside its checkpoint.
const STEP_RECORD_NAME: &str = "step";

/// The protected files as they were before a step. Dropping this puts them back, so that happens
/// however the step ends. The step's processes should be gone by then.
pub struct ProtectedFiles {
    sandbox: Sandbox,
    step: SavedStep,
    /// The commit that was checked out before the step, if that is known.
    head_commit: Option<String>,
}

/// The checkpoint of one step.
struct SavedStep {
    env: Env,
    /// The folder `protected` in Cyborgy's data folder.
    base_dir: PathBuf,
    dir: PathBuf,
    store: CheckpointStore,
    record: StepRecord,
}

#[derive(Serialize, Deserialize)]
struct StepRecord {
    paths: ProtectedPaths,
    began_at: Timestamp,
    /// Whether the run's records have been put back since the supervisor was killed.
    has_restored_records: bool,
}

/// A note that a file was put back. Steps that overlap see each other's changes, and without this
/// note, the later one would take the putting back for a change, and undo it.
#[derive(Serialize, Deserialize)]
struct RestoreNote {
    /// The time at which the step that put the file back had begun.
    step_began_at: Timestamp,
    restored_at: Timestamp,
    /// The result of [`digest_of_file`] afterwards.
    digest: String,
}

impl ProtectedFiles {
    pub(super) fn save(sandbox: &Sandbox, paths: ProtectedPaths) -> Result<Self> {
        let state = &*sandbox.0;
        let name = format!("{}.{:08x}", ProcessId::current()?, sys::random_u32()?);
        let dir = steps_dir(&state.dirs, &state.work_tree).join(name);
        let record = StepRecord { paths, began_at: Timestamp::now(), has_restored_records: false };
        let store =
            CheckpointStore::create_for_files(&state.env, &dir, &record.paths.list_files())?;
        store.save_state_unsynced(STEP_RECORD_NAME, &record)?;
        let base_dir = base_dir(&state.dirs);
        let step = SavedStep { env: state.env.clone(), base_dir, dir, store, record };
        Ok(Self { sandbox: sandbox.clone(), step, head_commit: head_commit(&state.work_tree) })
    }

    /// Puts back the files that have changed, and leaves a notice about them in the sandbox. Fails
    /// if one of them cannot be put back.
    pub fn restore(&mut self) -> Result<()> {
        let changed_paths = self.step.find_changes()?;
        if changed_paths.is_empty() {
            return Ok(());
        }
        let kept_dir = self.step.put_back(&changed_paths)?;
        let remaining_paths = self.step.find_changes()?;
        let work_tree = &self.sandbox.0.work_tree;
        if !remaining_paths.is_empty() {
            let message = format!(
                "these files could run code later, have changed, and cannot be put back: {}",
                format_files(work_tree, &remaining_paths)
            );
            return Err(Error::failed(message).hint("check them before you use Git or an agent"));
        }

        let mut message = format!(
            "These files could run code later or sway a verdict, so their changes were undone: {}.",
            format_files(work_tree, &changed_paths)
        );
        if kept_dir.exists() {
            message += &format!(" The changed versions are in {}.", kept_dir.display());
        }
        message += " If a change is meant, name its file with `--allow-write`.";
        let may_be_committed = |path: &FilePath| {
            let path = to_absolute(path);
            path.starts_with(&work_tree.root) && !path.starts_with(&work_tree.common_git_dir)
        };
        if changed_paths.iter().any(may_be_committed) && head_commit(work_tree) != self.head_commit
        {
            message += " HEAD has moved too, and its commit may have other versions of these files: \
                        look at `git diff HEAD` before you commit or push.";
        }
        let mut findings = self.sandbox.findings();
        findings.add_change(self.step.env.secrets().masked(&message));
        findings.restored_paths.extend(changed_paths.iter().map(|path| to_absolute(path)));
        Ok(())
    }
}

impl Drop for ProtectedFiles {
    fn drop(&mut self) {
        match self.restore() {
            Ok(()) => {
                let _ = fs::remove(&self.step.dir);
            }
            // The checkpoint stays, so that a later run or turn reports the files again.
            Err(error) => self.sandbox.findings().add_change(error.to_string()),
        }
    }
}

/// Puts back the records of a run in the current folder's work tree whose supervisor was killed
/// during a step. Only the agent can have changed them.
pub fn restore_records_of_killed_runs(app: &AppContext) -> Result<()> {
    for dir in interrupted_step_dirs(app, &WorkTree::around(&app.env)?)? {
        if let Some(mut step) = SavedStep::open(app, &dir) {
            step.restore_records()?;
        }
    }
    Ok(())
}

/// Deals with the steps in the current folder's work tree whose supervisor was killed.
///
/// A run's records are put back. Any other change may be the user's own by now, so it is left as it
/// is, and this fails once to have the user look at it.
pub fn check_interrupted_steps(app: &AppContext) -> Result<()> {
    let work_tree = WorkTree::around(&app.env)?;
    for dir in interrupted_step_dirs(app, &work_tree)? {
        // A checkpoint that is incomplete belongs to a step that never began.
        let result = match SavedStep::open(app, &dir) {
            Some(mut step) => step.check_after_kill(&work_tree),
            None => Ok(()),
        };
        let _ = fs::remove(&dir);
        result?;
    }
    Ok(())
}

fn interrupted_step_dirs(app: &AppContext, work_tree: &WorkTree) -> Result<Vec<PathBuf>> {
    let process = ProcessId::current()?;
    let mut dirs = fs::list_dir(&steps_dir(&app.dirs, work_tree));
    dirs.retain(|dir| !process.owner_may_be_alive(dir));
    Ok(dirs)
}

impl SavedStep {
    fn open(app: &AppContext, dir: &Path) -> Option<Self> {
        let store = CheckpointStore::open(&app.env, dir).ok()??;
        let record = store.load_state(STEP_RECORD_NAME).ok()??;
        let base_dir = base_dir(&app.dirs);
        Some(Self { env: app.env.clone(), base_dir, dir: dir.to_owned(), store, record })
    }

    fn restore_records(&mut self) -> Result<()> {
        if self.record.has_restored_records {
            return Ok(());
        }
        let mut paths = self.find_changes()?;
        // A user who has deleted the records wants to be rid of the run.
        paths.retain(|path| self.is_run_record(path) && to_absolute(path).exists());
        self.put_back(&paths)?;
        self.record.has_restored_records = true;
        self.store.save_state(STEP_RECORD_NAME, &self.record)
    }

    fn is_run_record(&self, path: &Path) -> bool {
        self.record.paths.records.contains(&to_absolute(path).into())
    }

    fn check_after_kill(&mut self, work_tree: &WorkTree) -> Result<()> {
        self.restore_records()?;
        let mut other_paths = self.find_changes()?;
        other_paths.retain(|path| !self.is_run_record(path));
        if other_paths.is_empty() {
            return Ok(());
        }

        let originals_dir = self.new_kept_dir()?;
        fs::create_private_dir(&originals_dir.with_file_name(""))?;
        let copies = self.store.export_copies(self.store.start(), &other_paths)?;
        fs::move_path(&copies.keep(), &originals_dir)?;
        let message = format!(
            "these files could run code later, and have changed in or since a turn that was cut \
             off: {}",
            format_files(work_tree, &other_paths)
        );
        let hint = format!(
            "undo what you did not change yourself, with the originals in {}; then try again",
            originals_dir.display()
        );
        Err(Error::conflict(message).hint(hint))
    }

    /// Returns the paths, relative to `/`, of the files that have to be put back.
    fn find_changes(&mut self) -> Result<Vec<FilePath>> {
        let current = self.store.capture_files(&self.record.paths.list_files())?;
        let changes = self.store.start().changes_to(&current);
        let mut paths: Vec<_> = changes.into_iter().map(|change| change.path).collect();
        if paths.is_empty() {
            return Ok(paths);
        }
        let originals = self.store.export_copies(self.store.start(), &paths)?;
        paths.retain(|path| {
            let full_path = to_absolute(path);
            let original = originals.path().join(path);
            !self.record.paths.was_removed_with_its_dir(&full_path)
                && !harmless::is_harmless_change(&self.env, &full_path, &original)
                && !self.was_restored_by_earlier_step(&full_path)
        });
        Ok(paths)
    }

    /// Makes the files at `paths` as they were before the step, apart from Git's harmless settings.
    /// Returns the folder that has what was in their place, if anything was.
    fn put_back(&self, paths: &[FilePath]) -> Result<PathBuf> {
        let kept_dir = self.new_kept_dir()?;
        let keep = |path: &Path| {
            let destination = kept_dir.join(path.strip_prefix("/").unwrap_or(path));
            fs::create_private_dir(&destination.with_file_name(""))?;
            fs::move_path(path, &destination)
        };
        let originals = self.store.export_copies(self.store.start(), paths)?;
        let mut git_settings_to_keep = Vec::new();
        for path in paths {
            let full_path = to_absolute(path);
            let change = ConfigChange::read(&full_path, &originals.path().join(path));
            let additions = change.map(ConfigChange::into_harmless_additions).unwrap_or_default();
            if !additions.is_empty() {
                git_settings_to_keep.push((full_path, additions));
            }
        }
        self.store.put_in_place(self.store.start(), paths, originals.path(), keep)?;
        for (config, additions) in git_settings_to_keep {
            fs::write_atomic(&config, &git::config_text_with(&config, &additions)?)?;
        }

        for path in paths.iter().map(|path| to_absolute(path)) {
            let note = RestoreNote {
                step_began_at: self.record.began_at,
                restored_at: Timestamp::now(),
                digest: digest_of_file(&path),
            };
            let note_path = self.restore_note_path(&path);
            fs::create_private_dir(&note_path.with_file_name(""))?;
            fs::write_atomic(&note_path, &serde_json::to_vec(&note)?)?;
        }
        Ok(kept_dir)
    }

    /// Returns whether a step that began before this one has made the file as it is now. That step
    /// knows the older, and so the true, state.
    fn was_restored_by_earlier_step(&self, path: &Path) -> bool {
        let json = fs::read_if_exists(&self.restore_note_path(path), limits::CONFIG_FILE_BYTES);
        let note = json.ok().flatten().and_then(|json| serde_json::from_slice(&json).ok());
        note.is_some_and(|RestoreNote { step_began_at, restored_at, digest }| {
            let began_at = self.record.began_at;
            step_began_at < began_at && began_at < restored_at && digest == digest_of_file(path)
        })
    }

    fn restore_note_path(&self, path: &Path) -> PathBuf {
        self.base_dir.join("restored").join(digest_of_path(path))
    }

    /// Returns the path of a folder for versions of files, which does not exist yet.
    fn new_kept_dir(&self) -> Result<PathBuf> {
        let time = Timestamp::now().strftime("%Y%m%d-%H%M%S");
        Ok(self.base_dir.join("changed").join(format!("{time}-{:08x}", sys::random_u32()?)))
    }
}

fn head_commit(work_tree: &WorkTree) -> Option<String> {
    Repository::open(&work_tree.root)?.read_head_commit()
}

fn base_dir(dirs: &Dirs) -> PathBuf {
    dirs.data.join("protected")
}

fn steps_dir(dirs: &Dirs, work_tree: &WorkTree) -> PathBuf {
    base_dir(dirs).join("steps").join(digest_of_path(&work_tree.root))
}

fn to_absolute(path: &Path) -> PathBuf {
    Path::new("/").join(path)
}

fn digest_of_path(path: &Path) -> String {
    text::short_digest([path.as_os_str().as_encoded_bytes()])
}

/// Returns a digest of whether there is anything at `path`, and of its target or its content.
fn digest_of_file(path: &Path) -> String {
    let is_present = path.symlink_metadata().is_ok().to_string();
    let target = path.read_link().unwrap_or_default();
    // Reading something like a named pipe would block forever.
    let content = path.is_file().then(|| fs::read_if_exists(path, limits::AGENT_CONFIG_BYTES));
    let content = content.and_then(Result::ok).flatten().unwrap_or_default();
    text::digest([is_present.as_bytes(), target.as_os_str().as_encoded_bytes(), &content])
}

/// Lists the files of a checkpoint for a message, in the form that `--allow-write` takes.
fn format_files(work_tree: &WorkTree, paths: &[FilePath]) -> String {
    let base_dir = &work_tree.working_dir;
    let full_paths: Vec<_> = paths.iter().map(|path| to_absolute(path)).collect();
    let shown_paths: Vec<_> =
        full_paths.iter().map(|path| path.strip_prefix(base_dir).unwrap_or(path)).collect();
    text::format_paths(&shown_paths)
}
