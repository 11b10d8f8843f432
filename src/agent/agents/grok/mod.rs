//! Supports Grok Build, which accepts our prompt through `--rules`, and reads MCP servers only from
//! its config.

mod transcript;
mod user_requests;

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::agent::driver::{Driver, LiveUsage};
use crate::agent::native_config::NativeConfig;
use crate::agent::native_setup::{NativeSetup, SHARED_SKILLS_DIR, SetupPaths};
use crate::agent::options::DriverOptions;
use crate::agent::probe::{Framing, Probe};
use crate::agent::protocol::{Acp, AcpDialect, TokenReports, permission_response};
use crate::agent::state::{self, AgentState, StatePaths};
use crate::agent::{
    Agent, AgentArgs, Invocation, LaunchContext, MAX_ARGUMENT_BYTES, ModelSource, ModelSourceKind,
    UsageSource,
};
use crate::config_edit::ConfigEntry;
use crate::error::{Error, ErrorKind, Result};
use crate::model::model_catalog::Model;
use crate::model::profile::Profile;
use crate::model::quota::QuotaWindow;
use crate::model::session::ApprovalPolicy;
use crate::model::skill::SkillFiles;
use crate::model::tool_names;
use crate::prompt::brief;
use crate::sys::env::Env;
use crate::sys::fs;

/// The description of Grok Build.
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
    working_dir_options: &["--cwd"],
    build_invocation,
    driver: Driver {
        build_args: build_driver_args,
        auto_approve_env_vars: &[],
        new_protocol: |options| {
            let dialect = AcpDialect {
                session_meta,
                auto_reply,
                read_user_request: user_requests::read,
                answer_user_request: user_requests::answer,
                servers_ready_notification: Some("_x.ai/mcp_initialized"),
                token_reports: TokenReports::ResponseNotifications,
                ..AcpDialect::STANDARD
            };
            Acp::start_with_dialect(options, dialect)
        },
        reclassify_outcome: Driver::KEEP_OUTCOME,
        live_usage: LiveUsage::Tokens,
        providers: &["grok", "xai"],
    },
    native_config: NativeConfig {
        user_config_paths: |env| Ok(vec![home_dir(env)?.join("config.toml")]),
        project_config_paths: &[".grok/config.toml"],
        project_skills_dir: ".grok/skills",
        mcp_table_key: "mcp_servers",
        build_mcp_entry,
        needs_registration: true,
        sync_home: None,
    },
    native_setup: NativeSetup {
        user_paths: |env| {
            let own = SetupPaths::new(&home_dir(env)?, &["AGENTS.md"], &["skills"], &["commands"]);
            let claude_dir = env.user_home()?.join(".claude");
            own.and(SetupPaths::new(&claude_dir, &["CLAUDE.md"], &["skills"], &["commands"]))
                .with_shared_skills(env)
        },
        project_paths,
        follows_imports: false,
        skill_keys: &[],
    },
    state: AgentState {
        locate: |env| {
            let settings = ["AGENTS.md", "agents", "config.toml", "hooks", "plugins", "rules"];
            Ok(StatePaths::new(home_dir(env)?, &settings))
        },
        project_settings: &[".grok/hooks", ".grok/lsp.json", ".grok/plugins"],
        remove_harmless_keys,
    },
    transcripts: Some(transcript::FORMAT),
    headless_arg: "-p",
    speckit_prefix: "/speckit-",
    model_sources: &[ModelSource {
        label: "grok models",
        kind: ModelSourceKind::Scriptable,
        read: read_models,
    }],
    usage_source: Some(UsageSource { label: "x.ai/billing over ACP", read: read_usage }),
};

fn home_dir(env: &Env) -> Result<PathBuf> {
    env.var_dir_or_home("GROK_HOME", ".grok")
}

/// Returns what Grok loads from a project's folder, which is nothing unless it trusts that.
fn project_paths(env: &Env, dir: &Path) -> SetupPaths {
    let trust_file =
        home_dir(env).and_then(|home| fs::read_config(&home.join("trusted_folders.toml")));
    let trust = Value::Object(trust_file.unwrap_or_default());
    let decision =
        dir.ancestors().find_map(|folder| trust["folders"][folder.to_str()?]["trusted"].as_bool());
    if decision != Some(true) {
        return SetupPaths::default();
    }
    SetupPaths::new(
        dir,
        &["AGENTS.md", "CLAUDE.md"],
        &[".grok/skills", ".claude/skills", SHARED_SKILLS_DIR],
        &[],
    )
}

fn remove_harmless_keys(_path: &Path, settings: &mut ConfigEntry) {
    // Grok notes here that it has tidied up after an older release. Other keys name plugins' sources.
    if let Some(Value::Object(marketplace)) = settings.get_mut("marketplace") {
        marketplace.remove("default_skills_installs_purged");
    }
    settings.retain(|_, value| *value != json!({}));
    state::remove_keys(settings, &["models", "ui"]);
}

