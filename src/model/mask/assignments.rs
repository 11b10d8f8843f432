//! Recognizes a secret by the name that it is assigned to, as in `.env` files, YAML, JSON and
//! source code.

use std::ops::Range;

use super::names::{self, Certainty};
use super::{MIN_KEY_RUN_BYTES, MIN_SECRET_BYTES, MaskExtent, is_placeholder_value};

/// The minimum length of a password in a `.env` style assignment. It is lower than the minimum for
/// other secrets, because people choose passwords that are shorter than generated keys.
const MIN_PASSWORD_BYTES: usize = 6;
/// The maximum length of a value. The search for the value's end stops there.
const MAX_VALUE_BYTES: usize = 1 << 10;

/// The maximum length of a value that can be treated as a type name rather than as a secret.
const MAX_TYPE_NAME_BYTES: usize = 19;
const QUOTES: [char; 2] = ['"', '\''];
/// Text that marks a value as code that reads a secret from the environment, as in
/// `process.env.TOKEN`.
const ENV_LOOKUP_MARKERS: [&str; 3] = ["env.", "environ", "getenv"];

/// A `name=value` or `name: value` pair whose name suggests a secret.
struct Assignment<'a> {
    name: &'a str,
    /// How strongly the name suggests a secret.
    certainty: Certainty,
    /// The offset in the text at which the value starts.
    value_start: usize,
    /// The value, without its quotes.
    value: &'a str,
    /// The quote character that opens the value, if it is quoted.
    quote: Option<char>,
    /// Whether the pair is written as `UPPER_CASE=value`, as in a `.env` file. In that style, any
    /// text can be a value and the value is not source code.
    is_dotenv_style: bool,
    /// Whether the text ends before the value does, so that more text could continue the value.
    is_unterminated: bool,
}

/// Returns the range of each secret value in `text`, together with the name it is assigned to.
pub fn find(text: &str, extent: MaskExtent) -> impl Iterator<Item = (Range<usize>, &str)> {
    parse_assignments(text).filter_map(move |assignment| {
        let secret = match extent {
            MaskExtent::Whole if assignment.is_secret() => assignment.value,
            MaskExtent::Whole => return None,
            MaskExtent::ShellSafePrefix => assignment.shell_safe_secret()?,
        };
        let start = assignment.value_start;
        Some((start..start + secret.len(), assignment.name))
    })
}

/// Returns the start of the first value that is cut off by the end of `text`, if there is one.
pub fn partial_match_start(text: &str) -> Option<usize> {
    // An unterminated value is near the end. The doubled length leaves room for its name.
    let tail_start = text.ceil_char_boundary(text.len().saturating_sub(2 * MAX_VALUE_BYTES));
    let unterminated =
        parse_assignments(&text[tail_start..]).find(|assignment| assignment.is_unterminated)?;
    Some(tail_start + unterminated.value_start)
}

/// Returns every assignment in `text` whose name suggests a secret, whatever its value is.
fn parse_assignments(text: &str) -> impl Iterator<Item = Assignment<'_>> {
    let operator_offsets = memchr::memchr2_iter(b'=', b':', text.as_bytes());
    operator_offsets.filter_map(|offset| Assignment::parse(text, offset))
}

impl<'a> Assignment<'a> {
    /// Parses the assignment whose `=` or `:` is at `operator_offset`. Returns `None` if there is
    /// no assignment there, or if its name does not suggest a secret.
    fn parse(text: &'a str, operator_offset: usize) -> Option<Self> {
        let before_operator = &text[..operator_offset];
        let name = trailing_name(before_operator);
        let certainty = names::certainty(name)?;

        let after_operator = &text[operator_offset + 1..];
        // Operators such as `==`, `::` and `=>` are not assignments.
        if after_operator.starts_with(['=', ':', '>']) {
            return None;
        }
        // In the shell's `NAME=value` form, a space after the `=` means that the value is empty.
        let is_shell_style =
            before_operator.ends_with(name) && text[operator_offset..].starts_with('=');
        let is_dotenv_style = is_shell_style && has_no_lowercase(name);
        let after_spaces = after_operator.trim_start_matches(' ');
        let (quote, rest) =
            split_opening_quote(if is_shell_style { after_operator } else { after_spaces });

        let window = &rest[..rest.floor_char_boundary(MAX_VALUE_BYTES)];
        let end = match quote {
            Some(quote) => {
                let is_opening_quote_escaped = after_spaces.starts_with('\\');
                find_quoted_value_end(window, quote, is_opening_quote_escaped)
            }
            None => find_unquoted_value_end(window, is_dotenv_style),
        };
        // The backslash of an escaped closing quote is not part of the value. Neither is the
        // punctuation of a sentence after an unquoted value.
        let trailing_chars: &[char] = if quote.is_some() { &['\\'] } else { &['.', ','] };
        let value = window[..end.unwrap_or(window.len())].trim_end_matches(trailing_chars);

        // A lone backslash could be the first half of an escaped opening quote.
        let may_become_quote = rest == "\\";
        let reaches_end_of_text = end.is_none() && window.len() == rest.len();
        Some(Self {
            name,
            certainty,
            value_start: text.len() - rest.len(),
            value,
            quote,
            is_dotenv_style,
            is_unterminated: may_become_quote || reaches_end_of_text,
        })
    }

