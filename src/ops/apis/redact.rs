//! Redacts a credential from an API's response, in each encoding that a response may use.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use percent_encoding::{CONTROLS, utf8_percent_encode};

use crate::openapi::Login;

/// An upper bound on the bytes that an encoding takes for each character of a pattern. The longest
/// is a doubly escaped JSON character, such as `\\u002f`, which takes 7 bytes.
const MAX_ENCODING_EXPANSION: usize = 8;
/// The length of the shortest part of a credential that is redacted by itself. A shorter part
/// could be ordinary text.
const MIN_PART_BYTES: usize = 8;
/// The length of the shortest password that is redacted. A shorter one only fills the place.
const MIN_PASSWORD_BYTES: usize = 4;
/// The length from which a password is taken to be the whole secret. With a shorter one, the key
/// may be in the place of the user's name.
const LONG_PASSWORD_BYTES: usize = 16;
/// The number of bytes that base64 encodes as one group of four characters.
const BASE64_GROUP_BYTES: usize = 3;
const REPLACEMENT: &str = "[hidden]";

/// Replaces the secrets that it has been given, and long parts of them, by `[hidden]`.
#[derive(Clone, Default)]
pub struct Redactor {
    /// The texts to look for, the longest first.
    patterns: Vec<String>,
    /// The passwords that are so short that they count only as whole words.
    short_passwords: Vec<String>,
}

impl Redactor {
    /// Adds a key, and each part that an API may repeat by itself, such as the two values in
    /// `Token key=…, user=…`.
    pub fn add_key(&mut self, key: &str) {
        self.add_secret(key);
        let words = key.split([' ', ',']);
        let fields = words.clone().flat_map(|word| word.split(['=', ':', ';', '"', '\'']));
        for part in words.chain(fields).filter(|part| part.len() >= MIN_PART_BYTES) {
            self.add_secret(part);
        }
        if key.to_lowercase().starts_with("basic ") {
            self.add_login(&Login::parse(key));
        }
    }

    /// Adds a login. A user's name beside a long password stays visible, as it is often the id of an
    /// account, which other calls need.
    pub fn add_login(&mut self, Login { user, password }: &Login) {
        let pair = format!("{user}:{password}");
        self.add_secret(&STANDARD_NO_PAD.encode(&pair));
        self.add_secret(&pair);
        if password.len() >= MIN_PART_BYTES {
            self.add_secret(password);
        } else if password.len() >= MIN_PASSWORD_BYTES {
            self.short_passwords.push(password.clone());
        }
        let may_be_key = user.len() >= MIN_PART_BYTES && password.len() < LONG_PASSWORD_BYTES;
        if may_be_key || password.is_empty() {
            self.add_secret(user);
        }
    }

    fn add_secret(&mut self, secret: &str) {
        self.patterns.extend(encodings(secret).into_iter().filter(|pattern| !pattern.is_empty()));
        self.patterns.sort_by(|a, b| b.len().cmp(&a.len()).then_with(|| a.cmp(b)));
        self.patterns.dedup();
    }

    pub fn redact(&self, text: &str) -> String {
        self.redact_up_to(text, text.len(), usize::MAX)
    }

    /// Returns at most `max_bytes` of the redacted start of `text`. A secret across the cut is
    /// recognised, if `text` goes on for [`Self::margin_bytes`] after `max_bytes`, or is complete.
    pub fn redact_start(&self, text: &str, max_bytes: usize) -> String {
        self.redact_up_to(text, max_bytes, max_bytes)
    }

    /// Returns the most that one secret can take, in any encoding.
    pub fn margin_bytes(&self) -> usize {
        MAX_ENCODING_EXPANSION * self.patterns.first().map_or(0, String::len)
    }

    fn redact_up_to(&self, text: &str, max_read_bytes: usize, max_result_bytes: usize) -> String {
        let mut redacted = String::new();
        let mut rest = text;
        while let Some(next_char) = rest.chars().next()
            && text.len() - rest.len() < max_read_bytes
        {
            let is_word_start = !redacted.ends_with(char::is_alphanumeric);
            let (piece, after_piece) = match self.strip_secret(rest, is_word_start) {
                Some(after_secret) => (REPLACEMENT, after_secret),
                None => rest.split_at(next_char.len_utf8()),
            };
            if redacted.len() + piece.len() > max_result_bytes {
                break;
            }
            redacted.push_str(piece);
            rest = after_piece;
        }
        redacted
    }

    /// Returns the rest of `text` if it starts with a secret.
    fn strip_secret<'a>(&self, text: &'a str, is_word_start: bool) -> Option<&'a str> {
        let after_pattern = self.patterns.iter().find_map(|pattern| strip_pattern(text, pattern));
        let passwords = self.short_passwords.iter().filter(|_| is_word_start);
        let mut after_passwords = passwords.filter_map(|password| strip_pattern(text, password));
        after_pattern.or(after_passwords.find(|rest| !rest.starts_with(char::is_alphanumeric)))
    }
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
        rest = strip_escaped_char(rest, expected).or_else(|| strip_plain_char(rest, expected))?;
    }
    Some(rest)
}

/// Returns the rest of `text` if it starts with an escape sequence for `expected`.
fn strip_escaped_char(text: &str, expected: char) -> Option<&str> {
    if !text.starts_with(['\\', '%', '&', '+']) {
        return None;
    }
    if !expected.is_ascii() {
        let utf8_escapes = utf8_percent_encode(&expected.to_string(), CONTROLS).to_string();
        if let Some(rest) = strip_prefix_ignoring_case(text, &utf8_escapes) {
            return Some(rest);
        }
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

/// Returns the rest of `text` if it starts with `expected`, in either case if that is ASCII.
fn strip_plain_char(text: &str, expected: char) -> Option<&str> {
    text.strip_prefix(|first: char| first.eq_ignore_ascii_case(&expected))
}

fn strip_prefix_ignoring_case<'a>(text: &'a str, prefix: &str) -> Option<&'a str> {
    let (start, rest) = text.split_at_checked(prefix.len())?;
    start.eq_ignore_ascii_case(prefix).then_some(rest)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn redact_credential(text: &str, key: &str) -> String {
        let mut redactor = Redactor::default();
        redactor.add_key(key);
        redactor.redact(text)
    }

    #[test]
    fn a_users_name_is_hidden_only_if_it_may_be_the_key() {
        for (login, expected) in [
            ("ACCOUNT_ID:a-long-password-or-token", "ACCOUNT_ID [hidden] x"),
            ("ana:long", "ACCOUNT_ID a-[hidden]-password-or-token x"),
            ("ana:word", "ACCOUNT_ID a-long-password-or-token x"),
            ("ACCOUNT_ID:x", "[hidden] a-long-password-or-token x"),
        ] {
            let mut redactor = Redactor::default();
            redactor.add_login(&Login::parse(login));
            assert_eq!(redactor.redact("ACCOUNT_ID a-long-password-or-token x"), expected);
        }
    }

    #[test]
    fn each_part_of_a_credential_is_redacted() {
        let credential = "Token key=FIRST_PART, user=SECOND_PART";
        assert_eq!(
            redact_credential(&format!("{credential}; no FIRST_PART"), credential),
            "[hidden]; no [hidden]"
        );

        let basic_credential = format!("Basic {}", STANDARD_NO_PAD.encode("sk_live_123:"));
        assert_eq!(redact_credential("no sk_live_123", &basic_credential), "no [hidden]");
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
