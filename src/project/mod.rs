//! Adds what is on this machine to the store's view of a workspace: the project file, and the local
//! folders that skills follow.
//!
//! Nothing from a project file is written to the store. It belongs to one checkout and one branch,
//! whereas a store serves all of them, and perhaps a whole team.

mod file;
mod lock;
mod notes;
mod skills;
pub mod template;
mod trust;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

pub use self::file::{FILE_NAME, SkillEntry};
use self::file::{ProjectFile, ServerEntry, ServerName};
use self::lock::Pin;
pub use self::lock::{COMMITTED_FILE_MODE, LOCK_NAME};
pub use self::trust::TrustItem;
use crate::client::{AppContext, BackendClient};
use crate::error::{Error, ErrorKind, Result};
use crate::model::limits;
use crate::model::mcp_server::{ActiveServer, McpServer};
use crate::model::name::Name;
use crate::model::role::{self, Role};
use crate::model::skill::{ActiveSkill, EnabledBy};
use crate::model::workspace::Workspace;
use crate::ops::mcp_servers::ListMcpServers;
use crate::ops::workspace::GetWorkspace;
use crate::prompt::brief;
use crate::skills::SummaryCache;
use crate::sys::git::Repository;
use crate::sys::{env, fs};

/// A folder in which agents work, with its project file if it has one.
pub struct Project<'a> {
    app: &'a AppContext,
    /// The folder of the project file, or else the same as `work_tree`.
    pub dir: PathBuf,
    /// The root of the Git work tree, or the folder itself outside Git. It has no links.
    pub work_tree: PathBuf,
    pub has_file: bool,
    /// The name under which trust is recorded. All work trees of a repository share it.
    trust_scope: String,
    file: ProjectFile,
    pins: Vec<Pin>,
}

/// The parts of a workspace that cannot be given to an agent, or not as the user would expect.
#[derive(Default)]
pub struct Problems {
    /// The titles of the items that are not trusted.
    untrusted: Vec<String>,
    /// The reason why each of these skills cannot be used.
    failed_skills: BTreeMap<Name, Error>,
    errors: Vec<Error>,
    /// What the user should know, though it stops no launch.
    pub warnings: Vec<String>,
}

impl Problems {
    pub fn add(&mut self, error: Error) {
        self.errors.push(error);
    }

    /// Removes and returns the errors, each of which stands for something that is left out.
    pub fn take_errors(&mut self) -> Vec<Error> {
        let untrusted = std::mem::take(&mut self.untrusted);
        let untrusted_error = (!untrusted.is_empty()).then(|| untrusted_error(&untrusted));
        let failed_skills = std::mem::take(&mut self.failed_skills).into_iter();
        let skill_errors =
            failed_skills.map(|(name, error)| error.with_context(format!("skill `{name}`")));
        self.errors.drain(..).chain(untrusted_error).chain(skill_errors).collect()
    }
}

/// An MCP server of a workspace, and whether it may be started.
pub struct ListedServer {
    pub server: ActiveServer,
    pub is_from_project_file: bool,
    /// The agreement that it needs, unless the user has defined it.
    pub trust_item: Option<TrustItem>,
    /// Whether a trusted server that is more specific has the same name.
    pub is_overridden: bool,
}

impl ListedServer {
    fn new(server: ActiveServer, trust_item: Option<TrustItem>) -> Self {
        Self { server, is_from_project_file: false, trust_item, is_overridden: false }
    }

    pub fn is_trusted(&self) -> bool {
        self.trust_item.as_ref().is_none_or(TrustItem::is_trusted)
    }
}

impl<'a> Project<'a> {
    /// Returns the project around `folder`. Its file is the nearest one up to the work tree's root.
    pub fn find(app: &'a AppContext, folder: &Path) -> Result<Self> {
        let mut project = Self::without_file(app, folder);
        let folder = fs::canonicalize_lenient(folder);
        let mut dirs = folder.ancestors().take_while(|dir| dir.starts_with(&project.work_tree));
        let Some(path) = dirs.find_map(find_file_in) else { return Ok(project) };
        if !path.ends_with(FILE_NAME) {
            let message = format!("{} is not read, because of its letter case", path.display());
            return Err(Error::invalid(message).hint(format!("rename it to {FILE_NAME}")));
        }
        project.dir = path.with_file_name("").components().collect();
        project.has_file = true;
        fs::require_inside(&project.work_tree, &path)?;
        let text = fs::read_text(&path, limits::CONFIG_FILE_BYTES)?;
        project.read_file(&text).map_err(|mut error| {
            // The parser may quote a value.
            app.env.secrets().mask(&mut error.message);
            let error = error.with_context(path.display());
            if error.hints.is_empty() { error.hint("correct the file") } else { error }
        })?;
        project.pins = lock::read(&project.dir)?;
        Ok(project)
    }

