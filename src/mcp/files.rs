//! The tool that gives the user a file.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::session;
use super::tool::{Tool, ToolContext, ToolEffect};
use crate::backend::AppContext;
use crate::error::{Error, ErrorKind, IoContext, Result};
use crate::model::{limits, tool_names};
use crate::ops::files::{FileContent, SendFile};
use crate::sys::{self, fs, git};

#[derive(Deserialize, JsonSchema)]
pub struct SendFileToUser {
    /// A file in the work tree or the temporary folder, of up to 25 MiB.
    path: PathBuf,
}

impl Tool for SendFileToUser {
    const NAME: &'static str = tool_names::SEND_FILE_TO_USER;
    const DESCRIPTION: &'static str = "Give the user a file, such as a report or a screenshot. \
                                       They may be on another machine, where a path or a window \
                                       that you open does not reach them.";
    const EFFECT: ToolEffect = ToolEffect::Additive;

    async fn call(self, desk: &ToolContext<'_>) -> Result<Value> {
        let (site, _) = desk.local.ok_or_else(|| {
            Error::invalid("the server cannot read files on your machine")
                .hint("start the agent through `cyborgy`")
        })?;
        let path = site.env.cwd()?.join(self.path);
        let content = read(&path, site)?;
        let ((session, key), id) = (session::current_id_and_lease_key(desk).await?, sys::new_id()?);
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let sent = json!({"id": id, "name": name, "size": content.len(), "session": session,
        "where": format!(
            "under \"Files from AI\" in the web app, or by `{} files get {id}`",
            site.profile.program(),
        )});
        desk.client
            .call(SendFile { id, session, lease_key: key, name, content: FileContent(content) })
            .await
            .map(|()| sent)
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(transparent)]
#[schemars(inline)]
pub struct ShowFile(SendFileToUser);

impl Tool for ShowFile {
    const NAME: &'static str = tool_names::SHOW_FILE;
    const DESCRIPTION: &'static str = "Deprecated: use `send_file_to_user`, which does the same.";
    const EFFECT: ToolEffect = ToolEffect::Additive;

    async fn call(self, desk: &ToolContext<'_>) -> Result<Value> {
        self.0.call(desk).await
    }
}

/// Nobody is asked before this tool runs, so it must not be a way to any file that the user can read.
fn read(path: &Path, site: &AppContext) -> Result<Vec<u8>> {
    // We judge the file that we hold, so that no link can be swapped in between. Holding it does not open it.
    let held = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
        .map(File::from)
        .io_context("read", path)?;
    let handle = PathBuf::from(format!("/proc/self/fd/{}", held.as_raw_fd()));
    let (real, metadata) =
        (handle.read_link().io_context("read", path)?, held.metadata().io_context("read", path)?);

    let (tree, temporary) = (git::project_root(site.env.cwd()?), site.env.temp_dir());
    let is_in = |folder: &Path| real.starts_with(fs::canonicalize_lenient(folder));
    // A home may lie inside either, and its hidden folders hold keys.
    let home = site.env.user_home().map(fs::canonicalize_lenient).unwrap_or_default();
    let is_hidden_in_home =
        real.strip_prefix(&home).is_ok_and(|below| below.to_string_lossy().starts_with('.'));
    let is_open = |folder: &Path| {
        is_in(folder) && !(is_hidden_in_home && home.starts_with(fs::canonicalize_lenient(folder)))
    };
    if !(is_open(&tree) || is_open(&temporary)) || is_in(&site.dirs.home) {
        return Err(Error::new(
            ErrorKind::Forbidden,
            format!(
                "{} is outside the work tree and the temporary folder, or private",
                path.display()
            ),
        )
        .hint(format!("copy it into {} or {} first", tree.display(), temporary.display())));
    }
    if !metadata.is_file() {
        return Err(Error::invalid(format!("{} is not a regular file", path.display()))
            .hint("send one file, such as an archive"));
    }
    limits::SENT_FILE_BYTES
        .check(metadata.len() as usize)
        .map_err(|error| error.with_context(path.display()))?;
    fs::read_limited(File::open(&handle).io_context("read", path)?, path, limits::SENT_FILE_BYTES)
}
