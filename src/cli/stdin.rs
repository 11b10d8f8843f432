//! A prompt that is piped in.

use std::io;
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use super::Ui;
use crate::error::Result;
use crate::model::limits;
use crate::sys::fs;

/// A diff may hold any bytes, so what is not text is replaced and not refused.
pub fn read(ui: &Ui) -> Result<String> {
    let (done, is_done) = mpsc::channel::<()>();
    let ui = ui.clone();
    std::thread::spawn(move || {
        if is_done.recv_timeout(Duration::from_secs(2)) == Err(mpsc::RecvTimeoutError::Timeout) {
            ui.status("Waiting for stdin to end. If there is nothing to read, add `</dev/null`.");
        }
    });
    let bytes = fs::read_from(io::stdin(), Path::new("stdin"), limits::PROMPT)?;
    drop(done);
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}
