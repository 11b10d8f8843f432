//! Handles skills outside the store: in local folders, in Git repositories, and in checkouts that
//! were pulled for editing.

pub mod checkout;
mod command;
mod fetch;
mod folder;
mod plugin;
mod summary;

pub use self::command::is_command_file;
pub use self::fetch::{FetchedSource, fetch};
pub use self::folder::{LoadedSkill, MARKER_FILE, SkillTree};
pub use self::plugin::{is_newer_plugin, plugin_around};
pub use self::summary::SummaryCache;
use crate::error::{Error, Result};
use crate::model::source::{SkillSource, SourceRoot};

/// Reads the skill at `source`, which has to be in a local folder.
pub fn read_local(source: &SkillSource) -> Result<LoadedSkill> {
    let SourceRoot::Folder { folder } = &source.root else {
        return Err(Error::invalid(format!("{source} is not a local folder")));
    };
    SkillTree::open(folder)?.read(&source.path).map_err(|error| error.with_context(source))
}
