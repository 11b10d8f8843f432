//! Measures the history's first index and its queries, and compares them with navcom and agentsview.

use std::cell::Cell;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use rig::{RunExt, World};

use crate::Target;
use crate::history_corpus::{generate, word};
use crate::timing::{medians, time_ms, time_to_exit_ms, try_peak_memory_mib};

const LARGE_BYTES: u64 = 1_000_000_000;
const SMALL_BYTES: u64 = 100_000_000;
const INDEX_FILE: &str = "home/.local/share/cyborgy/prod/history/index.db";
/// The ranks of the words of each query, from words that are in most conversations to rare ones.
const QUERIES: [&[usize]; 5] = [&[40], &[3000], &[90_000], &[25, 700], &[15, 300, 12_000]];
const MEMORY_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Runs the history benchmarks. Both peers are installed in `peer_venv`.
pub fn measure(peer_venv: &Path) -> Vec<Target> {
    let small_world = World::with_local_store();
    generate(&small_world, SMALL_BYTES);
    let (_, small_peak_mib) = build_index(&small_world);
    drop(small_world);

    let mut world = World::with_local_store();
    world.append_to_path("/usr/bin:/bin");
    world.set_env("NAVCOM_NO_SKILLS", "1");
    world.set_env("AGENTSVIEW_TELEMETRY_ENABLED", "0");
    world.set_env("AGENTSVIEW_DISABLE_UPDATE_CHECK", "1");
    let kept_share = generate(&world, LARGE_BYTES);
    world.run_ok("sync");
    let peer = |name: &str, args: &[&str]| {
        let mut command = world.command(peer_venv.join("bin").join(name));
        command.args(args);
        command
    };

    // It is started by its path, as the peers are. For a bare name, the standard library forks this
    // process, which takes most of a millisecond more.
    let search = |query: &str| {
        let mut command = world.command(world.path("bin/cyborgy"));
        command.args(["history", "search", "--all"]).args(query.split(' '));
        command
    };

    let (index_s, peak_mib) = build_index(&world);
    let index_share = world.path(INDEX_FILE).metadata().unwrap().len() as f64 / LARGE_BYTES as f64;
    let navcom_s = time_to_exit_ms(peer("navcom", &[&word(QUERIES[0][0])])) / 1000.0;
    let agentsview_s = time_to_exit_ms(peer("agentsview", &["sync"])) / 1000.0;
    let peer_index_s = navcom_s.min(agentsview_s);

    peer("agentsview", &["daemon", "start"]).run().assert_success();
    let round = Cell::new(0);
    let next_query = || {
        let ranks = QUERIES[round.replace(round.get() + 1) % QUERIES.len()];
        ranks.iter().map(|rank| word(*rank)).collect::<Vec<_>>().join(" ")
    };
    let query_ms = medians(|| {
        let query = next_query();
        let commands: [Command; 3] = [
            search(&query),
            peer("navcom", &[&query]),
            peer("agentsview", &["session", "search", &query, "--fts"]),
        ];
        commands.map(time_to_exit_ms).into()
    });
    peer("agentsview", &["daemon", "stop"]).run().assert_success();
    let grown_ms = medians(|| {
        let query = next_query();
        world.save_claude_turn("growing", "2026-06-01", &format!("Turn {}", round.get()), "Done.");
        [search(&query), peer("navcom", &[&query])].map(time_to_exit_ms).into()
    });
    let peer_query_ms = query_ms[1].min(query_ms[2]);
    assert_eq!(
        world.json_column(&format!("cyborgy history search --all {}", word(3000)), "id").len(),
        10
    );

    vec![
        Target {
            description: "The first index of 1 GB of transcripts".to_owned(),
            result: format!("{index_s:.1} s"),
            compared_with: format!(
                "navcom: {navcom_s:.0} s, agentsview: {agentsview_s:.0} s ({:.1}×)",
                peer_index_s / index_s
            ),
            target: "1/5 of the faster",
            is_met: index_s * 5.0 <= peer_index_s,
        },
        Target {
            description: "Its peak RSS".to_owned(),
            result: format!("{peak_mib:.0} MiB"),
            compared_with: format!("for 100 MB: {small_peak_mib:.0} MiB"),
            target: "100 MiB, and no more than a quarter more",
            is_met: peak_mib.max(small_peak_mib) <= 100.0 && peak_mib <= 1.25 * small_peak_mib,
        },
        Target {
            description: "Its size on disk".to_owned(),
            result: format!("{:.1}% of the input", 100.0 * index_share),
            compared_with: format!("the text that it keeps: {:.1}%", 100.0 * kept_share),
            target: "15%",
            is_met: index_share <= 0.15,
        },
        Target {
            description: "`history search` over that, from spawn".to_owned(),
            result: format!("{:.1} ms", query_ms[0]),
            compared_with: format!(
                "navcom: {:.0} ms, agentsview: {:.0} ms ({:.1}×)",
                query_ms[1],
                query_ms[2],
                peer_query_ms / query_ms[0]
            ),
            target: "1/10 of the faster",
            is_met: query_ms[0] * 10.0 <= peer_query_ms,
        },
        Target {
            description: "The same, when a transcript has just grown".to_owned(),
            result: format!("{:.0} ms", grown_ms[0]),
            compared_with: format!(
                "navcom: {:.0} ms ({:.0}×)",
                grown_ms[1],
                grown_ms[1] / grown_ms[0]
            ),
            target: "1/10 of the peer",
            is_met: grown_ms[0] * 10.0 <= grown_ms[1],
        },
    ]
}

/// Builds the first index, and returns how many seconds that takes, and its peak memory in MiB.
fn build_index(world: &World) -> (f64, f64) {
    let mut peak_mib = 0.0;
    let elapsed_ms = time_ms(|| {
        let mut sync =
            world.command_line("cyborgy history sync").stderr(Stdio::null()).spawn().unwrap();
        // The kernel forgets the peak when the process exits.
        while let Some(peak_so_far) = try_peak_memory_mib(sync.id()) {
            peak_mib = peak_so_far;
            std::thread::sleep(MEMORY_POLL_INTERVAL);
        }
        assert!(sync.wait().unwrap().success());
    });
    (elapsed_ms / 1000.0, peak_mib)
}
