//! Works out the workspace, role and agent that this process acts for.

use std::path::{Component, Path, PathBuf};

use super::dirs::Dirs;
use super::env::{self, Env};
use super::git::Repository;
use super::{folder_history, fs};
use crate::error::{Error, IoContext, Result};
use crate::model::limits;
use crate::model::name::Name;
use crate::model::workspace::{
    Caller, LOCAL_ID_PREFIX, WorkspaceIdentity, normalize_id, remote_id,
};

/// How far to follow clones of local clones. They may form a ring.
const MAX_CLONE_CHAIN: usize = 8;

pub fn identify(env: &Env, dirs: &Dirs, folder: &Path, role: Option<Name>) -> Result<Caller> {
    let workspace = match env.var_string(env::WORKSPACE) {
        Some(name) => WorkspaceIdentity::from_id(normalize_id(&name)),
        None => identity_of(&folder.canonicalize().io_context("open", folder)?, dirs)?,
    };
    let role = match (role, env.var_string(env::ROLE)) {
        (None, Some(name)) => {
            Some(name.parse().map_err(|error: Error| error.with_context(env::ROLE))?)
        }
        (role, _) => role,
    };
    Ok(Caller { workspace, role, agent: env.var_string(env::AGENT), is_tool_call: false })
}

fn identity_of(folder: &Path, dirs: &Dirs) -> Result<WorkspaceIdentity> {
    let repository = Repository::discover(folder);
    let main_folder = repository.as_ref().map_or(folder, Repository::main_worktree_dir).to_owned();
    let mut identity = workspace_of(&main_folder, repository, &device_id(dirs)?)?;
    let history = folder_history::record(dirs, &main_folder, &identity.id);
    identity.previous_ids = history.earlier_ids.clone();
    identity.previous_ids.extend(
        identity.auto_merge_ids.iter().filter(|id| !history.earlier_ids.contains(id)).cloned(),
    );
    identity.previous_ids.truncate(limits::FORMER_IDS_PER_WORKSPACE.max);
    // Another project may have been at this path before. With no time of birth to tell its notes by,
    // only what this very folder is known to have been is its own.
    if identity.folder_created_at.is_none() {
        identity.auto_merge_ids.retain(|id| history.earlier_ids.contains(id));
    }
    identity.was_seen_before =
        identity.auto_merge_ids.iter().any(|id| history.earlier_ids.contains(id));
    identity.id_changed_recently = history.has_changed_recently;
    Ok(identity)
}

fn workspace_of(
    main_folder: &Path,
    repository: Option<Repository>,
    device: &str,
) -> Result<WorkspaceIdentity> {
    let local_id = |path: &Path| format!("{LOCAL_ID_PREFIX}{device}:{}", path.display());
    let mut identity = WorkspaceIdentity::from_id(local_id(main_folder));
    let Some(mut repository) = repository else { return Ok(identity) };
    let mut born_at = fs::created_at(main_folder);
    let mut become_known_as = |id: String| {
        identity.auto_merge_ids.push(std::mem::replace(&mut identity.id, id));
        identity.auto_merge_ids.retain(|former| *former != identity.id);
    };
    for _ in 0..MAX_CLONE_CHAIN {
        let Some(origin) = repository.origin_url()? else { break };
        if let Some(remote) = remote_id(&origin) {
            become_known_as(remote);
            break;
        }
        // An address that does not parse may still hold credentials, so none of it is kept.
        let path = origin.strip_prefix("file://").unwrap_or(&origin);
        if path.contains("://") {
            break;
        }
        // A clone of a folder shares that folder's workspace, whatever its identity is.
        let path = repository.main_worktree_dir().join(path);
        let Some(parent) = Repository::open(&path) else {
            become_known_as(local_id(&former_main_folder(&path)));
            break;
        };
        become_known_as(local_id(parent.main_worktree_dir()));
        born_at = born_at.min(fs::created_at(parent.main_worktree_dir()));
        repository = parent;
    }
    Ok(WorkspaceIdentity { folder_created_at: born_at, ..identity })
}

/// What `main_folder` was for a repository that is gone, so that its clones keep their memory.
fn former_main_folder(path: &Path) -> PathBuf {
    let mut folder = PathBuf::new();
    for part in path.components() {
        match part {
            Component::ParentDir => drop(folder.pop()),
            _ => folder.push(part),
        }
    }
    if folder.ends_with(".git") {
        folder.pop();
    }
    folder
}

/// A random name for this device, which keeps equal paths on two machines apart.
pub fn device_id(dirs: &Dirs) -> Result<String> {
    let path = dirs.home.join("device-id");
    if !path.exists() {
        let _lock = fs::lock_dir(&dirs.home)?;
        if !path.exists() {
            fs::write_atomic(&path, format!("{:08x}\n", super::random_u32()?).as_bytes())?;
        }
    }
    let step = "write its 8 digits back, or remove it. They follow `local:` in the store's ids of \
                projects with no origin, which `CYBORGY_WORKSPACE=any cyborgy export` shows";
    let id = fs::read_state_file(&path, step)?.unwrap_or_default().trim().to_owned();
    let is_sound = id.len() == 8 && id.bytes().all(|digit| digit.is_ascii_hexdigit());
    is_sound.then_some(id).ok_or_else(|| fs::corrupt_file_error(&path, step))
}
