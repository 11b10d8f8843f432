//! Authorizes a request to a tunnel's origin and forwards it to the port that the tunnel exposes.
//!
//! The "opener" is the process that opened the tunnel and keeps a connection to the server.
//!
//! A browser is not signed in on a tunnel's origin. A visitor to a private tunnel is therefore
//! redirected to the web app, and comes back with a one-time ticket that is exchanged for a cookie.

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{
    ACCEPT, CACHE_CONTROL, CONNECTION, COOKIE, HOST, LOCATION, ORIGIN, REFERRER_POLICY, SET_COOKIE,
};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::response::{IntoResponse, Redirect, Response};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use url::form_urlencoded;

use super::TunnelRegistry;
use crate::client::tunnel::PING_INTERVAL;
use crate::model::address::safe_redirect_path;
use crate::ops::tunnels::Tunnel;
use crate::ops::tunnels::relay::{self, TunnelRoute};
use crate::server::App;
use crate::sys;

/// The path at which a browser exchanges its ticket for a cookie. It is the only path of a private
/// tunnel that the server handles itself.
pub const ENTER_PATH: &str = "/.cyborgy/enter";
/// The length of every tunnel's subdomain.
const SUBDOMAIN_CHARS: usize = 32;
/// The header that marks a request from another replica. Such a request is never relayed again.
const RELAYED_HEADER: &str = "x-cyborgy-relayed";

