//! Restores a project's settings files for Claude Code and Gemini at the end of a run.
//!
//! Cybervisor never edits these files, but an agent can, and could use that to loosen its own
//! permissions permanently.

use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use super::{HOOKS_DIR, RunDir};
use crate::error::{Error, IoContext, Result};
use crate::model::limits;
use crate::sys::fs;

/// The ids of the protected settings files. [`settings_path`] maps each id to its path.
const SETTINGS_IDS: [&str; 3] = ["claude", "claude-local", "gemini"];

/// The end of the name of a copy that holds a settings file as it was when the run began.
const SNAPSHOT_SUFFIX: &str = ".snapshot.json";
/// The end of the name of a copy that holds a settings file after it was changed.
const CHANGED_SUFFIX: &str = ".changed.json";

/// The state of one settings file at the start of a run.
pub struct AgentSettingsSnapshot {
    /// The id of the file, which is one of [`SETTINGS_IDS`].
    settings_id: &'static str,
    /// The path, without the suffix, of the file's snapshot copy and of its changed copy.
    copy_prefix: String,
    /// The file's directory, with symlinks resolved.
    real_dir: PathBuf,
    /// The target of the file if it is a symlink, as dotfiles often are.
    link_target: Option<PathBuf>,
    /// The file's bytes and permissions, or `None` if it does not exist.
    content: Option<(Vec<u8>, Permissions)>,
}

impl AgentSettingsSnapshot {
    /// Takes a snapshot of every protected settings file, and saves a copy of each one that exists.
    ///
    /// `snapshot_id` becomes part of the copies' names, and must be unique to this process.
    pub fn capture_all(run_dir: &RunDir, snapshot_id: &str) -> Result<Vec<Self>> {
        let mut snapshots = Vec::new();
        for settings_id in SETTINGS_IDS {
            snapshots.push(Self::capture(run_dir, settings_id, snapshot_id)?);
        }
        Ok(snapshots)
    }

    fn capture(run_dir: &RunDir, settings_id: &'static str, snapshot_id: &str) -> Result<Self> {
        let path = run_dir.root.join(settings_path(settings_id));
        let real_dir = real_parent_dir(&path);
        let link_target = path.read_link().ok();
        let bytes = read_if_regular_file(&path)?;
        let permissions = path.metadata().ok().map(|metadata| metadata.permissions());
        let snapshot = Self {
            settings_id,
            copy_prefix: format!("{HOOKS_DIR}/{settings_id}.{snapshot_id}"),
            real_dir,
            link_target,
            content: bytes.zip(permissions),
        };
        snapshot.save_snapshot_copy(run_dir)?;
        Ok(snapshot)
    }

    /// Restores the settings file if it has changed, and in that case returns a warning for the
    /// user.
    pub fn restore(&self, run_dir: &RunDir) -> Result<Option<String>> {
        let relative_path = settings_path(self.settings_id);
        let path = run_dir.root.join(&relative_path);
        let snapshot_copy = self.copy_path(SNAPSHOT_SUFFIX);
        let current_bytes = read_if_regular_file(&path)?;
        let link_changed = path.read_link().ok() != self.link_target;
        if current_bytes.as_deref() == self.original_bytes() && !link_changed {
            run_dir.remove_if_exists(snapshot_copy.as_ref())?;
            return Ok(None);
        }

        // The snapshot copy is written again, because the agent could have changed the copy too.
        self.save_snapshot_copy(run_dir)?;
        let changed_copy = self.copy_path(CHANGED_SUFFIX);
        save_copy(run_dir, &changed_copy, current_bytes.as_deref().unwrap_or_default())?;
        if real_parent_dir(&path) != self.real_dir {
            let message =
                format!("{relative_path} now leads to another folder, so it was not restored");
            return Err(Error::failed(message).hint(format!("check it against {snapshot_copy}")));
        }

        std::fs::create_dir_all(&self.real_dir).io_context("create", &self.real_dir)?;
        if link_changed {
            let _ = std::fs::remove_file(&path);
            if let Some(target) = &self.link_target {
                symlink(target, &path).io_context("restore", &path)?;
            }
        }
        if let Some((bytes, permissions)) = &self.content {
            fs::write_atomic_with(&path, permissions.mode(), |file| file.write_all(bytes))?;
        } else if path.exists() {
            fs::remove(&fs::canonicalize_lenient(&path))?;
        }
        Ok(Some(format!(
            "{relative_path} changed during the run, and is restored; the changed version is \
             {changed_copy}"
        )))
    }

