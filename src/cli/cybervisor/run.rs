//! Implements `cybervisor run` and `cybervisor resume`.

use std::io::{self, IsTerminal};
use std::time::Duration;

use clap::Args;
use tokio::sync::watch;

use super::inspect::{self, RunChoice};
use super::reporter::TerminalReporter;
use super::validate;
use crate::agent::Engine;
use crate::cli::budget::BudgetArgs;
use crate::cli::sandbox::SandboxArgs;
use crate::cli::ui::OutputFormat;
use crate::cli::{Exit, Ui, engine_parser, stdin};
use crate::client::AppContext;
use crate::error::{Error, Result};
use crate::model::name::Name;
use crate::model::{duration, limits};
use crate::pipeline::report::Detail;
use crate::pipeline::stored_run::StoredRun;
use crate::pipeline::{
    self, CheckOption, Limits, RunDir, RunPlan, RunRecord, StartMode, StopPoint,
};
use crate::pipeline::{sealed_record, worktree};
use crate::sandbox;
use crate::sys::{env, signals};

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
    /// Work in a Git worktree and on a branch of the run's own, and commit there at the end
    #[arg(long, conflicts_with = "start_stage")]
    worktree: bool,
    /// The Python cybervisor needs this for what `--start-stage` always does here.
    #[arg(long, hide = true, requires = "start_stage")]
    resume: bool,
    #[command(flatten)]
    options: RunOptions,
}

#[derive(Debug, Args)]
pub struct ResumeArgs {
    /// Your answer to what has blocked the run, or other advice for its stages; `-` reads stdin
    answer: Option<String>,
    #[command(flatten)]
    run: RunChoice,
    #[command(flatten)]
    options: RunOptions,
}

