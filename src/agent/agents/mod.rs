//! Describes the supported agents. Each agent has its own module.

pub mod claude;
pub mod codex;
pub mod copilot;
pub mod cursor;
pub mod devin;
pub mod gemini;
pub mod grok;
pub mod opencode;
pub mod pi;
