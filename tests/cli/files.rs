//! Files for the user, and the sessions that cybervisor records.

use rig::{RunExt, World};
use serde_json::json;

#[test]
fn a_file_from_a_plain_launch_is_listed_and_fetched_whole() {
    let mut world = World::new();
    let bytes = Vec::from_iter((0..25u32 << 20).map(|n| (n % 251) as u8));
    world.write("app/out/a b.bin", &bytes);
    let mut mcp = world.connect_mcp();
    let id = mcp.call("send_file_to_user", json!({"path": "out/a b.bin"}))["id"]
        .as_str()
        .unwrap()
        .to_owned();
    let hidden = mcp.call("show_file", json!({"path": world.write("tmp/.profile", "x")}));
    assert_eq!(
        world.json_column(
            &format!("cyborgy files list --session {}", hidden["session"].as_str().unwrap()),
            "name"
        ),
        [".profile", "a b.bin"]
    );

    world.enter_dir("elsewhere");
    world.run_ok(&format!("cyborgy files get {id}"));
    assert!(std::fs::read(world.path("elsewhere/a b.bin")).unwrap() == bytes);
    world.write("elsewhere/a b.bin", "mine");
    world.run(&format!("cyborgy files get {id}")).assert_failure(1, "exists");
    let get_hidden = format!("cyborgy files get {}", hidden["id"].as_str().unwrap());
    world.run(&get_hidden).assert_failure(1, "would be hidden");
    assert_eq!(
        [world.run_ok(&format!("{get_hidden} --output -")), world.read("elsewhere/a b.bin")],
        ["x", "mine"]
    );

    mcp.close();
    world.run_ok(&format!("cyborgy sessions remove {}", hidden["session"].as_str().unwrap()));
    world.run(&format!("cyborgy files get {id}")).assert_failure(1, "you have no such file");
}

#[test]
fn only_a_small_regular_file_in_the_tree_or_the_temporary_folder_is_sent() {
    let mut world = World::new();
    world.symlink("app/link", world.write("home/.ssh/key", "secret"));
    std::fs::File::create(world.path("app/large")).unwrap().set_len((25 << 20) + 1).unwrap();
    world.command("/usr/bin/mkfifo").arg("pipe").run().assert_success();
    let mut mcp = world.connect_mcp();
    for (path, cause) in [
        ("large", "limited to 25 MiB\",\"hint\":\"reduce or convert it"),
        ("link", "outside the work tree"),
        ("../home/.ssh/key", "outside the work tree"),
        ("/dev/zero", "outside the work tree"),
        ("pipe", "not a regular file"),
        (".", "not a regular file"),
        ("missing", "No such file"),
    ] {
        let refusal = mcp.try_call("send_file_to_user", json!({"path": path})).unwrap_err();
        assert!(refusal.contains(cause), "{path}: {refusal}");
    }
    world.enter_dir("home");
    assert!(
        world
            .connect_mcp()
            .try_call("show_file", json!({"path": ".ssh/key"}))
            .unwrap_err()
            .contains("or private")
    );
    assert_eq!(world.run_json("cyborgy sessions list"), json!([]));
}

#[test]
fn a_pipeline_run_is_recorded_and_passes_also_when_it_cannot_be() {
    let mut world = World::with_local_store();
    world.set_env("MY_TOKEN", "hunter2hunter2");
    let stages = r#"stages: [{name: Build, command: "test -e tried || { : >tried; exit 1; }; echo $MY_TOKEN"}, {name: Ship, command: "true"}]"#;
    world.write("app/cybervisor.yaml", stages);
    world.run_ok("cybervisor 'Use hunter2hunter2'");
    let run = world.run_json("cyborgy sessions list")[0].take();
    assert_eq!(
        [&run["kind"], &run["title"], &run["outcome"]["status"]],
        ["pipeline", "Use [hidden:MY_TOKEN]", "completed"]
    );
    assert_eq!(
        (&run["route"]["stages"][0]["attempts"], &run["route"]["moves"]),
        (&json!(2), &json!([{"from": 0, "to": 1, "times": 1}]))
    );
    assert_eq!(
        world.event_values(run["id"].as_str().unwrap(), "text", "/text").concat(),
        "[hidden:MY_TOKEN]\n"
    );

    let ran = crate::dump::with_store(&world, async |db| {
        sqlx::query("BEGIN IMMEDIATE").execute(db).await.unwrap();
        world.run("cybervisor run locked")
    });
    assert!(ran.assert_success().stderr.contains("the store did not answer in time"));

    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    world.set_env("CYBORGY_TOKEN", "cyb_x");
    for address in [format!("http://{}", silent.local_addr().unwrap()), "no address".to_owned()] {
        world.set_env("CYBORGY_API_URL", address);
        assert!(
            world
                .run("cybervisor run again")
                .assert_success()
                .stderr
                .contains("recorded as a session")
        );
    }
}
