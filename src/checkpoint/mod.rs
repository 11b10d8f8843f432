//! Takes checkpoints of a work tree, compares them, and restores files from them.
//!
//! A checkpoint lists every file with its mode and its content. A file that is just as Git has
//! committed it is only referred to, and any other content is copied once into a pack. Nothing is
//! written to the repository, so its branches, index and stash stay as they are.
//!
//! A file is read only if its size, mode, inode or time of last change differs from the previous
//! checkpoint. A program cannot set that time, as it can the time of last modification.

mod capture;
mod committed;
mod file_path;
mod ignore_rules;
mod listing;
mod loose_files;
mod pack;
mod patch;
mod restore;
mod snapshot;
mod store;

pub use self::capture::{CaptureOptions, MAX_COPIED_BYTES};
pub use self::file_path::FilePath;
pub use self::ignore_rules::IgnoreRules;
pub use self::listing::{Coverage, ExtraFiles, is_cache_dir};
pub use self::patch::PatchFormat;
pub use self::snapshot::{Change, ChangeKind, Checkpoint};
pub use self::store::CheckpointStore;
