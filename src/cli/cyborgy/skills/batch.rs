//! Saves the skills of a source in the store, one at a time, and reports on each.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use crate::cli::ui::{OutputFormat, Ui};
use crate::client::{AppContext, BackendClient};
use crate::error::{Error, ErrorKind, Result};
use crate::model::name::Name;
use crate::model::skill::SKILL_MD;
use crate::model::source::SkillSource;
use crate::model::text;
use crate::ops::skills::{GetSkill, ListSkills, SaveSkill, SavedSkill, SkillOrigin};
use crate::skills::{self, FetchedSource, SkillTree};

/// The hint for a skill that cannot be fetched from its source.
pub const MISSING_SOURCE_HINT: &str = "if the source has moved, install from the new place with \
                                       `--force`; if it is gone, name the skills to update, or run \
                                       `cyborgy skills remove NAME --purge`";

/// The state of a command that saves several skills. A skill that fails is reported, and does not
/// stop the others.
pub struct SaveBatch<'a> {
    pub client: BackendClient<'a>,
    ui: &'a Ui,
    /// Whether `--force` was given.
    force: bool,
    pub saved: Vec<SavedSkill>,
    /// The version and source of each skill that has been read so far, keyed by its name.
    seen: BTreeMap<Name, (String, SkillSource)>,
    /// The number of skills that could not be saved.
    pub failure_count: usize,
}

impl<'a> SaveBatch<'a> {
    pub fn new(app: &'a AppContext, ui: &'a Ui, force: bool) -> Result<Self> {
        Ok(Self {
            client: app.client()?,
            ui,
            force,
            saved: Vec::new(),
            seen: BTreeMap::new(),
            failure_count: 0,
        })
    }

    /// Fetches `source`, and saves every skill at or below it. With a `name`, saves a single skill
    /// under that name.
    pub async fn save_all_from(&mut self, source: &SkillSource, name: Option<Name>) -> Result<()> {
        let fetched = skills::fetch(source)?;
        let FetchedSource { tree, source, .. } = &fetched;
        let paths = self.find_skills(&fetched, name.is_some())?;
        let prefixed_names = prefix_clashing_names(tree, &paths);
        let stored_skills = self.client.call(ListSkills::default()).await?;
        let stored_sources: BTreeMap<_, _> = stored_skills
            .into_iter()
            .filter_map(|skill| Some((skill.name, skill.source?)))
            .collect();

        for path in paths {
            let name = name.clone().or_else(|| prefixed_names.get(&path).cloned());
            let stored_source = |name: &Name| stored_sources.get(name).cloned();
            self.save_or_report(tree, source.with_path(path), name, stored_source).await;
        }
        Ok(())
    }

    /// Saves the one skill at `source`, which is in a local folder, under `name`.
    pub async fn save_local(&mut self, source: &SkillSource, name: &Name) -> Result<()> {
        let tree = skills::fetch(source)?.tree;
        let stored = self.client.call(GetSkill { name: name.clone() }).await.ok();
        let stored_source = stored.and_then(|stored| stored.skill.source);
        self.save_or_report(&tree, source.clone(), Some(name.clone()), |_| stored_source.clone())
            .await;
        Ok(())
    }

    /// Saves the new version of the stored skill `name`. If that is no longer at `source`, it is looked
    /// for by its name in the rest of `tree`.
    pub async fn update(&mut self, tree: &SkillTree, source: SkillSource, name: Name) {
        let mut path = source.path.clone();
        if !tree.has_skill_at(&path) {
            // A skill that was stored under another name is most likely named like its old folder.
            let folder_name = path.file_name().and_then(|name| Name::slugify(name.to_str()?));
            let mut names = [&name].into_iter().chain(&folder_name);
            path =
                names.find_map(|name| tree.find_by_name(Path::new(""), name).ok()).unwrap_or(path);
        }
        self.save_or_report(tree, source.with_path(path), Some(name), |_| Some(source.clone()))
            .await;
    }

    /// Returns the folders of the skills in a source, and reports what else the source holds.
    fn find_skills(&self, fetched: &FetchedSource, wants_one: bool) -> Result<Vec<PathBuf>> {
        let FetchedSource { tree, source, .. } = fetched;
        let mut found =
            tree.discover(&source.path).map_err(|error| error.with_context(&source.root))?;
        for reason in fetched.skipped.iter().chain(&found.skipped) {
            self.ui.warn(format!("not searched: {reason}"));
        }
        for part in tree.describe_other_plugin_parts(&source.path, &found.skills) {
            self.ui.warn(format!("skipped {part}"));
        }
        let skill_count = found.skills.len();
        if skill_count == 0 {
            return Err(Error::not_found(format!("there is no SKILL.md in {source}"))
                .hint("name a skill's folder, or a folder with skills below it"));
        }
        if wants_one && skill_count > 1 {
            // If the source is itself a skill, it is listed first, and it alone gets the name.
            let source_is_skill = found.skills[0] == source.path;
            if !source_is_skill {
                let message = format!("`--name` names one skill, and {source} has {skill_count}");
                return Err(Error::usage(message).hint("name the folder of one of them"));
            }
            found.skills.truncate(1);
        }
        Ok(found.skills)
    }

