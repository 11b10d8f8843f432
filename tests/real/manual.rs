//! Runs the commands of the manual as they stand there, page by page, on the real agents.

use std::collections::BTreeSet;
use std::path::PathBuf;

use rig::{Origin, Run, World, project};
use serde_json::json;

use crate::real_world;

/// What a line that cannot run here holds, and where the tests run its like. `tests/cli/tidy.rs`
/// still checks its words against the grammar.
const ELSEWHERE: [(&str, &str); 29] = [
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
    ("| source", "real/shells.rs"),
    ("cybervisor \"Add rate limiting\"  ", "real/cybervisor.rs"),
    ("cybervisor resume  ", "cli/pipelines.rs"),
    ("cyborgy claude  ", "real/claude.rs"),
    ("--role reviewer codex", "real/codex.rs"),
    ("--role reviewer claude", "real/claude.rs"),
    ("--cybo atlas claude", "real/cybo.rs"),
    ("cybo @atlas      ", "real/cybo.rs"),
];

#[test]
fn every_command_in_the_manual_works() {
    let docs = project("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let pages = docs.filter(|path| path.extension().is_some_and(|end| end == "md"));
    let (mut excused, mut ran) = (BTreeSet::new(), 0);
    for page in pages.chain([project("README.md")]) {
        let text = std::fs::read_to_string(&page).unwrap();
        let blocks = text.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
        let mut lines = Vec::from_iter(blocks.flat_map(str::lines).filter(|line| !line.is_empty()));
        lines.retain(|line| {
            let excuse = ELSEWHERE.iter().find(|(part, _)| line.contains(part));
            excused.extend(excuse);
            excuse.is_none()
        });
        ran += lines.len();
        if !lines.is_empty() {
            follow(page, &lines);
        }
    }
    assert!(ran > 70, "only {ran} commands were found");
    assert_eq!(excused, BTreeSet::from(ELSEWHERE), "an excuse is out of date");
}

/// A line goes on in the folder where the last one ended. `ID` is the first id that one has printed.
fn follow(page: PathBuf, lines: &[&str]) {
    let ((mut world, model), api) =
        (real_world(), Origin::start(|_, stream| Origin::reply(stream, "200 OK", "{}")));
    let version = furnish(&mut world, &page, &api.url(), &model.url());
    let mut id = None;
    for line in lines {
        let line = line.replace(" ID", &format!(" {}", id.as_deref().unwrap_or("ID")));
        let script = format!("{}\npwd >\"$HOME/cwd\"", line.replace("VERSION", &version));
        let answers = b"Atlas\n\n\n\n\n";
        let input: &[u8] = if line.starts_with("cybo init") { answers } else { b"" };
        let ran = world
            .command("/bin/bash")
            .args(["-eo", "pipefail", "-c", &script])
            .run_with_input(input);
        if !ran.status.success() {
            world.line("cyborgy worker stop").run();
        }
        assert!(ran.status.success(), "{}: {line}\n{ran}", page.display());
        world.cwd = world.read("home/cwd").trim_end().into();
        let printed = Some(ran.stdout.trim_end().to_owned()).filter(|printed| printed.len() == 16);
        id = if line.contains("--replaces") { printed } else { id.or(printed) };
    }
    world.ok("cyborgy worker stop");
}

/// Gives the world what the pages speak of, and answers a version of the skill `pdf`.
fn furnish(world: &mut World, page: &std::path::Path, api: &str, model: &str) -> String {
    world.install_binary();
    world.set("PETS_KEY", "a-dummy-key");
    let get = json!({
        "operationId": "getPet",
        "summary": "Find a pet",
        "parameters": [{"name": "id", "in": "path"}],
    });
    let document = json!({
        "openapi": "3.0.3",
        "servers": [{"url": api}],
        "paths": {"/pets/{id}": {"get": get}},
    });
    world.write("app/openapi.yaml", document.to_string());
    for file in ["app/CLAUDE.md", "app/AGENTS.md", "app/reviewer.md", "home/src/a", "home/.zfunc/a"]
    {
        world.write(file, format!("A line of {file}.\n"));
    }
    world.write("app/notes.jsonl", "{\"text\": \"A note\"}\n");
    let anthropic = format!("\"anthropic\":{},\"lab\":", json!({"baseUrl": model}));
    let providers = world.read("home/.pi/agent/models.json").replace("\"lab\":", &anthropic);
    world.write("home/.pi/agent/models.json", providers);
    for skill in ["app/my-skills/ship", "library/pdf", "library/audit"] {
        world.write_skill(skill, "A skill.");
    }
    world.ok("cyborgy skills install ../library");
    if page.ends_with("workspaces.md") {
        let mut add = world.line("cyborgy memory add old");
        add.env("CYBORGY_WORKSPACE", "github.com/acme/old").run().succeeded();
    }
    if page.ends_with("sessions.md") {
        world.write(
            "atlas/cybo.json",
            json!({"slug": "atlas", "name": "Atlas", "engine": "claude"}).to_string(),
        );
        world.ok("cyborgy cybo import ../atlas");
    }
    if page.ends_with("server.md") {
        world.ok("cyborgy roles create reviewer");
    }
    world.json("cyborgy skills show pdf")["version"].as_str().unwrap().to_owned()
}
