//! The read-only files before an attempt, and putting back what differs after it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{ReadOnlyRules, RunDir};
use crate::error::{Error, IoContext, Result};
use crate::model::limits;
use crate::sys::fs;

const MANIFEST: &str = "snapshot.json";
const ORIGINALS: &str = "originals";

/// It is saved, so that a run which was killed can still be checked.
#[derive(Serialize, Deserialize)]
pub struct ReadOnlySnapshot {
    rules: ReadOnlyRules,
    #[serde(skip)]
    folder: PathBuf,
    /// In the order of their paths, so a folder comes before what it holds. Names need not be text.
    entries: Vec<(OsString, Was)>,
}

#[derive(Serialize, Deserialize)]
enum Was {
    File {
        mode: u32,
    },
    Link(OsString),
    /// One with something read-only in it.
    Folder,
}

impl ReadOnlySnapshot {
    /// `None` if nothing is read-only.
    pub fn take(rules: &ReadOnlyRules, bench: &RunDir, run: &str) -> Result<Option<Self>> {
        if rules.is_empty() {
            return Ok(None);
        }
        let (folder, mut entries) = (bench.data_dir.join(run), BTreeMap::new());
        for path in rules.covered_files(|_| true)? {
            let (full, copy) = (bench.root.join(&path), folder.join(ORIGINALS).join(&path));
            let was = if let Ok(target) = full.read_link() {
                Was::Link(target.into())
            } else {
                fs::create_private_dir(&copy.with_file_name(""))?;
                let metadata = std::fs::copy(&full, &copy)
                    .and_then(|_| full.metadata())
                    .io_context("take a snapshot of", &full)?;
                Was::File { mode: metadata.permissions().mode() }
            };
            entries.extend(path.ancestors().skip(1).map(|parent| (parent.to_owned(), Was::Folder)));
            entries.insert(path, was);
        }
        let entries = entries.into_iter().map(|(path, was)| (path.into(), was)).collect();
        let snapshot = Self { rules: rules.clone(), folder, entries };
        fs::create_private_dir(&snapshot.folder)?;
        fs::write_atomic(&snapshot.folder.join(MANIFEST), &serde_json::to_vec(&snapshot)?)?;
        Ok(Some(snapshot))
    }

    /// What differs from the snapshot of an attempt that was killed, and where the originals are.
    /// Nothing is put back, as the user may have made these changes since.
    pub fn changes_since_killed_attempt(
        run: &str,
        bench: &RunDir,
    ) -> Result<Option<(Vec<PathBuf>, PathBuf)>> {
        let folder = bench.data_dir.join(run);
        let mut changed = Vec::new();
        if let Some(json) = fs::read_if_exists(&folder.join(MANIFEST), limits::RUN_RECORD_BYTES)? {
            let stored = serde_json::from_slice(&json).map_err(|error| {
                Error::from(error).with_context(folder.join(MANIFEST).display()).hint(format!(
                    "check the read-only paths against the originals beside it, and remove {}",
                    folder.display()
                ))
            })?;
            let snapshot = Self { folder: folder.clone(), ..stored };
            changed.extend(
                snapshot
                    .entries()
                    .filter(|(path, was)| snapshot.differs(path, was))
                    .map(|(path, _)| path.to_owned()),
            );
            changed.extend(snapshot.additions()?);
        }
        if changed.is_empty() && folder.exists() {
            fs::remove(&folder)?;
        }
        Ok((!changed.is_empty()).then(|| (changed, folder.join(ORIGINALS))))
    }

    /// Undoes every change, moves what the agent made into `keep_in`, and answers the paths.
    pub fn restore(self, bench: &RunDir, keep_in: &Path) -> Result<Vec<PathBuf>> {
        let hint = format!(
            "put the read-only paths back yourself; the originals are in {}",
            self.folder.join(ORIGINALS).display()
        );
        let changed = self.undo(bench, keep_in).map_err(|error| error.hint(hint))?;
        fs::remove(&self.folder).map(|()| changed)
    }

    fn undo(&self, bench: &RunDir, keep_in: &Path) -> Result<Vec<PathBuf>> {
        let set_aside = |path: &Path| match bench.root.join(path) {
            full if full.symlink_metadata().is_ok() => {
                std::fs::rename(full, bench.prepare_file_path(keep_in.join(path))?)
                    .io_context("move", path)
            }
            _ => Ok(()),
        };
        let mut changed = Vec::new();
        // Each is compared after its folder has been mended, so no link can be in the way.
        for (path, was) in self.entries().filter(|(path, was)| self.differs(path, was)) {
            set_aside(path)?;
            let full = bench.root.join(path);
            let restored = match was {
                Was::File { .. } => std::fs::copy(self.original(path), full).map(drop),
                Was::Link(target) => symlink(target, full),
                Was::Folder => std::fs::create_dir(full),
            };
            restored.io_context("put back", path)?;
            changed.push(path.to_owned());
        }
        for path in self.additions()? {
            set_aside(&path)?;
            changed.push(path);
        }
        Ok(changed)
    }

    fn entries(&self) -> impl Iterator<Item = (&Path, &Was)> {
        self.entries.iter().map(|(path, was)| (Path::new(path), was))
    }

    fn original(&self, path: &Path) -> PathBuf {
        self.folder.join(ORIGINALS).join(path)
    }

    fn differs(&self, path: &Path, was: &Was) -> bool {
        let full = self.rules.root.join(path);
        let now = full.symlink_metadata();
        match was {
            Was::File { mode } => {
                !(now.is_ok_and(|now| now.permissions().mode() == *mode)
                    && have_same_bytes(&full, &self.original(path)).unwrap_or(false))
            }
            Was::Link(target) => !full.read_link().is_ok_and(|now| now == Path::new(target)),
            Was::Folder => !now.is_ok_and(|now| now.is_dir()),
        }
    }

    /// New files and links, other than those in a new folder that marks itself as a cache.
    fn additions(&self) -> Result<Vec<PathBuf>> {
        let before: BTreeMap<_, _> = self.entries().collect();
        let enters = |folder: &Path| {
            before.contains_key(folder)
                || !self.rules.root.join(folder).join("CACHEDIR.TAG").exists()
        };
        Ok(self
            .rules
            .covered_files(enters)?
            .into_iter()
            .filter(|path| !before.contains_key(&**path))
            .collect())
    }
}

fn have_same_bytes(a: &Path, b: &Path) -> std::io::Result<bool> {
    let (mut a, mut b) = (BufReader::new(File::open(a)?), BufReader::new(File::open(b)?));
    loop {
        let (left, right) = (a.fill_buf()?, b.fill_buf()?);
        let length = left.len().min(right.len());
        if length == 0 || left[..length] != right[..length] {
            return Ok(left.is_empty() && right.is_empty());
        }
        a.consume(length);
        b.consume(length);
    }
}
