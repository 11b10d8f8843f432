//! Gathers what a launch gives to an agent: a role, instructions, notes, skills and MCP servers.
//!
//! The store returns its part of them as a briefing, and the project adds its own. Whatever the agent
//! loads by itself is left out. Files go into overlays, which are generated folders outside the
//! repository. The overlay with the skills is called the plugin.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::overlay::OverlayStore;
use super::plugin::build_plugin;
use super::{instructions, servers};
use crate::agent::Agent;
use crate::client::{self, AppContext, BackendClient, RemoteBackend};
use crate::error::{Error, ErrorKind, Result};
use crate::model::known_notes::KnownNotes;
use crate::model::text;
use crate::model::workspace::Caller;
use crate::ops::workspace::{Briefing, GetBriefing};
use crate::project::{Problems, Project};
use crate::prompt::brief::{self, SkillCatalog};
use crate::skills::SummaryCache;
use crate::sys::config::Config;

/// The amount of the team's notes that is read for the prompt, which has room for fewer.
const TEAM_NOTES_READ_BYTES: usize = 2 * brief::NOTES_BUDGET_BYTES;

/// What an agent is given when it starts, and how long a slow server is waited for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LaunchMode {
    /// A person is watching. If the server does not respond at once, the agent starts with what is
    /// cached. It also starts without what is not trusted. The person is warned of both.
    Interactive,
    /// A script runs a wrapper. It goes ahead without the server as an interactive launch does, but
    /// fails if the project cannot give all that it declares.
    Headless,
    /// Nobody would see a warning, so the launch waits for the server, and fails if the agent would
    /// lack anything.
    Unattended {
        /// How long an unavailable server is retried.
        server_timeout: Duration,
    },
    /// The agent gets no role, notes, skills or tools from Cyborgy. This is for a verifier, which
    /// must not be swayed by what the agent that it judges has stored.
    Bare,
}

impl LaunchMode {
    /// The unattended mode of a command that has no reason to choose another timeout.
    pub const UNATTENDED: Self = Self::Unattended { server_timeout: Duration::from_secs(30) };
}

/// All that one launch gives to its agent, with the overlays that hold it.
pub struct LaunchInputs {
    pub(super) mode: LaunchMode,
    pub(super) working_dir: PathBuf,
    pub(super) caller: Caller,
    pub(super) overlays: OverlayStore,
    /// The store's briefing, with the project's role, skills and servers merged in.
    pub(super) briefing: Briefing,
    /// The section of the prompt with the team's notes, or an empty string.
    pub(super) team_notes: String,
    /// The notes in that section, and those in the files that the agent reads by itself.
    pub(super) notes_from_files: KnownNotes,
    /// The sections of the prompt with the user's instructions and the role, or an empty string.
    pub(super) instructions: String,
    /// The overlay with the skills that the briefing lists.
    pub(super) plugin_dir: PathBuf,
    /// The record of a conversation for the agent to carry on, or an empty string.
    pub(super) handover: String,
    pub(super) outage: Option<Outage>,
    pub(super) warnings: Vec<String>,
}

/// A failure to reach the server, in spite of which an interactive launch goes ahead.
pub(super) struct Outage {
    pub error: Error,
    /// The words that complete "The agent starts …".
    pub effect: &'static str,
}

impl LaunchInputs {
    /// Returns the notes that the agent has from its start.
    pub fn briefed_notes(&self) -> KnownNotes {
        let stored = &self.briefing.notes;
        let mut known = brief::notes_in(&brief::render_notes(stored), stored);
        known.extend(&self.notes_from_files);
        known
    }

    /// Fetches the inputs for a wrapper command (`cyborgy AGENT`). The overlays are kept for as
    /// long as this process lives, even after it execs the agent.
    pub(super) async fn for_wrapper(
        app: &AppContext,
        agent: &Agent,
        working_dir: &Path,
        mode: LaunchMode,
    ) -> Result<Self> {
        let client = app.client_in(working_dir)?;
        let overlays = OverlayStore::new(&app.dirs, &client.caller.workspace.id)?;
        Self::fetch(app, agent, client, overlays, working_dir, mode).await
    }

