//! Decides which paths a confined process may write, and which it may not read.
//!
//! Paths are resolved before they become rules, so that dotfiles can be links. But a link in a
//! writable folder is never followed: an agent could have put it there to widen its next sandbox.

use std::path::{Path, PathBuf};

use super::known_paths::{self, BuildCache, DEVICES, NAME_SERVICE_SOCKETS, SHARED_AGENT_ENTRIES};
use super::unconfinable_error;
use super::work_tree::WorkTree;
use crate::agent::{ALL_AGENTS, Agent};
use crate::client::AppContext;
use crate::error::{Error, Result};
use crate::model::profile::Profile;
use crate::sys::access_policy::{Access, AccessPolicy};
use crate::sys::dirs::Dirs;
use crate::sys::env::Env;
use crate::sys::fs;

/// The number of links in one path after which Linux, too, gives up.
const MAX_LINKS: u32 = 40;

/// The policy for a script, from which that for an agent is made.
#[derive(Clone)]
pub(super) struct BasePolicy {
    pub policy: AccessPolicy,
    /// Every folder that any agent or script may write to.
    writable_dirs: Vec<PathBuf>,
    /// The temporary folders and caches that are not writable, as they hold something private.
    pub read_only_dirs: Vec<PathBuf>,
}

impl BasePolicy {
    /// Returns the default policy for work in `work_tree`. Fails if that holds private files.
    pub fn new(app: &AppContext, work_tree: &WorkTree, abi: u8) -> Result<Self> {
        let env = &app.env;
        let user_home = env.user_home().ok().map(fs::canonicalize_lenient);
        let own_dirs = own_dirs(app);
        ensure_nothing_private_in(&work_tree.root, user_home.as_deref(), &own_dirs)?;

        let mut policy = AccessPolicy::new(abi);
        policy.allow("/", Access::Read);
        policy.hide("/dev");
        let agent_dirs = hide_agents_files(&mut policy, env, work_tree);
        let mut private_paths = [own_dirs, resolve_credential_stores(env)].concat();
        private_paths.retain(|path| !path.starts_with(&work_tree.root));
        for path in &private_paths {
            policy.hide(path);
        }
        private_paths.extend(agent_dirs.iter().cloned());
        private_paths.extend(user_home.clone());
        // The folder above the home may not be listable, and then only a rule of its own covers it.
        if let Some(home) = &user_home {
            policy.keep_separate_rule(home);
        }
        policy.allow(env.executable()?, Access::Read);

        let mut grants = known_paths::build_caches(env);
        let temp_dirs = [env.temp_dir(), "/tmp".into(), "/var/tmp".into()];
        let other_paths = temp_dirs.into_iter().chain(DEVICES.map(PathBuf::from));
        grants.extend(BuildCache::existing(other_paths));
        let project_dirs = [work_tree.root.clone(), work_tree.common_git_dir.clone()];
        let mut writable_dirs = [&project_dirs[..], &agent_dirs].concat();
        let mut read_only_dirs = Vec::new();
        let mut allowed_grants = Vec::new();
        for grant in grants {
            let real_path = fs::canonicalize_lenient(&grant.path);
            // Landlock cannot hide a path in a folder in which files can be created.
            let is_private = private_paths.iter().any(|path| is_inside(path, &real_path));
            if is_private {
                read_only_dirs.push(real_path);
            } else {
                writable_dirs.push(real_path.clone());
                allowed_grants.push((grant, real_path));
            }
        }
        read_only_dirs.dedup();

        let mut base = Self { policy, writable_dirs, read_only_dirs };
        for dir in project_dirs {
            base.policy.allow(dir, Access::Write);
        }
        for (BuildCache { path, is_needed }, real_path) in allowed_grants {
            // A path that resolves to itself has no link to check.
            if real_path.as_os_str() == path.as_os_str() || base.resolve(&path).is_ok() {
                base.allow_writing(real_path, is_needed);
            }
        }
        for socket in NAME_SERVICE_SOCKETS.map(Path::new).into_iter().filter(|path| path.exists()) {
            base.policy.allow(fs::canonicalize_lenient(socket), Access::Connect);
        }
        Ok(base)
    }

    /// Allows the absolute paths that the user has asked for. A missing writable one is created as a
    /// folder. Returns those folders.
    pub fn add_user_paths(
        &mut self,
        writable: &[PathBuf],
        readable: &[PathBuf],
    ) -> Result<Vec<PathBuf>> {
        let mut created_dirs = Vec::new();
        self.writable_dirs.extend(writable.iter().map(|path| fs::canonicalize_lenient(path)));
        for path in readable {
            self.policy.allow(self.resolve(path)?, Access::Read);
        }
        for path in writable {
            let real_path = self.resolve(path)?;
            if !real_path.exists() && self.policy.access_to(&real_path) < Access::Write {
                fs::create_private_dir(&real_path)?;
                created_dirs.push(real_path.clone());
            }
            self.policy.allow(real_path, Access::Connect);
        }
        Ok(created_dirs)
    }

    /// Returns the policy for `agent`, which may also use its own files.
    pub fn for_agent(&self, agent: &Agent, env: &Env) -> Result<AccessPolicy> {
        let mut base = self.clone();
        let paths = (agent.state.locate)(env)?;
        for dir in paths.dirs.iter().filter_map(|dir| self.resolve(dir).ok()) {
            let should_create = true;
            base.allow_writing(dir, should_create);
        }
        for path in paths.settings.iter().filter_map(|path| self.resolve(path).ok()) {
            base.policy.allow(path, Access::Read);
        }
        Ok(base.policy)
    }

