//! A session's tunnels, and the step by which its signed-in owner gets into one.

use axum::extract::{Path, Query};
use maud::{Markup, html};
use serde::Deserialize;

use crate::model::session::Session;
use crate::ops::tunnels::{Tunnel, relay};
use crate::server::pages::PageResult;
use crate::server::pages::components::{relative_time, url_with_query};
use crate::server::pages::extractors::{BrowserUser, redirect};
use crate::server::{AppState, tunnels};
use crate::sys;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct EnterTunnelQuery {
    next: String,
}

pub async fn enter_tunnel(
    app: AppState,
    visitor: BrowserUser,
    Path(id): Path<String>,
    Query(EnterTunnelQuery { next }): Query<EnterTunnelQuery>,
) -> PageResult {
    let issuing = async move { relay::issue_ticket(&app.store, &visitor.principal, &id).await };
    let (url, ticket) = sys::run_detached(issuing).await?;
    redirect(&url_with_query(
        &format!("{url}{}", tunnels::ENTER_PATH),
        &[("ticket", &ticket), ("next", &next)],
    ))
}

pub fn panel(visitor: &BrowserUser, session: &Session, tunnels: &[Tunnel]) -> Markup {
    html! {
        section #tunnels hidden[tunnels.is_empty()] {
            h2 { "Tunnels" }
            ul.files { @for tunnel in tunnels { li id={ "t" (tunnel.id) } {
                a href=(tunnel.url) target="_blank" rel="noopener" { "Port " (tunnel.port) }
                div.line.muted {
                    span.grow { "Expires " (relative_time(tunnel.expires_at)) }
                    (visitor.action_form(
                        &format!("/sessions/{}", session.id),
                        &[("do", "close"), ("tunnel", &tunnel.id)],
                        "",
                        html! { button.plain { "Close" } },
                    ))
                }
            } } }
        }
    }
}
