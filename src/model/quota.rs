//! How much of its quota an agent has used, as the agent itself reports it.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct QuotaUsage {
    /// The agent's name.
    pub name: String,
    pub status: QuotaStatus,
    pub source: Option<String>,
    /// Why there are no windows.
    pub reason: Option<String>,
    pub fetched_at: Timestamp,
    pub windows: Vec<QuotaWindow>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum QuotaStatus {
    Known,
    Unknown,
    /// The agent is not installed.
    Unavailable,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct QuotaWindow {
    pub name: String,
    pub used_percent: f64,
    pub remaining_percent: f64,
    pub resets_at: Option<Timestamp>,
    /// The agent's own words for the reset, where it gives no exact time.
    pub resets: Option<String>,
}

impl QuotaWindow {
    /// `None` if `used_percent` cannot be one. Overage takes it past 100.
    pub fn new(name: &str, used_percent: f64, resets_at: Option<Timestamp>) -> Option<Self> {
        let rounded = |percent: f64| (percent * 100.0).round() / 100.0;
        (used_percent.is_finite() && used_percent >= 0.0).then(|| Self {
            name: name.replace('_', " "),
            used_percent: rounded(used_percent),
            remaining_percent: rounded((100.0 - used_percent).max(0.0)),
            resets_at,
            resets: None,
        })
    }

    /// Reads a line of a usage screen, such as `Weekly ███░░ 40% used · Resets Monday`.
    ///
    /// A bare percentage could mean used or left, so it counts only if `bare_means_used`.
    pub fn parse_screen_line(line: &str, bare_means_used: bool) -> Option<Self> {
        let (before, after) = line.split_once('%')?;
        let label = before.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
        let percent: f64 = before[label.len()..].parse().ok()?;
        let used = match after.split(|c: char| !c.is_alphabetic()).find(|word| !word.is_empty()) {
            Some("used") => percent,
            Some("left" | "remaining") => 100.0 - percent,
            _ => bare_means_used.then_some(percent)?,
        };
        let is_decoration = |c: char| !c.is_alphanumeric() && c != ')';
        let name = label.trim_matches(is_decoration);
        let resets = after.split_once("Resets").or(after.split_once("resets"));
        let resets = resets.map(|(_, when)| when.trim_matches(is_decoration).to_owned());
        Some(Self { resets, ..Self::new(name, used, None)? }).filter(|_| !name.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_screen_is_read_but_never_guessed_at() {
        let read = |line, bare| {
            QuotaWindow::parse_screen_line(line, bare).map(|w| (w.name, w.used_percent, w.resets))
        };
        assert_eq!(
            read("│ Pro  ▬▬▬  75%  Resets: 1:00 AM (2h) │", true),
            Some(("Pro".into(), 75.0, Some("1:00 AM (2h)".into())))
        );
        assert_eq!(read("Weekly: 12.5% left", false), Some(("Weekly".into(), 87.5, None)));
        for line in ["Weekly 40%", "40% used", "Weekly 140% left", "Weekly % used", "Weekly"] {
            assert_eq!(read(line, false), None, "{line}");
        }
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn any_line_gives_a_sound_window_or_none(line in "[a-c▬│é .0-9%]{0,20}( used| left|)") {
            if let Some(window) = QuotaWindow::parse_screen_line(&line, true) {
                prop_assert!(
                    window.used_percent >= 0.0 && (0.0..=100.0).contains(&window.remaining_percent)
                );
            }
        }
    }
}
