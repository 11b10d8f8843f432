//! Describes how much of its quota an agent has used, as the agent itself reports it.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// The result of asking one agent about its quota.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct QuotaUsage {
    /// The agent's name.
    pub name: String,
    pub status: QuotaStatus,
    /// A label for where the figures are read from, such as "the /usage screen".
    pub source: Option<String>,
    /// The reason why `windows` is empty, if it is.
    pub reason: Option<String>,
    pub fetched_at: Timestamp,
    pub windows: Vec<QuotaWindow>,
}

/// Whether an agent's quota could be read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum QuotaStatus {
    /// The agent reported at least one window.
    Known,
    /// The agent reports no quota, or asking it failed.
    Unknown,
    /// The agent is not installed.
    Unavailable,
}

/// The usage of one limit that resets periodically, such as a weekly limit.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct QuotaWindow {
    pub name: String,
    /// The share of the limit that is used. It exceeds 100 if the account is over its limit.
    pub used_percent: f64,
    /// The share of the limit that is left. It is never negative.
    pub remaining_percent: f64,
    pub resets_at: Option<Timestamp>,
    /// The agent's own words for when the limit resets, if it gives no exact time.
    pub resets: Option<String>,
}

impl QuotaWindow {
    /// Creates a window, or returns `None` if `used_percent` is negative or not finite.
    pub fn new(name: &str, used_percent: f64, resets_at: Option<Timestamp>) -> Option<Self> {
        if !used_percent.is_finite() || used_percent < 0.0 {
            return None;
        }
        let remaining_percent = (100.0 - used_percent).max(0.0);
        Some(Self {
            name: name.replace('_', " "),
            used_percent: round_to_hundredths(used_percent),
            remaining_percent: round_to_hundredths(remaining_percent),
            resets_at,
            resets: None,
        })
    }

    /// Parses a line of a usage screen, such as `Weekly ███░░ 40% used · Resets Monday`.
    ///
    /// A percentage without "used", "left" or "remaining" after it is ambiguous, so it is accepted
    /// only if `bare_means_used` is set.
    pub fn parse_screen_line(line: &str, bare_means_used: bool) -> Option<Self> {
        let (before_sign, after_sign) = line.split_once('%')?;
        let label = before_sign.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
        let percent: f64 = before_sign[label.len()..].parse().ok()?;

        let next_word =
            after_sign.split(|c: char| !c.is_alphabetic()).find(|word| !word.is_empty());
        let used_percent = match next_word {
            Some("used") => percent,
            Some("left" | "remaining") => 100.0 - percent,
            _ if bare_means_used => percent,
            _ => return None,
        };

        let is_decoration = |c: char| !c.is_alphanumeric() && c != ')';
        let name = label.trim_matches(is_decoration);
        if name.is_empty() {
            return None;
        }
        let resets = after_sign
            .split_once("Resets")
            .or(after_sign.split_once("resets"))
            .map(|(_, when)| when.trim_matches(is_decoration).to_owned());
        let window = Self::new(name, used_percent, None)?;
        Some(Self { resets, ..window })
    }
}

fn round_to_hundredths(number: f64) -> f64 {
    (number * 100.0).round() / 100.0
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn screen_lines_are_parsed_unless_ambiguous_or_incomplete() {
        let parse = |line, bare_means_used| {
            let window = QuotaWindow::parse_screen_line(line, bare_means_used)?;
            Some((window.name, window.used_percent, window.resets))
        };
        assert_eq!(
            parse("│ Pro  ▬▬▬  75%  Resets: 1:00 AM (2h) │", true),
            Some(("Pro".into(), 75.0, Some("1:00 AM (2h)".into())))
        );
        assert_eq!(parse("Weekly: 12.5% left", false), Some(("Weekly".into(), 87.5, None)));
        for line in ["Weekly 40%", "40% used", "Weekly 140% left", "Weekly % used", "Weekly"] {
            assert_eq!(parse(line, false), None, "{line}");
        }
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn parsed_percentages_are_always_in_range(line in "[a-c▬│é .0-9%]{0,20}( used| left|)") {
            if let Some(window) = QuotaWindow::parse_screen_line(&line, true) {
                prop_assert!(window.used_percent >= 0.0);
                prop_assert!((0.0..=100.0).contains(&window.remaining_percent));
            }
        }
    }
}
