//! Parses and normalizes a server's address, and checks the paths of redirects.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use url::{Host, Url};

use super::profile::Profile;
use crate::error::{Error, Result};

/// A server's scheme, host and port. It is normalized, so each address has exactly one spelling.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ServerAddress(String);

impl ServerAddress {
    /// Returns the loopback address at which the profile's server listens by default.
    pub fn default_for(profile: Profile) -> Self {
        Self(format!("http://127.0.0.1:{}", profile.default_port()))
    }

    /// Returns the scheme, host and port of `url`.
    pub fn of_url(url: &Url) -> Result<Self> {
        url.origin().ascii_serialization().parse()
    }

    /// Returns whether connections to this address use TLS.
    pub fn is_https(&self) -> bool {
        self.0.starts_with("https:")
    }

    /// Returns whether the host is `localhost` or a loopback IP address.
    pub fn is_loopback(&self) -> bool {
        let Some(url) = self.url() else {
            return false;
        };
        match url.host() {
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            Some(Host::Domain(domain)) => domain == "localhost",
            None => false,
        }
    }

    /// Returns whether a token that is sent to this address could be read in transit.
    pub fn is_insecure(&self) -> bool {
        !self.is_https() && !self.is_loopback()
    }

    /// Returns whether this is the profile's default address, with any loopback name as its host.
    pub fn is_default_for(&self, profile: Profile) -> bool {
        self.is_loopback() && !self.is_https() && self.port() == Some(profile.default_port())
    }

    /// Returns the host and the port, without the scheme.
    pub fn authority(&self) -> &str {
        self.0.split_once("://").map_or("", |(_, authority)| authority)
    }

    /// Returns the port, or `None` if it is the scheme's default port.
    pub fn port(&self) -> Option<u16> {
        self.url()?.port()
    }

    /// Returns the host as an IP address, or `None` if the host is a domain name.
    pub fn ip(&self) -> Option<IpAddr> {
        self.url()?.host_str()?.trim_matches(['[', ']']).parse().ok()
    }

    fn url(&self) -> Option<Url> {
        Url::parse(&self.0).ok()
    }
}

/// Returns whether `ip` is on the internet, and not on this machine or in a private network.
pub fn is_public_ip(ip: IpAddr) -> bool {
    match ip.to_canonical() {
        IpAddr::V4(ip) => {
            // These are "this network", carriers' own networks, and ranges that IANA reserves.
            let is_reserved = matches!(
                ip.octets(),
                [0 | 224.., ..] | [100, 64..128, ..] | [192, 0, 0, _] | [198, 18 | 19, ..]
            );
            !(is_reserved || ip.is_private() || ip.is_loopback() || ip.is_link_local())
        }
        // Public addresses are in 2000::/3. Teredo and 6to4 can wrap a private IPv4 address.
        IpAddr::V6(ip) => match ip.segments() {
            [0x2001, 0, ..] | [0x2002, ..] => false,
            [first, ..] => (0x2000..0x4000).contains(&first),
        },
    }
}

/// Returns `path` if a browser can safely be redirected to it, or `/` if it could lead to another
/// site. This prevents open redirects.
pub fn safe_redirect_path(path: &str) -> &str {
    let has_only_safe_bytes = path.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'\\');
    let is_same_origin = path.starts_with('/') && !path.starts_with("//");
    if has_only_safe_bytes && is_same_origin { path } else { "/" }
}

/// Parses an address. A missing scheme means HTTP for a loopback host, and otherwise HTTPS.
impl FromStr for ServerAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        if !text.contains("://") {
            let http_address: Self = format!("http://{text}").parse()?;
            if http_address.is_loopback() {
                return Ok(http_address);
            }
            return format!("https://{text}").parse();
        }
        // The error does not quote the text, because the text may hold a password.
        parse_http_origin(text).map(Self).ok_or_else(|| {
            Error::invalid("a server's address is a scheme, a host and a port, and no more")
                .hint("write it like https://cyborgy.example.com")
        })
    }
}

/// Returns the normalized origin of an HTTP or HTTPS URL. Returns `None` for any other text, and
/// for a URL that also has credentials, a path, a query or a fragment.
fn parse_http_origin(text: &str) -> Option<String> {
    let url = Url::parse(text).ok()?;
    if !["http", "https"].contains(&url.scheme()) {
        return None;
    }
    let origin = url.origin().ascii_serialization();
    let is_only_origin = url.as_str() == format!("{origin}/");
    is_only_origin.then_some(origin)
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
    fn only_addresses_on_the_internet_are_public() {
        let is_public = |text: &str| is_public_ip(text.parse().unwrap());
        assert!(["203.0.113.7", "2001:db8::1"].into_iter().all(is_public));
        let private = "0.0.0.0 10.0.0.1 100.64.0.1 127.0.0.2 169.254.0.1 192.168.0.1 255.255.255.255 \
                       :: ::1 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1:: fd00::1 fe80::1";
        assert_eq!(private.split(' ').find(|text| is_public(text)), None);
    }

    #[test]
    fn addresses_are_normalized_and_anything_beyond_an_origin_is_rejected() {
        for (input, normalized, is_insecure) in [
            ("HTTPS://Example.com:443/", "https://example.com", false),
            ("example.com:8443", "https://example.com:8443", false),
            ("localhost:7420", "http://localhost:7420", false),
            ("http://[::1]:1", "http://[::1]:1", false),
            ("http://127.0.0.1.example.com", "http://127.0.0.1.example.com", true),
        ] {
            let address: ServerAddress = input.parse().unwrap();
            assert_eq!(address.to_string(), normalized);
            assert_eq!(address.is_insecure(), is_insecure, "{input}");
        }
        for invalid in
            ["", "ftp://a", "https://u:p@a", "https://a/b", "https://a?b", "localhost@example.com"]
        {
            assert!(invalid.parse::<ServerAddress>().is_err(), "{invalid}");
        }
    }
}
