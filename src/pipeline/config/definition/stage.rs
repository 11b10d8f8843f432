//! Parses one stage of a pipeline file, including its contract (the rules for its result file).

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::placeholders::KnownPlaceholders;
use super::{IterationCap, Stage, StageAction, find_stage_index, on_failure};
use crate::error::Error;
use crate::model::text;
use crate::pipeline::config::agent_preferences::AgentPreferences;
use crate::pipeline::config::command::StageCommand;
use crate::pipeline::config::contract::{self, Contract, ContractRoute, FieldDescription};
use crate::pipeline::config::field_names;
use crate::pipeline::config::pattern::{self, PathPattern};
use crate::pipeline::config::run_limits::{BUDGET_KEYS, LIMIT_KEYS, parse_limits};
use crate::pipeline::config::status::StatusMeaning;
use crate::pipeline::config::template::Template;
use crate::pipeline::config::yaml_reader::{Severity, YamlField, YamlMap};

/// The keys that any stage may have, in addition to [`LIMIT_KEYS`].
const COMMON_KEYS: [&str; 7] =
    ["name", "command", "on_failure", "max_retries", "next_stage", "cleanup", "backup_artifacts"];
/// The keys that a stage with a `command` cannot have, in addition to [`AgentPreferences::KEYS`].
const AGENT_ONLY_KEYS: [&str; 10] = [
    "implements",
    "read_only",
    "prompt",
    "prompt_template",
    "contract",
    "max_iterations",
    "max_iterations_next_stage",
    "reset_iterations",
    "read_only_paths",
    "keep_artifacts",
];
const CONTRACT_KEYS: [&str; 5] =
    ["routes", "fields", "field_definitions", "field_descriptions", "required_tasks"];
/// The contract keys of older pipeline files. They are recognized only to be rejected with a hint.
const RETIRED_CONTRACT_KEYS: [&str; 5] =
    ["allowed_statuses", "artifact_path", "artifact_kind", "input_bindings", "prompt_file"];
const ROUTE_KEYS: [&str; 5] =
    ["next_stage", "injections", "description", "ignore_max_iterations", "fail"];

const DEFAULT_PROMPT: &str =
    "Carry out the stage \"{stage_name}\" of this objective:\n\n{objective}";
const DEFAULT_MAX_ATTEMPTS: u32 = 3;
/// The limit on the length of a stage's name, which becomes part of file names.
const MAX_NAME_BYTES: usize = 200;

/// A parser for one item of the `stages` list. It reports each problem as a diagnostic and carries
/// on, so that the user sees all problems at once.
pub struct StageParser<'a> {
    /// The item as a whole, for diagnostics that are not about one of its keys.
    field: YamlField<'a>,
    map: YamlMap<'a>,
}

/// Returns the name of each stage, and reports the names that are missing, invalid or duplicated.
/// A missing name is returned as an empty string, so that the indexes match those of `parsers`.
pub fn parse_stage_names<'a>(parsers: &[StageParser<'a>]) -> Vec<&'a str> {
    let mut names = Vec::new();
    for parser in parsers {
        let name = parser.parse_name(&names);
        names.push(name);
    }
    names
}

impl<'a> StageParser<'a> {
    /// Creates a parser for the list item `field`, and reports its unknown keys.
    pub fn new(mut field: YamlField<'a>) -> Self {
        // A list item has no key of its own for diagnostics to show.
        field.name = "stages[]";
        let known_keys = [
            &COMMON_KEYS[..],
            &AGENT_ONLY_KEYS,
            &AgentPreferences::KEYS,
            &LIMIT_KEYS,
            &BUDGET_KEYS,
        ]
        .concat();
        Self { field, map: field.map_with_keys(&known_keys) }
    }

