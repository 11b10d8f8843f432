//! Checks that the docs agree with the code, and that every test file is compiled.

use std::fs;
use std::path::{Path, PathBuf};

use rig::repo_path;

use crate::structure::source_files;

/// Renders the help of `command` and of all its visible subcommands as Markdown sections.
/// `depth` is 1 for a program, 2 for its subcommands, and so on.
fn render_help_sections(command: &clap::Command, depth: usize) -> String {
    let name = command.get_bin_name().unwrap();
    let raw_help = command.clone().render_help().to_string();
    let help = raw_help.lines().map(str::trim_end).collect::<Vec<_>>().join("\n");
    // Level 1 is reserved for the title of the page.
    let heading_marker = "#".repeat(depth.max(2));

    let mut sections = format!("\n{heading_marker} {name}\n\n```text\n{help}\n```\n");
    for subcommand in command.get_subcommands() {
        if !subcommand.is_hide_set() {
            sections += &render_help_sections(subcommand, depth + 1);
        }
    }
    sections
}

#[test]
fn the_cli_reference_is_current() {
    let mut reference = String::from(
        "# Command reference\n\n\
         <!-- Generated. To update: UPDATE_DOCS=1 cargo test reference -->\n",
    );
    for program in cyborgy::entry_points() {
        let mut program =
            program.term_width(100).disable_help_subcommand(true).disable_help_flag(true);
        program.build();
        reference += &render_help_sections(&program, 1);
    }

    let reference_path = repo_path("docs/reference/cli.md");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(&reference_path, &reference).unwrap();
    }
    let saved_reference = fs::read_to_string(&reference_path).unwrap();
    assert!(saved_reference == reference, "run: UPDATE_DOCS=1 cargo test reference");
}

/// Returns the path and text of each file that may tell users what to type: the manual, the source
/// (because of its hints) and the README.
fn files_that_mention_commands() -> Vec<(PathBuf, String)> {
    let mut files = Vec::new();
    for (path, bytes) in rig::snapshot_tree(&repo_path("docs")) {
        if let Ok(text) = String::from_utf8(bytes) {
            files.push((path, text));
        }
    }
    for source in source_files() {
        files.push((source.path, source.text));
    }
    files.push(("README.md".into(), fs::read_to_string(repo_path("README.md")).unwrap()));
    files
}

/// Asserts that `program` has the subcommands and long options that `line` uses. The first word of
/// `line` is the program's name, and `path` is the file that contains the line.
fn assert_command_exists(program: &clap::Command, line: &str, path: &Path) {
    let mut command = program;
    let args = line.split_whitespace().skip(1).take_while(|word| *word != "--");
    for word in args {
        // Any other word is a placeholder, a value or punctuation, and cannot be checked.
        let is_plain_word = word.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'-');

        if let Some(subcommand) = command.find_subcommand(word) {
            command = subcommand;
        } else if is_plain_word && let Some(option) = word.strip_prefix("--") {
            let is_known = command.get_arguments().any(|arg| arg.get_long() == Some(option));
            let is_passed_to_agent = command.get_positionals().any(|arg| arg.get_id() == "ARGS");
            assert!(is_known || is_passed_to_agent, "{}: `{line}` has no {word}", path.display());
        } else {
            let is_unknown_subcommand = is_plain_word && command.is_subcommand_required_set();
            let may_be_option_value = line.contains(" --");
            assert!(!is_unknown_subcommand || may_be_option_value, "{}: `{line}`", path.display());
        }
    }
}

#[test]
fn every_command_mentioned_in_the_docs_or_source_exists() {
    let files = files_that_mention_commands();
    let mut programs = cyborgy::entry_points();
    for program in &mut programs {
        program.build();
    }

    let mut checked_count = 0;
    for (path, text) in files {
        // A command starts or ends at a code span, a pipe or table cell, a line, or a comment.
        for line in text.split(['`', '|', '\n', '#']) {
            let first_word = line.split_whitespace().next().unwrap_or_default();
            let Some(program) = programs.iter().find(|program| program.get_name() == first_word)
            else {
                continue;
            };
            assert_command_exists(program, line, &path);
            checked_count += 1;
        }
    }
    assert!(checked_count > 300, "the scan found too few commands to be working");
}

