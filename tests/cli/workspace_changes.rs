//! Tests what happens to a project's notes and role when its folder moves or its origin changes.

use std::time::Duration;
use std::{fs, thread};

use rig::{Server, World};
use serde_json::json;

const ORIGIN_URL: &str = "https://example.com/acme/app";

/// Writes the files that make `folder` a Git repository, with `origin` as its remote if given.
pub fn make_repository(world: &World, folder: &str, origin: Option<&str>) {
    world.write(&format!("{folder}/.git/HEAD"), "ref: refs/heads/main\n");
    let config = match origin {
        Some(url) => format!("[remote \"origin\"]\nurl = {url}\n"),
        None => String::new(),
    };
    world.write(&format!("{folder}/.git/config"), config);
}

fn note_texts(world: &World) -> Vec<String> {
    world.json_column("cyborgy memory list", "text")
}

fn workspace_id(world: &World) -> String {
    world.run_json("cyborgy workspace show")["id"].as_str().unwrap().to_owned()
}

#[test]
fn a_changed_origin_or_a_moved_folder_is_reported_and_can_be_merged() {
    for origin in [Some(ORIGIN_URL), None] {
        let mut world = World::new();
        world.install_stand_in("claude");
        make_repository(&world, "app", origin);
        world.run_ok("cyborgy memory add THE_NOTE");
        world.run_ok("cyborgy roles create reviewer");
        world.run_ok("cyborgy roles assign reviewer");
        let old_id = workspace_id(&world);

        // Change what the workspace's id is derived from: the origin if any, or else the path.
        if origin.is_some() {
            make_repository(&world, "app", Some("https://example.com/acme/renamed"));
        } else {
            fs::rename(world.path("app"), world.path("moved")).unwrap();
            world.enter_dir("moved");
        }

        let commands_that_warn =
            ["cyborgy workspace show", "cyborgy memory list", "cyborgy claude"];
        for line in commands_that_warn {
            let output = world.run(line).assert_success();
            assert!(output.stderr.contains("1 note, the role reviewer"), "{output}");
            assert!(output.stderr.contains("workspace merge"), "{output}");
        }
        let expected_workspaces = json!([
            {"id": old_id, "notes": 1, "skills": 0, "mcp_servers": 0, "role": "reviewer", "is_shared": false},
        ]);
        assert_eq!(world.run_json("cyborgy workspace list"), expected_workspaces);

        world.run("cyborgy workspace merge nowhere").assert_failure(1, "workspace list");
        world.run_ok(&format!("cyborgy workspace merge '{old_id}'"));
        assert_eq!(note_texts(&world), ["THE_NOTE"]);
        assert_eq!(world.run_json("cyborgy workspace show")["role"]["name"], "reviewer");
        for line in commands_that_warn {
            assert!(world.run(line).stderr.is_empty());
        }
    }
}

#[test]
fn private_notes_never_move_into_a_shared_workspace_unasked() {
    for is_same_folder in [false, true] {
        let server = Server::start();
        let mut ana = World::with_local_store();
        server.add_member("ana", &ana);
        let teammate = server.new_client("teammate");
        make_repository(&teammate, "app", Some(ORIGIN_URL));
        make_repository(&ana, "app", Some(ORIGIN_URL));
        ana.run_ok("cyborgy workspace share");

        ana.enter_dir("scratch");
        ana.run_ok("cyborgy memory add PRIVATE");
        let private_id = workspace_id(&ana);

        // The folder, or a new one at the same path, becomes a clone of the shared repository.
        if !is_same_folder {
            fs::remove_dir(ana.path("scratch")).unwrap();
        }
        make_repository(&ana, "scratch", Some(ORIGIN_URL));
        let output = ana.run("cyborgy workspace show").assert_success();
        assert!(note_texts(&teammate).is_empty(), "{output}");
        assert!(output.stderr.contains("workspace merge"), "{output}");

        let merge = format!("cyborgy workspace merge '{private_id}'");
        ana.run(&merge).assert_failure(1, "--publish");
        ana.run_ok(&format!("{merge} --publish"));
        assert_eq!(note_texts(&teammate), ["PRIVATE"]);
    }
}

#[test]
fn a_clone_does_not_inherit_the_role_of_an_earlier_folder_at_its_path() {
    let world = World::new();
    world.run_ok("cyborgy roles create reviewer --instructions Review");
    world.run_ok("cyborgy roles assign reviewer");

    fs::rename(world.path("app"), world.path("old")).unwrap();
    make_repository(&world, "app", Some(ORIGIN_URL));
    assert!(world.run_json("cyborgy workspace show")["role"].is_null());
}

#[test]
fn a_clone_does_not_inherit_the_notes_of_an_earlier_folder_at_its_path() {
    for is_used_before_origin_is_set in [false, true] {
        let world = World::new();
        world.run_ok("cyborgy memory add ANOTHER_PROJECTS");
        fs::rename(world.path("app"), world.path("old")).unwrap();

        // A file system's clock advances in steps of up to 10 ms. Wait, so that the new folder
        // gets a later timestamp than anything above.
        thread::sleep(Duration::from_millis(20));
        make_repository(&world, "app", None);
        if is_used_before_origin_is_set {
            world.run_ok("cyborgy workspace show");
        }
        make_repository(&world, "app", Some(ORIGIN_URL));
        assert!(note_texts(&world).is_empty());
    }
}
