//! Writes skills into a project, in an agent's own layout, for people who want to commit them.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::ownership_marker::OwnershipMarker;
use crate::agent::Agent;
use crate::backend::AppContext;
use crate::error::{ErrorKind, Result};
use crate::model::name::Name;
use crate::skills::checkout;
use crate::sys::{fs, git};

/// What happened to one file or folder of the project.
#[derive(Debug, Serialize)]
pub struct FileChange {
    /// Its path from the top of the project.
    pub name: PathBuf,
    pub change: FileChangeKind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FileChangeKind {
    Written,
    Unchanged,
    Removed,
    /// It was edited, or another tool wrote it.
    Kept,
    /// It may hold secrets.
    LeftOut,
}

pub struct ProjectInstaller<'a> {
    site: &'a AppContext,
    agent: &'a Agent,
    pub root: PathBuf,
}

impl<'a> ProjectInstaller<'a> {
    /// How a committed config starts us: by PATH, as each machine has us elsewhere.
    pub const PORTABLE_COMMAND: &'static str = "cyborgy";

    pub fn for_current_dir(site: &'a AppContext, agent: &'a Agent) -> Result<Self> {
        Ok(Self { site, agent, root: git::project_root(site.env.cwd()?) })
    }

    pub async fn write_skill(&self, name: &Name, version: &str) -> Result<Vec<FileChange>> {
        let folder = self.skills_folder().join(name.as_str());
        fs::require_inside(&self.root, &folder)?;
        let mut files = self.site.client()?.skill_files(name, version).await?.normalized(name)?;
        let secret = files.0.extract_if(.., |path, _| may_hold_secrets(path));
        let mut touched: Vec<_> = secret
            .map(|(path, _)| self.file_change(&folder.join(path), FileChangeKind::LeftOut))
            .collect();

        let change = if checkout::read(&folder).is_ok_and(|present| present.files == files) {
            FileChangeKind::Unchanged
        } else {
            match checkout::write(&folder, name, &files, false) {
                Ok(()) => OwnershipMarker::for_path(&self.site.dirs, &folder)
                    .write("")
                    .map(|()| FileChangeKind::Written)?,
                Err(error) if error.kind == ErrorKind::Conflict => FileChangeKind::Kept,
                Err(error) => return Err(error),
            }
        };
        touched.push(self.file_change(&folder, change));
        Ok(touched)
    }

    /// Removes the skills that this device wrote here and that are not `wanted`, unless edited.
    pub fn remove_other_skills(&self, wanted: &[&Name]) -> Result<Vec<FileChange>> {
        let mut touched = Vec::new();
        for folder in fs::list_dir(&self.skills_folder()) {
            let receipt = OwnershipMarker::for_path(&self.site.dirs, &folder);
            let name = folder.file_name().and_then(|name| name.to_str()?.parse::<Name>().ok());
            let Some(name) =
                name.filter(|name| !wanted.contains(&name) && receipt.read().is_some())
            else {
                continue;
            };
            let was_removed = fs::require_inside(&self.root, &folder).is_ok()
                && checkout::remove_if_clean(&folder, &name)?;
            touched.push(self.file_change(
                &folder,
                if was_removed { FileChangeKind::Removed } else { FileChangeKind::Kept },
            ));
            receipt.remove();
        }
        Ok(touched)
    }

    pub fn file_change(&self, path: &Path, change: FileChangeKind) -> FileChange {
        FileChange { name: path.strip_prefix(&self.root).unwrap_or(path).to_owned(), change }
    }

    fn skills_folder(&self) -> PathBuf {
        self.root.join(self.agent.native_config.project_skills_dir)
    }
}

fn may_hold_secrets(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path);
    let is_sample = [".example", ".sample", ".template"].iter().any(|end| name.ends_with(end));
    !is_sample
        && (name == ".env"
            || name.starts_with(".env.")
            || [".netrc", ".npmrc", ".pypirc"].contains(&name))
}