    /// Fetches the inputs for an agent that a session runner drives. The overlays are kept until
    /// the returned value is dropped.
    pub async fn for_driver(
        app: &AppContext,
        agent: &Agent,
        working_dir: &Path,
        mode: LaunchMode,
    ) -> Result<Self> {
        let client = app.client_in(working_dir)?;
        let overlays =
            OverlayStore::new(&app.dirs, &client.caller.workspace.id)?.until_dropped()?;
        let inputs = Self::fetch(app, agent, client, overlays, working_dir, mode).await?;
        if inputs.outage.is_some() {
            // The server may be merely slow, so a background fetch refreshes the cache for the next
            // launch.
            let app = app.clone();
            tokio::spawn(async move { refresh_cache(&app).await });
        }
        Ok(inputs)
    }

    /// Returns the workspace and the role that the agent is started for.
    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    /// Returns a digest that changes with the instructions, the listed skills and the MCP servers.
    pub fn digest(&self) -> String {
        // The plugin's folder is named after its skills and their versions.
        let plugin_name = self.plugin_dir.file_name().unwrap_or_default().to_string_lossy();
        let servers = format!("{:?}", self.briefing.mcp_servers);
        text::short_digest([&self.instructions, &*plugin_name, &servers])
    }

    async fn fetch(
        app: &AppContext,
        agent: &Agent,
        client: BackendClient<'_>,
        overlays: OverlayStore,
        working_dir: &Path,
        mode: LaunchMode,
    ) -> Result<Self> {
        let mut inputs = Self {
            mode,
            working_dir: working_dir.to_owned(),
            caller: client.caller.clone(),
            overlays,
            briefing: Briefing::default(),
            team_notes: String::new(),
            notes_from_files: KnownNotes::default(),
            instructions: String::new(),
            plugin_dir: PathBuf::new(),
            handover: String::new(),
            outage: None,
            warnings: Vec::new(),
        };
        if mode != LaunchMode::Bare {
            let mut problems = inputs.gather(app, agent, &client).await?;
            for error in problems.take_errors() {
                inputs.go_on_without(error, agent)?;
            }
            inputs.warnings.extend(problems.warnings);
        }
        inputs.build_plugin(agent, &client).await?;
        Ok(inputs)
    }

    /// Fetches the briefing, and merges the project into it. Returns what had to be left out.
    async fn gather(
        &mut self,
        app: &AppContext,
        agent: &Agent,
        client: &BackendClient<'_>,
    ) -> Result<Problems> {
        let mut problems = Problems::default();
        let project = Project::find(app, &self.working_dir).unwrap_or_else(|error| {
            problems.add(error);
            Project::without_file(app, &self.working_dir)
        });
        if let Err(error) = Config::read(&app.dirs).and_then(|config| config.memory()) {
            problems.warnings.push(format!("prompts get no notes: {}", error.message));
        }
        let loaded = agent.loaded_setup(&app.env, &self.working_dir);
        let mut note_files = project.note_files().unwrap_or_else(|error| {
            problems.add(error);
            Vec::new()
        });

        let known_paths = loaded.files().chain(note_files.iter().map(|file| &*file.path));
        // A note in the `user` scope names its file from the home, and not from the project.
        let source_names = |path| [project.source_name(path), app.env.abbreviate_home(path)];
        let request = GetBriefing { known_files: known_paths.flat_map(source_names).collect() };
        for source in loaded.files().flat_map(source_names) {
            self.notes_from_files.add_file(&source);
        }
        let is_answered = self.fetch_briefing(client, request).await?;
        note_files.retain(|file| loaded.files().all(|path| path != file.path));
        match project.first_notes(note_files, TEAM_NOTES_READ_BYTES) {
            Ok(notes) => {
                self.team_notes = brief::render_team_notes(&notes);
                self.notes_from_files.extend(&brief::notes_in(&self.team_notes, &notes));
            }
            Err(error) => problems.add(error),
        }

        let briefing = &mut self.briefing;
        // Without the store, there is no telling whether a role exists.
        let chosen_role =
            self.caller.role.as_ref().filter(|name| is_answered || project.has_role(name));
        briefing.role = match project.effective_role(chosen_role, briefing.role.take()) {
            Ok(role) => role,
            // The role may be missing because the project file cannot be read.
            Err(error) => return Err(problems.take_errors().into_iter().next().unwrap_or(error)),
        };
        let role = briefing.role.as_ref().map(|role| &role.name);
        let user_instructions =
            instructions::render(&app.env, &briefing.instructions, &loaded, &mut problems);
        let role_instructions = briefing.role.as_ref().map(brief::render_role).unwrap_or_default();
        self.instructions = brief::join_sections([&*user_instructions, &role_instructions]);

        let mut summaries = SummaryCache::new(&app.dirs, &self.caller.workspace.id);
        project.fetch_pinned_skills(role, &mut summaries, &mut problems).await;
        let stored_skills = std::mem::take(&mut briefing.catalog.listed);
        let mut skills = project.all_skills(role, stored_skills, &mut summaries, &mut problems);
        skills.retain(|skill| !loaded.has_skill(skill));
        let catalog = SkillCatalog::within_budget(&skills);
        briefing.catalog =
            SkillCatalog { unlisted: catalog.unlisted + briefing.catalog.unlisted, ..catalog };

        let stored_servers = std::mem::take(&mut briefing.mcp_servers);
        briefing.mcp_servers = project.trusted_servers(role, stored_servers, &mut problems);
        servers::keep_needed(
            &mut briefing.mcp_servers,
            &app.env,
            agent,
            &self.working_dir,
            &mut problems,
        );
        Ok(problems)
    }

