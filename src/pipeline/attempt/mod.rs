//! One attempt at a stage: its hooks, its work, and the verdict on that.

mod lifecycle;
mod turn;

use std::cell::Cell;
use std::path::Path;

use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

pub use self::turn::{TurnSummary, run_turn};
use super::agent_selection::StageAgent;
use super::contract::{Artifact, Contract};
use super::definition::{Stage, StageAction};
use super::journal::{AttemptLog, Journal, JournalStatus};
use super::outcome::{AttemptError, RunOutcome};
use super::plan::RunPlan;
use super::record::RunRecord;
use super::run_dir::{self, ReadOnlyRules, ReadOnlySnapshot, commits};
use super::run_limits::Limits;
use super::template::Template;
use super::tool_hook::ToolHookRules;
use super::{mock, prompt, script, speckit};
use crate::agent::{DriverOptions, Engine};
use crate::error::{Error, Result};
use crate::launch;
use crate::model::duration;
use crate::model::event::Event;

/// An attempt that passed, with the artifact if its stage has a contract.
pub type AttemptOutput<'a> = Option<Artifact<'a>>;

pub struct Attempt<'a, 'p> {
    pub plan: &'p RunPlan,
    pub stage_index: usize,
    pub record: &'a RunRecord,
    pub journal: &'a Journal<'a>,
    pub transcript: AttemptLog<'a>,
    /// Why the attempt before this one failed.
    pub feedback: Option<String>,
    /// When the visit runs out of time.
    pub deadline: Instant,
    pub interrupted: watch::Receiver<bool>,
    pub exit_code: Cell<Option<i32>>,
}

