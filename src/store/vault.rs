//! Encrypts ("seals") API credentials with AES-256-GCM, under a key that is not in the database.

use super::{DatabaseLocation, Store};
use crate::error::{Error, Result};
use crate::sys::cipher::{Cipher, MIN_KEY_CHARS};
use crate::sys::env::SECRET_KEY;

/// The name of the file beside an SQLite store that holds its generated key.
const KEY_FILE: &str = "secret.key";

/// The encryption key that the operator supplied, if any. It is used instead of the key file beside
/// an SQLite store.
#[derive(Clone, Default)]
pub struct SecretKey(pub Option<String>);

/// Redacts the key.
impl std::fmt::Debug for SecretKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a key")
    }
}

/// What to do when the key file does not exist.
#[derive(Clone, Copy, PartialEq, Eq)]
enum IfKeyMissing {
    Create,
    Fail,
}

impl Store {
    /// Encrypts `secret` for storage in the database.
    ///
    /// The result can be decrypted only with the same `purpose`, which says where the secret is
    /// used. Someone who can edit the row therefore cannot have the secret sent somewhere else.
    pub fn seal(&self, secret: &str, purpose: &str) -> Result<String> {
        self.cipher(IfKeyMissing::Create)?.encrypt(secret, purpose)
    }

    /// Decrypts a secret that [`Store::seal`] encrypted for the same `purpose`.
    pub fn unseal(&self, sealed: &str, purpose: &str) -> Result<String> {
        let cipher = self.cipher(IfKeyMissing::Fail)?;
        cipher.decrypt(sealed, purpose).ok_or_else(|| {
            Error::failed("the API's credential was sealed under another key").hint(format!(
                "restore {KEY_FILE} or {SECRET_KEY}, or give the key again with \
                 `cyborgy apis set-key`"
            ))
        })
    }

    /// Returns a cipher with the operator's key, or else with the key in [`KEY_FILE`].
    fn cipher(&self, if_missing: IfKeyMissing) -> Result<Cipher> {
        match (&self.secret_key.0, &self.database) {
            (Some(key), _) => Cipher::new(key).ok_or_else(|| {
                let message =
                    format!("the key for credentials is shorter than {MIN_KEY_CHARS} characters");
                unusable_key_error(&message)
            }),
            (None, DatabaseLocation::Postgres(_)) => {
                Err(unusable_key_error("a server on PostgreSQL has no key for credentials"))
            }
            (None, DatabaseLocation::Sqlite(store_path)) => {
                let key_path = store_path.with_file_name(KEY_FILE);
                let may_create = if_missing == IfKeyMissing::Create;
                let hint = "restore it; or, with no such file there, give each API's key again \
                            with `cyborgy apis set-key`";
                Cipher::from_file(&key_path, may_create, hint)
            }
        }
    }
}

/// Returns an error with `message`, and a hint that tells the operator how to supply a key.
fn unusable_key_error(message: &str) -> Error {
    Error::failed(message).hint(format!(
        "set {SECRET_KEY} to the output of `openssl rand -hex 32`, the same on every replica"
    ))
}
