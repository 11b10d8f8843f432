//! Measures start-up time and memory, and compares them with the peer: the Python `cyborgy`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use rig::{McpClient, World};
use serde_json::json;

use crate::Target;
use crate::timing::{medians, peak_memory_mib, time_to_exit_ms};

/// The agents whose wrappers are timed. The first is the baseline for the wrappers that are not
/// compared with the peer.
const AGENTS: [&str; 9] =
    ["claude", "codex", "gemini", "opencode", "copilot", "cursor-agent", "devin", "grok", "pi"];

/// The number of skills in a store of typical size.
const BASE_SKILLS: usize = 100;
/// The number of notes in a store of typical size.
const BASE_NOTES: usize = 10_000;

/// The factor by which the Claude and Codex wrappers have to beat the peer's `cyborgy --help`.
const MIN_SPEEDUP_OVER_PEER: f64 = 25.0;
/// The factor by which any other wrapper may be slower than the Claude wrapper.
const MAX_SLOWDOWN_OVER_CLAUDE: f64 = 2.0;
const MAX_MCP_MEMORY_MIB: f64 = 10.0;
const MAX_BINARY_SIZE_MB: f64 = 24.0;

/// Measures each wrapper, the MCP server and the binary's size. `peer_venv` is the Python virtual
/// environment in which the peer is installed.
pub fn measure(peer_venv: &Path) -> Vec<Target> {
    let world = with_no_op_agents(World::new());
    seed_data(&world, 1);
    add_project_file_and_history(&world);
    let peer_world = World::new();
    let peer_worker = find_native_worker(peer_venv);

    let results = medians(|| {
        let mut peer_help = peer_world.command(peer_venv.join("bin/cyborgy"));
        peer_help.arg("--help");
        let mut samples = vec![time_to_exit_ms(peer_help)];

        let mut peer_mcp_server = peer_world.command(&peer_worker);
        peer_mcp_server.arg("mcp-serve");
        samples.extend(measure_mcp_startup(peer_mcp_server));
        samples.extend(measure_mcp_startup(world.command(world.path("bin/cyborgy-mcp"))));

        for agent in AGENTS {
            let mut wrapper = world.command(world.path("bin/cyborgy"));
            wrapper.arg(agent);
            samples.push(time_to_exit_ms(wrapper));
        }
        samples
    });
    // The medians are in the order in which a round takes its samples.
    let (&[peer_help_ms, peer_mcp_ms, peer_mcp_mib, mcp_ms, mcp_mib], wrapper_times) =
        results.split_first_chunk::<5>().unwrap();

    let claude_ms = wrapper_times[0];
    let mut targets = Vec::new();
    for (agent, &wrapper_ms) in AGENTS.into_iter().zip(wrapper_times) {
        targets.push(wrapper_target(agent, wrapper_ms, peer_help_ms, claude_ms));
    }
    targets.push(Target {
        description: "MCP spawn to `tools/list`".to_owned(),
        result: format!("{mcp_ms:.1} ms"),
        compared_with: format!("`cyborgy-worker mcp-serve`: {peer_mcp_ms:.1} ms"),
        target: "half of the peer",
        is_met: 2.0 * mcp_ms <= peer_mcp_ms,
    });
    targets.push(Target {
        description: "MCP peak RSS by then".to_owned(),
        result: format!("{mcp_mib:.1} MiB"),
        compared_with: format!("`cyborgy-worker mcp-serve`: {peer_mcp_mib:.1} MiB"),
        target: "10 MiB",
        is_met: mcp_mib <= MAX_MCP_MEMORY_MIB,
    });
    targets.push(binary_size_target());
    targets
}

/// Gives the project a trusted file with a skill, an MCP server and notes, and indexes a conversation.
fn add_project_file_and_history(world: &World) {
    world.write_skill("app/skills/release", "Cuts a release.");
    world.write("app/docs/decisions.md", "- Tests need Redis\n- Deploy on Mondays\n");
    let project_file = r#"
        notes = ["docs/decisions.md"]
        skills.release = "./skills/release"
        mcp.docs.url = "https://example.com/mcp""#;
    world.write("app/cyborgy.toml", project_file);
    world.run_ok("cyborgy trust --yes");
    world.save_claude_turn("one", "2026-03-01", "Fix the flaky test", "It is fixed.");
    world.run_ok("cyborgy history sync");
}

