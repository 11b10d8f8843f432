//! Tests that importing a Markdown file follows its imports, and replaces its earlier notes.

use rig::World;

fn texts(world: &World) -> Vec<String> {
    let mut texts = world.json_column("cyborgy memory list", "text");
    texts.sort();
    texts
}

#[test]
fn importing_a_file_again_replaces_its_notes_and_no_others() {
    let world = World::new();
    world.run_ok("cyborgy memory add Mine");
    for (rule, expected) in [
        ("Tabs", ["Mine", "Stays", "Tabs"]),
        ("Spaces", ["Mine", "Spaces", "Stays"]),
        ("Tabs", ["Mine", "Stays", "Tabs"]),
    ] {
        world.write("app/rules.md", format!("- {rule}\n- Stays\n"));
        world.run_ok("cyborgy memory import rules.md");
        assert_eq!(texts(&world), expected);
    }
    assert!(
        world.json_column("cyborgy memory list --forgotten", "text").contains(&"Spaces".to_owned())
    );

    world.write("app/rules.md", "- More\n");
    world.run_ok("cyborgy memory import rules.md --append");
    assert_eq!(texts(&world), ["Mine", "More", "Stays", "Tabs"]);
}

#[test]
fn files_with_one_name_in_two_projects_do_not_replace_each_others_personal_notes() {
    let mut world = World::new();
    for project in ["one", "two"] {
        world.write(&format!("{project}/rules.md"), project);
        world.enter_dir(project);
        world.run_ok("cyborgy memory import rules.md --scope user");
    }
    assert_eq!(texts(&world), ["one", "two"]);
}

#[test]
fn an_import_is_followed_within_the_project_and_the_agent_that_reads_it_gets_no_copy() {
    let world = World::new();
    world.install_stand_in("claude");
    world.write("app/CLAUDE.md", "@AGENTS.md\n\nSee @../private.md and `@code.md`.\n");
    world.write("app/AGENTS.md", "SHARED_RULE\n\n@CLAUDE.md\n");
    world.write("private.md", "PRIVATE");
    world.write("app/code.md", "CODE");
    world.run_ok("cyborgy memory add OLDER_NOTE");

    let output = world.run("cyborgy memory import CLAUDE.md").assert_success();
    assert!(output.stderr.contains("did not follow"), "{output}");
    assert_eq!(texts(&world), ["OLDER_NOTE", "SHARED_RULE", "See @../private.md and `@code.md`."]);
    let prompt = world.read(world.run("cyborgy claude").agent_arg("--append-system-prompt-file="));
    assert!(prompt.contains("OLDER_NOTE") && !prompt.contains("SHARED_RULE"), "{prompt}");
}
