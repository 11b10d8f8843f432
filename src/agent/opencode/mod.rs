//! OpenCode layers the config in a variable over the user's.
//!
//! Its own ways to add skills would replace the user's `skills.paths`, or have it install packages
//! into our folder. So the skills are listed in the prompt.

mod permissions;

use serde_json::{Value, json};

use super::driver::{ApprovalPolicy, Driver};
use super::native_config::NativeConfig;
use super::probe::{Probe, array_items};
use super::protocol::{Acp, AcpDialect};
use super::{Agent, AgentArgs, Invocation, LaunchContext, ModelSource, ModelSourceKind};
use crate::error::{Error, Result};
use crate::model::config_text::ConfigFormat;
use crate::model::cybo::ModelChoice;
use crate::model::model_catalog::Model;
use crate::model::skill::SkillFiles;
use crate::sys::dirs::xdg_base_dir;
use crate::sys::fs;

pub static AGENT: Agent = Agent {
    name: "opencode",
    display_name: "OpenCode",
    install_command: "npm install -g opencode-ai",
    passthrough_commands: &[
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
    folder_options: &["--dir", super::POSITIONAL_FOLDER_ARG],
    build_invocation: equip,
    driver: Driver {
        build_args: |options| options.ensure_thinking_unset().map(|()| vec!["acp".to_owned()]),
        auto_approve_env_vars: &["OPENCODE_PERMISSION"],
        new_protocol: |options| {
            Acp::start_with_dialect(
                options,
                AcpDialect { sends_tool_input_late: true, ..AcpDialect::STANDARD },
            )
        },
        reclassify_outcome: Driver::KEEP_OUTCOME,
        providers: &[],
        transcripts_dir: None,
    },
    native_config: NativeConfig {
        user_config_paths: |env| {
            let folder = xdg_base_dir(env, "XDG_CONFIG_HOME", ".config")?.join("opencode");
            Ok(CONFIG_FILES.map(|name| folder.join(name)).into())
        },
        project_config_paths: &CONFIG_FILES,
        project_skills_dir: ".opencode/skills",
        mcp_table_key: "mcp",
        build_mcp_entry: entry,
        needs_registration: false,
        sync_home: None,
    },
    speckit_prefix: "/speckit.",
    model_sources: &[ModelSource {
        label: "opencode models",
        kind: ModelSourceKind::Scriptable,
        read: models,
    }],
    usage_source: None,
};

const CONFIG_FILES: [&str; 2] = ["opencode.jsonc", "opencode.json"];
const CONFIG: &str = "OPENCODE_CONFIG_CONTENT";

fn equip(kit: &LaunchContext<'_>, args: AgentArgs) -> Result<Invocation> {
    let overlay = (kit.publish_overlay)(
        SkillFiles::default().with_file("prompt.md", kit.prompt_with_skills()),
    )?;
    let users = kit.env.var_string(CONFIG).unwrap_or_default();
    let in_variable = |error: Error| error.with_context(CONFIG).hint("correct or unset it");
    let mut config = ConfigFormat::Json.parse(&users).map_err(in_variable)?;

    let instructions = config.get("instructions").into_iter().flat_map(array_items);
    let mut instructions: Vec<_> = instructions
        .filter(|path| !path.as_str().is_some_and(|path| kit.is_overlay(path)))
        .cloned()
        .collect();
    instructions.push(format!("{}/prompt.md", fs::path_to_str(&overlay)?).into());
    config.insert("instructions".to_owned(), instructions.into());
    if let Some(servers) = config.entry("mcp").or_insert(json!({})).as_object_mut() {
        servers.insert(
            kit.mcp_server.name.to_owned(),
            entry(&kit.mcp_server.command, &kit.mcp_server.args),
        );
    }
    let layers = permissions::user_config_layers(kit, &config)?;
    permissions::allow_folder(&mut config, &layers, fs::path_to_str(kit.overlays_dir)?);
    if kit.driver_options.is_some_and(|options| options.approval == ApprovalPolicy::Ask) {
        permissions::require_tool_approval(&mut config, &layers, kit.mcp_server.name)?;
    } else if kit.driver_options.is_none() {
        permissions::require_approval_for_network_tools(&mut config, &layers, kit.mcp_server.name);
    }
    // It takes a model only from its config.
    if let Some(choice @ ModelChoice { model: Some(model), .. }) =
        kit.driver_options.map(|options| &options.model)
    {
        let provider = super::canonical_provider(choice)
            .map(|provider| format!("{provider}/"))
            .unwrap_or_default();
        config.insert("model".to_owned(), format!("{provider}{model}").into());
    }
    Ok(Invocation::new([], args).with_env_var(CONFIG, Value::Object(config).to_string()))
}

fn entry(command: &str, args: &[String]) -> Value {
    json!({"type": "local", "command": ([&[command.to_owned()], args].concat())})
}

fn models(probe: &Probe<'_>) -> Result<Vec<Model>> {
    let listed = probe.output(&["models"])?;
    let model = |id: &str| {
        Some(Model { provider: Some(id.split_once('/')?.0.to_owned()), ..Model::new(id, None) })
    };
    Ok(listed
        .lines()
        .map(str::trim)
        .filter(|line| Model::looks_like_id(line))
        .filter_map(model)
        .collect())
}
