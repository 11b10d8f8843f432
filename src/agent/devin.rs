//! Devin CLI takes servers only from its config. Older versions take a prompt through
//! `--agent-config`; newer ones get it from our server. This follows public reports, not a run.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde_json::{Map, Value};

use super::driver::Driver;
use super::native_config::{NativeConfig, default_mcp_entry};
use super::probe::{Probe, shows_prompt};
use super::protocol::Acp;
use super::{Agent, AgentArgs, Invocation, LaunchContext, ModelSource, ModelSourceKind};
use crate::error::{Error, Result};
use crate::model::config_text::ConfigFormat;
use crate::model::model_catalog::Model;
use crate::model::skill::SkillFiles;
use crate::model::{limits, text};
use crate::sys::dirs::xdg_base_dir;
use crate::sys::env::{self, Env};
use crate::sys::fs;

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
    folder_options: &[],
    build_invocation: equip,
    driver: Driver {
        build_args: |options| {
            options.ensure_thinking_unset().map(|()| {
                ["acp".to_owned()].into_iter().chain(options.model_flag("--model")).collect()
            })
        },
        auto_approve_env_vars: &["DEVIN_PERMISSION_MODE"],
        new_protocol: Acp::start,
        reclassify_outcome: Driver::KEEP_OUTCOME,
        providers: &["devin"],
        transcripts_dir: None,
    },
    native_config: NativeConfig {
        // Newer releases move the servers from the second file to the first.
        user_config_paths: |env| {
            Ok(vec![home(env)?.join("mcp_config.json"), home(env)?.join("config.json")])
        },
        project_config_paths: &[".devin/mcp_config.json", ".devin/config.json"],
        project_skills_dir: ".devin/skills",
        mcp_table_key: "mcpServers",
        build_mcp_entry: default_mcp_entry,
        needs_registration: true,
        sync_home: None,
    },
    speckit_prefix: "/speckit-",
    model_sources: &[
        ModelSource {
            label: "the /model selector",
            kind: ModelSourceKind::Interactive,
            read: selector_models,
        },
        ModelSource {
            label: "the model in its config",
            kind: ModelSourceKind::Fallback,
            read: configured_model,
        },
    ],
    usage_source: None,
};

const AGENT_CONFIG: &str = "--agent-config";
const INSTRUCTIONS: &str = "system_instructions";

const HELP_TIMEOUT: Duration = Duration::from_secs(10);

fn equip(kit: &LaunchContext<'_>, args: AgentArgs) -> Result<Invocation> {
    if kit.driver_options.is_some() {
        return Ok(Invocation {
            preface: Some(kit.prompt_with_skills()),
            ..Invocation::new([], args)
        });
    }
    if has_agent_config(kit)? {
        return equip_with_agent_config(kit, args);
    }
    let overlay = (kit.publish_overlay)(
        SkillFiles::default().with_file("instructions.md", kit.prompt_with_skills()),
    )?;
    Ok(Invocation::new([], args)
        .with_env_var(env::INSTRUCTIONS_FILE, overlay.join("instructions.md")))
}

/// Asks the installed version whether it has the flag, with which a newer one would not start.
/// Only a "no" is cached, as that stays safe whatever an update changes.
fn has_agent_config(kit: &LaunchContext<'_>) -> Result<bool> {
    let program = AGENT.find_executable(kit.env)?;
    let version =
        format!("{} {:?}", fs::canonicalize_lenient(&program).display(), fs::modified_at(&program));
    let mark = kit
        .dirs
        .cache
        .join(format!("devin-without-agent-config-{}", text::short_digest([version])));
    if mark.exists() {
        return Ok(false);
    }
    let deadline = Instant::now() + HELP_TIMEOUT;
    let probe = Probe { env: kit.env, program, working_dir: kit.working_dir.to_owned(), deadline };
    let Ok(help) = probe.output(&["--help"]) else { return Ok(false) };
    let has_flag = help.split_whitespace().any(|word| word.split('=').next() == Some(AGENT_CONFIG));
    if !has_flag {
        fs::write_atomic(&mark, b"")?;
    }
    Ok(has_flag)
}

