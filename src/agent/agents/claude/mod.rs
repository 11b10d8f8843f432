//! Supports Claude Code, which accepts our MCP server, skills and prompt through flags.
//!
//! The flags point to files in an overlay, which is a generated directory in our cache.

mod setup;
mod transcript;

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::agent::driver::{Driver, LiveUsage};
use crate::agent::native_config::{NativeConfig, build_other_mcp_entry};
use crate::agent::options::{DriverOptions, ThinkingLevel};
use crate::agent::probe::{Framing, Probe, array_items};
use crate::agent::prompt_hook;
use crate::agent::protocol::StreamJson;
use crate::agent::state::{self, AgentState, StatePaths};
use crate::agent::{
    Agent, AgentArgs, Invocation, LaunchContext, ModelSource, ModelSourceKind, ToolHook,
    UsageSource,
};
use crate::config_edit::ConfigEntry;
use crate::error::{Error, Result};
use crate::model::model_catalog::Model;
use crate::model::quota::QuotaWindow;
use crate::model::skill::SkillFiles;
use crate::model::{limits, tool_names};
use crate::prompt::brief;
use crate::sys::dirs::xdg_base_dir;
use crate::sys::env::Env;
use crate::sys::fs;

/// The description of Claude Code.
pub static AGENT: Agent = Agent {
    name: "claude",
    display_name: "Claude Code",
    install_command: "npm install -g @anthropic-ai/claude-code",
    passthrough_commands: &[
        "-v",
        "accept-program",
        "attach",
        "auth",
        "auto-mode",
        "doctor",
        "gateway",
        "import",
        "install",
        "kill",
        "logs",
        "mcp",
        "plugin",
        "plugins",
        "purge",
        "rc",
        "remote-control",
        "respawn",
        "rm",
        "setup-token",
        "stop",
        "update",
        "upgrade",
    ],
    working_dir_options: &[],
    build_invocation,
    driver: Driver {
        build_args: build_driver_args,
        auto_approve_env_vars: &[],
        new_protocol: StreamJson::start,
        reclassify_outcome: Driver::KEEP_OUTCOME,
        live_usage: LiveUsage::TokensAndCost,
        providers: &["claude", "anthropic"],
    },
    native_config: NativeConfig {
        user_config_paths: |env| Ok(vec![global_state_file(env)?]),
        project_config_paths: &[".mcp.json"],
        project_skills_dir: ".claude/skills",
        mcp_table_key: "mcpServers",
        build_mcp_entry,
        needs_registration: false,
        sync_home: None,
    },
    native_setup: setup::SETUP,
    state: AgentState {
        locate: locate_state,
        project_settings: &[".claude/settings.json", ".claude/settings.local.json"],
        remove_harmless_keys,
    },
    transcripts: Some(transcript::FORMAT),
    headless_arg: "-p",
    speckit_prefix: "/speckit-",
    model_sources: &[
        ModelSource {
            label: "initialize over stream-json",
            kind: ModelSourceKind::Scriptable,
            read: read_models,
        },
        ModelSource {
            label: "its usual aliases",
            kind: ModelSourceKind::Fallback,
            read: |_| Ok(["opus", "sonnet", "haiku"].map(|id| Model::new(id, None)).into()),
        },
    ],
    usage_source: Some(UsageSource { label: "get_usage over stream-json", read: read_usage }),
};

/// The arguments that make Claude Code speak its stream-json protocol on stdin and stdout.
const STREAM_JSON_ARGS: [&str; 4] =
    ["-p", "--input-format=stream-json", "--output-format=stream-json", "--verbose"];
const PROMPT_FILE_FLAG: &str = "--append-system-prompt-file";
/// The flag that decides whether a resumed conversation keeps its first system prompt.
const PROMPT_SNAPSHOT_FLAG: &str = "--system-prompt-snapshot";

/// The variable that sets the budget for skill descriptions. Claude Code drops the descriptions
/// that exceed this budget, and on smaller models its built-in skills already fill it.
const SKILL_BUDGET_ENV_VAR: &str = "SLASH_COMMAND_TOOL_CHAR_BUDGET";
/// The budget that Claude Code has for its largest models, plus room for our skill catalog.
const SKILL_BUDGET_CHARS: usize = 40_000 + brief::CATALOG_BUDGET_BYTES;

