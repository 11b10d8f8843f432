//! Makes the Git diff of what a session has changed, and chooses the commit to compare with.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fmt::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use jiff::Timestamp;

use super::recorder::Recorder;
use crate::client::AppContext;
use crate::error::Result;
use crate::model::diff::{self, FileDiff};
use crate::model::mask::Secrets;
use crate::model::session::{self, Session};
use crate::model::{limits, text};
use crate::ops::sessions::SaveDiff;
use crate::sys::env::Env;
use crate::sys::fs;
use crate::sys::git::{GitRunner, Repository};

/// The size of the content that is stored for all files together, and for one file. Any other file
/// is listed with its counts.
const MAX_CONTENT_BYTES: usize = 4 << 20;
const MAX_FILE_BYTES: usize = 1 << 20;
/// The size of Git's output that is read.
const MAX_READ_BYTES: u64 = 32 << 20;
/// The size of the list of files, after which further ones are only counted.
const MAX_LIST_BYTES: usize = 2 << 20;
/// The size of the untracked files whose lines are counted.
const MAX_COUNTED_BYTES: u64 = 256 << 20;

/// The changes in a session's work tree.
pub struct Changes {
    /// The changes as a patch, with secrets masked.
    pub patch: String,
    /// The commit that was checked out when the patch was made, or else the empty tree.
    pub head_commit: String,
}

/// Returns the commit with which the session's changes are compared, for a turn that is about to
/// run in the current folder of `env`. Returns `None` outside a repository.
///
/// A worktree keeps the commit from which it was made. A session that works in the user's own
/// checkout keeps its base until someone else moves `HEAD` between two turns, for example with a
/// pull. The new `HEAD` then becomes the base, so that the agent is not credited with the commits
/// of others. `previous_head_commit` is the `HEAD` at the end of the last turn, if that is known.
pub async fn choose_base_commit(
    env: &Env,
    source_dir: &Path,
    session: &Session,
    previous_head_commit: Option<&str>,
) -> Result<Option<String>> {
    let has_worktree = session.settings.has_worktree;
    if has_worktree && session.base_commit.is_some() {
        return Ok(session.base_commit.clone());
    }
    let Some(source) = Repository::discover(source_dir) else { return Ok(None) };
    let git = GitRunner::for_repository(env, &source, source_dir).await?;
    if has_worktree {
        let branch = format!("refs/heads/{}", session::branch_name(&session.id));
        return git.first_line(&["merge-base", "HEAD", &branch]).await;
    }

    let head_commit = head_or_empty_tree(&git).await?;
    let is_same_folder = session.work_folder.as_deref().map(Path::new) == Some(source_dir);
    // If the last turn could not store its final `HEAD`, that turn may have moved `HEAD` itself.
    let was_moved_by_others = previous_head_commit.is_some_and(|previous| previous != head_commit);
    if is_same_folder && session.base_commit.is_some() && !was_moved_by_others {
        return Ok(session.base_commit.clone());
    }
    Ok(Some(head_commit))
}

/// Returns the commit that is checked out, or the empty tree in a repository with no commit.
async fn head_or_empty_tree(git: &GitRunner<'_>) -> Result<String> {
    let head_commit = git.head_commit().await?;
    git.commit_or_empty_tree(head_commit).await
}

/// Returns all that differs from the session's base commit, whether committed or not, in the whole
/// work tree around the current folder of `env`. Returns `None` outside a repository.
pub async fn since_base_commit(env: &Env, session: &Session) -> Result<Option<Changes>> {
    let Some(repository) = Repository::discover(env.cwd()?) else { return Ok(None) };
    let git = GitRunner::for_repository(env, &repository, &repository.root).await?;
    // The agent may have created the repository during this turn, so that there is no base.
    let base = git.commit_or_empty_tree(session.base_commit.clone()).await?;

    // Unlike `git diff`, `diff-index` ignores the user's display settings and never writes the
    // index.
    let args = [
        "-c",
        "core.quotePath=false",
        "-c",
        "core.bigFileThreshold=32m",
        "diff-index",
        "-z",
        "--numstat",
        "--patch",
        "--find-renames",
        "--ignore-submodules=dirty",
        &base,
        "--",
    ];
    // The end of every turn waits for these commands, so they run at the same time.
    let (tracked_changes, untracked_files, head_commit) = tokio::try_join!(
        git.run_limited(&args, MAX_READ_BYTES),
        git.paths(&["ls-files", "-z", "--others", "--exclude-standard"]),
        head_or_empty_tree(&git),
    )?;

    let mut files = tracked_files(&tracked_changes);
    let mut reader =
        NewFileReader { content_room: MAX_CONTENT_BYTES, count_room: MAX_COUNTED_BYTES };
    for name in untracked_files {
        files.extend(reader.read(&repository.root, name.as_os_str(), session.created_at));
    }
    Ok(Some(Changes { patch: fit_into_store(files, &env.secrets()), head_commit }))
}

