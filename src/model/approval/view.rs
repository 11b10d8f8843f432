//! Turns any agent's request for approval into one form that a user can read.
//!
//! Agents name the same things in different ways, so fields are recognised by their names. A field
//! that is not understood is never hidden, because it may change what the request does.

use std::fmt::Write;
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Map, Value};
use similar::TextDiff;

use crate::model::diff::FileDiff;
use crate::model::text;

/// The names under which every agent's questions and plans are requested. They are Claude Code's.
pub const QUESTION_TOOL: &str = "AskUserQuestion";
pub const PLAN_TOOL: &str = "ExitPlanMode";

const COMMAND_FIELDS: [&str; 2] = ["command", "cmd"];
const FOLDER_FIELDS: [&str; 3] = ["cwd", "workdir", "dir_path"];
const REASON_FIELDS: [&str; 5] =
    ["description", "reason", "justification", "intention", "decision_reason"];
const PATH_FIELDS: [&str; 5] = ["file_path", "filePath", "filepath", "fileName", "path"];
const OLD_TEXT_FIELDS: [&str; 5] = ["old_string", "oldString", "oldText", "old_str", "old"];
const NEW_TEXT_FIELDS: [&str; 7] =
    ["new_string", "newString", "newText", "new_str", "new", "content", "file_text"];
/// The fields that hold a list of changes, each of which may name a file of its own.
const CHANGE_LIST_FIELDS: [&str; 3] = ["changes", "edits", "input"];
/// The words with which Gemini gives a command's folder. The command itself is the tool's name.
const FOLDER_DETAIL_START: &str = "[current working directory ";
/// The first line of a change for which the agent does not say what the file has now.
const WHOLE_FILE_LINE: &str = "If the file exists, all that it has is replaced.";
/// The time after which a diff may be longer than it has to be.
const DIFF_TIMEOUT: Duration = Duration::from_millis(100);

/// A request as it is shown.
#[derive(Debug)]
pub struct RequestView {
    /// The name of the tool, as the agent gives it.
    pub tool: String,
    pub request: Request,
    /// Why the agent wants this, or has to ask.
    pub reasons: Vec<String>,
    /// The fields of the input that are not part of the above.
    pub other_fields: Map<String, Value>,
}

/// What an agent asks for.
#[derive(Debug)]
pub enum Request {
    Command {
        command: String,
        folder: Option<String>,
    },
    Edit(Vec<FileDiff>),
    Questions(Vec<Question>),
    /// The agent wants to carry out this plan, which is in Markdown.
    Plan(String),
    /// The agent wants to use some other tool.
    Tool,
}

#[derive(Debug, Deserialize)]
pub struct Question {
    #[serde(rename = "question")]
    pub text: String,
    #[serde(default)]
    pub options: Vec<AnswerOption>,
    #[serde(default, rename = "multiSelect")]
    pub allows_several: bool,
}

#[derive(Debug, Deserialize)]
pub struct AnswerOption {
    pub label: String,
    #[serde(default)]
    pub description: String,
}

impl RequestView {
    pub fn new(tool: &str, input: &Value) -> Self {
        let mut fields = match input {
            Value::Object(fields) => Fields(fields.clone()),
            Value::Null => Fields::default(),
            other => Fields(Map::from_iter([("input".to_owned(), other.clone())])),
        };
        let mut reasons = Vec::new();
        // Another server's tool may use any of these names to mean something else.
        let request = if tool.starts_with("mcp__") { None } else { fields.take_request(tool) };
        if request.is_some() {
            reasons.extend(REASON_FIELDS.iter().filter_map(|name| fields.take_text(&[name])));
        }
        let request = request.unwrap_or(Request::Tool);
        let mut view = Self { tool: tool.to_owned(), request, reasons, other_fields: Map::new() };
        let is_repeated_reason = |name: &str, value: &Value| {
            name == "details" && view.reasons.iter().any(|reason| value == reason)
        };
        fields.0.retain(|name, value| {
            !(value.is_null() || view.shows(value) || is_repeated_reason(name, value))
        });
        view.other_fields = fields.0;
        view
    }

