//! Defines the tool with which an agent sends a file to the user, and its deprecated alias.

use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::session;
use super::tool::{Tool, ToolContext, ToolEffect};
use crate::client::AppContext;
use crate::error::{Error, ErrorKind, IoContext, Result};
use crate::model::ids::FileId;
use crate::model::{limits, tool_names};
use crate::ops::files::{FileContent, SendFile};
use crate::sys::pinned_file::PinnedFile;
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

    async fn call(self, context: &ToolContext<'_>) -> Result<Value> {
        let Some((app, _)) = context.local else {
            return Err(Error::invalid("the server cannot read files on your machine")
                .hint("start the agent through `cyborgy`"));
        };
        let path = app.env.cwd()?.join(self.path);
        let content = read_sendable_file(&path, app)?;
        let (session, lease_key) = session::current_id_and_lease_key(context).await?;
        let id: FileId = sys::new_id()?.parse()?;
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();

        let location = format!(
            "under \"Files from AI\" in the web app, or by `{} files get {id}`",
            app.profile.program(),
        );
        let output = json!({
            "id": id,
            "name": name,
            "size": content.len(),
            "session": session,
            "where": location,
        });
        let request = SendFile { id, session, lease_key, name, content: FileContent(content) };
        context.client.call(request).await?;
        Ok(output)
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

    async fn call(self, context: &ToolContext<'_>) -> Result<Value> {
        self.0.call(context).await
    }
}

/// Reads the file at `path`, if it is a regular file that an agent is allowed to send.
fn read_sendable_file(path: &Path, app: &AppContext) -> Result<Vec<u8>> {
    // The checks and the read all go through one descriptor, so that a symlink cannot be swapped in
    // between them.
    let pinned_file = PinnedFile::new(path).io_context("read", path)?;
    let real_path = pinned_file.real_path().io_context("read", path)?;
    let metadata = pinned_file.metadata().io_context("read", path)?;

    check_location(path, &real_path, app)?;
    if !metadata.is_file() {
        return Err(Error::invalid(format!("{} is not a regular file", path.display()))
            .hint("send one file, such as an archive"));
    }
    limits::SENT_FILE_BYTES
        .check(metadata.len() as usize)
        .map_err(|error| error.with_context(path.display()))?;

    let file = pinned_file.open().io_context("read", path)?;
    fs::read_limited(file, path, limits::SENT_FILE_BYTES)
}

/// Fails unless `real_path`, to which `path` resolves, is inside the work tree or the temporary
/// folder, and is not private.
///
/// The private files are those in Cyborgy's own home folder, and those under a hidden entry of the
/// user's home directory if the allowed folder contains that directory.
///
/// The tool runs without the user's approval, so it must not give access to every file that the
/// user can read.
fn check_location(path: &Path, real_path: &Path, app: &AppContext) -> Result<()> {
    let work_tree = git::project_root(app.env.cwd()?);
    let temp_dir = app.env.temp_dir();
    let is_inside = |folder: &Path| real_path.starts_with(fs::canonicalize_lenient(folder));

    // The user's home directory may lie inside either folder, and its hidden entries hold keys.
    let home = app.env.user_home().map(fs::canonicalize_lenient).unwrap_or_default();
    let is_hidden_in_home = real_path
        .strip_prefix(&home)
        .is_ok_and(|relative_path| relative_path.to_string_lossy().starts_with('.'));
    let contains_home = |folder: &Path| home.starts_with(fs::canonicalize_lenient(folder));
    let is_allowed_by =
        |folder: &Path| is_inside(folder) && !(is_hidden_in_home && contains_home(folder));

    let is_in_allowed_folder = is_allowed_by(&work_tree) || is_allowed_by(&temp_dir);
    if is_in_allowed_folder && !is_inside(&app.dirs.home) {
        return Ok(());
    }
    let message =
        format!("{} is outside the work tree and the temporary folder, or private", path.display());
    let hint = format!("copy it into {} or {} first", work_tree.display(), temp_dir.display());
    Err(Error::new(ErrorKind::Forbidden, message).hint(hint))
}
