//! Tells the settings of a repository that can run nothing from all others.
//!
//! Ordinary work changes both kinds, and often at once: Git notes a branch's upstream, and
//! `npm install` sets the folder for hooks.

use std::path::Path;

use crate::sys::git::{self, ConfigSetting, Repository};

/// The settings that name no command, no other file and no repository, as `section.key`.
const HARMLESS_KEYS: [&str; 26] = [
    "branch.description",
    "branch.gh-merge-base",
    "branch.merge",
    "branch.rebase",
    "branch.vscode-merge-base",
    "core.autocrlf",
    "core.bare",
    "core.eol",
    "core.filemode",
    "core.ignorecase",
    "core.logallrefupdates",
    "core.repositoryformatversion",
    "core.sparsecheckout",
    "core.sparsecheckoutcone",
    "core.symlinks",
    "extensions.objectformat",
    "gc.auto",
    "init.defaultbranch",
    "lfs.access",
    "lfs.repositoryformatversion",
    "pull.rebase",
    "remote.fetch",
    "remote.gh-resolved",
    "submodule.active",
    "user.email",
    "user.name",
];
/// The starts of the addresses of repositories on other machines, whose hooks do not run here.
const NETWORK_PREFIXES: [&str; 5] = ["https://", "http://", "ssh://", "git://", "git@"];

/// The settings of a repository before and after a step.
pub(super) struct ConfigChange<'a> {
    git_dir: &'a Path,
    before: Vec<ConfigSetting>,
    after: Vec<ConfigSetting>,
}

impl<'a> ConfigChange<'a> {
    /// Compares the file at `path` with its copy at `original`, which is missing if the file is new.
    /// Returns `None` unless both are valid config files of a repository.
    pub fn read(path: &'a Path, original: &Path) -> Option<Self> {
        let is_config = (path.ends_with("config") || path.ends_with("config.worktree"))
            && path.with_file_name("HEAD").exists();
        if !is_config || !path.is_file() || path.is_symlink() || original.is_symlink() {
            return None;
        }
        let before = git::config_settings(original)?;
        Some(Self { git_dir: path.parent()?, before, after: git::config_settings(path)? })
    }

    /// Returns whether only harmless settings have been added, changed or removed.
    pub fn is_harmless(&self) -> bool {
        let is_significant = |setting: &&ConfigSetting| !self.is_harmless_setting(setting);
        self.before.iter().filter(is_significant).eq(self.after.iter().filter(is_significant))
    }

    /// Returns the harmless settings that are new, or have a new value.
    pub fn into_harmless_additions(mut self) -> Vec<ConfigSetting> {
        let mut additions = std::mem::take(&mut self.after);
        additions.retain(|setting| self.is_harmless_setting(setting));
        additions.retain(|setting| !self.before.contains(setting));
        additions
    }

    fn is_harmless_setting(&self, setting: &ConfigSetting) -> bool {
        let mut values = setting.values.iter();
        match setting.key.as_str() {
            "remote.url" | "submodule.url" => self.is_harmless_address(setting),
            // This may be the path of a repository, in place of the name of a remote.
            "branch.remote" => values.all(|remote| !remote.contains('/')),
            "core.worktree" => values.all(|root| self.is_own_work_tree(root)),
            key => HARMLESS_KEYS.contains(&key),
        }
    }

    /// Returns whether a remote or a submodule has kept its address, or is new and has one that runs
    /// nothing here. A new submodule may have been cloned from a folder on this machine.
    fn is_harmless_address(&self, setting: &ConfigSetting) -> bool {
        let is_same_key =
            |old: &ConfigSetting| old.key == setting.key && old.subsection == setting.subsection;
        if self.before.iter().any(is_same_key) {
            return self.before.contains(setting);
        }
        let is_new_repository = self.before.is_empty() && self.git_dir.join("objects").exists();
        setting.values.iter().all(|address| {
            NETWORK_PREFIXES.iter().any(|prefix| address.starts_with(prefix))
                || (is_new_repository && address.starts_with('/'))
        })
    }

    /// Returns whether the folder `root` is a work tree that leads back to this Git directory.
    fn is_own_work_tree(&self, root: &str) -> bool {
        let repository = Repository::open(&self.git_dir.join(root));
        let git_dir = repository.and_then(|repository| repository.git_dir.canonicalize().ok());
        git_dir.is_some_and(|git_dir| git_dir == self.git_dir)
    }
}
