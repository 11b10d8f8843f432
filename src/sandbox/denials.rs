//! Finds the paths on which a command has failed because of the sandbox, and says how to allow them.
//!
//! The kernel tells only root what Landlock has denied, so the paths are read from error messages.

use std::path::{Path, PathBuf};

use crate::model::{limits, text};
use crate::sys::access_policy::{Access, AccessPolicy};
use crate::sys::env::Env;
use crate::sys::fs;

/// How much of the end of an output is searched.
const MAX_SEARCHED_BYTES: usize = 16 << 10;
/// The number of lines, up to the one that reports a denial, in which its path may be. Cargo names
/// the path three lines earlier.
const CONTEXT_LINES: usize = 4;
const DENIAL_PHRASES: [&str; 2] = ["permission denied", "eacces"];
/// The words by which an error message shows that the missing path is meant to be a folder.
const FOLDER_WORDS: [&str; 2] = ["directory", "mkdir"];
const HIDDEN_PATH_ADVICE: &str = "which the sandbox hides, as it may hold credentials. If the work \
                                  needs them, list the path under `read` in the `sandbox` table, and \
                                  start again";
const NOTICE_PREFIX: &str = "A command was denied access to";
const OPENING_QUOTES: [char; 4] = ['\'', '"', '`', '‘'];
const CLOSING_QUOTES: [char; 4] = ['\'', '"', '`', '’'];

/// Returns a message for each path that `output` reports as denied, and that `policy` does deny.
pub(super) fn explain(output: &str, policy: &AccessPolicy, env: &Env) -> Vec<String> {
    let Ok(working_dir) = env.cwd() else { return Vec::new() };
    let mut messages = Vec::new();
    for (path, line) in find_denied_paths(text::last_bytes(output, MAX_SEARCHED_BYTES)) {
        let path = fs::canonicalize_lenient(&working_dir.join(path));
        let shown_path = text::one_line(&path.to_string_lossy());
        let advice = match policy.access_to(&path) {
            Access::Write | Access::Connect => continue,
            Access::Hidden if path.exists() => HIDDEN_PATH_ADVICE.to_owned(),
            Access::Hidden | Access::Read => {
                format!(
                    "which is outside the sandbox. To allow it, {}",
                    advise(&path, line, policy)
                )
            }
        };
        messages.push(format!("{NOTICE_PREFIX} {shown_path}, {advice}."));
    }
    messages
}

/// Returns whether `notice` is one of the messages of [`explain`].
pub fn is_denial_notice(notice: &str) -> bool {
    notice.starts_with(NOTICE_PREFIX)
}

/// Says how to make `path` writable. `line` is the line of the error message that names it.
fn advise(path: &Path, line: &str, policy: &AccessPolicy) -> String {
    let parent_dir: PathBuf = path.with_file_name("").components().collect();
    // No file can be created beside a hidden one, even if the folder is allowed.
    let can_create_beside = !policy.hides_anything_in(&parent_dir);
    let is_folder = FOLDER_WORDS.iter().any(|word| line.contains(word));
    let option = allow_option(path);
    if path.is_file() && !can_create_beside {
        format!(
            "give `{option}`. A tool that replaces this file, as Git does, cannot be allowed to"
        )
    } else if path.exists() || is_folder {
        format!("give `{option}`")
    } else if can_create_beside {
        format!("give `{}`", allow_option(&parent_dir))
    } else {
        format!("create it, and give `{option}`")
    }
}

fn allow_option(path: &Path) -> String {
    format!("--allow-write {}", text::shell_quote(&text::one_line(&path.to_string_lossy())))
}

/// Returns each path that `output` reports as denied, with the line that names it.
fn find_denied_paths(output: &str) -> Vec<(&str, &str)> {
    let lines: Vec<&str> = output.lines().collect();
    let mut paths = Vec::new();
    for (index, line) in lines.iter().enumerate() {
        let lowercase_line = line.to_lowercase();
        if !DENIAL_PHRASES.iter().any(|phrase| lowercase_line.contains(phrase)) {
            continue;
        }
        // Only a line that holds nothing but the cause refers to a path on an earlier line.
        let is_bare_cause = lowercase_line.trim_start().starts_with(DENIAL_PHRASES[0]);
        let line_count = if is_bare_cause { CONTEXT_LINES } else { 1 };
        let earlier_lines = lines[..=index].iter().rev().take(line_count);
        // npm gives the code first, and then the system call and the path on a line each.
        let npms_path_line = lines.get(index + 2).filter(|_| line.ends_with("code EACCES"));
        let mut candidates = earlier_lines.chain(npms_path_line);
        paths.extend(candidates.find_map(|line| Some((last_path_in(line)?, *line))));
    }
    paths
}

/// Returns the last path in `line` that is absolute or starts with `../`. An earlier one is often
/// the program that prints the line.
fn last_path_in(line: &str) -> Option<&str> {
    let starts_path = |start: &usize| {
        let previous = line[..*start].chars().next_back();
        let starts_word = previous.is_none_or(|c| c == ' ' || OPENING_QUOTES.contains(&c));
        starts_word && (line[*start..].starts_with('/') || line[*start..].starts_with("../"))
    };
    let start = line.char_indices().map(|(index, _)| index).rfind(starts_path)?;
    let rest = &line[start..];
    let end = if line[..start].ends_with(OPENING_QUOTES) {
        rest.find(CLOSING_QUOTES)?
    } else {
        rest.find(": ").unwrap_or(rest.len())
    };
    // This is how a shell starts a message about a relative path.
    let is_program = start == 0 && rest[end..].matches(": ").count() > 1;
    (!is_program && end <= limits::PATH_BYTES.max).then(|| rest[..end].trim_end())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_messages_of_common_tools_give_their_path() {
        let outputs = [
            "/bin/bash: line 1: /my data/x: Permission denied",
            "sh: 1: cannot create /my data/x: Permission denied",
            "mkdir: cannot create directory ‘/my data/x’: Permission denied",
            "PermissionError: [Errno 13] Permission denied: '/my data/x'",
            "Error: EACCES: permission denied, open '/my data/x'",
            "go: open /my data/x: permission denied",
            "npm error code EACCES\nnpm error syscall mkdir\nnpm error path /my data/x",
            "error: failed to create `/my data/x`\n\nCaused by:\n  Permission denied (os error 13)",
        ];
        for output in outputs {
            let paths: Vec<_> = find_denied_paths(output).iter().map(|(path, _)| *path).collect();
            assert_eq!(paths, ["/my data/x"], "{output}");
        }
    }

    #[test]
    fn a_denial_without_a_path_gives_none() {
        let outputs = [
            "Cloning into '/tmp/x'\ngit@example.com: Permission denied (publickey).",
            "/bin/bash: line 1: ./build.sh: Permission denied",
        ];
        for output in outputs {
            assert_eq!(find_denied_paths(output), [], "{output}");
        }
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn any_output_gives_only_paths(output in "([ /.:'‘’é\n]|Permission denied){0,30}") {
            for (path, line) in find_denied_paths(&output) {
                prop_assert!(line.contains(path));
                prop_assert!(path.starts_with('/') || path.starts_with("../"));
            }
        }
    }
}
