//! The release that a server wants its workers to run. It is a wish: a worker checks all of it.

use semver::Version;
use serde::{Deserialize, Serialize};
use url::Url;

use super::profile::Profile;
use crate::error::{Error, Result};

const VERSION: &str = "CYBORGY_CLI_LATEST_VERSION";
const URL: &str = "CYBORGY_CLI_ARTIFACT_URL";
const SHA256: &str = "CYBORGY_CLI_ARTIFACT_SHA256";
const INDEX_URL: &str = "CYBORGY_CLI_ARTIFACT_INDEX_URL";
const FILENAME: &str = "CYBORGY_CLI_ARTIFACT_FILENAME";
const SOURCE_SHA: &str = "CYBORGY_CLI_ARTIFACT_SOURCE_SHA";

/// A manager outlives many releases of the server, so fields may only be added to this.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReleaseTarget {
    #[serde(flatten)]
    pub release: PinnedRelease,
    /// Of the tarball, for one architecture. The index lists the others.
    pub url: Url,
    pub file_name: String,
    pub index_url: Url,
    pub source_sha: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PinnedRelease {
    pub version: Version,
    /// The pin: that of the advertised tarball.
    #[serde(with = "hex")]
    pub sha256: [u8; 32],
}

impl ReleaseTarget {
    /// `None` if none of the variables is set. No error repeats an address, which may hold a secret.
    pub fn from_env(
        variable: impl Fn(&str) -> Option<String>,
        profile: Profile,
    ) -> Result<Option<Self>> {
        let get = |name: &str| {
            variable(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
        };
        let required = [VERSION, URL, SHA256, INDEX_URL];
        let [Some(version), Some(url), Some(sha256), Some(index_url)] = required.map(get) else {
            if required.iter().chain(&[FILENAME, SOURCE_SHA]).all(|name| get(name).is_none()) {
                return Ok(None);
            }
            let missing: Vec<_> = required.into_iter().filter(|name| get(name).is_none()).collect();
            return Err(Error::invalid(format!(
                "the advertised release lacks {}",
                missing.join(", ")
            ))
            .hint("set that too, or unset every CYBORGY_CLI_ variable"));
        };
        let wrong =
            |name: &str, hint: &str| Error::invalid(format!("{name} is not valid")).hint(hint);
        let address = |name, text: &str| {
            Url::parse(text)
                .ok()
                .filter(is_http_url)
                .ok_or_else(|| wrong(name, "give an http or https address"))
        };
        let version = version
            .trim_start_matches('v')
            .parse()
            .map_err(|_| wrong(VERSION, "write it as in 1.2.3"))?;
        let sha256 =
            hex::FromHex::from_hex(sha256.trim_start_matches("sha256:")).map_err(|_| {
                wrong(SHA256, "give the tarball's 64 hexadecimal digits from SHA256SUMS")
            })?;
        let url = address(URL, &url)?;
        let file_name = get(FILENAME).unwrap_or_else(|| last_path_segment(&url));
        if parse_tarball_name(&file_name).is_none_or(|(named, _)| named != version) {
            return Err(Error::invalid(format!(
                "neither {FILENAME} nor {URL} names a tarball of version {version}"
            ))
            .hint(format!(
                "correct {VERSION}, or set {FILENAME} to the name in SHA256SUMS, as in \
                 cyborgy-{version}-x86_64{SUFFIX}"
            )));
        }
        let source_sha = get(SOURCE_SHA);
        if source_sha.is_some() && profile != Profile::Dev {
            return Err(Error::invalid(format!("{SOURCE_SHA} is only for `cyborgy-dev serve`"))
                .hint("unset it"));
        }
        if source_sha.as_deref().is_some_and(|sha| !is_commit_hash(sha)) {
            return Err(wrong(SOURCE_SHA, "give the whole hash of a commit"));
        }
        Ok(Some(Self {
            release: PinnedRelease { version, sha256 },
            url,
            file_name,
            index_url: address(INDEX_URL, &index_url)?,
            source_sha,
        }))
    }
}

const SUFFIX: &str = "-unknown-linux-musl.tar.gz";

/// The version and the architecture in it.
pub fn parse_tarball_name(name: &str) -> Option<(Version, &str)> {
    let (version, architecture) =
        name.strip_prefix("cyborgy-")?.strip_suffix(SUFFIX)?.rsplit_once('-')?;
    Some((version.parse().ok()?, architecture))
}

pub fn last_path_segment(url: &Url) -> String {
    let segment = url.path().rsplit('/').next().unwrap_or_default();
    percent_encoding::percent_decode_str(segment).decode_utf8_lossy().into_owned()
}

pub fn is_http_url(url: &Url) -> bool {
    ["https", "http"].contains(&url.scheme())
}

pub fn is_commit_hash(text: &str) -> bool {
    [40, 64].contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
