//! Measures the sentence model beside onnxruntime, and what it costs a search, a prompt and a launch.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use rig::{RunExt, World};
use sentence_model::SentenceModel;
use serde::Deserialize;
use serde_json::json;

use crate::recall::{Fts5, install_model, load_collections};
use crate::recall_speed::{generate_notes, import_and_connect, time_fts5_ms, time_recall_ms};
use crate::speed::with_no_op_agents;
use crate::timing::{medians, peak_memory_mib, percentile, time_ms, time_to_exit_ms};
use crate::{Target, peer_dir};

/// The number of notes that both implementations embed, and of prompts that the hook is timed on.
const COMPARED_NOTES: usize = 1000;
const TIMED_PROMPTS: usize = 100;
/// Texts on which tokenizers tend to differ.
const AWKWARD_TEXTS: [&str; 5] = [
    "",
    "使用Redis缓存 データベース 데이터",
    "Café İstanbul\u{200b} “¿qué?” 🎉",
    "ΟΔΟΣ Привет हिन्दी",
    "a_b::C<T>\r\n\t--x=1",
];

/// The output of `reference_vectors.py`.
#[derive(Deserialize)]
struct Reference {
    seconds: f64,
    vectors: Vec<Vec<f32>>,
}

pub fn measure(data_path: &Path) -> Vec<Target> {
    let collections = load_collections(data_path);
    let notes = generate_notes(&collections);
    let questions = collections.iter().flat_map(|collection| &collection.questions);
    let queries: Vec<_> = questions.map(|question| question.query.as_str()).collect();
    let world = with_no_op_agents(World::with_local_store());
    let plain_world = with_no_op_agents(World::with_local_store());
    drop(import_and_connect(&world, &notes));
    drop(import_and_connect(&plain_world, &notes));
    let (cosine_target, reference_rate) = compare_with_reference(&world, &notes);
    let rate = notes.len() as f64 / (time_ms(|| install_model(&world)) / 1000.0);

    let mut mcp = world.connect_mcp();
    let first_ms = time_recall_ms(&mut mcp, queries[0]);
    let mut fts5 = Fts5::from_texts(&notes);
    let (recall_times, fts5_times) = queries
        .iter()
        .map(|query| (time_recall_ms(&mut mcp, query), time_fts5_ms(&mut fts5, query)))
        .unzip();
    let recall_ms = percentile(recall_times, 95);
    let fts5_ms = percentile(fts5_times, 95);
    let hook_ms = [&plain_world, &world].map(|world| time_hook_ms(world, &queries));
    let start_ms = medians(|| {
        let launch = |world: &World| time_to_exit_ms(world.command_line("cyborgy claude"));
        let start_mcp = |world: &World| time_ms(|| world.connect_mcp());
        let mut samples = vec![0.0; 4];
        // A sample depends on what ran before it, so the order differs between rounds.
        let mut order = [0, 1, 2, 3];
        fastrand::shuffle(&mut order);
        for index in order {
            let world = [&world, &plain_world][index % 2];
            samples[index] = if index < 2 { launch(world) } else { start_mcp(world) };
        }
        samples
    });

    let row = |description: &str, result, compared_with, target, is_met| Target {
        description: description.to_owned(),
        result,
        compared_with,
        target,
        is_met,
    };
    let start_row = |description, with_ms: f64, without_ms: f64| {
        row(
            description,
            format!("{with_ms:.1} ms"),
            format!("without: {without_ms:.1} ms"),
            "a tenth more at most",
            with_ms <= 1.1 * without_ms,
        )
    };
    vec![
        cosine_target,
        row(
            "Notes embedded and stored a second",
            format!("{rate:.0}"),
            format!("onnxruntime, which stores none: {reference_rate:.0}"),
            "none",
            true,
        ),
        row(
            "`recall` over 100,000 notes at p95, with the model",
            format!("{recall_ms:.1} ms"),
            format!("FTS5, no stop words: {fts5_ms:.1} ms"),
            "no slower",
            recall_ms <= fts5_ms,
        ),
        row(
            "The first such `recall`, and the peak RSS after all",
            format!("{first_ms:.0} ms, {:.0} MiB", peak_memory_mib(mcp.process.id())),
            "-".to_owned(),
            "none",
            true,
        ),
        row(
            "The prompt hook over those notes at p95, by words",
            format!("{:.1} ms", hook_ms[0]),
            format!("with the model: {:.0} ms", hook_ms[1]),
            "30 ms",
            hook_ms[0] < 30.0,
        ),
        start_row("`cyborgy claude` with a model installed", start_ms[0], start_ms[1]),
        start_row("MCP start-up with a model installed", start_ms[2], start_ms[3]),
    ]
}

/// Returns how close our vectors are to the reference's, and how many notes that embeds a second.
fn compare_with_reference(world: &World, notes: &[String]) -> (Target, f64) {
    let mut texts = notes[..COMPARED_NOTES].to_vec();
    texts.extend(AWKWARD_TEXTS.map(str::to_owned));
    texts.push(notes[..40].concat());
    let model_dir = peer_dir("CYBORGY_TEST_MODEL");
    let mut python: Command =
        world.command(peer_dir("CYBORGY_BENCH_ONNXRUNTIME").join("bin/python"));
    python.arg(rig::repo_path("tests/bench/reference_vectors.py")).arg(&model_dir);
    python.arg(world.write("texts.json", json!(texts).to_string()));
    let reference: Reference = serde_json::from_str(&python.run().assert_success().stdout).unwrap();

    let vectors = SentenceModel::load(&model_dir).unwrap().embed(&texts).unwrap();
    let cosine = |(ours, theirs): (&Vec<f32>, &Vec<f32>)| {
        ours.iter().zip(theirs).map(|(a, b)| a * b).sum::<f32>()
    };
    let lowest = vectors.iter().zip(&reference.vectors).map(cosine).fold(1.0, f32::min);
    let target = Target {
        description: format!(
            "The lowest cosine with onnxruntime's vector, of {} texts",
            texts.len()
        ),
        result: format!("{lowest:.5}"),
        compared_with: "-".to_owned(),
        target: "0.999",
        is_met: lowest > 0.999,
    };
    (target, texts.len() as f64 / reference.seconds)
}

/// Returns the hook's time at p95, from spawn to exit.
fn time_hook_ms(world: &World, prompts: &[&str]) -> f64 {
    let time_prompt = |prompt: &&str| {
        let request = world
            .write("request.json", json!({"session_id": prompt, "prompt": prompt}).to_string());
        let mut hook = world.command_line("cyborgy memory hook");
        hook.stdin(std::fs::File::open(request).unwrap());
        let started_at = Instant::now();
        assert!(hook.output().unwrap().status.success());
        started_at.elapsed().as_secs_f64() * 1000.0
    };
    percentile(prompts.iter().take(TIMED_PROMPTS).map(time_prompt).collect(), 95)
}
