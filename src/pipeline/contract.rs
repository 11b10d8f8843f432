//! A stage's contract: what its artifact has to say, and the guidance that tells the agent so.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use super::status::StatusMeaning;
use super::{context, yaml_comments};
use crate::model::yaml::{self, Node};
use crate::model::{limits, text};

pub const STATUS_FIELD: &str = "status";
pub const COMPLETED_TASKS_FIELD: &str = "Completed Tasks";

/// It goes into the next prompt, perhaps twice: in a placeholder and as the handoff.
const HANDOFF_BYTES: usize = limits::PROMPT_BYTES.max / 4;

#[derive(Debug, Clone)]
pub struct Contract {
    pub routes: Vec<ContractRoute>,
    /// By [`context::key`].
    pub fields: BTreeMap<String, FieldDescription>,
    pub required_tasks: Vec<String>,
}

#[derive(Debug, Clone)]
pub struct ContractRoute {
    pub status: String,
    /// `None` ends the run.
    pub next_stage: Option<usize>,
    pub description: String,
    /// The fields that the artifact needs for this route, and that the next stage is handed.
    pub injected_fields: Vec<String>,
    pub ignores_iteration_cap: bool,
    pub meaning: StatusMeaning,
}

#[derive(Debug, Clone)]
pub struct FieldDescription {
    pub text: String,
    pub examples: Vec<String>,
}

/// An artifact that meets its contract.
#[derive(Debug, Clone)]
pub struct Artifact<'a> {
    pub route: &'a ContractRoute,
    pub source: String,
    /// By [`context::key`].
    pub fields: BTreeMap<String, String>,
}

impl ContractRoute {
    /// Returns whether the run is no success while this is its stage's last word.
    pub fn blocks_success(&self) -> bool {
        matches!(self.meaning, StatusMeaning::Failure | StatusMeaning::Undeclared)
    }
}

impl Contract {
    /// The error is for the agent, and says all that it has to mend.
    pub fn validate_artifact(&self, source: String) -> Result<Artifact<'_>, String> {
        let root = yaml::parse(&source)
            .map_err(|error| format!("it is not valid YAML: {}", error.message))?;
        let route = self.route(&root)?;
        let mut uncut = root.clone();
        yaml_comments::restore_trailing_comments(&mut uncut, &source);
        let fields: BTreeMap<_, _> = uncut
            .entries()
            .iter()
            .map(|entry| (context::field_key(&entry.key), entry.node.to_outline()))
            .collect();

        let is_blank =
            |name: &&String| fields.get(&context::field_key(name)).is_none_or(String::is_empty);
        let mut faults: Vec<_> = route
            .injected_fields
            .iter()
            .filter(is_blank)
            .map(|name| format!("`{}` needs text under `{name}`", route.status))
            .collect();
        if let Some(line) = yaml_comments::first_line_with_dropped_text(&uncut, &source) {
            faults.push(format!(
                "YAML drops text at the `#`, `&` or `!` on line {line}; put the whole value in \
                 quotes or in a block after `|`, and write no comments"
            ));
        }
        let done: BTreeSet<_> = values_of(&root, COMPLETED_TASKS_FIELD)
            .flat_map(Node::items)
            .map(|task| text::one_line(&task.to_outline()))
            .collect();
        let undone =
            self.required_tasks.iter().filter(|task| !done.contains(&text::one_line(task)));
        faults.extend(undone.map(|task| {
            format!("the list `{COMPLETED_TASKS_FIELD}` lacks {}", yaml::quote_scalar(task))
        }));
        let handed =
            route.injected_fields.iter().filter_map(|name| fields.get(&context::field_key(name)));
        if handed.map(String::len).sum::<usize>() > HANDOFF_BYTES {
            faults.push(format!(
                "it hands on more than {} KiB; put the detail in a file, and name that",
                HANDOFF_BYTES >> 10
            ));
        }
        if faults.is_empty() {
            Ok(Artifact { route, source, fields })
        } else {
            Err(faults.join("; "))
        }
    }

    fn route(&self, root: &Node) -> Result<&ContractRoute, String> {
        let allowed = self
            .routes
            .iter()
            .map(|route| format!("`{}`", route.status))
            .collect::<Vec<_>>()
            .join(", ");
        let mut named = values_of(root, STATUS_FIELD).map(|node| {
            let status = node.to_outline();
            let exact = self.routes.iter().position(|route| route.status == status);
            let in_any_case = || {
                self.routes
                    .iter()
                    .position(|route| route.status.to_lowercase() == status.to_lowercase())
            };
            let unknown = || {
                format!(
                    "its status is `{}`, and has to be one of {allowed}",
                    text::truncate(&status, 80)
                )
            };
            exact.or_else(in_any_case).ok_or_else(unknown)
        });
        let first = named
            .next()
            .ok_or_else(|| format!("it has no `{STATUS_FIELD}`, which is one of {allowed}"))??;
        if named.any(|other| other != Ok(first)) {
            return Err("it gives two statuses that disagree".to_owned());
        }
        Ok(&self.routes[first])
    }

    /// The least artifact that takes `route`, with `value` for each field.
    pub fn example_artifact(
        &self,
        route: &ContractRoute,
        value: impl Fn(&str) -> String,
    ) -> String {
        let mut example = format!("{STATUS_FIELD}: {}\n", yaml::quote_scalar(&route.status));
        for name in &route.injected_fields {
            let _ = writeln!(
                example,
                "{}: |\n  {}",
                yaml::quote_scalar(name),
                value(name).replace('\n', "\n  ")
            );
        }
        if !self.required_tasks.is_empty() {
            let _ = writeln!(example, "{COMPLETED_TASKS_FIELD}:");
        }
        example.extend(
            self.required_tasks.iter().map(|task| format!("  - {}\n", yaml::quote_scalar(task))),
        );
        example
    }

    /// `path` is where the artifact belongs.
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
                "\nThe tasks under `{COMPLETED_TASKS_FIELD}` are part of the work: do each, and then \
                 list it word for word."
            );
        }
        for route in &self.routes {
            let example = self.example_artifact(route, |name| format!("<{}>", self.describe(name)));
            let meaning = if route.description.is_empty() {
                String::new()
            } else {
                format!(": {}", route.description)
            };
            let _ = write!(guidance, "\n`{}`{meaning}\n```yaml\n{example}```\n", route.status);
        }
        guidance
    }

    fn describe(&self, name: &str) -> String {
        let Some(FieldDescription { text, examples }) = self.fields.get(&context::field_key(name))
        else {
            return name.to_owned();
        };
        let text = if text.is_empty() { name } else { text };
        examples.iter().fold(text.to_owned(), |text, example| text + "\nFor example: " + example)
    }
}

