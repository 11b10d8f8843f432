//! The product's words as types, and the rules about them. Nothing here does I/O.

pub mod access;
pub mod address;
pub mod advert;
pub mod brief;
pub mod config_text;
pub mod cybo;
pub mod duration;
pub mod echo;
pub mod event;
#[cfg(test)]
pub mod fuzz;
pub mod handover;
mod json_text;
pub mod limits;
pub mod mask;
pub mod memory;
pub mod models;
pub mod name;
pub mod note_file;
pub mod openapi;
pub mod pieces;
pub mod profile;
pub mod quota;
pub mod role;
pub mod route;
pub mod session;
pub mod skill;
pub mod skill_md;
pub mod source;
pub mod terms;
pub mod text;
pub mod toml_text;
pub mod tool;
pub mod turns;
pub mod worker;
pub mod workspace;
pub mod yaml;

/// Property tests use one seed, so that a failure repeats on every machine.
#[cfg(test)]
pub(crate) fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(7420), failure_persistence: None, ..Config::default() }
}
