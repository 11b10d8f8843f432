//! Encrypts and decrypts text with AES-256-GCM.

use std::path::Path;

use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use sha2::{Digest, Sha256};

use super::fs;
use crate::error::{Error, Result};

/// The minimum length of a key, not counting the whitespace around it.
pub const MIN_KEY_CHARS: usize = 32;
/// The number of random bytes in a generated key.
const GENERATED_KEY_BYTES: usize = 32;

/// An encryption key that uses a new random nonce for each message.
pub struct Cipher(RandomizedNonceKey);

impl Cipher {
    /// Creates a cipher from the SHA-256 digest of `key`. Returns `None` if `key` is too short.
    pub fn new(key: &str) -> Option<Self> {
        let key = key.trim();
        if key.len() < MIN_KEY_CHARS {
            return None;
        }
        RandomizedNonceKey::new(&AES_256_GCM, &Sha256::digest(key)).ok().map(Self)
    }

    /// Creates a cipher from the key in the file at `path`.
    ///
    /// If the file is missing and `may_create` is set, a new key is generated and saved first.
    /// `hint` tells the user what to do about a missing or damaged file.
    pub fn from_file(path: &Path, may_create: bool, hint: &str) -> Result<Self> {
        let parent_dir = path.with_file_name("");
        let _lock = fs::lock_dir(&parent_dir)?;
        if may_create && !path.exists() {
            let new_key = hex::encode(super::random_bytes::<GENERATED_KEY_BYTES>()?);
            fs::write_atomic(path, new_key.as_bytes())?;
        }
        let Some(key) = fs::read_state_file(path, hint)? else {
            return Err(Error::not_found(format!("{} is missing", path.display())).hint(hint));
        };
        Self::new(&key).ok_or_else(|| fs::corrupt_file_error(path, hint))
    }

    /// Encrypts `secret`, and returns the nonce followed by the ciphertext, in hexadecimal.
    ///
    /// The result can be decrypted only with the same `purpose`, so it cannot be put to another
    /// use.
    pub fn encrypt(&self, secret: &str, purpose: &str) -> Result<String> {
        let mut buffer = secret.as_bytes().to_vec();
        let nonce = self
            .0
            .seal_in_place_append_tag(Aad::from(purpose), &mut buffer)
            .map_err(|_| Error::failed("cannot seal a secret"))?;
        Ok(hex::encode(nonce.as_ref()) + &hex::encode(buffer))
    }

    /// Decrypts the result of [`Cipher::encrypt`]. Returns `None` if it is damaged, or was
    /// encrypted under another key or for another purpose.
    pub fn decrypt(&self, encrypted: &str, purpose: &str) -> Option<String> {
        let mut bytes = hex::decode(encrypted).ok()?;
        let (nonce, ciphertext) = bytes.split_at_mut_checked(NONCE_LEN)?;
        let nonce = Nonce::try_assume_unique_for_key(nonce).ok()?;
        let secret = self.0.open_in_place(nonce, Aad::from(purpose), ciphertext).ok()?;
        Some(String::from_utf8_lossy(secret).into_owned())
    }
}
