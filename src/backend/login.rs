//! Which server this profile uses, and the tokens that servers have issued to it.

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

/// `None` means the embedded store. A token in a variable always means a server.
pub fn configured_server(
    env: &Env,
    dirs: &Dirs,
    profile: Profile,
) -> Result<Option<RemoteBackend>> {
    let given = env.var_string(env::TOKEN).map(|token| token.trim().to_owned());
    let (address, allows_http) = match (address_from_env(env)?, &given) {
        (Some(address), _) => (address, false),
        (None, token) => match saved_address(&Config::read(dirs)?, profile)? {
            Some(saved) => saved,
            None if token.is_some() => (ServerAddress::default_for(profile), false),
            None => return Ok(None),
        },
    };
    require_secure_transport(&address, allows_http, env)?;
    Ok(Some(RemoteBackend::new(
        address,
        given.map_or_else(|| Credential::Saved(TokenStore::new(dirs)), Credential::Explicit),
        dirs,
    )))
}

pub fn address_from_env(env: &Env) -> Result<Option<ServerAddress>> {
    env.var_string(env::API_URL)
        .map(|text| text.parse().map_err(|error: Error| error.with_context(env::API_URL)))
        .transpose()
}

/// The address, and whether plain HTTP to it was allowed. That of the other profile is left over from a copy.
pub fn saved_address(config: &Config, profile: Profile) -> Result<Option<(ServerAddress, bool)>> {
    let address = config
        .server
        .url
        .as_deref()
        .map(str::parse::<ServerAddress>)
        .transpose()
        .map_err(|error| error.with_context(config.path.display()))?;
    Ok(address
        .filter(|address| !address.is_default_for(profile.other()))
        .map(|address| (address, config.server.allow_http)))
}

pub fn require_secure_transport(
    address: &ServerAddress,
    allows_http: bool,
    env: &Env,
) -> Result<()> {
    if !address.is_insecure()
        || allows_http
        || env.var_string(env::ALLOW_HTTP).is_some_and(|value| ["1", "true"].contains(&&*value))
    {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{address} is plain HTTP to another machine, where your token and notes could be read on \
         the way"
    ))
    .hint(format!(
        "use https; on a network that you trust, log in with `--allow-http`, or set {}=1",
        env::ALLOW_HTTP
    )))
}

pub enum Credential {
    Explicit(String),
    /// Read at each call, so that a running agent has a new login at once.
    Saved(TokenStore),
}

impl Credential {
    pub fn token(&self, address: &ServerAddress) -> Result<String> {
        let token = match self {
            Self::Explicit(token) => Some(token.clone()),
            Self::Saved(tokens) => tokens.get(address)?,
        };
        token.filter(|token| token.bytes().all(|byte| byte.is_ascii_graphic())).ok_or_else(|| {
            Error::new(ErrorKind::Unauthenticated, format!("you are not logged in to {address}"))
                .hint(format!("run `cyborgy login {address}`, or set {}", env::TOKEN))
        })
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a token")
    }
}

/// Saved tokens, each under the address that issued it. No other is ever sent one.
pub struct TokenStore(PathBuf);

impl TokenStore {
    pub fn new(dirs: &Dirs) -> Self {
        Self(dirs.home.join("credentials.json"))
    }

    pub fn get(&self, address: &ServerAddress) -> Result<Option<String>> {
        Ok(self.all()?.remove(&address.to_string()))
    }

    pub fn set(&self, address: &ServerAddress, token: Option<String>) -> Result<()> {
        let _lock = fs::lock_dir(&self.0.with_file_name(""))?;
        let mut tokens = self.all()?;
        tokens.remove(&address.to_string());
        tokens.extend(token.map(|token| (address.to_string(), token)));
        fs::write_atomic(&self.0, &serde_json::to_vec_pretty(&tokens)?)
    }

    fn all(&self) -> Result<BTreeMap<String, String>> {
        let Some(json) = fs::read_state_file(&self.0, "remove it, and run `cyborgy login`")? else {
            return Ok(BTreeMap::new());
        };
        // The parser's own message could quote a token.
        serde_json::from_str(&json).map_err(|_| {
            Error::invalid(format!("{} is damaged", self.0.display()))
                .hint("remove it, and run `cyborgy login`")
        })
    }
}
