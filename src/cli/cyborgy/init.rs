//! Implements `cyborgy init`, which writes a project file from the current workspace.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use clap::Args;

use super::{comma_separated, skills};
use crate::cli::ui::Ui;
use crate::client::{AppContext, BackendClient};
use crate::error::{Error, Result};
use crate::model::memory::MemoryScope;
use crate::model::name::Name;
use crate::model::note_file;
use crate::model::skill::{EnabledBy, Skill};
use crate::model::source::SkillSource;
use crate::ops::mcp_servers::ListMcpServers;
use crate::ops::memory::ListMemories;
use crate::ops::roles::{GetRole, ListRoles};
use crate::ops::skills::ListSkills;
use crate::ops::workspace::GetWorkspace;
use crate::project::template::{Template, Tools};
use crate::project::{COMMITTED_FILE_MODE, FILE_NAME, Project, SkillEntry, TrustItem};
use crate::sys::fs;
use crate::sys::git::GitRunner;

#[derive(Debug, Args)]
pub struct InitArgs {
    /// Include this role too, beside the workspace's; repeatable
    #[arg(long = "with-role", value_name = "ROLE")]
    roles: Vec<Name>,
}

/// Writes the project file and its lock file, and trusts what they say.
pub async fn run(args: InitArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    app.refuse_agent("write a project file that is trusted")?;
    let root = Project::without_file(app, app.env.cwd()?).work_tree;
    let path = root.join(FILE_NAME);
    if path.symlink_metadata().is_ok() {
        return Err(Error::conflict(format!("{} exists", path.display()))
            .hint("edit it, or remove it first"));
    }
    let client = app.client()?;
    let stored_skills = client.call(ListSkills::default()).await?;
    let by_name = stored_skills.into_iter().map(|skill| (skill.name.clone(), skill)).collect();
    let collector = Collector { app, ui, root: &root, skills: by_name };
    let template = collector.collect(&client, args.roles).await?;

    let text = template.render();
    fs::write_atomic_with(&path, COMMITTED_FILE_MODE, |file| file.write_all(text.as_bytes()))?;
    ui.status(format!("Wrote {}. Look it over, and commit it.", path.display()));
    let project = Project::find(app, &root)?;
    // All of it was the user's own choice already.
    project.trust_items().iter().try_for_each(TrustItem::record)?;
    let pinned = skills::update_pins(project, &[], ui)
        .map_err(|error| error.hint("then run `cyborgy skills update`"))?;
    for pin in pinned {
        if collector.skills.get(&pin.name).is_some_and(|stored| stored.version != pin.version) {
            ui.warn(format!(
                "{} is pinned as its source has it now, which is not the version that you had",
                pin.name
            ));
        }
    }
    Ok(())
}

/// Collects what a workspace can share with a team. What belongs to the user alone is left out.
struct Collector<'a> {
    app: &'a AppContext,
    ui: &'a Ui,
    /// The root of the work tree.
    root: &'a Path,
    /// Every stored skill, by its name.
    skills: BTreeMap<Name, Skill>,
}

