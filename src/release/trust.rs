//! Verifies the signatures of a release against the keys that this machine trusts.

use minisign_verify::{PublicKey, Signature};
use semver::Version;

use super::BUILT_IN_KEY;
use crate::error::{Error, Result};
use crate::sys::config::Config;

/// The minisign public keys that may sign a release. There may be none.
pub struct TrustedKeys {
    keys: Vec<TrustedKey>,
    /// The path of the file in which the operator configures keys, for use in error messages.
    config_file: String,
}

struct TrustedKey {
    /// The key in base64, as it was configured.
    text: String,
    public_key: PublicKey,
}

/// The information from a signature that has passed verification.
pub struct VerifiedSignature {
    /// The version of the release that the signature was made for.
    pub version: Version,
    /// The trusted key that verifies the signature, in base64.
    pub key: String,
}

impl TrustedKeys {
    /// Parses the keys in `release.keys`, or the built-in key if that setting is absent. Configured
    /// keys are used instead of the built-in key, so that an operator can revoke the built-in key.
    pub fn new(config: &Config) -> Result<Self> {
        let config_file = config.path.display().to_string();
        let key_texts = config.release()?.keys.unwrap_or_else(built_in_keys);
        let mut keys = Vec::new();
        for text in key_texts {
            let Ok(public_key) = PublicKey::from_base64(text.trim()) else {
                // The message does not quote the text, which may be the secret key by mistake.
                return Err(Error::invalid("one of `release.keys` is not a minisign public key")
                    .with_context(&config_file)
                    .hint("copy the second line of the .pub file"));
            };
            keys.push(TrustedKey { text, public_key });
        }
        Ok(Self { keys, config_file })
    }

    /// Returns whether at least one key is trusted.
    pub fn has_key(&self) -> bool {
        !self.keys.is_empty()
    }

    /// Returns the error for a machine that trusts no key.
    pub fn no_key_error(&self) -> Error {
        let message = "this build trusts no signing key, so it accepts only a SHA-256 pin";
        Error::invalid(message).hint(format!(
            "give `--sha256 HEX`, or write `release.keys = [\"RW…\"]` in {}",
            self.config_file
        ))
    }

    /// Checks that a trusted key has signed `content` as the file `file_name` of a release.
    pub fn verify_signature(
        &self,
        file_name: &str,
        content: &[u8],
        signature: &[u8],
    ) -> Result<VerifiedSignature> {
        if !self.has_key() {
            return Err(self.no_key_error());
        }
        let signature = Signature::decode(&String::from_utf8_lossy(signature))
            .map_err(|_| self.signature_error(file_name, "is damaged"))?;

        let allow_legacy = false;
        let is_signer =
            |key: &&TrustedKey| key.public_key.verify(content, &signature, allow_legacy).is_ok();
        let Some(signer) = self.keys.iter().find(is_signer) else {
            let problem = "is not from a trusted key, or the file was changed";
            return Err(self.signature_error(file_name, problem));
        };
        let version = parse_trusted_comment(signature.trusted_comment(), file_name)
            .ok_or_else(|| self.signature_error(file_name, "was made for a different file"))?;
        Ok(VerifiedSignature { version, key: signer.text.clone() })
    }

    fn signature_error(&self, file_name: &str, problem: &str) -> Error {
        Error::invalid(format!("the signature of {file_name} {problem}")).hint(format!(
            "get the release again from its maintainer; for a new key of theirs, set \
             `release.keys` in {}",
            self.config_file
        ))
    }
}

/// Returns the key that is built into this binary, or an empty list if there is none.
fn built_in_keys() -> Vec<String> {
    match BUILT_IN_KEY {
        Some(key) if !key.is_empty() => vec![key.to_owned()],
        _ => Vec::new(),
    }
}

/// Returns the version in a signature's trusted comment, which consists of the program's name, the
/// version and the name of the signed file. Returns `None` unless that file is `file_name`.
fn parse_trusted_comment(comment: &str, file_name: &str) -> Option<Version> {
    let version_and_file = comment.strip_prefix("cyborgy ")?;
    let version = version_and_file.strip_suffix(file_name)?.strip_suffix(' ')?;
    version.parse().ok()
}
