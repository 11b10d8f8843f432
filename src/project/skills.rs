//! Finds the files of a project's skills, and fetches and pins those that come from Git.
//!
//! A pinned skill is kept on this machine in a folder that is named after its pin, so that a launch
//! needs no network.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::{Path, PathBuf};

use super::file::{FILE_NAME, SkillEntry};
use super::lock::{self, LOCK_NAME, Pin};
use super::trust::TrustItem;
use super::{Problems, Project, untrusted_error};
use crate::error::{Error, IoContext, Result};
use crate::model::name::Name;
use crate::model::role::Role;
use crate::model::skill::{ActiveSkill, EnabledBy, SkillFiles};
use crate::model::source::{SkillSource, SourceRoot};
use crate::model::text;
use crate::ops::skills::{SaveOutcome, SavedSkill};
use crate::skills::{self, FetchedSource, SummaryCache};
use crate::sys::fs::{self, FileAccess};

/// The number of digits of a hash that is shown.
const SHOWN_HASH_DIGITS: usize = 16;

impl Project<'_> {
    pub fn has_skill(&self, name: &Name) -> bool {
        self.file.all_skills().any(|(own_name, _)| own_name == name)
    }

    /// Returns whether `skill`, which a launch with `role` gets, is from the project file.
    pub fn is_own_skill(&self, role: Option<&Role>, skill: &ActiveSkill) -> bool {
        let mut entries = self.skill_entries(role.map(|role| &role.name));
        skill.source.is_some()
            && entries.any(|(name, _, level)| *name == skill.name && level == skill.enabled_by)
    }

    /// Returns the skills for `role` that are trusted and on this machine. The others are `problems`.
    pub(super) fn skills(
        &self,
        role: Option<&Name>,
        summaries: &mut SummaryCache,
        problems: &mut Problems,
    ) -> Vec<ActiveSkill> {
        let mut skills = Vec::new();
        for (name, entry, enabled_by) in self.skill_entries(role) {
            let item = self.skill_trust_item(name, entry, summaries);
            if !item.is_trusted() {
                problems.untrusted.push(item.title);
                continue;
            }
            match self.load_skill(name, entry, enabled_by, summaries) {
                Ok(skill) => skills.push(skill),
                // If fetching it has failed, that is the cause.
                Err(error) => {
                    problems.failed_skills.entry(name.clone()).or_insert(error);
                }
            }
        }
        skills
    }

    /// Fetches each pinned skill for `role` that is trusted, and that this machine lacks.
    pub async fn fetch_pinned_skills(
        &self,
        role: Option<&Name>,
        summaries: &mut SummaryCache,
        problems: &mut Problems,
    ) {
        let mut missing = Vec::new();
        for (name, entry, enabled_by) in self.skill_entries(role) {
            if let SkillEntry::Git(source) = entry
                && let Some(pin) = self.pin_for(name, entry)
                && self.skill_trust_item(name, entry, summaries).is_trusted()
                && self.load_skill(name, entry, enabled_by, summaries).is_err()
            {
                missing.push((source.clone(), pin.clone()));
            }
        }
        if missing.is_empty() {
            return;
        }
        let mut fetcher = Fetcher::new(self.pinned_dir());
        let fetch_all = move || {
            let mut failures = BTreeMap::new();
            for (source, pin) in missing {
                if let Err(error) = fetcher.fetch_pinned(&source, &pin) {
                    failures.insert(pin.name, error);
                }
            }
            failures
        };
        // Git may take long, and a runner has to renew its lease meanwhile.
        problems
            .failed_skills
            .extend(tokio::task::spawn_blocking(fetch_all).await.unwrap_or_default());
    }

    /// Fetches the pinned skills for all roles. Returns an error for each skill that cannot be used.
    pub async fn fetch_all_skills(&self) -> Vec<Error> {
        let mut summaries = SummaryCache::new(&self.app.dirs, &self.trust_scope);
        let mut problems = Problems::default();
        for role in [None].into_iter().chain(self.file.roles.keys().map(Some)) {
            self.fetch_pinned_skills(role, &mut summaries, &mut problems).await;
            self.skills(role, &mut summaries, &mut problems);
        }
        problems.take_errors()
    }

    /// Pins the newest versions of the skills `names`, or of all skills, and writes the lock file. If
    /// one cannot be fetched, no pin moves. What the user has to know is added to `warnings`.
    pub fn update_pins(
        &mut self,
        names: &[Name],
        warnings: &mut Vec<String>,
    ) -> Result<Vec<SavedSkill>> {
        let mut summaries = SummaryCache::new(&self.app.dirs, &self.trust_scope);
        let mut fetcher = Fetcher::new(self.pinned_dir());
        let mut pins: Vec<Pin> = Vec::new();
        let mut updated = Vec::new();
        for (name, entry) in self.file.all_skills() {
            let SkillEntry::Git(source) = entry else { continue };
            let old_pin = self.pin_for(name, entry);
            if pins.iter().any(|pin| pin.is_for(name, entry)) {
                continue;
            }
            if !names.is_empty() && !names.contains(name) {
                pins.extend(old_pin.cloned());
                continue;
            }
            let item = self.skill_trust_item(name, entry, &mut summaries);
            if !item.is_trusted() {
                return Err(untrusted_error(&[item.title]));
            }
            let (pin, runs_unasked) =
                fetcher.pin_newest(name, source, warnings).map_err(|error| {
                    error
                        .with_context(format!("skill `{name}`"))
                        .hint(format!("check its source in {FILE_NAME}"))
                })?;
            let change = match old_pin {
                Some(old_pin) if *old_pin == pin => SaveOutcome::Unchanged,
                Some(_) => SaveOutcome::Updated,
                None => SaveOutcome::Added,
            };
            // A user who asks for the new version of a trusted source need not agree again, unless it
            // would run something unasked.
            let new_item = self.git_skill_trust_item(name, entry, Some(&pin));
            if item.is_recorded() && !runs_unasked && !self.app.is_run_by_agent() {
                new_item.record()?;
            }
            if !new_item.is_trusted() {
                let reason = if runs_unasked { ", as it has hooks or approves tools" } else { "" };
                warnings.push(format!("the new version of {name} needs `cyborgy trust`{reason}"));
            }
            let version = pin.sha256[..SHOWN_HASH_DIGITS].to_owned();
            updated.push(SavedSkill { name: name.clone(), version, change });
            pins.push(pin);
        }
        pins.sort();
        if pins != self.pins {
            lock::write(&self.dir, &pins)?;
            self.pins = pins;
        }
        Ok(updated)
    }

    pub(super) fn skill_trust_item(
        &self,
        name: &Name,
        entry: &SkillEntry,
        summaries: &mut SummaryCache,
    ) -> TrustItem {
        let SkillEntry::Folder(path) = entry else {
            return self.git_skill_trust_item(name, entry, self.pin_for(name, entry));
        };
        // The text of a skill in the repository may change like any other file there. What makes an
        // agent run commands without asking may not.
        let summary = summaries.get(&self.source_in_repository(path)).ok();
        let (detail, digest) = match summary {
            Some(summary) if summary.runs_unasked => {
                (format!("{entry}, which has hooks or approves tools"), summary.digest)
            }
            _ => (entry.to_string(), String::new()),
        };
        self.trust_item(format!("the skill {name}"), detail, &format!("{entry} {digest}"))
    }

    fn git_skill_trust_item(
        &self,
        name: &Name,
        entry: &SkillEntry,
        pin: Option<&Pin>,
    ) -> TrustItem {
        let (detail, pinned) = match pin {
            Some(Pin { path, commit, sha256, .. }) => (
                format!(
                    "{entry}, pinned as ./{} at {commit}",
                    text::one_line(&path.to_string_lossy())
                ),
                format!("{} {commit} {sha256}", path.display()),
            ),
            None => (format!("{entry}, which is not pinned yet"), String::new()),
        };
        self.trust_item(format!("the skill {name}"), detail, &format!("{entry} {pinned}"))
    }

    fn skill_entries(
        &self,
        role: Option<&Name>,
    ) -> impl Iterator<Item = (&Name, &SkillEntry, EnabledBy)> {
        let role_skills = role
            .and_then(|name| self.file.roles.get(name))
            .into_iter()
            .flat_map(|role| &role.skills);
        let for_role = role_skills.map(|(name, entry)| (name, entry, EnabledBy::Role));
        for_role
            .chain(self.file.skills.iter().map(|(name, entry)| (name, entry, EnabledBy::Project)))
    }

    fn load_skill(
        &self,
        name: &Name,
        entry: &SkillEntry,
        enabled_by: EnabledBy,
        summaries: &mut SummaryCache,
    ) -> Result<ActiveSkill> {
        if let SkillEntry::Folder(path) = entry {
            let source = self.source_in_repository(path);
            return Ok(summaries.get(&source)?.into_skill(name.clone(), enabled_by, source));
        }
        let Some(pin) = self.pin_for(name, entry) else {
            let hint = format!("run `cyborgy skills update {name}`, and commit {LOCK_NAME}");
            return Err(Error::invalid(format!("{LOCK_NAME} has no pin for its source")).hint(hint));
        };
        let root = SourceRoot::Folder { folder: self.pinned_dir().join(pin.folder_name()) };
        let source = SkillSource { root, path: PathBuf::new() };
        match summaries.get(&source) {
            Ok(summary) if summary.digest == pin.sha256 => {
                Ok(summary.into_skill(name.clone(), enabled_by, source))
            }
            _ => Err(Error::not_found("it has not been fetched")
                .hint("`cyborgy trust` fetches it, or says why it cannot")),
        }
    }

    /// Returns the source for a folder of the repository, from which no link may lead out.
    fn source_in_repository(&self, path: &Path) -> SkillSource {
        let full_path = fs::canonicalize_lenient(&self.dir.join(path));
        let path = full_path.strip_prefix(&self.work_tree).unwrap_or(&full_path).to_owned();
        SkillSource { root: SourceRoot::Folder { folder: self.work_tree.clone() }, path }
    }

    fn pin_for(&self, name: &Name, entry: &SkillEntry) -> Option<&Pin> {
        self.pins.iter().find(|pin| pin.is_for(name, entry))
    }

    fn pinned_dir(&self) -> PathBuf {
        self.app.dirs.projects.join("skills")
    }
}

