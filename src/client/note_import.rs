//! Stores the notes of files, in place of those that an earlier import took from them.

use std::fmt;

use serde::Serialize;

use super::BackendClient;
use crate::error::Result;
use crate::model::memory::{MemoryScope, NewNote};
use crate::model::text;
use crate::ops::memory::{ForgetRemovedNotes, RememberAll};

/// The number of notes, and the size of their text, at which a transaction is full. It then takes about
/// a fifth of a second, so running agents hardly have to wait for an import.
const BATCH_NOTES: usize = 8192;
const BATCH_BYTES: usize = 1 << 20;

/// The notes of one file.
pub struct NoteFile {
    /// The file's path as it is shown.
    pub name: String,
    /// The name under which the notes are stored, if they replace those of an earlier import.
    pub source: Option<String>,
    pub notes: Vec<NewNote>,
}

/// The result of importing one file, as `--json` prints it.
#[derive(Serialize)]
pub struct ImportedFile {
    name: String,
    /// The number of notes in the file.
    notes: usize,
    /// The number of those notes that were not already stored.
    pub new: usize,
    /// The number of notes that were forgotten because the file no longer has them.
    pub removed: usize,
}

impl fmt::Display for ImportedFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, notes, new, removed } = self;
        write!(f, "{name}: {}, {new} new", text::plural(*notes, "note"))?;
        if *removed > 0 {
            write!(f, ", {removed} no longer there")?;
        }
        Ok(())
    }
}

/// Stores the notes of `files`, which are masked and normalized, in place of their earlier ones in `scope`.
pub async fn store(
    client: &BackendClient<'_>,
    files: Vec<NoteFile>,
    scope: MemoryScope,
) -> Result<Vec<ImportedFile>> {
    // All removals come first, so that a note which has moved from one file to another is kept.
    let mut removed_counts = Vec::new();
    for file in &files {
        removed_counts.push(forget_removed(client, file, scope).await?);
    }
    let mut report = Vec::new();
    for (file, removed) in files.iter().zip(removed_counts) {
        report.push(add(client, file, removed).await?);
    }
    Ok(report)
}

/// Forgets the notes that an earlier import took from `file`, and that it no longer has. Returns
/// their number.
pub async fn forget_removed(
    client: &BackendClient<'_>,
    file: &NoteFile,
    scope: MemoryScope,
) -> Result<usize> {
    let Some(source) = file.source.clone() else { return Ok(0) };
    let current_digests = file.notes.iter().map(|note| text::short_digest([&note.text])).collect();
    client.call(ForgetRemovedNotes { source, scope, current_digests }).await
}

/// Stores the notes of `file`. `removed` is what [`forget_removed`] has returned for it.
pub async fn add(
    client: &BackendClient<'_>,
    file: &NoteFile,
    removed: usize,
) -> Result<ImportedFile> {
    let mut new = 0;
    for batch in split_into_batches(&file.notes) {
        new +=
            client.call(RememberAll { notes: batch.to_vec(), source: file.source.clone() }).await?;
    }
    Ok(ImportedFile { name: file.name.clone(), notes: file.notes.len(), new, removed })
}

fn split_into_batches(notes: &[NewNote]) -> impl Iterator<Item = &[NewNote]> {
    let mut note_count = 0;
    let mut text_bytes = 0;
    notes.split_inclusive(move |note| {
        note_count += 1;
        text_bytes += note.text.len();
        let is_full = note_count >= BATCH_NOTES || text_bytes >= BATCH_BYTES;
        if is_full {
            note_count = 0;
            text_bytes = 0;
        }
        is_full
    })
}
