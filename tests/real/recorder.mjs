// Runs an agent, and writes its protocol messages, stderr and exit code to a recording.
//
// Usage: node recorder.mjs WORLD_ROOT AGENT_PATH [ARGUMENT]...
//
// The recording is WORLD_ROOT/recording.jsonl. Each run overwrites it, so it holds the last one.

import { spawn } from "node:child_process";
import { appendFileSync, writeFileSync } from "node:fs";
import { createInterface } from "node:readline";

const [root, agentPath, ...agentArgs] = process.argv.slice(2);
const recordingPath = `${root}/recording.jsonl`;

/** The fields that are left out unless empty, because they are long or describe the machine. */
const DROPPED_FIELDS = new Set([
  "agents",
  "authMethods",
  "availableCommands",
  "availableModels",
  "capabilities",
  "configOptions",
  "hostname",
  "mcpServers",
  "memory_paths",
  "messaging_socket_path",
  "output_file",
  "plugins",
  "sections",
  "serverName",
  "sessionFile",
  "skills",
  "slash_commands",
  "sourceInfo",
  "tools",
  "toolsAdded",
  "transcriptPath",
]);

/** The text that stands for our instructions to Grok. The replay tests send the same text. */
const INSTRUCTIONS = "The instructions.";

/**
 * The texts that depend on the machine, each with its replacement.
 * @type {[string | RegExp, string][]}
 */
const REPLACEMENTS = [
  [`${root}/app`, "/project"],
  [`${root}/home`, "/home/user"],
  [root, ""],
  [/[^\s(]*\/node_modules\//g, "/node_modules/"],
  [/\/gemini\/homes\/[^/]+/g, "/gemini/homes/1"],
];

/**
 * Returns the recorded form of one field. This is a replacer for `JSON.stringify`.
 * @param {string} name
 * @param {unknown} value
 */
function cleanField(name, value) {
  const isEmptyList = Array.isArray(value) && value.length === 0;
  if (DROPPED_FIELDS.has(name) && !isEmptyList) return undefined;
  if (name === "rules") return INSTRUCTIONS;
  if (typeof value !== "string") return value;
  let text = value;
  for (const [original, replacement] of REPLACEMENTS) {
    text = text.replaceAll(original, replacement);
  }
  return text;
}

/**
 * Appends an entry to the recording.
 * @param {object} entry
 */
function record(entry) {
  appendFileSync(recordingPath, `${JSON.stringify(entry, cleanField)}\n`);
}

/**
 * Records a line under `direction` if it is a JSON object. The driver ignores other lines too.
 * @param {"sent" | "received"} direction
 * @param {string} line
 */
function recordMessage(direction, line) {
  if (line.startsWith("{")) record({ [direction]: JSON.parse(line) });
}

/**
 * Records a line of stderr, unless it is a frame of a stack trace.
 * @param {string} line
 */
function recordStderr(line) {
  if (!/^\s+at /.test(line)) record({ stderr: line });
}

/**
 * Copies lines from `input` to `output`. Each is recorded first, so that it precedes its reply.
 * @param {NodeJS.ReadableStream} input
 * @param {NodeJS.WritableStream} output
 * @param {(line: string) => void} recordLine
 */
function forward(input, output, recordLine) {
  createInterface({ input }).on("line", (line) => {
    recordLine(line);
    output.write(`${line}\n`);
  });
}

writeFileSync(recordingPath, "");
const agent = spawn(agentPath, agentArgs);
forward(process.stdin, agent.stdin, (line) => recordMessage("sent", line));
forward(agent.stdout, process.stdout, (line) => recordMessage("received", line));
forward(agent.stderr, process.stderr, recordStderr);

// The agent may exit without reading its input.
agent.stdin.on("error", () => {});
process.stdin.on("end", () => agent.stdin.end());
agent.on("close", (code) => {
  record({ exit: code });
  process.exitCode = code ?? 1;
  process.stdin.destroy();
});