    /// Returns the project around `folder` as if it had no project file.
    pub fn without_file(app: &'a AppContext, folder: &Path) -> Self {
        let folder = fs::canonicalize_lenient(folder);
        let repository = Repository::discover(&folder);
        let main_dir = repository.as_ref().map_or(&*folder, Repository::main_worktree_dir);
        let trust_scope = main_dir.to_string_lossy().into_owned();
        let work_tree = repository.map_or(folder, |repository| repository.root);
        let dir = work_tree.clone();
        Self {
            app,
            dir,
            work_tree,
            has_file: false,
            trust_scope,
            file: ProjectFile::default(),
            pins: Vec::new(),
        }
    }

    fn read_file(&mut self, text: &str) -> Result<()> {
        self.file = ProjectFile::parse(text)?;
        for file::MarkdownPath(path) in self.file.markdown_paths() {
            if !self.is_own_markdown(&fs::canonicalize_lenient(&self.dir.join(path))) {
                let error = Error::invalid(format!("the repository has no Markdown file {path}"));
                return Err(file::at_line_with(error.hint("correct the path"), text, path));
            }
        }
        for (_, entry) in self.file.all_skills() {
            let SkillEntry::Folder(path) = entry else { continue };
            let real_path = fs::canonicalize_lenient(&self.dir.join(path));
            if !real_path.starts_with(&self.work_tree) || !real_path.exists() {
                let error = Error::invalid(format!("the repository has no skill at {entry}"));
                let path = path.to_string_lossy();
                return Err(file::at_line_with(error.hint("correct the path"), text, &path));
            }
        }
        Ok(())
    }

    pub fn has_role(&self, name: &Name) -> bool {
        self.file.roles.contains_key(name)
    }

    /// Returns the roles that the project file defines.
    pub fn roles(&self) -> Result<Vec<Role>> {
        self.file.roles.keys().filter_map(|name| self.role(name).transpose()).collect()
    }

    /// Returns the role `name` as the project file defines it.
    pub fn role(&self, name: &Name) -> Result<Option<Role>> {
        let Some(entry) = self.file.roles.get(name) else { return Ok(None) };
        let mut instructions = entry.instructions.clone();
        if let Some(path) = &entry.instructions_file {
            for file in self.read_markdown(path)? {
                instructions = brief::join_sections([instructions.trim(), &file.text]);
            }
        }
        limits::PROMPT_BYTES.check(instructions.len())?;
        Ok(Some(Role {
            name: name.clone(),
            instructions: instructions.trim().to_owned(),
            skills: entry.skills.keys().cloned().collect(),
            apis: BTreeSet::new(),
            author: Some(FILE_NAME.to_owned()),
        }))
    }

    /// Returns the role that is in effect. That is the `chosen` one, or else the one that is assigned,
    /// or else the project's default. `stored` is what the store has for the first two.
    ///
    /// The project file's instructions take the place of those of a stored role with the same name.
    pub fn effective_role(
        &self,
        chosen: Option<&Name>,
        stored: Option<Role>,
    ) -> Result<Option<Role>> {
        let stored_name = stored.as_ref().map(|role| &role.name);
        let Some(name) = stored_name.or(chosen).or(self.file.default_role.as_ref()) else {
            return Ok(None);
        };
        match (self.role(name)?, stored.clone()) {
            (Some(own), Some(stored)) => Ok(Some(Role { apis: stored.apis, ..own })),
            (Some(role), None) | (None, Some(role)) => Ok(Some(role)),
            (None, None) => Err(role::unknown_role_error(name)),
        }
    }

