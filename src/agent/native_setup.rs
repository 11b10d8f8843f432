//! Describes what an agent loads by itself: instructions, skills, slash commands and MCP servers.
//!
//! `cyborgy setup` brings these in for the other agents, and a launch does not give them to the same
//! agent a second time.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::Agent;
use crate::error::Result;
use crate::model::limits;
use crate::model::mcp_server::{ActiveServer, McpServer};
use crate::model::name::Name;
use crate::model::profile::Profile;
use crate::model::skill::{ActiveSkill, SKILL_MD};
use crate::model::skill_md::SkillMd;
use crate::sys::env::Env;
use crate::sys::fs;
use crate::sys::git::Repository;
use crate::sys::markdown_imports::{self, MarkdownFile};

/// The folder for skills that several agents read, in a home or in a project.
pub(super) const SHARED_SKILLS_DIR: &str = ".agents/skills";
/// The option that makes Cyborgy's MCP program stand for the third-party server that it names.
pub const SERVER_OPTION: &str = "--server=";

/// Where an agent finds what it loads by itself, and what it understands there.
#[derive(Debug)]
pub struct NativeSetup {
    /// Returns what the agent loads in every project.
    pub user_paths: fn(&Env) -> Result<SetupPaths>,
    /// Returns what the agent loads from one folder of a project.
    pub project_paths: fn(&Env, &Path) -> SetupPaths,
    /// Whether the agent follows `@path` in its instructions.
    pub follows_imports: bool,
    /// The keys of a skill's front matter that the agent understands beyond the specification.
    pub skill_keys: &'static [&'static str],
}

/// The absolute paths of files and folders that an agent loads. They need not exist.
#[derive(Debug, Default)]
pub struct SetupPaths {
    pub instructions: Vec<PathBuf>,
    /// The folders that have a folder for each skill.
    pub skill_dirs: Vec<PathBuf>,
    /// The folders that have a file for each slash command.
    pub command_dirs: Vec<PathBuf>,
    /// The files in which the agent keeps its own notes.
    pub memory_files: Vec<PathBuf>,
}

impl SetupPaths {
    /// Returns the paths with these names inside `dir`.
    pub(super) fn new(
        dir: &Path,
        instructions: &[&str],
        skills: &[&str],
        commands: &[&str],
    ) -> Self {
        let join = |names: &[&str]| names.iter().map(|name| dir.join(name)).collect();
        Self {
            instructions: join(instructions),
            skill_dirs: join(skills),
            command_dirs: join(commands),
            memory_files: Vec::new(),
        }
    }

    /// Adds the paths of `other`.
    pub(super) fn and(mut self, other: Self) -> Self {
        self.instructions.extend(other.instructions);
        self.skill_dirs.extend(other.skill_dirs);
        self.command_dirs.extend(other.command_dirs);
        self.memory_files.extend(other.memory_files);
        self
    }

    /// Adds the skills that several agents read from the user's home.
    pub(super) fn with_shared_skills(mut self, env: &Env) -> Result<Self> {
        self.skill_dirs.push(env.user_home()?.join(SHARED_SKILLS_DIR));
        Ok(self)
    }

    /// Keeps only the first file of instructions that exists, for an agent that reads just one.
    pub(super) fn with_first_instructions_only(mut self) -> Self {
        self.instructions =
            Vec::from_iter(self.instructions.into_iter().find(|path| path.is_file()));
        self
    }
}

/// What an agent will load by itself in one working directory.
#[derive(Default)]
pub struct LoadedSetup {
    instructions: Vec<MarkdownFile>,
    memory_files: Vec<PathBuf>,
    /// The skills and the slash commands, by their paths with no links.
    skill_paths: BTreeSet<PathBuf>,
    /// The folders for skills that exist.
    skill_dirs: Vec<PathBuf>,
}

impl LoadedSetup {
    /// Returns the files of instructions and of notes that the agent reads.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.instructions
            .iter()
            .map(|file| &file.path)
            .chain(&self.memory_files)
            .map(PathBuf::as_path)
    }

    /// Returns whether the agent reads `file` as instructions, or another file with the same text.
    pub fn has_instructions(&self, file: &MarkdownFile) -> bool {
        self.instructions.iter().any(|own| own.is_same_as(file))
    }

    /// Returns whether the agent loads the source of `skill`, or a skill with its name and description.
    pub fn has_skill(&self, skill: &ActiveSkill) -> bool {
        if self.skill_paths.is_empty() {
            return false;
        }
        let source = skill.source.as_ref().and_then(|source| source.local_path());
        if source.is_some_and(|path| self.skill_paths.contains(&path)) {
            return true;
        }
        self.skill_dirs.iter().any(|dir| {
            let path = dir.join(skill.name.as_str()).join(SKILL_MD);
            let own =
                fs::read_text(&path, limits::PROMPT_BYTES).and_then(|text| SkillMd::parse(&text));
            own.is_ok_and(|own| own.description == skill.description)
        })
    }
}

/// An MCP server in an agent's own config.
pub struct NativeServer {
    pub name: Name,
    /// The entry, in the agent's spelling.
    pub entry: Value,
    pub config_path: PathBuf,
    /// The project for which the user has defined it, or `None` if the file does not limit it to one.
    pub project: Option<PathBuf>,
}

