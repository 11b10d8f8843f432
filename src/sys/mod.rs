//! Gives access to the local machine: its environment, files, processes and Git repositories.

pub mod access_policy;
pub mod caller;
pub mod cipher;
pub mod config;
pub mod deletion_watcher;
pub mod dirs;
pub mod env;
pub mod file_tree;
mod folder_history;
pub mod fs;
pub mod git;
pub mod guard;
pub mod http;
pub mod init;
pub mod markdown_imports;
pub mod pinned_file;
pub mod process;
pub mod shell;
pub mod signals;
pub mod stable_path;
pub mod terminal;
pub mod unix_socket;

use crate::error::{Error, Result};

/// The number of random bytes in an id. Each becomes two hexadecimal digits.
const ID_BYTES: usize = 8;

/// Returns a random number from the operating system.
pub fn random_u32() -> Result<u32> {
    random_bytes().map(u32::from_ne_bytes)
}

/// Runs `work` in a task of its own, and returns its result. The work runs to completion even if
/// the caller is cancelled, so a transaction in it always ends properly.
pub async fn run_detached<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    match tokio::spawn(work).await {
        Ok(result) => result,
        Err(join_error) => Err(Error::failed(join_error.to_string())),
    }
}

/// Generates a random hexadecimal id, such as for a session, a turn or a lease.
pub fn new_id() -> Result<String> {
    random_bytes::<ID_BYTES>().map(hex::encode)
}

/// Returns `N` cryptographically secure random bytes from the operating system.
pub fn random_bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|error| Error::failed(format!("no source of randomness: {error}")))?;
    Ok(bytes)
}

/// Returns the name of this machine.
pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
