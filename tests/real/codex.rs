//! Tests `cyborgy codex` with the real Codex.

use rig::{ModelReply, RunExt, World};
use serde_json::json;

use crate::{commit_all, real_world, seed_skill_and_role, user_mcp_server_command};

/// The path of the user's Codex config, relative to the root of a world.
const USER_CONFIG_PATH: &str = "home/.codex/config.toml";

/// Appends lines of TOML to the user's Codex config.
fn append_to_config(world: &World, lines: &str) {
    let existing = world.read(USER_CONFIG_PATH);
    world.write(USER_CONFIG_PATH, format!("{existing}{lines}\n"));
}

#[test]
fn the_users_own_configuration_still_applies() {
    let (world, model) = real_world();
    seed_skill_and_role(&world);

    let (command, args) = user_mcp_server_command(&world);
    append_to_config(
        &world,
        "developer_instructions = \"\"\"\nUSERS \"quoted\" \\\\ RULE\nline two\"\"\"",
    );
    // These values are written as JSON, which is also valid TOML for a string or a list of them.
    let server_entry = format!(
        "mcp_servers.mine = {{ command = {}, args = {}, required = true }}",
        json!(command),
        json!(args)
    );
    append_to_config(&world, &server_entry);
    append_to_config(
        &world,
        "hooks.SessionStart = [{ hooks = [{ type = 'command', command = 'echo USERS_HOOK' }] }]",
    );
    world.write_skill("home/.agents/skills/users-skill", "The user's");
    world.write("home/.codex/AGENTS.md", "USERS_AGENTS_FILE");

    let remember = ModelReply::tool_call("mcp__cyborgy__remember", json!({"text": "approved"}));
    model.set_script([remember]);
    world.run_ok(
        "cyborgy codex exec --dangerously-bypass-hook-trust -c model=users-model USERS_TASK",
    );
    model.assert_received(&[
        "USERS \"quoted\" \\ RULE\nline two",
        "USERS_SERVER",
        "USERS_HOOK",
        "users-skill",
        "USERS_AGENTS_FILE",
        "users-model",
        "USERS_TASK",
        "OUR_ROLE_INSTRUCTIONS",
        "OUR_SKILL_DESCRIPTION",
    ]);
    assert_eq!(world.json_column("cyborgy memory list", "agent"), ["codex"]);
}

/// Checks the wrapper against plain Codex, because the wrapper has its own logic for finding which
/// config layer provides the user's `developer_instructions`.
#[test]
fn the_same_config_layer_provides_the_instructions_with_and_without_the_wrapper() {
    const LAYER_MARKERS: [&str; 5] =
        ["FROM_USER", "FROM_PROFILE", "FROM_PROJECT", "FROM_SUBFOLDER", "FROM_FLAG"];

    let (mut world, model) = real_world();
    append_to_config(&world, "developer_instructions = 'FROM_USER'");
    world.write("home/.codex/work.config.toml", "developer_instructions = 'FROM_PROFILE'");
    world.write("app/.codex/config.toml", "developer_instructions = 'FROM_PROJECT'");
    world.write("app/sub/.codex/config.toml", "developer_instructions = 'FROM_SUBFOLDER'");
    commit_all(&world);
    world.run_ok("git worktree add --quiet ../feature");
    seed_skill_and_role(&world);

    let assert_layer_wins = |world: &World, args: &str, expected_marker: &str| {
        for program in ["cyborgy codex", "codex"] {
            model.set_script([]);
            world.run_ok(&format!("{program} {args} hello"));
            let received_markers: Vec<_> =
                LAYER_MARKERS.into_iter().filter(|marker| model.received(marker)).collect();
            assert_eq!(received_markers, [expected_marker], "{program} {args}");

            let is_wrapped = program != "codex";
            assert_eq!(model.received("OUR_ROLE_INSTRUCTIONS"), is_wrapped);
        }
    };
    assert_layer_wins(&world, "exec", "FROM_USER");
    assert_layer_wins(&world, "-p work exec", "FROM_PROFILE");

    // The project's config applies once the project is trusted, and the trust is remembered.
    assert_layer_wins(&world, "exec --trust", "FROM_PROJECT");
    assert_layer_wins(&world, "exec --profile=work", "FROM_PROJECT");
    assert_layer_wins(&world, "exec -C sub", "FROM_SUBFOLDER");
    assert_layer_wins(&world, "exec -c developer_instructions=FROM_FLAG", "FROM_FLAG");
    assert_layer_wins(
        &world,
        "'--config=developer_instructions = \"FROM_FLAG\"' exec",
        "FROM_FLAG",
    );

    // A worktree inherits the repository's trust, unless it is marked as untrusted itself.
    world.enter_dir("feature");
    assert_layer_wins(&world, "exec", "FROM_PROJECT");
    let untrusted_entry = format!("[projects.{}]\ntrust_level = 'untrusted'", json!(world.cwd));
    append_to_config(&world, &untrusted_entry);
    assert_layer_wins(&world, "exec", "FROM_USER");
}

