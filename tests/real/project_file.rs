//! Commits a project file, and uses it from fresh clones with an empty home.

use rig::{World, snapshot_tree};
use serde_json::json;

use crate::every_agent::agent_case;
use crate::mcp_servers::{PIPELINE, finish_stage};
use crate::skill_sources::publish;
use crate::{commit_all, git_world, real_world};

/// Returns a team's repository, for which `cyborgy init` has written the project file. The source of
/// its skill has moved on since.
fn team_world() -> World {
    let mut world = git_world();
    world.write_skill("library/release", "LOCKED_SKILL");
    world.write("library/release/checklist.md", "LOCKED_FILE");
    let url = publish(&mut world, "library");
    world.run_ok(&format!("cyborgy skills install '{url}'"));
    world.run_ok("cyborgy roles create builder --instructions TEAM_ROLE");
    world.run_ok("cyborgy roles assign builder");
    world.write("app/tools/lab.sh", "touch started; exec mcp-server-everything\n");
    world.run_ok("cyborgy mcp add lab -- sh tools/lab.sh");
    world.write("app/docs/notes.md", "- FIRST_TEAM_NOTE\n");
    world.write("app/.gitignore", "started\n");
    world.write("app/cybervisor.yaml", PIPELINE);
    commit_all(&world);
    world.run_ok("cyborgy memory import docs/notes.md");
    world.run_ok("cyborgy memory add PRIVATE_NOTE");
    world.run_ok("cyborgy mcp add private --global -- private-server");

    world.run_ok("cyborgy init");
    assert!(!world.read("app/cyborgy.toml").to_lowercase().contains("private"));
    let filler: String = (0..200).map(|number| format!("- Filler number {number}\n")).collect();
    world.write(
        "app/docs/notes.md",
        format!("- FIRST_TEAM_NOTE\n{filler}- Migrations use LAST_TEAM_NOTE\n"),
    );
    commit_all(&world);
    world.write_skill("library/release", "NEWER_SKILL");
    publish(&mut world, "library");
    world
}

fn enter_clone(world: &mut World, team: &World) {
    world.run_ok(&format!("git clone --quiet '{}' ../clone", team.path("app").display()));
    world.enter_dir("clone");
}

fn skill_descriptions(world: &World) -> Vec<String> {
    let skills = world.connect_mcp().call("get_workspace", json!({}))["skills"].clone();
    skills
        .as_array()
        .unwrap()
        .iter()
        .map(|skill| skill["description"].as_str().unwrap().to_owned())
        .collect()
}

#[test]
fn a_fresh_clone_runs_a_pipeline_with_the_teams_setup_but_only_once_it_is_trusted() {
    let team = team_world();
    let (mut world, model) = real_world();
    enter_clone(&mut world, &team);

    world.run("cybervisor 'Do it' --agent codex").assert_failure(1, "cyborgy trust");
    assert_eq!(model.requests(), Vec::<String>::new());
    let mut wrapper = world.spawn_terminal("cyborgy claude -p hello");
    wrapper.wait_for("not trusted");
    assert_eq!(wrapper.exit_code(), Some(0));
    model.assert_received(&["TEAM_ROLE", "FIRST_TEAM_NOTE"]);
    assert!(!model.received("LOCKED_SKILL"));
    world.run("cyborgy doctor").assert_failure(1, "failed");
    world.run("cyborgy trust").assert_failure(1, "nothing was trusted");
    assert!(!world.path("clone/started").exists());
    assert!(!world.path("home/.local/share/cyborgy/prod/projects/skills").exists());

    let mut terminal = world.spawn_terminal("cyborgy trust");
    terminal.wait_for("sh ./tools/lab.sh");
    terminal.wait_and_type("Trust these?", "y\n");
    terminal.wait_for("is trusted");
    assert_eq!(terminal.exit_code(), Some(0));
    // From here on, nothing needs the skill's source.
    std::fs::remove_dir_all(team.path("library")).unwrap();

    for agent in ["codex", "claude"] {
        let case = agent_case(agent);
        model.set_script([
            case.tool_call("recall", json!({"query": "migration"})),
            case.tool_call("load_skill", json!({"name": "release", "file": "checklist.md"})),
            case.server_tool_call("lab", "echo", json!({"message": "hello"})),
            finish_stage(agent),
        ]);
        world.run_report(&format!("cybervisor 'Do it' --agent {agent}"), 0);
        model.assert_received(&[
            "TEAM_ROLE",
            "LOCKED_SKILL",
            "LOCKED_FILE",
            "LAST_TEAM_NOTE",
            "Echo: hello",
        ]);
        assert!(!model.requests()[0].contains("LAST_TEAM_NOTE"));
        assert!(!model.received("NEWER_SKILL") && !model.received("PRIVATE_NOTE"));
    }
    assert_eq!(world.run_ok("git status --short"), "");
}

