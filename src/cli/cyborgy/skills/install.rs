//! Implements `cyborgy skills install` and `cyborgy skills update`, which fetch skills from folders
//! and Git repositories into the store.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clap::Args;

use crate::agent::Agent;
use crate::cli::cyborgy::{agent_parser, project_files};
use crate::cli::ui::{OutputFormat, Ui};
use crate::client::{AppContext, BackendClient};
use crate::error::{Error, ErrorKind, IoContext, Result};
use crate::model::name::Name;
use crate::model::skill::{SKILL_MD, Skill};
use crate::model::source::{SkillSource, SourceRoot, without_credentials};
use crate::model::text;
use crate::ops::skills::{
    EnableSkills, GetSkill, ListSkills, SaveOutcome, SaveSkill, SavedSkill, SkillOrigin,
};
use crate::skills::{self, MARKER_FILE, SkillTree};
use crate::sys::fs;

/// The hint for a skill that cannot be fetched from its source.
const MISSING_SOURCE_HINT: &str = "if the source has moved, install from the new place with \
                                   `--force`; if it is gone, name the skills to update, or run \
                                   `cyborgy skills remove NAME --purge`";

#[derive(Debug, Args)]
pub struct InstallArgs {
    /// A folder, `URL[#REF]` of a Git repository, `owner/repo[/PATH][#REF]` on GitHub, or the name of a stored skill
    source: String,
    /// Enable for you in every workspace
    #[arg(long)]
    global: bool,
    /// The agent to write project files for; without them, every agent gets the skill anyway
    #[arg(long, value_name = "AGENT", value_parser = agent_parser())]
    target: Option<&'static Agent>,
    /// Also write the skill into the project, in that agent's own layout, fit to commit
    #[arg(long, requires = "target", conflicts_with = "global")]
    project_local: bool,
    /// Store the skill under this name
    #[arg(long)]
    name: Option<Name>,
    /// Replace a different skill that has the same name
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    format: OutputFormat,
}

#[derive(Debug, Args)]
pub struct UpdateArgs {
    /// The skills to update; by default, all that have a source
    #[arg(value_name = "NAME")]
    names: Vec<Name>,
    /// Take the source's version even over pushed edits
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    format: OutputFormat,
}

/// Stores the skills at a source, and enables them. Given the name of a stored skill, only enables
/// that skill.
pub async fn install(args: InstallArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let mut batch = SaveBatch::new(app, ui, args.force)?;
    match resolve_install_target(&args.source)? {
        InstallTarget::Source(source) => batch.save_all_from(&source, args.name).await?,
        InstallTarget::Stored(_) if args.name.is_some() => {
            return Err(Error::usage("`--name` cannot rename a stored skill")
                .hint("install it from its folder or URL"));
        }
        InstallTarget::Stored(name) => {
            let history = batch.client.call(GetSkill { name: name.clone() }).await?;
            let version = history.skill.version;
            batch.saved.push(SavedSkill { name, version, change: SaveOutcome::Unchanged });
        }
    }

    let names = batch.saved.iter().map(|saved| saved.name.clone()).collect();
    batch.client.call(EnableSkills { names, global: args.global }).await?;
    if !batch.saved.is_empty() {
        let scope = if args.global { "in every workspace" } else { "for this workspace" };
        ui.status(format!("Enabled {} {scope}.", text::plural(batch.saved.len(), "skill")));
    }
    if args.project_local
        && let Some(agent) = args.target
    {
        let versions = batch.saved.iter().map(|saved| (&saved.name, saved.version.as_str()));
        project_files::write_skills(app, agent, versions, ui).await?;
    }
    batch.finish(args.format, "installed")
}

/// Fetches stored skills from their sources again, and saves their new versions.
pub async fn update(args: UpdateArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let mut batch = SaveBatch::new(app, ui, args.force)?;
    let selected = select_skills_to_update(args.names, &batch.client).await?;

    // Skills are grouped so that each folder or repository is fetched only once.
    let mut skills_by_root = BTreeMap::<SourceRoot, Vec<(Name, SkillSource)>>::new();
    for skill in selected {
        if let Some(source) = skill.source {
            skills_by_root.entry(source.root.clone()).or_default().push((skill.name, source));
        }
    }
    if skills_by_root.is_empty() {
        ui.status("No stored skill has a source.");
    }
    for (root, skills_in_root) in skills_by_root {
        match skills::fetch(&root) {
            Ok(tree) => {
                for (name, source) in skills_in_root {
                    batch.save_or_report(&tree, source, Some(name)).await;
                }
            }
            Err(error) => {
                // A missing folder's hint, "check the path", is replaced, because the user typed
                // no path. Other hints, such as those for a Git failure, are kept.
                let error = match error.kind {
                    ErrorKind::NotFound => error.replace_hint(MISSING_SOURCE_HINT),
                    _ => error.hint(MISSING_SOURCE_HINT),
                };
                ui.error(&error);
                batch.failure_count += skills_in_root.len();
            }
        }
    }
    batch.finish(args.format, "updated")
}

/// Returns the named skills, or every stored skill if `names` is empty. Fails if a named skill has
/// no source to update it from.
async fn select_skills_to_update(
    names: Vec<Name>,
    client: &BackendClient<'_>,
) -> Result<Vec<Skill>> {
    if names.is_empty() {
        return client.call(ListSkills::default()).await;
    }
    let mut selected = Vec::new();
    for name in names {
        let skill = client.call(GetSkill { name }).await?.skill;
        if skill.source.is_none() {
            let message = format!("skill `{}` was pushed, and has no source", skill.name);
            let hint = "change it with `cyborgy skills pull` and `push`";
            return Err(Error::invalid(message).hint(hint));
        }
        selected.push(skill);
    }
    Ok(selected)
}

