// Gives PI the prompt, the MCP server and the approvals that launch.json, beside this file, describes.

import { spawn } from "node:child_process";
import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";

/**
 * @typedef {{ command: string, args: string[] }} Server
 * @typedef {object} Launch
 * @property {string} name
 * @property {Server} server
 * @property {string} prompt
 * @property {string | null} restoreAppendFrom PI's own folder, if its APPEND_SYSTEM.md was displaced.
 * @property {boolean} isDriven
 * @property {boolean} asks
 * @property {string[]} preApproved
 * @typedef {{ systemPrompt: string, toolName: string, input: Record<string, unknown> }} PiEvent
 * @typedef {object} Context
 * @property {string} cwd
 * @property {boolean} hasUI
 * @property {{ confirm: (title: string, message: string) => Promise<boolean> }} ui
 * @property {() => boolean} [isProjectTrusted] Absent in 0.73, which trusts every project.
 * @typedef {{ name: string, description: string, inputSchema: object }} Tool
 * @typedef {{ content: { type: "text", text: string }[], isError?: boolean }} ToolResult
 * @typedef {object} Pi The part of PI's extension API that we use.
 * @property {(event: string, handler: (event: PiEvent, context: Context) => unknown) => void} on
 * @property {(name: string, command: object) => void} registerCommand
 * @property {(tool: object) => void} registerTool
 * @property {(name: string, server: Server) => void} [registerMcpServer] Absent in 0.73.
 */

const APPROVAL = "cyborgy-approval";
const READING_TOOLS = ["read", "grep", "find", "ls"];

/** @param {Pi} pi */
export default async function (pi) {
  /** @type {Launch} */
  const launch = JSON.parse(readFileSync(new URL("launch.json", import.meta.url), "utf8"));
  pi.on("before_agent_start", (event, context) => ({
    systemPrompt: [event.systemPrompt, usersAppendedPrompt(launch, context), launch.prompt].filter(Boolean).join("\n\n"),
  }));
  if (launch.asks) askBeforeActing(pi, launch);
  if (!launch.isDriven) askBeforeReachingOut(pi, launch);
  if (launch.isDriven) pi.registerCommand(APPROVAL, { description: "Tells Cyborgy that this has loaded", handler() {} });
  if (pi.registerMcpServer) {
    pi.registerMcpServer(launch.name, launch.server);
  } else {
    await bridge(pi, launch);
  }
}

/**
 * The file that PI would have appended by itself.
 * @param {Launch} launch
 * @param {Context} context
 */
function usersAppendedPrompt({ restoreAppendFrom }, context) {
  if (!restoreAppendFrom) return "";
  const project = (context.isProjectTrusted?.() ?? true) ? [join(context.cwd, ".pi")] : [];
  const file = [...project, restoreAppendFrom].map((folder) => join(folder, "APPEND_SYSTEM.md")).find(existsSync);
  return file ? readFileSync(file, "utf8") : "";
}

/**
 * PI has no approvals of its own. In RPC mode, a dialog reaches the driver.
 * @param {Pi} pi
 * @param {Launch} launch
 */
function askBeforeActing(pi, launch) {
  const harmless = [...READING_TOOLS, ...launch.preApproved.map((tool) => toolName(launch.name, tool))];
  pi.on("tool_call", async ({ toolName: tool, input }, context) => {
    if (harmless.includes(tool) || (await context.ui.confirm(APPROVAL, JSON.stringify({ tool, input })))) return undefined;
    return { block: true, reason: "The user did not allow this." };
  });
}

/**
 * Asks about our tools that reach other systems. With nobody to ask, an API can only be read.
 * @param {Pi} pi
 * @param {Launch} launch
 */
function askBeforeReachingOut(pi, { name }) {
  const callApi = toolName(name, "call_api");
  pi.on("tool_call", async ({ toolName: tool, input }, context) => {
    if (tool !== callApi && tool !== toolName(name, "open_tunnel")) return undefined;
    if (context.hasUI) {
      const isAllowed = await context.ui.confirm(`Allow ${tool}?`, JSON.stringify(input, null, 2));
      return isAllowed ? undefined : { block: true, reason: "The user did not allow this." };
    }
    if (tool !== callApi) return { block: true, reason: "This needs the user's approval, and nobody can be asked." };
    input.is_unapproved = true;
    return undefined;
  });
}

/** @type {(server: string, tool: string) => string} */
const toolName = (server, tool) => `mcp__${server.replaceAll("-", "_")}__${tool}`;

/**
 * Registers the server's tools one by one, under the names that a newer PI would give them.
 * @param {Pi} pi
 * @param {Launch} launch
 */
async function bridge(pi, { name, server }) {
  /** @type {{ tools: Tool[] }} */
  const { tools } = await request(server, "tools/list", {});
  for (const tool of tools) {
    pi.registerTool({
      name: toolName(name, tool.name),
      label: `${name} ${tool.name}`,
      description: tool.description,
      parameters: tool.inputSchema,
      /** @type {(id: string, input: object) => Promise<object>} */
      execute: async (_id, input) => {
        /** @type {ToolResult} */
        const { content, isError } = await request(server, "tools/call", { name: tool.name, arguments: input });
        if (isError) throw new Error(content.map((part) => part.text).join("\n"));
        return { content, details: {} };
      },
    });
  }
}

/**
 * Starts the server for one request. That takes milliseconds, and leaves nothing to shut down.
 * @template Result
 * @param {Server} server
 * @param {string} method
 * @param {object} params
 * @returns {Promise<Result>}
 */
function request({ command, args }, method, params) {
  const clientInfo = { name: "pi", version: "0" };
  const messages = [
    { id: 1, method: "initialize", params: { protocolVersion: "2025-11-25", capabilities: {}, clientInfo } },
    { method: "notifications/initialized" },
    { id: 2, method, params },
  ];
  return new Promise((resolve, reject) => {
    const child = spawn(command, args, { stdio: ["pipe", "pipe", "ignore"] });
    child.on("error", reject);
    child.on("close", (code) => reject(new Error(`${command} exited with code ${code}`)));
    child.stdin.on("error", reject);
    child.stdin.write(messages.map((message) => `${JSON.stringify({ jsonrpc: "2.0", ...message })}\n`).join(""));

    let unread = "";
    child.stdout.setEncoding("utf8").on("data", (/** @type {string} */ chunk) => {
      // Not readline, which would also split at a U+2028 inside a note.
      const lines = (unread + chunk).split("\n");
      unread = lines.pop() ?? "";
      const answer = lines.map((line) => JSON.parse(line)).find((message) => message.id === 2);
      if (!answer) return;
      child.stdin.end();
      if (answer.error) reject(new Error(answer.error.message));
      else resolve(answer.result);
    });
  });
}
