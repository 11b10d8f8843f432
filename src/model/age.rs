//! Says how long ago something happened.

use jiff::Timestamp;

const SECONDS_PER_MINUTE: i64 = 60;
const SECONDS_PER_HOUR: i64 = 60 * SECONDS_PER_MINUTE;
const SECONDS_PER_DAY: i64 = 24 * SECONDS_PER_HOUR;

/// Returns a time relative to now, such as `5 min ago` or `in 3 h`.
pub fn describe(time: Timestamp) -> String {
    let seconds_ago = Timestamp::now().duration_since(time).as_secs();
    match approximate_duration(seconds_ago.abs()) {
        None => "just now".to_owned(),
        Some(duration) if seconds_ago > 0 => format!("{duration} ago"),
        Some(duration) => format!("in {duration}"),
    }
}

/// Formats a duration in whole minutes, hours or days. Returns `None` if it is under a minute.
fn approximate_duration(seconds: i64) -> Option<String> {
    if seconds < SECONDS_PER_MINUTE {
        None
    } else if seconds < SECONDS_PER_HOUR {
        Some(format!("{} min", seconds / SECONDS_PER_MINUTE))
    } else if seconds < 2 * SECONDS_PER_DAY {
        Some(format!("{} h", seconds / SECONDS_PER_HOUR))
    } else {
        Some(format!("{} days", seconds / SECONDS_PER_DAY))
    }
}
