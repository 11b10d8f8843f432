//! Parses and formats durations in the form that people write, such as `1h 30m`.

use std::time::Duration;

use jiff::SignedDuration;

use crate::error::{Error, Result};

/// Parses a duration such as `90s`, `20m` or `1h 30m`. A number without a unit means seconds. A
/// negative duration is an error.
pub fn parse(text: &str) -> Result<Duration> {
    let text = text.trim();
    let parsed = text.parse().or_else(|_| format!("{text}s").parse::<SignedDuration>());
    if let Ok(signed) = parsed
        && let Ok(duration) = Duration::try_from(signed)
    {
        return Ok(duration);
    }
    Err(Error::invalid(format!("`{text}` is not a length of time"))
        .hint("write it as 90s, 20m or 2h"))
}

/// Formats a duration for a person. It is rounded down to whole seconds, or to whole milliseconds
/// if it is shorter than a second.
pub fn describe(duration: Duration) -> String {
    let rounded = match duration.as_secs() {
        0 => SignedDuration::from_millis(duration.subsec_millis().into()),
        seconds => SignedDuration::from_secs(seconds as i64),
    };
    format!("{rounded:#}")
}