/// The variable that gives our config entry the MCP server's executable for this launch.
const COMMAND_ENV_VAR: &str = "CYBORGY_GROK_COMMAND";
/// The variable that gives our config entry the MCP server's instructions file for this launch.
const INSTRUCTIONS_FILE_ENV_VAR: &str = "CYBORGY_GROK_INSTRUCTIONS";

/// A prefix that makes Grok ask before it runs a shell command. The prefix itself does nothing, but
/// Grok's manual names `tee` as a command that it always asks about.
const FORCE_APPROVAL_PREFIX: &str = "tee </dev/null && ";

/// The text that tells the model to fetch its role and skills, for when Grok ignores `--rules`.
const FETCH_WORKSPACE_PROMPT: &str = "\
    Before anything else, call `get_workspace`: it has your role, which replaces any earlier one, \
    and this workspace's skills. Use `recall` before a task, and `remember` for what a later \
    session should know.";

/// Builds the arguments and variables that give Grok our prompt and approve our tools.
///
/// Other users can read `--rules` on the command line, so the notes are passed as our MCP server's
/// instructions instead, in a file in an overlay (a generated directory in our cache). Grok
/// truncates a server's instructions at 2 KB, which is just enough for the notes.
fn build_invocation(launch: &LaunchContext<'_>, mut args: AgentArgs) -> Result<Invocation> {
    let server = &launch.mcp_server;
    let mut extra_args = Vec::new();
    for tool in tool_names::PRE_APPROVED {
        extra_args.push(format!("--allow=MCPTool({}__{tool})", server.name));
    }

    let mut server_instructions = launch.notes.clone();
    let mut protocol_instructions = None;
    if launch.driver_options.is_some() {
        protocol_instructions =
            Some(brief::join_sections([launch.memory_guide, &launch.instructions()]));
    } else if ignores_rules_flag(&args) {
        server_instructions = brief::join_sections([FETCH_WORKSPACE_PROMPT, &launch.notes]);
    } else {
        let rules = merge_rules(launch, &mut args)?;
        extra_args.extend(["--rules".to_owned(), rules]);
    }

    let mut instructions_file = String::new();
    if !server_instructions.is_empty() {
        let files = SkillFiles::default().with_file("instructions.md", server_instructions);
        let overlay = (launch.publish_overlay)(files)?;
        instructions_file = format!("{}/instructions.md", fs::path_to_str(&overlay)?);
    }
    let invocation = Invocation { protocol_instructions, ..Invocation::new(extra_args, args) };
    Ok(invocation
        .with_env_var(COMMAND_ENV_VAR, &server.command)
        .with_env_var(INSTRUCTIONS_FILE_ENV_VAR, instructions_file))
}

/// Returns whether Grok ignores `--rules` when it is started with `args`. It does so in
/// `grok agent`, when it resumes a conversation, and when its system prompt is replaced.
fn ignores_rules_flag(args: &AgentArgs) -> bool {
    args.first() == Some("agent")
        || args.has_any(&["--continue", "--resume", "--system-prompt", "--system-prompt-override"])
        || args.has_short_flag(&['c', 'r'])
}

/// Removes the user's rules from `args`, and returns them joined with our instructions. The two
/// have to share one argument, because Grok refuses a second `--rules`.
fn merge_rules(launch: &LaunchContext<'_>, args: &mut AgentArgs) -> Result<String> {
    let user_rules = args.take_option_values(&["--rules", "--append-system-prompt"], |_| true);
    let user_rules = user_rules.join("\n\n".as_ref());
    let rules = brief::join_sections([
        &user_rules.to_string_lossy(),
        launch.memory_guide,
        &launch.instructions(),
    ]);
    if rules.len() >= MAX_ARGUMENT_BYTES {
        let message = "Grok takes the role, the cybo and your `--rules` as one argument, which is \
                       limited to 128 KiB";
        return Err(Error::new(ErrorKind::TooLarge, message).hint("move the detail into a skill"));
    }
    Ok(rules)
}

/// Builds our MCP server's config entry.
///
/// All launches share this entry, so the parts that differ between launches come from environment
/// variables. Grok expands `${NAME:-default}` as a shell does.
fn build_mcp_entry(command: &str, args: &[String]) -> Value {
    let command = format!("${{{COMMAND_ENV_VAR}:-{command}}}");
    let mut args = args.to_vec();
    args.push(format!("--instructions-file=${{{INSTRUCTIONS_FILE_ENV_VAR}:-}}"));
    json!({"command": command, "args": args})
}

