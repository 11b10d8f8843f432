//! Supports PI, which accepts our skills through a flag. Our MCP server, our prompt and the
//! approvals come from the extension in `extension.mjs`. The extension and its settings are written
//! to an overlay, which is a generated directory in our cache.

mod transcript;

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::agent::driver::{Driver, LiveUsage};
use crate::agent::native_config::NativeConfig;
use crate::agent::native_setup::{NativeSetup, SetupPaths};
use crate::agent::options::DriverOptions;
use crate::agent::probe::{Framing, Probe, array_items};
use crate::agent::protocol::PiRpc;
use crate::agent::state::{self, AgentState, StatePaths};
use crate::agent::{
    Agent, AgentArgs, Invocation, LaunchContext, ModelSource, ModelSourceKind, SKILLS_DIR,
    canonical_provider,
};
use crate::error::Result;
use crate::model::model_catalog::Model;
use crate::model::session::ApprovalPolicy;
use crate::model::skill::SkillFiles;
use crate::model::tool_names;
use crate::prompt::brief;
use crate::sys::env::Env;
use crate::sys::fs;

/// The description of PI.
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
    working_dir_options: &[],
    build_invocation,
    driver: Driver {
        build_args: build_driver_args,
        auto_approve_env_vars: &[],
        new_protocol: |options| PiRpc::start(options, canonical_provider(&options.model)),
        reclassify_outcome: Driver::KEEP_OUTCOME,
        live_usage: LiveUsage::TokensAndCost,
        providers: &[],
    },
    native_config: NativeConfig {
        user_config_paths: |env| Ok(vec![config_dir(env)?.join("mcp.json")]),
        project_config_paths: &[".pi/mcp.json"],
        project_skills_dir: ".pi/skills",
        mcp_table_key: "mcpServers",
        build_mcp_entry,
        needs_registration: false,
        sync_home: None,
    },
    native_setup: NativeSetup {
        user_paths: |env| {
            let paths =
                SetupPaths::new(&config_dir(env)?, &INSTRUCTION_FILES, &["skills"], &["prompts"]);
            paths.with_first_instructions_only().with_shared_skills(env)
        },
        // PI loads a project's skills only if it trusts the project, so they are not counted on.
        project_paths: |_, dir| {
            SetupPaths::new(dir, &INSTRUCTION_FILES, &[], &[]).with_first_instructions_only()
        },
        follows_imports: false,
        skill_keys: &[],
    },
    state: AgentState {
        locate: |env| Ok(StatePaths::new(config_dir(env)?, &USER_SETTINGS)),
        project_settings: &[".pi/extensions", ".pi/settings.json"],
        remove_harmless_keys: |_, settings| state::remove_keys(settings, &HARMLESS_KEYS),
    },
    transcripts: Some(transcript::FORMAT),
    headless_arg: "-p",
    speckit_prefix: "/speckit.",
    model_sources: &[ModelSource {
        label: "get_available_models over RPC",
        kind: ModelSourceKind::Scriptable,
        read: read_models,
    }],
    usage_source: None,
};

/// The files of instructions in one folder, of which PI reads the first that exists.
const INSTRUCTION_FILES: [&str; 2] = ["AGENTS.md", "CLAUDE.md"];
/// The entries of PI's folder that say what it runs, or what it is told.
const USER_SETTINGS: [&str; 9] = [
    "AGENTS.md",
    "APPEND_SYSTEM.md",
    "SYSTEM.md",
    "extensions",
    "mcp.json",
    "models.json",
    "prompts",
    "settings.json",
    "skills",
];
/// The keys that PI sets by itself.
const HARMLESS_KEYS: [&str; 5] =
    ["defaultModel", "defaultProvider", "defaultThinkingLevel", "lastChangelogVersion", "theme"];

const APPEND_PROMPT_FLAG: &str = "--append-system-prompt";

