//! Claude Code takes everything through flags.

use serde_json::{Value, json};

use super::driver::{Driver, Options, Thinking};
use super::native::Native;
use super::probe::{Framing, Probe, items};
use super::protocol::StreamJson;
use super::{Agent, Args, Invocation, Kit, ModelSource, SourceKind, UsageSource};
use crate::error::{Error, Result};
use crate::model::models::Model;
use crate::model::quota::Window;
use crate::model::skill::Files;
use crate::model::{brief, limits, tool};
use crate::sys::fs;

pub static AGENT: Agent = Agent {
    name: "claude",
    title: "Claude Code",
    install: "npm install -g @anthropic-ai/claude-code",
    plain_commands: &[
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
    equip,
    driver: Driver {
        args: driven_args,
        unset: &[],
        protocol: StreamJson::start,
        reclassify: Driver::AS_REPORTED,
        providers: &["claude", "anthropic"],
        transcripts: Some(|env| Ok(env.folder("CLAUDE_CONFIG_DIR", ".claude")?.join("projects"))),
    },
    native: Native {
        user_config: |env| Ok(vec![env.folder("CLAUDE_CONFIG_DIR", "")?.join(".claude.json")]),
        project_config: &[".mcp.json"],
        project_skills: ".claude/skills",
        table: "mcpServers",
        entry,
        needs_entry: false,
        settle: None,
    },
    speckit: "/speckit-",
    models: &[
        ModelSource {
            label: "initialize over stream-json",
            kind: SourceKind::Scriptable,
            read: models,
        },
        ModelSource {
            label: "its usual aliases",
            kind: SourceKind::Fallback,
            read: |_| Ok(["opus", "sonnet", "haiku"].map(|id| Model::new(id, None)).into()),
        },
    ],
    usage: Some(UsageSource { label: "get_usage over stream-json", read: usage }),
};

const STREAM_JSON: [&str; 4] =
    ["-p", "--input-format=stream-json", "--output-format=stream-json", "--verbose"];
const PROMPT_FILE: &str = "--append-system-prompt-file";
/// Claude drops skills' descriptions past a budget that its own skills fill on smaller models.
/// The value is the budget of its largest ones, plus our catalog.
const SKILL_BUDGET: (&str, usize) =
    ("SLASH_COMMAND_TOOL_CHAR_BUDGET", 40_000 + brief::CATALOG_BUDGET);
const SNAPSHOT: &str = "--system-prompt-snapshot";

fn equip(kit: &Kit<'_>, mut args: Args) -> Result<Invocation> {
    // Claude reads only the last of these files, so ours has to hold the user's.
    let users_prompt = match args.take(&[PROMPT_FILE], |_| true).pop() {
        Some(path) => fs::read_text(&kit.folder.join(path), limits::PROMPT)?,
        None => String::new(),
    };
    let prompt = brief::join([&*kit.prompt_beside_plugin(), &users_prompt]);
    let servers = json!({"mcpServers": {kit.mcp.name: entry(&kit.mcp.command, &kit.mcp.args)}});
    let overlay = (kit.publish)(
        Files::default().with("prompt.md", prompt).with("mcp.json", servers.to_string()),
    )?;
    let overlay = fs::utf8(&overlay)?;

    let mut allowed: Vec<_> =
        tool::PRE_APPROVED.map(|tool| format!("mcp__{}__{tool}", kit.mcp.name)).into();
    // The files that a skill refers to are outside the work tree.
    allowed.push(format!("Read(/{}/**)", fs::utf8(kit.overlays)?));

    // With `=`, an option that takes several values cannot swallow the user's prompt.
    let mut ours = vec![
        format!("--mcp-config={overlay}/mcp.json"),
        format!("--plugin-dir={}", fs::utf8(&kit.plugin)?),
        format!("{PROMPT_FILE}={overlay}/prompt.md"),
        format!("--allowedTools={}", allowed.join(",")),
    ];
    // A resumed conversation would otherwise keep its first system prompt, and miss the role.
    let resumes =
        args.has(&["--continue", "--resume", "--from-pr"]) || args.has_letter(&['c', 'r']);
    if resumes && !(kit.role.is_empty() && kit.persona.is_empty()) && !args.has(&[SNAPSHOT]) {
        ours.push(format!("{SNAPSHOT}=off"));
    }
    let mut invocation = Invocation::new(ours, args);
    let (variable, budget) = SKILL_BUDGET;
    if !kit.catalog.listed.is_empty() && kit.env.var(variable).is_none() {
        invocation.vars.push((variable, budget.to_string().into()));
    }
    if kit.driven.is_some() {
        // A background task that ends would start a turn of its own, which we would take for ours.
        invocation.vars.push(("CLAUDE_CODE_DISABLE_BACKGROUND_TASKS", "1".into()));
        // A request does not say where the shell is, so an earlier `cd` must not carry over.
        invocation.vars.push(("CLAUDE_BASH_MAINTAIN_PROJECT_WORKING_DIR", "1".into()));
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
    let mut pipe = probe.pipe(&args, Framing::Lines)?;
    pipe.send(
        &json!({"type": "control_request", "request_id": "1", "request": {"subtype": subtype}}),
    );
    let answer = pipe.receive(|message| message["type"] == "control_response")?;
    match answer["response"]["error"].as_str() {
        Some(message) => Err(Error::failed(message)),
        None => Ok(answer["response"]["response"].clone()),
    }
}

fn models(probe: &Probe<'_>) -> Result<Vec<Model>> {
    let model = |model: &Value| {
        let levels = items(&model["supportedEffortLevels"]).filter_map(Value::as_str);
        Some(
            Model::new(model["value"].as_str()?, model["displayName"].as_str())
                .with_reasoning(levels),
        )
    };
    Ok(items(&ask(probe, "initialize")?["models"]).filter_map(model).collect())
}

fn usage(probe: &Probe<'_>) -> Result<Vec<Window>> {
    let answer = ask(probe, "get_usage")?;
    let limits = &answer["rate_limits"];
    if answer["rate_limits_available"] == true && limits.is_null() {
        return Err(Error::failed("it could not fetch its quota"));
    }
    let general =
        limits.as_object().into_iter().flatten().map(|(name, limit)| (name.as_str(), limit));
    let by_model = items(&limits["model_scoped"])
        .filter_map(|limit| Some((limit["display_name"].as_str()?, limit)));
    let window = |(name, limit): (&str, &Value)| {
        Window::new(
            name,
            limit["utilization"].as_f64()?,
            limit["resets_at"].as_str().and_then(|time| time.parse().ok()),
        )
    };
    Ok(general.chain(by_model).filter_map(window).collect())
}

/// Approvals come over the control channel: Claude refuses to skip them when it runs as root.
fn driven_args(options: &Options) -> Result<Vec<String>> {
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
        options.thinking.map(|level| format!("--effort={}", level.max(Thinking::Low).name(""))),
    );
    args.extend(options.hook.as_ref().map(|hook| format!("--settings={}", hook.claude_settings())));
    args.extend(options.is_toolless.then(|| "--tools=".to_owned()));
    args.extend(options.resume.as_ref().map(|id| format!("--resume={id}")));
    args.extend(options.ephemeral.then(|| "--no-session-persistence".to_owned()));
    Ok(args)
}
