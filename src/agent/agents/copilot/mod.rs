//! Supports GitHub Copilot CLI, which accepts our MCP server and skills through flags, and our
//! prompt through an environment variable.
//!
//! The flags and the variable point to overlays, which are generated directories in our cache.

mod transcript;

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::agent::driver::{Driver, LiveUsage};
use crate::agent::native_config::{NativeConfig, build_other_mcp_entry};
use crate::agent::native_setup::{NativeSetup, SHARED_SKILLS_DIR, SetupPaths};
use crate::agent::options::DriverOptions;
use crate::agent::probe::{Framing, Probe, array_items};
use crate::agent::prompt_hook;
use crate::agent::protocol::{Acp, AcpDialect, TokenReports, reclassify_trailing_error};
use crate::agent::state::{self, AgentState, StatePaths};
use crate::agent::{
    Agent, AgentArgs, Invocation, LaunchContext, ModelSource, ModelSourceKind, UsageSource,
};
use crate::config_edit::ConfigEntry;
use crate::error::{Error, Result};
use crate::model::model_catalog::Model;
use crate::model::quota::QuotaWindow;
use crate::model::skill::SkillFiles;
use crate::model::tool_names;
use crate::prompt::brief;
use crate::sys::dirs::xdg_base_dir;
use crate::sys::env::Env;
use crate::sys::fs;

/// The description of GitHub Copilot CLI.
pub static AGENT: Agent = Agent {
    name: "copilot",
    display_name: "GitHub Copilot CLI",
    install_command: "npm install -g @github/copilot",
    passthrough_commands: &[
        "-v",
        "app",
        "completion",
        "config",
        "help",
        "init",
        "instruction",
        "login",
        "lsp",
        "mcp",
        "memories",
        "plugin",
        "sandbox",
        "sessions",
        "skill",
        "update",
        "version",
        "workflow",
    ],
    working_dir_options: &["-C"],
    build_invocation,
    driver: Driver {
        build_args: build_driver_args,
        auto_approve_env_vars: &["COPILOT_ALLOW_ALL"],
        new_protocol: |options| {
            let dialect =
                AcpDialect { token_reports: TokenReports::ProcessTotal, ..AcpDialect::STANDARD };
            Acp::start_with_dialect(options, dialect)
        },
        reclassify_outcome: reclassify_trailing_error,
        live_usage: LiveUsage::Nothing,
        providers: &["copilot", "github-copilot"],
    },
    native_config: NativeConfig {
        user_config_paths: |env| Ok(vec![home_dir(env)?.join("mcp-config.json")]),
        // Copilot also reads `.mcp.json`, but we leave that file to Claude Code.
        project_config_paths: &[".github/mcp.json"],
        project_skills_dir: ".github/skills",
        mcp_table_key: "mcpServers",
        build_mcp_entry,
        needs_registration: false,
        sync_home: None,
    },
    native_setup: NativeSetup {
        user_paths: |env| {
            SetupPaths::new(&home_dir(env)?, &["copilot-instructions.md"], &["skills"], &[])
                .with_shared_skills(env)
        },
        project_paths: |_, dir| {
            let instructions =
                [".github/copilot-instructions.md", "AGENTS.md", "CLAUDE.md", "GEMINI.md"];
            SetupPaths::new(
                dir,
                &instructions,
                &[".github/skills", ".claude/skills", SHARED_SKILLS_DIR],
                &[],
            )
        },
        follows_imports: true,
        skill_keys: &["argument-hint", "user-invocable"],
    },
    state: AgentState {
        locate: locate_state,
        project_settings: &[
            ".github/copilot/settings.json",
            ".github/copilot/settings.local.json",
            ".github/extensions",
            ".github/hooks",
            ".github/lsp.json",
        ],
        remove_harmless_keys,
    },
    transcripts: Some(transcript::FORMAT),
    headless_arg: "-p",
    speckit_prefix: "/speckit-",
    model_sources: &[
        ModelSource {
            label: "models.list over --headless",
            kind: ModelSourceKind::Scriptable,
            read: read_account_models,
        },
        ModelSource {
            label: "the /model selector",
            kind: ModelSourceKind::Interactive,
            read: read_selector_models,
        },
        ModelSource {
            label: "copilot help config",
            kind: ModelSourceKind::Fallback,
            read: read_documented_models,
        },
    ],
    usage_source: Some(UsageSource { label: "account.getQuota over --headless", read: read_usage }),
};

