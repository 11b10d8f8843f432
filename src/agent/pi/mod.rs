//! PI takes skills through a flag, and all else through an extension.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::driver::{ApprovalPolicy, Driver, DriverOptions};
use super::native_config::NativeConfig;
use super::probe::{Framing, Probe, array_items};
use super::protocol::PiRpc;
use super::{
    Agent, AgentArgs, Invocation, LaunchContext, ModelSource, ModelSourceKind, SKILLS_DIR,
    canonical_provider,
};
use crate::error::Result;
use crate::model::model_catalog::Model;
use crate::model::skill::SkillFiles;
use crate::model::{brief, tool_names};
use crate::sys::env::Env;
use crate::sys::fs;

pub static AGENT: Agent = Agent {
    name: "pi",
    display_name: "PI",
    install_command: "npm install -g @earendil-works/pi-coding-agent",
    passthrough_commands: &[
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
    build_invocation: equip,
    driver: Driver {
        build_args: driven_args,
        auto_approve_env_vars: &[],
        new_protocol: |options| PiRpc::start(options, canonical_provider(&options.model)),
        reclassify_outcome: Driver::KEEP_OUTCOME,
        providers: &[],
        transcripts_dir: Some(|env| Ok(home(env)?.join("sessions"))),
    },
    native_config: NativeConfig {
        user_config_paths: |env| Ok(vec![home(env)?.join("mcp.json")]),
        project_config_paths: &[".pi/mcp.json"],
        project_skills_dir: ".pi/skills",
        mcp_table_key: "mcpServers",
        build_mcp_entry: entry,
        needs_registration: false,
        sync_home: None,
    },
    speckit_prefix: "/speckit.",
    model_sources: &[ModelSource {
        label: "get_available_models over RPC",
        kind: ModelSourceKind::Scriptable,
        read: models,
    }],
    usage_source: None,
};

const APPEND: &str = "--append-system-prompt";

/// A cybo's prompt goes by `--append-system-prompt`, and the rest through the extension. That flag
/// makes PI drop the user's `APPEND_SYSTEM.md`, so the extension then puts it back.
fn equip(kit: &LaunchContext<'_>, args: AgentArgs) -> Result<Invocation> {
    let has_persona = !kit.persona.is_empty();
    let launch = json!({
        "name": kit.mcp_server.name,
        "server": entry(&kit.mcp_server.command, &kit.mcp_server.args),
        "prompt": brief::join_sections([brief::MEMORY_GUIDE, &kit.notes, &kit.skill_catalog.truncation_notice(), &kit.role_instructions]),
        "restoreAppendFrom": (has_persona && !args.has_any(&[
            APPEND
        ])).then_some(fs::path_to_str(&home(kit.env)?)?),
        "isDriven": kit.driver_options.is_some(),
        "asks": kit.driver_options.is_some_and(|options| options.approval == ApprovalPolicy::Ask),
        "preApproved": tool_names::PRE_APPROVED,
    });
    let files = SkillFiles::default()
        .with_file("cyborgy.mjs", include_str!("extension.mjs"))
        .with_file("launch.json", launch.to_string());
    let overlay = (kit.publish_overlay)(if has_persona {
        files.with_file("persona.md", &*kit.persona)
    } else {
        files
    })?;
    let overlay = fs::path_to_str(&overlay)?;

    let mut ours = vec!["--extension".to_owned(), format!("{overlay}/cyborgy.mjs")];
    if has_persona {
        ours.extend([APPEND.to_owned(), format!("{overlay}/persona.md")]);
    }
    if !kit.skill_catalog.listed.is_empty() {
        ours.extend([
            "--skill".to_owned(),
            fs::path_to_str(&kit.plugin_dir.join(SKILLS_DIR))?.to_owned(),
        ]);
    }
    Ok(Invocation::new(ours, args))
}

fn home(env: &Env) -> Result<PathBuf> {
    env.var_dir_or_home("PI_CODING_AGENT_DIR", ".pi/agent")
}

/// Without `direct`, the model could reach our tools only by writing code.
fn entry(command: &str, args: &[String]) -> Value {
    json!({"command": command, "args": args, "exposure": "direct"})
}

fn models(probe: &Probe<'_>) -> Result<Vec<Model>> {
    let mut pipe = probe.spawn_piped(&["--mode", "rpc", "--no-session"], Framing::Lines)?;
    pipe.send(&json!({"id": "models", "type": "get_available_models"}));
    let answer = pipe.recv_matching(|message| message["id"] == "models")?;
    let model = |model: &Value| {
        let provider = model["provider"].as_str()?;
        let id = format!("{provider}/{}", model["id"].as_str()?);
        Some(Model {
            provider: Some(provider.to_owned()),
            ..Model::new(&id, model["name"].as_str())
        })
    };
    Ok(array_items(&answer["data"]["models"]).filter_map(model).collect())
}

fn driven_args(options: &DriverOptions) -> Result<Vec<String>> {
    let mut args = vec!["--mode".to_owned(), "rpc".to_owned()];
    let mut add = |name: &str, value: &str| args.extend([name.to_owned(), value.to_owned()]);
    match (canonical_provider(&options.model), &options.model.model) {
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
    options.resume_id.iter().for_each(|id| add("--session", id));
    args.extend(options.ephemeral.then(|| "--no-session".to_owned()));
    Ok(args)
}
