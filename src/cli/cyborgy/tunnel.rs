//! `cyborgy tunnel`.

use std::time::Duration;

use clap::Subcommand;
use tokio::sync::mpsc;

use crate::backend::AppContext;
use crate::backend::tunnel::{DEFAULT_LIFETIME, TunnelHandle};
use crate::cli::ui::{OutputFormat, Ui};
use crate::error::Result;
use crate::model::duration;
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

pub async fn run(command: Command, site: &AppContext, ui: &Ui) -> Result<()> {
    match command {
        Command::Open { port, ttl, public, format } => {
            let (signalled, mut signals) = mpsc::unbounded_channel();
            signals::on_shutdown(move || _ = signalled.send(()))?;
            let session = site.env.var_string(env::SESSION).map(|session| (session, None));
            let mut opened =
                TunnelHandle::open(site, port, ttl.unwrap_or(DEFAULT_LIFETIME), public, session)
                    .await?;
            ui.show(format, &opened.tunnel, |tunnel| ui.line(&tunnel.url))?;
            ui.status(format!(
                "Port {port} is open to {} until {}. Ctrl-C closes it.",
                audience(&opened.tunnel),
                until(&opened.tunnel)
            ));
            tokio::select! {
                () = opened.wait_closed() => {}
                _ = signals.recv() => opened.close().await,
            }
            ui.status("The tunnel is closed.");
            Ok(())
        }
        Command::List(format) => {
            ui.show(format, &site.call(ListTunnels { session: None }).await?, |tunnels| {
                let rows = tunnels.iter().map(|tunnel| {
                    let state = if tunnel.is_connected { "connected" } else { "disconnected" };
                    [
                        tunnel.id.clone(),
                        tunnel.port.to_string(),
                        state.to_owned(),
                        audience(tunnel).to_owned(),
                        until(tunnel),
                        tunnel.url.clone(),
                    ]
                });
                ui.table(
                    ["ID", "PORT", "STATE", "OPEN TO", "UNTIL", "URL"],
                    rows,
                    "No tunnels. Open one with `cyborgy tunnel open PORT`.",
                )
            })
        }
        Command::Close { id } => {
            site.call(CloseTunnel { id, key: None }).await.map(|()| ui.status("Closed."))
        }
    }
}

fn audience(tunnel: &Tunnel) -> &'static str {
    if tunnel.is_public { "anyone with the address" } else { "you alone" }
}

fn until(tunnel: &Tunnel) -> String {
    tunnel.expires_at.strftime("%T UTC").to_string()
}
