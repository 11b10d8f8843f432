//! File locks that show whether the holder of a lease on an SQLite store is still alive.
//!
//! A lease is the exclusive right to run a session's turn, and its holder is the process that runs
//! the turn. The holder renews the lease with heartbeats.
//!
//! A process that is suspended, as when a laptop sleeps, cannot send lease heartbeats, but it keeps
//! its file locks. The kernel releases them when the process dies. Everyone who opens an SQLite
//! store is on the same machine, so the store can test the lock before it lets a lease expire.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use super::{DatabaseLocation, Store};
use crate::model::ids::LeaseKey;
use crate::model::text;
use crate::sys::fs;

/// A held lock. Dropping it releases the lock and removes its file.
#[derive(Debug)]
pub struct LeaseLock {
    path: PathBuf,
    _file: File,
}

impl DatabaseLocation {
    /// Takes the lock for the lease with this key. Returns `None` if the store is not an SQLite
    /// file or the lock cannot be taken, and the lease then depends on its heartbeats alone.
    pub fn lock_lease(&self, lease_key: &LeaseKey) -> Option<LeaseLock> {
        let Self::Sqlite(store_path) = self else { return None };
        let path = lock_path(store_path, lease_key);
        fs::create_private_dir(path.parent()?).ok()?;
        let file = File::create(&path).ok()?;
        file.try_lock().ok()?;
        Some(LeaseLock { path, _file: file })
    }
}

impl Store {
    /// Returns whether a live process holds the lock for the lease with this key. A lock file that
    /// a dead process has left is removed.
    pub fn is_lease_locked(&self, lease_key: &LeaseKey) -> bool {
        let DatabaseLocation::Sqlite(store_path) = &self.database else { return false };
        let path = lock_path(store_path, lease_key);
        let Ok(file) = File::open(&path) else { return false };
        let is_locked = matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
        if !is_locked {
            let _ = std::fs::remove_file(&path);
        }
        is_locked
    }
}

impl Drop for LeaseLock {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}

/// Returns the path of a lease's lock file. The key is a secret, so the name is its digest.
fn lock_path(store_path: &Path, lease_key: &LeaseKey) -> PathBuf {
    let mut folder = fs::canonicalize_lenient(store_path).into_os_string();
    folder.push("-leases");
    Path::new(&folder).join(text::short_digest([lease_key.as_str()]))
}
