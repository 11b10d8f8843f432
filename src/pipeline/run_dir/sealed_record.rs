//! Keeps secrets out of `run.json`, while still letting `resume` continue with the exact task.
//!
//! Secrets are masked in the record's texts. The original texts are stored in the record too, but
//! sealed: they are encrypted with a key that is kept outside the project.

use std::collections::BTreeMap;

use super::record::RunRecord;
use crate::client::AppContext;
use crate::error::{Error, Result};
use crate::model::text::shell_quote;
use crate::sys::cipher::Cipher;

/// The name of the file in the user's data directory that holds the encryption key.
const KEY_FILE: &str = "pipeline.key";

/// The original of each masked text, keyed by the text's index in [`RunRecord::texts_mut`].
type OriginalTexts = BTreeMap<usize, String>;

/// Returns a copy of `record` that is safe to store. Secrets are masked in its texts, and the
/// originals of those texts are encrypted.
pub fn seal(record: &RunRecord, app: &AppContext) -> Result<RunRecord> {
    let secrets = app.env.secrets();
    let mut record = record.clone();
    let mut originals = OriginalTexts::new();
    for (index, text) in record.texts_mut().enumerate() {
        let masked = secrets.masked(text);
        if masked != *text {
            let original = std::mem::replace(text, masked);
            originals.insert(index, original);
        }
    }
    if !originals.is_empty() {
        let json = serde_json::to_string(&originals)?;
        let may_create_key = true;
        let cipher = load_cipher(app, may_create_key)?;
        record.encrypted_originals = Some(cipher.encrypt(&json, &record.id)?);
    }
    Ok(record)
}

/// Returns a stored record with its original texts restored. Fails if they were encrypted with a
/// key that this machine does not have.
pub fn unseal(mut record: RunRecord, app: &AppContext) -> Result<RunRecord> {
    let Some(sealed) = record.encrypted_originals.take() else { return Ok(record) };
    let may_create_key = false;
    let cipher = load_cipher(app, may_create_key).ok();
    let Some(json) = cipher.and_then(|cipher| cipher.decrypt(&sealed, &record.id)) else {
        return Err(missing_key_error(&record));
    };
    let mut originals: OriginalTexts = serde_json::from_str(&json)?;
    for (index, text) in record.texts_mut().enumerate() {
        if let Some(original) = originals.remove(&index) {
            *text = original;
        }
    }
    Ok(record)
}

fn missing_key_error(record: &RunRecord) -> Error {
    let stage = shell_quote(record.progress.next_stage.as_deref().unwrap_or("STAGE"));
    let message = "the last run's task or results hold a secret, which was sealed under a key that \
                   is not on this machine";
    let hint = format!("give the task again: `cybervisor --start-stage {stage} \"the task\"`");
    Error::failed(message).hint(hint)
}

/// Loads the encryption key. If there is none and `may_create_key` is true, generates one first.
fn load_cipher(app: &AppContext, may_create_key: bool) -> Result<Cipher> {
    let key_path = app.dirs.data.join(KEY_FILE);
    let damaged_key_hint = "remove it";
    Cipher::from_file(&key_path, may_create_key, damaged_key_hint)
}
