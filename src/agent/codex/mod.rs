//! Codex takes everything through `-c` overrides of its configuration.

mod config;
mod probes;

use toml_edit::{Array, Value};

use super::driver::Driver;
use super::native_config::NativeConfig;
use super::protocol::CodexAppServer;
use super::{
    Agent, AgentArgs, Invocation, LaunchContext, MAX_ARGUMENT_BYTES, ModelSource, ModelSourceKind,
    UsageSource,
};
use crate::error::Result;
use crate::model::skill::SkillFiles;
use crate::model::{brief, tool_names};
use crate::sys::{env, fs};

pub static AGENT: Agent = Agent {
    name: "codex",
    display_name: "Codex",
    install_command: "npm install -g @openai/codex",
    passthrough_commands: &[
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
    build_invocation: equip,
    driver: Driver {
        build_args: |_| Ok(vec!["app-server".to_owned()]),
        auto_approve_env_vars: &[],
        new_protocol: CodexAppServer::start,
        reclassify_outcome: Driver::KEEP_OUTCOME,
        providers: &["codex", "openai", "openai-codex"],
        transcripts_dir: Some(|env| Ok(config::home_dir(env)?.join("sessions"))),
    },
    native_config: NativeConfig {
        user_config_paths: |env| Ok(vec![config::home_dir(env)?.join("config.toml")]),
        project_config_paths: &[".codex/config.toml"],
        project_skills_dir: ".agents/skills",
        mcp_table_key: "mcp_servers",
        build_mcp_entry: entry,
        needs_registration: false,
        sync_home: None,
    },
    speckit_prefix: "$speckit-",
    model_sources: &[ModelSource {
        label: "codex debug models",
        kind: ModelSourceKind::Scriptable,
        read: probes::models,
    }],
    usage_source: Some(UsageSource {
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
fn equip(kit: &LaunchContext<'_>, mut args: AgentArgs) -> Result<Invocation> {
    let (memory, directions) =
        (brief::join_sections([brief::MEMORY_GUIDE, &kit.notes]), kit.instructions());
    let mut overrides = Vec::new();
    let mut from_server = memory.clone();
    if !directions.is_empty() {
        let users = config::developer_instructions(kit.env, kit.working_dir, &args)?;
        let merged = format!(
            "{}={}",
            config::INSTRUCTIONS_KEY,
            Value::from(brief::join_sections([&*users, &directions]))
        );
        let resumes = args.has_any(&["resume", "fork"])
            || kit.driver_options.is_some_and(|options| options.resume_id.is_some());
        if merged.len() < MAX_ARGUMENT_BYTES && !resumes {
            args.take_option_values(&config::OVERRIDE_FLAGS, config::sets_instructions);
            overrides.push(merged);
        } else {
            from_server = brief::join_sections([&*memory, &directions]);
        }
    }

    let overlay =
        (kit.publish_overlay)(SkillFiles::default().with_file("instructions.md", from_server))?;
    let mut server_args = Array::from_iter(&kit.mcp_server.args);
    server_args.push(format!("--instructions-file={}/instructions.md", fs::path_to_str(&overlay)?));
    let mut set = |key: &str, value: Value| {
        overrides.push(format!("mcp_servers.{}.{key}={value}", kit.mcp_server.name))
    };
    set("command", (&kit.mcp_server.command).into());
    set("args", server_args.into());
    set("env_vars", Value::from_iter(&kit.mcp_server.forwarded_env_vars));
    // Otherwise the first request may go out before our tools are known.
    set("required", true.into());
    set("omit_tools_from", Value::from_iter(OMIT_TOOLS_FROM));
    for tool in tool_names::PRE_APPROVED {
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
        env::CYBORGY_HOME,
        env::CYBORGY_DATA_HOME,
        env::CYBORGY_CACHE_HOME,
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
