//! Implements `cyborgy completions`, which prints shell completion scripts.

use clap::Args;
use clap_complete::Shell;

use crate::cli::{ENTRY_POINTS, Ui, manuals};
use crate::error::Result;

#[derive(Debug, Args)]
pub struct CompletionsArgs {
    /// The shell
    shell: Shell,
    /// Only for this entry point, as a shell that loads one file for each command needs
    #[arg(
        long = "for",
        value_name = "NAME",
        value_parser = ENTRY_POINTS.map(|(program, profile)| program.name(profile)),
    )]
    entry_point: Option<String>,
}

/// Prints the completion script of every entry point (each command that this binary can run as), or
/// only of the entry point that `--for` selects.
pub fn run(args: CompletionsArgs, ui: &Ui) -> Result<()> {
    for (program, profile) in ENTRY_POINTS {
        let name = program.name(profile);
        let is_selected = args.entry_point.as_ref().is_none_or(|selected| selected == name);
        if is_selected {
            let script = manuals::completion_script(args.shell, program.command(profile));
            ui.line(script.trim_end())?;
        }
    }
    Ok(())
}
