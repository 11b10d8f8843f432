//! The runtime folders of one scope. Each appears whole, by a rename, and is never written again.

use std::fs::File;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::fail_point;
use super::state_machine::Runtime;
use crate::backend::AppContext;
use crate::error::{Error, IoContext, Result};
use crate::model::limits;
use crate::model::release_target::{self, PinnedRelease, ReleaseTarget};
use crate::release::{Digest, ReleaseArtifact, ReleaseTree, TrustedKeys};
use crate::sys::{env, fs};

const MANIFEST: &str = "manifest.json";
/// It marks paths in here as ones that do not last, so none is taken for good into an agent's config.
const CACHE_TAG: (&str, &str) = ("CACHEDIR.TAG", "Signature: 8a477f597d28d172789f06886806bc55\n");

pub struct RuntimeStore {
    site: AppContext,
    folder: PathBuf,
    pub trust: TrustedKeys,
}

/// Identities and hashes only: an address may hold a secret.
#[derive(Serialize, Deserialize)]
struct Manifest {
    #[serde(flatten)]
    release: PinnedRelease,
    architecture: String,
    binary_sha256: String,
    source_sha: Option<String>,
}

impl RuntimeStore {
    pub fn new(site: &AppContext, scope: &str, trust: TrustedKeys) -> Self {
        Self { site: site.clone(), folder: site.dirs.data.join("runtimes").join(scope), trust }
    }

    /// The absolute path of its program, once that has been checked against its manifest and today's keys.
    pub fn verified_program(&self, runtime: &Runtime) -> Result<PathBuf> {
        let Runtime::Release(release) = runtime else {
            return self.site.env.executable().map(Path::to_owned);
        };
        let tree = ReleaseTree(self.path(release));
        let path = tree.0.join(MANIFEST);
        let manifest: Manifest =
            serde_json::from_str(&fs::read_text(&path, limits::CONFIG_FILE_BYTES)?)
                .map_err(|error| Error::from(error).with_context(path.display()))?;
        let digest = Digest::from_file(&tree.binary())?;
        digest.ensure_matches(
            manifest.binary_sha256.parse()?,
            &tree.binary().to_string_lossy(),
            "its manifest",
        )?;
        if manifest.release != *release
            || tree.verify(digest, &self.trust)?.version != release.version
        {
            return Err(Error::invalid(format!("{} holds another release", tree.0.display())));
        }
        Ok(tree.binary())
    }

    /// It must not be in use: a folder that is there and damaged is discarded first.
    pub async fn install(&self, advert: &ReleaseTarget) -> Result<()> {
        let (release, path) = (advert.release.clone(), self.path(&advert.release));
        if self.verified_program(&Runtime::Release(release.clone())).is_ok() {
            return Ok(());
        }
        let offer = ReleaseArtifact::from_release_target(advert, &self.trust).await?;
        let draft = self.draft()?;
        let tree = ReleaseTree(draft.path().to_owned());
        offer.download_and_unpack(&tree.0, &self.trust, |_, _| ()).await?;
        fail_point(&self.site.env, "unpacked");

        let manifest = Manifest {
            release,
            architecture: env::ARCHITECTURE.to_owned(),
            binary_sha256: Digest::from_file(&tree.binary())?.to_string(),
            source_sha: advert.source_sha.clone().filter(|sha| release_target::is_commit_hash(sha)),
        };
        fs::write_atomic(&tree.0.join(MANIFEST), &serde_json::to_vec_pretty(&manifest)?)?;
        tree.set_permissions_and_sync()?;
        if path.exists() {
            self.discard(&path)?;
        }
        std::fs::rename(&tree.0, &path)
            .and_then(|()| File::open(&self.folder)?.sync_all())
            .io_context("create", &path)?;
        fail_point(&self.site.env, "installed");
        Ok(())
    }

    /// Also what a killed manager has left half made or half removed.
    pub fn prune(&self, keep: &[Runtime]) -> Result<()> {
        let is_kept = |path: &PathBuf| {
            keep.iter().any(
                |kept| matches!(kept, Runtime::Release(release) if self.path(release) == *path),
            )
        };
        fs::list_dir(&self.folder)
            .iter()
            .filter(|path| !is_kept(path))
            .try_for_each(|path| self.discard(path))
    }

    /// In one step, so that a kill cannot leave half of it under its name.
    fn discard(&self, path: &Path) -> Result<()> {
        let bin = self.draft()?;
        std::fs::rename(path, bin.path().join("old")).io_context("remove", path)?;
        fail_point(&self.site.env, "collecting");
        Ok(())
    }

    fn draft(&self) -> Result<TempDir> {
        fs::create_private_dir(&self.folder)?;
        let tag = self.folder.with_file_name(CACHE_TAG.0);
        std::fs::write(&tag, CACHE_TAG.1).io_context("write", &tag)?;
        TempDir::with_prefix_in(".draft", &self.folder).io_context("write in", &self.folder)
    }

    fn path(&self, PinnedRelease { version, sha256 }: &PinnedRelease) -> PathBuf {
        self.folder.join(format!("{version}-{}", hex::encode(&sha256[..8])))
    }
}
