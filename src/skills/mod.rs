//! Handles skills outside the store: in local folders, in Git repositories, and in checkouts that
//! were pulled for editing.

pub mod checkout;
mod fetch;
mod folder;

pub use self::fetch::fetch;
pub use self::folder::{LoadedSkill, MARKER_FILE, SkillTree};
