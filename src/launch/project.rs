//! Writes skills into a project, in an agent's own layout, for people who want to commit them.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::ownership_marker::OwnershipMarker;
use crate::agent::Agent;
use crate::client::AppContext;
use crate::error::{ErrorKind, Result};
use crate::model::name::Name;
use crate::model::skill::may_hold_secrets;
use crate::skills::checkout;
use crate::sys::{fs, git};

/// A report of what happened to one file or folder of the project.
#[derive(Debug, Serialize)]
pub struct FileChange {
    /// The path of the file or folder, relative to the project root.
    pub name: PathBuf,
    pub change: FileChangeKind,
}

/// The action that was taken on a file or folder.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FileChangeKind {
    Written,
    /// The file or folder already had the right contents.
    Unchanged,
    Removed,
    /// The file or folder was left alone, because someone edited it or another tool wrote it.
    Kept,
    /// The file was not written, because it may hold secrets.
    LeftOut,
}

/// An installer that writes and removes one agent's skills in a project.
pub struct ProjectInstaller<'a> {
    app: &'a AppContext,
    agent: &'a Agent,
    /// The root folder of the project.
    pub root: PathBuf,
}

impl<'a> ProjectInstaller<'a> {
    /// The command with which a committed config starts Cyborgy. It is looked up on PATH, because
    /// each machine may have the binary in a different place.
    pub const PORTABLE_COMMAND: &'static str = "cyborgy";

    /// Returns an installer for the project that contains the current directory.
    pub fn for_current_dir(app: &'a AppContext, agent: &'a Agent) -> Result<Self> {
        Ok(Self { app, agent, root: git::project_root(app.env.cwd()?) })
    }

    /// Writes a version of a skill into the project, without the files that may hold secrets.
    /// Returns a change for each file that was left out, followed by one for the skill's folder.
    pub async fn write_skill(&self, name: &Name, version: &str) -> Result<Vec<FileChange>> {
        let folder = self.skills_folder().join(name.as_str());
        fs::require_inside(&self.root, &folder)?;
        let files = self.app.client()?.skill_files(name, version).await?;
        let relative_folder = folder.strip_prefix(&self.root).unwrap_or(&folder);
        let mut files =
            files.normalized(name, relative_folder, self.agent.native_setup.skill_keys)?;
        let secret_files = files.0.extract_if(.., |path, _| may_hold_secrets(path));
        let mut changes: Vec<_> = secret_files
            .map(|(path, _)| self.file_change(&folder.join(path), FileChangeKind::LeftOut))
            .collect();

        let change = if checkout::read(&folder).is_ok_and(|existing| existing.files == files) {
            FileChangeKind::Unchanged
        } else {
            let force = false;
            match checkout::write(&folder, name, &files, force) {
                Ok(()) => {
                    let no_detail = "";
                    OwnershipMarker::for_path(&self.app.dirs, &folder).write(no_detail)?;
                    FileChangeKind::Written
                }
                Err(error) if error.kind == ErrorKind::Conflict => FileChangeKind::Kept,
                Err(error) => return Err(error),
            }
        };
        changes.push(self.file_change(&folder, change));
        Ok(changes)
    }

    /// Removes the skills that Cyborgy on this machine wrote into the project and that are not in
    /// `wanted`. A skill that someone has edited is kept.
    pub fn remove_other_skills(&self, wanted: &[&Name]) -> Result<Vec<FileChange>> {
        let mut changes = Vec::new();
        for folder in fs::list_dir(&self.skills_folder()) {
            let marker = OwnershipMarker::for_path(&self.app.dirs, &folder);
            let name = folder.file_name().and_then(|name| name.to_str()?.parse::<Name>().ok());
            let Some(name) = name else {
                continue;
            };
            if wanted.contains(&&name) || marker.read().is_none() {
                continue;
            }

            let was_removed = fs::require_inside(&self.root, &folder).is_ok()
                && checkout::remove_if_clean(&folder, &name)?;
            let change = if was_removed { FileChangeKind::Removed } else { FileChangeKind::Kept };
            changes.push(self.file_change(&folder, change));
            marker.remove();
        }
        Ok(changes)
    }

    /// Returns the report of a change to `path`, with the path made relative to the project root.
    pub fn file_change(&self, path: &Path, change: FileChangeKind) -> FileChange {
        FileChange { name: path.strip_prefix(&self.root).unwrap_or(path).to_owned(), change }
    }

    fn skills_folder(&self) -> PathBuf {
        self.root.join(self.agent.native_config.project_skills_dir)
    }
}
