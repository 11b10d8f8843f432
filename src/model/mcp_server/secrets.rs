//! Recognizes a secret that is written out in a server's definition.
//!
//! This is stricter than masking, which has to leave ordinary text readable.

use super::template;
use crate::model::mask::{self, Secrets};

/// The values that say something other than a secret, even in a variable that is named like one.
const SWITCH_VALUES: [&str; 8] = ["", "0", "1", "false", "no", "none", "true", "yes"];
/// The number of letters and digits in a row from which a text is taken for a key.
const MIN_KEY_CHARS: usize = 24;

/// Returns whether `value`, which is that of a variable, a header or an option, spells out a secret.
pub fn holds_secret(name: &str, value: &str, secrets: &Secrets) -> bool {
    // The defaults stay, as they are written in the definition too.
    let written = template::fill(value, |found| found.default.unwrap_or_default());
    let url_password = mask::extract_secret("", &written).unwrap_or_default();
    let has_url_password = !url_password.is_empty() && !mask::is_placeholder_value(url_password);
    if has_url_password || secrets.masked(&written) != written {
        return true;
    }

    let is_named_like_secret = mask::is_secret_name(name)
        || ["authorization", "cookie"].iter().any(|known| name.eq_ignore_ascii_case(known));
    let is_from_variable =
        template::references(value).any(|found| found.default.is_none_or(str::is_empty));
    is_named_like_secret && !is_from_variable && !is_setting(&name.to_lowercase(), &written)
}

/// Returns whether `text` has a long run of letters and digits, as a key of any format does.
pub fn looks_like_key(text: &str) -> bool {
    text.split(|c: char| !c.is_ascii_alphanumeric()).any(|run| {
        run.len() >= MIN_KEY_CHARS
            && run.contains(|c: char| c.is_ascii_digit())
            && run.contains(|c: char| c.is_ascii_alphabetic())
    })
}

/// Returns whether `value` is a switch, a number of tokens or a path. `name` is in lower case.
fn is_setting(name: &str, value: &str) -> bool {
    let is_switch = SWITCH_VALUES.iter().any(|known| value.eq_ignore_ascii_case(known));
    let is_count = name.contains("tokens") && value.parse::<u32>().is_ok();
    // A key in Base64 may start with a slash too, but it has no dot.
    let is_path = ["/", "./", "~/"].iter().any(|start| value.starts_with(start))
        && (value.contains('.') || ["file", "path", "dir"].iter().any(|end| name.ends_with(end)));
    is_switch || is_count || is_path
}
