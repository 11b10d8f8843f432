//! Finds a release's tarball for this machine, and unpacks it only after it has been verified.
//!
//! A pin is a digest that the tarball must have. It comes from the user or from a server.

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

/// The name of a release's index, which lists the digest of each tarball.
const INDEX_FILE: &str = "SHA256SUMS";
const TARBALL_SUFFIX: &str = ".tar.gz";

/// The URL of a release's directory, or of a file in it. A local path is held as a `file:` URL.
#[derive(Debug, Clone)]
pub struct ReleaseSource(Url);

/// A tarball that can be downloaded, with the version and digest that it must have.
pub struct ReleaseArtifact {
    pub version: Version,
    /// The tarball's name in the index, which may differ from the last segment of its URL.
    file_name: String,
    source: ReleaseSource,
    digest: Digest,
}

impl ReleaseSource {
    /// Returns the source that the user `requested`, or else the one in the config file, or else
    /// the one that is built into this binary. A relative path is resolved against `cwd`.
    pub fn resolve(requested: Option<&str>, config: &Config, cwd: &Path) -> Result<Self> {
        let built_in = BUILT_IN_URL.filter(|url| !url.is_empty());
        let configured = config.release()?.url;
        let Some(location) = requested.or(configured.as_deref()).or(built_in) else {
            let config_path = config.path.display();
            let hint = format!("give `--from URL`, or set `release.url` in {config_path}");
            return Err(Error::usage("this build has no default release URL").hint(hint));
        };
        let parsed_url = if location.contains("://") {
            Url::parse(location).ok()
        } else {
            Url::from_file_path(cwd.join(location)).ok()
        };
        let supported_url =
            parsed_url.filter(|url| matches!(url.scheme(), "https" | "http" | "file"));
        let Some(mut url) = supported_url else {
            let message = "the release location is neither a web address nor a path";
            return Err(Error::usage(message).hint("name the folder that holds SHA256SUMS"));
        };
        // A directory needs a trailing slash, because `sibling` replaces the last path segment.
        let names_file = url.path().ends_with(INDEX_FILE) || url.path().ends_with(TARBALL_SUFFIX);
        if !names_file && !url.path().ends_with('/') {
            url.set_path(&format!("{}/", url.path()));
        }
        Ok(Self(url))
    }

    fn file_name(&self) -> String {
        release_target::last_path_segment(&self.0)
    }

    /// Returns the source of the file `file_name` in the same release directory.
    fn sibling(&self, file_name: &str) -> Self {
        let mut url = self.0.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop().push(file_name);
        }
        Self(url)
    }

    /// Reads a small file, such as the index or its signature, without reporting progress.
    async fn read_metadata_file(&self) -> Result<Vec<u8>> {
        self.read(limits::CONFIG_FILE_BYTES, |_, _| ()).await
    }

    /// Reads the file from disk or downloads it. Fails if it is larger than `limit`.
    async fn read(&self, limit: Limit, on_progress: impl Fn(u64, Option<u64>)) -> Result<Vec<u8>> {
        if self.0.scheme() == "file"
            && let Ok(path) = self.0.to_file_path()
        {
            let file = File::open(&path).io_context("read", &path)?;
            return fs::read_limited(file, &path, limit);
        }
        self.download(limit, on_progress).await.map_err(|error| {
            // The message leaves out the rest of the URL's path, which may be a secret.
            let origin = self.0.origin().ascii_serialization();
            let context = format!("cannot download {} from {origin}", self.file_name());
            error.with_context(context).hint("check the address, and try again")
        })
    }

    async fn download(
        &self,
        limit: Limit,
        on_progress: impl Fn(u64, Option<u64>),
    ) -> Result<Vec<u8>> {
        let request = http::client(Policy::default())?.get(self.0.clone());
        let response = request.send().await.map_err(http::request_error)?;
        if !response.status().is_success() {
            return Err(Error::failed(format!("the server answered {}", response.status())));
        }
        let total_bytes = response.content_length();
        http::read_body(response, limit, |received| on_progress(received, total_bytes)).await
    }
}

/// Formats the URL without its credentials and its query, which may be secret.
impl fmt::Display for ReleaseSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host_and_path = &self.0[url::Position::BeforeHost..url::Position::AfterPath];
        write!(f, "{}://{host_and_path}", self.0.scheme())
    }
}

impl ReleaseArtifact {
    /// Finds the tarball for this machine at `source`, and checks its digest against `pin`, if any.
    ///
    /// A trusted key must have signed the index. A pin alone is enough only if no key is trusted.
    pub async fn find(
        source: &ReleaseSource,
        trusted_keys: &TrustedKeys,
        pin: Option<Digest>,
    ) -> Result<Self> {
        let requested_tarball =
            Some(source.file_name()).filter(|name| name.ends_with(TARBALL_SUFFIX));
        if !trusted_keys.has_key() {
            let Some(digest) = pin else { return Err(trusted_keys.no_key_error()) };
            // With a tarball's name and its digest, there is no need to read the index.
            if let Some(file_name) = requested_tarball {
                let version =
                    version_for_this_machine(&file_name).ok_or_else(|| no_release_error(source))?;
                return Ok(Self { version, file_name, source: source.clone(), digest });
            }
        }

        let artifact =
            Self::find_in_index(source, trusted_keys, requested_tarball.as_deref()).await?;
        if let Some(pin) = pin {
            artifact.digest.ensure_matches(pin, &artifact.file_name, "the pin").map_err(
                |error| error.hint("pin the SHA-256 of the tarball, and not that of the binary"),
            )?;
        }
        Ok(artifact)
    }

