//! Supports OpenCode, which accepts our MCP server and prompt as JSON config in an environment
//! variable. It merges that config over the user's config files.
//!
//! The skills are listed in the prompt. OpenCode's own ways to add skills would either replace the
//! user's `skills.paths`, or make OpenCode install packages into our directory.

mod permissions;
mod transcript;

use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use crate::agent::driver::{Driver, LiveUsage};
use crate::agent::native_config::NativeConfig;
use crate::agent::native_setup::{NativeSetup, SHARED_SKILLS_DIR, SetupPaths};
use crate::agent::options::DriverOptions;
use crate::agent::probe::{Probe, array_items};
use crate::agent::protocol::{Acp, AcpDialect};
use crate::agent::state::{self, AgentState, StatePaths};
use crate::agent::{
    Agent, AgentArgs, Invocation, LaunchContext, ModelSource, ModelSourceKind, POSITIONAL_DIR_ARG,
    canonical_provider,
};
use crate::config_edit::ConfigFormat;
use crate::error::Result;
use crate::model::cybo::ModelChoice;
use crate::model::model_catalog::Model;
use crate::model::session::ApprovalPolicy;
use crate::model::skill::SkillFiles;
use crate::sys::dirs::xdg_base_dir;
use crate::sys::env::Env;
use crate::sys::fs;

/// The description of OpenCode.
pub static AGENT: Agent = Agent {
    name: "opencode",
    display_name: "OpenCode",
    install_command: "npm install -g opencode-ai",
    passthrough_commands: &[
        "-v",
        "agent",
        "attach",
        "auth",
        "completion",
        "db",
        "debug",
        "export",
        "import",
        "mcp",
        "models",
        "plug",
        "plugin",
        "providers",
        "session",
        "stats",
        "uninstall",
        "upgrade",
    ],
    working_dir_options: &["--dir", POSITIONAL_DIR_ARG],
    build_invocation,
    driver: Driver {
        build_args: build_driver_args,
        auto_approve_env_vars: &["OPENCODE_PERMISSION"],
        new_protocol: |options| {
            let dialect = AcpDialect { sends_tool_input_late: true, ..AcpDialect::STANDARD };
            Acp::start_with_dialect(options, dialect)
        },
        reclassify_outcome: Driver::KEEP_OUTCOME,
        live_usage: LiveUsage::Nothing,
        providers: &[],
    },
    native_config: NativeConfig {
        user_config_paths: |env| {
            let config_dir = config_dir(env)?;
            Ok(CONFIG_FILES.map(|name| config_dir.join(name)).into())
        },
        project_config_paths: &CONFIG_FILES,
        project_skills_dir: ".opencode/skills",
        mcp_table_key: "mcp",
        build_mcp_entry,
        needs_registration: false,
        sync_home: None,
    },
    native_setup: NativeSetup {
        user_paths: user_setup_paths,
        project_paths: |env, dir| {
            let own = SetupPaths::new(
                dir,
                &["AGENTS.md"],
                &[".opencode/skills", SHARED_SKILLS_DIR],
                &[".opencode/commands"],
            );
            own.and(claude_paths(env, dir, "CLAUDE.md")).with_first_instructions_only()
        },
        follows_imports: false,
        skill_keys: &[],
    },
    state: AgentState {
        locate: locate_state,
        project_settings: &[
            ".opencode/opencode.json",
            ".opencode/opencode.jsonc",
            ".opencode/plugin",
            ".opencode/plugins",
            ".opencode/tool",
            ".opencode/tools",
        ],
        remove_harmless_keys: |_, settings| state::remove_keys(settings, &["$schema"]),
    },
    transcripts: Some(transcript::FORMAT),
    headless_arg: "run",
    speckit_prefix: "/speckit.",
    model_sources: &[ModelSource {
        label: "opencode models",
        kind: ModelSourceKind::Scriptable,
        read: read_models,
    }],
    usage_source: None,
};

/// The names of OpenCode's config files in one directory, from highest to lowest precedence.
const CONFIG_FILES: [&str; 2] = ["opencode.jsonc", "opencode.json"];
/// The variable that holds inline JSON config, which takes precedence over the config files.
const INLINE_CONFIG_ENV_VAR: &str = "OPENCODE_CONFIG_CONTENT";
const DISABLE_CLAUDE_ENV_VAR: &str = "OPENCODE_DISABLE_CLAUDE_CODE";

