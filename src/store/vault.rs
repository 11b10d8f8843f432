//! Seals the credentials of APIs with AES-256-GCM, under a key that is not in the database.

use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use sha2::{Digest, Sha256};

use super::{Database, Store};
use crate::error::{Error, Result};
use crate::sys::env::SECRET_KEY;
use crate::sys::{self, fs};

const FILE: &str = "secret.key";
const KEY_CHARS: usize = 32;

/// The operator's own, in place of the file beside an SQLite store.
#[derive(Clone, Default)]
pub struct SecretKey(pub Option<String>);

impl std::fmt::Debug for SecretKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a key")
    }
}

impl Store {
    /// It opens only for the same `purpose`, so one who can edit the row cannot send it elsewhere.
    pub fn seal(&self, secret: &str, purpose: &str) -> Result<String> {
        let mut sealed = secret.as_bytes().to_vec();
        let nonce = self.cipher(true)?.seal_in_place_append_tag(Aad::from(purpose), &mut sealed);
        Ok(hex::encode(nonce.map_err(|_| Error::failed("cannot seal the credential"))?.as_ref())
            + &hex::encode(sealed))
    }

    pub fn unseal(&self, sealed: &str, purpose: &str) -> Result<String> {
        let (cipher, mut bytes) = (self.cipher(false)?, hex::decode(sealed).unwrap_or_default());
        let opened = bytes.split_at_mut_checked(NONCE_LEN).and_then(|(nonce, sealed)| {
            cipher
                .open_in_place(
                    Nonce::try_assume_unique_for_key(nonce).ok()?,
                    Aad::from(purpose),
                    sealed,
                )
                .ok()
        });
        opened.map(|secret| String::from_utf8_lossy(secret).into_owned()).ok_or_else(|| {
            Error::failed("the API's credential was sealed under another key").hint(format!(
                "restore {FILE} or {SECRET_KEY}, or add the API again with `--force`"
            ))
        })
    }

    fn cipher(&self, may_create: bool) -> Result<RandomizedNonceKey> {
        let unusable = |cause: &str| {
            Error::failed(cause).hint(format!(
                "set {SECRET_KEY} to the output of `openssl rand -hex 32`, the same on every \
                 replica"
            ))
        };
        let key = match (&self.secret_key.0, &self.database) {
            (Some(key), _) => key.clone(),
            (None, Database::Postgres(_)) => {
                return Err(unusable("a server on PostgreSQL has no key for credentials"));
            }
            (None, Database::Sqlite(store)) => {
                let (path, _lock) =
                    (store.with_file_name(FILE), fs::lock_dir(&store.with_file_name(""))?);
                if may_create && !path.exists() {
                    fs::replace(&path, hex::encode(sys::random_bytes::<32>()?).as_bytes())?;
                }
                let step = "restore it, or remove it and add each API again with `--force`";
                let key = fs::read_own(&path, step)?;
                let key = key.ok_or_else(|| {
                    Error::not_found(format!("{} is missing", path.display())).hint(step)
                })?;
                Some(key)
                    .filter(|key| key.trim().len() >= KEY_CHARS)
                    .ok_or_else(|| fs::damaged(&path, step))?
            }
        };
        if key.trim().len() < KEY_CHARS {
            return Err(unusable(&format!(
                "the key for credentials is shorter than {KEY_CHARS} characters"
            )));
        }
        RandomizedNonceKey::new(&AES_256_GCM, &Sha256::digest(key.trim()))
            .map_err(|_| unusable("the key for credentials cannot be used"))
    }
}
