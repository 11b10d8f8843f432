//! Cybos on disk: their two files, and the registry of links to them.

mod folder;
mod registry;

pub use self::folder::{CyboFolder, MANIFEST};
pub use self::registry::Registry;