/// The status and plain-text body of the response to a request that cannot be forwarded.
type ProxyError = (StatusCode, &'static str);

const TUNNEL_NOT_FOUND: ProxyError =
    (StatusCode::NOT_FOUND, "This tunnel is closed, or has expired.\n");
const TUNNEL_PRIVATE: ProxyError =
    (StatusCode::FORBIDDEN, "This tunnel is private. Its owner can open it in a browser.\n");
const OPENER_DISCONNECTED: ProxyError =
    (StatusCode::BAD_GATEWAY, "The machine behind this tunnel is not connected.\n");
const PORT_CLOSED: ProxyError =
    (StatusCode::BAD_GATEWAY, "Nothing listens on this tunnel's port.\n");
const UPSTREAM_FAILED: ProxyError =
    (StatusCode::BAD_GATEWAY, "The program behind this tunnel did not answer.\n");
const REPLICA_UNREACHABLE: ProxyError = (
    StatusCode::BAD_GATEWAY,
    "Another replica holds this tunnel, and cannot be reached. Each needs `serve --advertise`.\n",
);
const STORE_UNAVAILABLE: ProxyError =
    (StatusCode::SERVICE_UNAVAILABLE, "The server cannot reach its store.\n");

impl TunnelRegistry {
    /// Returns the subdomain of the tunnel that `request` is addressed to, or `None` if its `Host`
    /// header does not have the form of a tunnel's host.
    pub fn subdomain_for(&self, request: &Request) -> Option<String> {
        let (_, domain_and_port) = self.origin_pattern.split_once("*.")?;
        let tunnel_domain = domain_and_port.split(':').next()?;
        let host = header_text(request.headers(), HOST.as_str()).split(':').next()?;
        let (subdomain, domain) = host.split_once('.')?;
        if subdomain.len() != SUBDOMAIN_CHARS || !domain.eq_ignore_ascii_case(tunnel_domain) {
            return None;
        }
        Some(subdomain.to_lowercase())
    }
}

/// Handles a request to the tunnel at `subdomain`. A failure becomes a plain-text response that
/// must not be cached.
pub async fn proxy_request(app: &App, subdomain: &str, request: Request) -> Response {
    match authorize_and_forward(app, subdomain, request).await {
        Ok(response) => response,
        Err(error) => ([(CACHE_CONTROL, "no-store")], error).into_response(),
    }
}

async fn authorize_and_forward(
    app: &App,
    subdomain: &str,
    request: Request,
) -> Result<Response, ProxyError> {
    // This cookie holds the "pass": the secret that lets a browser into a private tunnel.
    let cookie_prefix = if app.tunnels.origin_pattern.starts_with("https") {
        "__Host-cyborgy-tunnel="
    } else {
        "cyborgy-tunnel="
    };
    let pass = cookies(request.headers())
        .find_map(|cookie| cookie.strip_prefix(cookie_prefix))
        .unwrap_or_default();
    let route = relay::find(&app.store, subdomain, pass).await.map_err(|_| STORE_UNAVAILABLE)?;
    let TunnelRoute { tunnel, is_authorized, connection, replica } =
        route.ok_or(TUNNEL_NOT_FOUND)?;

    if !tunnel.is_public {
        if request.uri().path() == ENTER_PATH {
            let query = request.uri().query().unwrap_or_default().to_owned();
            return exchange_ticket_for_cookie(app, &tunnel, cookie_prefix, query).await;
        }
        check_private_request(&request, &tunnel, is_authorized)?;
        if !is_authorized {
            return Ok(redirect_for_ticket(app, &tunnel, &request));
        }
    }

    let connection_id = connection.ok_or(OPENER_DISCONNECTED)?;
    let local_connection = app.tunnels.connections().get(&connection_id).cloned();
    let Some(mut local_connection) = local_connection else {
        return forward_to_replica(replica, request).await;
    };
    // A connection gets its sender when its handshake with the opener has finished.
    let sender =
        local_connection.wait_for(Option::is_some).await.ok().and_then(|sender| sender.clone());
    let sender = sender.ok_or(OPENER_DISCONNECTED)?;
    forward_to_opener(sender, &tunnel, cookie_prefix, request).await
}

/// Rejects a request to a private tunnel unless it is a page navigation, or is authorized and does
/// not come from another origin. A foreign `Origin` header is rejected even on a navigation.
///
/// The cookie's `SameSite` attribute does not prevent CSRF here. Another tunnel's page belongs to
/// the same site, so the browser would send the cookie with that page's requests too.
fn check_private_request(
    request: &Request,
    tunnel: &Tunnel,
    is_authorized: bool,
) -> Result<(), ProxyError> {
    let headers = request.headers();
    let origin = header_text(headers, ORIGIN.as_str());
    if !origin.is_empty() && origin != tunnel.url {
        return Err(TUNNEL_PRIVATE);
    }

    let is_navigation = request.method() == Method::GET
        && header_text(headers, ACCEPT.as_str()).starts_with("text/html")
        && ["", "document"].contains(&header_text(headers, "sec-fetch-dest"));
    // The suffix matches `same-site` and `cross-site`, but not `same-origin` or `none`.
    let is_cross_origin = header_text(headers, "sec-fetch-site").ends_with("-site");
    if is_navigation || (is_authorized && !is_cross_origin) {
        return Ok(());
    }
    Err(TUNNEL_PRIVATE)
}

/// Redirects the browser to the web app's page that issues a ticket for `tunnel`.
fn redirect_for_ticket(app: &App, tunnel: &Tunnel, request: &Request) -> Response {
    let requested_uri = request.uri().to_string();
    let next: String = form_urlencoded::byte_serialize(requested_uri.as_bytes()).collect();
    let url = format!("{}/tunnels/{}?next={next}", app.origin_guard.base_url(), tunnel.id);
    Redirect::to(&url).into_response()
}

/// Redeems the `ticket` in `query`, sets the cookie, and redirects to the `next` path in `query`.
async fn exchange_ticket_for_cookie(
    app: &App,
    tunnel: &Tunnel,
    cookie_prefix: &str,
    query: String,
) -> Result<Response, ProxyError> {
    let store = app.store.clone();
    let tunnel_id = tunnel.id.clone();
    let ticket = query_parameter(&query, "ticket");
    let redeem = async move { relay::redeem_ticket(&store, &tunnel_id, &ticket).await };
    let pass = sys::run_detached(redeem).await.map_err(|_| STORE_UNAVAILABLE)?;
    let pass = pass.ok_or(TUNNEL_PRIVATE)?;

    let secure = if tunnel.url.starts_with("https") { "; Secure" } else { "" };
    let cookie = format!("{cookie_prefix}{pass}; Path=/; HttpOnly; SameSite=Lax{secure}");
    let next = query_parameter(&query, "next");
    Ok(([(SET_COOKIE, cookie)], Redirect::to(safe_redirect_path(&next))).into_response())
}

/// Forwards `request` to the program behind the tunnel, over the opener's connection.
async fn forward_to_opener(
    mut sender: hyper::client::conn::http2::SendRequest<String>,
    tunnel: &Tunnel,
    cookie_prefix: &str,
    mut request: Request,
) -> Result<Response, ProxyError> {
    // CONNECT needs an address, but the opener always connects to the tunnel's own port.
    let connect_request = hyper::Request::connect("localhost:80")
        .body(String::new())
        .map_err(|_| OPENER_DISCONNECTED)?;
    let connect_response =
        sender.send_request(connect_request).await.map_err(|_| OPENER_DISCONNECTED)?;
    if connect_response.status() != StatusCode::OK {
        return Err(PORT_CLOSED);
    }
    let stream = hyper::upgrade::on(connect_response).await.map_err(|_| OPENER_DISCONNECTED)?;

    let local_host = format!("localhost:{}", tunnel.port);
    rewrite_request_headers(request.headers_mut(), tunnel, &local_host, cookie_prefix);
    let mut response = send_over_stream(stream, request).await?;

    let headers = response.headers_mut();
    rewrite_location_header(headers, tunnel, &local_host);
    // A public tunnel's address is its only secret, so it must not leak to other sites.
    headers.insert(REFERRER_POLICY, HeaderValue::from_static("same-origin"));
    Ok(response)
}

/// Makes a request look as if it was sent to `local_host`, because dev servers reject other host
/// names. Also removes the tunnel's own cookie and the relay marker.
fn rewrite_request_headers(
    headers: &mut HeaderMap,
    tunnel: &Tunnel,
    local_host: &str,
    cookie_prefix: &str,
) {
    let (public_scheme, public_host) = tunnel.url.split_once("://").unwrap_or_default();
    let other_cookies: Vec<&str> =
        cookies(headers).filter(|cookie| !cookie.starts_with(cookie_prefix)).collect();
    let other_cookies = other_cookies.join("; ");
    let local_origin = format!("http://{local_host}");
    let origin = header_text(headers, ORIGIN.as_str()).replace(&tunnel.url, &local_origin);

    set_or_remove_header(headers, "host", local_host);
    set_or_remove_header(headers, "origin", &origin);
    set_or_remove_header(headers, "cookie", &other_cookies);
    set_or_remove_header(headers, "x-forwarded-host", public_host);
    set_or_remove_header(headers, "x-forwarded-proto", public_scheme);
    headers.remove(RELAYED_HEADER);
}

/// Turns a redirect to the program's local address into a redirect to the tunnel's address.
fn rewrite_location_header(headers: &mut HeaderMap, tunnel: &Tunnel, local_host: &str) {
    let location = header_text(headers, LOCATION.as_str());
    let local_origins =
        [format!("http://{local_host}"), format!("http://127.0.0.1:{}", tunnel.port)];
    let Some(path) = local_origins.iter().find_map(|origin| location.strip_prefix(origin)) else {
        return;
    };
    // The prefix must be the whole origin: `localhost:80` is also a prefix of `localhost:8080`.
    if path.is_empty() || path.starts_with(['/', '?', '#']) {
        let public_location = format!("{}{path}", tunnel.url);
        set_or_remove_header(headers, "location", &public_location);
    }
}

/// Forwards `request` to the replica that holds the opener's connection. That replica authorizes
/// the visitor again.
async fn forward_to_replica(
    replica: Option<String>,
    mut request: Request,
) -> Result<Response, ProxyError> {
    let address = replica.ok_or(REPLICA_UNREACHABLE)?;
    if request.headers().contains_key(RELAYED_HEADER) {
        return Err(REPLICA_UNREACHABLE);
    }
    let connected = tokio::time::timeout(PING_INTERVAL, TcpStream::connect(address)).await;
    let Ok(Ok(stream)) = connected else { return Err(REPLICA_UNREACHABLE) };
    let _ = stream.set_nodelay(true);
    set_or_remove_header(request.headers_mut(), RELAYED_HEADER, "1");
    send_over_stream(TokioIo::new(stream), request).await
}

/// Sends `request` over `stream`, which is used for this one request only.
///
/// Bodies are streamed in both directions. After a protocol upgrade, such as to a WebSocket, the
/// visitor's connection is joined to `stream`.
async fn send_over_stream(
    stream: impl hyper::rt::Read + hyper::rt::Write + Unpin + Send + 'static,
    mut request: Request,
) -> Result<Response, ProxyError> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(stream).await.map_err(|_| UPSTREAM_FAILED)?;
    tokio::spawn(connection.with_upgrades());
    let visitor_upgrade = hyper::upgrade::on(&mut request);
    let mut response = sender.send_request(request).await.map_err(|_| UPSTREAM_FAILED)?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let upstream_upgrade = hyper::upgrade::on(&mut response);
        tokio::spawn(join_upgraded_connections(visitor_upgrade, upstream_upgrade));
    } else {
        // These headers and the HTTP version describe the upstream connection, not the visitor's.
        response.headers_mut().remove(CONNECTION);
        response.headers_mut().remove("keep-alive");
        *response.version_mut() = hyper::Version::HTTP_11;
    }
    Ok(response.map(Body::new))
}

