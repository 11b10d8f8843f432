//! What the tests and benchmarks share. Everything here panics when it cannot do its job.

mod dialect;
mod mcp;
mod model;
mod offline;
mod run;
mod terminal;
mod verifier;
mod world;

pub use self::mcp::Mcp;
pub use self::model::{Model, Step};
pub use self::run::{Ran, Run, eventually};
pub use self::terminal::Terminal;
pub use self::verifier::Verifier;
pub use self::world::{World, binary, project, snapshot_tree};
