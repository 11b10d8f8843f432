//! One connection that carries op after op, as a worker's does, at little cost to the sender.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use serde_json::Value;

pub struct OpConnection {
    stream: BufReader<TcpStream>,
    /// The header lines that every request has.
    head: String,
}

impl OpConnection {
    pub fn open(url: &str, token: &str) -> Self {
        let host = url.trim_start_matches("http://");
        let stream = TcpStream::connect(host).unwrap();
        stream.set_nodelay(true).unwrap();
        let head = format!(
            "Host: {host}\r\nAuthorization: Bearer {token}\r\nContent-Type: application/json"
        );
        Self { stream: BufReader::new(stream), head }
    }

    /// Sends an op that has to succeed.
    pub fn call(&mut self, name: &str, op: &Value) -> Value {
        serde_json::from_str(&self.send(name, &op.to_string()).unwrap()).unwrap()
    }

    /// The op and its answer are JSON. A refusal is an error too.
    pub fn send(&mut self, name: &str, op: &str) -> io::Result<String> {
        let body =
            format!(r#"{{"caller":{{"workspace":{{"id":"any","formerly":[]}}}},"op":{op}}}"#);
        let (head, length) = (&self.head, body.len());
        let request = format!(
            "POST /api/ops/{name} HTTP/1.1\r\n{head}\r\nContent-Length: {length}\r\n\r\n{body}"
        );
        self.stream.get_mut().write_all(request.as_bytes())?;

        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if self.stream.read_line(&mut head)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        let length = numbers_after(&head, "content-length: ").pop().unwrap_or(0);
        let mut answer = String::new();
        (&mut self.stream).take(length).read_to_string(&mut answer)?;
        if head.starts_with("HTTP/1.1 200") { Ok(answer) } else { Err(io::Error::other(answer)) }
    }
}

/// The number after each `mark` in `text`. It is much cheaper than parsing JSON.
pub fn numbers_after(text: &str, mark: &str) -> Vec<u64> {
    let number = |rest: &str| rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok();
    text.split(mark).skip(1).filter_map(number).collect()
}
