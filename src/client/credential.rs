//! Stores the tokens that servers have issued to a profile, and supplies the one for a request.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use crate::error::{Error, ErrorKind, Result};
use crate::model::address::ServerAddress;
use crate::sys::dirs::Dirs;
use crate::sys::{env, fs};

const DAMAGED_FILE_HINT: &str = "remove the file, and run `cyborgy login`";

/// The source of the bearer token that is sent to a server.
pub enum Credential {
    /// A token that was given directly, for example in the environment.
    Explicit(String),
    /// The token that a login has saved. It is read again for each call, so a running agent picks
    /// up a new login immediately.
    Saved(TokenStore),
}

impl Credential {
    /// Returns the token to send to `address`. Fails if there is none, or if it contains anything
    /// but visible ASCII characters.
    pub fn token(&self, address: &ServerAddress) -> Result<String> {
        let token = match self {
            Self::Explicit(token) => Some(token.clone()),
            Self::Saved(token_store) => token_store.get(address)?,
        };
        if let Some(token) = token
            && token.bytes().all(|byte| byte.is_ascii_graphic())
        {
            return Ok(token);
        }
        let message = format!("you are not logged in to {address}");
        let hint = format!("run `cyborgy login {address}`, or set {}", env::TOKEN);
        Err(Error::new(ErrorKind::Unauthenticated, message).hint(hint))
    }
}

// This is not derived, so that the token is redacted from debug output.
impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a token")
    }
}

/// The file of saved tokens. Each token is stored under the address of the server that issued it,
/// and is never sent to any other server.
pub struct TokenStore {
    path: PathBuf,
}

impl TokenStore {
    /// Returns the token store in Cyborgy's home folder. The file does not have to exist yet.
    pub fn new(dirs: &Dirs) -> Self {
        Self { path: dirs.home.join("credentials.json") }
    }

    /// Returns the token that is saved for `address`, if there is one.
    pub fn get(&self, address: &ServerAddress) -> Result<Option<String>> {
        let mut tokens = self.read_all()?;
        Ok(tokens.remove(&address.to_string()))
    }

    /// Saves `token` for `address`, or deletes the saved token if `token` is `None`.
    pub fn set(&self, address: &ServerAddress, token: Option<String>) -> Result<()> {
        let parent_dir = self.path.with_file_name("");
        let _lock = fs::lock_dir(&parent_dir)?;
        let mut tokens = self.read_all()?;
        if let Some(token) = token {
            tokens.insert(address.to_string(), token);
        } else {
            tokens.remove(&address.to_string());
        }
        fs::write_atomic(&self.path, &serde_json::to_vec_pretty(&tokens)?)
    }

    /// Returns all saved tokens, keyed by server address.
    fn read_all(&self) -> Result<BTreeMap<String, String>> {
        let Some(json) = fs::read_state_file(&self.path, DAMAGED_FILE_HINT)? else {
            return Ok(BTreeMap::new());
        };
        // The parser's error is discarded, because its message could quote a token.
        serde_json::from_str(&json)
            .map_err(|_| fs::corrupt_file_error(&self.path, DAMAGED_FILE_HINT))
    }
}
