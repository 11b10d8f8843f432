//! Sets up the project in which pipeline runs are killed and undone.

use std::collections::BTreeMap;
use std::path::PathBuf;

use rig::World;
use serde_json::json;

/// Makes the world's folder a repository with uncommitted work, and with a pipeline that changes,
/// deletes and adds files.
pub fn create(world: &mut World) {
    world.append_to_path("/usr/bin:/bin");
    let stages = json!([
        {"name": "Edit", "command": "echo run >>src/committed; sleep 0.05; echo run >src/edited"},
        {"name": "Delete", "command": "rm src/untracked; sleep 0.05; rm src/committed"},
        {"name": "Add", "command": "echo run >src/added"},
    ]);
    world.write("app/cybervisor.yaml", json!({"stages": stages}).to_string());
    world.write("app/src/committed", "committed\n");
    world.write("app/src/edited", "committed\n");
    world.run_ok("git init --quiet");
    world.run_ok("git add .");
    world.run_ok("git -c user.name=test -c user.email=test@example.com commit --quiet -m start");
    world.write("app/src/edited", "the user's edit\n");
    world.write("app/src/untracked", "the user's file\n");
}

/// Returns the files that the pipeline changes.
pub fn files(world: &World) -> BTreeMap<PathBuf, Vec<u8>> {
    rig::snapshot_tree(&world.path("app/src"))
}
