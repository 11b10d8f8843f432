//! Finds the values that Bash would run where it evaluates text, however well they are quoted.
//!
//! Bash runs a command inside an array's subscript wherever it reads a number or a name. Scripts do
//! that for good reasons, so here it is the value that is refused, and not the script.

use super::injection::{is_name_char, strip_command_prefixes};
use super::scanner::SimpleCommand;

/// With these words, Bash evaluates text as a number or as a variable's name.
const EVALUATING_WORDS: [&str; 13] = [
    "-eq",
    "-ne",
    "-lt",
    "-le",
    "-gt",
    "-ge",
    "let",
    "read",
    "unset",
    "mapfile",
    "readarray",
    "getopts",
    "wait",
];
/// These do too, and they also expand a value that is a list in parentheses.
const DECLARING_WORDS: [&str; 5] = ["declare", "typeset", "local", "readonly", "export"];
/// Likewise with these parts of words.
const EVALUATING_TEXTS: [&str; 8] = ["((", "$[", "${!", "]=", "]+=", "]}", "RANDOM=", "OPTIND="];
/// With these, the script puts a value inside a subscript by itself.
const SUBSCRIPT_TEXTS: [&str; 2] = ["[\"$", "[$"];
/// With these, Bash expands all of a value.
const EXPANDING_TEXTS: [&str; 4] = ["@P}", "PS4=", "BASH_ENV=", "compgen "];
const SUBSTITUTIONS: [&str; 6] = ["`", "$(", "${", "$[", "<(", ">("];

/// What a script may do with the text of its values.
#[derive(Debug, Clone, Copy)]
pub struct EvaluationRisk {
    expands_subscripts: bool,
    expands_lists: bool,
    expands_all: bool,
}

impl EvaluationRisk {
    pub fn analyze(script: &str, commands: &[SimpleCommand]) -> Self {
        let has_text = |texts: &[&str]| texts.iter().any(|text| script.contains(text));
        let has_word = |words: &[&str]| {
            commands.iter().flat_map(|command| &command.words).any(|word| words.contains(&&**word))
        };
        let has_arrays = has_text(&["=("]) && has_word(&DECLARING_WORDS);
        let expands_lists = has_arrays || commands.iter().any(declares_more_than_text);
        let expands_subscripts = expands_lists
            || has_word(&EVALUATING_WORDS)
            || has_text(&EVALUATING_TEXTS)
            || takes_substring(script)
            || commands.iter().any(may_read_a_name);
        let expands_all = has_text(&EXPANDING_TEXTS)
            || (expands_subscripts && has_text(&SUBSCRIPT_TEXTS))
            || (expands_lists && has_text(&["=\"(", "='("]));
        Self { expands_subscripts, expands_lists, expands_all }
    }

    /// Returns whether Bash could run a part of these values.
    pub fn would_execute(self, values: &[&str]) -> bool {
        // The script may join its values, so each is looked at with all that follow it.
        (0..values.len()).any(|first| {
            let text = values[first..].concat();
            let is_expanded = self.expands_all || (self.expands_lists && text.starts_with('('));
            (is_expanded && holds_substitution(&text))
                || (self.expands_subscripts && subscripts(&text).any(holds_substitution))
        })
    }
}

/// Returns whether a declaration has options, or a name that comes from a variable.
fn declares_more_than_text(command: &SimpleCommand) -> bool {
    let [name, arguments @ ..] = strip_command_prefixes(&command.words) else { return false };
    DECLARING_WORDS.contains(&&**name) && arguments.iter().any(|word| word.starts_with(['-', '$']))
}

/// Returns whether a builtin has the option `-v`, or a first argument that could be that option.
fn may_read_a_name(command: &SimpleCommand) -> bool {
    let [name, arguments @ ..] = strip_command_prefixes(&command.words) else { return false };
    let starts_with_value =
        name != "[[" && arguments.first().is_some_and(|first| first.starts_with('$'));
    ["printf", "test", "[", "[["].contains(&&**name)
        && (starts_with_value || arguments.iter().any(|word| word == "-v"))
}

/// Returns whether the script has the like of `${name:offset}` or `${name[index]}`.
fn takes_substring(script: &str) -> bool {
    script.split("${").skip(1).any(|rest| {
        let after_name = rest.trim_start_matches(is_name_char);
        after_name.starts_with(['[', '@'])
            || (after_name.starts_with(':') && !after_name[1..].starts_with(['-', '=', '?', '+']))
    })
}

/// Returns each part of `text` that Bash could take for an array's subscript.
fn subscripts(text: &str) -> impl Iterator<Item = &str> {
    let mut next = 0;
    std::iter::from_fn(move || {
        // The script may put a name before the value.
        let follows_name = |at: &usize| text[..*at].chars().next_back().is_none_or(is_name_char);
        let start =
            text[next..].match_indices('[').map(|(at, _)| next + at).find(follows_name)? + 1;
        // After a quote or another bracket, there is no telling where it ends.
        let end = text[start..].find(['[', ']', '\'', '"', '\\']).map(|length| start + length);
        next = end.filter(|end| text[*end..].starts_with(']')).unwrap_or(text.len());
        Some(&text[start..next])
    })
}

fn holds_substitution(text: &str) -> bool {
    SUBSTITUTIONS.iter().any(|start| text.contains(start))
}
