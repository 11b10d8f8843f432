//! Reads one stage of a pipeline file, with its contract.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::load::{BRAKES, read_brakes};
use super::placeholders::Placeholders;
use super::{Cap, Stage, Work, position};
use crate::error::Error;
use crate::model::text;
use crate::pipeline::casting::Wishes;
use crate::pipeline::command::Command;
use crate::pipeline::context;
use crate::pipeline::contract::{self, Contract, Description, Route};
use crate::pipeline::pattern::{self, Pattern};
use crate::pipeline::reader::{Field, Map, Severity};
use crate::pipeline::status::Meaning;
use crate::pipeline::template::Template;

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

pub struct Draft<'a> {
    field: Field<'a>,
    map: Map<'a>,
}

pub fn names<'a>(drafts: &[Draft<'a>]) -> Vec<&'a str> {
    let mut names = Vec::new();
    for Draft { field, map } in drafts {
        let name = map.get("name").map(|field| (field, field.word().unwrap_or_default()));
        match name {
            None => field.refuse("a stage has no `name`", "start it with `- name: …`"),
            Some((field, name))
                if name.contains(['/', '\\'])
                    || name.contains("..")
                    || name.contains(char::is_control)
                    || name.len() > NAME_BYTES =>
            {
                field.refuse(
                    "a stage's name has to serve as a file's name",
                    format!("use at most {NAME_BYTES} bytes, with no `/`, `\\` or `..`"),
                )
            }
            Some((field, name)) if !name.is_empty() && names.contains(&name) => {
                field.refuse(format!("two stages are named `{name}`"), "rename one")
            }
            Some(_) => {}
        }
        names.push(name.map_or("", |(_, name)| name));
    }
    names
}

impl<'a> Draft<'a> {
    pub fn new(mut field: Field<'a>) -> Self {
        field.name = "stages[]";
        Self { field, map: field.map(&[&KEYS[..], &AGENT_KEYS, &Wishes::KEYS, &BRAKES].concat()) }
    }

    pub fn finish(
        &self,
        at: usize,
        names: &[&str],
        contract: Option<Contract>,
        placeholders: &Placeholders,
    ) -> Stage {
        let map = &self.map;
        let following = Some(at + 1).filter(|next| *next < names.len());
        let target = |key| map.get(key).map_or(following, |field| stage_named(field, names));
        if let Some(field) = map.get("next_stage").filter(|_| contract.is_some()) {
            field.refuse(
                "a stage with a `contract` leads where its routes say",
                "move `next_stage` into a route",
            );
        }
        let iterations =
            map.get("max_iterations").and_then(|field| field.number(0)).filter(|count| *count > 0);
        let after_cap = target("max_iterations_next_stage");
        if let Some(field) = map.get("max_iterations_next_stage").filter(|_| after_cap == Some(at))
        {
            field.refuse(
                "a cap cannot lead back to its own stage",
                "name the stage that follows the loop",
            );
        }
        let reset = |(field, _): (Field<'_>, _)| {
            let other = stage_named(field, names)?;
            if other == at {
                field.refuse("a stage cannot reset its own iterations", "remove its name");
            }
            Some(other)
        };
        Stage {
            name: names[at].to_owned(),
            work: self.work(placeholders).unwrap_or(Work::Prompt(Template::default())),
            max_retries: map
                .get("max_retries")
                .and_then(|field| field.number(1))
                .unwrap_or(DEFAULT_ATTEMPTS),
            next: target("next_stage"),
            contract,
            cap: iterations.map(|iterations| Cap { iterations, next: after_cap }),
            reset_iterations: map.words("reset_iterations").into_iter().filter_map(reset).collect(),
            read_only_paths: self.patterns("read_only_paths"),
            keep_artifacts: self.patterns("keep_artifacts"),
            backup_artifacts: self.patterns("backup_artifacts"),
            cleanup: map.words("cleanup").into_iter().filter_map(cleanup_path).collect(),
            wishes: Wishes::read(map),
            brakes: read_brakes(map),
            bearings: Default::default(),
        }
    }

    fn work(&self, placeholders: &Placeholders) -> Option<Work> {
        if let Some(command) = self.map.entry("command") {
            for other in AGENT_KEYS.iter().chain(&Wishes::KEYS).filter_map(|key| self.map.get(key))
            {
                other.refuse(
                    format!("a stage with a `command` cannot have `{}`", other.name),
                    "split it into two stages",
                );
            }
            command.word()?;
            return command
                .check(Command::new(&placeholders.template(command)?))
                .map(Work::Command);
        }
        let prompt = self.map.one_of(&["prompt", "prompt_template"]);
        match prompt.filter(|field| field.node.text().is_none_or(|text| !text.trim().is_empty())) {
            Some(prompt) => placeholders.template(prompt).map(Work::Prompt),
            None => Some(Work::Prompt(Template::parse(DEFAULT_PROMPT, |_| true))),
        }
    }

