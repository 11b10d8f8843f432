//! Works out which placeholders a pipeline can fill, and reports those that it cannot.

use std::collections::BTreeSet;

use crate::error::Error;
use crate::model::text;
use crate::pipeline::config::template::Template;
use crate::pipeline::config::yaml_reader::{Severity, YamlField};
use crate::pipeline::config::{field_names, speckit};

/// The placeholders that every pipeline may use.
const BUILT_IN_PLACEHOLDERS: [&str; 8] = [
    "objective",
    "stage_name",
    field_names::LATEST_STATUS_PLACEHOLDER,
    field_names::LATEST_YAML_PLACEHOLDER,
    // These four are always empty. They are accepted because older pipeline files use them.
    "spec_content",
    "plan_content",
    "implementation_summary",
    "test_plan",
];

/// The number of unknown placeholders that are reported for one template. Without a limit, a file
/// full of braces would bury every other diagnostic.
const MAX_REPORTED_PLACEHOLDERS: usize = 10;

/// The placeholders that one pipeline can fill: the built-in ones, and those of its contracts.
#[derive(Default)]
pub struct KnownPlaceholders {
    /// The `latest_contract_*` placeholders for the fields that routes inject.
    injected: BTreeSet<String>,
    /// The placeholder prefix of each stage with a contract. An artifact (a stage's YAML result
    /// file) may have any field, so every name that starts with such a prefix may get a value.
    stage_prefixes: BTreeSet<String>,
}

impl KnownPlaceholders {
    /// Adds the placeholders for the contract of `stage`, whose routes inject `injected_fields`.
    pub fn add_contract<'a>(
        &mut self,
        stage: &str,
        injected_fields: impl Iterator<Item = &'a String>,
    ) {
        self.stage_prefixes.insert(field_names::placeholder_prefix(stage));
        self.injected.extend(injected_fields.map(|field| field_names::latest_placeholder(field)));
    }

    /// Parses the text of `field` as a template, and reports the unknown placeholders in it.
    pub fn parse_template(&self, field: YamlField<'_>) -> Option<Template> {
        let template = Template::parse(field.text()?, |name| self.contains(name));
        for name in template.unknown_placeholders.iter().take(MAX_REPORTED_PLACEHOLDERS) {
            self.report_unknown(field, &template, name);
        }
        Some(template)
    }

    /// Reports the unknown placeholder `name`, and suggests a known one if it looks like a typo.
    fn report_unknown(&self, field: YamlField<'_>, template: &Template, name: &str) {
        let injected = self.injected.iter().map(String::as_str);
        let known_names = BUILT_IN_PLACEHOLDERS.into_iter().chain(injected);
        let suggestion = text::closest_match(name, known_names);

        // A typo is fatal if the stage would run without its task or without an injected field.
        // Nothing important is lost if the template also has the correct spelling, or if only the
        // stage's name is missing.
        let loses_input = suggestion.is_some_and(|intended| {
            let is_used = template.placeholders().any(|placeholder| placeholder.name == intended);
            intended != "stage_name" && !is_used
        });
        let severity = if loses_input { Severity::Fatal } else { Severity::Suspect };

        let escape_hint = format!("write `{{{{{name}}}}}` if it is meant as text");
        let hint = match suggestion {
            Some(intended) => format!("did you mean `{{{intended}}}`? Or {escape_hint}"),
            None => escape_hint,
        };
        let error = Error::invalid(format!("nothing defines `{{{name}}}`")).hint(hint);
        field.report_in_text(&format!("{{{name}"), severity, error);
    }

    fn contains(&self, name: &str) -> bool {
        // A stage's prefix ends in an underscore, so only those prefixes of `name` can match one.
        let mut prefixes = name.match_indices('_').map(|(index, _)| &name[..=index]);
        BUILT_IN_PLACEHOLDERS.contains(&name)
            || self.injected.contains(name)
            || speckit::parse_placeholder(name).is_some()
            || prefixes.any(|prefix| self.stage_prefixes.contains(prefix))
    }
}
