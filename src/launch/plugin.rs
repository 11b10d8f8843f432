//! Builds the plugin, which is the overlay that holds a workspace's skills. An overlay is a
//! generated folder, outside the repository, that an agent is given at launch.

use std::path::PathBuf;

use serde_json::json;

use super::overlay::OverlayStore;

use crate::agent::{PLUGIN_NAME, SKILLS_DIR};
use crate::client::{AppContext, BackendClient};
use crate::error::Result;
use crate::model::skill::{ActiveSkill, SKILL_MD, SkillFiles};
use crate::model::text;
use crate::ops::workspace::{Briefing, GetBriefing};
use crate::prompt::brief::SkillCatalog;
use crate::sys::dirs::Dirs;

/// The path of the manifest inside a plugin.
const PLUGIN_MANIFEST_FILE: &str = ".claude-plugin/plugin.json";
const CYBORGY_VERSION: &str = env!("CARGO_PKG_VERSION");

/// Fetches the current skill catalog and builds the plugin with its listed skills, which is the
/// expensive part of a launch. Returns the plugin's folder and the catalog.
pub async fn sync_skills(app: &AppContext) -> Result<(PathBuf, SkillCatalog)> {
    let client = app.client()?;
    let Briefing { catalog, .. } = client.call_and_cache(GetBriefing).await?;
    let overlays = OverlayStore::new(&app.dirs, &client.caller.workspace.id)?;
    let plugin_dir = build_plugin(&client, &overlays, &catalog.listed).await?;
    overlays.collect_garbage();
    Ok((plugin_dir, catalog))
}

/// Writes one skill into an overlay of its own, and returns the skill's folder.
pub async fn materialize_skill(
    client: &BackendClient<'_>,
    dirs: &Dirs,
    skill: &ActiveSkill,
) -> Result<PathBuf> {
    let overlays = OverlayStore::new(dirs, &client.caller.workspace.id)?;
    let plugin_dir = build_plugin(client, &overlays, std::slice::from_ref(skill)).await?;
    overlays.collect_garbage();
    Ok(plugin_dir.join(SKILLS_DIR).join(skill.name.as_str()))
}

/// Returns the folder of a plugin that holds `skills`, and builds it if it does not exist.
///
/// The folder is named after the skills' versions, so a launch that finds it in the cache does not
/// have to read any skill.
pub(super) async fn build_plugin(
    client: &BackendClient<'_>,
    overlays: &OverlayStore,
    skills: &[ActiveSkill],
) -> Result<PathBuf> {
    let names_and_versions = skills.iter().flat_map(|skill| [skill.name.as_str(), &skill.version]);
    let digest = text::short_digest(names_and_versions.chain([CYBORGY_VERSION]));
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
    for ActiveSkill { name, version, .. } in skills {
        let files = client.skill_files(name, version).await?;
        let files = files
            .normalized(name)
            .map_err(|error| error.with_context(format!("skill `{name}`")))?;
        draft.add(&format!("{SKILLS_DIR}/{name}"), &files)?;
    }
    draft.commit(overlay)
}
