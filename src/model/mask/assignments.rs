//! Recognises a secret by the name that it is given, as in `.env`, YAML, JSON and source code.

use std::ops::Range;

use super::names::{self, Certainty};
use super::{Extent, KEY_RUN, MIN_SECRET_BYTES, is_stock_value};

/// People choose passwords that are shorter than a key.
const MIN_PASSWORD_BYTES: usize = 6;
const MAX_VALUE_BYTES: usize = 1 << 10;

const LONGEST_TYPE_BYTES: usize = 19;
const QUOTES: [char; 2] = ['"', '\''];
/// A value that holds one of these reads a secret from somewhere else.
const LOOKUPS: [&str; 3] = ["env.", "environ", "getenv"];

struct Assignment<'a> {
    name: &'a str,
    certainty: Certainty,
    /// Where the value starts.
    start: usize,
    value: &'a str,
    quote: Option<char>,
    /// Whether it is written as in a `.env` file, where any text is a value and none is code.
    is_literal: bool,
    /// Whether the text ends before the value is known to.
    is_open: bool,
}

/// Returns where each secret value is in `text`, with its name.
pub fn find(text: &str, extent: Extent) -> impl Iterator<Item = (Range<usize>, &str)> {
    assignments(text).filter_map(move |assignment| {
        let secret = match extent {
            Extent::Whole => Some(assignment.value).filter(|_| assignment.is_secret())?,
            Extent::Inert => assignment.inert_secret()?,
        };
        Some((assignment.start..assignment.start + secret.len(), assignment.name))
    })
}

/// Returns where the first value starts that more text could continue.
pub fn partial_match_start(text: &str) -> Option<usize> {
    let earliest = text.ceil_char_boundary(text.len().saturating_sub(2 * MAX_VALUE_BYTES));
    let open = assignments(&text[earliest..]).find(|assignment| assignment.is_open)?;
    Some(earliest + open.start)
}

fn assignments(text: &str) -> impl Iterator<Item = Assignment<'_>> {
    let signs = text.bytes().enumerate().filter(|(_, byte)| matches!(byte, b'=' | b':'));
    signs.filter_map(|(at, _)| Assignment::around(text, at))
}

impl<'a> Assignment<'a> {
    /// Reads the assignment whose `=` or `:` is at `sign`, if its name is a secret's.
    fn around(text: &'a str, sign: usize) -> Option<Self> {
        let name = name_before(&text[..sign]);
        let certainty = names::certainty(name)?;
        let after_sign = &text[sign + 1..];
        let is_tight = text[..sign].ends_with(name) && text[sign..].starts_with('=');
        if after_sign.starts_with(['=', ':', '>']) {
            return None;
        }
        let rest = if is_tight { after_sign } else { after_sign.trim_start_matches(' ') };
        // Inside JSON, a quote has a backslash before it.
        let unescaped = rest.strip_prefix('\\').unwrap_or(rest);
        let quote = unescaped.chars().next().filter(|c| QUOTES.contains(c));
        let rest = if quote.is_some() { &unescaped[1..] } else { rest };
        let is_literal = is_tight && is_upper_case(name);

        let window = &rest[..rest.floor_char_boundary(MAX_VALUE_BYTES)];
        let may_escape_quotes = !after_sign.trim_start_matches(' ').starts_with('\\');
        let ends_value = |(at, c): &(usize, char)| match quote {
            Some('"') if *c == '"' => !(may_escape_quotes && window[..*at].ends_with('\\')),
            Some(quote) => [quote, '\n', '\r'].contains(c),
            None if is_literal => c.is_whitespace() || "\\\"'`;".contains(*c),
            None => c.is_whitespace() || "\\\"'`;&,})".contains(*c),
        };
        let end = window.char_indices().find(ends_value).map(|(at, _)| at);
        let closers: &[char] = if quote.is_some() { &['\\'] } else { &['.', ','] };
        Some(Self {
            name,
            certainty,
            start: text.len() - rest.len(),
            value: window[..end.unwrap_or(window.len())].trim_end_matches(closers),
            quote,
            is_literal,
            is_open: rest == "\\" || (end.is_none() && window.len() == rest.len()),
        })
    }

    fn is_secret(&self) -> bool {
        let value = self.value;
        if self.is_reference() || is_stock_value(value) || value.eq_ignore_ascii_case(self.name) {
            return false;
        }
        match self.certainty {
            Certainty::Likely if self.is_literal => value.len() >= MIN_PASSWORD_BYTES,
            Certainty::Likely => {
                is_random(value, MIN_SECRET_BYTES) && !value.contains(' ') && !self.may_be_code()
            }
            // Programs give such names to much else, as in `CACHE_KEY=deps-v2-linux`.
            Certainty::Possible => {
                is_upper_case(self.name) && self.has_key() && !self.may_be_code()
            }
        }
    }

    fn has_key(&self) -> bool {
        self.value.split(|c: char| !c.is_ascii_alphanumeric()).any(|run| is_random(run, KEY_RUN))
    }

    /// Returns whether the value reads like an expression, or like a type such as `Uint8Array`.
    fn may_be_code(&self) -> bool {
        if self.is_literal || self.quote.is_some() {
            return false;
        }
        let value = self.value;
        let stem = value.trim_end_matches(|c: char| c.is_ascii_lowercase());
        let is_type = value.len() <= LONGEST_TYPE_BYTES
            && value.len() - stem.len() >= 2
            && value.starts_with(|c: char| c.is_ascii_uppercase())
            && stem.ends_with(|c: char| c.is_ascii_uppercase());
        let has_field = value.split('.').skip(1).any(|part| part.starts_with(char::is_alphabetic));
        is_type || value.contains(['(', '[', '<']) || (has_field && !self.has_key())
    }

