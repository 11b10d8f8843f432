//! Implements `cybervisor run` and `cybervisor resume`.

use std::io::{self, IsTerminal};
use std::time::Duration;

use clap::Args;
use tokio::sync::watch;

use super::reporter::TerminalReporter;
use super::validate;
use crate::agent::Engine;
use crate::cli::ui::OutputFormat;
use crate::cli::{Exit, Ui, engine_parser, stdin};
use crate::client::AppContext;
use crate::error::{Error, Result};
use crate::model::{duration, limits};
use crate::pipeline::sealed_record;
use crate::pipeline::{self, Limits, RunDir, RunPlan, RunRecord, StartMode, StopPoint};
use crate::sys::signals;

/// How often to check for a shutdown signal while the summary waits for a blocked stderr.
const SHUTDOWN_POLL_INTERVAL: Duration = Duration::from_millis(200);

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
    /// Copies the options that were given into `record`. The record keeps its other values.
    fn apply_to(&self, record: &mut RunRecord) {
        let overrides = Limits {
            max_visits: self.max_visits,
            stage_timeout: self.stage_timeout,
            stall_timeout: self.stall_timeout,
            max_repairs: None,
        };
        record.limits = overrides.or(record.limits);
        if let Some(engine) = self.agent {
            record.agent = Some(engine.name().to_owned());
        }
        if let Some(stop_point) = self.stop_point() {
            record.stop_point = stop_point;
        }
    }

    /// Returns the stop point that `--end-before` or `--end-after` asks for, if either was given.
    fn stop_point(&self) -> Option<StopPoint> {
        if let Some(stage) = &self.end_before {
            return Some(StopPoint::Before(stage.clone()));
        }
        self.end_after.clone().map(StopPoint::After)
    }
}

/// Starts a new run in the current directory, and returns the exit code for its outcome.
pub async fn start(args: RunArgs, app: &AppContext, ui: &Ui) -> Result<Exit> {
    let (definition, settings) = validate::load_for_run(args.config.as_deref(), app, ui)?;
    let first_stage_index = match &args.start_stage {
        Some(stage) => definition.pipeline.stage_index(stage)?,
        None => 0,
    };
    let first_stage = definition.pipeline.stages.get(first_stage_index);
    let mut record = RunRecord::new()?;
    record.config_path = args.config;
    record.progress.next_stage = first_stage.map(|stage| stage.name.clone());
    args.options.apply_to(&mut record);
    record.stop_point.validate(&definition.pipeline, first_stage_index)?;
    let plan = RunPlan::new(app, definition, settings, &record).await?;

    let stage_needing_objective = plan.stage_that_needs_objective();
    let prompt = match args.prompt {
        Some(prompt) => prompt,
        None if stage_needing_objective.is_some() && !io::stdin().is_terminal() => {
            stdin::read_prompt(ui)?
        }
        None => String::new(),
    };
    limits::PROMPT_BYTES.check(prompt.len())?;
    let prompt = prompt.trim();

    // With `--start-stage` and no prompt, the run keeps the objective (the task) of the previous
    // run. A damaged record has no objective to keep, so it is ignored here. The new run later
    // moves the damaged record aside.
    let previous_run = if args.start_stage.is_some() {
        RunDir::read_last_record(app.env.cwd()?).ok().flatten()
    } else {
        None
    };
    let start_mode = choose_start_mode(first_stage_index, prompt, previous_run.as_ref(), &plan);
    record.objective = match previous_run {
        Some(previous) if prompt.is_empty() => sealed_record::unseal(previous, app)?.objective,
        _ => prompt.to_owned(),
    };
    if let Some(stage) = stage_needing_objective
        && record.objective.is_empty()
    {
        return Err(Error::usage(format!("there is no task, and the stage `{stage}` needs one"))
            .hint("give it as an argument, in quotes, or on stdin"));
    }

    let run_dir = RunDir::lock(app)?;
    run_and_report(&plan, record, start_mode, &run_dir, &args.options, ui).await
}

/// Decides what a new run takes over from the previous run, such as its artifacts (the YAML result
/// files of its stages).
fn choose_start_mode(
    first_stage_index: usize,
    prompt: &str,
    previous_run: Option<&RunRecord>,
    plan: &RunPlan,
) -> StartMode {
    if first_stage_index == 0 {
        return StartMode::Fresh;
    }
    // A stored objective has its secrets masked, so the two texts are compared in masked form.
    let secrets = plan.app.env.secrets();
    let is_different_task = previous_run.is_some_and(|previous| {
        !prompt.is_empty() && secrets.masked(&previous.objective) != secrets.masked(prompt)
    });
    if is_different_task { StartMode::KeepFilesOnly } else { StartMode::FromArtifacts }
}

/// Continues the unfinished run in the current directory, and returns the exit code for its
/// outcome.
pub async fn resume(options: RunOptions, app: &AppContext, ui: &Ui) -> Result<Exit> {
    // Locking creates files, so first make sure that this directory has a run at all. The record
    // is read again under the lock, where no other run can change the record.
    read_unfinished_run(app)?;
    let run_dir = RunDir::lock(app)?;
    let mut record = sealed_record::unseal(read_unfinished_run(app)?, app)?;

    let (definition, settings) = validate::load_for_run(record.config_path.as_deref(), app, ui)?;
    let next_stage = record.progress.next_stage.as_deref().unwrap_or_default();
    let next_stage_index = definition.pipeline.stage_index(next_stage)?;
    if let Some(stop_point) = options.stop_point() {
        stop_point.validate(&definition.pipeline, next_stage_index)?;
    }
    options.apply_to(&mut record);
    let plan = RunPlan::new(app, definition, settings, &record).await?;
    run_and_report(&plan, record, StartMode::Resumed, &run_dir, &options, ui).await
}

/// Returns the record of the last run in the current directory. Fails unless that run has a stage
/// left to do.
fn read_unfinished_run(app: &AppContext) -> Result<RunRecord> {
    match RunDir::read_last_record(app.env.cwd()?)? {
        Some(record) if record.progress.next_stage.is_some() => Ok(record),
        _ => Err(Error::not_found("no run in this folder is waiting to be resumed")
            .hint("start one with `cybervisor \"the task\"`")),
    }
}

/// Runs the pipeline until it ends or a shutdown signal arrives, and then prints the summary.
async fn run_and_report(
    plan: &RunPlan,
    mut record: RunRecord,
    start_mode: StartMode,
    run_dir: &RunDir,
    options: &RunOptions,
    ui: &Ui,
) -> Result<Exit> {
    let (interrupt_sender, interrupted) = watch::channel(false);
    signals::on_shutdown(move || {
        // Sending fails only once the run is over, when there is nothing left to interrupt.
        let _ = interrupt_sender.send(true);
    })?;

    let terminal = TerminalReporter::new(ui, options.quiet);
    let outcome =
        pipeline::run(plan, &mut record, start_mode, run_dir, &terminal, interrupted.clone())
            .await?;

    // The run has cleaned up, so it is safe to wait for a slow reader of stderr. A shutdown signal
    // ends the wait and skips the summary.
    while !ui.is_stderr_writable_within(SHUTDOWN_POLL_INTERVAL) {
        if *interrupted.borrow() {
            return Ok(Exit::Code(outcome.exit_code()));
        }
    }
    terminal.print_summary(&record, &outcome, options.format)?;
    Ok(Exit::Code(outcome.exit_code()))
}
