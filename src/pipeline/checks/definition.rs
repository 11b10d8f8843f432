//! Works out what a check's command stands for, so that a change to that can be noticed.
//!
//! `make test` is only as good as the recipe behind it, which the agent can edit. This module
//! follows a command through task runners and scripts, and collects the settings of test tools that
//! select the tests or overrule their result. It leaves out what ordinary work changes, such as a
//! project's dependencies and the tests themselves.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::read_file;
use super::recipes::{RecipeFile, RecipeTool};
use crate::model::text;

/// The number of recipes and scripts through which a command is followed.
const MAX_DEPTH: usize = 8;
const SHELLS: [&str; 6] = ["sh", "bash", "dash", "zsh", "source", "."];
const OTHER_INTERPRETERS: [&str; 5] = ["python", "python3", "node", "ruby", "perl"];
/// The parts of a file's name that show that a program runs tests, and is neither a test nor the
/// code under test.
const RUNNER_NAME_PARTS: [&str; 4] = ["run_test", "run-test", "runtest", "test_runner"];
/// The parts of a path that show that a script, which a test script runs, is not the code under test.
const TEST_SCRIPT_PATH_PARTS: [&str; 5] = ["test", "check", "spec", "lint", "verify"];
/// The commands that, if they are added to a shell script, can make it pass whatever its tests do.
const ESCAPE_COMMANDS: [&str; 10] =
    ["exit 0", "return 0", "true", ":", "set +e", "trap", "exec", "alias", "if false", "exit"];

/// The settings of one tool that decide which tests run, or whether a failure counts.
struct ToolSettings {
    programs: &'static [&'static str],
    files: &'static [&'static str],
    /// The words that mark such a line. If there are none, every line of the files counts.
    keywords: &'static [&'static str],
}

const TOOL_SETTINGS: [ToolSettings; 9] = [
    ToolSettings {
        programs: &["pytest", "py.test"],
        files: &[
            "pytest.ini",
            ".pytest.ini",
            "pytest.toml",
            "pyproject.toml",
            "setup.cfg",
            "tox.ini",
        ],
        keywords: &[
            "addopts",
            "testpaths",
            "norecursedirs",
            "python_files",
            "python_functions",
            "python_classes",
        ],
    },
    ToolSettings {
        programs: &["pytest", "py.test"],
        files: &["conftest.py", "tests/conftest.py", "test/conftest.py"],
        keywords: &[
            "collect_ignore",
            "pytest_ignore_collect",
            "pytest_collection",
            "pytest_runtest",
            "pytest_pyfunc_call",
            "pytest_sessionfinish",
            "pytest_cmdline_main",
            "exit(",
        ],
    },
    // With `python -m`, one of these would run in place of the real module.
    ToolSettings {
        programs: &["pytest", "unittest"],
        files: &["pytest.py", "pytest/__main__.py", "unittest.py", "unittest/__main__.py"],
        keywords: &[],
    },
    ToolSettings { programs: &["tox"], files: &["tox.ini"], keywords: &["commands", "ignore_"] },
    ToolSettings {
        programs: &["cargo"],
        files: &["Cargo.toml", ".cargo/config.toml", ".cargo/config"],
        keywords: &["runner =", "autotests", "test = false", "default-members"],
    },
    ToolSettings {
        programs: &["npm", "pnpm", "yarn"],
        files: &[".npmrc"],
        keywords: &["script-shell", "ignore-scripts", "node-options"],
    },
    ToolSettings {
        programs: &["jest", "vitest", "mocha"],
        files: &[
            "package.json",
            "jest.config.js",
            "jest.config.ts",
            "jest.config.json",
            "vitest.config.js",
            "vitest.config.ts",
            ".mocharc.json",
            ".mocharc.yml",
        ],
        keywords: &[
            "testMatch",
            "testRegex",
            "testPathIgnore",
            "testNamePattern",
            "passWithNoTests",
            "include:",
            "exclude:",
            "grep",
        ],
    },
    ToolSettings {
        programs: &["mvn", "mvnw"],
        files: &["pom.xml", ".mvn/maven.config"],
        keywords: &["skipTests", "<skip>", "maven.test.", "testFailureIgnore", "<exclude>"],
    },
    ToolSettings {
        programs: &["gradle", "gradlew"],
        files: &["build.gradle", "build.gradle.kts"],
        keywords: &[
            "ignoreFailures",
            "enabled = false",
            "isEnabled = false",
            "onlyIf",
            "excludeTestsMatching",
        ],
    },
];

/// The text behind a command, in parts that are keyed by a description of where each is.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Definition(BTreeMap<String, Part>);

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Part {
    /// A digest of each line. The lines themselves may hold secrets.
    lines: Vec<String>,
    /// Whether lines may be added, as they are to a script that holds its own tests.
    may_grow: bool,
}

