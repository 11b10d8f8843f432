//! Builds the plugin, which is the overlay that holds a workspace's skills. An overlay is a
//! generated folder, outside the repository, that an agent is given at launch.

use std::path::PathBuf;

use serde_json::json;

use super::overlay::OverlayStore;

use crate::agent::{PLUGIN_NAME, SKILLS_DIR};
use crate::client::BackendClient;
use crate::error::{Error, Result};
use crate::model::skill::{ActiveSkill, SKILL_MD, SkillFiles};
use crate::model::text;
use crate::skills;
use crate::sys::dirs::Dirs;

/// The path of the manifest inside a plugin.
const PLUGIN_MANIFEST_FILE: &str = ".claude-plugin/plugin.json";
const CYBORGY_VERSION: &str = env!("CARGO_PKG_VERSION");

/// Writes one skill into an overlay of its own, and returns the skill's folder.
pub async fn materialize_skill(
    client: &BackendClient<'_>,
    dirs: &Dirs,
    skill: &ActiveSkill,
) -> Result<PathBuf> {
    let overlays = OverlayStore::new(dirs, &client.caller.workspace.id)?;
    let plugin_dir = build_plugin(client, &overlays, std::slice::from_ref(skill), &[]).await?;
    overlays.collect_garbage();
    Ok(plugin_dir.join(SKILLS_DIR).join(skill.name.as_str()))
}

/// Returns the folder of a plugin that holds `skills`, and builds it if it does not exist.
/// `agent_keys` are the keys of a front matter that the agent understands beyond the specification.
///
/// The folder is named after the skills' versions, so a launch that finds it in the cache does not
/// have to read any skill.
pub(super) async fn build_plugin(
    client: &BackendClient<'_>,
    overlays: &OverlayStore,
    skills: &[ActiveSkill],
    agent_keys: &[&str],
) -> Result<PathBuf> {
    let names_and_versions = skills.iter().flat_map(|skill| [skill.name.as_str(), &skill.version]);
    let digest = text::short_digest(
        names_and_versions.chain(agent_keys.iter().copied()).chain([CYBORGY_VERSION]),
    );
    let required_files = skills
        .iter()
        .map(|skill| format!("{SKILLS_DIR}/{}/{SKILL_MD}", skill.name))
        .chain([PLUGIN_MANIFEST_FILE.to_owned()]);
    let overlay = overlays.acquire(&format!("plugin-{digest}"), required_files)?;
    if overlay.exists() {
        return Ok(overlay);
    }

    let draft = overlays.new_draft()?;
    let manifest = json!({
        "name": PLUGIN_NAME,
        "version": CYBORGY_VERSION,
        "description": "The skills of this workspace",
    });
    let manifest_files =
        SkillFiles::default().with_file(PLUGIN_MANIFEST_FILE, manifest.to_string());
    let plugin_root = "";
    draft.add(plugin_root, &manifest_files)?;
    for skill in skills {
        let folder = format!("{SKILLS_DIR}/{}", skill.name);
        let files = read_files(client, skill).await?;
        let files = files
            .normalized(&skill.name, &overlay.join(&folder), agent_keys)
            .map_err(|error| error.with_context(format!("skill `{}`", skill.name)))?;
        draft.add(&folder, &files)?;
    }
    draft.commit(overlay)
}

/// Returns the files of `skill`, from its local folder or else from the store.
async fn read_files(client: &BackendClient<'_>, skill: &ActiveSkill) -> Result<SkillFiles> {
    let Some(source) = &skill.source else {
        return client.skill_files(&skill.name, &skill.version).await;
    };
    let files = skills::read_local(source)?.files;
    if files.version() != skill.version {
        return Err(
            Error::conflict(format!("{source} changed while it was read")).hint("try again")
        );
    }
    Ok(files)
}
