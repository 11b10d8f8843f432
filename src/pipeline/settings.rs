//! The global config, `~/.cybervisor/config.yaml`, and the one that a project may have in its place.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::agent_selection::AgentPreferences;
use super::definition::{self, LifecycleHooks};
use super::verifier::VerifierConfig;
use super::yaml_reader::{Diagnostic, Severity, YamlField, YamlReader};
use crate::agent::Engine;
use crate::error::{Error, Result};
use crate::model::{limits, yaml};
use crate::sys::env::Env;
use crate::sys::fs;

pub const SETTINGS_FILE: &str = ".cybervisor/config.yaml";
const AGENT_KEYS: [&str; 3] = ["harness", "agent_tool", "agent"];
const KEYS: [&str; 6] =
    ["llm", "hooks", "model_effort", "stage_overrides", "stage_agents", "stage_models"];
/// For parts of the Python cybervisor that are not here.
const IDLE_KEYS: [&str; 6] =
    ["server", "mcp", "sandbox", "harnesses", "usage_recording", "usage_reporting"];

#[derive(Default)]
pub struct PipelineSettings {
    /// For every stage that has no wishes of its own.
    pub defaults: AgentPreferences,
    /// By stage, and by the iteration from which they hold.
    pub overrides: BTreeMap<String, BTreeMap<u32, AgentPreferences>>,
    pub hooks: LifecycleHooks,
    pub verifier: VerifierConfig,
    /// Every key that the files hold, used or not.
    pub secrets: Vec<String>,
    pub diagnostics: Vec<Diagnostic>,
}

impl PipelineSettings {
    pub fn load(env: &Env) -> Result<Self> {
        // A container's user may have no home.
        let users = users_file(env).ok().map(|file| Self::from_file(&file)).transpose()?;
        let mut users = users.flatten().unwrap_or_default();
        let projects =
            projects_file(env)?.map(|file| Self::from_file(&file)).transpose()?.flatten();
        users.verifier = VerifierConfig::merge(
            VerifierConfig::from_env(env),
            projects.as_ref().map(|settings| &settings.verifier),
            users.verifier,
        );
        let Some(projects) = projects else { return Ok(users) };
        Ok(Self {
            verifier: users.verifier,
            secrets: [users.secrets, projects.secrets].concat(),
            diagnostics: [users.diagnostics, projects.diagnostics].concat(),
            ..projects
        })
    }

    fn from_file(path: &Path) -> Result<Option<Self>> {
        let Some(source) = fs::read_text_if_exists(path, limits::CONFIG_FILE_BYTES)? else {
            return Ok(None);
        };
        let name = path.to_string_lossy();
        let reader = YamlReader::new(&name, &source);
        let root = reader.root().map_with_keys(&[&AGENT_KEYS[..], &KEYS, &IDLE_KEYS].concat());

        let mut overrides = BTreeMap::<_, BTreeMap<_, AgentPreferences>>::new();
        let by_stage = |key| root.get(key).map(YamlField::entries).unwrap_or_default();
        for field in by_stage("stage_overrides") {
            overrides.insert(field.name.to_owned(), schedule(field));
        }
        let mut amend = |key, part: fn(&mut AgentPreferences) -> &mut Option<String>| {
            for field in by_stage(key) {
                let value =
                    part(overrides.entry(field.name.to_owned()).or_default().entry(0).or_default());
                *value = value.take().or(field.non_blank_text().map(str::to_owned));
            }
        };
        amend("stage_agents", |wishes| &mut wishes.agent);
        amend("stage_models", |wishes| &mut wishes.model);

        let agent =
            AGENT_KEYS.iter().find_map(|key| root.get(key)).and_then(AgentPreferences::parse_agent);
        let effort = root.get("model_effort").and_then(AgentPreferences::parse_effort);
        let llm = root.get("llm").map(VerifierConfig::parse).unwrap_or_default();
        Ok(Some(Self {
            defaults: AgentPreferences { agent, effort, ..AgentPreferences::default() },
            overrides,
            hooks: definition::parse_hooks(&root),
            secrets: Vec::from_iter(llm.api_key.clone()),
            verifier: llm,
            diagnostics: reader.into_diagnostics(),
        }))
    }
}

fn schedule(field: YamlField<'_>) -> BTreeMap<u32, AgentPreferences> {
    let read = |field: YamlField<'_>, more: &[&str]| {
        let map = field.map_with_keys(&[&AgentPreferences::KEYS[..], more].concat());
        if let Some(goal) = map.get("goal").filter(|goal| goal.boolean() == Some(true)) {
            let ignored = Error::invalid("`goal` is ignored: Codex's goal mode is not used here");
            goal.report(
                Severity::Unsupported,
                ignored.hint("give the stage a contract to hold the agent to"),
            );
        }
        AgentPreferences::parse(&map)
    };
    let mut schedule = BTreeMap::from([(0, read(field, &["goal", "iterations"]))]);
    let later = field
        .entries()
        .into_iter()
        .filter(|entry| entry.name == "iterations")
        .flat_map(YamlField::entries);
    for field in later {
        match field.name.parse() {
            Ok(iteration @ 1..) => drop(schedule.insert(iteration, read(field, &["goal"]))),
            _ => field.report_fatal(
                format!("`{}` is not the number of an iteration", field.name),
                "use 1 or more",
            ),
        }
    }
    schedule
}

