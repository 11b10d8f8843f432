//! Adds our permission rules to the user's.
//!
//! OpenCode merges its configs key by key, so our patterns would replace a single word such as
//! `"bash": "deny"`. Of the merged rules the last that matches wins, and an agent's own come last.

use serde_json::{Map, Value, json};

use super::{AGENT, CONFIG_FILES};
use crate::agent::LaunchContext;
use crate::error::{Error, Result};
use crate::model::tool_names;
use crate::sys::{fs, git};

type Config = Map<String, Value>;

/// The user's configs, the weakest first. OpenCode reports a broken one itself.
pub fn user_config_layers(kit: &LaunchContext<'_>, in_variable: &Config) -> Result<Vec<Value>> {
    let top = git::project_root(kit.working_dir);
    let folders = kit.working_dir.ancestors().take_while(|folder| folder.starts_with(&top));
    let folders = kit
        .env
        .var_path("OPENCODE_CONFIG_DIR")
        .into_iter()
        .chain(folders.flat_map(|folder| [folder.join(".opencode"), folder.to_owned()]));
    let mut files: Vec<_> =
        folders.flat_map(|folder| CONFIG_FILES.map(|name| folder.join(name))).collect();
    files.extend(kit.env.var_path("OPENCODE_CONFIG"));
    files.extend((AGENT.native_config.user_config_paths)(kit.env)?);
    let configs = files.iter().rev().filter_map(|file| fs::read_config(file).ok());
    Ok(configs.chain([in_variable.clone()]).map(Value::Object).collect())
}

/// Reading a skill's files would otherwise end a run that has no terminal.
pub fn allow_folder(config: &mut Config, layers: &[Value], folder: &str) {
    let mut patterns =
        patterns(layers.iter().map(|layer| &layer["permission"]["external_directory"]));
    patterns.insert(format!("{folder}/**"), "allow".into());
    at(config, &["permission"]).insert("external_directory".to_owned(), patterns.into());
}

/// Makes OpenCode ask about our tools that reach other systems, which by default it would just run.
/// A rule of the user's for our tools stays in force, and so does a general one that asks or denies.
pub fn require_approval_for_network_tools(config: &mut Config, layers: &[Value], server: &str) {
    for tool in [tool_names::CALL_API, tool_names::OPEN_TUNNEL] {
        let name = format!("{server}_{tool}");
        let decides = |(key, action): (&String, &Value)| {
            let covers =
                key.strip_suffix('*').map_or(*key == name, |start| name.starts_with(start));
            covers && (key.starts_with(server) || action != "allow")
        };
        let has_rule = layers.iter().any(|layer| match &layer["permission"] {
            Value::Object(rules) => rules.iter().any(decides),
            action => action == "ask" || action == "deny",
        });
        if !has_rule {
            at(config, &["permission"]).insert(name, "ask".into());
        }
    }
}

/// Turns a general "allow" into "ask". The user's denials and specific patterns stay.
pub fn require_tool_approval(config: &mut Config, layers: &[Value], server: &str) -> Result<()> {
    let agent =
        layers.iter().rev().find_map(|layer| layer["default_agent"].as_str()).unwrap_or("build");
    let own = || layers.iter().map(|layer| &layer["agent"][agent]["permission"]);
    if own().any(|rules| rules == "allow" || rules["*"] == "allow") {
        return Err(Error::failed(format!(
            "OpenCode's agent `{agent}` is set to allow everything, so it would not ask"
        ))
        .hint("remove that from its `permission`, or use `--approve all`"));
    }

    let all = || layers.iter().map(|layer| &layer["permission"]).chain(own());
    let general = all().rev().find_map(|rules| rules.as_str().or(rules["*"].as_str()));
    let ours = at(config, &["agent", agent, "permission"]);
    let [call, open] =
        [tool_names::CALL_API, tool_names::OPEN_TUNNEL].map(|tool| format!("{server}_{tool}"));
    for tool in ["bash", "edit", "webfetch", &call, &open] {
        let mut users = patterns(all().map(|rules| &rules[tool]));
        let is_denied =
            users.shift_remove("*").map_or(general == Some("deny"), |action| action == "deny");
        let action = json!(if is_denied { "deny" } else { "ask" });
        let rules = if users.is_empty() {
            action
        } else {
            Config::from_iter([("*".to_owned(), action)].into_iter().chain(users)).into()
        };
        ours.insert(tool.to_owned(), rules);
    }
    // A subagent's questions never reach us, so it would wait for ever.
    ours.insert("task".to_owned(), "deny".into());
    Ok(())
}

/// One tool's rules in each layer, merged, with a single word as the pattern `*`.
fn patterns<'a>(layers: impl Iterator<Item = &'a Value>) -> Config {
    layers.fold(Config::new(), |mut merged, rules| match rules {
        Value::String(_) => Config::from_iter([("*".to_owned(), rules.clone())]),
        _ => {
            merged.extend(rules.as_object().cloned().unwrap_or_default());
            merged
        }
    })
}

/// The object at `path`, made if need be.
fn at<'a>(config: &'a mut Config, path: &[&str]) -> &'a mut Config {
    path.iter().fold(config, |object, key| {
        let value = object.entry(*key).or_insert(json!({}));
        loop {
            if let Value::Object(inner) = value {
                return inner;
            }
            *value = json!({"*": value.take()});
        }
    })
}