    fn patterns(&self, key: &str) -> Vec<Pattern> {
        let pattern = |(field, text): (Field<'_>, &str)| field.check(text.to_owned().try_into());
        self.map.words(key).into_iter().filter_map(pattern).collect()
    }

    pub fn contract(&self, at: usize, names: &[&str]) -> Option<Contract> {
        let field = self.map.get("contract")?;
        let map = field.map(&[CONTRACT_KEYS, RETIRED_CONTRACT_KEYS].concat());
        for retired in RETIRED_CONTRACT_KEYS.iter().filter_map(|key| map.entry(key)) {
            retired.refuse(
                format!("`{}` is no longer a key", retired.name),
                "remove it: `routes` says it all",
            );
        }
        let routes = map.get("routes").map(Field::entries).unwrap_or_default();
        if routes.is_empty() {
            field.refuse(
                "a contract needs `routes`",
                "add one for each status, as in `routes: {approved: {}}`",
            );
        }
        let described =
            [map.get("field_descriptions"), map.one_of(&["fields", "field_definitions"])];
        let fields: BTreeMap<_, _> =
            described.into_iter().flatten().flat_map(Field::entries).map(description).collect();
        Some(Contract {
            routes: routes.into_iter().map(|field| route(field, at, names)).collect(),
            fields,
            required_tasks: map
                .words("required_tasks")
                .into_iter()
                .map(|(_, task)| task.to_owned())
                .collect(),
        })
    }
}

fn stage_named(field: Field<'_>, names: &[&str]) -> Option<usize> {
    field.check(position(names, field.word()?))
}

fn cleanup_path((field, text): (Field<'_>, &str)) -> Option<PathBuf> {
    let path = field.check(pattern::relative(text))?;
    if path.iter().any(|part| part == ".git") {
        field.refuse("`cleanup` would empty a Git directory", "remove this path");
    } else if text.contains('*') {
        let glob = Error::invalid("`cleanup` takes paths, so `*` matches nothing");
        field.report(Severity::Suspect, glob.hint("name the folder to empty"));
    }
    Some(path)
}

fn route(field: Field<'_>, at: usize, names: &[&str]) -> Route {
    let map = field.map(&ROUTE_KEYS);
    let next = map.get("next_stage").and_then(|field| stage_named(field, names));
    let ignores_cap = map.get("ignore_max_iterations").filter(|field| field.flag() == Some(true));
    if let Some(field) = ignores_cap.filter(|_| next == Some(at)) {
        field.refuse(
            "a route to its own stage cannot ignore the cap",
            "remove `ignore_max_iterations`",
        );
    }
    // A slip in one of these keys would make the route a successful end.
    let is_slip = |entry: &Field<'_>| {
        !ROUTE_KEYS.contains(&entry.name)
            && (text::nearest(entry.name, ["next_stage", "fail"]).is_some()
                || entry.node.text().is_some_and(|value| names.contains(&value)))
    };
    if next.is_none() && field.entries().iter().any(is_slip) {
        field.refuse(
            format!("the route `{}` would end the run, but looks meant otherwise", field.name),
            "correct its unknown key",
        );
    }
    if field.name.trim().is_empty() {
        field.refuse("a route has no status", "give it one, such as `approved`");
    }
    let injection = |(field, name): (Field<'_>, &str)| {
        if [contract::STATUS, contract::COMPLETED_TASKS]
            .map(context::key)
            .contains(&context::key(name))
        {
            field.refuse(
                format!("`{name}` cannot be injected"),
                "remove it, or name the field otherwise",
            );
        }
        name.to_owned()
    };
    Route {
        status: field.name.trim().to_owned(),
        next,
        description: map
            .get("description")
            .and_then(Field::text)
            .unwrap_or_default()
            .trim()
            .to_owned(),
        injections: map.words("injections").into_iter().map(injection).collect(),
        ignores_cap: ignores_cap.is_some(),
        meaning: Meaning::of(
            field.name.trim(),
            map.get("fail").and_then(Field::flag),
            next.is_none(),
        ),
    }
}

fn description(field: Field<'_>) -> (String, Description) {
    let description = match field.node.text() {
        Some(text) => Description { text: text.trim().to_owned(), examples: Vec::new() },
        None => {
            let map = field.map(&["description", "example", "examples"]);
            let examples = map.get("examples").map(Field::items).unwrap_or_default();
            Description {
                text: map
                    .get("description")
                    .and_then(Field::text)
                    .unwrap_or_default()
                    .trim()
                    .to_owned(),
                examples: map
                    .get("example")
                    .into_iter()
                    .chain(examples)
                    .map(|example| example.node.outline())
                    .collect(),
            }
        }
    };
    (context::key(field.name), description)
}
