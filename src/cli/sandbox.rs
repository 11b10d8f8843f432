//! Defines the options that change the sandbox, which every command for unattended work shares.

use clap::Args;

use crate::error::Result;
use crate::model::sandbox::{self, SandboxSettings};

#[derive(Debug, Default, PartialEq, Args)]
pub struct SandboxArgs {
    /// Let the sandboxed agent and its commands write here too; repeat it for more
    #[arg(long, value_name = "PATH", value_parser = sandbox::parse_path)]
    allow_write: Vec<String>,
    /// Let the agent and its commands read and write all that you can
    #[arg(long, conflicts_with = "allow_write")]
    no_sandbox: bool,
}

impl SandboxArgs {
    pub fn to_settings(&self) -> Result<SandboxSettings> {
        let settings = SandboxSettings {
            is_disabled: self.no_sandbox,
            write: self.allow_write.clone(),
            ..SandboxSettings::default()
        };
        settings.validate()?;
        Ok(settings)
    }
}
