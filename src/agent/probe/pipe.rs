//! Talks to a program over its stdin and stdout.

use std::io::Write;
use std::process::{ChildStdin, Command};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{Next, Stream};
use crate::error::{Error, Result};
use crate::model::limits;
use crate::sys::guard::{self, PipedChild};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Framing {
    Lines,
    ContentLength,
}

pub struct PipeProbe {
    process: PipedChild,
    /// Until it is closed.
    stdin: Option<ChildStdin>,
    framing: Framing,
    stdout: Stream,
    unread: Vec<u8>,
    requests: u64,
}

impl PipeProbe {
    pub(super) fn spawn(command: Command, framing: Framing, deadline: Instant) -> Result<Self> {
        let (process, stdin, stdout) = PipedChild::spawn(command)
            .map_err(|error| Error::failed(format!("cannot start it: {error}")))?;
        let stdout = Stream::new(stdout, deadline);
        Ok(Self { process, stdin: Some(stdin), framing, stdout, unread: Vec::new(), requests: 0 })
    }

    /// Makes a JSON-RPC request, and answers its result.
    pub fn request(&mut self, method: &str, params: Value) -> Result<Value> {
        self.requests += 1;
        let id = self.requests;
        self.send(&json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params}));
        let mut answer =
            self.recv_matching(|message| message["id"] == id && message.get("method").is_none())?;
        match answer["error"]["message"].as_str() {
            Some(message) => Err(Error::failed(message)),
            None => Ok(answer["result"].take()),
        }
    }

    /// A program that has gone fails the next `receive`, which can also say why.
    pub fn send(&mut self, message: &Value) {
        let framed = match self.framing {
            Framing::Lines => format!("{message}\n"),
            Framing::ContentLength => {
                format!("Content-Length: {}\r\n\r\n{message}", message.to_string().len())
            }
        };
        if let Some(stdin) = &mut self.stdin {
            let _ = stdin.write_all(framed.as_bytes());
        }
    }

    /// The first JSON object that is `wanted`. All else that the program prints is passed over.
    pub fn recv_matching(&mut self, wanted: impl Fn(&Value) -> bool) -> Result<Value> {
        let mut searched = 0;
        loop {
            while let Some(frame) = take_frame(&mut self.unread, self.framing, searched) {
                searched = 0;
                if let Some(message) = serde_json::from_slice(&frame)
                    .ok()
                    .filter(|message: &Value| message.is_object() && wanted(message))
                {
                    return Ok(message);
                }
            }
            searched = self.unread.len();
            if !self.read_more()? {
                self.wait()?;
                return Err(Error::failed("it ended without an answer"));
            }
        }
    }

    /// Closes stdin, and answers all of stdout and the end of stderr if the program succeeds.
    pub fn wait_with_output(mut self) -> Result<(String, String)> {
        self.stdin = None;
        while self.read_more()? {}
        let stderr = self.wait()?;
        Ok((String::from_utf8_lossy(&self.unread).into_owned(), stderr))
    }

    fn read_more(&mut self) -> Result<bool> {
        match self.stdout.next(Duration::MAX)? {
            Next::Chunk(chunk) => self.unread.extend(chunk),
            Next::Quiet => {}
            Next::End => return Ok(false),
        }
        limits::AGENT_OUTPUT_BYTES.check(self.unread.len()).map(|()| true)
    }

    fn wait(&mut self) -> Result<String> {
        match self.process.wait() {
            (Some(0), stderr) => Ok(stderr),
            (code, stderr) => Err(Error::failed(guard::describe_exit(code, &stderr))),
        }
    }
}

/// Takes the first whole message out of `unread`, whose first `searched` bytes hold no end of one.
fn take_frame(unread: &mut Vec<u8>, framing: Framing, searched: usize) -> Option<Vec<u8>> {
    let body = match framing {
        Framing::Lines => {
            0..searched + unread[searched..].iter().position(|byte| *byte == b'\n')? + 1
        }
        Framing::ContentLength => {
            let start = unread.windows(4).position(|window| window == b"\r\n\r\n")? + 4;
            let header = String::from_utf8_lossy(&unread[..start]);
            let length = header
                .lines()
                .find_map(|line| line.rsplit_once("Content-Length:")?.1.trim().parse().ok());
            start..start.saturating_add(length.unwrap_or(0))
        }
    };
    let frame = unread.get(body.clone())?.to_vec();
    unread.drain(..body.end);
    Some(frame)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn frames_survive_any_chunking(
            bodies in prop::collection::vec("[a-zé{}]{0,12}", 0..6),
            size in 1..20usize,
            lines: bool,
        ) {
            let framing = if lines { Framing::Lines } else { Framing::ContentLength };
            let frame = |body: &String| if lines { format!("{body}\n") } else {
                format!("Content-Length: {}\r\n\r\n{body}", body.len())
            };
            let (mut unread, mut found) = (Vec::new(), Vec::new());
            for chunk in bodies.iter().map(frame).collect::<String>().as_bytes().chunks(size) {
                let mut searched = unread.len();
                unread.extend(chunk);
                while let Some(body) = take_frame(&mut unread, framing, std::mem::take(&mut searched)) {
                    found.push(String::from_utf8(body).unwrap().trim_end().to_owned());
                }
            }
            prop_assert_eq!(found, bodies);
        }
    }
}
