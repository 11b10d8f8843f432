//! Defines a stage's contract: what the stage's artifact (its YAML result file) has to contain.
//! Validates artifacts, and renders the guidance that tells the agent how to write one.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use super::status::StatusMeaning;
use super::yaml::{self, Node};
use super::{field_names, yaml_comments};
use crate::model::{limits, text};

/// The artifact field that selects a route.
pub const STATUS_FIELD: &str = "status";
/// The artifact field in which the agent lists the required tasks that it has done.
pub const COMPLETED_TASKS_FIELD: &str = "Completed Tasks";

/// The limit on the total size of the fields that a route injects. The next prompt may hold the
/// fields twice: in a placeholder, and in the handoff (the section that lists them). With a quarter
/// of the limit on prompts for each copy, half is left for the rest of the prompt.
const MAX_HANDOFF_BYTES: usize = limits::PROMPT_BYTES.max / 4;
/// The length to which an unknown status is truncated in an error message.
const MAX_SHOWN_STATUS_CHARS: usize = 80;

/// The rules that a stage's artifact has to meet.
#[derive(Debug, Clone)]
pub struct Contract {
    /// The allowed statuses, each with the stage that it leads to.
    pub routes: Vec<ContractRoute>,
    /// The descriptions of the artifact's fields, keyed by [`field_names::field_key`].
    pub fields: BTreeMap<String, FieldDescription>,
    /// The tasks that every artifact has to list under [`COMPLETED_TASKS_FIELD`].
    pub required_tasks: Vec<String>,
}

/// One status that an artifact may report, and what follows from it.
#[derive(Debug, Clone)]
pub struct ContractRoute {
    pub status: String,
    /// The index of the stage that runs next, or `None` if this route ends the run.
    pub next_stage: Option<usize>,
    /// The explanation of the status that the agent is given. It may be empty.
    pub description: String,
    /// The fields that the artifact needs for this route. They are injected into (added to) the
    /// next stage's prompt.
    pub injected_fields: Vec<String>,
    /// Whether the run follows this route even after the stage has reached its iteration cap.
    pub ignores_iteration_cap: bool,
    /// What the status means for the run's exit code.
    pub meaning: StatusMeaning,
}

/// The explanation of an artifact field that the agent is given.
#[derive(Debug, Clone)]
pub struct FieldDescription {
    pub text: String,
    pub examples: Vec<String>,
}

/// An artifact that meets its contract.
#[derive(Debug, Clone)]
pub struct Artifact<'a> {
    /// The route that the artifact's status selects.
    pub route: &'a ContractRoute,
    /// The YAML as the agent wrote it.
    pub source: String,
    /// The text of each top-level field, keyed by [`field_names::field_key`].
    pub fields: BTreeMap<String, String>,
}

impl ContractRoute {
    /// Returns whether the run cannot be a success while this is its stage's most recent status.
    pub fn blocks_success(&self) -> bool {
        matches!(self.meaning, StatusMeaning::Failure | StatusMeaning::Undeclared)
    }

    /// Returns the size of the values in `fields` that this route passes to the next stage.
    fn handoff_bytes(&self, fields: &BTreeMap<String, String>) -> usize {
        self.injected_fields
            .iter()
            .filter_map(|name| fields.get(&field_names::field_key(name)))
            .map(String::len)
            .sum()
    }
}

impl Contract {
    /// Returns whether `route` blocks success, or is chosen over a route that means success.
    pub fn rejects_with(&self, route: &ContractRoute) -> bool {
        let is_success = |route: &ContractRoute| route.meaning == StatusMeaning::Success;
        route.blocks_success() || (!is_success(route) && self.routes.iter().any(is_success))
    }

    /// Parses `source` and checks it against the contract. The error is written for the agent, and
    /// lists the problems that the agent has to fix.
    pub fn validate_artifact(&self, source: String) -> Result<Artifact<'_>, String> {
        let root = yaml::parse(&source)
            .map_err(|error| format!("it is not valid YAML: {}", error.message))?;
        let route = self.select_route(&root)?;

        // YAML reads the `#12` in `Fix issue #12` as a comment, so such text is restored.
        let mut restored = root.clone();
        yaml_comments::restore_trailing_comments(&mut restored, &source);
        let fields: BTreeMap<_, _> = restored
            .entries()
            .iter()
            .map(|entry| (field_names::field_key(&entry.key), entry.node.to_outline()))
            .collect();

