//! Describes which files a process may use, and turns that into rules that only allow.
//!
//! Landlock, the kernel's sandbox for ordinary users, has no rule that denies. To hide a folder,
//! its siblings are allowed one by one, and so are those of each folder above it.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use strum::{EnumString, IntoStaticStr};

/// What may be done with a path and all below it. Each level includes those before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, EnumString, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Access {
    /// Only the names can be listed.
    Hidden,
    /// Files can be read and run.
    Read,
    Write,
    /// The Unix sockets of processes outside the sandbox can be reached too.
    Connect,
}

/// The access that a process has to each path.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct AccessPolicy {
    /// The version of Landlock's interface with which the policy is enforced.
    pub abi: u8,
    /// The rules, by absolute paths with no links. The deepest rule above a file decides.
    /// The keys are not `PathBuf`s, which take far longer to compare.
    rules: BTreeMap<OsString, Access>,
}

impl AccessPolicy {
    /// Returns a policy that allows nothing.
    pub fn new(abi: u8) -> Self {
        Self { abi, rules: BTreeMap::new() }
    }

    /// Hides `path`, except for what deeper rules allow.
    pub fn hide(&mut self, path: impl Into<PathBuf>) {
        self.set_rule(&path.into(), Access::Hidden);
    }

    /// Gives at least `access` to `path`, except for what deeper rules hide.
    pub fn allow(&mut self, path: impl Into<PathBuf>, access: Access) {
        let path = path.into();
        if self.access_to(&path) >= access {
            return;
        }
        // A deeper rule that allows less was not meant to take anything away.
        for (_, deeper_access) in self.rules.range_mut(keys_below(&path)) {
            if *deeper_access != Access::Hidden {
                *deeper_access = access.max(*deeper_access);
            }
        }
        self.set_rule(&path, access);
    }

    fn set_rule(&mut self, path: &Path, access: Access) {
        // Rebuilding the path from its components gives each path only one spelling.
        self.rules.insert(PathBuf::from_iter(path).into(), access);
    }

    /// Gives `path` a rule of its own, with the access that it has. The path then keeps that access
    /// even if a folder above it cannot be listed.
    pub fn keep_separate_rule(&mut self, path: &Path) {
        self.set_rule(path, self.access_to(path));
    }

    /// Returns whether a path below the folder `dir` is hidden.
    pub fn hides_anything_in(&self, dir: &Path) -> bool {
        let mut hidden_rules = self.rules.iter().filter(|(_, access)| **access == Access::Hidden);
        hidden_rules.any(|(path, _)| Path::new(path).starts_with(dir))
    }

    /// Returns the access to an absolute path that has no links.
    pub fn access_to(&self, path: &Path) -> Access {
        let deepest_rule =
            path.ancestors().find_map(|ancestor| self.rules.get(ancestor.as_os_str()));
        deepest_rule.copied().unwrap_or(Access::Hidden)
    }

    /// Returns the paths that together cover all that has at least `access`, and nothing else.
    /// `list_dir` returns the entries of a folder.
    pub fn paths_with(
        &self,
        access: Access,
        list_dir: impl Fn(&Path) -> Vec<PathBuf>,
    ) -> Vec<PathBuf> {
        if access == Access::Hidden {
            return vec!["/".into()];
        }
        let (allowed, denied): (Vec<_>, Vec<_>) =
            self.rules.iter().partition(|(_, rule)| **rule >= access);
        let dirs_above_denied =
            denied.iter().flat_map(|(path, _)| Path::new(path).ancestors().skip(1));
        let dirs_to_split: BTreeSet<&OsStr> = dirs_above_denied.map(Path::as_os_str).collect();

        let mut paths = Vec::new();
        let mut pending: Vec<PathBuf> = allowed.into_iter().map(|(path, _)| path.into()).collect();
        while let Some(path) = pending.pop() {
            if dirs_to_split.contains(path.as_os_str()) {
                // An entry with a rule of its own is either denied, or was pending from the start.
                let entries = list_dir(&path).into_iter();
                pending.extend(entries.filter(|entry| !self.rules.contains_key(entry.as_os_str())));
            } else {
                paths.push(path);
            }
        }
        paths
    }

