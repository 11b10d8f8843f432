//! Keeps secrets out of `run.json`, and still lets `resume` go on with the exact task.
//!
//! The record's texts are masked. Their originals are sealed under a key that is outside the project.

use std::collections::BTreeMap;

use super::record::RunRecord;
use super::shell_quote;
use crate::backend::AppContext;
use crate::error::{Error, Result};
use crate::sys::cipher::Cipher;

const KEY_FILE: &str = "pipeline.key";

/// The original of each masked text, by its place among the record's texts.
type Originals = BTreeMap<usize, String>;

/// Returns the record as it is stored.
pub fn seal(record: &RunRecord, site: &AppContext) -> Result<RunRecord> {
    let secrets = site.env.secrets();
    let mut record = record.clone();
    let mut originals = Originals::new();
    for (index, text) in record.texts_mut().enumerate() {
        let masked = secrets.masked(text);
        if masked != *text {
            originals.insert(index, std::mem::replace(text, masked));
        }
    }
    if !originals.is_empty() {
        let json = serde_json::to_string(&originals)?;
        record.sealed = Some(cipher(site, true)?.encrypt(&json, &record.id)?);
    }
    Ok(record)
}

/// Returns a stored record with its original texts.
pub fn unseal(mut record: RunRecord, site: &AppContext) -> Result<RunRecord> {
    let Some(sealed) = record.sealed.take() else { return Ok(record) };
    let json = cipher(site, false).ok().and_then(|cipher| cipher.decrypt(&sealed, &record.id));
    let Some(json) = json else {
        let stage = shell_quote(record.progress.next_stage.as_deref().unwrap_or("STAGE"));
        let message = "the last run's task or results hold a secret, which was sealed under a key \
                       that is not on this machine";
        let hint = format!("give the task again: `cybervisor --start-stage {stage} \"the task\"`");
        return Err(Error::failed(message).hint(hint));
    };
    let mut originals: Originals = serde_json::from_str(&json)?;
    for (index, text) in record.texts_mut().enumerate() {
        if let Some(original) = originals.remove(&index) {
            *text = original;
        }
    }
    Ok(record)
}

fn cipher(site: &AppContext, may_create: bool) -> Result<Cipher> {
    Cipher::from_file(&site.dirs.data.join(KEY_FILE), may_create, "remove it")
}
