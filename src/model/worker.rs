//! A worker as the store knows it, and how one is chosen for a session.

use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::model_catalog::ModelCatalog;
use super::quota::QuotaUsage;
use super::workspace::LOCAL_ID_PREFIX;
use crate::error::{Error, Result};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Worker {
    #[serde(flatten)]
    pub info: WorkerInfo,
    /// It counts registrations. Each fences those before it.
    pub generation: u64,
    pub is_live: bool,
    pub seen_at: Timestamp,
    #[serde(flatten)]
    pub capabilities: Capabilities,
}

/// Which worker it is. A session keeps a copy, as the worker's own record may go.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkerInfo {
    /// The digest of its scope.
    pub id: String,
    pub name: String,
    pub device: String,
    /// The default folder for a user who is on another machine.
    pub root: String,
    pub home: String,
    /// The workspace of the repository that the root is in, if it is in one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repository: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Capabilities {
    pub version: String,
    /// Those that are installed.
    pub agents: Vec<AgentInfo>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AgentInfo {
    pub name: String,
    /// `None` until the worker has asked the agent.
    pub models: Option<ModelCatalog>,
    pub usage: Option<QuotaUsage>,
}

/// A folder as the user has typed it, on some machine.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FolderArg {
    pub path: String,
    /// The device, and the current folder there.
    pub device_and_cwd: Option<(String, String)>,
}

impl WorkerInfo {
    /// A relative path starts from the current folder if that is on this worker's device, and else from the root.
    pub fn resolve_folder(&self, typed: &FolderArg) -> String {
        let here = typed
            .device_and_cwd
            .as_ref()
            .filter(|(device, _)| *device == self.device)
            .map(|(_, cwd)| cwd);
        match Path::new(&typed.path).strip_prefix("~") {
            Ok(below) => join(&self.home, below),
            Err(_) => join(here.unwrap_or(&self.root), Path::new(&typed.path)),
        }
    }

    /// What `folder` of another worker is here: the same place under the root, or else the same path.
    pub fn translate_folder(&self, other: &Self, folder: &str) -> Result<String> {
        match Path::new(folder).strip_prefix(&other.root) {
            // Only a repository with an origin can be told from another across machines.
            Ok(below) if self.device != other.device => {
                let repository =
                    other.repository.as_deref().filter(|id| !id.starts_with(LOCAL_ID_PREFIX));
                Ok(join(&self.root_for(repository)?, below))
            }
            _ => Ok(folder.to_owned()),
        }
    }

    /// Returns the root, unless the work is meant for a `repository` that the root is not in.
    pub fn root_for(&self, repository: Option<&str>) -> Result<String> {
        match repository {
            Some(wanted) if self.repository.as_deref() != Some(wanted) => {
                let message = format!(
                    "the root of the worker `{}`, {}, is no checkout of {wanted}",
                    self.name, self.root
                );
                Err(Error::usage(message)
                    .hint("name the folder on that machine with `--dir`; `--dir .` is its root"))
            }
            _ => Ok(self.root.clone()),
        }
    }
}

fn join(base: &str, path: &Path) -> String {
    PathBuf::from_iter(Path::new(base).join(path).components()).to_string_lossy().into_owned()
}

impl Worker {
    pub fn require_agent(&self, agent: &str) -> Result<()> {
        if self.has(agent) {
            return Ok(());
        }
        let names: Vec<_> = self.capabilities.agents.iter().map(|offer| &*offer.name).collect();
        Err(Error::not_found(format!(
            "the worker `{}` has no `{agent}`, only {}",
            self.info.name,
            names.join(", ")
        ))
        .hint("install it on that machine, in a folder of the worker's PATH"))
    }

    fn has(&self, agent: &str) -> bool {
        self.capabilities.agents.iter().any(|offer| offer.name == agent)
    }
}

/// The live worker of this name or id. With none named, the only one, the only one that has `agent`, or the one on `device`.
pub fn select_worker(
    mut workers: Vec<Worker>,
    named: Option<&str>,
    agent: &str,
    device: Option<&str>,
) -> Result<Worker> {
    let is_named = |worker: &Worker, name: &str| {
        worker.info.id == name || worker.info.name.to_lowercase() == name.to_lowercase()
    };
    workers.retain(|worker| worker.is_live && named.is_none_or(|name| is_named(worker, name)));
    let mut prefer = |is_better: &dyn Fn(&Worker) -> bool| {
        if named.is_none() && workers.iter().any(is_better) {
            workers.retain(is_better);
        }
    };
    prefer(&|worker| worker.has(agent));
    prefer(&|worker| Some(&*worker.info.device) == device);

    let labels: Vec<_> = workers
        .iter()
        .map(|Worker { info: place, .. }| format!("{} ({})", place.name, place.id))
        .collect();
    match (workers.pop(), named) {
        (Some(worker), _) if workers.is_empty() => Ok(worker),
        (Some(_), _) => {
            Err(Error::conflict(format!("several workers could run this: {}", labels.join(", ")))
                .hint("give the name or the id of one with `--worker`"))
        }
        (None, Some(name)) => Err(Error::not_found(format!("no worker named `{name}` is running"))
            .hint("run `cyborgy worker start` on its machine; `cyborgy worker list` shows yours")),
        (None, None) => Err(Error::not_found("you have no worker running")
            .hint("run `cyborgy worker start` on the machine where the agent is to work")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(device: &str, root: &str) -> WorkerInfo {
        let [id, name, device, root, home] =
            [device, device, device, root, "/home/a"].map(str::to_owned);
        WorkerInfo { id, name, device, root, home, repository: None }
    }

    #[test]
    fn a_folder_means_what_its_user_would_take_it_for() {
        let (here, there) = (place("here", "/src"), place("there", "/srv"));
        let typed = |path: &str| FolderArg {
            path: path.to_owned(),
            device_and_cwd: Some(("here".to_owned(), "/cwd".to_owned())),
        };
        let folders = |place: &WorkerInfo| {
            [".", "app/", "~/app", "/app", "~app"].map(|path| place.resolve_folder(&typed(path)))
        };
        assert_eq!(folders(&here), ["/cwd", "/cwd/app", "/home/a/app", "/app", "/cwd/~app"]);
        assert_eq!(folders(&there), ["/srv", "/srv/app", "/home/a/app", "/app", "/srv/~app"]);
        assert_eq!(
            ["/src", "/src/app", "/srcs"]
                .map(|folder| there.translate_folder(&here, folder).unwrap()),
            ["/srv", "/srv/app", "/srcs"]
        );
    }
}
