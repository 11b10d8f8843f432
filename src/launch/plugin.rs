//! The overlay that holds skills.

use std::path::PathBuf;

use serde_json::json;

use super::overlay::OverlayStore;
use super::session_overlays;
use crate::agent::{PLUGIN_NAME, SKILLS_DIR};
use crate::backend::{AppContext, BackendClient};
use crate::error::Result;
use crate::model::brief::SkillCatalog;
use crate::model::skill::{ActiveSkill, SKILL_MD, SkillFiles};
use crate::model::text;
use crate::ops::workspace::{Briefing, GetBriefing};
use crate::sys::dirs::Dirs;

/// Builds the plugin with the listed skills, which is the costly part of a launch.
pub async fn sync_skills(site: &AppContext) -> Result<(PathBuf, SkillCatalog)> {
    let client = site.client()?;
    let Briefing { catalog, .. } = match site.backend.remote() {
        Some(remote) => remote.call_and_cache(&client.caller, &GetBriefing).await?,
        None => client.call(GetBriefing).await?,
    };
    let overlays = session_overlays(site, &client.caller.workspace.id)?;
    let plugin = build_plugin(&client, &overlays, &catalog.listed).await?;
    overlays.collect_garbage();
    Ok((plugin, catalog))
}

/// The folder of one skill, in an overlay of its own.
pub async fn materialize_skill(
    client: &BackendClient<'_>,
    dirs: &Dirs,
    skill: &ActiveSkill,
) -> Result<PathBuf> {
    let overlays = OverlayStore::new(dirs, &client.caller.workspace.id)?;
    let plugin = build_plugin(client, &overlays, std::slice::from_ref(skill)).await?;
    overlays.collect_garbage();
    Ok(plugin.join(SKILLS_DIR).join(skill.name.as_str()))
}

/// A plugin that holds `skills`. It is named after their versions, so a warm launch reads none.
pub(super) async fn build_plugin(
    client: &BackendClient<'_>,
    overlays: &OverlayStore,
    skills: &[ActiveSkill],
) -> Result<PathBuf> {
    const MANIFEST: &str = ".claude-plugin/plugin.json";
    const RELEASE: &str = env!("CARGO_PKG_VERSION");
    let versions = skills.iter().flat_map(|skill| [skill.name.as_str(), &skill.version]);
    let name = format!("plugin-{}", text::short_digest(versions.chain([RELEASE])));
    let vital = skills.iter().map(|skill| format!("{SKILLS_DIR}/{}/{SKILL_MD}", skill.name));
    let overlay = overlays.acquire(&name, vital.chain([MANIFEST.to_owned()]))?;
    if overlay.exists() {
        return Ok(overlay);
    }

    let draft = overlays.new_draft()?;
    let manifest = json!({
        "name": PLUGIN_NAME,
        "version": RELEASE,
        "description": "The skills of this workspace",
    });
    draft.add("", &SkillFiles::default().with_file(MANIFEST, manifest.to_string()))?;
    for ActiveSkill { name, version, .. } in skills {
        let files = client.skill_files(name, version).await?;
        let files = files
            .normalized(name)
            .map_err(|error| error.with_context(format!("skill `{name}`")))?;
        draft.add(&format!("{SKILLS_DIR}/{name}"), &files)?;
    }
    draft.commit(overlay)
}
