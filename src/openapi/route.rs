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

/// Returns whether a server could take `path`, which was made from `own_template`, for
/// `other_template`. It assumes a lenient server, which decodes first and ignores letter case.
pub fn is_captured_by(path: &str, own_template: &str, other_template: &str) -> bool {
    let decoded = percent_decode_str(path).decode_utf8_lossy().to_lowercase();
    let segments = decoded.split(['/', '\\']).map(routed_part);
    let segments: Vec<_> = segments.filter(|segment| !segment.is_empty()).collect();
    let Some(other) = match_template(other_template, &segments) else { return false };
    if let Some(own) = match_template(own_template, &segments) {
        // Routers go from left to right, and prefer fixed text to a placeholder.
        return other > own;
    }
    // An input is empty, or has a slash. The latter is harmless unless it meets more fixed text.
    let own_patterns: Vec<_> = patterns(own_template).collect();
    let own_length: usize = own_patterns.iter().map(|pattern| fixed_length(pattern)).sum();
    segments.len() < own_patterns.len() || other.iter().sum::<usize>() > own_length
}

fn patterns(template: &str) -> impl Iterator<Item = &str> {
    template.split('/').filter(|pattern| !pattern.is_empty())
}

/// Returns the length of each segment's fixed text, or `None` if `template` does not match.
fn match_template(template: &str, segments: &[&str]) -> Option<Vec<usize>> {
    let is_match = patterns(template).count() == segments.len()
        && patterns(template)
            .zip(segments)
            .all(|(pattern, segment)| matches_segment(&pattern.to_lowercase(), segment));
    is_match.then(|| patterns(template).map(fixed_length).collect())
}

/// Returns the text around the placeholders of a segment such as `{name}.json`.
fn fixed_pieces(pattern: &str) -> impl Iterator<Item = &str> {
    pattern.split(['{', '}']).step_by(2)
}

fn fixed_length(pattern: &str) -> usize {
    fixed_pieces(pattern).map(str::len).sum()
}

fn matches_segment(pattern: &str, segment: &str) -> bool {
    let pieces: Vec<_> = fixed_pieces(pattern).collect();
    let [first, middle @ .., last] = pieces.as_slice() else { return pattern == segment };
    let inner = segment.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    let find_next = |rest, piece: &&str| Some(str::split_once(rest, piece)?.1);
    inner.is_some_and(|inner| middle.iter().try_fold(inner, find_next).is_some())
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
            ("/users/settings", "/{org}/settings", "/users/{id}", true),
            ("/projects/a%2Fb", "/projects/{id}", "/projects/{id}/{kind}", false),
            ("/users/exporter", "/users/{id}", "/users/export", false),
            ("/users/7", "/users/{id}", "/users/{name}", false),
            ("/users/7/keys", "/users/{id}/keys", "/users/{id}/{field}", false),
            ("/files/a%2Fb", "/files/{path}", "/files/{id}/versions", false),
        ] {
            assert_eq!(is_captured_by(path, own, other), is_captured, "{path} as {other}");
        }
    }
}
