//! `cyborgy completions`.

use clap::Args;
use clap_complete::Shell;

use crate::cli::{ENTRY_POINTS, Ui};
use crate::error::Result;

#[derive(Debug, Args)]
pub struct CompletionsArgs {
    /// The shell
    shell: Shell,
    /// Only for this entry point, as a shell that loads one file for each command needs
    #[arg(long = "for", value_name = "NAME", value_parser = ENTRY_POINTS.map(|(program, profile)| program.name(profile)))]
    entry_point: Option<String>,
}

pub fn run(args: CompletionsArgs, ui: &Ui) -> Result<()> {
    for (program, profile) in ENTRY_POINTS {
        let name = program.name(profile);
        if args.entry_point.as_ref().is_none_or(|wanted| wanted == name) {
            // With a hyphen in the name, clap's script for bash cannot find its own subcommands.
            let stand_in =
                if args.shell == Shell::Bash { name.replace('-', "_") } else { name.to_owned() };
            let mut script = Vec::new();
            clap_complete::generate(
                args.shell,
                &mut program.command(profile),
                &stand_in,
                &mut script,
            );
            let script = String::from_utf8_lossy(&script)
                .replace(&format!("default {stand_in}\n"), &format!("default {name}\n"));
            ui.line(script.trim_end())?;
        }
    }
    Ok(())
}
