//! The project's own structure and docs.

use std::fs;
use std::path::{Path, PathBuf};

use rig::repo_path;

/// From the top. A module may import only from the rows below its own.
const LAYERS: [&[&str]; 12] = [
    &["main", "lib"],
    &["cli"],
    &["server"],
    &["mcp"],
    &["worker", "pipeline"],
    &["launch", "cybo", "release"],
    &["backend", "agent", "skills"],
    &["ops"],
    &["store"],
    &["sys"],
    &["model"],
    &["error"],
];

/// Text that only some modules may hold, and why.
const CONFINED: [(&str, &[&str], &str); 8] = [
    (
        "crate::store",
        &["server", "backend", "ops"],
        "everything else reaches the store through an op",
    ),
    (
        "crate::ops",
        &["cli", "server", "mcp", "worker", "launch", "cybo", "backend", "ops"],
        "agents run without a database",
    ),
    ("sqlx", &["ops", "store"], "SQL lives in ops"),
    ("PRAGMA", &["store"], "only the store knows which database it is"),
    ("std::env::", &["lib", "sys"], "the environment is read once"),
    ("io::stdout", &["cli"], "only the command line prints"),
    ("io::stderr", &["cli"], "only the command line prints"),
    (
        "std::fs",
        &[
            "cli", "mcp", "worker", "pipeline", "launch", "cybo", "release", "skills", "agent",
            "store", "sys",
        ],
        "the model does no I/O",
    ),
];

/// Each source file's top-level module, path and text.
fn sources() -> Vec<(String, PathBuf, String)> {
    let files = rig::snapshot_tree(&repo_path("src")).into_iter();
    let files =
        files.filter(|(path, _)| path.extension().is_some_and(|extension| extension == "rs"));
    let module = |path: &Path| {
        Path::new(path.iter().next().unwrap()).file_stem().unwrap().to_str().unwrap().to_owned()
    };
    files.map(|(path, text)| (module(&path), path, String::from_utf8(text).unwrap())).collect()
}

#[test]
fn modules_import_only_from_lower_layers() {
    let row = |module: &str| LAYERS.iter().position(|row| row.contains(&module));
    let mut imports = 0;
    for (module, path, text) in sources() {
        let own_row = row(&module);
        assert!(own_row.is_some(), "add `{module}` to LAYERS");
        for import in text.split("crate::").skip(1) {
            let imported = import.split(|c: char| !c.is_alphanumeric()).next().unwrap();
            assert!(
                imported == module || row(imported) > own_row,
                "{} imports `{imported}`",
                path.display()
            );
            imports += 1;
        }
        let is_top = path.iter().count() == 1 || path == Path::new(&module).join("mod.rs");
        let code = text.split("#[cfg(test)]").next().unwrap();
        let climbs = code.contains("super::super") || (is_top && code.contains("super::"));
        assert!(!climbs, "{} has to name other modules from `crate::`", path.display());
    }
    assert!(imports > 100, "the scan found too few imports to be working");
}

#[test]
fn capabilities_stay_in_their_modules() {
    for (module, path, text) in sources() {
        for (needle, allowed, reason) in CONFINED {
            assert!(
                allowed.contains(&&*module) || !text.contains(needle),
                "{} uses {needle}, but {reason}",
                path.display()
            );
        }
    }
}

/// The help of a command, and of those below it.
fn help_pages(command: &clap::Command, depth: usize) -> String {
    let (name, help) = (command.get_bin_name().unwrap(), command.clone().render_help());
    let help: Vec<_> = help.to_string().lines().map(|line| line.trim_end().to_owned()).collect();
    let page =
        format!("\n{} {name}\n\n```text\n{}\n```\n", "#".repeat(depth.max(2)), help.join("\n"));
    command
        .get_subcommands()
        .filter(|below| !below.is_hide_set())
        .fold(page, |pages, below| pages + &help_pages(below, depth + 1))
}

#[test]
fn the_cli_reference_is_current() {
    let mut reference = "# Command reference\n\n<!-- Generated. To update: UPDATE_DOCS=1 cargo test reference -->\n".to_owned();
    for command in cyborgy::entry_points() {
        let mut command =
            command.term_width(100).disable_help_subcommand(true).disable_help_flag(true);
        command.build();
        reference += &help_pages(&command, 1);
    }
    if std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(repo_path("docs/cli.md"), &reference).unwrap();
    }
    assert!(
        fs::read_to_string(repo_path("docs/cli.md")).unwrap() == reference,
        "run: UPDATE_DOCS=1 cargo test reference"
    );
}

/// Both the manual and the hints in the code tell people what to type.
#[test]
fn every_command_that_we_name_exists() {
    let docs = rig::snapshot_tree(&repo_path("docs")).into_iter();
    let docs = docs.filter_map(|(path, text)| Some((path, String::from_utf8(text).ok()?)));
    let code = sources().into_iter().map(|(_, path, text)| (path, text));
    let readme = ("README.md".into(), fs::read_to_string(repo_path("README.md")).unwrap());
    let (mut programs, mut checked) = (cyborgy::entry_points(), 0);
    programs.iter_mut().for_each(clap::Command::build);
    for (path, text) in docs.chain(code).chain([readme]) {
        for line in text.split(['`', '|', '\n', '#']) {
            let mut words = line.split_whitespace().take_while(|word| *word != "--");
            let name = words.next().unwrap_or_default();
            let Some(mut command) = programs.iter().find(|own| own.get_name() == name) else {
                continue;
            };
            for word in words {
                let is_word = word.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'-');
                if let Some(below) = command.find_subcommand(word) {
                    command = below;
                } else if let Some(option) = word.strip_prefix("--").filter(|_| is_word) {
                    let exists = command.get_arguments().any(|arg| arg.get_long() == Some(option));
                    let is_passed_on = command.get_positionals().any(|arg| arg.get_id() == "ARGS");
                    assert!(exists || is_passed_on, "{}: `{line}` has no {word}", path.display());
                } else {
                    let is_lost = is_word && command.is_subcommand_required_set();
                    assert!(!is_lost || line.contains(" --"), "{}: `{line}`", path.display());
                }
            }
            checked += 1;
        }
    }
    assert!(checked > 300, "the scan found too few commands to be working");
}

#[test]
fn every_promise_names_a_test_that_exists() {
    let page = fs::read_to_string(repo_path("docs/security.md")).unwrap();
    let tests = Vec::from_iter(page.split('`').filter_map(|code| code.split_once(".rs::")));
    for (file, test) in &tests {
        let folder = if file.starts_with("src/") { "" } else { "tests" };
        let source = fs::read_to_string(repo_path(folder).join(format!("{file}.rs"))).unwrap();
        assert!(source.contains(&format!("fn {test}(")), "{file}.rs has no {test}");
    }
    assert!(tests.len() > 40, "the scan found too few tests to be working");
}

#[test]
fn every_test_file_is_compiled() {
    for suite in ["tests/bench", "tests/cli", "tests/real", "tests/release", "tests/soak"] {
        let main = fs::read_to_string(repo_path(suite).join("main.rs")).unwrap();
        for file in fs::read_dir(repo_path(suite)).unwrap() {
            let name = file.unwrap().path().file_stem().unwrap().to_str().unwrap().to_owned();
            assert!(
                name == "main" || name.starts_with('.') || main.contains(&format!("mod {name};")),
                "{suite}/main.rs lacks {name}"
            );
        }
    }
}
