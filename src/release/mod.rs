//! Releases: proving where a binary came from, fetching another, and installing it.
//!
//! A release is a folder of tarballs and a signed `SHA256SUMS`. Each tarball holds a [`Tree`], with
//! the binary's own signed digest. A signature's trusted comment names the version and the file, so
//! it cannot be passed off as that of another.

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

/// `scripts/release` sets these three when it builds.
const BUILT_IN_KEY: Option<&str> = option_env!("CYBORGY_RELEASE_KEY");
const BUILT_IN_URL: Option<&str> = option_env!("CYBORGY_RELEASE_URL");
pub const IS_RELEASE_BUILD: bool = option_env!("CYBORGY_RELEASE_BUILD").is_some();

/// The digest that the operator has pinned this program to.
pub fn pinned_digest(env: &Env) -> Result<Option<Digest>> {
    env.var_string(env::PIN_SHA256)
        .map(|pin| pin.parse().map_err(|error: Error| error.with_context(env::PIN_SHA256)))
        .transpose()
}

/// Refuses to go on as any binary but the pinned one.
pub fn enforce_pin(env: &Env) -> Result<()> {
    let Some(pin) = pinned_digest(env)? else { return Ok(()) };
    Digest::from_current_exe()?
        .ensure_matches(pin, "this program", env::PIN_SHA256)
        .map_err(|error| error.hint("install the pinned release, or correct the pin"))
}
