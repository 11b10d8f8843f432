//! Turns a stage's `command`, a shell script with placeholders, into a script that is safe to run.
//!
//! A placeholder's value is never inserted into the script. It is passed in an environment
//! variable, and the placeholder is replaced by a reference to that variable, quoted to suit its
//! position. If the scanner misreads the quoting, a value may be split into words, but is not run.

mod evaluation;
mod injection;
mod scanner;

use self::evaluation::EvaluationRisk;
use self::scanner::ShellScanner;
use super::template::{Placeholder, Template, TemplatePart};
use crate::error::{Error, Result};
use crate::model::limits;

/// The prefix of the environment variables that carry the placeholders' values.
const VARIABLE_PREFIX: &str = "CYBERVISOR_VALUE_";

/// A stage's shell script, which has been checked for ways to run a placeholder's value as code.
#[derive(Debug, Clone)]
pub struct StageCommand {
    /// The script, with a reference to a variable in place of each placeholder.
    pub script: String,
    /// The placeholders in order of appearance. Each index is the suffix of a variable's name.
    pub placeholders: Vec<Placeholder>,
    evaluation_risk: EvaluationRisk,
}

impl StageCommand {
    /// Builds the script from `template`.
    ///
    /// Fails if the script is too long, if a placeholder cannot be quoted, or if a command would
    /// run a placeholder's value as code.
    pub fn new(template: &Template) -> Result<Self> {
        let mut script = String::new();
        let mut placeholders = Vec::new();
        let mut scanner = ShellScanner::default();
        for part in &template.parts {
            let text = match part {
                TemplatePart::Text(text) => text.clone(),
                TemplatePart::Placeholder(placeholder) => {
                    let variable = variable_name(placeholders.len());
                    placeholders.push(placeholder.clone());
                    variable_reference(placeholder, &variable, &script, &scanner)?
                }
            };
            script += &text;
            limits::COMMAND_BYTES.check(script.len())?;
            scanner.feed(&text);
        }

        let commands = scanner.finish();
        if !placeholders.is_empty()
            && let Some(sink) = injection::find_injection_sink(&commands)
        {
            let message = format!("{sink} would run a placeholder's value as code");
            let hint = "pass the placeholder as an argument to a script of your own";
            return Err(Error::invalid(message).hint(hint));
        }
        let evaluation_risk = EvaluationRisk::analyze(&script, &commands);
        Ok(Self { script, placeholders, evaluation_risk })
    }

    /// Returns the environment variables that carry the placeholders' values. `value_of` looks up
    /// the value for a placeholder's name.
    ///
    /// Fails if a value is too long, or if Bash could execute a part of it in this script.
    pub fn env_vars(&self, value_of: impl Fn(&str) -> String) -> Result<Vec<(String, String)>> {
        let mut variables = Vec::new();
        for (index, placeholder) in self.placeholders.iter().enumerate() {
            // An environment variable cannot hold a NUL byte.
            let value = placeholder.format(value_of(&placeholder.name)).replace('\0', "");
            limits::COMMAND_BYTES
                .check(value.len())
                .map_err(|error| error.with_context(format!("`{{{}}}`", placeholder.name)))?;
            variables.push((variable_name(index), value));
        }

        let values: Vec<&str> = variables.iter().map(|(_, value)| value.as_str()).collect();
        if self.evaluation_risk.would_execute(&values) {
            let message = "a placeholder's value holds shell code, which Bash could run where this \
                           command evaluates a number or a name";
            let hint = "correct the value, or pass it as an argument to a script of your own";
            return Err(Error::invalid(message).hint(hint));
        }
        Ok(variables)
    }
}

/// Returns the name of the environment variable for the placeholder at `index`.
fn variable_name(index: usize) -> String {
    format!("{VARIABLE_PREFIX}{index}")
}