fn home_dir(env: &Env) -> Result<PathBuf> {
    env.var_dir_or_home("COPILOT_HOME", ".copilot")
}

fn locate_state(env: &Env) -> Result<StatePaths> {
    let settings = [
        "agents",
        "config.json",
        "copilot-instructions.md",
        "extensions",
        "hooks",
        "lsp-config.json",
        "mcp-config.json",
        "permissions-config.json",
        "settings.json",
        "skills",
    ];
    let cache_dir = xdg_base_dir(env, "XDG_CACHE_HOME", ".cache")?.join("copilot");
    Ok(StatePaths::new(home_dir(env)?, &settings).with_dir(cache_dir))
}

fn remove_harmless_keys(path: &Path, settings: &mut ConfigEntry) {
    if path.ends_with("config.json") {
        // Copilot keeps its login and its own notes here, beside the settings of older releases.
        let significant_words = ["hook", "plugin", "trusted", "statusline", "allowed"];
        settings.retain(|key, _| {
            let key = key.to_lowercase().replace('_', "");
            significant_words.iter().any(|word| key.contains(word))
        });
    }
    state::remove_keys(settings, &["$schema", "model"]);
}

/// The variable that lists, separated by commas, the directories that hold extra instructions.
const INSTRUCTION_DIRS_ENV_VAR: &str = "COPILOT_CUSTOM_INSTRUCTIONS_DIRS";

/// The text on Copilot's screen while it asks a question, such as whether to trust a directory.
const QUESTION_SCREEN_TEXT: &str = "❯ 1. Yes";
/// The text on Copilot's screen once it shows its prompt.
const READY_SCREEN_TEXT: &str = "/ commands";

fn build_invocation(launch: &LaunchContext<'_>, args: AgentArgs) -> Result<Invocation> {
    let server = &launch.mcp_server;
    let mcp_config =
        json!({"mcpServers": launch.mcp_entries(build_mcp_entry, build_other_mcp_entry)});
    let prompt = brief::escape_imports(&launch.prompt_without_plugin_skills());
    let mut files = SkillFiles::default()
        .with_file("mcp.json", mcp_config.to_string())
        .with_file("cyborgy.instructions.md", prompt);
    if let Some(hook) = &launch.prompt_hook {
        let entry = json!({"type": "command", "bash": hook.shell_command(), "timeoutSec": prompt_hook::TIMEOUT_SECONDS});
        files = prompt_hook::add_plugin(
            files,
            &json!({"version": 1, "hooks": {"userPromptTransformed": [entry]}}),
        );
    }
    let overlay = (launch.publish_overlay)(files)?;
    let overlay = fs::path_to_str(&overlay)?;

    let mut extra_args = vec![
        "--additional-mcp-config".to_owned(),
        format!("@{overlay}/mcp.json"),
        "--plugin-dir".to_owned(),
        fs::path_to_str(&launch.plugin_dir)?.to_owned(),
    ];
    if launch.prompt_hook.is_some() {
        extra_args.extend(["--plugin-dir".to_owned(), overlay.to_owned()]);
    }
    for tool in tool_names::PRE_APPROVED {
        extra_args.push(format!("--allow-tool={}({tool})", server.name));
    }

    // Keep the user's directories. If Copilot is being started from inside another launch, drop
    // the overlay that it would inherit from that launch.
    let inherited_dirs = launch.env.var_string(INSTRUCTION_DIRS_ENV_VAR).unwrap_or_default();
    let mut instruction_dirs: Vec<_> = inherited_dirs
        .split(',')
        .filter(|dir| !dir.is_empty() && !launch.is_overlay(dir))
        .collect();
    instruction_dirs.push(overlay);

    let invocation = Invocation::new(extra_args, args);
    Ok(invocation.with_env_var(INSTRUCTION_DIRS_ENV_VAR, instruction_dirs.join(",")))
}

fn build_mcp_entry(command: &str, args: &[String]) -> Value {
    json!({"type": "local", "command": command, "args": args})
}

/// Starts Copilot in headless mode, calls one JSON-RPC method, and returns the result.
fn call_headless(probe: &Probe<'_>, method: &str) -> Result<Value> {
    let args = ["--headless", "--stdio", "--no-auto-update"];
    let mut pipe = probe.spawn_piped(&args, Framing::ContentLength)?;
    pipe.request(method, json!({}))
}

