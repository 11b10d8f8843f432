//! Codex's models and quota.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::agent::probe::{Framing, Probe, array_items};
use crate::error::Result;
use crate::model::model_catalog::Model;
use crate::model::quota::QuotaWindow;

pub fn models(probe: &Probe<'_>) -> Result<Vec<Model>> {
    let listed = probe.output_json(&["debug", "models"])?;
    let model = |model: &Value| {
        let levels = array_items(&model["supported_reasoning_levels"])
            .filter_map(|level| level["effort"].as_str());
        Some(
            Model::new(model["slug"].as_str()?, model["display_name"].as_str())
                .with_reasoning(levels),
        )
    };
    Ok(array_items(&listed["models"])
        .filter(|model| model["visibility"] != "hide")
        .filter_map(model)
        .collect())
}

pub fn usage(probe: &Probe<'_>) -> Result<Vec<QuotaWindow>> {
    let mut pipe = probe.spawn_piped(&["app-server"], Framing::Lines)?;
    pipe.request(
        "initialize",
        json!({"clientInfo": {"name": "cyborgy", "version": env!("CARGO_PKG_VERSION")}}),
    )?;
    pipe.send(&json!({"method": "initialized"}));
    let answer = pipe.request("account/rateLimits/read", Value::Null)?;

    let window = |slot: &str| {
        let limit = &answer["rateLimits"][slot];
        let length = limit["windowDurationMins"].as_i64().map(|minutes| match minutes {
            _ if minutes % 1440 == 0 => format!("{}d", minutes / 1440),
            _ => format!("{:#}", SignedDuration::from_secs(minutes.saturating_mul(60))),
        });
        let resets_at =
            limit["resetsAt"].as_i64().and_then(|time| Timestamp::from_second(time).ok());
        QuotaWindow::new(
            length.as_deref().unwrap_or(slot),
            limit["usedPercent"].as_f64()?,
            resets_at,
        )
    };
    Ok(["primary", "secondary"].into_iter().filter_map(window).collect())
}