/// Returns the quoted reference to `variable` that replaces `placeholder`. `preceding` is the part
/// of the script before the placeholder, which `scanner` has already been fed.
fn variable_reference(
    placeholder: &Placeholder,
    variable: &str,
    preceding: &str,
    scanner: &ShellScanner,
) -> Result<String> {
    let follows_dollar_sign = preceding.ends_with('$') && !preceding.ends_with("\\$");
    if follows_dollar_sign {
        let message = format!("`${{{}}}` is not a shell variable", placeholder.name);
        return Err(Error::invalid(message).hint("leave out the `$`"));
    }
    scanner.quoted_reference(variable).ok_or_else(|| {
        let message = format!("`{{{}}}` cannot be quoted where it stands", placeholder.name);
        let hint = "move it out of `$((…))`, or unquote the here-document's word";
        Error::invalid(message).hint(hint)
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Scripts that each print the value of `{v}` between `<` and `>`, with different quoting.
    const PRINTING_SCRIPTS: [&str; 9] = [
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

    /// A regular expression for values that are made of shell syntax.
    const SHELL_SYNTAX_REGEX: &str = r#"([ ;'"`$()*\\\né]|echo|\nEND\n){0,10}"#;

    /// Parses `script` as a command whose only known placeholder is `{v}`.
    fn parse_command(script: &str) -> Result<StageCommand> {
        StageCommand::new(&Template::parse(script, |name| name == "v"))
    }

    #[test]
    fn rejects_a_placeholder_that_cannot_be_quoted() {
        assert!(parse_command("echo ${v}").is_err());
        assert!(parse_command("echo $(( {v} + 1 ))").is_err());
        assert!(parse_command("cat <<'END'\n{v}\nEND").is_err());
    }

    #[test]
    fn rejects_a_script_that_would_run_a_value_as_code() {
        for script in [
            "{v}",
            "true && A=1 \"{v}\" x",
            "eval echo {v}",
            "x={v}; eval \"$x\"",
            "x={v}\n$x",
            "timeout 5 /bin/bash -ec \"echo {v}\"",
            "sh -c 'echo {v}'",
            "bash -c \"$(echo {v})\"",
            "echo {v} | tr a b | sh",
            "sh <<END\necho {v}\nEND",
            "bash <<< {v}",
            ". <(echo {v})",
            "python3 -c \"print('{v}')\"",
            "ssh host deploy {v}",
            "bash -cx \"echo {v}\"",
            "printf -v c 'echo %s' {v}; eval \"$c\"",
            "sh -c \"$(printf %s \"$(echo {v})\")\"",
            "echo {v} | xargs -I% sh -c 'echo %'",
            "case x in x) eval {v};; esac",
            "f() { eval \"$1\"; }; f {v}",
            "function f { \"$@\"; }; f {v}",
            "echo {v} | bash -o pipefail",
            "echo {v} | bash -s name",
            "timeout -s KILL 5 {v}",
            "python3.11 -c \"print({v})\"",
            "python3 {v}",
            "echo {v} | bash > out 2>&1",
            "echo {v} | bash /dev/stdin",
            "bash +e -c {v}",
            "f() { shift; \"$@\"; }; f x {v}",
            "docker exec app sh -c {v}",
            "perl -pe 's/a/{v}/' file",
        ] {
            assert!(parse_command(script).is_err(), "{script}");
        }
    }

    #[test]
    fn accepts_a_script_that_uses_a_value_as_data() {
        for script in [
            "make eval TASK={v}",
            "eval \"$(ssh-agent)\"; git commit -m {v}",
            "sh -c 'echo \"$1\"' _ {v}",
            "bash check.sh {v} 2>&1 | tee log",
            "echo {v} | python3 check.py",
            "python3 - {v} <<'END'\nprint(1)\nEND",
            "cp $(pwd) {v}; a=({v}); [[ -n x && {v} == y ]]",
            "\"$CC\" -o {v}",
            "python3 x.py --title {v}; node x.js --name {v}; bash -e x.sh --message {v}",
            "python3 -m pytest --no-trace -k {v}",
            "echo {v} | grep -c node",
            "tar -C . -czf {v}.tgz a; node --test {v}; ruby -Itest {v}; python3 -mpytest -k {v}",
            "echo {v} | python3 -mjson.tool",
            "retry() { \"$@\" || \"$@\"; }; retry make {v}",
            "case {v} in a) echo {v};; *) timeout 5 make {v};; esac",
        ] {
            assert!(parse_command(script).is_ok(), "{script}");
        }
    }

    #[test]
    fn rejects_a_value_with_code_only_where_bash_would_evaluate_it() {
        let accepts = |script: &str, value: &str| {
            let command = parse_command(script).unwrap();
            command.env_vars(|_| value.to_owned()).is_ok()
        };
        for script in [
            "[[ {v} -gt 3 ]]",
            "(( {v} > 3 ))",
            "x={v}; echo $((x + 1))",
            "let x={v}",
            "declare -i x={v}",
            "echo ${PWD:{v} }",
            "a[{v}]=1",
            "printf {v}",
            "declare -a x=\"({v})\"",
            "PS4={v}; set -x; true",
            "compgen -W {v} -- x",
        ] {
            assert!(!accepts(script, "a[$(touch ran)]"), "{script}");
            assert!(accepts(script, "5"), "{script}");
        }
        assert!(accepts("echo {v} ${HOME:-x} >notes", "a[$(touch ran)]"));
        assert!(!accepts("declare -a x={v}", "($(touch ran))"));
        assert!(!accepts("[[ {v} -gt 3 ]]", "a[']'`touch ran`]"));
        assert!(accepts("export A=1; git commit -v -m {v}", "(fix) use `a[\"k\"]` in `b`"));
        for markdown in ["See [docs](x) for `foo`", "Fix `items[0]` in [`parser`]"] {
            assert!(accepts("n=$((1 + 1)); local m={v}; pytest -v -k {v}", markdown), "{markdown}");
        }
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn the_shell_gets_any_value_as_it_is(
            script in prop::sample::select(&PRINTING_SCRIPTS[..]),
            value in SHELL_SYNTAX_REGEX,
        ) {
            let command = parse_command(script).unwrap();
            let env_vars = command.env_vars(|_| value.clone()).unwrap();
            let output = std::process::Command::new("/bin/bash")
                .args(["-c", &command.script])
                .envs(env_vars)
                .output()
                .unwrap();
            let printed = String::from_utf8(output.stdout).unwrap();
            prop_assert_eq!(printed.trim_end(), format!("<{value}>"));
        }
    }
}
