//! Supports Devin CLI, which reads MCP servers only from its config.
//!
//! Older versions accept our prompt through `--agent-config`. Newer versions lack that flag, and
//! get the prompt as our MCP server's instructions. Either way, the prompt is in a file in an
//! overlay, which is a generated directory in our cache.
//!
//! This module follows public reports, and has not been run against the real agent.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde_json::{Map, Value};

use crate::agent::driver::{Driver, LiveUsage};
use crate::agent::native_config::{NativeConfig, default_mcp_entry};
use crate::agent::native_setup::{NativeSetup, SetupPaths};
use crate::agent::options::DriverOptions;
use crate::agent::probe::{Probe, shows_prompt};
use crate::agent::protocol::Acp;
use crate::agent::state::{AgentState, StatePaths};
use crate::agent::{Agent, AgentArgs, Invocation, LaunchContext, ModelSource, ModelSourceKind};
use crate::config_edit::ConfigFormat;
use crate::error::{Error, Result};
use crate::model::model_catalog::Model;
use crate::model::skill::SkillFiles;
use crate::model::{limits, text};
use crate::sys::dirs::xdg_base_dir;
use crate::sys::env::{self, Env};
use crate::sys::fs;

/// The description of Devin CLI.
pub static AGENT: Agent = Agent {
    name: "devin",
    display_name: "Devin CLI",
    install_command: "curl -fsSL https://cli.devin.ai/install.sh | bash",
    passthrough_commands: &[
        "-V",
        "auth",
        "cloud",
        "help",
        "list",
        "mcp",
        "models",
        "plugins",
        "rules",
        "sandbox",
        "setup",
        "shell",
        "skills",
        "uninstall",
        "update",
        "version",
        "worker",
    ],
    working_dir_options: &[],
    build_invocation,
    driver: Driver {
        build_args: build_driver_args,
        auto_approve_env_vars: &["DEVIN_PERMISSION_MODE"],
        new_protocol: Acp::start,
        reclassify_outcome: Driver::KEEP_OUTCOME,
        live_usage: LiveUsage::Nothing,
        providers: &["devin"],
    },
    native_config: NativeConfig {
        // Newer releases move the MCP servers from `config.json` to `mcp_config.json`.
        user_config_paths: |env| {
            let dir = config_dir(env)?;
            Ok(vec![dir.join("mcp_config.json"), dir.join("config.json")])
        },
        project_config_paths: &[".devin/mcp_config.json", ".devin/config.json"],
        project_skills_dir: ".devin/skills",
        mcp_table_key: "mcpServers",
        build_mcp_entry: default_mcp_entry,
        needs_registration: true,
        sync_home: None,
    },
    native_setup: NativeSetup {
        user_paths: |env| Ok(SetupPaths::new(&config_dir(env)?, &["AGENTS.md"], &["skills"], &[])),
        project_paths: |_, dir| SetupPaths::new(dir, &["AGENTS.md"], &[".devin/skills"], &[]),
        follows_imports: false,
        skill_keys: &[],
    },
    state: AgentState {
        locate: |env| {
            let settings = ["AGENTS.md", "agents", "config.json", "mcp_config.json", "skills"];
            let data_dir = xdg_base_dir(env, "XDG_DATA_HOME", ".local/share")?.join("devin");
            Ok(StatePaths::new(config_dir(env)?, &settings).with_dir(data_dir))
        },
        project_settings: &[".devin/config.local.json", ".devin/hooks.v1.json"],
        remove_harmless_keys: |_, _| {},
    },
    transcripts: None,
    headless_arg: "-p",
    speckit_prefix: "/speckit-",
    model_sources: &[
        ModelSource {
            label: "the /model selector",
            kind: ModelSourceKind::Interactive,
            read: read_selector_models,
        },
        ModelSource {
            label: "the model in its config",
            kind: ModelSourceKind::Fallback,
            read: read_configured_model,
        },
    ],
    usage_source: None,
};

const AGENT_CONFIG_FLAG: &str = "--agent-config";
/// The key in an agent config file that holds one instruction or a list of them.
const INSTRUCTIONS_KEY: &str = "system_instructions";

/// The time that Devin has to print its help.
const HELP_TIMEOUT: Duration = Duration::from_secs(10);

fn build_invocation(launch: &LaunchContext<'_>, args: AgentArgs) -> Result<Invocation> {
    if launch.driver_options.is_some() {
        let preface = Some(launch.prompt_with_skills());
        return Ok(Invocation { preface, ..Invocation::new([], args) });
    }
    if supports_agent_config(launch)? {
        return build_agent_config_invocation(launch, args);
    }
    // Our MCP server reads this file, and gives the text to Devin as the server's instructions.
    let files = SkillFiles::default().with_file("instructions.md", launch.prompt_with_skills());
    let overlay = (launch.publish_overlay)(files)?;
    let instructions_file = overlay.join("instructions.md");
    Ok(Invocation::new([], args).with_env_var(env::INSTRUCTIONS_FILE, instructions_file))
}

/// Returns whether the help of the installed Devin lists `--agent-config`. A newer version refuses
/// to start if it is given that flag.
///
/// Only a negative result is cached, because leaving the flag out stays safe whatever an update of
/// Devin changes.
fn supports_agent_config(launch: &LaunchContext<'_>) -> Result<bool> {
    let program = AGENT.find_executable(launch.env)?;
    // The executable's real path and modification time stand in for its version.
    let real_path = fs::canonicalize_lenient(&program);
    let fingerprint = format!("{} {:?}", real_path.display(), fs::modified_at(&program));
    let marker_name = format!("devin-without-agent-config-{}", text::short_digest([fingerprint]));
    let unsupported_marker = launch.dirs.cache.join(marker_name);
    if unsupported_marker.exists() {
        return Ok(false);
    }

    let probe = Probe {
        env: launch.env,
        program,
        working_dir: launch.working_dir.to_owned(),
        deadline: Instant::now() + HELP_TIMEOUT,
    };
    let Ok(help) = probe.output(&["--help"]) else { return Ok(false) };
    let has_flag =
        help.split_whitespace().any(|word| word.split('=').next() == Some(AGENT_CONFIG_FLAG));
    if !has_flag {
        fs::write_atomic(&unsupported_marker, b"")?;
    }
    Ok(has_flag)
}

