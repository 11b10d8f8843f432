//! Tests the `cyborgy roles` commands.

use rig::World;
use serde_json::json;

#[test]
fn a_role_is_created_edited_and_shown() {
    let world = World::new();
    world.write_skill("lib/lint", "Lint it");
    world.write_skill("lib/audit", "Audit it");
    // The byte order mark and the CRLF line endings must not end up in the instructions.
    world.write("app/role.md", "\u{feff}Review only.\r\nNever edit.\r\n");
    world.run_ok("cyborgy skills install ../lib");
    world.run_ok("cyborgy roles create Reviewer --instructions '- Review.' --skill lint");
    world.run_ok(
        "cyborgy roles edit reviewer --instructions-file role.md --skill audit --remove-skill lint",
    );

    let expected_roles = json!([{
        "name": "reviewer",
        "instructions": "Review only.\nNever edit.",
        "skills": ["audit"],
        "apis": [],
        "author": "owner",
    }]);
    assert_eq!(world.run_json("cyborgy roles list"), expected_roles);
    assert_output!(world.run("cyborgy roles show reviewer"), @"
    exit status: 0
    --- stdout
    Name    reviewer
    Skills  audit
    Author  owner

    Review only.
    Never edit.
    ");

    // Each of these commands is rejected, and leaves the roles unchanged.
    for (command_line, exit_code, expected_error) in [
        ("cyborgy roles create reviewer", 1, "run `cyborgy roles edit reviewer`"),
        ("cyborgy roles create other --skill nothing", 1, "no skill is named `nothing`"),
        ("cyborgy roles create 'a b'", 2, "as in `a-b`"),
        ("cyborgy roles edit reviewer --remove-skill lint", 1, "has no skill `lint`"),
        ("cyborgy skills remove audit --purge", 1, "role `reviewer` uses skill `audit`"),
    ] {
        world.run(command_line).assert_failure(exit_code, expected_error);
    }
    assert_eq!(world.run_json("cyborgy roles list"), expected_roles);
}

#[test]
fn a_role_is_assigned_to_one_workspace_or_chosen_for_one_launch() {
    let mut world = World::new();
    world.write_skill("lint", "Lint it");
    world.run_ok("cyborgy skills install ../lint");
    world.run_ok("cyborgy roles create reviewer --skill lint");
    world.run_ok("cyborgy roles create writer");
    world.enter_dir("other");
    world.run_ok("cyborgy roles assign reviewer");
    world.run("cyborgy roles assign nothing").assert_failure(1, "no role is named");

    let workspace = world.run_json("cyborgy workspace show");
    assert_eq!(workspace["role"]["name"], "reviewer");
    assert_eq!(workspace["skills"][0]["via"], "role");

    // `--role` overrides the assigned role.
    let workspace = world.run_json("cyborgy --role writer workspace show");
    assert_eq!(workspace["role"]["name"], "writer");
    assert_eq!(workspace["skills"], json!([]));

    world.run_ok("cyborgy roles unassign");
    assert_eq!(world.run_json("cyborgy workspace show")["role"], json!(null));

    // An assignment in one workspace does not apply to another.
    world.run_ok("cyborgy roles assign writer");
    world.enter_dir("app");
    assert_eq!(world.run_json("cyborgy workspace show")["role"], json!(null));
    assert_output!(world.run("cyborgy roles remove writer"), @"
    exit status: 0
    --- stderr
    Removed role writer, and unassigned it from 1 workspace.
    ");
}
