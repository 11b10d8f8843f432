//! Provides an HTTP server on loopback that stands in for an API or a development server, and
//! records the requests that it receives.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

/// An HTTP server whose responses are written by a test. It runs until the test process exits.
pub struct MockHttpServer {
    /// The port on 127.0.0.1 that the server listens on.
    pub port: u16,
    requests: Arc<Mutex<Vec<String>>>,
}

impl MockHttpServer {
    /// Starts a server that calls `handler` on a new thread for each connection. The handler
    /// receives the request's head and body as one string, and the stream to respond on.
    pub fn start(
        handler: impl Fn(&str, &mut TcpStream) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let handler = Arc::new(handler);
        let server = Self { port: listener.local_addr().unwrap().port(), requests: Arc::default() };

        let requests = server.requests.clone();
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let requests = requests.clone();
                let handler = handler.clone();
                thread::spawn(move || {
                    let request = read_request(&stream)?;
                    requests.lock().unwrap().push(request.clone());
                    stream.set_nodelay(true)?;
                    handler(&request, &mut stream)
                });
            }
        });
        server
    }

    /// Writes a complete response. `status` is a code and a reason such as `200 OK`, and may be
    /// followed by header lines.
    pub fn reply(stream: &mut TcpStream, status: &str, body: &str) -> io::Result<()> {
        let response = format!(
            "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        stream.write_all(response.as_bytes())
    }

    /// Returns the server's base URL, without a trailing slash.
    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// Returns the requests that the server has received since the last call.
    pub fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

/// Reads a request's head and body into one string.
fn read_request(stream: &TcpStream) -> io::Result<String> {
    let mut reader = BufReader::new(stream);
    let mut request = String::new();
    loop {
        let line_length = reader.read_line(&mut request)?;
        let is_end_of_head = line_length <= "\r\n".len();
        if is_end_of_head {
            break;
        }
    }

    let content_length =
        request.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    reader.take(content_length.unwrap_or(0)).read_to_string(&mut request)?;
    Ok(request)
}