fn users_file(env: &Env) -> Result<PathBuf> {
    Ok(env.user_home()?.join(SETTINGS_FILE))
}

fn projects_file(env: &Env) -> Result<Option<PathBuf>> {
    let (file, users) = (
        env.cwd()?.join(SETTINGS_FILE),
        users_file(env).ok().map(|file| fs::canonicalize_lenient(&file)),
    );
    Ok(Some(file).filter(|file| file.exists() && Some(fs::canonicalize_lenient(file)) != users))
}

/// Makes `engine` the user's default. It answers the file, and that of the project if it outranks it.
pub fn set_default_agent(env: &Env, engine: Engine) -> Result<(PathBuf, Option<PathBuf>)> {
    let path = users_file(env)?;
    let _lock = fs::lock_dir(&path.with_file_name(""))?;
    let bytes = fs::read_if_exists(&path, limits::CONFIG_FILE_BYTES)?.unwrap_or_default();
    let source = String::from_utf8(bytes)
        .map_err(|_| Error::invalid("not UTF-8 text").hint("save the file as UTF-8"));
    let edited = source
        .and_then(|source| with_agent(&source, engine.name()))
        .map_err(|error| error.with_context(path.display()))?;
    fs::write_atomic(&path, edited.as_bytes())?;
    Ok((path, projects_file(env)?))
}

/// Changes the value alone, under whichever spelling the file uses, so that comments and other keys stay.
fn with_agent(source: &str, agent: &str) -> Result<String> {
    let (mark, source) = source.split_at(if source.starts_with('\u{feff}') { 3 } else { 0 });
    let parse = |source: &str| {
        yaml::parse(source).map_err(|error| Error::invalid(error.message).hint("correct the YAML"))
    };
    let before = parse(source)?;
    let present =
        AGENT_KEYS.iter().find_map(|key| before.entries().iter().find(|entry| entry.key == *key));
    let key = present.map_or("agent_tool", |entry| &entry.key);
    let newline = if source.contains("\r\n") { "\r\n" } else { "\n" };

    let mut edited = source.to_owned();
    match present {
        Some(entry) if !entry.node.span.is_empty() && entry.node.text().is_some() => {
            edited.replace_range(entry.node.span.clone(), agent)
        }
        Some(entry) => {
            let mut lines: Vec<_> = source.split_inclusive('\n').map(str::to_owned).collect();
            lines
                .iter_mut()
                .skip(entry.line - 1)
                .take(1)
                .for_each(|line| *line = format!("{key}: {agent}{newline}"));
            edited = lines.concat();
        }
        None if source.is_empty() || source.ends_with('\n') => {
            edited += &format!("{key}: {agent}{newline}")
        }
        None => edited += &format!("{newline}{key}: {agent}{newline}"),
    }

    let pairs = |root: &yaml::Node| {
        BTreeMap::from_iter(
            root.entries().iter().map(|entry| (entry.key.clone(), entry.node.to_outline())),
        )
    };
    let mut wanted = pairs(&before);
    wanted.insert(key.to_owned(), agent.to_owned());
    if !parse(&edited).is_ok_and(|after| pairs(&after) == wanted) {
        return Err(Error::invalid("it is laid out in a way that cannot be edited safely")
            .hint(format!("write `{key}: {agent}` in it yourself")));
    }
    Ok(format!("{mark}{edited}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn choosing_an_agent_changes_nothing_else() {
        for (before, after) in [
            ("", "agent_tool: pi\n"),
            ("# é\nllm: {api_key: k} # why", "# é\nllm: {api_key: k} # why\nagent_tool: pi\n"),
            (
                "\u{feff}# é\r\nharness: 'codex' # why\r\nnew: 1\r\n",
                "\u{feff}# é\r\nharness: pi # why\r\nnew: 1\r\n",
            ),
            ("{agent_tool: claude, a: b}", "{agent_tool: pi, a: b}"),
            ("agent_tool:\na: b\n", "agent_tool: pi\na: b\n"),
        ] {
            assert_eq!(with_agent(before, "pi").unwrap(), after);
        }
        for hopeless in ["{a: b}", "a: [", "- a", "agent: &x a\nother: *x"] {
            assert!(with_agent(hopeless, "pi").is_err(), "{hopeless}");
        }
    }
}
