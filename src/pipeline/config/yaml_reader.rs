//! Reads typed values from a YAML file, and collects every problem with its line number.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Display;
use std::time::Duration;

use serde::Serialize;

use super::yaml::{self, Node, Value};
use crate::error::{Error, Result};
use crate::model::{duration, text};

/// The length to which a hint truncates its list of valid words.
const MAX_HINT_LIST_CHARS: usize = 400;

/// The seriousness of a [`Diagnostic`]. The variants are ordered from least to most serious.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// The setting is valid, but may not be what the author wants.
    Notice,
    /// The setting is recognised, but this program does not implement it.
    Unsupported,
    /// The problem makes `validate` fail. A run only warns and continues, so that files written for
    /// other implementations of cybervisor still run.
    Suspect,
    /// The problem makes the file unusable.
    Fatal,
}

/// A problem on one line of a YAML file.
#[derive(Debug, Clone, Serialize)]
pub struct Diagnostic {
    pub file: String,
    /// The line number, counting from 1.
    pub line: usize,
    pub severity: Severity,
    pub message: String,
    /// A suggestion for how to fix the problem.
    pub hint: Option<String>,
    /// The text of the line. It is set only for files that are not meant to hold secrets.
    pub excerpt: Option<String>,
}

/// A parsed YAML file, and the diagnostics that have been reported while reading it.
pub struct YamlReader<'a> {
    file: &'a str,
    source: &'a str,
    root: Node,
    diagnostics: RefCell<Vec<Diagnostic>>,
}

impl<'a> YamlReader<'a> {
    /// Parses `source`, which is the content of `file`. If it is not valid YAML, the reader acts as
    /// if the file were empty, and reports the syntax error as a fatal diagnostic.
    pub fn new(file: &'a str, source: &'a str) -> Self {
        let empty_root = Node { line: 1, span: 0..0, value: Value::Null };
        let mut reader = Self { file, source, root: empty_root, diagnostics: RefCell::default() };
        match yaml::parse(source) {
            Ok(root) => reader.root = root,
            Err(syntax_error) => {
                let error = Error::invalid(syntax_error.message).hint("correct the YAML");
                reader.report(syntax_error.line, Severity::Fatal, error);
            }
        }
        reader
    }

    /// Returns the top-level value of the file.
    pub fn root(&self) -> YamlField<'_> {
        YamlField { name: "the file", line: 1, node: &self.root, reader: self }
    }

    /// Returns whether any problem has been reported, of any severity.
    pub fn has_diagnostics(&self) -> bool {
        !self.diagnostics.borrow().is_empty()
    }

    /// Returns whether a problem has been reported that makes the file unusable.
    pub fn has_fatal_diagnostic(&self) -> bool {
        self.diagnostics.borrow().iter().any(|diagnostic| diagnostic.severity == Severity::Fatal)
    }

    /// Returns the diagnostics, sorted by line. Duplicates are removed, so a problem in a YAML
    /// anchor appears once, no matter how often the anchor is used.
    pub fn into_diagnostics(self) -> Vec<Diagnostic> {
        let mut diagnostics = self.diagnostics.into_inner();
        diagnostics.sort_by(|a, b| (a.line, &a.message).cmp(&(b.line, &b.message)));
        diagnostics.dedup_by(|a, b| a.line == b.line && a.message == b.message);
        diagnostics
    }

    fn report(&self, line: usize, severity: Severity, error: Error) {
        self.diagnostics.borrow_mut().push(Diagnostic {
            file: self.file.to_owned(),
            line,
            severity,
            hint: error.joined_hints(),
            message: error.message,
            excerpt: None,
        });
    }
}

/// A YAML value and the key that it belongs to.
///
/// Each method that reads the value as a certain type reports a fatal diagnostic if the value has
/// another type, and then returns `None` or an empty collection.
#[derive(Clone, Copy)]
pub struct YamlField<'a> {
    /// The key that diagnostics show for this value. An item of a list has the key of the list.
    pub name: &'a str,
    /// The line at which diagnostics are reported.
    line: usize,
    /// The value, for callers that read it without reporting a wrong type.
    pub node: &'a Node,
    reader: &'a YamlReader<'a>,
}

