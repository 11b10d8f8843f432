//! Tests which folder a session works in when the user does not name one.

use rig::{Server, World};

use crate::workspace_changes::make_repository;

/// A command that starts a session whose agent replies with its working directory.
const PRINT_WORKING_DIR: &str = "cyborgy sessions start --agent claude --wait WHERE";

#[test]
fn a_session_on_a_local_worker_works_in_the_current_folder() {
    let mut world = World::new().with_scripted_claude();
    world.enter_dir("home/src/b");
    let _worker = world.start_worker("--root ..");
    assert_eq!(world.run_ok(PRINT_WORKING_DIR), world.cwd.to_str().unwrap());
}

#[test]
fn a_remote_workers_root_is_used_only_for_its_own_repository() {
    let server = Server::start();
    let worker_host = server.new_client("host --full").with_scripted_claude();
    make_repository(&worker_host, "app", Some("git@example.com:acme/a.git"));
    let _worker = worker_host.start_worker("");
    let worker_root = worker_host.cwd.to_str().unwrap();

    // The worker's root is the default when the user is not in a repository.
    let laptop = server.new_client("laptop --full");
    assert_eq!(laptop.run_ok(PRINT_WORKING_DIR), worker_root);

    // It is also the default when the user is in a clone of the same repository.
    make_repository(&laptop, "app", Some("https://example.com/acme/a"));
    assert_eq!(laptop.run_ok(PRINT_WORKING_DIR), worker_root);

    // In a different repository, the user has to name the folder.
    make_repository(&laptop, "app", Some("https://example.com/acme/b"));
    laptop.run(PRINT_WORKING_DIR).assert_failure(2, "--dir");
    assert_eq!(laptop.run_ok(&format!("{PRINT_WORKING_DIR} --dir .")), worker_root);
}
