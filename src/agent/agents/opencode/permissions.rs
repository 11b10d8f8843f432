//! Adds our permission rules to the user's OpenCode config, without losing the user's rules.
//!
//! The rules for a tool are either a single action, as in `"bash": "deny"`, or an object that maps
//! patterns to actions. OpenCode merges its configs key by key, so our patterns would replace a
//! user's single action unless we repeat that action. Of the merged rules, the last one that
//! matches wins. The rules of an OpenCode agent such as `build` come after the top-level rules.

use serde_json::{Map, Value, json};

use super::{AGENT, CONFIG_FILES};
use crate::agent::LaunchContext;
use crate::error::{Error, Result};
use crate::model::tool_names;
use crate::sys::{fs, git};

type JsonObject = Map<String, Value>;

/// Our MCP tools that reach other systems.
const NETWORK_TOOLS: [&str; 2] = [tool_names::CALL_API, tool_names::OPEN_TUNNEL];
/// The OpenCode agent that runs unless the config sets `default_agent`.
const DEFAULT_AGENT: &str = "build";

/// Returns the user's configs from lowest to highest precedence, ending with `inline_config`.
///
/// A file that cannot be read or parsed is skipped, because OpenCode reports the error itself.
pub fn user_config_layers(
    launch: &LaunchContext<'_>,
    inline_config: &JsonObject,
) -> Result<Vec<Value>> {
    // The directories and files are collected from highest to lowest precedence.
    let mut config_dirs = Vec::new();
    config_dirs.extend(launch.env.var_path("OPENCODE_CONFIG_DIR"));
    let project_root = git::project_root(launch.working_dir);
    for dir in launch.working_dir.ancestors().take_while(|dir| dir.starts_with(&project_root)) {
        config_dirs.push(dir.join(".opencode"));
        config_dirs.push(dir.to_owned());
    }
    let mut config_files: Vec<_> =
        config_dirs.iter().flat_map(|dir| CONFIG_FILES.map(|name| dir.join(name))).collect();
    config_files.extend(launch.env.var_path("OPENCODE_CONFIG"));
    config_files.extend((AGENT.native_config.user_config_paths)(launch.env)?);

    let mut layers = Vec::new();
    for file in config_files.iter().rev() {
        if let Ok(config) = fs::read_config(file) {
            layers.push(Value::Object(config));
        }
    }
    layers.push(Value::Object(inline_config.clone()));
    Ok(layers)
}

/// Allows OpenCode to access `dir`, which is outside the project. Without this rule, reading a
/// skill's files needs approval, and a request for approval ends a run that has no terminal.
pub fn allow_external_dir(config: &mut JsonObject, layers: &[Value], dir: &str) {
    let user_rules = layers.iter().map(|layer| &layer["permission"]["external_directory"]);
    let mut patterns = merge_patterns(user_rules);
    patterns.insert(format!("{dir}/**"), "allow".into());
    ensure_object(config, &["permission"]).insert("external_directory".to_owned(), patterns.into());
}

/// Makes OpenCode ask before it uses our tools that reach other systems. By default it would run
/// them without asking.
///
/// A rule that the user wrote for our tools stays in force, and so does a general rule that asks or
/// denies.
pub fn require_approval_for_network_tools(
    config: &mut JsonObject,
    layers: &[Value],
    server_name: &str,
) {
    for tool in NETWORK_TOOLS {
        let tool_name = format!("{server_name}_{tool}");
        let has_user_rule = layers
            .iter()
            .any(|layer| has_rule_to_keep(&layer["permission"], &tool_name, server_name));
        if !has_user_rule {
            ensure_object(config, &["permission"]).insert(tool_name, "ask".into());
        }
    }
}

/// Returns whether `permissions` has a rule for `tool_name` that we must not override. That is any
/// rule that matches the tool, except for an "allow" that does not name our server.
fn has_rule_to_keep(permissions: &Value, tool_name: &str, server_name: &str) -> bool {
    let Value::Object(rules) = permissions else {
        return permissions == "ask" || permissions == "deny";
    };
    rules.iter().any(|(pattern, action)| {
        let matches_tool = match pattern.strip_suffix('*') {
            Some(prefix) => tool_name.starts_with(prefix),
            None => pattern == tool_name,
        };
        matches_tool && (pattern.starts_with(server_name) || action != "allow")
    })
}

