//! `cyborgy skills pull` and `push`.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use crate::backend::AppContext;
use crate::cli::ui::{OutputFormat, Ui};
use crate::error::Result;
use crate::model::name::Name;
use crate::ops::skills::{GetSkill, SaveOutcome, SaveSkill, SkillOrigin};
use crate::skills::checkout;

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

pub async fn pull(
    PullArgs { name, dir, at, force, format }: PullArgs,
    site: &AppContext,
    ui: &Ui,
) -> Result<()> {
    let current = site.call(GetSkill { name: name.clone() }).await?.skill.version;
    let version = at.unwrap_or(current);
    let files = site.client()?.skill_files(&name, &version).await?;
    let folder = dir.join(name.as_str());
    checkout::write(&folder, &name, &files, force)?;

    let folder = folder.display().to_string();
    ui.status(format!(
        "Pulled {name} {version} into {folder}. Edit it, then run `cyborgy skills push {name}` in \
         that folder."
    ));
    ui.json_if_requested(format, &json!({"name": name, "version": version, "folder": folder}))
}

pub async fn push(
    PushArgs { name, dir, force, format }: PushArgs,
    site: &AppContext,
    ui: &Ui,
) -> Result<()> {
    // A skill may hold a folder of its own name, such as a package.
    let below = dir.join(name.as_str());
    let folder =
        if below.is_dir() && !dir.join(checkout::MARKER_FILE).exists() { below } else { dir };
    let basis = SkillOrigin::Edited(checkout::base_version(&folder, &name)?);
    let skill = checkout::read(&folder)?;
    skill.skipped.iter().for_each(|reason| ui.warn(format!("left out: {reason}")));

    let saved = site
        .call(SaveSkill { name: name.clone(), files: (&skill.files).into(), origin: basis, force })
        .await?;
    checkout::set_base_version(&folder, &name, &saved.version)?;
    ui.status(match saved.change {
        SaveOutcome::Added => format!(
            "Stored {name} {}. Enable it with `cyborgy skills install {name}`.",
            saved.version
        ),
        SaveOutcome::Updated => format!("Pushed {name} {}.", saved.version),
        SaveOutcome::Unchanged => format!("{name} has no changes to push."),
    });
    ui.json_if_requested(format, &saved)
}