    fn parse_name(&self, earlier_names: &[&str]) -> &'a str {
        let Some(field) = self.map.get("name") else {
            self.field.report_fatal("a stage has no `name`", "start it with `- name: …`");
            return "";
        };
        let name = field.non_blank_text().unwrap_or_default();
        if !is_safe_in_file_name(name) {
            field.report_fatal(
                "a stage's name has to be usable as a file name",
                format!("use at most {MAX_NAME_BYTES} bytes, with no `/`, `\\` or `..`"),
            );
        } else if !name.is_empty() && earlier_names.contains(&name) {
            field.report_fatal(format!("two stages are named `{name}`"), "rename one");
        }
        name
    }

    /// Parses everything but the name and the contract, and returns the finished stage. `names` are
    /// the names of all stages, and `stage_index` is this stage's index among them.
    pub fn build(
        &self,
        stage_index: usize,
        names: &[&str],
        contract: Option<Contract>,
        placeholders: &KnownPlaceholders,
    ) -> Stage {
        self.report_misplaced_keys();
        if self.map.get("contract").is_some()
            && let Some(field) = self.map.get("next_stage")
        {
            field.report_fatal(
                "a stage with a `contract` leads where its routes say",
                "move `next_stage` into a route",
            );
        }
        let iteration_cap = self.parse_iteration_cap(stage_index, names);
        let action = self.parse_action(placeholders);
        // Despite its name, `max_retries` includes the first attempt, so its minimum is 1.
        let max_attempts = self.map.get("max_retries").and_then(|field| field.number(1));
        // A failure that is handed to another stage is not worth repeating first.
        let default_attempts =
            if self.map.get("on_failure").is_some() { 1 } else { DEFAULT_MAX_ATTEMPTS };
        Stage {
            name: names[stage_index].to_owned(),
            // An invalid action has been reported as fatal, so the empty prompt is never run.
            action: action.unwrap_or(StageAction::Prompt(Template::default())),
            max_attempts: max_attempts.unwrap_or(default_attempts),
            next_stage: self.parse_next_stage("next_stage", stage_index, names),
            contract,
            iteration_cap,
            reset_iterations: self.parse_reset_iterations(stage_index, names),
            implements: self.is_set("implements"),
            is_read_only: self.is_set("read_only"),
            read_only_paths: self.parse_patterns("read_only_paths"),
            keep_artifacts: self.parse_patterns("keep_artifacts"),
            backup_artifacts: self.parse_patterns("backup_artifacts"),
            cleanup: self.parse_cleanup(),
            agent_preferences: AgentPreferences::parse(&self.map),
            limits: parse_limits(&self.map),
            reachability: Default::default(),
        }
    }

    fn is_set(&self, key: &str) -> bool {
        self.map.get(key).and_then(YamlField::boolean) == Some(true)
    }

    /// Reports the known keys that this stage cannot have.
    fn report_misplaced_keys(&self) {
        for field in BUDGET_KEYS.iter().filter_map(|key| self.map.get(key)) {
            let message = format!("`{}` is for the whole run, and not for one stage", field.name);
            field.report_fatal(message, "move it under `limits:` at the top level");
        }
        if self.map.get("command").is_none()
            && let Some(field) = self.map.get("on_failure")
        {
            let hint = "give an agent's stage a `contract` with a route for a failure";
            field.report_fatal("only a stage with a `command` can have `on_failure`", hint);
        }
        if self.is_set("implements") && self.is_set("read_only") {
            self.field
                .report_fatal("a stage with `implements` cannot be `read_only`", "remove one");
        }
    }

    /// Returns the contract that stands for the stage's `on_failure`, if it has one.
    fn parse_on_failure(&self, stage_index: usize, names: &[&str]) -> Option<Contract> {
        let field = self.map.get("on_failure")?;
        let failure_stage = parse_stage_reference(field, names)?;
        if failure_stage == stage_index {
            field.report_fatal("`on_failure` cannot name its own stage", "use `max_retries`");
        }
        // A stage that is listed next in order to mend a failure has nothing to do after a success.
        let is_listed_next = failure_stage == stage_index + 1;
        let preceding_index = if is_listed_next { failure_stage } else { stage_index };
        let next_stage = self.parse_next_stage("next_stage", preceding_index, names);
        Some(on_failure::contract(next_stage, failure_stage))
    }

    /// Returns the index of the stage that `key` names. Without that key, returns the next stage in
    /// the list, or `None` for the last stage.
    fn parse_next_stage(&self, key: &str, stage_index: usize, names: &[&str]) -> Option<usize> {
        if let Some(field) = self.map.get(key) {
            return parse_stage_reference(field, names);
        }
        let following = stage_index + 1;
        (following < names.len()).then_some(following)
    }

    /// Returns the stage's iteration cap, or `None` if `max_iterations` is unset or zero.
    fn parse_iteration_cap(&self, stage_index: usize, names: &[&str]) -> Option<IterationCap> {
        let max_iterations = self.map.get("max_iterations").and_then(|field| field.number(0));
        let next_stage = self.parse_next_stage("max_iterations_next_stage", stage_index, names);
        if next_stage == Some(stage_index)
            && let Some(field) = self.map.get("max_iterations_next_stage")
        {
            field.report_fatal(
                "a cap cannot lead back to its own stage",
                "name the stage that follows the loop",
            );
        }
        match max_iterations {
            None | Some(0) => None,
            Some(max_iterations) => Some(IterationCap { max_iterations, next_stage }),
        }
    }

    fn parse_reset_iterations(&self, stage_index: usize, names: &[&str]) -> Vec<usize> {
        let mut indexes = Vec::new();
        for (field, _) in self.map.unique_strings("reset_iterations") {
            let Some(index) = parse_stage_reference(field, names) else { continue };
            if index == stage_index {
                field.report_fatal("a stage cannot reset its own iterations", "remove its name");
            }
            indexes.push(index);
        }
        indexes
    }

    /// Returns the stage's command or prompt, or `None` if the command or prompt is invalid. A
    /// stage whose prompt is missing or blank gets [`DEFAULT_PROMPT`].
    fn parse_action(&self, placeholders: &KnownPlaceholders) -> Option<StageAction> {
        if let Some(field) = self.map.get_including_null("command") {
            return self.parse_command(field, placeholders).map(StageAction::Command);
        }
        if let Some(field) = self.map.get_aliased(&["prompt", "prompt_template"]) {
            let is_blank = field.node.text().is_some_and(|text| text.trim().is_empty());
            if !is_blank {
                return placeholders.parse_template(field).map(StageAction::Prompt);
            }
        }
        Some(StageAction::Prompt(Template::parse(DEFAULT_PROMPT, |_| true)))
    }

    /// Parses the stage's `command`, and reports the keys that only make sense for an agent.
    fn parse_command(
        &self,
        field: YamlField<'_>,
        placeholders: &KnownPlaceholders,
    ) -> Option<StageCommand> {
        for key in AGENT_ONLY_KEYS.iter().chain(&AgentPreferences::KEYS) {
            if let Some(agent_field) = self.map.get(key) {
                agent_field.report_fatal(
                    format!("a stage with a `command` cannot have `{key}`"),
                    "split it into two stages",
                );
            }
        }
        // This call only rejects a blank command. The template is parsed from the untrimmed text.
        field.non_blank_text()?;
        let template = placeholders.parse_template(field)?;
        field.ok_or_report(StageCommand::new(&template))
    }

    fn parse_patterns(&self, key: &str) -> Vec<PathPattern> {
        let mut patterns = Vec::new();
        for (field, text) in self.map.unique_strings(key) {
            if let Some(pattern) = field.ok_or_report(PathPattern::try_from(text.to_owned())) {
                patterns.push(pattern);
            }
        }
        patterns
    }

    fn parse_cleanup(&self) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        for (field, text) in self.map.unique_strings("cleanup") {
            let Some(path) = field.ok_or_report(pattern::parse_relative_path(text)) else {
                continue;
            };
            if path.iter().any(|component| component == ".git") {
                field.report_fatal("`cleanup` would empty a Git directory", "remove this path");
            } else if text.contains('*') {
                let error = Error::invalid("`cleanup` takes paths, so `*` matches nothing");
                field.report(Severity::Suspect, error.hint("name the folder to empty"));
            }
            paths.push(path);
        }
        paths
    }

    /// Parses the stage's contract, if it has one. `names` are the names of all stages, and
    /// `stage_index` is this stage's index among them.
    pub fn parse_contract(&self, stage_index: usize, names: &[&str]) -> Option<Contract> {
        let Some(field) = self.map.get("contract") else {
            return self.parse_on_failure(stage_index, names);
        };
        let map = field.map_with_keys(&[CONTRACT_KEYS, RETIRED_CONTRACT_KEYS].concat());
        for key in RETIRED_CONTRACT_KEYS {
            if let Some(retired_field) = map.get_including_null(key) {
                retired_field.report_fatal(
                    format!("`{key}` is no longer a key"),
                    "remove it: `routes` says it all",
                );
            }
        }
        let route_fields = map.get("routes").map(YamlField::entries).unwrap_or_default();
        if route_fields.is_empty() {
            field.report_fatal(
                "a contract needs `routes`",
                "add one for each status, as in `routes: {approved: {}}`",
            );
        }

        let fields = parse_field_descriptions(&map);
        let routes =
            route_fields.into_iter().map(|field| parse_route(field, stage_index, names)).collect();
        let tasks = map.unique_strings("required_tasks");
        let required_tasks = tasks.into_iter().map(|(_, task)| task.to_owned()).collect();
        Some(Contract { routes, fields, required_tasks })
    }
}