/// Makes OpenCode ask before it runs a command, edits a file, uses the network or calls a third-party
/// server, by turning a general "allow" into "ask". The user's denials and specific patterns stay in force.
///
/// Fails if the OpenCode agent that will run is itself set to allow everything.
pub fn require_tool_approval(
    config: &mut JsonObject,
    layers: &[Value],
    launch: &LaunchContext<'_>,
) -> Result<()> {
    let configured_agent = layers.iter().rev().find_map(|layer| layer["default_agent"].as_str());
    let agent = configured_agent.unwrap_or(DEFAULT_AGENT);
    let agent_permissions: Vec<_> =
        layers.iter().map(|layer| &layer["agent"][agent]["permission"]).collect();
    if agent_permissions.iter().any(|permissions| default_action(permissions) == Some("allow")) {
        let message =
            format!("OpenCode's agent `{agent}` is set to allow everything, so it would not ask");
        let hint = "remove that from its `permission`, or use `--approve all`";
        return Err(Error::failed(message).hint(hint));
    }

    let top_level_permissions = layers.iter().map(|layer| &layer["permission"]);
    let all_permissions: Vec<_> = top_level_permissions.chain(agent_permissions).collect();
    let user_default =
        all_permissions.iter().rev().find_map(|permissions| default_action(permissions));
    let is_denied_by_default = user_default == Some("deny");

    let overrides = ensure_object(config, &["agent", agent, "permission"]);
    let builtin_tools = ["bash", "edit", "webfetch"].map(str::to_owned);
    let network_tools = NETWORK_TOOLS.map(|tool| format!("{}_{tool}", launch.mcp_server.name));
    let other_servers_tools =
        launch.other_servers.iter().map(|server| format!("{}_*", server.name));
    for tool in builtin_tools.into_iter().chain(network_tools).chain(other_servers_tools) {
        let user_patterns =
            merge_patterns(all_permissions.iter().map(|permissions| &permissions[&tool]));
        overrides.insert(tool, rules_requiring_approval(user_patterns, is_denied_by_default));
    }
    // A subagent's approval requests never reach us, so the subagent would wait forever.
    overrides.insert("task".to_owned(), "deny".into());
    Ok(())
}

/// Returns the action that `permissions` sets for every tool that has no rule of its own.
fn default_action(permissions: &Value) -> Option<&str> {
    permissions.as_str().or(permissions["*"].as_str())
}

/// Returns the rules for one tool: a catch-all that asks, or that denies if the user's config
/// does, followed by the user's specific patterns.
fn rules_requiring_approval(mut user_patterns: JsonObject, is_denied_by_default: bool) -> Value {
    let is_denied = match user_patterns.shift_remove("*") {
        Some(action) => action == "deny",
        None => is_denied_by_default,
    };
    let action = Value::from(if is_denied { "deny" } else { "ask" });
    if user_patterns.is_empty() {
        return action;
    }
    // The catch-all goes first, because the last rule that matches wins.
    let mut patterns = JsonObject::new();
    patterns.insert("*".to_owned(), action);
    patterns.extend(user_patterns);
    Value::Object(patterns)
}

/// Merges the rules that each config layer has for one tool into a map from pattern to action. A
/// single action replaces all earlier rules, and becomes the pattern `*`.
fn merge_patterns<'a>(rules_by_layer: impl Iterator<Item = &'a Value>) -> JsonObject {
    let mut merged = JsonObject::new();
    for rules in rules_by_layer {
        match rules {
            Value::String(_) => {
                merged.clear();
                merged.insert("*".to_owned(), rules.clone());
            }
            Value::Object(patterns) => merged.extend(patterns.clone()),
            _ => {}
        }
    }
    merged
}

/// Returns the object at `path` in `config`, and creates any missing objects on the way. A value on
/// the path that is not an object, such as a single action, becomes `{"*": value}`.
fn ensure_object<'a>(config: &'a mut JsonObject, path: &[&str]) -> &'a mut JsonObject {
    let mut object = config;
    for key in path {
        let value = object.entry(*key).or_insert(json!({}));
        // This loop runs at most twice, because the first pass turns the value into an object.
        object = loop {
            if let Value::Object(child) = value {
                break child;
            }
            *value = json!({"*": value.take()});
        };
    }
    object
}
