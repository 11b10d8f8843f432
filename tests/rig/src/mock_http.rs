//! An HTTP server on loopback that stands for an API or a dev server, and records what it is sent.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

pub struct MockHttpServer {
    pub port: u16,
    requests: Arc<Mutex<Vec<String>>>,
}

impl MockHttpServer {
    /// `answer` gets the request's head and body as one text.
    pub fn start(
        answer: impl Fn(&str, &mut TcpStream) -> std::io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        let (listener, answer) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(answer));
        let origin = Self { port: listener.local_addr().unwrap().port(), requests: Arc::default() };
        let requests = origin.requests.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let (requests, answer) = (requests.clone(), answer.clone());
                std::thread::spawn(move || {
                    let (mut reader, mut request) =
                        (BufReader::new(stream.try_clone()?), String::new());
                    while reader.read_line(&mut request)? > 2 {}
                    let length = request
                        .lines()
                        .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
                    reader.take(length.unwrap_or(0)).read_to_string(&mut request)?;
                    requests.lock().unwrap().push(request.clone());
                    stream.set_nodelay(true).and_then(|()| answer(&request, &mut stream))
                });
            }
        });
        origin
    }

    /// `status` may be followed by header lines.
    pub fn reply(stream: &mut TcpStream, status: &str, body: &str) -> std::io::Result<()> {
        stream.write_all(
            format!(
                "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
                body.len()
            )
            .as_bytes(),
        )
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// Those since the last call.
    pub fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}
