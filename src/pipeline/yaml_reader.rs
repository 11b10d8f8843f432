//! Reads values out of a YAML file, and gathers every problem on the way with its line.

use std::cell::RefCell;
use std::fmt::Display;
use std::time::Duration;

use serde::Serialize;

use crate::error::{Error, Result};
use crate::model::yaml::{self, Node, Value};
use crate::model::{duration, text};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// Valid, but perhaps not what the author wants.
    Notice,
    /// Understood, but not done here.
    Unsupported,
    /// Fails `validate`. A run warns and goes on, as the tools that these files were written for do.
    Suspect,
    Fatal,
}

#[derive(Debug, Clone, Serialize)]
pub struct Diagnostic {
    pub file: String,
    pub line: usize,
    pub severity: Severity,
    pub message: String,
    pub hint: Option<String>,
    /// The line's text, from a file that is no place for secrets.
    pub excerpt: Option<String>,
}

pub struct YamlReader<'a> {
    file: &'a str,
    source: &'a str,
    root: Node,
    problems: RefCell<Vec<Diagnostic>>,
}

impl<'a> YamlReader<'a> {
    /// A file that is not YAML reads as empty, with that one problem.
    pub fn new(file: &'a str, source: &'a str) -> Self {
        let root = Node { line: 1, span: 0..0, value: Value::Null };
        let mut reader = Self { file, source, root, problems: RefCell::default() };
        match yaml::parse(source) {
            Ok(root) => reader.root = root,
            Err(error) => {
                let problem = Error::invalid(error.message).hint("correct the YAML");
                reader.report(error.line, Severity::Fatal, problem);
            }
        }
        reader
    }

    pub fn root(&self) -> YamlField<'_> {
        YamlField { name: "the file", line: 1, node: &self.root, reader: self }
    }

    pub fn has_diagnostics(&self) -> bool {
        !self.problems.borrow().is_empty()
    }

    pub fn has_fatal_diagnostic(&self) -> bool {
        self.problems.borrow().iter().any(|problem| problem.severity == Severity::Fatal)
    }

    /// In the order of the file. A problem in an anchor counts once, however often that is used.
    pub fn into_diagnostics(self) -> Vec<Diagnostic> {
        let mut problems = self.problems.into_inner();
        problems.sort_by(|a, b| (a.line, &a.message).cmp(&(b.line, &b.message)));
        problems.dedup_by(|a, b| (a.line, &a.message) == (b.line, &b.message));
        problems
    }

    fn report(&self, line: usize, severity: Severity, Error { message, hint, .. }: Error) {
        let file = self.file.to_owned();
        let problem = Diagnostic { file, line, severity, message, hint, excerpt: None };
        self.problems.borrow_mut().push(problem);
    }
}

/// A value and the key that it came under. A method that finds another type reports it.
#[derive(Clone, Copy)]
pub struct YamlField<'a> {
    pub name: &'a str,
    line: usize,
    pub node: &'a Node,
    reader: &'a YamlReader<'a>,
}

impl<'a> YamlField<'a> {
    pub fn report(self, severity: Severity, problem: Error) {
        self.reader.report(self.line, severity, problem);
    }

    /// Reports at the line of a long text that holds `part`.
    pub fn report_in_text(self, part: &str, severity: Severity, problem: Error) {
        let typed = self.reader.source.get(self.node.span.clone()).unwrap_or_default();
        let offset = typed.split_once(part).map_or(0, |(before, _)| before.matches('\n').count());
        self.reader.report(self.node.line + offset, severity, problem);
    }

    pub fn report_fatal(self, message: impl Into<String>, hint: impl Into<String>) {
        self.report(Severity::Fatal, Error::invalid(message).hint(hint));
    }

