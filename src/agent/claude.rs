//! Claude Code takes everything through flags.

use serde_json::json;

use super::{Agent, Args, Invocation, Kit};
use crate::error::Result;
use crate::model::skill::Files;
use crate::model::{brief, limits, tool};
use crate::sys::fs;

pub static AGENT: Agent = Agent {
    name: "claude",
    title: "Claude Code",
    install: "npm install -g @anthropic-ai/claude-code",
    plain_commands: &[
        "-v",
        "accept-program",
        "attach",
        "auth",
        "auto-mode",
        "doctor",
        "gateway",
        "import",
        "install",
        "kill",
        "logs",
        "mcp",
        "plugin",
        "plugins",
        "purge",
        "rc",
        "remote-control",
        "respawn",
        "rm",
        "setup-token",
        "stop",
        "update",
        "upgrade",
    ],
    folder_options: &[],
    equip,
};

const PROMPT_FILE: &str = "--append-system-prompt-file";
/// Claude drops skills' descriptions past a budget that its own skills fill on smaller models.
/// The value is the budget of its largest ones, plus our catalog.
const SKILL_BUDGET: (&str, usize) =
    ("SLASH_COMMAND_TOOL_CHAR_BUDGET", 40_000 + brief::CATALOG_BUDGET);
const SNAPSHOT: &str = "--system-prompt-snapshot";

fn equip(kit: &Kit<'_>, mut args: Args) -> Result<Invocation> {
    // Claude reads only the last of these files, so ours has to hold the user's.
    let users_prompt = match args.take(&[PROMPT_FILE], |_| true).pop() {
        Some(path) => fs::read_text(&kit.folder.join(path), limits::PROMPT)?,
        None => String::new(),
    };
    let prompt = brief::join([&*kit.memory, &kit.catalog.remainder(), &kit.role, &users_prompt]);
    // Without `alwaysLoad`, the model would have to search for our tools before it could call them.
    let server = json!({"command": kit.mcp.command, "args": kit.mcp.args, "alwaysLoad": true});
    let servers = json!({"mcpServers": {kit.mcp.name: server}});
    let overlay = (kit.publish)(
        Files::default().with("prompt.md", prompt).with("mcp.json", servers.to_string()),
    )?;
    let overlay = fs::utf8(&overlay)?;

    let mut allowed: Vec<_> =
        tool::PRE_APPROVED.map(|tool| format!("mcp__{}__{tool}", kit.mcp.name)).into();
    // The files that a skill refers to are outside the work tree.
    allowed.push(format!("Read(/{}/**)", fs::utf8(kit.overlays)?));

    // With `=`, an option that takes several values cannot swallow the user's prompt.
    let mut ours = vec![
        format!("--mcp-config={overlay}/mcp.json"),
        format!("--plugin-dir={}", fs::utf8(&kit.plugin)?),
        format!("{PROMPT_FILE}={overlay}/prompt.md"),
        format!("--allowedTools={}", allowed.join(",")),
    ];
    // A resumed conversation would otherwise keep its first system prompt, and miss the role.
    let resumes =
        args.has(&["--continue", "--resume", "--from-pr"]) || args.has_letter(&['c', 'r']);
    if resumes && !kit.role.is_empty() && !args.has(&[SNAPSHOT]) {
        ours.push(format!("{SNAPSHOT}=off"));
    }
    let mut invocation = Invocation::new(ours, args);
    let (variable, budget) = SKILL_BUDGET;
    if !kit.catalog.listed.is_empty() && kit.env.var(variable).is_none() {
        invocation.vars.push((variable, budget.to_string().into()));
    }
    Ok(invocation)
}
