//! Asks Codex for its models and its usage quota.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::agent::probe::{Framing, Probe, array_items};
use crate::error::Result;
use crate::model::model_catalog::Model;
use crate::model::quota::QuotaWindow;

const SECONDS_PER_MINUTE: i64 = 60;
const MINUTES_PER_DAY: i64 = 24 * 60;

/// Returns the models that Codex lists, except for those that it marks as hidden.
pub fn read_models(probe: &Probe<'_>) -> Result<Vec<Model>> {
    let listing = probe.output_json(&["debug", "models"])?;
    let models = array_items(&listing["models"])
        .filter(|entry| entry["visibility"] != "hide")
        .filter_map(parse_model)
        .collect();
    Ok(models)
}

fn parse_model(entry: &Value) -> Option<Model> {
    let id = entry["slug"].as_str()?;
    let effort_levels = array_items(&entry["supported_reasoning_levels"])
        .filter_map(|level| level["effort"].as_str());
    Some(Model::new(id, entry["display_name"].as_str()).with_reasoning(effort_levels))
}

/// Returns the account's primary and secondary rate limits, as Codex's app server reports them.
pub fn read_usage(probe: &Probe<'_>) -> Result<Vec<QuotaWindow>> {
    let mut pipe = probe.spawn_piped(&["app-server"], Framing::Lines)?;
    let client_info = json!({"name": "cyborgy", "version": env!("CARGO_PKG_VERSION")});
    pipe.request("initialize", json!({"clientInfo": client_info}))?;
    pipe.send(&json!({"method": "initialized"}));
    let response = pipe.request("account/rateLimits/read", Value::Null)?;

    let windows = ["primary", "secondary"]
        .into_iter()
        .filter_map(|key| parse_quota_window(key, &response["rateLimits"][key]))
        .collect();
    Ok(windows)
}

/// Parses one rate limit. The window is named after its duration, or `fallback_name` if Codex gives
/// no duration.
fn parse_quota_window(fallback_name: &str, limit: &Value) -> Option<QuotaWindow> {
    let duration = limit["windowDurationMins"].as_i64().map(format_minutes);
    let name = duration.as_deref().unwrap_or(fallback_name);
    let used_percent = limit["usedPercent"].as_f64()?;
    let resets_at =
        limit["resetsAt"].as_i64().and_then(|seconds| Timestamp::from_second(seconds).ok());
    QuotaWindow::new(name, used_percent, resets_at)
}

/// Formats a number of minutes as a short duration, such as `7d` or `5h`.
fn format_minutes(minutes: i64) -> String {
    if minutes % MINUTES_PER_DAY == 0 {
        return format!("{}d", minutes / MINUTES_PER_DAY);
    }
    let duration = SignedDuration::from_secs(minutes.saturating_mul(SECONDS_PER_MINUTE));
    format!("{duration:#}")
}
