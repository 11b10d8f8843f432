//! What becomes of a project's notes when its folder or its origin changes.

use rig::{Server, World};
use serde_json::json;

const ORIGIN: &str = "https://example.com/acme/app";

/// Writes the files by which a folder is a Git repository.
pub fn make_repository(world: &World, folder: &str, origin: Option<&str>) {
    world.write(&format!("{folder}/.git/HEAD"), "ref: refs/heads/main\n");
    let config = origin.map(|url| format!("[remote \"origin\"]\nurl = {url}\n"));
    world.write(&format!("{folder}/.git/config"), config.unwrap_or_default());
}

fn notes(world: &World) -> Vec<String> {
    world.json_column("cyborgy memory list", "text")
}

fn id(world: &World) -> String {
    world.run_json("cyborgy workspace show")["id"].as_str().unwrap().to_owned()
}

#[test]
fn a_changed_origin_or_a_move_is_noticed_and_can_be_merged() {
    for origin in [Some(ORIGIN), None] {
        let mut world = World::new();
        world.install_stand_in("claude");
        make_repository(&world, "app", origin);
        for line in ["memory add THE_NOTE", "roles create reviewer", "roles assign reviewer"] {
            world.run_ok(&format!("cyborgy {line}"));
        }
        let old = id(&world);
        if origin.is_some() {
            make_repository(&world, "app", Some("https://example.com/acme/renamed"));
        } else {
            std::fs::rename(world.path("app"), world.path("moved")).unwrap();
            world.enter_dir("moved");
        }
        let commands = ["cyborgy workspace show", "cyborgy memory list", "cyborgy claude"];
        for line in commands {
            let ran = world.run(line).assert_success();
            assert!(
                ran.stderr.contains("1 note, the role reviewer")
                    && ran.stderr.contains("workspace merge"),
                "{ran}"
            );
        }
        let listed =
            json!([{"id": old, "notes": 1, "skills": 0, "role": "reviewer", "is_shared": false}]);
        assert_eq!(world.run_json("cyborgy workspace list"), listed);

        world.run("cyborgy workspace merge nowhere").assert_failure(1, "workspace list");
        world.run_ok(&format!("cyborgy workspace merge '{old}'"));
        assert_eq!(notes(&world), ["THE_NOTE"]);
        assert_eq!(world.run_json("cyborgy workspace show")["role"]["name"], "reviewer");
        assert!(commands.iter().all(|line| world.run(line).stderr.is_empty()));
    }
}

#[test]
fn private_notes_never_move_into_a_shared_workspace_unasked() {
    for is_same_folder in [false, true] {
        let server = Server::start();
        let mut ana = World::with_local_store();
        server.add_member("ana", &ana);
        let teammate = server.new_client("teammate");
        make_repository(&teammate, "app", Some(ORIGIN));
        make_repository(&ana, "app", Some(ORIGIN));
        ana.run_ok("cyborgy workspace share");

        ana.enter_dir("scratch");
        ana.run_ok("cyborgy memory add PRIVATE");
        let old = id(&ana);
        if !is_same_folder {
            std::fs::remove_dir(ana.path("scratch")).unwrap();
        }
        make_repository(&ana, "scratch", Some(ORIGIN));
        let ran = ana.run("cyborgy workspace show").assert_success();
        assert!(notes(&teammate).is_empty() && ran.stderr.contains("workspace merge"), "{ran}");

        let merge = format!("cyborgy workspace merge '{old}'");
        ana.run(&merge).assert_failure(1, "--publish");
        ana.run_ok(&format!("{merge} --publish"));
        assert_eq!(notes(&teammate), ["PRIVATE"]);
    }
}

#[test]
fn a_clone_does_not_take_the_role_of_a_folder_that_was_at_its_path() {
    let world = World::new();
    world.run_ok("cyborgy roles create reviewer --instructions Review");
    world.run_ok("cyborgy roles assign reviewer");
    std::fs::rename(world.path("app"), world.path("old")).unwrap();
    make_repository(&world, "app", Some(ORIGIN));
    assert!(world.run_json("cyborgy workspace show")["role"].is_null());
}

#[test]
fn a_clone_does_not_take_the_notes_of_a_folder_that_was_at_its_path() {
    for is_used_before_its_origin in [false, true] {
        let world = World::new();
        world.run_ok("cyborgy memory add ANOTHER_PROJECTS");
        std::fs::rename(world.path("app"), world.path("old")).unwrap();
        // A file system's clock moves in steps of up to 10 ms.
        std::thread::sleep(std::time::Duration::from_millis(20));
        make_repository(&world, "app", None);
        if is_used_before_its_origin {
            world.run_ok("cyborgy workspace show");
        }
        make_repository(&world, "app", Some(ORIGIN));
        assert!(notes(&world).is_empty());
    }
}
