//! Grok Build takes a prompt through `--rules`, and servers only from its config.

use serde_json::{Value, json};

use super::driver::{ApprovalPolicy, Driver, DriverOptions};
use super::native_config::NativeConfig;
use super::probe::{Framing, Probe};
use super::protocol::{Acp, AcpDialect, permission_response};
use super::{
    Agent, AgentArgs, Invocation, LaunchContext, MAX_ARGUMENT_BYTES, ModelSource, ModelSourceKind,
    UsageSource,
};
use crate::error::{Error, ErrorKind, Result};
use crate::model::model_catalog::Model;
use crate::model::profile::Profile;
use crate::model::quota::QuotaWindow;
use crate::model::skill::SkillFiles;
use crate::model::{brief, tool_names};
use crate::sys::fs;

pub static AGENT: Agent = Agent {
    name: "grok",
    display_name: "Grok Build",
    install_command: "npm install -g @xai-official/grok",
    passthrough_commands: &[
        "-v",
        "clone",
        "completions",
        "cursor-worker",
        "disk-usage",
        "doctor",
        "du",
        "export",
        "help",
        "inspect",
        "leader",
        "login",
        "logout",
        "mcp",
        "memory",
        "models",
        "plugin",
        "sessions",
        "setup",
        "trace",
        "update",
        "usage",
        "v",
        "version",
        "worktree",
        "wrap",
    ],
    folder_options: &["--cwd"],
    build_invocation: equip,
    driver: Driver {
        build_args: driven_args,
        auto_approve_env_vars: &[],
        new_protocol: |options| {
            Acp::start_with_dialect(
                options,
                AcpDialect {
                    session_meta: session_meta,
                    auto_reply: reply,
                    ..AcpDialect::STANDARD
                },
            )
        },
        reclassify_outcome: Driver::KEEP_OUTCOME,
        providers: &["grok", "xai"],
        transcripts_dir: Some(|env| {
            Ok(env.var_dir_or_home("GROK_HOME", ".grok")?.join("sessions"))
        }),
    },
    native_config: NativeConfig {
        user_config_paths: |env| {
            Ok(vec![env.var_dir_or_home("GROK_HOME", ".grok")?.join("config.toml")])
        },
        project_config_paths: &[".grok/config.toml"],
        project_skills_dir: ".grok/skills",
        mcp_table_key: "mcp_servers",
        build_mcp_entry: entry,
        needs_registration: true,
        sync_home: None,
    },
    speckit_prefix: "/speckit-",
    model_sources: &[ModelSource {
        label: "grok models",
        kind: ModelSourceKind::Scriptable,
        read: models,
    }],
    usage_source: Some(UsageSource { label: "x.ai/billing over ACP", read: usage }),
};

/// The entry is the same for every launch; these two variables are what differs.
const COMMAND: &str = "CYBORGY_GROK_COMMAND";
const INSTRUCTIONS: &str = "CYBORGY_GROK_INSTRUCTIONS";

/// It does nothing, but Grok's manual names `tee` as a command that it always asks about.
const MAKES_IT_ASK: &str = "tee </dev/null && ";

const FETCH_THE_REST: &str = "Before anything else, call `get_workspace`: it has your role, which \
                              replaces any earlier one, and this workspace's skills. Use `recall` \
                              before a task, and `remember` for what a later session should know.";

/// `--rules` travels in argv, which other users can read, so the notes go as our server's
/// instructions. Grok cuts those at 2 KB, which the notes just fit.
fn equip(kit: &LaunchContext<'_>, mut args: AgentArgs) -> Result<Invocation> {
    let mut ours: Vec<_> = tool_names::PRE_APPROVED
        .map(|tool| format!("--allow=MCPTool({}__{tool})", kit.mcp_server.name))
        .into();
    let ignores_rules = args.first() == Some("agent")
        || args.has_any(&["--continue", "--resume", "--system-prompt", "--system-prompt-override"])
        || args.has_short_flag(&['c', 'r']);
    let mut from_server = kit.notes.clone();
    let mut over_protocol = None;
    if kit.driver_options.is_some() {
        over_protocol = Some(brief::join_sections([brief::MEMORY_GUIDE, &kit.instructions()]));
    } else if ignores_rules {
        from_server = brief::join_sections([FETCH_THE_REST, &kit.notes]);
    } else {
        // Grok refuses a second `--rules`.
        let users = args
            .take_option_values(&["--rules", "--append-system-prompt"], |_| true)
            .join("\n\n".as_ref());
        let rules = brief::join_sections([
            &users.to_string_lossy(),
            brief::MEMORY_GUIDE,
            &kit.instructions(),
        ]);
        if rules.len() >= MAX_ARGUMENT_BYTES {
            let message = "Grok takes the role, the cybo and your `--rules` as one argument, \
                           which is limited to 128 KiB";
            return Err(
                Error::new(ErrorKind::TooLarge, message).hint("move the detail into a skill")
            );
        }
        ours.extend(["--rules".to_owned(), rules]);
    }

    let mut instructions = String::new();
    if !from_server.is_empty() {
        let overlay =
            (kit.publish_overlay)(SkillFiles::default().with_file("instructions.md", from_server))?;
        instructions = format!("{}/instructions.md", fs::path_to_str(&overlay)?);
    }
    let invocation = Invocation { rules: over_protocol, ..Invocation::new(ours, args) };
    Ok(invocation
        .with_env_var(COMMAND, &kit.mcp_server.command)
        .with_env_var(INSTRUCTIONS, instructions))
}

