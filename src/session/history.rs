//! Reads what a runner needs from a stored session: the conversation to resume, and the history.
//!
//! A rollover replaces the agent's conversation with a new one, which starts from a summary of the
//! history. That summary is called the handover.

use super::recorder::Recorder;
use super::recovery::RecoveryPolicy;
use crate::agent::{self, Engine};
use crate::client::AppContext;
use crate::error::Result;
use crate::model::event::TurnOutcome;
use crate::model::session::{ConversationStart, Session};
use crate::ops::sessions::ReadEvents;
use crate::prompt::handover::{self, HandoverBuilder};

/// A session in the store, at the start of a turn that has been claimed.
pub struct StoredSession {
    pub session: Session,
    /// The number of the claimed turn.
    pub turn: u32,
    /// The commit that was checked out at the end of the last turn, if that is known.
    pub previous_head_commit: Option<String>,
    /// The system prompt of the session's cybo (a saved persona), or an empty string.
    pub persona: String,
    /// The recorder that holds the turn's lease, which is the exclusive right to run the turn.
    pub recorder: Recorder,
    /// The share of an agent's context window at which the conversation counts as full.
    pub rollover_percent: u64,
}

/// The summary from which a fresh conversation continues a session.
pub struct Handover {
    /// The text that goes before the prompt.
    pub text: String,
    /// A notice for the user, if the text is not built from the session's history.
    pub notice: Option<String>,
}

impl StoredSession {
    /// Returns whether the turn resumes the agent's conversation or starts a fresh one.
    pub(super) fn conversation_start(&self) -> ConversationStart {
        self.session.conversation_start(self.turn, self.rollover_percent)
    }

    /// Returns what the agent's conversation has cost before this turn.
    pub(super) fn conversation_cost_usd(&self) -> f64 {
        self.session.conversation.as_ref().map_or(0.0, |conversation| conversation.cost_usd)
    }

    /// Returns the policy for this turn, leaving out the fallback agents that are not installed.
    pub(super) fn recovery_policy(&self, app: &AppContext) -> RecoveryPolicy {
        let mut fallbacks = self.session.settings.fallbacks.clone();
        fallbacks.retain(|name| {
            // `find_by_name` does not know the mock, which needs no installation.
            agent::find_by_name(name).is_none_or(|agent| agent.find_executable(&app.env).is_ok())
        });
        let was_previous_turn_rejected =
            matches!(self.session.outcome, Some(TurnOutcome::Failed { was_rejected: true, .. }));
        RecoveryPolicy::with_rollover(fallbacks, was_previous_turn_rejected)
    }

    /// Builds the handover for `next_engine` from the session's events, including this turn's.
    ///
    /// If the events cannot be read, the handover points to the last agent's transcript instead.
    /// `conversation_in_turn` names the agent and the conversation that this turn has used, if any.
    pub(super) async fn read_handover(
        &self,
        app: &AppContext,
        next_engine: Engine,
        conversation_in_turn: Option<(&str, String)>,
    ) -> Result<Handover> {
        self.recorder.flush().await?;
        let error = match self.summarize_events(app).await {
            Ok(text) => return Ok(Handover { text, notice: None }),
            Err(error) => error.with_context("the history cannot be read"),
        };

        let stored = self.session.conversation.as_ref();
        let stored = stored.map(|conversation| (&*conversation.agent, conversation.id.clone()));
        let transcript = conversation_in_turn.or(stored).and_then(|(agent_name, id)| {
            agent::find_by_name(agent_name)?.find_transcript(&app.env, &id)
        });
        let Some(transcript) = transcript else {
            return Err(error.hint("start a new session"));
        };
        let notice = format!(
            "{}; {} is given the transcript {} instead",
            error.message,
            next_engine.name(),
            transcript.display()
        );
        Ok(Handover { text: handover::from_transcript(&transcript), notice: Some(notice) })
    }

    async fn summarize_events(&self, app: &AppContext) -> Result<String> {
        let client = app.client()?;
        let mut builder = HandoverBuilder::new(self.turn, self.session.settings.context_limit);
        let mut request = ReadEvents::new(self.session.id.clone());
        request.known_revision = Some(self.session.revision);
        loop {
            let response = client.call_with_retry(request.clone(), self.recorder.lease_ttl());
            let page = response.await?.into_page(Some(&self.session))?;
            let Some(last) = page.entries.last() else { return Ok(builder.finish()) };
            request.after = last.number;
            for entry in page.entries {
                builder.push(entry);
            }
        }
    }
}
