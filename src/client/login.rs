//! Decides which server a profile uses, and stores the tokens that servers have issued to it.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use super::RemoteBackend;
use crate::error::{Error, ErrorKind, Result};
use crate::model::address::ServerAddress;
use crate::model::profile::Profile;
use crate::sys::config::Config;
use crate::sys::dirs::Dirs;
use crate::sys::env::{self, Env};
use crate::sys::fs;

const DAMAGED_FILE_HINT: &str = "remove it, and run `cyborgy login`";

/// Returns the server to use, or `None` if the embedded store is to be used.
///
/// An address in the environment takes precedence over the saved one. A token in the environment
/// always selects a server: the profile's default one, if no address is given anywhere.
pub fn configured_server(
    env: &Env,
    dirs: &Dirs,
    profile: Profile,
) -> Result<Option<RemoteBackend>> {
    let env_token = env.var_string(env::TOKEN).map(|token| token.trim().to_owned());
    let (address, allows_http) = if let Some(address) = address_from_env(env)? {
        (address, false)
    } else if let Some(saved) = saved_address(&Config::read(dirs)?, profile)? {
        saved
    } else if env_token.is_some() {
        (ServerAddress::default_for(profile), false)
    } else {
        return Ok(None);
    };
    require_secure_transport(&address, allows_http, env)?;

    let credential = match env_token {
        Some(token) => Credential::Explicit(token),
        None => Credential::Saved(TokenStore::new(dirs)),
    };
    Ok(Some(RemoteBackend::new(address, credential, dirs)))
}

/// Returns the server address in the environment variable [`env::API_URL`], if that is set.
pub fn address_from_env(env: &Env) -> Result<Option<ServerAddress>> {
    let Some(url) = env.var_string(env::API_URL) else {
        return Ok(None);
    };
    let address = url.parse::<ServerAddress>().map_err(|error| error.with_context(env::API_URL))?;
    Ok(Some(address))
}

/// Returns the server address in the configuration file, and whether the user has allowed plain
/// HTTP to it.
pub fn saved_address(config: &Config, profile: Profile) -> Result<Option<(ServerAddress, bool)>> {
    let Some(url) = &config.server.url else {
        return Ok(None);
    };
    let address =
        url.parse::<ServerAddress>().map_err(|error| error.with_context(config.path.display()))?;
    // The other profile's default address is left over from copying that profile's configuration.
    if address.is_default_for(profile.other()) {
        return Ok(None);
    }
    Ok(Some((address, config.server.allow_http)))
}

/// Fails if `address` is plain HTTP to another machine, unless `allows_http` or the environment
/// permits that.
pub fn require_secure_transport(
    address: &ServerAddress,
    allows_http: bool,
    env: &Env,
) -> Result<()> {
    if !address.is_insecure() || allows_http || env_allows_http(env) {
        return Ok(());
    }
    let message = format!(
        "{address} is plain HTTP to another machine, where your token and notes could be read on \
         the way"
    );
    let hint = format!(
        "use https; on a network that you trust, log in with `--allow-http`, or set {}=1",
        env::ALLOW_HTTP
    );
    Err(Error::invalid(message).hint(hint))
}

fn env_allows_http(env: &Env) -> bool {
    env.var_string(env::ALLOW_HTTP).is_some_and(|value| value == "1" || value == "true")
}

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