/// Waits for both upgrades, and then copies bytes between the two connections until they close.
async fn join_upgraded_connections(visitor: OnUpgrade, upstream: OnUpgrade) {
    let Ok((visitor, upstream)) = tokio::try_join!(visitor, upstream) else { return };
    let mut visitor = TokioIo::new(visitor);
    let mut upstream = TokioIo::new(upstream);
    let _ = tokio::io::copy_bidirectional(&mut visitor, &mut upstream).await;
}

/// Returns the decoded value of a query parameter, or an empty string if it is missing.
fn query_parameter(query: &str, name: &str) -> String {
    form_urlencoded::parse(query.as_bytes())
        .find(|(key, _)| key == name)
        .map(|(_, value)| value.into_owned())
        .unwrap_or_default()
}

/// Returns a header's value, or an empty string if the header is missing or is not ASCII text.
fn header_text<'a>(headers: &'a HeaderMap, name: &str) -> &'a str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// Returns the `name=value` pairs in all `Cookie` headers.
fn cookies(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    headers
        .get_all(COOKIE)
        .into_iter()
        .filter_map(|line| std::str::from_utf8(line.as_bytes()).ok())
        .flat_map(|line| line.split(';'))
        .map(str::trim)
}

/// Sets a header, or removes it if `value` is empty or is not a valid header value.
fn set_or_remove_header(headers: &mut HeaderMap, name: &'static str, value: &str) {
    if let Ok(value) = HeaderValue::from_str(value)
        && !value.is_empty()
    {
        headers.insert(name, value);
    } else {
        headers.remove(name);
    }
}
