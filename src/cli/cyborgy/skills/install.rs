//! Implements `cyborgy skills install` and `cyborgy skills update`, which fetch skills from folders
//! and Git repositories into the store.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clap::Args;

use super::batch::{MISSING_SOURCE_HINT, SaveBatch};
use crate::agent::Agent;
use crate::cli::cyborgy::{agent_parser, project_local};
use crate::cli::ui::{OutputFormat, Ui};
use crate::client::{AppContext, BackendClient};
use crate::error::{Error, ErrorKind, IoContext, Result};
use crate::model::name::Name;
use crate::model::skill::{SKILL_MD, Skill};
use crate::model::source::{SkillSource, SourceRoot, without_credentials};
use crate::model::text;
use crate::ops::skills::{EnableSkills, GetSkill, ListSkills, SaveOutcome, SavedSkill};
use crate::project::{LOCK_NAME, Project};
use crate::skills::{self, MARKER_FILE, SkillTree};
use crate::sys::fs;

#[derive(Debug, Args)]
pub struct InstallArgs {
    /// A folder, a slash command's file, `URL[#REF]` of a Git repository, `owner/repo[/PATH][#REF]` on GitHub, or the name of a stored skill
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
    /// The skills to update; by default, all that have a source, and those of cyborgy.toml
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
        project_local::write_skills(app, agent, versions, ui).await?;
    }
    batch.finish(args.format, "installed")
}

/// Fetches stored skills from their sources again, and saves their new versions. Also moves the pins
/// of the project file's skills.
pub async fn update(args: UpdateArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let mut batch = SaveBatch::new(app, ui, args.force)?;
    let project = Project::find(app, app.env.cwd()?)?;
    let selected = select_skills_to_update(&args.names, &project, &batch.client).await?;
    let pin_result = update_pins(project, &args.names, ui);

    // Skills are grouped so that each folder or repository is fetched only once.
    let mut skills_by_root = BTreeMap::<SourceRoot, Vec<(Name, SkillSource)>>::new();
    for skill in selected {
        if let Some(source) = skill.source {
            skills_by_root.entry(source.root.clone()).or_default().push((skill.name, source));
        }
    }
    if skills_by_root.is_empty() && pin_result.as_ref().is_ok_and(Vec::is_empty) {
        ui.status("No stored skill has a source.");
    }
    for (root, skills_in_root) in skills_by_root {
        match skills::fetch(&SkillSource { root, path: PathBuf::new() }) {
            Ok(fetched) => {
                for (name, source) in skills_in_root {
                    batch.update(&fetched.tree, source, name).await;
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
    batch.saved.extend(pin_result?);
    batch.finish(args.format, "updated")
}

/// Moves the pins of the skills `names`, or of all the project's skills, and reports on each.
pub fn update_pins(mut project: Project<'_>, names: &[Name], ui: &Ui) -> Result<Vec<SavedSkill>> {
    if !project.has_file {
        return Ok(Vec::new());
    }
    let mut warnings = Vec::new();
    let updated = project.update_pins(names, &mut warnings)?;
    for warning in warnings {
        ui.warn(warning);
    }
    for SavedSkill { name, version, change } in &updated {
        ui.status(format!("{change} {name} {version} in {LOCK_NAME}"));
    }
    if updated.iter().any(|skill| skill.change != SaveOutcome::Unchanged) {
        ui.status(format!("Commit {LOCK_NAME}, so that the team gets the same versions."));
    }
    Ok(updated)
}

/// Returns the named skills, or every stored skill if `names` is empty. Fails if a named skill is not
/// one of the project file's, and has no source to update it from.
async fn select_skills_to_update(
    names: &[Name],
    project: &Project<'_>,
    client: &BackendClient<'_>,
) -> Result<Vec<Skill>> {
    if names.is_empty() {
        return client.call(ListSkills::default()).await;
    }
    let mut selected = Vec::new();
    for name in names.iter().filter(|name| !project.has_skill(name)) {
        let skill = client.call(GetSkill { name: name.clone() }).await?.skill;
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
    if let Some(source) = local_repository_source(argument) {
        return Ok(InstallTarget::Source(source));
    }
    if folder.is_dir() || (folder.is_file() && skills::is_command_file(&folder)) {
        let folder = folder.canonicalize().io_context("read", path)?;
        if skill_name.is_none() || holds_local_skills(&folder)? {
            return Ok(InstallTarget::Source(local_source(&folder)?));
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

/// Returns the source for the folder or the slash command at `path`, which has no links.
pub fn local_source(path: &Path) -> Result<SkillSource> {
    // The path is stored as text, so it has to be valid UTF-8.
    fs::path_to_str(path)?;
    // A skill may use the files of its plugin, so the source has to include those.
    let folder = match skills::plugin_around(path) {
        Some(plugin) => plugin,
        None if path.is_file() => path.parent().unwrap_or(path),
        None => path,
    };
    let path = path.strip_prefix(folder).unwrap_or(path).to_owned();
    Ok(SkillSource { root: SourceRoot::Folder { folder: folder.to_owned() }, path })
}

/// Returns the Git source for `PATH#REF`, or for the path of a bare repository, which has no files.
fn local_repository_source(argument: &str) -> Option<SkillSource> {
    let (path, reference) = match argument.rsplit_once('#') {
        Some((path, reference)) if !Path::new(argument).exists() => (path, Some(reference)),
        _ => (argument, None),
    };
    let folder = Path::new(path).canonicalize().ok()?;
    let is_bare = folder.join("HEAD").is_file() && folder.join("objects").is_dir();
    if !is_bare && (reference.is_none() || !folder.join(".git").exists()) {
        return None;
    }
    let git = format!("file://{}", folder.to_str()?);
    let root = SourceRoot::Git { git, reference: reference.map(str::to_owned) };
    Some(SkillSource { root, path: PathBuf::new() })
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
