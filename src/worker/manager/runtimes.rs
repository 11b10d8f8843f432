//! The runtime folders of one scope. Each appears whole, by a rename, and is never written again.

use std::fs::File;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::machine::Runtime;
use super::reach;
use crate::backend::Site;
use crate::error::{Error, IoContext, Result};
use crate::model::advert::{self, Advert, Release};
use crate::model::limits;
use crate::release::{Digest, Offer, Tree, Trust};
use crate::sys::{env, fs};

const MANIFEST: &str = "manifest.json";
/// It marks paths in here as ones that do not last, so none is taken for good into an agent's config.
const CACHE_TAG: (&str, &str) = ("CACHEDIR.TAG", "Signature: 8a477f597d28d172789f06886806bc55\n");

pub struct Runtimes {
    site: Site,
    folder: PathBuf,
    pub trust: Trust,
}

/// Identities and hashes only: an address may hold a secret.
#[derive(Serialize, Deserialize)]
struct Manifest {
    #[serde(flatten)]
    release: Release,
    architecture: String,
    binary_sha256: String,
    source_sha: Option<String>,
}

impl Runtimes {
    pub fn of(site: &Site, scope: &str, trust: Trust) -> Self {
        Self { site: site.clone(), folder: site.dirs.data.join("runtimes").join(scope), trust }
    }

    /// The absolute path of its program, once that has been checked against its manifest and today's keys.
    pub fn program(&self, runtime: &Runtime) -> Result<PathBuf> {
        let Runtime::Release(release) = runtime else {
            return self.site.env.executable().map(Path::to_owned);
        };
        let tree = Tree(self.path(release));
        let path = tree.0.join(MANIFEST);
        let manifest: Manifest = serde_json::from_str(&fs::read_text(&path, limits::CONFIG)?)
            .map_err(|error| Error::from(error).within(path.display()))?;
        let digest = Digest::of_file(&tree.binary())?;
        digest.expect(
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
    pub async fn install(&self, advert: &Advert) -> Result<()> {
        let (release, path) = (advert.release.clone(), self.path(&advert.release));
        if self.program(&Runtime::Release(release.clone())).is_ok() {
            return Ok(());
        }
        let offer = Offer::advertised(advert, &self.trust).await?;
        let draft = self.draft()?;
        let tree = Tree(draft.path().to_owned());
        offer.unpack_into(&tree.0, &self.trust, |_, _| ()).await?;
        reach(&self.site.env, "unpacked");

        let manifest = Manifest {
            release,
            architecture: env::ARCHITECTURE.to_owned(),
            binary_sha256: Digest::of_file(&tree.binary())?.to_string(),
            source_sha: advert.source_sha.clone().filter(|sha| advert::is_commit(sha)),
        };
        fs::replace(&tree.0.join(MANIFEST), &serde_json::to_vec_pretty(&manifest)?)?;
        tree.seal()?;
        if path.exists() {
            self.discard(&path)?;
        }
        std::fs::rename(&tree.0, &path)
            .and_then(|()| File::open(&self.folder)?.sync_all())
            .cannot("create", &path)?;
        reach(&self.site.env, "installed");
        Ok(())
    }

    /// Also what a killed manager has left half made or half removed.
    pub fn collect(&self, keep: &[Runtime]) -> Result<()> {
        let is_kept = |path: &PathBuf| {
            keep.iter().any(
                |kept| matches!(kept, Runtime::Release(release) if self.path(release) == *path),
            )
        };
        fs::entries(&self.folder)
            .iter()
            .filter(|path| !is_kept(path))
            .try_for_each(|path| self.discard(path))
    }

    /// In one step, so that a kill cannot leave half of it under its name.
    fn discard(&self, path: &Path) -> Result<()> {
        let bin = self.draft()?;
        std::fs::rename(path, bin.path().join("old")).cannot("remove", path)?;
        reach(&self.site.env, "collecting");
        Ok(())
    }

    fn draft(&self) -> Result<TempDir> {
        fs::create_private_dir(&self.folder)?;
        let tag = self.folder.with_file_name(CACHE_TAG.0);
        std::fs::write(&tag, CACHE_TAG.1).cannot("write", &tag)?;
        TempDir::with_prefix_in(".draft", &self.folder).cannot("write in", &self.folder)
    }

    fn path(&self, Release { version, sha256 }: &Release) -> PathBuf {
        self.folder.join(format!("{version}-{}", hex::encode(&sha256[..8])))
    }
}