fn build_invocation(launch: &LaunchContext<'_>, mut args: AgentArgs) -> Result<Invocation> {
    // Claude Code reads only the last prompt file that it is given, so our file has to include the
    // text of the user's file.
    let user_prompt = match args.take_option_values(&[PROMPT_FILE_FLAG], |_| true).pop() {
        Some(path) => fs::read_text(&launch.working_dir.join(path), limits::PROMPT_BYTES)?,
        None => String::new(),
    };
    let workspace_prompt = launch.prompt_without_plugin_skills();
    let prompt = brief::join_sections([workspace_prompt.as_str(), &user_prompt]);

    let mcp_config =
        json!({"mcpServers": launch.mcp_entries(build_mcp_entry, build_other_mcp_entry)});
    let mut files = SkillFiles::default()
        .with_file("prompt.md", prompt)
        .with_file("mcp.json", mcp_config.to_string());
    if let Some(hook) = &launch.prompt_hook {
        files = prompt_hook::add_plugin(
            files,
            &hook.config("UserPromptSubmit", prompt_hook::TIMEOUT_SECONDS),
        );
    }
    let overlay = (launch.publish_overlay)(files)?;
    let overlay = fs::path_to_str(&overlay)?;
    let allowed_tools = allowed_tools(launch)?;

    // Each value is attached with `=`, so that an option that takes several values cannot swallow
    // the user's prompt.
    let hook_plugin = launch.prompt_hook.as_ref().map(|_| format!("--plugin-dir={overlay}"));
    let mut extra_args = Vec::from_iter(hook_plugin);
    extra_args.extend([
        format!("--mcp-config={overlay}/mcp.json"),
        format!("--plugin-dir={}", fs::path_to_str(&launch.plugin_dir)?),
        format!("{PROMPT_FILE_FLAG}={overlay}/prompt.md"),
        format!("--allowedTools={}", allowed_tools.join(",")),
    ]);
    // By default a resumed conversation keeps its first system prompt, and so would miss the role.
    let is_resuming =
        args.has_any(&["--continue", "--resume", "--from-pr"]) || args.has_short_flag(&['c', 'r']);
    let has_role_or_persona =
        !launch.standing_instructions.is_empty() || !launch.persona.is_empty();
    if is_resuming && has_role_or_persona && !args.has_any(&[PROMPT_SNAPSHOT_FLAG]) {
        extra_args.push(format!("{PROMPT_SNAPSHOT_FLAG}=off"));
    }

    let mut invocation = Invocation::new(extra_args, args);
    if !launch.skill_catalog.listed.is_empty() && launch.env.var(SKILL_BUDGET_ENV_VAR).is_none() {
        invocation.env_vars.push((SKILL_BUDGET_ENV_VAR, SKILL_BUDGET_CHARS.to_string().into()));
    }
    if launch.driver_options.is_some() {
        // When a background task ends, Claude Code starts a turn of its own, which the driver would
        // mistake for the turn that it started.
        invocation.env_vars.push(("CLAUDE_CODE_DISABLE_BACKGROUND_TASKS", "1".into()));
        // An approval request does not name the shell's current directory, so an earlier `cd` must
        // not affect later commands.
        invocation.env_vars.push(("CLAUDE_BASH_MAINTAIN_PROJECT_WORKING_DIR", "1".into()));
    }
    Ok(invocation)
}

fn config_dir(env: &Env) -> Result<PathBuf> {
    env.var_dir_or_home("CLAUDE_CONFIG_DIR", ".claude")
}

/// Returns the file that has the user's MCP servers, and much that Claude Code notes for itself.
fn global_state_file(env: &Env) -> Result<PathBuf> {
    Ok(env.var_dir_or_home("CLAUDE_CONFIG_DIR", "")?.join(".claude.json"))
}

fn locate_state(env: &Env) -> Result<StatePaths> {
    let settings = [
        "CLAUDE.md",
        "agents",
        "commands",
        "hooks",
        "plugins/installed_plugins.json",
        "rules",
        "settings.json",
        "settings.local.json",
        "skills",
    ];
    let mut paths = StatePaths::new(config_dir(env)?, &settings)
        .with_dir(xdg_base_dir(env, "XDG_CACHE_HOME", ".cache")?.join("claude-cli-nodejs"))
        .with_dir(xdg_base_dir(env, "XDG_STATE_HOME", ".local/state")?.join("claude"));
    paths.settings.push(global_state_file(env)?);
    Ok(paths)
}

fn remove_harmless_keys(path: &Path, settings: &mut ConfigEntry) {
    if !path.ends_with(".claude.json") {
        return state::remove_keys(settings, &["$schema", "model"]);
    }
    // In this file, only the MCP servers run anything: the user's, and those of each project.
    let mut projects = settings.remove("projects").unwrap_or_default();
    settings.retain(|key, _| key == "mcpServers");
    for (project, entry) in projects.as_object_mut().into_iter().flatten() {
        let servers = entry.get("mcpServers").filter(|servers| **servers != json!({}));
        settings.extend(servers.map(|servers| (project.clone(), servers.clone())));
    }
}

/// Returns the permission rules for the tool calls that Claude Code may make without asking.
fn allowed_tools(launch: &LaunchContext<'_>) -> Result<Vec<String>> {
    let server_name = &launch.mcp_server.name;
    let mut rules =
        Vec::from(tool_names::PRE_APPROVED.map(|tool| format!("mcp__{server_name}__{tool}")));
    // The files that a skill refers to are in an overlay, which is outside the working directory.
    rules.push(format!("Read(/{}/**)", fs::path_to_str(launch.overlays_dir)?));
    Ok(rules)
}