/// Returns the anchor that GitHub gives to a heading.
fn anchor_of(heading: &str) -> String {
    let is_kept = |c: &char| c.is_alphanumeric() || matches!(c, ' ' | '-' | '_');
    heading.trim().to_lowercase().chars().filter(is_kept).collect::<String>().replace(' ', "-")
}

#[test]
fn every_link_in_the_manual_leads_somewhere() {
    let docs_dir = repo_path("docs");
    let mut pages = vec![repo_path("README.md"), repo_path("CHANGELOG.md")];
    pages.extend(rig::snapshot_tree(&docs_dir).into_keys().map(|path| docs_dir.join(path)));
    pages.retain(|path| path.extension().is_some_and(|extension| extension == "md"));

    let mut checked_count = 0;
    for page in pages {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            assert!(target.exists(), "{}: {link}", page.display());
            if !anchor.is_empty() {
                let target_text = fs::read_to_string(&target).unwrap();
                let mut headings = target_text.lines().filter(|line| line.starts_with('#'));
                let is_found =
                    headings.any(|line| anchor_of(line.trim_start_matches('#')) == anchor);
                assert!(is_found, "{}: {link}", page.display());
            }
            checked_count += 1;
        }
    }
    assert!(checked_count > 200, "the scan found too few links to be working");
}

#[test]
fn every_test_cited_in_the_security_page_exists() {
    let page = fs::read_to_string(repo_path("docs/reference/security.md")).unwrap();
    let cited_tests: Vec<_> = page.split('`').filter_map(|span| span.split_once(".rs::")).collect();
    for (file, test) in &cited_tests {
        // The page cites unit tests from the repository's root, and other tests from `tests/`.
        let folder = if file.starts_with("src/") { "" } else { "tests" };
        let source = fs::read_to_string(repo_path(folder).join(format!("{file}.rs"))).unwrap();
        assert!(source.contains(&format!("fn {test}(")), "{file}.rs has no {test}");
    }
    assert!(cited_tests.len() > 40, "the scan found too few tests to be working");
}

#[test]
fn every_test_file_is_compiled() {
    for suite in ["tests/bench", "tests/cli", "tests/real", "tests/release", "tests/soak"] {
        let main_source = fs::read_to_string(repo_path(suite).join("main.rs")).unwrap();
        for entry in fs::read_dir(repo_path(suite)).unwrap() {
            let path = entry.unwrap().path();
            let name = path.file_stem().unwrap().to_str().unwrap();
            if name == "main" || path.extension().is_none_or(|extension| extension != "rs") {
                continue;
            }
            assert!(main_source.contains(&format!("mod {name};")), "{suite}/main.rs lacks {name}");
        }
    }
}

#[test]
fn the_help_lists_every_command_and_each_of_its_examples_is_valid() {
    let programs = cyborgy::entry_points();
    let cyborgy_help = programs[0].clone().render_help().to_string();
    let (command_list, _) = cyborgy_help.split_once("Options:").unwrap();
    let line_starts =
        command_list.split(['\n', ',']).filter_map(|part| part.split_whitespace().next());
    let listed_names = Vec::from_iter(line_starts);
    for command in programs[0].get_subcommands().filter(|command| !command.is_hide_set()) {
        assert!(listed_names.contains(&command.get_name()), "add `{command}` to a group");
    }

    let mut example_count = 0;
    for command in programs.iter().chain(programs[0].get_subcommands()) {
        let examples = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        for example in examples.lines().skip(1) {
            let args = shlex::split(example).unwrap();
            let program = programs.iter().find(|program| program.get_name() == args[0]).unwrap();
            assert!(program.clone().try_get_matches_from(args).is_ok(), "{example}");
            example_count += 1;
        }
    }
    assert!(example_count > 20);
}
