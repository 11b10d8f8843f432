//! Runs the user's `before_stage` and `after_stage` scripts around an attempt.

use serde_json::json;

use super::{Attempt, AttemptOutput};
use crate::model::limits;
use crate::pipeline::graph::outcome::AttemptError;

impl Attempt<'_, '_> {
    /// Runs `script` as the hook for `phase`, unless it is unset or empty.
    ///
    /// `stage_result` is the result of the stage's work, or `None` if the work has not run yet.
    pub(super) async fn run_lifecycle_hook(
        &self,
        phase: &str,
        script: &Option<String>,
        stage_result: Option<&Result<AttemptOutput<'_>, AttemptError>>,
    ) -> Result<(), AttemptError> {
        let Some(script) = script.as_deref().filter(|script| !script.is_empty()) else {
            return Ok(());
        };
        let env_vars = self.hook_env_vars(phase, stage_result);
        let result = self.script_runner(&self.plan.app).run(script, env_vars).await?;
        match result.describe_failure(&format!("the `{phase}` hook")) {
            Some(reason) => Err(AttemptError::Retryable(reason)),
            None => Ok(()),
        }
    }

    /// Returns the `CYBERVISOR_*` variables that describe this attempt to a hook.
    fn hook_env_vars(
        &self,
        phase: &str,
        stage_result: Option<&Result<AttemptOutput<'_>, AttemptError>>,
    ) -> Vec<(String, String)> {
        let stage = self.stage();
        let executor = if self.agent.is_some() { "agent" } else { "command" };
        let max_iterations = stage.iteration_cap.map_or(0, |cap| cap.max_iterations);
        let success = stage_result.map(|result| result.is_ok().to_string());
        let exit_code = self.exit_code.get().map(|code| code.to_string());
        let error = stage_result.and_then(|result| result.as_ref().err()).map(describe_error);
        let variables = [
            ("HOOK_PHASE", phase.to_owned()),
            ("WORKSPACE_ROOT", self.root().to_string_lossy().into_owned()),
            ("RUN_ID", self.record.id.clone()),
            ("OBJECTIVE", self.record.objective.clone()),
            ("ROUTED_CONTEXT_JSON", json!(self.record.progress.context.values).to_string()),
            ("STAGE_NAME", stage.name.clone()),
            ("STAGE_EXECUTOR", executor.to_owned()),
            ("STAGE_ATTEMPT", (self.record.failed_attempts + 1).to_string()),
            ("STAGE_MAX_RETRIES", stage.max_attempts.to_string()),
            ("STAGE_ITERATION", self.iteration().to_string()),
            ("STAGE_MAX_ITERATIONS", max_iterations.to_string()),
            ("STAGE_SUCCESS", success.unwrap_or_default()),
            ("STAGE_EXIT_CODE", exit_code.unwrap_or_default()),
            ("STAGE_ERROR", error.unwrap_or_default()),
        ];
        // Linux refuses to start a process with an oversized variable, so such a variable is left
        // out. The objective and the routed context (the earlier stages' results) can be
        // oversized, but the hook can read both from the run's record.
        variables
            .into_iter()
            .filter(|(_, value)| value.len() <= limits::COMMAND_BYTES.max)
            .map(|(name, value)| (format!("CYBERVISOR_{name}"), value))
            .collect()
    }
}

/// Returns the error's message, or the name of the run's outcome if there is no message.
fn describe_error(error: &AttemptError) -> String {
    match error {
        AttemptError::Retryable(reason) => reason.clone(),
        AttemptError::UsageLimit(limit) => limit.message.clone(),
        AttemptError::Fatal(outcome) => match outcome.error() {
            Some(error) => error.message.clone(),
            None => outcome.name().to_owned(),
        },
    }
}
