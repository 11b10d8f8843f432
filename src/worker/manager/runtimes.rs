//! Installs, verifies and removes the releases that one scope's worker runs. A scope is a worker's
//! identity, and a runtime is either one of these releases or the manager's own binary.
//!
//! Each release has a folder of its own. The folder appears complete, through a rename, and is
//! never written to again.

use std::fs::File;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::fail_point;
use crate::client::AppContext;
use crate::error::{Error, IoContext, Result};
use crate::model::limits;
use crate::model::release_target::{self, PinnedRelease, ReleaseTarget};
use crate::release::{Digest, ReleaseArtifact, ReleaseTree, TrustedKeys};
use crate::sys::{env, fs};
use crate::worker::manager_state::Runtime;

const MANIFEST_FILE: &str = "manifest.json";
/// The file that marks the runtime folders as a cache. Paths in a cache do not count as stable, so
/// none of them is written permanently into an agent's config.
const CACHE_TAG_FILE: &str = "CACHEDIR.TAG";
const CACHE_TAG_CONTENT: &str = "Signature: 8a477f597d28d172789f06886806bc55\n";
/// The number of bytes of a release's digest that appear in the name of its folder.
const DIR_NAME_DIGEST_BYTES: usize = 8;

/// The installed releases of one scope.
pub struct RuntimeStore {
    app: AppContext,
    dir: PathBuf,
    /// The keys that a release has to be signed with.
    pub trusted_keys: TrustedKeys,
}

/// The description of an installed release. It holds only identities and hashes, because a download
/// address may contain a secret.
#[derive(Serialize, Deserialize)]
struct Manifest {
    #[serde(flatten)]
    release: PinnedRelease,
    architecture: String,
    binary_sha256: String,
    /// The commit that the release was built from, if the server has named one.
    source_sha: Option<String>,
}

impl RuntimeStore {
    /// Returns the runtime store of `scope`, without creating its folder.
    pub fn new(app: &AppContext, scope: &str, trusted_keys: TrustedKeys) -> Self {
        Self { app: app.clone(), dir: app.dirs.data.join("runtimes").join(scope), trusted_keys }
    }

    /// Returns the absolute path of the runtime's executable. A release is first checked against
    /// its manifest and the keys that are currently trusted.
    pub fn verified_program(&self, runtime: &Runtime) -> Result<PathBuf> {
        let Runtime::Release(release) = runtime else {
            return self.app.env.executable().map(Path::to_owned);
        };
        let tree = ReleaseTree(self.release_dir(release));
        let manifest_path = tree.0.join(MANIFEST_FILE);
        let json = fs::read_text(&manifest_path, limits::CONFIG_FILE_BYTES)?;
        let manifest: Manifest = serde_json::from_str(&json)
            .map_err(|error| Error::from(error).with_context(manifest_path.display()))?;

        let binary = tree.binary();
        let digest = Digest::from_file(&binary)?;
        let expected_digest = manifest.binary_sha256.parse()?;
        digest.ensure_matches(expected_digest, &binary.to_string_lossy(), "its manifest")?;

        let is_expected_release = manifest.release == *release
            && tree.verify(digest, &self.trusted_keys)?.version == release.version;
        if !is_expected_release {
            return Err(Error::invalid(format!("{} holds another release", tree.0.display())));
        }
        Ok(binary)
    }

    /// Downloads and installs the release of `target`, unless an intact copy is installed.
    ///
    /// The release must not be in use, because a damaged copy is removed and replaced.
    pub async fn install(&self, target: &ReleaseTarget) -> Result<()> {
        let release = target.release.clone();
        let release_dir = self.release_dir(&release);
        if self.verified_program(&Runtime::Release(release.clone())).is_ok() {
            return Ok(());
        }
        let artifact = ReleaseArtifact::from_release_target(target, &self.trusted_keys).await?;
        let staging_dir = self.create_temp_dir()?;
        let tree = ReleaseTree(staging_dir.path().to_owned());
        let ignore_progress = |_, _| ();
        artifact.download_and_unpack(&tree.0, &self.trusted_keys, ignore_progress).await?;
        fail_point(&self.app.env, "unpacked");

        let manifest = Manifest {
            release,
            architecture: env::ARCHITECTURE.to_owned(),
            binary_sha256: Digest::from_file(&tree.binary())?.to_string(),
            source_sha: target.source_sha.clone().filter(|sha| release_target::is_commit_hash(sha)),
        };
        fs::write_atomic(&tree.0.join(MANIFEST_FILE), &serde_json::to_vec_pretty(&manifest)?)?;
        tree.set_permissions_and_sync()?;

        if release_dir.exists() {
            self.remove_atomically(&release_dir)?;
        }
        std::fs::rename(&tree.0, &release_dir).io_context("create", &release_dir)?;
        File::open(&self.dir).and_then(|dir| dir.sync_all()).io_context("create", &release_dir)?;
        fail_point(&self.app.env, "installed");
        Ok(())
    }

    /// Removes everything except the runtimes in `keep`. That includes the folders that a killed
    /// manager has left partly installed or partly removed.
    pub fn prune(&self, keep: &[Runtime]) -> Result<()> {
        for path in fs::list_dir(&self.dir) {
            let is_kept = keep.iter().any(|runtime| match runtime {
                Runtime::Release(release) => self.release_dir(release) == path,
                Runtime::Own => false,
            });
            if !is_kept {
                self.remove_atomically(&path)?;
            }
        }
        Ok(())
    }

    /// Moves `path` into a temporary folder, which is deleted on return. A kill therefore cannot
    /// leave part of a release under its real name.
    fn remove_atomically(&self, path: &Path) -> Result<()> {
        let trash_dir = self.create_temp_dir()?;
        std::fs::rename(path, trash_dir.path().join("old")).io_context("remove", path)?;
        fail_point(&self.app.env, "collecting");
        Ok(())
    }

    /// Creates a temporary folder next to the releases. Also creates their parent folder and the
    /// cache tag.
    fn create_temp_dir(&self) -> Result<TempDir> {
        fs::create_private_dir(&self.dir)?;
        let tag_path = self.dir.with_file_name(CACHE_TAG_FILE);
        std::fs::write(&tag_path, CACHE_TAG_CONTENT).io_context("write", &tag_path)?;
        TempDir::with_prefix_in(".draft", &self.dir).io_context("write in", &self.dir)
    }

    fn release_dir(&self, release: &PinnedRelease) -> PathBuf {
        let short_digest = hex::encode(&release.sha256[..DIR_NAME_DIGEST_BYTES]);
        self.dir.join(format!("{}-{short_digest}", release.version))
    }
}
