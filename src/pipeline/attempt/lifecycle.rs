//! The user's scripts before and after an attempt.

use serde_json::json;

use super::Attempt;
use crate::model::limits;
use crate::pipeline::outcome::AttemptError;
use crate::pipeline::script;

impl Attempt<'_, '_> {
    /// `result` is `None` before the work, and then holds its setback if it had one.
    pub(super) async fn run_lifecycle_hook(
        &self,
        phase: &str,
        script: &Option<String>,
        result: Option<Option<&AttemptError>>,
    ) -> Result<(), AttemptError> {
        let Some(script) = script.as_deref().filter(|script| !script.is_empty()) else {
            return Ok(());
        };
        let stage = self.stage();
        let error = result.flatten().map(|setback| match setback {
            AttemptError::Retryable(reason) => reason.clone(),
            AttemptError::Fatal(ending) => {
                ending.error().map_or(ending.name(), |error| &error.message).to_owned()
            }
        });
        let variables = [
            ("HOOK_PHASE", phase.to_owned()),
            ("WORKSPACE_ROOT", self.root().to_string_lossy().into_owned()),
            ("RUN_ID", self.record.id.clone()),
            ("OBJECTIVE", self.record.objective.clone()),
            ("ROUTED_CONTEXT_JSON", json!(self.record.progress.context.values).to_string()),
            ("STAGE_NAME", stage.name.clone()),
            ("STAGE_EXECUTOR", self.player().map_or("command", |_| "agent").to_owned()),
            ("STAGE_ATTEMPT", (self.record.attempts_used + 1).to_string()),
            ("STAGE_MAX_RETRIES", stage.max_attempts.to_string()),
            ("STAGE_ITERATION", self.iteration().to_string()),
            (
                "STAGE_MAX_ITERATIONS",
                stage.iteration_cap.map_or(0, |cap| cap.max_iterations).to_string(),
            ),
            (
                "STAGE_SUCCESS",
                result.map(|setback| setback.is_none().to_string()).unwrap_or_default(),
            ),
            (
                "STAGE_EXIT_CODE",
                self.exit_code.get().map(|code| code.to_string()).unwrap_or_default(),
            ),
            ("STAGE_ERROR", error.unwrap_or_default()),
        ];
        // Linux would refuse to start the hook. The two values that can be so long are in the run's record.
        let fitting =
            variables.into_iter().filter(|(_, value)| value.len() <= limits::COMMAND_BYTES.max);
        let variables =
            fitting.map(|(name, value)| (format!("CYBERVISOR_{name}"), value)).collect();
        match script::run(
            script,
            variables,
            &self.plan.app.env,
            self.brakes().effective_stall_timeout(),
            &self.transcript,
        )
        .await?
        {
            0 => Ok(()),
            code => {
                Err(AttemptError::Retryable(format!("the `{phase}` hook exited with code {code}")))
            }
        }
    }
}
