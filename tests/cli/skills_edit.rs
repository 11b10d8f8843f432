//! Tests editing a stored skill with `cyborgy skills pull` and `cyborgy skills push`.

use rig::World;

/// Returns a world with one skill, `pdf`, which was installed from `source/pdf`.
fn world_with_pdf_skill() -> World {
    let world = World::new();
    world.write_skill("source/pdf", "First");
    world.write("source/pdf/old.txt", "old");
    world.run_ok("cyborgy skills install ../source");
    world
}

/// Returns the description of the only stored skill. The tests use it to tell versions apart.
fn stored_description(world: &World) -> String {
    world.json_column("cyborgy skills list", "description").concat()
}

#[test]
fn a_push_does_not_overwrite_a_newer_version() {
    let world = world_with_pdf_skill();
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
    assert_eq!(stored_description(&world), "Theirs");

    // A forced push brings the folder up to date, so the next push does not need `--force`.
    world.run_ok("cyborgy skills push pdf --force");
    world.write_skill("app/pdf", "Mine again");
    world.run_ok("cyborgy skills push pdf");
    assert_eq!(stored_description(&world), "Mine again");
}

#[test]
fn a_pull_does_not_overwrite_edits_or_unrelated_files() {
    let world = world_with_pdf_skill();

    // Even `--force` does not overwrite a folder that no pull has created.
    world.write("taken/pdf/precious.txt", "precious");
    world
        .run("cyborgy skills pull pdf --dir ../taken --force")
        .assert_failure(1, "has files that were not pulled");
    assert_eq!(world.read("taken/pdf/precious.txt"), "precious");

    // A second pull deletes a file that the skill no longer has, but keeps a `.git` folder.
    world.run_ok("cyborgy skills pull pdf");
    std::fs::remove_file(world.path("source/pdf/old.txt")).unwrap();
    world.run_ok("cyborgy skills update");
    let git_head = world.write("app/pdf/lib/.git/HEAD", "history");
    world.run_ok("cyborgy skills pull pdf");
    assert!(git_head.exists());
    assert!(!world.path("app/pdf/old.txt").exists());

    // Edits that were not pushed are discarded only with `--force`.
    world.write("app/pdf/draft.txt", "draft");
    world.run("cyborgy skills pull pdf").assert_failure(1, "has edits that were not pushed");
    world.run_ok("cyborgy skills pull pdf --force");
    assert!(!world.path("app/pdf/draft.txt").exists());
}

#[test]
fn an_update_replaces_pushed_edits_only_when_forced() {
    let world = world_with_pdf_skill();
    world.run_ok("cyborgy skills pull pdf");
    world.write_skill("app/pdf", "Edited");
    let push_result = world.run_json("cyborgy skills push pdf");
    let edited_version = push_result["version"].as_str().unwrap();

    // An update succeeds as long as the source has not changed.
    world.run_ok("cyborgy skills update");
    world.write_skill("source/pdf", "Upstream");
    world.run("cyborgy skills update").assert_failure(1, "has pushed edits");
    assert_eq!(stored_description(&world), "Edited");

    world.run_ok("cyborgy skills update pdf --force");
    assert_eq!(stored_description(&world), "Upstream");

    // The replaced version can still be pulled.
    world.run_ok(&format!("cyborgy skills pull pdf --dir ../back --at {edited_version}"));
    assert!(world.read("back/pdf/SKILL.md").contains("Edited"));
}

#[test]
fn a_new_folder_can_be_pushed_only_under_an_unused_name() {
    let world = world_with_pdf_skill();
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
fn installing_an_identical_copy_keeps_the_original_source() {
    let world = world_with_pdf_skill();
    world.run_ok("cyborgy skills pull pdf");
    world.run_ok("cyborgy skills install ./pdf");
    world.write_skill("app/pdf", "The copy");
    world.run_ok("cyborgy skills install pdf --global");

    world.write_skill("source/pdf", "Upstream");
    world.run_ok("cyborgy skills update");
    assert_eq!(stored_description(&world), "Upstream");
}