/// Adds our settings to the inline config, and keeps whatever the user has already put there.
fn build_invocation(launch: &LaunchContext<'_>, args: AgentArgs) -> Result<Invocation> {
    let files = SkillFiles::default().with_file("prompt.md", launch.prompt_with_skills());
    let overlay = (launch.publish_overlay)(files)?;
    let inherited_config = launch.env.var_string(INLINE_CONFIG_ENV_VAR).unwrap_or_default();
    let mut config = ConfigFormat::Json
        .parse(&inherited_config)
        .map_err(|error| error.with_context(INLINE_CONFIG_ENV_VAR).hint("correct or unset it"))?;

    let prompt_path = format!("{}/prompt.md", fs::path_to_str(&overlay)?);
    add_instructions_file(&mut config, launch, prompt_path);

    let server = &launch.mcp_server;
    if let Some(servers) = config.entry("mcp").or_insert(json!({})).as_object_mut() {
        servers.extend(launch.mcp_entries(build_mcp_entry, |other| match &other.url {
            Some(url) => json!({"type": "remote", "url": url}),
            None => build_mcp_entry(&other.command, &other.args),
        }));
    }

    let layers = permissions::user_config_layers(launch, &config)?;
    permissions::allow_external_dir(&mut config, &layers, fs::path_to_str(launch.overlays_dir)?);
    if let Some(options) = launch.driver_options {
        if options.approval == ApprovalPolicy::Ask {
            permissions::require_tool_approval(&mut config, &layers, launch)?;
        }
        // Under our driver, OpenCode takes its model only from its config.
        if let Some(model_id) = qualified_model_id(&options.model) {
            config.insert("model".to_owned(), model_id.into());
        }
    } else {
        permissions::require_approval_for_network_tools(&mut config, &layers, &server.name);
    }

    let config_json = Value::Object(config).to_string();
    Ok(Invocation::new([], args).with_env_var(INLINE_CONFIG_ENV_VAR, config_json))
}

/// Appends `path` to the config's list of instruction files. If OpenCode is being started from
/// inside another launch, also drops that launch's prompt, which is recognised by being in an
/// overlay (a generated directory in our cache).
fn add_instructions_file(
    config: &mut Map<String, Value>,
    launch: &LaunchContext<'_>,
    path: String,
) {
    let inherited_paths = config.get("instructions").unwrap_or(&Value::Null);
    let is_in_overlay = |entry: &Value| entry.as_str().is_some_and(|path| launch.is_overlay(path));
    let mut paths: Vec<_> =
        array_items(inherited_paths).filter(|entry| !is_in_overlay(entry)).cloned().collect();
    paths.push(path.into());
    config.insert("instructions".to_owned(), paths.into());
}

/// Returns the chosen model as `provider/model`, or as the bare model if it has no provider.
fn qualified_model_id(choice: &ModelChoice) -> Option<String> {
    let model = choice.model.as_ref()?;
    match canonical_provider(choice) {
        Some(provider) => Some(format!("{provider}/{model}")),
        None => Some(model.clone()),
    }
}

/// Builds our MCP server's config entry. OpenCode takes the command and its arguments as one list.
fn build_mcp_entry(command: &str, args: &[String]) -> Value {
    let mut command_line = vec![command.to_owned()];
    command_line.extend_from_slice(args);
    json!({"type": "local", "command": command_line})
}

fn build_driver_args(options: &DriverOptions) -> Result<Vec<String>> {
    options.ensure_thinking_unset()?;
    Ok(vec!["acp".to_owned()])
}

fn read_models(probe: &Probe<'_>) -> Result<Vec<Model>> {
    let listing = probe.output(&["models"])?;
    Ok(listing.lines().filter_map(parse_model_line).collect())
}

/// Parses a line of the form `provider/model`.
fn parse_model_line(line: &str) -> Option<Model> {
    let id = line.trim();
    if !Model::looks_like_id(id) {
        return None;
    }
    let (provider, _) = id.split_once('/')?;
    Some(Model { provider: Some(provider.to_owned()), ..Model::new(id, None) })
}

fn config_dir(env: &Env) -> Result<PathBuf> {
    Ok(xdg_base_dir(env, "XDG_CONFIG_HOME", ".config")?.join("opencode"))
}

fn data_dir(env: &Env) -> Result<PathBuf> {
    Ok(xdg_base_dir(env, "XDG_DATA_HOME", ".local/share")?.join("opencode"))
}

fn locate_state(env: &Env) -> Result<StatePaths> {
    let folders = ["agent", "agents", "command", "commands", "plugin", "plugins", "skills"];
    let settings = [&CONFIG_FILES[..], &folders, &["AGENTS.md", "config.json", "tool", "tools"]];
    Ok(StatePaths::new(config_dir(env)?, &settings.concat())
        .with_dir(data_dir(env)?)
        .with_dir(xdg_base_dir(env, "XDG_STATE_HOME", ".local/state")?.join("opencode"))
        .with_dir(xdg_base_dir(env, "XDG_CACHE_HOME", ".cache")?.join("opencode")))
}

fn user_setup_paths(env: &Env) -> Result<SetupPaths> {
    let own = SetupPaths::new(
        &config_dir(env)?,
        &["AGENTS.md"],
        &["skill", "skills"],
        &["command", "commands"],
    );
    let paths = own.and(claude_paths(env, env.user_home()?, ".claude/CLAUDE.md"));
    paths.with_first_instructions_only().with_shared_skills(env)
}

/// Returns the files of Claude Code in `dir` that OpenCode reads too, unless the user has stopped that.
fn claude_paths(env: &Env, dir: &Path, instructions: &str) -> SetupPaths {
    let unless_disabled = |suffix: &str, name| {
        let variables =
            [DISABLE_CLAUDE_ENV_VAR.to_owned(), format!("{DISABLE_CLAUDE_ENV_VAR}{suffix}")];
        Vec::from_iter(variables.iter().all(|variable| env.var(variable).is_none()).then_some(name))
    };
    SetupPaths::new(
        dir,
        &unless_disabled("_PROMPT", instructions),
        &unless_disabled("_SKILLS", ".claude/skills"),
        &[],
    )
}
