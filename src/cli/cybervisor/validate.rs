//! `cybervisor validate`, and the same check before a run.

use clap::Args;

use crate::backend::Site;
use crate::cli::ui::{Format, Ui};
use crate::error::{Error, Result};
use crate::model::text;
use crate::pipeline::{Definition, Problem, Settings, Severity};

#[derive(Debug, Args)]
pub struct ValidateArgs {
    /// The pipeline file, in place of ./cybervisor.yaml
    #[arg(long, value_name = "FILE")]
    config: Option<String>,
    /// Also print what each stage is told about its contract
    #[arg(long, conflicts_with = "json")]
    show_guidance: bool,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: ValidateArgs, site: &Site, ui: &Ui) -> Result<()> {
    let definition = Definition::read(site.env.cwd()?, args.config.as_deref())?;
    let problems = [definition.problems.clone(), Settings::read(&site.env)?.problems].concat();
    ui.json(args.format, &problems)?;
    report(&problems, Severity::Suspect, ui)?;

    let stages = &definition.pipeline.stages;
    for (stage, guidance) in stages
        .iter()
        .zip(&definition.guidance)
        .filter(|(_, guidance)| args.show_guidance && !guidance.is_empty())
    {
        ui.line(format!("==> {}\n{guidance}", stage.name))?;
    }
    match (&definition.file, definition.pipeline.is_default) {
        (Some(file), false) => {
            ui.status(format!("{file} is valid: {}.", text::plural(stages.len(), "stage")))
        }
        _ => ui.status(default_stages(&definition)),
    }
    Ok(())
}

/// Reads all that a run is made from, and refuses it if it cannot work.
pub fn for_run(config: Option<&str>, site: &Site, ui: &Ui) -> Result<(Definition, Settings)> {
    let (definition, settings) =
        (Definition::read(site.env.cwd()?, config)?, Settings::read(&site.env)?);
    report(
        &[definition.problems.clone(), settings.problems.clone()].concat(),
        Severity::Fatal,
        ui,
    )?;
    if definition.pipeline.is_default {
        ui.status(default_stages(&definition));
    }
    Ok((definition, settings))
}

fn default_stages(definition: &Definition) -> String {
    let reason = definition
        .file
        .as_ref()
        .map_or("There is no cybervisor.yaml".to_owned(), |file| format!("{file} names no stages"));
    let names: Vec<_> = definition.pipeline.stages.iter().map(|stage| &*stage.name).collect();
    format!("{reason}, so the default stages are used: {}.", names.join(", "))
}

/// Shows every problem, and fails if any is as severe as `failing`.
fn report(problems: &[Problem], failing: Severity, ui: &Ui) -> Result<()> {
    for Problem { file, line, severity, message, hint, excerpt } in problems {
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