    /// Returns whether the value should be masked. The less certain the name is, the more the value
    /// itself has to look like a key.
    fn is_secret(&self) -> bool {
        let value = self.value;
        if self.is_reference()
            || is_placeholder_value(value)
            || value.eq_ignore_ascii_case(self.name)
        {
            return false;
        }
        match self.certainty {
            Certainty::Likely if self.is_dotenv_style => value.len() >= MIN_PASSWORD_BYTES,
            Certainty::Likely => {
                looks_random(value, MIN_SECRET_BYTES) && !value.contains(' ') && !self.may_be_code()
            }
            // Programs also use such names for many other things, as in `CACHE_KEY=deps-v2-linux`.
            Certainty::Possible => {
                has_no_lowercase(self.name) && self.contains_key() && !self.may_be_code()
            }
        }
    }

    /// Returns whether the value has a long run of mixed letters and digits, as a key does.
    fn contains_key(&self) -> bool {
        self.value
            .split(|c: char| !c.is_ascii_alphanumeric())
            .any(|run| looks_random(run, MIN_KEY_RUN_BYTES))
    }

    /// Returns whether the value looks like an expression, or like a type such as `Uint8Array`.
    fn may_be_code(&self) -> bool {
        if self.is_dotenv_style || self.quote.is_some() {
            return false;
        }
        let value = self.value;
        let has_brackets = value.contains(['(', '[', '<']);
        let has_field_access =
            value.split('.').skip(1).any(|part| part.starts_with(char::is_alphabetic));
        // Some tokens have dots in them too, so dots count only in a value that has no key.
        looks_like_type_name(value) || has_brackets || (has_field_access && !self.contains_key())
    }

    /// Returns the secret's prefix up to the first character that a shell would interpret. Returns
    /// `None` if the value is not a secret, or if the prefix does not look random.
    fn shell_safe_secret(&self) -> Option<&'a str> {
        let is_shell_safe = |c: char| c.is_ascii_alphanumeric() || "_-+/=.:@%^!#~".contains(c);
        let prefix = self.value.split(|c| !is_shell_safe(c)).next()?;
        (self.is_secret() && looks_random(prefix, MIN_SECRET_BYTES)).then_some(prefix)
    }

    /// Returns whether the value only stands for a secret. That is the case for a variable, a
    /// placeholder, a path, a function call and a lookup in the environment.
    fn is_reference(&self) -> bool {
        let value = self.value;
        // A shell does not expand `$` inside single quotes.
        let is_variable = value.starts_with('$') && self.quote != Some('\'');
        let is_placeholder =
            value.starts_with([' ', '<', '{', '[', '(', '^']) || value.starts_with("***");
        let is_call = self.quote.is_none() && looks_like_call(value);
        let is_env_lookup =
            ENV_LOOKUP_MARKERS.iter().any(|marker| value.contains(marker)) && !self.contains_key();
        is_variable || is_placeholder || looks_like_path(value) || is_call || is_env_lookup
    }
}

/// Returns the name at the end of `text`, without its quotes or the leading hyphens of an option.
fn trailing_name(text: &str) -> &str {
    let is_name_char = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
    let text = text.trim_end_matches([' ', '"', '\'', '\\']);
    let before_name = text.trim_end_matches(is_name_char);
    let name = &text[before_name.len()..];
    super::strip_escape_letter(before_name, name).trim_start_matches('-')
}

