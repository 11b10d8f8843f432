//! Fixes a run's sandbox at its start, and keeps what the sandbox finds for the report.
//!
//! The settings are saved outside the project, so nothing that an agent writes can widen them.

use std::path::PathBuf;

use super::plan::RunPlan;
use crate::error::Result;
use crate::model::sandbox::SandboxSettings;
use crate::pipeline::run_dir::journal::{Journal, JournalStatus};
use crate::pipeline::run_dir::record::RunRecord;
use crate::pipeline::run_dir::{self, RunDir};
use crate::sandbox::{self, Enforcement, RunFiles, Sandbox};
use crate::sys::env::Env;
use crate::sys::fs;

/// The file in a project's data directory that has the id and the sandbox of its most recent run.
const SETTINGS_FILE: &str = "sandbox.json";

/// A run's sandbox, with the settings from which it was made.
pub(super) struct Confinement {
    pub sandbox: Sandbox,
    pub settings: SandboxSettings,
    /// Whether the files have come to name paths that they did not when the run started.
    has_ignored_paths: bool,
}

/// Returns the run's sandbox, or `None` for a dry run that starts no process at all.
pub(super) fn open(
    plan: &RunPlan,
    record: &RunRecord,
    run_dir: &RunDir,
) -> Result<Option<Confinement>> {
    if !plan.needs_sandbox() {
        return Ok(None);
    }
    let source_dir = record.worktree.as_ref().map_or(&run_dir.root, |tree| &tree.source_dir);
    let [mut from_files, mut from_options] =
        [&plan.sandbox_from_files, &plan.sandbox_option].map(Clone::clone);
    sandbox::anchor_outside_paths(&mut from_files, source_dir);
    sandbox::anchor_outside_paths(&mut from_options, source_dir);

    let mut settings = read_saved_settings(plan, record, run_dir)?.unwrap_or(from_files.clone());
    settings.is_required |= from_files.is_required;
    settings.merge(&from_options);
    let mut widened = settings.clone();
    widened.merge(&from_files);
    let has_ignored_paths = widened != settings;

    let run_files = RunFiles {
        pipeline_file: plan.pipeline_file.as_ref().map(|file| source_dir.join(file)),
        records: vec![run_dir::record_path(&run_dir.root), run_dir.root.join(run_dir::REPORT_FILE)],
    };
    let sandbox = Sandbox::new(&plan.app, &settings, run_files)?;
    Ok(Some(Confinement { sandbox, settings, has_ignored_paths }))
}

/// Returns the environment for the supervisor's own commands in the work tree. The files there can
/// make Git or Python run other programs, so these are confined too.
pub(super) fn restricted_env(plan: &RunPlan, sandbox: Option<&Sandbox>) -> Env {
    match sandbox {
        Some(sandbox) => sandbox.restrict(&plan.app.env),
        None => plan.app.env.clone(),
    }
}

/// Saves the settings for `resume`.
pub(super) fn save_settings(
    plan: &RunPlan,
    record: &RunRecord,
    run_dir: &RunDir,
    settings: &SandboxSettings,
) -> Result<()> {
    fs::write_atomic(&settings_path(plan, run_dir), &serde_json::to_vec(&(&record.id, settings))?)
}

/// Says what the sandbox enforces, and warns if the files now ask for more than it allows.
pub(super) fn log_start(journal: &Journal<'_>, confinement: &Confinement) -> Result<()> {
    let sandbox = &confinement.sandbox;
    let status = match sandbox.enforcement() {
        Enforcement::Unavailable => JournalStatus::Warning,
        Enforcement::Off | Enforcement::Landlock { .. } => JournalStatus::Notice,
    };
    journal.log(status, format!("Sandbox: {}", sandbox.describe()))?;

    if confinement.has_ignored_paths {
        let warning = "the sandbox was fixed when this run started, so the paths that its settings \
                       have gained since do not apply; start a new run, or add one with \
                       `resume --allow-write PATH`";
        journal.log(JournalStatus::Warning, warning)?;
    }
    Ok(())
}

/// Warns of what the sandbox has newly found, and adds all its findings to `record`.
pub(super) fn keep_findings(
    journal: &Journal<'_>,
    sandbox: &Sandbox,
    record: &mut RunRecord,
) -> Result<()> {
    for notice in sandbox.all_notices() {
        if !record.sandbox_notices.contains(&notice) {
            record.sandbox_notices.push(notice);
        }
    }
    for notice in sandbox.take_notices() {
        journal.log(JournalStatus::Warning, notice)?;
    }
    Ok(())
}

fn read_saved_settings(
    plan: &RunPlan,
    record: &RunRecord,
    run_dir: &RunDir,
) -> Result<Option<SandboxSettings>> {
    let path = settings_path(plan, run_dir);
    let hint = "remove it, and the sandbox is set up from the pipeline file again";
    let Some(json) = fs::read_state_file(&path, hint)? else { return Ok(None) };
    let (run_id, settings): (String, SandboxSettings) =
        serde_json::from_str(&json).map_err(|_| fs::corrupt_file_error(&path, hint))?;
    Ok((run_id == record.id).then_some(settings))
}

fn settings_path(plan: &RunPlan, run_dir: &RunDir) -> PathBuf {
    run_dir::data_dir(&plan.app, &run_dir.root).join(SETTINGS_FILE)
}
