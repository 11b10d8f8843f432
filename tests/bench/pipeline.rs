//! cybervisor's own cost, beside the Python cybervisor.

use std::path::Path;
use std::process::Stdio;

use rig::World;
use serde_json::json;

use crate::Target;
use crate::timing::{medians, time_to_exit};

const OUTPUT_BYTES: usize = 200_000_000;
const LINE_BYTES: usize = 1000;

pub fn measure(peer_venv: &Path) -> [Target; 2] {
    let world = World::new();
    world.write("app/.git/HEAD", "ref: refs/heads/main\n");
    let medians = medians(|| {
        let (mut ours, mut peer) = (
            world.command(world.path("bin/cybervisor")),
            world.command(peer_venv.join("bin/cybervisor")),
        );
        ours.args(["Add rate limiting", "--agent", "mock"]).stderr(Stdio::null());
        peer.arg("--version");
        vec![time_to_exit(ours), time_to_exit(peer)]
    });
    let (run, version, peak) = (medians[0], medians[1], peak_under_output());
    [
        Target {
            measure: "`cybervisor`, five stages on `mock`".to_owned(),
            ours: format!("{run:.1} ms"),
            peer: format!("`cybervisor --version`: {version:.0} ms ({:.1}×)", version / run),
            target: "1/5 of the peer",
            is_met: run * 5.0 <= version,
        },
        Target {
            measure: "`cybervisor` peak RSS, 200 MB of agent output".to_owned(),
            ours: format!("{peak:.1} MiB"),
            peer: "-".to_owned(),
            target: "30 MiB",
            is_met: peak < 30.0,
        },
    ]
}

/// In MiB. A last stage reads it from the kernel, as the parent of its guard is cybervisor.
fn peak_under_output() -> f64 {
    let mut world = World::new();
    world.append_to_path("/usr/bin:/bin");
    let message = json!({
        "type": "assistant",
        "message": {"content": [{"type": "text", "text": "x".repeat(LINE_BYTES - 1) + "\n"}]},
    });
    let result = json!({"type": "result", "subtype": "success", "is_error": false});
    let lines = OUTPUT_BYTES / LINE_BYTES;
    world.script(
        "claude",
        &format!(
            "yes '{message}' | head -n {lines}; echo 'status: ok' >.cybervisor/contracts/artifacts/A.yaml; echo '{result}'"
        ),
    );
    let read_peak = "grep VmHWM /proc/$(cut -d' ' -f4 /proc/$PPID/stat)/status >peak";
    let stages = json!([
        {"name": "A", "contract": {"routes": {"ok": {"next_stage": "B"}}}},
        {"name": "B", "command": read_peak},
    ]);
    world.write("app/cybervisor.yaml", json!({"stages": stages}).to_string());

    let shown = std::fs::File::create(world.path("shown")).unwrap();
    assert!(world.line("cybervisor 'do it'").stderr(shown).status().unwrap().success());
    assert!(world.path("shown").metadata().unwrap().len() > OUTPUT_BYTES as u64);
    world.read("app/peak").split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
}