impl NativeServer {
    /// Reads the servers in a config file, in any agent's format. Cyborgy's own entries are left out.
    pub fn read_all(config_path: &Path) -> Result<Vec<Self>> {
        let config = Value::Object(fs::read_config(config_path)?);
        // Claude Code also keeps the user's private servers for each project in this file.
        let projects = config["projects"].as_object().into_iter().flatten();
        let sections = [(None, &config)]
            .into_iter()
            .chain(projects.map(|(dir, section)| (Some(dir), section)));

        let mut servers = Vec::new();
        for (project, section) in sections {
            let tables =
                ["mcpServers", "mcp_servers", "mcp", "servers"].map(|key| section[key].as_object());
            for (name, entry) in tables.into_iter().flatten().flatten() {
                let Some(name) = Name::slugify(name) else { continue };
                let definition = McpServer::from_native_entry(entry);
                let is_own = definition.command_line().any(|word| is_own_program(word));
                if entry.is_object() && !is_own {
                    let project = project.map(PathBuf::from);
                    let config_path = config_path.to_owned();
                    servers.push(Self { name, entry: entry.clone(), config_path, project });
                }
            }
        }
        Ok(servers)
    }

    /// Returns whether an agent that has this entry would get `server` twice.
    pub fn is_same_as(&self, server: &ActiveServer) -> bool {
        let definition = McpServer::from_native_entry(&self.entry);
        // Two entries may start one program for two accounts or databases.
        let has_same_settings = definition.env.keys().eq(server.definition.env.keys())
            && definition.env.iter().all(|(name, value)| {
                server.definition.env[name] == *value
                    || server.definition.variables().contains(&**name)
            });
        self.name == server.name
            || (definition.is_same_server(&server.definition) && has_same_settings)
    }
}

impl Agent {
    /// Returns what the agent will load by itself in `working_dir`. A file that cannot be read is left
    /// out, as the agent cannot read it either.
    pub fn loaded_setup(&self, env: &Env, working_dir: &Path) -> LoadedSetup {
        let setup = &self.native_setup;
        let mut paths = (setup.user_paths)(env).unwrap_or_default();
        for dir in project_dirs(working_dir) {
            paths = paths.and((setup.project_paths)(env, &dir));
        }

        let mut loaded = LoadedSetup::default();
        let may_follow = |_: &Path| setup.follows_imports;
        for path in paths.instructions.iter().filter(|path| path.is_file()) {
            let files = markdown_imports::read(env, path, limits::PROMPT_BYTES, &may_follow);
            loaded.instructions.extend(files.into_iter().flatten());
        }
        loaded
            .memory_files
            .extend(paths.memory_files.iter().filter_map(|path| path.canonicalize().ok()));
        loaded.skill_dirs.extend(paths.skill_dirs.into_iter().filter(|dir| dir.is_dir()));
        for dir in loaded.skill_dirs.iter().chain(&paths.command_dirs) {
            loaded.skill_paths.extend(list_skills(dir));
        }
        loaded
    }

    /// Returns the MCP servers that the agent's own configs define for `working_dir`.
    pub fn own_servers(&self, env: &Env, working_dir: &Path) -> Vec<NativeServer> {
        let mut dirs = project_dirs(working_dir);
        let mut configs = (self.native_config.user_config_paths)(env).unwrap_or_default();
        for dir in &dirs {
            configs
                .extend(self.native_config.project_config_paths.iter().map(|name| dir.join(name)));
        }
        dirs.extend(
            Repository::discover(working_dir).map(|found| found.main_worktree_dir().to_owned()),
        );
        // The agent reports the mistakes in its own configs.
        let servers = configs.iter().filter_map(|path| NativeServer::read_all(path).ok()).flatten();
        servers
            .filter(|server| server.project.as_ref().is_none_or(|dir| dirs.contains(dir)))
            .collect()
    }
}

/// Returns whether a word of a command line names Cyborgy's binary or its MCP server.
fn is_own_program(word: &str) -> bool {
    let file_name = word.rsplit('/').next().unwrap_or(word);
    [Profile::Prod, Profile::Dev].iter().any(|profile| {
        // A folder among a server's arguments may well be called `cyborgy`.
        file_name == profile.mcp_program() || word == profile.program()
    })
}

/// Returns the paths, with no links, of the skills or the slash commands in an agent's folder `dir`.
pub fn list_skills(dir: &Path) -> Vec<PathBuf> {
    let Ok(dir) = dir.canonicalize() else { return Vec::new() };
    // A command may be in a subfolder. The same holds for a skill that has no `SKILL.md` at its top.
    let mut entries =
        walkdir::WalkDir::new(dir).min_depth(1).max_depth(2).sort_by_file_name().into_iter();
    let mut paths = Vec::new();
    while let Some(entry) = entries.next() {
        let Ok(entry) = entry else { continue };
        let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
        let is_dir = entry.file_type().is_dir();
        if is_dir && !is_hidden && !entry.path().join(SKILL_MD).exists() {
            continue;
        }
        if is_dir {
            entries.skip_current_dir();
        }
        if entry.path_is_symlink() && !is_hidden {
            paths.extend(entry.path().canonicalize());
        } else if !is_hidden {
            paths.push(entry.into_path());
        }
    }
    paths
}

/// Returns the folders from `working_dir` up to the root of its Git work tree, with no links.
fn project_dirs(working_dir: &Path) -> Vec<PathBuf> {
    let working_dir = fs::canonicalize_lenient(working_dir);
    let root = crate::sys::git::project_root(&working_dir);
    working_dir.ancestors().take_while(|dir| dir.starts_with(&root)).map(Path::to_owned).collect()
}
