//! Measures what the sandbox adds to a launch, and compares that with Anthropic's sandbox-runtime.

use std::path::Path;

use rig::World;
use serde_json::json;

use crate::Target;
use crate::timing::{medians, time_to_exit_ms};

const MAX_ADDED_MS: f64 = 5.0;
/// The number of entries in the home folder, each of which needs a rule of its own.
const HOME_ENTRIES: usize = 100;
const CREDENTIAL_FILES: [&str; 5] =
    [".ssh/id_ed25519", ".aws/credentials", ".config/gh/hosts.yml", ".netrc", ".codex/auth.json"];

/// Runs the sandbox benchmark. sandbox-runtime is installed in `peer_dir`.
pub fn measure(peer_dir: &Path) -> Vec<Target> {
    let world = lived_in_world();
    let peer = peer_dir.join("node_modules/.bin/srt");
    // The peer leaves files in its temporary folder, whose path has to be short and plain.
    let peer_temp_dir = tempfile::tempdir().unwrap();
    let median_ms = medians(|| {
        let mut sandboxed_by_peer = world.command(&peer);
        sandboxed_by_peer.arg("true").env("TMPDIR", peer_temp_dir.path());
        let commands = [
            world.command_line("cybo --approve all --no-session go"),
            world.command_line("cybo --approve all --no-session --no-sandbox go"),
            sandboxed_by_peer,
            world.command_line("true"),
        ];
        commands.map(time_to_exit_ms).into()
    });
    let added_ms = median_ms[0] - median_ms[1];
    let peer_added_ms = median_ms[2] - median_ms[3];
    vec![Target {
        description: "What the sandbox adds to a launch".to_owned(),
        result: format!("{added_ms:.1} ms, to {:.1} ms", median_ms[1]),
        compared_with: format!(
            "sandbox-runtime: {peer_added_ms:.0} ms ({:.0}×)",
            peer_added_ms / added_ms
        ),
        target: "5 ms",
        is_met: added_ms < MAX_ADDED_MS,
    }]
}

/// Returns a repository with a cybo whose agent replies at once, under a home that is in use.
fn lived_in_world() -> World {
    let mut world = World::with_local_store();
    world.append_to_path(std::env::var_os("CYBORGY_TEST_PATH").unwrap());
    world.install_sandboxed_agent("say Done.");
    for number in 0..HOME_ENTRIES {
        world.write(&format!("home/folder{number}/file"), "");
    }
    for file in CREDENTIAL_FILES {
        world.write(&format!("home/{file}"), "dummy");
    }
    world.write("home/.claude/settings.json", "{}");
    let peer_settings = json!({
        "network": {"allowedDomains": [], "deniedDomains": []},
        "filesystem": {"denyRead": ["~/.ssh"], "allowWrite": ["."], "denyWrite": []},
    });
    world.write("home/.srt-settings.json", peer_settings.to_string());
    world.run_ok("git init --quiet");
    world.run_ok("cybo init --name Atlas --engine claude");
    world
}
