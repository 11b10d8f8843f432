//! `cyborgy skills install` and `update`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clap::Args;

use crate::agent::Agent;
use crate::backend::{AppContext, BackendClient};
use crate::cli::cyborgy::{agent_parser, project_files};
use crate::cli::ui::{OutputFormat, Ui};
use crate::error::{Error, ErrorKind, IoContext, Result};
use crate::model::name::Name;
use crate::model::skill::SKILL_MD;
use crate::model::source::{SkillSource, SourceRoot, without_credentials};
use crate::model::text;
use crate::ops::skills::{
    EnableSkills, GetSkill, ListSkills, SaveOutcome, SaveSkill, SavedSkill, SkillOrigin,
};
use crate::skills::{self, SkillTree, checkout};
use crate::sys::fs;

const LOST_SOURCE: &str = "if the source has moved, install from the new place with `--force`; if \
                           it is gone, name the skills to update, or run `cyborgy skills remove \
                           NAME --purge`";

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

pub async fn install(args: InstallArgs, site: &AppContext, ui: &Ui) -> Result<()> {
    let mut batch = Batch::new(site, ui, args.force)?;
    match locate(&args.source)? {
        Wanted::Source(source) => batch.save_tree(&source, args.name).await?,
        Wanted::Stored(_) if args.name.is_some() => {
            return Err(Error::usage("`--name` cannot rename a stored skill")
                .hint("install it from its folder or URL"));
        }
        Wanted::Stored(name) => {
            let version = batch.client.call(GetSkill { name: name.clone() }).await?.skill.version;
            batch.saved.push(SavedSkill { name, version, change: SaveOutcome::Unchanged });
        }
    }

    let names = batch.saved.iter().map(|saved| saved.name.clone()).collect();
    batch.client.call(EnableSkills { names, global: args.global }).await?;
    if !batch.saved.is_empty() {
        let place = if args.global { "in every workspace" } else { "for this workspace" };
        ui.status(format!("Enabled {} {place}.", text::plural(batch.saved.len(), "skill")));
    }
    if let Some(agent) = args.target.filter(|_| args.project_local) {
        project_files::write_skills(
            site,
            agent,
            batch.saved.iter().map(|saved| (&saved.name, &*saved.version)),
            ui,
        )
        .await?;
    }
    batch.finish(args.format, "installed")
}

pub async fn update(args: UpdateArgs, site: &AppContext, ui: &Ui) -> Result<()> {
    let mut batch = Batch::new(site, ui, args.force)?;
    let mut wanted = if args.names.is_empty() {
        batch.client.call(ListSkills::default()).await?
    } else {
        Vec::new()
    };
    for name in args.names {
        let skill = batch.client.call(GetSkill { name }).await?.skill;
        if skill.source.is_none() {
            return Err(Error::invalid(format!(
                "skill `{}` was pushed, and has no source",
                skill.name
            ))
            .hint("change it with `cyborgy skills pull` and `push`"));
        }
        wanted.push(skill);
    }

    let mut by_tree = BTreeMap::<SourceRoot, Vec<(Name, SkillSource)>>::new();
    for (name, source) in wanted.into_iter().filter_map(|skill| Some((skill.name, skill.source?))) {
        by_tree.entry(source.root.clone()).or_default().push((name, source));
    }
    if by_tree.is_empty() {
        ui.status("No stored skill has a source.");
    }
    for (tree, members) in by_tree {
        match skills::fetch(&tree) {
            Ok(fetched) => {
                for (name, source) in members {
                    batch.save(&fetched, source, Some(name)).await;
                }
            }
            Err(error) => {
                ui.error(&error.hint(LOST_SOURCE));
                batch.failures += members.len();
            }
        }
    }
    batch.finish(args.format, "updated")
}

enum Wanted {
    Source(SkillSource),
    Stored(Name),
}

