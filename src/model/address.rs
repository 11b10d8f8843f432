//! A server's address: a scheme, a host and a port, with one spelling.

use std::fmt;
use std::str::FromStr;

use url::{Host, Url};

use super::profile::Profile;
use crate::error::{Error, Result};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ServerAddress(String);

impl ServerAddress {
    pub fn default_for(profile: Profile) -> Self {
        Self(format!("http://127.0.0.1:{}", profile.default_port()))
    }

    pub fn is_https(&self) -> bool {
        self.0.starts_with("https:")
    }

    pub fn is_loopback(&self) -> bool {
        self.url().is_some_and(|url| match url.host() {
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            host => host == Some(Host::Domain("localhost")),
        })
    }

    /// Whether a token sent here could be read on the way.
    pub fn is_insecure(&self) -> bool {
        !self.is_https() && !self.is_loopback()
    }

    /// Under any name for this machine.
    pub fn is_default_for(&self, profile: Profile) -> bool {
        self.is_loopback()
            && !self.is_https()
            && self.url().and_then(|url| url.port()) == Some(profile.default_port())
    }

    /// The host and the port.
    pub fn authority(&self) -> &str {
        self.0.split_once("://").map_or("", |(_, authority)| authority)
    }

    /// Unless it is the scheme's usual one.
    pub fn port(&self) -> Option<u16> {
        self.url()?.port()
    }

    pub fn ip(&self) -> Option<std::net::IpAddr> {
        self.url()?.host_str()?.trim_matches(['[', ']']).parse().ok()
    }

    fn url(&self) -> Option<Url> {
        Url::parse(&self.0).ok()
    }
}

/// A path to send a browser on to, or `/` for anything that could lead to another site.
pub fn safe_redirect_path(path: &str) -> &str {
    let is_plain = path.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'\\');
    if is_plain && path.starts_with('/') && !path.starts_with("//") { path } else { "/" }
}

/// With no scheme it is HTTPS, except on loopback.
impl FromStr for ServerAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        if !text.contains("://") {
            let plain: Self = format!("http://{text}").parse()?;
            return if plain.is_loopback() { Ok(plain) } else { format!("https://{text}").parse() };
        }
        let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        // The text is not repeated, as it may hold a password.
        let origin = url
            .as_ref()
            .map(|url| url.origin().ascii_serialization())
            .filter(|origin| url.as_ref().is_some_and(|url| url.as_str() == format!("{origin}/")));
        origin.map(Self).ok_or_else(|| {
            Error::invalid("a server's address is a scheme, a host and a port, and no more")
                .hint("write it like https://cyborgy.example.com")
        })
    }
}

impl fmt::Display for ServerAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_has_one_spelling_and_no_secret() {
        for (typed, meant, is_exposed) in [
            ("HTTPS://Example.com:443/", "https://example.com", false),
            ("example.com:8443", "https://example.com:8443", false),
            ("localhost:7420", "http://localhost:7420", false),
            ("http://[::1]:1", "http://[::1]:1", false),
            ("http://127.0.0.1.example.com", "http://127.0.0.1.example.com", true),
        ] {
            let address: ServerAddress = typed.parse().unwrap();
            assert_eq!((&*address.to_string(), address.is_insecure()), (meant, is_exposed));
        }
        for wrong in
            ["", "ftp://a", "https://u:p@a", "https://a/b", "https://a?b", "localhost@example.com"]
        {
            assert!(wrong.parse::<ServerAddress>().is_err(), "{wrong}");
        }
    }
}
