//! Stores a version of a skill, and decides when one may replace another.

use serde::{Deserialize, Serialize};

use super::{find, write};
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::chunks::FileChunks;
use crate::model::name::Name;
use crate::model::skill::SkillFiles;
use crate::model::source::SkillSource;
use crate::ops::{Op, OpContext, now_micros};
use crate::store::Db;

#[derive(Debug, Serialize, Deserialize)]
pub struct SaveSkill {
    pub name: Name,
    pub files: FileChunks,
    pub origin: SkillOrigin,
    /// Replace the current version whatever it is. It stays in the history.
    pub force: bool,
}

/// Where the files come from.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum SkillOrigin {
    Fetched(SkillSource),
    /// Edited from this version, or written from scratch.
    Edited(Option<String>),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedSkill {
    pub name: Name,
    pub version: String,
    pub change: SaveOutcome,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SaveOutcome {
    Added,
    Updated,
    Unchanged,
}

/// What the store holds under a name.
#[derive(Debug, Clone, PartialEq)]
struct Head {
    version: String,
    /// The source, and the version last fetched from it.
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
        let old = head(&mut db, &self.name).await?;
        let new = self.advance(old.as_ref(), &version)?;
        let change = match &old {
            None => SaveOutcome::Added,
            Some(old) if old.version == new.version => SaveOutcome::Unchanged,
            Some(_) => SaveOutcome::Updated,
        };

        if change != SaveOutcome::Unchanged {
            write::make_current(&mut db, &self.name, &version, &skill_md, now_micros()).await?;
            write::add_version(&mut db, &self.name, &files, cx.user, now_micros()).await?;
        }
        write::set_source(&mut db, &self.name, new.fetched.as_ref()).await?;
        db.commit().await?;
        Ok(SavedSkill { name: self.name, version: new.version, change })
    }
}

impl SaveSkill {
    /// The head after saving `version`, unless that would bury work which the caller has not seen.
    fn advance(&self, old: Option<&Head>, version: &str) -> Result<Head> {
        let fetched = match &self.origin {
            SkillOrigin::Fetched(source) => {
                let source =
                    SkillSource { root: source.root.redacted(), path: source.path.clone() };
                Some((source, version.to_owned()))
            }
            SkillOrigin::Edited(_) => old.and_then(|old| old.fetched.clone()),
        };
        let new = Head { version: version.to_owned(), fetched };
        let Some(old) = old.filter(|_| !self.force) else { return Ok(new) };
        if old.version == version {
            // An equal copy elsewhere does not take over the right to update the skill.
            let is_rival = |((new, _), (old, _)): (&(SkillSource, _), &(SkillSource, _))| {
                !new.is_same_location(old)
            };
            let keeps_source = new.fetched.as_ref().zip(old.fetched.as_ref()).is_some_and(is_rival);
            return Ok(if keeps_source { old.clone() } else { new });
        }

        let name = &self.name;
        match (&self.origin, &old.fetched) {
            (SkillOrigin::Edited(Some(base)), _) if *base == old.version => Ok(new),
            (SkillOrigin::Edited(base), _) => Err(Error::conflict(match base {
                Some(base) => format!(
                    "skill `{name}` has moved from version {base} to {} since you pulled it",
                    old.version
                ),
                None => format!(
                    "a skill named `{name}` is stored, and this folder was not pulled from it"
                ),
            })
            .hint(format!(
                "run `cyborgy skills pull {name} --dir OTHER` and merge there, or push with \
                 `--force`"
            ))),
            (SkillOrigin::Fetched(source), Some((recorded, last)))
                if source.is_same_location(recorded) =>
            {
                if last == version {
                    Ok(Head { version: old.version.clone(), ..new })
                } else if *last == old.version {
                    Ok(new)
                } else {
                    Err(Error::conflict(format!(
                        "skill `{name}` has pushed edits, and its source changed too"
                    ))
                    .hint(
                        "add `--force` to take the source; the edits stay in the skill's history",
                    ))
                }
            }
            (SkillOrigin::Fetched(_), fetched) => {
                let origin = fetched
                    .as_ref()
                    .map(|(source, _)| format!(", from {source}"))
                    .unwrap_or_default();
                Err(Error::conflict(format!("a different skill named `{name}` is stored{origin}"))
                    .hint(
                        "install this one alone with `--name OTHER`, or replace that one with \
                         `--force`",
                    ))
            }
        }
    }
}

async fn head(db: &mut Db, name: &Name) -> Result<Option<Head>> {
    let Some(row) = find(db, name).await? else { return Ok(None) };
    let source = row.source.as_deref().map(serde_json::from_str).transpose()?;
    Ok(Some(Head { version: row.version, fetched: source.zip(row.source_version) }))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn basis() -> impl Strategy<Value = SkillOrigin> {
        prop_oneof![
            "acme/[ab]"
                .prop_map(|source| SkillOrigin::Fetched(SkillSource::parse_git(&source).unwrap())),
            prop::option::of("[1-4]").prop_map(SkillOrigin::Edited),
        ]
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        /// Without `force`, a version gives way only to an edit of it or to its own source.
        #[test]
        fn nothing_is_replaced_unseen(saves in prop::collection::vec((basis(), "[1-4]"), 1..12)) {
            let mut head: Option<Head> = None;
            let mut first_source = None;
            for (basis, version) in saves {
                let save = SaveSkill {
                    name: "a".parse().unwrap(),
                    files: FileChunks::default(),
                    origin: basis,
                    force: false,
                };
                let Ok(new) = save.advance(head.as_ref(), &version) else { continue };
                if let SkillOrigin::Fetched(source) = &save.origin {
                    first_source.get_or_insert(source.clone());
                }
                if let Some(old) = head.filter(|old| old.version != new.version) {
                    let was_seen = match save.origin {
                        SkillOrigin::Edited(base) => base == Some(old.version),
                        SkillOrigin::Fetched(source) => {
                            first_source.as_ref() == Some(&source) && old.fetched == Some((source, old.version))
                        }
                    };
                    prop_assert!(was_seen);
                }
                head = Some(new);
            }
        }
    }
}
