//! What the tests and benchmarks share. Everything here panics when it cannot do its job.

mod chromium;
mod dialect;
pub mod http;
mod line;
mod mcp;
mod model;
mod offline;
mod origin;
mod run;
mod server;
mod terminal;
mod tunnel;
mod verifier;
mod worker;
mod world;

pub use self::chromium::Chromium;
pub use self::line::{Line, numbers_after};
pub use self::mcp::Mcp;
pub use self::model::{Model, Step};
pub use self::origin::Origin;
pub use self::run::{Ran, Run, eventually};
pub use self::server::{Browser, PASSWORD, Server, crash_postgres, new_database};
pub use self::terminal::Terminal;
pub use self::tunnel::Tunnel;
pub use self::verifier::Verifier;
pub use self::worker::Worker;
pub use self::world::{World, binary, project, snapshot_tree};