/// What exists on disk comes first. But a bare name means the stored skill, unless the folder of
/// that name holds skills that were not pulled from the store.
fn locate(text: &str) -> Result<Wanted> {
    let (path, name) = (Path::new(text), text.parse::<Name>());
    let is_skill_md = path.file_name().is_some_and(|name| name.eq_ignore_ascii_case(SKILL_MD));
    let folder =
        if is_skill_md { Path::new(".").join(path).with_file_name("") } else { path.to_owned() };
    if folder.is_dir() {
        let folder = folder.canonicalize().io_context("read", path)?;
        fs::path_to_str(&folder)?;
        let is_pulled = folder.join(checkout::MARKER_FILE).exists();
        if name.is_err()
            || !(is_pulled || SkillTree::open(&folder)?.discover(Path::new(""))?.skills.is_empty())
        {
            return Ok(Wanted::Source(SkillSource {
                root: SourceRoot::Folder { folder },
                path: PathBuf::new(),
            }));
        }
    }
    name.map(Wanted::Stored)
        .ok()
        .or_else(|| SkillSource::parse_git(text).map(Wanted::Source))
        .ok_or_else(|| {
            Error::not_found(format!(
                "`{}` is not a folder, a Git address or a skill's name",
                without_credentials(text)
            ))
            .hint("check the path, or run `cyborgy skills install --help`")
        })
}

/// Saves skills one by one. A skill that fails is reported, and does not stop the others.
struct Batch<'a> {
    client: BackendClient<'a>,
    ui: &'a Ui,
    force: bool,
    saved: Vec<SavedSkill>,
    /// The name, version and source of each skill read so far.
    seen: BTreeMap<Name, (String, SkillSource)>,
    failures: usize,
}

impl<'a> Batch<'a> {
    fn new(site: &'a AppContext, ui: &'a Ui, force: bool) -> Result<Self> {
        Ok(Self {
            client: site.client()?,
            ui,
            force,
            saved: Vec::new(),
            seen: BTreeMap::new(),
            failures: 0,
        })
    }

    async fn save_tree(&mut self, source: &SkillSource, name: Option<Name>) -> Result<()> {
        let tree = skills::fetch(&source.root)?;
        let mut found =
            tree.discover(&source.path).map_err(|error| error.with_context(&source.root))?;
        found.skipped.iter().for_each(|reason| self.ui.warn(format!("not searched: {reason}")));
        if found.skills.is_empty() {
            return Err(Error::not_found(format!("there is no SKILL.md in {source}"))
                .hint("name a skill's folder, or a folder with skills below it"));
        }
        if name.is_some() && found.skills.len() > 1 {
            if found.skills[0] != source.path {
                return Err(Error::usage(format!(
                    "`--name` names one skill, and {source} has {}",
                    found.skills.len()
                ))
                .hint("name the folder of one of them"));
            }
            found.skills.truncate(1);
        }
        for path in found.skills {
            self.save(&tree, SkillSource { root: source.root.clone(), path }, name.clone()).await;
        }
        Ok(())
    }

    async fn save(&mut self, tree: &SkillTree, source: SkillSource, name: Option<Name>) {
        let place = SkillSource { path: source.path.join(SKILL_MD), ..source.clone() };
        if let Err(error) = self.try_save(tree, source, name).await {
            let error =
                if error.kind == ErrorKind::NotFound { error.hint(LOST_SOURCE) } else { error };
            self.ui.error(&error.with_context(place));
            self.failures += 1;
        }
    }

    async fn try_save(
        &mut self,
        tree: &SkillTree,
        source: SkillSource,
        name: Option<Name>,
    ) -> Result<()> {
        let skill = tree.read(&source.path)?;
        let (name, version) = (name.unwrap_or(skill.name), skill.files.version());
        match self.seen.get(&name) {
            // Collections often hold a copy of each skill for each agent.
            Some((seen, _)) if *seen == version => return Ok(()),
            Some((_, first)) => {
                return Err(Error::conflict(format!(
                    "a different skill, {first}, is also named `{name}`"
                ))
                .hint("install this one alone with `--name OTHER`"));
            }
            None => self.seen.insert(name.clone(), (version, source.clone())),
        };
        skill
            .skipped
            .iter()
            .for_each(|reason| self.ui.warn(format!("left out of {name}: {reason}")));

        let save = SaveSkill {
            name,
            files: (&skill.files).into(),
            origin: SkillOrigin::Fetched(source),
            force: self.force,
        };
        let saved = self.client.call(save).await?;
        let change = match saved.change {
            SaveOutcome::Added => "Added",
            SaveOutcome::Updated => "Updated",
            SaveOutcome::Unchanged => "Unchanged",
        };
        self.ui.status(format!("{change} {} {}", saved.name, saved.version));
        self.saved.push(saved);
        Ok(())
    }

    fn finish(self, format: OutputFormat, verb: &str) -> Result<()> {
        self.ui.json_if_requested(format, &self.saved)?;
        match self.failures {
            0 => Ok(()),
            count => {
                Err(Error::failed(format!("{} could not be {verb}", text::plural(count, "skill"))))
            }
        }
    }
}
