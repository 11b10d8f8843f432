//! Defines the tools that open and close tunnels, through which the user reaches a port on the
//! agent's machine. A tunnel closes when this process ends.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::local_state::LocalServerState;
use super::session;
use super::tool::{Tool, ToolContext, ToolEffect};
use crate::client::AppContext;
use crate::client::tunnel::{DEFAULT_LIFETIME, TunnelHandle};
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

    async fn call(self, context: &ToolContext<'_>) -> Result<Value> {
        let (app, state) = require_local(context)?;
        let lifetime = match self.ttl_minutes {
            Some(minutes) => Duration::from_secs(60 * u64::from(minutes)),
            None => DEFAULT_LIFETIME,
        };
        let session_and_key = session::current_id_and_lease_key(context).await?;
        let is_public = false;
        let handle =
            TunnelHandle::open(app, self.port, lifetime, is_public, Some(session_and_key)).await?;
        let output = json!({
            "id": handle.tunnel.id,
            "url": handle.tunnel.url,
            "expires_at": handle.tunnel.expires_at,
        });

        let mut tunnels = state.tunnels.lock().await;
        tunnels.retain(|tunnel| !tunnel.is_closed());
        tunnels.push(handle);
        Ok(output)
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

    async fn call(self, context: &ToolContext<'_>) -> Result<Value> {
        let (_, state) = require_local(context)?;
        // The block releases the lock before the tunnel is closed.
        let handle = {
            let mut tunnels = state.tunnels.lock().await;
            tunnels.extract_if(.., |handle| handle.tunnel.id.as_str() == self.id).next()
        };
        let Some(handle) = handle else {
            return Err(Error::not_found("you have no such tunnel open")
                .hint("give the id from `open_tunnel`"));
        };
        handle.close().await;
        Ok(json!({"id": self.id, "closed": true}))
    }
}

/// Returns the access to this machine, and fails for an agent that connects over HTTP.
fn require_local<'a>(context: &ToolContext<'a>) -> Result<(&'a AppContext, &'a LocalServerState)> {
    context.local.ok_or_else(|| {
        Error::invalid("the server cannot reach ports on your machine")
            .hint("start the agent through `cyborgy`")
    })
}
