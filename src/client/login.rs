//! Decides which server a profile uses.

use super::RemoteBackend;
use super::credential::{Credential, TokenStore};
use crate::error::{Error, Result};
use crate::model::address::ServerAddress;
use crate::model::profile::Profile;
use crate::sys::config::Config;
use crate::sys::dirs::Dirs;
use crate::sys::env::{self, Env};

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
    // Only a saved address comes with its own permission for plain HTTP.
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
    let server = config.server()?;
    let Some(url) = &server.url else {
        return Ok(None);
    };
    let address =
        url.parse::<ServerAddress>().map_err(|error| error.with_context(config.path.display()))?;
    // The other profile's default address is ignored. It is left over from copying that profile's
    // configuration, and would connect this profile to the wrong server.
    if address.is_default_for(profile.other()) {
        return Ok(None);
    }
    Ok(Some((address, server.allow_http)))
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
