//! OpenCode layers the config in a variable over the user's.
//!
//! Its own ways to add skills would replace the user's `skills.paths`, or have it install packages
//! into our folder. So the skills are listed in the prompt.

use serde_json::{Map, Value, json};

use super::driver::{Approval, Driver};
use super::native::Native;
use super::probe::{Probe, items};
use super::protocol::Acp;
use super::{Agent, Args, Invocation, Kit, ModelSource, SourceKind};
use crate::error::{Error, Result};
use crate::model::config_text::Syntax;
use crate::model::cybo::ModelChoice;
use crate::model::models::Model;
use crate::model::skill::Files;
use crate::sys::dirs::xdg;
use crate::sys::{fs, git};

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
        protocol: Acp::start,
        reclassify: Driver::AS_REPORTED,
        providers: &[],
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
    // Reading a skill's files would otherwise end a run that has no terminal.
    let overlays = format!("{}/**", fs::utf8(kit.overlays)?);
    let mut rules = vec![("external_directory", &*overlays, "allow")];
    if kit.driven.is_some_and(|options| options.approval == Approval::Ask) {
        rules.extend(["bash", "edit", "webfetch"].map(|tool| (tool, "*", "ask")));
    }
    add_permissions(&mut config, &users_permissions(kit)?, &rules);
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

/// The `permission` of each of the user's configs, the weakest first.
fn users_permissions(kit: &Kit<'_>) -> Result<Vec<Value>> {
    let top = git::project_root(kit.folder);
    let project = kit
        .folder
        .ancestors()
        .take_while(|folder| folder.starts_with(&top))
        .flat_map(|folder| [folder.join(".opencode"), folder.to_owned()]);
    let mut files: Vec<_> =
        project.flat_map(|folder| CONFIG_FILES.map(|name| folder.join(name))).collect();
    files.extend(kit.env.path("OPENCODE_CONFIG"));
    files.extend((AGENT.native.user_config)(kit.env)?);
    // OpenCode reports a broken file itself.
    Ok(files
        .iter()
        .rev()
        .filter_map(|file| fs::read_config(file).ok()?.remove("permission"))
        .collect())
}

/// Patterns merge with the user's, but would replace a single word such as `"bash": "deny"`. So that
/// word is repeated as a pattern, and what the user denies outright is never opened for asking.
fn add_permissions(
    config: &mut Map<String, Value>,
    layers: &[Value],
    rules: &[(&str, &str, &str)],
) {
    let mut permission = match config.remove("permission") {
        Some(Value::Object(by_tool)) => Value::Object(by_tool),
        Some(word) => json!({"*": word}),
        None => json!({}),
    };
    for (tool, pattern, action) in rules {
        let strongest_first = || [&permission].into_iter().chain(layers.iter().rev());
        let own = strongest_first()
            .map(|layer| &layer[tool])
            .find(|rule| !rule.is_null())
            .cloned()
            .unwrap_or_default();
        let general = strongest_first().find_map(|layer| layer.as_str().or(layer["*"].as_str()));
        if *action == "ask" && own.as_str().or(own["*"].as_str()).or(general) == Some("deny") {
            continue;
        }
        if *tool == "webfetch" {
            permission[tool] = json!(action);
            continue;
        }
        if !permission[tool].is_object() {
            permission[tool] = if own.is_string() { json!({"*": own}) } else { json!({}) };
        }
        permission[tool][pattern] = json!(action);
    }
    config.insert("permission".to_owned(), permission);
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
