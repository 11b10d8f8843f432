//! Stores a version of a skill, and decides whether it may replace the current version.

use serde::{Deserialize, Serialize};
use strum::Display;

use super::{find, write};
use crate::error::{Error, ErrorKind, Result};
use crate::model::access::AccessLevel;
use crate::model::chunks::FileChunks;
use crate::model::name::Name;
use crate::model::skill::SkillFiles;
use crate::model::source::SkillSource;
use crate::ops::{Op, OpContext, now_micros};
use crate::store::Db;

/// Stores files as the current version of a skill. Unless it is forced, it fails rather than
/// replace work that the caller has not seen.
#[derive(Debug, Serialize, Deserialize)]
pub struct SaveSkill {
    pub name: Name,
    pub files: FileChunks,
    pub origin: SkillOrigin,
    /// Whether to replace the current version even if the saved files conflict with it. The
    /// replaced version stays in the skill's history.
    pub force: bool,
}

/// Where the files that are being saved come from.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum SkillOrigin {
    /// The files were fetched from this source.
    Fetched(SkillSource),
    /// The files were fetched from `to`, to which the skill has moved since it was fetched.
    Moved { from: SkillSource, to: SkillSource },
    /// The files are an edit of this version, or with `None`, were written from scratch.
    Edited(Option<String>),
}

/// The result of [`SaveSkill`].
#[derive(Debug, Serialize, Deserialize)]
pub struct SavedSkill {
    pub name: Name,
    /// The skill's current version after the save.
    pub version: String,
    pub change: SaveOutcome,
}

/// The effect that a save had on a skill's current version.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "lowercase")]
pub enum SaveOutcome {
    Added,
    Updated,
    Unchanged,
}

/// The head of a stored skill: its current version, and where the skill was fetched from.
#[derive(Debug, Clone, PartialEq)]
struct SkillHead {
    version: String,
    /// The skill's source, and the version that was last fetched from it.
    fetched: Option<(SkillSource, String)>,
}

impl Op for SaveSkill {
    const NAME: &'static str = "skills/save";
    const ACCESS: AccessLevel = AccessLevel::Unscoped;
    type Output = SavedSkill;

    async fn run(mut self, cx: &OpContext<'_>) -> Result<SavedSkill> {
        let files = SkillFiles::from(std::mem::take(&mut self.files));
        let skill_md = files.validate()?;
        let version = files.version();

        let mut db = cx.store.write().await?;
        let old_head = read_head(&mut db, &self.name).await?;
        let new_head = self.next_head(old_head.as_ref(), &version)?;
        let change = match &old_head {
            None => SaveOutcome::Added,
            Some(old_head) if old_head.version == new_head.version => SaveOutcome::Unchanged,
            Some(_) => SaveOutcome::Updated,
        };

        if change != SaveOutcome::Unchanged {
            if skill_md.runs_unasked() && cx.is_agent() {
                let message = "an agent cannot store a skill that has `hooks` or `allowed-tools`";
                return Err(Error::new(ErrorKind::Forbidden, message).hint("ask the user to do it"));
            }
            write::make_current(&mut db, &self.name, &version, &skill_md, now_micros()).await?;
            write::add_version(&mut db, &self.name, &files, cx.user, now_micros()).await?;
        }
        write::set_source(&mut db, &self.name, new_head.fetched.as_ref()).await?;
        db.commit().await?;
        Ok(SavedSkill { name: self.name, version: new_head.version, change })
    }
}

impl SaveSkill {
    /// Returns the head that the skill has after `version` is saved. Fails if the save would
    /// replace work that the caller has not seen.
    fn next_head(&self, old: Option<&SkillHead>, version: &str) -> Result<SkillHead> {
        let fetched = match &self.origin {
            SkillOrigin::Fetched(source) | SkillOrigin::Moved { to: source, .. } => {
                let redacted_source =
                    SkillSource { root: source.root.redacted(), path: source.path.clone() };
                Some((redacted_source, version.to_owned()))
            }
            SkillOrigin::Edited(_) => old.and_then(|old| old.fetched.clone()),
        };
        let new = SkillHead { version: version.to_owned(), fetched };
        let Some(old) = old else { return Ok(new) };
        if self.force {
            return Ok(new);
        }

        if old.version == version {
            // An identical copy from another source does not take over the right to update the
            // skill.
            if let SkillOrigin::Fetched(source) | SkillOrigin::Moved { from: source, .. } =
                &self.origin
                && let Some((old_source, _)) = &old.fetched
                && !source.is_same_location(old_source)
            {
                return Ok(old.clone());
            }
            return Ok(new);
        }

        match &self.origin {
            SkillOrigin::Edited(base_version) => {
                check_edit_base(&self.name, base_version.as_deref(), &old.version)?;
                Ok(new)
            }
            SkillOrigin::Fetched(source) | SkillOrigin::Moved { from: source, .. } => {
                head_after_fetch(&self.name, source, old, new)
            }
        }
    }
}

