//! OpenCode layers the config in a variable over the user's.
//!
//! Its own ways to add skills would replace the user's `skills.paths`, or have it install packages
//! into our folder. So the skills are listed in the prompt.

mod permissions;

use serde_json::{Value, json};

use super::driver::{Approval, Driver};
use super::native::Native;
use super::probe::{Probe, items};
use super::protocol::{Acp, Dialect};
use super::{Agent, Args, Invocation, Kit, ModelSource, SourceKind};
use crate::error::{Error, Result};
use crate::model::config_text::Syntax;
use crate::model::cybo::ModelChoice;
use crate::model::models::Model;
use crate::model::skill::Files;
use crate::sys::dirs::xdg;
use crate::sys::fs;

pub static AGENT: Agent = Agent {
    name: "opencode",
    title: "OpenCode",
    install: "npm install -g opencode-ai",
    plain_commands: &[
        "-v",
        "agent",
        "attach",
        "auth",
        "completion",
        "db",
        "debug",
        "export",
        "import",
        "mcp",
        "models",
        "plug",
        "plugin",
        "providers",
        "session",
        "stats",
        "uninstall",
        "upgrade",
    ],
    folder_options: &["--dir", super::FIRST_ARGUMENT],
    equip,
    driver: Driver {
        args: |options| options.refuse_thinking().map(|()| vec!["acp".to_owned()]),
        unset: &["OPENCODE_PERMISSION"],
        protocol: |options| {
            Acp::start_with(options, Dialect { is_input_late: true, ..Dialect::PLAIN })
        },
        reclassify: Driver::AS_REPORTED,
        providers: &[],
        transcripts: None,
    },
    native: Native {
        user_config: |env| {
            let folder = xdg(env, "XDG_CONFIG_HOME", ".config")?.join("opencode");
            Ok(CONFIG_FILES.map(|name| folder.join(name)).into())
        },
        project_config: &CONFIG_FILES,
        project_skills: ".opencode/skills",
        table: "mcp",
        entry,
        needs_entry: false,
        settle: None,
    },
    speckit: "/speckit.",
    models: &[ModelSource { label: "opencode models", kind: SourceKind::Scriptable, read: models }],
    usage: None,
};

const CONFIG_FILES: [&str; 2] = ["opencode.jsonc", "opencode.json"];
const CONFIG: &str = "OPENCODE_CONFIG_CONTENT";

fn equip(kit: &Kit<'_>, args: Args) -> Result<Invocation> {
    let overlay = (kit.publish)(Files::default().with("prompt.md", kit.prompt_with_skills()))?;
    let users = kit.env.text(CONFIG).unwrap_or_default();
    let in_variable = |error: Error| error.within(CONFIG).hint("correct or unset it");
    let mut config = Syntax::Json.parse(&users).map_err(in_variable)?;

    let instructions = config.get("instructions").into_iter().flat_map(items);
    let mut instructions: Vec<_> = instructions
        .filter(|path| !path.as_str().is_some_and(|path| kit.is_overlay(path)))
        .cloned()
        .collect();
    instructions.push(format!("{}/prompt.md", fs::utf8(&overlay)?).into());
    config.insert("instructions".to_owned(), instructions.into());
    if let Some(servers) = config.entry("mcp").or_insert(json!({})).as_object_mut() {
        servers.insert(kit.mcp.name.to_owned(), entry(&kit.mcp.command, &kit.mcp.args));
    }
    let layers = permissions::users_layers(kit, &config)?;
    permissions::allow_folder(&mut config, &layers, fs::utf8(kit.overlays)?);
    if kit.driven.is_some_and(|options| options.approval == Approval::Ask) {
        permissions::ask_before_acting(&mut config, &layers, kit.mcp.name)?;
    } else if kit.driven.is_none() {
        permissions::ask_before_reaching_out(&mut config, &layers, kit.mcp.name);
    }
    // It takes a model only from its config.
    if let Some(choice @ ModelChoice { model: Some(model), .. }) =
        kit.driven.map(|options| &options.model)
    {
        let provider = super::usual_provider(choice)
            .map(|provider| format!("{provider}/"))
            .unwrap_or_default();
        config.insert("model".to_owned(), format!("{provider}{model}").into());
    }
    Ok(Invocation::new([], args).with_var(CONFIG, Value::Object(config).to_string()))
}

fn entry(command: &str, args: &[String]) -> Value {
    json!({"type": "local", "command": ([&[command.to_owned()], args].concat())})
}

fn models(probe: &Probe<'_>) -> Result<Vec<Model>> {
    let listed = probe.output(&["models"])?;
    let model = |id: &str| {
        Some(Model { provider: Some(id.split_once('/')?.0.to_owned()), ..Model::new(id, None) })
    };
    Ok(listed.lines().map(str::trim).filter(|line| Model::is_id(line)).filter_map(model).collect())
}
