//! Reads and edits the user's settings in `~/.cybervisor/config.yaml`.
//!
//! A project can have its own `.cybervisor/config.yaml`, which takes the place of the user's file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::agent_preferences::AgentPreferences;
use super::definition::{self, LifecycleHooks};
use super::sandbox::parse_sandbox;
use super::verifier_config::VerifierConfig;
use super::yaml;
use super::yaml_reader::{Diagnostic, Severity, YamlField, YamlMap, YamlReader};
use crate::agent::Engine;
use crate::error::{Error, Result};
use crate::model::limits;
use crate::model::sandbox::SandboxSettings;
use crate::sys::env::{self, Env};
use crate::sys::fs;

/// The path of the settings file, relative to the user's home directory or to a project.
pub const SETTINGS_FILE: &str = ".cybervisor/config.yaml";
/// The alternative names of the key that sets the default agent, in order of precedence.
const AGENT_KEYS: [&str; 3] = ["harness", "agent_tool", "agent"];
/// The other top-level keys that have an effect.
const OTHER_KEYS: [&str; 7] =
    ["llm", "hooks", "sandbox", "model_effort", "stage_overrides", "stage_agents", "stage_models"];
/// The top-level keys that are accepted but have no effect. They configure features of the Python
/// cybervisor that this program does not have.
const IGNORED_KEYS: [&str; 5] =
    ["server", "mcp", "harnesses", "usage_recording", "usage_reporting"];
const BYTE_ORDER_MARK: &str = "\u{feff}";

/// The key for a stage's initial preferences. Iterations count from 1, so it sorts before them all.
pub const FROM_THE_START: u32 = 0;

/// The agent preferences of one stage, keyed by the first iteration to which they apply, or by
/// [`FROM_THE_START`].
type PreferencesByIteration = BTreeMap<u32, AgentPreferences>;

/// The settings that apply to every pipeline.
#[derive(Default)]
pub struct PipelineSettings {
    /// The agent preferences for every stage that does not set its own.
    pub defaults: AgentPreferences,
    /// The agent preferences that override a stage's own. They are keyed by the stage's name, and
    /// then by the first iteration to which they apply.
    pub overrides: BTreeMap<String, PreferencesByIteration>,
    /// The scripts that run around each attempt, unless the pipeline file sets its own.
    pub hooks: LifecycleHooks,
    /// The settings of the verifier (the model that judges stages without a contract), merged from
    /// the environment and from both settings files.
    pub verifier: VerifierConfig,
    /// The changes to the sandbox, from both settings files.
    pub sandbox: SandboxSettings,
    /// Every API key in the settings files, whether or not it is used, so that all can be masked.
    pub secrets: Vec<String>,
    /// The problems that were found in the settings files.
    pub diagnostics: Vec<Diagnostic>,
}

/// Whose settings a file holds.
#[derive(PartialEq)]
enum Owner {
    User,
    Project,
}

impl PipelineSettings {
    /// Loads the settings from the project's file if it exists, or else from the user's file.
    ///
    /// The verifier, the sandbox, the secrets and the diagnostics always come from both files.
    pub fn load(env: &Env) -> Result<Self> {
        let user = match user_settings_path(env) {
            Ok(path) if env.var(env::SANDBOX).is_none() => {
                Self::from_file(&path, Owner::User)?.unwrap_or_default()
            }
            // The sandbox hides the file, and a user in a container may have no home directory.
            Ok(_) | Err(_) => Self::default(),
        };
        let project = match project_settings_path(env)? {
            Some(path) => Self::from_file(&path, Owner::Project)?,
            None => None,
        };
        let verifier = VerifierConfig::merge(
            VerifierConfig::from_env(env),
            project.as_ref().map(|settings| &settings.verifier),
            user.verifier,
        );
        let Some(project) = project else { return Ok(Self { verifier, ..user }) };
        let mut sandbox = user.sandbox;
        sandbox.merge(&project.sandbox);
        Ok(Self {
            verifier,
            sandbox,
            secrets: [user.secrets, project.secrets].concat(),
            diagnostics: [user.diagnostics, project.diagnostics].concat(),
            ..project
        })
    }

