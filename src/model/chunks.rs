//! Splits a skill's files into chunks, so that no row in the store and no response from a server
//! is large.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::skill::{SkillFileData, SkillFiles};

/// The maximum size of a chunk. Migration 002 splits the files in an older store at the same size.
const MAX_CHUNK_BYTES: usize = 256 * 1024;

/// The chunks of one or more files. The chunks of each file are in order.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct FileChunks(pub Vec<FileChunk>);

/// One part of a file's content, together with the file's path and mode.
#[derive(Debug, Serialize, Deserialize)]
pub struct FileChunk {
    pub path: String,
    pub executable: bool,
    #[serde(serialize_with = "to_base64", deserialize_with = "from_base64")]
    pub content: Vec<u8>,
}

/// Splits a file's content into chunks. An empty file has one empty chunk.
pub fn split(content: &[u8]) -> impl Iterator<Item = &[u8]> {
    let chunk_count = content.len().div_ceil(MAX_CHUNK_BYTES).max(1);
    (0..chunk_count).map(move |index| {
        let start = index * MAX_CHUNK_BYTES;
        let end = content.len().min(start + MAX_CHUNK_BYTES);
        &content[start..end]
    })
}

impl FileChunks {
    /// Joins the chunks, which must all belong to one file, and returns that file's content.
    pub fn concat(self) -> Vec<u8> {
        self.0.into_iter().flat_map(|chunk| chunk.content).collect()
    }
}

impl From<&SkillFiles> for FileChunks {
    fn from(files: &SkillFiles) -> Self {
        let mut chunks = Vec::new();
        for (path, file) in &files.0 {
            for content in split(&file.content) {
                chunks.push(FileChunk {
                    path: path.clone(),
                    executable: file.executable,
                    content: content.to_vec(),
                });
            }
        }
        Self(chunks)
    }
}

impl From<FileChunks> for SkillFiles {
    fn from(FileChunks(chunks): FileChunks) -> Self {
        let mut files = Self::default();
        // Allocate each file at its final size first, so that it is not copied as it grows.
        for file_chunks in chunks.chunk_by(|a, b| a.path == b.path) {
            let first_chunk = &file_chunks[0];
            let size = file_chunks.iter().map(|chunk| chunk.content.len()).sum();
            let content = Vec::with_capacity(size);
            let file = SkillFileData { content, executable: first_chunk.executable };
            files.0.insert(first_chunk.path.clone(), file);
        }
        for chunk in chunks {
            if let Some(file) = files.0.get_mut(&chunk.path) {
                file.content.extend(chunk.content);
            }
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
    fn files_of_any_size_survive_a_round_trip() {
        for size in [0, 1, MAX_CHUNK_BYTES, 2 * MAX_CHUNK_BYTES + 1] {
            // The pattern repeats with a prime period, so that no two chunks are the same.
            let content: Vec<u8> = (0..size).map(|index| (index % 251) as u8).collect();
            let files = SkillFiles::default().with_file("a", content).with_file("b", "text");
            let json = serde_json::to_string(&FileChunks::from(&files)).unwrap();
            let chunks: FileChunks = serde_json::from_str(&json).unwrap();
            assert!(SkillFiles::from(chunks) == files, "{size}");
        }
    }
}