    /// Checks the snapshot copies that a killed run left behind. Removes those that still match
    /// their settings file, and returns a warning for each one that does not.
    ///
    /// These snapshots are never restored, because restoring would undo any edits that the user
    /// has made since the run was killed.
    pub fn check_stale_snapshots(run_dir: &RunDir) -> Result<Vec<String>> {
        let mut warnings = Vec::new();
        let hooks_dir = run_dir.symlink_free_path(HOOKS_DIR.as_ref())?;
        for snapshot_copy in fs::list_dir(&hooks_dir) {
            let file_name = snapshot_copy.file_name().unwrap_or_default().to_string_lossy();
            let Some(stem) = file_name.strip_suffix(SNAPSHOT_SUFFIX) else { continue };
            let settings_id = SETTINGS_IDS.iter().find(|id| stem.starts_with(&format!("{id}.")));
            let Some(settings_id) = settings_id else { continue };

            let relative_path = settings_path(settings_id);
            let current_bytes = read_if_regular_file(&run_dir.root.join(&relative_path))?;
            let changed_copy = format!("{HOOKS_DIR}/{stem}{CHANGED_SUFFIX}");
            // A changed copy means that this change has already been reported.
            if run_dir.root.join(&changed_copy).exists() {
                continue;
            }
            if read_if_regular_file(&snapshot_copy)? == current_bytes {
                fs::remove(&snapshot_copy)?;
                continue;
            }
            save_copy(run_dir, &changed_copy, &current_bytes.unwrap_or_default())?;
            warnings.push(format!(
                "{relative_path} has changed since a killed run began, and is left as it is; its \
                 old content is in {HOOKS_DIR}/{file_name}"
            ));
        }
        Ok(warnings)
    }

    fn original_bytes(&self) -> Option<&[u8]> {
        self.content.as_ref().map(|(bytes, _permissions)| bytes.as_slice())
    }

    fn copy_path(&self, suffix: &str) -> String {
        format!("{}{suffix}", self.copy_prefix)
    }

    /// Saves a copy of the file's original content, if the file existed.
    fn save_snapshot_copy(&self, run_dir: &RunDir) -> Result<()> {
        if let Some(bytes) = self.original_bytes() {
            save_copy(run_dir, &self.copy_path(SNAPSHOT_SUFFIX), bytes)?;
        }
        Ok(())
    }
}

/// Returns the path of a settings file, relative to the project.
fn settings_path(settings_id: &str) -> String {
    match settings_id.strip_suffix("-local") {
        Some(agent) => format!(".{agent}/settings.local.json"),
        None => format!(".{settings_id}/settings.json"),
    }
}

/// Returns the directory that contains `path`, with symlinks resolved.
fn real_parent_dir(path: &Path) -> PathBuf {
    fs::canonicalize_lenient(&path.with_file_name(""))
}

/// Writes a copy of a settings file. Only its owner can read it, because settings can hold secrets.
fn save_copy(run_dir: &RunDir, path: &str, bytes: &[u8]) -> Result<()> {
    let full_path = run_dir.prepare_file_path(path)?;
    fs::write_atomic(&full_path, bytes)
}

fn read_if_regular_file(path: &Path) -> Result<Option<Vec<u8>>> {
    if !path.is_file() {
        return Ok(None);
    }
    fs::read_if_exists(path, limits::AGENT_CONFIG_BYTES)
}
