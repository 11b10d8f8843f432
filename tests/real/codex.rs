//! `cyborgy codex`.

use rig::{Run, Step, World};
use serde_json::json;

use crate::{commit_all, furnish, real_world, users_server};

const CONFIG: &str = "home/.codex/config.toml";

fn configure(world: &World, lines: &str) {
    world.write(CONFIG, format!("{}{lines}\n", world.read(CONFIG)));
}

#[test]
fn the_users_own_setup_stays_in_force() {
    let (world, model) = real_world();
    furnish(&world);
    let (command, args) = users_server(&world);
    configure(
        &world,
        "developer_instructions = \"\"\"\nUSERS \"quoted\" \\\\ RULE\nline two\"\"\"",
    );
    configure(
        &world,
        &format!(
            "mcp_servers.mine = {{ command = {}, args = {}, required = true }}",
            json!(command),
            json!(args)
        ),
    );
    configure(
        &world,
        "hooks.SessionStart = [{ hooks = [{ type = 'command', command = 'echo USERS_HOOK' }] }]",
    );
    world.write_skill("home/.agents/skills/users-skill", "The user's");
    world.write("home/.codex/AGENTS.md", "USERS_AGENTS_FILE");

    model.script([Step::call("mcp__cyborgy__remember", json!({"text": "approved"}))]);
    world.ok("cyborgy codex exec --dangerously-bypass-hook-trust -c model=users-model USERS_TASK");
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
    assert_eq!(world.column("cyborgy memory list", "agent"), ["codex"]);
}

/// We work out the user's instructions ourselves, so the bare Codex is the judge.
#[test]
fn the_same_layer_of_instructions_wins_with_and_without_us() {
    const LAYERS: [&str; 5] =
        ["FROM_USER", "FROM_PROFILE", "FROM_PROJECT", "FROM_SUBFOLDER", "FROM_FLAG"];
    let (mut world, model) = real_world();
    configure(&world, "developer_instructions = 'FROM_USER'");
    world.write("home/.codex/work.config.toml", "developer_instructions = 'FROM_PROFILE'");
    world.write("app/.codex/config.toml", "developer_instructions = 'FROM_PROJECT'");
    world.write("app/sub/.codex/config.toml", "developer_instructions = 'FROM_SUBFOLDER'");
    commit_all(&world);
    world.ok("git worktree add --quiet ../feature");
    furnish(&world);

    let check = |world: &World, args: &str, winner: &str| {
        for program in ["cyborgy codex", "codex"] {
            model.script([]);
            world.ok(&format!("{program} {args} hello"));
            let received: Vec<_> =
                LAYERS.into_iter().filter(|layer| model.received(layer)).collect();
            assert_eq!(received, [winner], "{program} {args}");
            assert_eq!(model.received("OUR_ROLE_INSTRUCTIONS"), program != "codex");
        }
    };
    check(&world, "exec", "FROM_USER");
    check(&world, "-p work exec", "FROM_PROFILE");
    check(&world, "exec --trust", "FROM_PROJECT");
    check(&world, "exec --profile=work", "FROM_PROJECT");
    check(&world, "exec -C sub", "FROM_SUBFOLDER");
    check(&world, "exec -c developer_instructions=FROM_FLAG", "FROM_FLAG");
    check(&world, "'--config=developer_instructions = \"FROM_FLAG\"' exec", "FROM_FLAG");
    world.enter("feature");
    check(&world, "exec", "FROM_PROJECT");
    configure(&world, &format!("[projects.{}]\ntrust_level = 'untrusted'", json!(world.cwd)));
    check(&world, "exec", "FROM_USER");
}

#[test]
fn a_model_that_calls_tools_from_code_sees_and_calls_ours() {
    let (world, model) = real_world();
    world.ok("cyborgy memory add OUR_NOTE");
    model.script([Step::Code(
        "text(await tools.mcp__cyborgy__remember({text: 'from code'}))".into(),
    )]);
    world.ok("cyborgy codex exec --model gpt-6-sol hello");
    model.assert_received(&["OUR_NOTE", "Search the notes that agents and the user have saved"]);
    assert_eq!(world.column("cyborgy memory list", "text"), ["from code", "OUR_NOTE"]);
}

#[test]
fn a_skill_loads_and_the_chosen_folder_is_the_workspace() {
    let (mut world, model) = real_world();
    furnish(&world);
    world.enter("elsewhere");
    model.script([Step::call("mcp__cyborgy__load_skill", json!({"name": "release"}))]);
    world.ok("cyborgy codex exec --cd ../app hello");
    model.assert_received(&["OUR_ROLE_INSTRUCTIONS", "The steps of release."]);
}

#[test]
fn a_role_arrives_on_resume_and_when_too_long_for_argv() {
    let (world, model) = real_world();
    configure(&world, "developer_instructions = 'USERS_RULE'");
    world.ok("cyborgy codex exec FIRST_TURN");
    furnish(&world);
    model.script([]);
    world.ok("cyborgy codex exec resume --last again");
    model.assert_received(&["FIRST_TURN", "USERS_RULE", "OUR_ROLE_INSTRUCTIONS"]);

    let long = "A long role. ".repeat(300 * 1024 / 13) + "The end.";
    world.write("long.md", &long);
    world.ok("cyborgy roles edit reviewer --instructions-file ../long.md");
    for agent in ["codex exec", "claude -p"] {
        model.script([]);
        world.ok(&format!("cyborgy {agent} hello"));
        assert!(
            model.received(&long) && model.received("USERS_RULE") == agent.starts_with("codex"),
            "{agent}"
        );
    }
}

#[test]
fn its_subcommands_work() {
    let (world, _model) = real_world();
    assert_eq!(world.ok("cyborgy codex --version"), world.ok("codex --version"));
    world.line("cyborgy codex login --with-api-key").run_with_input(b"sk-dummy\n").succeeded();
    assert!(world.read("home/.codex/auth.json").contains("sk-dummy"));
    world.ok("cyborgy codex -c model=other login status");
    world.run("cyborgy codex --no-such-flag").failed(2, "unexpected argument");
}
