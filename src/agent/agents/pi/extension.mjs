// A PI extension that adds our prompt, our MCP server and approval checks. It reads its settings
// from launch.json, which the wrapper writes beside this file.

import { spawn } from "node:child_process";
import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";

/**
 * @typedef {object} LaunchConfig The contents of launch.json.
 * @property {string} name The name of our MCP server.
 * @property {McpServer} server The command that starts our MCP server.
 * @property {string} prompt The text to append to the system prompt.
 * @property {string | null} restoreAppendFrom PI's config directory, if the wrapper passed a flag
 *   that makes PI ignore the user's APPEND_SYSTEM.md.
 * @property {boolean} isDriven Whether our driver talks to PI, instead of a person.
 * @property {boolean} asks Whether the driver must approve tool calls.
 * @property {string[]} preApproved The tools of our MCP server that never need approval.
 */

/**
 * @typedef {{ command: string, args: string[] }} McpServer
 * @typedef {{ name: string, description: string, inputSchema: object }} McpTool
 * @typedef {{ content: { type: "text", text: string }[], isError?: boolean }} McpToolResult
 * @typedef {{ systemPrompt: string, toolName: string, input: Record<string, unknown> }} PiEvent
 */

/**
 * @typedef {object} PiContext The part of an event handler's context that we use.
 * @property {string} cwd
 * @property {boolean} hasUI
 * @property {{ confirm: (title: string, message: string) => Promise<boolean> }} ui
 * @property {() => boolean} [isProjectTrusted] PI 0.73 lacks this, and trusts every project.
 */

/**
 * @typedef {object} PiApi The part of PI's extension API that we use.
 * @property {(event: string, handler: (event: PiEvent, context: PiContext) => unknown) => void} on
 * @property {(name: string, command: object) => void} registerCommand
 * @property {(tool: object) => void} registerTool
 * @property {(name: string, server: McpServer) => void} [registerMcpServer] PI 0.73 lacks this.
 */

/**
 * The name that the driver recognises this extension by. It is the title of each approval dialog,
 * and the name of a command whose presence shows that the extension has loaded.
 */
const APPROVAL_MARKER = "cyborgy-approval";
/** PI's built-in tools that change nothing, and so need no approval. */
const READ_ONLY_TOOLS = ["read", "grep", "find", "ls"];
const DENIED_MESSAGE = "The user did not allow this.";

const INITIALIZE_REQUEST_ID = 1;
const MAIN_REQUEST_ID = 2;

/**
 * Sets up the extension. PI calls this when it loads the file.
 * @param {PiApi} pi
 */
export default async function (pi) {
  /** @type {LaunchConfig} */
  const launch = JSON.parse(readFileSync(new URL("launch.json", import.meta.url), "utf8"));

  pi.on("before_agent_start", (event, context) => {
    const sections = [event.systemPrompt, readUserAppendedPrompt(launch, context), launch.prompt];
    return { systemPrompt: sections.filter(Boolean).join("\n\n") };
  });

  if (launch.asks) {
    requireToolApproval(pi, launch);
  }
  if (launch.isDriven) {
    pi.registerCommand(APPROVAL_MARKER, {
      description: "Tells Cyborgy that this has loaded",
      handler() {},
    });
  } else {
    requireApprovalForNetworkTools(pi, launch);
  }

  if (pi.registerMcpServer) {
    pi.registerMcpServer(launch.name, launch.server);
  } else {
    await registerMcpTools(pi, launch);
  }
}

/**
 * Returns the text of the APPEND_SYSTEM.md that PI would have appended without the wrapper's flag.
 * A trusted project's file takes precedence over the user's.
 * @param {LaunchConfig} launch
 * @param {PiContext} context
 */
function readUserAppendedPrompt({ restoreAppendFrom }, context) {
  if (!restoreAppendFrom) return "";
  const isProjectTrusted = context.isProjectTrusted?.() ?? true;
  const projectDirs = isProjectTrusted ? [join(context.cwd, ".pi")] : [];
  const searchDirs = [...projectDirs, restoreAppendFrom];
  const file = searchDirs.map((dir) => join(dir, "APPEND_SYSTEM.md")).find(existsSync);
  return file ? readFileSync(file, "utf8") : "";
}

/**
 * Asks the driver before each tool call that is neither read-only nor pre-approved.
 *
 * PI has no approvals of its own, so this opens a confirmation dialog. In RPC mode, PI sends that
 * dialog to the driver.
 * @param {PiApi} pi
 * @param {LaunchConfig} launch
 */
