//! The fields with which a form sets the budget of a session or a run.

use maud::{Markup, html};

use crate::error::{Error, Result};
use crate::model::budget::{self, Budget};
use crate::model::event::TurnOutcome;
use crate::model::session::Session;
use crate::ops::sessions::GetSession;
use crate::server::pages::extractors::VerifiedForm;

pub fn fields() -> Markup {
    html! {
        label {
            "Stop at this cost in all, in US dollars"
            input name="max_cost" inputmode="decimal" autocomplete="off";
        }
        label {
            "Stop at this many tokens in all, such as 500k"
            input name="max_tokens" autocapitalize="none" autocomplete="off";
        }
    }
}

/// Returns whether the session has stopped at a cap, which has to be raised before it can go on.
pub fn is_spent(session: &Session) -> bool {
    !session.status.is_busy() && matches!(session.outcome, Some(TurnOutcome::OverBudget { .. }))
}

/// Fails if the session has spent its budget, and the form does not raise that far enough. The prompt
/// would then be recorded, and never reach the agent.
pub async fn ensure_room(session_id: &str, form: &VerifiedForm) -> Result<()> {
    let session = form.user.call(GetSession { id: session_id.to_owned() }).await?;
    if !is_spent(&session) {
        return Ok(());
    }
    let budget = parse(form)?.or(session.settings.budget);
    let cause = match budget.describe_reached_cap(session.spending()) {
        Some(amounts) => format!("the budget is spent: {amounts}"),
        None if budget == Budget::default() => "the budget is spent".to_owned(),
        None => return Ok(()),
    };
    Err(Error::conflict(format!("nothing was sent, as {cause}"))
        .hint("first raise the cap above what is spent"))
}

/// Reads the caps from a form. A blank field leaves its cap as it is.
pub fn parse(form: &VerifiedForm) -> Result<Budget> {
    let cost = form.non_empty("max_cost");
    let tokens = form.non_empty("max_tokens");
    Ok(Budget {
        max_cost_usd: cost.as_deref().map(budget::parse_max_cost).transpose()?,
        max_tokens: tokens.as_deref().map(budget::parse_max_tokens).transpose()?,
    })
}
