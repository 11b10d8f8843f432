//! Finds the commands that would run a placeholder's value as code, such as `eval` and `sh -c`.

use std::collections::BTreeSet;

use super::VARIABLE_PREFIX;
use super::scanner::{FUNCTION_KEYWORD, SimpleCommand};

/// The command is the next word after these, and after their options.
const PREFIXES: [&str; 22] = [
    "if", "then", "elif", "else", "while", "until", "do", "!", "{", "time", "exec", "command",
    "builtin", "env", "sudo", "timeout", "nohup", "nice", "setsid", "stdbuf", "xargs", "busybox",
];
/// These options of a prefix take the next word.
const PREFIX_OPTIONS: [&str; 6] = ["-s", "-k", "-u", "-n", "-I", "-P"];
/// These run their arguments as shell code.
const EVALUATORS: [&str; 6] = ["eval", "trap", "alias", "ssh", "su", "watch"];
const SHELLS: [&str; 8] = ["sh", "bash", "dash", "ash", "zsh", "ksh", "source", "."];
/// Each has the letters of its options that take code.
const INTERPRETERS: [(&str, &str); 4] =
    [("python", "c"), ("node", "ep"), ("perl", "eE"), ("ruby", "e")];
/// These options of a shell or an interpreter take the next word, which is no code.
const SETTING_OPTIONS: [&str; 4] = ["-o", "-O", "-W", "-X"];
/// A function or `set` can put a value into these.
const POSITIONALS: [&str; 11] = ["1", "2", "3", "4", "5", "6", "7", "8", "9", "@", "*"];

/// Returns the name of a command that would run a value as code.
pub fn find_injection_sink(commands: &[SimpleCommand]) -> Option<String> {
    let taint = Taint::of(commands);
    let mut is_input_tainted = false;
    for command in commands {
        let words = strip_command_prefixes(&command.words);
        is_input_tainted =
            (command.is_piped && is_input_tainted) || taint.is_in(&command.here_document);
        let Some((name, arguments)) = words.split_first() else { continue };
        if taint.chooses(name) {
            return Some("the shell".to_owned());
        }
        let has_value = arguments.iter().any(|word| taint.is_in(word));
        if has_value && EVALUATORS.contains(&program(name)) {
            return Some(format!("`{name}`"));
        }
        // With such an option, `xargs` writes its input into the command's arguments.
        let is_rewritten = is_input_tainted
            && command.words.iter().any(|word| word == "xargs")
            && command.words.iter().any(|word| word.to_lowercase().starts_with("-i"));
        // It may be another command's argument, as in `docker exec app sh -c …`.
        for (at, word) in words.iter().enumerate() {
            let is_command = at == 0;
            if !is_command && word == "." {
                continue;
            }
            let is_tainted = match source_of_code(word, &words[at + 1..]) {
                Some(Source::Argument(code)) => is_rewritten || taint.is_in(code),
                Some(Source::File(path)) if path.starts_with("<(") => taint.is_in(path),
                Some(Source::File(path)) => {
                    is_command
                        && arguments.first().is_some_and(|first| first == path)
                        && taint.chooses(path)
                }
                Some(Source::Input) => {
                    let has_string = arguments.iter().any(|word| word.starts_with("<<<"));
                    is_command && (is_input_tainted || (has_string && has_value))
                }
                None => false,
            };
            if is_tainted {
                return Some(format!("`{word}`"));
            }
        }
        is_input_tainted |= has_value;
    }
    None
}

/// Where a shell or an interpreter takes its code from.
enum Source<'a> {
    Argument(&'a str),
    File(&'a str),
    Input,
}

/// Returns `None` if `name` is no shell or interpreter.
fn source_of_code<'a>(name: &str, arguments: &'a [String]) -> Option<Source<'a>> {
    let name = program(name);
    let is_shell = SHELLS.contains(&name);
    let unversioned = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    let interpreter = INTERPRETERS.iter().find(|(known, _)| *known == unversioned);
    let code_letters = if is_shell { "c" } else { interpreter?.1 };

    let mut takes_code = false;
    let mut words = arguments.iter().map(String::as_str);
    while let Some(word) = words.next() {
        if word == "-" || word == "/dev/stdin" || (is_shell && word == "-s") {
            break;
        }
        if !is_shell && word.starts_with("-m") {
            return Some(Source::File(word));
        }
        let redirection = word.trim_start_matches(|c: char| c.is_ascii_digit() || c == '&');
        if redirection.starts_with('>') || (is_shell && word.starts_with('+')) {
            // The target of a redirection may be the next word.
            if word.ends_with('>') {
                words.next();
            }
            continue;
        }
        let Some(option) = word.strip_prefix('-') else {
            return Some(match word {
                _ if takes_code => Source::Argument(word),
                _ if word.starts_with('<') && !word.starts_with("<(") => Source::Input,
                _ => Source::File(word),
            });
        };
        let is_code_option = match option.strip_prefix('-') {
            Some(long) => long.starts_with("eval") || long.starts_with("print"),
            None => option
                .chars()
                .take_while(|letter| letter.is_ascii_alphabetic() && !"IM".contains(*letter))
                .any(|letter| code_letters.contains(letter)),
        };
        if is_code_option && word.contains('$') {
            return Some(Source::Argument(word));
        }
        takes_code |= is_code_option;
        if SETTING_OPTIONS.contains(&word) || (is_shell && word.ends_with('o')) {
            words.next();
        }
    }
    Some(Source::Input)
}