    /// Returns the words that follow the agent's name, as in "wants to run a command".
    pub fn headline(&self) -> String {
        match &self.request {
            Request::Command { .. } => "wants to run a command".to_owned(),
            Request::Edit(files) => {
                format!("wants to change {}", text::plural(files.len(), "file"))
            }
            Request::Questions(questions) => {
                format!("has {} for you", text::plural(questions.len(), "question"))
            }
            Request::Plan(_) => "has a plan for you to accept".to_owned(),
            Request::Tool => format!("wants to use {}", self.tool),
        }
    }

    /// Returns what matters most, on one line.
    pub fn summary(&self) -> String {
        let summary = match &self.request {
            Request::Command { command, .. } => command.clone(),
            Request::Edit(files) => {
                let paths: Vec<_> = files.iter().map(|file| file.path.as_str()).collect();
                format!("edit {}", paths.join(", "))
            }
            Request::Questions(questions) => questions[0].text.clone(),
            Request::Plan(_) => "a plan".to_owned(),
            Request::Tool => format!("{} {}", self.tool, self.format_other_fields()),
        };
        text::one_line(&summary)
    }

    /// Returns the whole request as plain text. The lines of an edit are those of a diff.
    pub fn to_text(&self) -> String {
        let mut lines = String::new();
        match &self.request {
            Request::Command { command, folder } => {
                // Continuation lines are marked, so that they cannot be taken for what follows.
                let _ = writeln!(lines, "$ {}", command.replace('\n', "\n> "));
                lines.extend(folder.iter().map(|folder| format_field("in", folder)));
            }
            Request::Edit(files) => {
                for file in files {
                    lines += &format_field("file", &file.path);
                    lines.extend(file.lines.iter().map(|line| format!("{line}\n")));
                }
            }
            Request::Questions(questions) => {
                for question in questions {
                    let _ = writeln!(lines, "{}", question.text);
                    for AnswerOption { label, description } in &question.options {
                        lines += &format_field(&format!("  - {label}"), description);
                    }
                }
            }
            Request::Plan(plan) => lines += &format!("{plan}\n"),
            Request::Tool => {}
        }
        lines.extend(self.reasons.iter().map(|reason| format_field("why", reason)));
        (lines + &self.format_other_fields()).trim_end().to_owned()
    }

    /// Returns a `name: value` line for each of the other fields.
    pub fn format_other_fields(&self) -> String {
        format_fields(&self.other_fields)
    }

    /// Returns whether a field only repeats the command or the paths.
    fn shows(&self, value: &Value) -> bool {
        match value {
            Value::String(text) => match &self.request {
                Request::Command { command, .. } => command == text,
                Request::Edit(files) => files.iter().any(|file| file.path == *text),
                Request::Questions(_) | Request::Plan(_) | Request::Tool => false,
            },
            Value::Array(items) => !items.is_empty() && items.iter().all(|item| self.shows(item)),
            _ => false,
        }
    }
}

/// Returns a `name: value` line for each field. A string is shown without JSON's quoting.
pub fn format_fields(fields: &Map<String, Value>) -> String {
    let format = |(name, value): (&String, &Value)| match value {
        Value::String(text) => format_field(name, text),
        _ => format_field(name, &format!("{value:#}")),
    };
    fields.iter().map(format).collect::<String>().trim_end().to_owned()
}

fn format_field(name: &str, text: &str) -> String {
    // Continuation lines are indented, so that they cannot be mistaken for other fields.
    format!("{name}: {text}").replace('\n', "\n  ") + "\n"
}

/// The fields of an input that have not been understood yet.
#[derive(Clone, Default)]
struct Fields(Map<String, Value>);

