//! Describes the ways in which an API takes its credential.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use url::Url;

use crate::error::{Error, Result};
use crate::model::{limits, text};

const AUTHORIZATION: &str = "Authorization";

/// The schemes that one request uses together. The credential has one line for each.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Auth(pub Vec<AuthScheme>);

/// One way to send a key. If a document offers several that fit alike, the first here is taken.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AuthScheme {
    /// OAuth 2 client credentials, with which a bearer token is fetched from `token_url`. If
    /// `scopes` is empty, the token has those that the operation needs.
    ClientCredentials {
        token_url: Url,
        scopes: Vec<String>,
    },
    Bearer,
    Header(String),
    Basic,
    Query(String),
    Cookie(String),
}

/// A part of a request that carries a key, with its name.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KeyPlace {
    Header(String),
    Query(String),
    Cookie(String),
    FormField(String),
}

/// A user's name and password, or a client's id and secret.
pub struct Login {
    pub user: String,
    pub password: String,
}

impl KeyPlace {
    pub fn name(&self) -> &str {
        match self {
            Self::Header(name) | Self::Query(name) | Self::Cookie(name) | Self::FormField(name) => {
                name
            }
        }
    }

    /// Returns whether both name the same part of a request. A header's letter case does not count.
    pub fn is_same_as(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Header(name), Self::Header(other_name)) => name.eq_ignore_ascii_case(other_name),
            _ => self == other,
        }
    }
}

impl Default for Auth {
    fn default() -> Self {
        Self(vec![AuthScheme::Bearer])
    }
}

impl Auth {
    /// Parses the text that [`Self::to_stored`] returns.
    pub fn from_stored(stored: Option<&str>) -> Result<Self> {
        match stored {
            None => Ok(Self::default()),
            Some(json) if json.starts_with('[') => Ok(serde_json::from_str(json)?),
            Some(header) => Ok(Self(vec![AuthScheme::Header(header.to_owned())])),
        }
    }

    /// Returns nothing for a bearer token, the name of a single header, or else JSON. A credential
    /// is sealed together with this text, so its form cannot change.
    pub fn to_stored(&self) -> Result<Option<String>> {
        match self.0.as_slice() {
            [AuthScheme::Bearer] => Ok(None),
            [AuthScheme::Header(name)] => Ok(Some(name.clone())),
            schemes => Ok(Some(serde_json::to_string(schemes)?)),
        }
    }

    /// Returns each scheme with its line of `credential`. Fails if those do not fit the schemes.
    pub fn split_credential<'a>(&self, credential: &'a str) -> Result<Vec<(&AuthScheme, &'a str)>> {
        limits::CREDENTIAL_BYTES.check(credential.len())?;
        let lines: Vec<_> = credential_lines(credential).collect();
        if lines.is_empty() {
            return Err(Error::invalid("the credential is empty").hint("pipe in the key"));
        }
        if lines.len() != self.0.len() {
            let message = format!(
                "the credential has {}, and needs {}, as it is sent {}",
                text::plural(lines.len(), "line"),
                self.0.len(),
                self.describe()
            );
            return Err(Error::invalid(message).hint("pipe in one line for each key").hint(
                "to send it in another way, give `--auth`, as in `--auth query:key+query:token`",
            ));
        }
        let keys: Vec<_> = self.0.iter().zip(lines).collect();
        for (scheme, line) in &keys {
            scheme.validate_key(line)?;
        }
        Ok(keys)
    }

    /// Returns the addresses, besides the API's own, to which a part of the credential goes.
    pub fn token_urls(&self) -> impl Iterator<Item = &Url> {
        self.0.iter().filter_map(|scheme| match scheme {
            AuthScheme::ClientCredentials { token_url, .. } => Some(token_url),
            _ => None,
        })
    }

    /// Returns the words that complete "The credential is sent".
    pub fn describe(&self) -> String {
        let parts: Vec<_> = self.0.iter().map(AuthScheme::describe).collect();
        parts.join(", and ")
    }
}