/// The shell's variables that may hold a placeholder's value.
struct Taint {
    names: BTreeSet<String>,
    /// Whether a function or `set` gets a value as its first argument.
    is_first_positional: bool,
}

impl Taint {
    fn of(commands: &[SimpleCommand]) -> Self {
        let names = POSITIONALS.map(str::to_owned).into();
        let mut taint = Self { names, is_first_positional: false };
        let mut functions = BTreeSet::from(["set"]);
        let shifts =
            commands.iter().any(|command| command.words.iter().any(|word| word == "shift"));
        for command in commands {
            let words =
                Vec::from_iter(strip_command_prefixes(&command.words).iter().map(String::as_str));
            let has_value = words.iter().any(|word| taint.is_in(word));
            match words[..] {
                [FUNCTION_KEYWORD, name, ..] => _ = functions.insert(name),
                [name, "--", first, ..] | [name, first, ..] if functions.contains(name) => {
                    taint.is_first_positional |= taint.chooses(first) || (shifts && has_value);
                }
                ["read" | "mapfile" | "readarray", ..] => {
                    taint.names.extend(words.iter().map(|word| (*word).to_owned()));
                }
                ["for", name, ..] | ["printf", "-v", name, ..] if has_value => {
                    taint.names.insert(name.to_owned());
                }
                _ => {}
            }
            for (name, value) in command.words.iter().filter_map(|word| assignment(word)) {
                if taint.is_in(value) {
                    taint.names.insert(name.to_owned());
                }
            }
        }
        taint
    }

    fn is_in(&self, text: &str) -> bool {
        text.match_indices('$').any(|(at, _)| self.at_start(&text[at..]).is_some())
    }

    /// Returns whether a value decides which program or script `word` names.
    fn chooses(&self, word: &str) -> bool {
        self.at_start(word)
            .is_some_and(|name| self.is_first_positional || !POSITIONALS.contains(&name))
    }

    /// Returns the name of the tainted variable that `text` begins with a reference to.
    fn at_start<'a>(&self, text: &'a str) -> Option<&'a str> {
        let rest = text.strip_prefix('$')?.trim_start_matches('{');
        let length = rest.find(|c| !is_name_char(c)).unwrap_or(rest.len());
        let name = rest.get(..length.max(1))?;
        (name.starts_with(VARIABLE_PREFIX) || self.names.contains(name)).then_some(name)
    }
}

/// Skips the keywords, assignments and wrappers such as `timeout 5` before a command's name.
pub fn strip_command_prefixes(mut words: &[String]) -> &[String] {
    let mut is_wrapped = false;
    while let [word, rest @ ..] = words {
        let is_option = is_wrapped && word.starts_with(|c: char| c == '-' || c.is_ascii_digit());
        if !is_option && !PREFIXES.contains(&word.as_str()) && assignment(word).is_none() {
            break;
        }
        is_wrapped = true;
        // The time limit may itself be a value.
        let is_limit_next =
            word == "timeout" && rest.first().is_some_and(|next| !next.starts_with('-'));
        let takes_next = is_limit_next || PREFIX_OPTIONS.contains(&word.as_str());
        words = if takes_next { rest.get(1..).unwrap_or_default() } else { rest };
    }
    words
}

fn assignment(word: &str) -> Option<(&str, &str)> {
    let (name, value) = word.split_once('=')?;
    let name = name.trim_end_matches('+');
    (!name.is_empty() && name.chars().all(is_name_char)).then_some((name, value))
}

fn program(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or(word)
}

pub fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}