impl Fields {
    /// Removes the fields that make up a known kind of request, if there is one.
    fn take_request(&mut self, tool: &str) -> Option<Request> {
        let readers: [fn(&mut Self, &str) -> Option<Request>; 4] =
            [Self::take_questions, Self::take_plan, Self::take_edit, Self::take_command];
        let readings = readers.iter().filter_map(|read| {
            let mut rest = self.clone();
            Some((read(&mut rest, tool)?, rest))
        });
        // The model chooses the fields, so an input that reads as two kinds may be either.
        let [(request, rest)] = <[_; 1]>::try_from(Vec::from_iter(readings)).ok()?;
        *self = rest;
        Some(request)
    }

    fn take_questions(&mut self, tool: &str) -> Option<Request> {
        let questions = self.0.shift_remove("questions").filter(|_| tool == QUESTION_TOOL)?;
        let questions: Vec<Question> = serde_json::from_value(questions).ok()?;
        (!questions.is_empty()).then_some(Request::Questions(questions))
    }

    fn take_plan(&mut self, tool: &str) -> Option<Request> {
        (tool == PLAN_TOOL).then(|| Request::Plan(self.take_text(&["plan"]).unwrap_or_default()))
    }

    fn take_command(&mut self, tool: &str) -> Option<Request> {
        if let Some(command) = self.take_text(&COMMAND_FIELDS) {
            return Some(Request::Command { command, folder: self.take_text(&FOLDER_FIELDS) });
        }
        let details = self.take_text(&["details"])?;
        let (folder, reason) = details.strip_prefix(FOLDER_DETAIL_START)?.split_once(']')?;
        if !reason.trim().is_empty() {
            self.0.entry("reason").or_insert(reason.trim().into());
        }
        Some(Request::Command { command: tool.to_owned(), folder: Some(folder.to_owned()) })
    }

    fn take_edit(&mut self, _tool: &str) -> Option<Request> {
        let path = self.take_text(&PATH_FIELDS);
        let own_change = path.as_ref().and_then(|path| self.clone().take_change(path));
        let list_name =
            CHANGE_LIST_FIELDS.iter().find(|name| self.0.get(**name).is_some_and(Value::is_array));
        let mut changes = Vec::new();
        if let Some(Value::Array(items)) = list_name.and_then(|name| self.0.shift_remove(*name)) {
            for item in items {
                let mut item = Self(item.as_object()?.clone());
                let item_path = item.take_text(&PATH_FIELDS).or(path.clone())?;
                changes.push(item.take_change(&item_path)?);
                self.0.extend(
                    item.0.into_iter().map(|(name, value)| (format!("{item_path} {name}"), value)),
                );
            }
        }
        // An agent may describe one change twice, and the list then has the lines around it.
        if let Some(own_change) = own_change {
            self.take_change(&own_change.path);
            if !changes.iter().any(|listed| listed.changed_lines().eq(own_change.changed_lines())) {
                changes.push(own_change);
            }
        }
        let mut files: Vec<FileDiff> = Vec::new();
        for change in changes {
            match files.last_mut().filter(|file| file.path == change.path) {
                Some(file) => {
                    *file = FileDiff::new(&file.path, [&file.lines[..], &change.lines].concat())
                }
                None => files.push(change),
            }
        }
        let shows_path =
            path.is_none_or(|path| files.iter().any(|file| file.path.ends_with(&path)));
        (!files.is_empty() && shows_path).then_some(Request::Edit(files))
    }

