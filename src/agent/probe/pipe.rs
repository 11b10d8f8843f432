//! Exchanges JSON messages with a program over its stdin and stdout.

use std::io::Write;
use std::ops::Range;
use std::process::{ChildStdin, Command};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{OutputReader, ReadOutcome};
use crate::error::{Error, Result};
use crate::model::limits;
use crate::sys::guard::{self, PipedChild};

/// The blank line between a message's headers and its body.
const HEADER_TERMINATOR: &[u8] = b"\r\n\r\n";

/// The way that messages are separated from each other on a pipe.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Framing {
    /// Each message is one line.
    Lines,
    /// Each message follows a `Content-Length` header, as in the Language Server Protocol.
    ContentLength,
}

/// A running program whose stdin and stdout are pipes. Dropping it ends the program.
pub struct PipeProbe {
    process: PipedChild,
    /// The program's stdin, or `None` once it has been closed.
    stdin: Option<ChildStdin>,
    framing: Framing,
    stdout: OutputReader,
    /// The bytes of stdout that have been received but not yet consumed.
    buffer: Vec<u8>,
    last_request_id: u64,
}

impl PipeProbe {
    /// Spawns `command`. Waiting for its output fails after `deadline`.
    pub(super) fn spawn(command: Command, framing: Framing, deadline: Instant) -> Result<Self> {
        let (process, stdin, stdout) = PipedChild::spawn(command).map_err(|error| {
            Error::failed(format!("cannot start the program: {error}")).with_source(error)
        })?;
        Ok(Self {
            process,
            stdin: Some(stdin),
            framing,
            stdout: OutputReader::spawn(stdout, deadline),
            buffer: Vec::new(),
            last_request_id: 0,
        })
    }

    /// Sends a JSON-RPC request, waits for the response and returns its result.
    pub fn request(&mut self, method: &str, params: Value) -> Result<Value> {
        self.last_request_id += 1;
        let id = self.last_request_id;
        self.send(&json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params}));

        // A message with a method is a request from the program, which may use the same id.
        let is_response = |message: &Value| message["id"] == id && message.get("method").is_none();
        let mut response = self.recv_matching(is_response)?;
        if let Some(message) = response["error"]["message"].as_str() {
            return Err(Error::failed(message));
        }
        Ok(response["result"].take())
    }

    /// Sends a message. A write error is ignored: if the program has exited, the next call to
    /// [`Self::recv_matching`] fails, and can also report why it exited.
    pub fn send(&mut self, message: &Value) {
        let frame = match self.framing {
            Framing::Lines => format!("{message}\n"),
            Framing::ContentLength => {
                format!("Content-Length: {}\r\n\r\n{message}", message.to_string().len())
            }
        };
        if let Some(stdin) = &mut self.stdin {
            let _ = stdin.write_all(frame.as_bytes());
        }
    }

    /// Returns the next JSON object that satisfies `predicate`, skipping all other output.
    pub fn recv_matching(&mut self, predicate: impl Fn(&Value) -> bool) -> Result<Value> {
        let mut searched_bytes = 0;
        loop {
            while let Some(frame) = take_frame(&mut self.buffer, self.framing, searched_bytes) {
                searched_bytes = 0;
                if let Ok(message) = serde_json::from_slice::<Value>(&frame)
                    && message.is_object()
                    && predicate(&message)
                {
                    return Ok(message);
                }
            }
            searched_bytes = self.buffer.len();
            if !self.read_more()? {
                self.wait_for_success()?;
                return Err(Error::failed("it exited without responding"));
            }
        }
    }

    /// Closes stdin and waits for the program to exit. Returns all of its stdout and the tail of
    /// its stderr, or an error if it failed.
    pub fn wait_with_output(mut self) -> Result<(String, String)> {
        self.stdin = None;
        while self.read_more()? {}
        let stderr = self.wait_for_success()?;
        let stdout = String::from_utf8_lossy(&self.buffer).into_owned();
        Ok((stdout, stderr))
    }

    /// Waits for more of stdout and appends it to the buffer. Returns `false` if stdout has ended.
    fn read_more(&mut self) -> Result<bool> {
        match self.stdout.read_chunk(Duration::MAX)? {
            ReadOutcome::Chunk(chunk) => self.buffer.extend(chunk),
            // The deadline has passed, which the next read reports as an error.
            ReadOutcome::TimedOut => {}
            ReadOutcome::Eof => return Ok(false),
        }
        limits::AGENT_OUTPUT_BYTES.check(self.buffer.len())?;
        Ok(true)
    }

    /// Waits for the program to exit and returns the tail of its stderr. Fails unless the exit code
    /// is zero.
    fn wait_for_success(&mut self) -> Result<String> {
        let (exit_code, stderr) = self.process.wait();
        if exit_code != Some(0) {
            return Err(Error::failed(guard::describe_exit(exit_code, &stderr)));
        }
        Ok(stderr)
    }
}

