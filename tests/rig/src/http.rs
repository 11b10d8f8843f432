//! Provides a bare HTTP client that sends exactly what a test asks for, and a round-robin proxy to
//! put in front of several servers.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::Value;

/// The position of the code in a status line such as `HTTP/1.0 200 OK`.
const STATUS_CODE_RANGE: Range<usize> = 9..12;

/// A complete HTTP response.
#[derive(Debug)]
pub struct HttpResponse {
    pub status: u16,
    /// The status line and the header lines.
    pub head: String,
    pub body: String,
}

/// Sends an HTTP/1.0 request to `url`, and returns the response.
///
/// The request has default `Host`, `Content-Length` and `Content-Type` headers. An entry in
/// `headers` replaces the default of the same name.
pub fn send(method: &str, url: &str, headers: &[(&str, &str)], body: &str) -> HttpResponse {
    let url = url.strip_prefix("http://").unwrap();
    let (host, path) = url.split_once('/').unwrap_or((url, ""));
    let header_lines = format_headers(host, headers, body);
    let request = format!("{method} /{path} HTTP/1.0\r\n{header_lines}\r\n{body}");

    let mut stream = TcpStream::connect(host).unwrap();
    // A server that rejects a request without reading its body may reset the connection after it
    // has responded, so an error in writing or reading is not a failure.
    let _ = stream.write_all(request.as_bytes());
    let mut response = String::new();
    let _ = stream.read_to_string(&mut response);
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    HttpResponse {
        status: head[STATUS_CODE_RANGE].parse().unwrap(),
        head: head.to_owned(),
        body: body.to_owned(),
    }
}

/// Returns a request's header lines: the defaults that `headers` does not replace, then `headers`.
fn format_headers(host: &str, headers: &[(&str, &str)], body: &str) -> String {
    let content_length = body.len().to_string();
    let is_json = body.starts_with('{');
    let content_type =
        if is_json { "application/json" } else { "application/x-www-form-urlencoded" };
    let defaults =
        [("Host", host), ("Content-Length", &content_length), ("Content-Type", content_type)];

    let is_replaced = |default_name: &str| headers.iter().any(|(name, _)| *name == default_name);
    defaults
        .iter()
        .filter(|(name, _)| !is_replaced(name))
        .chain(headers)
        .map(|(name, value)| format!("{name}: {value}\r\n"))
        .collect()
}

impl HttpResponse {
    /// Parses the body as JSON.
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("{self:?}"))
    }

    /// Returns the value of the first header with this name, or an empty string if there is none.
    /// The name is case-sensitive.
    pub fn header(&self, name: &str) -> &str {
        self.head
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
            .unwrap_or_default()
    }

    /// Returns the value of the first HTML form field with this name in the body.
    pub fn form_field(&self, name: &str) -> &str {
        let prefix = format!("name=\"{name}\" value=\"");
        let after_prefix = self.body.split(&prefix).nth(1).unwrap_or_else(|| panic!("{self:?}"));
        after_prefix.split('"').next().unwrap()
    }
}

/// Starts a proxy on loopback, and returns its URL.
///
/// The proxy passes each request to the next of `servers` that is up, and adds `extra_headers` to
/// it. Each line of `extra_headers` must end in CRLF.
pub fn proxy(servers: &[&str], extra_headers: &str) -> String {
    lossy_proxy(servers, extra_headers, || false)
}

/// Starts a [`proxy`] that loses some responses, and returns its URL.
///
/// `should_drop_response` is called for each response, also on a stream. If it returns true, the
/// server has handled the request, but the client's connection is closed without the response.
pub fn lossy_proxy(
    servers: &[&str],
    extra_headers: &str,
    should_drop_response: impl FnMut() -> bool + Send + 'static,
) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let proxy_url = format!("http://{}", listener.local_addr().unwrap());
    let extra_headers = extra_headers.to_owned();
    let should_drop_response = Arc::new(Mutex::new(should_drop_response));
    let mut addresses: Vec<_> =
        servers.iter().map(|url| url.trim_start_matches("http://").to_owned()).collect();

    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            addresses.rotate_left(1);
            let connection = addresses.iter().find_map(|address| TcpStream::connect(address).ok());
            let Some(server) = connection else {
                continue;
            };
            let from_client = client.try_clone().unwrap();
            let to_server = server.try_clone().unwrap();
            let extra_headers = extra_headers.clone();
            let _ = server.set_nodelay(true);
            let _ = client.set_nodelay(true);

            thread::spawn(move || forward_request(from_client, to_server, &extra_headers));
            let should_drop_response = should_drop_response.clone();
            thread::spawn(move || {
                forward_responses(server, client, || should_drop_response.lock().unwrap()())
            });
        }
    });
    proxy_url
}

/// Copies a request to the server, with `extra_headers` inserted after the request line.
///
/// Unless the request opens a stream, it also adds `Connection: close`, so that the client's next
/// request needs a new connection and can go to another server.
fn forward_request(
    client: TcpStream,
    mut server: TcpStream,
    extra_headers: &str,
) -> io::Result<u64> {
    let mut request = BufReader::new(client);
    let mut request_line = String::new();
    request.read_line(&mut request_line)?;
    let opens_stream = request_line.starts_with("GET /api/stream ");
    let close_header = if opens_stream { "" } else { "Connection: close\r\n" };
    server.write_all(format!("{request_line}{close_header}{extra_headers}").as_bytes())?;
    let result = io::copy(&mut request, &mut server);
    if opens_stream {
        server.shutdown(Shutdown::Both)?;
    }
    result
}

/// Copies what the server sends to the client, until it ends or `should_drop` says so. Then closes the
/// client's connection.
fn forward_responses(
    server: TcpStream,
    mut client: TcpStream,
    mut should_drop: impl FnMut() -> bool,
) -> io::Result<()> {
    let mut server = BufReader::new(server);
    while let Ok(chunk) = server.fill_buf() {
        if chunk.is_empty() || should_drop() || client.write_all(chunk).is_err() {
            break;
        }
        let length = chunk.len();
        server.consume(length);
    }
    client.shutdown(Shutdown::Both)
}
