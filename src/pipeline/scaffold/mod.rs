//! The pipelines that come with the program, and `init`, which puts one into a project.

use std::path::{Path, PathBuf};

use clap::ValueEnum;

use super::source::{self, PIPELINE_FILE};
use crate::error::{Error, Result};
use crate::model::skill::SkillFiles;
use crate::sys::fs::{self, FileAccess};

pub const GUIDANCE_DIR: &str = ".cybervisor/contracts/prompts";
pub const DEFAULT_PIPELINE: &str = include_str!("default.yaml");

const REVIEW_SPEC: (&str, &str) = ("Review Spec", include_str!("review-spec.md"));
const REVIEW_CODE: (&str, &str) = ("Review Code", include_str!("review-code.md"));
const VERIFY: &str = include_str!("verify.md");

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Scaffold {
    /// Stages hand each other the specification and the plan
    #[value(alias = "simple")]
    Standalone,
    /// Stages run the commands of Spec Kit
    Speckit,
}

pub fn guidance_path(stage: &str) -> String {
    format!("{GUIDANCE_DIR}/{stage}.md")
}

impl Scaffold {
    pub fn detect(project: &Path) -> Self {
        if project.join(".specify").is_dir() { Self::Speckit } else { Self::Standalone }
    }

    /// Writes the files that the project lacks, and answers each path and whether it is new.
    pub fn write(self, project: &Path) -> Result<Vec<(PathBuf, bool)>> {
        if let Some(file) = source::find_pipeline_file(project) {
            return Err(Error::conflict(format!("{file} exists already"))
                .hint("run `cybervisor validate` to check it, or move it away first"));
        }
        let (pipeline, guidance): (_, &[_]) = match self {
            Self::Standalone => (
                include_str!("standalone.yaml"),
                &[
                    ("Specify", include_str!("specify.md")),
                    REVIEW_SPEC,
                    ("Plan", include_str!("plan.md")),
                    ("Tasks", include_str!("tasks.md")),
                    REVIEW_CODE,
                    ("Verify", VERIFY),
                ],
            ),
            Self::Speckit => {
                (include_str!("speckit.yaml"), &[REVIEW_SPEC, REVIEW_CODE, ("Verify E2E", VERIFY)])
            }
        };
        fs::require_inside(project, &project.join(GUIDANCE_DIR))?;
        // The pipeline comes last, so that an `init` which fails can be run again.
        let files = guidance
            .iter()
            .map(|(stage, text)| (guidance_path(stage), *text))
            .chain([(PIPELINE_FILE.to_owned(), pipeline)]);
        let write = |(path, text): (String, &str)| {
            let is_new = project.join(&path).symlink_metadata().is_err();
            if is_new {
                fs::write_files(
                    project,
                    &SkillFiles::default().with_file(&path, text),
                    FileAccess::Writable,
                )?;
            }
            Ok((path.into(), is_new))
        };
        files.map(write).collect()
    }
}
