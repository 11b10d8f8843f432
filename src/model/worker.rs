//! Describes a worker as the store knows it, and selects a worker for a session.

use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::ids::{self, WorkerId};
use super::model_catalog::ModelCatalog;
use super::quota::QuotaUsage;
use super::workspace_id::LOCAL_ID_PREFIX;
use crate::error::{Error, Result};

/// The store's record of a registered worker.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Worker {
    #[serde(flatten)]
    pub info: WorkerInfo,
    /// The number of times that the worker has registered. It serves as a fencing token: the store
    /// rejects a worker process that has an older generation.
    pub generation: u64,
    /// Whether the worker has been in contact recently enough to count as running.
    pub is_live: bool,
    /// The time at which the worker was last in contact.
    pub seen_at: Timestamp,
    #[serde(flatten)]
    pub capabilities: Capabilities,
}

/// The identity and the folders of a worker. A session keeps a copy, because the worker's own
/// record may be deleted.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkerInfo {
    /// A digest of what identifies the worker: its device, profile, server address and state
    /// folder.
    pub id: WorkerId,
    pub name: String,
    /// The id of the machine that the worker runs on.
    pub device: String,
    /// The default folder for a user who is on another machine.
    pub root: String,
    /// The home directory on the worker's machine, which `~` stands for.
    pub home: String,
    /// The workspace id of the repository that contains `root`, if there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repository: Option<String>,
}

/// The software that a worker has.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Capabilities {
    /// The version of this program that the worker runs.
    pub version: String,
    /// The agents that are installed on the worker's machine.
    pub agents: Vec<AgentInfo>,
}

/// What a worker knows about one of its installed agents.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AgentInfo {
    pub name: String,
    /// The agent's models, or `None` until the worker has asked the agent for them.
    pub models: Option<ModelCatalog>,
    pub usage: Option<QuotaUsage>,
}

/// A folder argument as the user typed it, before it is resolved for a worker.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FolderArg {
    pub path: String,
    /// The id of the device on which the path was typed, and the current directory there.
    pub device_and_cwd: Option<(String, String)>,
}

impl WorkerInfo {
    /// Resolves a folder argument to an absolute path on this worker's machine.
    ///
    /// A relative path starts from the user's current directory if the user is on the same device,
    /// and from the worker's root otherwise.
    pub fn resolve_folder(&self, folder: &FolderArg) -> String {
        let path = Path::new(&folder.path);
        if let Ok(relative_to_home) = path.strip_prefix("~") {
            return join_and_clean(&self.home, relative_to_home);
        }
        let base = match &folder.device_and_cwd {
            Some((device, cwd)) if *device == self.device => cwd,
            _ => &self.root,
        };
        join_and_clean(base, path)
    }

    /// Translates a folder of the worker `other` into the corresponding folder of this worker.
    ///
    /// If the workers are on different devices, a folder under the root of `other` maps to the same
    /// relative path under this worker's root. In every other case the path is unchanged.
    pub fn translate_folder(&self, other: &Self, folder: &str) -> Result<String> {
        if self.device == other.device {
            return Ok(folder.to_owned());
        }
        let Ok(relative_to_root) = Path::new(folder).strip_prefix(&other.root) else {
            return Ok(folder.to_owned());
        };
        // Only a repository with an origin has an id that can be compared across machines.
        let repository = other.repository.as_deref().filter(|id| !id.starts_with(LOCAL_ID_PREFIX));
        let root = self.root_for(repository)?;
        Ok(join_and_clean(&root, relative_to_root))
    }

    /// Returns the worker's root. Fails if `repository` is given and the root is not inside a
    /// checkout of that repository.
    pub fn root_for(&self, repository: Option<&str>) -> Result<String> {
        if let Some(repository) = repository
            && self.repository.as_deref() != Some(repository)
        {
            let message = format!(
                "the root of the worker `{}`, {}, is not a checkout of {repository}",
                self.name, self.root
            );
            let hint = "name the folder on that machine with `--dir`; `--dir .` is its root";
            return Err(Error::usage(message).hint(hint));
        }
        Ok(self.root.clone())
    }
}

/// Joins `path` to `base`, and drops `.` components and redundant slashes from the result.
fn join_and_clean(base: &str, path: &Path) -> String {
    let joined = Path::new(base).join(path);
    let cleaned: PathBuf = joined.components().collect();
    cleaned.to_string_lossy().into_owned()
}

