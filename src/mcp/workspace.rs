//! The workspace tool.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::tool::{Desk, Effect, Tool};
use crate::error::Result;
use crate::model::brief::Catalog;
use crate::model::tool;
use crate::ops::workspace as ops;

#[derive(Deserialize, JsonSchema)]
pub struct GetWorkspace {}

impl Tool for GetWorkspace {
    const NAME: &'static str = tool::GET_WORKSPACE;
    const DESCRIPTION: &'static str =
        "Show this workspace's identity, your role with its instructions, and its skills.";
    const EFFECT: Effect = Effect::Reads;

    async fn call(self, desk: &Desk<'_>) -> Result<Value> {
        let workspace = desk.client.call(ops::GetWorkspace).await?;
        let catalog = Catalog::within_budget(&workspace.skills);
        let (skills, unlisted) = (catalog.offered(), catalog.unlisted);
        let skills: Vec<_> = skills
            .map(|skill| json!({"name": skill.name, "description": skill.description}))
            .collect();
        Ok(
            json!({"id": workspace.id, "role": workspace.role, "skills": skills, "unlisted_skills": unlisted}),
        )
    }
}