impl<'a> YamlField<'a> {
    /// Reports `error` at this field's line.
    pub fn report(self, severity: Severity, error: Error) {
        self.reader.report(self.line, severity, error);
    }

    /// Reports `error` at the first line of a multi-line value that contains `substring`, or at the
    /// value's first line if none does.
    pub fn report_in_text(self, substring: &str, severity: Severity, error: Error) {
        let source_text = self.reader.source.get(self.node.span.clone()).unwrap_or_default();
        let lines_before = match source_text.split_once(substring) {
            Some((before, _)) => before.matches('\n').count(),
            None => 0,
        };
        self.reader.report(self.node.line + lines_before, severity, error);
    }

    /// Reports a fatal diagnostic at this field's line.
    pub fn report_fatal(self, message: impl Into<String>, hint: impl Into<String>) {
        self.report(Severity::Fatal, Error::invalid(message).hint(hint));
    }

    /// Returns the value in `result`, or reports its error as fatal and returns `None`.
    pub fn ok_or_report<T>(self, result: Result<T>) -> Option<T> {
        match result {
            Ok(value) => Some(value),
            Err(error) => {
                self.report(Severity::Fatal, error);
                None
            }
        }
    }

    /// Reports that the value has to be `expected`. `advice` completes the hint "write ...".
    fn report_expected(self, expected: impl Display, advice: &str) {
        let message = format!("`{}` has to be {expected}", self.name);
        self.report_fatal(message, format!("write {advice}"));
    }

    /// Reads the value as text.
    pub fn text(self) -> Option<&'a str> {
        let text = self.node.text();
        if text.is_none() {
            self.report_expected("text", "it in quotes if it starts with `{` or `[`");
        }
        text
    }

    /// Reads the value as text that is not blank, and trims it.
    pub fn non_blank_text(self) -> Option<&'a str> {
        let text = self.text()?.trim();
        if text.is_empty() {
            self.report_expected("non-blank text", "a value, or remove it");
            return None;
        }
        Some(text)
    }

    /// Reads the value as a whole number of at least `min`.
    pub fn number(self, min: u32) -> Option<u32> {
        if let Some(text) = self.node.text()
            && let Ok(number) = text.trim().parse::<u32>()
            && number >= min
        {
            return Some(number);
        }
        self.report_expected(format!("a whole number of at least {min}"), "one such as 3");
        None
    }

    /// Reads the value as `true`, `yes` or `on`, or as `false`, `no` or `off`, ignoring case.
    pub fn boolean(self) -> Option<bool> {
        match self.node.text().map(str::to_lowercase).as_deref() {
            Some("true" | "yes" | "on") => Some(true),
            Some("false" | "no" | "off") => Some(false),
            _ => {
                self.report_expected("true or false", "one of those");
                None
            }
        }
    }

    /// Reads the value as a duration, in the format of [`duration::parse`].
    pub fn duration(self) -> Option<Duration> {
        self.ok_or_report(duration::parse(self.text()?))
    }

    /// Reads the value as a list, and returns its items.
    pub fn items(self) -> Vec<Self> {
        if !matches!(self.node.value, Value::List(_)) {
            self.report_expected("a list", "it as `[a, b]`, or one item per line after `- `");
        }
        self.node.items().iter().map(|node| Self { line: node.line, node, ..self }).collect()
    }

    /// Reads the value as a list of non-blank strings, and drops duplicates. Returns each string
    /// with its field, so that the caller can report a problem at the item's line.
    pub fn unique_strings(self) -> Vec<(Self, &'a str)> {
        let mut seen = HashSet::new();
        let mut strings = Vec::new();
        for item in self.items() {
            if let Some(text) = item.non_blank_text()
                && seen.insert(text)
            {
                strings.push((item, text));
            }
        }
        strings
    }

    /// Reads the value as a map whose keys the author chooses. Null counts as an empty map.
    pub fn entries(self) -> Vec<Self> {
        if !matches!(self.node.value, Value::Map(_) | Value::Null) {
            self.report_expected("a map", "`key: value` pairs in it");
        }
        let to_field = |entry: &'a yaml::MapEntry| Self {
            name: &entry.key,
            line: entry.line,
            node: &entry.node,
            ..self
        };
        self.node.entries().iter().map(to_field).collect()
    }

    /// Reads the value as a map with a fixed set of keys, and reports every other key.
    pub fn map_with_keys(self, known_keys: &[&str]) -> YamlMap<'a> {
        let entries = self.entries();
        for entry in &entries {
            if !known_keys.contains(&entry.name) {
                entry.report_unknown_key(known_keys);
            }
        }
        YamlMap(entries)
    }

    /// Reads the value as [`Self::map_with_keys`] does, but any other key is fatal.
    pub fn map_with_only_keys(self, known_keys: &[&str]) -> YamlMap<'a> {
        let entries = self.entries();
        for entry in entries.iter().filter(|entry| !known_keys.contains(&entry.name)) {
            let message = format!("the key `{}` is unknown", entry.name);
            entry.report_fatal(message, did_you_mean(entry.name, known_keys));
        }
        YamlMap(entries)
    }

    /// Reports that this field's key is not among `known_keys`. A likely typo is fatal, because a
    /// run that ignored a misspelt `read_only_paths` or `command` would do harm.
    fn report_unknown_key(self, known_keys: &[&str]) {
        let key = self.name;
        let is_misspelt = text::closest_match(key, known_keys.iter().copied()).is_some()
            || key.replace(['_', '-'], "").to_lowercase().starts_with("readonly");
        let severity = if is_misspelt { Severity::Fatal } else { Severity::Suspect };
        let error = Error::invalid(format!("the key `{key}` is unknown"));
        self.report(severity, error.hint(did_you_mean(key, known_keys)));
    }

    /// Returns whether the value is null, as it is for a key with nothing after it.
    pub fn is_null(self) -> bool {
        self.node.value == Value::Null
    }
}

