//! Runs `cyborgy tunnel open` in the background, and sends requests through the tunnel.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Child, Stdio};

use crate::http::{HttpResponse, send};
use crate::run::kill_and_reap;
use crate::{Server, World};

/// A running `cyborgy tunnel open`. Dropping it kills the process.
pub struct Tunnel {
    pub process: Child,
    /// The tunnel's public URL.
    pub url: String,
}

impl World {
    /// Spawns `cyborgy tunnel open` with these arguments, and waits until it prints its URL.
    pub fn open_tunnel(&self, args: &str) -> Tunnel {
        let mut process = self
            .command_line(&format!("cyborgy tunnel open {args}"))
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let stdout = BufReader::new(process.stdout.take().unwrap());
        let url = stdout.lines().next().expect("it has opened").unwrap();
        Tunnel { process, url }
    }
}

impl Tunnel {
    /// Sends a request through the tunnel, and returns the response. The request goes to `server`,
    /// with the tunnel's host in its `Host` header.
    pub fn send(
        &self,
        server: &Server,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: &str,
    ) -> HttpResponse {
        let mut headers = headers.to_vec();
        headers.push(("Host", self.host()));
        send(method, &format!("{}{path}", server.url), &headers, body)
    }

    /// Sends a GET request through the tunnel by way of `server`. Returns the connection, from
    /// which the caller reads the response.
    pub fn stream(&self, server: &Server, path: &str) -> TcpStream {
        let mut stream = TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
        let request = format!("GET {path} HTTP/1.0\r\nHost: {}\r\n\r\n", self.host());
        stream.write_all(request.as_bytes()).unwrap();
        stream
    }

    /// Returns the tunnel's URL without its scheme.
    fn host(&self) -> &str {
        let (_, host) = self.url.split_once("://").unwrap();
        host
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        kill_and_reap(&mut self.process);
    }
}
