//! Provides file system helpers: size-limited reads, atomic writes, private folders and locks.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, openat2, statat};
use tempfile::TempPath;

use crate::config_edit::{ConfigEntry, ConfigFormat};
use crate::error::{Error, ErrorKind, IoContext, Result};
use crate::model::limits::{self, Limit};
use crate::model::skill::SkillFiles;
use crate::model::text;

/// The mode of a file that only its owner can read and write.
const PRIVATE_FILE_MODE: u32 = 0o600;
/// The mode of a folder that only its owner can use.
const PRIVATE_DIR_MODE: u32 = 0o700;
/// The permission bits that let everyone execute a file.
const EXECUTE_BITS: u32 = 0o111;

/// Reads a text file and normalizes its line endings. Fails if it is larger than `limit`.
pub fn read_text(path: &Path, limit: Limit) -> Result<String> {
    let file = File::open(path).io_context("read", path)?;
    read_text_from(file, path, limit)
}

/// Reads a text file like [`read_text`], but returns `None` if it does not exist.
pub fn read_text_if_exists(path: &Path, limit: Limit) -> Result<Option<String>> {
    match read_text(path, limit) {
        Ok(text) => Ok(Some(text)),
        Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

/// Reads a small text file that Cyborgy wrote itself, or returns `None` if it does not exist.
///
/// A file that is too large or is not text is reported as damaged, with `hint` as the remedy.
pub fn read_state_file(path: &Path, hint: &str) -> Result<Option<String>> {
    read_text_if_exists(path, limits::CONFIG_FILE_BYTES).map_err(|error| match error.kind {
        ErrorKind::Invalid | ErrorKind::TooLarge => corrupt_file_error(path, hint),
        _ => error,
    })
}

/// Returns the error for a damaged file. `hint` tells the user how to recover.
pub fn corrupt_file_error(path: &Path, hint: &str) -> Error {
    Error::invalid(format!("{} is damaged", path.display())).hint(hint)
}

/// Reads text from `reader` like [`read_text`]. `name` stands for the input in error messages.
pub fn read_text_from(reader: impl Read, name: &Path, limit: Limit) -> Result<String> {
    let bytes = read_limited(reader, name, limit)?;
    text::decode(&bytes).map_err(|error| error.with_context(name.display()))
}

/// Reads a file's bytes, or returns `None` if it does not exist. Fails if it is larger than
/// `limit`.
pub fn read_if_exists(path: &Path, limit: Limit) -> Result<Option<Vec<u8>>> {
    match File::open(path).io_context("read", path) {
        Ok(file) => read_limited(file, path, limit).map(Some),
        Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

/// Reads `reader` to its end, and fails if it holds more than `limit`. Reading stops one byte past
/// the limit, so an endless input is rejected too. `name` stands for the input in error messages.
pub fn read_limited(reader: impl Read, name: &Path, limit: Limit) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(limit.max as u64 + 1).read_to_end(&mut bytes).io_context("read", name)?;
    limit.check(bytes.len()).map_err(|error| error.with_context(name.display()))?;
    Ok(bytes)
}

/// Reads and parses a JSON or TOML config file, such as an agent's. A missing file counts as empty.
pub fn read_config(path: &Path) -> Result<ConfigEntry> {
    let format = ConfigFormat::from_path(path);
    let text = read_text_if_exists(path, format.size_limit())?.unwrap_or_default();
    format.parse(&text).map_err(|error| error.with_context(path.display()).hint("correct the file"))
}

/// Replaces a file's contents atomically.
///
/// An existing file keeps its mode and owner, and a symbolic link to it stays a link. A new file
/// is accessible only to its owner.
pub fn write_atomic(path: &Path, content: &[u8]) -> Result<()> {
    write_atomic_with(path, PRIVATE_FILE_MODE, |file| file.write_all(content))
}

/// Replaces a file's contents like [`write_atomic`], with whatever `write` writes. If the file does
/// not exist yet, it is created with `new_file_mode`.
pub fn write_atomic_with(
    path: &Path,
    new_file_mode: u32,
    write: impl FnOnce(&mut File) -> io::Result<()>,
) -> Result<()> {
    let mut atomic_file = AtomicFile::create(path, new_file_mode)?;
    write(&mut atomic_file.file).io_context("write", path)?;
    atomic_file.commit()
}

/// A temporary file that replaces its target only when [`AtomicFile::commit`] is called. If it is
/// dropped before that, it is deleted.
pub struct AtomicFile {
    /// The file to write the new contents to.
    pub file: File,
    /// The path of the temporary file. It is `None` if the target is a device or a pipe, which is
    /// written to directly and never replaced.
    temp_path: Option<TempPath>,
    target: PathBuf,
}

impl AtomicFile {
    /// Starts writing a replacement for `path`. It gets the mode and owner of the existing file, or
    /// `new_file_mode` if there is none.
    pub fn create(path: &Path, new_file_mode: u32) -> Result<Self> {
        Self::open(path, new_file_mode).io_context("write", path)
    }

    fn open(path: &Path, new_file_mode: u32) -> io::Result<Self> {
        let existing = path.metadata().ok();
        let permissions = match &existing {
            Some(existing) if !existing.is_file() => {
                let file = OpenOptions::new().write(true).open(path)?;
                return Ok(Self { file, temp_path: None, target: path.to_owned() });
            }
            Some(existing) => existing.permissions(),
            None => Permissions::from_mode(new_file_mode),
        };
        let parent_dir = canonicalize_lenient(path).with_file_name("");
        let (file, temp_path) =
            tempfile::Builder::new().permissions(permissions).tempfile_in(parent_dir)?.into_parts();
        if let Some(existing) = existing {
            // Only root may give a file to another user. Anyone else is replacing a file of their
            // own, so a failure is ignored.
            let _ = fchown(&file, Some(existing.uid()), Some(existing.gid()));
            // Set the mode again, because the umask applied when the file was created.
            file.set_permissions(existing.permissions())?;
        }
        Ok(Self { file, temp_path: Some(temp_path), target: path.to_owned() })
    }

    /// Starts writing a replacement for `path` that is accessible only to its owner, whatever the
    /// mode of the existing file is.
    pub fn create_private(path: &Path) -> Result<Self> {
        let atomic_file = Self::create(path, PRIVATE_FILE_MODE)?;
        if atomic_file.temp_path.is_some() {
            let permissions = Permissions::from_mode(PRIVATE_FILE_MODE);
            atomic_file.file.set_permissions(permissions).io_context("write", path)?;
        }
        Ok(atomic_file)
    }

    /// Changes the target to `path`, which must be in the same folder as the original target.
    pub fn set_target(&mut self, path: PathBuf) {
        self.target = path;
    }

    /// Syncs the new contents to disk, and renames the temporary file over the target.
    pub fn commit(self) -> Result<()> {
        let Self { file, temp_path: Some(temp_path), target } = self else { return Ok(()) };
        file.sync_all().io_context("write", &target)?;
        temp_path
            .persist(canonicalize_lenient(&target))
            .map_err(io::Error::from)
            .io_context("write", &target)
    }
}

/// What following a path leads to.
#[derive(Debug, PartialEq, Eq)]
pub enum Lookup {
    /// The path exists, and no part of it is a link.
    Found,
    /// The path does not exist, and no part of it is a link.
    Missing,
    /// A part of the path may be a link.
    Indirect,
}

/// Looks a path up with one system call, where resolving it takes one for each of its parts. The
/// sandbox does this for hundreds of paths at every launch.
pub fn look_up(path: &Path) -> Lookup {
    match open_without_links(path) {
        Ok(_) => Lookup::Found,
        Err(error) if error.kind() == io::ErrorKind::NotFound => Lookup::Missing,
        Err(_) => Lookup::Indirect,
    }
}

/// Opens a handle that only refers to `path`. Fails if any part of the path is a link.
pub(super) fn open_without_links(path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    Ok(openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
}

/// Returns the shortest part of `path` that is a link, if any is.
pub fn first_link(path: &Path) -> Option<&Path> {
    if look_up(path) != Lookup::Indirect {
        return None;
    }
    path.ancestors().filter(|part| part.is_symlink()).last()
}

/// Resolves the links in an absolute path, even if the path or the target of a link does not exist
/// yet. Returns the path unchanged if it cannot be resolved for any other reason.
pub fn canonicalize_lenient(path: &Path) -> PathBuf {
    let is_plain =
        path.is_absolute() && !path.components().any(|part| part == Component::ParentDir);
    if is_plain && look_up(path) != Lookup::Indirect {
        return path.components().collect();
    }
    let error = match path.canonicalize() {
        Ok(real_path) => return real_path,
        Err(error) => error,
    };
    // A cycle of links causes a different error than `NotFound`, so the recursion below ends.
    if error.kind() != io::ErrorKind::NotFound {
        return path.to_owned();
    }
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return path.to_owned();
    };
    let real_parent = canonicalize_lenient(parent);
    let path = real_parent.join(name);
    match path.read_link() {
        Ok(link_target) => canonicalize_lenient(&real_parent.join(link_target)),
        Err(_) => path,
    }
}

/// Fails if `path` is outside `root` once links are resolved. A repository can hold links that lead
/// anywhere, and Cyborgy must not write through those.
pub fn require_inside(root: &Path, path: &Path) -> Result<()> {
    if canonicalize_lenient(path).starts_with(canonicalize_lenient(root)) {
        return Ok(());
    }
    Err(Error::invalid(format!("{} leads out of the project", path.display()))
        .hint("remove the symbolic link in that path"))
}

/// Returns the paths of the entries in `folder`, or an empty list if it cannot be read.
pub fn list_dir(folder: &Path) -> Vec<PathBuf> {
    let Ok(entries) = folder.read_dir() else { return Vec::new() };
    entries.filter_map(Result::ok).map(|entry| entry.path()).collect()
}

/// Returns whether `path` exists and the user may write to it.
pub fn is_writable(path: &Path) -> bool {
    rustix::fs::access(path, rustix::fs::Access::WRITE_OK).is_ok()
}

/// Returns the time when `path` was last modified, or the Unix epoch if that cannot be read.
pub fn modified_at(path: &Path) -> SystemTime {
    path.metadata().and_then(|metadata| metadata.modified()).unwrap_or(SystemTime::UNIX_EPOCH)
}

/// Returns the time since `path` was last modified. A missing file counts as very old.
pub fn age(path: &Path) -> Duration {
    modified_at(path).elapsed().unwrap_or_default()
}

/// Creates a folder and its missing parents, accessible only to their owner. An existing folder is
/// left as it is.
pub fn create_private_dir(path: &Path) -> Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    DirBuilder::new()
        .recursive(true)
        .mode(PRIVATE_DIR_MODE)
        .create(path)
        .map_err(|error| match error.kind() {
            // A recursive create accepts an existing folder, so some other file is in the way.
            io::ErrorKind::AlreadyExists => io::ErrorKind::NotADirectory.into(),
            _ => error,
        })
        .io_context("create", path)
}

/// Creates a folder if needed, and waits for an exclusive lock on it. The lock is held until the
/// returned handle is dropped or this process calls `exec`.
pub fn lock_dir(path: &Path) -> Result<File> {
    create_private_dir(path)?;
    let handle = File::open(path).io_context("open", path)?;
    handle.lock().io_context("lock", path)?;
    Ok(handle)
}

/// Returns the time when `path` was created, if its file system records that.
pub fn created_at(path: &Path) -> Option<jiff::Timestamp> {
    use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

    // Call `statx` directly, because the standard library cannot report this time with musl.
    let stat = statx(CWD, path, AtFlags::empty(), StatxFlags::BTIME).ok()?;
    let has_creation_time = stat.stx_mask & StatxFlags::BTIME.bits() != 0;
    if !has_creation_time {
        return None;
    }
    jiff::Timestamp::new(stat.stx_btime.tv_sec, stat.stx_btime.tv_nsec as i32).ok()
}

/// The permissions of the files that [`write_files`] creates.
#[derive(Debug, Clone, Copy)]
pub enum FileAccess {
    ReadOnly,
    Writable,
}

/// Writes a skill's `files` under `folder`. Fails if one of them already exists.
pub fn write_files(folder: &Path, files: &SkillFiles, access: FileAccess) -> Result<()> {
    let base_mode = match access {
        FileAccess::ReadOnly => 0o444,
        FileAccess::Writable => 0o666,
    };
    for (relative_path, data) in &files.0 {
        let path = folder.join(relative_path);
        let parent = path.parent().unwrap_or(folder);
        fs::create_dir_all(parent).io_context("create", parent)?;
        let mode = if data.executable { base_mode | EXECUTE_BITS } else { base_mode };
        let opened = OpenOptions::new().write(true).create_new(true).mode(mode).open(&path);
        let written = opened.io_context("write", &path)?.write_all(&data.content);
        if written.is_err() {
            // The next attempt would mistake a partly written file for the user's own.
            let _ = fs::remove_file(&path);
        }
        written.io_context("write", &path)?;
    }
    Ok(())
}

/// Moves a file, a link or a folder to an unused path, which may be on another file system.
pub fn move_path(source: &Path, destination: &Path) -> Result<()> {
    let parent_dir = destination.with_file_name("");
    fs::create_dir_all(&parent_dir).io_context("create", &parent_dir)?;
    if fs::rename(source, destination).is_ok() {
        return Ok(());
    }
    if let Ok(target) = source.read_link() {
        std::os::unix::fs::symlink(target, destination).io_context("write", destination)?;
    } else if source.is_file() {
        fs::copy(source, destination).io_context("write", destination)?;
    } else {
        for entry in list_dir(source) {
            move_path(&entry, &destination.join(entry.file_name().unwrap_or_default()))?;
        }
    }
    remove(source)
}

/// Removes a file, a link, or a folder with all its contents. Links are never followed.
pub fn remove(path: &Path) -> Result<()> {
    let is_dir = path.symlink_metadata().io_context("remove", path)?.is_dir();
    let removed = if is_dir { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    removed.io_context("remove", path)
}

/// Returns `path` as a string, for use in JSON, TOML or the store. Fails if it is not UTF-8.
pub fn path_to_str(path: &Path) -> Result<&str> {
    path.to_str().ok_or_else(|| {
        Error::invalid(format!("the path {} is not UTF-8", path.display())).hint("rename it")
    })
}

/// Returns whether `path`, relative to the open directory `dir`, is a regular file with content.
pub fn has_non_empty_file(dir: &File, path: &Path) -> bool {
    let Ok(stat) = statat(dir, path, AtFlags::empty()) else {
        return false;
    };
    FileType::from_raw_mode(stat.st_mode).is_file() && stat.st_size > 0
}

/// Writes everything that is cached for the file system that holds `dir` to disk.
pub fn sync_file_system(dir: &Path) -> Result<()> {
    let handle = File::open(dir).io_context("open", dir)?;
    rustix::fs::syncfs(handle).io_context("write", dir)
}

/// Opens `path` with `options`, without following a symlink in its last component and without
/// blocking on a named pipe.
pub fn open_no_follow(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK;
    options.custom_flags(flags.bits() as i32).open(path)
}
