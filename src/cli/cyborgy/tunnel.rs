//! Implements `cyborgy tunnel`, which makes a loopback port reachable through the server.

use std::time::Duration;

use clap::Subcommand;
use tokio::sync::mpsc;

use crate::cli::ui::{OutputFormat, Ui};
use crate::client::AppContext;
use crate::client::tunnel::{DEFAULT_LIFETIME, TunnelHandle};
use crate::error::Result;
use crate::model::duration;
use crate::model::ids::SessionId;
use crate::ops::tunnels::{CloseTunnel, ListTunnels, Tunnel};
use crate::sys::{env, signals};

#[derive(Debug, Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Print an address for a loopback port, and carry its traffic until it expires or you press Ctrl-C
    Open {
        /// The port on which your program serves HTTP
        port: u16,
        /// How long it lasts, up to 60m [default: 15m]
        #[arg(long, value_name = "TIME", value_parser = duration::parse)]
        ttl: Option<Duration>,
        /// Let anyone in who has the address, and not just you
        #[arg(long)]
        public: bool,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// List your open tunnels
    List(OutputFormat),
    /// Close one, and cut its connections
    Close {
        /// The tunnel's id
        id: String,
    },
}

/// Runs a subcommand of `cyborgy tunnel`.
pub async fn run(command: Command, app: &AppContext, ui: &Ui) -> Result<()> {
    match command {
        Command::Open { port, ttl, public, format } => {
            let lifetime = ttl.unwrap_or(DEFAULT_LIFETIME);
            open(port, lifetime, public, format, app, ui).await
        }
        Command::List(format) => {
            let tunnels = app.call(ListTunnels { session: None }).await?;
            ui.show(format, &tunnels, |tunnels| print_table(tunnels, ui))
        }
        Command::Close { id } => {
            app.call(CloseTunnel { id, key: None }).await?;
            ui.status("Closed.");
            Ok(())
        }
    }
}

/// Opens a tunnel, and carries its traffic until it closes or a shutdown signal arrives.
async fn open(
    port: u16,
    lifetime: Duration,
    is_public: bool,
    format: OutputFormat,
    app: &AppContext,
    ui: &Ui,
) -> Result<()> {
    let (shutdown_sender, mut shutdown_receiver) = mpsc::unbounded_channel();
    signals::on_shutdown(move || {
        let _ = shutdown_sender.send(());
    })?;
    // A tunnel that is opened from inside a session belongs to that session. This process does not
    // hold the session's lease (the claim on its running turn), so it has no lease key to send.
    let session_id = app.env.var_string(env::SESSION).map(SessionId::try_from).transpose()?;
    let session = session_id.map(|session_id| (session_id, None));
    let mut handle = TunnelHandle::open(app, port, lifetime, is_public, session).await?;
    ui.show(format, &handle.tunnel, |tunnel| ui.line(&tunnel.url))?;
    ui.status(format!(
        "Port {port} is open to {} until {}. Ctrl-C closes it.",
        describe_audience(&handle.tunnel),
        format_expiry(&handle.tunnel)
    ));
    tokio::select! {
        () = handle.wait_closed() => {}
        _ = shutdown_receiver.recv() => handle.close().await,
    }
    ui.status("The tunnel is closed.");
    Ok(())
}

fn print_table(tunnels: &[Tunnel], ui: &Ui) -> Result<()> {
    let rows = tunnels.iter().map(|tunnel| {
        let state = if tunnel.is_connected { "connected" } else { "disconnected" };
        [
            tunnel.id.to_string(),
            tunnel.port.to_string(),
            state.to_owned(),
            describe_audience(tunnel).to_owned(),
            format_expiry(tunnel),
            tunnel.url.clone(),
        ]
    });
    ui.table(
        ["ID", "PORT", "STATE", "OPEN TO", "UNTIL", "URL"],
        rows,
        "No tunnels. Open one with `cyborgy tunnel open PORT`.",
    )
}

/// Returns a phrase that says who may use the tunnel.
fn describe_audience(tunnel: &Tunnel) -> &'static str {
    if tunnel.is_public { "anyone with the address" } else { "you alone" }
}

fn format_expiry(tunnel: &Tunnel) -> String {
    tunnel.expires_at.strftime("%T UTC").to_string()
}
