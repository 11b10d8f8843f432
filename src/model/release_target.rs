//! Describes the release that a server wants its workers to run.
//!
//! The target is only a request. A worker verifies every part of it.

use semver::Version;
use serde::{Deserialize, Serialize};
use url::Url;

use super::profile::Profile;
use crate::error::{Error, Result};

const VERSION_VAR: &str = "CYBORGY_CLI_LATEST_VERSION";
const URL_VAR: &str = "CYBORGY_CLI_ARTIFACT_URL";
const SHA256_VAR: &str = "CYBORGY_CLI_ARTIFACT_SHA256";
const INDEX_URL_VAR: &str = "CYBORGY_CLI_ARTIFACT_INDEX_URL";
const FILENAME_VAR: &str = "CYBORGY_CLI_ARTIFACT_FILENAME";
const SOURCE_SHA_VAR: &str = "CYBORGY_CLI_ARTIFACT_SOURCE_SHA";

const REQUIRED_VARS: [&str; 4] = [VERSION_VAR, URL_VAR, SHA256_VAR, INDEX_URL_VAR];
const OPTIONAL_VARS: [&str; 2] = [FILENAME_VAR, SOURCE_SHA_VAR];

/// The part of a release tarball's name that follows the architecture.
const TARBALL_SUFFIX: &str = "-unknown-linux-musl.tar.gz";

/// The lengths of a full Git commit hash, in SHA-1 and in SHA-256 repositories.
const COMMIT_HASH_CHARS: [usize; 2] = [40, 64];

/// A release, and where to download it.
///
/// A worker's manager (the parent process that restarts and updates it) reads this type, and keeps
/// running through many releases of the server. So fields may be added, but never changed or
/// removed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReleaseTarget {
    #[serde(flatten)]
    pub release: PinnedRelease,
    /// The URL of the tarball for one architecture. The index lists the other architectures.
    pub url: Url,
    /// The name under which the index lists the tarball.
    pub file_name: String,
    /// The URL of the index, which is the release's `SHA256SUMS` file.
    pub index_url: Url,
    /// The commit that the release was built from. Only a development server may set it.
    pub source_sha: Option<String>,
}

/// A version, pinned to one build by a checksum.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PinnedRelease {
    pub version: Version,
    /// The SHA-256 of the tarball at [`ReleaseTarget::url`].
    #[serde(with = "hex")]
    pub sha256: [u8; 32],
}

impl ReleaseTarget {
    /// Reads the target from environment variables, or returns `None` if none of them is set.
    ///
    /// No error message quotes a URL, because a URL may contain a secret.
    pub fn from_env(
        read_var: impl Fn(&str) -> Option<String>,
        profile: Profile,
    ) -> Result<Option<Self>> {
        let non_empty_var = |name: &str| {
            read_var(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
        };
        let is_unset = |name: &&str| non_empty_var(name).is_none();

        let required_values = REQUIRED_VARS.map(non_empty_var);
        let [Some(version), Some(url), Some(sha256), Some(index_url)] = required_values else {
            if REQUIRED_VARS.iter().chain(&OPTIONAL_VARS).all(is_unset) {
                return Ok(None);
            }
            let missing: Vec<_> = REQUIRED_VARS.into_iter().filter(is_unset).collect();
            let message = format!("the advertised release lacks {}", missing.join(", "));
            let hint = "set what is missing, or unset every CYBORGY_CLI_ variable";
            return Err(Error::invalid(message).hint(hint));
        };

        let version = parse_version(&version)?;
        let sha256 = parse_sha256(&sha256)?;
        let url = parse_http_url(URL_VAR, &url)?;
        let file_name = non_empty_var(FILENAME_VAR).unwrap_or_else(|| last_path_segment(&url));
        validate_file_name(&file_name, &version)?;
        let source_sha = non_empty_var(SOURCE_SHA_VAR);
        if let Some(source_sha) = &source_sha {
            validate_source_sha(source_sha, profile)?;
        }
        let index_url = parse_http_url(INDEX_URL_VAR, &index_url)?;

        let release = PinnedRelease { version, sha256 };
        Ok(Some(Self { release, url, file_name, index_url, source_sha }))
    }
}

fn parse_version(text: &str) -> Result<Version> {
    let number = text.trim_start_matches('v');
    number.parse().map_err(|_| invalid_var_error(VERSION_VAR, "write it as in 1.2.3"))
}

fn parse_sha256(text: &str) -> Result<[u8; 32]> {
    let digits = text.trim_start_matches("sha256:");
    hex::FromHex::from_hex(digits).map_err(|_| {
        invalid_var_error(SHA256_VAR, "give the tarball's 64 hexadecimal digits from SHA256SUMS")
    })
}

fn parse_http_url(var_name: &str, text: &str) -> Result<Url> {
    match Url::parse(text) {
        Ok(url) if is_http_url(&url) => Ok(url),
        _ => Err(invalid_var_error(var_name, "give an http or https address")),
    }
}

/// Checks that `file_name` is the name of a release tarball of `version`.
fn validate_file_name(file_name: &str, version: &Version) -> Result<()> {
    if let Some((version_in_name, _)) = parse_tarball_name(file_name)
        && version_in_name == *version
    {
        return Ok(());
    }
    let message =
        format!("neither {FILENAME_VAR} nor {URL_VAR} names a tarball of version {version}");
    let hint = format!(
        "correct {VERSION_VAR}, or set {FILENAME_VAR} to the name in SHA256SUMS, as in \
         cyborgy-{version}-x86_64{TARBALL_SUFFIX}"
    );
    Err(Error::invalid(message).hint(hint))
}

fn validate_source_sha(source_sha: &str, profile: Profile) -> Result<()> {
    if profile != Profile::Dev {
        let message = format!("{SOURCE_SHA_VAR} is only for `cyborgy-dev serve`");
        return Err(Error::invalid(message).hint("unset it"));
    }
    if !is_commit_hash(source_sha) {
        return Err(invalid_var_error(SOURCE_SHA_VAR, "give the whole hash of a commit"));
    }
    Ok(())
}

fn invalid_var_error(var_name: &str, hint: &str) -> Error {
    Error::invalid(format!("{var_name} is not valid")).hint(hint)
}

/// Returns the version and the architecture in the file name of a release tarball.
pub fn parse_tarball_name(name: &str) -> Option<(Version, &str)> {
    let middle = name.strip_prefix("cyborgy-")?.strip_suffix(TARBALL_SUFFIX)?;
    let (version, architecture) = middle.rsplit_once('-')?;
    let version = version.parse().ok()?;
    Some((version, architecture))
}

/// Returns the part of the URL's path after the last slash, percent-decoded.
pub fn last_path_segment(url: &Url) -> String {
    let segment = url.path().rsplit('/').next().unwrap_or_default();
    percent_encoding::percent_decode_str(segment).decode_utf8_lossy().into_owned()
}

/// Returns whether the URL's scheme is `http` or `https`.
pub fn is_http_url(url: &Url) -> bool {
    matches!(url.scheme(), "https" | "http")
}

/// Returns whether `text` is a Git commit hash that is not abbreviated.
pub fn is_commit_hash(text: &str) -> bool {
    COMMIT_HASH_CHARS.contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
