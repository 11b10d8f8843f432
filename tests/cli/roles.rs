//! `cyborgy roles`.

use rig::World;
use serde_json::json;

#[test]
fn a_role_is_created_edited_and_shown() {
    let world = World::new();
    world.write_skill("lib/lint", "Lint it");
    world.write_skill("lib/audit", "Audit it");
    world.write("app/role.md", "\u{feff}Review only.\r\nNever edit.\r\n");
    world.run_ok("cyborgy skills install ../lib");
    world.run_ok("cyborgy roles create Reviewer --instructions '- Review.' --skill lint");
    world.run_ok(
        "cyborgy roles edit reviewer --instructions-file role.md --skill audit --remove-skill lint",
    );
    let role = json!({
        "name": "reviewer",
        "instructions": "Review only.\nNever edit.",
        "skills": ["audit"],
        "apis": [],
        "author": "owner",
    });
    assert_eq!(world.run_json("cyborgy roles list"), json!([role]));
    assert_output!(world.run("cyborgy roles show reviewer"), @"
    exit status: 0
    --- stdout
    Name    reviewer
    Skills  audit
    Author  owner

    Review only.
    Never edit.
    ");

    world
        .run("cyborgy roles create reviewer")
        .assert_failure(1, "run `cyborgy roles edit reviewer`");
    world
        .run("cyborgy roles create other --skill nothing")
        .assert_failure(1, "no skill is named `nothing`");
    world.run("cyborgy roles create 'a b'").assert_failure(2, "as in `a-b`");
    world
        .run("cyborgy roles edit reviewer --remove-skill lint")
        .assert_failure(1, "has no skill `lint`");
    world
        .run("cyborgy skills remove audit --purge")
        .assert_failure(1, "role `reviewer` uses skill `audit`");
    assert_eq!(world.run_json("cyborgy roles list"), json!([role]));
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

    let shown = world.run_json("cyborgy workspace show");
    assert_eq!(
        (&shown["role"]["name"], &shown["skills"][0]["via"]),
        (&json!("reviewer"), &json!("role"))
    );
    let chosen = world.run_json("cyborgy --role writer workspace show");
    assert_eq!((&chosen["role"]["name"], &chosen["skills"]), (&json!("writer"), &json!([])));

    world.run_ok("cyborgy roles unassign");
    assert_eq!(world.run_json("cyborgy workspace show")["role"], json!(null));
    world.run_ok("cyborgy roles assign writer");
    world.enter_dir("app");
    assert_eq!(world.run_json("cyborgy workspace show")["role"], json!(null));
    assert_output!(world.run("cyborgy roles remove writer"), @"
    exit status: 0
    --- stderr
    Removed role writer, and unassigned it from 1 workspace.
    ");
}
