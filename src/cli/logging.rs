//! Sets up logging to stderr.

use std::io;

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::layer;
use tracing_subscriber::prelude::*;

use crate::sys::env::Env;

/// Installs the global tracing subscriber for `subcommand`.
///
/// `serve` always logs, as JSON lines, and `worker` always logs, as text. Any other command logs
/// only if `RUST_LOG` is set.
pub fn init(env: &Env, subcommand: Option<&str>) {
    let user_filter = env.var_string("RUST_LOG").and_then(|filter| filter.parse::<Targets>().ok());
    // At levels more verbose than WARN, rmcp logs the text of the notes that pass through it. This
    // filter keeps them out of the log, whatever `RUST_LOG` says.
    let privacy_filter = Targets::new().with_default(Level::TRACE).with_target("rmcp", Level::WARN);
    let registry = tracing_subscriber::registry().with(privacy_filter);

    let is_server = subcommand == Some("serve");
    let is_worker = subcommand == Some("worker");
    let filter = match user_filter {
        Some(filter) => filter,
        None if is_server || is_worker => default_filter(),
        None => return,
    };
    if is_server {
        let json_layer =
            layer().json().flatten_event(true).with_span_list(false).with_writer(io::stderr);
        registry.with(json_layer).with(filter).init();
    } else {
        let text_layer = layer().with_writer(io::stderr);
        registry.with(text_layer).with(filter).init();
    }
}

/// Returns a filter that logs this crate from INFO up, and only the errors of other crates.
fn default_filter() -> Targets {
    Targets::new().with_default(Level::ERROR).with_target("cyborgy", Level::INFO)
}
