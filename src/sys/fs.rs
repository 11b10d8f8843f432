//! Bounded reads, atomic writes, private folders and locks.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use tempfile::TempPath;

use crate::error::{Error, ErrorKind, IoContext, Result};
use crate::model::config_text::{ConfigEntry, ConfigFormat};
use crate::model::limits::{self, Limit};
use crate::model::skill::SkillFiles;
use crate::model::text;

pub fn read_text(path: &Path, limit: Limit) -> Result<String> {
    read_text_from(File::open(path).io_context("read", path)?, path, limit)
}

/// Like [`read_text`], for a file that need not exist.
pub fn read_text_if_exists(path: &Path, limit: Limit) -> Result<Option<String>> {
    match read_text(path, limit) {
        Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// A small file that we wrote, if it exists. `step` is what to do if it is no text any more.
pub fn read_state_file(path: &Path, step: &str) -> Result<Option<String>> {
    read_text_if_exists(path, limits::CONFIG_FILE_BYTES).map_err(|error| match error.kind {
        ErrorKind::Invalid | ErrorKind::TooLarge => corrupt_file_error(path, step),
        _ => error,
    })
}

pub fn corrupt_file_error(path: &Path, step: &str) -> Error {
    Error::invalid(format!("{} is damaged", path.display())).hint(step)
}

pub fn read_text_from(reader: impl Read, name: &Path, limit: Limit) -> Result<String> {
    text::decode(&read_limited(reader, name, limit)?)
        .map_err(|error| error.with_context(name.display()))
}

pub fn read_if_exists(path: &Path, limit: Limit) -> Result<Option<Vec<u8>>> {
    match File::open(path).io_context("read", path) {
        Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
        opened => read_limited(opened?, path, limit).map(Some),
    }
}

/// Reads no further than just past the limit, so an endless input is refused too.
pub fn read_limited(reader: impl Read, name: &Path, limit: Limit) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(limit.max as u64 + 1).read_to_end(&mut bytes).io_context("read", name)?;
    limit.check(bytes.len()).map(|()| bytes).map_err(|error| error.with_context(name.display()))
}

/// An agent's JSON or TOML config as data. A file that does not exist is empty.
pub fn read_config(path: &Path) -> Result<ConfigEntry> {
    let text =
        read_text_if_exists(path, ConfigFormat::from_path(path).size_limit())?.unwrap_or_default();
    ConfigFormat::from_path(path)
        .parse(&text)
        .map_err(|error| error.with_context(path.display()).hint("correct the file"))
}

/// Gives a file new contents in one step. A link to it, its mode and its owner all stay.
pub fn write_atomic(path: &Path, content: &[u8]) -> Result<()> {
    write_atomic_with(path, 0o600, |file| file.write_all(content))
}

/// Like [`replace`], with the mode for a file that is new.
pub fn write_atomic_with(
    path: &Path,
    new_mode: u32,
    write: impl FnOnce(&mut File) -> io::Result<()>,
) -> Result<()> {
    let mut draft = AtomicFile::create(path, new_mode)?;
    write(&mut draft.file).io_context("write", path)?;
    draft.commit()
}

/// A file's next contents, which take its place only once they are whole.
pub struct AtomicFile {
    pub file: File,
    /// `None` for a device or a pipe, which is written to and never replaced.
    temporary: Option<TempPath>,
    path: PathBuf,
}

impl AtomicFile {
    pub fn create(path: &Path, new_mode: u32) -> Result<Self> {
        let open = || -> io::Result<_> {
            let old = path.metadata().ok();
            if old.as_ref().is_some_and(|old| !old.is_file()) {
                return Ok((OpenOptions::new().write(true).open(path)?, None));
            }
            let mode =
                old.as_ref().map_or(Permissions::from_mode(new_mode), |old| old.permissions());
            let folder = canonicalize_lenient(path).with_file_name("");
            let (file, temporary) =
                tempfile::Builder::new().permissions(mode).tempfile_in(folder)?.into_parts();
            if let Some(old) = old {
                // Only root may give a file away; for anyone else the file is their own already.
                let _ = fchown(&file, Some(old.uid()), Some(old.gid()));
                file.set_permissions(old.permissions())?;
            }
            Ok((file, Some(temporary)))
        };
        let (file, temporary) = open().io_context("write", path)?;
        Ok(Self { file, temporary, path: path.to_owned() })
    }

    /// Whatever the mode of the file that it replaces.
    pub fn create_private(path: &Path) -> Result<Self> {
        let draft = Self::create(path, 0o600)?;
        if draft.temporary.is_some() {
            draft.file.set_permissions(Permissions::from_mode(0o600)).io_context("write", path)?;
        }
        Ok(draft)
    }

    /// Has it become another file in the same folder.
    pub fn set_target(&mut self, path: PathBuf) {
        self.path = path;
    }

    pub fn commit(self) -> Result<()> {
        let Self { file, temporary: Some(temporary), path } = self else { return Ok(()) };
        file.sync_all()
            .and_then(|()| Ok(temporary.persist(canonicalize_lenient(&path))?))
            .io_context("write", &path)
    }
}

/// Where an absolute path leads, also when its end, or the end of a link, does not exist yet.
pub fn canonicalize_lenient(path: &Path) -> PathBuf {
    match (path.canonicalize(), path.parent(), path.file_name()) {
        (Ok(real), ..) => real,
        // A ring of links is another error, so this ends.
        (Err(error), Some(parent), Some(name)) if error.kind() == io::ErrorKind::NotFound => {
            let parent = canonicalize_lenient(parent);
            parent.join(name).read_link().map_or_else(
                |_| parent.join(name),
                |target| canonicalize_lenient(&parent.join(target)),
            )
        }
        _ => path.to_owned(),
    }
}

/// A repository can hold links that lead anywhere, and we do not write through those.
pub fn require_inside(root: &Path, path: &Path) -> Result<()> {
    if canonicalize_lenient(path).starts_with(canonicalize_lenient(root)) {
        return Ok(());
    }
    Err(Error::invalid(format!("{} leads out of the project", path.display()))
        .hint("remove the link on the way to it"))
}

/// What a folder holds; nothing if it cannot be read.
pub fn list_dir(folder: &Path) -> Vec<PathBuf> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

pub fn is_writable(path: &Path) -> bool {
    rustix::fs::access(path, rustix::fs::Access::WRITE_OK).is_ok()
}

pub fn modified_at(path: &Path) -> SystemTime {
    path.metadata().and_then(|metadata| metadata.modified()).unwrap_or(SystemTime::UNIX_EPOCH)
}

pub fn age(path: &Path) -> Duration {
    modified_at(path).elapsed().unwrap_or_default()
}

pub fn create_private_dir(path: &Path) -> Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .map_err(|error| match error.kind() {
            io::ErrorKind::AlreadyExists => io::ErrorKind::NotADirectory.into(),
            _ => error,
        })
        .io_context("create", path)
}

