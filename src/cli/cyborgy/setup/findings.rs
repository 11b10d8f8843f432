//! Finds what the user's agents have: skills, slash commands, instructions, notes and conversations.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::record::Record;
use crate::agent::{self, ALL_AGENTS, Agent, NativeServer, SetupPaths};
use crate::cli::cyborgy::mcp::FoundServer;
use crate::cli::cyborgy::skills::local_source;
use crate::cli::ui::Ui;
use crate::client::AppContext;
use crate::error::Result;
use crate::history::{self, History};
use crate::model::name::Name;
use crate::model::skill::Skill;
use crate::model::source::SkillSource;
use crate::model::{limits, text};
use crate::skills::{self, MARKER_FILE};
use crate::sys::{fs, git};

/// All that `setup` can bring in.
#[derive(Default)]
pub struct Findings {
    pub skills: Vec<FoundSkill>,
    pub instructions: Vec<PathBuf>,
    /// The files of an agent's own notes, by the folder of their project.
    pub memories: BTreeMap<PathBuf, Vec<PathBuf>>,
    pub servers: Vec<FoundServer>,
    pub transcript_count: usize,
    /// The skills in the store, whose names are taken.
    stored_skills: Vec<Skill>,
}

/// A skill or a slash command.
pub struct FoundSkill {
    pub name: Name,
    pub source: SkillSource,
    /// Whether it is the user's, and not the current project's.
    pub is_global: bool,
    version: String,
}

impl FoundSkill {
    /// Returns the skill's entry in the record.
    pub fn entry(&self) -> (String, String) {
        file_entry(&self.source.local_path().unwrap_or_default())
    }
}

/// Returns the entry in the record for a file or a folder that launches follow.
pub fn file_entry(path: &Path) -> (String, String) {
    (path.display().to_string(), String::new())
}

/// Returns the entry in the record for a server, of which the store has a copy.
pub fn server_entry(server: &FoundServer) -> (String, String) {
    let project = server.project.clone().unwrap_or_default();
    let origin = format!("mcp {} {}", server.name, project.display());
    let definition = server.definition.as_ref().map(ToString::to_string).unwrap_or_default();
    (origin, text::short_digest([&definition]))
}

impl Findings {
    /// Searches the user's home and the current project. Warns of each thing that cannot be used.
    pub fn search(
        app: &AppContext,
        stored_skills: Vec<Skill>,
        servers: Vec<FoundServer>,
        ui: &Ui,
    ) -> Result<Self> {
        let env = &app.env;
        for server in &servers {
            if let Err(error) = &server.definition {
                ui.warn(format!(
                    "left out the MCP server {} in {}: {error}",
                    server.name,
                    server.config_path.display()
                ));
            }
        }
        let mut findings = Self { servers, stored_skills, ..Self::default() };
        let root = git::project_root(&fs::canonicalize_lenient(env.cwd()?));
        let mut seen_paths = BTreeSet::new();
        for agent in ALL_AGENTS {
            let paths = (agent.native_setup.user_paths)(env)?;
            findings.add_skills(agent, &paths, None, &mut seen_paths, ui);
            for path in paths.instructions {
                let has_text = fs::read_text(&path, limits::PROMPT_BYTES)
                    .is_ok_and(|text| !text.trim().is_empty());
                if has_text && seen_paths.insert(fs::canonicalize_lenient(&path)) {
                    findings.instructions.push(path);
                }
            }
        }
        for agent in ALL_AGENTS {
            let mut paths = (agent.native_setup.project_paths)(env, &root);
            paths.skill_dirs.push(root.join(agent.native_config.project_skills_dir));
            findings.add_skills(agent, &paths, Some(&root), &mut seen_paths, ui);
            for project in known_projects(agent, app).into_iter().chain([root.clone()]) {
                let mut files = (agent.native_setup.project_paths)(env, &project).memory_files;
                files.retain(|file| seen_paths.insert(file.clone()));
                if !files.is_empty() && project.is_dir() {
                    findings.memories.entry(project).or_default().extend(files);
                }
            }
        }
        if History::is_turned_on(app)? {
            findings.transcript_count = history::count_transcripts(env);
        }
        Ok(findings)
    }

    /// Removes what an earlier setup has brought in as it is now. Returns the number of those things.
    pub fn remove_known(&mut self, record: &Record) -> usize {
        let is_known = |(origin, version)| record.versions.get::<String>(&origin) == Some(&version);
        self.skills.extract_if(.., |skill| is_known(skill.entry())).count()
            + self.instructions.extract_if(.., |path| is_known(file_entry(path))).count()
            + self.servers.extract_if(.., |server| is_known(server_entry(server))).count()
    }

    /// Returns whether the user's home has instructions, skills or MCP servers for any agent.
    pub fn is_anything_to_share(app: &AppContext) -> bool {
        ALL_AGENTS.iter().any(|agent| {
            let paths = (agent.native_setup.user_paths)(&app.env).unwrap_or_default();
            let mut dirs = paths.skill_dirs.iter().chain(&paths.command_dirs);
            let configs = (agent.native_config.user_config_paths)(&app.env).unwrap_or_default();
            paths.instructions.iter().any(|path| path.is_file())
                || dirs.any(|dir| !agent::list_skills(dir).is_empty())
                || configs
                    .iter()
                    .any(|path| NativeServer::read_all(path).is_ok_and(|found| !found.is_empty()))
        })
    }

