//! Keeps the copied contents of files in one file, which only grows. Creating a file for each copy
//! would take many times as long.

use std::collections::HashMap;
use std::fs::{File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::snapshot::Content;
use crate::error::{IoContext, Result};
use crate::model::limits;
use crate::sys::fs;

const PACK_FILE: &str = "contents";
const INDEX_FILE: &str = "contents.json";
const COPY_BUFFER_BYTES: usize = 256 << 10;

/// The pack of one run's checkpoints. Only one process at a time may add to it.
pub(super) struct Pack {
    dir: PathBuf,
    file: File,
    index: PackIndex,
    has_unsynced_contents: bool,
    buffer: Vec<u8>,
}

/// The contents that are safely on disk. A killed process may have left more bytes after them.
#[derive(Default, Serialize, Deserialize)]
struct PackIndex {
    length: u64,
    /// The offset of each content, by its SHA-256 digest.
    offsets: HashMap<String, u64>,
}

impl Pack {
    /// Opens the pack in `dir`, and creates it if there is none.
    pub fn open(dir: &Path) -> Result<Self> {
        let path = dir.join(PACK_FILE);
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(true).truncate(false);
        let file = options.open(&path).io_context("open", &path)?;
        let index = match fs::read_if_exists(&dir.join(INDEX_FILE), limits::RUN_RECORD_BYTES)? {
            Some(json) => serde_json::from_slice(&json)?,
            None => PackIndex::default(),
        };
        let buffer = vec![0; COPY_BUFFER_BYTES];
        Ok(Self { dir: dir.to_owned(), file, index, has_unsynced_contents: false, buffer })
    }

    /// Copies the file at `path` into the pack, unless its content is there already. The content is
    /// not saved if the file cannot be read, or if `should_stop` returns true on the way.
    pub fn add(&mut self, path: &Path, should_stop: &dyn Fn() -> bool) -> Result<Content> {
        let Ok(mut source) = fs::open_no_follow(path, OpenOptions::new().read(true)) else {
            return Ok(Content::NotSaved);
        };
        let end = self.index.length;
        let mut hasher = Sha256::new();
        let mut length = 0;
        loop {
            if should_stop() {
                return Ok(Content::NotSaved);
            }
            let chunk = match source.read(&mut self.buffer) {
                Ok(0) => break,
                Ok(count) => &self.buffer[..count],
                Err(_) => return Ok(Content::NotSaved),
            };
            hasher.update(chunk);
            self.file.write_all_at(chunk, end + length).io_context("write to", &self.dir)?;
            length += chunk.len() as u64;
        }

        // The bytes of a content that the pack already has are overwritten by the next one.
        let digest = hex::encode(hasher.finalize());
        if let Some(&offset) = self.index.offsets.get(&digest) {
            return Ok(Content::Packed { offset, length });
        }
        self.index.offsets.insert(digest, end);
        self.index.length += length;
        self.has_unsynced_contents = true;
        Ok(Content::Packed { offset: end, length })
    }

    /// Writes the added contents to disk. This has to come before a checkpoint that refers to them.
    pub fn sync(&mut self) -> Result<()> {
        if !self.has_unsynced_contents {
            return Ok(());
        }
        self.file.set_len(self.index.length).io_context("write to", &self.dir)?;
        self.file.sync_data().io_context("write to", &self.dir)?;
        fs::write_atomic(&self.dir.join(INDEX_FILE), &serde_json::to_vec(&self.index)?)?;
        self.has_unsynced_contents = false;
        Ok(())
    }

    /// Saves the index, so that the contents outlast a kill, though perhaps not a power cut.
    pub fn save_index_unsynced(&self) -> Result<()> {
        let path = self.dir.join(INDEX_FILE);
        std::fs::write(&path, serde_json::to_vec(&self.index)?).io_context("write", &path)
    }

    /// Writes the content at `offset` to a new file.
    pub fn extract(&self, offset: u64, length: u64, destination: &Path) -> io::Result<()> {
        let mut pack = &self.file;
        pack.seek(SeekFrom::Start(offset))?;
        let copied_length = io::copy(&mut pack.take(length), &mut File::create_new(destination)?)?;
        if copied_length != length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(())
    }
}
