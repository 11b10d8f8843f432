//! A `cyborgy tunnel open` that runs.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Child, Stdio};

use crate::http::{HttpResponse, send};
use crate::{Server, World};

pub struct Tunnel {
    pub process: Child,
    pub url: String,
}

impl World {
    pub fn open_tunnel(&self, args: &str) -> Tunnel {
        let mut process = self
            .command_line(&format!("cyborgy tunnel open {args}"))
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let url = BufReader::new(process.stdout.take().unwrap())
            .lines()
            .next()
            .expect("it has opened")
            .unwrap();
        Tunnel { process, url }
    }
}

impl Tunnel {
    fn host(&self) -> &str {
        self.url.split_once("://").unwrap().1
    }

    pub fn send(
        &self,
        through: &Server,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: &str,
    ) -> HttpResponse {
        send(
            method,
            &format!("{}{path}", through.url),
            &[headers, &[("Host", self.host())]].concat(),
            body,
        )
    }

    /// Sends a GET, and leaves the answer to be read.
    pub fn stream(&self, through: &Server, path: &str) -> TcpStream {
        let mut stream = TcpStream::connect(through.url.trim_start_matches("http://")).unwrap();
        stream
            .write_all(format!("GET {path} HTTP/1.0\r\nHost: {}\r\n\r\n", self.host()).as_bytes())
            .unwrap();
        stream
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
