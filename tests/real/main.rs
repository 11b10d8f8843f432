//! Tests Cyborgy against the real agent CLIs and the real Git. Run this suite through
//! `scripts/test`, which installs the agents and cuts them off from the network.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod api_documents;
mod api_inputs;
mod approvals;
mod budgets;
mod checkpoints;
mod checks;
mod ci_guide;
mod claude;
mod codex;
mod cybervisor;
mod cybo;
mod driver;
mod every_agent;
mod extensions;
mod gemini;
mod git;
mod guides;
mod history;
mod input_limits;
mod manual;
mod mcp_servers;
mod meaning;
mod merges;
mod postgres;
mod postgres_network;
mod probes;
mod project_file;
mod prompt_notes;
mod read_only;
mod recordings;
mod release_compat;
mod resource_limits;
mod run_worktrees;
mod safe_defaults;
mod sandbox;
mod sandbox_agents;
mod sandbox_builds;
mod sandbox_protected;
mod sandbox_sessions;
mod session_diffs;
mod sessions;
mod setup;
mod shared_memory;
mod shells;
mod skill_sources;
mod team;
mod verified_runs;
mod warm_agents;
mod web;
mod web_jobs;
mod worktrees;

use rig::{MockModel, RunExt, World};

/// Returns a world that has the real agents, and the mock model that they are configured to use.
/// The world's current folder is a Git repository with one commit.
fn real_world() -> (World, MockModel) {
    let mut world = World::new();
    let model = world.with_real_agents();
    init_repository(&world);
    (world, model)
}

/// Returns a world like that of [`real_world`], with the system's programs but with no agent.
fn git_world() -> World {
    let mut world = World::new();
    world.append_to_path("/usr/bin:/bin");
    init_repository(&world);
    world
}

fn init_repository(world: &World) {
    world.write(
        "home/.gitconfig",
        "[user]\nname = Test\nemail = test@example.com\n[init]\ndefaultBranch = main\n",
    );
    world.write("app/README.md", "An app.\n");
    commit_all(world);
}

/// Commits everything in the current folder, after making it a Git repository if it is not one.
fn commit_all(world: &World) {
    world.run_ok("git init --quiet");
    world.run_ok("git add --all");
    world.run_ok("git commit --quiet --allow-empty --message change");
}

/// Gives the workspace the skill `release` and the role `reviewer`. Their texts are markers that
/// start with `OUR_`, which the tests look for in the model's requests.
fn seed_skill_and_role(world: &World) {
    world.write_skill("library/release", "OUR_SKILL_DESCRIPTION");
    world.write("library/release/checklist.md", "OUR_SKILL_FILE");
    world.command_line("cyborgy skills install").arg(world.path("library")).run().assert_success();
    world.run_ok("cyborgy roles create reviewer --instructions OUR_ROLE_INSTRUCTIONS");
    world.run_ok("cyborgy roles assign reviewer");
}

/// Returns the command and arguments of an MCP server that plays the part of one that the user has
/// configured. It is a second Cyborgy server, whose instructions are `USERS_SERVER`.
fn user_mcp_server_command(world: &World) -> (String, Vec<String>) {
    let instructions_path = world.write("users-server.md", "USERS_SERVER");
    let command = rig::binary().to_str().unwrap().to_owned();
    let args =
        ["run-as", "cyborgy-mcp-dev", "--instructions-file", instructions_path.to_str().unwrap()];
    (command, args.map(str::to_owned).into())
}

/// Defines one test for each agent and for the older PI, which calls `$scenario` with the agent's name
/// and a world.
macro_rules! test_each_agent {
    ($scenario:ident) => {
        crate::test_each_agent!($scenario: claude, codex, gemini, opencode, copilot, grok, pi);

        #[test]
        fn pi_0_73() {
            let (world, model) = crate::real_world();
            world.use_pi_0_73();
            $scenario("pi", (world, model));
        }
    };
    ($scenario:ident: $($agent:ident),*) => {$(
        #[test]
        fn $agent() {
            $scenario(stringify!($agent), crate::real_world());
        }
    )*};
}
pub(crate) use test_each_agent;
