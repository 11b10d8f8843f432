//! Seals the credentials of APIs with AES-256-GCM, under a key that is not in the database.

use super::{DatabaseLocation, Store};
use crate::error::{Error, Result};
use crate::sys::cipher::{Cipher, MIN_KEY_CHARS};
use crate::sys::env::SECRET_KEY;

const FILE: &str = "secret.key";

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
        self.cipher(true)?.encrypt(secret, purpose)
    }

    pub fn unseal(&self, sealed: &str, purpose: &str) -> Result<String> {
        self.cipher(false)?.decrypt(sealed, purpose).ok_or_else(|| {
            Error::failed("the API's credential was sealed under another key").hint(format!(
                "restore {FILE} or {SECRET_KEY}, or give the key again with `cyborgy apis set-key`"
            ))
        })
    }

    fn cipher(&self, may_create: bool) -> Result<Cipher> {
        let unusable = |cause: &str| {
            Error::failed(cause).hint(format!(
                "set {SECRET_KEY} to the output of `openssl rand -hex 32`, the same on every \
                 replica"
            ))
        };
        match (&self.secret_key.0, &self.database) {
            (Some(key), _) => Cipher::new(key).ok_or_else(|| {
                unusable(&format!(
                    "the key for credentials is shorter than {MIN_KEY_CHARS} characters"
                ))
            }),
            (None, DatabaseLocation::Postgres(_)) => {
                Err(unusable("a server on PostgreSQL has no key for credentials"))
            }
            (None, DatabaseLocation::Sqlite(store)) => {
                let hint = "restore it; or, with no such file there, give each API's key again \
                            with `cyborgy apis set-key`";
                Cipher::from_file(&store.with_file_name(FILE), may_create, hint)
            }
        }
    }
}
