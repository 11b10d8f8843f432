//! A SHA-256 digest, and the lines in which `sha256sum` writes them.

use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::str::FromStr;

use sha2::{Digest as _, Sha256};

use crate::error::{Error, IoContext, Result};
use crate::sys::process::PROC_SELF_EXE;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Digest([u8; 32]);

impl Digest {
    pub fn from_bytes(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    pub fn from_file(path: &Path) -> Result<Self> {
        let (mut file, mut hasher) = (
            BufReader::with_capacity(1 << 16, File::open(path).io_context("read", path)?),
            Sha256::new(),
        );
        while let piece @ [_, ..] = file.fill_buf().io_context("read", path)? {
            hasher.update(piece);
            let length = piece.len();
            file.consume(length);
        }
        Ok(Self(hasher.finalize().into()))
    }

    pub fn from_current_exe() -> Result<Self> {
        Self::from_file(PROC_SELF_EXE.as_ref())
    }

    /// Each line's digest and file name.
    pub fn parse_checksums(sums: &str) -> impl Iterator<Item = (Self, &str)> {
        sums.lines().filter_map(|line| {
            let (digest, name) = line.split_once(' ')?;
            Some((digest.parse().ok()?, name.trim_start_matches([' ', '*'])))
        })
    }

    /// `self` is that of `subject`, and `wanted` comes from `source`.
    pub fn ensure_matches(self, wanted: Self, subject: &str, source: &str) -> Result<()> {
        if self == wanted {
            return Ok(());
        }
        Err(Error::invalid(format!("{subject} has the SHA-256 {self}, but {source} says {wanted}")))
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
        let mut digest = [0; 32];
        hex::decode_to_slice(text.trim().trim_start_matches("sha256:"), &mut digest).map_err(
            |_| {
                Error::invalid("a SHA-256 is 64 hexadecimal digits")
                    .hint("copy it from `sha256sum FILE`, without the name")
            },
        )?;
        Ok(Self(digest))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(self.0))
    }
}
