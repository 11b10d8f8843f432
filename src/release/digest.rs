//! Computes and compares SHA-256 digests, and parses the output of `sha256sum`.

use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::str::FromStr;

use sha2::{Digest as _, Sha256};

use crate::error::{Error, IoContext, Result};
use crate::sys::process::PROC_SELF_EXE;

const READ_BUFFER_BYTES: usize = 64 * 1024;

/// A SHA-256 digest. Its text form is hexadecimal, and may be parsed with a `sha256:` prefix.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Digest([u8; 32]);

impl Digest {
    /// Computes the digest of `bytes`.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    /// Computes the digest of a file, without loading the whole file into memory.
    pub fn from_file(path: &Path) -> Result<Self> {
        let file = File::open(path).io_context("read", path)?;
        let mut reader = BufReader::with_capacity(READ_BUFFER_BYTES, file);
        let mut hasher = Sha256::new();
        loop {
            let chunk = reader.fill_buf().io_context("read", path)?;
            if chunk.is_empty() {
                return Ok(Self(hasher.finalize().into()));
            }
            hasher.update(chunk);
            let length = chunk.len();
            reader.consume(length);
        }
    }

    /// Computes the digest of the running binary.
    pub fn from_current_exe() -> Result<Self> {
        Self::from_file(PROC_SELF_EXE.as_ref())
    }

    /// Parses the output of `sha256sum` into digests and file names. Malformed lines are skipped.
    pub fn parse_checksums(checksums: &str) -> impl Iterator<Item = (Self, &str)> {
        checksums.lines().filter_map(|line| {
            let (hex_digits, rest) = line.split_once(' ')?;
            let digest = hex_digits.parse().ok()?;
            // The name follows a second space in text mode, and a `*` in binary mode.
            let file_name = rest.trim_start_matches([' ', '*']);
            Some((digest, file_name))
        })
    }

    /// Fails unless this digest equals `expected`. For the error message, `subject` names what was
    /// hashed, and `source` names where `expected` comes from.
    pub fn ensure_matches(self, expected: Self, subject: &str, source: &str) -> Result<()> {
        if self == expected {
            return Ok(());
        }
        let message = format!("{subject} has the SHA-256 {self}, but {source} says {expected}");
        Err(Error::invalid(message))
    }
}

impl From<[u8; 32]> for Digest {
    fn from(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }
}

impl FromStr for Digest {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let hex_digits = text.trim().trim_start_matches("sha256:");
        let mut bytes = [0; 32];
        hex::decode_to_slice(hex_digits, &mut bytes).map_err(|_| {
            Error::invalid("a SHA-256 is 64 hexadecimal digits")
                .hint("copy it from `sha256sum FILE`, without the name")
        })?;
        Ok(Self(bytes))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // `pad` honours a precision, so that `{digest:.12}` prints a short prefix.
        f.pad(&hex::encode(self.0))
    }
}
