//! Skills outside the store: in folders, in Git repositories, and pulled out for editing.

pub mod checkout;
mod fetch;
mod folder;

pub use self::fetch::fetch;
pub use self::folder::{LoadedSkill, SkillTree};
