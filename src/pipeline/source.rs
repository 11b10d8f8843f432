//! Finds and reads the files that define a pipeline.

use std::path::{Path, PathBuf};

use super::definition::{self, Pipeline, Stage};
use super::yaml_reader::Diagnostic;
use super::{run_dir, scaffold};
use crate::error::{Error, Result};
use crate::model::{brief, limits};
use crate::sys::fs;
use crate::sys::git::Repository;

pub const PIPELINE_FILE: &str = "cybervisor.yaml";

pub struct LoadedPipeline {
    /// As the user would type it. `None` where the project has no file.
    pub file: Option<String>,
    pub diagnostics: Vec<Diagnostic>,
    pub pipeline: Pipeline,
    /// For each stage, what its agent is told about the contract.
    pub guidance: Vec<String>,
}

impl LoadedPipeline {
    /// Reads the file that the user `named`, or else that of the project.
    pub fn load(project: &Path, named: Option<&str>) -> Result<Self> {
        let file = match named {
            Some(named) => Some(with_suffix(project, named)),
            None => find(project)?,
        };
        let source = match &file {
            Some(file) => fs::read_text(&project.join(file), limits::CONFIG_FILE_BYTES)?,
            None => String::new(),
        };
        let (pipeline, problems) =
            definition::load(file.as_deref().unwrap_or(PIPELINE_FILE), &source);
        let beside = file.as_ref().map(|file| project.join(file).with_file_name(""));
        let folders = Vec::from_iter(beside.into_iter().chain([project.to_owned()]));
        let guidance = pipeline
            .stages
            .iter()
            .map(|stage| guidance(stage, project, &folders))
            .collect::<Result<_>>()?;
        Ok(Self { file, diagnostics: problems, pipeline, guidance })
    }
}

/// The project's file in `folder`, in whatever letter case and with either suffix.
pub fn find_pipeline_file(folder: &Path) -> Option<String> {
    let names: Vec<_> = fs::list_dir(folder)
        .iter()
        .filter_map(|path| Some(path.file_name()?.to_str()?.to_owned()))
        .collect();
    let spelled =
        |wanted: &str| names.iter().filter(|name| name.eq_ignore_ascii_case(wanted)).max().cloned();
    spelled(PIPELINE_FILE).or_else(|| spelled("cybervisor.yml"))
}

fn find(project: &Path) -> Result<Option<String>> {
    if let Some(file) = find_pipeline_file(project) {
        return Ok(Some(file));
    }
    let Some(repository) = Repository::discover(project) else {
        return Err(Error::not_found(format!(
            "there is no {PIPELINE_FILE} here, and this is no Git repository"
        ))
        .hint("run `cybervisor init` to make one, or name one with `--config`"));
    };
    let mut above = project.ancestors().take_while(|folder| folder.starts_with(&repository.root));
    match above.find(|folder| find_pipeline_file(folder).is_some()) {
        Some(folder) => Err(Error::not_found(format!(
            "there is no {PIPELINE_FILE} here, but {} has one",
            folder.display()
        ))
        .hint("run this there, or name the file with `--config` to work in this folder")),
        None => Ok(None),
    }
}

fn with_suffix(project: &Path, named: &str) -> String {
    let spellings = ["", ".yaml", ".yml"].map(|suffix| format!("{named}{suffix}"));
    spellings
        .into_iter()
        .find(|file| project.join(file).is_file())
        .unwrap_or_else(|| named.to_owned())
}

/// Read before the run, so that no stage can rewrite the rules of a later one.
fn guidance(stage: &Stage, project: &Path, folders: &[PathBuf]) -> Result<String> {
    let Some(contract) = &stage.contract else { return Ok(String::new()) };
    let mut files = folders.iter().map(|folder| folder.join(scaffold::guidance_path(&stage.name)));
    let own = files
        .find(|file| file.is_file())
        .map(|file| fs::read_text(&file, limits::PROMPT_BYTES))
        .transpose()?;
    // The path is absolute, as the agent may have changed its folder by the time that it writes.
    let artifact = project.join(run_dir::artifact_path(&stage.name));
    Ok(brief::join_sections([
        &*contract.render_guidance(&artifact.to_string_lossy()),
        &own.unwrap_or_default(),
    ]))
}
