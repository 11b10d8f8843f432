//! PI takes skills through a flag, and all else through an extension.

use serde_json::{Value, json};

use super::native::Native;
use super::probe::{Framing, Probe, items};
use super::{Agent, Args, Invocation, Kit, ModelSource, SKILLS_DIR, SourceKind};
use crate::error::Result;
use crate::model::models::Model;
use crate::model::skill::Files;
use crate::sys::fs;

pub static AGENT: Agent = Agent {
    name: "pi",
    title: "PI",
    install: "npm install -g @earendil-works/pi-coding-agent",
    plain_commands: &[
        "-v",
        "auth",
        "config",
        "install",
        "list",
        "mcp",
        "remove",
        "uninstall",
        "update",
    ],
    folder_options: &[],
    equip,
    native: Native {
        user_config: |env| {
            Ok(vec![env.folder("PI_CODING_AGENT_DIR", ".pi/agent")?.join("mcp.json")])
        },
        project_config: &[".pi/mcp.json"],
        project_skills: ".pi/skills",
        table: "mcpServers",
        entry,
        needs_entry: false,
    },
    models: &[ModelSource {
        label: "get_available_models over RPC",
        kind: SourceKind::Scriptable,
        read: models,
    }],
    usage: None,
};

/// The extension adds the prompt too, as `--append-system-prompt` would drop the user's own file.
fn equip(kit: &Kit<'_>, args: Args) -> Result<Invocation> {
    let launch = json!({"name": kit.mcp.name, "server": entry(&kit.mcp.command, &kit.mcp.args), "prompt": kit.prompt_beside_plugin()});
    let overlay = (kit.publish)(
        Files::default()
            .with("cyborgy.mjs", include_str!("extension.mjs"))
            .with("launch.json", launch.to_string()),
    )?;
    let mut ours = vec!["--extension".to_owned(), format!("{}/cyborgy.mjs", fs::utf8(&overlay)?)];
    if !kit.catalog.listed.is_empty() {
        ours.extend(["--skill".to_owned(), fs::utf8(&kit.plugin.join(SKILLS_DIR))?.to_owned()]);
    }
    Ok(Invocation::new(ours, args))
}

/// Without `direct`, the model could reach our tools only by writing code.
fn entry(command: &str, args: &[String]) -> Value {
    json!({"command": command, "args": args, "exposure": "direct"})
}

fn models(probe: &Probe<'_>) -> Result<Vec<Model>> {
    let mut pipe = probe.pipe(&["--mode", "rpc", "--no-session"], Framing::Lines)?;
    pipe.send(&json!({"id": "models", "type": "get_available_models"}));
    let answer = pipe.receive(|message| message["id"] == "models")?;
    let model = |model: &Value| {
        let provider = model["provider"].as_str()?;
        let id = format!("{provider}/{}", model["id"].as_str()?);
        Some(Model {
            provider: Some(provider.to_owned()),
            ..Model::new(&id, model["name"].as_str())
        })
    };
    Ok(items(&answer["data"]["models"]).filter_map(model).collect())
}
