//! Defines a third-party MCP server, which is declared once and given to every agent.
//!
//! A definition never holds a secret. It names a variable, whose value is read when the server starts.

mod native;
mod parts;
mod secrets;
pub mod template;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};
use url::Url;

use self::secrets::{holds_secret, looks_like_key};
use super::mask::{self, Secrets};
use super::name::Name;
use super::skill::EnabledBy;
use super::{limits, text};
use crate::error::{Error, Result};

/// The hint for a secret that is written out in a definition.
const USE_VARIABLE_HINT: &str =
    "export it as a variable, and write `${NAME}` in its place, in single quotes in a shell";

/// How to reach an MCP server: by a command or by a URL. Each text is a [`template`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct McpServer {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub args: Vec<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
    /// The folder in which the command runs, if not in the agent's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<String, String>,
}

/// An MCP server that applies to a launch.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ActiveServer {
    pub name: Name,
    pub definition: McpServer,
    pub enabled_by: EnabledBy,
    /// The user who has defined it, if that is not the caller. It then has to be trusted to run.
    pub other_author: Option<String>,
}

/// Fails if an agent could take a server with this name for Cyborgy's own, whose tools are approved.
pub fn validate_name(name: &Name) -> Result<()> {
    if name.as_str().starts_with("cyborgy") {
        let message = format!("`{name}` is too like the name of Cyborgy's own MCP server");
        return Err(Error::invalid(message).hint("choose another name"));
    }
    Ok(())
}

impl McpServer {
    /// Fails if the definition is incomplete, or if it holds a secret or would pass one as an
    /// argument. `secrets` are those that are known besides.
    pub fn validate(&self, secrets: &Secrets) -> Result<()> {
        limits::MCP_SERVER_BYTES.check(self.texts().map(String::len).sum())?;
        for text in self.texts() {
            text::reject_nul(text)?;
            template::parse(text)?;
        }
        if self.variables().into_iter().any(looks_like_key) {
            let error = Error::invalid("the name of a variable looks like a secret");
            return Err(error.hint("give the variable's name, and not its value"));
        }
        match (&self.command, &self.url) {
            (Some(command), None) if !command.is_empty() => self.validate_command(secrets),
            (None, Some(url)) => self.validate_url(url, secrets),
            _ => Err(Error::invalid("an MCP server has either a `command` or a `url`")
                .hint("give exactly one of them")),
        }
    }

    /// Returns the names of the variables that the definition refers to.
    pub fn variables(&self) -> BTreeSet<&str> {
        self.texts().flat_map(|text| template::references(text)).map(|found| found.name).collect()
    }

    /// Returns the variables that have no default, and for which `is_set` returns false.
    pub fn missing_variables(&self, is_set: impl Fn(&str) -> bool) -> BTreeSet<&str> {
        let references = self.texts().flat_map(|text| template::references(text));
        let missing = references.filter(|found| found.default.is_none() && !is_set(found.name));
        missing.map(|found| found.name).collect()
    }

    /// Returns the URL if it is all that is needed to reach the server.
    pub fn plain_url(&self) -> Option<&str> {
        self.url.as_deref().filter(|_| self.headers.is_empty() && self.variables().is_empty())
    }

    /// Returns whether both definitions have the same command line or the same URL.
    pub fn is_same_server(&self, other: &Self) -> bool {
        self.command_line().eq(other.command_line()) && self.url == other.url
    }

    /// Returns the command and its arguments.
    pub fn command_line(&self) -> impl Iterator<Item = &String> {
        self.command.iter().chain(&self.args)
    }

    fn texts(&self) -> impl Iterator<Item = &String> {
        let fields = self.env.iter().chain(&self.headers).flat_map(|(name, value)| [name, value]);
        self.command_line().chain(&self.cwd).chain(&self.url).chain(fields)
    }

    fn validate_command(&self, secrets: &Secrets) -> Result<()> {
        if !self.headers.is_empty() {
            return Err(Error::invalid("a command has no `headers`").hint("use `env`"));
        }
        for (name, value) in &self.env {
            if !template::is_variable_name(name) {
                let hint = "give the variable's name, and not its value";
                return Err(Error::invalid("that is not the name of a variable").hint(hint));
            }
            if holds_secret(name, value, secrets) {
                return Err(stored_secret_error(&format!("the variable {name}")));
            }
        }

        let mut previous = "";
        for word in self.command_line() {
            let (name, value) = match word.split_once('=') {
                Some(assignment) => assignment,
                None if previous.starts_with("--") && !word.starts_with('-') => (previous, &**word),
                None => ("", &**word),
            };
            let names_secret =
                template::references(word).any(|found| mask::is_secret_name(found.name));
            if names_secret || holds_secret(name, value, secrets) {
                return Err(secret_argument_error());
            }
            previous = word;
        }
        Ok(())
    }

