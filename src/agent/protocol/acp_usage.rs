//! Reads the tokens and the cost that agents report over ACP, each in its own way.

use serde_json::Value;

use super::stream_json_usage::INPUT_TOKEN_FIELDS;
use super::sum_fields;
use crate::model::event::TokenUsage;

/// The way in which an agent reports its tokens.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TokenReports {
    /// The result of a prompt has the counts of that turn.
    TurnTotal,
    /// The result of a prompt has the counts since the agent's process started.
    ProcessTotal,
    /// The result of a prompt has the counts of that turn. Before that, each `usage_update` has the
    /// sum of the input and the output of one request to the model.
    TurnTotalAndRequestSizes,
    /// A `response_completed` notification has the counts of each request to the model.
    ResponseNotifications,
}

/// Turns an agent's reports into figures that can be added up.
pub struct UsageTracker {
    reports: TokenReports,
    /// The counts in the result of the last prompt.
    last_result: TokenUsage,
    /// The tokens of this turn's requests, if the agent reports the size of each.
    pending_tokens: Option<u64>,
    /// The conversation's cost as of the last report. Agents report only this total.
    total_cost_usd: f64,
}

impl UsageTracker {
    /// Creates a tracker for a conversation that has already cost `spent_usd`.
    pub fn new(reports: TokenReports, spent_usd: f64) -> Self {
        let last_result = TokenUsage::default();
        Self { reports, last_result, pending_tokens: None, total_cost_usd: spent_usd }
    }

    /// Reads a `usage_update`, which says how full the context is and may have the total cost.
    pub fn on_usage_update(&mut self, update: &Value) -> TokenUsage {
        let context_used = update["used"].as_u64();
        if self.reports == TokenReports::TurnTotalAndRequestSizes {
            let earlier_tokens = self.pending_tokens.unwrap_or(0);
            self.pending_tokens = Some(earlier_tokens.saturating_add(context_used.unwrap_or(0)));
        }
        let mut cost_usd = None;
        // An agent that does not know its model's price reports a total of zero.
        if let Some(total) = update["cost"]["amount"].as_f64()
            && update["cost"]["currency"] == "USD"
            && total > self.total_cost_usd
        {
            cost_usd = Some(total - self.total_cost_usd);
            self.total_cost_usd = total;
        }
        TokenUsage {
            cost_usd,
            pending: self.pending_tokens,
            context_used,
            context_size: update["size"].as_u64(),
            ..TokenUsage::default()
        }
    }

    /// Reads the update in a notification that extends the protocol, if it has token counts.
    pub fn on_extension_update(&self, update: &Value) -> Option<TokenUsage> {
        let has_counts = self.reports == TokenReports::ResponseNotifications
            && update["sessionUpdate"] == "response_completed";
        has_counts.then(|| TokenUsage {
            input: sum_fields(&update["usage"], &INPUT_TOKEN_FIELDS),
            output: update["usage"]["output_tokens"].as_u64(),
            ..TokenUsage::default()
        })
    }

    /// Reads the result of a prompt, which is null if the turn failed. Returns the turn's tokens
    /// that have not been counted yet.
    pub fn on_turn_end(&mut self, result: &Value) -> Option<TokenUsage> {
        let pending_tokens = self.pending_tokens.take();
        let mut input = result["usage"]["inputTokens"].as_u64();
        let mut output = result["usage"]["outputTokens"].as_u64();
        if input.is_none() && output.is_none() {
            // A turn that was cut short has used its tokens all the same. Nearly all are input.
            return Some(TokenUsage { input: Some(pending_tokens?), ..TokenUsage::default() });
        }
        let reported = TokenUsage { input, output, ..TokenUsage::default() };
        let earlier = std::mem::replace(&mut self.last_result, reported);
        match self.reports {
            TokenReports::ResponseNotifications => return None,
            TokenReports::ProcessTotal => {
                input = input.map(|total| total.saturating_sub(earlier.input.unwrap_or(0)));
                output = output.map(|total| total.saturating_sub(earlier.output.unwrap_or(0)));
            }
            TokenReports::TurnTotal | TokenReports::TurnTotalAndRequestSizes => {}
        }
        Some(TokenUsage { input, output, ..TokenUsage::default() })
    }
}