/// The entries of a YAML map, which can be looked up by key.
pub struct YamlMap<'a>(Vec<YamlField<'a>>);

impl<'a> YamlMap<'a> {
    /// Returns the value of `key`, or `None` if it is absent or null.
    pub fn get(&self, key: &str) -> Option<YamlField<'a>> {
        self.get_including_null(key).filter(|field| !field.is_null())
    }

    /// Returns the value of `key`, even if it is null.
    pub fn get_including_null(&self, key: &str) -> Option<YamlField<'a>> {
        self.0.iter().find(|field| field.name == key).copied()
    }

    /// Returns the value of the first of `aliases` that is set. Reports a fatal diagnostic for each
    /// further alias that is set.
    pub fn get_aliased(&self, aliases: &[&str]) -> Option<YamlField<'a>> {
        let mut fields = aliases.iter().filter_map(|key| self.get(key));
        let first = fields.next()?;
        for duplicate in fields {
            let message = format!("`{}` is another name for `{}`", duplicate.name, first.name);
            duplicate.report_fatal(message, "keep one");
        }
        Some(first)
    }

    /// Reads the value of `key` with [`YamlField::unique_strings`]. Returns an empty list if the
    /// value is absent or null.
    pub fn unique_strings(&self, key: &str) -> Vec<(YamlField<'a>, &'a str)> {
        self.get(key).map(YamlField::unique_strings).unwrap_or_default()
    }
}

/// Returns a hint for a word that is not among `known_words`. The hint suggests the closest match,
/// or lists the known words if none is close.
pub fn did_you_mean(word: &str, known_words: &[&str]) -> String {
    if let Some(suggestion) = text::closest_match(word, known_words.iter().copied()) {
        return format!("did you mean `{suggestion}`?");
    }
    let list = known_words.join(", ");
    format!("use one of {}", text::truncate(&list, MAX_HINT_LIST_CHARS))
}