    /// Returns the project's skills for `role` together with the `stored` ones, the most specific
    /// first. A skill from a local folder is returned as it is there now.
    pub fn all_skills(
        &self,
        role: Option<&Name>,
        stored: Vec<ActiveSkill>,
        summaries: &mut SummaryCache,
        problems: &mut Problems,
    ) -> Vec<ActiveSkill> {
        let mut skills = self.skills(role, summaries, problems);
        let mut names = BTreeSet::new();
        skills.retain(|skill| names.insert(skill.name.clone()));
        for skill in stored.into_iter().filter(|skill| !names.contains(&skill.name)) {
            skills.push(follow_source(skill, summaries, &mut problems.warnings));
        }
        skills.sort_by_key(|skill| skill.enabled_by);
        skills
    }

    /// Returns the project's MCP servers for `role` together with the `stored` ones, the most specific
    /// first. Several may have the same name.
    pub fn all_servers(&self, role: Option<&Name>, stored: Vec<ActiveServer>) -> Vec<ListedServer> {
        let role_entry = role.and_then(|name| self.file.roles.get(name));
        let tables = role_entry.map(|entry| (&entry.mcp, EnabledBy::Role)).into_iter();
        let mut servers = Vec::new();
        for (table, enabled_by) in tables.chain([(&self.file.mcp, EnabledBy::Project)]) {
            for (ServerName(name), ServerEntry(definition)) in table {
                let trust_item = Some(self.server_trust_item(name, definition));
                let definition = self.anchored(definition);
                let server =
                    ActiveServer { name: name.clone(), definition, enabled_by, other_author: None };
                let listed = ListedServer::new(server, trust_item);
                servers.push(ListedServer { is_from_project_file: true, ..listed });
            }
        }
        for server in stored {
            let trust_item = server.other_author.as_ref().map(|author| {
                let title = format!("the MCP server {} of {author}", server.name);
                let identity = format!("{}", serde_json::json!(server.definition));
                TrustItem::new(
                    self.app,
                    trust::ROLES_SCOPE,
                    title,
                    server.definition.to_string(),
                    &identity,
                )
            });
            servers.push(ListedServer::new(server, trust_item));
        }
        servers.sort_by_key(|listed| listed.server.enabled_by);
        let mut taken_names = BTreeSet::new();
        for listed in &mut servers {
            listed.is_overridden = taken_names.contains(&listed.server.name);
            if listed.is_trusted() {
                taken_names.insert(listed.server.name.clone());
            }
        }
        servers
    }

    /// Returns the trusted servers among [`Self::all_servers`], the first of each name.
    pub fn trusted_servers(
        &self,
        role: Option<&Name>,
        stored: Vec<ActiveServer>,
        problems: &mut Problems,
    ) -> Vec<ActiveServer> {
        let mut servers: Vec<ActiveServer> = Vec::new();
        for ListedServer { server, trust_item, is_overridden, .. } in self.all_servers(role, stored)
        {
            match trust_item {
                _ if is_overridden => {}
                Some(item) if !item.is_trusted() => problems.untrusted.push(item.title),
                _ => servers.push(server),
            }
        }
        servers
    }

    /// Returns the caller's workspace, with all that this machine adds to it. Nothing is fetched.
    pub async fn workspace(&self, client: &BackendClient<'_>) -> Result<(Workspace, Problems)> {
        let stored = client.call(GetWorkspace).await?;
        let role = self.effective_role(client.caller.role.as_ref(), stored.role)?;
        let mut summaries = SummaryCache::new(&self.app.dirs, &stored.id);
        let mut problems = Problems::default();
        let role_name = role.as_ref().map(|role| &role.name);
        let skills = self.all_skills(role_name, stored.skills, &mut summaries, &mut problems);
        Ok((Workspace { id: stored.id, role, skills }, problems))
    }

    /// Returns the caller's MCP servers, as [`Self::all_servers`] does.
    pub async fn list_servers(&self, client: &BackendClient<'_>) -> Result<Vec<ListedServer>> {
        let stored_role = client.call(GetWorkspace).await?.role;
        let role = self.effective_role(client.caller.role.as_ref(), stored_role)?;
        let stored = client.call(ListMcpServers).await?;
        Ok(self.all_servers(role.as_ref().map(|role| &role.name), stored))
    }