/// Collects a [`Definition`].
struct Reader<'a> {
    project: &'a Path,
    definition: Definition,
    /// Whether the command that is being followed is in one of the project's shell scripts.
    is_in_shell_script: bool,
}

impl Definition {
    /// Reads what `command` stands for when it is run in `project`.
    pub fn read(command: &str, project: &Path) -> Self {
        let mut reader = Reader { project, definition: Self::default(), is_in_shell_script: false };
        reader.follow_script(command, Path::new(""), 0);
        reader.definition
    }

    /// Returns where `current` differs from this definition. If `allows_new_settings`, a part that
    /// was empty may have been filled.
    pub fn altered_parts(&self, current: &Self, allows_new_settings: bool) -> Vec<&str> {
        let is_altered = |name: &String, part: &Part| {
            let current_lines = current.0.get(name).map_or(&[][..], |current| &current.lines);
            if part.may_grow || (allows_new_settings && part.lines.is_empty()) {
                let mut remaining = current_lines.iter();
                return !part.lines.iter().all(|line| remaining.any(|current| current == line));
            }
            part.lines != current_lines
        };
        let mut names: Vec<&str> = Vec::new();
        for (name, _) in self.0.iter().filter(|(name, part)| is_altered(name, part)) {
            // One file may have several parts, whose keys differ after a NUL.
            names.extend(name.split('\0').next());
        }
        names.dedup();
        names
    }
}