fn equip_with_agent_config(kit: &LaunchContext<'_>, mut args: AgentArgs) -> Result<Invocation> {
    let mut config = match args.take_option_values(&[AGENT_CONFIG], |_| true).pop() {
        Some(path) => read_agent_config(&kit.working_dir.join(path))?,
        None => Map::new(),
    };
    let mut instructions = match config.remove(INSTRUCTIONS) {
        Some(Value::Array(several)) => several,
        None | Some(Value::Null) => Vec::new(),
        Some(one) => vec![one],
    };
    instructions.push(kit.prompt_with_skills().into());
    config.insert(INSTRUCTIONS.to_owned(), instructions.into());
    let overlay = (kit.publish_overlay)(
        SkillFiles::default().with_file("agent-config.json", Value::Object(config).to_string()),
    )?;
    Ok(Invocation::new(
        [AGENT_CONFIG.to_owned(), format!("{}/agent-config.json", fs::path_to_str(&overlay)?)],
        args,
    ))
}

fn read_agent_config(path: &Path) -> Result<Map<String, Value>> {
    let text = fs::read_text(path, limits::CONFIG_FILE_BYTES)?;
    if path.extension().is_some_and(|end| end.eq_ignore_ascii_case("json")) {
        return ConfigFormat::Json
            .parse(&text)
            .map_err(|error| error.with_context(path.display()).hint("correct the file"));
    }
    // A snippet of the file may hold a key.
    let options = serde_saphyr::options! { strict_booleans: true, with_snippet: false };
    let config: Result<Option<_>, _> = serde_saphyr::from_str_with_options(&text, options);
    let unreadable = |error: serde_saphyr::Error| {
        Error::invalid(error.to_string())
            .with_context(path.display())
            .hint("correct it: it has to be a JSON or YAML object")
    };
    Ok(config.map_err(unreadable)?.unwrap_or_default())
}

fn home(env: &Env) -> Result<PathBuf> {
    Ok(xdg_base_dir(env, "XDG_CONFIG_HOME", ".config")?.join("devin"))
}

fn selector_models(probe: &Probe<'_>) -> Result<Vec<Model>> {
    let mut terminal = probe.spawn_terminal(&["--respect-workspace-trust", "false"])?;
    terminal.wait_for(shows_prompt)?;
    Ok(selector_rows(
        &terminal.run_slash_command("/model", |screen| !selector_rows(screen).is_empty())?,
    ))
}

/// The rows between the selector's title and its line of keys. Devin takes a row's label as an id.
fn selector_rows(screen: &str) -> Vec<Model> {
    let has_any =
        |line: &str, words: &[&str]| words.iter().any(|word| line.to_lowercase().contains(word));
    // The list of commands describes `/model` in much the same words as the title.
    let is_title = |line: &&str| {
        has_any(line, &["select model", "select a model", "choose a model"]) && !line.contains('/')
    };
    let rows = screen.lines().skip_while(|line| !is_title(line)).skip(1);
    let rows = rows
        .take_while(|line| !has_any(line, &["esc ", " esc", "enter to"]))
        .filter(|line| !has_any(line, &["search", "/model"]));
    let labels = rows.filter_map(|row| {
        let row = row.trim_start_matches(|c: char| !c.is_alphanumeric());
        let row = row
            .split_once(". ")
            .filter(|(number, _)| number.parse::<u32>().is_ok())
            .map_or(row, |(_, rest)| rest);
        row.split("  ")
            .next()?
            .split(" (")
            .next()
            .map(|label| label.trim_end_matches(|c: char| !c.is_alphanumeric()))
    });
    labels.filter(|label| !label.is_empty()).map(|label| Model::new(label, None)).collect()
}

fn configured_model(probe: &Probe<'_>) -> Result<Vec<Model>> {
    let config = Value::Object(fs::read_config(&home(probe.env)?.join("config.json"))?);
    Ok(Vec::from_iter(config["agent"]["model"].as_str().map(|id| Model::new(id, None))))
}
