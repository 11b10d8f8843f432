//! Defines a budget, which caps the cost or the tokens of a whole run or session.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use super::event::TokenUsage;
use crate::error::{Error, Result};

/// The suffixes that a number of tokens may have, with their factors.
const TOKEN_SUFFIXES: [(char, f64); 2] = [('k', 1e3), ('m', 1e6)];

/// The caps on what all the agents of a run or a session may spend together.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Budget {
    pub max_cost_usd: Option<f64>,
    /// The cap on input and output tokens together. Cached input counts in full.
    pub max_tokens: Option<u64>,
}

/// The cost and the tokens that agents have reported.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Spending {
    pub cost_usd: f64,
    pub tokens: u64,
}

impl Budget {
    /// Returns this budget, with each unset cap taken from `fallback`.
    pub fn or(self, fallback: Self) -> Self {
        Self {
            max_cost_usd: self.max_cost_usd.or(fallback.max_cost_usd),
            max_tokens: self.max_tokens.or(fallback.max_tokens),
        }
    }

    /// Describes the cap that `spent` has reached, or returns `None` if there is budget left.
    pub fn describe_reached_cap(self, spent: Spending) -> Option<String> {
        if let Some(cap) = self.max_cost_usd
            && spent.cost_usd >= cap
        {
            return Some(format!("{} of {}", format_cost(spent.cost_usd), format_cost(cap)));
        }
        let cap = self.max_tokens.filter(|cap| spent.tokens >= *cap)?;
        Some(format!("{} of {cap} tokens", spent.tokens))
    }

    /// Returns the options that would double each cap that `spent` has reached, for use in a hint.
    pub fn options_to_continue(self, spent: Spending) -> String {
        let mut options = Vec::new();
        if self.max_cost_usd.is_some_and(|cap| spent.cost_usd >= cap) {
            let doubled_cents = (spent.cost_usd * 200.0).ceil();
            options.push(format!("--max-cost {:.2}", doubled_cents / 100.0));
        }
        if self.max_tokens.is_some_and(|cap| spent.tokens >= cap) {
            options.push(format!("--max-tokens {}", spent.tokens.saturating_mul(2)));
        }
        options.join(" ")
    }

    /// Describes the caps, as in `$5.00 and 200000 tokens`. The text is empty if there are none.
    pub fn describe(self) -> String {
        let cost = self.max_cost_usd.map(format_cost);
        let tokens = self.max_tokens.map(|tokens| format!("{tokens} tokens"));
        let caps: Vec<String> = cost.into_iter().chain(tokens).collect();
        caps.join(" and ")
    }
}

impl AddAssign for Spending {
    fn add_assign(&mut self, other: Self) {
        self.cost_usd += other.cost_usd;
        self.tokens = self.tokens.saturating_add(other.tokens);
    }
}

impl From<TokenUsage> for Spending {
    fn from(usage: TokenUsage) -> Self {
        let tokens = usage.input.unwrap_or(0).saturating_add(usage.output.unwrap_or(0));
        Self { cost_usd: usage.cost_usd.unwrap_or(0.0), tokens }
    }
}

/// Formats dollars to the cent. An amount below a cent gets more digits, so that it is not `$0.00`.
pub fn format_cost(usd: f64) -> String {
    let is_below_a_cent = usd > 0.0 && usd < 0.01;
    if is_below_a_cent { format!("${usd:.4}") } else { format!("${usd:.2}") }
}

/// Parses a cap on cost, such as `5`, `0.50` or `$20`.
pub fn parse_max_cost(text: &str) -> Result<f64> {
    match text.trim().trim_start_matches('$').parse::<f64>() {
        Ok(usd) if usd.is_finite() && usd > 0.0 => Ok(usd),
        Ok(_) | Err(_) => Err(Error::invalid(format!("`{text}` is not a cost above zero"))
            .hint("give it in US dollars, as in 5 or 0.50")),
    }
}

/// Parses a cap on tokens, such as `200000`, `200k` or `1.5M`.
pub fn parse_max_tokens(text: &str) -> Result<u64> {
    let lowercase = text.trim().to_lowercase().replace('_', "");
    let scaled = TOKEN_SUFFIXES.iter().find_map(|(suffix, factor)| {
        let number: f64 = lowercase.strip_suffix(*suffix)?.parse().ok()?;
        number.is_finite().then_some((number * factor) as u64)
    });
    match scaled.or(lowercase.parse().ok()) {
        Some(tokens) if tokens > 0 => Ok(tokens),
        Some(_) | None => {
            Err(Error::invalid(format!("`{text}` is not a number of tokens above zero"))
                .hint("write it as 200000, 200k or 2M"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn caps_are_parsed_as_people_write_them_and_must_be_positive() {
        for (text, tokens) in [("200000", 200_000), ("200k", 200_000), ("1.5M", 1_500_000)] {
            assert_eq!(parse_max_tokens(text), Ok(tokens));
        }
        assert_eq!(parse_max_cost(" $0.50"), Ok(0.5));
        for text in ["0", "-1", "", "NaN", "inf", "infk", "-2k", "5,50", "five"] {
            assert!(parse_max_tokens(text).is_err(), "{text}");
            assert!(parse_max_cost(text).is_err(), "{text}");
        }
    }

    #[test]
    fn either_cap_ends_the_budget_and_the_hint_raises_only_that_one() {
        let budget = Budget { max_cost_usd: Some(1.0), max_tokens: Some(100) };
        assert_eq!(budget.describe_reached_cap(Spending { cost_usd: 0.99, tokens: 99 }), None);

        let spent = Spending { cost_usd: 0.5, tokens: 110 };
        assert_eq!(budget.describe_reached_cap(spent).unwrap(), "110 of 100 tokens");
        assert_eq!(budget.options_to_continue(spent), "--max-tokens 220");

        let spent = Spending { cost_usd: 1.25, tokens: 0 };
        assert_eq!(budget.describe_reached_cap(spent).unwrap(), "$1.25 of $1.00");
        assert_eq!(budget.options_to_continue(spent), "--max-cost 2.50");
    }
}
