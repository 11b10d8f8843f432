//! Seals text with AES-256-GCM.

use std::path::Path;

use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use sha2::{Digest, Sha256};

use super::fs;
use crate::error::{Error, Result};

pub const MIN_KEY_CHARS: usize = 32;

pub struct Cipher(RandomizedNonceKey);

impl Cipher {
    /// Returns `None` for a key that is too short.
    pub fn new(key: &str) -> Option<Self> {
        let key = Some(key.trim()).filter(|key| key.len() >= MIN_KEY_CHARS)?;
        RandomizedNonceKey::new(&AES_256_GCM, &Sha256::digest(key)).ok().map(Self)
    }

    /// Reads the key in a file. `hint` says what to do if that is missing or damaged.
    pub fn from_file(path: &Path, may_create: bool, hint: &str) -> Result<Self> {
        let _lock = fs::lock_dir(&path.with_file_name(""))?;
        if may_create && !path.exists() {
            fs::write_atomic(path, hex::encode(super::random_bytes::<32>()?).as_bytes())?;
        }
        let missing = || Error::not_found(format!("{} is missing", path.display())).hint(hint);
        let key = fs::read_state_file(path, hint)?.ok_or_else(missing)?;
        Self::new(&key).ok_or_else(|| fs::corrupt_file_error(path, hint))
    }

    /// The result opens only for the same `purpose`, so it cannot be moved to another use.
    pub fn encrypt(&self, secret: &str, purpose: &str) -> Result<String> {
        let mut sealed = secret.as_bytes().to_vec();
        let nonce = self.0.seal_in_place_append_tag(Aad::from(purpose), &mut sealed);
        let nonce = nonce.map_err(|_| Error::failed("cannot seal a secret"))?;
        Ok(hex::encode(nonce.as_ref()) + &hex::encode(sealed))
    }

    /// Returns `None` if it was sealed under another key, or for another purpose.
    pub fn decrypt(&self, sealed: &str, purpose: &str) -> Option<String> {
        let mut bytes = hex::decode(sealed).ok()?;
        let (nonce, sealed) = bytes.split_at_mut_checked(NONCE_LEN)?;
        let nonce = Nonce::try_assume_unique_for_key(nonce).ok()?;
        let secret = self.0.open_in_place(nonce, Aad::from(purpose), sealed).ok()?;
        Some(String::from_utf8_lossy(secret).into_owned())
    }
}
