//! Provides the helpers that the tests and benchmarks share. Start with [`World`], the isolated
//! environment in which every command runs.
//!
//! A helper panics when it cannot do its job, which fails the test that called it.

mod chromium;
pub mod http;
mod large_store;
mod mcp;
mod mock_http;
mod model;
mod model_apis;
mod op_connection;
mod op_stream;
mod pipeline_agent;
mod real_agents;
mod run;
mod server;
mod terminal;
mod transcripts;
mod tunnel;
mod verifier;
mod worker;
mod world;

pub use self::chromium::Chromium;
pub use self::large_store::StoreSize;
pub use self::mcp::McpClient;
pub use self::mock_http::MockHttpServer;
pub use self::model::{MockModel, ModelReply};
pub use self::op_connection::{OpConnection, numbers_after};
pub use self::op_stream::OpStream;
pub use self::pipeline_agent::{USAGE_LIMIT_SCRIPT, default_stages_script};
pub use self::run::{RunExt, RunOutput, eventually};
pub use self::server::{
    PASSWORD, Server, WebSession, crash_postgres, new_database, signal_postgres,
};
pub use self::terminal::Terminal;
pub use self::tunnel::Tunnel;
pub use self::verifier::MockVerifier;
pub use self::worker::Worker;
pub use self::world::{World, binary, repo_path, snapshot_tree};
