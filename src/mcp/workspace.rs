//! Defines the tool that describes the current workspace to an agent.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::tool::{Tool, ToolContext, ToolEffect};
use crate::error::Result;
use crate::model::tool_names;
use crate::ops::apis::{ApiPermission, ListApis};
use crate::prompt::brief::SkillCatalog;

#[derive(Deserialize, JsonSchema)]
pub struct GetWorkspace {}

impl Tool for GetWorkspace {
    const NAME: &'static str = tool_names::GET_WORKSPACE;
    const DESCRIPTION: &'static str =
        "Show this workspace's identity, your role with its instructions, its skills and its APIs.";
    const EFFECT: ToolEffect = ToolEffect::ReadOnly;

    async fn call(self, context: &ToolContext<'_>) -> Result<Value> {
        let workspace = context.workspace().await?;
        let catalog = SkillCatalog::within_budget(&workspace.skills);
        let skills: Vec<_> = catalog
            .model_invocable()
            .map(|skill| json!({"name": skill.name, "description": skill.description}))
            .collect();

        let all_apis = context.client.call(ListApis).await?;
        let apis: Vec<_> = all_apis
            .into_iter()
            .filter(|api| api.allows != ApiPermission::Nothing)
            .map(|api| json!({"name": api.name, "title": api.title, "allows": api.allows}))
            .collect();

        Ok(json!({
            "id": workspace.id,
            "role": workspace.role,
            "skills": skills,
            "unlisted_skills": catalog.unlisted,
            "apis": apis,
        }))
    }
}
