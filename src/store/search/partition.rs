//! Defines the groups into which documents are indexed.

use sha2::{Digest, Sha256};

/// The id of a group of documents that are indexed and searched together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Partition(pub(super) i64);

impl Partition {
    /// Returns the one partition that holds all skills.
    pub fn skills() -> Self {
        Self::from_key_parts(&["skills"])
    }

    /// Derives a partition's id from the SHA-256 digest of `parts`.
    pub fn from_key_parts(parts: &[&str]) -> Self {
        let digest = Sha256::digest(parts.join("\0"));
        let mut id_bytes = [0; size_of::<i64>()];
        id_bytes.copy_from_slice(&digest[..size_of::<i64>()]);
        Self(i64::from_be_bytes(id_bytes))
    }
}

/// A document's partition, and its number there.
pub(super) type DocumentKey = (Partition, i64);
