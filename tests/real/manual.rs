//! Runs the shell commands in the manual and the README as they are written, page by page, with the
//! real agents.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use rig::{MockHttpServer, RunExt, World, repo_path};
use serde_json::json;

use crate::guides::FOLLOWED_GUIDES;
use crate::real_world;

/// The commands that cannot run here. Each entry has a text that identifies such a command, and
/// either the file that tests a similar one or the reason why no test is needed.
/// `tests/cli/tidy.rs` still checks that their subcommands and options exist.
const SKIPPED_COMMANDS: &[(&str, &str)] = &[
    ("cargo ", "release/install.rs"),
    ("scripts/", "it runs this test"),
    ("install.sh", "release/install.rs"),
    (" self ", "release/update.rs"),
    ("/current", "release/install.rs"),
    ("minisign ", "release/install.rs"),
    ("CYBORGY_CLI_", "release/worker_updates.rs"),
    ("CYBORGY_RELEASE_KEY", "release/main.rs"),
    ("docker ", "release/image.rs"),
    ("nix ", "release/flake.rs"),
    ("npm ", "scripts/test"),
    ("ln -s ", "every world has that link"),
    ("export ANTHROPIC", "every world has a dummy key"),
    ("$EDITOR", "it is the user's own"),
    ("cyborgy serve", "cli/server.rs"),
    ("cyborgy login", "cli/login.rs"),
    ("export CYBORGY_API_URL", "cli/login.rs"),
    ("postgres://", "real/postgres.rs"),
    ("tunnel open", "cli/tunnels.rs"),
    ("tunnel close", "cli/tunnels.rs"),
    ("files get", "cli/files.rs"),
    ("memory model install", "real/meaning.rs"),
    ("| source", "real/shells.rs"),
    ("cybervisor \"Add rate limiting\"  ", "real/verified_runs.rs"),
    ("limiting\" --check", "real/checks.rs"),
    ("limiting\" --max-", "real/budgets.rs"),
    ("limiting\" --worktree", "real/run_worktrees.rs"),
    ("git merge cybervisor/", "real/run_worktrees.rs"),
    ("cybervisor status  ", "cli/pipeline_reports.rs"),
    ("cybervisor report  ", "cli/pipeline_reports.rs"),
    ("cybervisor diff  ", "real/checkpoints.rs"),
    ("cybervisor undo  ", "real/checkpoints.rs"),
    ("cybervisor resume  ", "cli/pipelines.rs"),
    ("cyborgy claude  ", "real/claude.rs"),
    ("cyborgy codex  ", "real/setup.rs"),
    ("cyborgy setup  ", "cli/setup.rs"),
    ("# starts each one", "real/mcp_servers.rs"),
    ("mcp add docs ", "real/mcp_servers.rs"),
    ("--from last codex", "real/history.rs"),
    ("--role reviewer codex", "real/codex.rs"),
    ("--role reviewer claude", "real/claude.rs"),
    ("--cybo atlas claude", "real/cybo.rs"),
    ("cybo @atlas      ", "real/cybo.rs"),
];

/// The number of characters in the id of a note or a session.
const ID_LENGTH: usize = 16;

/// The input for the questions of `cybo init`: a name, and then the default for everything else.
const CYBO_INIT_INPUT: &[u8] = b"Atlas\n\n\n\n\n";

#[test]
fn every_command_in_the_manual_works() {
    let mut used_skip_entries = BTreeSet::new();
    let mut command_count = 0;
    for page in manual_pages() {
        let markdown = std::fs::read_to_string(&page).unwrap();
        let mut commands = Vec::new();
        for line in shell_lines(&markdown) {
            let skip_entry = SKIPPED_COMMANDS.iter().find(|(text, _)| line.contains(text));
            if let Some(entry) = skip_entry {
                used_skip_entries.insert(*entry);
            } else {
                commands.push(line);
            }
        }

        command_count += commands.len();
        if !commands.is_empty() {
            run_page_commands(&page, &commands);
        }
    }
    assert!(command_count > 70, "only {command_count} commands were found");
    assert_eq!(
        used_skip_entries,
        BTreeSet::from_iter(SKIPPED_COMMANDS.iter().copied()),
        "an excuse is out of date"
    );
}

/// Returns the paths of the Markdown files in `docs/` that have no test of their own, and then that of
/// the README.
fn manual_pages() -> Vec<PathBuf> {
    let docs_dir = repo_path("docs");
    let mut pages: Vec<_> = rig::snapshot_tree(&docs_dir)
        .into_keys()
        .filter(|path| path.extension().is_some_and(|extension| extension == "md"))
        .filter(|path| !FOLLOWED_GUIDES.iter().any(|guide| path.ends_with(guide)))
        .map(|path| docs_dir.join(path))
        .collect();
    pages.push(repo_path("README.md"));
    pages
}

/// Returns the non-empty lines of all the `sh` code blocks in a page.
pub fn shell_lines(markdown: &str) -> Vec<&str> {
    markdown
        .split("```sh\n")
        .skip(1)
        .map(|after_opening_fence| after_opening_fence.split("```").next().unwrap())
        .flat_map(str::lines)
        .filter(|line| !line.is_empty())
        .collect()
}

