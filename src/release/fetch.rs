//! Finds a release's tarball for this machine, and unpacks it only once it has been verified.

use std::fmt;
use std::fs::File;
use std::path::Path;

use reqwest::redirect::Policy;
use semver::Version;
use url::Url;

use super::unpack::unpack;
use super::{BUILT_IN_URL, Digest, ReleaseTree, TrustedKeys};
use crate::error::{Error, IoContext, Result};
use crate::model::limits::{self, Limit};
use crate::model::release_target::{self, ReleaseTarget};
use crate::sys::config::Config;
use crate::sys::{env, fs, http};

const INDEX: &str = "SHA256SUMS";
const TARBALL: &str = ".tar.gz";

/// The address or path of a release's folder, or of a file in it.
#[derive(Debug, Clone)]
pub struct ReleaseSource(Url);

/// A tarball, and what it has to be.
pub struct ReleaseArtifact {
    pub version: Version,
    /// As the index has it, which its address need not.
    name: String,
    origin: ReleaseSource,
    digest: Digest,
}

impl ReleaseSource {
    /// The one that the user `named`, or else the operator's, or else the build's.
    pub fn resolve(named: Option<&str>, config: &Config, cwd: &Path) -> Result<Self> {
        let text = named
            .or(config.release.url.as_deref())
            .or(BUILT_IN_URL.filter(|url| !url.is_empty()))
            .ok_or_else(|| {
                Error::usage("this build knows no place for releases").hint(format!(
                    "give `--from URL`, or set `release.url` in {}",
                    config.path.display()
                ))
            })?;
        let url = if text.contains("://") {
            Url::parse(text).ok()
        } else {
            Url::from_file_path(cwd.join(text)).ok()
        };
        let mut url = url
            .filter(|url| ["https", "http", "file"].contains(&url.scheme()))
            .ok_or_else(|| {
                Error::usage("the place of the release is neither a web address nor a path")
                    .hint("name the folder that holds SHA256SUMS")
            })?;
        if ![INDEX, TARBALL, "/"].iter().any(|end| url.path().ends_with(end)) {
            url.set_path(&format!("{}/", url.path()));
        }
        Ok(Self(url))
    }

    fn name(&self) -> String {
        release_target::last_path_segment(&self.0)
    }

    fn beside(&self, name: &str) -> Self {
        let mut url = self.0.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop().push(name);
        }
        Self(url)
    }

    async fn read(&self, limit: Limit, progress: impl Fn(u64, Option<u64>)) -> Result<Vec<u8>> {
        if let Some(path) = self.0.to_file_path().ok().filter(|_| self.0.scheme() == "file") {
            return fs::read_limited(File::open(&path).io_context("read", &path)?, &path, limit);
        }
        let download = async {
            let response = http::client(Policy::default())?
                .get(self.0.clone())
                .send()
                .await
                .map_err(http::request_error)?;
            if !response.status().is_success() {
                return Err(Error::failed(format!("the server answered {}", response.status())));
            }
            let length = response.content_length();
            http::read_body(response, limit, |received| progress(received, length)).await
        };
        // The rest of its path may be a secret.
        download.await.map_err(|error| {
            error
                .with_context(format!(
                    "cannot download {} from {}",
                    self.name(),
                    self.0.origin().ascii_serialization()
                ))
                .hint("check the address, and try again")
        })
    }
}

/// Without a password or a query, which may be secret.
impl fmt::Display for ReleaseSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}://{}",
            self.0.scheme(),
            &self.0[url::Position::BeforeHost..url::Position::AfterPath]
        )
    }
}

