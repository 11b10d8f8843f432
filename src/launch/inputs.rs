//! Fetches what a launch gives to an agent: the workspace's role, notes and skills.
//!
//! The store returns the three together as a briefing. Their files go into overlays, which are
//! generated folders outside the repository. The overlay with the skills is called the plugin.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::overlay::OverlayStore;
use super::plugin::{build_plugin, sync_skills};
use crate::client::{self, AppContext, BackendClient, RemoteBackend};
use crate::error::{Error, ErrorKind, Result};
use crate::model::text;
use crate::model::workspace::Caller;
use crate::ops::workspace::{Briefing, GetBriefing};
use crate::prompt::brief::{self, SkillCatalog};

/// What an agent is given when it starts, and how long a slow server is waited for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LaunchMode {
    /// A person is watching. If the server does not respond at once, the agent starts with what is
    /// cached, and the person is warned.
    Interactive,
    /// Nobody would see a warning, so the launch waits for the server, and fails without it.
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

/// The role, notes and skills for one launch, with the overlays that hold them.
pub struct LaunchInputs {
    pub(super) mode: LaunchMode,
    pub(super) working_dir: PathBuf,
    pub(super) caller: Caller,
    pub(super) overlays: OverlayStore,
    pub(super) briefing: Briefing,
    /// The overlay with the skills that the briefing lists.
    pub(super) plugin_dir: PathBuf,
    /// The record of a conversation for the agent to carry on, or an empty string.
    pub(super) handover: String,
    pub(super) outage: Option<Outage>,
}

/// A failure to reach the server, in spite of which an interactive launch goes ahead.
pub(super) struct Outage {
    pub error: Error,
    /// The words that complete "The agent starts …".
    pub effect: &'static str,
}

impl LaunchInputs {
    /// Fetches the inputs for a wrapper command (`cyborgy AGENT`). The overlays are kept for as
    /// long as this process lives, even after it execs the agent.
    pub(super) async fn for_wrapper(app: &AppContext, working_dir: &Path) -> Result<Self> {
        let client = app.client_in(working_dir)?;
        let overlays = OverlayStore::new(&app.dirs, &client.caller.workspace.id)?;
        Self::fetch(client, overlays, working_dir, LaunchMode::Interactive).await
    }

    /// Fetches the inputs for an agent that a session runner drives. The overlays are kept until
    /// the returned value is dropped.
    pub async fn for_driver(
        app: &AppContext,
        working_dir: &Path,
        mode: LaunchMode,
    ) -> Result<Self> {
        let client = app.client_in(working_dir)?;
        let overlays =
            OverlayStore::new(&app.dirs, &client.caller.workspace.id)?.until_dropped()?;
        let inputs = Self::fetch(client, overlays, working_dir, mode).await?;
        if inputs.outage.is_some() {
            // The server may be merely slow, so a background fetch refreshes the cache for the next
            // launch.
            let app = app.clone();
            tokio::spawn(async move { sync_skills(&app).await });
        }
        Ok(inputs)
    }

    /// Returns the workspace and the role that the agent is started for.
    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    /// Returns a digest that changes with the role's instructions, and with the listed skills.
    pub fn role_and_skills_digest(&self) -> String {
        let role = self.briefing.role.as_ref().map(brief::render_role).unwrap_or_default();
        // The plugin's folder is named after its skills and their versions.
        let plugin_name = self.plugin_dir.file_name().unwrap_or_default();
        text::short_digest([role.as_bytes(), plugin_name.as_encoded_bytes()])
    }

    async fn fetch(
        client: BackendClient<'_>,
        overlays: OverlayStore,
        working_dir: &Path,
        mode: LaunchMode,
    ) -> Result<Self> {
        let (briefing, plugin_dir, outage) = match mode {
            LaunchMode::Interactive => fetch_or_use_cache(&client, &overlays).await?,
            LaunchMode::Unattended { server_timeout } => {
                let fetched = client::retry(server_timeout, || fetch_current(&client, &overlays));
                let (briefing, plugin_dir) = fetched.await.map_err(explain_unattended_failure)?;
                (briefing, plugin_dir, None)
            }
            LaunchMode::Bare => {
                (Briefing::default(), build_plugin(&client, &overlays, &[]).await?, None)
            }
        };
        let working_dir = working_dir.to_owned();
        Ok(Self {
            mode,
            working_dir,
            caller: client.caller,
            overlays,
            briefing,
            plugin_dir,
            handover: String::new(),
            outage,
        })
    }
}

/// Fetches the briefing and builds its plugin, however slowly the server responds.
async fn fetch_current(
    client: &BackendClient<'_>,
    overlays: &OverlayStore,
) -> Result<(Briefing, PathBuf)> {
    let briefing = client.call_and_cache(GetBriefing).await?;
    let plugin_dir = build_plugin(client, overlays, &briefing.catalog.listed).await?;
    Ok((briefing, plugin_dir))
}

fn explain_unattended_failure(error: Error) -> Error {
    if error.kind != ErrorKind::Unavailable {
        return error;
    }
    error.with_context("the agent was not started, as it would lack its role, notes and skills")
}

/// Fetches the briefing and builds its plugin. If the server is slow or unavailable, uses the cache
/// instead and also returns the outage.
async fn fetch_or_use_cache(
    client: &BackendClient<'_>,
    overlays: &OverlayStore,
) -> Result<(Briefing, PathBuf, Option<Outage>)> {
    let briefing = client.call_or_cached(GetBriefing).await?;
    let effect = if briefing.is_some() {
        "with the notes, skills and role of its last launch here"
    } else {
        "without the notes, skills and role that it has there"
    };
    let mut briefing = briefing.unwrap_or_default();

    match build_plugin(client, overlays, &briefing.catalog.listed).await {
        Ok(plugin_dir) => {
            let error = client.backend.remote().and_then(RemoteBackend::recent_outage);
            Ok((briefing, plugin_dir, error.map(|error| Outage { error, effect })))
        }
        Err(error) if error.kind == ErrorKind::Unavailable => {
            briefing.catalog = SkillCatalog::default();
            let empty_plugin_dir = build_plugin(client, overlays, &[]).await?;
            Ok((briefing, empty_plugin_dir, Some(Outage { error, effect: "without its skills" })))
        }
        Err(error) => Err(error),
    }
}
