//! Works out the workspace, role and agent that this process acts for.

use std::path::{Component, Path, PathBuf};

use super::dirs::Dirs;
use super::env::{self, Env};
use super::git::Repository;
use super::{folder_history, fs};
use crate::error::{Error, IoContext, Result};
use crate::model::limits;
use crate::model::name::Name;
use crate::model::workspace::{Caller, Identity, LOCAL, named, remote_id};

/// How far to follow clones of local clones. They may form a ring.
const MAX_CLONE_CHAIN: usize = 8;

pub fn identify(env: &Env, dirs: &Dirs, folder: &Path, role: Option<Name>) -> Result<Caller> {
    let workspace = match env.text(env::WORKSPACE) {
        Some(name) => Identity::named(named(&name)),
        None => identity_of(&folder.canonicalize().cannot("open", folder)?, dirs)?,
    };
    let role = match (role, env.text(env::ROLE)) {
        (None, Some(name)) => Some(name.parse().map_err(|error: Error| error.within(env::ROLE))?),
        (role, _) => role,
    };
    Ok(Caller { workspace, role, agent: env.text(env::AGENT), is_tool_call: false })
}

fn identity_of(folder: &Path, dirs: &Dirs) -> Result<Identity> {
    let repository = Repository::around(folder);
    let main_folder = repository.as_ref().map_or(folder, Repository::main_folder).to_owned();
    let mut identity = workspace_of(&main_folder, repository, &device_id(dirs)?)?;
    let history = folder_history::record(dirs, &main_folder, &identity.id);
    identity.earlier = history.earlier_ids.clone();
    identity
        .earlier
        .extend(identity.formerly.iter().filter(|id| !history.earlier_ids.contains(id)).cloned());
    identity.earlier.truncate(limits::FORMER_IDS.max);
    // Another project may have been at this path before. With no time of birth to tell its notes by,
    // only what this very folder is known to have been is its own.
    if identity.born_at.is_none() {
        identity.formerly.retain(|id| history.earlier_ids.contains(id));
    }
    identity.was_seen_before = identity.formerly.iter().any(|id| history.earlier_ids.contains(id));
    identity.has_changed_lately = history.has_changed_lately;
    Ok(identity)
}

fn workspace_of(
    main_folder: &Path,
    repository: Option<Repository>,
    device: &str,
) -> Result<Identity> {
    let local_id = |path: &Path| format!("{LOCAL}{device}:{}", path.display());
    let mut identity = Identity::named(local_id(main_folder));
    let Some(mut repository) = repository else { return Ok(identity) };
    let mut born_at = fs::born_at(main_folder);
    let mut become_known_as = |id: String| {
        identity.formerly.push(std::mem::replace(&mut identity.id, id));
        identity.formerly.retain(|former| *former != identity.id);
    };
    for _ in 0..MAX_CLONE_CHAIN {
        let Some(origin) = repository.origin()? else { break };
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
        let path = repository.main_folder().join(path);
        let Some(parent) = Repository::at(&path) else {
            become_known_as(local_id(&former_main_folder(&path)));
            break;
        };
        become_known_as(local_id(parent.main_folder()));
        born_at = born_at.min(fs::born_at(parent.main_folder()));
        repository = parent;
    }
    Ok(Identity { born_at, ..identity })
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
            fs::replace(&path, format!("{:08x}\n", super::random()?).as_bytes())?;
        }
    }
    let step = "write its 8 digits back, or remove it. They follow `local:` in the store's ids of \
                projects with no origin, which `CYBORGY_WORKSPACE=any cyborgy export` shows";
    let id = fs::read_own(&path, step)?.unwrap_or_default().trim().to_owned();
    let is_sound = id.len() == 8 && id.bytes().all(|digit| digit.is_ascii_hexdigit());
    is_sound.then_some(id).ok_or_else(|| fs::damaged(&path, step))
}
