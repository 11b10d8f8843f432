//! Generates shell completions and manual pages from the clap definitions of the entry points.

use clap::Command;
use clap_complete::Shell;

use super::{ENTRY_POINTS, entry_points};
use crate::error::{Error, Result};
use crate::model::skill::SkillFiles;

/// Returns the script that completes `command` in `shell`.
pub fn completion_script(shell: Shell, mut command: Command) -> String {
    let name = command.get_name().to_owned();
    // If the program's name has a hyphen, clap's script for bash cannot find its own subcommands.
    // The script is therefore generated for a name with underscores, and the real name is put back
    // in the lines that register the completion.
    let script_name = if shell == Shell::Bash { name.replace('-', "_") } else { name.clone() };
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, &script_name, &mut script);
    String::from_utf8_lossy(&script)
        .replace(&format!("default {script_name}\n"), &format!("default {name}\n"))
}

/// Returns all the completion scripts and manual pages. Their paths are relative to an installation
/// prefix, and follow the layout that shells and `man` search. [`SkillFiles`] serves here only as a
/// map from paths to contents.
pub fn generate_files() -> Result<SkillFiles> {
    let mut files = SkillFiles::default();
    for (program, profile) in ENTRY_POINTS {
        let name = program.name(profile);
        let script_paths = [
            (Shell::Bash, format!("share/bash-completion/completions/{name}")),
            (Shell::Zsh, format!("share/zsh/site-functions/_{name}")),
            (Shell::Fish, format!("share/fish/vendor_completions.d/{name}.fish")),
        ];
        for (shell, path) in script_paths {
            let script = completion_script(shell, program.command(profile));
            files = files.with_file(&path, script);
        }
    }
    for command in entry_points() {
        let mut command = command.disable_help_subcommand(true);
        command.build();
        files = add_man_pages(files, &command)?;
    }
    Ok(files)
}

/// Adds the manual pages of `command` and of all its visible subcommands to `files`.
///
/// The page of `cyborgy mcp` has the same file name as the page of `cyborgy-mcp`. The page of
/// `cyborgy-mcp` is generated later, so that is the one that is kept.
fn add_man_pages(mut files: SkillFiles, command: &Command) -> Result<SkillFiles> {
    let source = concat!("Cyborgy ", env!("CARGO_PKG_VERSION"));
    let page = clap_mangen::Man::new(command.clone()).source(source);
    let mut content = Vec::new();
    page.render(&mut content)
        .map_err(|error| Error::failed(error.to_string()).with_source(error))?;
    files = files.with_file(&format!("share/man/man1/{}", page.get_filename()), content);
    for subcommand in command.get_subcommands() {
        if !subcommand.is_hide_set() {
            files = add_man_pages(files, subcommand)?;
        }
    }
    Ok(files)
}
