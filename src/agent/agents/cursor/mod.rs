//! Supports Cursor Agent, which accepts our MCP server, skills and prompt as one plugin. When our
//! driver controls Cursor without a terminal, all three go over the Agent Client Protocol (ACP).
//!
//! This module follows Cursor's documentation, and has not been run against the real agent.

mod transcript;

use serde_json::{Map, Value, json};

use crate::agent::driver::{Driver, LiveUsage};
use crate::agent::native_config::{NativeConfig, default_mcp_entry};
use crate::agent::native_setup::{NativeSetup, SetupPaths};
use crate::agent::options::DriverOptions;
use crate::agent::probe::{Probe, shows_prompt};
use crate::agent::protocol::{Acp, reclassify_trailing_error};
use crate::agent::state::{AgentState, StatePaths};
use crate::agent::{
    Agent, AgentArgs, Invocation, LaunchContext, McpServerConfig, ModelSource, ModelSourceKind,
    PLUGIN_NAME, UsageSource,
};
use crate::error::Result;
use crate::model::event::TurnOutcome;
use crate::model::model_catalog::Model;
use crate::model::quota::QuotaWindow;
use crate::model::skill::SkillFiles;
use crate::prompt::brief;
use crate::sys::dirs::xdg_base_dir;
use crate::sys::fs;

/// The description of Cursor Agent.
pub static AGENT: Agent = Agent {
    name: "cursor-agent",
    display_name: "Cursor Agent",
    install_command: "curl -fsS https://cursor.com/install | bash",
    passthrough_commands: &[
        "-v",
        "about",
        "create-chat",
        "help",
        "install-shell-integration",
        "login",
        "logout",
        "mcp",
        "models",
        "status",
        "uninstall-shell-integration",
        "update",
        "whoami",
    ],
    working_dir_options: &["--workspace"],
    build_invocation,
    driver: Driver {
        build_args: build_driver_args,
        auto_approve_env_vars: &[],
        new_protocol: Acp::start,
        reclassify_outcome,
        live_usage: LiveUsage::Nothing,
        providers: &["cursor-agent", "cursor"],
    },
    native_config: NativeConfig {
        user_config_paths: |env| Ok(vec![env.user_home()?.join(".cursor/mcp.json")]),
        project_config_paths: &[".cursor/mcp.json"],
        project_skills_dir: ".cursor/skills",
        mcp_table_key: "mcpServers",
        build_mcp_entry: default_mcp_entry,
        needs_registration: false,
        sync_home: None,
    },
    native_setup: NativeSetup {
        user_paths: |env| {
            Ok(SetupPaths::new(&env.user_home()?.join(".cursor"), &[], &["skills"], &["commands"]))
        },
        project_paths: |_, dir| {
            SetupPaths::new(
                dir,
                &["AGENTS.md", "CLAUDE.md"],
                &[".cursor/skills"],
                &[".cursor/commands"],
            )
        },
        follows_imports: false,
        skill_keys: &[],
    },
    state: AgentState {
        locate: |env| {
            let settings = ["commands", "hooks", "hooks.json", "mcp.json", "rules", "skills"];
            let login_dir = xdg_base_dir(env, "XDG_CONFIG_HOME", ".config")?.join("cursor");
            Ok(StatePaths::new(env.user_home()?.join(".cursor"), &settings).with_dir(login_dir))
        },
        project_settings: &[".cursor/cli.json", ".cursor/hooks", ".cursor/hooks.json"],
        remove_harmless_keys: |_, _| {},
    },
    transcripts: Some(transcript::FORMAT),
    headless_arg: "-p",
    speckit_prefix: "/speckit-",
    model_sources: &[ModelSource {
        label: "cursor-agent models",
        kind: ModelSourceKind::Scriptable,
        read: read_models,
    }],
    usage_source: Some(UsageSource { label: "the /usage screen", read: read_usage }),
};

fn build_invocation(launch: &LaunchContext<'_>, args: AgentArgs) -> Result<Invocation> {
    // A driven Cursor runs as `cursor-agent acp`, which ignores `--plugin-dir`.
    if launch.driver_options.is_some() {
        return Ok(build_acp_invocation(launch, args));
    }
    build_plugin_invocation(launch, args)
}

/// Builds an invocation in which the driver sends the prompt and our MCP server over ACP.
fn build_acp_invocation(launch: &LaunchContext<'_>, args: AgentArgs) -> Invocation {
    let mut invocation = Invocation::new([], args);
    invocation.preface = Some(brief::escape_imports(&launch.prompt_with_skills()));
    invocation.mcp_servers = launch.other_servers.to_vec();
    if !(launch.is_mcp_registered)() {
        invocation.mcp_servers.insert(0, launch.mcp_server.clone());
    }
    invocation
}

