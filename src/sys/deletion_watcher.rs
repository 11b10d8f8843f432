//! Reports the files that are deleted from a folder, through inotify.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::inotify;
use rustix::io::Errno;

const EVENT_BUFFER_BYTES: usize = 4096;

/// A watch on one folder.
pub struct DeletionWatcher(OwnedFd);

impl DeletionWatcher {
    /// Starts to watch `folder`. Deletions are queued until [`Self::run`] reads them.
    pub fn new(folder: &Path) -> io::Result<Self> {
        let inotify_fd = inotify::init(inotify::CreateFlags::CLOEXEC)?;
        inotify::add_watch(&inotify_fd, folder, inotify::WatchFlags::DELETE)?;
        Ok(Self(inotify_fd))
    }

    /// Calls `on_deletion` with the name of each deleted file, or with `None` if deletions may have
    /// been missed, as when the queue overflows. Blocks until reading fails, and returns the error.
    pub fn run(self, on_deletion: impl Fn(Option<&str>)) -> io::Error {
        let mut buffer = [MaybeUninit::uninit(); EVENT_BUFFER_BYTES];
        let mut reader = inotify::Reader::new(self.0, &mut buffer);
        loop {
            match reader.next().as_ref().map(|event| event.file_name()) {
                Ok(Some(name)) => on_deletion(Some(&name.to_string_lossy())),
                Ok(None) | Err(&Errno::INTR) => on_deletion(None),
                Err(&error) => return error.into(),
            }
        }
    }
}
