// A PI extension that adds our prompt, the MCP servers and approval checks. It reads its settings
// from launch.json, which the wrapper writes beside this file.

import { execFile, spawn } from "node:child_process";
import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";

/**
 * @typedef {object} LaunchConfig The contents of launch.json.
 * @property {string} name The name of our MCP server.
 * @property {Record<string, McpServer>} servers The commands that start our MCP server and the
 *   third-party ones, by name.
 * @property {string} prompt The text to append to the system prompt.
 * @property {string | null} restoreAppendFrom PI's config directory, if the wrapper passed a flag
 *   that makes PI ignore the user's APPEND_SYSTEM.md.
 * @property {string[] | null} promptHook The command that finds the notes for a prompt.
 * @property {boolean} isDriven Whether our driver talks to PI, instead of a person.
 * @property {boolean} asks Whether the driver must approve tool calls.
 * @property {string[]} preApproved The tools of our MCP server that never need approval.
 */

/**
 * @typedef {{ command: string, args: string[] }} McpServer
 * @typedef {{ name: string, description: string, inputSchema: object }} McpTool
 * @typedef {{ content: { type: "text", text: string }[], isError?: boolean }} McpToolResult
 * @typedef {{ tools: McpTool[], nextCursor?: string }} McpToolPage
 * @typedef {{ prompt: string, systemPrompt: string, toolName: string, input: Record<string, unknown> }} PiEvent
 */

/**
 * @typedef {object} PiContext The part of an event handler's context that we use.
 * @property {string} cwd
 * @property {{ getSessionId: () => string }} sessionManager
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

/** The time after which a server that has not listed its tools is left out. */
const START_TIMEOUT_MS = 60_000;
const PROMPT_HOOK_TIMEOUT_MS = 10_000;
const METHOD_NOT_FOUND = -32601;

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

  pi.on("before_agent_start", async (event, context) => {
    const sessionId = context.sessionManager.getSessionId();
    const content = launch.promptHook && (await findNotes(launch.promptHook, sessionId, event.prompt));
    return content ? { message: { customType: "cyborgy-notes", content, display: false } } : undefined;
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

  const registrations = Object.entries(launch.servers).map(async ([name, server]) => {
    if (pi.registerMcpServer) return pi.registerMcpServer(name, server);
    // One server that fails must not take the others, or the approval checks, with it.
    await registerMcpTools(pi, name, server).catch((error) => {
      console.error(`The MCP server ${name} did not start: ${error.message}`);
    });
  });
  await Promise.all(registrations);
}

/**
 * Returns the notes to add to a prompt. Returns an empty string if there are none, and on any failure.
 * @param {string[]} commandLine The hook's program and its arguments.
 * @param {string} sessionId
 * @param {string} prompt
 * @returns {Promise<string>}
 */
function findNotes([program = "", ...args], sessionId, prompt) {
  return new Promise((resolve) => {
    const hook = execFile(program, args, { timeout: PROMPT_HOOK_TIMEOUT_MS }, (error, output) => {
      resolve(error || !output.startsWith("{") ? "" : JSON.parse(output).additionalContext);
    });
    hook.stdin?.on("error", () => {}).end(JSON.stringify({ sessionId, prompt }));
  });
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
  return `mcp__${serverName}__${tool}`.replaceAll(/\W/g, "_");
}

/**
 * Registers an MCP server's tools one by one, for a version of PI that does not support MCP. The
 * tools get the names that a newer PI would give them.
 * @param {PiApi} pi
 * @param {string} serverName
 * @param {McpServer} server
 */
async function registerMcpTools(pi, serverName, server) {
  const client = new McpClient(server);
  pi.on("session_shutdown", () => client.close());
  const timer = setTimeout(() => client.close(), START_TIMEOUT_MS);
  const tools = await client.start().finally(() => clearTimeout(timer));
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
        const { content, isError } = await client.request("tools/call", params);
        if (isError) throw new Error(content.map((part) => part.text).join("\n"));
        return { content, details: {} };
      },
    });
  }
}

