//! The workspace tool.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::tool::{Desk, Effect, Tool};
use crate::error::Result;
use crate::model::brief::Catalog;
use crate::model::tool;
use crate::ops::apis::{Allowed, ListApis};
use crate::ops::workspace as ops;

#[derive(Deserialize, JsonSchema)]
pub struct GetWorkspace {}

impl Tool for GetWorkspace {
    const NAME: &'static str = tool::GET_WORKSPACE;
    const DESCRIPTION: &'static str =
        "Show this workspace's identity, your role with its instructions, its skills and its APIs.";
    const EFFECT: Effect = Effect::Reads;

    async fn call(self, desk: &Desk<'_>) -> Result<Value> {
        let workspace = desk.client.call(ops::GetWorkspace).await?;
        let catalog = Catalog::within_budget(&workspace.skills);
        let (skills, unlisted) = (catalog.offered(), catalog.unlisted);
        let skills: Vec<_> = skills
            .map(|skill| json!({"name": skill.name, "description": skill.description}))
            .collect();
        let apis = desk
            .client
            .call(ListApis)
            .await?
            .into_iter()
            .filter(|api| api.allows != Allowed::Nothing);
        let apis = Vec::from_iter(
            apis.map(|api| json!({"name": api.name, "title": api.title, "allows": api.allows})),
        );
        Ok(json!({
            "id": workspace.id,
            "role": workspace.role,
            "skills": skills,
            "unlisted_skills": unlisted,
            "apis": apis,
        }))
    }
}
