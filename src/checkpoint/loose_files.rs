//! Takes checkpoints of a few chosen files, which may be anywhere, even in a Git directory.
//!
//! The root of these checkpoints is `/`. They are taken before every turn, so they are not synced to
//! disk: they outlast a kill, but perhaps not a power cut.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::file_path::FilePath;
use super::listing::Coverage;
use super::pack::Pack;
use super::snapshot::{Checkpoint, Content, FileState, Stat};
use super::store::{CheckpointStore, Origin};
use crate::error::Result;
use crate::model::limits;
use crate::sys::env::Env;
use crate::sys::fs;

impl CheckpointStore {
    /// Creates a store in `dir`, and saves the files at the absolute `paths` as its first checkpoint.
    pub fn create_for_files(env: &Env, dir: &Path, paths: &[PathBuf]) -> Result<Self> {
        fs::create_private_dir(dir)?;
        let root = Path::new("/").into();
        let origin = Origin {
            coverage: Coverage { root, has_work_tree: false, excluded: BTreeSet::new() },
            ignored: BTreeSet::new(),
            has_asked_git: false,
            commits: Vec::new(),
            checkpoint: Checkpoint::default(),
        };
        let mut store =
            Self { env: env.clone(), dir: dir.to_owned(), origin, pack: Pack::open(dir)? };
        store.origin.checkpoint = store.capture_files(paths)?;
        store.save_start_unsynced()?;
        Ok(store)
    }

    /// Takes a checkpoint of the files at the absolute `paths`. It reads only those that may have
    /// changed since the first checkpoint, and follows no link in a path's last part.
    pub fn capture_files(&mut self, paths: &[PathBuf]) -> Result<Checkpoint> {
        let listed_at = SystemTime::now();
        let mut files = BTreeMap::new();
        for full_path in paths {
            let Ok(metadata) = full_path.symlink_metadata() else { continue };
            let stat = Stat::new(&metadata);
            let path = FilePath::from(full_path.strip_prefix("/").unwrap_or(full_path));
            let earlier = self.start().files.get(&path);
            let is_small = stat.size <= limits::AGENT_CONFIG_BYTES.max as u64;

            let content = if let Some(file) = earlier.filter(|file| file.is_unchanged(stat)) {
                file.content.clone()
            } else if let Ok(target) = full_path.read_link() {
                Content::Link(target.into())
            } else if metadata.is_file() && is_small {
                self.pack.add(full_path, &|| false)?
            } else {
                Content::NotSaved
            };
            let is_racy = stat.is_racy_at(listed_at);
            files.insert(path, FileState { stat, content, is_extra: true, is_racy });
        }
        Ok(Checkpoint { files, ignored: BTreeSet::new() })
    }
}
