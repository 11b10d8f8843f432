//! Verifies where a binary came from, downloads releases, and installs them.
//!
//! A release is a directory with tarballs and a signed `SHA256SUMS` file. Each tarball holds a
//! [`ReleaseTree`], which includes a signed digest of its binary. The trusted comment of each
//! signature names the version and the file, so a signature cannot be reused for another version
//! or another file.

mod digest;
mod fetch;
mod installation;
mod tree;
mod trust;
mod unpack;

pub use self::digest::Digest;
pub use self::fetch::{ReleaseArtifact, ReleaseSource};
pub use self::installation::{ActivationOutcome, Installation};
pub use self::tree::ReleaseTree;
pub use self::trust::TrustedKeys;
use crate::error::{Error, Result};
use crate::sys::env::{self, Env};

/// The public key that is trusted by default. `scripts/release` sets it at build time.
const BUILT_IN_KEY: Option<&str> = option_env!("CYBORGY_RELEASE_KEY");
/// The default location of releases. `scripts/release` sets it at build time.
const BUILT_IN_URL: Option<&str> = option_env!("CYBORGY_RELEASE_URL");
/// Whether this binary was built by `scripts/release`.
pub const IS_RELEASE_BUILD: bool = option_env!("CYBORGY_RELEASE_BUILD").is_some();

/// Returns the digest to which the operator has pinned this program, if any.
pub fn pinned_digest(env: &Env) -> Result<Option<Digest>> {
    let Some(pin) = env.var_string(env::PIN_SHA256) else { return Ok(None) };
    let digest = pin.parse().map_err(|error: Error| error.with_context(env::PIN_SHA256))?;
    Ok(Some(digest))
}

/// Fails if the operator has pinned a digest and the running binary has a different one.
pub fn enforce_pin(env: &Env) -> Result<()> {
    let Some(pin) = pinned_digest(env)? else { return Ok(()) };
    Digest::from_current_exe()?
        .ensure_matches(pin, "this program", env::PIN_SHA256)
        .map_err(|error| error.hint("install the pinned release, or correct the pin"))
}
