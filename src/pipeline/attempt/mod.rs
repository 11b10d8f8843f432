//! One attempt at a stage: its hooks, its work, and the verdict on that.

mod lifecycle;
mod turn;

use std::cell::Cell;
use std::path::Path;

use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

pub use self::turn::{Evidence, take_turn};
use super::brakes::Brakes;
use super::casting::Player;
use super::contract::{Artifact, Contract};
use super::definition::{Stage, Work};
use super::ending::{Ending, Setback};
use super::hook::Rules;
use super::journal::{Journal, Status, Transcript};
use super::plan::Plan;
use super::record::Record;
use super::template::Template;
use super::workbench::{self, ReadOnly, Snapshot, commits};
use super::{mock, prompt, script, speckit};
use crate::agent::{Engine, Options};
use crate::error::{Error, Result};
use crate::launch;
use crate::model::duration;
use crate::model::event::Event;

/// An attempt that passed, with the artifact if its stage has a contract.
pub type Passed<'a> = Option<Artifact<'a>>;

pub struct Attempt<'a, 'p> {
    pub plan: &'p Plan,
    pub at: usize,
    pub record: &'a Record,
    pub journal: &'a Journal<'a>,
    pub transcript: Transcript<'a>,
    /// Why the attempt before this one failed.
    pub feedback: Option<String>,
    /// When the visit runs out of time.
    pub deadline: Instant,
    pub interrupted: watch::Receiver<bool>,
    pub exit_code: Cell<Option<i32>>,
}

