//! Supports Codex, which accepts our MCP server and prompt through `-c` overrides of its config.

mod config;
mod probes;
mod transcript;

use serde_json::json;
use sha2::{Digest, Sha256};
use toml_edit::{Array, Value};

use crate::agent::driver::{Driver, LiveUsage};
use crate::agent::native_config::NativeConfig;
use crate::agent::native_setup::{NativeSetup, SHARED_SKILLS_DIR, SetupPaths};
use crate::agent::prompt_hook::{self, PromptHook};
use crate::agent::protocol::CodexAppServer;
use crate::agent::state::{self, AgentState, StatePaths};
use crate::agent::{
    Agent, AgentArgs, ApprovalPolicy, DriverOptions, Invocation, LaunchContext, MAX_ARGUMENT_BYTES,
    McpServerConfig, ModelSource, ModelSourceKind, UsageSource,
};
use crate::error::Result;
use crate::model::skill::SkillFiles;
use crate::model::tool_names;
use crate::prompt::brief;
use crate::sys::{env, fs};

/// The description of Codex.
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
    working_dir_options: &["-C", "--cd"],
    build_invocation,
    driver: Driver {
        build_args: |_| Ok(vec!["app-server".to_owned()]),
        auto_approve_env_vars: &[],
        new_protocol: CodexAppServer::start,
        reclassify_outcome: Driver::KEEP_OUTCOME,
        live_usage: LiveUsage::Tokens,
        providers: &["codex", "openai", "openai-codex"],
    },
    native_config: NativeConfig {
        user_config_paths: |env| Ok(vec![config::home_dir(env)?.join("config.toml")]),
        project_config_paths: &[".codex/config.toml"],
        project_skills_dir: ".agents/skills",
        mcp_table_key: "mcp_servers",
        build_mcp_entry,
        needs_registration: false,
        sync_home: None,
    },
    native_setup: NativeSetup {
        user_paths: |env| {
            let paths = SetupPaths::new(
                &config::home_dir(env)?,
                &INSTRUCTION_FILES,
                &["skills"],
                &["prompts"],
            );
            paths.with_first_instructions_only().with_shared_skills(env)
        },
        project_paths: |_, dir| {
            SetupPaths::new(dir, &INSTRUCTION_FILES, &[SHARED_SKILLS_DIR], &[])
                .with_first_instructions_only()
        },
        follows_imports: false,
        skill_keys: &[],
    },
    state: AgentState {
        locate: |env| Ok(StatePaths::new(config::home_dir(env)?, &USER_SETTINGS)),
        project_settings: &[".codex/hooks.json", ".codex/rules"],
        remove_harmless_keys: |_, settings| state::remove_keys(settings, &HARMLESS_KEYS),
    },
    transcripts: Some(transcript::FORMAT),
    headless_arg: "exec",
    speckit_prefix: "$speckit-",
    model_sources: &[ModelSource {
        label: "codex debug models",
        kind: ModelSourceKind::Scriptable,
        read: probes::read_models,
    }],
    usage_source: Some(UsageSource {
        label: "account/rateLimits/read over app-server",
        read: probes::read_usage,
    }),
};

/// The files of instructions in one folder, of which Codex reads the first that exists.
const INSTRUCTION_FILES: [&str; 2] = ["AGENTS.override.md", "AGENTS.md"];
/// The name under which Codex knows the first prompt hook of its command line.
const PROMPT_HOOK_KEY: &str = "/<session-flags>/config.toml:user_prompt_submit:0:0";
/// The time that a third-party server has to start. Its first start may have to download it.
const SERVER_START_SECONDS: i64 = 60;

/// The entries of Codex's folder that say what it runs, or what it is told.
const USER_SETTINGS: [&str; 8] = [
    ".env",
    "AGENTS.md",
    "AGENTS.override.md",
    "config.toml",
    "hooks.json",
    "prompts",
    "rules",
    "skills",
];
/// The keys that Codex sets by itself. Under `projects`, it notes the folders in which it has worked.
const HARMLESS_KEYS: [&str; 5] = ["model", "model_reasoning_effort", "notice", "projects", "tui"];

/// The value of our MCP server's `omit_tools_from` setting. Without it, models that call tools from
/// code are not told about our tools.
const OMIT_TOOLS_FROM: [&str; 1] = ["deferred"];

