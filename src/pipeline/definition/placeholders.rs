//! Which placeholders a pipeline can fill, and a report of those that it cannot.

use std::collections::BTreeSet;

use crate::error::Error;
use crate::model::text;
use crate::pipeline::template::Template;
use crate::pipeline::yaml_reader::{Severity, YamlField};
use crate::pipeline::{context, speckit};

/// The last four are never filled, but older files name them.
const ALWAYS: [&str; 8] = [
    "objective",
    "stage_name",
    context::LATEST_STATUS_PLACEHOLDER,
    context::LATEST_YAML_PLACEHOLDER,
    "spec_content",
    "plan_content",
    "implementation_summary",
    "test_plan",
];

#[derive(Default)]
pub struct KnownPlaceholders {
    injected: BTreeSet<String>,
    /// An artifact may have any field, so any name after one of these can come true.
    prefixes: BTreeSet<String>,
}

impl KnownPlaceholders {
    pub fn add_contract<'a>(&mut self, stage: &str, injected: impl Iterator<Item = &'a String>) {
        self.prefixes.insert(context::placeholder_prefix(stage));
        self.injected.extend(injected.map(|field| context::latest_placeholder(field)));
    }

    pub fn parse_template(&self, field: YamlField<'_>) -> Option<Template> {
        let template = Template::parse(field.text()?, |name| self.has(name));
        // A file full of braces would otherwise bury every other problem.
        for name in template.unknown_placeholders.iter().take(10) {
            let names = ALWAYS.into_iter().chain(self.injected.iter().map(String::as_str));
            let as_text = format!("write `{{{{{name}}}}}` if it is meant as text");
            let meant = text::closest_match(name, names);
            // The stage would run without its task, or without what it is handed.
            let lacks_value = meant.is_some_and(|meant| {
                meant != "stage_name" && template.placeholders().all(|slot| slot.name != meant)
            });
            let severity = if lacks_value { Severity::Fatal } else { Severity::Suspect };
            let hint = match meant {
                Some(meant) => format!("did you mean `{{{meant}}}`? Or {as_text}"),
                None => as_text,
            };
            let unknown = Error::invalid(format!("nothing defines `{{{name}}}`")).hint(hint);
            field.report_in_text(&format!("{{{name}"), severity, unknown);
        }
        Some(template)
    }

    fn has(&self, name: &str) -> bool {
        let mut prefixes = name.match_indices('_').map(|(at, _)| &name[..=at]);
        ALWAYS.contains(&name)
            || self.injected.contains(name)
            || speckit::parse_placeholder(name).is_some()
            || prefixes.any(|prefix| self.prefixes.contains(prefix))
    }
}
