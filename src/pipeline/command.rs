//! A stage's `command`: a shell script with placeholders.
//!
//! A value never enters the script. It travels in a variable, and the placeholder becomes a
//! reference to that, quoted for where it stands. So a misread quote can split words, but run nothing.

use super::template::{Part, Slot, Template};
use crate::error::{Error, Result};
use crate::model::limits;

#[derive(Debug, Clone)]
pub struct Command {
    pub script: String,
    pub slots: Vec<Slot>,
}

impl Command {
    pub fn new(template: &Template) -> Result<Self> {
        let (mut script, mut slots, mut scanner) = (String::new(), Vec::new(), Scanner::default());
        for part in &template.parts {
            match part {
                Part::Text(text) => {
                    scanner.read(text);
                    script += text;
                }
                Part::Slot(slot) if script.ends_with('$') && !script.ends_with("\\$") => {
                    return Err(Error::invalid(format!(
                        "`${{{}}}` is no variable of the shell",
                        slot.name
                    ))
                    .hint("leave out the `$`"));
                }
                Part::Slot(slot) => {
                    script += &scanner.reference(&variable(slots.len())).ok_or_else(|| {
                        Error::invalid(format!(
                            "`{{{}}}` cannot be quoted where it stands",
                            slot.name
                        ))
                        .hint("move it out of `$((…))`, or unquote the here-document's word")
                    })?;
                    slots.push(slot.clone());
                }
            }
        }
        limits::COMMAND.check(script.len()).map(|()| Self { script, slots })
    }

    pub fn variables(&self, value: impl Fn(&str) -> String) -> Result<Vec<(String, String)>> {
        let variable = |(index, slot): (_, &Slot)| {
            let value = slot.format(value(&slot.name));
            limits::COMMAND
                .check(value.len())
                .map_err(|error| error.within(format!("`{{{}}}`", slot.name)))?;
            Ok((variable(index), value))
        };
        self.slots.iter().enumerate().map(variable).collect()
    }
}

fn variable(index: usize) -> String {
    format!("CYBERVISOR_VALUE_{index}")
}

/// What the shell is inside of.
enum Context {
    Single,
    Double,
    Backticks,
    Parentheses,
    Arithmetic,
    Comment,
    HereDocument { end: String, is_literal: bool },
}

#[derive(Default)]
struct Scanner {
    open: Vec<Context>,
    /// A here-document that starts on the next line.
    announced: Option<Context>,
}

impl Scanner {
    fn reference(&self, variable: &str) -> Option<String> {
        use Context::*;
        match self.open.last() {
            // Bash would evaluate a value in arithmetic.
            Some(Arithmetic | HereDocument { is_literal: true, .. }) => None,
            Some(Single) => Some(format!("'\"${{{variable}}}\"'")),
            Some(Double | HereDocument { .. }) => Some(format!("${{{variable}}}")),
            Some(Backticks | Parentheses | Comment) | None => Some(format!("\"${{{variable}}}\"")),
        }
    }

    fn read(&mut self, text: &str) {
        use Context::*;
        let mut chars = text.char_indices();
        while let Some((at, c)) = chars.next() {
            let (before, rest) = (&text[..at], &text[at + c.len_utf8()..]);
            match (self.open.last(), c) {
                (Some(Single), '\'')
                | (Some(Double), '"')
                | (Some(Backticks), '`')
                | (Some(Parentheses | Arithmetic), ')') => drop(self.open.pop()),
                (Some(Comment), '\n') => {
                    self.open.pop();
                    self.open.extend(self.announced.take());
                }
                (Some(HereDocument { end, .. }), '\n')
                    if rest.lines().next().map(str::trim) == Some(end) =>
                {
                    drop(self.open.pop())
                }
                (Some(Single | Comment | HereDocument { is_literal: true, .. }), _) => {}
                (_, '\\') => drop(chars.next()),
                (_, '`') => self.open.push(Backticks),
                (_, '$') if rest.starts_with('(') => {
                    chars.next();
                    self.open.push(if rest.starts_with("((") { Arithmetic } else { Parentheses });
                }
                (Some(Arithmetic), '(') => self.open.push(Arithmetic),
                (Some(Double | Arithmetic | HereDocument { .. }), _) => {}
                (_, '(') => self.open.push(Parentheses),
                (_, '\'') => self.open.push(Single),
                (_, '"') => self.open.push(Double),
                (_, '#')
                    if before.ends_with(char::is_whitespace)
                        || (at == 0 && rest.starts_with([' ', '!'])) =>
                {
                    self.open.push(Comment)
                }
                (_, '<')
                    if rest.starts_with('<')
                        && !rest.starts_with("<<")
                        && !before.ends_with('<') =>
                {
                    let word = rest[1..].trim_start_matches(['-', ' ']);
                    let word =
                        word.split(|c: char| c.is_whitespace() || ";|&<>)".contains(c)).next();
                    let end = word.unwrap_or_default().replace(['\'', '"', '\\'], "");
                    self.announced = Some(HereDocument { is_literal: word != Some(&end), end });
                }
                (_, '\n') => self.open.extend(self.announced.take()),
                _ => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Each prints the value between `<` and `>`.
    const SCRIPTS: [&str; 9] = [
        "printf '<%s>' {v}",
        "printf %s \"<{v}>\"",
        "printf %s '<{v}>'",
        "printf %s \\<{v}\\>",
        "printf %s \"$(printf '<%s>' {v})\"",
        "x=`printf '<%s>' {v}`; printf %s \"$x\"",
        "# it's a comment\n: \"it's\" \\' $((1 + (2))) # \"\nprintf '<%s>' {v}",
        "cat <<END\n<{v}>\nEND",
        "cat <<-'END' >/dev/null\nit's\n\tEND\nprintf '<%s>' {v}",
    ];

    fn command(script: &str) -> Result<Command> {
        Command::new(&Template::parse(script, |name| name == "v"))
    }

    #[test]
    fn a_place_where_text_cannot_be_quoted_is_refused() {
        assert!(command("echo ${v}").is_err());
        assert!(command("echo $(( {v} + 1 ))").is_err());
        assert!(command("cat <<'END'\n{v}\nEND").is_err());
    }

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn the_shell_gets_any_value_as_it_is(script in prop::sample::select(&SCRIPTS[..]), value in r#"([ ;'"`$()*\\\né]|echo|\nEND\n){0,10}"#) {
            let command = command(script).unwrap();
            let mut shell = std::process::Command::new("/bin/sh");
            let output = shell.args(["-c", &command.script]).envs(
                command.variables(|_| value.clone()).unwrap()
            ).output().unwrap();
            prop_assert_eq!(
                String::from_utf8(output.stdout).unwrap().trim_end().to_owned(),
                format!("<{value}>"),
            );
        }
    }
}