/** A connection to an MCP server over its stdin and stdout. */
class McpClient {
  /** @type {Map<number, { resolve: (result: any) => void, reject: (error: Error) => void }>} */
  #pending = new Map();
  #lastId = 0;
  #partialLine = "";
  /** @type {Error | undefined} */
  #failure;
  #child;

  /** @param {McpServer} server */
  constructor({ command, args }) {
    this.#child = spawn(command, args, { stdio: ["pipe", "pipe", "ignore"] });
    this.#child.on("error", (error) => this.#fail(error));
    this.#child.on("close", (code) => this.#fail(new Error(`it exited with code ${code}`)));
    this.#child.stdin.on("error", (error) => this.#fail(error));
    this.#child.stdout.setEncoding("utf8").on("data", (chunk) => this.#receive(String(chunk)));
    this.#child.unref();
  }

  /** Opens the connection, and returns the server's tools. */
  async start() {
    const clientInfo = { name: "pi", version: "0" };
    await this.request("initialize", { protocolVersion: "2025-11-25", capabilities: {}, clientInfo });
    this.#send({ method: "notifications/initialized" });
    const tools = [];
    /** @type {string | undefined} */
    let cursor;
    do {
      /** @type {McpToolPage} */
      const page = await this.request("tools/list", { cursor });
      tools.push(...page.tools);
      cursor = page.nextCursor;
    } while (cursor);
    return tools;
  }

  /**
   * Sends a request, and returns its result.
   * @template Result
   * @param {string} method
   * @param {object} params
   * @returns {Promise<Result>}
   */
  request(method, params) {
    return new Promise((resolve, reject) => {
      if (this.#failure) return reject(this.#failure);
      this.#lastId += 1;
      this.#pending.set(this.#lastId, { resolve, reject });
      this.#keepAliveWhilePending();
      this.#send({ id: this.#lastId, method, params });
    });
  }

  close() {
    this.#fail(new Error("its connection is closed"));
    this.#child.stdin.end();
    this.#child.kill();
  }

  /** @param {object} message */
  #send(message) {
    this.#child.stdin.write(`${JSON.stringify({ jsonrpc: "2.0", ...message })}\n`);
  }

  /** @param {string} chunk */
  #receive(chunk) {
    // Node's readline module would also split a line at a U+2028 inside a note.
    const lines = (this.#partialLine + chunk).split("\n");
    this.#partialLine = lines.pop() ?? "";
    for (const line of lines) {
      const { id, method, result, error } = parseMessage(line);
      if (method && id !== undefined) {
        const unknown = { error: { code: METHOD_NOT_FOUND, message: "Method not found" } };
        this.#send({ id, ...(method === "ping" ? { result: {} } : unknown) });
      } else if (error) {
        this.#pending.get(id)?.reject(new Error(error.message));
        this.#pending.delete(id);
      } else {
        this.#pending.get(id)?.resolve(result);
        this.#pending.delete(id);
      }
    }
    this.#keepAliveWhilePending();
  }

  /** @param {Error} error */
  #fail(error) {
    this.#failure ??= error;
    for (const { reject } of this.#pending.values()) reject(error);
    this.#pending.clear();
    this.#keepAliveWhilePending();
  }

  /** An idle connection must not keep PI from exiting. */
  #keepAliveWhilePending() {
    const pipe = /** @type {import("node:net").Socket} */ (this.#child.stdout);
    if (this.#pending.size > 0) {
      pipe.ref();
    } else {
      pipe.unref();
    }
  }
}

/**
 * Parses a line of a server's output. Some servers also print their logs there.
 * @param {string} line
 */
function parseMessage(line) {
  try {
    return JSON.parse(line) ?? {};
  } catch {
    return {};
  }
}