impl ReleaseArtifact {
    /// A trusted key has to have signed the index. Only where none is trusted does `pin` do alone.
    pub async fn find(
        origin: &ReleaseSource,
        trust: &TrustedKeys,
        pin: Option<Digest>,
    ) -> Result<Self> {
        let named = Some(origin.name()).filter(|name| name.ends_with(TARBALL));
        let none = || {
            Error::not_found(format!("{origin} has no release for {}", env::ARCHITECTURE))
                .hint("name a release's folder, or its tarball for this machine")
        };
        match (trust.has_key(), pin, &named) {
            (false, None, _) => return Err(trust.no_key_error()),
            (false, Some(digest), Some(name)) => {
                return Ok(Self {
                    version: version_in(name).ok_or_else(none)?,
                    name: name.clone(),
                    origin: origin.clone(),
                    digest,
                });
            }
            _ => {}
        }

        let read =
            async |name: &str| origin.beside(name).read(limits::CONFIG_FILE_BYTES, |_, _| ()).await;
        let (index, mut signed_version) = (read(INDEX).await?, None);
        if trust.has_key() {
            signed_version = Some(
                trust
                    .verify_signature(INDEX, &index, &read(&format!("{INDEX}.minisig")).await?)?
                    .version,
            );
        }
        let index = String::from_utf8_lossy(&index);
        let mut offers = Digest::parse_checksums(&index)
            .filter(|(_, name)| named.as_ref().is_none_or(|named| named == name))
            .filter_map(|(digest, name)| {
                Some(Self {
                    version: version_in(name)?,
                    name: name.to_owned(),
                    origin: origin.beside(name),
                    digest,
                })
            });
        let offer = offers
            .find(|offer| signed_version.as_ref().is_none_or(|signed| *signed == offer.version))
            .ok_or_else(none)?;
        let pinned =
            pin.map_or(Ok(()), |pin| offer.digest.ensure_matches(pin, &offer.name, "the pin"));
        pinned.map(|()| offer).map_err(|error| {
            error.hint("pin the SHA-256 of the tarball, and not that of the binary")
        })
    }

    /// The tarball for this machine, from an index that a trusted key has signed and that lists the server's pin.
    pub async fn from_release_target(advert: &ReleaseTarget, trust: &TrustedKeys) -> Result<Self> {
        let ReleaseTarget { release, url, file_name, index_url, .. } = advert;
        if !(release_target::is_http_url(url) && release_target::is_http_url(index_url)) {
            return Err(Error::invalid("the server names no web address for it"));
        }
        let (place, mut signature) =
            (ReleaseSource(index_url.clone()), ReleaseSource(index_url.clone()));
        signature.0.set_path(&format!("{}.minisig", index_url.path()));
        let index = place.read(limits::CONFIG_FILE_BYTES, |_, _| ()).await?;
        let version = trust
            .verify_signature(
                INDEX,
                &index,
                &signature.read(limits::CONFIG_FILE_BYTES, |_, _| ()).await?,
            )?
            .version;
        if version != release.version {
            return Err(Error::invalid(format!("{INDEX} is signed for version {version}")));
        }
        let index = String::from_utf8_lossy(&index);
        let listed = |is_meant: &dyn Fn(&str) -> bool, what: &str| {
            let found = Digest::parse_checksums(&index).find(|(_, name)| is_meant(name));
            found.ok_or_else(|| Error::not_found(format!("{INDEX} does not list {what}")))
        };
        let (pinned, _) = listed(&|name| name == file_name, "the advertised tarball")?;
        pinned.ensure_matches(release.sha256.into(), file_name, "the server's pin")?;
        let (digest, name) =
            listed(&|name| version_in(name).as_ref() == Some(&version), env::ARCHITECTURE)?;
        let origin =
            if name == file_name { ReleaseSource(url.clone()) } else { place.beside(name) };
        Ok(Self { version, name: name.to_owned(), origin, digest })
    }

    /// `progress` gets the bytes so far, and their total if that is known.
    pub async fn download_and_unpack(
        &self,
        folder: &Path,
        trust: &TrustedKeys,
        progress: impl Fn(u64, Option<u64>),
    ) -> Result<()> {
        let (name, tarball) =
            (&self.name, self.origin.read(limits::RELEASE_BYTES, progress).await?);
        let unusable = |error: Error| {
            error.hint("try again, and tell the release's maintainer if it stays so")
        };
        Digest::from_bytes(&tarball)
            .ensure_matches(self.digest, name, "the release")
            .map_err(unusable)?;
        unpack(&tarball, name.trim_end_matches(TARBALL), folder)
            .map_err(|error| unusable(error.with_context(name)))?;

        let tree = ReleaseTree(folder.to_owned());
        if trust.has_key()
            && tree.verify(Digest::from_file(&tree.binary())?, trust)?.version != self.version
        {
            return Err(unusable(Error::invalid(format!(
                "{name} holds the binary of another version"
            ))));
        }
        Ok(())
    }
}

/// The version in the name of a tarball for this machine.
fn version_in(name: &str) -> Option<Version> {
    release_target::parse_tarball_name(name)
        .filter(|(_, architecture)| *architecture == env::ARCHITECTURE)
        .map(|(version, _)| version)
}
