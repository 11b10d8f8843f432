//! Finds the places where a script would run a placeholder's value, however well that is quoted.
//!
//! A script that hands a value to `eval` or to an interpreter is refused when it is loaded. Bash
//! also runs a command inside an array's subscript wherever it evaluates a number or a name. Scripts
//! do that for good reasons, so there it is the value that is refused.

use std::collections::BTreeSet;

use super::VARIABLE_PREFIX;
use super::scanner::SimpleCommand;

/// The command is the next word after these.
const PREFIXES: [&str; 15] = [
    "if", "then", "elif", "else", "while", "until", "do", "!", "{", "time", "exec", "command",
    "builtin", "env", "sudo",
];
/// These run their arguments as shell code.
const EVALUATORS: [&str; 6] = ["eval", "trap", "alias", "ssh", "su", "watch"];
/// These run the code that follows `-c` or `-e`, or else a file, or else their input.
const INTERPRETERS: [&str; 13] = [
    "sh", "bash", "dash", "ash", "zsh", "ksh", "source", ".", "python", "python3", "node", "perl",
    "ruby",
];
/// With these words, Bash evaluates text as a number or as a variable's name.
const EVALUATING_WORDS: [&str; 18] = [
    "-eq",
    "-ne",
    "-lt",
    "-le",
    "-gt",
    "-ge",
    "-v",
    "let",
    "declare",
    "typeset",
    "local",
    "readonly",
    "read",
    "unset",
    "mapfile",
    "readarray",
    "getopts",
    "wait",
];
/// Likewise with these parts of words.
const EVALUATING_TEXTS: [&str; 8] = ["((", "$[", "${!", "]=", "]+=", "]}", "RANDOM=", "OPTIND="];

/// Returns the name of a command that would run a value as code.
pub fn runs_a_value(commands: &[SimpleCommand]) -> Option<String> {
    let taint = Taint::of(commands);
    let mut is_input_tainted = false;
    for command in commands {
        let words = without_prefixes(&command.words);
        is_input_tainted = (command.is_piped && is_input_tainted) || taint.is_in(&command.input);
        let Some((name, arguments)) = words.split_first() else { continue };
        if taint.starts(name) {
            return Some("the shell".to_owned());
        }
        let has_value = arguments.iter().any(|word| taint.is_in(word));
        if has_value && EVALUATORS.contains(&program(name)) {
            return Some(format!("`{name}`"));
        }
        // It may be another command's argument, as in `timeout 5 sh -c …`.
        for (at, word) in words.iter().enumerate() {
            let is_interpreter = INTERPRETERS.contains(&program(word)) && (at == 0 || word != ".");
            if is_interpreter && taint.is_code_of(&words[at + 1..], is_input_tainted) {
                return Some(format!("`{word}`"));
            }
        }
        is_input_tainted |= has_value;
    }
    None
}

/// Returns whether Bash may evaluate some text in this script as a number or as a name.
pub fn evaluates_text(script: &str, commands: &[SimpleCommand]) -> bool {
    let evaluates = |command: &SimpleCommand| {
        let words = without_prefixes(&command.words);
        // As their first argument, a value could be the option `-v`.
        let takes_options = matches!(words, [name, first, ..]
            if ["printf", "test", "[", "export"].contains(&&**name) && first.starts_with('$'));
        takes_options || words.iter().any(|word| EVALUATING_WORDS.contains(&&**word))
    };
    let has_substring = script.split("${").skip(1).any(|rest| {
        let after_name = rest.trim_start_matches(is_name_char);
        after_name.starts_with(['[', '@'])
            || (after_name.starts_with(':') && !after_name[1..].starts_with(['-', '=', '?', '+']))
    });
    has_substring
        || commands.iter().any(evaluates)
        || EVALUATING_TEXTS.iter().any(|text| script.contains(text))
}

/// Returns whether `value` could run a command where Bash evaluates it.
pub fn holds_substitution(value: &str) -> bool {
    value.contains('`') || ["$(", "${", "$[", "<(", ">("].iter().any(|start| value.contains(start))
}

/// The names of the shell's variables that may hold a placeholder's value.
struct Taint(BTreeSet<String>);

impl Taint {
    fn of(commands: &[SimpleCommand]) -> Self {
        // A function or `set` can put a value into the positional parameters.
        let mut taint = Self(["1", "2", "3", "@", "*"].map(str::to_owned).into());
        for command in commands {
            match without_prefixes(&command.words) {
                [name, variables @ ..] if name == "read" => {
                    taint.0.extend(variables.iter().cloned())
                }
                [name, variable, items @ ..]
                    if name == "for" && items.iter().any(|item| taint.is_in(item)) =>
                {
                    taint.0.insert(variable.clone());
                }
                _ => {}
            }
            for (name, value) in command.words.iter().filter_map(|word| assignment(word)) {
                if taint.is_in(value) {
                    taint.0.insert(name.to_owned());
                }
            }
        }
        taint
    }

    fn is_in(&self, text: &str) -> bool {
        text.match_indices('$').any(|(at, _)| self.starts(&text[at..]))
    }

    /// Returns whether `text` begins with a reference to one of the variables.
    fn starts(&self, text: &str) -> bool {
        let Some(rest) = text.strip_prefix('$') else { return false };
        let rest = rest.trim_start_matches('{');
        let length = rest.find(|c| !is_name_char(c)).unwrap_or(rest.len());
        let name = rest.get(..length.max(1)).unwrap_or_default();
        name.starts_with(VARIABLE_PREFIX) || self.0.contains(name)
    }

    /// Returns whether an interpreter with these arguments would run a value.
    fn is_code_of(&self, arguments: &[String], is_input_tainted: bool) -> bool {
        let is_code_option = |word: &str| word.starts_with('-') && word.ends_with(['c', 'e']);
        if let Some(option) = arguments.iter().position(|word| is_code_option(word)) {
            let code = arguments[option..].iter().find(|word| !word.starts_with('-'));
            if code.is_some_and(|code| self.is_in(code)) {
                return true;
            }
        }
        match arguments.iter().position(|word| word == "-" || !word.starts_with('-')) {
            Some(at) if arguments[at].starts_with("<<<") => {
                arguments[at..].iter().any(|word| self.is_in(word))
            }
            Some(at) if arguments[at].starts_with("<(") => self.is_in(&arguments[at]),
            Some(at) if arguments[at] != "-" && !arguments[at].starts_with('<') => false,
            _ => is_input_tainted,
        }
    }
}

/// Skips the keywords and assignments before a command's name.
fn without_prefixes(words: &[String]) -> &[String] {
    let is_prefix =
        |word: &&String| PREFIXES.contains(&word.as_str()) || assignment(word).is_some();
    &words[words.iter().take_while(is_prefix).count()..]
}

fn assignment(word: &str) -> Option<(&str, &str)> {
    let (name, value) = word.split_once('=')?;
    let name = name.trim_end_matches('+');
    (!name.is_empty() && name.chars().all(is_name_char)).then_some((name, value))
}

fn program(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or(word)
}

fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}
