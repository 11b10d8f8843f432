//! Cursor Agent takes everything as one plugin, and over ACP when it is driven. This follows its documentation, not a run.

use serde_json::json;

use super::driver::Driver;
use super::native::{Native, plain_entry};
use super::probe::{Probe, shows_prompt};
use super::protocol::{Acp, error_in_last_text};
use super::{Agent, Args, Invocation, Kit, ModelSource, PLUGIN_NAME, SourceKind, UsageSource};
use crate::error::Result;
use crate::model::brief;
use crate::model::event::Outcome;
use crate::model::models::Model;
use crate::model::quota::Window;
use crate::model::skill::Files;
use crate::sys::fs;

pub static AGENT: Agent = Agent {
    name: "cursor-agent",
    title: "Cursor Agent",
    install: "curl -fsS https://cursor.com/install | bash",
    plain_commands: &[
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
    equip,
    driver: Driver {
        args: |options| {
            options.refuse_thinking().map(|()| {
                options.model_flag("--model").into_iter().chain(["acp".to_owned()]).collect()
            })
        },
        unset: &[],
        protocol: Acp::start,
        reclassify,
        providers: &["cursor-agent", "cursor"],
        transcripts: None,
    },
    native: Native {
        user_config: |env| Ok(vec![env.user_home()?.join(".cursor/mcp.json")]),
        project_config: &[".cursor/mcp.json"],
        project_skills: ".cursor/skills",
        table: "mcpServers",
        entry: plain_entry,
        needs_entry: false,
        settle: None,
    },
    speckit: "/speckit-",
    models: &[ModelSource {
        label: "cursor-agent models",
        kind: SourceKind::Scriptable,
        read: models,
    }],
    usage: Some(UsageSource { label: "the /usage screen", read: usage }),
};

fn equip(kit: &Kit<'_>, args: Args) -> Result<Invocation> {
    // `cursor-agent acp` ignores `--plugin-dir`.
    if kit.driven.is_some() {
        return Ok(Invocation {
            preface: Some(brief::without_imports(&kit.prompt_with_skills())),
            mcp_server: (!(kit.is_registered)()).then(|| kit.mcp.clone()),
            ..Invocation::new([], args)
        });
    }
    let prompt = brief::without_imports(&kit.prompt_beside_plugin());
    let rule = format!(
        "---\ndescription: The memory and role of this workspace\nalwaysApply: \
         true\n---\n{prompt}\n"
    );
    let mut manifest = json!({"name": PLUGIN_NAME});
    let mut files = Files::default().with("rules/cyborgy.mdc", rule);
    // A plugin's server has a name of its own, so it would run beside an installed one.
    if !(kit.is_registered)() {
        let servers =
            json!({"mcpServers": {kit.mcp.name: plain_entry(&kit.mcp.command, &kit.mcp.args)}});
        files = files.with(".mcp.json", servers.to_string());
        manifest["mcpServers"] = "./.mcp.json".into();
    }
    let plugin =
        (kit.extend_plugin)(files.with(".cursor-plugin/plugin.json", manifest.to_string()))?;
    Ok(Invocation::new(["--plugin-dir".to_owned(), fs::utf8(&plugin)?.to_owned()], args))
}

/// Cursor sends each failure as one piece of text, and then ends the turn as usual.
fn reclassify(outcome: Outcome, last_text: &str) -> Outcome {
    if outcome != Outcome::Completed {
        return outcome;
    }
    let reason = last_text.trim().to_owned();
    match reason.trim_end_matches('.') {
        "Please sign in to continue" => Outcome::NotSignedIn { reason },
        "Upgrade your plan to continue" | "Add a payment method to continue" => {
            Outcome::UsageLimited { reason, resets_at: None }
        }
        "Check your settings to continue" => Outcome::Failed { reason },
        _ => error_in_last_text(outcome, last_text),
    }
}

fn models(probe: &Probe<'_>) -> Result<Vec<Model>> {
    let listed = probe.output(&["models"])?;
    let rows = listed
        .lines()
        .filter_map(|line| line.trim().split_once(" - "))
        .filter(|(id, _)| Model::is_id(id));
    let without_marks = |name: &str| {
        name.replace("(current)", "").replace("(default)", "").replace("(current, default)", "")
    };
    Ok(rows.map(|(id, name)| Model::new(id, Some(without_marks(name).trim()))).collect())
}

fn usage(probe: &Probe<'_>) -> Result<Vec<Window>> {
    let windows = |screen: &str| -> Vec<_> {
        let rows = screen.lines().filter(|line| !line.to_lowercase().contains("context"));
        rows.filter_map(|row| Window::from_screen(row, false)).collect()
    };
    let mut terminal = probe.terminal(&[])?;
    terminal.wait_for(shows_prompt)?;
    Ok(windows(&terminal.open_screen_if_offered("/usage", |screen| !windows(screen).is_empty())?))
}