    /// Returns the kind, the name, the scope and the origin of each thing.
    pub fn rows(&self, app: &AppContext) -> Vec<[String; 4]> {
        let show = |path: &Path| app.env.abbreviate_home(path);
        let everywhere = || "every workspace".to_owned();
        let mut rows = Vec::new();
        for FoundSkill { name, source, is_global, .. } in &self.skills {
            let kind =
                if skills::is_command_file(&source.path) { "slash command" } else { "skill" };
            let scope = if *is_global { everywhere() } else { "this workspace".to_owned() };
            rows.push([
                kind.into(),
                name.to_string(),
                scope,
                show(&source.local_path().unwrap_or_default()),
            ]);
        }
        for path in &self.instructions {
            let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            rows.push(["instructions".into(), name, everywhere(), show(path)]);
        }
        for (project, files) in &self.memories {
            let folder = files.first().and_then(|file| file.parent()).map(show).unwrap_or_default();
            rows.push(["notes".into(), text::plural(files.len(), "file"), show(project), folder]);
        }
        for FoundServer { name, config_path, project, definition, .. } in &self.servers {
            if let Ok(definition) = definition {
                let scope = project.as_deref().map_or_else(everywhere, show);
                rows.push([
                    "MCP server".into(),
                    name.to_string(),
                    scope,
                    format!("{}: {definition}", show(config_path)),
                ]);
            }
        }
        if self.transcript_count > 0 {
            let count = text::plural(self.transcript_count, "conversation");
            rows.push([
                "history".into(),
                count,
                "this machine".into(),
                "the agents' transcripts".into(),
            ]);
        }
        rows
    }

    /// Adds the skills and the slash commands in `paths` that are not among `seen_paths`. They are
    /// those of the project at `root`, or else the user's.
    fn add_skills(
        &mut self,
        agent: &Agent,
        paths: &SetupPaths,
        root: Option<&Path>,
        seen_paths: &mut BTreeSet<PathBuf>,
        ui: &Ui,
    ) {
        let skill_folders = paths
            .skill_dirs
            .iter()
            .flat_map(|dir| agent::list_skills(dir))
            .filter(|path| path.is_dir());
        let command_files = paths
            .command_dirs
            .iter()
            .flat_map(|dir| agent::list_skills(dir))
            .filter(|path| skills::is_command_file(path));
        for path in skill_folders.chain(command_files) {
            // Cyborgy has written a folder with its marker, and has that skill already.
            if !seen_paths.insert(path.clone()) || path.join(MARKER_FILE).exists() {
                continue;
            }
            if root.is_some_and(|root| !path.starts_with(root)) {
                // A cloned repository's link must not bring in whatever else is on this machine.
                ui.warn(format!("left out {}, which is outside the project", path.display()));
            } else if let Err(error) = self.add_skill(agent, &path, root) {
                ui.warn(format!("left out {}", error.message));
            }
        }
    }

    fn add_skill(&mut self, agent: &Agent, path: &Path, root: Option<&Path>) -> Result<()> {
        let source = local_source(path)?;
        let skill = skills::read_local(&source)?;
        let version = skill.files.version();
        let mut name = skill.name;
        if self.skills.iter().any(|other| other.name == name && other.version == version) {
            return Ok(());
        }
        // The first with a name keeps it. Another gets its folder, its project or its agent in front.
        let folder = path.parent().and_then(Path::file_name).unwrap_or_default().to_string_lossy();
        let is_usual_folder =
            ["skill", "skills", "command", "commands", "prompts"].contains(&&*folder);
        let project = root.and_then(Path::file_name).and_then(|name| name.to_str());
        let prefix = if is_usual_folder { project.unwrap_or(agent.name) } else { &folder };
        let is_other_skill = |stored: &Skill| {
            let is_same_source = |old: &SkillSource| {
                source.is_same_location(old) || skills::is_newer_plugin(&source, old)
            };
            stored.version != version && !stored.source.as_ref().is_some_and(is_same_source)
        };
        while self.skills.iter().any(|other| other.name == name)
            || self.stored_skills.iter().any(|stored| stored.name == name && is_other_skill(stored))
        {
            name = format!("{}-{name}", slug::slugify(prefix)).parse()?;
        }
        self.skills.push(FoundSkill { name, source, is_global: root.is_none(), version });
        Ok(())
    }
}

/// Returns the folders that the agent's own config lists as projects.
fn known_projects(agent: &Agent, app: &AppContext) -> Vec<PathBuf> {
    let paths = (agent.native_config.user_config_paths)(&app.env).unwrap_or_default();
    let mut projects = Vec::new();
    for config in paths.iter().filter_map(|path| fs::read_config(path).ok()) {
        let listed = config.get("projects").and_then(|projects| projects.as_object());
        projects.extend(listed.into_iter().flatten().map(|(folder, _)| PathBuf::from(folder)));
    }
    projects
}
