//! A request to a tunnel's own origin: who may make it, and its way to the opener's port.
//!
//! A browser has no sign-in on that origin. It is sent to the app, and comes back with a ticket for a cookie.

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{
    ACCEPT, CACHE_CONTROL, CONNECTION, COOKIE, HOST, LOCATION, ORIGIN, REFERRER_POLICY, SET_COOKIE,
};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::response::{IntoResponse, Redirect, Response};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use url::form_urlencoded;

use super::TunnelRegistry;
use crate::backend::tunnel::PING_INTERVAL;
use crate::model::address::safe_redirect_path;
use crate::ops::tunnels::Tunnel;
use crate::ops::tunnels::relay::{self, TunnelRoute};
use crate::server::App;
use crate::sys;

/// The one path of a private tunnel that is ours.
pub const ENTER_PATH: &str = "/.cyborgy/enter";
const LABEL_CHARS: usize = 32;
/// On a request from another replica, which is never passed on again.
const RELAYED: &str = "x-cyborgy-relayed";

type Refusal = (StatusCode, &'static str);

const AWAY: Refusal =
    (StatusCode::BAD_GATEWAY, "The machine behind this tunnel is not connected.\n");
const BROKEN: Refusal =
    (StatusCode::BAD_GATEWAY, "The program behind this tunnel did not answer.\n");
const PRIVATE: Refusal =
    (StatusCode::FORBIDDEN, "This tunnel is private. Its owner can open it in a browser.\n");
const NO_STORE: Refusal = (StatusCode::SERVICE_UNAVAILABLE, "The server cannot reach its store.\n");

impl TunnelRegistry {
    /// That of the tunnel whose origin the request is for.
    pub fn subdomain_for(&self, request: &Request) -> Option<String> {
        let domain = self.origin_pattern.split_once("*.")?.1.split(':').next()?;
        let (label, rest) =
            header(request.headers(), HOST.as_str()).split(':').next()?.split_once('.')?;
        (label.len() == LABEL_CHARS && rest.eq_ignore_ascii_case(domain))
            .then(|| label.to_lowercase())
    }
}

pub async fn proxy_request(app: &App, label: &str, request: Request) -> Response {
    let refuse = |refusal| ([(CACHE_CONTROL, "no-store")], refusal).into_response();
    visit(app, label, request).await.unwrap_or_else(refuse)
}

async fn visit(app: &App, label: &str, request: Request) -> Result<Response, Refusal> {
    let cookie = if app.tunnels.origin_pattern.starts_with("https") {
        "__Host-cyborgy-tunnel="
    } else {
        "cyborgy-tunnel="
    };
    let pass =
        cookies(request.headers()).find_map(|pair| pair.strip_prefix(cookie)).unwrap_or_default();
    let found = relay::find(&app.store, label, pass).await.map_err(|_| NO_STORE)?;
    let TunnelRoute { tunnel, is_authorized: admits, connection, replica } =
        found.ok_or((StatusCode::NOT_FOUND, "This tunnel is closed, or has expired.\n"))?;
    if !tunnel.is_public {
        if request.uri().path() == ENTER_PATH {
            return enter(
                app,
                &tunnel,
                cookie,
                request.uri().query().unwrap_or_default().to_owned(),
            )
            .await;
        }
        // Another tunnel's page is of the same site, so the browser would send the cookie for it.
        let (origin, site) = (
            header(request.headers(), ORIGIN.as_str()),
            header(request.headers(), "sec-fetch-site"),
        );
        let is_navigation = request.method() == Method::GET
            && header(request.headers(), ACCEPT.as_str()).starts_with("text/html")
            && ["", "document"].contains(&header(request.headers(), "sec-fetch-dest"));
        if !(origin.is_empty() || origin == tunnel.url)
            || !(is_navigation || (admits && !site.ends_with("-site")))
        {
            return Err(PRIVATE);
        } else if !admits {
            let next = form_urlencoded::byte_serialize(request.uri().to_string().as_bytes())
                .collect::<String>();
            return Ok(Redirect::to(&format!(
                "{}/tunnels/{}?next={next}",
                app.origin_guard.base_url(),
                tunnel.id
            ))
            .into_response());
        }
    }
    let held_here = app.tunnels.connections().get(&connection.ok_or(AWAY)?).cloned();
    match held_here {
        Some(mut held) => {
            let sender =
                held.wait_for(Option::is_some).await.ok().and_then(|sender| sender.clone());
            to_opener(sender.ok_or(AWAY)?, &tunnel, cookie, request).await
        }
        None => to_replica(replica, request).await,
    }
}

async fn enter(
    app: &App,
    tunnel: &Tunnel,
    cookie: &str,
    query: String,
) -> Result<Response, Refusal> {
    let value = |name: &str| {
        form_urlencoded::parse(query.as_bytes())
            .find(|(key, _)| key == name)
            .map(|(_, value)| value.into_owned())
            .unwrap_or_default()
    };
    let (store, id, ticket) = (app.store.clone(), tunnel.id.clone(), value("ticket"));
    let redeemed =
        sys::run_detached(async move { relay::redeem_ticket(&store, &id, &ticket).await }).await;
    let pass = redeemed.map_err(|_| NO_STORE)?.ok_or(PRIVATE)?;
    let cookie = format!(
        "{cookie}{pass}; Path=/; HttpOnly; SameSite=Lax{}",
        if tunnel.url.starts_with("https") { "; Secure" } else { "" }
    );
    Ok(([(SET_COOKIE, cookie)], Redirect::to(safe_redirect_path(&value("next")))).into_response())
}

/// The program sees a visit to `localhost`, as dev servers answer to no other name.
async fn to_opener(
    mut sender: hyper::client::conn::http2::SendRequest<String>,
    tunnel: &Tunnel,
    cookie: &str,
    mut request: Request,
) -> Result<Response, Refusal> {
    let connect = hyper::Request::connect("localhost:80").body(String::new()).map_err(|_| AWAY)?;
    let joined = sender.send_request(connect).await.map_err(|_| AWAY)?;
    if joined.status() != StatusCode::OK {
        return Err((StatusCode::BAD_GATEWAY, "Nothing listens on this tunnel's port.\n"));
    }
    let stream = hyper::upgrade::on(joined).await.map_err(|_| AWAY)?;

    let (local, headers) = (format!("localhost:{}", tunnel.port), request.headers_mut());
    let (scheme, host) = tunnel.url.split_once("://").unwrap_or_default();
    let others =
        Vec::from_iter(cookies(headers).filter(|pair| !pair.starts_with(cookie))).join("; ");
    let origin = header(headers, ORIGIN.as_str()).replace(&tunnel.url, &format!("http://{local}"));
    for (name, value) in [
        ("host", &*local),
        ("origin", &origin),
        ("cookie", &others),
        ("x-forwarded-host", host),
        ("x-forwarded-proto", scheme),
        (RELAYED, ""),
    ] {
        set(headers, name, value);
    }
    let mut response = exchange(stream, request).await?;
    let headers = response.headers_mut();
    if let Some(path) = [local, format!("127.0.0.1:{}", tunnel.port)]
        .iter()
        .find_map(|own| header(headers, LOCATION.as_str()).strip_prefix(&format!("http://{own}")))
        .filter(|path| path.is_empty() || path.starts_with(['/', '?', '#']))
    {
        let location = format!("{}{path}", tunnel.url);
        set(headers, "location", &location);
    }
    // A public tunnel's address is its secret.
    headers.insert(REFERRER_POLICY, HeaderValue::from_static("same-origin"));
    Ok(response)
}

/// That one checks the visitor again.
async fn to_replica(replica: Option<String>, mut request: Request) -> Result<Response, Refusal> {
    let unreachable = (
        StatusCode::BAD_GATEWAY,
        "Another replica holds this tunnel, and cannot be reached. Each needs `serve \
         --advertise`.\n",
    );
    let replica =
        replica.filter(|_| !request.headers().contains_key(RELAYED)).ok_or(unreachable)?;
    let stream = tokio::time::timeout(PING_INTERVAL, TcpStream::connect(replica))
        .await
        .ok()
        .and_then(Result::ok)
        .ok_or(unreachable)?;
    let _ = stream.set_nodelay(true);
    set(request.headers_mut(), RELAYED, "1");
    exchange(TokioIo::new(stream), request).await
}

/// One request on a connection of its own. Bodies stream both ways, and an upgrade joins the two ends.
async fn exchange(
    stream: impl hyper::rt::Read + hyper::rt::Write + Unpin + Send + 'static,
    mut request: Request,
) -> Result<Response, Refusal> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(stream).await.map_err(|_| BROKEN)?;
    tokio::spawn(connection.with_upgrades());
    let visitor = hyper::upgrade::on(&mut request);
    let mut response = sender.send_request(request).await.map_err(|_| BROKEN)?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let program = hyper::upgrade::on(&mut response);
        tokio::spawn(async move {
            let (visitor, program) = tokio::try_join!(visitor, program).ok()?;
            tokio::io::copy_bidirectional(&mut TokioIo::new(visitor), &mut TokioIo::new(program))
                .await
                .ok()
        });
    } else {
        // They are about that connection, and not the visitor's.
        [CONNECTION.as_str(), "keep-alive"]
            .into_iter()
            .for_each(|name| _ = response.headers_mut().remove(name));
        *response.version_mut() = hyper::Version::HTTP_11;
    }
    Ok(response.map(Body::new))
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> &'a str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

fn cookies(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    headers
        .get_all(COOKIE)
        .into_iter()
        .filter_map(|line| std::str::from_utf8(line.as_bytes()).ok())
        .flat_map(|line| line.split(';'))
        .map(str::trim)
}

/// An empty value removes it.
fn set(headers: &mut HeaderMap, name: &'static str, value: &str) {
    match HeaderValue::from_str(value).ok().filter(|value| !value.is_empty()) {
        Some(value) => _ = headers.insert(name, value),
        None => _ = headers.remove(name),
    }
}
