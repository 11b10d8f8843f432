//! Finds the commands with which a project is tested, from the files that it has.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::read_file;
use super::recipes::{RecipeFile, RecipeTool};
use crate::sys::env::Env;
use crate::sys::{fs, git, guard};

/// The names of the Make target or the just recipe that tests a project, in order of preference.
const TEST_TARGETS: [&str; 3] = ["test", "tests", "check"];
/// The files that show which tool installs a JavaScript project's packages.
const LOCK_FILES: [(&str, &str); 4] =
    [("pnpm-lock.yaml", "pnpm"), ("yarn.lock", "yarn"), ("bun.lock", "bun"), ("bun.lockb", "bun")];
const PACKAGE_MANAGERS: [&str; 4] = ["npm", "pnpm", "yarn", "bun"];
/// The text of the `test` script that `npm init` writes, which always fails.
const NPM_PLACEHOLDER: &str = "no test specified";
/// The files that may configure pytest, each with the text that shows that it does.
const PYTEST_CONFIG_FILES: [(&str, &str); 5] = [
    ("pytest.ini", ""),
    ("conftest.py", ""),
    ("pyproject.toml", "[tool.pytest"),
    ("setup.cfg", "[tool:pytest]"),
    ("tox.ini", "[pytest]"),
];
const PYTHON_TEST_DIRS: [&str; 3] = ["tests", "test", "."];
const GRADLE_FILES: [&str; 4] =
    ["build.gradle", "build.gradle.kts", "settings.gradle", "settings.gradle.kts"];

/// Returns the test commands of `project`, or else of the nearest folder above it in its repository
/// that has any. The list is empty if there is no convention to follow.
pub async fn detect(env: &Env, project: &Path) -> Vec<String> {
    let repository_root = git::project_root(project);
    let dirs = project.ancestors().take_while(|dir| dir.starts_with(&repository_root));
    for (depth, dir) in dirs.enumerate() {
        // A folder of tests looks like a project, but its tests are meant to be run from above it.
        if dir != repository_root && (dir.ends_with("tests") || dir.ends_with("test")) {
            continue;
        }
        let commands = detect_in(env, dir).await;
        if commands.is_empty() {
            continue;
        }
        let prefix =
            if depth == 0 { String::new() } else { format!("cd {} && ", "../".repeat(depth)) };
        return commands.iter().map(|command| format!("{prefix}{command}")).collect();
    }
    Vec::new()
}

/// A task runner's target stands for the whole project. Without one, each language gets a command.
async fn detect_in(env: &Env, dir: &Path) -> Vec<String> {
    for tool in [RecipeTool::Make, RecipeTool::Just] {
        if let Some(file) = RecipeFile::find(tool, dir)
            && let Some(target) = TEST_TARGETS.into_iter().find(|target| file.has_recipe(target))
        {
            return vec![format!("{} {target}", tool.program())];
        }
    }
    let has_file = |name: &str| dir.join(name).is_file();
    let with_wrapper = |wrapper: &str, program: &str, task: &str| {
        if has_file(wrapper) { format!("./{wrapper} {task}") } else { format!("{program} {task}") }
    };
    let commands = [
        cargo_command(dir),
        javascript_command(dir),
        python_command(env, dir).await,
        has_file("go.mod").then(|| "go test ./...".to_owned()),
        has_file("pom.xml").then(|| with_wrapper("mvnw", "mvn", "--batch-mode test")),
        GRADLE_FILES.into_iter().any(has_file).then(|| with_wrapper("gradlew", "gradle", "test")),
    ];
    commands.into_iter().flatten().collect()
}

fn cargo_command(dir: &Path) -> Option<String> {
    let manifest = read_file(&dir.join("Cargo.toml"))?;
    // If a workspace's root is a package too, plain `cargo test` leaves the other members out.
    let is_workspace = manifest.lines().any(|line| line.trim() == "[workspace]");
    Some(if is_workspace { "cargo test --workspace" } else { "cargo test" }.to_owned())
}

fn javascript_command(dir: &Path) -> Option<String> {
    let manifest: Value = serde_json::from_str(&read_file(&dir.join("package.json"))?).ok()?;
    let script = manifest["scripts"]["test"].as_str()?;
    if script.trim().is_empty() || script.contains(NPM_PLACEHOLDER) {
        return None;
    }
    let declared = manifest["packageManager"].as_str().and_then(|value| value.split('@').next());
    let declared = declared.filter(|name| PACKAGE_MANAGERS.contains(name));
    let locked = LOCK_FILES.iter().find(|(file, _)| dir.join(file).exists()).map(|(_, name)| *name);
    Some(match declared.or(locked).unwrap_or("npm") {
        // `bun test` is Bun's own test runner, and not the project's script.
        "bun" => "bun run test".to_owned(),
        manager => format!("{manager} test"),
    })
}

async fn python_command(env: &Env, dir: &Path) -> Option<String> {
    let is_configured = PYTEST_CONFIG_FILES.iter().any(|(name, marker)| {
        read_file(&dir.join(name)).is_some_and(|content| content.contains(marker))
    });
    let test_dir =
        PYTHON_TEST_DIRS.into_iter().find(|name| !python_tests_in(&dir.join(name)).is_empty());
    if !is_configured && test_dir.is_none() && !has_nested_python_tests(dir) {
        return None;
    }
    // With `-m`, tests can import the modules in the project's root even if it is not installed.
    if dir.join("uv.lock").exists() {
        return Some("uv run python -m pytest".to_owned());
    }
    if dir.join("poetry.lock").exists() {
        return Some("poetry run python -m pytest".to_owned());
    }
    let virtual_env_python =
        [".venv/bin/python", "venv/bin/python"].into_iter().find(|path| dir.join(path).exists());
    let python = virtual_env_python.unwrap_or("python3");
    if has_pytest(env, dir, python).await {
        return Some(format!("{python} -m pytest"));
    }
    if which::which_in("pytest", env.var("PATH"), dir).is_ok() {
        return Some("pytest".to_owned());
    }
    // `unittest` would silently pass over the tests that are not written for it.
    if let Some(test_dir) = test_dir
        && python_tests_in(&dir.join(test_dir)).iter().all(|file| is_written_for_unittest(file))
    {
        return Some(format!("{python} -m unittest discover -s {test_dir}"));
    }
    Some(format!("{python} -m pytest"))
}

/// Returns the files directly in `dir` that pytest would collect.
fn python_tests_in(dir: &Path) -> Vec<PathBuf> {
    let mut files = fs::list_dir(dir);
    files.retain(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        (name.starts_with("test_") && name.ends_with(".py")) || name.ends_with("_test.py")
    });
    files
}

/// Returns whether there are tests in a folder such as `tests/unit`.
fn has_nested_python_tests(dir: &Path) -> bool {
    let subdirs = ["tests", "test"].into_iter().flat_map(|name| fs::list_dir(&dir.join(name)));
    subdirs.into_iter().any(|subdir| !python_tests_in(&subdir).is_empty())
}

fn is_written_for_unittest(file: &Path) -> bool {
    let has_discoverable_name =
        file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"test"));
    has_discoverable_name && read_file(file).is_some_and(|content| content.contains("TestCase"))
}

async fn has_pytest(env: &Env, dir: &Path, python: &str) -> bool {
    let mut command = guard::command_in(env, python.as_ref());
    let probe = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('pytest'))";
    command.env_clear().envs(env.vars()).current_dir(dir).args(["-c", probe]);
    guard::run_health_check(&mut command).await.is_ok()
}
