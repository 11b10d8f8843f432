//! Measures the time and memory that `cybervisor` itself uses, and compares the time with that of
//! the Python cybervisor.

use std::path::Path;
use std::process::Stdio;

use rig::World;
use serde_json::json;

use crate::Target;
use crate::timing::{medians, time_to_exit_ms};

/// The amount of text that the agent prints while memory is measured.
const OUTPUT_BYTES: usize = 200_000_000;
const LINE_BYTES: usize = 1000;

/// Runs the pipeline benchmarks. The Python cybervisor is installed in `peer_venv`.
pub fn measure(peer_venv: &Path) -> [Target; 2] {
    let world = World::new();
    world.write("app/.git/HEAD", "ref: refs/heads/main\n");
    let median_ms = medians(|| {
        let mut pipeline_run = world.command(world.path("bin/cybervisor"));
        pipeline_run.args(["Add rate limiting", "--agent", "mock"]).stderr(Stdio::null());
        let mut peer_version = world.command(peer_venv.join("bin/cybervisor"));
        peer_version.arg("--version");
        vec![time_to_exit_ms(pipeline_run), time_to_exit_ms(peer_version)]
    });
    let run_ms = median_ms[0];
    let peer_ms = median_ms[1];
    let peak_mib = peak_memory_with_large_output_mib();
    [
        Target {
            description: "`cybervisor`, five stages on `mock`".to_owned(),
            result: format!("{run_ms:.1} ms"),
            compared_with: format!(
                "`cybervisor --version`: {peer_ms:.0} ms ({:.1}×)",
                peer_ms / run_ms
            ),
            target: "1/5 of the peer",
            is_met: run_ms * 5.0 <= peer_ms,
        },
        Target {
            description: "`cybervisor` peak RSS, 200 MB of agent output".to_owned(),
            result: format!("{peak_mib:.1} MiB"),
            compared_with: "-".to_owned(),
            target: "30 MiB",
            is_met: peak_mib < 30.0,
        },
    ]
}

/// Returns the peak resident memory of a `cybervisor` run whose agent prints [`OUTPUT_BYTES`].
fn peak_memory_with_large_output_mib() -> f64 {
    let mut world = World::new();
    world.append_to_path("/usr/bin:/bin");
    world.enable_sandbox();

    let line = "x".repeat(LINE_BYTES - 1) + "\n";
    let message = json!({
        "type": "assistant",
        "message": {"content": [{"type": "text", "text": line}]},
    });
    let result = json!({"type": "result", "subtype": "success", "is_error": false});
    let line_count = OUTPUT_BYTES / LINE_BYTES;
    let agent_script = format!(
        "yes '{message}' | head -n {line_count}; \
         echo 'status: ok' >.cybervisor/contracts/artifacts/A.yaml; \
         echo '{result}'"
    );
    world.install_script("claude", &agent_script);

    // The last stage reads the peak from the kernel. The parent of its shell is a guard process,
    // and the parent of that guard is `cybervisor`.
    let save_peak = "grep VmHWM /proc/$(cut -d' ' -f4 /proc/$PPID/stat)/status >peak";
    let stages = json!([
        {"name": "A", "contract": {"routes": {"ok": {"next_stage": "B"}}}},
        {"name": "B", "command": save_peak},
    ]);
    world.write("app/cybervisor.yaml", json!({"stages": stages}).to_string());

    let stderr_path = world.path("shown");
    let stderr = std::fs::File::create(&stderr_path).unwrap();
    let status = world.command_line("cybervisor 'do it'").stderr(stderr).status().unwrap();
    assert!(status.success());
    assert!(stderr_path.metadata().unwrap().len() > OUTPUT_BYTES as u64);

    // The line has the form `VmHWM: 1234 kB`.
    let peak_line = world.read("app/peak");
    let peak_kib: f64 = peak_line.split_whitespace().nth(1).unwrap().parse().unwrap();
    peak_kib / 1024.0
}