    /// Returns the first tarball for this machine in the index at `source`, or the one that is
    /// named `requested_tarball`. If a key is trusted, the index must be signed for that tarball's
    /// version.
    async fn find_in_index(
        source: &ReleaseSource,
        trusted_keys: &TrustedKeys,
        requested_tarball: Option<&str>,
    ) -> Result<Self> {
        let index = source.sibling(INDEX_FILE).read_metadata_file().await?;
        let signed_version = if trusted_keys.has_key() {
            let signature_source = source.sibling(&format!("{INDEX_FILE}.minisig"));
            let signature = signature_source.read_metadata_file().await?;
            Some(trusted_keys.verify_signature(INDEX_FILE, &index, &signature)?.version)
        } else {
            None
        };

        let index = String::from_utf8_lossy(&index);
        for (digest, file_name) in Digest::parse_checksums(&index) {
            if requested_tarball.is_none_or(|requested| requested == file_name)
                && let Some(version) = version_for_this_machine(file_name)
                && signed_version.as_ref().is_none_or(|signed| *signed == version)
            {
                let source = source.sibling(file_name);
                return Ok(Self { version, file_name: file_name.to_owned(), source, digest });
            }
        }
        Err(no_release_error(source))
    }

    /// Finds the tarball for this machine in the release that a server tells its workers to run.
    ///
    /// A trusted key must have signed the index, and the index must list the digest that the server
    /// has pinned.
    pub async fn from_release_target(
        target: &ReleaseTarget,
        trusted_keys: &TrustedKeys,
    ) -> Result<Self> {
        let ReleaseTarget { release, url, file_name: pinned_name, index_url, .. } = target;
        if !release_target::is_http_url(url) || !release_target::is_http_url(index_url) {
            return Err(Error::invalid("the server's release URL is not an HTTP or HTTPS URL"));
        }
        let index_source = ReleaseSource(index_url.clone());
        let mut signature_url = index_url.clone();
        signature_url.set_path(&format!("{}.minisig", index_url.path()));

        let index = index_source.read_metadata_file().await?;
        let signature = ReleaseSource(signature_url).read_metadata_file().await?;
        let version = trusted_keys.verify_signature(INDEX_FILE, &index, &signature)?.version;
        if version != release.version {
            return Err(Error::invalid(format!("{INDEX_FILE} is signed for version {version}")));
        }

        let index = String::from_utf8_lossy(&index);
        let (listed_digest, _) = Digest::parse_checksums(&index)
            .find(|(_, name)| name == pinned_name)
            .ok_or_else(|| not_listed_error("the advertised tarball"))?;
        listed_digest.ensure_matches(release.sha256.into(), pinned_name, "the server's pin")?;

        // The pinned tarball may be for a different architecture, so the index is searched again
        // for this machine's tarball of the same version.
        let (digest, file_name) = Digest::parse_checksums(&index)
            .find(|(_, name)| version_for_this_machine(name).as_ref() == Some(&version))
            .ok_or_else(|| not_listed_error(env::ARCHITECTURE))?;
        let source = if file_name == pinned_name {
            ReleaseSource(url.clone())
        } else {
            index_source.sibling(file_name)
        };
        Ok(Self { version, file_name: file_name.to_owned(), source, digest })
    }

    /// Downloads the tarball, checks its digest, and unpacks it into `destination`. If a key is
    /// trusted, this also verifies the signature and the version of the unpacked binary.
    ///
    /// `on_progress` receives the number of bytes downloaded so far, and the total if it is known.
    pub async fn download_and_unpack(
        &self,
        destination: &Path,
        trusted_keys: &TrustedKeys,
        on_progress: impl Fn(u64, Option<u64>),
    ) -> Result<()> {
        let file_name = &self.file_name;
        let tarball = self.source.read(limits::RELEASE_BYTES, on_progress).await?;
        Digest::from_bytes(&tarball)
            .ensure_matches(self.digest, file_name, "the release")
            .map_err(with_retry_hint)?;
        let top_dir = file_name.trim_end_matches(TARBALL_SUFFIX);
        unpack(&tarball, top_dir, destination)
            .map_err(|error| with_retry_hint(error.with_context(file_name)))?;

        if trusted_keys.has_key() {
            let tree = ReleaseTree(destination.to_owned());
            let binary_digest = Digest::from_file(&tree.binary())?;
            let signature = tree.verify(binary_digest, trusted_keys)?;
            if signature.version != self.version {
                let message = format!("{file_name} holds the binary of another version");
                return Err(with_retry_hint(Error::invalid(message)));
            }
        }
        Ok(())
    }
}

/// Returns the version in a tarball's name, or `None` unless `file_name` names a tarball for this
/// machine's architecture.
fn version_for_this_machine(file_name: &str) -> Option<Version> {
    let (version, architecture) = release_target::parse_tarball_name(file_name)?;
    if architecture == env::ARCHITECTURE { Some(version) } else { None }
}

fn no_release_error(source: &ReleaseSource) -> Error {
    Error::not_found(format!("{source} has no release for {}", env::ARCHITECTURE))
        .hint("name a release's folder, or its tarball for this machine")
}

fn not_listed_error(missing_entry: &str) -> Error {
    Error::not_found(format!("{INDEX_FILE} does not list {missing_entry}"))
}

/// Adds the hint for a tarball that was downloaded but cannot be used.
fn with_retry_hint(error: Error) -> Error {
    error.hint("try again, and tell the release's maintainer if the problem persists")
}