fn values_of<'a>(root: &'a Node, field: &str) -> impl Iterator<Item = &'a Node> {
    let key = context::field_key(field);
    root.entries()
        .iter()
        .filter(move |entry| context::field_key(&entry.key) == key)
        .map(|entry| &entry.node)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pipeline::definition::load;

    fn contract(yaml: &str) -> Contract {
        load("", &format!("stages: [{{name: A, contract: {yaml}}}]"))
            .0
            .stages
            .remove(0)
            .contract
            .unwrap()
    }

    #[test]
    fn artifacts_of_both_dialects_are_read() {
        let contract =
            contract("{routes: {yes: {}, no: {injections: [Required Changes]}, Ok: {}, OK: {}}}");
        for (artifact, verdict) in [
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
            match (contract.validate_artifact(artifact.to_owned()), verdict) {
                (Ok(read), Ok(status)) => assert_eq!(read.route.status, status),
                (Err(reason), Err(part)) => assert!(reason.contains(part), "{reason}"),
                (read, _) => panic!("{artifact}: {read:?}"),
            }
        }
    }

    #[test]
    fn the_example_meets_the_contract_and_every_task_counts() {
        let contract = contract(
            "{required_tasks: ['Read: it', Run it], routes: {'a: b': {injections: [问题, '#2']}}}",
        );
        let example = contract.example_artifact(&contract.routes[0], |_| "one\ntwo".to_owned());
        assert_eq!(contract.validate_artifact(example.clone()).unwrap().fields["问题"], "one\ntwo");
        assert_eq!(
            contract.validate_artifact(example.replace("Run it", "Ran it")).unwrap_err(),
            "the list `Completed Tasks` lacks Run it"
        );
    }

    #[test]
    fn text_after_a_hash_is_kept_or_asked_for_again() {
        let contract = contract("{routes: {ok: {}}}");
        let findings = |yaml: &str| {
            let artifact = contract
                .validate_artifact(format!("# Result\nstatus: ok # fine\nFindings:{yaml}\n"));
            artifact.map(|artifact| artifact.fields["findings"].clone())
        };
        for (yaml, text) in [
            (" Fix issue #12 and #13", "Fix issue #12 and #13"),
            (" Fix\n  issue  #12", "Fix issue  #12"),
            (" 3 # é", "3 # é"),
            ("\n  - Fix #12\n  - a: b #13", "- Fix #12\n- a: b #13"),
            (" \"Fix #12 & more!\"", "Fix #12 & more!"),
            (" \"Fix\" # a comment\n# The end", "Fix"),
            (" |\n  # Title\n  - #12\n  a: #13", "# Title\n- #12\na: #13"),
        ] {
            assert_eq!(findings(yaml).as_deref(), Ok(text), "{yaml}");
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
            assert!(findings(yaml).unwrap_err().contains("YAML drops text"), "{yaml}");
        }
    }
}