/// Builds the arguments that load our extension and skills. The prompt of a cybo (a saved persona)
/// is passed with `--append-system-prompt`, and the extension adds the rest of our prompt.
fn build_invocation(launch: &LaunchContext<'_>, args: AgentArgs) -> Result<Invocation> {
    let has_persona = !launch.persona.is_empty();
    let extension_config = build_extension_config(launch, &args)?;
    let mut files = SkillFiles::default()
        .with_file("cyborgy.mjs", include_str!("extension.mjs"))
        .with_file("launch.json", extension_config.to_string());
    if has_persona {
        files = files.with_file("persona.md", launch.persona.as_str());
    }
    let overlay = (launch.publish_overlay)(files)?;
    let overlay = fs::path_to_str(&overlay)?;

    let mut extra_args = vec!["--extension".to_owned(), format!("{overlay}/cyborgy.mjs")];
    if has_persona {
        extra_args.extend([APPEND_PROMPT_FLAG.to_owned(), format!("{overlay}/persona.md")]);
    }
    if !launch.skill_catalog.listed.is_empty() {
        let skills_dir = launch.plugin_dir.join(SKILLS_DIR);
        extra_args.extend(["--skill".to_owned(), fs::path_to_str(&skills_dir)?.to_owned()]);
    }
    Ok(Invocation::new(extra_args, args))
}

/// Builds the contents of `launch.json`. The `LaunchConfig` type in `extension.mjs` describes its
/// fields.
fn build_extension_config(launch: &LaunchContext<'_>, args: &AgentArgs) -> Result<Value> {
    let prompt = brief::join_sections([
        launch.memory_guide,
        &launch.notes,
        &launch.skill_catalog.truncation_notice(),
        &launch.standing_instructions,
    ]);

    // `--append-system-prompt` makes PI ignore the user's `APPEND_SYSTEM.md`. If we pass that flag
    // and the user did not, the extension has to put the file's text back.
    let config_dir = config_dir(launch.env)?;
    let config_dir = fs::path_to_str(&config_dir)?;
    let hides_user_prompt = !launch.persona.is_empty() && !args.has_any(&[APPEND_PROMPT_FLAG]);
    let restore_append_from = if hides_user_prompt { Some(config_dir) } else { None };

    let server = &launch.mcp_server;
    let asks_for_approval =
        launch.driver_options.is_some_and(|options| options.approval == ApprovalPolicy::Ask);
    Ok(json!({
        "name": server.name,
        "servers": launch.mcp_entries(build_mcp_entry, |other| build_mcp_entry(&other.command, &other.args)),
        "prompt": prompt,
        "promptHook": launch.prompt_hook.as_ref().map(|hook| &hook.0),
        "restoreAppendFrom": restore_append_from,
        "isDriven": launch.driver_options.is_some(),
        "asks": asks_for_approval,
        "preApproved": tool_names::PRE_APPROVED,
    }))
}

/// Returns the directory that holds the user's PI config and sessions.
fn config_dir(env: &Env) -> Result<PathBuf> {
    env.var_dir_or_home("PI_CODING_AGENT_DIR", ".pi/agent")
}

/// Builds our MCP server's config entry. Without `direct` exposure, the model could reach our tools
/// only by writing code.
fn build_mcp_entry(command: &str, args: &[String]) -> Value {
    json!({"command": command, "args": args, "exposure": "direct"})
}

fn read_models(probe: &Probe<'_>) -> Result<Vec<Model>> {
    let mut pipe = probe.spawn_piped(&["--mode", "rpc", "--no-session"], Framing::Lines)?;
    pipe.send(&json!({"id": "models", "type": "get_available_models"}));
    let response = pipe.recv_matching(|message| message["id"] == "models")?;
    Ok(array_items(&response["data"]["models"]).filter_map(parse_model).collect())
}

fn parse_model(entry: &Value) -> Option<Model> {
    let provider = entry["provider"].as_str()?;
    let id = format!("{provider}/{}", entry["id"].as_str()?);
    Some(Model { provider: Some(provider.to_owned()), ..Model::new(&id, entry["name"].as_str()) })
}

fn build_driver_args(options: &DriverOptions) -> Result<Vec<String>> {
    let mut args = vec!["--mode".to_owned(), "rpc".to_owned()];
    let mut add_option = |name: &str, value: &str| args.extend([name.to_owned(), value.to_owned()]);
    match (canonical_provider(&options.model), &options.model.model) {
        (Some(provider), Some(model)) => {
            add_option("--provider", provider);
            add_option("--model", model);
        }
        // Newer versions of PI refuse `--provider` without a model. This pattern selects all of the
        // provider's models, and PI takes the user's default model if it is among them.
        (Some(provider), None) => add_option("--models", &format!("{provider}/**")),
        (None, Some(model)) => add_option("--model", model),
        (None, None) => {}
    }
    if let Some(level) = options.thinking {
        add_option("--thinking", level.name("off"));
    }
    if let Some(resume_id) = &options.resume_id {
        add_option("--session", resume_id);
    }
    if options.ephemeral {
        args.push("--no-session".to_owned());
    }
    Ok(args)
}
