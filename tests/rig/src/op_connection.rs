//! Sends many ops over one keep-alive HTTP connection.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use serde_json::Value;

/// An authenticated keep-alive connection to a server's `/api/ops` endpoints.
pub struct OpConnection {
    stream: BufReader<TcpStream>,
    /// The header lines that are sent with every request.
    common_headers: String,
}

impl OpConnection {
    /// Connects to the server at `url`. Every request carries `token` as its bearer token.
    pub fn open(url: &str, token: &str) -> Self {
        let host = url.trim_start_matches("http://");
        let stream = TcpStream::connect(host).unwrap();
        stream.set_nodelay(true).unwrap();
        let common_headers = format!(
            "Host: {host}\r\nAuthorization: Bearer {token}\r\nContent-Type: application/json"
        );
        Self { stream: BufReader::new(stream), common_headers }
    }

    /// Sends an op that must succeed, and returns its parsed result.
    pub fn call(&mut self, name: &str, op: &Value) -> Value {
        let response = self.send(name, &op.to_string()).unwrap();
        serde_json::from_str(&response).unwrap()
    }

    /// Sends an op that is given as JSON text, and returns its result as JSON text. Fails if the
    /// connection breaks or the server rejects the op.
    pub fn send(&mut self, name: &str, op: &str) -> io::Result<String> {
        let body =
            format!(r#"{{"caller":{{"workspace":{{"id":"any","formerly":[]}}}},"op":{op}}}"#);
        let request = format!(
            "POST /api/ops/{name} HTTP/1.1\r\n{}\r\nContent-Length: {}\r\n\r\n{body}",
            self.common_headers,
            body.len()
        );
        self.stream.get_mut().write_all(request.as_bytes())?;
        self.read_response()
    }

    /// Reads one response, and returns its body. The body is an error unless the status is 200.
    fn read_response(&mut self) -> io::Result<String> {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if self.stream.read_line(&mut head)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }

        let content_length = numbers_after(&head, "content-length: ").pop().unwrap_or(0);
        let mut body = String::new();
        (&mut self.stream).take(content_length).read_to_string(&mut body)?;
        if !head.starts_with("HTTP/1.1 200") {
            return Err(io::Error::other(body));
        }
        Ok(body)
    }
}

/// Returns the number that follows each occurrence of `prefix` in `text`. This is much cheaper than
/// parsing the text as JSON.
pub fn numbers_after(text: &str, prefix: &str) -> Vec<u64> {
    text.split(prefix).skip(1).filter_map(parse_leading_number).collect()
}

fn parse_leading_number(text: &str) -> Option<u64> {
    let digits = text.split(|c: char| !c.is_ascii_digit()).next()?;
    digits.parse().ok()
}