function requireToolApproval(pi, launch) {
  const preApprovedTools = launch.preApproved.map((tool) => mcpToolName(launch.name, tool));
  const allowedTools = [...READ_ONLY_TOOLS, ...preApprovedTools];
  pi.on("tool_call", async ({ toolName: tool, input }, context) => {
    if (allowedTools.includes(tool)) return undefined;
    const isAllowed = await context.ui.confirm(APPROVAL_MARKER, JSON.stringify({ tool, input }));
    return isAllowed ? undefined : { block: true, reason: DENIED_MESSAGE };
  });
}

/**
 * Asks the user before each call of our tools that reach other systems. If there is nobody to ask,
 * tunnels are blocked and APIs can only be read.
 * @param {PiApi} pi
 * @param {LaunchConfig} launch
 */
function requireApprovalForNetworkTools(pi, { name: serverName }) {
  const callApiTool = mcpToolName(serverName, "call_api");
  const openTunnelTool = mcpToolName(serverName, "open_tunnel");
  pi.on("tool_call", async ({ toolName: tool, input }, context) => {
    if (tool !== callApiTool && tool !== openTunnelTool) return undefined;
    if (context.hasUI) {
      const isAllowed = await context.ui.confirm(`Allow ${tool}?`, JSON.stringify(input, null, 2));
      return isAllowed ? undefined : { block: true, reason: DENIED_MESSAGE };
    }
    if (tool === openTunnelTool) {
      return { block: true, reason: "This needs the user's approval, and nobody can be asked." };
    }
    // With this flag, our server refuses any API operation that could change something.
    input.is_unapproved = true;
    return undefined;
  });
}

/**
 * Returns the name that PI gives to a tool of an MCP server.
 * @param {string} serverName
 * @param {string} tool
 */
function mcpToolName(serverName, tool) {
  return `mcp__${serverName.replaceAll("-", "_")}__${tool}`;
}

/**
 * Registers the MCP server's tools one by one, for a version of PI that does not support MCP. The
 * tools get the names that a newer PI would give them.
 * @param {PiApi} pi
 * @param {LaunchConfig} launch
 */
async function registerMcpTools(pi, { name: serverName, server }) {
  /** @type {{ tools: McpTool[] }} */
  const { tools } = await sendMcpRequest(server, "tools/list", {});
  for (const tool of tools) {
    pi.registerTool({
      name: mcpToolName(serverName, tool.name),
      label: `${serverName} ${tool.name}`,
      description: tool.description,
      parameters: tool.inputSchema,
      /** @type {(callId: string, input: object) => Promise<object>} */
      execute: async (_callId, input) => {
        const params = { name: tool.name, arguments: input };
        /** @type {McpToolResult} */
        const { content, isError } = await sendMcpRequest(server, "tools/call", params);
        if (isError) throw new Error(content.map((part) => part.text).join("\n"));
        return { content, details: {} };
      },
    });
  }
}

/**
 * Starts the MCP server, sends it one request, and returns the result. Starting the server takes
 * only milliseconds, and doing so for each request leaves no process to shut down later.
 * @template Result
 * @param {McpServer} server
 * @param {string} method
 * @param {object} params
 * @returns {Promise<Result>}
 */
function sendMcpRequest({ command, args }, method, params) {
  const initializeParams = {
    protocolVersion: "2025-11-25",
    capabilities: {},
    clientInfo: { name: "pi", version: "0" },
  };
  const messages = [
    { id: INITIALIZE_REQUEST_ID, method: "initialize", params: initializeParams },
    { method: "notifications/initialized" },
    { id: MAIN_REQUEST_ID, method, params },
  ];
  return new Promise((resolve, reject) => {
    const child = spawn(command, args, { stdio: ["pipe", "pipe", "ignore"] });
    child.on("error", reject);
    child.on("close", (code) => reject(new Error(`${command} exited with code ${code}`)));
    child.stdin.on("error", reject);
    const requestLines = messages.map(
      (message) => `${JSON.stringify({ jsonrpc: "2.0", ...message })}\n`,
    );
    child.stdin.write(requestLines.join(""));

    let partialLine = "";
    child.stdout.setEncoding("utf8").on("data", (/** @type {string} */ chunk) => {
      // Node's readline module would also split a line at a U+2028 inside a note.
      const lines = (partialLine + chunk).split("\n");
      partialLine = lines.pop() ?? "";
      const received = lines.map((line) => JSON.parse(line));
      const response = received.find((message) => message.id === MAIN_REQUEST_ID);
      if (!response) return;
      child.stdin.end();
      if (response.error) {
        reject(new Error(response.error.message));
      } else {
        resolve(response.result);
      }
    });
  });
}
