// Gives PI the prompt and the MCP server that launch.json, beside this file, describes.

import { spawn } from "node:child_process";
import { readFileSync } from "node:fs";

/**
 * @typedef {{ command: string, args: string[] }} Server
 * @typedef {{ name: string, server: Server, prompt: string }} Launch
 * @typedef {{ name: string, description: string, inputSchema: object }} Tool
 * @typedef {{ content: { type: "text", text: string }[], isError?: boolean }} ToolResult
 * @typedef {object} Pi The part of PI's extension API that we use.
 * @property {(event: string, handler: (event: { systemPrompt: string }) => unknown) => void} on
 * @property {(tool: object) => void} registerTool
 * @property {(name: string, server: Server) => void} [registerMcpServer] Absent in 0.73.
 */

/** @param {Pi} pi */
export default async function (pi) {
  /** @type {Launch} */
  const launch = JSON.parse(readFileSync(new URL("launch.json", import.meta.url), "utf8"));
  pi.on("before_agent_start", (event) => ({ systemPrompt: `${event.systemPrompt}\n\n${launch.prompt}` }));
  if (pi.registerMcpServer) {
    pi.registerMcpServer(launch.name, launch.server);
  } else {
    await bridge(pi, launch);
  }
}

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
      name: `mcp__${name.replaceAll("-", "_")}__${tool.name}`,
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