/// Stores `patch` as the diff of the session that `recorder` records.
pub async fn save(app: &AppContext, recorder: &Recorder, patch: &str) -> Result<()> {
    let files = diff::split_by_file(patch).into_iter().map(str::to_owned).collect();
    let diff = fit_into_store(files, &app.env.secrets());
    recorder.wait_until_open().await?;
    app.call(SaveDiff { lease: recorder.lease().clone(), diff, head_commit: None }).await
}

/// Returns a diff as it is stored: masked, and without the content of its largest files if need be.
fn fit_into_store(mut files: Vec<String>, secrets: &Secrets) -> String {
    let mut smallest_first: Vec<_> = files.iter_mut().collect();
    smallest_first.sort_by_key(|text| text.len());
    let mut room = MAX_CONTENT_BYTES;
    for text in smallest_first {
        if text.len() <= room.min(MAX_FILE_BYTES) {
            room -= text.len();
        } else {
            let file = FileDiff::parse(text);
            *text = diff::omitted_file(&file.path, file.added_count, file.removed_count);
        }
    }

    let mut patch = String::new();
    for (index, text) in files.iter().enumerate() {
        if patch.len() + text.len() > MAX_CONTENT_BYTES + MAX_LIST_BYTES {
            let others = text::plural(files.len() - index, "more file");
            patch += &diff::omitted_file(&format!("({others})"), 0, 0);
            break;
        }
        patch += text;
    }
    secrets.mask(&mut patch);
    // NUL is replaced because PostgreSQL cannot store it in text.
    patch.replace('\0', "\u{fffd}")
}

/// Returns the text for each file in the output of `git diff -z --numstat --patch`. If that output
/// was cut, the files that it lacks still get their counts.
fn tracked_files(output: &[u8]) -> Vec<String> {
    let is_cut = output.len() as u64 >= MAX_READ_BYTES;
    let output = String::from_utf8_lossy(output);
    let (counts, patch) = output.split_once("\0\0").unwrap_or((&output, ""));
    let mut files: Vec<_> = diff::split_by_file(patch).into_iter().map(str::to_owned).collect();
    if !is_cut {
        return files;
    }
    files.pop();
    let whole_paths: BTreeSet<_> = files.iter().map(|text| FileDiff::parse(text).path).collect();
    let mut fields = counts.split('\0');
    while let Some(entry) = fields.next() {
        let [added, removed, path] = entry.splitn(3, '\t').collect::<Vec<_>>()[..] else {
            continue;
        };
        // The old and the new name of a renamed file follow as fields of their own.
        let path = if path.is_empty() { fields.nth(1).unwrap_or_default() } else { path };
        if !whole_paths.contains(path) {
            let [added, removed] = [added, removed].map(|count| count.parse().unwrap_or(0));
            files.push(diff::omitted_file(&text::one_line(path), added, removed));
        }
    }
    files
}

/// Reads untracked files, within limits for all of them together.
struct NewFileReader {
    content_room: usize,
    count_room: u64,
}

impl NewFileReader {
    /// Returns the patch that adds an untracked file, or `None` if the file is older than the session.
    ///
    /// An older file is not the session's work, and may be private. If the session has only moved
    /// such a file, the patch has the file's name but not its content.
    fn read(&mut self, root: &Path, name: &OsStr, session_start: Timestamp) -> Option<String> {
        let path = root.join(name);
        let metadata = path.symlink_metadata().ok()?;
        let session_start = (session_start.as_second(), session_start.subsec_nanosecond().into());
        let was_moved_or_written = (metadata.ctime(), metadata.ctime_nsec()) >= session_start;
        if !was_moved_or_written {
            return None;
        }

        let was_written = (metadata.mtime(), metadata.mtime_nsec()) >= session_start;
        let mut content = None;
        if was_written && metadata.is_file() && metadata.len() <= self.count_room {
            self.count_room -= metadata.len();
            content = fs::read_text(&path, limits::COUNTED_FILE_BYTES).ok();
        } else if let Ok(target) = path.read_link() {
            content = Some(target.to_string_lossy().into_owned());
        }
        let name = text::one_line(&name.to_string_lossy());
        let mut patch =
            format!("diff --git a/{name} b/{name}\nnew file mode {:o}\n", metadata.mode());
        let Some(content) = content else {
            return Some(
                patch + "Not shown: the file is very large, binary, or older than the session\n",
            );
        };
        let line_count = content.lines().count();
        if content.len() > self.content_room.min(MAX_FILE_BYTES) {
            return Some(diff::omitted_file(&name, line_count, 0));
        }
        self.content_room -= content.len();
        let _ = writeln!(patch, "@@ -0,0 +1,{line_count} @@");
        patch.extend(content.lines().map(|line| format!("+{line}\n")));
        Some(patch)
    }
}
