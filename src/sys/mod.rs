//! The machine: its environment, folders, files, processes and Git checkouts.

pub mod caller;
pub mod cipher;
pub mod config;
pub mod dirs;
pub mod env;
mod folder_history;
pub mod fs;
pub mod git;
pub mod guard;
pub mod http;
pub mod init;
pub mod process;
pub mod signals;
pub mod stable_path;

use crate::error::{Error, Result};

pub fn random_u32() -> Result<u32> {
    random_bytes().map(u32::from_ne_bytes)
}

/// Runs `work` as a task of its own, so that it ends its transaction properly even if its caller is dropped.
pub async fn run_detached<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::spawn(work).await.map_err(|error| Error::failed(error.to_string()))?
}

/// For a session, a turn or a lease.
pub fn new_id() -> Result<String> {
    random_bytes::<8>().map(hex::encode)
}

pub fn random_bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map(|()| bytes)
        .map_err(|error| Error::failed(format!("no source of randomness: {error}")))
}