impl Worker {
    /// Fails, listing the agents that the worker does have, unless `agent` is installed on it.
    pub fn require_agent(&self, agent: &str) -> Result<()> {
        if self.has_agent(agent) {
            return Ok(());
        }
        let installed: Vec<_> =
            self.capabilities.agents.iter().map(|installed| installed.name.as_str()).collect();
        let message = format!(
            "the worker `{}` has no `{agent}`, only {}",
            self.info.name,
            installed.join(", ")
        );
        let hint = "install it on that machine, in a folder of the worker's PATH";
        Err(Error::not_found(message).hint(hint))
    }

    fn has_agent(&self, agent: &str) -> bool {
        self.capabilities.agents.iter().any(|installed| installed.name == agent)
    }

    fn matches_name_or_id(&self, name_or_id: &str) -> bool {
        ids::is_prefix_of(name_or_id, self.info.id.as_str())
            || self.info.name.to_lowercase() == name_or_id.to_lowercase()
    }
}

/// Selects the live worker that has the given name or id.
///
/// Without a name or id, workers that have `agent` are preferred, and among those, workers on
/// `device`. Fails unless exactly one worker remains.
pub fn select_worker(
    mut workers: Vec<Worker>,
    name_or_id: Option<&str>,
    agent: &str,
    device: Option<&str>,
) -> Result<Worker> {
    workers.retain(|worker| worker.is_live);
    if let Some(name_or_id) = name_or_id {
        workers.retain(|worker| worker.matches_name_or_id(name_or_id));
    } else {
        narrow_to_preferred(&mut workers, |worker| worker.has_agent(agent));
        narrow_to_preferred(&mut workers, |worker| Some(worker.info.device.as_str()) == device);
    }

    if workers.len() > 1 {
        return Err(ambiguous_worker_error(&workers));
    }
    workers.pop().ok_or_else(|| no_worker_error(name_or_id))
}

/// Keeps only the preferred workers, unless that would leave none.
fn narrow_to_preferred(workers: &mut Vec<Worker>, is_preferred: impl Fn(&Worker) -> bool) {
    if workers.iter().any(&is_preferred) {
        workers.retain(is_preferred);
    }
}

fn ambiguous_worker_error(workers: &[Worker]) -> Error {
    let labels: Vec<_> =
        workers.iter().map(|worker| format!("{} ({})", worker.info.name, worker.info.id)).collect();
    Error::conflict(format!("several workers could run this: {}", labels.join(", ")))
        .hint("give the name or the id of one with `--worker`")
}

fn no_worker_error(name_or_id: Option<&str>) -> Error {
    match name_or_id {
        Some(name) => Error::not_found(format!("no worker named `{name}` is running"))
            .hint("run `cyborgy worker start` on its machine; `cyborgy worker list` shows yours"),
        None => Error::not_found("you have no worker running")
            .hint("run `cyborgy worker start` on the machine where the agent is to work"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn worker_on(device: &str, root: &str) -> WorkerInfo {
        WorkerInfo {
            id: "0123456789abcdef".parse().unwrap(),
            name: device.to_owned(),
            device: device.to_owned(),
            root: root.to_owned(),
            home: "/home/a".to_owned(),
            repository: None,
        }
    }

    #[test]
    fn folders_are_resolved_and_translated_for_the_workers_machine() {
        let local = worker_on("here", "/src");
        let remote = worker_on("there", "/srv");
        let typed_locally = |path: &str| FolderArg {
            path: path.to_owned(),
            device_and_cwd: Some(("here".to_owned(), "/cwd".to_owned())),
        };
        let paths = [".", "app/", "~/app", "/app", "~app"];
        let resolve_all =
            |worker: &WorkerInfo| paths.map(|path| worker.resolve_folder(&typed_locally(path)));
        assert_eq!(resolve_all(&local), ["/cwd", "/cwd/app", "/home/a/app", "/app", "/cwd/~app"]);
        assert_eq!(resolve_all(&remote), ["/srv", "/srv/app", "/home/a/app", "/app", "/srv/~app"]);

        let translate = |folder| remote.translate_folder(&local, folder).unwrap();
        assert_eq!(["/src", "/src/app", "/srcs"].map(translate), ["/srv", "/srv/app", "/srcs"]);
    }
}