    /// Returns the policy as command-line arguments: the ABI, and then `ACCESS=PATH` for each rule.
    pub fn to_args(&self) -> Vec<OsString> {
        let mut args = vec![OsString::from(self.abi.to_string())];
        for (path, access) in &self.rules {
            let mut arg = OsString::from(<&str>::from(access));
            arg.push("=");
            arg.push(path);
            args.push(arg);
        }
        args
    }

    /// Parses the arguments that [`Self::to_args`] returns.
    pub fn from_args(args: &[OsString]) -> Option<Self> {
        let (abi, rules) = args.split_first()?;
        let mut policy = Self::new(abi.to_str()?.parse().ok()?);
        for rule in rules {
            let mut parts = rule.as_bytes().splitn(2, |byte| *byte == b'=');
            let access = str::from_utf8(parts.next()?).ok()?.parse().ok()?;
            policy.rules.insert(OsStr::from_bytes(parts.next()?).into(), access);
        }
        Some(policy)
    }
}

/// Returns the range of the paths inside the folder `dir`, in the order of bytes.
fn keys_below(dir: &Path) -> Range<OsString> {
    let mut name = PathBuf::from_iter(dir).into_os_string();
    if name == "/" {
        name.clear();
    }
    // In ASCII, `0` comes right after `/`.
    let [start, end] =
        ["/", "0"].map(|suffix| [name.as_os_str(), suffix.as_ref()].join(OsStr::new("")));
    start..end
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const NAMES: [&str; 2] = ["a", "b=c"];
    const LEVELS: [Access; 4] = [Access::Hidden, Access::Read, Access::Write, Access::Connect];
    /// The depth of the files in the imagined tree. All that is above them is a folder.
    const FILE_DEPTH: usize = 4;

    fn list_dir(dir: &Path) -> Vec<PathBuf> {
        NAMES.map(|name| dir.join(name)).into()
    }

    fn all_files() -> Vec<PathBuf> {
        let mut paths = vec![PathBuf::from("/")];
        for _ in 0..FILE_DEPTH {
            paths = paths.iter().flat_map(|dir| list_dir(dir)).collect();
        }
        paths
    }

    fn any_policy() -> impl Strategy<Value = AccessPolicy> {
        let names = prop::collection::vec(prop::sample::select(&NAMES[..]), 0..=FILE_DEPTH);
        let rule = (names, prop::sample::select(&LEVELS[..]));
        prop::collection::vec(rule, 0..8).prop_map(|rules| {
            let mut policy = AccessPolicy::new(9);
            for (names, access) in rules {
                let path = Path::new("/").join(names.join("/"));
                match access {
                    Access::Hidden => policy.hide(path),
                    _ => policy.allow(path, access),
                }
            }
            policy
        })
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn the_allowed_paths_cover_exactly_what_the_policy_allows(policy in any_policy()) {
            for access in &LEVELS[1..] {
                let allowed_paths = policy.paths_with(*access, list_dir);
                for file in all_files() {
                    let is_covered = allowed_paths.iter().any(|path| file.starts_with(path));
                    prop_assert_eq!(is_covered, policy.access_to(&file) >= *access);
                }
            }
        }

        #[test]
        fn allowing_a_path_takes_nothing_away(policy in any_policy()) {
            let mut widened = policy.clone();
            widened.allow("/a", Access::Read);
            for file in all_files() {
                prop_assert!(widened.access_to(&file) >= policy.access_to(&file));
            }
        }

        #[test]
        fn a_policy_survives_the_command_line(policy in any_policy()) {
            prop_assert_eq!(AccessPolicy::from_args(&policy.to_args()), Some(policy));
        }
    }
}
