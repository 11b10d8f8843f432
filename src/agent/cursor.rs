//! Cursor Agent takes everything as one plugin, and over ACP when it is driven. This follows its documentation, not a run.

use serde_json::json;

use super::driver::Driver;
use super::native_config::{NativeConfig, default_mcp_entry};
use super::probe::{Probe, shows_prompt};
use super::protocol::{Acp, reclassify_trailing_error};
use super::{
    Agent, AgentArgs, Invocation, LaunchContext, ModelSource, ModelSourceKind, PLUGIN_NAME,
    UsageSource,
};
use crate::error::Result;
use crate::model::brief;
use crate::model::event::TurnOutcome;
use crate::model::model_catalog::Model;
use crate::model::quota::QuotaWindow;
use crate::model::skill::SkillFiles;
use crate::sys::fs;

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
    folder_options: &["--workspace"],
    build_invocation: equip,
    driver: Driver {
        build_args: |options| {
            options.ensure_thinking_unset().map(|()| {
                options.model_flag("--model").into_iter().chain(["acp".to_owned()]).collect()
            })
        },
        auto_approve_env_vars: &[],
        new_protocol: Acp::start,
        reclassify_outcome: reclassify,
        providers: &["cursor-agent", "cursor"],
        transcripts_dir: None,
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
    speckit_prefix: "/speckit-",
    model_sources: &[ModelSource {
        label: "cursor-agent models",
        kind: ModelSourceKind::Scriptable,
        read: models,
    }],
    usage_source: Some(UsageSource { label: "the /usage screen", read: usage }),
};

fn equip(kit: &LaunchContext<'_>, args: AgentArgs) -> Result<Invocation> {
    // `cursor-agent acp` ignores `--plugin-dir`.
    if kit.driver_options.is_some() {
        return Ok(Invocation {
            preface: Some(brief::escape_imports(&kit.prompt_with_skills())),
            mcp_server: (!(kit.is_mcp_registered)()).then(|| kit.mcp_server.clone()),
            ..Invocation::new([], args)
        });
    }
    let prompt = brief::escape_imports(&kit.prompt_without_plugin_skills());
    let rule = format!(
        "---\ndescription: The memory and role of this workspace\nalwaysApply: \
         true\n---\n{prompt}\n"
    );
    let mut manifest = json!({"name": PLUGIN_NAME});
    let mut files = SkillFiles::default().with_file("rules/cyborgy.mdc", rule);
    // A plugin's server has a name of its own, so it would run beside an installed one.
    if !(kit.is_mcp_registered)() {
        let servers = json!({"mcpServers": {kit.mcp_server.name: default_mcp_entry(&kit.mcp_server.command, &kit.mcp_server.args)}});
        files = files.with_file(".mcp.json", servers.to_string());
        manifest["mcpServers"] = "./.mcp.json".into();
    }
    let plugin = (kit.publish_plugin_overlay)(
        files.with_file(".cursor-plugin/plugin.json", manifest.to_string()),
    )?;
    Ok(Invocation::new(["--plugin-dir".to_owned(), fs::path_to_str(&plugin)?.to_owned()], args))
}

/// Cursor sends each failure as one piece of text, and then ends the turn as usual.
fn reclassify(outcome: TurnOutcome, last_text: &str) -> TurnOutcome {
    if outcome != TurnOutcome::Completed {
        return outcome;
    }
    let reason = last_text.trim().to_owned();
    match reason.trim_end_matches('.') {
        "Please sign in to continue" => TurnOutcome::NotSignedIn { reason },
        "Upgrade your plan to continue" | "Add a payment method to continue" => {
            TurnOutcome::UsageLimited { reason, resets_at: None }
        }
        "Check your settings to continue" => TurnOutcome::Failed { reason },
        _ => reclassify_trailing_error(outcome, last_text),
    }
}

fn models(probe: &Probe<'_>) -> Result<Vec<Model>> {
    let listed = probe.output(&["models"])?;
    let rows = listed
        .lines()
        .filter_map(|line| line.trim().split_once(" - "))
        .filter(|(id, _)| Model::looks_like_id(id));
    let without_marks = |name: &str| {
        name.replace("(current)", "").replace("(default)", "").replace("(current, default)", "")
    };
    Ok(rows.map(|(id, name)| Model::new(id, Some(without_marks(name).trim()))).collect())
}

fn usage(probe: &Probe<'_>) -> Result<Vec<QuotaWindow>> {
    let windows = |screen: &str| -> Vec<_> {
        let rows = screen.lines().filter(|line| !line.to_lowercase().contains("context"));
        rows.filter_map(|row| QuotaWindow::parse_screen_line(row, false)).collect()
    };
    let mut terminal = probe.spawn_terminal(&[])?;
    terminal.wait_for(shows_prompt)?;
    Ok(windows(
        &terminal.run_slash_command_if_offered("/usage", |screen| !windows(screen).is_empty())?,
    ))
}
