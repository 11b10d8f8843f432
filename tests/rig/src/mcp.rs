//! An MCP client that speaks raw JSON lines, so that it shares no code with the server.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};

use serde_json::{Value, json};
use wait_timeout::ChildExt;

use crate::run::HANG_TIMEOUT;

pub struct McpClient {
    pub process: Child,
    answers: BufReader<ChildStdout>,
    next_id: u64,
}

impl McpClient {
    pub fn spawn(mut command: Command) -> Self {
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { answers: BufReader::new(process.stdout.take().unwrap()), process, next_id: 0 }
    }

    pub fn initialize(&mut self, version: &str) -> Value {
        let client = json!({"name": "rig", "version": "1"});
        let result = self.request(
            "initialize",
            json!({"protocolVersion": version, "capabilities": {}, "clientInfo": client}),
        );
        self.write_line(
            &json!({"jsonrpc": "2.0", "method": "notifications/initialized"}).to_string(),
        );
        result
    }

    /// The structured result of a tool call that has to succeed.
    #[track_caller]
    pub fn call(&mut self, tool: &str, arguments: Value) -> Value {
        self.try_call(tool, arguments).unwrap()
    }

    /// The structured result of a tool call, or the text of its failure.
    #[track_caller]
    pub fn try_call(&mut self, tool: &str, arguments: Value) -> Result<Value, String> {
        let mut result = self.request("tools/call", json!({"name": tool, "arguments": arguments}));
        let text = result["content"][0]["text"].as_str().unwrap().to_owned();
        assert_eq!(text, result["structuredContent"].to_string());
        if result["isError"] == true { Err(text) } else { Ok(result["structuredContent"].take()) }
    }

    #[track_caller]
    pub fn request(&mut self, method: &str, params: Value) -> Value {
        let id = self.send(method, params);
        let mut answer = self.receive().expect("the server is still there");
        assert!(answer["id"] == id && answer["error"].is_null(), "{answer}");
        answer["result"].take()
    }

    /// Sends a request without waiting, and answers its id.
    pub fn send(&mut self, method: &str, params: Value) -> u64 {
        self.next_id += 1;
        self.write_line(
            &json!({"jsonrpc": "2.0", "id": self.next_id, "method": method, "params": params})
                .to_string(),
        );
        self.next_id
    }

    pub fn write_line(&mut self, line: &str) {
        self.process.stdin.as_mut().unwrap().write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    /// The next whole message, unless the server has gone.
    pub fn receive(&mut self) -> Option<Value> {
        let mut line = String::new();
        self.answers.read_line(&mut line).unwrap();
        line.ends_with('\n').then(|| serde_json::from_str(&line).unwrap())
    }

    /// Closes the server's stdin and waits for it to exit.
    pub fn close(&mut self) -> ExitStatus {
        drop(self.process.stdin.take());
        self.process
            .wait_timeout(HANG_TIMEOUT)
            .unwrap()
            .expect("the server exits when its stdin closes")
    }
}

impl Drop for McpClient {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