/// Builds our MCP server's config entry. Without `alwaysLoad`, the model would have to search for
/// our tools before it could call them.
fn build_mcp_entry(command: &str, args: &[String]) -> Value {
    json!({"command": command, "args": args, "alwaysLoad": true})
}

/// Starts Claude Code, sends it one control request, and returns the response.
///
/// This makes no model call, and starts none of the user's hooks or MCP servers.
fn send_control_request(probe: &Probe<'_>, subtype: &str) -> Result<Value> {
    let mut args = STREAM_JSON_ARGS.to_vec();
    args.extend(["--safe-mode", "--no-session-persistence"]);
    let mut pipe = probe.spawn_piped(&args, Framing::Lines)?;
    let request =
        json!({"type": "control_request", "request_id": "1", "request": {"subtype": subtype}});
    pipe.send(&request);

    let reply = pipe.recv_matching(|message| message["type"] == "control_response")?;
    if let Some(error_message) = reply["response"]["error"].as_str() {
        return Err(Error::failed(error_message));
    }
    Ok(reply["response"]["response"].clone())
}

fn read_models(probe: &Probe<'_>) -> Result<Vec<Model>> {
    let response = send_control_request(probe, "initialize")?;
    Ok(array_items(&response["models"]).filter_map(parse_model).collect())
}

fn parse_model(entry: &Value) -> Option<Model> {
    let id = entry["value"].as_str()?;
    let effort_levels = array_items(&entry["supportedEffortLevels"]).filter_map(Value::as_str);
    Some(Model::new(id, entry["displayName"].as_str()).with_reasoning(effort_levels))
}

/// Returns the account's general rate limits, followed by those that apply to single models.
fn read_usage(probe: &Probe<'_>) -> Result<Vec<QuotaWindow>> {
    let response = send_control_request(probe, "get_usage")?;
    let rate_limits = &response["rate_limits"];
    if response["rate_limits_available"] == true && rate_limits.is_null() {
        return Err(Error::failed("it could not fetch its quota"));
    }

    let mut windows = Vec::new();
    if let Some(general_limits) = rate_limits.as_object() {
        for (name, limit) in general_limits {
            windows.extend(parse_quota_window(name, limit));
        }
    }
    for limit in array_items(&rate_limits["model_scoped"]) {
        if let Some(model_name) = limit["display_name"].as_str() {
            windows.extend(parse_quota_window(model_name, limit));
        }
    }
    Ok(windows)
}

fn parse_quota_window(name: &str, limit: &Value) -> Option<QuotaWindow> {
    let used_percent = limit["utilization"].as_f64()?;
    let resets_at = limit["resets_at"].as_str().and_then(|time| time.parse().ok());
    QuotaWindow::new(name, used_percent, resets_at)
}

/// Builds the arguments for a driven Claude Code, which our driver controls without a terminal.
///
/// Approval requests always come to the driver over the control channel, whatever the approval
/// policy is, because Claude Code refuses to skip them when it runs as root.
fn build_driver_args(options: &DriverOptions) -> Result<Vec<String>> {
    let mut args: Vec<_> = STREAM_JSON_ARGS
        .into_iter()
        .chain([
            "--include-partial-messages",
            "--permission-prompt-tool=stdio",
            "--permission-mode=manual",
        ])
        .map(str::to_owned)
        .collect();
    if !options.can_ask_user {
        args.push("--disallowedTools=AskUserQuestion,EnterPlanMode,ExitPlanMode".to_owned());
    }
    args.extend(options.model_flag("--model"));
    if let Some(level) = options.thinking {
        // Claude Code calls the thinking level "effort", and its lowest is `low`. Lower levels are
        // raised to `Low`, so the name for `Off` is never used.
        let unused_off_name = "";
        let effort = level.max(ThinkingLevel::Low).name(unused_off_name);
        args.push(format!("--effort={effort}"));
    }
    if let Some(usd) = options.remaining_budget_usd {
        // Our requests for the cost may be slow to be answered, and this limit does not wait for them.
        args.push(format!("--max-budget-usd={usd}"));
    }
    let mut settings = options.hook.as_ref().map(ToolHook::claude_settings).unwrap_or_default();
    if options.is_sandboxed {
        settings["sandbox"] = json!({"enabled": false});
    }
    if !settings.is_null() {
        args.push(format!("--settings={settings}"));
    }
    if options.disable_builtin_tools {
        args.push("--tools=".to_owned());
    }
    if let Some(resume_id) = &options.resume_id {
        args.push(format!("--resume={resume_id}"));
    }
    if options.ephemeral {
        args.push("--no-session-persistence".to_owned());
    }
    Ok(args)
}