fn entry(command: &str, args: &[String]) -> Value {
    let args = [args, &[format!("--instructions-file=${{{INSTRUCTIONS}:-}}")]].concat();
    json!({"command": format!("${{{COMMAND}:-{command}}}"), "args": args})
}

fn models(probe: &Probe<'_>) -> Result<Vec<Model>> {
    let listed = probe.output(&["models"])?;
    let rows =
        listed.lines().map(str::trim).skip_while(|line| !line.starts_with("Available models"));
    let ids = rows.filter_map(|row| row.strip_prefix(['*', '-'])?.split_whitespace().next());
    Ok(ids.filter(|id| Model::looks_like_id(id)).map(|id| Model::new(id, None)).collect())
}

fn usage(probe: &Probe<'_>) -> Result<Vec<QuotaWindow>> {
    let mut pipe = probe.spawn_piped(&["agent", "--no-leader", "stdio"], Framing::Lines)?;
    pipe.request("initialize", json!({"protocolVersion": 1, "clientCapabilities": {}}))?;
    let billing = pipe.request("_x.ai/billing", json!({}))?;
    let period = &billing["config"]["currentPeriod"];
    let name = period["type"]
        .as_str()
        .and_then(|kind| kind.rsplit('_').next())
        .unwrap_or("credits")
        .to_lowercase();
    let resets_at = period["end"].as_str().and_then(|time| time.parse().ok());
    Ok(Vec::from_iter(
        billing["config"]["creditUsagePercent"]
            .as_f64()
            .and_then(|used| QuotaWindow::new(&name, used, resets_at)),
    ))
}

fn driven_args(options: &DriverOptions) -> Result<Vec<String>> {
    let mut args =
        ["--permission-mode=default", "agent", "--no-leader"].map(str::to_owned).to_vec();
    args.extend(options.model_flag("--model"));
    args.extend(options.reasoning_effort_flag());
    args.push("stdio".to_owned());
    Ok(args)
}

fn session_meta(options: &DriverOptions) -> Value {
    let mut meta = json!({"rules": options.protocol_instructions});
    if options.approval == ApprovalPolicy::Ask {
        meta["x.ai/hooks"] =
            json!({"PreToolUse": [{"matcher": "*", "hookCallbackIds": ["cyborgy"]}]});
    }
    meta
}

/// `grok agent` ignores `--allow` and `--deny`, so we do their work here.
fn reply(method: &str, params: &Value) -> Option<Value> {
    match method {
        "session/request_permission" => {
            let call = &params["toolCall"];
            let (server, tool) = call["rawInput"]["tool_name"]
                .as_str()
                .filter(|name| call["title"] == *name)?
                .split_once("__")?;
            let is_ours = [Profile::Prod, Profile::Dev].map(Profile::program).contains(&server)
                && tool_names::PRE_APPROVED.contains(&tool);
            is_ours.then(|| permission_response(params, true))
        }
        // A hook cannot wait for the user, as it allows once it times out. So it has the model
        // send the command again, in a form that Grok asks about.
        "_x.ai/hooks/run"
            if changes_unasked(params["toolInput"]["command"].as_str().unwrap_or_default()) =>
        {
            let message = format!(
                "This needs the user's approval. To ask for it, run it again with \
                 `{MAKES_IT_ASK}` in front."
            );
            Some(json!({"decision": "deny", "systemMessage": message}))
        }
        "_x.ai/hooks/run" => Some(json!({"decision": "continue"})),
        _ => None,
    }
}

/// Grok takes these for harmless, although they can change something.
fn changes_unasked(command: &str) -> bool {
    let words: Vec<_> =
        command.split(|c: char| c.is_whitespace() || ";&|()/'\"".contains(c)).collect();
    let has = |word| words.contains(&word);
    let writes =
        ["touch", "mkdir", "sort", "uniq"].into_iter().any(has) || (has("git") && has("branch"));
    writes && !command.starts_with(MAKES_IT_ASK)
}
