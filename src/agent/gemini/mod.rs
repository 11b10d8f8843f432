//! Gemini CLI has no flag for a server, a skill or a prompt. It gets them as an extension, which it
//! finds only in its home; so each launch has a substitute for that.

mod home;
mod imports;

use std::path::Path;

use serde_json::{Map, Value, json};

use super::driver::{Driver, DriverOptions};
use super::native_config::NativeConfig;
use super::probe::{Probe, array_items};
use super::protocol::Acp;
use super::{
    Agent, AgentArgs, Invocation, LaunchContext, ModelSource, ModelSourceKind, PLUGIN_NAME,
    UsageSource,
};
use crate::error::{Error, Result};
use crate::model::model_catalog::Model;
use crate::model::quota::QuotaWindow;
use crate::model::skill::SkillFiles;
use crate::model::{brief, tool_names};
use crate::sys::{env, fs};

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
    folder_options: &[],
    build_invocation: equip,
    driver: Driver {
        build_args: driven_args,
        auto_approve_env_vars: &[],
        new_protocol: Acp::start,
        reclassify_outcome: Driver::KEEP_OUTCOME,
        providers: &["gemini", "google", "google-vertex"],
        transcripts_dir: None,
    },
    native_config: NativeConfig {
        user_config_paths: |env| Ok(vec![home::real_home(env)?.join(".gemini/settings.json")]),
        project_config_paths: &[".gemini/settings.json"],
        project_skills_dir: ".gemini/skills",
        mcp_table_key: "mcpServers",
        build_mcp_entry: entry,
        needs_registration: false,
        sync_home: Some(home::sync_to_real_home),
    },
    speckit_prefix: "/speckit.",
    model_sources: &[ModelSource {
        label: "gemini --list-models",
        kind: ModelSourceKind::Scriptable,
        read: models,
    }],
    usage_source: Some(UsageSource { label: "the /model screen", read: usage }),
};

const EXTENSIONS: [&str; 2] = ["-e", "--extensions"];

fn equip(kit: &LaunchContext<'_>, mut args: AgentArgs) -> Result<Invocation> {
    let real_home = home::real_home(kit.env)?;
    // Gemini withholds variables with secret-looking names, unless the entry asks for them.
    let env: Map<_, _> = kit
        .mcp_server
        .forwarded_env_vars
        .iter()
        .map(|name| (name.clone(), format!("${{{name}:-}}").into()))
        .collect();
    let server =
        json!({"command": kit.mcp_server.command, "args": kit.mcp_server.args, "env": env});
    // Nobody answers a driven Gemini's questions, or approves its plans.
    let excluded = kit.driver_options.map_or(&[][..], |_| &["ask_user", "enter_plan_mode"]);
    let manifest = json!({
        "name": PLUGIN_NAME,
        "excludeTools": excluded,
        "version": "1.0.0",
        "contextFileName": "GEMINI.md",
        "mcpServers": {kit.mcp_server.name: server},
    });
    let users_settings = settings(&real_home)?;
    let imported = imports::read_global_imports(&real_home, &users_settings);
    let extension = (kit.publish_plugin_overlay)(
        SkillFiles::default()
            .with_file("gemini-extension.json", manifest.to_string())
            .with_file(
                "GEMINI.md",
                brief::escape_imports(&brief::join_sections([
                    &*imported,
                    &kit.prompt_without_plugin_skills(),
                ])),
            )
            .with_file("approvals.toml", approvals(kit)),
    )?;

    let policies = users_policies(&args, &real_home, &users_settings, kit.working_dir)?;
    let approvals = format!("{}/approvals.toml", fs::path_to_str(&extension)?);
    let policies =
        policies.into_iter().flat_map(|users| users.into_iter().chain([approvals.clone()]));
    let mut ours: Vec<_> = policies.map(|path| format!("--policy={path}")).collect();
    // A choice of extensions, even of none, is a choice among the user's own.
    if !args.option_values(&EXTENSIONS).is_empty() {
        args.take_option_values(&EXTENSIONS, |name| name.eq_ignore_ascii_case("none"));
        ours.push(format!("--extensions={PLUGIN_NAME}"));
    }
    let substitute = home::create_substitute(kit.dirs, &real_home, &extension)?;
    let epitaph = Some(substitute.join(home::EXIT_MARKER_FILE));
    Ok(Invocation { exit_marker: epitaph, ..Invocation::new(ours, args) }
        .with_env_var(home::HOME_ENV_VAR, substitute))
}

