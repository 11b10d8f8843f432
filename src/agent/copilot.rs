//! GitHub Copilot CLI takes servers and skills through flags, and a prompt through a variable.

use serde_json::{Value, json};

use super::driver::{Driver, Options};
use super::native::Native;
use super::probe::{Framing, Probe, items};
use super::protocol::{Acp, error_in_last_text};
use super::{Agent, Args, Invocation, Kit, ModelSource, SourceKind, UsageSource};
use crate::error::{Error, Result};

use crate::model::models::Model;
use crate::model::quota::Window;
use crate::model::skill::Files;
use crate::model::{brief, tool};
use crate::sys::fs;

pub static AGENT: Agent = Agent {
    name: "copilot",
    title: "GitHub Copilot CLI",
    install: "npm install -g @github/copilot",
    plain_commands: &[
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
    equip,
    driver: Driver {
        args: driven_args,
        unset: &["COPILOT_ALLOW_ALL"],
        protocol: Acp::start,
        reclassify: error_in_last_text,
        providers: &["copilot", "github-copilot"],
        transcripts: Some(|env| Ok(env.folder("COPILOT_HOME", ".copilot")?.join("session-state"))),
    },
    native: Native {
        user_config: |env| {
            Ok(vec![env.folder("COPILOT_HOME", ".copilot")?.join("mcp-config.json")])
        },
        // Not `.mcp.json`, which it reads too: that one is Claude's.
        project_config: &[".github/mcp.json"],
        project_skills: ".github/skills",
        table: "mcpServers",
        entry,
        needs_entry: false,
        settle: None,
    },
    speckit: "/speckit-",
    models: &[
        ModelSource {
            label: "models.list over --headless",
            kind: SourceKind::Scriptable,
            read: account_models,
        },
        ModelSource {
            label: "the /model selector",
            kind: SourceKind::Interactive,
            read: selector_models,
        },
        ModelSource {
            label: "copilot help config",
            kind: SourceKind::Fallback,
            read: documented_models,
        },
    ],
    usage: Some(UsageSource { label: "account.getQuota over --headless", read: usage }),
};

const INSTRUCTION_DIRS: &str = "COPILOT_CUSTOM_INSTRUCTIONS_DIRS";

fn equip(kit: &Kit<'_>, args: Args) -> Result<Invocation> {
    let servers = json!({"mcpServers": {kit.mcp.name: entry(&kit.mcp.command, &kit.mcp.args)}});
    let prompt = brief::without_imports(&kit.prompt_beside_plugin());
    let overlay = (kit.publish)(
        Files::default()
            .with("mcp.json", servers.to_string())
            .with("cyborgy.instructions.md", prompt),
    )?;
    let overlay = fs::utf8(&overlay)?;

    let mut ours = vec![
        "--additional-mcp-config".to_owned(),
        format!("@{overlay}/mcp.json"),
        "--plugin-dir".to_owned(),
        fs::utf8(&kit.plugin)?.to_owned(),
    ];
    ours.extend(tool::PRE_APPROVED.map(|tool| format!("--allow-tool={}({tool})", kit.mcp.name)));
    let users = kit.env.text(INSTRUCTION_DIRS).unwrap_or_default();
    let folders = users.split(',').filter(|folder| !folder.is_empty() && !kit.is_overlay(folder));
    Ok(Invocation::new(ours, args)
        .with_var(INSTRUCTION_DIRS, folders.chain([overlay]).collect::<Vec<_>>().join(",")))
}

fn entry(command: &str, args: &[String]) -> Value {
    json!({"type": "local", "command": command, "args": args})
}

fn ask(probe: &Probe<'_>, method: &str) -> Result<Value> {
    probe
        .pipe(&["--headless", "--stdio", "--no-auto-update"], Framing::ContentLength)?
        .request(method, json!({}))
}

fn account_models(probe: &Probe<'_>) -> Result<Vec<Model>> {
    let answer = ask(probe, "models.list")?;
    let allowed = items(&answer["models"]).filter(|model| model["policy"]["state"] != "disabled");
    let model = |model: &Value| {
        let levels = items(&model["supportedReasoningEfforts"]).filter_map(Value::as_str);
        Some(Model::new(model["id"].as_str()?, model["name"].as_str()).with_reasoning(levels))
    };
    Ok(allowed.filter_map(model).collect())
}

/// With a provider of the user's own there is no account to ask, and only the selector knows.
fn selector_models(probe: &Probe<'_>) -> Result<Vec<Model>> {
    const ASKS_TRUST: &str = "❯ 1. Yes";
    const READY: &str = "/ commands";
    let mut terminal = probe.terminal(&["--no-auto-update", "--disable-builtin-mcps"])?;
    if terminal
        .wait_for(|screen| screen.contains(ASKS_TRUST) || screen.contains(READY))?
        .contains("Confirm folder trust")
    {
        // This trusts our own empty folder, for this session.
        terminal.press("\r");
    }
    let prompt =
        terminal.wait_for(|screen| screen.contains(READY) && !screen.contains(ASKS_TRUST))?;
    if prompt.contains("/login") {
        return Err(Error::failed("it is not signed in"));
    }
    Ok(selector_rows(&terminal.open_screen("/model", |screen| screen.contains("Search models"))?))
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
    labels.filter(|label| Model::is_id(label)).map(|id| Model::new(id, None)).collect()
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

fn usage(probe: &Probe<'_>) -> Result<Vec<Window>> {
    let answer = ask(probe, "account.getQuota")?;
    let quotas = answer["quotaSnapshots"].as_object().into_iter().flatten();
    let limited = quotas.filter(|(_, quota)| {
        quota["isUnlimitedEntitlement"] != true && quota["entitlementRequests"] != 0
    });
    let window = |(name, quota): (&String, &Value)| {
        let resets_at = quota["resetDate"].as_str().and_then(|time| time.parse().ok());
        Window::new(name, 100.0 - quota["remainingPercentage"].as_f64()?, resets_at)
    };
    Ok(limited.filter_map(window).collect())
}

fn driven_args(options: &Options) -> Result<Vec<String>> {
    Ok(["--acp".to_owned()]
        .into_iter()
        .chain(options.model_flag("--model"))
        .chain(options.reasoning_effort_flag())
        .collect())
}