impl<'p> Attempt<'_, 'p> {
    pub async fn run(&self) -> Result<AttemptOutput<'p>, AttemptError> {
        let before = self.run_lifecycle_hook("before_stage", &self.plan.hooks.before_stage, None);
        let result = match self.braked(self.deadline, before).await {
            Ok(()) => self.work_within_bounds().await,
            Err(setback) => Err(setback),
        };
        let after = self.run_lifecycle_hook(
            "after_stage",
            &self.plan.hooks.after_stage,
            Some(result.as_ref().err()),
        );
        // It has time of its own, so that it can tidy up after a timeout too.
        match self.braked(Instant::now() + self.brakes().effective_stage_timeout(), after).await {
            Err(halt @ AttemptError::Fatal(_)) => Err(halt),
            after => result.and_then(|passed| after.map(|()| passed)),
        }
    }

    /// A brake drops `work`, and that ends every process which it started.
    async fn braked<T>(
        &self,
        deadline: Instant,
        work: impl Future<Output = Result<T, AttemptError>>,
    ) -> Result<T, AttemptError> {
        let mut interrupted = self.interrupted.clone();
        tokio::select! {
            biased;
            _ = interrupted.wait_for(|is_set| *is_set) => Err(AttemptError::Fatal(RunOutcome::Interrupted)),
            () = sleep_until(deadline) => {
                let limit = duration::describe(self.brakes().effective_stage_timeout());
                Err(Error::failed(format!("`{}` timed out after {limit}", self.stage().name))
                    .hint("run `cybervisor resume`, with a longer `--stage-timeout` if it needs one")
                    .into())
            }
            result = work => result,
        }
    }

    /// However the work ends, the read-only paths are put back, and only once nothing of it runs.
    async fn work_within_bounds(&self) -> Result<AttemptOutput<'p>, AttemptError> {
        let bench = self.journal.run_dir;
        let env = &self.plan.app.env;
        let read_only = ReadOnlyRules::new(env, &bench.root, self.stage()).await?;
        let staged = commits::staged_read_only_paths(env, &read_only).await?;
        let snapshot = ReadOnlySnapshot::take(&read_only, bench, &self.record.id)?;
        let result = self.braked(self.deadline, self.work(&read_only)).await;

        let keep_in = run_dir::rejected_changes_dir(&self.transcript.path);
        let changed = snapshot
            .map(|snapshot| snapshot.restore(bench, &keep_in))
            .transpose()?
            .unwrap_or_default();
        let mut faults = Vec::new();
        if !changed.is_empty() {
            let changes =
                format!("it changed read-only paths: {}", run_dir::format_paths(&changed));
            let is_kept = bench.root.join(&keep_in).exists();
            let kept = is_kept.then(|| format!(", and its versions kept in {}", keep_in.display()));
            let warning = format!("{changes}; they are put back{}", kept.unwrap_or_default());
            self.log(JournalStatus::Warning, warning, json!({}))?;
            faults.push(format!("{changes}, which were put back"));
        }
        commits::unstage_changes(env, &read_only, &staged).await?;
        if let Some(base) = &self.record.git_baseline {
            let committed = base.changed_since(env, &read_only).await?;
            if !committed.is_empty() {
                faults.push(format!(
                    "a commit changes read-only paths: {}. The work tree has them as they should \
                     be, so amend or revert that commit",
                    run_dir::format_paths(&committed)
                ));
            }
        }
        match result {
            Err(halt @ AttemptError::Fatal(_)) => Err(halt),
            _ if !faults.is_empty() => Err(AttemptError::Retryable(faults.join("; "))),
            result => result,
        }
    }

    async fn work(&self, read_only: &ReadOnlyRules) -> Result<AttemptOutput<'p>, AttemptError> {
        match (&self.stage().action, self.player()) {
            (StageAction::Command(command), _) => {
                let variables = command.env_vars(|name| self.value(name))?;
                let code = script::run(
                    &command.script,
                    variables,
                    &self.plan.app.env,
                    self.brakes().effective_stall_timeout(),
                    &self.transcript,
                )
                .await?;
                self.exit_code.set(Some(code));
                if code == 0 {
                    Ok(None)
                } else {
                    Err(AttemptError::Retryable(format!("its command exited with code {code}")))
                }
            }
            (StageAction::Prompt(template), Some(player))
                if let Engine::Agent(_) = player.engine =>
            {
                self.converse(template, player, read_only).await
            }
            (StageAction::Prompt(template), _) => self.pretend(template),
        }
    }

    /// Every turn is judged alike, the last one too.
    async fn converse(
        &self,
        template: &Template,
        player: &StageAgent,
        read_only: &ReadOnlyRules,
    ) -> Result<AttemptOutput<'p>, AttemptError> {
        let (task, mut prompt) = self.prompts(template)?;
        let rules = ToolHookRules {
            run_id: self.record.id.clone(),
            read_only: read_only.clone(),
            disabled_skills: self.plan.pipeline.disabled_skills.clone(),
        };
        let options = DriverOptions {
            hook: Some(rules.install(self.journal.run_dir, &self.plan.app.env)?),
            ..player.options.clone()
        };
        let mut conversation = launch::start_conversation(
            &self.plan.app,
            player.engine,
            player.persona.clone(),
            &options,
        )
        .await?;

        let (mut evidence, mut repairs) = (TurnSummary::default(), 0);
        loop {
            self.transcript.log_prompt(&prompt)?;
            evidence.reply.clear();
            run_turn(
                &mut conversation,
                player.engine,
                prompt,
                self.brakes().effective_stall_timeout(),
                |event| {
                    evidence.record_event(event);
                    self.transcript.log_and_report_event(event)
                },
            )
            .await?;
            match self.judge(&task, &evidence).await {
                Err(AttemptError::Retryable(reason))
                    if repairs < self.brakes().effective_max_repairs() =>
                {
                    self.log(
                        JournalStatus::RepairRequested,
                        format!("not accepted yet: {reason}"),
                        json!({}),
                    )?;
                    (prompt, repairs) = (prompt::render_repair(&reason), repairs + 1);
                }
                verdict => {
                    conversation.close().await;
                    return verdict;
                }
            }
        }
    }

    async fn judge(
        &self,
        task: &str,
        evidence: &TurnSummary,
    ) -> Result<AttemptOutput<'p>, AttemptError> {
        let missing = self.journal.run_dir.unmatched_patterns(&self.stage().keep_artifacts);
        if !missing.is_empty() {
            return Err(AttemptError::Retryable(format!(
                "these files have to exist, and do not: {}",
                missing.join(", ")
            )));
        }
        if let Some(contract) = &self.stage().contract {
            return self.read_artifact(contract).map(Some);
        }
        let verifier =
            self.plan.verifier.as_ref().ok_or_else(|| Error::failed("there is no verifier"))?;
        let verdict = verifier
            .verify(
                &self.plan.app,
                task,
                evidence,
                self.brakes().effective_stall_timeout(),
                &self.transcript,
            )
            .await?;
        if !verdict.is_approved {
            return Err(AttemptError::Retryable(format!("the verifier says: {}", verdict.reason)));
        }
        self.log(
            JournalStatus::Approved,
            format!("the verifier approves: {}", verdict.reason),
            json!({}),
        )?;
        Ok(None)
    }

    /// The mock writes its artifact and nothing else, so there is nothing more to judge.
    fn pretend(&self, template: &Template) -> Result<AttemptOutput<'p>, AttemptError> {
        let (bench, stage) = (self.journal.run_dir, self.stage());
        self.transcript.log_prompt(&self.prompts(template)?.1)?;
        let Some(contract) = &stage.contract else { return Ok(None) };
        let given = bench.read(run_dir::MOCK_PAYLOAD)?;
        if given.is_some() {
            self.transcript.log_and_report_event(&Event::Notice {
                text: format!("the mock answers with {}", run_dir::MOCK_PAYLOAD),
            })?;
        }
        let own = || {
            mock::generate_artifact(
                &self.plan.pipeline,
                self.stage_index,
                contract,
                &self.record.progress,
            )
        };
        bench.write(run_dir::artifact_path(&stage.name), given.unwrap_or_else(own).as_bytes())?;
        self.read_artifact(contract).map(Some)
    }

    fn read_artifact(&self, contract: &'p Contract) -> Result<Artifact<'p>, AttemptError> {
        let path = run_dir::artifact_path(&self.stage().name);
        let source = self
            .journal
            .run_dir
            .read(&path)
            .map_err(|error| AttemptError::Retryable(error.message))?;
        let full_path = self.root().join(&path);
        let full_path = full_path.display();
        let source = source.ok_or_else(|| {
            AttemptError::Retryable(format!("`{full_path}` has not been written"))
        })?;
        let artifact = contract.validate_artifact(source).map_err(|fault| {
            AttemptError::Retryable(format!("`{full_path}` does not meet the contract: {fault}"))
        })?;
        let status = &artifact.route.status;
        let details = json!({
            "artifact_path": path,
            "artifact_status": status,
            "artifact_payload": artifact.fields,
        });
        self.log(JournalStatus::ArtifactValidated, format!("its status is {status}"), details)?;
        Ok(artifact)
    }

    /// The task, and the whole first prompt around it.
    fn prompts(&self, template: &Template) -> Result<(String, String)> {
        let (pipeline, handoff) =
            (&self.plan.pipeline, self.record.progress.context.handoff.as_ref());
        let task = prompt::render_task(pipeline, template.render(|name| self.value(name)), handoff)
            .map_err(|error| error.with_context(format!("stage `{}`", self.stage().name)))?;
        let is_installed = |skill: &&String| {
            crate::agent::ALL_AGENTS.iter().any(|agent| {
                self.root().join(agent.native_config.project_skills_dir).join(skill).is_dir()
            })
        };
        let disabled_skills: Vec<_> =
            pipeline.disabled_skills.iter().filter(is_installed).map(String::as_str).collect();
        let whole = prompt::render_full(
            &task,
            self.root(),
            self.stage(),
            &disabled_skills,
            self.feedback.as_deref(),
            &self.plan.guidance[self.stage_index],
        );
        Ok((task, whole))
    }

    fn value(&self, placeholder: &str) -> String {
        match (placeholder, speckit::parse_placeholder(placeholder)) {
            ("objective", _) => self.record.objective.clone(),
            ("stage_name", _) => self.stage().name.clone(),
            (_, Some(command)) => speckit::render_reference(
                command,
                self.player().map(|player| player.engine),
                self.root(),
            ),
            _ => self.record.progress.context.values.get(placeholder).cloned().unwrap_or_default(),
        }
    }

    /// Writes to the journal, with all that says which attempt this is.
    pub fn log(&self, status: JournalStatus, message: String, mut details: Value) -> Result<()> {
        let agent = self.player().map(|player| player.engine.name());
        (details["agent_tool"], details["harness"]) = (json!(agent), json!(agent));
        (details["attempt"], details["iteration"]) =
            (json!(self.record.attempts_used + 1), json!(self.iteration()));
        (details["exit_status"], details["log_path"]) =
            (json!(self.exit_code.get()), json!(self.transcript.path));
        self.journal.log_with_details(Some(&self.stage().name), status, message, details)
    }

    fn stage(&self) -> &'p Stage {
        &self.plan.pipeline.stages[self.stage_index]
    }

    fn iteration(&self) -> u32 {
        self.record.progress.iteration_number(&self.stage().name)
    }

    fn player(&self) -> Option<&'p StageAgent> {
        self.plan.stage_agent(self.stage_index, self.iteration())
    }

    fn brakes(&self) -> Limits {
        self.plan.limits_for(self.stage())
    }

    fn root(&self) -> &Path {
        &self.journal.run_dir.root
    }
}
