//! A skill's files cut into pieces, so that no row of the store and no answer of a server is large.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::skill::{SkillFileData, SkillFiles};

/// Migration 002 cuts the files that were stored before it to the same size.
const PIECE_BYTES: usize = 256 << 10;

/// The pieces of each file are in order.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct FileChunks(pub Vec<FileChunk>);

#[derive(Debug, Serialize, Deserialize)]
pub struct FileChunk {
    pub path: String,
    pub executable: bool,
    #[serde(serialize_with = "to_base64", deserialize_with = "from_base64")]
    pub content: Vec<u8>,
}

/// Cuts a file's content. An empty file has one empty piece.
pub fn split(content: &[u8]) -> impl Iterator<Item = &[u8]> {
    content.chunks(PIECE_BYTES).chain(content.is_empty().then_some(content))
}

impl FileChunks {
    /// Returns the content, for the pieces of a single file.
    pub fn concat(self) -> Vec<u8> {
        self.0.into_iter().flat_map(|piece| piece.content).collect()
    }
}

impl From<&SkillFiles> for FileChunks {
    fn from(files: &SkillFiles) -> Self {
        let mut pieces = Vec::new();
        for (path, SkillFileData { content, executable }) in &files.0 {
            let piece = |content: &[u8]| FileChunk {
                path: path.clone(),
                executable: *executable,
                content: content.to_vec(),
            };
            pieces.extend(split(content).map(piece));
        }
        Self(pieces)
    }
}

impl From<FileChunks> for SkillFiles {
    fn from(FileChunks(pieces): FileChunks) -> Self {
        let mut files = Self::default();
        // With its size known, a large file is not copied as it grows.
        for group in pieces.chunk_by(|a, b| a.path == b.path) {
            let content = Vec::with_capacity(group.iter().map(|piece| piece.content.len()).sum());
            files.0.insert(
                group[0].path.clone(),
                SkillFileData { content, executable: group[0].executable },
            );
        }
        for piece in pieces {
            files.0.entry(piece.path).and_modify(|file| file.content.extend(piece.content));
        }
        files
    }
}

fn to_base64<S: Serializer>(content: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&BASE64_STANDARD.encode(content))
}

fn from_base64<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
    BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(D::Error::custom)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_of_any_size_come_back_whole() {
        for size in [0, 1, PIECE_BYTES, 2 * PIECE_BYTES + 1] {
            let content: Vec<u8> = (0..size).map(|at| (at % 251) as u8).collect();
            let files = SkillFiles::default().with_file("a", content).with_file("b", "text");
            let json = serde_json::to_string(&FileChunks::from(&files)).unwrap();
            assert!(
                SkillFiles::from(serde_json::from_str::<FileChunks>(&json).unwrap()) == files,
                "{size}"
            );
        }
    }
}
