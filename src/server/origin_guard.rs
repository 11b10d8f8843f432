//! What every request has to pass: it names this server, and no other site's page has sent it.
//!
//! A browser lets any page send requests to loopback, and a hostile name can resolve there.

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

/// For a whole request, with its body.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(300);
const POLICY: &str = "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; \
                      connect-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action \
                      'self'";

pub struct OriginGuard {
    public: Option<ServerAddress>,
    own: ServerAddress,
    listens_everywhere: bool,
    policy: HeaderValue,
}

/// Who has come, and by which of our addresses.
#[derive(Clone)]
pub struct RequestInfo {
    pub base_url: ServerAddress,
    pub peer_ip: String,
}

impl OriginGuard {
    pub fn new(listen: SocketAddr, public: Option<ServerAddress>, has_tls: bool) -> Result<Self> {
        let listens_everywhere = listen.ip().is_unspecified();
        let ip = if listens_everywhere { Ipv4Addr::LOCALHOST.into() } else { listen.ip() };
        let own = format!(
            "http{}://{}",
            if has_tls { "s" } else { "" },
            SocketAddr::new(ip, listen.port())
        )
        .parse()?;
        Ok(Self { public, own, listens_everywhere, policy: HeaderValue::from_static(POLICY) })
    }

    /// Signing in may lead on to a tunnel, and a form's policy covers its redirects.
    pub fn allow_form_action(&mut self, origins: &str) -> Result<()> {
        let policy = format!("{POLICY} {origins}").trim_end().parse();
        self.policy = policy.map_err(|_| Error::usage("`--tunnel-domain` is no domain"))?;
        Ok(())
    }

    pub fn base_url(&self) -> &ServerAddress {
        self.public.as_ref().unwrap_or(&self.own)
    }

    fn visit(&self, request: &Request) -> Result<RequestInfo> {
        let header = |name: &str| {
            request.headers().get(name).map(|value| value.to_str().unwrap_or_default())
        };
        let host = header(HOST.as_str()).unwrap_or_default();
        let named = |like: &ServerAddress| match like.authority() == host {
            true => Some(like.clone()),
            false => {
                format!("http{}://{host}", if like.is_https() { "s" } else { "" }).parse().ok()
            }
        };
        // A number is no name that a stranger could point at us.
        let is_ours = |address: &ServerAddress| {
            *address == self.own
                || address.is_loopback()
                || address
                    .ip()
                    .is_some_and(|ip| self.listens_everywhere || Some(ip) == self.own.ip())
        };
        let is_public =
            self.public.as_ref().is_some_and(|public| named(public).as_ref() == Some(public));
        let address =
            if is_public { self.public.clone() } else { named(&self.own).filter(is_ours) };
        let address = address.ok_or_else(|| {
            Error::new(ErrorKind::Forbidden, "the server does not answer under this name")
                .hint("use its own address, or start it with this one as `--public-url`")
        })?;

        let address = match header(ORIGIN.as_str()) {
            Some(origin) if origin == address.to_string() => address,
            // A proxy may pass a request on under our own name.
            Some(origin) => {
                self.public.clone().filter(|public| origin == public.to_string()).ok_or_else(
                    || {
                        Error::new(
                            ErrorKind::Forbidden,
                            "the server takes no request from another site's page",
                        )
                    },
                )?
            }
            None => self.public.clone().unwrap_or(address),
        };
        // Behind a proxy, the last entry is the one that the proxy added itself.
        let is_proxied = self.base_url().is_https() && !self.own.is_https();
        let forwarded = header("x-forwarded-for")
            .filter(|_| is_proxied)
            .and_then(|hops| hops.rsplit(',').next()?.trim().parse::<IpAddr>().ok());
        let peer = forwarded
            .or(request.extensions().get::<ConnectInfo<SocketAddr>>().map(|peer| peer.ip()));
        Ok(RequestInfo {
            base_url: address,
            peer_ip: peer.map(|peer| peer.to_string()).unwrap_or_default(),
        })
    }
}

pub async fn guard_request(app: &App, mut request: Request, next: Next) -> Response {
    let answer = async {
        let visit = app.origin_guard.visit(&request)?;
        request.extensions_mut().insert(visit);
        let late = |_| {
            Error::new(ErrorKind::Unavailable, "the request took too long")
                .hint("try again, and check whether a write got through")
        };
        tokio::time::timeout(REQUEST_TIMEOUT, next.run(request)).await.map_err(late)
    };
    let headers = [
        (CACHE_CONTROL, "no-store"),
        (REFERRER_POLICY, "same-origin"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    // Unless the answer has its own, as a file from an agent has a stricter policy.
    let mut response = answer.await.into_response();
    for (name, value) in headers {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
        .headers_mut()
        .entry(CONTENT_SECURITY_POLICY)
        .or_insert(app.origin_guard.policy.clone());
    response
}