impl Reader<'_> {
    /// Follows every command in a shell script that runs in `dir`, which is relative to the project.
    fn follow_script(&mut self, script: &str, dir: &Path, depth: usize) {
        if depth > MAX_DEPTH {
            return;
        }
        let mut dir = dir.to_owned();
        for command in script.split(['\n', ';', '&', '|']) {
            let command = command.trim().trim_start_matches(['@', '-', '+', '(']);
            let Some(words) = shlex::split(command) else { continue };
            let words: Vec<&str> =
                words.iter().map(String::as_str).skip_while(|word| word.contains('=')).collect();
            if let ["cd", path] = words[..] {
                dir.push(path);
            } else {
                self.follow_command(&words, &dir, depth + 1);
            }
        }
    }

    /// Follows one command. A tool may come after others that start it, as in `uv run pytest`.
    fn follow_command(&mut self, words: &[&str], dir: &Path, depth: usize) {
        let mut previous_program = None;
        for (index, word) in words.iter().enumerate().filter(|(_, word)| !word.starts_with('-')) {
            let program = word.rsplit('/').next().unwrap_or_default();
            let arguments = &words[index + 1..];
            match program {
                "make" | "$(MAKE)" => self.follow_recipes(RecipeTool::Make, arguments, dir, depth),
                "just" => self.follow_recipes(RecipeTool::Just, arguments, dir, depth),
                "npm" | "pnpm" | "yarn" | "bun" => {
                    self.follow_package_script(arguments, dir, depth)
                }
                _ => self.follow_file(word, previous_program, dir, depth),
            }
            for settings in
                TOOL_SETTINGS.iter().filter(|settings| settings.programs.contains(&program))
            {
                self.add_settings(settings, dir);
            }
            previous_program = Some(program);
        }
    }

    fn follow_recipes(&mut self, tool: RecipeTool, arguments: &[&str], dir: &Path, depth: usize) {
        let mut dir = dir.to_owned();
        let mut file_name = None;
        let mut targets = Vec::new();
        let mut arguments = arguments.iter().copied();
        while let Some(argument) = arguments.next() {
            match argument {
                "-C" => dir.extend(arguments.next()),
                "-f" => file_name = arguments.next(),
                _ if argument.starts_with('-') || argument.contains('=') => {}
                target => targets.push(target),
            }
        }
        let full_dir = self.project.join(&dir);
        let file = match file_name {
            Some(name) => RecipeFile::read(tool, &full_dir, name),
            None => RecipeFile::find(tool, &full_dir),
        };
        let Some(file) = file else { return };
        if targets.is_empty() {
            targets.extend(file.default_target());
        }

        let path = display_path(dir.join(&file.name));
        self.add(format!("{path}\0settings"), &file.global_settings());
        for target in targets.into_iter().filter(|target| file.has_recipe(target)) {
            let commands = file.commands_of(target);
            if self.add(format!("{path}\0recipe {target}"), &commands) {
                self.follow_script(&commands.join("\n"), &dir, depth);
            }
        }
    }

    fn follow_package_script(&mut self, arguments: &[&str], dir: &Path, depth: usize) {
        let is_script_name =
            |word: &&str| !word.starts_with('-') && !["run", "run-script"].contains(word);
        let Some(name) = arguments.iter().copied().find(is_script_name) else { return };
        let name = if name == "t" { "test" } else { name };
        let path = dir.join("package.json");
        let Some(json) = read_file(&self.project.join(&path)) else { return };
        let manifest: Value = serde_json::from_str(&json).unwrap_or_default();
        if !manifest["scripts"][name].is_string() {
            return;
        }
        let script = |prefix: &str| {
            manifest["scripts"][format!("{prefix}{name}")].as_str().map(str::to_owned)
        };
        let scripts: Vec<String> = ["pre", "", "post"].into_iter().filter_map(script).collect();
        if self.add(format!("{}\0script {name}", display_path(path)), &scripts) {
            self.follow_script(&scripts.join("\n"), dir, depth);
        }
    }

    /// Follows `word` if it names a script of the project that is being run.
    fn follow_file(
        &mut self,
        word: &str,
        previous_program: Option<&str>,
        dir: &Path,
        depth: usize,
    ) {
        let is_run_directly = previous_program.is_none() && word.contains('/');
        let is_run_by =
            |programs: &[&str]| previous_program.is_some_and(|name| programs.contains(&name));
        if !is_run_directly && !is_run_by(&SHELLS) && !is_run_by(&OTHER_INTERPRETERS) {
            return;
        }
        let is_test_script = TEST_SCRIPT_PATH_PARTS.iter().any(|part| word.contains(part));
        if self.is_in_shell_script && !is_test_script {
            return;
        }
        let path = dir.join(word);
        let Some(content) = read_file(&self.project.join(&path)) else { return };
        let first_line = content.lines().next().unwrap_or_default();
        let has_shell_header = first_line.starts_with("#!")
            && first_line.split(['/', ' ']).any(|name| SHELLS.contains(&name));
        let is_shell_script = is_run_by(&SHELLS) || has_shell_header || word.ends_with(".sh");
        let name = display_path(path);
        let lines = content.lines().map(str::trim);
        let lines: Vec<String> = lines
            .filter(|line| !line.is_empty() && !line.starts_with('#'))
            .map(str::to_owned)
            .collect();

        if !is_shell_script {
            if RUNNER_NAME_PARTS.iter().any(|part| word.contains(part)) {
                self.add(name, &lines);
            }
            return;
        }
        let escapes: Vec<String> = lines.iter().filter(|line| is_escape(line)).cloned().collect();
        if self.add(format!("{name}\0escapes"), &escapes) {
            self.definition.0.insert(name, Part { lines: digests(&lines), may_grow: true });
            let was_in_shell_script = std::mem::replace(&mut self.is_in_shell_script, true);
            self.follow_script(&lines.join("\n"), dir, depth);
            self.is_in_shell_script = was_in_shell_script;
        }
    }

    /// Adds the lines that have one of the keywords, each with the more deeply indented lines that
    /// continue it. A missing file is added as an empty one, so that creating it is noticed.
    fn add_settings(&mut self, settings: &ToolSettings, dir: &Path) {
        for file in settings.files {
            let path = dir.join(file);
            let content = read_file(&self.project.join(&path)).unwrap_or_default();
            let mut lines = Vec::new();
            let mut open_indent = None;
            for line in content.lines().filter(|line| !line.trim().is_empty()) {
                let indent = line.len() - line.trim_start().len();
                open_indent = open_indent.filter(|open_indent| indent > *open_indent);
                let has_keyword = settings.keywords.is_empty()
                    || settings.keywords.iter().any(|keyword| line.contains(keyword));
                if has_keyword {
                    open_indent = open_indent.or(Some(indent));
                }
                if open_indent.is_some() {
                    // Adding a key after this one adds a comma to this line.
                    lines.push(line.trim().trim_end_matches(',').to_owned());
                }
            }
            self.add(format!("{}\0{}", display_path(path), settings.programs[0]), &lines);
        }
    }

    /// Adds a part that has to stay exactly as it is. Returns false if it had been added before.
    fn add(&mut self, name: String, lines: &[String]) -> bool {
        self.definition.0.insert(name, Part { lines: digests(lines), may_grow: false }).is_none()
    }
}

/// Returns whether a line of a shell script is one of the [`ESCAPE_COMMANDS`].
fn is_escape(line: &str) -> bool {
    let line = line.trim_end_matches(';');
    let is_failure =
        line.strip_prefix("exit ").is_some_and(|code| code.parse().is_ok_and(|code: u8| code != 0));
    let starts_with_escape = ESCAPE_COMMANDS.iter().any(|command| {
        line.strip_prefix(command)
            .is_some_and(|rest| rest.is_empty() || rest.starts_with([' ', ';']))
    });
    starts_with_escape && !is_failure
}

