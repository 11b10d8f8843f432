//! Looks for options in an agent's command line, without knowing the rest of its grammar.

use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;

/// The arguments that the user gave for the agent.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct AgentArgs(pub Vec<OsString>);

impl AgentArgs {
    pub fn first(&self) -> Option<&str> {
        self.0.first()?.to_str()
    }

    /// Whether one of these flags, options or subcommands is there.
    pub fn has_any(&self, names: &[&str]) -> bool {
        self.before_separator().any(|arg| {
            let name = arg.as_bytes().split(|byte| *byte == b'=').next();
            names.iter().any(|wanted| name == Some(wanted.as_bytes()))
        })
    }

    /// Whether one of these short flags is there, alone or in a cluster such as `-pc`.
    pub fn has_short_flag(&self, letters: &[char]) -> bool {
        let mut clusters =
            self.before_separator().filter_map(|arg| arg.to_str()?.strip_prefix('-'));
        clusters
            .any(|cluster| cluster.chars().all(char::is_alphabetic) && cluster.contains(letters))
    }

    /// The values of an option, as `--name V`, `--name=V`, `-n V` or `-nV`, in order.
    pub fn option_values(&self, names: &[&str]) -> Vec<OsString> {
        self.occurrences(names).into_iter().map(|(_, value)| value).collect()
    }

    /// Removes each use of an option whose value is `wanted`, and answers those values.
    pub fn take_option_values(
        &mut self,
        names: &[&str],
        wanted: impl Fn(&OsStr) -> bool,
    ) -> Vec<OsString> {
        let mut taken = self.occurrences(names);
        taken.retain(|(_, value)| wanted(value));
        for (range, _) in taken.iter().rev() {
            self.0.drain(range.clone());
        }
        taken.into_iter().map(|(_, value)| value).collect()
    }

    fn occurrences(&self, names: &[&str]) -> Vec<(Range<usize>, OsString)> {
        let mut found = Vec::new();
        let mut args = self.before_separator().enumerate();
        while let Some((index, arg)) = args.next() {
            if names.iter().any(|name| arg == *name) {
                found.extend(args.next().map(|(_, value)| (index..index + 2, value.to_owned())));
            } else if let Some(value) = names.iter().find_map(|name| attached_value(arg, name)) {
                found.push((index..index + 1, value.to_owned()));
            }
        }
        found
    }

    /// What follows `--` is the prompt, whatever it looks like.
    fn before_separator(&self) -> impl Iterator<Item = &OsStr> {
        self.0.iter().map(OsString::as_os_str).take_while(|arg| *arg != "--")
    }
}

fn attached_value<'a>(arg: &'a OsStr, name: &str) -> Option<&'a OsStr> {
    let rest = arg.as_bytes().strip_prefix(name.as_bytes())?;
    let is_short = !name.starts_with("--");
    rest.strip_prefix(b"=").or(is_short.then_some(rest)).map(OsStr::from_bytes)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn args(line: &str) -> AgentArgs {
        AgentArgs(line.split(' ').map(OsString::from).collect())
    }

    #[test]
    fn every_spelling_of_an_option_is_found() {
        let mut given = args("-c a exec --config=b -cc --config-dir x --config d -- -c e");
        assert_eq!(given.option_values(&["-c", "--config"]), ["a", "b", "c", "d"]);
        assert_eq!(
            given.take_option_values(&["-c", "--config"], |value| value != "b"),
            ["a", "c", "d"]
        );
        assert_eq!(given, args("exec --config=b --config-dir x -- -c e"));
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn taking_an_option_leaves_the_rest_in_order(words in prop::collection::vec(
            "-c|-cv|--|x|--other",
            0..10,
        )) {
            let given = AgentArgs(words.iter().map(OsString::from).collect());
            let mut rest = given.clone();
            prop_assert_eq!(rest.take_option_values(&["-c"], |_| true), given.option_values(&["-c"]));
            prop_assert!(rest.option_values(&["-c"]).is_empty());
            let mut original = given.0.iter();
            prop_assert!(rest.0.iter().all(|kept| original.any(|arg| arg == kept)));
        }
    }
}
