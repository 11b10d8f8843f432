//! Finds the commands that would run a placeholder's value as code, such as `eval` and `sh -c`.
//!
//! Text is called tainted if it may contain a placeholder's value. A sink is a command that would
//! run tainted text.

use std::collections::BTreeSet;

use super::VARIABLE_PREFIX;
use super::scanner::{FUNCTION_KEYWORD, SimpleCommand};

/// The keywords and wrapper programs that can come, with their options, before a command's name.
const COMMAND_PREFIXES: [&str; 22] = [
    "if", "then", "elif", "else", "while", "until", "do", "!", "{", "time", "exec", "command",
    "builtin", "env", "sudo", "timeout", "nohup", "nice", "setsid", "stdbuf", "xargs", "busybox",
];
/// The options of a wrapper program that take the next word as their argument.
const PREFIX_OPTIONS_WITH_ARGUMENT: [&str; 6] = ["-s", "-k", "-u", "-n", "-I", "-P"];
/// The commands that run their arguments as shell code.
const EVAL_COMMANDS: [&str; 6] = ["eval", "trap", "alias", "ssh", "su", "watch"];
/// The shells, and the builtins that run a file as shell code.
const SHELLS: [&str; 8] = ["sh", "bash", "dash", "ash", "zsh", "ksh", "source", "."];
/// The other interpreters, each with the letters of its short options that take code.
const INTERPRETERS: [(&str, &str); 4] =
    [("python", "c"), ("node", "ep"), ("perl", "eE"), ("ruby", "e")];
/// The options of a shell or an interpreter that take the next word as a setting, not as code.
const SETTING_OPTIONS: [&str; 4] = ["-o", "-O", "-W", "-X"];
/// The positional parameters. A function call or `set` can put a placeholder's value into them.
const POSITIONAL_PARAMETERS: [&str; 11] = ["1", "2", "3", "4", "5", "6", "7", "8", "9", "@", "*"];

/// Finds the first command that would run a placeholder's value as code. Returns its name as an
/// error message should show it, or `None` if there is no such command.
pub fn find_injection_sink(commands: &[SimpleCommand]) -> Option<String> {
    let taint = Taint::analyze(commands);
    let mut is_stdin_tainted = false;
    for command in commands {
        let is_pipe_tainted = command.is_piped && is_stdin_tainted;
        is_stdin_tainted = is_pipe_tainted || taint.appears_in(&command.here_document);

        let [name, arguments @ ..] = strip_command_prefixes(&command.words) else { continue };
        if taint.selects_program(name) {
            return Some("the shell".to_owned());
        }
        let has_tainted_argument = taint.appears_in_any(arguments);
        if has_tainted_argument && EVAL_COMMANDS.contains(&basename(name)) {
            return Some(format!("`{name}`"));
        }
        if let Some(interpreter) = find_tainted_interpreter(command, &taint, is_stdin_tainted) {
            return Some(format!("`{interpreter}`"));
        }
        // The command may print its arguments, which taints the input of the next one in a pipe.
        is_stdin_tainted |= has_tainted_argument;
    }
    None
}

/// Returns the first word of `command` that names a shell or an interpreter with tainted code.
fn find_tainted_interpreter<'a>(
    command: &'a SimpleCommand,
    taint: &Taint,
    is_stdin_tainted: bool,
) -> Option<&'a str> {
    let xargs_inserts_taint = is_stdin_tainted && has_xargs_replace_option(command);
    let words = strip_command_prefixes(&command.words);

    // The interpreter may be an argument of another command, as in `docker exec app sh -c …`.
    for (index, word) in words.iter().enumerate() {
        let is_command_name = index == 0;
        // As an argument, `.` is the current directory rather than the builtin.
        if !is_command_name && word == "." {
            continue;
        }
        let arguments = &words[index + 1..];
        let Some(source) = find_code_source(word, arguments) else { continue };
        let is_tainted = match source {
            CodeSource::Argument(code) => xargs_inserts_taint || taint.appears_in(code),
            // With process substitution, the file holds the output of the command inside `<(…)`.
            CodeSource::File(path) if path.starts_with("<(") => taint.appears_in(path),
            CodeSource::File(path) => {
                let is_first_argument = arguments.first().is_some_and(|first| first == path);
                is_command_name && is_first_argument && taint.selects_program(path)
            }
            CodeSource::Stdin => {
                let has_here_string = arguments.iter().any(|word| word.starts_with("<<<"));
                let is_here_string_tainted = has_here_string && taint.appears_in_any(arguments);
                is_command_name && (is_stdin_tainted || is_here_string_tainted)
            }
        };
        if is_tainted {
            return Some(word);
        }
    }
    None
}

