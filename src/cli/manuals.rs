//! Completions and manual pages, made from the grammar of the entry points.

use clap::Command;
use clap_complete::Shell;

use super::{ENTRY_POINTS, entry_points};
use crate::error::{Error, Result};
use crate::model::skill::SkillFiles;

pub fn completion_script(shell: Shell, mut command: Command) -> String {
    let name = command.get_name().to_owned();
    // With a hyphen in the name, clap's script for bash cannot find its own subcommands.
    let stand_in = if shell == Shell::Bash { name.replace('-', "_") } else { name.clone() };
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, &stand_in, &mut script);
    String::from_utf8_lossy(&script)
        .replace(&format!("default {stand_in}\n"), &format!("default {name}\n"))
}

/// All of them, at the paths under a prefix where shells and `man` look.
pub fn generate_files() -> Result<SkillFiles> {
    let mut files = SkillFiles::default();
    for (program, profile) in ENTRY_POINTS {
        let name = program.name(profile);
        for (shell, path) in [
            (Shell::Bash, format!("share/bash-completion/completions/{name}")),
            (Shell::Zsh, format!("share/zsh/site-functions/_{name}")),
            (Shell::Fish, format!("share/fish/vendor_completions.d/{name}.fish")),
        ] {
            files = files.with_file(&path, completion_script(shell, program.command(profile)));
        }
    }
    entry_points().into_iter().try_fold(files, |files, command| {
        let mut command = command.disable_help_subcommand(true);
        command.build();
        with_pages(files, &command)
    })
}

/// `cyborgy mcp` would have the page of `cyborgy-mcp`. That comes later, and so replaces it.
fn with_pages(files: SkillFiles, command: &Command) -> Result<SkillFiles> {
    let (page, mut text) = (
        clap_mangen::Man::new(command.clone())
            .source(concat!("Cyborgy ", env!("CARGO_PKG_VERSION"))),
        Vec::new(),
    );
    page.render(&mut text).map_err(|error| Error::failed(error.to_string()))?;
    let files = files.with_file(&format!("share/man/man1/{}", page.get_filename()), text);
    command.get_subcommands().filter(|below| !below.is_hide_set()).try_fold(files, with_pages)
}
