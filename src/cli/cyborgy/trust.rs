//! Implements `cyborgy trust`, with which the user agrees to what others have defined.

use clap::Args;

use crate::cli::ui::Ui;
use crate::client::AppContext;
use crate::error::{Error, Result};
use crate::model::text;
use crate::project::{FILE_NAME, Project, TrustItem};
use crate::sys::env;

#[derive(Debug, Args)]
pub struct TrustArgs {
    /// Agree without being asked
    #[arg(long, short)]
    yes: bool,
    /// Withdraw what you have agreed to here
    #[arg(long, conflicts_with = "yes")]
    revoke: bool,
}

/// Shows what the project file and the role would run or fetch, and records the user's agreement.
pub async fn run(args: TrustArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    app.refuse_agent("give or withdraw trust")?;
    let project = Project::find(app, app.env.cwd()?)?;
    let mut items = project.list_trust_items(&app.client()?).await?;
    if args.revoke {
        project.revoke_trust(&items)?;
        ui.status("Nothing is trusted here any more.");
        return Ok(());
    }

    if items.is_empty() {
        let reason =
            if project.has_file { "runs and fetches nothing" } else { "is not in this project" };
        ui.status(format!("There is nothing to trust: {FILE_NAME} {reason}."));
        return Ok(());
    }
    for item in &items {
        let state = if item.is_recorded() { "trusted" } else { "new or changed" };
        ui.line(format!("{} ({state})\n    {}", item.title, item.detail))?;
    }
    items.retain(|item| !item.is_recorded());
    if !items.is_empty() {
        let question = "A server runs as you, with your variables. A skill may have hooks, which run \
                        commands too. Trust these?";
        if !args.yes && !ui.confirm(question) {
            let hint =
                format!("answer `y` on a terminal, or add `--yes`; in CI, set {}=1", env::TRUST);
            return Err(Error::failed("nothing was trusted").hint(hint));
        }
        items.iter().try_for_each(TrustItem::record)?;
    }
    ui.status("All of that is trusted on this machine.");

    let errors = project.fetch_all_skills().await;
    for error in &errors {
        ui.error(error);
    }
    if !errors.is_empty() {
        return Err(Error::failed(format!(
            "{} cannot be used yet",
            text::plural(errors.len(), "skill")
        )));
    }
    Ok(())
}
