//! Tests of the files that agents send to the user, and of the sessions that `cybervisor` records.

use std::fs::{self, File};
use std::net::TcpListener;

use rig::{RunExt, World};
use serde_json::json;

use crate::dump::with_store;

/// The size of the largest file that an agent may send.
const MAX_FILE_BYTES: u64 = 25 * 1024 * 1024;

#[test]
fn a_file_sent_outside_a_worker_session_is_listed_and_downloaded_intact() {
    let mut world = World::new();
    let content: Vec<_> = (0..MAX_FILE_BYTES).map(|offset| (offset % 251) as u8).collect();
    world.write("app/out/a b.bin", &content);
    let mut mcp = world.connect_mcp();
    let large_file = mcp.call("send_file_to_user", json!({"path": "out/a b.bin"}));
    let dotfile_path = world.write("tmp/.profile", "x");
    let dotfile = mcp.call("show_file", json!({"path": dotfile_path}));
    let session_id = dotfile["session"].as_str().unwrap();
    let names = world.json_column(&format!("cyborgy files list --session {session_id}"), "name");
    assert_eq!(names, [".profile", "a b.bin"]);

    world.enter_dir("elsewhere");
    let get_large_file = format!("cyborgy files get {}", large_file["id"].as_str().unwrap());
    world.run_ok(&get_large_file);
    let downloaded = fs::read(world.path("elsewhere/a b.bin")).unwrap();
    // On a failure, `assert_eq!` would print both copies of the file.
    assert!(downloaded == content);

    // A download neither overwrites a file nor creates a hidden one.
    world.write("elsewhere/a b.bin", "mine");
    world.run(&get_large_file).assert_failure(1, "exists");
    let get_dotfile = format!("cyborgy files get {}", dotfile["id"].as_str().unwrap());
    world.run(&get_dotfile).assert_failure(1, "would be hidden");
    assert_eq!(world.run_ok(&format!("{get_dotfile} --output -")), "x");
    assert_eq!(world.read("elsewhere/a b.bin"), "mine");

    // Removing the session removes its files.
    mcp.close();
    world.run_ok(&format!("cyborgy sessions remove {session_id}"));
    world.run(&get_large_file).assert_failure(1, "you have no such file");
}

#[test]
fn only_a_small_regular_file_in_the_tree_or_the_temporary_folder_is_sent() {
    let mut world = World::new();
    let private_key = world.write("home/.ssh/key", "secret");
    world.symlink("app/link", private_key);
    File::create(world.path("app/large")).unwrap().set_len(MAX_FILE_BYTES + 1).unwrap();
    world.command("/usr/bin/mkfifo").arg("pipe").run().assert_success();
    let mut mcp = world.connect_mcp();
    for (path, expected_error) in [
        ("large", "limited to 25 MiB\",\"hint\":\"reduce or convert it"),
        ("link", "outside the work tree"),
        ("../home/.ssh/key", "outside the work tree"),
        ("/dev/zero", "outside the work tree"),
        ("pipe", "not a regular file"),
        (".", "not a regular file"),
        ("missing", "No such file"),
    ] {
        let error = mcp.try_call("send_file_to_user", json!({"path": path})).unwrap_err();
        assert!(error.contains(expected_error), "{path}: {error}");
    }

    // The key is refused even if the agent's working folder is the home folder.
    world.enter_dir("home");
    let error = world.connect_mcp().try_call("show_file", json!({"path": ".ssh/key"})).unwrap_err();
    assert!(error.contains("or private"));
    assert_eq!(world.run_json("cyborgy sessions list"), json!([]));
}

#[test]
fn a_pipeline_run_is_recorded_as_a_session_and_still_passes_if_recording_fails() {
    let mut world = World::with_local_store();
    world.set_env("MY_TOKEN", "hunter2hunter2");
    // The first stage fails on its first attempt, and prints the secret on its second.
    let pipeline = concat!(
        "stages: [",
        r#"{name: Build, command: "test -e tried || { : >tried; exit 1; }; echo $MY_TOKEN"}, "#,
        r#"{name: Ship, command: "true"}"#,
        "]",
    );
    world.write("app/cybervisor.yaml", pipeline);
    world.run_ok("cybervisor 'Use hunter2hunter2'");
    let session = world.run_json("cyborgy sessions list")[0].take();
    assert_eq!(session["kind"], "pipeline");
    assert_eq!(session["title"], "Use [hidden:MY_TOKEN]");
    assert_eq!(session["outcome"]["status"], "completed");
    assert_eq!(session["route"]["stages"][0]["attempts"], 2);
    assert_eq!(session["route"]["moves"], json!([{"from": 0, "to": 1, "times": 1}]));
    let texts = world.event_values(session["id"].as_str().unwrap(), "text", "/text");
    assert_eq!(texts.concat(), "[hidden:MY_TOKEN]\n");

    // The run passes while another connection holds the store's write lock.
    let output = with_store(&world, async |db| {
        sqlx::query("BEGIN IMMEDIATE").execute(db).await.unwrap();
        world.run("cybervisor run locked")
    });
    assert!(output.assert_success().stderr.contains("the store did not answer in time"));

    // It also passes if the server never responds, or if the server's URL is invalid.
    let unresponsive_server = TcpListener::bind("127.0.0.1:0").unwrap();
    let unresponsive_url = format!("http://{}", unresponsive_server.local_addr().unwrap());
    world.set_env("CYBORGY_TOKEN", "cyb_x");
    for url in [unresponsive_url.as_str(), "no address"] {
        world.set_env("CYBORGY_API_URL", url);
        let output = world.run("cybervisor run again").assert_success();
        assert!(output.stderr.contains("recorded as a session"));
    }
}
