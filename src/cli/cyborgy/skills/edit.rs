//! Implements `cyborgy skills pull` and `cyborgy skills push`, for editing a skill in a folder.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use crate::cli::ui::{OutputFormat, Ui};
use crate::client::AppContext;
use crate::error::Result;
use crate::model::name::Name;
use crate::ops::skills::{GetSkill, SaveOutcome, SaveSkill, SkillOrigin};
use crate::skills::{MARKER_FILE, checkout};

#[derive(Debug, Args)]
pub struct PullArgs {
    /// The skill's name
    name: Name,
    /// Put it in DIR/NAME
    #[arg(long, default_value = ".")]
    dir: PathBuf,
    /// Take this earlier version; `push --force` then makes it current
    #[arg(long, value_name = "VERSION")]
    at: Option<String>,
    /// Discard edits in the folder that were not pushed
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    format: OutputFormat,
}

#[derive(Debug, Args)]
pub struct PushArgs {
    /// The skill's name
    name: Name,
    /// Read it from DIR/NAME, or else from DIR itself
    #[arg(long, default_value = ".")]
    dir: PathBuf,
    /// Replace the stored version even if it is newer than the one that was pulled
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    format: OutputFormat,
}

/// Copies a version of a stored skill into a folder. The default is the current version.
pub async fn pull(args: PullArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let PullArgs { name, dir, at: requested_version, force, format } = args;
    let history = app.call(GetSkill { name: name.clone() }).await?;
    let version = requested_version.unwrap_or(history.skill.version);
    let files = app.client()?.skill_files(&name, &version).await?;
    let folder = dir.join(name.as_str());
    checkout::write(&folder, &name, &files, force)?;

    let folder = folder.display().to_string();
    ui.status(format!(
        "Pulled {name} {version} into {folder}. Edit it, then run `cyborgy skills push {name}` in \
         that folder."
    ));
    ui.json_if_requested(format, &json!({"name": name, "version": version, "folder": folder}))
}

/// Stores the files in a folder as the new version of a skill.
pub async fn push(args: PushArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let PushArgs { name, dir, force, format } = args;
    let folder = find_skill_folder(dir, &name);
    let base_version = checkout::base_version(&folder, &name)?;
    let skill = checkout::read(&folder)?;
    for reason in &skill.skipped {
        ui.warn(format!("left out: {reason}"));
    }

    let request = SaveSkill {
        name: name.clone(),
        files: (&skill.files).into(),
        origin: SkillOrigin::Edited(base_version),
        force,
    };
    let saved = app.call(request).await?;
    let version = &saved.version;
    checkout::set_base_version(&folder, &name, version)?;
    let message = match saved.change {
        SaveOutcome::Added => {
            format!("Stored {name} {version}. Enable it with `cyborgy skills install {name}`.")
        }
        SaveOutcome::Updated => format!("Pushed {name} {version}."),
        SaveOutcome::Unchanged => format!("{name} has no changes to push."),
    };
    ui.status(message);
    ui.json_if_requested(format, &saved)
}

/// Returns the subfolder of `dir` that is named after the skill, or else `dir` itself.
///
/// A skill may contain a folder with its own name, such as a package. So if `dir` has the marker
/// file of a pulled skill, `dir` is chosen even when there is such a subfolder.
fn find_skill_folder(dir: PathBuf, name: &Name) -> PathBuf {
    let subfolder = dir.join(name.as_str());
    if subfolder.is_dir() && !dir.join(MARKER_FILE).exists() { subfolder } else { dir }
}