    fn allow_writing(&mut self, real_path: PathBuf, should_create: bool) {
        if should_create && self.policy.access_to(&real_path) < Access::Write {
            // If the folder cannot be made, the tool that needs it will say so.
            let _ = fs::create_private_dir(&real_path);
        }
        self.policy.allow(real_path, Access::Write);
    }

    /// Resolves the links in an absolute path. Fails if one of them is in a writable folder.
    fn resolve(&self, path: &Path) -> Result<PathBuf> {
        let mut path = path.to_owned();
        for _ in 0..MAX_LINKS {
            let Some(link) = fs::first_link(&path) else {
                return Ok(fs::canonicalize_lenient(&path));
            };
            let parent_dir = fs::canonicalize_lenient(&link.with_file_name(""));
            if self.writable_dirs.iter().any(|dir| parent_dir.starts_with(dir)) {
                let message = format!(
                    "{} is a link in a folder that agents may write to, so it cannot widen the \
                     sandbox",
                    link.display()
                );
                return Err(Error::invalid(message).hint("name the path that it leads to"));
            }
            let target = parent_dir.join(link.read_link().unwrap_or_default());
            path = target.join(path.strip_prefix(link).unwrap_or(&path)).components().collect();
        }
        Err(Error::invalid(format!("{} is a loop of links", path.display())).hint("remove one"))
    }
}

/// Does the same as [`Path::starts_with`] for resolved paths, without parsing those that differ.
fn is_inside(path: &Path, dir: &Path) -> bool {
    let [path_bytes, dir_bytes] = [path, dir].map(|path| path.as_os_str().as_encoded_bytes());
    path_bytes.starts_with(dir_bytes) && path.starts_with(dir)
}

/// Returns Cyborgy's own folders, of both profiles.
fn own_dirs(app: &AppContext) -> Vec<PathBuf> {
    let profiles = [Profile::Prod, Profile::Dev];
    let mut all_dirs = vec![app.dirs.clone()];
    // The default folders may hold a store too, even if this process has been given others.
    for env in [&app.env, &app.env.with_default_dirs()] {
        all_dirs.extend(profiles.iter().filter_map(|profile| Dirs::resolve(env, *profile).ok()));
    }
    let mut paths: Vec<_> =
        all_dirs.into_iter().flat_map(|dirs| [dirs.home, dirs.data, dirs.cache]).collect();
    paths.sort_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
    paths.dedup();
    paths.iter().map(|path| fs::canonicalize_lenient(path)).collect()
}

fn ensure_nothing_private_in(
    root: &Path,
    user_home: Option<&Path>,
    own_dirs: &[PathBuf],
) -> Result<()> {
    if user_home.is_some_and(|home| home.starts_with(root)) {
        let message = format!(
            "the sandbox cannot confine work in {}, as that holds your home and its credentials",
            root.display()
        );
        return Err(unconfinable_error(message, "start in a project's folder"));
    }
    if let Some(own_dir) = own_dirs.iter().find(|dir| dir.starts_with(root)) {
        let message = format!(
            "the sandbox cannot hide Cyborgy's folder {}, as it is inside the work tree",
            own_dir.display()
        );
        return Err(unconfinable_error(message, "move it out"));
    }
    Ok(())
}

/// Hides the folders of all agents, apart from what they share. Returns those folders.
fn hide_agents_files(policy: &mut AccessPolicy, env: &Env, work_tree: &WorkTree) -> Vec<PathBuf> {
    let mut all_dirs = Vec::new();
    for paths in ALL_AGENTS.iter().filter_map(|agent| (agent.state.locate)(env).ok()) {
        let is_in_dirs = |path: &&PathBuf| paths.dirs.iter().any(|dir| path.starts_with(dir));
        let outside_settings = paths.settings.iter().filter(|path| !is_in_dirs(path));
        for path in paths.dirs.iter().chain(outside_settings) {
            let real_path = fs::canonicalize_lenient(path);
            if real_path.starts_with(&work_tree.root) || work_tree.root.starts_with(&real_path) {
                continue;
            }
            policy.hide(&real_path);
            let is_shared =
                |entry: &PathBuf| SHARED_AGENT_ENTRIES.iter().any(|name| entry.ends_with(name));
            for entry in fs::list_dir(&real_path).into_iter().filter(is_shared) {
                policy.allow(entry, Access::Read);
            }
            all_dirs.push(real_path);
        }
    }
    all_dirs
}

/// Returns the credential stores that exist, and the files that links in them lead to.
fn resolve_credential_stores(env: &Env) -> Vec<PathBuf> {
    let mut real_paths = Vec::new();
    for store in known_paths::credential_stores(env) {
        if !store.exists() {
            continue;
        }
        let real_path = fs::canonicalize_lenient(&store);
        let links = fs::list_dir(&real_path).into_iter().filter(|entry| entry.is_symlink());
        real_paths.extend(links.filter_map(|link| link.canonicalize().ok()));
        real_paths.push(real_path);
    }
    // Everyone can read the Nix store, and hiding one path there takes a rule for all the others.
    real_paths.retain(|path| !path.starts_with("/nix/store") && !path.starts_with("/dev"));
    real_paths
}