/// Fails unless an edit was made from the skill's current version.
fn check_edit_base(name: &Name, base: Option<&str>, current: &str) -> Result<()> {
    let message = match base {
        Some(base) if base == current => return Ok(()),
        Some(base) => {
            format!("skill `{name}` has moved from version {base} to {current} since you pulled it")
        }
        None => format!("a skill named `{name}` is stored, and this folder was not pulled from it"),
    };
    let hint = format!(
        "run `cyborgy skills pull {name} --dir OTHER` and merge there, or push with `--force`"
    );
    Err(Error::conflict(message).hint(hint))
}

/// Returns the head after a fetch from `source` has produced a version other than the current one.
///
/// Fails if the stored skill does not come from that source, or if both the stored skill and the
/// source have changed since the last fetch.
fn head_after_fetch(
    name: &Name,
    source: &SkillSource,
    old: &SkillHead,
    new: SkillHead,
) -> Result<SkillHead> {
    let last_fetched_version = match &old.fetched {
        Some((stored_source, version)) if source.is_same_location(stored_source) => version,
        _ => return Err(name_taken_error(name, old)),
    };
    let source_has_changed = *last_fetched_version != new.version;
    let has_pushed_edits = *last_fetched_version != old.version;
    if !source_has_changed {
        // The versions differ only because of pushed edits, and those stay current.
        return Ok(SkillHead { version: old.version.clone(), ..new });
    }
    if has_pushed_edits {
        let message = format!("skill `{name}` has pushed edits, and its source changed too");
        let hint = "add `--force` to take the source; the edits stay in the skill's history";
        return Err(Error::conflict(message).hint(hint));
    }
    Ok(new)
}

/// Returns the error for a fetched skill whose name belongs to an unrelated `stored` skill.
fn name_taken_error(name: &Name, stored: &SkillHead) -> Error {
    let from_source = match &stored.fetched {
        Some((source, _)) => format!(", from {source}"),
        None => String::new(),
    };
    Error::conflict(format!("a different skill named `{name}` is stored{from_source}"))
        .hint("install this one alone with `--name OTHER`, or replace that one with `--force`")
}

async fn read_head(db: &mut Db, name: &Name) -> Result<Option<SkillHead>> {
    let Some(row) = find(db, name).await? else { return Ok(None) };
    let source = row.parse_source()?;
    Ok(Some(SkillHead { version: row.version, fetched: source.zip(row.source_version) }))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Returns a strategy for the origin and the version of a save. It draws on only two sources
    /// and four versions, so that saves often collide.
    fn any_save() -> impl Strategy<Value = (SkillOrigin, String)> {
        let fetched = "acme/[ab]"
            .prop_map(|source| SkillOrigin::Fetched(SkillSource::parse_git(&source).unwrap()));
        let edited = prop::option::of("[1-4]").prop_map(SkillOrigin::Edited);
        (prop_oneof![fetched, edited], "[1-4]")
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        /// Without `force`, a version is replaced only by an edit of that version, or by an update
        /// from the source that it was fetched from.
        #[test]
        fn a_save_never_replaces_a_version_that_the_caller_has_not_seen(
            saves in prop::collection::vec(any_save(), 1..12),
        ) {
            let mut head: Option<SkillHead> = None;
            let mut first_source = None;
            for (origin, version) in saves {
                let save = SaveSkill {
                    name: "a".parse().unwrap(),
                    files: FileChunks::default(),
                    origin,
                    force: false,
                };
                let Ok(new) = save.next_head(head.as_ref(), &version) else { continue };
                if let SkillOrigin::Fetched(source) = &save.origin {
                    first_source.get_or_insert(source.clone());
                }
                if let Some(old) = head
                    && old.version != new.version
                {
                    let was_seen = match save.origin {
                        SkillOrigin::Edited(base) => base == Some(old.version),
                        SkillOrigin::Fetched(source) | SkillOrigin::Moved { from: source, .. } => {
                            let is_first_source = first_source.as_ref() == Some(&source);
                            let is_unedited = old.fetched == Some((source, old.version));
                            is_first_source && is_unedited
                        }
                    };
                    prop_assert!(was_seen);
                }
                head = Some(new);
            }
        }
    }
}
