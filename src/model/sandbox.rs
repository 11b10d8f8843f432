//! Defines what a user can choose about the sandbox, which confines an unattended agent.

use serde::{Deserialize, Serialize};

use super::{limits, text};
use crate::error::{Error, Result};

/// The user's changes to the default sandbox.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SandboxSettings {
    /// Whether `--no-sandbox` was given.
    #[serde(rename = "disabled")]
    pub is_disabled: bool,
    /// Whether the work is refused if the sandbox is off, or if the kernel cannot enforce it.
    #[serde(rename = "required")]
    pub is_required: bool,
    /// The further paths that may be written. Each may be relative, or start with `~`.
    pub write: Vec<String>,
    /// The paths that may be read although the sandbox would hide them.
    pub read: Vec<String>,
}

impl SandboxSettings {
    /// Adds all that `other` asks for to these settings.
    pub fn merge(&mut self, other: &Self) {
        self.is_disabled |= other.is_disabled;
        self.is_required |= other.is_required;
        for (paths, other_paths) in [(&mut self.write, &other.write), (&mut self.read, &other.read)]
        {
            for path in other_paths {
                if !paths.contains(path) {
                    paths.push(path.clone());
                }
            }
        }
    }

    /// Fails if there are too many paths, or if one of them is not valid.
    pub fn validate(&self) -> Result<()> {
        limits::SANDBOX_PATHS.check(self.write.len() + self.read.len())?;
        for path in self.write.iter().chain(&self.read) {
            parse_path(path)?;
        }
        Ok(())
    }

    /// Fails if the settings ask for anything. It is for an agent that asks before it acts, and so
    /// has no sandbox to which they could apply.
    pub fn ensure_unset(&self) -> Result<()> {
        if *self == Self::default() {
            return Ok(());
        }
        Err(Error::usage("an agent that asks for approval has no sandbox to change")
            .hint("leave the sandbox's settings as they are, or allow every tool without asking")
            .hint("`--allow-write` and `--no-sandbox` need `--approve all`"))
    }
}

/// Checks a path that the user has given for the sandbox, and returns it.
pub fn parse_path(path: &str) -> Result<String> {
    limits::PATH_BYTES.check(path.len())?;
    text::reject_nul(path)?;
    if path.trim().is_empty() {
        return Err(Error::usage("the path is empty").hint("name a file or a folder"));
    }
    // Taken literally, such a path would allow nothing of what the user means.
    let needs_shell = path.contains(['*', '$']) || (path.starts_with('~') && !is_in_home(path));
    if needs_shell {
        let message = format!("`{path}` has a pattern or a variable, which is not expanded here");
        return Err(Error::usage(message).hint("name the folder itself, as in `~/.cache/tool`"));
    }
    Ok(path.to_owned())
}

/// Returns whether `path` starts with the `~` that stands for the user's home.
fn is_in_home(path: &str) -> bool {
    path == "~" || path.starts_with("~/")
}
