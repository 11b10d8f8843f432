//! Builds the text that Cyborgy adds to an agent's prompts. Nothing here does any I/O.

pub mod brief;
pub mod handover;
