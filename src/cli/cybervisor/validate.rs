//! `cybervisor validate`, and the same check before a run.

use clap::Args;

use crate::backend::AppContext;
use crate::cli::ui::{OutputFormat, Ui};
use crate::error::{Error, Result};
use crate::model::text;
use crate::pipeline::{Diagnostic, LoadedPipeline, PipelineSettings, Severity};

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

pub fn run(args: ValidateArgs, site: &AppContext, ui: &Ui) -> Result<()> {
    let definition = LoadedPipeline::load(site.env.cwd()?, args.config.as_deref())?;
    let problems =
        [definition.diagnostics.clone(), PipelineSettings::load(&site.env)?.diagnostics].concat();
    ui.json_if_requested(args.format, &problems)?;
    report(&problems, Severity::Suspect, ui)?;

    let stages = &definition.pipeline.stages;
    for (stage, guidance) in stages
        .iter()
        .zip(&definition.guidance)
        .filter(|(_, guidance)| args.show_guidance && !guidance.is_empty())
    {
        ui.line(format!("==> {}\n{guidance}", stage.name))?;
    }
    match (&definition.file, definition.pipeline.uses_default_stages) {
        (Some(file), false) => {
            ui.status(format!("{file} is valid: {}.", text::plural(stages.len(), "stage")))
        }
        _ => ui.status(default_stages(&definition)),
    }
    Ok(())
}

/// Reads all that a run is made from, and refuses it if it cannot work.
pub fn load_for_run(
    config: Option<&str>,
    site: &AppContext,
    ui: &Ui,
) -> Result<(LoadedPipeline, PipelineSettings)> {
    let (definition, settings) =
        (LoadedPipeline::load(site.env.cwd()?, config)?, PipelineSettings::load(&site.env)?);
    report(
        &[definition.diagnostics.clone(), settings.diagnostics.clone()].concat(),
        Severity::Fatal,
        ui,
    )?;
    if definition.pipeline.uses_default_stages {
        ui.status(default_stages(&definition));
    }
    Ok((definition, settings))
}

fn default_stages(definition: &LoadedPipeline) -> String {
    let reason = definition
        .file
        .as_ref()
        .map_or("There is no cybervisor.yaml".to_owned(), |file| format!("{file} names no stages"));
    let names: Vec<_> = definition.pipeline.stages.iter().map(|stage| &*stage.name).collect();
    format!("{reason}, so the default stages are used: {}.", names.join(", "))
}

/// Shows every problem, and fails if any is as severe as `failing`.
fn report(problems: &[Diagnostic], failing: Severity, ui: &Ui) -> Result<()> {
    for Diagnostic { file, line, severity, message, hint, excerpt } in problems {
        let excerpt =
            excerpt.as_ref().map(|excerpt| format!("\n{line:>5} | {excerpt}")).unwrap_or_default();
        let problem = Error {
            hint: hint.clone(),
            ..Error::invalid(format!("{file}:{line}: {message}{excerpt}"))
        };
        if *severity >= failing { ui.error(&problem) } else { ui.warn(problem) }
    }
    match problems.iter().filter(|problem| problem.severity >= failing).count() {
        0 => Ok(()),
        count => Err(Error::invalid(format!("found {}", text::plural(count, "mistake")))),
    }
}
