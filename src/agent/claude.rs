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
    let resumes = args.has(&["-c", "--continue", "-r", "--resume", "--from-pr"]);
    if resumes && !kit.role.is_empty() && !args.has(&[SNAPSHOT]) {
        ours.push(format!("{SNAPSHOT}=off"));
    }
    Ok(Invocation::new(ours, args))
}
