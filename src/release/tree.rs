//! The files of one release, laid out as under `/usr/local`.

use std::fs::{File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::trust::VerifiedSignature;
use super::{Digest, TrustedKeys};
use crate::error::{Error, IoContext, Result};
use crate::model::limits;
use crate::model::skill::SkillFiles;
use crate::sys::env;
use crate::sys::fs::{self, FileAccess};
use crate::sys::guard;
use crate::sys::process::PROC_SELF_EXE;

pub const BINARY_PATH: &str = "bin/cyborgy";
/// What the binary cannot make by itself: its signed digest, and the licences of its libraries.
const PAPERS: &str = "share/cyborgy";
const SIGNED_DIGEST: &str = "cyborgy.sha256";

pub struct ReleaseTree(pub PathBuf);

impl ReleaseTree {
    /// The tree that `binary` is in, if it has come with a signed digest.
    pub fn from_signed_binary(binary: &Path) -> Option<Self> {
        Some(Self(binary.parent()?.parent()?.to_owned()))
            .filter(|tree| tree.is_signed() && tree.binary() == binary)
    }

    /// Lays this program out in `folder`, with a link for each of `names`, and `files`.
    pub fn create_from_current_exe(
        folder: &Path,
        names: &[&str],
        files: &SkillFiles,
    ) -> Result<Self> {
        if WalkDir::new(folder).into_iter().flatten().any(|entry| !entry.file_type().is_dir()) {
            return Err(Error::conflict(format!("{} already holds files", folder.display()))
                .hint("name an empty folder, or use `cyborgy self install`"));
        }
        let tree = Self(folder.to_owned());
        fs::write_files(
            folder,
            &files.clone().with_file(&format!("{PAPERS}/LICENSE"), include_str!("../../LICENSE")),
            FileAccess::Writable,
        )?;
        let binary = tree.binary();
        std::fs::create_dir_all(binary.with_file_name(""))
            .and_then(|()| std::fs::copy(PROC_SELF_EXE, &binary))
            .io_context("write", &binary)?;
        for link in
            names.iter().map(|name| binary.with_file_name(name)).filter(|link| *link != binary)
        {
            symlink("cyborgy", &link).io_context("create", &link)?;
        }
        Ok(tree)
    }

    pub fn binary(&self) -> PathBuf {
        self.0.join(BINARY_PATH)
    }

    fn is_signed(&self) -> bool {
        self.paper(SIGNED_DIGEST).exists()
    }

    pub fn copy_metadata_from(&self, other: &Self) -> Result<()> {
        for paper in fs::list_dir(&other.0.join(PAPERS)).into_iter().filter(|paper| paper.is_file())
        {
            std::fs::copy(&paper, self.0.join(PAPERS).join(paper.file_name().unwrap_or_default()))
                .io_context("copy", &paper)?;
        }
        Ok(())
    }

    /// Checks that a trusted key has signed `digest` as that of this tree's binary.
    pub fn verify(&self, digest: Digest, trust: &TrustedKeys) -> Result<VerifiedSignature> {
        let signature = self.read_paper(&format!("{SIGNED_DIGEST}.minisig"))?;
        let signed =
            trust.verify_signature(SIGNED_DIGEST, &self.read_paper(SIGNED_DIGEST)?, &signature)?;
        self.check_digest(digest).map(|()| signed)
    }

    /// Checks `digest` against the signed one, whoever has signed that.
    pub fn check_digest(&self, digest: Digest) -> Result<()> {
        let sums = self.read_paper(SIGNED_DIGEST)?;
        let listed = Digest::parse_checksums(&String::from_utf8_lossy(&sums))
            .find(|(_, name)| *name == BINARY_PATH)
            .map(|(digest, _)| digest);
        let listed = listed.ok_or_else(|| {
            Error::invalid(format!("{SIGNED_DIGEST} does not list {BINARY_PATH}"))
        })?;
        let matches =
            digest.ensure_matches(listed, &self.binary().to_string_lossy(), "its signed digest");
        matches.map_err(|error| {
            error.hint(
                "it has been changed since its release: do not trust it, and install it again",
            )
        })
    }

    /// A release that cannot start here must not replace one that can.
    pub async fn smoke_test(&self) -> Result<()> {
        guard::smoke_test(
            guard::command(&self.binary()).arg("--version").env_remove(env::PIN_SHA256),
        )
        .await
        .map_err(|cause| {
            Error::failed(format!("the new binary does not run here: {cause}"))
                .hint("the installed one stays; tell the release's maintainer")
        })
    }

    /// Makes it readable to all, whatever the umask, and safe from a loss of power.
    pub fn set_permissions_and_sync(&self) -> Result<()> {
        for entry in WalkDir::new(&self.0) {
            let entry = entry.io_context("read", &self.0)?;
            let mode = if entry.file_type().is_dir() || entry.path() == self.binary() {
                0o755
            } else {
                0o644
            };
            if !entry.path_is_symlink() {
                std::fs::set_permissions(entry.path(), Permissions::from_mode(mode))
                    .io_context("write", entry.path())?;
            }
        }
        rustix::fs::syncfs(File::open(&self.0).io_context("open", &self.0)?)
            .io_context("write", &self.0)
    }

    /// The files and links that belong in a prefix's own folders, relative to the tree.
    pub fn exported_paths(&self) -> Vec<PathBuf> {
        let entries = WalkDir::new(&self.0)
            .min_depth(1)
            .sort_by_file_name()
            .into_iter()
            .flatten()
            .filter(|entry| !entry.file_type().is_dir());
        let paths =
            entries.filter_map(|entry| Some(entry.path().strip_prefix(&self.0).ok()?.to_owned()));
        paths
            .filter(|path| {
                (path.starts_with("bin") || path.starts_with("share")) && !path.starts_with(PAPERS)
            })
            .collect()
    }

    fn read_paper(&self, name: &str) -> Result<Vec<u8>> {
        let path = self.paper(name);
        fs::read_limited(
            File::open(&path).io_context("read", &path)?,
            &path,
            limits::CONFIG_FILE_BYTES,
        )
    }

    fn paper(&self, name: &str) -> PathBuf {
        self.0.join(PAPERS).join(name)
    }
}
