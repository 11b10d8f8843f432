//! Start-up time and memory, beside the Python cyborgy.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use rig::{Mcp, World};
use serde_json::json;

use crate::Target;
use crate::timing::{medians, peak_mebibytes, time_to_exit};

/// The first is the measure for the rest.
const AGENTS: [&str; 9] =
    ["claude", "codex", "gemini", "opencode", "copilot", "cursor-agent", "devin", "grok", "pi"];
const SKILLS: usize = 100;
const NOTES: usize = 10_000;

pub fn measure(peer_venv: &Path) -> Vec<Target> {
    let world = with_no_op_agents(World::new());
    furnish(&world, 1);
    let peer_world = World::new();
    let peer_help = || {
        let mut command = peer_world.command(peer_venv.join("bin/cyborgy"));
        command.arg("--help");
        command
    };
    let native = native_worker(peer_venv);
    let peer_server = || {
        let mut command = peer_world.command(&native);
        command.arg("mcp-serve");
        command
    };

    let round = || {
        let mut samples = vec![time_to_exit(peer_help())];
        samples.extend(time_to_tools(peer_server()));
        samples.extend(time_to_tools(world.command(world.path("bin/cyborgy-mcp"))));
        samples.extend(AGENTS.map(|agent| {
            let mut command = world.command(world.path("bin/cyborgy"));
            command.arg(agent);
            time_to_exit(command)
        }));
        samples
    };
    let medians = medians(round);
    let median = |column: usize| medians[column];
    let [help, peer_tools, peer_rss, tools, rss] = [0, 1, 2, 3, 4].map(median);

    let claude = median(5);
    let wrapper = |(column, agent)| {
        let time = median(column);
        let (peer, target, is_met) = match agent {
            "claude" | "codex" => (
                format!("`cyborgy --help`: {help:.0} ms ({:.1}×)", help / time),
                "1/25 of the peer",
                time * 25.0 <= help,
            ),
            _ => (format!("{:.2}× our Claude wrapper", time / claude), "2×", time <= 2.0 * claude),
        };
        Target {
            measure: format!("`cyborgy {agent}`, no-op agent"),
            ours: format!("{time:.1} ms"),
            peer,
            target,
            is_met,
        }
    };
    let mut targets: Vec<_> = (5..).zip(AGENTS).map(wrapper).collect();
    targets.push(Target {
        measure: "MCP spawn to `tools/list`".to_owned(),
        ours: format!("{tools:.1} ms"),
        peer: format!("`cyborgy-worker mcp-serve`: {peer_tools:.1} ms"),
        target: "no slower",
        is_met: tools <= peer_tools,
    });
    targets.push(Target {
        measure: "MCP peak RSS by then".to_owned(),
        ours: format!("{rss:.1} MiB"),
        peer: format!("`cyborgy-worker mcp-serve`: {peer_rss:.1} MiB"),
        target: "10 MiB",
        is_met: rss <= 10.0,
    });
    let megabytes = rig::binary().metadata().unwrap().len() as f64 / 1e6;
    targets.push(Target {
        measure: "The binary".to_owned(),
        ours: format!("{megabytes:.1} MB"),
        peer: "-".to_owned(),
        target: "20 MB",
        is_met: megabytes <= 20.0,
    });
    targets
}

/// In a repository with an origin.
pub fn with_no_op_agents(world: World) -> World {
    world.write("app/.git/HEAD", "ref: refs/heads/main\n");
    world.write("app/.git/config", "[remote \"origin\"]\nurl = https://example.com/acme/app\n");
    for agent in AGENTS {
        world.link(&format!("bin/{agent}"), "/bin/true");
    }
    world
}

/// Gives it a role, and `scale` times the usual skills and notes. It answers how long those took.
pub fn seed_data(world: &World, scale: usize) -> [(&'static str, f64); 2] {
    for number in 0..scale * SKILLS {
        let description = format!(
            "Use this when the work concerns topic {number}: it has the steps, the checks and \
             the usual traps."
        );
        world.write_skill(&format!("skills/skill-{number}"), &description);
    }
    let note = |n: usize| {
        let (service, file) = (n % 97, n % 211);
        let text = format!(
            "Service {service} reads setting_{n} from config/{file}.toml, and needs a restart \
             after it changes"
        );
        json!({"text": text}).to_string() + "\n"
    };
    world.write("notes.jsonl", (0..scale * NOTES).map(note).collect::<String>());
    world.ok("cyborgy roles create engineer --instructions 'Keep changes small, and test them.'");
    world.ok("cyborgy roles assign engineer");
    [
        ("`skills install`", time_to_exit(world.line("cyborgy skills install ../skills"))),
        ("`memory import`", time_to_exit(world.line("cyborgy memory import ../notes.jsonl"))),
    ]
}

/// The Go binary that the peer's wrappers give to agents, and not the Python script of that name.
fn native_worker(venv: &Path) -> std::path::PathBuf {
    let mut files = rig::snapshot_tree(&venv.join("lib")).into_iter();
    let is_worker =
        |path: &Path| path.file_name().unwrap().to_string_lossy().starts_with("cyborgy-worker");
    let (path, _) = files
        .find(|(path, content)| is_worker(path) && content.starts_with(b"\x7fELF"))
        .expect("the peer has a native worker");
    venv.join("lib").join(path)
}

/// Milliseconds from spawn to the tool list, and the peak resident MiB by then.
fn time_to_tools(command: Command) -> [f64; 2] {
    let start = Instant::now();
    let mut mcp = Mcp::spawn(command);
    mcp.initialize("2025-06-18");
    let listed = mcp.request("tools/list", json!({}));
    let elapsed = start.elapsed();
    assert!(!listed["tools"].as_array().unwrap().is_empty());

    [elapsed.as_secs_f64() * 1000.0, peak_mebibytes(mcp.process.id())]
}
