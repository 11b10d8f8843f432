//! Starts an agent's process for a runner, and holds what that process needs while it lives.
//!
//! A warm agent is a process that was kept running after an earlier turn. A lease is the right to
//! run one turn of a session. An overlay is a generated folder with an agent's skills or prompt.

use std::os::unix::fs::MetadataExt;

use super::socket::AgentSocket;
use crate::agent::{Conversation, DriverOptions, Engine};
use crate::client::AppContext;
use crate::error::Result;
use crate::launch::{self, LaunchInputs, LaunchMode};
use crate::model::budget::Budget;
use crate::model::known_notes::KnownNotes;
use crate::model::session::Lease;
use crate::model::text;
use crate::sandbox::{Sandbox, ScratchDir};
use crate::sys::env;

/// The settings with which a runner starts its agent.
#[derive(Clone)]
pub struct AgentConfig {
    /// The agent CLI to run, or the mock.
    pub engine: Engine,
    /// The system prompt of a cybo (a saved persona), or an empty string.
    pub persona: String,
    pub options: DriverOptions,
    pub mode: LaunchMode,
    /// The sandbox that confines the agent, if it has one.
    pub sandbox: Option<Sandbox>,
}

/// An agent's process, or the mock. Dropping this ends the agent and all that it has started.
pub struct RunningAgent {
    /// This field comes first, so that the process is gone before its socket and overlays are.
    pub(super) conversation: Conversation,
    /// The id by which the conversation can be resumed, once the agent has confirmed one.
    pub(super) conversation_id: Option<String>,
    /// What a real agent was started with. The mock needs none of it.
    resources: Option<AgentResources>,
}

struct AgentResources {
    socket: AgentSocket,
    /// The result of [`fingerprint`] at the launch.
    fingerprint: String,
    /// Holding these keeps the agent's overlays from being garbage-collected.
    inputs: LaunchInputs,
    _scratch_dir: Option<ScratchDir>,
}

impl RunningAgent {
    /// Returns an agent that is ready for a turn under `lease`.
    ///
    /// `warm_agent` is reused if it is alive, has the conversation that `config` resumes, and would
    /// be started in the same way now. Otherwise the warm agent is ended, and a new one is started.
    pub(super) async fn reuse_or_start(
        app: &AppContext,
        config: &AgentConfig,
        budget: Budget,
        lease: Option<&Lease>,
        warm_agent: Option<Self>,
    ) -> Result<Self> {
        let conversation_id = config.options.resume_id.clone();
        let Engine::Agent(agent) = config.engine else {
            close_if_any(warm_agent).await;
            let conversation = Conversation::mock(&config.options, app.env.secrets());
            return Ok(Self { conversation, conversation_id, resources: None });
        };

        // An agent that is not installed is reported at once, without waiting for a server.
        let program = agent.find_executable(&app.env)?;
        let inputs =
            LaunchInputs::for_driver(app, agent, &config.options.working_dir, config.mode).await?;
        let fingerprint = fingerprint(config, budget, &inputs);
        if let Some(warm_agent) = warm_agent {
            if let Some(resources) = &warm_agent.resources {
                // Even an agent that is about to end gets access, so that it can close its tunnels.
                resources.socket.grant_access(inputs.caller(), lease);
            }
            if warm_agent.can_continue(config, &fingerprint) {
                return Ok(warm_agent);
            }
            warm_agent.close().await;
        }

        let socket = AgentSocket::listen(app)?;
        if config.mode != LaunchMode::Bare {
            socket.grant_access(inputs.caller(), lease);
        }
        let mut agent_app = context_for_agent(app, &socket, lease);
        let scratch_dir = match &config.sandbox {
            Some(sandbox) => sandbox.confine(&mut agent_app.env, Some(agent))?,
            None => None,
        };
        let command = launch::prepare_driven_agent(
            &agent_app,
            agent,
            &program,
            &inputs,
            config.persona.clone(),
            &config.options,
        )?;
        let conversation = command.spawn(app.env.secrets()).await?;
        let resources = AgentResources { socket, fingerprint, inputs, _scratch_dir: scratch_dir };
        Ok(Self { conversation, conversation_id, resources: Some(resources) })
    }

    /// Returns whether a later turn could reuse this agent. It has to be a real agent that is still
    /// running, and whose conversation has an id.
    pub(super) fn is_worth_keeping(&self) -> bool {
        self.resources.is_some() && self.conversation.is_open() && self.conversation_id.is_some()
    }

    /// Returns the notes that the agent was started with, or `None` for the mock.
    pub(super) fn briefed_notes(&self) -> Option<KnownNotes> {
        Some(self.resources.as_ref()?.inputs.briefed_notes())
    }

    /// Refuses the agent's tool calls until its next turn.
    pub(super) fn revoke_socket_access(&self) {
        if let Some(resources) = &self.resources {
            resources.socket.revoke_access();
        }
    }

    /// Gives the agent a moment to save its conversation and exit, and then ends it.
    pub async fn close(self) {
        self.conversation.close().await;
    }

    fn can_continue(&self, config: &AgentConfig, fingerprint: &str) -> bool {
        let has_same_conversation =
            self.conversation_id.is_some() && self.conversation_id == config.options.resume_id;
        let has_same_launch =
            self.resources.as_ref().is_some_and(|resources| resources.fingerprint == fingerprint);
        self.conversation.is_open() && has_same_conversation && has_same_launch
    }
}

/// Closes `agent` if there is one.
pub(super) async fn close_if_any(agent: Option<RunningAgent>) {
    if let Some(agent) = agent {
        agent.close().await;
    }
}

/// Returns a digest of the settings that an agent reads only when it starts.
///
/// The notes are left out on purpose. Otherwise every `remember` would restart the agent, and end
/// any dev server that the agent runs. The agent finds newer notes with `recall`.
fn fingerprint(config: &AgentConfig, budget: Budget, inputs: &LaunchInputs) -> String {
    let DriverOptions { model, approval, working_dir, .. } = &config.options;
    // If the folder was deleted and made again, a warm agent is still in the deleted one.
    let inode = working_dir.metadata().ok().map(|folder| (folder.dev(), folder.ino()));
    text::short_digest([
        config.engine.name(),
        &config.persona,
        &format!("{model:?} {approval:?} {working_dir:?} {inode:?} {:?}", budget.max_cost_usd),
        &inputs.digest(),
        &config.sandbox.as_ref().map(Sandbox::fingerprint).unwrap_or_default(),
    ])
}

/// Returns the context whose environment the agent gets. That environment has the path of the
/// runner's socket in place of the runner's credentials.
pub(super) fn context_for_agent(
    app: &AppContext,
    socket: &AgentSocket,
    lease: Option<&Lease>,
) -> AppContext {
    let mut app = app.clone();
    for name in [env::TOKEN, env::SECRET_KEY, env::VERIFIER_KEY, env::SESSION] {
        app.env.unset(name);
    }
    app.env.set(env::SOCKET, socket.path());
    if let Some(lease) = lease {
        app.env.set(env::SESSION, lease.session.to_string());
    }
    // A tunnel connects straight to the server, so the agent needs the server's address.
    if let Some(remote) = app.backend.clone().remote() {
        for (name, value) in remote.env_vars() {
            app.env.set(name, value);
        }
    }
    app
}
