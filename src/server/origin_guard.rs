//! Rejects a request whose `Host` is not this server, or whose `Origin` is another site.
//!
//! Listening on loopback is not enough protection. A browser lets any page send requests to
//! loopback, and an attacker's domain can be made to resolve there (DNS rebinding).

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use axum::extract::{ConnectInfo, Request};
use axum::http::HeaderValue;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, HOST, ORIGIN, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::App;
use crate::error::{Error, ErrorKind, Result};
use crate::model::address::ServerAddress;

/// The time limit for handling a request, which includes reading its body.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(300);
/// The content security policy. It ends with `form-action`, so that origins can be appended to that
/// directive.
const BASE_CSP: &str = "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; \
                        manifest-src 'self'; connect-src 'self'; frame-ancestors 'none'; \
                        base-uri 'none'; form-action 'self'";

/// The addresses at which the server accepts requests, and the policy that it sends to browsers.
pub struct OriginGuard {
    /// The address that was given as `--public-url`.
    public_url: Option<ServerAddress>,
    /// The address that the server listens on, or loopback if it listens on all interfaces.
    listen_url: ServerAddress,
    listens_on_all_interfaces: bool,
    content_security_policy: HeaderValue,
}

/// A request extension that describes a request which has passed the guard.
#[derive(Clone)]
pub struct RequestInfo {
    /// The address by which the client knows this server.
    pub base_url: ServerAddress,
    /// The client's IP address, or an empty string if it is unknown.
    pub peer_ip: String,
}

impl OriginGuard {
    /// Creates the guard for a server that is bound to `listen`.
    pub fn new(
        listen: SocketAddr,
        public_url: Option<ServerAddress>,
        has_tls: bool,
    ) -> Result<Self> {
        let listens_on_all_interfaces = listen.ip().is_unspecified();
        let ip = if listens_on_all_interfaces { Ipv4Addr::LOCALHOST.into() } else { listen.ip() };
        let scheme = if has_tls { "https" } else { "http" };
        let authority = SocketAddr::new(ip, listen.port());
        Ok(Self {
            public_url,
            listen_url: format!("{scheme}://{authority}").parse()?,
            listens_on_all_interfaces,
            content_security_policy: HeaderValue::from_static(BASE_CSP),
        })
    }

    /// Adds `origins` to the policy's `form-action` directive. The sign-in form may redirect to a
    /// tunnel, and browsers apply that directive to a form's redirects too.
    pub fn allow_form_action(&mut self, origins: &str) -> Result<()> {
        let policy = format!("{BASE_CSP} {origins}");
        self.content_security_policy = policy
            .trim_end()
            .parse()
            .map_err(|_| Error::usage("`--tunnel-domain` is not a valid domain"))?;
        Ok(())
    }

    /// Returns the public URL, or the listening address if there is no public URL.
    pub fn base_url(&self) -> &ServerAddress {
        self.public_url.as_ref().unwrap_or(&self.listen_url)
    }

    /// Checks the request's `Host` and `Origin` headers, and describes the request if both pass.
    fn check_request(&self, request: &Request) -> Result<RequestInfo> {
        let host = header_text(request, HOST.as_str()).unwrap_or_default();
        let requested_url = self.check_host(host)?;
        let base_url = match header_text(request, ORIGIN.as_str()) {
            Some(origin) => self.check_origin(origin, requested_url)?,
            None => self.public_url.clone().unwrap_or(requested_url),
        };
        let peer_ip = self.peer_ip(request).map(|ip| ip.to_string()).unwrap_or_default();
        Ok(RequestInfo { base_url, peer_ip })
    }

    /// Returns the address in a `Host` header. Fails unless that address belongs to this server.
    fn check_host(&self, host: &str) -> Result<ServerAddress> {
        if let Some(public_url) = &self.public_url
            && with_host(public_url, host).as_ref() == Some(public_url)
        {
            return Ok(public_url.clone());
        }
        if let Some(requested_url) = with_host(&self.listen_url, host)
            && self.is_direct_address(&requested_url)
        {
            return Ok(requested_url);
        }
        Err(Error::new(ErrorKind::Forbidden, "the server does not answer under this name").hint(
            "use the server's own address, or start the server with this address as `--public-url`",
        ))
    }

