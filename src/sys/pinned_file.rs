//! Holds on to the file that a path refers to, so that it can be checked and then read.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

/// A reference to a file that stays the same even if a symlink is swapped into the file's path.
pub struct PinnedFile(File);

impl PinnedFile {
    /// Pins the file at `path` without opening it for reading, which could block on a named pipe.
    pub fn new(path: &Path) -> io::Result<Self> {
        let descriptor = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self(descriptor.into()))
    }

    /// Returns the file's absolute path, with every symlink resolved.
    pub fn real_path(&self) -> io::Result<PathBuf> {
        self.descriptor_path().read_link()
    }

    pub fn metadata(&self) -> io::Result<Metadata> {
        self.0.metadata()
    }

    /// Opens the file for reading.
    pub fn open(&self) -> io::Result<File> {
        File::open(self.descriptor_path())
    }

    fn descriptor_path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }
}