// These are the options that `resume` can change too.
#[derive(Debug, Default, PartialEq, Args)]
pub struct RunOptions {
    /// A command that has to pass before the run succeeds; repeat it for more
    #[arg(long, value_name = "COMMAND", value_parser = parse_check)]
    check: Vec<String>,
    /// Run no checks, and take the agent's word that the work is right
    #[arg(long, conflicts_with = "check")]
    no_check: bool,
    /// Stop before this stage
    #[arg(long, value_name = "STAGE", group = "end")]
    end_before: Option<String>,
    /// Stop after this stage
    #[arg(long, value_name = "STAGE", visible_alias = "end-stage", group = "end")]
    end_after: Option<String>,
    /// The agent for stages that name none; `mock` takes every stage
    #[arg(long, value_parser = engine_parser())]
    agent: Option<Engine>,
    /// That agent's model, for stages that name none
    #[arg(long)]
    model: Option<String>,
    /// Use this role in place of the workspace's
    #[arg(long)]
    role: Option<Name>,
    /// An agent to take a stage over at a usage limit; repeat it for more
    #[arg(long, value_name = "AGENT", value_parser = engine_parser())]
    fallback: Vec<Engine>,
    /// At a usage limit, sleep until it resets, and go on
    #[arg(long)]
    wait_for_reset: bool,
    #[command(flatten)]
    budget: BudgetArgs,
    #[command(flatten)]
    sandbox: SandboxArgs,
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
            ..Limits::default()
        };
        record.limits = overrides.or(record.limits);
        if let Some(engine) = self.agent {
            // A model belongs to one agent.
            if record.agent.as_deref() != Some(engine.name()) {
                record.model = None;
            }
            record.agent = Some(engine.name().to_owned());
        }
        record.model = self.model.clone().or(record.model.take());
        record.role = self.role.clone().or(record.role.take());
        record.budget_option = self.budget.to_budget().or(record.budget_option);
        record.waits_for_reset |= self.wait_for_reset;
        if !self.fallback.is_empty() {
            record.fallbacks =
                self.fallback.iter().map(|engine| engine.name().to_owned()).collect();
        }
        if self.no_check {
            record.set_check_option(CheckOption::Skip);
        } else if !self.check.is_empty() {
            record.set_check_option(CheckOption::Commands(self.check.clone()));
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

fn parse_check(command: &str) -> Result<String> {
    limits::COMMAND_BYTES.check(command.len())?;
    if command.trim().is_empty() {
        return Err(Error::usage("an empty check would pass whatever the run does"));
    }
    Ok(command.trim().to_owned())
}

/// Starts a new run in the current directory, and returns the exit code for its outcome.
pub async fn start(args: RunArgs, app: &AppContext, ui: &Ui) -> Result<Exit> {
    let session_key = app.env.var_string(env::RUN_SESSION_KEY);
    // A run that one of this run's commands starts needs a session of its own.
    let mut app = app.clone();
    app.env.unset(env::RUN_SESSION_KEY);
    let app = &app;

    sandbox::check_interrupted_steps(app)?;
    let (definition, settings) = validate::load_for_run(args.config.as_deref(), app, ui)?;
    let first_stage_index = match &args.start_stage {
        Some(stage) => definition.pipeline.stage_index(stage)?,
        None => 0,
    };
    let first_stage = definition.pipeline.stages.get(first_stage_index);
    let mut record = RunRecord::new()?;
    record.session_key = session_key;
    record.config_path = args.config;
    record.progress.next_stage = first_stage.map(|stage| stage.name.clone());
    args.options.apply_to(&mut record);
    record.stop_point.validate(&definition.pipeline, first_stage_index)?;
    let sandbox_option = args.options.sandbox.to_settings()?;
    let mut plan = RunPlan::new(app, definition, settings, sandbox_option, &record).await?;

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

    if args.worktree {
        for warning in worktree::create(&mut plan, &mut record).await? {
            ui.warn(plan.app.env.secrets().masked(&warning));
        }
        let branch = record.worktree.as_ref().map_or("", |worktree| &worktree.branch);
        ui.status(format!("Working on the branch {branch}, in {}.", plan.app.env.cwd()?.display()));
    }
    let run_dir = RunDir::lock(&plan.app)?;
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

/// Continues an unfinished run of the current directory, and returns the exit code for its outcome.
pub async fn resume(args: ResumeArgs, app: &AppContext, ui: &Ui) -> Result<Exit> {
    let ResumeArgs { answer, run, options } = args;
    let answer = match answer.as_deref() {
        Some("-") => Some(stdin::read_prompt(ui)?),
        _ => answer,
    };
    // Locking creates files, so first make sure that there is a run at all. The record is read
    // again under the lock, where no other run can change the record.
    let app = &find_resumable_run(app, run.name.as_deref())?.app;
    let run_dir = RunDir::lock(app)?;
    sandbox::check_interrupted_steps(app)?;
    let record = RunDir::read_last_record(&run_dir.root)?.filter(RunRecord::is_resumable);
    let mut record = sealed_record::unseal(record.ok_or_else(nothing_to_resume_error)?, app)?;
    if let Some(answer) = answer.as_deref().map(str::trim).filter(|answer| !answer.is_empty()) {
        record.add_answer(answer)?;
    }

    // A run in a worktree has its pipeline file where it was started, as it may be uncommitted.
    let source_dir =
        record.worktree.as_ref().map_or(&run_dir.root, |worktree| &worktree.source_dir);
    let source_app = app.in_folder(source_dir, app.role.clone());
    let (definition, settings) =
        validate::load_for_run(record.config_path.as_deref(), &source_app, ui)?;
    if let Some(next_stage) = &record.progress.next_stage {
        let next_stage_index = definition.pipeline.stage_index(next_stage)?;
        if let Some(stop_point) = options.stop_point() {
            stop_point.validate(&definition.pipeline, next_stage_index)?;
        }
    }
    options.apply_to(&mut record);
    let sandbox_option = options.sandbox.to_settings()?;
    let plan = RunPlan::new(app, definition, settings, sandbox_option, &record).await?;
    if plan.is_dry_run() && record.has_used_real_agent() {
        return Err(Error::usage("`mock` cannot finish a real agent's work")
            .hint("resume with a real agent"));
    }
    run_and_report(&plan, record, StartMode::Resumed, &run_dir, &options, ui).await
}

/// Returns the run with this name, or else the latest. Fails unless it has something left to do.
fn find_resumable_run(app: &AppContext, name: Option<&str>) -> Result<StoredRun> {
    let mut runs = StoredRun::list(app)?;
    if name.is_some() {
        runs.insert(0, StoredRun::find(app, name)?);
    }
    if runs.first().is_some_and(|run| run.is_superseded) {
        return Err(Error::conflict(
            "that run cannot be resumed, as a later run in its folder has taken its place",
        )
        .hint("start a new run with the same task"));
    }
    let mut runs = runs.into_iter();
    let is_resumable = |run: &StoredRun| run.record.is_resumable();
    if let Some(run) = runs.next().filter(is_resumable) {
        return Ok(run);
    }
    let Some(other_run) = runs.find(is_resumable) else { return Err(nothing_to_resume_error()) };
    let hint =
        format!("for another that is, run `cybervisor resume --run {}`", other_run.record.id);
    Err(Error::not_found("that run is not waiting to be resumed").hint(hint))
}

fn nothing_to_resume_error() -> Error {
    Error::not_found("no run in this folder is waiting to be resumed")
        .hint("start one with `cybervisor \"the task\"`")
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
    let signal_sender = interrupt_sender.clone();
    signals::on_shutdown(move || {
        signal_sender.send_replace(true);
    })?;

    let terminal = TerminalReporter::new(ui, options.quiet);
    let report =
        pipeline::run(plan, &mut record, start_mode, run_dir, &terminal, &interrupt_sender).await?;

    let exit = Exit::Code(report.exit_code.unwrap_or(1));

    // The run has cleaned up, so it is safe to wait for a slow reader of stderr. A shutdown signal
    // ends the wait and skips the summary.
    while !ui.is_stderr_writable_within(SHUTDOWN_POLL_INTERVAL) {
        if *interrupted.borrow() {
            return Ok(exit);
        }
    }
    ui.status(format!("\n{}", inspect::render_report(&report, Detail::Brief)));
    ui.json_if_requested(options.format, &report)?;
    Ok(exit)
}