/// Returns whether `command` runs `xargs` with `-I` or `-i`. These options make `xargs` insert its
/// input into the arguments of the command that it runs.
fn has_xargs_replace_option(command: &SimpleCommand) -> bool {
    command.words.iter().any(|word| word == "xargs")
        && command.words.iter().any(|word| word.to_lowercase().starts_with("-i"))
}

/// The place from which a shell or an interpreter reads its code.
enum CodeSource<'a> {
    /// This argument is the code itself, as in `sh -c CODE`.
    Argument(&'a str),
    /// This argument is a script's path, or the `-m` option that selects a module.
    File(&'a str),
    Stdin,
}

/// Returns where `program` would read its code from if it were run with `arguments`, or `None` if
/// it is not a shell or an interpreter.
fn find_code_source<'a>(program: &str, arguments: &'a [String]) -> Option<CodeSource<'a>> {
    let name = basename(program);
    let is_shell = SHELLS.contains(&name);
    let code_letters = if is_shell { "c" } else { interpreter_code_letters(name)? };

    let mut has_code_option = false;
    let mut words = arguments.iter().map(String::as_str);
    while let Some(word) = words.next() {
        if word == "-" || word == "/dev/stdin" || (is_shell && word == "-s") {
            return Some(CodeSource::Stdin);
        }
        // This option runs a module, as in `python -m pytest`.
        if !is_shell && word.starts_with("-m") {
            return Some(CodeSource::File(word));
        }

        let turns_off_shell_option = is_shell && word.starts_with('+');
        if is_output_redirection(word) || turns_off_shell_option {
            // The target of a redirection may be the next word.
            if word.ends_with('>') {
                words.next();
            }
            continue;
        }

        // The first word that is not an option determines where the code comes from.
        let Some(option) = word.strip_prefix('-') else {
            if has_code_option {
                return Some(CodeSource::Argument(word));
            }
            let is_input_redirection = word.starts_with('<') && !word.starts_with("<(");
            if is_input_redirection {
                return Some(CodeSource::Stdin);
            }
            return Some(CodeSource::File(word));
        };

        if is_code_option(option, code_letters) {
            // The code may be attached to the option, as in `-e"$code"`.
            if word.contains('$') {
                return Some(CodeSource::Argument(word));
            }
            has_code_option = true;
        }
        // A shell's `-o` may also end a group of options, as in `-eo pipefail`.
        if SETTING_OPTIONS.contains(&word) || (is_shell && word.ends_with('o')) {
            words.next();
        }
    }
    Some(CodeSource::Stdin)
}

/// Returns the letters of the interpreter's options that take code, or `None` if `name` is not a
/// known interpreter. The name may end in a version, as `python3.11` does.
fn interpreter_code_letters(name: &str) -> Option<&'static str> {
    let unversioned = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    let (_, letters) = INTERPRETERS.iter().find(|(known, _)| *known == unversioned)?;
    Some(letters)
}

/// Returns whether `word` redirects output, as `>out`, `2>&1` and `&>` do.
fn is_output_redirection(word: &str) -> bool {
    word.trim_start_matches(|c: char| c.is_ascii_digit() || c == '&').starts_with('>')
}

/// Returns whether `option`, given without its first `-`, takes code as its argument.
fn is_code_option(option: &str, code_letters: &str) -> bool {
    if let Some(long_name) = option.strip_prefix('-') {
        return long_name.starts_with("eval") || long_name.starts_with("print");
    }
    // The letters after `I` or `M` are that option's argument, as in `ruby -Itest`.
    option
        .chars()
        .take_while(|letter| letter.is_ascii_alphabetic() && !"IM".contains(*letter))
        .any(|letter| code_letters.contains(letter))
}

/// The shell variables that may hold a placeholder's value.
struct Taint {
    /// The names of the variables. The positional parameters are always among them. The variables
    /// that carry the placeholders are not listed, because their prefix identifies them.
    variables: BTreeSet<String>,
    /// Whether a placeholder's value may end up in `$1`, through a function call or `set`.
    reaches_first_positional: bool,
}

