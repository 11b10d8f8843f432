//! Reads the input that is piped to a command.

use std::io;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use super::Ui;
use crate::error::Result;
use crate::model::limits::{self, Limit};
use crate::model::text;
use crate::sys::fs;

/// The time after which the user is told that the command is still waiting for stdin to end.
const WAITING_NOTICE_DELAY: Duration = Duration::from_secs(2);

/// Reads a prompt from stdin. Invalid UTF-8 is replaced instead of refused, because a prompt may
/// include a diff, which can hold any bytes.
pub fn read_prompt(ui: &Ui) -> Result<String> {
    let bytes = read_bytes(ui, limits::PROMPT_BYTES)?;
    let (prompt, _encoding, _had_errors) = encoding_rs::UTF_8.decode(&bytes);
    Ok(prompt.into_owned())
}

/// Reads all of stdin as text. Fails if it is not text, or if it exceeds `limit`.
pub fn read_text(ui: &Ui, limit: Limit) -> Result<String> {
    let bytes = read_bytes(ui, limit)?;
    text::decode(&bytes).map_err(|error| error.with_context("stdin"))
}

/// Reads stdin to its end, and prints a notice if that takes longer than [`WAITING_NOTICE_DELAY`].
fn read_bytes(ui: &Ui, limit: Limit) -> Result<Vec<u8>> {
    // Nothing is sent on this channel. Dropping the sender tells the thread that the read is over.
    let (done_sender, done_receiver) = mpsc::channel::<()>();
    let ui = ui.clone();
    std::thread::spawn(move || {
        if done_receiver.recv_timeout(WAITING_NOTICE_DELAY) == Err(RecvTimeoutError::Timeout) {
            ui.status("Waiting for stdin to end. If there is nothing to read, add `</dev/null`.");
        }
    });
    let result = fs::read_limited(io::stdin(), Path::new("stdin"), limit);
    drop(done_sender);
    result
}
