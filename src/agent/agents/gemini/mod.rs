//! Supports Gemini CLI, which has no flag for an MCP server, a skill or a prompt.
//!
//! It gets all three as an extension. Gemini looks for extensions only in its home directory, so
//! each launch runs in a substitute home that has our extension added.

mod home;
mod imports;
mod transcript;

use std::path::Path;

use serde_json::{Map, Value, json};

use crate::agent::driver::{Driver, LiveUsage};
use crate::agent::native_config::NativeConfig;
use crate::agent::native_setup::{NativeSetup, SetupPaths};
use crate::agent::options::DriverOptions;
use crate::agent::probe::{Probe, array_items};
use crate::agent::prompt_hook;
use crate::agent::protocol::{Acp, AcpDialect, TokenReports};
use crate::agent::state::{self, AgentState, StatePaths};
use crate::agent::{
    Agent, AgentArgs, Invocation, LaunchContext, McpServerConfig, ModelSource, ModelSourceKind,
    PLUGIN_NAME, UsageSource,
};
use crate::error::{Error, Result};
use crate::model::model_catalog::Model;
use crate::model::quota::QuotaWindow;
use crate::model::skill::SkillFiles;
use crate::model::tool_names;
use crate::prompt::brief;
use crate::sys::access_policy::Access;
use crate::sys::{env, fs};

/// The description of Gemini CLI.
pub static AGENT: Agent = Agent {
    name: "gemini",
    display_name: "Gemini CLI",
    install_command: "npm install -g @google/gemini-cli",
    passthrough_commands: &[
        "-v",
        "extension",
        "extensions",
        "gemma",
        "hook",
        "hooks",
        "mcp",
        "models",
        "skill",
        "skills",
    ],
    working_dir_options: &[],
    build_invocation,
    driver: Driver {
        build_args: build_driver_args,
        auto_approve_env_vars: &[],
        new_protocol: |options| {
            let token_reports = TokenReports::TurnTotalAndRequestSizes;
            Acp::start_with_dialect(options, AcpDialect { token_reports, ..AcpDialect::STANDARD })
        },
        reclassify_outcome: Driver::KEEP_OUTCOME,
        live_usage: LiveUsage::Tokens,
        providers: &["gemini", "google", "google-vertex"],
    },
    native_config: NativeConfig {
        user_config_paths: |env| Ok(vec![home::real_home(env)?.join(".gemini/settings.json")]),
        project_config_paths: &[".gemini/settings.json"],
        project_skills_dir: ".gemini/skills",
        mcp_table_key: "mcpServers",
        build_mcp_entry,
        needs_registration: false,
        sync_home: Some(home::sync_to_real_home),
    },
    native_setup: NativeSetup {
        user_paths: |env| {
            let dir = home::real_home(env)?.join(".gemini");
            SetupPaths::new(&dir, &["GEMINI.md"], &["skills"], &["commands"])
                .with_shared_skills(env)
        },
        // Gemini loads a project's skills only if it trusts the project, so they are not counted on.
        project_paths: |_, dir| SetupPaths::new(dir, &["GEMINI.md"], &[], &[]),
        follows_imports: true,
        skill_keys: &[],
    },
    state: AgentState {
        locate: |env| {
            Ok(StatePaths::new(home::real_home(env)?.join(".gemini"), &home::USER_SETTINGS))
        },
        project_settings: &[".gemini/.env", ".gemini/hooks", ".gemini/policies"],
        remove_harmless_keys: |_, settings| {
            state::remove_keys(settings, &["$schema", "model", "ui"])
        },
    },
    transcripts: Some(transcript::FORMAT),
    headless_arg: "-p",
    speckit_prefix: "/speckit.",
    model_sources: &[ModelSource {
        label: "gemini --list-models",
        kind: ModelSourceKind::Scriptable,
        read: read_models,
    }],
    usage_source: Some(UsageSource { label: "the /model screen", read: read_usage }),
};

/// The flags that restrict Gemini to the extensions that they name.
const EXTENSIONS_FLAGS: [&str; 2] = ["-e", "--extensions"];

