//! Determines the workspace, role and agent that this process acts for.
//!
//! A workspace is a project as the store knows it. Its id comes from the project's Git `origin`, or
//! else from this device and the project's path.

use std::path::{Component, Path, PathBuf};

use super::dirs::Dirs;
use super::env::{self, Env};
use super::git::Repository;
use super::{folder_history, fs};
use crate::error::{Error, IoContext, Result};
use crate::model::limits;
use crate::model::name::Name;
use crate::model::workspace::{Caller, WorkspaceIdentity};
use crate::model::workspace_id::{LOCAL_ID_PREFIX, normalize_id, remote_id};

/// The maximum number of origins to follow from one local clone to the next. A limit is needed
/// because they may form a cycle.
const MAX_CLONE_CHAIN: usize = 8;
const DEVICE_ID_FILE: &str = "device-id";
/// The number of hexadecimal digits in a device id.
const DEVICE_ID_DIGITS: usize = 8;

/// Returns the caller for a command that runs in `folder`.
///
/// A workspace from the environment overrides the folder's workspace. The `role` argument overrides
/// the role from the environment.
pub fn identify(env: &Env, dirs: &Dirs, folder: &Path, role: Option<Name>) -> Result<Caller> {
    let workspace = match env.var_string(env::WORKSPACE) {
        Some(name) => WorkspaceIdentity::from_id(normalize_id(&name)),
        None => {
            let folder = folder.canonicalize().io_context("open", folder)?;
            identify_workspace(&folder, dirs)?
        }
    };
    let role = match role {
        Some(role) => Some(role),
        None => role_from_env(env)?,
    };
    Ok(Caller {
        workspace,
        role,
        agent: env.var_string(env::AGENT),
        is_tool_call: false,
        agent_scope: None,
    })
}

fn role_from_env(env: &Env) -> Result<Option<Name>> {
    let Some(name) = env.var_string(env::ROLE) else { return Ok(None) };
    let role = name.parse().map_err(|error: Error| error.with_context(env::ROLE))?;
    Ok(Some(role))
}

/// Returns the identity of the workspace that `folder` belongs to, including the ids that it had
/// before. Also records the current id in the folder's history.
fn identify_workspace(folder: &Path, dirs: &Dirs) -> Result<WorkspaceIdentity> {
    let repository = Repository::discover(folder);
    let project_dir = match &repository {
        Some(repository) => repository.main_worktree_dir().to_owned(),
        None => folder.to_owned(),
    };
    let mut identity = identity_from_origins(&project_dir, repository, &device_id(dirs)?)?;

    let history = folder_history::record(dirs, &project_dir, &identity.id);
    let is_in_history = |id: &String| history.earlier_ids.contains(id);
    let unrecorded_ids = identity.auto_merge_ids.iter().filter(|id| !is_in_history(id));
    identity.previous_ids = history.earlier_ids.iter().chain(unrecorded_ids).cloned().collect();
    identity.previous_ids.truncate(limits::FORMER_IDS_PER_WORKSPACE.max);

    // Another project may have used this path before. Without the folder's creation time, that
    // project's notes cannot be recognized as older than the folder. In that case, only the ids in
    // this folder's own history are merged automatically.
    if identity.folder_created_at.is_none() {
        identity.auto_merge_ids.retain(is_in_history);
    }
    identity.was_seen_before = identity.auto_merge_ids.iter().any(is_in_history);
    identity.id_changed_recently = history.has_changed_recently;
    Ok(identity)
}

/// Returns the id of the workspace that `folder` belongs to now, and records nothing. The folder
/// need not exist any more.
pub fn workspace_id_of(folder: &Path, dirs: &Dirs) -> Result<String> {
    let folder = fs::canonicalize_lenient(folder);
    let repository = Repository::discover(&folder);
    let project_dir =
        repository.as_ref().map_or(&*folder, Repository::main_worktree_dir).to_owned();
    Ok(identity_from_origins(&project_dir, repository, &device_id(dirs)?)?.id)
}

