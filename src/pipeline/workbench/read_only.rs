//! A stage's read-only paths: a snapshot before the work, and putting back what differs after it.
//!
//! What Git ignores is left out, as running the tests fills `src/` with caches. A pattern whose
//! fixed start is itself ignored, such as `.env` or `dist/**`, means those files and covers them.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use ignore::WalkBuilder;
use serde::{Deserialize, Serialize};

use super::{AGENTS, OURS, Workbench, artifact_path};
use crate::error::{Error, IoContext, Result};
use crate::model::limits;
use crate::pipeline::definition::Stage;
use crate::pipeline::pattern::Pattern;
use crate::sys::fs;

const MANIFEST: &str = "snapshot.json";
const ORIGINALS: &str = "originals";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ReadOnly {
    root: PathBuf,
    stage: String,
    patterns: Vec<Pattern>,
}

/// It is saved, so that a run which was killed can still be checked.
#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    rules: ReadOnly,
    #[serde(skip)]
    folder: PathBuf,
    /// In the order of their paths, so a folder comes before what it holds. Names need not be text.
    entries: Vec<(OsString, Was)>,
}

#[derive(PartialEq, Serialize, Deserialize)]
enum Was {
    File {
        mode: u32,
    },
    Link(OsString),
    /// A folder with something read-only in it.
    Parent,
    /// Any other folder that we looked into.
    Searched,
    /// Something that was there, and is none of our concern.
    Passed,
}

impl ReadOnly {
    /// A pattern that leads through a link also covers where it leads, within the project.
    pub fn new(root: &Path, stage: &Stage) -> Self {
        let behind_link = |pattern: &Pattern| {
            let real = fs::resolve(&root.join(pattern.base()));
            pattern
                .rebased(real.strip_prefix(root).ok().filter(|real| *real != pattern.base())?)
                .ok()
        };
        let patterns = stage
            .read_only_paths
            .iter()
            .cloned()
            .chain(stage.read_only_paths.iter().filter_map(behind_link));
        Self { root: root.to_owned(), stage: stage.name.clone(), patterns: patterns.collect() }
    }

    /// Whether writing to this absolute path would change something read-only.
    pub fn forbids(&self, path: &Path) -> bool {
        // Agents take `..` by its letters, before any link.
        let mut plain = PathBuf::new();
        path.iter().for_each(|part| {
            if part == ".." {
                plain.pop();
            } else {
                plain.push(part)
            }
        });
        [fs::resolve(&plain), plain]
            .iter()
            .any(|path| path.strip_prefix(&self.root).is_ok_and(|path| self.covers(path)))
    }

    /// The folders for artifacts stay writable, unless a pattern is about them.
    fn covers(&self, path: &Path) -> bool {
        let is_among =
            |path: &Path, folders: &[&str]| folders.iter().any(|folder| path.starts_with(folder));
        let is_meant = |pattern: &Pattern| {
            pattern.matches(path)
                && (!is_among(path, &AGENTS) || is_among(&pattern.base(), &AGENTS))
        };
        !is_among(path, &OURS)
            && path != Path::new(&artifact_path(&self.stage))
            && self.patterns.iter().any(is_meant)
    }

    /// `None` if nothing is read-only.
    pub fn snapshot(&self, bench: &Workbench, run: &str) -> Result<Option<Snapshot>> {
        if self.patterns.is_empty() {
            return Ok(None);
        }
        let (folder, mut entries) = (bench.outside.join(run), BTreeMap::new());
        for path in self.search(bench)? {
            let (full, copy) = (self.root.join(&path), folder.join(ORIGINALS).join(&path));
            let metadata = full.symlink_metadata().cannot("read", &full)?;
            let was = if metadata.is_dir() {
                let names = fs::entries(&full)
                    .into_iter()
                    .filter_map(|entry| Some(path.join(entry.file_name()?)));
                entries.extend(names.map(|inner| (inner, Was::Passed)));
                Was::Searched
            } else if self.covers(&path) && metadata.is_symlink() {
                Was::Link(full.read_link().cannot("read", &full)?.into())
            } else if self.covers(&path) && metadata.is_file() {
                fs::create_private_dir(&copy.with_file_name(""))?;
                std::fs::copy(&full, &copy).cannot("take a snapshot of", &full)?;
                Was::File { mode: metadata.permissions().mode() }
            } else {
                Was::Passed
            };
            if matches!(was, Was::File { .. } | Was::Link(_)) {
                entries.extend(
                    path.ancestors().skip(1).map(|parent| (parent.to_owned(), Was::Parent)),
                );
            }
            entries.insert(path, was);
        }
        let entries = entries.into_iter().map(|(path, was)| (path.into(), was)).collect();
        let snapshot = Snapshot { rules: self.clone(), folder, entries };
        fs::create_private_dir(&snapshot.folder)?;
        fs::replace(&snapshot.folder.join(MANIFEST), &serde_json::to_vec(&snapshot)?)?;
        Ok(Some(snapshot))
    }

