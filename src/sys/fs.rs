//! Bounded reads, private folders, locks and whole-folder writes.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use crate::error::{Error, IoContext, Kind, Result};
use crate::model::limits::Limit;
use crate::model::skill::Files;
use crate::model::text;

pub fn read_text(path: &Path, limit: Limit) -> Result<String> {
    read_text_from(File::open(path).cannot("read", path)?, path, limit)
}

/// Like [`read_text`], for a file that need not exist.
pub fn read_text_if_exists(path: &Path, limit: Limit) -> Result<Option<String>> {
    match read_text(path, limit) {
        Err(error) if error.kind == Kind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Reads no further than just past the limit, so an endless input is refused too.
pub fn read_text_from(reader: impl Read, name: &Path, limit: Limit) -> Result<String> {
    let mut bytes = Vec::new();
    reader.take(limit.max as u64 + 1).read_to_end(&mut bytes).cannot("read", name)?;
    let text = limit.check(bytes.len()).and_then(|()| text::decode(&bytes));
    text.map_err(|error| error.within(name.display()))
}

pub fn create_private_dir(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).cannot("create", path)
}

/// Waits for an exclusive lock on a folder. It lasts until the handle is dropped or we exec.
pub fn lock_dir(path: &Path) -> Result<File> {
    create_private_dir(path)?;
    let handle = File::open(path).cannot("open", path)?;
    handle.lock().cannot("lock", path)?;
    Ok(handle)
}

#[derive(Debug, Clone, Copy)]
pub enum Access {
    ReadOnly,
    Writable,
}

/// Writes `files` under `folder`, where none of them may exist yet.
pub fn write_files(folder: &Path, files: &Files, access: Access) -> Result<()> {
    let mode = match access {
        Access::ReadOnly => 0o444,
        Access::Writable => 0o666,
    };
    for (relative, file) in &files.0 {
        let path = folder.join(relative);
        let parent = path.parent().unwrap_or(folder);
        fs::create_dir_all(parent).cannot("create", parent)?;
        let mode = if file.executable { mode | 0o111 } else { mode };
        let handle = OpenOptions::new().write(true).create_new(true).mode(mode).open(&path);
        handle.and_then(|mut handle| handle.write_all(&file.content)).cannot("write", &path)?;
    }
    Ok(())
}

/// Removes a file, link or folder, following no link.
pub fn remove(path: &Path) -> Result<()> {
    let is_dir = path.symlink_metadata().cannot("remove", path)?.is_dir();
    if is_dir { fs::remove_dir_all(path) } else { fs::remove_file(path) }.cannot("remove", path)
}

/// A path that has to go into JSON, TOML or the store.
pub fn utf8(path: &Path) -> Result<&str> {
    path.to_str().ok_or_else(|| {
        Error::invalid(format!("the path {} is not UTF-8", path.display())).hint("rename it")
    })
}
