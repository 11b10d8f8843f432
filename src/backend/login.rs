//! Which server this profile uses, and the tokens that servers have issued to it.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use super::Remote;
use crate::error::{Error, Kind, Result};
use crate::model::address::Address;
use crate::model::profile::Profile;
use crate::sys::config::Config;
use crate::sys::dirs::Dirs;
use crate::sys::env::{self, Env};
use crate::sys::fs;

/// `None` means the embedded store. A token in a variable always means a server.
pub fn chosen_server(env: &Env, dirs: &Dirs, profile: Profile) -> Result<Option<Remote>> {
    let given = env.text(env::TOKEN).map(|token| token.trim().to_owned());
    let (address, allows_http) = match (address_in_variable(env)?, &given) {
        (Some(address), _) => (address, false),
        (None, token) => match saved_address(&Config::read(dirs)?, profile)? {
            Some(saved) => saved,
            None if token.is_some() => (Address::built_in(profile), false),
            None => return Ok(None),
        },
    };
    require_safe(&address, allows_http, env)?;
    Ok(Some(Remote::new(
        address,
        given.map_or_else(|| Credential::Saved(Tokens::of(dirs)), Credential::Given),
        dirs,
    )))
}

pub fn address_in_variable(env: &Env) -> Result<Option<Address>> {
    env.text(env::API_URL)
        .map(|text| text.parse().map_err(|error: Error| error.within(env::API_URL)))
        .transpose()
}

/// The address, and whether plain HTTP to it was allowed. That of the other profile is left over from a copy.
pub fn saved_address(config: &Config, profile: Profile) -> Result<Option<(Address, bool)>> {
    let address = config
        .server
        .url
        .as_deref()
        .map(str::parse::<Address>)
        .transpose()
        .map_err(|error| error.within(config.path.display()))?;
    Ok(address
        .filter(|address| !address.is_built_in(profile.other()))
        .map(|address| (address, config.server.allow_http)))
}

pub fn require_safe(address: &Address, allows_http: bool, env: &Env) -> Result<()> {
    if !address.is_exposed()
        || allows_http
        || env.text(env::ALLOW_HTTP).is_some_and(|value| ["1", "true"].contains(&&*value))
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
    Given(String),
    /// Read at each call, so that a running agent has a new login at once.
    Saved(Tokens),
}

impl Credential {
    pub fn token(&self, address: &Address) -> Result<String> {
        let token = match self {
            Self::Given(token) => Some(token.clone()),
            Self::Saved(tokens) => tokens.get(address)?,
        };
        token.filter(|token| token.bytes().all(|byte| byte.is_ascii_graphic())).ok_or_else(|| {
            Error::new(Kind::Unauthenticated, format!("you are not logged in to {address}"))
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
pub struct Tokens(PathBuf);

impl Tokens {
    pub fn of(dirs: &Dirs) -> Self {
        Self(dirs.home.join("credentials.json"))
    }

    pub fn get(&self, address: &Address) -> Result<Option<String>> {
        Ok(self.all()?.remove(&address.to_string()))
    }

    pub fn set(&self, address: &Address, token: Option<String>) -> Result<()> {
        let _lock = fs::lock_dir(&self.0.with_file_name(""))?;
        let mut tokens = self.all()?;
        tokens.remove(&address.to_string());
        tokens.extend(token.map(|token| (address.to_string(), token)));
        fs::replace(&self.0, &serde_json::to_vec_pretty(&tokens)?)
    }

    fn all(&self) -> Result<BTreeMap<String, String>> {
        let Some(json) = fs::read_own(&self.0, "remove it, and run `cyborgy login`")? else {
            return Ok(BTreeMap::new());
        };
        // The parser's own message could quote a token.
        serde_json::from_str(&json).map_err(|_| {
            Error::invalid(format!("{} is damaged", self.0.display()))
                .hint("remove it, and run `cyborgy login`")
        })
    }
}
