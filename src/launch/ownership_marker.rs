//! Remembers that we created something outside our own folders, which is our only right to remove it.

use std::path::{Path, PathBuf};

use crate::error::Result;
use crate::model::text;
use crate::sys::dirs::Dirs;
use crate::sys::fs;

pub struct OwnershipMarker(PathBuf);

impl OwnershipMarker {
    pub fn for_path(dirs: &Dirs, created: &Path) -> Self {
        Self(
            dirs.data
                .join("receipts")
                .join(text::short_digest([created.as_os_str().as_encoded_bytes()])),
        )
    }

    pub fn write(&self, detail: &str) -> Result<()> {
        fs::create_private_dir(self.0.parent().unwrap_or(&self.0))?;
        fs::write_atomic(&self.0, detail.as_bytes())
    }

    pub fn read(&self) -> Option<String> {
        std::fs::read_to_string(&self.0).ok()
    }

    pub fn remove(&self) {
        let _ = std::fs::remove_file(&self.0);
    }
}