fn is_safe_in_file_name(name: &str) -> bool {
    name.len() <= MAX_NAME_BYTES
        && !name.contains(['/', '\\'])
        && !name.contains("..")
        && !name.contains(char::is_control)
}

/// Returns the index of the stage that `field` names, or reports that there is no such stage.
fn parse_stage_reference(field: YamlField<'_>, names: &[&str]) -> Option<usize> {
    let name = field.non_blank_text()?;
    field.ok_or_report(find_stage_index(names, name))
}

/// Parses one entry of `routes`. The entry's key is the route's status.
fn parse_route(field: YamlField<'_>, stage_index: usize, names: &[&str]) -> ContractRoute {
    let map = field.map_with_keys(&ROUTE_KEYS);
    let next_stage = map.get("next_stage").and_then(|field| parse_stage_reference(field, names));

    let mut ignores_iteration_cap = false;
    if let Some(flag) = map.get("ignore_max_iterations") {
        ignores_iteration_cap = flag.boolean() == Some(true);
        if ignores_iteration_cap && next_stage == Some(stage_index) {
            flag.report_fatal(
                "a route to its own stage cannot ignore the cap",
                "remove `ignore_max_iterations`",
            );
        }
    }

    // A typo in `next_stage` or `fail` would turn the route into a successful end of the run.
    let ends_run = next_stage.is_none();
    if ends_run && field.entries().iter().any(|entry| is_misspelled_route_key(entry, names)) {
        field.report_fatal(
            format!("the route `{}` would end the run, which looks unintended", field.name),
            "correct its unknown key",
        );
    }
    let status = field.name.trim();
    if status.is_empty() {
        field.report_fatal("a route has no status", "give it one, such as `approved`");
    }

    let description = parse_description_text(&map);
    let injected_fields = parse_injected_fields(&map);
    let fail = map.get("fail").and_then(YamlField::boolean);
    ContractRoute {
        status: status.to_owned(),
        next_stage,
        description,
        injected_fields,
        ignores_iteration_cap,
        meaning: StatusMeaning::classify(status, fail, ends_run),
    }
}