/// Builds the result for one wrapper. Claude's and Codex's are compared with the peer, and the
/// others with Claude's.
fn wrapper_target(agent: &str, wrapper_ms: f64, peer_help_ms: f64, claude_ms: f64) -> Target {
    let description = format!("`cyborgy {agent}`, no-op agent");
    let formatted_time = format!("{wrapper_ms:.1} ms");
    if matches!(agent, "claude" | "codex") {
        let speedup = peer_help_ms / wrapper_ms;
        return Target {
            description,
            result: formatted_time,
            compared_with: format!("`cyborgy --help`: {peer_help_ms:.0} ms ({speedup:.1}×)"),
            target: "1/25 of the peer",
            is_met: wrapper_ms * MIN_SPEEDUP_OVER_PEER <= peer_help_ms,
        };
    }
    Target {
        description,
        result: formatted_time,
        compared_with: format!("{:.2}× our Claude wrapper", wrapper_ms / claude_ms),
        target: "2×",
        is_met: wrapper_ms <= MAX_SLOWDOWN_OVER_CLAUDE * claude_ms,
    }
}

fn binary_size_target() -> Target {
    let size_mb = rig::binary().metadata().unwrap().len() as f64 / 1e6;
    Target {
        description: "The binary".to_owned(),
        result: format!("{size_mb:.1} MB"),
        compared_with: "-".to_owned(),
        target: "24 MB",
        is_met: size_mb <= MAX_BINARY_SIZE_MB,
    }
}

/// Installs every agent as a program that exits at once, and makes the project folder a Git
/// repository with an `origin` remote.
pub fn with_no_op_agents(world: World) -> World {
    world.write("app/.git/HEAD", "ref: refs/heads/main\n");
    world.write("app/.git/config", "[remote \"origin\"]\nurl = https://example.com/acme/app\n");
    for agent in AGENTS {
        world.symlink(&format!("bin/{agent}"), "/bin/true");
    }
    world
}

/// Assigns a role to the workspace, and adds `scale` times the typical number of skills and notes.
///
/// Returns a label and a time in milliseconds for installing the skills, and the same for importing
/// the notes.
pub fn seed_data(world: &World, scale: usize) -> [(&'static str, f64); 2] {
    for number in 0..scale * BASE_SKILLS {
        let description = format!(
            "Use this when the work concerns topic {number}: it has the steps, the checks and \
             the usual traps."
        );
        world.write_skill(&format!("skills/skill-{number}"), &description);
    }
    let notes_jsonl: String = (0..scale * BASE_NOTES).map(note_json_line).collect();
    world.write("notes.jsonl", notes_jsonl);
    world.run_ok(
        "cyborgy roles create engineer --instructions 'Keep changes small, and test them.'",
    );
    world.run_ok("cyborgy roles assign engineer");

    let install_ms = time_to_exit_ms(world.command_line("cyborgy skills install ../skills"));
    let import_ms = time_to_exit_ms(world.command_line("cyborgy memory import ../notes.jsonl"));
    [("`skills install`", install_ms), ("`memory import`", import_ms)]
}

/// Returns a line for `memory import`, with a different note for each `number`.
fn note_json_line(number: usize) -> String {
    let service = number % 97;
    let file = number % 211;
    let text = format!(
        "Service {service} reads setting_{number} from config/{file}.toml, and needs a restart \
         after it changes"
    );
    json!({"text": text}).to_string() + "\n"
}

/// Returns the path of the Go binary that the peer's wrappers give to agents as their MCP server.
/// The peer also has a Python script of the same name, which is skipped.
fn find_native_worker(venv: &Path) -> PathBuf {
    const ELF_MAGIC: &[u8] = b"\x7fELF";
    let lib_dir = venv.join("lib");
    let has_worker_name =
        |path: &Path| path.file_name().unwrap().to_string_lossy().starts_with("cyborgy-worker");
    let (relative_path, _) = rig::snapshot_tree(&lib_dir)
        .into_iter()
        .find(|(path, content)| has_worker_name(path) && content.starts_with(ELF_MAGIC))
        .expect("the peer has a native worker");
    lib_dir.join(relative_path)
}

/// Spawns an MCP server and lists its tools. Returns how many milliseconds that took, followed by
/// the server's peak resident memory up to that point, in MiB.
fn measure_mcp_startup(command: Command) -> [f64; 2] {
    let start = Instant::now();
    let mut mcp = McpClient::spawn(command);
    mcp.initialize("2025-06-18");
    let tool_list = mcp.request("tools/list", json!({}));
    let elapsed = start.elapsed();
    assert!(!tool_list["tools"].as_array().unwrap().is_empty());

    [elapsed.as_secs_f64() * 1000.0, peak_memory_mib(mcp.process.id())]
}
