//! Redacts a credential from an API's response, in each encoding that a response may use.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD, URL_SAFE_NO_PAD};

/// An upper bound on the bytes that an encoding takes for each byte of the credential. Callers use
/// it to allow for a credential that straddles the point at which they cut a response. The longest
/// encoding is a doubly escaped JSON character, such as `\\u002f`, which takes 7 bytes.
pub const MAX_ENCODING_EXPANSION: usize = 8;
/// The length of the shortest part of a credential that is redacted by itself. A shorter part
/// could be ordinary text.
const MIN_PART_BYTES: usize = 8;
/// The number of bytes that base64 encodes as one group of four characters.
const BASE64_GROUP_BYTES: usize = 3;

/// Returns `text` with each occurrence of `credential`, or of a long part of it, replaced by
/// `[hidden]`.
pub fn redact_credential(text: &str, credential: &str) -> String {
    let patterns: Vec<String> = secret_parts(credential)
        .iter()
        .flat_map(|secret| encodings(secret))
        .filter(|pattern| !pattern.is_empty())
        .collect();

    let mut redacted = String::with_capacity(text.len());
    let mut rest = text;
    while let Some(next_char) = rest.chars().next() {
        match patterns.iter().find_map(|pattern| strip_pattern(rest, pattern)) {
            Some(after_match) => {
                redacted.push_str("[hidden]");
                rest = after_match;
            }
            None => {
                redacted.push(next_char);
                rest = &rest[next_char.len_utf8()..];
            }
        }
    }
    redacted
}

/// Returns the whole credential, followed by each part that an API may repeat by itself, such as
/// the two values in `Token key=…, user=…`.
fn secret_parts(credential: &str) -> Vec<String> {
    let basic_login = decode_basic_auth(credential);
    let mut words: Vec<&str> = credential.split([' ', ',']).collect();
    if let Some(login) = &basic_login {
        words.push(login);
    }
    let fields = words.iter().flat_map(|word| word.split(['=', ':', ';', '"', '\'']));

    let mut secrets = vec![credential.to_owned()];
    for part in words.iter().copied().chain(fields) {
        if part.len() >= MIN_PART_BYTES {
            secrets.push(part.to_owned());
        }
    }
    secrets.dedup();
    secrets
}

/// Returns the `user:password` text inside an HTTP Basic credential.
fn decode_basic_auth(credential: &str) -> Option<String> {
    let (scheme, encoded) = credential.split_once(' ')?;
    if !scheme.eq_ignore_ascii_case("basic") {
        return None;
    }
    let decoded = STANDARD.decode(encoded).ok()?;
    String::from_utf8(decoded).ok()
}

/// Returns `secret` as plain text, in hex and in base64.
fn encodings(secret: &str) -> Vec<String> {
    let mut encodings = vec![secret.to_owned(), hex::encode(secret)];
    // Inside longer base64 text, the secret can be aligned in three ways, depending on how many
    // bytes precede it. A partial group at either end also encodes neighbouring bytes, so only the
    // whole groups can be searched for.
    for offset in 0..BASE64_GROUP_BYTES {
        let aligned = secret.as_bytes().get(offset..).unwrap_or_default();
        let whole_groups = &aligned[..aligned.len() - aligned.len() % BASE64_GROUP_BYTES];
        for engine in [STANDARD_NO_PAD, URL_SAFE_NO_PAD] {
            let encoded = engine.encode(whole_groups);
            if encoded.len() >= MIN_PART_BYTES {
                encodings.push(encoded);
            }
        }
    }
    encodings
}

/// Returns the rest of `text` if it starts with `pattern`. ASCII case is ignored, and each
/// character may be escaped as in JSON, a URL or HTML.
fn strip_pattern<'a>(text: &'a str, pattern: &str) -> Option<&'a str> {
    if let Some(rest) = text.strip_prefix(pattern) {
        return Some(rest);
    }
    let mut rest = text;
    for expected in pattern.chars() {
        rest = strip_escaped_char(rest, expected).or_else(|| strip_ascii_char(rest, expected))?;
    }
    Some(rest)
}

/// Returns the rest of `text` if it starts with an escape sequence for `expected`.
fn strip_escaped_char(text: &str, expected: char) -> Option<&str> {
    if !text.starts_with(['\\', '%', '&', '+']) {
        return None;
    }
    let code = expected as u32;
    let escapes = [
        format!("\\u{code:04x}"),
        format!("\\{expected}"),
        format!("%{code:02x}"),
        // A gateway that wraps another server's response escapes the character twice.
        format!(r"\\u{code:04x}"),
        format!(r"\\{expected}"),
        format!(r"\\\{expected}"),
        format!("%25{code:02x}"),
        // HTML can refer to any character by its number.
        format!("&#{code};"),
        format!("&#x{code:x};"),
    ];
    for escape in &escapes {
        if let Some(rest) = strip_prefix_ignoring_case(text, escape) {
            return Some(rest);
        }
    }

    let special_escape = match expected {
        '&' => "&amp;",
        '<' => "&lt;",
        '>' => "&gt;",
        '"' => "&quot;",
        ' ' => "+",
        _ => return None,
    };
    strip_prefix_ignoring_case(text, special_escape)
}

/// Returns the rest of `text` if `expected` is ASCII and `text` starts with it, in either case.
fn strip_ascii_char(text: &str, expected: char) -> Option<&str> {
    text.strip_prefix(|first: char| first.is_ascii() && first.eq_ignore_ascii_case(&expected))
}

fn strip_prefix_ignoring_case<'a>(text: &'a str, prefix: &str) -> Option<&'a str> {
    let (start, rest) = text.split_at_checked(prefix.len())?;
    start.eq_ignore_ascii_case(prefix).then_some(rest)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_part_of_a_credential_is_redacted() {
        let credential = "Token key=FIRST_PART, user=SECOND_PART";
        assert_eq!(
            redact_credential(&format!("{credential}; no FIRST_PART"), credential),
            "[hidden]; no [hidden]"
        );

        let basic_credential = format!("Basic {}", STANDARD.encode("sk_live_1:"));
        assert_eq!(redact_credential("no sk_live_1", &basic_credential), "no [hidden]");
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn every_common_encoding_is_redacted(
            key in "[a-zA-Z0-9+/=&\"_-]{16,40}",
            prefix in "[ é:]{0,3}",
        ) {
            let quoted_json = serde_json::Value::from(&*key).to_string();
            let unquoted_json = &quoted_json[1..quoted_json.len() - 1];
            let json = unquoted_json.replace('/', "\\/").replace('+', "\\u002B");
            let json_twice = json.replace('\\', r"\\").replace('"', "\\\"");
            let url: String = url::form_urlencoded::byte_serialize(key.as_bytes()).collect();
            let url_twice = url.replace('%', "%25");
            let html = key.replace('&', "&amp;").replace('"', "&quot;").replace('/', "&#x2F;");
            let uppercase = key.to_uppercase();

            for encoded in [&key, &json, &json_twice, &url, &url_twice, &html, &uppercase] {
                prop_assert_eq!(
                    redact_credential(&format!("{prefix}{encoded}."), &format!("Token {key}")),
                    format!("{prefix}[hidden]."),
                );
            }
            let base64 = STANDARD_NO_PAD.encode(prefix + &key);
            prop_assert!(redact_credential(&base64, &key).contains("[hidden]"));
        }
    }
}