impl Taint {
    /// Follows the placeholders' values through assignments, loops, `read` and function calls.
    fn analyze(commands: &[SimpleCommand]) -> Self {
        let variables = BTreeSet::from(POSITIONAL_PARAMETERS.map(str::to_owned));
        let mut taint = Self { variables, reaches_first_positional: false };
        // `set` is treated as a function, because it also assigns the positional parameters.
        let mut functions = BTreeSet::from(["set"]);
        // With `shift`, any argument can become the first.
        let uses_shift =
            commands.iter().any(|command| command.words.iter().any(|word| word == "shift"));

        for command in commands {
            let words: Vec<&str> =
                strip_command_prefixes(&command.words).iter().map(String::as_str).collect();
            let has_tainted_word = words.iter().any(|word| taint.appears_in(word));
            match words[..] {
                [FUNCTION_KEYWORD, name, ..] => {
                    functions.insert(name);
                }
                [name, "--", first, ..] | [name, first, ..] if functions.contains(name) => {
                    let may_shift_to_first = uses_shift && has_tainted_word;
                    let is_first_tainted = taint.selects_program(first) || may_shift_to_first;
                    taint.reaches_first_positional |= is_first_tainted;
                }
                // These may read a value from their input, and any word may be the variable's name.
                ["read" | "mapfile" | "readarray", ..] => {
                    taint.variables.extend(words.iter().map(|word| (*word).to_owned()));
                }
                ["for", name, ..] | ["printf", "-v", name, ..] if has_tainted_word => {
                    taint.variables.insert(name.to_owned());
                }
                _ => {}
            }
            for (name, value) in command.words.iter().filter_map(|word| parse_assignment(word)) {
                if taint.appears_in(value) {
                    taint.variables.insert(name.to_owned());
                }
            }
        }
        taint
    }

    /// Returns whether `text` refers to a tainted variable anywhere.
    fn appears_in(&self, text: &str) -> bool {
        text.match_indices('$').any(|(index, _)| self.leading_variable(&text[index..]).is_some())
    }

    fn appears_in_any(&self, words: &[String]) -> bool {
        words.iter().any(|word| self.appears_in(word))
    }

    /// Returns whether a placeholder's value decides which program or script `word` names.
    fn selects_program(&self, word: &str) -> bool {
        let Some(name) = self.leading_variable(word) else { return false };
        // A function that runs `"$@"` is safe as long as no value can be its first argument.
        self.reaches_first_positional || !POSITIONAL_PARAMETERS.contains(&name)
    }

    /// Returns the variable's name if `text` starts with a reference to a tainted variable.
    fn leading_variable<'a>(&self, text: &'a str) -> Option<&'a str> {
        let rest = text.strip_prefix('$')?.trim_start_matches('{');
        let name_length = rest.find(|c| !is_name_char(c)).unwrap_or(rest.len());
        // The names `@` and `*` are one character long, but have no name characters.
        let name = rest.get(..name_length.max(1))?;
        let is_tainted = name.starts_with(VARIABLE_PREFIX) || self.variables.contains(name);
        is_tainted.then_some(name)
    }
}

/// Returns the part of `words` that starts with the command's name. Skips the keywords, assignments
/// and wrapper programs, such as `timeout 5`, that come before the name.
pub fn strip_command_prefixes(mut words: &[String]) -> &[String] {
    let mut is_after_prefix = false;
    while let [word, rest @ ..] = words {
        let is_prefix_argument =
            is_after_prefix && word.starts_with(|c: char| c == '-' || c.is_ascii_digit());
        let is_skipped = is_prefix_argument
            || COMMAND_PREFIXES.contains(&word.as_str())
            || parse_assignment(word).is_some();
        if !is_skipped {
            break;
        }
        is_after_prefix = true;

        // The duration after `timeout` may be a placeholder, so it need not start with a digit.
        let is_duration_next =
            word == "timeout" && rest.first().is_some_and(|next| !next.starts_with('-'));
        let takes_next_word =
            is_duration_next || PREFIX_OPTIONS_WITH_ARGUMENT.contains(&word.as_str());
        words = if takes_next_word { rest.get(1..).unwrap_or_default() } else { rest };
    }
    words
}

/// Splits `name=value` or `name+=value` into the name and the value.
fn parse_assignment(word: &str) -> Option<(&str, &str)> {
    let (name, value) = word.split_once('=')?;
    let name = name.trim_end_matches('+');
    if name.is_empty() || !name.chars().all(is_name_char) {
        return None;
    }
    Some((name, value))
}

/// Returns the part of `path` after its last slash.
fn basename(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Returns whether `c` can be part of a shell variable's name.
pub fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}
