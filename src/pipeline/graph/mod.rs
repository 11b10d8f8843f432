//! Decides which stage runs next, what it receives from earlier stages, and how a run ends.
//! Nothing here does any I/O.

pub mod context;
pub mod findings;
pub mod outcome;
pub mod progress;