/// Waits for an exclusive lock on a folder. It lasts until the handle is dropped or we exec.
pub fn lock_dir(path: &Path) -> Result<File> {
    create_private_dir(path)?;
    let handle = File::open(path).io_context("open", path)?;
    handle.lock().io_context("lock", path)?;
    Ok(handle)
}

/// Returns when a file was made, if its file system knows. With musl, the standard library cannot tell.
pub fn created_at(path: &Path) -> Option<jiff::Timestamp> {
    use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
    let stat = statx(CWD, path, AtFlags::empty(), StatxFlags::BTIME).ok()?;
    let time = Some(stat.stx_btime).filter(|_| stat.stx_mask & StatxFlags::BTIME.bits() != 0)?;
    jiff::Timestamp::new(time.tv_sec, time.tv_nsec as i32).ok()
}

#[derive(Debug, Clone, Copy)]
pub enum FileAccess {
    ReadOnly,
    Writable,
}

/// Writes `files` under `folder`, where none of them may exist yet.
pub fn write_files(folder: &Path, files: &SkillFiles, access: FileAccess) -> Result<()> {
    let mode = match access {
        FileAccess::ReadOnly => 0o444,
        FileAccess::Writable => 0o666,
    };
    for (relative, file) in &files.0 {
        let path = folder.join(relative);
        let parent = path.parent().unwrap_or(folder);
        fs::create_dir_all(parent).io_context("create", parent)?;
        let mode = if file.executable { mode | 0o111 } else { mode };
        let handle = OpenOptions::new().write(true).create_new(true).mode(mode).open(&path);
        // Half a file would pass for the user's own at the next try.
        let written = handle.io_context("write", &path)?.write_all(&file.content);
        written.inspect_err(|_| _ = fs::remove_file(&path)).io_context("write", &path)?;
    }
    Ok(())
}

/// Removes a file, link or folder, following no link.
pub fn remove(path: &Path) -> Result<()> {
    let is_dir = path.symlink_metadata().io_context("remove", path)?.is_dir();
    if is_dir { fs::remove_dir_all(path) } else { fs::remove_file(path) }.io_context("remove", path)
}

/// A path that has to go into JSON, TOML or the store.
pub fn path_to_str(path: &Path) -> Result<&str> {
    path.to_str().ok_or_else(|| {
        Error::invalid(format!("the path {} is not UTF-8", path.display())).hint("rename it")
    })
}