/// Fetches skills into the folder for pinned ones. Each revision of a repository is fetched once.
struct Fetcher {
    pinned_dir: PathBuf,
    repositories: BTreeMap<SourceRoot, FetchedSource>,
}

impl Fetcher {
    fn new(pinned_dir: PathBuf) -> Self {
        Self { pinned_dir, repositories: BTreeMap::new() }
    }

    /// Fetches the commit of `pin` from the repository of `source`. Fails if the files differ.
    fn fetch_pinned(&mut self, source: &SkillSource, pin: &Pin) -> Result<()> {
        let mut source = source.with_path(pin.path.clone());
        if let SourceRoot::Git { reference, .. } = &mut source.root {
            *reference = Some(pin.commit.clone());
        }
        let files = self.fetch(&source)?.tree.read(&pin.path)?.files;
        if files.digest() != pin.sha256 {
            let message =
                format!("its files do not match the hash in {LOCK_NAME}, so it was refused");
            let hint = "find out who changed the source or the lock file; `cyborgy skills update` \
                        pins what is there now";
            return Err(Error::invalid(message).hint(hint));
        }
        self.keep(pin, &files)
    }

    /// Fetches the skill `name` from `source` as it is now, and returns its pin and whether it runs
    /// anything unasked.
    fn pin_newest(
        &mut self,
        name: &Name,
        source: &SkillSource,
        warnings: &mut Vec<String>,
    ) -> Result<(Pin, bool)> {
        let FetchedSource { tree, commit, source: found_source, skipped, .. } =
            self.fetch(source)?;
        // The fetch may have shown that the name of the branch takes in the start of the path.
        let branch = Vec::from_iter(found_source.root.reference());
        let mut path = source.with_reference_among(&branch).unwrap_or_else(|| source.clone()).path;
        if !tree.has_skill_at(&path) {
            path = tree
                .find_by_name(Path::new(""), name)
                .map_err(|error| error.with_context(&source.root))?;
        }
        let skill = tree.read(&path)?;
        let reasons = skipped.iter().chain(&skill.skipped);
        warnings.extend(reasons.map(|reason| format!("left out of {name}: {reason}")));
        let pin = Pin {
            name: name.clone(),
            source: SkillEntry::Git(source.clone()).to_string(),
            path,
            commit: commit.clone().unwrap_or_default(),
            sha256: skill.files.digest(),
        };
        self.keep(&pin, &skill.files)?;
        Ok((pin, skill.files.validate()?.runs_unasked()))
    }

    fn fetch(&mut self, source: &SkillSource) -> Result<&FetchedSource> {
        match self.repositories.entry(source.root.clone()) {
            Entry::Occupied(entry) => Ok(entry.into_mut()),
            Entry::Vacant(entry) => Ok(entry.insert(skills::fetch(source)?)),
        }
    }

    /// Writes `files` to the folder of `pin`, unless they are there.
    fn keep(&self, pin: &Pin, files: &SkillFiles) -> Result<()> {
        let _lock = fs::lock_dir(&self.pinned_dir)?;
        let folder = self.pinned_dir.join(pin.folder_name());
        if skills::checkout::read(&folder).is_ok_and(|kept| kept.files == *files) {
            return Ok(());
        }
        let draft = self.pinned_dir.join("draft");
        for leftover in [&draft, &folder].into_iter().filter(|path| path.exists()) {
            fs::remove(leftover)?;
        }
        fs::write_files(&draft, files, FileAccess::ReadOnly)?;
        std::fs::rename(&draft, &folder).io_context("create", &folder)
    }
}