impl<'p> Attempt<'_, 'p> {
    pub async fn run(&self) -> Result<Passed<'p>, Setback> {
        let before = self.lifecycle_hook("before_stage", &self.plan.hooks.before_stage, None);
        let result = match self.braked(self.deadline, before).await {
            Ok(()) => self.work_within_bounds().await,
            Err(setback) => Err(setback),
        };
        let after = self.lifecycle_hook(
            "after_stage",
            &self.plan.hooks.after_stage,
            Some(result.as_ref().err()),
        );
        // It has time of its own, so that it can tidy up after a timeout too.
        match self.braked(Instant::now() + self.brakes().stage_time(), after).await {
            Err(halt @ Setback::Halt(_)) => Err(halt),
            after => result.and_then(|passed| after.map(|()| passed)),
        }
    }

    /// A brake drops `work`, and that ends every process which it started.
    async fn braked<T>(
        &self,
        deadline: Instant,
        work: impl Future<Output = Result<T, Setback>>,
    ) -> Result<T, Setback> {
        let mut interrupted = self.interrupted.clone();
        tokio::select! {
            biased;
            _ = interrupted.wait_for(|is_set| *is_set) => Err(Setback::Halt(Ending::Interrupted)),
            () = sleep_until(deadline) => {
                let limit = duration::describe(self.brakes().stage_time());
                Err(Error::failed(format!("`{}` timed out after {limit}", self.stage().name))
                    .hint("run `cybervisor resume`, with a longer `--stage-timeout` if it needs one")
                    .into())
            }
            result = work => result,
        }
    }

    /// However the work ends, the read-only paths are put back, and only once nothing of it runs.
    async fn work_within_bounds(&self) -> Result<Passed<'p>, Setback> {
        let bench = self.journal.bench;
        let env = &self.plan.site.env;
        let read_only = ReadOnly::new(env, &bench.root, self.stage()).await?;
        let staged = commits::staged(env, &read_only).await?;
        let snapshot = Snapshot::take(&read_only, bench, &self.record.id)?;
        let result = self.braked(self.deadline, self.work(&read_only)).await;

        let keep_in = workbench::rejected_folder(&self.transcript.path);
        let changed = snapshot
            .map(|snapshot| snapshot.put_back(bench, &keep_in))
            .transpose()?
            .unwrap_or_default();
        let mut faults = Vec::new();
        if !changed.is_empty() {
            let changes = format!("it changed read-only paths: {}", workbench::list(&changed));
            let is_kept = bench.root.join(&keep_in).exists();
            let kept = is_kept.then(|| format!(", and its versions kept in {}", keep_in.display()));
            let warning = format!("{changes}; they are put back{}", kept.unwrap_or_default());
            self.note(Status::Warning, warning, json!({}))?;
            faults.push(format!("{changes}, which were put back"));
        }
        commits::unstage_changes(env, &read_only, &staged).await?;
        if let Some(base) = &self.record.visit_base {
            let committed = base.changed_since(env, &read_only).await?;
            if !committed.is_empty() {
                faults.push(format!(
                    "a commit changes read-only paths: {}. The work tree has them as they should \
                     be, so amend or revert that commit",
                    workbench::list(&committed)
                ));
            }
        }
        match result {
            Err(halt @ Setback::Halt(_)) => Err(halt),
            _ if !faults.is_empty() => Err(Setback::Failed(faults.join("; "))),
            result => result,
        }
    }

    async fn work(&self, read_only: &ReadOnly) -> Result<Passed<'p>, Setback> {
        match (&self.stage().work, self.player()) {
            (Work::Command(command), _) => {
                let variables = command.variables(|name| self.value(name))?;
                let code = script::run(
                    &command.script,
                    variables,
                    &self.plan.site.env,
                    self.brakes().stall_time(),
                    &self.transcript,
                )
                .await?;
                self.exit_code.set(Some(code));
                if code == 0 {
                    Ok(None)
                } else {
                    Err(Setback::Failed(format!("its command exited with code {code}")))
                }
            }
            (Work::Prompt(template), Some(player)) if let Engine::Agent(_) = player.engine => {
                self.converse(template, player, read_only).await
            }
            (Work::Prompt(template), _) => self.pretend(template),
        }
    }

    /// Every turn is judged alike, the last one too.
    async fn converse(
        &self,
        template: &Template,
        player: &Player,
        read_only: &ReadOnly,
    ) -> Result<Passed<'p>, Setback> {
        let (task, mut prompt) = self.prompts(template)?;
        let rules = Rules {
            run_id: self.record.id.clone(),
            read_only: read_only.clone(),
            disabled_skills: self.plan.pipeline.disabled_skills.clone(),
        };
        let options = Options {
            hook: Some(rules.install(self.journal.bench, &self.plan.site.env)?),
            ..player.options.clone()
        };
        let mut conversation =
            launch::converse(&self.plan.site, player.engine, player.persona.clone(), &options)
                .await?;

        let (mut evidence, mut repairs) = (Evidence::default(), 0);
        loop {
            self.transcript.prompt(&prompt)?;
            evidence.reply.clear();
            take_turn(
                &mut conversation,
                player.engine,
                prompt,
                self.brakes().stall_time(),
                |event| {
                    evidence.note(event);
                    self.transcript.event(event)
                },
            )
            .await?;
            match self.judge(&task, &evidence).await {
                Err(Setback::Failed(reason)) if repairs < self.brakes().repairs() => {
                    self.note(
                        Status::SessionResumed,
                        format!("not accepted yet: {reason}"),
                        json!({}),
                    )?;
                    (prompt, repairs) = (prompt::repair(&reason), repairs + 1);
                }
                verdict => {
                    conversation.close().await;
                    return verdict;
                }
            }
        }
    }

    async fn judge(&self, task: &str, evidence: &Evidence) -> Result<Passed<'p>, Setback> {
        let missing = self.journal.bench.missing(&self.stage().keep_artifacts);
        if !missing.is_empty() {
            return Err(Setback::Failed(format!(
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
            .judge(&self.plan.site, task, evidence, self.brakes().stall_time(), &self.transcript)
            .await?;
        if !verdict.approves {
            return Err(Setback::Failed(format!("the verifier says: {}", verdict.reason)));
        }
        self.note(
            Status::Approved,
            format!("the verifier approves: {}", verdict.reason),
            json!({}),
        )?;
        Ok(None)
    }

    /// The mock writes its artifact and nothing else, so there is nothing more to judge.
    fn pretend(&self, template: &Template) -> Result<Passed<'p>, Setback> {
        let (bench, stage) = (self.journal.bench, self.stage());
        self.transcript.prompt(&self.prompts(template)?.1)?;
        let Some(contract) = &stage.contract else { return Ok(None) };
        let given = bench.read(workbench::MOCK_PAYLOAD)?;
        if given.is_some() {
            self.transcript.event(&Event::Notice {
                text: format!("the mock answers with {}", workbench::MOCK_PAYLOAD),
            })?;
        }
        let own = || mock::artifact(&self.plan.pipeline, self.at, contract, &self.record.progress);
        bench.write(workbench::artifact_path(&stage.name), given.unwrap_or_else(own).as_bytes())?;
        self.read_artifact(contract).map(Some)
    }

    fn read_artifact(&self, contract: &'p Contract) -> Result<Artifact<'p>, Setback> {
        let path = workbench::artifact_path(&self.stage().name);
        let source =
            self.journal.bench.read(&path).map_err(|error| Setback::Failed(error.message))?;
        let full_path = self.root().join(&path);
        let full_path = full_path.display();
        let source =
            source.ok_or_else(|| Setback::Failed(format!("`{full_path}` has not been written")))?;
        let artifact = contract.check(source).map_err(|fault| {
            Setback::Failed(format!("`{full_path}` does not meet the contract: {fault}"))
        })?;
        let status = &artifact.route.status;
        let details = json!({
            "artifact_path": path,
            "artifact_status": status,
            "artifact_payload": artifact.fields,
        });
        self.note(Status::ArtifactValidated, format!("its status is {status}"), details)?;
        Ok(artifact)
    }

    /// The task, and the whole first prompt around it.
    fn prompts(&self, template: &Template) -> Result<(String, String)> {
        let (pipeline, handoff) =
            (&self.plan.pipeline, self.record.progress.context.handoff.as_ref());
        let task = prompt::task(pipeline, template.render(|name| self.value(name)), handoff)
            .map_err(|error| error.within(format!("stage `{}`", self.stage().name)))?;
        let is_installed = |skill: &&String| {
            crate::agent::ALL
                .iter()
                .any(|agent| self.root().join(agent.native.project_skills).join(skill).is_dir())
        };
        let disabled_skills: Vec<_> =
            pipeline.disabled_skills.iter().filter(is_installed).map(String::as_str).collect();
        let whole = prompt::whole(
            &task,
            self.root(),
            self.stage(),
            &disabled_skills,
            self.feedback.as_deref(),
            &self.plan.guidance[self.at],
        );
        Ok((task, whole))
    }

    fn value(&self, placeholder: &str) -> String {
        match (placeholder, speckit::command_in(placeholder)) {
            ("objective", _) => self.record.objective.clone(),
            ("stage_name", _) => self.stage().name.clone(),
            (_, Some(command)) => {
                speckit::reference(command, self.player().map(|player| player.engine), self.root())
            }
            _ => self.record.progress.context.values.get(placeholder).cloned().unwrap_or_default(),
        }
    }

    /// Writes to the journal, with all that says which attempt this is.
    pub fn note(&self, status: Status, message: String, mut details: Value) -> Result<()> {
        let agent = self.player().map(|player| player.engine.name());
        (details["agent_tool"], details["harness"]) = (json!(agent), json!(agent));
        (details["attempt"], details["iteration"]) =
            (json!(self.record.spent + 1), json!(self.iteration()));
        (details["exit_status"], details["log_path"]) =
            (json!(self.exit_code.get()), json!(self.transcript.path));
        self.journal.write(Some(&self.stage().name), status, message, details)
    }

    fn stage(&self) -> &'p Stage {
        &self.plan.pipeline.stages[self.at]
    }

    fn iteration(&self) -> u32 {
        self.record.progress.iteration(&self.stage().name)
    }

    fn player(&self) -> Option<&'p Player> {
        self.plan.player(self.at, self.iteration())
    }

    fn brakes(&self) -> Brakes {
        self.plan.brakes(self.stage())
    }

    fn root(&self) -> &Path {
        &self.journal.bench.root
    }
}