    pub fn ok_or_report<T>(self, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error| self.report(Severity::Fatal, error)).ok()
    }

    fn expect<T>(self, value: Option<T>, kind: impl Display, example: &str) -> Option<T> {
        if value.is_none() {
            self.report_fatal(
                format!("`{}` has to be {kind}", self.name),
                format!("write {example}"),
            );
        }
        value
    }

    pub fn text(self) -> Option<&'a str> {
        self.expect(self.node.text(), "text", "it in quotes if it starts with `{` or `[`")
    }

    /// Trimmed, and not empty.
    pub fn non_blank_text(self) -> Option<&'a str> {
        let word = Some(self.text()?.trim()).filter(|word| !word.is_empty());
        self.expect(word, "more than blank", "a value, or remove it")
    }

    pub fn number(self, least: u32) -> Option<u32> {
        let number = self.node.text().and_then(|text| text.trim().parse().ok());
        let kind = format!("a whole number of at least {least}");
        self.expect(number.filter(|number| *number >= least), kind, "one such as 3")
    }

    pub fn boolean(self) -> Option<bool> {
        let flag = match self.node.text().map(str::to_lowercase).as_deref() {
            Some("true" | "yes" | "on") => Some(true),
            Some("false" | "no" | "off") => Some(false),
            _ => None,
        };
        self.expect(flag, "true or false", "one of those")
    }

    pub fn duration(self) -> Option<Duration> {
        self.ok_or_report(duration::parse(self.text()?))
    }

    pub fn items(self) -> Vec<Self> {
        let is_list = matches!(self.node.value, Value::List(_));
        self.expect(
            is_list.then_some(()),
            "a list",
            "it as `[a, b]`, or an item a line after `- `",
        );
        self.node.items().iter().map(|node| Self { line: node.line, node, ..self }).collect()
    }

    /// The items of a list of words, each once.
    pub fn unique_strings(self) -> Vec<(Self, &'a str)> {
        let mut seen = std::collections::HashSet::new();
        let words =
            self.items().into_iter().filter_map(|item| Some((item, item.non_blank_text()?)));
        words.filter(|(_, word)| seen.insert(*word)).collect()
    }

    /// The entries of a map whose keys are the author's. Null is an empty map.
    pub fn entries(self) -> Vec<Self> {
        let is_map = matches!(self.node.value, Value::Map(_) | Value::Null);
        self.expect(is_map.then_some(()), "a map", "`key: value` pairs in it");
        let field = |entry: &'a yaml::MapEntry| Self {
            name: &entry.key,
            line: entry.line,
            node: &entry.node,
            ..self
        };
        self.node.entries().iter().map(field).collect()
    }

    /// A map whose keys are ours.
    pub fn map_with_keys(self, known: &[&str]) -> YamlMap<'a> {
        let entries = self.entries();
        for entry in entries.iter().filter(|entry| !known.contains(&entry.name)) {
            let unknown = Error::invalid(format!("the key `{}` is unknown", entry.name));
            // A run that passed over a misspelt `read_only_paths` or `command` would do harm.
            let is_misspelt = text::closest_match(entry.name, known.iter().copied()).is_some()
                || entry.name.replace(['_', '-'], "").to_lowercase().starts_with("readonly");
            let severity = if is_misspelt { Severity::Fatal } else { Severity::Suspect };
            entry.report(severity, unknown.hint(did_you_mean(entry.name, known)));
        }
        YamlMap(entries)
    }

    pub fn is_null(self) -> bool {
        self.node.value == Value::Null
    }
}

pub struct YamlMap<'a>(Vec<YamlField<'a>>);

impl<'a> YamlMap<'a> {
    /// The value of `key`, unless it is absent or null.
    pub fn get(&self, key: &str) -> Option<YamlField<'a>> {
        self.get_including_null(key).filter(|field| !field.is_null())
    }

    pub fn get_including_null(&self, key: &str) -> Option<YamlField<'a>> {
        self.0.iter().find(|field| field.name == key).copied()
    }

    /// The value of a key that has several spellings.
    pub fn get_aliased(&self, spellings: &[&str]) -> Option<YamlField<'a>> {
        let mut found = spellings.iter().filter_map(|key| self.get(key));
        let first = found.next()?;
        for other in found {
            other.report_fatal(
                format!("`{}` is another name for `{}`", other.name, first.name),
                "keep one",
            );
        }
        Some(first)
    }

    pub fn unique_strings(&self, key: &str) -> Vec<(YamlField<'a>, &'a str)> {
        self.get(key).map(YamlField::unique_strings).unwrap_or_default()
    }
}

/// A hint for a word that is not among `known`.
pub fn did_you_mean(word: &str, known: &[&str]) -> String {
    match text::closest_match(word, known.iter().copied()) {
        Some(meant) => format!("did you mean `{meant}`?"),
        None => format!("use one of {}", text::truncate(&known.join(", "), 400)),
    }
}
