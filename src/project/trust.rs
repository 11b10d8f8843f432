//! Records on this machine what the user has agreed to run or to fetch.
//!
//! Each item is trusted by the digest of all that it says, so a change needs a new agreement. The
//! record is an empty file, `SCOPE/DIGEST`, in a folder that the sandbox cannot write to.

use std::path::{Path, PathBuf};

use crate::client::AppContext;
use crate::error::{IoContext, Result};
use crate::model::folder_task::TrustSummary;
use crate::model::text;
use crate::sys::{env, fs};

/// The scope of the MCP servers that other users have given to a role.
pub const ROLES_SCOPE: &str = "roles";

/// Something that runs, or is fetched, only if the user has agreed.
pub struct TrustItem {
    /// What it is, as in "the skill pdf".
    pub title: String,
    /// All that it would run or fetch.
    pub detail: String,
    /// A digest that changes whenever the item does.
    pub digest: String,
    record: PathBuf,
    is_trusted_by_variable: bool,
}

impl TrustItem {
    /// Returns an item of `scope`, which is a project's folder or [`ROLES_SCOPE`]. `identity` is all
    /// that has to stay the same for an agreement to hold.
    pub fn new(
        app: &AppContext,
        scope: &str,
        title: String,
        detail: String,
        identity: &str,
    ) -> Self {
        let digest = text::digest([&title, identity]);
        let record = scope_dir(app, scope).join(&digest);
        let variable = app.env.var_string(env::TRUST).unwrap_or_default();
        let is_trusted_by_variable = variable == "1" || variable.eq_ignore_ascii_case("true");
        Self { title, detail, digest, record, is_trusted_by_variable }
    }

    pub fn is_trusted(&self) -> bool {
        self.is_trusted_by_variable || self.is_recorded()
    }

    /// Returns whether the user has agreed, and not only set the variable for CI.
    pub fn is_recorded(&self) -> bool {
        self.record.exists()
    }

    pub fn to_summary(&self) -> TrustSummary {
        TrustSummary {
            title: self.title.clone(),
            detail: self.detail.clone(),
            digest: self.digest.clone(),
            is_trusted: self.is_trusted(),
        }
    }

    pub fn record(&self) -> Result<()> {
        fs::create_private_dir(&self.record.with_file_name(""))?;
        std::fs::write(&self.record, "").io_context("write", &self.record)
    }

    pub(super) fn revoke(&self) -> Result<()> {
        remove_if_present(&self.record)
    }
}

/// Withdraws every agreement in `scope`, also those to earlier versions of its items.
pub fn revoke_all(app: &AppContext, scope: &str) -> Result<()> {
    remove_if_present(&scope_dir(app, scope))
}

fn remove_if_present(path: &Path) -> Result<()> {
    if path.exists() { fs::remove(path) } else { Ok(()) }
}

fn scope_dir(app: &AppContext, scope: &str) -> PathBuf {
    app.dirs.projects.join("trust").join(text::short_digest([scope]))
}
