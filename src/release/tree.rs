//! Creates and verifies the directory tree of one release.

use std::fs::{File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::trust::VerifiedSignature;
use super::{Digest, TrustedKeys};
use crate::error::{Error, IoContext, Result};
use crate::model::limits;
use crate::model::skill::SkillFiles;
use crate::sys::fs::{self, FileAccess};
use crate::sys::process::PROC_SELF_EXE;
use crate::sys::{env, guard};

/// The path of the binary, relative to a release tree or to an installation's prefix.
pub const BINARY_PATH: &str = "bin/cyborgy";
/// The directory for the files that the binary cannot generate by itself: its signed digest, and
/// the licences of its libraries.
const METADATA_DIR: &str = "share/cyborgy";
/// The name of the metadata file that holds the binary's digest.
const DIGEST_FILE: &str = "cyborgy.sha256";

/// A directory with the files of one release, which is laid out like `/usr/local`.
pub struct ReleaseTree(pub PathBuf);

impl ReleaseTree {
    /// Returns the tree that contains `binary`, if the tree includes a signed digest. The signature
    /// is not verified.
    pub fn from_signed_binary(binary: &Path) -> Option<Self> {
        let root = binary.parent()?.parent()?;
        let tree = Self(root.to_owned());
        if tree.has_digest_file() && tree.binary() == binary { Some(tree) } else { None }
    }

    /// Creates a tree in `dir`, which must not hold any files. The tree contains a copy of the
    /// running binary, a symlink to it for each of `command_names`, the licence, and `extra_files`.
    pub fn create_from_current_exe(
        dir: &Path,
        command_names: &[&str],
        extra_files: &SkillFiles,
    ) -> Result<Self> {
        let has_files =
            WalkDir::new(dir).into_iter().flatten().any(|entry| !entry.file_type().is_dir());
        if has_files {
            return Err(Error::conflict(format!("{} already holds files", dir.display()))
                .hint("name an empty folder, or use `cyborgy self install`"));
        }
        let license_path = format!("{METADATA_DIR}/LICENSE");
        let files = extra_files.clone().with_file(&license_path, include_str!("../../LICENSE"));
        fs::write_files(dir, &files, FileAccess::Writable)?;

        let tree = Self(dir.to_owned());
        let binary = tree.binary();
        let bin_dir = binary.with_file_name("");
        std::fs::create_dir_all(bin_dir).io_context("write", &binary)?;
        std::fs::copy(PROC_SELF_EXE, &binary).io_context("write", &binary)?;
        for name in command_names {
            let link = binary.with_file_name(name);
            if link != binary {
                symlink("cyborgy", &link).io_context("create", &link)?;
            }
        }
        Ok(tree)
    }

    /// Returns the path of this tree's binary.
    pub fn binary(&self) -> PathBuf {
        self.0.join(BINARY_PATH)
    }

    /// Copies the metadata files of `other`, such as its signed digest, into this tree.
    pub fn copy_metadata_from(&self, other: &Self) -> Result<()> {
        for source in fs::list_dir(&other.metadata_dir()) {
            if source.is_file() {
                let destination = self.metadata_dir().join(source.file_name().unwrap_or_default());
                std::fs::copy(&source, destination).io_context("copy", &source)?;
            }
        }
        Ok(())
    }

    /// Checks that a trusted key has signed `digest` as the digest of this tree's binary.
    pub fn verify(&self, digest: Digest, trusted_keys: &TrustedKeys) -> Result<VerifiedSignature> {
        let signature = self.read_metadata_file(&format!("{DIGEST_FILE}.minisig"))?;
        let checksums = self.read_metadata_file(DIGEST_FILE)?;
        let verified = trusted_keys.verify_signature(DIGEST_FILE, &checksums, &signature)?;
        self.check_digest(digest)?;
        Ok(verified)
    }

    /// Checks `digest` against this tree's digest file, without verifying who has signed that file.
    pub fn check_digest(&self, digest: Digest) -> Result<()> {
        let checksums = self.read_metadata_file(DIGEST_FILE)?;
        let checksums = String::from_utf8_lossy(&checksums);
        let (expected, _) = Digest::parse_checksums(&checksums)
            .find(|(_, name)| *name == BINARY_PATH)
            .ok_or_else(|| Error::invalid(format!("{DIGEST_FILE} does not list {BINARY_PATH}")))?;
        let hint = "the binary has been changed since its release: do not trust it, and reinstall";
        digest
            .ensure_matches(expected, &self.binary().to_string_lossy(), "its signed digest")
            .map_err(|error| error.hint(hint))
    }

    /// Checks that the binary starts on this machine, so that a release that cannot start never
    /// replaces one that can.
    pub async fn run_health_check(&self) -> Result<()> {
        let mut command = guard::command(&self.binary());
        // A pin on the old binary's digest would make the new binary refuse to start.
        command.arg("--version").env_remove(env::PIN_SHA256);
        guard::run_health_check(&mut command).await.map_err(|cause| {
            Error::failed(format!("the new binary does not run here: {cause}"))
                .hint("the installed binary stays; tell the release's maintainer")
        })
    }

    /// Makes the tree readable by all users, regardless of the umask, and flushes it to disk so
    /// that it survives a power failure.
    pub fn set_permissions_and_sync(&self) -> Result<()> {
        for entry in WalkDir::new(&self.0) {
            let entry = entry.io_context("read", &self.0)?;
            if entry.path_is_symlink() {
                continue;
            }
            let path = entry.path();
            let needs_execute_bit = entry.file_type().is_dir() || path == self.binary();
            let mode = if needs_execute_bit { 0o755 } else { 0o644 };
            std::fs::set_permissions(path, Permissions::from_mode(mode))
                .io_context("write", path)?;
        }
        fs::sync_file_system(&self.0)
    }

    /// Returns the files and symlinks that an installation links to from its own `bin` and `share`
    /// directories. The paths are relative to the tree.
    pub fn exported_paths(&self) -> Vec<PathBuf> {
        let entries = WalkDir::new(&self.0).min_depth(1).sort_by_file_name().into_iter().flatten();
        entries
            .filter(|entry| !entry.file_type().is_dir())
            .filter_map(|entry| entry.path().strip_prefix(&self.0).ok().map(Path::to_owned))
            .filter(|path| is_exported(path))
            .collect()
    }

    fn has_digest_file(&self) -> bool {
        self.metadata_dir().join(DIGEST_FILE).exists()
    }

    fn read_metadata_file(&self, name: &str) -> Result<Vec<u8>> {
        let path = self.metadata_dir().join(name);
        let file = File::open(&path).io_context("read", &path)?;
        fs::read_limited(file, &path, limits::CONFIG_FILE_BYTES)
    }

    fn metadata_dir(&self) -> PathBuf {
        self.0.join(METADATA_DIR)
    }
}

/// Returns whether an installation creates a symlink for this file of a tree.
fn is_exported(relative_path: &Path) -> bool {
    let is_in_bin_or_share = relative_path.starts_with("bin") || relative_path.starts_with("share");
    is_in_bin_or_share && !relative_path.starts_with(METADATA_DIR)
}
