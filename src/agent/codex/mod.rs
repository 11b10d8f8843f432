//! Codex takes everything through `-c` overrides of its configuration.

mod config;

use toml_edit::{Array, Value};

use super::{Agent, Args, Invocation, Kit, SKILLS_DIR};
use crate::error::Result;
use crate::model::skill::Files;
use crate::model::{brief, tool};
use crate::sys::fs;

pub static AGENT: Agent = Agent {
    name: "codex",
    title: "Codex",
    install: "npm install -g @openai/codex",
    plain_commands: &[
        "-V",
        "archive",
        "completion",
        "delete",
        "doctor",
        "exec-server",
        "features",
        "help",
        "login",
        "logout",
        "mcp",
        "migrate-nfs-db",
        "migrate-rollouts",
        "plugin",
        "queue",
        "remote-control",
        "sandbox",
        "unarchive",
        "update",
    ],
    folder_options: &["-C", "--cd"],
    equip,
};

/// Linux refuses to start a program with an argument of this many bytes.
const ARGUMENT_LIMIT: usize = 128 * 1024;

/// Text has two ways to the model. `developer_instructions` carries more weight, so the role and
/// the skills go there. But it travels in argv, which is short and which other users can read, and
/// a resumed thread keeps its first value. So our MCP server's instructions, read from a file,
/// carry the notes, and the rest too whenever argv cannot.
fn equip(kit: &Kit<'_>, mut args: Args) -> Result<Invocation> {
    let directions = brief::join(
        [&kit.catalog.listing(&kit.plugin.join(SKILLS_DIR)), &kit.role].map(String::as_str),
    );
    let mut overrides = Vec::new();
    let mut from_server = kit.memory.clone();
    if !directions.is_empty() {
        let users = config::developer_instructions(kit.env, kit.folder, &args)?;
        let merged = format!(
            "{}={}",
            config::INSTRUCTIONS,
            Value::from(brief::join([&*users, &directions]))
        );
        if merged.len() < ARGUMENT_LIMIT && !args.has(&["resume", "fork"]) {
            args.take(&config::OVERRIDE, config::sets_instructions);
            overrides.push(merged);
        } else {
            from_server = brief::join([&*kit.memory, &directions]);
        }
    }

    let overlay = (kit.publish)(Files::default().with("instructions.md", from_server))?;
    let mut server_args = Array::from_iter(&kit.mcp.args);
    server_args.push(format!("--instructions-file={}/instructions.md", fs::utf8(&overlay)?));
    let mut set = |key: &str, value: Value| {
        overrides.push(format!("mcp_servers.{}.{key}={value}", kit.mcp.name))
    };
    set("command", (&kit.mcp.command).into());
    set("args", server_args.into());
    set("env_vars", Value::from_iter(&kit.mcp.forwarded));
    // Otherwise the first request may go out before our tools are known.
    set("required", true.into());
    // Otherwise models that call tools from code are not told about ours.
    set("omit_tools_from", Value::from_iter(["deferred"]));
    for tool in tool::PRE_APPROVED {
        set(&format!("tools.{tool}.approval_mode"), "approve".into());
    }
    Ok(Invocation::new(overrides.into_iter().flat_map(|value| ["-c".to_owned(), value]), args))
}
