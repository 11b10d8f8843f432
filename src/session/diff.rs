//! The Git diff of a session's folder.

use std::ffi::OsStr;
use std::fmt::Write;

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::error::Result;
use crate::model::session::Session;
use crate::model::{limits, text};
use crate::sys::env::Env;
use crate::sys::fs;
use crate::sys::git::{GitRunner, Repository};

const DIFF_BYTES: usize = 512 << 10;
const NEW_FILE_BYTES: u64 = 64 << 10;

/// What is not committed, and for a worktree also what is on its branch alone. `None` outside a repository.
pub async fn diff(env: &Env, session: &Session) -> Result<Option<String>> {
    let folder = env.cwd()?;
    let Some(repository) = Repository::discover(folder) else { return Ok(None) };
    let git = GitRunner::for_repository(env, &repository, folder).await?;
    let mut base = git.resolve_commit("HEAD").await?;
    if base.is_some() && session.settings.has_worktree {
        base = git.first_line(&["merge-base", "HEAD", "main-worktree/HEAD"]).await?;
    }
    let base = git.commit_or_empty_tree(base).await?;
    // Unlike `git diff`, this one heeds no settings for people, and never writes the index.
    let command = ["-c", "core.quotePath=false", "-c", "core.bigFileThreshold=1m", "diff-index"];
    let options = ["--patch", "--find-renames", "--ignore-submodules=dirty", &base, "--", "."];
    // Twice what is shown, so that no secret is cut in two before it is masked.
    let changed =
        git.run_limited(&[&command[..], &options].concat(), 2 * DIFF_BYTES as u64).await?;
    let mut diff = String::from_utf8_lossy(&changed).into_owned();
    for name in
        git.paths(&["ls-files", "-z", "--others", "--exclude-standard", "--full-name"]).await?
    {
        if diff.len() <= DIFF_BYTES {
            diff.extend(new_file(&repository.root, name.as_os_str(), session));
        }
    }
    env.secrets().mask(&mut diff);
    if diff.len() > DIFF_BYTES {
        diff.truncate(diff.floor_char_boundary(DIFF_BYTES));
        diff.push_str("\n\\ The rest is too long to show. Run `git diff` in the folder.\n");
    }
    Ok(Some(diff.replace('\0', "\u{fffd}")))
}

/// What was written before the session is none of its work, and may be private. If it was only moved, it is named.
fn new_file(root: &Path, name: &OsStr, session: &Session) -> Option<String> {
    let (path, name) = (root.join(name), text::one_line(&name.to_string_lossy()));
    let since = (session.created_at.as_second(), session.created_at.subsec_nanosecond().into());
    let file =
        path.symlink_metadata().ok().filter(|file| (file.ctime(), file.ctime_nsec()) >= since)?;
    let is_shown = file.is_file()
        && file.len() <= NEW_FILE_BYTES
        && (file.mtime(), file.mtime_nsec()) >= since;
    let mut diff = format!("diff --git a/{name} b/{name}\nnew file mode {:o}\n", file.mode());
    match is_shown.then(|| fs::read_text(&path, limits::CONFIG_FILE_BYTES).ok()).flatten() {
        Some(text) => {
            let _ = writeln!(diff, "@@ -0,0 +1,{} @@", text.lines().count());
            diff.extend(text.lines().map(|line| format!("+{line}\n")));
        }
        None => diff.push_str("Not shown: it is large, no text, or older than the session\n"),
    }
    Some(diff)
}