/// Derives a workspace's identity by following `origin` through any chain of local clones.
///
/// The workspace id comes from the remote at the end of the chain, or from the last local folder if
/// there is no remote. The ids of the folders along the way become the ids to merge automatically.
fn identity_from_origins(
    project_dir: &Path,
    repository: Option<Repository>,
    device_id: &str,
) -> Result<WorkspaceIdentity> {
    let local_id = |path: &Path| format!("{LOCAL_ID_PREFIX}{device_id}:{}", path.display());
    let mut identity = WorkspaceIdentity::from_id(local_id(project_dir));
    let Some(mut repository) = repository else { return Ok(identity) };

    let mut oldest_created_at = fs::created_at(project_dir);
    for _ in 0..MAX_CLONE_CHAIN {
        let Some(origin_url) = repository.origin_url()? else { break };
        if let Some(id) = remote_id(&origin_url) {
            replace_id(&mut identity, id);
            break;
        }
        // A URL that does not parse may still hold credentials, so no part of it goes into the id.
        let origin_path = origin_url.strip_prefix("file://").unwrap_or(&origin_url);
        if origin_path.contains("://") {
            break;
        }
        // A clone of a local folder shares that folder's workspace, whatever its id is.
        let origin_path = repository.main_worktree_dir().join(origin_path);
        let Some(origin) = Repository::open(&origin_path) else {
            replace_id(&mut identity, local_id(&former_project_dir(&origin_path)));
            break;
        };
        replace_id(&mut identity, local_id(origin.main_worktree_dir()));
        // `None` is the minimum, so one unknown creation time makes the result unknown.
        oldest_created_at = oldest_created_at.min(fs::created_at(origin.main_worktree_dir()));
        repository = origin;
    }
    Ok(WorkspaceIdentity { folder_created_at: oldest_created_at, ..identity })
}

/// Makes `new_id` the workspace's id, and adds the old id to those that are merged automatically.
fn replace_id(identity: &mut WorkspaceIdentity, new_id: String) {
    let old_id = std::mem::replace(&mut identity.id, new_id);
    identity.auto_merge_ids.push(old_id);
    identity.auto_merge_ids.retain(|id| *id != identity.id);
}

/// Returns what [`Repository::main_worktree_dir`] was for a repository that no longer exists at
/// `path`, so that the repository's clones keep their workspace and notes.
fn former_project_dir(path: &Path) -> PathBuf {
    let mut folder = PathBuf::new();
    for component in path.components() {
        if component == Component::ParentDir {
            folder.pop();
        } else {
            folder.push(component);
        }
    }
    if folder.ends_with(".git") {
        folder.pop();
    }
    folder
}

/// Returns this device's random id, and generates it on first use. The id keeps projects that have
/// the same path on two machines apart.
pub fn device_id(dirs: &Dirs) -> Result<String> {
    let path = dirs.home.join(DEVICE_ID_FILE);
    if !path.exists() {
        let _lock = fs::lock_dir(&dirs.home)?;
        // Another process may have written the file while this one waited for the lock.
        if !path.exists() {
            let line = format!("{:08x}\n", super::random_u32()?);
            fs::write_atomic(&path, line.as_bytes())?;
        }
    }
    let hint = "write its 8 digits back, or remove it. They follow `local:` in the store's ids of \
                projects with no origin, which `CYBORGY_WORKSPACE=any cyborgy export` shows";
    let text = fs::read_state_file(&path, hint)?.unwrap_or_default();
    let id = text.trim();
    let is_valid = id.len() == DEVICE_ID_DIGITS && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    if !is_valid {
        return Err(fs::corrupt_file_error(&path, hint));
    }
    Ok(id.to_owned())
}

/// Gives the folder `other_home` this device's id, so that a process which has that folder as its
/// home finds the same workspaces.
pub fn copy_device_id(dirs: &Dirs, other_home: &Path) -> Result<()> {
    let path = other_home.join(DEVICE_ID_FILE);
    std::fs::write(&path, device_id(dirs)?).io_context("write", &path)
}
