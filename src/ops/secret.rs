//! Generates and hashes the secrets in tokens, links and tunnels.

use crate::error::Result;
use crate::model::text;
use crate::sys;

/// The number of random bytes in a secret.
const SECRET_BYTES: usize = 32;

/// Generates a random secret. Its fixed prefix lets secret scanners recognize a leaked token.
pub fn new_secret() -> Result<String> {
    let random_bytes = sys::random_bytes::<SECRET_BYTES>()?;
    Ok(format!("cyb_{}", hex::encode(random_bytes)))
}

/// Returns the digest that is stored in place of a secret. A secret has 256 random bits and cannot
/// be guessed, so a fast hash is enough.
pub fn hash_secret(secret: &str) -> String {
    text::digest([secret])
}
