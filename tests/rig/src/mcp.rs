//! Provides an MCP client that reads and writes raw JSON lines, so that it shares no code with the
//! server under test.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};

use serde_json::{Value, json};
use wait_timeout::ChildExt;

use crate::run::{HANG_TIMEOUT, kill_and_reap};

/// A connection to an MCP server over its stdin and stdout. Dropping it kills the server.
pub struct McpClient {
    /// The server's process.
    pub process: Child,
    stdout: BufReader<ChildStdout>,
    last_request_id: u64,
}

impl McpClient {
    /// Spawns the server, without sending it anything.
    pub fn spawn(mut command: Command) -> Self {
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let stdout = BufReader::new(process.stdout.take().unwrap());
        Self { process, stdout, last_request_id: 0 }
    }

    /// Performs the MCP handshake, and returns the result of the `initialize` request.
    pub fn initialize(&mut self, protocol_version: &str) -> Value {
        let params = json!({
            "protocolVersion": protocol_version,
            "capabilities": {},
            "clientInfo": {"name": "rig", "version": "1"},
        });
        let result = self.request("initialize", params);

        let notification = json!({"jsonrpc": "2.0", "method": "notifications/initialized"});
        self.write_line(&notification.to_string());
        result
    }

    /// Calls a tool that must succeed, and returns its structured result.
    #[track_caller]
    pub fn call(&mut self, tool: &str, arguments: Value) -> Value {
        self.try_call(tool, arguments).unwrap()
    }

    /// Calls a tool, and returns its structured result or the text of its error. Asserts that the
    /// text and the structured result hold the same JSON.
    #[track_caller]
    pub fn try_call(&mut self, tool: &str, arguments: Value) -> Result<Value, String> {
        let mut result = self.request("tools/call", json!({"name": tool, "arguments": arguments}));
        let text = result["content"][0]["text"].as_str().unwrap().to_owned();
        assert_eq!(text, result["structuredContent"].to_string());
        if result["isError"] == true {
            return Err(text);
        }
        Ok(result["structuredContent"].take())
    }

    /// Sends a request, and returns its result. The server's next message must be a successful
    /// response to it.
    #[track_caller]
    pub fn request(&mut self, method: &str, params: Value) -> Value {
        let id = self.send(method, params);
        let mut response = self.receive().expect("the server is still there");
        assert!(response["id"] == id && response["error"].is_null(), "{response}");
        response["result"].take()
    }

    /// Sends a request without waiting for the response, and returns the request's id.
    pub fn send(&mut self, method: &str, params: Value) -> u64 {
        self.last_request_id += 1;
        let id = self.last_request_id;
        let request = json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params});
        self.write_line(&request.to_string());
        id
    }

    /// Writes `line` and a newline to the server's stdin.
    pub fn write_line(&mut self, line: &str) {
        let stdin = self.process.stdin.as_mut().unwrap();
        stdin.write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    /// Returns the next message, or `None` if the server's stdout ends before a complete line.
    pub fn receive(&mut self) -> Option<Value> {
        let mut line = String::new();
        self.stdout.read_line(&mut line).unwrap();
        if !line.ends_with('\n') {
            return None;
        }
        Some(serde_json::from_str(&line).unwrap())
    }

    /// Closes the server's stdin, and waits for the server to exit.
    pub fn close(&mut self) -> ExitStatus {
        drop(self.process.stdin.take());
        let status = self.process.wait_timeout(HANG_TIMEOUT).unwrap();
        status.expect("the server exits when its stdin closes")
    }
}

impl Drop for McpClient {
    fn drop(&mut self) {
        kill_and_reap(&mut self.process);
    }
}
