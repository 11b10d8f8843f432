//! What is piped in.

use std::io;
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use super::Ui;
use crate::error::Result;
use crate::model::limits::{self, Limit};
use crate::model::text;
use crate::sys::fs;

/// A diff may hold any bytes, so what is not text is replaced and not refused.
pub fn read_prompt(ui: &Ui) -> Result<String> {
    Ok(encoding_rs::UTF_8.decode(&bytes(ui, limits::PROMPT_BYTES)?).0.into_owned())
}

pub fn read_text(ui: &Ui, limit: Limit) -> Result<String> {
    text::decode(&bytes(ui, limit)?).map_err(|error| error.with_context("stdin"))
}

fn bytes(ui: &Ui, limit: Limit) -> Result<Vec<u8>> {
    let (done, is_done) = mpsc::channel::<()>();
    let ui = ui.clone();
    std::thread::spawn(move || {
        if is_done.recv_timeout(Duration::from_secs(2)) == Err(mpsc::RecvTimeoutError::Timeout) {
            ui.status("Waiting for stdin to end. If there is nothing to read, add `</dev/null`.");
        }
    });
    fs::read_limited(io::stdin(), Path::new("stdin"), limit).inspect(|_| drop(done))
}