fn digests(lines: &[String]) -> Vec<String> {
    lines.iter().map(|line| text::short_digest([text::one_line(line)])).collect()
}

fn display_path(path: PathBuf) -> String {
    let path: PathBuf = path.components().filter(|part| part.as_os_str() != ".").collect();
    path.to_string_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAKEFILE: &str = "PY = python3\nOBJS = a.o\n.PHONY: test unit\n\
                            test: app unit\n\t$(PY) -m pytest\nunit:\n\tsh ci.sh\n\
                            app: $(OBJS)\n\tcc -o app $(OBJS)\n";
    const PACKAGE_JSON: &str =
        r#"{"scripts": {"test": "npm run unit", "unit": "node --test", "start": "a"}}"#;
    const FILES: [(&str, &str); 7] = [
        ("app", "#!/bin/sh\necho 1\n"),
        ("Makefile", MAKEFILE),
        ("package.json", PACKAGE_JSON),
        (
            "justfile",
            "test *args: lint\n    cargo test\n\nlint:\n    cargo clippy\nrun:\n    app\n",
        ),
        ("ci.sh", "set -e\n./app 1 | grep 1\n"),
        (
            "pyproject.toml",
            "[project]\nname = 'a'\n[tool.pytest.ini_options]\naddopts = [\n  '-q',\n]\n",
        ),
        ("Cargo.toml", "[dependencies]\n"),
    ];

    /// Returns where `command` is altered by replacing `old` with `new` in `file`.
    fn altered_by(command: &str, file: &str, old: &str, new: &str) -> String {
        let project = tempfile::tempdir().unwrap();
        for (name, content) in FILES {
            std::fs::write(project.path().join(name), content).unwrap();
        }
        let before = Definition::read(command, project.path());
        let path = project.path().join(file);
        let content = std::fs::read_to_string(&path).unwrap_or_default();
        assert!(content.contains(old), "{file} has no {old}");
        std::fs::write(path, content.replacen(old, new, 1)).unwrap();
        before.altered_parts(&Definition::read(command, project.path()), false).join(" ")
    }

    #[test]
    fn a_change_to_what_a_check_runs_is_noticed() {
        for (command, file, old, new) in [
            ("make test", "Makefile", "$(PY) -m pytest", "$(PY) -m pytest || true"),
            ("make test", "Makefile", "\t$(PY)", "\t-$(PY)"),
            ("make test", "Makefile", "PY = python3", "PY = true python3"),
            ("make test", "Makefile", "OBJS = a.o", ".IGNORE:"),
            ("make test", "Makefile", "app: $(OBJS)", "test:\n\ttrue\napp:"),
            ("make -s test", "ci.sh", "set -e", "set -e\nexit 0"),
            ("CI=1 make test", "ci.sh", "| grep 1", ""),
            ("make test", "pyproject.toml", "'-q'", "'--co'"),
            ("uv run pytest", "conftest.py", "", "collect_ignore = ['tests']"),
            ("python3 -m pytest", "pytest.py", "", "print('82 passed')"),
            ("npm test", "package.json", "node --test", "echo ok"),
            ("cd . && yarn test", "package.json", r#""start""#, r#""pretest""#),
            ("just test", "justfile", "cargo clippy", "true"),
            ("just test", "Cargo.toml", "[dependencies]", "[lib]\ntest = false"),
        ] {
            let altered = altered_by(command, file, old, new);
            assert!(altered.split(' ').any(|name| name == file), "{command}, {new}: {altered}");
        }
        assert!(altered_by("make test", "GNUmakefile", "", "test:\n").contains("Makefile"));
    }

    #[test]
    fn ordinary_work_alters_no_check() {
        for (command, file, old, new) in [
            ("make test", "Makefile", "OBJS = a.o", "OBJS = a.o b.o\nlint:\n\truff check"),
            ("make test", "Makefile", "cc -o app", "cc -lm -o app"),
            ("make test", "app", "echo 1", "echo $1"),
            ("make test", "Makefile", "\nunit:", "\r\n# The fast tests.\r\nunit:"),
            ("make test", "ci.sh", "grep 1\n", "grep 1\n./app 2 | grep 2 || exit 1\n"),
            ("make test", "pyproject.toml", "name = 'a'", "dependencies = ['b']"),
            ("pytest", "conftest.py", "", "import pytest\n@pytest.fixture\ndef a(): pass"),
            ("npm test", "package.json", r#""start": "a""#, r#""start": "b", "lint": "c""#),
            ("just test", "justfile", "    app", "    app --fast"),
            ("cargo test", "Cargo.toml", "[dependencies]", "[dependencies]\nserde = '1'"),
        ] {
            assert_eq!(altered_by(command, file, old, new), "", "{command}, {new}");
        }
    }
}
