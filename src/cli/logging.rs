//! Tracing on stderr.

use std::io;

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::layer;
use tracing_subscriber::prelude::*;

use crate::sys::env::Env;

/// A server always logs, as JSON lines, and a worker as text. Anything else does only under `RUST_LOG`.
pub fn init(env: &Env, command: Option<&str>) {
    let chosen = env.var_string("RUST_LOG").and_then(|filter| filter.parse::<Targets>().ok());
    // Below this level, rmcp logs the notes that pass through it.
    let discreet = Targets::new().with_default(Level::TRACE).with_target("rmcp", Level::WARN);
    let registry = tracing_subscriber::registry().with(discreet);
    let usual = || Targets::new().with_default(Level::ERROR).with_target("cyborgy", Level::INFO);
    if command == Some("serve") {
        let json = layer().json().flatten_event(true).with_span_list(false).with_writer(io::stderr);
        registry.with(json).with(chosen.unwrap_or_else(usual)).init();
    } else if let Some(chosen) = chosen.or_else(|| (command == Some("worker")).then(usual)) {
        registry.with(layer().with_writer(io::stderr)).with(chosen).init();
    }
}