    /// Fetches the briefing. Returns `false` if the server is unavailable and the cache has none.
    async fn fetch_briefing(
        &mut self,
        client: &BackendClient<'_>,
        request: GetBriefing,
    ) -> Result<bool> {
        if let LaunchMode::Unattended { server_timeout } = self.mode {
            let fetched = client::retry(server_timeout, || client.call_and_cache(request.clone()));
            self.briefing = fetched.await.map_err(explain_unattended_failure)?;
            return Ok(true);
        }
        let briefing = client.call_or_cached(request).await?;
        let is_answered = briefing.is_some();
        let effect = if is_answered {
            "with the notes, skills and role of its last launch here"
        } else {
            "without the notes, skills and role that it has there"
        };
        let error = client.backend.remote().and_then(RemoteBackend::recent_outage);
        self.outage = error.map(|error| Outage { error, effect });
        self.briefing = briefing.unwrap_or_default();
        Ok(is_answered)
    }

    /// Builds the plugin. An interactive launch does without the skills that it cannot download.
    async fn build_plugin(&mut self, agent: &Agent, client: &BackendClient<'_>) -> Result<()> {
        let keys = agent.native_setup.skill_keys;
        let build = || build_plugin(client, &self.overlays, &self.briefing.catalog.listed, keys);
        if let LaunchMode::Unattended { server_timeout } = self.mode {
            self.plugin_dir =
                client::retry(server_timeout, build).await.map_err(explain_unattended_failure)?;
            return Ok(());
        }
        self.plugin_dir = match build().await {
            Err(error) if error.kind == ErrorKind::Unavailable => {
                self.outage = Some(Outage { error, effect: "without its skills" });
                let catalog = &mut self.briefing.catalog;
                catalog.listed.retain(|skill| skill.source.is_some());
                catalog.unlisted = 0;
                build_plugin(client, &self.overlays, &catalog.listed, keys).await?
            }
            result => result?,
        };
        Ok(())
    }

    /// Warns of something that the agent will lack, or fails if nobody would see the warning.
    fn go_on_without(&mut self, error: Error, agent: &Agent) -> Result<()> {
        if self.mode != LaunchMode::Interactive {
            return Err(error.with_context("the agent was not started"));
        }
        let hints = error.joined_hints().map(|hints| format!(": {hints}")).unwrap_or_default();
        self.warnings
            .push(format!("{}. {} starts without that{hints}", error.message, agent.display_name));
        Ok(())
    }
}

/// Fetches the briefing and its skills from a server into the cache, however slowly it responds.
pub async fn refresh_cache(app: &AppContext) -> Result<()> {
    let client = app.client()?;
    let briefing = client.call_and_cache(GetBriefing::default()).await?;
    for skill in briefing.catalog.listed {
        client.skill_files(&skill.name, &skill.version).await?;
    }
    Ok(())
}

fn explain_unattended_failure(error: Error) -> Error {
    if error.kind != ErrorKind::Unavailable {
        return error;
    }
    error.with_context("the agent was not started, as it would lack its role, notes and skills")
}