/// Removes the first message from `buffer` and returns it, or returns `None` if it is incomplete.
///
/// The first `searched_bytes` of the buffer are known not to contain the end of a message, which
/// saves scanning a long line again each time more of it arrives.
fn take_frame(buffer: &mut Vec<u8>, framing: Framing, searched_bytes: usize) -> Option<Vec<u8>> {
    let body = match framing {
        Framing::Lines => first_line_range(buffer, searched_bytes)?,
        Framing::ContentLength => first_body_range(buffer)?,
    };
    let frame = buffer.get(body.clone())?.to_vec();
    buffer.drain(..body.end);
    Some(frame)
}

/// Returns the range of the first complete line, including its newline.
fn first_line_range(buffer: &[u8], searched_bytes: usize) -> Option<Range<usize>> {
    let offset = buffer[searched_bytes..].iter().position(|byte| *byte == b'\n')?;
    let newline_index = searched_bytes + offset;
    Some(0..newline_index + 1)
}

/// Returns the range of the body that the first complete set of headers announces. The range may
/// reach past the end of `buffer`, and is empty if there is no valid `Content-Length` header.
fn first_body_range(buffer: &[u8]) -> Option<Range<usize>> {
    let headers_end =
        buffer.windows(HEADER_TERMINATOR.len()).position(|window| window == HEADER_TERMINATOR)?;
    let body_start = headers_end + HEADER_TERMINATOR.len();
    let headers = String::from_utf8_lossy(&buffer[..body_start]);
    let body_length = headers.lines().find_map(parse_content_length).unwrap_or(0);
    Some(body_start..body_start.saturating_add(body_length))
}

fn parse_content_length(header: &str) -> Option<usize> {
    let (_, value) = header.rsplit_once("Content-Length:")?;
    value.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn encode_frame(body: &str, framing: Framing) -> String {
        match framing {
            Framing::Lines => format!("{body}\n"),
            Framing::ContentLength => format!("Content-Length: {}\r\n\r\n{body}", body.len()),
        }
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn frames_are_decoded_however_the_stream_is_chunked(
            bodies in prop::collection::vec("[a-zé{}]{0,12}", 0..6),
            chunk_size in 1..20usize,
            use_lines: bool,
        ) {
            let framing = if use_lines { Framing::Lines } else { Framing::ContentLength };
            let stream: String = bodies.iter().map(|body| encode_frame(body, framing)).collect();

            let mut buffer = Vec::new();
            let mut decoded = Vec::new();
            for chunk in stream.as_bytes().chunks(chunk_size) {
                let mut searched_bytes = buffer.len();
                buffer.extend(chunk);
                while let Some(body) = take_frame(&mut buffer, framing, searched_bytes) {
                    searched_bytes = 0;
                    decoded.push(String::from_utf8(body).unwrap().trim_end().to_owned());
                }
            }
            prop_assert_eq!(decoded, bodies);
        }
    }
}
