//! Implements `cybervisor validate`, and the similar check that comes before each run.

use std::path::Path;

use clap::Args;

use crate::cli::ui::{OutputFormat, Ui};
use crate::client::AppContext;
use crate::error::{Error, Result};
use crate::model::text;
use crate::pipeline::{Diagnostic, LoadedPipeline, PipelineSettings, Severity, render_guidance};

#[derive(Debug, Args)]
pub struct ValidateArgs {
    /// The pipeline file, in place of ./cybervisor.yaml
    #[arg(long, value_name = "FILE")]
    config: Option<String>,
    /// Also print what each stage is told about its contract
    #[arg(long, conflicts_with = "json")]
    show_guidance: bool,
    #[command(flatten)]
    format: OutputFormat,
}

/// Prints the diagnostics for the pipeline and the settings. Fails if any of them is
/// [`Severity::Suspect`] or worse.
pub fn run(args: ValidateArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let definition = LoadedPipeline::load(app.env.cwd()?, args.config.as_deref())?;
    let settings = PipelineSettings::load(&app.env)?;
    let diagnostics = all_diagnostics(&definition, &settings);
    ui.json_if_requested(args.format, &diagnostics)?;
    report_diagnostics(&diagnostics, Severity::Suspect, ui)?;

    if args.show_guidance {
        print_guidance(&definition, app.env.cwd()?, ui)?;
    }
    if let Some(file) = &definition.file
        && !definition.pipeline.uses_default_stages
    {
        let stage_count = text::plural(definition.pipeline.stages.len(), "stage");
        ui.status(format!("{file} is valid: {stage_count}."));
    } else {
        ui.status(default_stages_notice(&definition));
    }
    Ok(())
}

/// Loads the pipeline and the settings for a run, and prints their diagnostics. Fails only if one
/// of them is [`Severity::Fatal`].
pub fn load_for_run(
    config_path: Option<&str>,
    app: &AppContext,
    ui: &Ui,
) -> Result<(LoadedPipeline, PipelineSettings)> {
    let definition = LoadedPipeline::load(app.env.cwd()?, config_path)?;
    let settings = PipelineSettings::load(&app.env)?;
    report_diagnostics(&all_diagnostics(&definition, &settings), Severity::Fatal, ui)?;
    if definition.pipeline.uses_default_stages {
        ui.status(default_stages_notice(&definition));
    }
    Ok((definition, settings))
}

fn all_diagnostics(definition: &LoadedPipeline, settings: &PipelineSettings) -> Vec<Diagnostic> {
    definition.diagnostics.iter().chain(&settings.diagnostics).cloned().collect()
}

/// Prints what the agent of each stage is told about the stage's contract, which is the set of
/// rules that the stage's result file must follow.
fn print_guidance(definition: &LoadedPipeline, project: &Path, ui: &Ui) -> Result<()> {
    for (stage, guidance_file) in definition.pipeline.stages.iter().zip(&definition.guidance_files)
    {
        let guidance = render_guidance(stage, guidance_file, project);
        if !guidance.is_empty() {
            ui.line(format!("==> {}\n{guidance}", stage.name))?;
        }
    }
    Ok(())
}

/// Returns a message that lists the default stages and says why they are used.
fn default_stages_notice(definition: &LoadedPipeline) -> String {
    let reason = match &definition.file {
        Some(file) => format!("{file} does not define any stages"),
        None => "There is no cybervisor.yaml".to_owned(),
    };
    let names: Vec<_> = definition.pipeline.stages.iter().map(|stage| &*stage.name).collect();
    format!("{reason}, so the default stages are used: {}.", names.join(", "))
}

/// Prints every diagnostic, and fails if any is at least as severe as `error_threshold`. The less
/// severe ones are printed as warnings.
fn report_diagnostics(
    diagnostics: &[Diagnostic],
    error_threshold: Severity,
    ui: &Ui,
) -> Result<()> {
    let mut error_count = 0;
    for Diagnostic { file, line, severity, message, hint, excerpt } in diagnostics {
        let source_line = match excerpt {
            Some(excerpt) => format!("\n{line:>5} | {excerpt}"),
            None => String::new(),
        };
        let mut error = Error::invalid(format!("{file}:{line}: {message}{source_line}"));
        error.hints = hint.as_deref().unwrap_or_default().lines().map(str::to_owned).collect();
        if *severity >= error_threshold {
            ui.error(&error);
            error_count += 1;
        } else {
            ui.warn(error);
        }
    }
    if error_count > 0 {
        return Err(Error::invalid(format!("found {}", text::plural(error_count, "mistake"))));
    }
    Ok(())
}
