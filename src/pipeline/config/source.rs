//! Finds and reads the files that define a pipeline.

use std::path::{Path, PathBuf};

use super::definition::{self, Pipeline, Stage, StageAction};
use super::yaml_reader::Diagnostic;
use crate::error::{Error, Result};
use crate::model::limits;
use crate::pipeline::paths::{self, PIPELINE_FILE, find_pipeline_file};
use crate::pipeline::scaffold;
use crate::prompt::brief;
use crate::sys::fs;
use crate::sys::git::Repository;

/// A pipeline that has been read from disk, together with its guidance files.
pub struct LoadedPipeline {
    /// The path of the pipeline file as the user would type it, or `None` if the project has none.
    pub file: Option<String>,
    /// The problems that were found in the pipeline file.
    pub diagnostics: Vec<Diagnostic>,
    /// The parsed pipeline.
    pub pipeline: Pipeline,
    /// The text of each stage's guidance file, in the order of the stages. It is empty for a stage
    /// that has none.
    ///
    /// It is read before the run starts, so that no stage can rewrite the rules of a later stage.
    pub guidance_files: Vec<String>,
}

impl LoadedPipeline {
    /// Reads the pipeline file at `config_path` if the user gave one, and otherwise the project's
    /// own. A Git repository without a pipeline file gets the default stages.
    pub fn load(project: &Path, config_path: Option<&str>) -> Result<Self> {
        let file = match config_path {
            Some(config_path) => Some(resolve_extension(project, config_path)),
            None => find_project_pipeline(project)?,
        };
        let source = match &file {
            Some(file) => fs::read_text(&project.join(file), limits::CONFIG_FILE_BYTES)?,
            None => String::new(),
        };
        let file_name = file.as_deref().unwrap_or(PIPELINE_FILE);
        let (pipeline, diagnostics) = definition::load(file_name, &source);

        // Guidance next to the pipeline file takes precedence over guidance in the project.
        let mut search_dirs = Vec::new();
        if let Some(file) = &file {
            search_dirs.push(project.join(file).with_file_name(""));
        }
        search_dirs.push(project.to_owned());
        let guidance_files = pipeline
            .stages
            .iter()
            .map(|stage| read_guidance_file(stage, &search_dirs))
            .collect::<Result<_>>()?;
        Ok(Self { file, diagnostics, pipeline, guidance_files })
    }
}

/// Returns the name of the project's pipeline file, or `None` if the default stages apply.
///
/// The default stages apply only inside a Git repository, and only if no parent directory in that
/// repository has a pipeline file. Otherwise a missing file is an error.
fn find_project_pipeline(project: &Path) -> Result<Option<String>> {
    if let Some(file) = find_pipeline_file(project) {
        return Ok(Some(file));
    }
    let Some(repository) = Repository::discover(project) else {
        let message = format!("there is no {PIPELINE_FILE} here, and this is not a Git repository");
        let hint = "run `cybervisor init` to make one, or name one with `--config`";
        return Err(Error::not_found(message).hint(hint));
    };
    for dir in project.ancestors().take_while(|dir| dir.starts_with(&repository.root)) {
        if find_pipeline_file(dir).is_some() {
            let message =
                format!("there is no {PIPELINE_FILE} here, but {} has one", dir.display());
            let hint = "run this there, or name the file with `--config` to work in this folder";
            return Err(Error::not_found(message).hint(hint));
        }
    }
    Ok(None)
}

/// Returns the first of `config_path`, `config_path.yaml` and `config_path.yml` that is an existing
/// file. Returns `config_path` unchanged if none is.
fn resolve_extension(project: &Path, config_path: &str) -> String {
    for extension in ["", ".yaml", ".yml"] {
        let candidate = format!("{config_path}{extension}");
        if project.join(&candidate).is_file() {
            return candidate;
        }
    }
    config_path.to_owned()
}

/// Returns the stage's guidance file from the first of `search_dirs` that has one.
fn read_guidance_file(stage: &Stage, search_dirs: &[PathBuf]) -> Result<String> {
    if stage.contract.is_none() {
        return Ok(String::new());
    }
    let mut candidates =
        search_dirs.iter().map(|dir| dir.join(scaffold::guidance_path(&stage.name)));
    match candidates.find(|file| file.is_file()) {
        Some(file) => fs::read_text(&file, limits::PROMPT_BYTES),
        None => Ok(String::new()),
    }
}

/// Returns what an agent that works in `project` is told about the stage's contract, followed by
/// the text of the stage's guidance file. Returns an empty string if there is nothing to tell.
pub fn render_guidance(stage: &Stage, guidance_file: &str, project: &Path) -> String {
    let (StageAction::Prompt(_), Some(contract)) = (&stage.action, &stage.contract) else {
        return String::new();
    };
    // The path is absolute, because the agent may change its working directory before it writes the
    // artifact (the stage's YAML result file).
    let artifact_path = project.join(paths::artifact_path(&stage.name));
    let contract_guidance = contract.render_guidance(&artifact_path.to_string_lossy());
    brief::join_sections([contract_guidance.as_str(), guidance_file])
}