        let mut problems = Vec::new();
        for name in &route.injected_fields {
            let value = fields.get(&field_names::field_key(name));
            if value.is_none_or(String::is_empty) {
                problems.push(format!("`{}` needs text under `{name}`", route.status));
            }
        }
        if let Some(line) = yaml_comments::first_line_with_dropped_text(&restored, &source) {
            problems.push(format!(
                "YAML drops text at the `#`, `&` or `!` on line {line}; put the whole value in \
                 quotes or in a block after `|`, and write no comments"
            ));
        }
        for task in self.missing_tasks(&root) {
            let task = yaml::quote_scalar(task);
            problems.push(format!("the list `{COMPLETED_TASKS_FIELD}` lacks {task}"));
        }
        if route.handoff_bytes(&fields) > MAX_HANDOFF_BYTES {
            problems.push(format!(
                "it hands on more than {} KiB; put the detail in a file, and name that",
                MAX_HANDOFF_BYTES / 1024
            ));
        }

        if !problems.is_empty() {
            return Err(problems.join("; "));
        }
        Ok(Artifact { route, source, fields })
    }

    /// Returns the required tasks that the artifact does not list as completed. Differences in
    /// whitespace are ignored.
    fn missing_tasks(&self, root: &Node) -> impl Iterator<Item = &String> {
        let completed: BTreeSet<_> = field_values(root, COMPLETED_TASKS_FIELD)
            .flat_map(Node::items)
            .map(|task| text::one_line(&task.to_outline()))
            .collect();
        self.required_tasks.iter().filter(move |task| !completed.contains(&text::one_line(task)))
    }

    /// Returns the route that the artifact's status selects. The artifact may give its status under
    /// several spellings of the key, as long as they all select the same route.
    fn select_route(&self, root: &Node) -> Result<&ContractRoute, String> {
        let quoted_statuses: Vec<_> =
            self.routes.iter().map(|route| format!("`{}`", route.status)).collect();
        let allowed = quoted_statuses.join(", ");

        let mut statuses = field_values(root, STATUS_FIELD).map(Node::to_outline);
        let Some(status) = statuses.next() else {
            return Err(format!("it has no `{STATUS_FIELD}`, which is one of {allowed}"));
        };
        let Some(index) = self.route_index(&status) else {
            let shown = text::truncate(&status, MAX_SHOWN_STATUS_CHARS);
            return Err(format!("its status is `{shown}`, and has to be one of {allowed}"));
        };
        if statuses.any(|other| self.route_index(&other) != Some(index)) {
            return Err("it gives two statuses that disagree".to_owned());
        }
        Ok(&self.routes[index])
    }

    /// Returns the index of the route for `status`. Letter case is ignored if no route matches
    /// exactly.
    fn route_index(&self, status: &str) -> Option<usize> {
        if let Some(index) = self.routes.iter().position(|route| route.status == status) {
            return Some(index);
        }
        let lowercase = status.to_lowercase();
        self.routes.iter().position(|route| route.status.to_lowercase() == lowercase)
    }

    /// Returns the smallest valid artifact that selects `route`. `value_of` supplies the text for a
    /// field's name.
    pub fn example_artifact(
        &self,
        route: &ContractRoute,
        value_of: impl Fn(&str) -> String,
    ) -> String {
        let mut example = format!("{STATUS_FIELD}: {}\n", yaml::quote_scalar(&route.status));
        for name in &route.injected_fields {
            let key = yaml::quote_scalar(name);
            let indented_value = value_of(name).replace('\n', "\n  ");
            let _ = writeln!(example, "{key}: |\n  {indented_value}");
        }
        if !self.required_tasks.is_empty() {
            let _ = writeln!(example, "{COMPLETED_TASKS_FIELD}:");
        }
        for task in &self.required_tasks {
            let _ = writeln!(example, "  - {}", yaml::quote_scalar(task));
        }
        example
    }

    /// Renders the part of the prompt that tells the agent to write its artifact to `path`, with an
    /// example for each route.
    pub fn render_guidance(&self, path: &str) -> String {
        let mut guidance = format!(
            "When the work of this stage is done, and not before, write its result to the YAML \
             file `{path}`. The pipeline reads that file and not your reply. Choose the one \
             status below that is true, even if it is not the one hoped for, and write the file \
             in the form shown for it, with your own text in place of each <…>.\n"
        );
        if !self.required_tasks.is_empty() {
            let _ = writeln!(
                guidance,
                "\nThe tasks under `{COMPLETED_TASKS_FIELD}` are part of the work: do each, and \
                 then list it word for word."
            );
        }
        for route in &self.routes {
            let example =
                self.example_artifact(route, |name| format!("<{}>", self.describe_field(name)));
            let _ = write!(guidance, "\n`{}`", route.status);
            if !route.description.is_empty() {
                let _ = write!(guidance, ": {}", route.description);
            }
            let _ = write!(guidance, "\n```yaml\n{example}```\n");
        }
        guidance
    }

    /// Returns a field's description, or its name if it has none, followed by its examples.
    fn describe_field(&self, name: &str) -> String {
        let Some(field) = self.fields.get(&field_names::field_key(name)) else {
            return name.to_owned();
        };
        let mut description =
            if field.text.is_empty() { name.to_owned() } else { field.text.clone() };
        for example in &field.examples {
            let _ = write!(description, "\nFor example: {example}");
        }
        description
    }
}

