//! Git, as a worker runs it: for worktrees, and for the diff of a session's folder.

use std::ffi::OsStr;
use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::error::{Error, Result};
use crate::model::session::Session;
use crate::model::{limits, text};
use crate::sys::env::Env;
use crate::sys::git::{Repository, isolate};
use crate::sys::{fs, guard};

const DIFF_BYTES: usize = 512 << 10;
const NEW_FILE_BYTES: u64 = 64 << 10;

/// Under a guard, as Git runs hooks and filters.
pub async fn run(env: &Env, folder: &Path, args: &[&str], max_bytes: u64) -> Result<Vec<u8>> {
    let mut git = guard::command("git".as_ref());
    // Our looking must not hold the index while the agent wants it.
    git.env_clear().envs(env.vars()).env("GIT_OPTIONAL_LOCKS", "0");
    let ran = guard::output(isolate(&mut git).args(args).current_dir(folder), max_bytes).await;
    ran.map_err(|cause| Error::failed(format!("Git failed in {}: {cause}", folder.display())))
}

/// What is not committed, and for a worktree also what is on its branch alone. `None` outside a repository.
pub async fn diff(env: &Env, session: &Session) -> Result<Option<String>> {
    let folder = env.cwd()?;
    let Some(repository) = Repository::around(folder) else { return Ok(None) };
    // Twice what is shown, so that no secret is cut in two before it is masked.
    let git = async |args: &[&str]| run(env, folder, args, 2 * DIFF_BYTES as u64).await;
    let line = async |args: &[&str]| {
        git(args).await.map(|line| String::from_utf8_lossy(&line).trim().to_owned())
    };
    let since = if session.plan.has_worktree { "main-worktree/HEAD" } else { "HEAD" };
    let base = match line(&["merge-base", "HEAD", since]).await {
        Ok(commit) => commit,
        // Before the first commit, it is the empty tree.
        Err(_) => line(&["hash-object", "-t", "tree", "/dev/null"]).await?,
    };
    // Unlike `git diff`, this one heeds no settings for people, and never writes the index.
    let settings = ["-c", "core.quotePath=false", "-c", "core.bigFileThreshold=1m"];
    let changed =
        git(&[&settings[..], &["diff-index", "--patch", "--find-renames", &base, "--", "."]]
            .concat())
        .await?;
    let mut diff = String::from_utf8_lossy(&changed).into_owned();

    let untracked =
        git(&["ls-files", "-z", "--others", "--exclude-standard", "--full-name"]).await?;
    for name in
        untracked.split(|byte| *byte == 0).filter(|name| !name.is_empty()).map(OsStr::from_bytes)
    {
        if diff.len() <= DIFF_BYTES {
            diff.extend(new_file(&repository.root, name, session));
        }
    }
    env.secrets().hide(&mut diff);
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
    match is_shown.then(|| fs::read_text(&path, limits::CONFIG).ok()).flatten() {
        Some(text) => {
            let _ = writeln!(diff, "@@ -0,0 +1,{} @@", text.lines().count());
            diff.extend(text.lines().map(|line| format!("+{line}\n")));
        }
        None => diff.push_str("Not shown: it is large, no text, or older than the session\n"),
    }
    Some(diff)
}