    /// Parses the settings file at `path`. Returns `None` if it does not exist.
    fn from_file(path: &Path, owner: Owner) -> Result<Option<Self>> {
        let Some(source) = fs::read_text_if_exists(path, limits::CONFIG_FILE_BYTES)? else {
            return Ok(None);
        };
        let file_name = path.to_string_lossy();
        let reader = YamlReader::new(&file_name, &source);
        let known_keys = [&AGENT_KEYS[..], &OTHER_KEYS, &IGNORED_KEYS].concat();
        let root = reader.root().map_with_keys(&known_keys);

        let overrides = parse_overrides(&root);
        let agent_field = AGENT_KEYS.iter().find_map(|key| root.get(key));
        let agent = agent_field.and_then(AgentPreferences::parse_agent);
        let effort = root.get("model_effort").and_then(AgentPreferences::parse_effort);
        let verifier = root.get("llm").map(VerifierConfig::parse).unwrap_or_default();
        if owner == Owner::Project
            && verifier.api_key.is_some()
            && let Some(field) = root.get("llm")
        {
            let warning = Error::invalid("agents can read this key, as it is in the project")
                .hint(format!("move it to ~/{SETTINGS_FILE}, which the sandbox hides"));
            field.report(Severity::Notice, warning);
        }
        let secrets = match &verifier.api_key {
            Some(api_key) => vec![api_key.clone()],
            None => Vec::new(),
        };
        Ok(Some(Self {
            defaults: AgentPreferences { agent, effort, ..AgentPreferences::default() },
            overrides,
            hooks: definition::parse_hooks(&root),
            sandbox: parse_sandbox(&root),
            verifier,
            secrets,
            diagnostics: reader.into_diagnostics(),
        }))
    }
}

/// Parses `stage_overrides`, and then fills its gaps from `stage_agents` and `stage_models`.
fn parse_overrides(root: &YamlMap<'_>) -> BTreeMap<String, PreferencesByIteration> {
    let stage_entries = |key| root.get(key).map(YamlField::entries).unwrap_or_default();
    let mut overrides = BTreeMap::new();
    for field in stage_entries("stage_overrides") {
        overrides.insert(field.name.to_owned(), parse_stage_override(field));
    }
    for field in stage_entries("stage_agents") {
        let agent = field.non_blank_text().map(str::to_owned);
        let preferences = initial_preferences(&mut overrides, field.name);
        if preferences.agent.is_none() {
            preferences.agent = agent;
        }
    }
    for field in stage_entries("stage_models") {
        let model = field.non_blank_text().map(str::to_owned);
        let preferences = initial_preferences(&mut overrides, field.name);
        if preferences.model.is_none() {
            preferences.model = model;
        }
    }
    overrides
}

/// Returns the preferences that apply to `stage` from the start, adding empty ones if it has none.
fn initial_preferences<'a>(
    overrides: &'a mut BTreeMap<String, PreferencesByIteration>,
    stage: &str,
) -> &'a mut AgentPreferences {
    let by_iteration = overrides.entry(stage.to_owned()).or_default();
    by_iteration.entry(FROM_THE_START).or_default()
}

/// Parses one stage's entry in `stage_overrides`, including the entries under its `iterations` key.
fn parse_stage_override(field: YamlField<'_>) -> PreferencesByIteration {
    let mut by_iteration = PreferencesByIteration::new();
    by_iteration.insert(FROM_THE_START, parse_preferences(field, &["goal", "iterations"]));

    let iteration_entries = field
        .entries()
        .into_iter()
        .filter(|entry| entry.name == "iterations")
        .flat_map(YamlField::entries);
    for entry in iteration_entries {
        if let Ok(iteration) = entry.name.parse::<u32>()
            && iteration >= 1
        {
            by_iteration.insert(iteration, parse_preferences(entry, &["goal"]));
        } else {
            let message = format!("`{}` is not the number of an iteration", entry.name);
            entry.report_fatal(message, "use 1 or more");
        }
    }
    by_iteration
}

/// Parses a map of agent preferences that may also contain `extra_keys`.
fn parse_preferences(field: YamlField<'_>, extra_keys: &[&str]) -> AgentPreferences {
    let known_keys = [&AgentPreferences::KEYS[..], extra_keys].concat();
    let map = field.map_with_keys(&known_keys);
    if let Some(goal) = map.get("goal")
        && goal.boolean() == Some(true)
    {
        let error = Error::invalid("`goal` is ignored: Codex's goal mode is not used here")
            .hint("give the stage a contract to hold the agent to");
        goal.report(Severity::Unsupported, error);
    }
    AgentPreferences::parse(&map)
}

fn user_settings_path(env: &Env) -> Result<PathBuf> {
    Ok(env.user_home()?.join(SETTINGS_FILE))
}

/// Returns the path of the project's settings file. Returns `None` if that file does not exist, or
/// if it is the user's own file, as it is when the current directory is the home directory.
fn project_settings_path(env: &Env) -> Result<Option<PathBuf>> {
    let path = env.cwd()?.join(SETTINGS_FILE);
    if !path.exists() {
        return Ok(None);
    }
    if let Ok(user_path) = user_settings_path(env)
        && fs::canonicalize_lenient(&user_path) == fs::canonicalize_lenient(&path)
    {
        return Ok(None);
    }
    Ok(Some(path))
}

