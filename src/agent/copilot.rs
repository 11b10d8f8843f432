//! GitHub Copilot CLI takes servers and skills through flags, and a prompt through a variable.

use serde_json::{Value, json};

use super::driver::{Driver, DriverOptions};
use super::native_config::NativeConfig;
use super::probe::{Framing, Probe, array_items};
use super::protocol::{Acp, reclassify_trailing_error};
use super::{
    Agent, AgentArgs, Invocation, LaunchContext, ModelSource, ModelSourceKind, UsageSource,
};
use crate::error::{Error, Result};
use crate::model::model_catalog::Model;
use crate::model::quota::QuotaWindow;
use crate::model::skill::SkillFiles;
use crate::model::{brief, tool_names};
use crate::sys::fs;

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
    folder_options: &["-C"],
    build_invocation: equip,
    driver: Driver {
        build_args: driven_args,
        auto_approve_env_vars: &["COPILOT_ALLOW_ALL"],
        new_protocol: Acp::start,
        reclassify_outcome: reclassify_trailing_error,
        providers: &["copilot", "github-copilot"],
        transcripts_dir: Some(|env| {
            Ok(env.var_dir_or_home("COPILOT_HOME", ".copilot")?.join("session-state"))
        }),
    },
    native_config: NativeConfig {
        user_config_paths: |env| {
            Ok(vec![env.var_dir_or_home("COPILOT_HOME", ".copilot")?.join("mcp-config.json")])
        },
        // Not `.mcp.json`, which it reads too: that one is Claude's.
        project_config_paths: &[".github/mcp.json"],
        project_skills_dir: ".github/skills",
        mcp_table_key: "mcpServers",
        build_mcp_entry: entry,
        needs_registration: false,
        sync_home: None,
    },
    speckit_prefix: "/speckit-",
    model_sources: &[
        ModelSource {
            label: "models.list over --headless",
            kind: ModelSourceKind::Scriptable,
            read: account_models,
        },
        ModelSource {
            label: "the /model selector",
            kind: ModelSourceKind::Interactive,
            read: selector_models,
        },
        ModelSource {
            label: "copilot help config",
            kind: ModelSourceKind::Fallback,
            read: documented_models,
        },
    ],
    usage_source: Some(UsageSource { label: "account.getQuota over --headless", read: usage }),
};

const INSTRUCTION_DIRS: &str = "COPILOT_CUSTOM_INSTRUCTIONS_DIRS";

fn equip(kit: &LaunchContext<'_>, args: AgentArgs) -> Result<Invocation> {
    let servers = json!({"mcpServers": {kit.mcp_server.name: entry(&kit.mcp_server.command, &kit.mcp_server.args)}});
    let prompt = brief::escape_imports(&kit.prompt_without_plugin_skills());
    let overlay = (kit.publish_overlay)(
        SkillFiles::default()
            .with_file("mcp.json", servers.to_string())
            .with_file("cyborgy.instructions.md", prompt),
    )?;
    let overlay = fs::path_to_str(&overlay)?;

    let mut ours = vec![
        "--additional-mcp-config".to_owned(),
        format!("@{overlay}/mcp.json"),
        "--plugin-dir".to_owned(),
        fs::path_to_str(&kit.plugin_dir)?.to_owned(),
    ];
    ours.extend(
        tool_names::PRE_APPROVED
            .map(|tool| format!("--allow-tool={}({tool})", kit.mcp_server.name)),
    );
    let users = kit.env.var_string(INSTRUCTION_DIRS).unwrap_or_default();
    let folders = users.split(',').filter(|folder| !folder.is_empty() && !kit.is_overlay(folder));
    Ok(Invocation::new(ours, args)
        .with_env_var(INSTRUCTION_DIRS, folders.chain([overlay]).collect::<Vec<_>>().join(",")))
}

fn entry(command: &str, args: &[String]) -> Value {
    json!({"type": "local", "command": command, "args": args})
}

fn ask(probe: &Probe<'_>, method: &str) -> Result<Value> {
    probe
        .spawn_piped(&["--headless", "--stdio", "--no-auto-update"], Framing::ContentLength)?
        .request(method, json!({}))
}

fn account_models(probe: &Probe<'_>) -> Result<Vec<Model>> {
    let answer = ask(probe, "models.list")?;
    let allowed =
        array_items(&answer["models"]).filter(|model| model["policy"]["state"] != "disabled");
    let model = |model: &Value| {
        let levels = array_items(&model["supportedReasoningEfforts"]).filter_map(Value::as_str);
        Some(Model::new(model["id"].as_str()?, model["name"].as_str()).with_reasoning(levels))
    };
    Ok(allowed.filter_map(model).collect())
}

/// With a provider of the user's own there is no account to ask, and only the selector knows.
fn selector_models(probe: &Probe<'_>) -> Result<Vec<Model>> {
    const ASKS_TRUST: &str = "❯ 1. Yes";
    const READY: &str = "/ commands";
    let mut terminal = probe.spawn_terminal(&["--no-auto-update", "--disable-builtin-mcps"])?;
    if terminal
        .wait_for(|screen| screen.contains(ASKS_TRUST) || screen.contains(READY))?
        .contains("Confirm folder trust")
    {
        // This trusts our own empty folder, for this session.
        terminal.send_keys("\r");
    }
    let prompt =
        terminal.wait_for(|screen| screen.contains(READY) && !screen.contains(ASKS_TRUST))?;
    if prompt.contains("/login") {
        return Err(Error::failed("it is not signed in"));
    }
    Ok(selector_rows(
        &terminal.run_slash_command("/model", |screen| screen.contains("Search models"))?,
    ))
}

/// The rows stand under headings such as `New models`; those under the last cannot be chosen.
fn selector_rows(screen: &str) -> Vec<Model> {
    let lines = screen.lines().map(|line| line.trim_matches([' ', '❯', '┃', '│']));
    let rows = lines
        .skip_while(|line| !line.ends_with(" models"))
        .take_while(|line| !line.starts_with("Unavailable") && !line.starts_with("Search"));
    let labels = rows
        .filter_map(|row| row.split("  ").next())
        .map(|label| label.trim_end_matches([' ', '✓']));
    labels.filter(|label| Model::looks_like_id(label)).map(|id| Model::new(id, None)).collect()
}

fn documented_models(probe: &Probe<'_>) -> Result<Vec<Model>> {
    let help = probe.output(&["help", "config"])?;
    let after_heading =
        help.lines().map(str::trim).skip_while(|line| !line.starts_with("`model`")).skip(1);
    Ok(after_heading
        .map_while(|line| line.strip_prefix("- \"")?.strip_suffix('"'))
        .map(|id| Model::new(id, None))
        .collect())
}

fn usage(probe: &Probe<'_>) -> Result<Vec<QuotaWindow>> {
    let answer = ask(probe, "account.getQuota")?;
    let quotas = answer["quotaSnapshots"].as_object().into_iter().flatten();
    let limited = quotas.filter(|(_, quota)| {
        quota["isUnlimitedEntitlement"] != true && quota["entitlementRequests"] != 0
    });
    let window = |(name, quota): (&String, &Value)| {
        let resets_at = quota["resetDate"].as_str().and_then(|time| time.parse().ok());
        QuotaWindow::new(name, 100.0 - quota["remainingPercentage"].as_f64()?, resets_at)
    };
    Ok(limited.filter_map(window).collect())
}

fn driven_args(options: &DriverOptions) -> Result<Vec<String>> {
    Ok(["--acp".to_owned()]
        .into_iter()
        .chain(options.model_flag("--model"))
        .chain(options.reasoning_effort_flag())
        .collect())
}