/// Builds an invocation that loads a plugin with the skills, the prompt and our MCP server.
fn build_plugin_invocation(launch: &LaunchContext<'_>, args: AgentArgs) -> Result<Invocation> {
    let prompt = brief::escape_imports(&launch.prompt_without_plugin_skills());
    let rule = format!(
        "---\n\
         description: The memory and role of this workspace\n\
         alwaysApply: true\n\
         ---\n\
         {prompt}\n"
    );
    let mut manifest = json!({"name": PLUGIN_NAME});
    let mut files = SkillFiles::default().with_file("rules/cyborgy.mdc", rule);
    let mut mcp_entries = launch.mcp_entries(default_mcp_entry, build_other_mcp_entry);
    // Cursor renames the servers that come from a plugin. If our server is already in Cursor's
    // config, adding the server to the plugin would start a second copy.
    if (launch.is_mcp_registered)() {
        mcp_entries.remove(&launch.mcp_server.name);
    }
    if !mcp_entries.is_empty() {
        let mcp_config = json!({"mcpServers": mcp_entries});
        files = files.with_file(".mcp.json", mcp_config.to_string());
        manifest["mcpServers"] = "./.mcp.json".into();
    }
    files = files.with_file(".cursor-plugin/plugin.json", manifest.to_string());

    let plugin_dir = (launch.publish_plugin_overlay)(files)?;
    let extra_args = ["--plugin-dir".to_owned(), fs::path_to_str(&plugin_dir)?.to_owned()];
    Ok(Invocation::new(extra_args, args))
}

fn build_driver_args(options: &DriverOptions) -> Result<Vec<String>> {
    options.ensure_thinking_unset()?;
    let mut args = Vec::new();
    args.extend(options.model_flag("--model"));
    args.push("acp".to_owned());
    Ok(args)
}

/// Turns a completed turn into a failed one if its last text is one of Cursor's error messages.
///
/// Cursor sends each failure as one piece of text, and then reports that the turn has completed.
fn reclassify_outcome(outcome: TurnOutcome, last_text: &str) -> TurnOutcome {
    if outcome != TurnOutcome::Completed {
        return outcome;
    }
    let reason = last_text.trim().to_owned();
    match reason.trim_end_matches('.') {
        "Please sign in to continue" => TurnOutcome::NotSignedIn { reason },
        "Upgrade your plan to continue" | "Add a payment method to continue" => {
            TurnOutcome::UsageLimited { reason, resets_at: None }
        }
        "Check your settings to continue" => TurnOutcome::failed(reason),
        _ => reclassify_trailing_error(outcome, last_text),
    }
}

fn read_models(probe: &Probe<'_>) -> Result<Vec<Model>> {
    let listing = probe.output(&["models"])?;
    Ok(listing.lines().filter_map(parse_model_line).collect())
}

/// Parses a line of the form `ID - NAME`, where the name may be marked as current or default.
fn parse_model_line(line: &str) -> Option<Model> {
    let (id, marked_name) = line.trim().split_once(" - ")?;
    if !Model::looks_like_id(id) {
        return None;
    }
    let name = marked_name
        .replace("(current)", "")
        .replace("(default)", "")
        .replace("(current, default)", "");
    Some(Model::new(id, Some(name.trim())))
}

/// Opens the `/usage` screen in a terminal, and returns the quotas that it shows.
fn read_usage(probe: &Probe<'_>) -> Result<Vec<QuotaWindow>> {
    let mut terminal = probe.spawn_terminal(&[])?;
    terminal.wait_for(shows_prompt)?;
    let shows_quota = |screen: &str| !parse_usage_screen(screen).is_empty();
    let screen = terminal.run_slash_command_if_offered("/usage", shows_quota)?;
    Ok(parse_usage_screen(&screen))
}

/// Returns the quotas on a screen. A line about the context window is skipped, because its
/// percentage is not a quota.
fn parse_usage_screen(screen: &str) -> Vec<QuotaWindow> {
    let bare_means_used = false;
    screen
        .lines()
        .filter(|line| !line.to_lowercase().contains("context"))
        .filter_map(|line| QuotaWindow::parse_screen_line(line, bare_means_used))
        .collect()
}

/// Returns the entry for a third-party MCP server, with the variables that Cursor has to pass on.
fn build_other_mcp_entry(server: &McpServerConfig) -> Value {
    if let Some(url) = &server.url {
        return json!({"url": url});
    }
    let reference = |name: &String| (name.clone(), format!("${{env:{name}}}").into());
    let env_vars: Map<_, _> = server.forwarded_env_vars.iter().map(reference).collect();
    json!({"command": server.command, "args": server.args, "env": env_vars})
}