    fn validate_url(&self, url: &str, secrets: &Secrets) -> Result<()> {
        if !self.args.is_empty() || !self.env.is_empty() || self.cwd.is_some() {
            return Err(Error::invalid("a URL has no `args`, `env` or `cwd`")
                .hint("to send a secret, name its variable in a header: `Bearer ${NAME}`"));
        }
        // A digit fits into every part of a URL. A variable at the start may hold the scheme too.
        let mut sample = template::fill(url, |found| found.default.unwrap_or("1"));
        if url.starts_with("${") && !sample.contains("://") {
            sample.insert_str(0, "https://host/");
        }
        let parsed = Url::parse(&sample).ok().filter(|url| url.scheme().starts_with("http"));
        let Some(parsed) = parsed else {
            return Err(Error::invalid("the URL is not valid").hint("start it with `https://`"));
        };
        let login = parsed.password().unwrap_or(parsed.username());
        let has_secret = !["", "1"].contains(&login)
            || parsed.query_pairs().any(|(name, value)| holds_secret(&name, &value, secrets))
            || secrets.masked(parsed.path()) != parsed.path()
            || looks_like_key(&parsed[url::Position::BeforePath..]);
        if has_secret {
            return Err(stored_secret_error("the URL"));
        }
        for (name, value) in &self.headers {
            if name.is_empty()
                || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
            {
                let hint = "write a header as `Name: value`";
                return Err(Error::invalid("that is not the name of a header").hint(hint));
            }
            if holds_secret(name, value, secrets) {
                return Err(stored_secret_error(&format!("the header {name}")));
            }
        }
        Ok(())
    }
}

fn stored_secret_error(place: &str) -> Error {
    Error::invalid(format!("{place} looks like it holds a secret, and no secret is stored"))
        .hint(USE_VARIABLE_HINT)
}

/// Returns the error for a secret on a command line.
pub fn secret_argument_error() -> Error {
    Error::invalid("an argument holds a secret, which every user of the machine could read there")
        .hint("have the server read it from a variable, and pass that variable on")
}

impl fmt::Display for McpServer {
    /// Shows the whole definition on one line, as a shell would take it.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut words = Vec::new();
        words.extend(self.cwd.iter().map(|cwd| format!("cd {} &&", text::shell_quote(cwd))));
        words.extend(
            self.env.iter().map(|(name, value)| format!("{name}={}", text::shell_quote(value))),
        );
        words.extend(self.command_line().map(|word| text::shell_quote(word)));
        words.extend(self.url.clone());
        words.extend(self.headers.iter().map(|(name, value)| format!("[{name}: {value}]")));
        // A line break could hide the rest of a command from the user who is asked to trust it.
        f.write_str(&words.join(" ").replace('\n', "\\n"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn validate(definition: &Value) -> Result<()> {
        serde_json::from_value::<McpServer>(definition.clone())?.validate(&Secrets::default())
    }

    #[test]
    fn ordinary_definitions_are_accepted() {
        for definition in [
            json!({"command": "npx", "args": ["-y", "pkg@1", "${HOME}/src", "--max-tokens", "500"]}),
            json!({"command": "docker", "args": ["run", "-e", "GITHUB_TOKEN", "image"]}),
            json!({"command": "a", "env": {"API_KEY": "${MINE}", "LOG": "debug", "USE_TOKEN": "true"}}),
            json!({"command": "a", "args": ["--key-file", "/etc/key.pem"]}),
            json!({"command": "a", "env": {"MAX_TOKENS": "4096", "API_KEY": "${API_KEY:-}"}}),
            json!({"command": "a", "args": ["postgres://postgres:postgres@db/app"]}),
            json!({"command": "a", "env": {"DB": "postgres://app:${DB_PASSWORD}@db/app"}}),
            json!({"url": "${BASE}/mcp?api_key=${KEY}"}),
            json!({"url": "https://me:${PASSWORD}@a.example/mcp?api_key=${KEY}"}),
            json!({"url": "http://${HOST}:${PORT:-80}/mcp", "headers": {"Authorization": "Bearer ${T}"}}),
        ] {
            assert_eq!(validate(&definition), Ok(()), "{definition}");
        }
    }

    #[test]
    fn no_definition_holds_a_secret_or_passes_one_as_an_argument() {
        for definition in [
            json!({"command": "a", "env": {"API_KEY": "hunter2"}}),
            json!({"command": "a", "env": {"DB": "postgres://app:hunter2hunter2@db/app"}}),
            json!({"command": "a", "args": ["--api-key", "hunter2"]}),
            json!({"command": "a", "args": ["--token=hunter2"]}),
            json!({"command": "a", "args": ["${GITHUB_TOKEN}"]}),
            json!({"command": "a", "args": ["postgres://app:hunter2hunter2@db/app"]}),
            json!({"url": "https://a.example/mcp?api_key=hunter2"}),
            json!({"command": "a", "args": ["postgres://app:hunter2@db/app"]}),
            json!({"command": "a", "env": {"API_KEY": "${API_KEY:-hunter2}"}}),
            json!({"command": "a", "env": {"AWS_SECRET_ACCESS_KEY": "/hunter2/abc"}}),
            json!({"command": "a", "env": {"A": "${hunter2hunter2hunter2hunter2}"}}),
            json!({"url": "https://hunter2@a.example/mcp"}),
            json!({"url": "${BASE}/mcp?api_key=hunter2"}),
            json!({"url": "https://a.example/s/hunter2hunter2hunter2hunter2/mcp"}),
            json!({"url": "https://me:hunter2@a.example/mcp"}),
            json!({"url": "https://a.example", "headers": {"Authorization": "Bearer hunter2"}}),
            json!({"url": "https://a.example", "headers": {"X-Api-Key": "hunter2"}}),
        ] {
            let error = validate(&definition).expect_err(&definition.to_string());
            assert!(error.message.contains("secret"), "{definition}");
            assert!(!error.message.contains("hunter2"));
        }
    }
}
