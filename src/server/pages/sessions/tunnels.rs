//! A session's tunnels, and the step by which its signed-in owner gets into one.

use axum::extract::{Path, Query};
use maud::{Markup, html};
use serde::Deserialize;

use crate::model::session::Session;
use crate::ops::tunnels::{Tunnel, relay};
use crate::server::pages::Page;
use crate::server::pages::parts::{link, when};
use crate::server::pages::visitor::{Visitor, see};
use crate::server::{State, tunnels};
use crate::sys;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Wanted {
    next: String,
}

pub async fn enter_tunnel(
    app: State,
    visitor: Visitor,
    Path(id): Path<String>,
    Query(Wanted { next }): Query<Wanted>,
) -> Page {
    let issuing = async move { relay::issue_ticket(&app.store, &visitor.principal, &id).await };
    let (url, ticket) = sys::detached(issuing).await?;
    see(&link(&format!("{url}{}", tunnels::ENTRANCE), &[("ticket", &ticket), ("next", &next)]))
}

pub fn panel(visitor: &Visitor, session: &Session, tunnels: &[Tunnel]) -> Markup {
    html! {
        section #tunnels hidden[tunnels.is_empty()] {
            h2 { "Tunnels" }
            ul.files { @for tunnel in tunnels { li id={ "t" (tunnel.id) } {
                a href=(tunnel.url) target="_blank" rel="noopener" { "Port " (tunnel.port) }
                div.line.muted {
                    span.grow { "Expires " (when(tunnel.expires_at)) }
                    (visitor.action(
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