/// Builds the config overrides that give Codex our MCP server and prompt.
///
/// Text can reach the model in two ways:
///
/// - `developer_instructions` carries more weight, so the role and the skills go there. But the
///   value is passed on the command line, which is limited in size and which other users can read.
///   A resumed thread also keeps the first value that it was given.
/// - Our MCP server's instructions are read from a file in an overlay (a generated directory in our
///   cache). The file always carries the notes, and carries the role and the skills too whenever
///   the command line cannot.
fn build_invocation(launch: &LaunchContext<'_>, mut args: AgentArgs) -> Result<Invocation> {
    let mut server_instructions = brief::join_sections([launch.memory_guide, &launch.notes]);
    let instructions = launch.instructions();
    let mut overrides = Vec::new();
    if !instructions.is_empty() {
        let user_instructions =
            config::developer_instructions(launch.env, launch.working_dir, &args)?;
        let merged = brief::join_sections([user_instructions.as_str(), &instructions]);
        let assignment = format!("{}={}", config::INSTRUCTIONS_KEY, Value::from(merged));
        let is_resuming = args.has_any(&["resume", "fork"])
            || launch.driver_options.is_some_and(|options| options.resume_id.is_some());
        if assignment.len() < MAX_ARGUMENT_BYTES && !is_resuming {
            // Remove the user's own override, which would come later and replace the merged value.
            // The merged value already includes the user's text.
            args.take_option_values(&config::OVERRIDE_FLAGS, config::sets_instructions);
            overrides.push(assignment);
        } else {
            server_instructions =
                brief::join_sections([server_instructions.as_str(), &instructions]);
        }
    }

    let files = SkillFiles::default().with_file("instructions.md", server_instructions);
    let overlay = (launch.publish_overlay)(files)?;
    let instructions_file = format!("{}/instructions.md", fs::path_to_str(&overlay)?);
    overrides.extend(mcp_server_overrides(&launch.mcp_server, &instructions_file));
    overrides.extend(launch.prompt_hook.iter().flat_map(prompt_hook_overrides));
    let is_headless = launch.driver_options.is_some() || args.has_any(&[AGENT.headless_arg]);
    if is_headless && !launch.other_servers.is_empty() {
        // By default, Codex would begin a turn before a slow server has listed its tools.
        overrides.push(format!("mcp_optional_startup_grace_ms={}", SERVER_START_SECONDS * 1000));
    }
    for server in launch.other_servers {
        overrides.extend(other_server_overrides(server, launch.driver_options));
    }

    let extra_args = overrides.into_iter().flat_map(|assignment| ["-c".to_owned(), assignment]);
    Ok(Invocation::new(extra_args, args))
}

/// Returns the overrides that add the prompt hook, and that trust this one hook for this one launch.
fn prompt_hook_overrides(hook: &PromptHook) -> [String; 2] {
    let command = hook.shell_command();
    let timeout = prompt_hook::TIMEOUT_SECONDS;
    // Codex identifies a hook by the digest of this JSON, whose keys are in order.
    let identity = json!({
        "event_name": "user_prompt_submit",
        "hooks": [{"async": false, "command": command, "timeout": timeout, "type": "command"}],
    });
    let digest = hex::encode(Sha256::digest(identity.to_string()));
    let command = Value::from(command);
    [
        format!(
            r#"hooks.UserPromptSubmit=[{{hooks=[{{type="command",command={command},timeout={timeout}}}]}}]"#
        ),
        format!(r#"hooks.state={{"{PROMPT_HOOK_KEY}"={{trusted_hash="sha256:{digest}"}}}}"#),
    ]
}

/// Returns the `key=value` overrides that add our MCP server and approve its pre-approved tools.
fn mcp_server_overrides(server: &McpServerConfig, instructions_file: &str) -> Vec<String> {
    let mut server_args = Array::from_iter(&server.args);
    server_args.push(format!("--instructions-file={instructions_file}"));

    let setting = |key: &str, value: Value| format!("mcp_servers.{}.{key}={value}", server.name);
    let mut overrides = vec![
        setting("command", Value::from(&server.command)),
        setting("args", server_args.into()),
        setting("env_vars", Value::from_iter(&server.forwarded_env_vars)),
        // Unless the server is required, Codex may send its first request to the model before it
        // knows our tools.
        setting("required", true.into()),
        setting("omit_tools_from", Value::from_iter(OMIT_TOOLS_FROM)),
    ];
    for tool in tool_names::PRE_APPROVED {
        overrides.push(setting(&format!("tools.{tool}.approval_mode"), "approve".into()));
    }
    overrides
}

/// Returns the `key=value` overrides that add a third-party MCP server.
fn other_server_overrides(
    server: &McpServerConfig,
    driver_options: Option<&DriverOptions>,
) -> Vec<String> {
    let setting = |key: &str, value: Value| format!("mcp_servers.{}.{key}={value}", server.name);
    let mut overrides = match &server.url {
        Some(url) => vec![setting("url", url.into())],
        None => vec![
            setting("command", Value::from(&server.command)),
            setting("args", Value::from_iter(&server.args)),
            setting("env_vars", Value::from_iter(&server.forwarded_env_vars)),
        ],
    };
    overrides.push(setting("startup_timeout_sec", SERVER_START_SECONDS.into()));
    if driver_options.is_some_and(|options| options.approval == ApprovalPolicy::Ask) {
        // By default, Codex takes a server's own word that a tool is harmless.
        overrides.push(setting("default_tools_approval_mode", "prompt".into()));
    }
    overrides
}

/// Builds our MCP server's config entry. Codex gives a server only the environment variables that
/// the server's entry lists.
fn build_mcp_entry(command: &str, args: &[String]) -> serde_json::Value {
    let forwarded_env_vars = [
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
        env::SOCKET,
        env::NO_TOOLS,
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
        "env_vars": forwarded_env_vars,
        "omit_tools_from": OMIT_TOOLS_FROM,
    })
}
