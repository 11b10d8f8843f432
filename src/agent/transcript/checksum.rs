//! Tells whether a file still starts with the bytes that have been read of it.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};

const BUFFER_BYTES: usize = 128 << 10;

/// The checksum of the start of a file.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct PrefixChecksum {
    crc: u32,
    /// The file's size and modification time when it was last seen to have this start. While those
    /// stay the same, a long file is not checked again for each of its excerpts.
    file_version: (u64, i64, i64),
}

impl PrefixChecksum {
    /// Returns whether this is the checksum of the first `length` bytes of `file`. If it is not, it
    /// becomes the checksum of no bytes.
    pub fn verify_or_reset(&mut self, file: &File, length: u64) -> io::Result<bool> {
        let metadata = file.metadata()?;
        let file_version = (metadata.len(), metadata.mtime(), metadata.mtime_nsec());
        let is_unchanged = file_version == self.file_version
            || (metadata.len() >= length && crc_of_start(file, length)? == self.crc);
        let crc = if is_unchanged { self.crc } else { 0 };
        *self = Self { crc, file_version };
        Ok(is_unchanged)
    }

    /// Adds the bytes that follow those which the checksum has.
    pub fn extend(&mut self, bytes: &[u8]) {
        let mut hasher = crc32fast::Hasher::new_with_initial(self.crc);
        hasher.update(bytes);
        self.crc = hasher.finalize();
    }
}

fn crc_of_start(mut file: &File, length: u64) -> io::Result<u32> {
    file.rewind()?;
    let mut input = BufReader::with_capacity(BUFFER_BYTES, file).take(length);
    let mut hasher = crc32fast::Hasher::new();
    while let bytes @ [_, ..] = input.fill_buf()? {
        hasher.update(bytes);
        let length = bytes.len();
        input.consume(length);
    }
    Ok(hasher.finalize())
}
