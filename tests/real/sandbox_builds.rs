//! Tests that ordinary work needs no configuration in the sandbox. The build tools are the real
//! ones, and each starts with a home in which it has never run.

use rig::World;
use serde_json::{Value, json};

use crate::sandbox::sandboxed_world;
use crate::{commit_all, git_world};

/// Returns a repository with these files, on a machine that has the build tools.
fn project(files: &[(&str, &str)]) -> World {
    World::assert_offline();
    let mut world = git_world();
    let path = ["CYBORGY_TEST_BUILD_TOOLS", "CYBORGY_TEST_PATH"].map(std::env::var);
    let path = path.map(|dirs| dirs.unwrap()).join(":");
    world.set_env("PATH", format!("{}:{path}", world.path("bin").display()));
    for (name, content) in files {
        world.write(&format!("app/{name}"), content);
    }
    let pipeline =
        "checks: auto\nstages: [{name: A, implements: true, contract: {routes: {ok: }}}]";
    world.write("app/cybervisor.yaml", pipeline);
    commit_all(&world);
    world
}

/// Has the agent run `commands`, and asserts that they and then the project's `check` pass.
#[track_caller]
fn assert_verified(world: &mut World, commands: &str, check: &str) -> Value {
    world.install_sandboxed_agent(&format!(
        "sh -ec '{commands}' >\"$TMPDIR/log\" 2>&1; echo $? >status.txt; verdict A ok"
    ));
    let report = world.run_report("cybervisor 'do it'", 0);
    assert_eq!(world.read("app/status.txt"), "0\n", "{}", world.read("tmp/log"));
    assert!(report["sandbox"].as_str().unwrap().starts_with("Landlock"), "{report}");
    assert_eq!(report["checks"][0]["command"], check);
    assert_eq!(report["checks"][0]["result"]["passed"], true);
    report
}

#[test]
fn cargo_fetches_builds_and_tests() {
    let manifest = "[package]\nname = 'app'\nversion = '0.1.0'\nedition = '2021'\n";
    let test = "#[test]\nfn adds() {\n    assert_eq!(calc::add(1, 2), 3);\n}\n";
    let mut world = project(&[(".gitignore", "target\n"), ("src/lib.rs", test)]);
    world.write("calc/Cargo.toml", manifest.replace("'app'", "'calc'"));
    world.write("calc/src/lib.rs", "pub fn add(a: u8, b: u8) -> u8 {\n    a + b\n}\n");
    world.enter_dir("calc");
    commit_all(&world);
    let dependency = format!("[dependencies]\ncalc.git = 'file://{}'\n", world.cwd.display());
    world.enter_dir("app");
    world.write("app/Cargo.toml", format!("{manifest}{dependency}"));

    let report = assert_verified(&mut world, "cargo test", "cargo test");
    assert!(world.read("tmp/log").contains("1 passed"));
    assert!(world.path("home/.cargo/git/checkouts").exists());
    assert_eq!(report["sandbox_notices"], json!([]));
}

#[test]
fn npm_installs_and_tests_and_the_hooks_that_it_sets_are_undone_without_failing_the_run() {
    let scripts = json!({"test": "node --test", "prepare": "git config core.hooksPath .husky"});
    let test = "require('node:test')('adds', () => require('assert').equal(require('calc'), 3));";
    let mut world = project(&[
        (".gitignore", "node_modules\n"),
        ("package.json", &json!({"scripts": scripts}).to_string()),
        ("calc/package.json", r#"{"name": "calc", "version": "1.0.0"}"#),
        ("calc/index.js", "module.exports = 3;"),
        ("test/calc.test.js", test),
    ]);
    let install = "npm pack ./calc; npm install --no-audit --offline ./calc-1.0.0.tgz; npm install";
    let report = assert_verified(&mut world, &format!("{install} --offline; npm test"), "npm test");
    assert!(world.path("home/.npm/_cacache").exists());
    assert_eq!(report["total"]["attempts"], 1);
    assert!(report["sandbox_notices"].to_string().contains("undone: .git/config."), "{report}");
    assert!(!world.read("app/.git/config").contains("hooksPath"));
}

#[test]
fn pip_and_uv_install_and_pytest_tests() {
    let test = "import multiprocessing\n\n\
        def test_writes(tmp_path):\n    (tmp_path / 'a').write_text('a')\n    \
        multiprocessing.Lock()\n";
    let mut world = project(&[
        (".gitignore", "__pycache__\n.pytest_cache\nby-*\n*.whl\n"),
        ("tests/test_app.py", test),
        ("calc.py", ""),
        ("calc-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: calc\nVersion: 1\n"),
        ("calc-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n"),
        ("calc-1.dist-info/RECORD", ""),
    ]);
    let commands = "wheel=calc-1-py3-none-any.whl
        python3 -m zipfile --create $wheel calc.py calc-1.dist-info
        python3 -m venv by-pip
        by-pip/bin/pip install --no-index $wheel
        uv venv --offline by-uv
        uv pip install --offline --python by-uv $wheel
        pytest";
    let report = assert_verified(&mut world, commands, "python3 -m pytest");
    assert!(world.path("home/.cache/uv/CACHEDIR.TAG").exists());
    assert_eq!(report["sandbox_notices"], json!([]));
}

#[test]
fn go_builds_and_tests() {
    let test = "package app\n\nimport \"testing\"\n\nfunc TestDir(t *testing.T) { t.TempDir() }\n";
    let mut world = project(&[("go.mod", "module app\n\ngo 1.21\n"), ("app_test.go", test)]);
    let report = assert_verified(&mut world, "go test ./...", "go test ./...");
    assert!(world.path("home/.cache/go-build/README").exists());
    assert_eq!(report["sandbox_notices"], json!([]));
}

#[test]
fn git_commits_in_a_linked_worktree_with_linked_dotfiles_and_a_signing_key() {
    let work = "git switch -qc topic; echo a >a; git add a; git commit -qm work; git stash -q; \
        git config user.name Other; git gc -q; git switch -q -";
    let mut world = sandboxed_world(&format!("sh -ec '{work}' 2>\"$TMPDIR/log\"; verdict A ok"));
    world.run_ok("git worktree add --quiet ../linked");
    let signing = "[commit]\ngpgsign = true\n[user]\nsigningkey = ~/.ssh/id_ed25519\n";
    world.write("home/dotfiles/gitconfig", world.read("home/.gitconfig") + signing);
    world.run_ok("ln -sf dotfiles/gitconfig ../home/.gitconfig");
    world.enter_dir("linked");

    let report = world.run_report("cybervisor 'do it'", 0);
    assert_eq!(world.read("tmp/log"), "");
    assert_eq!(world.run_ok("git log -1 --format=%an:%s topic"), "Test:work");
    assert_eq!(report["sandbox_notices"], json!([]));

    // The main work tree is another project's folder, as far as this run is concerned.
    world.write("home/turn", "echo changed >../app/README.md; verdict A ok");
    world.run_report("cybervisor 'do it'", 0);
    assert_eq!(world.read("app/README.md"), "An app.\n");
}