impl fmt::Display for Auth {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let schemes: Vec<_> = self.0.iter().map(AuthScheme::to_string).collect();
        formatter.write_str(&schemes.join("+"))
    }
}

/// Parses what a user types, which is what [`Display`](fmt::Display) writes.
impl FromStr for Auth {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.split('+').map(|scheme| scheme.trim().parse()).collect::<Result<_>>().map(Self)
    }
}

impl AuthScheme {
    /// Returns the part of a request in which the key, or the token that it fetches, is sent.
    pub fn place(&self) -> KeyPlace {
        match self {
            Self::Bearer | Self::Basic | Self::ClientCredentials { .. } => {
                KeyPlace::Header(AUTHORIZATION.to_owned())
            }
            Self::Header(name) => KeyPlace::Header(name.clone()),
            Self::Query(name) => KeyPlace::Query(name.clone()),
            Self::Cookie(name) => KeyPlace::Cookie(name.clone()),
        }
    }

    /// Returns `line` without the words that a user may have copied along with the key.
    pub fn bare_key<'a>(&self, line: &'a str) -> &'a str {
        let key = match self.place() {
            KeyPlace::Header(name) => strip_label(line, &format!("{name}:")),
            KeyPlace::Query(name) | KeyPlace::Cookie(name) | KeyPlace::FormField(name) => {
                strip_label(line, &format!("{name}="))
            }
        };
        if *self == Self::Bearer { strip_label(key, "Bearer ") } else { key }
    }

    /// Fails if `line` cannot be sent in this way.
    fn validate_key(&self, line: &str) -> Result<()> {
        let is_encoded =
            matches!(self, Self::Basic | Self::Query(_) | Self::ClientCredentials { .. });
        if line.contains(char::is_control) || !(is_encoded || line.is_ascii()) {
            return Err(Error::invalid("the credential has to be one line of ASCII")
                .hint("pipe in just the key"));
        }
        if matches!(self, Self::ClientCredentials { .. }) && !line.contains(':') {
            return Err(Error::invalid("OAuth needs the client's id and its secret")
                .hint("pipe them in as ID:SECRET")
                .hint("for a token that you already have, register the API with `--auth bearer`"));
        }
        Ok(())
    }

    fn describe(&self) -> String {
        match self {
            Self::Bearer => "as a bearer token".to_owned(),
            Self::Basic => "as USER:PASSWORD, with HTTP Basic".to_owned(),
            Self::Header(name) => format!("in the header {name}"),
            Self::Query(name) => format!("in the query parameter {name}"),
            Self::Cookie(name) => format!("in the cookie {name}"),
            Self::ClientCredentials { token_url, .. } => {
                format!("as ID:SECRET to {token_url}, for an OAuth token")
            }
        }
    }
}

impl fmt::Display for AuthScheme {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bearer => write!(formatter, "bearer"),
            Self::Basic => write!(formatter, "basic"),
            Self::Header(name) => write!(formatter, "header:{name}"),
            Self::Query(name) => write!(formatter, "query:{name}"),
            Self::Cookie(name) => write!(formatter, "cookie:{name}"),
            Self::ClientCredentials { token_url, scopes } => {
                write!(formatter, "oauth:{token_url}")?;
                scopes.iter().try_for_each(|scope| write!(formatter, " {scope}"))
            }
        }
    }
}

impl FromStr for AuthScheme {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (kind, name) = text.split_once(':').unwrap_or((text, ""));
        let scheme = match kind.to_lowercase().as_str() {
            "bearer" if name.is_empty() => Some(Self::Bearer),
            "basic" if name.is_empty() => Some(Self::Basic),
            "header" if is_plain_name(name) => Some(Self::Header(name.to_owned())),
            "cookie" if is_plain_name(name) => Some(Self::Cookie(name.to_owned())),
            "query" if !name.is_empty() && !name.contains('=') => {
                Some(Self::Query(name.to_owned()))
            }
            "oauth" => parse_client_credentials(name),
            _ => None,
        };
        // The text is not repeated, because a user may have put the key in it.
        scheme.ok_or_else(|| {
            Error::usage("that is not a way to send a credential").hint(
                "write `bearer`, `basic`, `header:NAME`, `query:NAME`, `cookie:NAME` or \
                 `oauth:TOKEN_URL`, with no key in it",
            )
        })
    }
}

