//! Tests against the real agent CLIs and the real Git. `scripts/test` installs and isolates them.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod claude;
mod codex;
mod cybervisor;
mod cybo;
mod driver;
mod every_agent;
mod extensions;
mod gemini;
mod git;
mod manual;
mod postgres;
mod postgres_network;
mod probes;
mod read_only;
mod release_compat;
mod resource_limits;
mod safe_defaults;
mod sessions;
mod shared_memory;
mod shells;
mod team;
mod web;
mod worktrees;

use rig::{Model, Run, World};

/// A world with the real agents, in a Git repository that has one commit.
fn real_world() -> (World, Model) {
    let mut world = World::new();
    let model = world.with_real_agents();
    world.write(
        "home/.gitconfig",
        "[user]\nname = Test\nemail = test@example.com\n[init]\ndefaultBranch = main\n",
    );
    world.write("app/README.md", "An app.\n");
    commit_all(&world);
    (world, model)
}

fn commit_all(world: &World) {
    world.ok("git init --quiet");
    world.ok("git add --all");
    world.ok("git commit --quiet --allow-empty --message change");
}

/// Gives the workspace a skill and a role.
fn furnish(world: &World) {
    world.write_skill("library/release", "OUR_SKILL_DESCRIPTION");
    world.write("library/release/checklist.md", "OUR_SKILL_FILE");
    world.line("cyborgy skills install").arg(world.path("library")).run().succeeded();
    world.ok("cyborgy roles create reviewer --instructions OUR_ROLE_INSTRUCTIONS");
    world.ok("cyborgy roles assign reviewer");
}

/// The command and arguments of an MCP server that stands for one of the user's own.
fn users_server(world: &World) -> (String, Vec<String>) {
    let instructions = world.write("users-server.md", "USERS_SERVER");
    let args = ["run-as", "cyborgy-mcp-dev", "--instructions-file", instructions.to_str().unwrap()];
    (rig::binary().to_str().unwrap().to_owned(), args.map(str::to_owned).into())
}
