//! Claude Code takes everything through flags.

use serde_json::{Value, json};

use super::driver::{Driver, DriverOptions, ThinkingLevel};
use super::native_config::NativeConfig;
use super::probe::{Framing, Probe, array_items};
use super::protocol::StreamJson;
use super::{
    Agent, AgentArgs, Invocation, LaunchContext, ModelSource, ModelSourceKind, UsageSource,
};
use crate::error::{Error, Result};
use crate::model::model_catalog::Model;
use crate::model::quota::QuotaWindow;
use crate::model::skill::SkillFiles;
use crate::model::{brief, limits, tool_names};
use crate::sys::fs;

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
    folder_options: &[],
    build_invocation: equip,
    driver: Driver {
        build_args: driven_args,
        auto_approve_env_vars: &[],
        new_protocol: StreamJson::start,
        reclassify_outcome: Driver::KEEP_OUTCOME,
        providers: &["claude", "anthropic"],
        transcripts_dir: Some(|env| {
            Ok(env.var_dir_or_home("CLAUDE_CONFIG_DIR", ".claude")?.join("projects"))
        }),
    },
    native_config: NativeConfig {
        user_config_paths: |env| {
            Ok(vec![env.var_dir_or_home("CLAUDE_CONFIG_DIR", "")?.join(".claude.json")])
        },
        project_config_paths: &[".mcp.json"],
        project_skills_dir: ".claude/skills",
        mcp_table_key: "mcpServers",
        build_mcp_entry: entry,
        needs_registration: false,
        sync_home: None,
    },
    speckit_prefix: "/speckit-",
    model_sources: &[
        ModelSource {
            label: "initialize over stream-json",
            kind: ModelSourceKind::Scriptable,
            read: models,
        },
        ModelSource {
            label: "its usual aliases",
            kind: ModelSourceKind::Fallback,
            read: |_| Ok(["opus", "sonnet", "haiku"].map(|id| Model::new(id, None)).into()),
        },
    ],
    usage_source: Some(UsageSource { label: "get_usage over stream-json", read: usage }),
};

const STREAM_JSON: [&str; 4] =
    ["-p", "--input-format=stream-json", "--output-format=stream-json", "--verbose"];
const PROMPT_FILE: &str = "--append-system-prompt-file";
/// Claude drops skills' descriptions past a budget that its own skills fill on smaller models.
/// The value is the budget of its largest ones, plus our catalog.
const SKILL_BUDGET: (&str, usize) =
    ("SLASH_COMMAND_TOOL_CHAR_BUDGET", 40_000 + brief::CATALOG_BUDGET_BYTES);
const SNAPSHOT: &str = "--system-prompt-snapshot";

fn equip(kit: &LaunchContext<'_>, mut args: AgentArgs) -> Result<Invocation> {
    // Claude reads only the last of these files, so ours has to hold the user's.
    let users_prompt = match args.take_option_values(&[PROMPT_FILE], |_| true).pop() {
        Some(path) => fs::read_text(&kit.working_dir.join(path), limits::PROMPT_BYTES)?,
        None => String::new(),
    };
    let prompt = brief::join_sections([&*kit.prompt_without_plugin_skills(), &users_prompt]);
    let servers = json!({"mcpServers": {kit.mcp_server.name: entry(&kit.mcp_server.command, &kit.mcp_server.args)}});
    let overlay = (kit.publish_overlay)(
        SkillFiles::default()
            .with_file("prompt.md", prompt)
            .with_file("mcp.json", servers.to_string()),
    )?;
    let overlay = fs::path_to_str(&overlay)?;

    let mut allowed: Vec<_> =
        tool_names::PRE_APPROVED.map(|tool| format!("mcp__{}__{tool}", kit.mcp_server.name)).into();
    // The files that a skill refers to are outside the work tree.
    allowed.push(format!("Read(/{}/**)", fs::path_to_str(kit.overlays_dir)?));

    // With `=`, an option that takes several values cannot swallow the user's prompt.
    let mut ours = vec![
        format!("--mcp-config={overlay}/mcp.json"),
        format!("--plugin-dir={}", fs::path_to_str(&kit.plugin_dir)?),
        format!("{PROMPT_FILE}={overlay}/prompt.md"),
        format!("--allowedTools={}", allowed.join(",")),
    ];
    // A resumed conversation would otherwise keep its first system prompt, and miss the role.
    let resumes =
        args.has_any(&["--continue", "--resume", "--from-pr"]) || args.has_short_flag(&['c', 'r']);
    if resumes
        && !(kit.role_instructions.is_empty() && kit.persona.is_empty())
        && !args.has_any(&[SNAPSHOT])
    {
        ours.push(format!("{SNAPSHOT}=off"));
    }
    let mut invocation = Invocation::new(ours, args);
    let (variable, budget) = SKILL_BUDGET;
    if !kit.skill_catalog.listed.is_empty() && kit.env.var(variable).is_none() {
        invocation.env_vars.push((variable, budget.to_string().into()));
    }
    if kit.driver_options.is_some() {
        // A background task that ends would start a turn of its own, which we would take for ours.
        invocation.env_vars.push(("CLAUDE_CODE_DISABLE_BACKGROUND_TASKS", "1".into()));
        // A request does not say where the shell is, so an earlier `cd` must not carry over.
        invocation.env_vars.push(("CLAUDE_BASH_MAINTAIN_PROJECT_WORKING_DIR", "1".into()));
    }
    Ok(invocation)
}