/// Builds an invocation that passes our prompt in an agent config file. If the user gave such a
/// file, Devin gets a copy of the user's file with our prompt appended.
fn build_agent_config_invocation(
    launch: &LaunchContext<'_>,
    mut args: AgentArgs,
) -> Result<Invocation> {
    let mut config = match args.take_option_values(&[AGENT_CONFIG_FLAG], |_| true).pop() {
        Some(path) => read_agent_config(&launch.working_dir.join(path))?,
        None => Map::new(),
    };
    let mut instructions = match config.remove(INSTRUCTIONS_KEY) {
        Some(Value::Array(instructions)) => instructions,
        None | Some(Value::Null) => Vec::new(),
        Some(instruction) => vec![instruction],
    };
    instructions.push(launch.prompt_with_skills().into());
    config.insert(INSTRUCTIONS_KEY.to_owned(), instructions.into());

    let config_json = Value::Object(config).to_string();
    let files = SkillFiles::default().with_file("agent-config.json", config_json);
    let overlay = (launch.publish_overlay)(files)?;
    let config_path = format!("{}/agent-config.json", fs::path_to_str(&overlay)?);
    Ok(Invocation::new([AGENT_CONFIG_FLAG.to_owned(), config_path], args))
}

/// Reads an agent config file, as JSON if it has that extension and as YAML otherwise.
fn read_agent_config(path: &Path) -> Result<Map<String, Value>> {
    let text = fs::read_text(path, limits::CONFIG_FILE_BYTES)?;
    if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
        return ConfigFormat::Json
            .parse(&text)
            .map_err(|error| error.with_context(path.display()).hint("correct the file"));
    }
    // Errors must not quote a snippet of the file, because it may hold an API key.
    let options = serde_saphyr::options! { strict_booleans: true, with_snippet: false };
    let config: Option<Map<String, Value>> = serde_saphyr::from_str_with_options(&text, options)
        .map_err(|error| {
            Error::invalid(error.to_string())
                .with_context(path.display())
                .hint("correct the file, which has to hold a JSON or YAML object")
        })?;
    Ok(config.unwrap_or_default())
}

fn build_driver_args(options: &DriverOptions) -> Result<Vec<String>> {
    options.ensure_thinking_unset()?;
    let mut args = vec!["acp".to_owned()];
    args.extend(options.model_flag("--model"));
    Ok(args)
}

/// Returns the directory that holds the user's Devin config.
fn config_dir(env: &Env) -> Result<PathBuf> {
    Ok(xdg_base_dir(env, "XDG_CONFIG_HOME", ".config")?.join("devin"))
}

/// Opens the `/model` selector in a terminal, and returns the models that it offers.
fn read_selector_models(probe: &Probe<'_>) -> Result<Vec<Model>> {
    let mut terminal = probe.spawn_terminal(&["--respect-workspace-trust", "false"])?;
    terminal.wait_for(shows_prompt)?;
    let shows_models = |screen: &str| !parse_selector_screen(screen).is_empty();
    let screen = terminal.run_slash_command("/model", shows_models)?;
    Ok(parse_selector_screen(&screen))
}

/// Returns the models in the rows between the selector's title and its line of keyboard hints.
/// Devin accepts a row's label as a model id.
fn parse_selector_screen(screen: &str) -> Vec<Model> {
    screen
        .lines()
        .skip_while(|line| !is_selector_title(line))
        .skip(1)
        .take_while(|line| !mentions_any(line, &["esc ", " esc", "enter to"]))
        .filter(|line| !mentions_any(line, &["search", "/model"]))
        .filter_map(selector_row_label)
        .filter(|label| !label.is_empty())
        .map(|label| Model::new(label, None))
        .collect()
}

fn is_selector_title(line: &str) -> bool {
    // The list of slash commands describes `/model` in much the same words as the title, so a line
    // with a slash does not count.
    mentions_any(line, &["select model", "select a model", "choose a model"]) && !line.contains('/')
}

/// Returns the label of a selector row, without the cursor and the row number before it, and
/// without the remarks and further columns after it.
fn selector_row_label(row: &str) -> Option<&str> {
    let is_decoration = |c: char| !c.is_alphanumeric();
    let mut row = row.trim_start_matches(is_decoration);
    if let Some((number, after_number)) = row.split_once(". ")
        && number.parse::<u32>().is_ok()
    {
        row = after_number;
    }
    let first_column = row.split("  ").next()?;
    let label = first_column.split(" (").next()?;
    Some(label.trim_end_matches(is_decoration))
}

/// Returns whether `line` contains any of the lowercase `phrases`, ignoring case.
fn mentions_any(line: &str, phrases: &[&str]) -> bool {
    let line = line.to_lowercase();
    phrases.iter().any(|phrase| line.contains(phrase))
}

/// Returns the model that the user's config selects, or an empty list if it selects none.
fn read_configured_model(probe: &Probe<'_>) -> Result<Vec<Model>> {
    let config_path = config_dir(probe.env)?.join("config.json");
    let config = Value::Object(fs::read_config(&config_path)?);
    match config["agent"]["model"].as_str() {
        Some(id) => Ok(vec![Model::new(id, None)]),
        None => Ok(Vec::new()),
    }
}