fn build_invocation(launch: &LaunchContext<'_>, mut args: AgentArgs) -> Result<Invocation> {
    let real_home = home::real_home(launch.env)?;
    let user_settings = read_settings(&real_home)?;
    let imported_text = imports::read_global_imports(launch.env, &real_home, &user_settings);
    let workspace_prompt = launch.prompt_without_plugin_skills();
    let prompt = brief::join_sections([imported_text.as_str(), &workspace_prompt]);
    let mut files = SkillFiles::default()
        .with_file("gemini-extension.json", extension_manifest(launch).to_string())
        .with_file("GEMINI.md", brief::escape_imports(&prompt))
        .with_file("approvals.toml", approval_policy(launch));
    if let Some(hook) = &launch.prompt_hook {
        let timeout_ms = 1000 * prompt_hook::TIMEOUT_SECONDS;
        files = files
            .with_file(prompt_hook::HOOKS_FILE, hook.config("BeforeAgent", timeout_ms).to_string());
    }
    let extension_dir = (launch.publish_plugin_overlay)(files)?;

    let user_policies = user_policy_paths(&args, &real_home, &user_settings, launch.working_dir)?;
    let own_policy = format!("{}/approvals.toml", fs::path_to_str(&extension_dir)?);
    let mut extra_args = Vec::new();
    if let Some(user_policies) = user_policies {
        for path in user_policies {
            extra_args.push(format!("--policy={path}"));
        }
        extra_args.push(format!("--policy={own_policy}"));
    }
    // When the user selects extensions, or `none`, that choice is about their own extensions. Our
    // extension has to load in either case.
    if !args.option_values(&EXTENSIONS_FLAGS).is_empty() {
        args.take_option_values(&EXTENSIONS_FLAGS, |name| name.eq_ignore_ascii_case("none"));
        extra_args.push(format!("--extensions={PLUGIN_NAME}"));
    }

    let substitute_home = home::create_substitute(launch.dirs, &real_home, &extension_dir)?;
    let exit_marker = Some(substitute_home.join(home::EXIT_MARKER_FILE));
    let mut invocation = Invocation { exit_marker, ..Invocation::new(extra_args, args) };
    if launch.driver_options.is_some_and(|options| options.is_sandboxed) {
        home::mark_as_sandboxed(&substitute_home)?;
        invocation.needed_dirs.push((substitute_home.clone(), Access::Read));
        invocation.needed_dirs.push((substitute_home.join(".gemini"), Access::Write));
        invocation.env_vars.push(("GEMINI_SANDBOX", "false".into()));
    }
    Ok(invocation.with_env_var(home::HOME_ENV_VAR, substitute_home))
}

/// Returns the manifest of our extension, which starts the MCP servers and names the prompt file.
fn extension_manifest(launch: &LaunchContext<'_>) -> Value {
    let servers = [&launch.mcp_server].into_iter().chain(launch.other_servers);
    let mcp_entries: Map<_, _> =
        servers.map(|server| (server.name.clone(), extension_mcp_entry(server))).collect();

    // Over ACP, Gemini cannot ask questions, and it sends only the path of a plan to accept.
    let excluded_tools: &[&str] =
        if launch.driver_options.is_some() { &["ask_user", "enter_plan_mode"] } else { &[] };
    json!({
        "name": PLUGIN_NAME,
        "excludeTools": excluded_tools,
        "version": "1.0.0",
        "contextFileName": "GEMINI.md",
        "mcpServers": mcp_entries,
    })
}

fn extension_mcp_entry(server: &McpServerConfig) -> Value {
    if let Some(url) = &server.url {
        return json!({"httpUrl": url});
    }
    // Gemini withholds variables whose names look secret from an MCP server, unless the server's
    // entry asks for them.
    let mut env_vars = Map::new();
    for name in &server.forwarded_env_vars {
        env_vars.insert(name.clone(), env_var_reference(name).into());
    }
    json!({"command": server.command, "args": server.args, "env": env_vars})
}

/// Builds our MCP server's config entry. Gemini withholds the token's variable from the server
/// unless the entry asks for it.
fn build_mcp_entry(command: &str, args: &[String]) -> Value {
    json!({"command": command, "args": args, "env": {env::TOKEN: env_var_reference(env::TOKEN)}})
}

/// Returns `${NAME:-}`, which Gemini expands to the variable's value, or to nothing if it is unset.
fn env_var_reference(name: &str) -> String {
    format!("${{{name}:-}}")
}

/// Reads Gemini's settings in `base_dir`, which is a home or a project directory.
fn read_settings(base_dir: &Path) -> Result<Value> {
    let settings = fs::read_config(&base_dir.join(".gemini/settings.json"))?;
    Ok(Value::Object(settings))
}

/// Returns the text of a policy file that allows our pre-approved tools and our skills. A headless
/// Gemini hides any tool that would need approval.
fn approval_policy(launch: &LaunchContext<'_>) -> String {
    let server_name = &launch.mcp_server.name;
    let tool_list = json!(tool_names::PRE_APPROVED);
    let mut policy = allow_rule(&format!("mcpName = \"{server_name}\"\ntoolName = {tool_list}"));

    let skill_names: Vec<_> =
        launch.skill_catalog.model_invocable().map(|skill| skill.name.as_str()).collect();
    if !skill_names.is_empty() {
        let name_pattern = skill_names.join("|");
        policy += &allow_rule(&format!(
            "toolName = \"activate_skill\"\nargsPattern = '\"name\":\"({name_pattern})\"'"
        ));
    }
    policy
}