/// Makes `engine` the default agent in the user's settings file.
///
/// Returns the path of that file, and the path of the project's settings file if there is one,
/// because the project's file takes precedence.
pub fn set_default_agent(env: &Env, engine: Engine) -> Result<(PathBuf, Option<PathBuf>)> {
    let path = user_settings_path(env)?;
    let _lock = fs::lock_dir(&path.with_file_name(""))?;
    let bytes = fs::read_if_exists(&path, limits::CONFIG_FILE_BYTES)?.unwrap_or_default();
    let Ok(source) = String::from_utf8(bytes) else {
        let error = Error::invalid("not UTF-8 text").hint("save the file as UTF-8");
        return Err(error.with_context(path.display()));
    };
    let edited = with_default_agent(&source, engine.name())
        .map_err(|error| error.with_context(path.display()))?;
    fs::write_atomic(&path, edited.as_bytes())?;
    Ok((path, project_settings_path(env)?))
}

/// Returns the text of a settings file with its default agent set to `agent`.
///
/// It edits only that value, under whichever of [`AGENT_KEYS`] the file already uses, so that
/// comments and other keys are preserved.
fn with_default_agent(source: &str, agent: &str) -> Result<String> {
    let (byte_order_mark, source) = match source.strip_prefix(BYTE_ORDER_MARK) {
        Some(rest) => (BYTE_ORDER_MARK, rest),
        None => ("", source),
    };
    let original = yaml::parse(source)
        .map_err(|error| Error::invalid(error.message).hint("correct the YAML"))?;
    let existing_entry =
        AGENT_KEYS.iter().find_map(|key| original.entries().iter().find(|entry| entry.key == *key));
    let key = existing_entry.map_or("agent_tool", |entry| &entry.key);
    let edited = set_top_level_value(source, existing_entry, key, agent);

    // The edit works on the text, so check that the result parses and that nothing else changed.
    let mut expected = top_level_values(&original);
    expected.insert(key.to_owned(), agent.to_owned());
    let is_safe_edit = yaml::parse(&edited).is_ok_and(|root| top_level_values(&root) == expected);
    if !is_safe_edit {
        return Err(Error::invalid("it is laid out in a way that cannot be edited safely")
            .hint(format!("write `{key}: {agent}` in it yourself")));
    }
    Ok(format!("{byte_order_mark}{edited}"))
}

/// Returns the YAML `source` with `key` set to `value`. It edits `existing_entry`, which is the
/// key's current entry, or appends a line if there is none.
fn set_top_level_value(
    source: &str,
    existing_entry: Option<&yaml::MapEntry>,
    key: &str,
    value: &str,
) -> String {
    let line_ending = if source.contains("\r\n") { "\r\n" } else { "\n" };
    let new_line = format!("{key}: {value}{line_ending}");
    let Some(entry) = existing_entry else {
        let separator = if source.is_empty() || source.ends_with('\n') { "" } else { line_ending };
        return format!("{source}{separator}{new_line}");
    };

    let has_scalar_value = !entry.node.span.is_empty() && entry.node.text().is_some();
    if has_scalar_value {
        let mut edited = source.to_owned();
        edited.replace_range(entry.node.span.clone(), value);
        return edited;
    }

    // There is no scalar to replace, as in `agent_tool:`, so the key's whole line is replaced.
    let mut lines: Vec<_> = source.split_inclusive('\n').collect();
    if let Some(line) = lines.get_mut(entry.line - 1) {
        *line = &new_line;
    }
    lines.concat()
}

/// Returns each top-level key with its value as text, so that two documents can be compared
/// regardless of their layout.
fn top_level_values(root: &yaml::Node) -> BTreeMap<String, String> {
    root.entries().iter().map(|entry| (entry.key.clone(), entry.node.to_outline())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn setting_the_default_agent_changes_nothing_else() {
        for (source, expected) in [
            ("", "agent_tool: pi\n"),
            ("# é\nllm: {api_key: k} # why", "# é\nllm: {api_key: k} # why\nagent_tool: pi\n"),
            (
                "\u{feff}# é\r\nharness: 'codex' # why\r\nnew: 1\r\n",
                "\u{feff}# é\r\nharness: pi # why\r\nnew: 1\r\n",
            ),
            ("{agent_tool: claude, a: b}", "{agent_tool: pi, a: b}"),
            ("agent_tool:\na: b\n", "agent_tool: pi\na: b\n"),
        ] {
            assert_eq!(with_default_agent(source, "pi").unwrap(), expected);
        }
        for uneditable in ["{a: b}", "a: [", "- a", "agent: &x a\nother: *x"] {
            assert!(with_default_agent(uneditable, "pi").is_err(), "{uneditable}");
        }
    }
}
