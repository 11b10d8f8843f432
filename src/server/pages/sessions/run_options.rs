//! The fields that the forms for starting and for resuming a pipeline run have in common.

use maud::{Markup, html};

use super::budget;
use super::new::{parse_sandbox, sandbox_fields};
use crate::agent::Engine;
use crate::error::{Error, Result};
use crate::model::duration;
use crate::model::folder_task::RunOptions;
use crate::server::pages::components::{checkbox, text_field};
use crate::server::pages::extractors::VerifiedForm;

pub fn checks_field(placeholder: &str) -> Markup {
    html! {
        label {
            "Commands that have to pass, one on each line"
            textarea name="checks" rows="2" placeholder=(placeholder) autocapitalize="none"
                spellcheck="false" {}
        }
    }
}

/// Renders the fields for the options that most runs do without.
pub fn rare_fields() -> Markup {
    html! {
        (text_field("fallbacks", "At a usage limit, hand over to these agents", "codex, gemini"))
        (text_field("end_after", "Stop after this stage", ""))
        (text_field("max_visits", "How often a stage may be visited", "10"))
        (text_field("stage_timeout", "How long a visit may take", "2h"))
        (text_field("stall_timeout", "How long an agent may be silent", "20m"))
        (sandbox_fields())
        (checkbox("wait_for_reset", "At a usage limit, wait until it resets"))
        (checkbox("no_check", "Run no checks, and take the agent's word"))
    }
}

/// Reads the options from a form. A blank field changes nothing.
pub fn parse(form: &VerifiedForm) -> Result<RunOptions> {
    let timeout = |name| form.non_empty(name).map(|text| duration::parse(&text)).transpose();
    let mut fallbacks = Vec::new();
    for name in form.text("fallbacks").split([',', ' ']).filter(|name| !name.is_empty()) {
        fallbacks.push(name.parse::<Engine>()?.name().to_owned());
    }
    let options = RunOptions {
        agent: form.non_empty("agent"),
        model: form.non_empty("model"),
        role: form.parsed("role")?,
        fallbacks,
        checks: form.lines("checks"),
        skips_checks: form.is_ticked("no_check"),
        end_after: form.non_empty("end_after"),
        max_visits: form.number("max_visits")?,
        stage_timeout: timeout("stage_timeout")?,
        stall_timeout: timeout("stall_timeout")?,
        waits_for_reset: form.is_ticked("wait_for_reset"),
        budget: budget::parse(form)?,
        sandbox: parse_sandbox(form),
    };
    options.sandbox.validate()?;
    if options.skips_checks && !options.checks.is_empty() {
        let error = Error::invalid("the form both names checks and asks for none");
        return Err(error.hint("remove the commands, or untick the box"));
    }
    if options.sandbox.is_disabled && !options.sandbox.write.is_empty() {
        let error = Error::invalid("the form both widens the sandbox and does without it");
        return Err(error.hint("remove the paths, or untick the box"));
    }
    Ok(options)
}
