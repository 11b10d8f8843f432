//! The event pump. During one attempt at a turn, it passes the agent's events to an observer, and
//! the observer's commands to the agent.

use std::future::pending;
use std::time::Duration;

use tokio::time::sleep_until;

use super::recovery::Attempt;
use super::repeats::RepeatCounter;
use crate::agent::Conversation;
use crate::error::Result;
use crate::model::approval::{Decision, PendingApproval};
use crate::model::budget::{Budget, Spending};
use crate::model::event::{Event, TokenUsage, TurnOutcome};
use crate::model::limits::Limit;
use crate::model::{duration, limits};
use crate::sandbox::Sandbox;

/// The size up to which a tool's output is searched for denied paths even if the tool has not
/// failed. Some agents report a command with any exit code as a success.
const MAX_SHORT_OUTPUT_BYTES: usize = 4 << 10;

/// The caller's side of a turn, which receives the events and can cancel or answer approvals.
pub trait TurnObserver {
    /// Receives the next event of the turn. An error ends the turn and the agent.
    async fn on_event(&mut self, event: &Event) -> Result<()>;

    /// Responds to an approval request that [`Self::on_event`] has just received. Returns `None` if
    /// the decision will come later, from [`Self::next_command`]. By default, it denies the request.
    async fn on_approval_request(&mut self, request: PendingApproval) -> Option<TurnCommand> {
        Some(TurnCommand::Decide { request_id: request.id, decision: Decision::plain(false) })
    }

    /// Waits for the next command. The future is dropped whenever an event arrives first, so it
    /// must be cancel safe.
    async fn next_command(&mut self) -> TurnCommand {
        pending().await
    }

    /// Waits until the named agent may be started.
    async fn before_launch(&mut self, _agent_name: &str) {}
}

/// An instruction from the user to a running turn.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum TurnCommand {
    Cancel,
    /// Allows or denies the approval request with this id.
    Decide {
        request_id: String,
        decision: Decision,
    },
}

/// The state of one attempt while its events are being passed on.
pub struct EventPump<'a, Observer> {
    conversation: &'a mut Conversation,
    observer: &'a mut Observer,
    options: PumpOptions,
    result: PumpResult,
    /// The id that the agent has given its conversation. It is held back here until the model first
    /// responds.
    unconfirmed_id: Option<String>,
    repeats: RepeatCounter,
    /// The reason why the pump has told the agent to stop, if it has.
    stop_reason: Option<TurnOutcome>,
}

/// The options that decide which limits the pump enforces on an agent.
pub struct PumpOptions {
    /// How long the agent may be silent before the attempt fails.
    pub stall_timeout: Option<Duration>,
    /// The number of identical tool calls in a row at which the attempt fails. Zero means no limit.
    pub max_repeats: u32,
    pub budget: Budget,
    /// What was spent of the budget before this attempt.
    pub spent: Spending,
    /// Whether approval requests are stored, and so may not exceed
    /// [`limits::APPROVAL_REQUEST_BYTES`].
    pub stores_approvals: bool,
    /// The sandbox that is told of the paths on which tools have failed.
    pub sandbox: Option<Sandbox>,
    /// The function that is given the id of the conversation, once the model has responded.
    pub on_conversation: Box<dyn Fn(&str)>,
}

/// What happened in an attempt.
pub struct PumpResult {
    pub attempt: Attempt,
    /// The id of the conversation, if the agent reported it and the model then responded.
    pub conversation_id: Option<String>,
    pub spent: Spending,
    /// Whether any approval request was denied.
    pub was_denied: bool,
    /// Whether the agent was silent for longer than the stall timeout. If so, the agent has not
    /// ended its turn, and the caller has to stop it.
    pub has_stalled: bool,
}

impl<'a, Observer: TurnObserver> EventPump<'a, Observer> {
    /// Prepares to follow the turn whose prompt has just been sent to `conversation`.
    pub fn new(
        conversation: &'a mut Conversation,
        observer: &'a mut Observer,
        options: PumpOptions,
        was_resumed: bool,
    ) -> Self {
        let attempt = Attempt {
            // This is a placeholder until the turn ends or stalls.
            outcome: TurnOutcome::Cancelled,
            continues_conversation: was_resumed,
            was_warm: conversation.has_finished_turn(),
            // An agent that was kept from an earlier turn has already opened its conversation, and
            // may not report the id again.
            has_opened_conversation: conversation.has_finished_turn(),
            has_output: false,
            has_crashed: false,
            was_aborted: false,
        };
        let result = PumpResult {
            attempt,
            conversation_id: None,
            spent: Spending::default(),
            was_denied: false,
            has_stalled: false,
        };
        Self {
            conversation,
            observer,
            options,
            result,
            unconfirmed_id: None,
            repeats: RepeatCounter::default(),
            stop_reason: None,
        }
    }

