//! Defines the product's domain types and the rules that apply to them. Nothing here does I/O.

pub mod access;
pub mod address;
pub mod age;
pub mod approval;
pub mod bm25;
pub mod budget;
pub mod chunks;
pub mod cybo;
pub mod diff;
pub mod duration;
pub mod event;
pub mod exact_words;
pub mod file_content;
pub mod folder_task;
#[cfg(test)]
pub mod fuzz;
pub mod ids;
pub mod instructions;
pub mod known_notes;
pub mod limits;
pub mod mask;
pub mod mcp_server;
pub mod memory;
pub mod model_catalog;
pub mod name;
pub mod note_file;
pub mod pipeline_trace;
pub mod prefix_match;
pub mod profile;
pub mod prompt_match;
pub mod quota;
pub mod release_target;
pub mod role;
pub mod run_handle;
pub mod sandbox;
pub mod session;
pub mod skill;
pub mod skill_md;
pub mod source;
pub mod text;
pub mod time;
pub mod tokenizer;
pub mod tool_names;
pub mod turns;
pub mod worker;
pub mod workspace;
pub mod workspace_id;

/// Returns the configuration for all property tests. Its seed is fixed, so that a failure can be
/// reproduced on every machine.
#[cfg(test)]
pub(crate) fn proptest_config() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};

    const SEED: u64 = 7420;
    Config { rng_seed: RngSeed::Fixed(SEED), failure_persistence: None, ..Config::default() }
}
