//! Remembers what `setup` has brought in, so that a repeat does not undo what the user has removed.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::client::AppContext;
use crate::error::Result;
use crate::model::{limits, text};
use crate::sys::fs;

/// The record for the store that is in use.
pub struct Record {
    path: PathBuf,
    /// The version of each thing, by where it is from. It is empty for a file that launches follow.
    pub versions: BTreeMap<String, String>,
}

impl Record {
    pub fn read(app: &AppContext) -> Result<Self> {
        let address = app.backend.remote().map(|remote| remote.address.to_string());
        let name = format!("setup-{}.json", text::short_digest([&address.unwrap_or_default()]));
        let path = app.dirs.data.join(name);
        let json = fs::read_if_exists(&path, limits::AGENT_CONFIG_BYTES)?.unwrap_or_default();
        // Without the record, everything is merely offered again.
        Ok(Self { path, versions: serde_json::from_slice(&json).unwrap_or_default() })
    }

    /// Returns whether `setup` has been run.
    pub fn exists(&self) -> bool {
        self.path.exists()
    }

    pub fn save(&self) -> Result<()> {
        fs::create_private_dir(&self.path.with_file_name(""))?;
        fs::write_atomic(&self.path, &serde_json::to_vec(&self.versions)?)
    }
}