/// Returns the value of every top-level entry whose key is a spelling of `field`.
fn field_values<'a>(root: &'a Node, field: &str) -> impl Iterator<Item = &'a Node> {
    let key = field_names::field_key(field);
    root.entries()
        .iter()
        .filter(move |entry| field_names::field_key(&entry.key) == key)
        .map(|entry| &entry.node)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pipeline::config::definition::load;

    fn parse_contract(yaml: &str) -> Contract {
        let (mut pipeline, _) = load("", &format!("stages: [{{name: A, contract: {yaml}}}]"));
        pipeline.stages.remove(0).contract.unwrap()
    }

    #[test]
    fn validates_artifacts_in_any_spelling_of_their_keys() {
        let contract = parse_contract(
            "{routes: {yes: {}, no: {injections: [Required Changes]}, Ok: {}, OK: {}}}",
        );
        for (source, expected) in [
            ("status: yes\nwhen: 2026-01-02", Ok("yes")),
            ("Status: YES\nstatus: yes", Ok("yes")),
            ("status: OK", Ok("OK")),
            ("status: no\nrequired_changes: [a, b]", Ok("no")),
            ("status: yes\nStatus: OK", Err("two statuses")),
            ("status: no\nRequired Changes: ' '", Err("needs text under `Required Changes`")),
            ("status: no\nRequired Changes: []", Err("needs text")),
            ("status: maybe", Err("has to be one of `yes`, `no`")),
            ("- status: yes", Err("no `status`")),
            ("status: yes: no", Err("not valid YAML")),
        ] {
            match (contract.validate_artifact(source.to_owned()), expected) {
                (Ok(artifact), Ok(status)) => assert_eq!(artifact.route.status, status),
                (Err(reason), Err(fragment)) => assert!(reason.contains(fragment), "{reason}"),
                (result, _) => panic!("{source}: {result:?}"),
            }
        }
    }

    #[test]
    fn the_example_is_valid_only_while_it_lists_every_required_task() {
        let contract = parse_contract(
            "{required_tasks: ['Read: it', Run it], routes: {'a: b': {injections: [问题, '#2']}}}",
        );
        let example = contract.example_artifact(&contract.routes[0], |_| "one\ntwo".to_owned());

        let artifact = contract.validate_artifact(example.clone()).unwrap();
        assert_eq!(artifact.fields["问题"], "one\ntwo");

        let reason = contract.validate_artifact(example.replace("Run it", "Ran it")).unwrap_err();
        assert_eq!(reason, "the list `Completed Tasks` lacks Run it");
    }

    #[test]
    fn text_after_a_hash_is_kept_or_the_artifact_is_rejected() {
        let contract = parse_contract("{routes: {ok: {}}}");
        let read_findings = |yaml: &str| {
            let source = format!("# Result\nstatus: ok # fine\nFindings:{yaml}\n");
            contract.validate_artifact(source).map(|artifact| artifact.fields["findings"].clone())
        };
        for (yaml, expected) in [
            (" Fix issue #12 and #13", "Fix issue #12 and #13"),
            (" Fix\n  issue  #12", "Fix issue  #12"),
            (" 3 # é", "3 # é"),
            ("\n  - Fix #12\n  - a: b #13", "- Fix #12\n- a: b #13"),
            (" \"Fix #12 & more!\"", "Fix #12 & more!"),
            (" \"Fix\" # a comment\n# The end", "Fix"),
            (" |\n  # Title\n  - #12\n  a: #13", "# Title\n- #12\na: #13"),
        ] {
            assert_eq!(read_findings(yaml).as_deref(), Ok(expected), "{yaml}");
        }
        for yaml in [
            " #12 is broken",
            "\n  - #12\n  - b",
            "\n  # Title\n  Text",
            " Fix\n#12",
            "\n## Bugs\n- a",
            " &mut self",
            " \"Foo\" #12 is broken",
        ] {
            assert!(read_findings(yaml).unwrap_err().contains("YAML drops text"), "{yaml}");
        }
    }
}