/// Runs the commands of one page in order, in a new world, and asserts that each one succeeds.
///
/// Each command starts in the folder where the previous one ended. The placeholder `ID` stands for
/// the first id that a command has printed, or for the id of the note that has replaced it. The
/// placeholder `VERSION` stands for a version of the skill `pdf`.
fn run_page_commands(page: &Path, commands: &[&str]) {
    let (mut world, model) = real_world();
    let api = MockHttpServer::start(|_, stream| MockHttpServer::reply(stream, "200 OK", "{}"));
    let skill_version = prepare_world(&mut world, page, &api.url(), &model.url());

    let mut current_id: Option<String> = None;
    for command in commands {
        let line = match &current_id {
            Some(id) => command.replace(" ID", &format!(" {id}")),
            None => (*command).to_owned(),
        };
        // Each command runs in its own shell, which saves its final folder for the next one.
        let script = format!("{}\npwd >\"$HOME/cwd\"", line.replace("VERSION", &skill_version));
        let input = if line.starts_with("cybo init") { CYBO_INIT_INPUT } else { b"" };
        let output = world
            .command("/bin/bash")
            .args(["-eo", "pipefail", "-c", &script])
            .run_with_input(input);
        if !output.status.success() {
            // The test is about to fail, and must not leave behind a worker that the page started.
            world.command_line("cyborgy worker stop").run();
        }
        assert!(output.status.success(), "{}: {line}\n{output}", page.display());
        world.cwd = world.read("home/cwd").trim_end().into();

        if current_id.is_none() || line.contains("--replaces") {
            current_id = printed_id(&output.stdout);
        }
    }
    world.run_ok("cyborgy worker stop");
}

/// Returns the output of a command if it has the length of an id.
fn printed_id(stdout: &str) -> Option<String> {
    let printed = stdout.trim_end();
    if printed.len() == ID_LENGTH { Some(printed.to_owned()) } else { None }
}

/// Creates the files, variables and skills that the commands in `page` assume to exist. Returns the
/// version of the skill `pdf`.
fn prepare_world(world: &mut World, page: &Path, api_url: &str, model_url: &str) -> String {
    world.install_binary();
    world.set_env("PETS_KEY", "a-dummy-key");
    write_openapi_document(world, api_url);
    for file in ["app/CLAUDE.md", "app/AGENTS.md", "app/reviewer.md", "home/src/a", "home/.zfunc/a"]
    {
        world.write(file, format!("A line of {file}.\n"));
    }
    world.write("app/notes.jsonl", "{\"text\": \"A note\"}\n");
    add_anthropic_provider_to_pi(world, model_url);

    for skill in ["app/my-skills/ship", "library/pdf", "library/audit"] {
        world.write_skill(skill, "A skill.");
    }
    world.run_ok("cyborgy skills install ../library");
    seed_page_specific_data(world, page);
    world.run_json("cyborgy skills show pdf")["version"].as_str().unwrap().to_owned()
}

/// Writes `openapi.yaml`, which describes a pets API at `api_url` with one operation.
fn write_openapi_document(world: &World, api_url: &str) {
    let get_pet = json!({
        "operationId": "getPet",
        "summary": "Find a pet",
        "parameters": [{"name": "id", "in": "path"}],
    });
    let document = json!({
        "openapi": "3.0.3",
        "servers": [{"url": api_url}],
        "paths": {"/pets/{id}": {"get": get_pet}},
    });
    world.write("app/openapi.yaml", document.to_string());
}

/// Points PI's `anthropic` provider at the mock model, by inserting an entry before that of the
/// existing `lab` provider.
fn add_anthropic_provider_to_pi(world: &World, model_url: &str) {
    let pi_models_path = "home/.pi/agent/models.json";
    let anthropic_provider = json!({"baseUrl": model_url});
    let pi_models = world
        .read(pi_models_path)
        .replace("\"lab\":", &format!("\"anthropic\":{anthropic_provider},\"lab\":"));
    world.write(pi_models_path, pi_models);
}

/// Stores the workspace, cybo or role that `page` uses without creating it first.
fn seed_page_specific_data(world: &World, page: &Path) {
    if page.ends_with("workspaces.md") {
        world
            .command_line("cyborgy memory add old")
            .env("CYBORGY_WORKSPACE", "github.com/acme/old")
            .run()
            .assert_success();
    }
    if page.ends_with("sessions.md") {
        let manifest = json!({"slug": "atlas", "name": "Atlas", "engine": "claude"});
        world.write("atlas/cybo.json", manifest.to_string());
        world.run_ok("cyborgy cybo import ../atlas");
    }
    if page.ends_with("setup.md") {
        world.write("home/.claude/CLAUDE.md", "Write tests.\n");
    }
    if page.ends_with("mcp-servers.md") {
        world.run_ok("cyborgy roles create oncall");
        world.write("app/.mcp.json", json!({"mcpServers": {"db": {"command": "db"}}}).to_string());
    }
    if page.ends_with("server.md") {
        world.run_ok("cyborgy roles create reviewer");
    }
}