    /// All that is under the patterns' bases and not ignored, following no link.
    fn search(&self, bench: &Workbench) -> Result<BTreeSet<PathBuf>> {
        let mut found = BTreeSet::new();
        for base in BTreeSet::from_iter(self.patterns.iter().map(Pattern::base)) {
            let start = self.root.join(&base);
            if bench.linkless(&base.with_file_name("")).is_err()
                || start.symlink_metadata().is_err()
            {
                continue;
            }
            if start.is_symlink() {
                found.insert(base);
                continue;
            }
            let mut walk = WalkBuilder::new(&start);
            walk.hidden(false).ignore(false).filter_entry(|entry| entry.file_name() != ".git");
            for entry in walk.build() {
                let unreadable =
                    |error| Error::failed(format!("cannot look at the read-only paths: {error}"));
                found.extend(
                    entry.map_err(unreadable)?.path().strip_prefix(&self.root).map(Path::to_owned),
                );
            }
        }
        Ok(found)
    }
}

impl Snapshot {
    /// What differs from the snapshot of an attempt that was killed, and where the originals are.
    /// Nothing is put back, as the user may have made these changes since.
    pub fn left_by(run: &str, bench: &Workbench) -> Result<Option<(Vec<PathBuf>, PathBuf)>> {
        let folder = bench.outside.join(run);
        let mut changed = Vec::new();
        if let Some(json) = fs::read_if_exists(&folder.join(MANIFEST), limits::RUN_RECORD)? {
            let snapshot = Self { folder: folder.clone(), ..serde_json::from_slice(&json)? };
            changed.extend(
                snapshot
                    .entries()
                    .filter(|(path, was)| snapshot.differs(path, was))
                    .map(|(path, _)| path.to_owned()),
            );
            changed.extend(snapshot.additions(bench)?);
        }
        if changed.is_empty() && folder.exists() {
            fs::remove(&folder)?;
        }
        Ok((!changed.is_empty()).then(|| (changed, folder.join(ORIGINALS))))
    }

    /// Undoes every change, moves what the agent made into `keep_in`, and answers the paths.
    pub fn put_back(self, bench: &Workbench, keep_in: &Path) -> Result<Vec<PathBuf>> {
        let set_aside = |path: &Path| match bench.root.join(path) {
            full if full.symlink_metadata().is_ok() => {
                std::fs::rename(full, bench.place(keep_in.join(path))?).cannot("move", path)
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
                Was::Parent | Was::Searched | Was::Passed => std::fs::create_dir(full),
            };
            let originals = self.folder.join(ORIGINALS);
            restored.cannot("put back", path).map_err(|error| {
                error.hint(format!("the originals are in {}", originals.display()))
            })?;
            changed.push(path.to_owned());
        }
        for path in self.additions(bench)? {
            set_aside(&path)?;
            changed.push(path);
        }
        fs::remove(&self.folder).map(|()| changed)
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
            Was::Parent => !now.is_ok_and(|now| now.is_dir()),
            Was::Searched | Was::Passed => false,
        }
    }

    /// New files and links. One that was only ignored before, by rules that have changed, is not new.
    fn additions(&self, bench: &Workbench) -> Result<Vec<PathBuf>> {
        let before: BTreeMap<_, _> = self.entries().collect();
        let is_new =
            |path: &PathBuf| match path.ancestors().find_map(|part| before.get_key_value(part)) {
                Some((known, was)) if known == path => **was == Was::Searched,
                Some((_, was)) => matches!(was, Was::Parent | Was::Searched),
                None => true,
            };
        let is_folder = |path: &PathBuf| {
            self.rules.root.join(path).symlink_metadata().is_ok_and(|now| now.is_dir())
        };
        Ok(self
            .rules
            .search(bench)?
            .into_iter()
            .filter(|path| self.rules.covers(path) && !is_folder(path) && is_new(path))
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