/// Returns a policy rule that allows the tool calls that the TOML lines in `conditions` match.
///
/// The rule has the lowest priority, so that the user's rules win. It does not apply in plan mode,
/// which keeps its own rules.
fn allow_rule(conditions: &str) -> String {
    format!(
        "[[rule]]\n\
         {conditions}\n\
         decision = \"allow\"\n\
         priority = 0\n\
         modes = [\"default\", \"autoEdit\"]\n"
    )
}

/// Returns the paths of the user's policies that we have to pass along with our own policy. Once
/// Gemini is given `--policy`, it no longer loads the user's policies by itself.
///
/// Returns `None` if we cannot know those paths, in which case we must not pass `--policy` at all.
fn user_policy_paths(
    args: &AgentArgs,
    real_home: &Path,
    user_settings: &Value,
    working_dir: &Path,
) -> Result<Option<Vec<String>>> {
    if args.has_any(&["--policy"]) {
        // The user's own flag already replaces the configured policies.
        return Ok(Some(Vec::new()));
    }
    // A project's policies apply only if Gemini trusts the project, and we cannot repeat that
    // decision here.
    if working_dir != real_home {
        let project_settings = read_settings(working_dir)?;
        if !configured_policy_paths(&project_settings).is_empty() {
            return Ok(None);
        }
    }
    let mut paths = configured_policy_paths(user_settings);
    if paths.is_empty() {
        let default_dir = real_home.join(".gemini/policies");
        paths.push(fs::path_to_str(&default_dir)?.to_owned());
    }
    Ok(Some(paths))
}

fn configured_policy_paths(settings: &Value) -> Vec<String> {
    array_items(&settings["policyPaths"]).filter_map(Value::as_str).map(str::to_owned).collect()
}

fn read_models(probe: &Probe<'_>) -> Result<Vec<Model>> {
    let listing = probe.output_json(&["--list-models", "--output-format=json", "--skip-trust"])?;
    Ok(array_items(&listing).filter_map(parse_model).collect())
}

fn parse_model(entry: &Value) -> Option<Model> {
    let id = entry["id"].as_str()?;
    Some(Model::new(id, entry["displayName"].as_str()))
}

/// Opens the `/model` screen in a terminal, and returns the quotas that it shows.
fn read_usage(probe: &Probe<'_>) -> Result<Vec<QuotaWindow>> {
    enable_banner(&probe.working_dir)?;
    // The directory is trusted through a variable, because `--skip-trust` takes effect too late
    // for the settings in it to be read.
    let mut terminal = probe.spawn_terminal_with_env(
        &[("GEMINI_CLI_TRUST_WORKSPACE", "true")],
        &["--extensions=none", "--allowed-mcp-server-names=none"],
    )?;
    let first_screen =
        terminal.wait_for(|screen| is_ready_for_commands(screen) || asks_to_sign_in(screen))?;
    if !is_ready_for_commands(&first_screen) {
        return Err(Error::failed("it is not signed in"));
    }

    let shows_selector = |screen: &str| screen.contains("Select Model");
    let model_screen =
        terminal.run_slash_command_when_described("/model", "Manage model", shows_selector)?;
    let bare_means_used = true;
    let windows = model_screen
        .lines()
        .skip_while(|line| !line.contains("Model usage"))
        .take_while(|line| !line.contains("Esc"))
        .filter_map(|line| QuotaWindow::parse_screen_line(line, bare_means_used))
        .collect();
    Ok(windows)
}

/// Writes project settings in `probe_dir` that make Gemini show its banner, whatever the user's
/// settings say. [`is_ready_for_commands`] looks for that banner.
fn enable_banner(probe_dir: &Path) -> Result<()> {
    let settings = json!({"ui": {"hideBanner": false, "accessibility": {"screenReader": false}}});
    let settings_dir = probe_dir.join(".gemini");
    fs::create_private_dir(&settings_dir)?;
    fs::write_atomic(&settings_dir.join("settings.json"), settings.to_string().as_bytes())
}

/// Returns whether `screen` shows both the prompt and the banner. Gemini shows its prompt early,
/// and until the banner follows, it sends even a slash command to the model.
fn is_ready_for_commands(screen: &str) -> bool {
    screen.contains("Type your message") && screen.contains("Gemini CLI v")
}

fn asks_to_sign_in(screen: &str) -> bool {
    let sign_in_phrases = ["to authenticate", "authorization code", "Enter Gemini API Key"];
    sign_in_phrases.iter().any(|phrase| screen.contains(phrase))
}

fn build_driver_args(options: &DriverOptions) -> Result<Vec<String>> {
    options.ensure_thinking_unset()?;
    let mut args = vec!["--acp".to_owned(), "--approval-mode=default".to_owned()];
    args.extend(options.model_flag("--model"));
    Ok(args)
}
