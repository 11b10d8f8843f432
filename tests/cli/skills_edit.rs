//! `cyborgy skills pull` and `push`.

use rig::World;

fn with_skill() -> World {
    let world = World::new();
    world.write_skill("source/pdf", "First");
    world.write("source/pdf/old.txt", "old");
    world.run_ok("cyborgy skills install ../source");
    world
}

fn description(world: &World) -> String {
    world.json_column("cyborgy skills list", "description").concat()
}

#[test]
fn a_push_does_not_overwrite_a_newer_version() {
    let world = with_skill();
    world.run_ok("cyborgy skills pull pdf");
    world.run_ok("cyborgy skills pull pdf --dir ../rival");
    world.write_skill("app/pdf", "Mine");
    world.write_skill("rival/pdf", "Theirs");
    world.run_ok("cyborgy skills push pdf --dir ../rival/pdf");

    assert_output!(world.run("cyborgy skills push pdf"), @"
    exit status: 1
    --- stderr
    error: skill `pdf` has moved from version [ID------------] to [ID------------] since you pulled it
    hint: run `cyborgy skills pull pdf --dir OTHER` and merge there, or push with `--force`
    ");
    assert_eq!(description(&world), "Theirs");
    world.run_ok("cyborgy skills push pdf --force");
    world.write_skill("app/pdf", "Mine again");
    world.run_ok("cyborgy skills push pdf");
    assert_eq!(description(&world), "Mine again");
}

#[test]
fn a_pull_does_not_overwrite_edits_or_other_files() {
    let world = with_skill();
    world.write("taken/pdf/precious.txt", "precious");
    world
        .run("cyborgy skills pull pdf --dir ../taken --force")
        .assert_failure(1, "has files that were not pulled");
    assert_eq!(world.read("taken/pdf/precious.txt"), "precious");

    world.run_ok("cyborgy skills pull pdf");
    std::fs::remove_file(world.path("source/pdf/old.txt")).unwrap();
    world.run_ok("cyborgy skills update");
    let history = world.write("app/pdf/lib/.git/HEAD", "history");
    world.run_ok("cyborgy skills pull pdf");
    assert!(history.exists());
    assert!(!world.path("app/pdf/old.txt").exists());

    world.write("app/pdf/draft.txt", "draft");
    world.run("cyborgy skills pull pdf").assert_failure(1, "has edits that were not pushed");
    world.run_ok("cyborgy skills pull pdf --force");
    assert!(!world.path("app/pdf/draft.txt").exists());
}

#[test]
fn an_update_does_not_bury_pushed_edits() {
    let world = with_skill();
    world.run_ok("cyborgy skills pull pdf");
    world.write_skill("app/pdf", "Edited");
    let edited = world.run_json("cyborgy skills push pdf")["version"].take();
    world.run_ok("cyborgy skills update");
    world.write_skill("source/pdf", "Upstream");
    world.run("cyborgy skills update").assert_failure(1, "has pushed edits");
    assert_eq!(description(&world), "Edited");

    world.run_ok("cyborgy skills update pdf --force");
    assert_eq!(description(&world), "Upstream");
    world.run_ok(&format!(
        "cyborgy skills pull pdf --dir ../back --at {}",
        edited.as_str().unwrap()
    ));
    assert!(world.read("back/pdf/SKILL.md").contains("Edited"));
}

#[test]
fn a_new_folder_is_pushed_only_under_a_free_name() {
    let world = with_skill();
    world.write_skill("app/pdf", "Unrelated");
    world.run("cyborgy skills push pdf").assert_failure(1, "this folder was not pulled from it");
    assert_output!(world.run("cyborgy skills push forms --dir pdf"), @"
    exit status: 0
    --- stderr
    Stored forms [ID------------]. Enable it with `cyborgy skills install forms`.
    ");
    world.run("cyborgy skills push pdf").assert_failure(1, "holds skill `forms`, not `pdf`");
    world.run("cyborgy skills update forms").assert_failure(1, "has no source");
}

#[test]
fn an_equal_copy_does_not_become_the_source() {
    let world = with_skill();
    world.run_ok("cyborgy skills pull pdf");
    world.run_ok("cyborgy skills install ./pdf");
    world.write_skill("app/pdf", "The copy");
    world.run_ok("cyborgy skills install pdf --global");
    world.write_skill("source/pdf", "Upstream");
    world.run_ok("cyborgy skills update");
    assert_eq!(description(&world), "Upstream");
}