impl Collector<'_> {
    async fn collect(
        &self,
        client: &BackendClient<'_>,
        other_roles: Vec<Name>,
    ) -> Result<Template> {
        let stored_role = client.call(GetWorkspace).await?.role.map(|role| role.name);
        let default_role = stored_role.or_else(|| client.caller.role.clone());
        let enabled =
            self.skills.values().filter(|skill| skill.enabled.contains(&EnabledBy::Workspace));
        let common =
            self.tools(client, enabled.map(|skill| &skill.name), EnabledBy::Workspace).await?;

        let mut roles = BTreeMap::new();
        for name in default_role.iter().cloned().chain(other_roles) {
            let role = client.call(GetRole { name: name.clone() }).await?;
            if !role.apis.is_empty() {
                self.ui.warn(format!(
                    "{FILE_NAME} cannot grant APIs, so {name} has its own only where it is \
                     stored and assigned"
                ));
            }
            let mut role_client = client.clone();
            role_client.caller.role = Some(name.clone());
            let tools = self.tools(&role_client, &role.skills, EnabledBy::Role).await?;
            roles.insert(name, (self.app.env.secrets().masked(&role.instructions), tools));
        }
        let mut left_out = client.call(ListRoles).await?;
        left_out.retain(|role| !roles.contains_key(&role.name));
        if !left_out.is_empty() {
            let names = comma_separated(left_out.iter().map(|role| &role.name));
            self.ui.status(format!(
                "Left out the roles that this workspace does not use: {names}. `--with-role` adds \
                 one."
            ));
        }
        Ok(Template { default_role, notes: self.note_files(client).await?, common, roles })
    }

    /// Returns the skills `names`, and the MCP servers that are defined at `level`.
    async fn tools(
        &self,
        client: &BackendClient<'_>,
        names: impl IntoIterator<Item = &Name>,
        level: EnabledBy,
    ) -> Result<Tools> {
        let mut tools = Tools::default();
        for name in names {
            let source = self.skills.get(name).and_then(|skill| skill.source.as_ref());
            let Some(entry) = source.and_then(|source| self.skill_entry(source)) else {
                self.ui.warn(format!(
                    "left out the skill {name}, as it is neither from Git nor from this repository"
                ));
                continue;
            };
            if entry.to_string().contains("file://") {
                self.warn_of_local_path(name, &entry.to_string());
            }
            tools.skills.insert(name.clone(), entry);
        }

        let project = Project::without_file(self.app, self.root);
        let stored_servers = client.call(ListMcpServers).await?;
        for listed in project.all_servers(None, stored_servers) {
            let is_trusted = listed.trust_item.as_ref().is_none_or(TrustItem::is_recorded);
            let mut server = listed.server;
            if server.enabled_by != level {
                continue;
            }
            if !is_trusted {
                self.ui.warn(format!(
                    "left out the MCP server {}, which you have not trusted",
                    server.name
                ));
                continue;
            }
            let definition = &mut server.definition;
            for word in
                definition.command.iter_mut().chain(&mut definition.args).chain(&mut definition.cwd)
            {
                *word = self.relative_path(word.as_ref()).unwrap_or_else(|| word.clone());
                if word.starts_with('/') {
                    self.warn_of_local_path(&server.name, word);
                }
            }
            tools.servers.insert(server.name, server.definition);
        }
        Ok(tools)
    }

    fn warn_of_local_path(&self, name: &Name, path: &str) {
        self.ui.warn(format!("{name} needs {path}, which other machines may not have"));
    }

    /// Returns a skill's source as the project file has it, or `None` if a team could not reach it.
    fn skill_entry(&self, source: &SkillSource) -> Option<SkillEntry> {
        match source.local_path() {
            Some(path) => Some(SkillEntry::Folder(self.relative_path(&path)?.into())),
            None => Some(SkillEntry::Git(source.clone())),
        }
    }

    /// Returns an absolute path in the work tree as one that starts with `./`.
    fn relative_path(&self, path: &Path) -> Option<String> {
        Some(format!("./{}", path.strip_prefix(self.root).ok()?.to_str()?))
    }

    /// Returns the files from which the workspace's notes were imported, as far as Git tracks them.
    async fn note_files(&self, client: &BackendClient<'_>) -> Result<Vec<String>> {
        let request =
            ListMemories { scope: Some(MemoryScope::Workspace), ..ListMemories::default() };
        let mut sources: Vec<_> =
            client.call(request).await?.into_iter().filter_map(|note| note.source).collect();
        sources.sort();
        sources.dedup();
        if sources.is_empty() {
            return Ok(sources);
        }
        let tracked = match GitRunner::open(&self.app.env, self.root).await? {
            Some(git) => git.paths(&["ls-files", "-z"]).await?,
            None => Vec::new(),
        };
        let is_shared = |source: &String| {
            tracked.iter().any(|path| path == Path::new(source)) && self.root.join(source).is_file()
        };
        sources.retain(|source| is_shared(source) && note_file::is_markdown(source.as_ref()));
        Ok(sources)
    }
}
