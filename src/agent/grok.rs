//! Grok Build takes a prompt through `--rules`, and servers only from its config.

use serde_json::{Value, json};

use super::driver::{Approval, Driver, Options};
use super::native::Native;
use super::probe::{Framing, Probe};
use super::protocol::{Acp, Dialect, decision};
use super::{ARGUMENT_LIMIT, Agent, Args, Invocation, Kit, ModelSource, SourceKind, UsageSource};
use crate::error::{Error, Kind, Result};
use crate::model::models::Model;
use crate::model::profile::Profile;
use crate::model::quota::Window;
use crate::model::skill::Files;
use crate::model::{brief, tool};
use crate::sys::fs;

pub static AGENT: Agent = Agent {
    name: "grok",
    title: "Grok Build",
    install: "npm install -g @xai-official/grok",
    plain_commands: &[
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
    equip,
    driver: Driver {
        args: driven_args,
        unset: &[],
        protocol: |options| {
            Acp::start_with(options, Dialect { meta: session_meta, reply, ..Dialect::PLAIN })
        },
        reclassify: Driver::AS_REPORTED,
        providers: &["grok", "xai"],
        transcripts: Some(|env| Ok(env.folder("GROK_HOME", ".grok")?.join("sessions"))),
    },
    native: Native {
        user_config: |env| Ok(vec![env.folder("GROK_HOME", ".grok")?.join("config.toml")]),
        project_config: &[".grok/config.toml"],
        project_skills: ".grok/skills",
        table: "mcp_servers",
        entry,
        needs_entry: true,
        settle: None,
    },
    speckit: "/speckit-",
    models: &[ModelSource { label: "grok models", kind: SourceKind::Scriptable, read: models }],
    usage: Some(UsageSource { label: "x.ai/billing over ACP", read: usage }),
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
fn equip(kit: &Kit<'_>, mut args: Args) -> Result<Invocation> {
    let mut ours: Vec<_> =
        tool::PRE_APPROVED.map(|tool| format!("--allow=MCPTool({}__{tool})", kit.mcp.name)).into();
    let ignores_rules = args.first() == Some("agent")
        || args.has(&["--continue", "--resume", "--system-prompt", "--system-prompt-override"])
        || args.has_letter(&['c', 'r']);
    let mut from_server = kit.notes.clone();
    let mut over_protocol = None;
    if kit.driven.is_some() {
        over_protocol = Some(brief::join([brief::MEMORY_GUIDE, &kit.directions()]));
    } else if ignores_rules {
        from_server = brief::join([FETCH_THE_REST, &kit.notes]);
    } else {
        // Grok refuses a second `--rules`.
        let users =
            args.take(&["--rules", "--append-system-prompt"], |_| true).join("\n\n".as_ref());
        let rules = brief::join([&users.to_string_lossy(), brief::MEMORY_GUIDE, &kit.directions()]);
        if rules.len() >= ARGUMENT_LIMIT {
            let message = "Grok takes the role, the cybo and your `--rules` as one argument, \
                           which is limited to 128 KiB";
            return Err(Error::new(Kind::TooLarge, message).hint("move the detail into a skill"));
        }
        ours.extend(["--rules".to_owned(), rules]);
    }

    let mut instructions = String::new();
    if !from_server.is_empty() {
        let overlay = (kit.publish)(Files::default().with("instructions.md", from_server))?;
        instructions = format!("{}/instructions.md", fs::utf8(&overlay)?);
    }
    let invocation = Invocation { rules: over_protocol, ..Invocation::new(ours, args) };
    Ok(invocation.with_var(COMMAND, &kit.mcp.command).with_var(INSTRUCTIONS, instructions))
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
    Ok(ids.filter(|id| Model::is_id(id)).map(|id| Model::new(id, None)).collect())
}

fn usage(probe: &Probe<'_>) -> Result<Vec<Window>> {
    let mut pipe = probe.pipe(&["agent", "--no-leader", "stdio"], Framing::Lines)?;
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
            .and_then(|used| Window::new(&name, used, resets_at)),
    ))
}

fn driven_args(options: &Options) -> Result<Vec<String>> {
    let mut args =
        ["--permission-mode=default", "agent", "--no-leader"].map(str::to_owned).to_vec();
    args.extend(options.model_flag("--model"));
    args.extend(options.reasoning_effort_flag());
    args.push("stdio".to_owned());
    Ok(args)
}

fn session_meta(options: &Options) -> Value {
    let mut meta = json!({"rules": options.rules});
    if options.approval == Approval::Ask {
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
                && tool::PRE_APPROVED.contains(&tool);
            is_ours.then(|| decision(params, true))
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
