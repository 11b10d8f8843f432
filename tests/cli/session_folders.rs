//! The folder in which a session works when the user names none.

use rig::{Server, World};

use crate::workspace_changes::make_repository;

const START: &str = "cyborgy sessions start --agent claude --wait WHERE";

#[test]
fn on_this_machine_a_session_works_in_the_current_folder() {
    let mut world = World::new().with_scripted_claude();
    world.enter_dir("home/src/b");
    let _worker = world.start_worker("--root ..");
    assert_eq!(world.run_ok(START), world.cwd.to_str().unwrap());
}

#[test]
fn a_remote_workers_root_is_used_only_for_its_own_repository() {
    let server = Server::start();
    let host = server.new_client("host --full").with_scripted_claude();
    make_repository(&host, "app", Some("git@example.com:acme/a.git"));
    let _worker = host.start_worker("");
    let laptop = server.new_client("laptop --full");
    let root = host.cwd.to_str().unwrap();
    assert_eq!(laptop.run_ok(START), root);

    make_repository(&laptop, "app", Some("https://example.com/acme/a"));
    assert_eq!(laptop.run_ok(START), root);

    make_repository(&laptop, "app", Some("https://example.com/acme/b"));
    laptop.run(START).assert_failure(2, "--dir");
    assert_eq!(laptop.run_ok(&format!("{START} --dir .")), root);
}