    /// Returns all that the project file would run or fetch, under any role.
    pub fn trust_items(&self) -> Vec<TrustItem> {
        let mut summaries = SummaryCache::new(&self.app.dirs, &self.trust_scope);
        let servers = self.file.all_servers();
        let mut items: Vec<_> =
            servers.map(|(name, entry)| self.server_trust_item(&name.0, &entry.0)).collect();
        for (name, entry) in self.file.all_skills() {
            items.push(self.skill_trust_item(name, entry, &mut summaries));
        }
        items
    }

    /// Returns [`Self::trust_items`], and the servers that other users have given to the caller's role.
    pub async fn list_trust_items(&self, client: &BackendClient<'_>) -> Result<Vec<TrustItem>> {
        let mut items = self.trust_items();
        let servers = self.list_servers(client).await?.into_iter();
        let stored_servers = servers.filter(|listed| !listed.is_from_project_file);
        items.extend(stored_servers.filter_map(|listed| listed.trust_item));
        Ok(items)
    }

    /// Withdraws the agreements to `items`, and to every version of this project's file.
    pub fn revoke_trust(&self, items: &[TrustItem]) -> Result<()> {
        items.iter().try_for_each(TrustItem::revoke)?;
        trust::revoke_all(self.app, &self.trust_scope)
    }

    fn server_trust_item(&self, name: &Name, definition: &McpServer) -> TrustItem {
        let identity = serde_json::json!(definition).to_string();
        self.trust_item(format!("the MCP server {name}"), definition.to_string(), &identity)
    }

    fn trust_item(&self, title: String, detail: String, identity: &str) -> TrustItem {
        // A relative command means another program in another folder's project file.
        let dir = self.dir.strip_prefix(&self.work_tree).unwrap_or(&self.dir);
        TrustItem::new(self.app, &self.trust_scope, title, detail, &format!("{dir:?} {identity}"))
    }

    /// Makes a command start from the project file's folder, wherever the agent works.
    fn anchored(&self, definition: &McpServer) -> McpServer {
        let dir = self.dir.join(definition.cwd.as_deref().unwrap_or_default());
        let cwd = definition.command.as_ref().map(|_| dir.to_string_lossy().into_owned());
        McpServer { cwd, ..definition.clone() }
    }
}

/// Returns the file in `dir` that has the project file's name, in any letter case.
fn find_file_in(dir: &Path) -> Option<PathBuf> {
    let exact_path = dir.join(FILE_NAME);
    if exact_path.is_file() {
        return Some(exact_path);
    }
    let has_name =
        |path: &PathBuf| path.file_name().is_some_and(|name| name.eq_ignore_ascii_case(FILE_NAME));
    fs::list_dir(dir).into_iter().filter(has_name).find(|path| path.is_file())
}

/// Returns `skill` as it is in its local folder now. It stays as it is stored if the folder is not on
/// this machine, cannot be read, or would run something unasked that the user has not installed.
fn follow_source(
    mut skill: ActiveSkill,
    summaries: &mut SummaryCache,
    warnings: &mut Vec<String>,
) -> ActiveSkill {
    let Some(source) = skill.source.take() else { return skill };
    let name = &skill.name;
    match summaries.get(&source) {
        // An agent may be able to write to that folder.
        Ok(summary) if summary.runs_unasked && summary.version != skill.version => {
            warnings.push(format!(
                "the skill {name} has hooks or approves tools, and has changed in {source}. \
                 `cyborgy skills update {name}` takes the change"
            ));
        }
        Ok(summary) => return summary.into_skill(skill.name, skill.enabled_by, source),
        Err(error) if error.kind == ErrorKind::NotFound => {}
        Err(error) => {
            warnings.push(format!("the skill {name} stays as it was installed: {}", error.message))
        }
    }
    skill
}

fn untrusted_error(titles: &[String]) -> Error {
    let verb = if titles.len() == 1 { "is" } else { "are" };
    let message = format!("{} {verb} not trusted on this machine", titles.join(", "));
    let hint = format!("run `cyborgy trust` here to look and agree; in CI, set {}=1", env::TRUST);
    Error::new(ErrorKind::Failed, message).hint(hint)
}
