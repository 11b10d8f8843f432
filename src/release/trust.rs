//! The keys whose signatures count on this machine.

use minisign_verify::{PublicKey, Signature};
use semver::Version;

use super::BUILT_IN_KEY;
use crate::error::{Error, Result};
use crate::sys::config::Config;

pub struct TrustedKeys {
    /// Each with its text.
    keys: Vec<(String, PublicKey)>,
    /// Where the operator names keys.
    config_file: String,
}

/// What a good signature says.
pub struct VerifiedSignature {
    pub version: Version,
    pub key: String,
}

impl TrustedKeys {
    /// The operator's keys replace the built-in one, so that it can be revoked.
    pub fn new(config: &Config) -> Result<Self> {
        let built_in =
            || Vec::from_iter(BUILT_IN_KEY.filter(|key| !key.is_empty()).map(str::to_owned));
        let config_file = config.path.display().to_string();
        let key = |text: String| match PublicKey::from_base64(text.trim()) {
            Ok(key) => Ok((text, key)),
            // It is not repeated, as it may be the secret key.
            Err(_) => Err(Error::invalid("one of `release.keys` is not a minisign public key")
                .with_context(&config_file)
                .hint("copy the second line of the .pub file")),
        };
        let keys = config
            .release
            .keys
            .clone()
            .unwrap_or_else(built_in)
            .into_iter()
            .map(key)
            .collect::<Result<_>>()?;
        Ok(Self { keys, config_file })
    }

    pub fn has_key(&self) -> bool {
        !self.keys.is_empty()
    }

    /// The error for a machine that has none.
    pub fn no_key_error(&self) -> Error {
        Error::invalid("this build trusts no signing key, so it accepts only a SHA-256 pin").hint(
            format!(
                "give `--sha256 HEX`, or write `release.keys = [\"RW…\"]` in {}",
                self.config_file
            ),
        )
    }

    /// Checks that `signature` is a trusted key's word for `content` as the file `name` of a release.
    pub fn verify_signature(
        &self,
        name: &str,
        content: &[u8],
        signature: &[u8],
    ) -> Result<VerifiedSignature> {
        if !self.has_key() {
            return Err(self.no_key_error());
        }
        let refusal = |cause: &str| {
            Error::invalid(format!("the signature of {name} {cause}")).hint(format!(
                "get the release again from its maintainer; for a new key of theirs, set \
                 `release.keys` in {}",
                self.config_file
            ))
        };
        let signature = Signature::decode(&String::from_utf8_lossy(signature))
            .map_err(|_| refusal("is damaged"))?;
        let signer =
            self.keys.iter().find(|(_, key)| key.verify(content, &signature, false).is_ok());
        let (key, _) =
            signer.ok_or_else(|| refusal("is not from a trusted key, or the file was changed"))?;
        let version = signature
            .trusted_comment()
            .strip_prefix("cyborgy ")
            .and_then(|rest| rest.strip_suffix(name)?.strip_suffix(' ')?.parse().ok());
        Ok(VerifiedSignature {
            version: version.ok_or_else(|| refusal("was made for something else"))?,
            key: key.clone(),
        })
    }
}
