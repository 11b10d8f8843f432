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
pub use self::fetch::{Offer, Origin};
pub use self::installation::{Installation, Switched};
pub use self::tree::Tree;
pub use self::trust::Trust;
use crate::error::{Error, Result};
use crate::sys::env::{self, Env};

/// `scripts/release` sets these three when it builds.
const BUILT_IN_KEY: Option<&str> = option_env!("CYBORGY_RELEASE_KEY");
const BUILT_IN_URL: Option<&str> = option_env!("CYBORGY_RELEASE_URL");
pub const IS_RELEASE_BUILD: bool = option_env!("CYBORGY_RELEASE_BUILD").is_some();

/// The digest that the operator has pinned this program to.
pub fn pin(env: &Env) -> Result<Option<Digest>> {
    env.text(env::PIN)
        .map(|pin| pin.parse().map_err(|error: Error| error.within(env::PIN)))
        .transpose()
}

/// Refuses to go on as any binary but the pinned one.
pub fn enforce_pin(env: &Env) -> Result<()> {
    let Some(pin) = pin(env)? else { return Ok(()) };
    Digest::of_this_program()?
        .expect(pin, "this program", env::PIN)
        .map_err(|error| error.hint("install the pinned release, or correct the pin"))
}
