//! Finds options in an agent's command line, without knowing the rest of its grammar.

use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;

/// The arguments that the user gave for the agent.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct AgentArgs(pub Vec<OsString>);

/// One use of an option on the command line.
struct Occurrence {
    /// The indices of the one or two arguments that hold the option's name and value.
    range: Range<usize>,
    value: OsString,
}

impl AgentArgs {
    /// Returns the first argument, if there is one and it is valid UTF-8.
    pub fn first(&self) -> Option<&str> {
        self.0.first()?.to_str()
    }

    /// Returns whether any of `names` is present as a flag, an option or a subcommand.
    pub fn has_any(&self, names: &[&str]) -> bool {
        self.before_separator().any(|arg| {
            let arg_name = arg.as_bytes().split(|byte| *byte == b'=').next();
            names.iter().any(|name| arg_name == Some(name.as_bytes()))
        })
    }

    /// Returns whether any of `letters` is present as a short flag, either alone or in a cluster
    /// such as `-pc`.
    pub fn has_short_flag(&self, letters: &[char]) -> bool {
        self.before_separator()
            .filter_map(|arg| arg.to_str()?.strip_prefix('-'))
            .any(|cluster| cluster.chars().all(char::is_alphabetic) && cluster.contains(letters))
    }

    /// Returns the values of an option in command-line order. `names` lists the option's spellings.
    ///
    /// The option may be written as `--name V`, `--name=V`, `-n V` or `-nV`.
    pub fn option_values(&self, names: &[&str]) -> Vec<OsString> {
        self.occurrences(names).into_iter().map(|occurrence| occurrence.value).collect()
    }

    /// Removes each use of an option whose value satisfies `should_take`, and returns the removed
    /// values in command-line order.
    pub fn take_option_values(
        &mut self,
        names: &[&str],
        should_take: impl Fn(&OsStr) -> bool,
    ) -> Vec<OsString> {
        let mut taken = self.occurrences(names);
        taken.retain(|occurrence| should_take(&occurrence.value));
        // Remove from the end, so that the indices of the earlier occurrences stay valid.
        for occurrence in taken.iter().rev() {
            self.0.drain(occurrence.range.clone());
        }
        taken.into_iter().map(|occurrence| occurrence.value).collect()
    }

    /// Returns each use of an option in command-line order. `names` lists the option's spellings.
    fn occurrences(&self, names: &[&str]) -> Vec<Occurrence> {
        let mut occurrences = Vec::new();
        let mut args = self.before_separator().enumerate();
        while let Some((index, arg)) = args.next() {
            if names.iter().any(|name| arg == *name) {
                let Some((_, value)) = args.next() else { break };
                occurrences.push(Occurrence { range: index..index + 2, value: value.to_owned() });
            } else if let Some(value) = names.iter().find_map(|name| attached_value(arg, name)) {
                occurrences.push(Occurrence { range: index..index + 1, value: value.to_owned() });
            }
        }
        occurrences
    }

    /// Returns the arguments before `--`. Everything after that separator is the prompt, even if
    /// it looks like an option.
    fn before_separator(&self) -> impl Iterator<Item = &OsStr> {
        self.0.iter().map(OsString::as_os_str).take_while(|arg| *arg != "--")
    }
}

/// Returns the value in `arg` if it holds both the option `name` and a value, as `--name=V`,
/// `-n=V` and `-nV` do.
fn attached_value<'a>(arg: &'a OsStr, name: &str) -> Option<&'a OsStr> {
    let after_name = arg.as_bytes().strip_prefix(name.as_bytes())?;
    if let Some(value) = after_name.strip_prefix(b"=") {
        return Some(OsStr::from_bytes(value));
    }
    let is_short_option = !name.starts_with("--");
    if is_short_option { Some(OsStr::from_bytes(after_name)) } else { None }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn split_args(line: &str) -> AgentArgs {
        AgentArgs(line.split(' ').map(OsString::from).collect())
    }

    #[test]
    fn every_spelling_of_an_option_is_found() {
        let names = ["-c", "--config"];
        let mut args = split_args("-c a exec --config=b -cc --config-dir x --config d -- -c e");
        assert_eq!(args.option_values(&names), ["a", "b", "c", "d"]);

        let taken = args.take_option_values(&names, |value| value != "b");
        assert_eq!(taken, ["a", "c", "d"]);
        assert_eq!(args, split_args("exec --config=b --config-dir x -- -c e"));
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn taking_an_option_leaves_the_rest_in_order(
            words in prop::collection::vec("-c|-cv|--|x|--other", 0..10),
        ) {
            let original = AgentArgs(words.iter().map(OsString::from).collect());
            let mut remaining = original.clone();
            let taken = remaining.take_option_values(&["-c"], |_| true);
            prop_assert_eq!(taken, original.option_values(&["-c"]));
            prop_assert!(remaining.option_values(&["-c"]).is_empty());

            // Each search resumes where the previous one stopped, which checks the order.
            let mut original_args = original.0.iter();
            for kept in &remaining.0 {
                prop_assert!(original_args.any(|arg| arg == kept));
            }
        }
    }
}
