//! Installs and updates skills from real Git repositories, as people publish and address them.

use rig::World;

use crate::{commit_all, git_world};

/// Commits all that is in the world's folder `dir`, and returns that repository's URL.
pub fn publish(world: &mut World, dir: &str) -> String {
    world.enter_dir(dir);
    commit_all(world);
    world.enter_dir("app");
    format!("file://{}", world.path(dir).display())
}

fn description_of(world: &World, skill: &str) -> String {
    world.run_json(&format!("cyborgy skills show {skill}"))["description"]
        .as_str()
        .unwrap()
        .to_owned()
}

#[test]
fn a_skill_that_has_moved_in_its_repository_is_followed_by_its_name() {
    let mut world = git_world();
    world.write_skill("library/pdf", "First");
    let url = publish(&mut world, "library");
    world.run_ok(&format!("cyborgy skills install '{url}'"));

    for (old, new, command) in [
        ("pdf", "docs/pdf", "cyborgy skills update".to_owned()),
        ("docs", "office/pdf", format!("cyborgy skills install '{url}'")),
    ] {
        std::fs::remove_dir_all(world.path("library").join(old)).unwrap();
        world.write_skill(&format!("library/{new}"), new);
        publish(&mut world, "library");
        world.run_ok(&command);
        assert_eq!(description_of(&world, "pdf"), new);
    }
}

#[test]
fn a_short_commit_a_bare_repository_and_a_branch_with_a_slash_all_work() {
    let mut world = git_world();
    world.write_skill("library/pdf", "First");
    let url = publish(&mut world, "library");
    let commit = world.run_ok("git -C ../library rev-parse --short HEAD");
    world.run_ok("git -C ../library checkout --quiet -b feature/new");
    world.write_skill("library/pdf", "Second");
    publish(&mut world, "library");
    world.run_ok("git clone --quiet --bare ../library ../bare.git");
    world.run_ok(&format!("git config --global 'url.{url}.insteadOf' https://example.com/a/b"));

    for (source, expected) in [
        (format!("{url}#{commit}"), "First"),
        ("../bare.git".to_owned(), "Second"),
        ("../library#main".to_owned(), "First"),
        ("https://example.com/a/b/-/tree/feature/new/pdf".to_owned(), "Second"),
    ] {
        world.run_ok(&format!("cyborgy skills install --force '{source}'"));
        assert_eq!(description_of(&world, "pdf"), expected, "{source}");
        world.run_ok("cyborgy skills update");
    }
    world
        .run(&format!("cyborgy skills install '{url}#nowhere'"))
        .assert_failure(1, "no such branch");
}

#[test]
fn the_skills_in_a_submodule_come_along() {
    let mut world = git_world();
    world.write_skill("inner/pdf", "Inside");
    publish(&mut world, "inner");
    world.write("outer/README.md", "");
    publish(&mut world, "outer");
    world.run_ok("git config --global protocol.file.allow always");
    world.run_ok("git -C ../outer submodule --quiet add ../inner vendor");
    let url = publish(&mut world, "outer");

    world.run_ok(&format!("cyborgy skills install '{url}'"));
    assert_eq!(description_of(&world, "pdf"), "Inside");
}
