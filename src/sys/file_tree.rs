//! Walks a tree of folders that may have many thousands of files.
//!
//! With musl, the standard library looks each file up by its whole path. This looks it up from its
//! open folder instead.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, open, statat};

/// A regular file.
pub struct FoundFile {
    pub path: PathBuf,
    pub size: u64,
    pub modified_at: Timestamp,
}

/// Calls `visit` with each regular file up to `max_depth` levels below `dir` that `is_wanted` accepts.
/// It follows no link below `dir`, and passes over whatever cannot be read.
pub fn visit_files(
    dir: &Path,
    max_depth: usize,
    is_wanted: &dyn Fn(&Path) -> bool,
    visit: &mut dyn FnMut(FoundFile),
) {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let Ok(mut entries) = open(dir, flags, Mode::empty()).and_then(Dir::new) else { return };
    while let Some(Ok(entry)) = entries.read() {
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        if name == "." || name == ".." {
            continue;
        }
        let path = dir.join(name);
        let is_candidate = is_wanted(&path);
        // Some file systems do not say what an entry is.
        if !is_candidate && !matches!(entry.file_type(), FileType::Directory | FileType::Unknown) {
            continue;
        }
        let stat =
            entries.fd().and_then(|fd| statat(fd, entry.file_name(), AtFlags::SYMLINK_NOFOLLOW));
        let Ok(stat) = stat else { continue };
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory if max_depth > 1 => {
                visit_files(&path, max_depth - 1, is_wanted, visit)
            }
            FileType::RegularFile if is_candidate => {
                let modified_at = Timestamp::new(stat.st_mtime, stat.st_mtime_nsec as i32);
                let size = stat.st_size.cast_unsigned();
                visit(FoundFile { path, size, modified_at: modified_at.unwrap_or_default() });
            }
            _ => {}
        }
    }
}