/// Without `alwaysLoad`, the model would have to search for our tools before it could call them.
fn entry(command: &str, args: &[String]) -> Value {
    json!({"command": command, "args": args, "alwaysLoad": true})
}

/// Asks over the control channel, with no model call and none of the user's hooks or servers.
fn ask(probe: &Probe<'_>, subtype: &str) -> Result<Value> {
    let args = [&STREAM_JSON[..], &["--safe-mode", "--no-session-persistence"]].concat();
    let mut pipe = probe.spawn_piped(&args, Framing::Lines)?;
    pipe.send(
        &json!({"type": "control_request", "request_id": "1", "request": {"subtype": subtype}}),
    );
    let answer = pipe.recv_matching(|message| message["type"] == "control_response")?;
    match answer["response"]["error"].as_str() {
        Some(message) => Err(Error::failed(message)),
        None => Ok(answer["response"]["response"].clone()),
    }
}

fn models(probe: &Probe<'_>) -> Result<Vec<Model>> {
    let model = |model: &Value| {
        let levels = array_items(&model["supportedEffortLevels"]).filter_map(Value::as_str);
        Some(
            Model::new(model["value"].as_str()?, model["displayName"].as_str())
                .with_reasoning(levels),
        )
    };
    Ok(array_items(&ask(probe, "initialize")?["models"]).filter_map(model).collect())
}

fn usage(probe: &Probe<'_>) -> Result<Vec<QuotaWindow>> {
    let answer = ask(probe, "get_usage")?;
    let limits = &answer["rate_limits"];
    if answer["rate_limits_available"] == true && limits.is_null() {
        return Err(Error::failed("it could not fetch its quota"));
    }
    let general =
        limits.as_object().into_iter().flatten().map(|(name, limit)| (name.as_str(), limit));
    let by_model = array_items(&limits["model_scoped"])
        .filter_map(|limit| Some((limit["display_name"].as_str()?, limit)));
    let window = |(name, limit): (&str, &Value)| {
        QuotaWindow::new(
            name,
            limit["utilization"].as_f64()?,
            limit["resets_at"].as_str().and_then(|time| time.parse().ok()),
        )
    };
    Ok(general.chain(by_model).filter_map(window).collect())
}

/// Approvals come over the control channel: Claude refuses to skip them when it runs as root.
fn driven_args(options: &DriverOptions) -> Result<Vec<String>> {
    let mut args: Vec<_> = STREAM_JSON
        .into_iter()
        .chain([
            "--include-partial-messages",
            "--permission-prompt-tool=stdio",
            "--permission-mode=manual",
            "--disallowedTools=AskUserQuestion,EnterPlanMode,ExitPlanMode",
        ])
        .map(str::to_owned)
        .collect();
    args.extend(options.model_flag("--model"));
    args.extend(
        options
            .thinking
            .map(|level| format!("--effort={}", level.max(ThinkingLevel::Low).name(""))),
    );
    args.extend(options.hook.as_ref().map(|hook| format!("--settings={}", hook.claude_settings())));
    args.extend(options.disable_builtin_tools.then(|| "--tools=".to_owned()));
    args.extend(options.resume_id.as_ref().map(|id| format!("--resume={id}")));
    args.extend(options.ephemeral.then(|| "--no-session-persistence".to_owned()));
    Ok(args)
}