/// Gemini withholds the token, unless the entry asks for it.
fn entry(command: &str, args: &[String]) -> Value {
    json!({"command": command, "args": args, "env": {env::TOKEN: format!("${{{}:-}}", env::TOKEN)}})
}

fn settings(base: &Path) -> Result<Value> {
    fs::read_config(&base.join(".gemini/settings.json")).map(Value::Object)
}

/// Without approval, a headless Gemini hides a tool. The lowest priority lets the user's rules win,
/// and plan mode keeps its own.
fn approvals(kit: &LaunchContext<'_>) -> String {
    let rule = |subject: String| {
        format!(
            "[[rule]]\n{subject}\ndecision = \"allow\"\npriority = 0\nmodes = [\"default\", \
             \"autoEdit\"]\n"
        )
    };
    let mut rules = rule(format!(
        "mcpName = \"{}\"\ntoolName = {}",
        kit.mcp_server.name,
        json!(tool_names::PRE_APPROVED)
    ));
    let skills: Vec<_> =
        kit.skill_catalog.model_invocable().map(|skill| skill.name.as_str()).collect();
    if !skills.is_empty() {
        rules += &rule(format!(
            "toolName = \"activate_skill\"\nargsPattern = '\"name\":\"({})\"'",
            skills.join("|")
        ));
    }
    rules
}

/// The policies to repeat, as Gemini stops loading them once it is given `--policy`. `None` if we
/// cannot know them, and so must not give that flag.
fn users_policies(
    args: &AgentArgs,
    home: &Path,
    users_settings: &Value,
    folder: &Path,
) -> Result<Option<Vec<String>>> {
    if args.has_any(&["--policy"]) {
        return Ok(Some(Vec::new()));
    }
    let configured = |settings: &Value| -> Vec<String> {
        array_items(&settings["policyPaths"])
            .filter_map(|path| Some(path.as_str()?.to_owned()))
            .collect()
    };
    // Whether to trust a project's settings is Gemini's decision, which we cannot repeat here.
    if folder != home && !configured(&settings(folder)?).is_empty() {
        return Ok(None);
    }
    let mut paths = configured(users_settings);
    if paths.is_empty() {
        paths.push(fs::path_to_str(&home.join(".gemini/policies"))?.to_owned());
    }
    Ok(Some(paths))
}

fn models(probe: &Probe<'_>) -> Result<Vec<Model>> {
    let listed = probe.output_json(&["--list-models", "--output-format=json", "--skip-trust"])?;
    Ok(array_items(&listed)
        .filter_map(|model| Some(Model::new(model["id"].as_str()?, model["displayName"].as_str())))
        .collect())
}

fn usage(probe: &Probe<'_>) -> Result<Vec<QuotaWindow>> {
    // Its prompt comes early, and until its banner follows, it sends even a command to the model.
    let is_ready =
        |screen: &str| screen.contains("Type your message") && screen.contains("Gemini CLI v");
    let with_banner =
        json!({"ui": {"hideBanner": false, "accessibility": {"screenReader": false}}});
    let own = probe.working_dir.join(".gemini");
    fs::create_private_dir(&own)?;
    fs::write_atomic(&own.join("settings.json"), with_banner.to_string().as_bytes())?;
    // `--skip-trust` takes effect too late for the folder's settings.
    let mut terminal = probe.spawn_terminal_with_env(
        &[("GEMINI_CLI_TRUST_WORKSPACE", "true")],
        &["--extensions=none", "--allowed-mcp-server-names=none"],
    )?;
    let asks_to_sign_in = |screen: &str| {
        ["to authenticate", "authorization code", "Enter Gemini API Key"]
            .iter()
            .any(|text| screen.contains(text))
    };
    if !is_ready(&terminal.wait_for(|screen| is_ready(screen) || asks_to_sign_in(screen))?) {
        return Err(Error::failed("it is not signed in"));
    }
    let screen = terminal.run_slash_command_when_described("/model", "Manage model", |screen| {
        screen.contains("Select Model")
    })?;
    let rows = screen
        .lines()
        .skip_while(|line| !line.contains("Model usage"))
        .take_while(|line| !line.contains("Esc"));
    Ok(rows.filter_map(|row| QuotaWindow::parse_screen_line(row, true)).collect())
}

fn driven_args(options: &DriverOptions) -> Result<Vec<String>> {
    options.ensure_thinking_unset()?;
    Ok(["--acp", "--approval-mode=default"]
        .map(str::to_owned)
        .into_iter()
        .chain(options.model_flag("--model"))
        .collect())
}
