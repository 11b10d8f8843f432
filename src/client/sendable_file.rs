//! Reads a file that an agent wants to send, to its user or to an API.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Map, Value};

use super::AppContext;
use crate::error::{Error, ErrorKind, IoContext, Result};
use crate::model::file_content::FileContent;
use crate::model::limits;
use crate::ops::apis::CallApi;
use crate::sys::pinned_file::PinnedFile;
use crate::sys::{fs, git};

/// Reads the files that the inputs of an API call name.
pub fn read_api_files(
    inputs: &Map<String, Value>,
    app: &AppContext,
) -> Result<BTreeMap<String, FileContent>> {
    let mut files = BTreeMap::new();
    let mut total_bytes = 0;
    for path in CallApi::file_paths(inputs) {
        let content = read_sendable_file(&app.env.cwd()?.join(path), app)?;
        total_bytes += content.len();
        limits::API_FILE_BYTES.check(total_bytes)?;
        files.insert(path.to_owned(), FileContent(content));
    }
    Ok(files)
}

/// Reads the file at `path`, if it is a regular file that an agent is allowed to send.
pub fn read_sendable_file(path: &Path, app: &AppContext) -> Result<Vec<u8>> {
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