    /// Returns whether `address` is a loopback address or an IP address that the server listens on.
    fn is_direct_address(&self, address: &ServerAddress) -> bool {
        if *address == self.listen_url || address.is_loopback() {
            return true;
        }
        // An IP address is safe to accept because, unlike a domain name, it cannot be pointed at
        // this server by an attacker.
        let Some(ip) = address.ip() else { return false };
        self.listens_on_all_interfaces || Some(ip) == self.listen_url.ip()
    }

    /// Returns the address in an `Origin` header. Fails unless the address is `requested_url` or
    /// the public URL.
    fn check_origin(&self, origin: &str, requested_url: ServerAddress) -> Result<ServerAddress> {
        if origin == requested_url.to_string() {
            return Ok(requested_url);
        }
        // A proxy may replace `Host` with the listening address, while `Origin` stays public.
        if let Some(public_url) = &self.public_url
            && origin == public_url.to_string()
        {
            return Ok(public_url.clone());
        }
        let message = "the server takes no request from another site's page";
        Err(Error::new(ErrorKind::Forbidden, message))
    }

    /// Returns the client's IP address. `X-Forwarded-For` is trusted only if the server is behind a
    /// proxy that terminates TLS.
    fn peer_ip(&self, request: &Request) -> Option<IpAddr> {
        let is_behind_proxy = self.base_url().is_https() && !self.listen_url.is_https();
        if is_behind_proxy && let Some(ip) = last_forwarded_ip(request) {
            return Some(ip);
        }
        let connect_info = request.extensions().get::<ConnectInfo<SocketAddr>>()?;
        Some(connect_info.ip())
    }
}

/// Returns the value of a header, or an empty string if the value is not visible ASCII. Returns
/// `None` if the header is missing.
fn header_text<'a>(request: &'a Request, name: &str) -> Option<&'a str> {
    let value = request.headers().get(name)?;
    Some(value.to_str().unwrap_or_default())
}

/// Combines the scheme of `base` with the host and port in `host`. Returns `None` if the result is
/// not a valid address.
fn with_host(base: &ServerAddress, host: &str) -> Option<ServerAddress> {
    if base.authority() == host {
        return Some(base.clone());
    }
    let scheme = if base.is_https() { "https" } else { "http" };
    format!("{scheme}://{host}").parse().ok()
}

/// Returns the last entry of `X-Forwarded-For`, which is the one that the proxy itself has added.
fn last_forwarded_ip(request: &Request) -> Option<IpAddr> {
    let entries = header_text(request, "x-forwarded-for")?;
    let last_entry = entries.rsplit(',').next()?;
    last_entry.trim().parse().ok()
}

/// Checks the request, runs its handler with a timeout, and adds security headers to the response.
pub async fn guard_request(app: &App, mut request: Request, next: Next) -> Response {
    let result = match app.origin_guard.check_request(&request) {
        Ok(request_info) => {
            request.extensions_mut().insert(request_info);
            tokio::time::timeout(REQUEST_TIMEOUT, next.run(request)).await.map_err(|_elapsed| {
                Error::new(ErrorKind::Unavailable, "the request took too long")
                    .hint("try again, and check whether a write got through")
            })
        }
        Err(error) => Err(error),
    };
    let mut response = result.into_response();
    add_security_headers(&mut response, &app.origin_guard);
    response
}

/// Adds each security header that the handler has not set itself. For example, a file from an agent
/// is served with a stricter content security policy.
fn add_security_headers(response: &mut Response, guard: &OriginGuard) {
    let default_headers = [
        (CACHE_CONTROL, HeaderValue::from_static("no-store")),
        (REFERRER_POLICY, HeaderValue::from_static("same-origin")),
        (X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff")),
        (CONTENT_SECURITY_POLICY, guard.content_security_policy.clone()),
    ];
    for (name, value) in default_headers {
        response.headers_mut().entry(name).or_insert(value);
    }
}