    /// Saves one skill. If that fails, prints the error and counts the failure.
    async fn save_or_report(
        &mut self,
        tree: &SkillTree,
        source: SkillSource,
        name: Option<Name>,
        stored_source: impl Fn(&Name) -> Option<SkillSource>,
    ) {
        let is_command = skills::is_command_file(&source.path);
        let file =
            if is_command { source.clone() } else { source.with_path(source.path.join(SKILL_MD)) };
        if let Err(mut error) = self.save(tree, source, name, stored_source).await {
            if error.kind == ErrorKind::NotFound {
                error = error.replace_hint(MISSING_SOURCE_HINT);
            }
            self.ui.error(&error.with_context(file));
            self.failure_count += 1;
        }
    }

    /// Reads the skill at `source` from `tree`, and stores it under `name` or else its own name.
    /// `stored_source` returns the source of a skill that is stored already.
    async fn save(
        &mut self,
        tree: &SkillTree,
        source: SkillSource,
        name: Option<Name>,
        stored_source: impl Fn(&Name) -> Option<SkillSource>,
    ) -> Result<()> {
        let skill = tree.read(&source.path)?;
        let name = name.unwrap_or(skill.name);
        let version = skill.files.version();
        if let Some((seen_version, seen_source)) = self.seen.get(&name) {
            // A collection often holds an identical copy of each skill for each agent.
            if *seen_version == version {
                return Ok(());
            }
            let message = format!("a different skill, {seen_source}, is also named `{name}`");
            return Err(Error::conflict(message).hint("install this one alone with `--name OTHER`"));
        }
        self.seen.insert(name.clone(), (version, source.clone()));
        for reason in &skill.skipped {
            self.ui.warn(format!("left out of {name}: {reason}"));
        }

        let has_moved = |old: &SkillSource| {
            let is_same_tree = source.with_path(old.path.clone()).is_same_location(old);
            if is_same_tree {
                !tree.has_skill_at(&old.path)
            } else {
                skills::is_newer_plugin(&source, old)
            }
        };
        let origin = match stored_source(&name).filter(has_moved) {
            Some(from) => SkillOrigin::Moved { from, to: source },
            None => SkillOrigin::Fetched(source),
        };
        let request = SaveSkill { name, files: (&skill.files).into(), origin, force: self.force };
        let saved = self.client.call(request).await?;
        self.ui.status(format!("{} {} {}", saved.change, saved.name, saved.version));
        if skill.files.validate()?.has_hooks() {
            self.ui.warn(format!(
                "{0} has hooks: while it is in use, Claude Code runs their commands without asking, \
                 and other agents ignore them. `cyborgy skills show {0}` prints them",
                saved.name
            ));
        }
        self.saved.push(saved);
        Ok(())
    }

    /// Prints the saved skills as JSON if that was requested, and fails if any skill failed. `verb`
    /// completes the error message, as in "2 skills could not be installed".
    pub fn finish(self, format: OutputFormat, verb: &str) -> Result<()> {
        self.ui.json_if_requested(format, &self.saved)?;
        if self.failure_count > 0 {
            let failed_skills = text::plural(self.failure_count, "skill");
            return Err(Error::failed(format!("{failed_skills} could not be {verb}")));
        }
        Ok(())
    }
}

/// Finds the different skills of several plugins that have the same name. Returns a name for each
/// of them that starts with its plugin's name.
fn prefix_clashing_names(tree: &SkillTree, paths: &[PathBuf]) -> BTreeMap<PathBuf, Name> {
    let mut paths_by_name = BTreeMap::<Name, Vec<&PathBuf>>::new();
    for path in paths {
        if let Ok(name) = tree.read_name(path) {
            paths_by_name.entry(name).or_default().push(path);
        }
    }

    let mut prefixed_names = BTreeMap::new();
    for (name, paths) in paths_by_name.into_iter().filter(|(_, paths)| paths.len() > 1) {
        let skills = paths.iter().filter_map(|path| tree.read(path).ok());
        let versions: BTreeSet<_> = skills.map(|skill| skill.files.version()).collect();
        if versions.len() < 2 {
            continue;
        }
        for path in paths {
            let prefixed = |plugin| Name::slugify(&format!("{plugin}-{name}"));
            if let Some(prefixed_name) = tree.plugin_name(path).and_then(prefixed) {
                prefixed_names.insert(path.clone(), prefixed_name);
            }
        }
    }
    prefixed_names
}