/// Returns the models in the bulleted list that Grok prints under `Available models`.
fn read_models(probe: &Probe<'_>) -> Result<Vec<Model>> {
    let listing = probe.output(&["models"])?;
    let models = listing
        .lines()
        .map(str::trim)
        .skip_while(|line| !line.starts_with("Available models"))
        .filter_map(|line| line.strip_prefix(['*', '-'])?.split_whitespace().next())
        .filter(|id| Model::looks_like_id(id))
        .map(|id| Model::new(id, None))
        .collect();
    Ok(models)
}

/// Returns the share of credits used in the current billing period, if Grok reports it.
fn read_usage(probe: &Probe<'_>) -> Result<Vec<QuotaWindow>> {
    let mut pipe = probe.spawn_piped(&["agent", "--no-leader", "stdio"], Framing::Lines)?;
    pipe.request("initialize", json!({"protocolVersion": 1, "clientCapabilities": {}}))?;
    let billing = pipe.request("_x.ai/billing", json!({}))?;
    let Some(used_percent) = billing["config"]["creditUsagePercent"].as_f64() else {
        return Ok(Vec::new());
    };

    // The window is named after the last word of the period's type.
    let period = &billing["config"]["currentPeriod"];
    let last_word = period["type"].as_str().and_then(|period_type| period_type.rsplit('_').next());
    let name = last_word.unwrap_or("credits").to_lowercase();
    let resets_at = period["end"].as_str().and_then(|time| time.parse().ok());
    let window = QuotaWindow::new(&name, used_percent, resets_at);
    Ok(Vec::from_iter(window))
}

fn build_driver_args(options: &DriverOptions) -> Result<Vec<String>> {
    let mut args =
        ["--permission-mode=default", "agent", "--no-leader"].map(str::to_owned).to_vec();
    args.extend(options.model_flag("--model"));
    args.extend(options.reasoning_effort_flag());
    args.push("stdio".to_owned());
    Ok(args)
}

/// Returns the `_meta` of an ACP session. It carries our instructions and, if the user approves
/// tool calls, a hook that Grok calls before each tool call.
fn session_meta(options: &DriverOptions) -> Value {
    let mut meta = json!({"rules": options.protocol_instructions});
    if options.approval == ApprovalPolicy::Ask {
        meta["x.ai/hooks"] =
            json!({"PreToolUse": [{"matcher": "*", "hookCallbackIds": ["cyborgy"]}]});
    }
    meta
}

/// Returns the reply to a request from Grok that does not need the user, or `None` for any other.
///
/// `grok agent` ignores `--allow` and `--deny`, so this function does the work of those flags.
fn auto_reply(method: &str, params: &Value) -> Option<Value> {
    match method {
        "session/request_permission" if is_pre_approved(&params["toolCall"]) => {
            let allow = true;
            Some(permission_response(params, allow))
        }
        "_x.ai/hooks/run" => Some(hook_reply(params)),
        _ => None,
    }
}

/// Returns whether `tool_call` calls one of our MCP server's pre-approved tools.
fn is_pre_approved(tool_call: &Value) -> bool {
    let Some(full_name) = tool_call["rawInput"]["tool_name"].as_str() else { return false };
    // The model writes the input, so the name in it counts only if the call's title agrees.
    if tool_call["title"] != full_name {
        return false;
    }
    let Some((server, tool)) = full_name.split_once("__") else { return false };
    let own_server_names = [Profile::Prod, Profile::Dev].map(Profile::program);
    own_server_names.contains(&server) && tool_names::PRE_APPROVED.contains(&tool)
}

/// Returns the reply of our `PreToolUse` hook. The hook denies a shell command that can change
/// something but that Grok would run without asking, and lets every other tool call continue.
///
/// The hook cannot wait for the user, because Grok allows the call once a hook times out. Instead,
/// it tells the model to send the command again in a form that Grok asks about.
fn hook_reply(params: &Value) -> Value {
    let command = params["toolInput"]["command"].as_str().unwrap_or_default();
    if !may_write_without_approval(command) {
        return json!({"decision": "continue"});
    }
    let message = format!(
        "This needs the user's approval. To ask for it, run it again with \
         `{FORCE_APPROVAL_PREFIX}` in front."
    );
    json!({"decision": "deny", "systemMessage": message})
}

/// Returns whether a shell command uses a program that Grok considers harmless although it can
/// change something. A command that starts with [`FORCE_APPROVAL_PREFIX`] does not count.
fn may_write_without_approval(command: &str) -> bool {
    let is_separator = |c: char| c.is_whitespace() || ";&|()/'\"".contains(c);
    let words: Vec<_> = command.split(is_separator).collect();
    let has_word = |word| words.contains(&word);
    let may_write_files = ["touch", "mkdir", "sort", "uniq"].into_iter().any(has_word);
    let may_change_branches = has_word("git") && has_word("branch");
    (may_write_files || may_change_branches) && !command.starts_with(FORCE_APPROVAL_PREFIX)
}
