//! Lengths of time, as people write them.

use std::time::Duration;

use jiff::SignedDuration;

use crate::error::{Error, Result};

/// Reads `90s`, `20m` or `1h 30m`. A bare number counts seconds.
pub fn parse(text: &str) -> Result<Duration> {
    let text = text.trim();
    let parsed = text.parse().or_else(|_| format!("{text}s").parse::<SignedDuration>());
    parsed.ok().and_then(|duration| duration.try_into().ok()).ok_or_else(|| {
        Error::invalid(format!("`{text}` is not a length of time"))
            .hint("write it as 90s, 20m or 2h")
    })
}

/// As people write it, and no finer than they care for.
pub fn describe(duration: Duration) -> String {
    let shown = match duration.as_secs() {
        0 => SignedDuration::from_millis(duration.subsec_millis().into()),
        seconds => SignedDuration::from_secs(seconds as i64),
    };
    format!("{shown:#}")
}
