//! Walks a tree of folders that may have many thousands of files.
//!
//! With musl, the standard library looks each file up by its whole path. This looks it up from its
//! open folder instead.

use std::ffi::{CStr, OsStr};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use rustix::fs::{AtFlags, FileType, Mode, OFlags, RawDir, open, openat, statat};

/// The size of the buffer for a folder's entries, which holds a few hundred of them.
const ENTRY_BUFFER_BYTES: usize = 16 << 10;
const DIR_FLAGS: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// A regular file.
pub struct FoundFile {
    /// The name that the caller has given it.
    pub name: String,
    pub path: PathBuf,
    pub size: u64,
    pub modified_at: Timestamp,
}

/// Calls `visit` with each regular file up to `max_depth` levels below `dir` for which `name_of`
/// returns a name. It follows no link below `dir`, and passes over whatever cannot be read.
pub fn visit_files(
    dir: &Path,
    max_depth: usize,
    name_of: &dyn Fn(&Path) -> Option<&str>,
    visit: &mut dyn FnMut(FoundFile),
) {
    if let Ok(dir_fd) = open(dir, DIR_FLAGS, Mode::empty()) {
        Walk { name_of, visit }.visit_dir(&dir_fd, dir, max_depth);
    }
}

struct Walk<'a> {
    name_of: &'a dyn Fn(&Path) -> Option<&str>,
    visit: &'a mut dyn FnMut(FoundFile),
}

impl Walk<'_> {
    fn visit_dir(&mut self, dir_fd: &OwnedFd, dir: &Path, max_depth: usize) {
        let mut buffer = Vec::with_capacity(ENTRY_BUFFER_BYTES);
        let mut entries = RawDir::new(dir_fd, buffer.spare_capacity_mut());
        while let Some(Ok(entry)) = entries.next() {
            let file_name = entry.file_name();
            if file_name == c"." || file_name == c".." {
                continue;
            }
            let path = join(dir, OsStr::from_bytes(file_name.to_bytes()));
            // Some file systems do not say what an entry is, so it may be either.
            let may_be = |kind| [kind, FileType::Unknown].contains(&entry.file_type());
            if max_depth > 1
                && may_be(FileType::Directory)
                && let Ok(child_fd) =
                    openat(dir_fd, file_name, DIR_FLAGS | OFlags::NOFOLLOW, Mode::empty())
            {
                self.visit_dir(&child_fd, &path, max_depth - 1);
            } else if may_be(FileType::RegularFile) {
                self.visit_file(dir_fd, file_name, path);
            }
        }
    }

    fn visit_file(&mut self, dir_fd: &OwnedFd, file_name: &CStr, path: PathBuf) {
        let Some(name) = (self.name_of)(&path).map(str::to_owned) else { return };
        let Ok(stat) = statat(dir_fd, file_name, AtFlags::SYMLINK_NOFOLLOW) else { return };
        if FileType::from_raw_mode(stat.st_mode) == FileType::RegularFile {
            let modified_at = Timestamp::new(stat.st_mtime, stat.st_mtime_nsec as i32);
            let modified_at = modified_at.unwrap_or_default();
            (self.visit)(FoundFile { name, path, size: stat.st_size.cast_unsigned(), modified_at });
        }
    }
}

/// Does what `Path::join` does, with one allocation and not two.
fn join(dir: &Path, file_name: &OsStr) -> PathBuf {
    let mut path = PathBuf::with_capacity(dir.as_os_str().len() + 1 + file_name.len());
    path.push(dir);
    path.push(file_name);
    path
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_and_files_that_are_too_deep_are_passed_over() {
        let temp_dir = tempfile::tempdir().unwrap();
        let dir = temp_dir.path();
        std::fs::create_dir_all(dir.join("a/b")).unwrap();
        for file in ["top.txt", "top.other", "a/below.txt", "a/b/deep.txt"] {
            std::fs::write(dir.join(file), "data").unwrap();
        }
        symlink("top.txt", dir.join("link.txt")).unwrap();
        symlink("a/b", dir.join("folder-link.txt")).unwrap();

        let mut found = Vec::new();
        let mut add = |file: FoundFile| found.push((file.name, file.path, file.size));
        visit_files(dir, 2, &|path| path.file_name()?.to_str()?.strip_suffix(".txt"), &mut add);
        found.sort();
        let below = ("below".to_owned(), dir.join("a/below.txt"), 4);
        let top = ("top".to_owned(), dir.join("top.txt"), 4);
        assert_eq!(found, [below, top]);
    }
}
