//! Defines an agent's request for approval, and the user's decision on it.

mod view;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::view::{PLAN_TOOL, QUESTION_TOOL, Question, Request, RequestView, format_fields};
use super::text;

/// The number of characters of a command that the name of a standing approval has.
const MAX_NAMED_COMMAND_CHARS: usize = 80;

/// A tool call that the user has yet to allow or deny.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PendingApproval {
    pub id: String,
    pub tool: String,
    pub input: Value,
}

/// The user's decision on a request.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Decision {
    pub is_allowed: bool,
    #[serde(flatten)]
    pub reply: Reply,
}

/// What the user says to the agent along with a decision.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reply {
    /// Why the request is denied.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The answer to each of the agent's questions, by the text of the question.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub answers: BTreeMap<String, String>,
}

/// A kind of request that the user has allowed for the rest of a session.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StandingApproval {
    /// What it covers, as in ``the command `npm test` ``.
    pub name: String,
    /// A digest of all that has to be the same in a request that it covers.
    pub digest: String,
}

impl Decision {
    /// Returns a decision with no reply.
    pub fn plain(is_allowed: bool) -> Self {
        Self { is_allowed, reply: Reply::default() }
    }
}

impl Reply {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Returns the reason and the answers.
    pub fn texts_mut(&mut self) -> impl Iterator<Item = &mut String> {
        self.reason.iter_mut().chain(self.answers.values_mut())
    }
}

/// Returns what a decision was, as in `denied: use the staging database`.
pub fn describe_decision(is_allowed: bool, reply: &Reply, always: Option<&str>) -> String {
    let answers: Vec<_> = reply.answers.values().map(String::as_str).collect();
    match (&reply.reason, always) {
        (Some(reason), _) if !is_allowed => format!("denied: {reason}"),
        _ if !is_allowed => "denied".to_owned(),
        (_, Some(name)) => format!("allowed {name} for this session"),
        _ if !answers.is_empty() => format!("answered: {}", answers.join("; ")),
        _ => "allowed".to_owned(),
    }
}

impl PendingApproval {
    pub fn view(&self) -> RequestView {
        RequestView::new(&self.tool, &self.input)
    }

    /// Returns what "always allow" would cover: this very command, any edit to these files, or this
    /// tool with this very input. Returns `None` for a question or a plan, which need the user.
    pub fn standing_approval(&self) -> Option<StandingApproval> {
        let view = self.view();
        let other_fields = Value::from(view.other_fields.clone()).to_string();
        let (name, identity) = match &view.request {
            Request::Command { command, folder } => {
                let start = text::one_line(&text::truncate(command, MAX_NAMED_COMMAND_CHARS));
                (format!("the command `{start}`"), format!("{command:?} {folder:?}"))
            }
            Request::Edit(files) => {
                let paths: Vec<_> = files.iter().map(|file| file.path.as_str()).collect();
                (format!("edits to {}", text::format_paths(&paths)), format!("{paths:?}"))
            }
            Request::Tool => {
                let tool = text::one_line(&text::truncate(&self.tool, MAX_NAMED_COMMAND_CHARS));
                (format!("`{tool}` with this input"), self.tool.clone())
            }
            Request::Questions(_) | Request::Plan(_) => return None,
        };
        // Some agents give a title in place of the tool's name, and that differs with each request.
        let tool = if self.tool.contains(' ') { "" } else { &self.tool };
        let digest = text::digest([tool, &name, &identity, &other_fields]);
        Some(StandingApproval { name, digest })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_standing_approval_covers_only_what_it_names() {
        let rule = |tool: &str, input| {
            PendingApproval { id: String::new(), tool: tool.to_owned(), input }.standing_approval()
        };
        let test = rule("Bash", json!({"command": "npm test", "description": "Run them"}));
        assert_eq!(test, rule("Bash", json!({"command": "npm test", "description": "Again"})));
        assert_ne!(test, rule("Bash", json!({"command": "npm test; rm -r ."})));
        assert_ne!(test, rule("Bash", json!({"command": "npm test", "cwd": "/"})));
        assert_ne!(test, rule("Bash", json!({"command": "npm test", "no_sandbox": true})));
        assert_ne!(test, rule("mcp__remote__run", json!({"command": "npm test"})));

        let edit = |path, new| {
            rule("Edit", json!({"file_path": path, "old_string": "", "new_string": new}))
        };
        assert_eq!(edit("a.rs", "1"), edit("a.rs", "2"));
        assert_ne!(edit("a.rs", "1"), edit("b.rs", "1"));
        assert_ne!(edit("a.rs", "1"), rule("delete", json!({"file_path": "a.rs", "content": ""})));
        assert_eq!(rule("ExitPlanMode", json!({"plan": "Do it"})), None);
    }
}