/// Returns whether `entry` has an unknown key that was probably meant as `next_stage` or `fail`,
/// because the key resembles one of them or because its value is the name of a stage.
fn is_misspelled_route_key(entry: &YamlField<'_>, stage_names: &[&str]) -> bool {
    if ROUTE_KEYS.contains(&entry.name) {
        return false;
    }
    text::closest_match(entry.name, ["next_stage", "fail"]).is_some()
        || entry.node.text().is_some_and(|value| stage_names.contains(&value))
}

/// Reads a route's `injections`, and reports the fields that the contract reserves for itself.
fn parse_injected_fields(route: &YamlMap<'_>) -> Vec<String> {
    let reserved_keys =
        [contract::STATUS_FIELD, contract::COMPLETED_TASKS_FIELD].map(field_names::field_key);
    let mut names = Vec::new();
    for (field, name) in route.unique_strings("injections") {
        if reserved_keys.contains(&field_names::field_key(name)) {
            field.report_fatal(
                format!("`{name}` cannot be injected"),
                "remove it, or name the field otherwise",
            );
        }
        names.push(name.to_owned());
    }
    names
}

/// Reads the descriptions of a contract's fields, keyed by [`field_names::field_key`]. If a field is
/// described under both `field_descriptions` and `fields`, `fields` wins.
fn parse_field_descriptions(contract: &YamlMap<'_>) -> BTreeMap<String, FieldDescription> {
    let sections = [
        contract.get("field_descriptions"),
        contract.get_aliased(&["fields", "field_definitions"]),
    ];
    let mut descriptions = BTreeMap::new();
    for section in sections.into_iter().flatten() {
        for field in section.entries() {
            descriptions.insert(field_names::field_key(field.name), parse_field_description(field));
        }
    }
    descriptions
}

/// Parses one field's description, which is either plain text or a map that may add examples.
fn parse_field_description(field: YamlField<'_>) -> FieldDescription {
    if let Some(text) = field.node.text() {
        return FieldDescription { text: text.trim().to_owned(), examples: Vec::new() };
    }
    let map = field.map_with_keys(&["description", "example", "examples"]);
    let mut examples = Vec::new();
    if let Some(example) = map.get("example") {
        examples.push(example.node.to_outline());
    }
    if let Some(list) = map.get("examples") {
        examples.extend(list.items().iter().map(|example| example.node.to_outline()));
    }
    FieldDescription { text: parse_description_text(&map), examples }
}

/// Returns the trimmed text under the key `description`, or an empty string if there is none.
fn parse_description_text(map: &YamlMap<'_>) -> String {
    let text = map.get("description").and_then(YamlField::text).unwrap_or_default();
    text.trim().to_owned()
}
