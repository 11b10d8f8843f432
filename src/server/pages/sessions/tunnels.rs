//! The panel that lists tunnels, and the redirect that lets a signed-in user into a
//! private tunnel of their own.

use axum::extract::{Path, Query};
use maud::{Markup, html};
use serde::Deserialize;

use crate::ops::tunnels::{Tunnel, relay};
use crate::server::pages::PageResult;
use crate::server::pages::components::{relative_time, url_with_query};
use crate::server::pages::extractors::{BrowserUser, redirect};
use crate::server::{AppState, tunnels};
use crate::sys;

/// The query string of a request to enter a tunnel.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct EnterTunnelQuery {
    /// The path inside the tunnel to which the browser continues.
    next: String,
}

/// Issues a single-use ticket for one of the user's tunnels, and redirects the browser to the
/// tunnel's own origin, where it exchanges the ticket for a cookie.
pub async fn enter_tunnel(
    app: AppState,
    user: BrowserUser,
    Path(id): Path<String>,
    Query(EnterTunnelQuery { next }): Query<EnterTunnelQuery>,
) -> PageResult {
    let issue_ticket = async move { relay::issue_ticket(&app.store, &user.principal, &id).await };
    let (tunnel_url, ticket) = sys::run_detached(issue_ticket).await?;
    let enter_url = format!("{tunnel_url}{}", tunnels::ENTER_PATH);
    redirect(&url_with_query(&enter_url, &[("ticket", &ticket), ("next", &next)]))
}

/// Renders a list of open tunnels for the page at `page_path`. It is hidden if there are none.
pub fn panel(user: &BrowserUser, page_path: &str, tunnels: &[Tunnel]) -> Markup {
    html! {
        section #tunnels hidden[tunnels.is_empty()] {
            h2 { "Tunnels" }
            ul.files {
                @for tunnel in tunnels { (tunnel_row(user, page_path, tunnel)) }
            }
        }
    }
}

fn tunnel_row(user: &BrowserUser, page_path: &str, tunnel: &Tunnel) -> Markup {
    html! {
        li id={ "t" (tunnel.id) } {
            a href=(tunnel.url) target="_blank" rel="noopener" { "Port " (tunnel.port) }
            div.line.muted {
                span.grow { "Expires " (relative_time(tunnel.expires_at)) }
                (user.action_form(
                    page_path,
                    &[("do", "close"), ("tunnel", tunnel.id.as_str())],
                    "",
                    html! { button.plain { "Close" } },
                ))
            }
        }
    }
}