/// Parses a token's URL, followed by any number of scopes.
fn parse_client_credentials(text: &str) -> Option<AuthScheme> {
    let mut words = text.split_whitespace();
    let token_url = Url::parse(words.next()?).ok().filter(is_token_url)?;
    Some(AuthScheme::ClientCredentials { token_url, scopes: words.map(str::to_owned).collect() })
}

/// Returns whether `url` is HTTP or HTTPS, and has no login.
pub fn is_token_url(url: &Url) -> bool {
    let has_login = !url.username().is_empty() || url.password().is_some();
    matches!(url.scheme(), "https" | "http") && !has_login
}

/// Returns whether a header or a cookie can have this name.
pub fn is_plain_name(name: &str) -> bool {
    !name.is_empty()
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

/// Returns the lines of a credential that are not blank.
pub fn credential_lines(credential: &str) -> impl Iterator<Item = &str> {
    credential.lines().map(str::trim).filter(|line| !line.is_empty())
}

/// Returns what follows `label` in `text`, or all of `text` if it does not start with that.
pub fn strip_label<'a>(text: &'a str, label: &str) -> &'a str {
    match text.split_at_checked(label.len()) {
        Some((start, rest)) if start.eq_ignore_ascii_case(label) && !rest.is_empty() => rest.trim(),
        _ => text,
    }
}

impl Login {
    /// Parses `USER:PASSWORD`, or the value of an HTTP Basic header. Any other key is taken as a
    /// user's name with no password, which is how many APIs take a key.
    pub fn parse(key: &str) -> Self {
        let encoded = strip_label(key, "Basic ");
        let decoded = STANDARD.decode(encoded).ok().filter(|_| encoded != key);
        let decoded = decoded.and_then(|bytes| String::from_utf8(bytes).ok());
        let text = decoded.as_deref().unwrap_or(key);
        let (user, password) = text.split_once(':').unwrap_or((text, ""));
        Self { user: user.to_owned(), password: password.to_owned() }
    }
}

/// Returns the value of the `Authorization` header for HTTP Basic.
pub fn basic_header_value(Login { user, password }: &Login) -> String {
    format!("Basic {}", STANDARD.encode(format!("{user}:{password}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_scheme_survives_being_typed_and_stored() -> Result<()> {
        for text in [
            "bearer",
            "basic",
            "header:X-Key",
            "query:key+cookie:session",
            "oauth:https://a.example/token read write",
        ] {
            let auth: Auth = text.parse()?;
            assert_eq!(auth.to_string(), text);
            assert_eq!(Auth::from_stored(auth.to_stored()?.as_deref())?, auth);
        }
        for text in ["", "bearer:KEY", "header:X-Key: KEY", "query:key=KEY", "oauth:file:///x"] {
            assert!(text.parse::<Auth>().is_err_and(|error| !error.message.contains("KEY")));
        }
        Ok(())
    }

    #[test]
    fn words_that_were_copied_with_a_key_are_not_sent_twice() {
        let header = AuthScheme::Header("X-Key".to_owned());
        assert_eq!(AuthScheme::Bearer.bare_key("authorization: bearer abc"), "abc");
        assert_eq!(header.bare_key("X-Key: Token abc"), "Token abc");
        for key in ["ana:p:w", "Basic YW5hOnA6dw=="] {
            assert_eq!(basic_header_value(&Login::parse(key)), "Basic YW5hOnA6dw==");
        }
    }
}
