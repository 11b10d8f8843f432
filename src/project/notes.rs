//! Reads the team's notes from the work tree, so that they always are those of the checked-out branch.

use std::path::Path;

use super::Project;
use super::file::MarkdownPath;
use crate::client::BackendClient;
use crate::error::Result;
use crate::model::mask::Secrets;
use crate::model::memory::{Memory, MemoryScope};
use crate::model::prompt_match::WeighedPrompt;
use crate::model::{bm25, limits, note_file, text, tokenizer};
use crate::ops::memory::Recall;
use crate::sys::fs;
use crate::sys::markdown_imports::{self, MarkdownFile};

/// The author that a note from a team's file shows.
const TEAM_AUTHOR: &str = "team";

impl Project<'_> {
    /// Searches the stored notes and those of the team together, and returns the best match first.
    pub async fn recall(&self, client: &BackendClient<'_>, request: Recall) -> Result<Vec<Memory>> {
        let query = request.query.clone();
        let limit = request.limit as usize;
        let mut stored = client.call(request).await?;
        let team_notes = self.replace_imported_copies(&mut stored)?;
        let mut notes = bm25::merge(stored, team_notes, &query, searchable_text);
        notes.truncate(limit);
        self.mask(&mut notes);
        Ok(notes)
    }

    /// Merges the team's notes that match `prompt` strongly into the `stored` ones that do.
    pub fn add_notes_for_prompt(
        &self,
        mut stored: Vec<Memory>,
        prompt: &str,
    ) -> Result<Vec<Memory>> {
        let team_notes = self.replace_imported_copies(&mut stored)?;
        let to_terms = |note| tokenizer::tokenize_document(&searchable_text(note));
        let documents: Vec<_> = team_notes.iter().map(to_terms).collect();
        let weighed = WeighedPrompt::among(prompt, &documents);
        let pairs = team_notes.into_iter().zip(&documents);
        let strong = pairs.filter(|(_, terms)| weighed.matches_strongly(terms, None));
        Ok(bm25::merge(stored, strong.map(|(note, _)| note).collect(), prompt, searchable_text))
    }

    /// Returns the team's notes, and takes their imported copies out of `stored`, as those may be from
    /// another branch.
    fn replace_imported_copies(&self, stored: &mut Vec<Memory>) -> Result<Vec<Memory>> {
        let mut team_notes = Vec::new();
        for file in self.note_files()? {
            let source = Some(self.source_name(&file.path));
            stored.retain(|note| note.source != source);
            team_notes.extend(self.parse_notes(&file)?);
        }
        Ok(team_notes)
    }

    /// Returns the files of the team's notes, with the files that those import.
    pub fn note_files(&self) -> Result<Vec<MarkdownFile>> {
        let mut files: Vec<MarkdownFile> = Vec::new();
        for path in &self.file.notes {
            for file in self.read_markdown(path)? {
                if files.iter().all(|earlier| earlier.path != file.path) {
                    files.push(file);
                }
            }
            limits::TEAM_NOTES_BYTES.check(files.iter().map(|file| file.text.len()).sum())?;
        }
        Ok(files)
    }

    /// Returns the first notes of `files`, with their secrets masked. They are at least `min_bytes`
    /// long together, unless there are no more.
    pub fn first_notes(&self, files: Vec<MarkdownFile>, min_bytes: usize) -> Result<Vec<Memory>> {
        let mut notes = Vec::new();
        let mut remaining_bytes = min_bytes;
        for mut file in files {
            // A heading starts a new note, so the file can be cut before one.
            let start = file.text.ceil_char_boundary(remaining_bytes);
            let end =
                file.text[start..].find("\n\n#").map_or(file.text.len(), |offset| start + offset);
            file.text.truncate(end);
            notes.extend(self.parse_notes(&file)?);
            remaining_bytes = remaining_bytes.saturating_sub(end);
            if remaining_bytes == 0 {
                break;
            }
        }
        self.mask(&mut notes);
        Ok(notes)
    }

    /// Returns the name under which notes from the file at `path`, which has no links, are stored for
    /// this workspace. It is the same in every checkout.
    pub fn source_name(&self, path: &Path) -> String {
        match path.strip_prefix(&self.work_tree) {
            Ok(path_in_project) => path_in_project.display().to_string(),
            Err(_) => self.app.env.abbreviate_home(path),
        }
    }

    /// Reads a file that the project file names, with the Markdown files of the repository that it
    /// imports.
    pub(super) fn read_markdown(
        &self,
        MarkdownPath(path): &MarkdownPath,
    ) -> Result<Vec<MarkdownFile>> {
        let may_follow = |path: &Path| self.is_own_markdown(path);
        markdown_imports::read(
            &self.app.env,
            &self.dir.join(path),
            limits::TEAM_NOTES_BYTES,
            &may_follow,
        )
    }

    /// Returns whether `path`, which has no links, is a Markdown file in the work tree.
    pub(super) fn is_own_markdown(&self, path: &Path) -> bool {
        path.starts_with(&self.work_tree) && note_file::is_markdown(path) && path.is_file()
    }

    fn parse_notes(&self, file: &MarkdownFile) -> Result<Vec<Memory>> {
        let source = self.source_name(&file.path);
        let created_at = fs::modified_at(&file.path).try_into().unwrap_or_default();
        let mut memories = Vec::new();
        for note in
            note_file::split_markdown(&file.text).map_err(|error| error.with_context(&source))?
        {
            // One block that is too large must not keep every other note from being found.
            let note = note.inspect_err(|error| tracing::warn!("left out of {source}: {error}"));
            let Ok(note) = note else { continue };
            memories.push(Memory {
                id: text::short_digest([&source, &note.text]).parse()?,
                text: note.text,
                scope: MemoryScope::Workspace,
                tags: note.tags,
                pinned: false,
                author: TEAM_AUTHOR.to_owned(),
                agent: None,
                created_at,
                forgotten_at: None,
                replaced_by: None,
                source: Some(source.clone()),
            });
        }
        Ok(memories)
    }

    fn mask(&self, notes: &mut [Memory]) {
        if !self.file.notes.is_empty() {
            let secrets: Secrets = self.app.env.secrets();
            for note in notes {
                secrets.mask(&mut note.text);
            }
        }
    }
}

fn searchable_text(note: &Memory) -> String {
    note.tags.iter().fold(note.text.clone(), |text, tag| text + " " + tag)
}