    /// Passes events and commands on until the agent ends its turn, or stalls.
    ///
    /// The observer does not get the `TurnEnded` event, because another attempt may follow.
    pub async fn run(mut self) -> Result<PumpResult> {
        loop {
            let last_activity = self.conversation.last_activity_at();
            let stall_timeout = self.options.stall_timeout;
            let stall_deadline = last_activity + stall_timeout.unwrap_or_default();
            tokio::select! {
                biased;
                command = self.observer.next_command() => self.apply(command),
                event = self.conversation.next_event() => match event {
                    Some(event) => self.handle(event).await?,
                    None => break,
                },
                () = sleep_until(stall_deadline), if stall_timeout.is_some() => {
                    // A subagent's messages are not events, but they show that work goes on.
                    if self.conversation.last_activity_at() == last_activity {
                        self.mark_as_stalled();
                        break;
                    }
                }
            }
        }
        self.result.attempt.has_crashed = self.conversation.has_crashed();
        Ok(self.result)
    }

    fn apply(&mut self, command: TurnCommand) {
        match command {
            TurnCommand::Cancel => {
                self.result.attempt.was_aborted = true;
                self.conversation.cancel();
            }
            TurnCommand::Decide { request_id, decision } => {
                self.result.was_denied |= !decision.is_allowed;
                self.conversation.answer_approval(&request_id, &decision);
            }
        }
    }

    async fn handle(&mut self, event: Event) -> Result<()> {
        let is_completion = event == Event::TurnEnded { outcome: TurnOutcome::Completed };
        if event.is_model_output() || is_completion {
            self.confirm_conversation().await?;
        }
        self.enforce_max_repeats(&event);
        if let Event::ToolResult { output, is_error, .. } = &event
            && let Some(sandbox) = &self.options.sandbox
            && (*is_error || output.len() <= MAX_SHORT_OUTPUT_BYTES)
        {
            sandbox.note_denials(output);
        }
        match event {
            Event::Conversation { id } => {
                self.result.attempt.has_opened_conversation = true;
                self.unconfirmed_id = Some(id);
                if self.result.attempt.has_output {
                    self.confirm_conversation().await?;
                }
            }
            // The agent may have completed the turn before it could be stopped.
            Event::TurnEnded { outcome } if is_completion => self.result.attempt.outcome = outcome,
            Event::TurnEnded { outcome } => {
                self.result.attempt.outcome = self.stop_reason.take().unwrap_or(outcome);
            }
            Event::ApprovalRequest { id, tool, input } => {
                self.request_approval(PendingApproval { id, tool, input }).await?;
            }
            Event::Tokens(usage) => {
                self.enforce_budget(usage);
                self.observer.on_event(&event).await?;
            }
            event => self.observer.on_event(&event).await?,
        }
        Ok(())
    }

    /// Adds `usage` to what the attempt has spent, and stops the agent if that reaches a cap.
    fn enforce_budget(&mut self, usage: TokenUsage) {
        self.result.spent += usage.into();
        let mut total = self.options.spent;
        total += self.result.spent;
        total.tokens = total.tokens.saturating_add(usage.pending.unwrap_or(0));
        if let Some(reason) = self.options.budget.describe_reached_cap(total) {
            self.stop_agent(TurnOutcome::OverBudget { reason });
        }
    }

    fn enforce_max_repeats(&mut self, event: &Event) {
        let max_repeats = self.options.max_repeats;
        if max_repeats > 0 && self.repeats.observe(event) >= max_repeats {
            self.stop_agent(TurnOutcome::failed(format!(
                "it was stopped, as it made the same tool call {max_repeats} times in a row with \
                 the same result"
            )));
        }
    }

    /// Cancels the agent's turn, which then ends with `reason`, unless the user has cancelled it.
    fn stop_agent(&mut self, reason: TurnOutcome) {
        let was_cancelled_by_user = self.result.attempt.was_aborted && self.stop_reason.is_none();
        if !was_cancelled_by_user {
            self.stop_reason.get_or_insert(reason);
            self.apply(TurnCommand::Cancel);
        }
    }

    /// Notes that the model has responded, and only now tells the observer the conversation's id.
    /// If the model never responded, the conversation may lack its first prompt, and must not be
    /// resumed.
    async fn confirm_conversation(&mut self) -> Result<()> {
        self.result.attempt.has_output = true;
        if let Some(id) = self.unconfirmed_id.take() {
            (self.options.on_conversation)(&id);
            self.result.conversation_id = Some(id.clone());
            self.observer.on_event(&Event::Conversation { id }).await?;
        }
        Ok(())
    }

    async fn request_approval(&mut self, request: PendingApproval) -> Result<()> {
        const SIZE_LIMIT: Limit = limits::APPROVAL_REQUEST_BYTES;
        let PendingApproval { id, tool, input } = request.clone();
        let event = Event::ApprovalRequest { id, tool, input };
        if self.options.stores_approvals && event.approx_bytes() > SIZE_LIMIT.max {
            self.apply(TurnCommand::Decide {
                request_id: request.id,
                decision: Decision::plain(false),
            });
            let text = format!("a request was denied, as it is too large to show: {SIZE_LIMIT}");
            return self.observer.on_event(&Event::Notice { text }).await;
        }

        self.observer.on_event(&event).await?;
        // Cancelling has already denied every open request.
        if !self.result.attempt.was_aborted
            && let Some(command) = self.observer.on_approval_request(request).await
        {
            self.apply(command);
        }
        Ok(())
    }

    fn mark_as_stalled(&mut self) {
        let silence = duration::describe(self.options.stall_timeout.unwrap_or_default());
        self.result.attempt.outcome = TurnOutcome::failed(format!("it said nothing for {silence}"));
        self.result.attempt.was_aborted = true;
        self.result.has_stalled = true;
    }
}
