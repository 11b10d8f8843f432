//! Reads the entry for an MCP server in an agent's own config, in any agent's spelling.

use std::collections::BTreeMap;

use heck::ToShoutySnakeCase;
use serde_json::Value;

use super::McpServer;
use super::secrets::holds_secret;
use super::template::{normalize, reference_to};
use crate::model::mask::Secrets;
use crate::model::name::Name;

impl McpServer {
    /// Converts an agent's entry. The result may hold secrets, and may not be valid.
    pub fn from_native_entry(entry: &Value) -> Self {
        // OpenCode has the command and its arguments in one list.
        let mut words = texts(&entry["command"]).chain(texts(&entry["args"])).map(normalize);
        let url = ["url", "httpUrl", "serverUrl"].iter().find_map(|key| entry[key].as_str());
        if let Some(url) = url {
            let mut headers = text_table(entry, &["headers", "http_headers"]);
            for (header, variable) in text_table(entry, &["env_http_headers"]) {
                headers.insert(header, reference_to(&variable));
            }
            if let Some(variable) = entry["bearer_token_env_var"].as_str() {
                headers
                    .insert("Authorization".into(), format!("Bearer {}", reference_to(variable)));
            }
            return Self { url: Some(normalize(url)), headers, ..Self::default() };
        }

        let mut env = text_table(entry, &["env", "environment"]);
        // Codex passes these on only if they are set.
        env.extend(
            texts(&entry["env_vars"]).map(|name| (name.to_owned(), format!("${{{name}:-}}"))),
        );
        let cwd = entry["cwd"].as_str().map(normalize);
        Self { command: words.next(), args: words.collect(), env, cwd, ..Self::default() }
    }

    /// Replaces each secret in a variable or a header of the server `name` with a reference. Returns
    /// the names of the variables that now have to hold those secrets.
    pub fn replace_secrets(&mut self, name: &Name, secrets: &Secrets) -> Vec<String> {
        let mut variables = Vec::new();
        // Each variable is named after its server, as two servers may both take an `API_KEY`.
        for (key, value) in &mut self.env {
            if holds_secret(key, value, secrets) {
                let variable = format!("mcp {name} {key}").to_shouty_snake_case();
                *value = reference_to(&variable);
                variables.push(variable);
            }
        }
        for (header, value) in &mut self.headers {
            if holds_secret(header, value, secrets) {
                let (scheme, noun) = if value.starts_with("Bearer ") {
                    ("Bearer ", "token")
                } else {
                    ("", &**header)
                };
                let variable = format!("mcp {name} {noun}").to_shouty_snake_case();
                *value = format!("{scheme}{}", reference_to(&variable));
                variables.push(variable);
            }
        }
        variables
    }
}

/// Returns `value` if it is a text, or its texts if it is a list.
fn texts(value: &Value) -> impl Iterator<Item = &str> {
    value.as_array().into_iter().flatten().chain([value]).filter_map(Value::as_str)
}

/// Returns the fields of the tables that `entry` has under `keys`, with their values as templates.
fn text_table(entry: &Value, keys: &[&str]) -> BTreeMap<String, String> {
    let fields = keys.iter().filter_map(|key| entry[key].as_object()).flatten();
    let to_text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), normalize);
    fields.map(|(name, value)| (name.clone(), to_text(value))).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_agents_spelling_becomes_one_definition_without_secrets() {
        let stdio = json!({"command": "npx", "args": ["x"], "env": {"KEY": "${KEY}"}});
        let http =
            json!({"url": "https://a", "headers": {"Authorization": "Bearer ${MCP_A_TOKEN}"}});
        for (entry, expected) in [
            (
                json!({"type": "stdio", "command": "npx", "args": ["x"], "env": {"KEY": "$KEY"}}),
                &stdio,
            ),
            (json!({"command": ["npx", "x"], "environment": {"KEY": "{env:KEY}"}}), &stdio),
            (json!({"command": "npx", "args": ["x"], "env": {"KEY": "${env:KEY}"}}), &stdio),
            (json!({"url": "https://a", "bearer_token_env_var": "MCP_A_TOKEN"}), &http),
            (
                json!({"httpUrl": "https://a", "headers": {"Authorization": "Bearer hunter2"}}),
                &http,
            ),
        ] {
            let mut server = McpServer::from_native_entry(&entry);
            server.replace_secrets(&"a".parse().unwrap(), &Secrets::default());
            assert_eq!(json!(server), *expected);
        }
    }
}
