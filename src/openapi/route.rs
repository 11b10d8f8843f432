//! Checks an API's address and its operations' paths, so that no input can lead a request to another
//! operation.

use percent_encoding::percent_decode_str;
use url::Url;

use crate::error::{Error, Result};

/// Checks that an API's base URL is HTTP or HTTPS, and has no login, query, fragment or unexpanded
/// `{variable}`.
pub fn validate_base_url(url: &Url) -> Result<()> {
    let is_http = matches!(url.scheme(), "https" | "http");
    let has_login = !url.username().is_empty() || url.password().is_some();
    let has_query_or_fragment = url.query().is_some() || url.fragment().is_some();
    // The URL parser encodes an opening brace in a path as `%7B`.
    let has_variable = url.as_str().contains("%7B") || url.as_str().contains('{');
    if !is_http || has_login || has_query_or_fragment || has_variable {
        let message = "an API's address has to be http or https, with no login, query or variable";
        return Err(Error::invalid(message).hint("give `--base-url https://HOST/PATH`"));
    }
    Ok(())
}

/// Checks that an operation's path starts with a slash, and has no query, backslash, control
/// character, or `.` or `..` segment.
pub fn validate_path(path: &str) -> Result<(), String> {
    let has_forbidden_char = path.contains(['?', '\\']) || path.contains(char::is_control);
    let decoded = percent_decode_str(path).decode_utf8_lossy();
    let has_dot_segment = decoded.split('/').any(is_dot_segment);
    if !path.starts_with('/') || has_forbidden_char || has_dot_segment {
        let cause = "the path has to start with `/`, and have no `?`, backslash, \
                     control character, or `.` or `..` segment";
        return Err(cause.to_owned());
    }
    Ok(())
}

/// Returns whether a path parameter's value is blank, consists only of slashes, or has a `.` or `..`
/// segment. A server may take such a path for one that is shorter.
pub fn could_shorten_path(value: &str) -> bool {
    // Encoding the value is not enough, because a server may decode a slash before it routes.
    let decoded = percent_decode_str(value).decode_utf8_lossy();
    let segments = || decoded.split(['/', '\\']);
    segments().all(|segment| routed_part(segment).is_empty()) || segments().any(is_dot_segment)
}

fn is_dot_segment(segment: &str) -> bool {
    matches!(routed_part(segment), "." | "..")
}

/// Returns a path segment without its spaces at either end, and without anything after a semicolon,
/// because some servers drop those.
fn routed_part(segment: &str) -> &str {
    segment.split(';').next().unwrap_or_default().trim()
}

/// Returns the name in each `{name}` placeholder of `path`.
pub fn placeholders(path: &str) -> impl Iterator<Item = &str> {
    path.split('{').skip(1).filter_map(|after_brace| {
        let (name, _) = after_brace.split_once('}')?;
        Some(name)
    })
}

/// Returns the start that a path with placeholders shares with every path that an input could turn
/// it into, or `None` if it has no placeholder.
pub fn fixed_prefix(template: &str) -> Option<&str> {
    let (prefix, _) = template.split_once('{')?;
    Some(prefix.trim_end_matches('/'))
}

/// Returns whether a server could take `path`, which was made from `own_template`, for
/// `other_template`. It assumes a lenient server, which decodes first and ignores letter case.
pub fn is_captured_by(path: &str, own_template: &str, other_template: &str) -> bool {
    let decoded = percent_decode_str(path).decode_utf8_lossy().to_lowercase();
    let segments = decoded.split(['/', '\\']).map(routed_part);
    let segments: Vec<_> = segments.filter(|segment| !segment.is_empty()).collect();
    let Some(other_specificity) = match_template(other_template, &segments) else { return false };
    // If both match, a server takes the one with more fixed text.
    match_template(own_template, &segments).is_none_or(|own| other_specificity > own)
}

/// Returns the length of the template's fixed text, or `None` if it does not match `segments`.
fn match_template(template: &str, segments: &[&str]) -> Option<usize> {
    let template = template.to_lowercase();
    let patterns: Vec<_> = template.split('/').filter(|pattern| !pattern.is_empty()).collect();
    if patterns.len() != segments.len() {
        return None;
    }
    patterns.iter().zip(segments).map(|(pattern, segment)| match_segment(pattern, segment)).sum()
}

/// Does the same as [`match_template`] for one segment, such as `{name}.json`.
fn match_segment(pattern: &str, segment: &str) -> Option<usize> {
    let mut pieces = pattern.split('{');
    let start = pieces.next()?;
    let mut rest = segment.strip_prefix(start)?;
    let mut fixed_length = start.len();
    let mut pieces = pieces.peekable();
    while let Some(piece) = pieces.next() {
        let (_name, fixed_text) = piece.split_once('}')?;
        fixed_length += fixed_text.len();
        if pieces.peek().is_none() {
            return rest.ends_with(fixed_text).then_some(fixed_length);
        }
        rest = rest.split_once(fixed_text)?.1;
    }
    rest.is_empty().then_some(fixed_length)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_captured_by_a_template_that_fits_it_more_closely() {
        for (path, own, other, is_captured) in [
            ("/users/export", "/users/{id}", "/users/export", true),
            ("/users/EXPORT%3Bx", "/users/{id}", "/users/export/", true),
            ("/users/7%2Fkeys", "/users/{id}", "/users/{user}/keys", true),
            ("/users/7%3Aban", "/users/{id}", "/users/{id}:ban", true),
            ("/users/", "/users/{id}", "/users", true),
            ("/users/all.json", "/users/{id}.json", "/users/all.json", true),
            ("/users/exporter", "/users/{id}", "/users/export", false),
            ("/users/7", "/users/{id}", "/users/{name}", false),
            ("/users/7/keys", "/users/{id}/keys", "/users/{id}/{field}", false),
            ("/files/a%2Fb", "/files/{path}", "/files/{id}/versions", false),
        ] {
            assert_eq!(is_captured_by(path, own, other), is_captured, "{path} as {other}");
        }
    }
}
