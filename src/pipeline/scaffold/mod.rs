//! Holds the built-in pipelines, and writes one into a project for `cybervisor init`.

use std::path::{Path, PathBuf};

use clap::ValueEnum;

use super::paths::{self, PIPELINE_FILE};
use crate::error::{Error, Result};
use crate::model::skill::SkillFiles;
use crate::sys::fs::{self, FileAccess};

/// The directory of the guidance files, which add to what a stage's agent is told about its
/// contract (the rules for the stage's YAML result file).
pub const GUIDANCE_DIR: &str = ".cybervisor/contracts/prompts";
/// The pipeline whose stages are used when a project defines none.
pub const DEFAULT_PIPELINE: &str = include_str!("default.yaml");

const REVIEW_SPEC_GUIDANCE: &str = include_str!("review-spec.md");
const REVIEW_CODE_GUIDANCE: &str = include_str!("review-code.md");
const VERIFY_GUIDANCE: &str = include_str!("verify.md");

// The pipelines that `cybervisor init` can write.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Scaffold {
    /// Stages hand each other the specification and the plan
    #[value(alias = "simple")]
    Standalone,
    /// Stages run the commands of Spec Kit
    Speckit,
}

/// Returns the relative path of the guidance file of `stage`.
pub fn guidance_path(stage: &str) -> String {
    format!("{GUIDANCE_DIR}/{stage}.md")
}

impl Scaffold {
    /// Returns the Spec Kit scaffold if `project` uses Spec Kit, and otherwise the standalone one.
    pub fn detect(project: &Path) -> Self {
        if project.join(".specify").is_dir() { Self::Speckit } else { Self::Standalone }
    }

    /// Writes those files of the scaffold that `project` does not have yet. Fails if the project
    /// already has a pipeline file.
    ///
    /// Returns the path of each file of the scaffold, and whether this call created it.
    pub fn write(self, project: &Path) -> Result<Vec<(PathBuf, bool)>> {
        if let Some(file) = paths::find_pipeline_file(project) {
            return Err(Error::conflict(format!("{file} exists already"))
                .hint("run `cybervisor validate` to check it, or move it away first"));
        }
        fs::require_inside(project, &project.join(GUIDANCE_DIR))?;

        let mut files = Vec::new();
        for (stage, guidance) in self.guidance_by_stage() {
            let path = guidance_path(stage);
            let was_created = write_if_missing(project, &path, guidance)?;
            files.push((path.into(), was_created));
        }
        // The pipeline file is written last, so that an `init` that fails can be run again.
        let was_created = write_if_missing(project, PIPELINE_FILE, self.pipeline_yaml())?;
        files.push((PIPELINE_FILE.into(), was_created));
        Ok(files)
    }

    fn pipeline_yaml(self) -> &'static str {
        match self {
            Self::Standalone => include_str!("standalone.yaml"),
            Self::Speckit => include_str!("speckit.yaml"),
        }
    }

    /// Returns the name of each stage that has a guidance file, and the content of that file.
    fn guidance_by_stage(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Standalone => &[
                ("Specify", include_str!("specify.md")),
                ("Review Spec", REVIEW_SPEC_GUIDANCE),
                ("Plan", include_str!("plan.md")),
                ("Tasks", include_str!("tasks.md")),
                ("Review Code", REVIEW_CODE_GUIDANCE),
                ("Verify", VERIFY_GUIDANCE),
            ],
            Self::Speckit => &[
                ("Review Spec", REVIEW_SPEC_GUIDANCE),
                ("Review Code", REVIEW_CODE_GUIDANCE),
                ("Verify E2E", VERIFY_GUIDANCE),
            ],
        }
    }
}

/// Writes a file into `project` unless something exists at its path. Returns whether it wrote it.
fn write_if_missing(project: &Path, path: &str, content: &str) -> Result<bool> {
    if project.join(path).symlink_metadata().is_ok() {
        return Ok(false);
    }
    let files = SkillFiles::default().with_file(path, content);
    fs::write_files(project, &files, FileAccess::Writable)?;
    Ok(true)
}
