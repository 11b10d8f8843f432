//! The tools that show the user a port of the agent's machine. A tunnel ends with this process.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::session::{self, LocalServerState};
use super::tool::{Tool, ToolContext, ToolEffect};
use crate::backend::AppContext;
use crate::backend::tunnel::{DEFAULT_LIFETIME, TunnelHandle};
use crate::error::{Error, Result};
use crate::model::tool_names;

#[derive(Deserialize, JsonSchema)]
pub struct OpenTunnel {
    /// A port on which a program of this machine serves HTTP.
    port: u16,
    /// 15 unless given, and at most 60.
    ttl_minutes: Option<u32>,
}

impl Tool for OpenTunnel {
    const NAME: &'static str = tool_names::OPEN_TUNNEL;
    const DESCRIPTION: &'static str = "Let the user, and nobody else, open a local dev server in \
                                       their browser for a while. Tell them the URL.";
    const EFFECT: ToolEffect = ToolEffect::OpenWorld;

    async fn call(self, desk: &ToolContext<'_>) -> Result<Value> {
        let (site, launch) = here(desk)?;
        let lifetime = self
            .ttl_minutes
            .map_or(DEFAULT_LIFETIME, |minutes| Duration::from_secs(60 * u64::from(minutes)));
        let opened = TunnelHandle::open(
            site,
            self.port,
            lifetime,
            false,
            Some(session::current_id_and_lease_key(desk).await?),
        )
        .await?;
        let answer = json!({
            "id": opened.tunnel.id,
            "url": opened.tunnel.url,
            "expires_at": opened.tunnel.expires_at,
        });
        let mut tunnels = launch.tunnels.lock().await;
        tunnels.retain(|earlier| !earlier.is_closed());
        tunnels.push(opened);
        Ok(answer)
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct CloseTunnel {
    id: String,
}

impl Tool for CloseTunnel {
    const NAME: &'static str = tool_names::CLOSE_TUNNEL;
    const DESCRIPTION: &'static str = "Close a tunnel that you have opened.";
    const EFFECT: ToolEffect = ToolEffect::Destructive;

    async fn call(self, desk: &ToolContext<'_>) -> Result<Value> {
        let opened = here(desk)?
            .1
            .tunnels
            .lock()
            .await
            .extract_if(.., |opened| opened.tunnel.id == self.id)
            .next();
        opened
            .ok_or_else(|| {
                Error::not_found("you have no such tunnel open")
                    .hint("give the id from `open_tunnel`")
            })?
            .close()
            .await;
        Ok(json!({"id": self.id, "closed": true}))
    }
}

fn here<'a>(desk: &ToolContext<'a>) -> Result<(&'a AppContext, &'a LocalServerState)> {
    desk.local.ok_or_else(|| {
        Error::invalid("the server cannot reach ports on your machine")
            .hint("start the agent through `cyborgy`")
    })
}
