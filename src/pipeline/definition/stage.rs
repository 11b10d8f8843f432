//! Reads one stage of a pipeline file, with its contract.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::load::{LIMIT_KEYS, parse_limits};
use super::placeholders::KnownPlaceholders;
use super::{IterationCap, Stage, StageAction, find_stage_index};
use crate::error::Error;
use crate::model::text;
use crate::pipeline::agent_selection::AgentPreferences;
use crate::pipeline::command::StageCommand;
use crate::pipeline::context;
use crate::pipeline::contract::{self, Contract, ContractRoute, FieldDescription};
use crate::pipeline::pattern::{self, PathPattern};
use crate::pipeline::status::StatusMeaning;
use crate::pipeline::template::Template;
use crate::pipeline::yaml_reader::{Severity, YamlField, YamlMap};

const KEYS: [&str; 6] =
    ["name", "command", "max_retries", "next_stage", "cleanup", "backup_artifacts"];
/// The keys that a `command` cannot have, beside [`Wishes::KEYS`].
const AGENT_KEYS: [&str; 8] = [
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
const RETIRED_CONTRACT_KEYS: [&str; 5] =
    ["allowed_statuses", "artifact_path", "artifact_kind", "input_bindings", "prompt_file"];
const ROUTE_KEYS: [&str; 5] =
    ["next_stage", "injections", "description", "ignore_max_iterations", "fail"];

const DEFAULT_PROMPT: &str =
    "Carry out the stage \"{stage_name}\" of this objective:\n\n{objective}";
const DEFAULT_ATTEMPTS: u32 = 3;
/// A name becomes part of file names.
const NAME_BYTES: usize = 200;

pub struct StageParser<'a> {
    field: YamlField<'a>,
    map: YamlMap<'a>,
}

pub fn parse_stage_names<'a>(drafts: &[StageParser<'a>]) -> Vec<&'a str> {
    let mut names = Vec::new();
    for StageParser { field, map } in drafts {
        let name = map.get("name").map(|field| (field, field.non_blank_text().unwrap_or_default()));
        match name {
            None => field.report_fatal("a stage has no `name`", "start it with `- name: …`"),
            Some((field, name))
                if name.contains(['/', '\\'])
                    || name.contains("..")
                    || name.contains(char::is_control)
                    || name.len() > NAME_BYTES =>
            {
                field.report_fatal(
                    "a stage's name has to serve as a file's name",
                    format!("use at most {NAME_BYTES} bytes, with no `/`, `\\` or `..`"),
                )
            }
            Some((field, name)) if !name.is_empty() && names.contains(&name) => {
                field.report_fatal(format!("two stages are named `{name}`"), "rename one")
            }
            Some(_) => {}
        }
        names.push(name.map_or("", |(_, name)| name));
    }
    names
}

impl<'a> StageParser<'a> {
    pub fn new(mut field: YamlField<'a>) -> Self {
        field.name = "stages[]";
        Self {
            field,
            map: field.map_with_keys(
                &[&KEYS[..], &AGENT_KEYS, &AgentPreferences::KEYS, &LIMIT_KEYS].concat(),
            ),
        }
    }

    pub fn build(
        &self,
        at: usize,
        names: &[&str],
        contract: Option<Contract>,
        placeholders: &KnownPlaceholders,
    ) -> Stage {
        let map = &self.map;
        let following = Some(at + 1).filter(|next| *next < names.len());
        let target = |key| map.get(key).map_or(following, |field| stage_named(field, names));
        if let Some(field) = map.get("next_stage").filter(|_| contract.is_some()) {
            field.report_fatal(
                "a stage with a `contract` leads where its routes say",
                "move `next_stage` into a route",
            );
        }
        let iterations =
            map.get("max_iterations").and_then(|field| field.number(0)).filter(|count| *count > 0);
        let after_cap = target("max_iterations_next_stage");
        if let Some(field) = map.get("max_iterations_next_stage").filter(|_| after_cap == Some(at))
        {
            field.report_fatal(
                "a cap cannot lead back to its own stage",
                "name the stage that follows the loop",
            );
        }
        let reset = |(field, _): (YamlField<'_>, _)| {
            let other = stage_named(field, names)?;
            if other == at {
                field.report_fatal("a stage cannot reset its own iterations", "remove its name");
            }
            Some(other)
        };
        Stage {
            name: names[at].to_owned(),
            action: self.work(placeholders).unwrap_or(StageAction::Prompt(Template::default())),
            max_attempts: map
                .get("max_retries")
                .and_then(|field| field.number(1))
                .unwrap_or(DEFAULT_ATTEMPTS),
            next_stage: target("next_stage"),
            contract,
            iteration_cap: iterations.map(|iterations| IterationCap {
                max_iterations: iterations,
                next_stage: after_cap,
            }),
            reset_iterations: map
                .unique_strings("reset_iterations")
                .into_iter()
                .filter_map(reset)
                .collect(),
            read_only_paths: self.patterns("read_only_paths"),
            keep_artifacts: self.patterns("keep_artifacts"),
            backup_artifacts: self.patterns("backup_artifacts"),
            cleanup: map.unique_strings("cleanup").into_iter().filter_map(cleanup_path).collect(),
            agent_preferences: AgentPreferences::parse(map),
            limits: parse_limits(map),
            reachability: Default::default(),
        }
    }

