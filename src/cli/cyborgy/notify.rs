//! Implements `cyborgy notify`, which sets up and tries the user's notifications.

use clap::{ArgGroup, Args, Subcommand};

use crate::cli::stdin;
use crate::cli::ui::{OutputFormat, Ui};
use crate::client::AppContext;
use crate::error::Result;
use crate::model::limits;
use crate::ops::notify::{
    GetNotifyTarget, NotifyTarget, SetNotifyTarget, TestNotifyTarget, WebhookFormat,
};

#[derive(Debug, Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Choose where you are told that a session or a run needs you, has finished or has failed
    Set(SetArgs),
    /// Send yourself a notification now
    Test,
    /// Show where notifications go, and why the last one failed
    Show(OutputFormat),
    /// Stop notifications
    Off,
}

#[derive(Debug, Args)]
#[command(group(ArgGroup::new("target").required(true)))]
pub struct SetArgs {
    /// Publish to this ntfy topic; `-` reads the address from stdin, which keeps it secret
    #[arg(long, value_name = "URL", group = "target")]
    ntfy: Option<String>,
    /// Post to this incoming webhook of Slack; `-` reads it from stdin
    #[arg(long, value_name = "URL", group = "target")]
    slack: Option<String>,
    /// Post plain JSON to this address; `-` reads it from stdin
    #[arg(long, value_name = "URL", group = "target")]
    webhook: Option<String>,
    /// Run this command, with the notification in CYBORGY_NOTIFY_* variables
    #[arg(last = true, group = "target")]
    command: Vec<String>,
}

/// Runs a subcommand of `cyborgy notify`.
pub async fn run(command: Command, app: &AppContext, ui: &Ui) -> Result<()> {
    match command {
        Command::Set(args) => {
            let target = args.into_target(ui)?;
            let description = target.describe();
            app.call(SetNotifyTarget { target: Some(target) }).await?;
            ui.status(format!("Notifications go to {description}. Try it: `cyborgy notify test`"));
        }
        Command::Test => {
            let description = app.call(TestNotifyTarget).await?;
            ui.status(format!("Sent a notification to {description}."));
        }
        Command::Show(format) => {
            let status = app.call(GetNotifyTarget).await?;
            ui.show(format, &status, |status| {
                let Some(status) = status else { return ui.line("Notifications are off.") };
                ui.line(format!("Notifications go to {}.", status.description))?;
                status
                    .last_error
                    .iter()
                    .try_for_each(|cause| ui.line(format!("The last one failed: {cause}")))
            })?;
        }
        Command::Off => {
            app.call(SetNotifyTarget { target: None }).await?;
            ui.status("Notifications are off.");
        }
    }
    Ok(())
}

impl SetArgs {
    fn into_target(self, ui: &Ui) -> Result<NotifyTarget> {
        let (format, mut address) = match (self.ntfy, self.slack, self.webhook) {
            (Some(address), ..) => (WebhookFormat::Ntfy, address),
            (_, Some(address), _) => (WebhookFormat::Slack, address),
            (.., Some(address)) => (WebhookFormat::Json, address),
            (None, None, None) => return Ok(NotifyTarget::Command(self.command)),
        };
        if address == "-" {
            address = stdin::read_text(ui, limits::CREDENTIAL_BYTES)?;
        }
        NotifyTarget::parse_webhook(format, &address)
    }
}
