//! Detects placeholder values that Bash would execute even though they are correctly quoted.
//!
//! Wherever Bash evaluates text as a number or as a variable's name, it runs any command that is
//! substituted inside an array subscript, as in `a[$(command)]`. Scripts have good reasons to
//! evaluate text, so this check rejects the dangerous value rather than the script.

use std::ops::Range;

use super::injection::{is_name_char, strip_command_prefixes};
use super::scanner::SimpleCommand;

/// The operators and builtins that make Bash evaluate text as a number or as a variable's name.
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
/// The builtins that declare variables. They can evaluate text as a number or as a name, and can
/// also expand a value that is a list in parentheses.
const DECLARATION_BUILTINS: [&str; 5] = ["declare", "typeset", "local", "readonly", "export"];
/// The builtins whose `-v` option takes a variable's name.
const NAME_OPTION_BUILTINS: [&str; 4] = ["printf", "test", "[", "[["];
/// The fragments of syntax that make Bash evaluate text as a number or as a variable's name.
const EVALUATING_SYNTAX: [&str; 8] = ["((", "$[", "${!", "]=", "]+=", "]}", "RANDOM=", "OPTIND="];
/// The fragments that show that the script itself puts a variable inside a subscript.
const VARIABLE_SUBSCRIPT_SYNTAX: [&str; 2] = ["[\"$", "[$"];
/// The fragments that show that the script assigns a quoted list in parentheses.
const QUOTED_LIST_SYNTAX: [&str; 2] = ["=\"(", "='("];
/// The fragments that make Bash expand the whole of a value.
const FULL_EXPANSION_SYNTAX: [&str; 4] = ["@P}", "PS4=", "BASH_ENV=", "compgen "];
/// The opening characters of each kind of substitution that can run a command.
const SUBSTITUTION_OPENERS: [&str; 6] = ["`", "$(", "${", "$[", "<(", ">("];

/// The ways in which a script may make Bash evaluate the text of its placeholder values.
#[derive(Debug, Clone, Copy)]
pub struct EvaluationRisk {
    /// Whether Bash may expand an array subscript inside a value.
    expands_subscripts: bool,
    /// Whether Bash may expand a value that is a list in parentheses.
    expands_lists: bool,
    /// Whether Bash may expand any part of any value.
    expands_all: bool,
}

impl EvaluationRisk {
    /// Looks for constructs that evaluate text in `script`, which was scanned into `commands`.
    pub fn analyze(script: &str, commands: &[SimpleCommand]) -> Self {
        let has_syntax =
            |fragments: &[&str]| fragments.iter().any(|fragment| script.contains(fragment));
        let has_word = |wanted: &[&str]| {
            let mut words = commands.iter().flat_map(|command| &command.words);
            words.any(|word| wanted.contains(&word.as_str()))
        };

        let declares_arrays = script.contains("=(") && has_word(&DECLARATION_BUILTINS);
        let expands_lists = declares_arrays || commands.iter().any(is_evaluating_declaration);
        let expands_subscripts = expands_lists
            || has_word(&EVALUATING_WORDS)
            || has_syntax(&EVALUATING_SYNTAX)
            || has_evaluating_expansion(script)
            || commands.iter().any(may_take_variable_name);
        let expands_all = has_syntax(&FULL_EXPANSION_SYNTAX)
            || (expands_subscripts && has_syntax(&VARIABLE_SUBSCRIPT_SYNTAX))
            || (expands_lists && has_syntax(&QUOTED_LIST_SYNTAX));
        Self { expands_subscripts, expands_lists, expands_all }
    }

    /// Returns whether Bash could execute any part of these values.
    pub fn would_execute(self, values: &[&str]) -> bool {
        // The script may concatenate values, so each is checked together with all that follow it.
        (0..values.len()).any(|first| self.would_execute_text(&values[first..].concat()))
    }

    fn would_execute_text(self, text: &str) -> bool {
        let is_fully_expanded = self.expands_all || (self.expands_lists && text.starts_with('('));
        if is_fully_expanded && contains_substitution(text) {
            return true;
        }
        self.expands_subscripts && has_substitution_in_subscript(text)
    }
}

/// Returns whether `command` is a declaration that has options, or that takes a name from a
/// variable. Such a declaration may do more than assign text.
fn is_evaluating_declaration(command: &SimpleCommand) -> bool {
    let [name, arguments @ ..] = strip_command_prefixes(&command.words) else { return false };
    DECLARATION_BUILTINS.contains(&name.as_str())
        && arguments.iter().any(|word| word.starts_with(['-', '$']))
}

/// Returns whether `command` is a builtin with the option `-v`, or with a first argument that could
/// expand to that option.
fn may_take_variable_name(command: &SimpleCommand) -> bool {
    let [name, arguments @ ..] = strip_command_prefixes(&command.words) else { return false };
    if !NAME_OPTION_BUILTINS.contains(&name.as_str()) {
        return false;
    }
    // `[[` parses its operators before it expands variables, so a value cannot become one there.
    let may_expand_to_option =
        name != "[[" && arguments.first().is_some_and(|first| first.starts_with('$'));
    may_expand_to_option || arguments.iter().any(|word| word == "-v")
}

/// Returns whether `script` has a parameter expansion that evaluates text, such as
/// `${name:offset}`, `${name[index]}` or `${name@operator}`.
fn has_evaluating_expansion(script: &str) -> bool {
    script.split("${").skip(1).any(|expansion| {
        let after_name = expansion.trim_start_matches(is_name_char);
        // Forms such as `${name:-default}` also have a colon, but take no offset.
        let has_offset = after_name
            .strip_prefix(':')
            .is_some_and(|after_colon| !after_colon.starts_with(['-', '=', '?', '+']));
        has_offset || after_name.starts_with(['[', '@'])
    })
}

/// Returns whether `text` has a substitution in any part that Bash could read as a subscript.
fn has_substitution_in_subscript(text: &str) -> bool {
    let mut offset = 0;
    while let Some(subscript) = find_subscript(text, offset) {
        offset = subscript.end;
        if contains_substitution(&text[subscript]) {
            return true;
        }
    }
    false
}

/// Returns the byte range inside the first possible array subscript at or after `offset`.
fn find_subscript(text: &str, offset: usize) -> Option<Range<usize>> {
    // A bracket at the very start counts too, because the script may put a name before the value.
    let follows_name = |index: &usize| text[..*index].chars().next_back().is_none_or(is_name_char);
    let mut brackets = text[offset..].match_indices('[').map(|(index, _)| offset + index);
    let start = brackets.find(follows_name)? + 1;

    // After a quote, a backslash or another opening bracket, the subscript could end anywhere, so
    // it is taken to include the rest of the text.
    let rest = &text[start..];
    let length = match rest.find(['[', ']', '\'', '"', '\\']) {
        Some(index) if rest[index..].starts_with(']') => index,
        _ => rest.len(),
    };
    Some(start..start + length)
}

fn contains_substitution(text: &str) -> bool {
    SUBSTITUTION_OPENERS.iter().any(|opener| text.contains(opener))
}