#[test]
fn a_model_that_calls_tools_from_code_can_use_cyborgys_tools() {
    let (world, model) = real_world();
    world.run_ok("cyborgy memory add OUR_NOTE");
    let code = "text(await tools.mcp__cyborgy__remember({text: 'from code'}))";
    model.set_script([ModelReply::RunCode(code.into())]);

    world.run_ok("cyborgy codex exec --model gpt-6-sol hello");
    model.assert_received(&["OUR_NOTE", "Search the notes that agents and the user have saved"]);
    assert_eq!(world.json_column("cyborgy memory list", "text"), ["from code", "OUR_NOTE"]);
}

#[test]
fn the_cd_option_selects_the_workspace_whose_role_and_skills_load() {
    let (mut world, model) = real_world();
    seed_skill_and_role(&world);
    world.enter_dir("elsewhere");
    let load_skill = ModelReply::tool_call("mcp__cyborgy__load_skill", json!({"name": "release"}));
    model.set_script([load_skill]);

    world.run_ok("cyborgy codex exec --cd ../app hello");
    model.assert_received(&["OUR_ROLE_INSTRUCTIONS", "The steps of release."]);
}

#[test]
fn a_role_reaches_the_model_on_resume_and_when_it_is_too_long_for_argv() {
    // Linux limits a single argument to 128 KiB.
    const LONG_ROLE_BYTES: usize = 300 * 1024;

    let (world, model) = real_world();
    append_to_config(&world, "developer_instructions = 'USERS_RULE'");
    world.run_ok("cyborgy codex exec FIRST_TURN");
    seed_skill_and_role(&world);
    model.set_script([]);
    world.run_ok("cyborgy codex exec resume --last again");
    model.assert_received(&["FIRST_TURN", "USERS_RULE", "OUR_ROLE_INSTRUCTIONS"]);

    let sentence = "A long role. ";
    let long_role = sentence.repeat(LONG_ROLE_BYTES / sentence.len()) + "The end.";
    world.write("long.md", &long_role);
    world.run_ok("cyborgy roles edit reviewer --instructions-file ../long.md");
    for agent_command in ["codex exec", "claude -p"] {
        model.set_script([]);
        world.run_ok(&format!("cyborgy {agent_command} hello"));
        assert!(model.received(&long_role), "{agent_command}");

        let is_codex = agent_command.starts_with("codex");
        assert_eq!(model.received("USERS_RULE"), is_codex, "{agent_command}");
    }
}

#[test]
fn subcommands_work_through_the_wrapper() {
    let (world, _model) = real_world();
    assert_eq!(world.run_ok("cyborgy codex --version"), world.run_ok("codex --version"));

    world
        .command_line("cyborgy codex login --with-api-key")
        .run_with_input(b"sk-dummy\n")
        .assert_success();
    assert!(world.read("home/.codex/auth.json").contains("sk-dummy"));
    world.run_ok("cyborgy codex -c model=other login status");

    world.run("cyborgy codex --no-such-flag").assert_failure(2, "unexpected argument");
}