/// Returns the signed-in account's models, except for those that the account's policy disables.
fn read_account_models(probe: &Probe<'_>) -> Result<Vec<Model>> {
    let response = call_headless(probe, "models.list")?;
    let models = array_items(&response["models"])
        .filter(|entry| entry["policy"]["state"] != "disabled")
        .filter_map(parse_model)
        .collect();
    Ok(models)
}

fn parse_model(entry: &Value) -> Option<Model> {
    let id = entry["id"].as_str()?;
    let effort_levels = array_items(&entry["supportedReasoningEfforts"]).filter_map(Value::as_str);
    Some(Model::new(id, entry["name"].as_str()).with_reasoning(effort_levels))
}

/// Opens the `/model` selector in a terminal, and returns the models that it offers.
///
/// A user who brings their own provider has no account to ask, so only the selector knows the
/// models.
fn read_selector_models(probe: &Probe<'_>) -> Result<Vec<Model>> {
    let has_question = |screen: &str| screen.contains(QUESTION_SCREEN_TEXT);
    let has_prompt = |screen: &str| screen.contains(READY_SCREEN_TEXT);

    let mut terminal = probe.spawn_terminal(&["--no-auto-update", "--disable-builtin-mcps"])?;
    let first_screen = terminal.wait_for(|screen| has_question(screen) || has_prompt(screen))?;
    if first_screen.contains("Confirm folder trust") {
        // This trusts only the probe's own empty directory, and only for this session.
        terminal.send_keys("\r");
    }
    let prompt_screen = terminal.wait_for(|screen| has_prompt(screen) && !has_question(screen))?;
    if prompt_screen.contains("/login") {
        return Err(Error::failed("it is not signed in"));
    }
    let selector_screen =
        terminal.run_slash_command("/model", |screen| screen.contains("Search models"))?;
    Ok(parse_selector_screen(&selector_screen))
}

/// Returns the models on the screen of the `/model` selector.
///
/// The rows are grouped under headings such as `New models`. The last heading starts with
/// `Unavailable`, and the models under it are skipped because they cannot be chosen.
fn parse_selector_screen(screen: &str) -> Vec<Model> {
    let rows = screen
        .lines()
        .map(|line| line.trim_matches([' ', '❯', '┃', '│']))
        .skip_while(|line| !line.ends_with(" models"))
        .take_while(|line| !line.starts_with("Unavailable") && !line.starts_with("Search"));
    // The label is the first column of a row, and two spaces separate the columns.
    let labels = rows
        .filter_map(|row| row.split("  ").next())
        .map(|label| label.trim_end_matches([' ', '✓']));
    labels.filter(|label| Model::looks_like_id(label)).map(|id| Model::new(id, None)).collect()
}

/// Returns the models that Copilot's help lists as values of the `model` setting.
fn read_documented_models(probe: &Probe<'_>) -> Result<Vec<Model>> {
    let help = probe.output(&["help", "config"])?;
    let lines_after_heading =
        help.lines().map(str::trim).skip_while(|line| !line.starts_with("`model`")).skip(1);
    let ids = lines_after_heading.map_while(|line| line.strip_prefix("- \"")?.strip_suffix('"'));
    Ok(ids.map(|id| Model::new(id, None)).collect())
}

/// Returns the account's quotas, except for those that are unlimited or allow no requests at all.
fn read_usage(probe: &Probe<'_>) -> Result<Vec<QuotaWindow>> {
    let response = call_headless(probe, "account.getQuota")?;
    let Some(quotas) = response["quotaSnapshots"].as_object() else { return Ok(Vec::new()) };
    let mut windows = Vec::new();
    for (name, quota) in quotas {
        if quota["isUnlimitedEntitlement"] == true || quota["entitlementRequests"] == 0 {
            continue;
        }
        windows.extend(parse_quota_window(name, quota));
    }
    Ok(windows)
}

fn parse_quota_window(name: &str, quota: &Value) -> Option<QuotaWindow> {
    let used_percent = 100.0 - quota["remainingPercentage"].as_f64()?;
    let resets_at = quota["resetDate"].as_str().and_then(|time| time.parse().ok());
    QuotaWindow::new(name, used_percent, resets_at)
}

fn build_driver_args(options: &DriverOptions) -> Result<Vec<String>> {
    let mut args = vec!["--acp".to_owned()];
    args.extend(options.model_flag("--model"));
    args.extend(options.reasoning_effort_flag());
    Ok(args)
}
