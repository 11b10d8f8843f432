//! PI takes skills through a flag, and all else through an extension.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::driver::{Approval, Driver, Options};
use super::native::Native;
use super::probe::{Framing, Probe, items};
use super::protocol::PiRpc;
use super::{Agent, Args, Invocation, Kit, ModelSource, SKILLS_DIR, SourceKind, usual_provider};
use crate::error::Result;
use crate::model::models::Model;
use crate::model::skill::Files;
use crate::model::{brief, tool};
use crate::sys::env::Env;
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
    driver: Driver {
        args: driven_args,
        unset: &[],
        protocol: |options| PiRpc::start(options, usual_provider(&options.model)),
        reclassify: Driver::AS_REPORTED,
        providers: &[],
        transcripts: Some(|env| Ok(home(env)?.join("sessions"))),
    },
    native: Native {
        user_config: |env| Ok(vec![home(env)?.join("mcp.json")]),
        project_config: &[".pi/mcp.json"],
        project_skills: ".pi/skills",
        table: "mcpServers",
        entry,
        needs_entry: false,
        settle: None,
    },
    speckit: "/speckit.",
    models: &[ModelSource {
        label: "get_available_models over RPC",
        kind: SourceKind::Scriptable,
        read: models,
    }],
    usage: None,
};

const APPEND: &str = "--append-system-prompt";

/// A cybo's prompt goes by `--append-system-prompt`, and the rest through the extension. That flag
/// makes PI drop the user's `APPEND_SYSTEM.md`, so the extension then puts it back.
fn equip(kit: &Kit<'_>, args: Args) -> Result<Invocation> {
    let has_persona = !kit.persona.is_empty();
    let launch = json!({
        "name": kit.mcp.name,
        "server": entry(&kit.mcp.command, &kit.mcp.args),
        "prompt": brief::join([brief::MEMORY_GUIDE, &kit.notes, &kit.catalog.remainder(), &kit.role]),
        "restoreAppendFrom": (has_persona && !args.has(&[
            APPEND
        ])).then_some(fs::utf8(&home(kit.env)?)?),
        "isDriven": kit.driven.is_some(),
        "asks": kit.driven.is_some_and(|options| options.approval == Approval::Ask),
        "preApproved": tool::PRE_APPROVED,
    });
    let files = Files::default()
        .with("cyborgy.mjs", include_str!("extension.mjs"))
        .with("launch.json", launch.to_string());
    let overlay =
        (kit.publish)(if has_persona { files.with("persona.md", &*kit.persona) } else { files })?;
    let overlay = fs::utf8(&overlay)?;

    let mut ours = vec!["--extension".to_owned(), format!("{overlay}/cyborgy.mjs")];
    if has_persona {
        ours.extend([APPEND.to_owned(), format!("{overlay}/persona.md")]);
    }
    if !kit.catalog.listed.is_empty() {
        ours.extend(["--skill".to_owned(), fs::utf8(&kit.plugin.join(SKILLS_DIR))?.to_owned()]);
    }
    Ok(Invocation::new(ours, args))
}

fn home(env: &Env) -> Result<PathBuf> {
    env.folder("PI_CODING_AGENT_DIR", ".pi/agent")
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

fn driven_args(options: &Options) -> Result<Vec<String>> {
    let mut args = vec!["--mode".to_owned(), "rpc".to_owned()];
    let mut add = |name: &str, value: &str| args.extend([name.to_owned(), value.to_owned()]);
    match (usual_provider(&options.model), &options.model.model) {
        (Some(provider), Some(model)) => {
            add("--provider", provider);
            add("--model", model);
        }
        // The newer PI refuses a provider alone. This takes the user's default if it is among them.
        (Some(provider), None) => add("--models", &format!("{provider}/**")),
        (None, Some(model)) => add("--model", model),
        (None, None) => {}
    }
    options.thinking.into_iter().for_each(|level| add("--thinking", level.name("off")));
    options.resume.iter().for_each(|id| add("--session", id));
    args.extend(options.ephemeral.then(|| "--no-session".to_owned()));
    Ok(args)
}
