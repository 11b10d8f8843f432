//! Gemini CLI has no flag for a server, a skill or a prompt. It gets them as an extension, which it
//! finds only in its home; so each launch has a substitute for that.

mod home;
mod imports;

use std::path::Path;

use serde_json::{Map, Value, json};

use super::driver::{Driver, Options};
use super::native::Native;
use super::probe::{Probe, items};
use super::protocol::Acp;
use super::{Agent, Args, Invocation, Kit, ModelSource, PLUGIN_NAME, SourceKind, UsageSource};
use crate::error::{Error, Result};
use crate::model::models::Model;
use crate::model::quota::Window;
use crate::model::skill::Files;
use crate::model::{brief, tool};
use crate::sys::{env, fs};

pub static AGENT: Agent = Agent {
    name: "gemini",
    title: "Gemini CLI",
    install: "npm install -g @google/gemini-cli",
    plain_commands: &[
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
    equip,
    driver: Driver {
        args: driven_args,
        unset: &[],
        protocol: Acp::start,
        reclassify: Driver::AS_REPORTED,
        providers: &["gemini", "google", "google-vertex"],
        transcripts: None,
    },
    native: Native {
        user_config: |env| Ok(vec![home::real(env)?.join(".gemini/settings.json")]),
        project_config: &[".gemini/settings.json"],
        project_skills: ".gemini/skills",
        table: "mcpServers",
        entry,
        needs_entry: false,
        settle: Some(home::settle),
    },
    speckit: "/speckit.",
    models: &[ModelSource {
        label: "gemini --list-models",
        kind: SourceKind::Scriptable,
        read: models,
    }],
    usage: Some(UsageSource { label: "the /model screen", read: usage }),
};

const EXTENSIONS: [&str; 2] = ["-e", "--extensions"];

fn equip(kit: &Kit<'_>, mut args: Args) -> Result<Invocation> {
    let real_home = home::real(kit.env)?;
    // Gemini withholds variables with secret-looking names, unless the entry asks for them.
    let env: Map<_, _> = kit
        .mcp
        .forwarded
        .iter()
        .map(|name| (name.clone(), format!("${{{name}:-}}").into()))
        .collect();
    let server = json!({"command": kit.mcp.command, "args": kit.mcp.args, "env": env});
    // Nobody answers a driven Gemini's questions, or approves its plans.
    let excluded = kit.driven.map_or(&[][..], |_| &["ask_user", "enter_plan_mode"]);
    let manifest = json!({
        "name": PLUGIN_NAME,
        "excludeTools": excluded,
        "version": "1.0.0",
        "contextFileName": "GEMINI.md",
        "mcpServers": {kit.mcp.name: server},
    });
    let users_settings = settings(&real_home)?;
    let imported = imports::of_global_instructions(&real_home, &users_settings);
    let extension = (kit.extend_plugin)(
        Files::default()
            .with("gemini-extension.json", manifest.to_string())
            .with(
                "GEMINI.md",
                brief::without_imports(&brief::join([&*imported, &kit.prompt_beside_plugin()])),
            )
            .with("approvals.toml", approvals(kit)),
    )?;

    let policies = users_policies(&args, &real_home, &users_settings, kit.folder)?;
    let approvals = format!("{}/approvals.toml", fs::utf8(&extension)?);
    let policies =
        policies.into_iter().flat_map(|users| users.into_iter().chain([approvals.clone()]));
    let mut ours: Vec<_> = policies.map(|path| format!("--policy={path}")).collect();
    // A choice of extensions, even of none, is a choice among the user's own.
    if !args.values(&EXTENSIONS).is_empty() {
        args.take(&EXTENSIONS, |name| name.eq_ignore_ascii_case("none"));
        ours.push(format!("--extensions={PLUGIN_NAME}"));
    }
    let substitute = home::create(kit.dirs, &real_home, &extension)?;
    let epitaph = Some(substitute.join(home::EPITAPH));
    Ok(Invocation { epitaph, ..Invocation::new(ours, args) }.with_var(home::VARIABLE, substitute))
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
fn approvals(kit: &Kit<'_>) -> String {
    let rule = |subject: String| {
        format!(
            "[[rule]]\n{subject}\ndecision = \"allow\"\npriority = 0\nmodes = [\"default\", \
             \"autoEdit\"]\n"
        )
    };
    let mut rules =
        rule(format!("mcpName = \"{}\"\ntoolName = {}", kit.mcp.name, json!(tool::PRE_APPROVED)));
    let skills: Vec<_> = kit.catalog.offered().map(|skill| skill.name.as_str()).collect();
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
    args: &Args,
    home: &Path,
    users_settings: &Value,
    folder: &Path,
) -> Result<Option<Vec<String>>> {
    if args.has(&["--policy"]) {
        return Ok(Some(Vec::new()));
    }
    let configured = |settings: &Value| -> Vec<String> {
        items(&settings["policyPaths"]).filter_map(|path| Some(path.as_str()?.to_owned())).collect()
    };
    // Whether to trust a project's settings is Gemini's decision, which we cannot repeat here.
    if folder != home && !configured(&settings(folder)?).is_empty() {
        return Ok(None);
    }
    let mut paths = configured(users_settings);
    if paths.is_empty() {
        paths.push(fs::utf8(&home.join(".gemini/policies"))?.to_owned());
    }
    Ok(Some(paths))
}

fn models(probe: &Probe<'_>) -> Result<Vec<Model>> {
    let listed = probe.json(&["--list-models", "--output-format=json", "--skip-trust"])?;
    Ok(items(&listed)
        .filter_map(|model| Some(Model::new(model["id"].as_str()?, model["displayName"].as_str())))
        .collect())
}

fn usage(probe: &Probe<'_>) -> Result<Vec<Window>> {
    // Its prompt comes early, and until its banner follows, it sends even a command to the model.
    let is_ready =
        |screen: &str| screen.contains("Type your message") && screen.contains("Gemini CLI v");
    let with_banner =
        json!({"ui": {"hideBanner": false, "accessibility": {"screenReader": false}}});
    let own = probe.folder.join(".gemini");
    fs::create_private_dir(&own)?;
    fs::replace(&own.join("settings.json"), with_banner.to_string().as_bytes())?;
    // `--skip-trust` takes effect too late for the folder's settings.
    let mut terminal = probe.terminal_with(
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
    let screen = terminal.open_screen_once_described("/model", "Manage model", |screen| {
        screen.contains("Select Model")
    })?;
    let rows = screen
        .lines()
        .skip_while(|line| !line.contains("Model usage"))
        .take_while(|line| !line.contains("Esc"));
    Ok(rows.filter_map(|row| Window::from_screen(row, true)).collect())
}

fn driven_args(options: &Options) -> Result<Vec<String>> {
    options.refuse_thinking()?;
    Ok(["--acp", "--approval-mode=default"]
        .map(str::to_owned)
        .into_iter()
        .chain(options.model_flag("--model"))
        .collect())
}