#[test]
fn one_variable_stands_for_trust_in_ci_and_a_launch_writes_nothing_in_the_repository() {
    let team = team_world();
    let mut world = git_world();
    world.install_stand_in("claude");
    enter_clone(&mut world, &team);
    let before = snapshot_tree(&world.path("clone"));

    assert!(world.run("env CYBORGY_TRUST=0 cyborgy claude").stderr.contains("not trusted"));
    let output = world.run("env CYBORGY_TRUST=1 cyborgy claude").assert_success();
    assert_eq!(output.stderr, "");
    let skill_md =
        world.read(format!("{}/skills/release/SKILL.md", output.agent_arg("--plugin-dir=")));
    assert!(skill_md.contains("LOCKED_SKILL"));
    assert_eq!(snapshot_tree(&world.path("clone")), before);
    assert!(world.run("cyborgy claude").stderr.contains("not trusted"));
}

#[test]
fn an_update_moves_the_pin_and_each_other_clone_has_to_trust_that() {
    let team = team_world();
    let mut world = git_world();
    enter_clone(&mut world, &team);
    world.run("cyborgy skills update").assert_failure(1, "not trusted");
    world.run_ok("cyborgy trust --yes");
    assert_eq!(skill_descriptions(&world), ["LOCKED_SKILL"]);

    team.run_ok("cyborgy skills update");
    assert_eq!(skill_descriptions(&team), ["NEWER_SKILL"]);
    commit_all(&team);
    world.run_ok("git pull --quiet");
    assert_eq!(skill_descriptions(&world), Vec::<String>::new());
    let shown = world.run_ok("cyborgy trust --yes");
    assert!(
        shown.contains("release (new or changed)") && shown.contains("lab (trusted)"),
        "{shown}"
    );
    assert_eq!(skill_descriptions(&world), ["NEWER_SKILL"]);

    // A linked work tree shares its repository's trust.
    world.run_ok("git worktree add --quiet --detach ../older HEAD~");
    world.enter_dir("older");
    assert_eq!(skill_descriptions(&world), ["LOCKED_SKILL"]);
    world.run_ok("cyborgy trust --revoke");
    assert_eq!(skill_descriptions(&world), Vec::<String>::new());
}

#[test]
fn content_that_does_not_match_its_pin_is_refused() {
    let team = team_world();
    let mut world = git_world();
    enter_clone(&mut world, &team);
    let lock = world.read("clone/cyborgy.lock");
    let commit = lock.lines().find(|line| line.starts_with("commit")).unwrap();
    let newer_commit = format!("commit = \"{}\"", team.run_ok("git -C ../library rev-parse HEAD"));
    world.write("clone/cyborgy.lock", lock.replace(commit, &newer_commit));

    world.run("cyborgy trust --yes").assert_failure(1, "do not match the hash");
    assert_eq!(skill_descriptions(&world), Vec::<String>::new());
}

#[test]
fn team_notes_follow_the_branch_even_for_the_user_who_imported_them() {
    let team = team_world();
    team.run_ok("git checkout --quiet -b other");
    team.write("app/docs/notes.md", "- OTHER_TEAM_NOTE\n");
    commit_all(&team);
    assert_eq!(team.json_column("cyborgy memory search team", "text"), ["OTHER_TEAM_NOTE"]);
    team.run_ok("git checkout --quiet main");
    assert_eq!(team.json_column("cyborgy memory search first", "author"), ["team"]);
}

#[test]
fn a_new_pin_needs_trust_if_it_runs_something_or_an_agent_has_moved_it() {
    let world = git_world();
    let publish = |front_matter: &str| {
        world.write("lib/pdf/SKILL.md", format!("---\ndescription: PDF\n{front_matter}\n---\n"));
        world.run_ok("git -C ../lib init --quiet");
        world.run_ok("git -C ../lib add --all");
        world.run_ok("git -C ../lib commit -qm change");
    };
    let is_trusted = || world.run("cyborgy workspace show").stderr.is_empty();
    publish("license: MIT");
    let source = world.path("lib");
    world.write("app/cyborgy.toml", format!("skills.pdf.git = 'file://{}'", source.display()));
    world.run("cyborgy trust --yes").assert_failure(1, "no pin");
    world.run_ok("cyborgy skills update");
    assert!(is_trusted());

    publish("license: ISC");
    world.run_ok("/usr/bin/env CYBORGY_AGENT=claude cyborgy skills update");
    assert!(!is_trusted());
    assert!(world.run_ok("cyborgy trust --yes").contains("pinned as ./pdf at "));
    publish("allowed-tools: Bash");
    assert!(world.run("cyborgy skills update").stderr.contains("has hooks or approves tools"));
    assert!(!is_trusted());

    // A wrong commit fails even on a machine that has the files.
    let lock = world.read("app/cyborgy.lock");
    let commit = world.run_ok("git -C ../lib rev-parse HEAD");
    world.write("app/cyborgy.lock", lock.replace(commit.trim(), &"0".repeat(40)));
    world.run("cyborgy trust --yes").assert_failure(1, "cannot be used");
}