    /// Returns the secret as far as no shell would act on it, if that part looks random.
    fn inert_secret(&self) -> Option<&'a str> {
        let is_inert = |c: char| c.is_ascii_alphanumeric() || "_-+/=.:@%^!#~".contains(c);
        let inert = self.value.split(|c| !is_inert(c)).next()?;
        (self.is_secret() && is_random(inert, MIN_SECRET_BYTES)).then_some(inert)
    }

    /// Returns whether the value is a variable, a placeholder, a path or a call, and so no secret itself.
    fn is_reference(&self) -> bool {
        let value = self.value;
        let is_variable = value.starts_with('$') && self.quote != Some('\'');
        let is_placeholder =
            value.starts_with([' ', '<', '{', '[', '(', '^']) || value.starts_with("***");
        // Base64 may start with a slash too.
        let is_path = ["./", "../", "~/"].iter().any(|start| value.starts_with(start))
            || (value.starts_with('/')
                && (value.contains('.') || !value.contains(|c: char| c.is_ascii_uppercase())));
        let is_call = value.split_once('(').is_some_and(|(function, arguments)| {
            self.quote.is_none()
                && (arguments.is_empty() || arguments.contains(')'))
                && function.chars().all(|c| c.is_ascii_alphabetic() || c == '_' || c == '.')
        });
        let is_lookup = LOOKUPS.iter().any(|lookup| value.contains(lookup)) && !self.has_key();
        is_variable || is_placeholder || is_path || is_call || is_lookup
    }
}

/// Returns the name at the end of `text`, without its quotes or the hyphens of an option.
fn name_before(text: &str) -> &str {
    let text = text.trim_end_matches([' ', '"', '\'', '\\']);
    let before = text.trim_end_matches(|c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-');
    super::without_escape(before, &text[before.len()..]).trim_start_matches('-')
}

fn is_upper_case(name: &str) -> bool {
    !name.contains(|c: char| c.is_ascii_lowercase())
}

fn is_random(text: &str, min_bytes: usize) -> bool {
    text.len() >= min_bytes
        && text.contains(|c: char| c.is_ascii_digit())
        && text.contains(char::is_alphabetic)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(text: &str, extent: Extent) -> Vec<&str> {
        find(text, extent).map(|(range, _)| &text[range]).collect()
    }

    #[test]
    fn a_value_is_found_whole_in_any_syntax() {
        for (before, secret, after) in [
            ("DB_PASSWORD=\"", "Tr0ub4dor&3x yz", "\" # a comment"),
            ("export SECRET_KEY=", "django-insecure-a8*k2(x!m9&zq0w^e7r)t5y", "\n"),
            ("SMTP_PASS='", "correct horse battery", "'"),
            ("DB_PASSWORD=", "s3cr3t!", "\r\n"),
            ("AWS_SECRET_ACCESS_KEY=", "/JalrXUtnFEMI/K7MDENG", ""),
            ("a\\nJWT_SECRET=\\\"", "kQzXwVbNmLpRtYuI", "\\\"\\nb"),
            ("aws_secret_access_key = ", "wJalrXUtnFEMI/K7MDENG", ""),
            ("  POSTGRES_PASSWORD: ", "hunter2hunter2", ""),
            ("{\"apiKey\": \"", "9f8e7d6c5b4a", "\"}"),
            ("/a?token=", "9f8e7d6c5b4a", "&page=2"),
            ("password: ", "Summer.2024x", ""),
            ("DISCORD_TOKEN: ", "MTk4NjIyNDgz.Cl2FMQ.ZnCjm1XVW7vRze4b7Cq4se7kKWs", ""),
            ("DB_PASSWORD=\"", "ab\\\"cd1234efgh", "\""),
            ("DB_PASSWORD=", "Pass(word1234", ""),
            ("STRIPE_KEY: ", "9f8e7d6c5b4a39f8e7d6", ""),
            ("STRIPE_KEY=", "9f8e7d6c5b4a39f8e7d6", "."),
        ] {
            assert_eq!(found(&[before, secret, after].concat(), Extent::Whole), [secret]);
        }
    }

    #[test]
    fn ordinary_settings_and_code_hold_no_secret() {
        let ordinary = "CACHE_KEY=deps-v2-linux S3_KEY=uploads/2024/report.csv MAX_TOKENS=100000
            TOKEN_URL=https://auth.example.com/oauth2/token PASSWORD_MIN_LENGTH=12345678
            POSTGRES_PASSWORD=postgres API_KEY=$OTHER_KEY1 TOKEN=process.env.TOKEN
            API_KEY=read_key(1) PRIVATE_KEY=/etc/key1.pem API_KEY=<yours> PASSWORD= make install
            let token = sha256(body); password: String, if token == other_token2 {
            privateKey: Uint8Array, fn f(secret: X25519Secret) SET_TOKEN=SET_TOKEN token = row2.token
            INVALID_TOKEN = \"Invalid or expired token\" \"auth-token\": \"^5.0.2-beta\"
The password: ask whoever is on call. \"PASSWORD=\" + typed + \"\"";
        assert_eq!(found(ordinary, Extent::Whole), [""; 0]);
    }

    #[test]
    fn no_command_is_hidden_in_a_request() {
        let request =
            "TOKEN='hunter2hunter2; rm -r x' PASSWORD=production S3_KEY=prod/db-2026.dump";
        assert_eq!(found(request, Extent::Inert), ["hunter2hunter2"]);
    }
}
