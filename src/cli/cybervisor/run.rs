//! `cybervisor run` and `cybervisor resume`.

use std::io::{self, IsTerminal};
use std::time::Duration;

use clap::Args;
use tokio::sync::watch;

use super::reporter::TerminalReporter;
use super::validate;
use crate::agent::Engine;
use crate::backend::AppContext;
use crate::cli::ui::OutputFormat;
use crate::cli::{Exit, Ui, engine_parser, stdin};
use crate::error::{Error, Result};
use crate::model::{duration, limits};
use crate::pipeline::{
    self, Limits, RecordingReporter, RunDir, RunPlan, RunRecord, StartMode, StopPoint,
    sealed_record,
};
use crate::sys::signals;

#[derive(Debug, Default, PartialEq, Args)]
pub struct RunArgs {
    /// The task, which prompts know as {objective}; without it, stdin
    pub prompt: Option<String>,
    /// The pipeline file, in place of ./cybervisor.yaml
    #[arg(long, value_name = "FILE")]
    config: Option<String>,
    /// Start at this stage, with what the last run's artifacts say
    #[arg(long, value_name = "STAGE", visible_alias = "start-from")]
    start_stage: Option<String>,
    /// The Python cybervisor needs this for what `--start-stage` always does here.
    #[arg(long, hide = true, requires = "start_stage")]
    resume: bool,
    #[command(flatten)]
    options: RunOptions,
}

/// What `resume` can change too.
#[derive(Debug, Default, PartialEq, Args)]
pub struct RunOptions {
    /// Stop before this stage
    #[arg(long, value_name = "STAGE", group = "end")]
    end_before: Option<String>,
    /// Stop after this stage
    #[arg(long, value_name = "STAGE", visible_alias = "end-stage", group = "end")]
    end_after: Option<String>,
    /// The agent for stages that name none; `mock` takes every stage
    #[arg(long, value_parser = engine_parser())]
    agent: Option<Engine>,
    /// How often one stage may be visited; 0 for no limit [default: 10]
    #[arg(long, value_name = "N")]
    max_visits: Option<u32>,
    /// How long a visit may take, with all its attempts; 0 for no limit [default: 2h]
    #[arg(long, value_name = "TIME", value_parser = duration::parse)]
    stage_timeout: Option<Duration>,
    /// How long an agent or a command may be silent; 0 for no limit [default: 20m]
    #[arg(long, value_name = "TIME", value_parser = duration::parse)]
    stall_timeout: Option<Duration>,
    /// Leave out what agents and commands print; the logs still have it
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    format: OutputFormat,
}

impl RunOptions {
    fn apply(&self, record: &mut RunRecord) {
        let Self { max_visits, stage_timeout, stall_timeout, .. } = *self;
        record.limits = Limits { max_visits, stage_timeout, stall_timeout, max_repairs: None }
            .or(record.limits);
        record.agent = self.agent.map(|engine| engine.name().to_owned()).or(record.agent.take());
        record.stop_point = self.boundary().unwrap_or(record.stop_point.clone());
    }

    fn boundary(&self) -> Option<StopPoint> {
        self.end_before
            .clone()
            .map(StopPoint::Before)
            .or(self.end_after.clone().map(StopPoint::After))
    }
}

pub async fn start(args: RunArgs, site: &AppContext, ui: &Ui) -> Result<Exit> {
    let (definition, settings) = validate::load_for_run(args.config.as_deref(), site, ui)?;
    let first = args
        .start_stage
        .as_deref()
        .map_or(Ok(0), |stage| definition.pipeline.stage_index(stage))?;
    let mut record = RunRecord::new()?;
    record.config_path = args.config;
    record.progress.next_stage =
        definition.pipeline.stages.get(first).map(|stage| stage.name.clone());
    args.options.apply(&mut record);
    record.stop_point.validate(&definition.pipeline, first)?;
    let plan = RunPlan::new(site, definition, settings, &record).await?;

    let needy = plan.stage_that_needs_objective();
    let typed = match args.prompt {
        None if needy.is_some() && !io::stdin().is_terminal() => stdin::read_prompt(ui)?,
        prompt => prompt.unwrap_or_default(),
    };
    limits::PROMPT_BYTES.check(typed.len())?;
    // A damaged record has no objective to keep. The run then sets it aside.
    let last = RunDir::read_last_record(site.env.cwd()?)
        .ok()
        .flatten()
        .filter(|_| args.start_stage.is_some());
    let last_objective = last.as_ref().map(|last| last.objective.clone());
    record.objective = match last {
        Some(last) if typed.trim().is_empty() => sealed_record::unseal(last, site)?.objective,
        _ => typed.trim().to_owned(),
    };
    let secrets = plan.app.env.secrets();
    let is_another_task = |last: &str| {
        !typed.trim().is_empty() && secrets.masked(last) != secrets.masked(typed.trim())
    };
    let start = match last_objective {
        _ if first == 0 => StartMode::Fresh,
        Some(last) if is_another_task(&last) => StartMode::KeepFilesOnly,
        _ => StartMode::FromArtifacts,
    };
    if let Some(stage) = needy.filter(|_| record.objective.is_empty()) {
        return Err(Error::usage(format!("there is no task, and the stage `{stage}` needs one"))
            .hint("give it as an argument, in quotes, or on stdin"));
    }
    supervise(&plan, record, start, &RunDir::lock(site)?, &args.options, ui).await
}

pub async fn resume(controls: RunOptions, site: &AppContext, ui: &Ui) -> Result<Exit> {
    let unfinished = || {
        let record = RunDir::read_last_record(site.env.cwd()?)?
            .filter(|record| record.progress.next_stage.is_some());
        record.ok_or_else(|| {
            Error::not_found("no run in this folder is waiting to be resumed")
                .hint("start one with `cybervisor \"the task\"`")
        })
    };
    // Without the lock first, so that a folder with no run gets no files; then as no other run can change it.
    let bench = unfinished().and_then(|_| RunDir::lock(site))?;
    let mut record = sealed_record::unseal(unfinished()?, site)?;
    let (definition, settings) = validate::load_for_run(record.config_path.as_deref(), site, ui)?;
    let next = definition
        .pipeline
        .stage_index(record.progress.next_stage.as_deref().unwrap_or_default())?;
    controls.boundary().map_or(Ok(()), |boundary| boundary.validate(&definition.pipeline, next))?;
    controls.apply(&mut record);
    let plan = RunPlan::new(site, definition, settings, &record).await?;
    supervise(&plan, record, StartMode::Resumed, &bench, &controls, ui).await
}

async fn supervise(
    plan: &RunPlan,
    mut record: RunRecord,
    start: StartMode,
    bench: &RunDir,
    controls: &RunOptions,
    ui: &Ui,
) -> Result<Exit> {
    let (interrupt, interrupted) = watch::channel(false);
    signals::on_shutdown(move || _ = interrupt.send(true))?;

    let terminal = TerminalReporter::new(ui, controls.quiet);
    let recording = RecordingReporter::start(plan, &record.objective, &terminal);
    let ending =
        pipeline::run(plan, &mut record, start, bench, &recording, interrupted.clone()).await;
    recording.finish(ending.as_ref()).await;
    let ending = ending?;
    // The run has tidied up, so now we can wait for a slow reader, unless we are asked to go.
    while !ui.is_stderr_writable_within(Duration::from_millis(200)) {
        if *interrupted.borrow() {
            return Ok(Exit::Code(ending.exit_code()));
        }
    }
    terminal.print_summary(&record, &ending, controls.format)?;
    Ok(Exit::Code(ending.exit_code()))
}