    fn work(&self, placeholders: &KnownPlaceholders) -> Option<StageAction> {
        if let Some(command) = self.map.get_including_null("command") {
            for other in
                AGENT_KEYS.iter().chain(&AgentPreferences::KEYS).filter_map(|key| self.map.get(key))
            {
                other.report_fatal(
                    format!("a stage with a `command` cannot have `{}`", other.name),
                    "split it into two stages",
                );
            }
            command.non_blank_text()?;
            return command
                .ok_or_report(StageCommand::new(&placeholders.parse_template(command)?))
                .map(StageAction::Command);
        }
        let prompt = self.map.get_aliased(&["prompt", "prompt_template"]);
        match prompt.filter(|field| field.node.text().is_none_or(|text| !text.trim().is_empty())) {
            Some(prompt) => placeholders.parse_template(prompt).map(StageAction::Prompt),
            None => Some(StageAction::Prompt(Template::parse(DEFAULT_PROMPT, |_| true))),
        }
    }

    fn patterns(&self, key: &str) -> Vec<PathPattern> {
        let pattern =
            |(field, text): (YamlField<'_>, &str)| field.ok_or_report(text.to_owned().try_into());
        self.map.unique_strings(key).into_iter().filter_map(pattern).collect()
    }

    pub fn parse_contract(&self, at: usize, names: &[&str]) -> Option<Contract> {
        let field = self.map.get("contract")?;
        let map = field.map_with_keys(&[CONTRACT_KEYS, RETIRED_CONTRACT_KEYS].concat());
        for retired in RETIRED_CONTRACT_KEYS.iter().filter_map(|key| map.get_including_null(key)) {
            retired.report_fatal(
                format!("`{}` is no longer a key", retired.name),
                "remove it: `routes` says it all",
            );
        }
        let routes = map.get("routes").map(YamlField::entries).unwrap_or_default();
        if routes.is_empty() {
            field.report_fatal(
                "a contract needs `routes`",
                "add one for each status, as in `routes: {approved: {}}`",
            );
        }
        let described =
            [map.get("field_descriptions"), map.get_aliased(&["fields", "field_definitions"])];
        let fields: BTreeMap<_, _> =
            described.into_iter().flatten().flat_map(YamlField::entries).map(description).collect();
        Some(Contract {
            routes: routes.into_iter().map(|field| route(field, at, names)).collect(),
            fields,
            required_tasks: map
                .unique_strings("required_tasks")
                .into_iter()
                .map(|(_, task)| task.to_owned())
                .collect(),
        })
    }
}

fn stage_named(field: YamlField<'_>, names: &[&str]) -> Option<usize> {
    field.ok_or_report(find_stage_index(names, field.non_blank_text()?))
}

fn cleanup_path((field, text): (YamlField<'_>, &str)) -> Option<PathBuf> {
    let path = field.ok_or_report(pattern::parse_relative_path(text))?;
    if path.iter().any(|part| part == ".git") {
        field.report_fatal("`cleanup` would empty a Git directory", "remove this path");
    } else if text.contains('*') {
        let glob = Error::invalid("`cleanup` takes paths, so `*` matches nothing");
        field.report(Severity::Suspect, glob.hint("name the folder to empty"));
    }
    Some(path)
}

fn route(field: YamlField<'_>, at: usize, names: &[&str]) -> ContractRoute {
    let map = field.map_with_keys(&ROUTE_KEYS);
    let next = map.get("next_stage").and_then(|field| stage_named(field, names));
    let ignores_cap =
        map.get("ignore_max_iterations").filter(|field| field.boolean() == Some(true));
    if let Some(field) = ignores_cap.filter(|_| next == Some(at)) {
        field.report_fatal(
            "a route to its own stage cannot ignore the cap",
            "remove `ignore_max_iterations`",
        );
    }
    // A slip in one of these keys would make the route a successful end.
    let is_slip = |entry: &YamlField<'_>| {
        !ROUTE_KEYS.contains(&entry.name)
            && (text::closest_match(entry.name, ["next_stage", "fail"]).is_some()
                || entry.node.text().is_some_and(|value| names.contains(&value)))
    };
    if next.is_none() && field.entries().iter().any(is_slip) {
        field.report_fatal(
            format!("the route `{}` would end the run, but looks meant otherwise", field.name),
            "correct its unknown key",
        );
    }
    if field.name.trim().is_empty() {
        field.report_fatal("a route has no status", "give it one, such as `approved`");
    }
    let injection = |(field, name): (YamlField<'_>, &str)| {
        if [contract::STATUS_FIELD, contract::COMPLETED_TASKS_FIELD]
            .map(context::field_key)
            .contains(&context::field_key(name))
        {
            field.report_fatal(
                format!("`{name}` cannot be injected"),
                "remove it, or name the field otherwise",
            );
        }
        name.to_owned()
    };
    ContractRoute {
        status: field.name.trim().to_owned(),
        next_stage: next,
        description: map
            .get("description")
            .and_then(YamlField::text)
            .unwrap_or_default()
            .trim()
            .to_owned(),
        injected_fields: map.unique_strings("injections").into_iter().map(injection).collect(),
        ignores_iteration_cap: ignores_cap.is_some(),
        meaning: StatusMeaning::classify(
            field.name.trim(),
            map.get("fail").and_then(YamlField::boolean),
            next.is_none(),
        ),
    }
}

fn description(field: YamlField<'_>) -> (String, FieldDescription) {
    let description = match field.node.text() {
        Some(text) => FieldDescription { text: text.trim().to_owned(), examples: Vec::new() },
        None => {
            let map = field.map_with_keys(&["description", "example", "examples"]);
            let examples = map.get("examples").map(YamlField::items).unwrap_or_default();
            FieldDescription {
                text: map
                    .get("description")
                    .and_then(YamlField::text)
                    .unwrap_or_default()
                    .trim()
                    .to_owned(),
                examples: map
                    .get("example")
                    .into_iter()
                    .chain(examples)
                    .map(|example| example.node.to_outline())
                    .collect(),
            }
        }
    };
    (context::field_key(field.name), description)
}