    /// Removes the fields that describe one change to the file at `path`, and returns its diff.
    fn take_change(&mut self, path: &str) -> Option<FileDiff> {
        // Codex gives the whole text in place of a diff for a file that it adds or deletes.
        let kind = self.0.shift_remove("kind").unwrap_or_default();
        if let Some(new_path) = kind["move_path"].as_str() {
            self.0.insert("is moved to".to_owned(), new_path.into());
        }
        let mut lines = Vec::new();
        let (old, new) = match (self.take_text(&["diff"]), kind["type"].as_str()) {
            (Some(text), Some("add")) => (String::new(), text),
            (Some(text), Some("delete")) => {
                self.0.insert("is deleted".to_owned(), true.into());
                (text, String::new())
            }
            (Some(patch), _) => return FileDiff::from_hunks(path, &patch),
            (None, _) => {
                let old = self.take_text(&OLD_TEXT_FIELDS);
                lines.extend(old.is_none().then(|| WHOLE_FILE_LINE.to_owned()));
                (old.unwrap_or_default(), self.take_text(&NEW_TEXT_FIELDS)?)
            }
        };
        let diff = TextDiff::configure().timeout(DIFF_TIMEOUT).diff_lines(&old, &new);
        let patch = diff.unified_diff().missing_newline_hint(false).to_string();
        lines.extend(patch.split_terminator('\n').map(str::to_owned));
        Some(FileDiff::new(path, lines))
    }

    /// Removes the first of the fields `names` that is a string, and returns that.
    fn take_text(&mut self, names: &[&str]) -> Option<String> {
        let name = names.iter().find(|name| self.0.get(**name).is_some_and(Value::is_string))?;
        self.0.shift_remove(*name)?.as_str().map(str::to_owned)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::model::fuzz::json_from_literals;

    #[test]
    fn each_agents_request_takes_the_common_form() {
        let edit = "file: a.rs\n@@ -1 +1 @@\n-old\n+new";
        let change = json!({"path": "a.rs", "old": "old\n", "new": "new\n"});
        for (tool, input, text) in [
            (
                "Bash",
                json!({"command": "ls\nin: /", "description": "Look"}),
                "$ ls\n> in: /\nwhy: Look",
            ),
            (
                "shell",
                json!({"command": "ls", "cwd": "/app", "network": true}),
                "$ ls\nin: /app\nnetwork: true",
            ),
            ("ls", json!({"details": "[current working directory /app]"}), "$ ls\nin: /app"),
            ("Edit", json!({"file_path": "a.rs", "old_string": "old", "new_string": "new"}), edit),
            (
                "edit",
                json!({"path": "a.rs", "edits": [{"oldText": "old", "newText": "new"}]}),
                edit,
            ),
            ("Writing", json!({"paths": ["a.rs"], "changes": [change]}), edit),
            (
                "edit",
                json!({"filepath": "a.rs", "diff": "--- a\n+++ b\n@@ -1 +1 @@\n-old\n+new\n"}),
                edit,
            ),
            (
                "edit",
                json!({"input": [{"path": "a.rs", "kind": {"type": "add"}, "diff": "new\n"}]}),
                "file: a.rs\n@@ -0,0 +1 @@\n+new",
            ),
            (
                "Write",
                json!({"file_path": "a.rs", "content": ""}),
                &format!("file: a.rs\n{WHOLE_FILE_LINE}"),
            ),
            (
                "Bash",
                json!({"command": "ls", "description": "/etc", "blocked_path": "/etc"}),
                "$ ls\nwhy: /etc\nblocked_path: /etc",
            ),
            (
                "bash",
                json!({"command": "ls", "path": "a.rs", "content": "x"}),
                "command: ls\npath: a.rs\ncontent: x",
            ),
            ("Read", json!({"file_path": "a.rs"}), "file_path: a.rs"),
            ("mcp__x__run", json!({"command": "ls"}), "command: ls"),
        ] {
            assert_eq!(RequestView::new(tool, &input).to_text(), text, "{input}");
        }
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn a_field_that_is_not_understood_is_always_shown(
            mut input in json_from_literals(include_str!("view.rs")),
            tool in prop::sample::select(vec!["Bash", "AskUserQuestion", "ExitPlanMode"]),
        ) {
            if let Some(fields) = input.as_object_mut() {
                fields.insert("unknown".to_owned(), 42.into());
                let view = RequestView::new(tool, &input);
                prop_assert!(view.to_text().contains("unknown: 42"));
                prop_assert!(!view.summary().contains('\n'));
            }
        }
    }
}