/// What the argument of `cyborgy skills install` refers to.
enum InstallTarget {
    /// A folder or a Git repository to fetch skills from.
    Source(SkillSource),
    /// A skill that is already in the store.
    Stored(Name),
}

/// Decides whether `argument` is a folder, the name of a stored skill or a Git address.
///
/// A folder that exists takes precedence, with one exception. A bare name means the stored skill,
/// unless the folder with that name holds skills that were not pulled from the store.
fn resolve_install_target(argument: &str) -> Result<InstallTarget> {
    let path = Path::new(argument);
    let skill_name = argument.parse::<Name>().ok();
    // The path of a SKILL.md stands for the folder that holds it.
    let is_skill_md = path.file_name().is_some_and(|name| name.eq_ignore_ascii_case(SKILL_MD));
    let folder =
        if is_skill_md { Path::new(".").join(path).with_file_name("") } else { path.to_owned() };
    if folder.is_dir() {
        let folder = folder.canonicalize().io_context("read", path)?;
        // The path is stored as text, so it has to be valid UTF-8.
        fs::path_to_str(&folder)?;
        if skill_name.is_none() || holds_local_skills(&folder)? {
            let source = SkillSource { root: SourceRoot::Folder { folder }, path: PathBuf::new() };
            return Ok(InstallTarget::Source(source));
        }
    }
    if let Some(name) = skill_name {
        return Ok(InstallTarget::Stored(name));
    }
    if let Some(source) = SkillSource::parse_git(argument) {
        return Ok(InstallTarget::Source(source));
    }
    let redacted = without_credentials(argument);
    let message = format!("`{redacted}` is not a folder, a Git address or a skill's name");
    Err(Error::not_found(message).hint("check the path, or run `cyborgy skills install --help`"))
}

/// Returns whether `folder` holds any skill, and is not a copy that was pulled from the store.
fn holds_local_skills(folder: &Path) -> Result<bool> {
    let was_pulled = folder.join(MARKER_FILE).exists();
    if was_pulled {
        return Ok(false);
    }
    let found = SkillTree::open(folder)?.discover(Path::new(""))?;
    Ok(!found.skills.is_empty())
}

/// The state of a command that saves several skills, one at a time. A skill that fails is reported,
/// and does not stop the others.
struct SaveBatch<'a> {
    client: BackendClient<'a>,
    ui: &'a Ui,
    /// Whether `--force` was given.
    force: bool,
    saved: Vec<SavedSkill>,
    /// The version and source of each skill that has been read so far, keyed by its name.
    seen: BTreeMap<Name, (String, SkillSource)>,
    /// The number of skills that could not be saved.
    failure_count: usize,
}

impl<'a> SaveBatch<'a> {
    fn new(app: &'a AppContext, ui: &'a Ui, force: bool) -> Result<Self> {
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
    async fn save_all_from(&mut self, source: &SkillSource, name: Option<Name>) -> Result<()> {
        let tree = skills::fetch(&source.root)?;
        let mut found =
            tree.discover(&source.path).map_err(|error| error.with_context(&source.root))?;
        for reason in &found.skipped {
            self.ui.warn(format!("not searched: {reason}"));
        }
        let skill_count = found.skills.len();
        if skill_count == 0 {
            return Err(Error::not_found(format!("there is no SKILL.md in {source}"))
                .hint("name a skill's folder, or a folder with skills below it"));
        }
        if name.is_some() && skill_count > 1 {
            // If the source is itself a skill, it is listed first, and it alone gets the name.
            let source_is_skill = found.skills[0] == source.path;
            if !source_is_skill {
                let message = format!("`--name` names one skill, and {source} has {skill_count}");
                return Err(Error::usage(message).hint("name the folder of one of them"));
            }
            found.skills.truncate(1);
        }
        for path in found.skills {
            let skill_source = SkillSource { root: source.root.clone(), path };
            self.save_or_report(&tree, skill_source, name.clone()).await;
        }
        Ok(())
    }

    /// Saves one skill. If that fails, prints the error and counts the failure.
    async fn save_or_report(&mut self, tree: &SkillTree, source: SkillSource, name: Option<Name>) {
        let skill_md = SkillSource { path: source.path.join(SKILL_MD), ..source.clone() };
        if let Err(mut error) = self.save(tree, source, name).await {
            if error.kind == ErrorKind::NotFound {
                error = error.replace_hint(MISSING_SOURCE_HINT);
            }
            self.ui.error(&error.with_context(skill_md));
            self.failure_count += 1;
        }
    }

    /// Reads the skill at `source` from `tree`, and stores it under `name` or else its own name.
    async fn save(
        &mut self,
        tree: &SkillTree,
        source: SkillSource,
        name: Option<Name>,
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

        let request = SaveSkill {
            name,
            files: (&skill.files).into(),
            origin: SkillOrigin::Fetched(source),
            force: self.force,
        };
        let saved = self.client.call(request).await?;
        self.ui.status(format!("{} {} {}", saved.change, saved.name, saved.version));
        self.saved.push(saved);
        Ok(())
    }

    /// Prints the saved skills as JSON if that was requested, and fails if any skill failed. `verb`
    /// completes the error message, as in "2 skills could not be installed".
    fn finish(self, format: OutputFormat, verb: &str) -> Result<()> {
        self.ui.json_if_requested(format, &self.saved)?;
        if self.failure_count > 0 {
            let failed_skills = text::plural(self.failure_count, "skill");
            return Err(Error::failed(format!("{failed_skills} could not be {verb}")));
        }
        Ok(())
    }
}
