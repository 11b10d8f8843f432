//! Binds and connects Unix sockets at paths of any length.
//!
//! A socket's address holds only 107 bytes, which a path in the user's home can exceed. So these
//! functions open the socket's folder, and name the socket through that file descriptor.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use tokio::net::{UnixListener, UnixStream};

/// Creates a socket at `path`, and listens on it.
pub fn bind(path: &Path) -> io::Result<UnixListener> {
    let (_folder, short_path) = shorten(path)?;
    UnixListener::bind(short_path)
}

/// Connects to the socket at `path`.
pub async fn connect(path: &Path) -> io::Result<UnixStream> {
    let (_folder, short_path) = shorten(path)?;
    UnixStream::connect(short_path).await
}

/// Opens the folder of `path`, and returns it with a short path that is valid while it is open.
fn shorten(path: &Path) -> io::Result<(File, PathBuf)> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let folder = File::open(parent)?;
    let short_path = Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string()).join(name);
    Ok((folder, short_path))
}
