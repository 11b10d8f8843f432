//! Remembers what the skills in local folders were like, so that a launch need not read them again.
//!
//! A summary stays valid while none of the files and folders that were read for it has changed.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::read_local;
use crate::error::Result;
use crate::model::name::Name;
use crate::model::skill::{ActiveSkill, EnabledBy};
use crate::model::source::SkillSource;
use crate::model::{limits, text};
use crate::sys::dirs::Dirs;
use crate::sys::fs;

/// How long before it is read a file has to be at rest for its summary to be kept. A file's time is
/// too coarse to show a second change within that.
const MIN_FILE_AGE: Duration = Duration::from_millis(20);

/// What a launch has to know of a skill.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SkillSummary {
    pub version: String,
    /// The SHA-256 digest of its files.
    pub digest: String,
    pub description: String,
    pub disable_model_invocation: bool,
    /// Whether it has hooks, or approves tools.
    pub runs_unasked: bool,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    summary: SkillSummary,
    /// Each file and folder that was read, with the time of its last change in microseconds.
    change_times: Vec<(PathBuf, i64)>,
}

/// The summaries for one workspace. Dropping this saves those that are new.
pub struct SummaryCache {
    path: PathBuf,
    /// The summaries by the paths of their skills. They are read on first use.
    entries: Option<BTreeMap<String, Entry>>,
    has_changed: bool,
}

impl SummaryCache {
    pub fn new(dirs: &Dirs, workspace_id: &str) -> Self {
        let name = text::short_digest([workspace_id, env!("CARGO_PKG_VERSION")]);
        let path = dirs.cache.join("skill-summaries").join(name);
        Self { path, entries: None, has_changed: false }
    }

    /// Returns the summary of the skill at `source`, which is in a local folder, as it is now.
    pub fn get(&mut self, source: &SkillSource) -> Result<SkillSummary> {
        let entries = self.entries.get_or_insert_with(|| {
            let json = fs::read_if_exists(&self.path, limits::AGENT_CONFIG_BYTES).ok().flatten();
            serde_json::from_slice(&json.unwrap_or_default()).unwrap_or_default()
        });
        let key = source.to_string();
        if let Some(Entry { summary, change_times }) = entries.get(&key)
            && change_times.iter().all(|(path, time)| changed_at(path) == Some(*time))
        {
            return Ok(summary.clone());
        }

        let at_rest_before = (Timestamp::now() - MIN_FILE_AGE).as_microsecond();
        let skill = read_local(source)?;
        let skill_md = skill.files.validate()?;
        let summary = SkillSummary {
            version: skill.files.version(),
            digest: skill.files.digest(),
            disable_model_invocation: skill_md.disable_model_invocation,
            runs_unasked: skill_md.runs_unasked(),
            description: skill_md.description,
        };
        let with_time = |path: PathBuf| {
            let time = changed_at(&path).filter(|time| *time < at_rest_before)?;
            Some((path, time))
        };
        if let Some(change_times) = skill.read_paths.into_iter().map(with_time).collect() {
            entries.insert(key, Entry { summary: summary.clone(), change_times });
            self.has_changed = true;
        }
        Ok(summary)
    }

    fn save(&mut self) -> Result<()> {
        let Some(entries) = self.entries.as_mut().filter(|_| self.has_changed) else {
            return Ok(());
        };
        entries.retain(|path, _| Path::new(path).exists());
        fs::create_private_dir(&self.path.with_file_name(""))?;
        fs::write_atomic(&self.path, &serde_json::to_vec(entries)?)
    }
}

impl Drop for SummaryCache {
    fn drop(&mut self) {
        // A failure only makes the next launch read the skills again.
        let _ = self.save();
    }
}

impl SkillSummary {
    /// Returns the skill as a launch has it, with its files read from `source`.
    pub fn into_skill(self, name: Name, enabled_by: EnabledBy, source: SkillSource) -> ActiveSkill {
        let Self { version, description, disable_model_invocation, .. } = self;
        let source = Some(source);
        ActiveSkill { name, description, version, enabled_by, disable_model_invocation, source }
    }
}

/// Returns the time at which the content, the mode or the name of `path` last changed.
fn changed_at(path: &Path) -> Option<i64> {
    let metadata = path.metadata().ok()?;
    Some(metadata.ctime() * 1_000_000 + metadata.ctime_nsec() / 1000)
}
