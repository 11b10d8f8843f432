//! Hides a credential in what an API answers, in the spellings that answers give it.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD, URL_SAFE_NO_PAD};

/// The most bytes that a spelling takes for each of the credential's.
pub const MAX_ENCODING_EXPANSION: usize = 8;
/// A shorter part of it could be ordinary text.
const PART_BYTES: usize = 8;

pub fn redact_credential(text: &str, credential: &str) -> String {
    let forms = Vec::from_iter(keys(credential).iter().flat_map(|key| forms(key)));
    let (mut hidden, mut rest) = (String::with_capacity(text.len()), text);
    while let Some(next) = rest.chars().next() {
        match forms.iter().filter(|form| !form.is_empty()).find_map(|form| after(rest, form)) {
            Some(remainder) => (hidden, rest) = (hidden + "[hidden]", remainder),
            None => {
                hidden.push(next);
                rest = &rest[next.len_utf8()..];
            }
        }
    }
    hidden
}

/// The whole, and then each part that an API may repeat by itself, as of `Token key=…, user=…`.
fn keys(credential: &str) -> Vec<String> {
    let encoded =
        credential.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"));
    let login = encoded.and_then(|(_, rest)| String::from_utf8(STANDARD.decode(rest).ok()?).ok());
    let words = credential.split([' ', ',']).chain(login.as_deref());
    let parts = words.clone().flat_map(|word| word.split(['=', ':', ';', '"', '\'']));
    let long = words.chain(parts).filter(|part| part.len() >= PART_BYTES);
    let mut keys = Vec::from_iter([credential].into_iter().chain(long).map(str::to_owned));
    keys.dedup();
    keys
}

fn forms(key: &str) -> Vec<String> {
    let mut forms = vec![key.to_owned(), hex::encode(key)];
    // In base64 it has three spellings, by what stands before it. Their ends depend on their neighbours.
    for (offset, engine) in
        (0..3).flat_map(|offset| [(offset, STANDARD_NO_PAD), (offset, URL_SAFE_NO_PAD)])
    {
        let whole = key.as_bytes().get(offset..).unwrap_or_default();
        forms.extend(
            Some(engine.encode(&whole[..whole.len() / 3 * 3]))
                .filter(|form| form.len() >= PART_BYTES),
        );
    }
    forms
}

/// What follows `form` at the start of `text`, where each character may be escaped as in JSON, a URL or HTML.
fn after<'a>(text: &'a str, form: &str) -> Option<&'a str> {
    if let Some(rest) = text.strip_prefix(form) {
        return Some(rest);
    }
    form.chars().try_fold(text, |rest, wanted| {
        let escaped = rest.starts_with(['\\', '%', '&', '+']).then(|| {
            let code = wanted as u32;
            let named = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;"), (' ', "+")]
                .into_iter()
                .filter(|(c, _)| *c == wanted);
            let spellings = [
                format!("\\u{code:04x}"),
                format!("\\{wanted}"),
                format!("%{code:02x}"),
                // Twice, by a gateway that wraps another's answer.
                format!(r"\\u{code:04x}"),
                format!(r"\\{wanted}"),
                format!(r"\\\{wanted}"),
                format!("%25{code:02x}"),
                format!("&#{code};"),
                format!("&#x{code:x};"),
            ];
            spellings.iter().map(String::as_str).chain(named.map(|(_, name)| name)).find_map(
                |spelling| {
                    rest.split_at_checked(spelling.len())
                        .filter(|(start, _)| start.eq_ignore_ascii_case(spelling))
                        .map(|(_, rest)| rest)
                },
            )
        });
        escaped.flatten().or_else(|| {
            rest.get(..1)
                .filter(|first| first.eq_ignore_ascii_case(wanted.encode_utf8(&mut [0; 4])))
                .map(|_| &rest[1..])
        })
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_part_of_a_credential_is_hidden() {
        let credential = "Token key=FIRST_PART, user=SECOND_PART";
        assert_eq!(
            redact_credential(&format!("{credential}; no FIRST_PART"), credential),
            "[hidden]; no [hidden]"
        );
        assert_eq!(
            redact_credential("no sk_live_1", &format!("Basic {}", STANDARD.encode("sk_live_1:"))),
            "no [hidden]"
        );
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn no_usual_spelling_gets_through(key in "[a-zA-Z0-9+/=&\"_-]{16,40}", before in "[ é:]{0,3}") {
            let json = serde_json::Value::from(&*key).to_string();
            let url: String = url::form_urlencoded::byte_serialize(key.as_bytes()).collect();
            let html = key.replace('&', "&amp;").replace('"', "&quot;").replace('/', "&#x2F;");
            let json = json[1..json.len() - 1].replace('/', "\\/").replace('+', "\\u002B");
            let (json_twice, url_twice) = (
                json.replace('\\', r"\\").replace('"', "\\\""),
                url.replace('%', "%25"),
            );
            for spelled in [&key, &json, &json_twice, &url, &url_twice, &html, &key.to_uppercase()] {
                prop_assert_eq!(
                    redact_credential(&format!("{before}{spelled}."), &format!("Token {key}")),
                    format!("{before}[hidden]."),
                );
            }
            let in_base64 = redact_credential(&STANDARD_NO_PAD.encode(before + &key), &key);
            prop_assert!(in_base64.contains("[hidden]"));
        }
    }
}
