//! Makes the Git diff of what a session has changed, and chooses the commit to compare with.

use std::ffi::OsStr;
use std::fmt::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use jiff::Timestamp;

use crate::error::Result;
use crate::model::session::{self, Session};
use crate::model::{limits, text};
use crate::sys::env::Env;
use crate::sys::fs;
use crate::sys::git::{GitRunner, Repository};

const MAX_DIFF_BYTES: usize = 512 << 10;
/// The size up to which the content of an untracked file is shown.
const MAX_NEW_FILE_BYTES: u64 = 64 << 10;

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
        "core.bigFileThreshold=1m",
        "diff-index",
        "--patch",
        "--find-renames",
        "--ignore-submodules=dirty",
        &base,
        "--",
    ];
    // Twice as much is read as is shown, so that no secret is cut in two before it is masked.
    let max_read_bytes = 2 * MAX_DIFF_BYTES as u64;
    // The end of every turn waits for these commands, so they run at the same time.
    let (tracked_changes, untracked_files, head_commit) = tokio::try_join!(
        git.run_limited(&args, max_read_bytes),
        git.paths(&["ls-files", "-z", "--others", "--exclude-standard"]),
        head_or_empty_tree(&git),
    )?;

    let mut patch = String::from_utf8_lossy(&tracked_changes).into_owned();
    for name in untracked_files {
        if patch.len() > MAX_DIFF_BYTES {
            break;
        }
        patch.extend(new_file_patch(&repository.root, name.as_os_str(), session.created_at));
    }

    env.secrets().mask(&mut patch);
    if patch.len() > MAX_DIFF_BYTES {
        patch.truncate(patch.floor_char_boundary(MAX_DIFF_BYTES));
        patch.push_str("\n\\ The rest is too long to show. Run `git diff` in the folder.\n");
    }
    // NUL is replaced because PostgreSQL cannot store it in text.
    Ok(Some(Changes { patch: patch.replace('\0', "\u{fffd}"), head_commit }))
}

/// Returns the patch that adds an untracked file, or `None` if the file is older than the session.
///
/// An older file is not the session's work, and may be private. If the session has only moved
/// such a file, the patch has the file's name but not its content.
fn new_file_patch(root: &Path, name: &OsStr, session_start: Timestamp) -> Option<String> {
    let path = root.join(name);
    let metadata = path.symlink_metadata().ok()?;
    let session_start = (session_start.as_second(), session_start.subsec_nanosecond().into());
    let was_moved_or_written = (metadata.ctime(), metadata.ctime_nsec()) >= session_start;
    if !was_moved_or_written {
        return None;
    }

    let was_written = (metadata.mtime(), metadata.mtime_nsec()) >= session_start;
    let is_shown = was_written && metadata.is_file() && metadata.len() <= MAX_NEW_FILE_BYTES;
    let content =
        if is_shown { fs::read_text(&path, limits::CONFIG_FILE_BYTES).ok() } else { None };

    let name = text::one_line(&name.to_string_lossy());
    let mut patch = format!("diff --git a/{name} b/{name}\nnew file mode {:o}\n", metadata.mode());
    match content {
        Some(content) => {
            let _ = writeln!(patch, "@@ -0,0 +1,{} @@", content.lines().count());
            patch.extend(content.lines().map(|line| format!("+{line}\n")));
        }
        None => patch.push_str("Not shown: the file is large, binary, or older than the session\n"),
    }
    Some(patch)
}
