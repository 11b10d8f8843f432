//! Counts Claude Code's tokens and cost during a turn.
//!
//! Claude Code reports the usage of one request several times, as it grows, and again in the totals
//! at the end of the turn. Each method here returns only what has not been counted before.

use std::collections::HashMap;

use serde_json::Value;

use super::sum_fields;
use crate::model::event::TokenUsage;

/// The fields of a `usage` object that add up to the number of input tokens.
pub const INPUT_TOKEN_FIELDS: [&str; 3] =
    ["input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"];
/// The same fields, as the totals for each model spell them.
const MODEL_INPUT_TOKEN_FIELDS: [&str; 3] =
    ["inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens"];

/// What has been counted of a conversation's usage.
#[derive(Default)]
pub struct UsageCounter {
    /// The counted tokens of each request in this turn, by the id of the model's message.
    tokens_by_message: HashMap<String, Tokens>,
    /// The conversation's cost as of the last report. Claude Code reports only this total.
    total_cost_usd: f64,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Tokens {
    input: u64,
    output: u64,
}

impl UsageCounter {
    /// Creates a counter for a conversation that has already cost `spent_usd`.
    pub fn new(spent_usd: f64) -> Self {
        Self { total_cost_usd: spent_usd, ..Self::default() }
    }

    /// Counts the `usage` of the request that produced `message_id`. Returns `None` if it has not
    /// grown.
    pub fn count_request(&mut self, message_id: &str, usage: &Value) -> Option<TokenUsage> {
        let counted = self.tokens_by_message.entry(message_id.to_owned()).or_default();
        let added = Tokens::from_usage(usage).minus(*counted);
        *counted = counted.plus(added);
        (added != Tokens::default()).then(|| added.into())
    }

    /// Counts the conversation's total cost, and returns by how much it has grown.
    pub fn count_cost(&mut self, total_cost_usd: &Value) -> Option<f64> {
        let new_total = total_cost_usd.as_f64()?;
        let earlier_total = std::mem::replace(&mut self.total_cost_usd, new_total);
        Some((new_total - earlier_total).max(0.0))
    }

    /// Counts the totals in the `result` message that ends a turn.
    pub fn count_result(&mut self, result: &Value) -> TokenUsage {
        // Only the totals for each model include subagents, but not every version sends them.
        let mut total = Tokens::from_usage(&result["usage"]);
        if let Some(models) = result["model_usage_since_last_result"].as_object() {
            total =
                models.values().map(Tokens::from_model_total).fold(Tokens::default(), Tokens::plus);
        }
        let counted = self.tokens_by_message.drain().map(|(_id, tokens)| tokens);
        let remainder = total.minus(counted.fold(Tokens::default(), Tokens::plus));

        let mut usage = TokenUsage::default();
        if result["usage"].is_object() {
            usage = remainder.into();
        }
        usage.cost_usd = self.count_cost(&result["total_cost_usd"]);
        usage
    }
}

impl Tokens {
    fn from_usage(usage: &Value) -> Self {
        Self {
            input: sum_fields(usage, &INPUT_TOKEN_FIELDS).unwrap_or(0),
            output: usage["output_tokens"].as_u64().unwrap_or(0),
        }
    }

    fn from_model_total(total: &Value) -> Self {
        Self {
            input: sum_fields(total, &MODEL_INPUT_TOKEN_FIELDS).unwrap_or(0),
            output: total["outputTokens"].as_u64().unwrap_or(0),
        }
    }

    fn plus(self, other: Self) -> Self {
        Self {
            input: self.input.saturating_add(other.input),
            output: self.output.saturating_add(other.output),
        }
    }

    fn minus(self, other: Self) -> Self {
        Self {
            input: self.input.saturating_sub(other.input),
            output: self.output.saturating_sub(other.output),
        }
    }
}

impl From<Tokens> for TokenUsage {
    fn from(tokens: Tokens) -> Self {
        Self { input: Some(tokens.input), output: Some(tokens.output), ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_token_is_counted_once_however_often_it_is_reported() {
        let mut counter = UsageCounter::new(1.0);
        let at_start =
            json!({"input_tokens": 10, "cache_read_input_tokens": 90, "output_tokens": 1});
        let counts = |usage: TokenUsage| (usage.input.unwrap(), usage.output.unwrap());

        assert_eq!(counter.count_request("a", &at_start).map(counts), Some((100, 1)));
        assert_eq!(counter.count_request("a", &at_start), None);
        let at_end = json!({"output_tokens": 7});
        assert_eq!(counter.count_request("a", &at_end).map(counts), Some((0, 6)));
        assert_eq!(counter.count_cost(&json!(1.25)), Some(0.25));

        // A subagent has used another model, which only the result reveals.
        let remainder = counter.count_result(&json!({
            "usage": {"input_tokens": 100, "output_tokens": 7},
            "model_usage_since_last_result": {
                "large": {"inputTokens": 10, "cacheReadInputTokens": 90, "outputTokens": 7},
                "small": {"inputTokens": 30, "outputTokens": 2},
            },
            "total_cost_usd": 1.75,
        }));
        assert_eq!((counts(remainder), remainder.cost_usd), ((30, 2), Some(0.5)));
    }
}
