//! A stage's `command`: a shell script with placeholders.
//!
//! A value never enters the script. It travels in a variable, and the placeholder becomes a
//! reference to that, quoted for where it stands. So a misread quote can split words, but run nothing.

mod evaluation;
mod injection;
mod scanner;

use self::evaluation::EvaluationRisk;
use self::scanner::ShellScanner;
use super::template::{Placeholder, Template, TemplatePart};
use crate::error::{Error, Result};
use crate::model::limits;

const VARIABLE_PREFIX: &str = "CYBERVISOR_VALUE_";

#[derive(Debug, Clone)]
pub struct StageCommand {
    pub script: String,
    pub placeholders: Vec<Placeholder>,
    evaluation: EvaluationRisk,
}

impl StageCommand {
    pub fn new(template: &Template) -> Result<Self> {
        let mut script = String::new();
        let mut slots = Vec::new();
        let mut scanner = ShellScanner::default();
        for part in &template.parts {
            let text = match part {
                TemplatePart::Text(text) => text.clone(),
                TemplatePart::Placeholder(slot)
                    if script.ends_with('$') && !script.ends_with("\\$") =>
                {
                    let message = format!("`${{{}}}` is no variable of the shell", slot.name);
                    return Err(Error::invalid(message).hint("leave out the `$`"));
                }
                TemplatePart::Placeholder(slot) => {
                    let Some(reference) = scanner.quoted_reference(&variable(slots.len())) else {
                        let message =
                            format!("`{{{}}}` cannot be quoted where it stands", slot.name);
                        let hint = "move it out of `$((…))`, or unquote the here-document's word";
                        return Err(Error::invalid(message).hint(hint));
                    };
                    slots.push(slot.clone());
                    reference
                }
            };
            script += &text;
            limits::COMMAND_BYTES.check(script.len())?;
            scanner.feed(&text);
        }
        let commands = scanner.finish();
        if let Some(runner) =
            injection::find_injection_sink(&commands).filter(|_| !slots.is_empty())
        {
            let message = format!("{runner} would run a placeholder's value as code");
            return Err(Error::invalid(message)
                .hint("pass the placeholder as an argument to a script of your own"));
        }
        let evaluation = EvaluationRisk::analyze(&script, &commands);
        Ok(Self { script, placeholders: slots, evaluation })
    }

    /// Returns the variables that carry the placeholders' values.
    pub fn env_vars(&self, value: impl Fn(&str) -> String) -> Result<Vec<(String, String)>> {
        let mut variables = Vec::new();
        for (index, slot) in self.placeholders.iter().enumerate() {
            // No variable can hold a NUL.
            let value = slot.format(value(&slot.name)).replace('\0', "");
            limits::COMMAND_BYTES
                .check(value.len())
                .map_err(|error| error.with_context(format!("`{{{}}}`", slot.name)))?;
            variables.push((variable(index), value));
        }
        let values: Vec<&str> = variables.iter().map(|(_, value)| value.as_str()).collect();
        if self.evaluation.would_execute(&values) {
            let message = "a placeholder's value holds shell code, which Bash could run where this \
                           command evaluates a number or a name";
            let hint = "correct the value, or pass it as an argument to a script of your own";
            return Err(Error::invalid(message).hint(hint));
        }
        Ok(variables)
    }
}

fn variable(index: usize) -> String {
    format!("{VARIABLE_PREFIX}{index}")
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

    fn command(script: &str) -> Result<StageCommand> {
        StageCommand::new(&Template::parse(script, |name| name == "v"))
    }

    #[test]
    fn a_place_where_text_cannot_be_quoted_is_refused() {
        assert!(command("echo ${v}").is_err());
        assert!(command("echo $(( {v} + 1 ))").is_err());
        assert!(command("cat <<'END'\n{v}\nEND").is_err());
    }

    #[test]
    fn a_script_that_would_run_a_value_is_refused() {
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
            assert!(command(script).is_err(), "{script}");
        }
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
            assert!(command(script).is_ok(), "{script}");
        }
    }

    #[test]
    fn a_value_with_code_is_refused_where_bash_would_evaluate_it() {
        let accepts = |script: &str, value: &str| {
            command(script).unwrap().env_vars(|_| value.to_owned()).is_ok()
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
            assert!(!accepts(script, "a[$(touch ran)]") && accepts(script, "5"), "{script}");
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
        fn the_shell_gets_any_value_as_it_is(script in prop::sample::select(&SCRIPTS[..]), value in r#"([ ;'"`$()*\\\né]|echo|\nEND\n){0,10}"#) {
            let command = command(script).unwrap();
            let mut shell = std::process::Command::new("/bin/bash");
            let output = shell.args(["-c", &command.script]).envs(
                command.env_vars(|_| value.clone()).unwrap()
            ).output().unwrap();
            prop_assert_eq!(
                String::from_utf8(output.stdout).unwrap().trim_end().to_owned(),
                format!("<{value}>"),
            );
        }
    }
}
