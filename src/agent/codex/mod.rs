//! Codex takes everything through `-c` overrides of its configuration.

mod config;
mod probes;

use toml_edit::{Array, Value};

use super::driver::Driver;
use super::native::Native;
use super::protocol::AppServer;
use super::{ARGUMENT_LIMIT, Agent, Args, Invocation, Kit, ModelSource, SourceKind, UsageSource};
use crate::error::Result;
use crate::model::skill::Files;
use crate::model::{brief, tool};
use crate::sys::{env, fs};

pub static AGENT: Agent = Agent {
    name: "codex",
    title: "Codex",
    install: "npm install -g @openai/codex",
    plain_commands: &[
        "-V",
        "archive",
        "completion",
        "delete",
        "doctor",
        "exec-server",
        "features",
        "help",
        "login",
        "logout",
        "mcp",
        "migrate-nfs-db",
        "migrate-rollouts",
        "plugin",
        "queue",
        "remote-control",
        "sandbox",
        "unarchive",
        "update",
    ],
    folder_options: &["-C", "--cd"],
    equip,
    driver: Driver {
        args: |_| Ok(vec!["app-server".to_owned()]),
        unset: &[],
        protocol: AppServer::start,
        reclassify: Driver::AS_REPORTED,
        providers: &["codex", "openai", "openai-codex"],
        transcripts: Some(|env| Ok(config::home(env)?.join("sessions"))),
    },
    native: Native {
        user_config: |env| Ok(vec![config::home(env)?.join("config.toml")]),
        project_config: &[".codex/config.toml"],
        project_skills: ".agents/skills",
        table: "mcp_servers",
        entry,
        needs_entry: false,
        settle: None,
    },
    speckit: "$speckit-",
    models: &[ModelSource {
        label: "codex debug models",
        kind: SourceKind::Scriptable,
        read: probes::models,
    }],
    usage: Some(UsageSource {
        label: "account/rateLimits/read over app-server",
        read: probes::usage,
    }),
};

/// Without this, models that call tools from code are not told about ours.
const OMIT_TOOLS_FROM: [&str; 1] = ["deferred"];

/// Text has two ways to the model. `developer_instructions` carries more weight, so the role and
/// the skills go there. But it travels in argv, which is short and which other users can read, and
/// a resumed thread keeps its first value. So our MCP server's instructions, read from a file,
/// carry the notes, and the rest too whenever argv cannot.
fn equip(kit: &Kit<'_>, mut args: Args) -> Result<Invocation> {
    let (memory, directions) = (brief::join([brief::MEMORY_GUIDE, &kit.notes]), kit.directions());
    let mut overrides = Vec::new();
    let mut from_server = memory.clone();
    if !directions.is_empty() {
        let users = config::developer_instructions(kit.env, kit.folder, &args)?;
        let merged = format!(
            "{}={}",
            config::INSTRUCTIONS,
            Value::from(brief::join([&*users, &directions]))
        );
        let resumes = args.has(&["resume", "fork"])
            || kit.driven.is_some_and(|options| options.resume.is_some());
        if merged.len() < ARGUMENT_LIMIT && !resumes {
            args.take(&config::OVERRIDE, config::sets_instructions);
            overrides.push(merged);
        } else {
            from_server = brief::join([&*memory, &directions]);
        }
    }

    let overlay = (kit.publish)(Files::default().with("instructions.md", from_server))?;
    let mut server_args = Array::from_iter(&kit.mcp.args);
    server_args.push(format!("--instructions-file={}/instructions.md", fs::utf8(&overlay)?));
    let mut set = |key: &str, value: Value| {
        overrides.push(format!("mcp_servers.{}.{key}={value}", kit.mcp.name))
    };
    set("command", (&kit.mcp.command).into());
    set("args", server_args.into());
    set("env_vars", Value::from_iter(&kit.mcp.forwarded));
    // Otherwise the first request may go out before our tools are known.
    set("required", true.into());
    set("omit_tools_from", Value::from_iter(OMIT_TOOLS_FROM));
    for tool in tool::PRE_APPROVED {
        set(&format!("tools.{tool}.approval_mode"), "approve".into());
    }
    Ok(Invocation::new(overrides.into_iter().flat_map(|value| ["-c".to_owned(), value]), args))
}

/// Codex gives a server only the variables that its entry names.
fn entry(command: &str, args: &[String]) -> serde_json::Value {
    let variables = [
        env::API_URL,
        env::TOKEN,
        env::ALLOW_HTTP,
        "SSL_CERT_FILE",
        env::HOME,
        env::DATA_HOME,
        env::CACHE_HOME,
        env::WORKSPACE,
        env::ROLE,
        env::SESSION,
        env::SECRET_KEY,
        "XDG_CACHE_HOME",
        "XDG_DATA_HOME",
        "HTTPS_PROXY",
        "https_proxy",
        "HTTP_PROXY",
        "http_proxy",
        "ALL_PROXY",
        "all_proxy",
        "NO_PROXY",
        "no_proxy",
    ];
    serde_json::json!({
        "command": command,
        "args": args,
        "env_vars": variables,
        "omit_tools_from": OMIT_TOOLS_FROM,
    })
}
