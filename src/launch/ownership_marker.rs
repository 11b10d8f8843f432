//! Records what Cyborgy has created outside its own folders. Cyborgy may remove such a file or
//! folder later only if it has this record.

use std::path::{Path, PathBuf};

use crate::error::Result;
use crate::model::text;
use crate::sys::dirs::Dirs;
use crate::sys::fs;

/// A file in the data directory whose existence shows that Cyborgy created something at a path.
pub struct OwnershipMarker(PathBuf);

impl OwnershipMarker {
    /// Returns the marker for `created_path`, whether or not it has been written.
    pub fn for_path(dirs: &Dirs, created_path: &Path) -> Self {
        let file_name = text::short_digest([created_path.as_os_str().as_encoded_bytes()]);
        // The folder keeps the name under which existing installations have their markers.
        Self(dirs.data.join("receipts").join(file_name))
    }

    /// Writes the marker. `detail` may say what exactly was created.
    pub fn write(&self, detail: &str) -> Result<()> {
        fs::create_private_dir(self.0.parent().unwrap_or(&self.0))?;
        fs::write_atomic(&self.0, detail.as_bytes())
    }

    /// Returns the detail that was written, or `None` if the marker is missing or unreadable.
    pub fn read(&self) -> Option<String> {
        std::fs::read_to_string(&self.0).ok()
    }

    /// Removes the marker, and ignores any failure.
    pub fn remove(&self) {
        let _ = std::fs::remove_file(&self.0);
    }
}