/// Returns the quote that `text` starts with, if any, and the text that follows it.
fn split_opening_quote(text: &str) -> (Option<char>, &str) {
    // Inside a JSON string, a quote has a backslash before it.
    let unescaped = text.strip_prefix('\\').unwrap_or(text);
    match unescaped.chars().next() {
        Some(quote) if QUOTES.contains(&quote) => (Some(quote), &unescaped[1..]),
        _ => (None, text),
    }
}

/// Returns the offset of the closing quote or the line break that ends a quoted value.
///
/// An escaped double quote is normally part of the value. But if the opening quote was escaped too,
/// the whole assignment is inside a JSON string, and an escaped quote closes the value.
fn find_quoted_value_end(text: &str, quote: char, is_opening_quote_escaped: bool) -> Option<usize> {
    for (offset, c) in text.char_indices() {
        let is_quote_inside_value =
            c == '"' && !is_opening_quote_escaped && text[..offset].ends_with('\\');
        let is_closing_quote = c == quote && !is_quote_inside_value;
        if is_closing_quote || c == '\n' || c == '\r' {
            return Some(offset);
        }
    }
    None
}

/// Returns the offset of the first character that ends an unquoted value.
fn find_unquoted_value_end(text: &str, is_dotenv_style: bool) -> Option<usize> {
    // A `.env` value may contain characters that end a value in a URL or in source code.
    let terminators = if is_dotenv_style { "\\\"'`;" } else { "\\\"'`;&,})" };
    text.find(|c: char| c.is_whitespace() || terminators.contains(c))
}

fn has_no_lowercase(name: &str) -> bool {
    !name.contains(|c: char| c.is_ascii_lowercase())
}

/// Returns whether `text` is at least `min_bytes` long and has both a digit and a letter.
fn looks_random(text: &str, min_bytes: usize) -> bool {
    text.len() >= min_bytes
        && text.contains(|c: char| c.is_ascii_digit())
        && text.contains(char::is_alphabetic)
}

/// Returns whether `value` is short, starts with a capital letter, and ends with a capitalized word
/// of three or more letters, as `Uint8Array` does.
fn looks_like_type_name(value: &str) -> bool {
    let stem = value.trim_end_matches(|c: char| c.is_ascii_lowercase());
    let trailing_lowercase_count = value.len() - stem.len();
    let ends_with_word =
        trailing_lowercase_count >= 2 && stem.ends_with(|c: char| c.is_ascii_uppercase());
    value.len() <= MAX_TYPE_NAME_BYTES
        && value.starts_with(|c: char| c.is_ascii_uppercase())
        && ends_with_word
}

fn looks_like_path(value: &str) -> bool {
    if ["./", "../", "~/"].iter().any(|prefix| value.starts_with(prefix)) {
        return true;
    }
    // A key in base64 may start with a slash too, but it has capital letters and no dot.
    let may_be_base64 = !value.contains('.') && value.contains(|c: char| c.is_ascii_uppercase());
    value.starts_with('/') && !may_be_base64
}

/// Returns whether `value` looks like a function call, such as `read_key(1)`.
fn looks_like_call(value: &str) -> bool {
    let Some((function, arguments)) = value.split_once('(') else {
        return false;
    };
    let is_function_name =
        function.chars().all(|c| c.is_ascii_alphabetic() || c == '_' || c == '.');
    // The arguments are empty if the value ended right after the parenthesis, as at a quote.
    is_function_name && (arguments.is_empty() || arguments.contains(')'))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find_secrets(text: &str, extent: MaskExtent) -> Vec<&str> {
        find(text, extent).map(|(range, _)| &text[range]).collect()
    }

    #[test]
    fn the_whole_value_is_found_in_any_syntax() {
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
            let text = [before, secret, after].concat();
            assert_eq!(find_secrets(&text, MaskExtent::Whole), [secret]);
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
        assert_eq!(find_secrets(ordinary, MaskExtent::Whole), Vec::<&str>::new());
    }

    #[test]
    fn masking_does_not_hide_a_command_in_an_approval_request() {
        let request =
            "TOKEN='hunter2hunter2; rm -r x' PASSWORD=production S3_KEY=prod/db-2026.dump";
        assert_eq!(find_secrets(request, MaskExtent::ShellSafePrefix), ["hunter2hunter2"]);
    }
}
