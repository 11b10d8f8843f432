//! An HTTP client that sends just what it is told, and a proxy before several servers.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;

use serde_json::Value;

#[derive(Debug)]
pub struct HttpResponse {
    pub status: u16,
    pub head: String,
    pub body: String,
}

/// Sends `method` to `url`. A header of `headers` replaces the usual one of its name.
pub fn send(method: &str, url: &str, headers: &[(&str, &str)], body: &str) -> HttpResponse {
    let url = url.strip_prefix("http://").unwrap();
    let (host, path) = url.split_once('/').unwrap_or((url, ""));
    let (length, kind) = (
        body.len().to_string(),
        if body.starts_with('{') {
            "application/json"
        } else {
            "application/x-www-form-urlencoded"
        },
    );
    let usual = [("Host", host), ("Content-Length", &length), ("Content-Type", kind)];
    let usual = usual.iter().filter(|(name, _)| !headers.iter().any(|(own, _)| own == name));
    let head: String =
        usual.chain(headers).map(|(name, value)| format!("{name}: {value}\r\n")).collect();

    let (mut stream, mut answer) = (TcpStream::connect(host).unwrap(), String::new());
    stream.write_all(format!("{method} /{path} HTTP/1.0\r\n{head}\r\n{body}").as_bytes()).unwrap();
    // A server that refuses a body unread may reset the connection after its answer.
    let _ = stream.read_to_string(&mut answer);
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    HttpResponse {
        status: head[9..12].parse().unwrap(),
        head: head.to_owned(),
        body: body.to_owned(),
    }
}

impl HttpResponse {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("{self:?}"))
    }

    pub fn header(&self, name: &str) -> &str {
        self.head
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
            .unwrap_or_default()
    }

    /// The value of a form's field.
    pub fn form_field(&self, name: &str) -> &str {
        self.body
            .split(&format!("name=\"{name}\" value=\""))
            .nth(1)
            .unwrap_or_else(|| panic!("{self:?}"))
            .split('"')
            .next()
            .unwrap()
    }
}

/// Passes each request to the next of `servers` that is up, with `extra` header lines. Answers its address.
pub fn proxy(servers: &[&str], extra: &str) -> String {
    lossy_proxy(servers, extra, || false)
}

/// Likewise, but whenever `loses` says so, the server acts on a request and its answer is lost.
pub fn lossy_proxy(
    servers: &[&str],
    extra: &str,
    mut loses: impl FnMut() -> bool + Send + 'static,
) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, extra) = (format!("http://{}", listener.local_addr().unwrap()), extra.to_owned());
    let mut servers: Vec<_> =
        servers.iter().map(|url| url.trim_start_matches("http://").to_owned()).collect();
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            servers.rotate_left(1);
            let Some(mut server) =
                servers.iter().find_map(|server| TcpStream::connect(server).ok())
            else {
                continue;
            };
            let (mut request, mut to_server, extra) = (
                BufReader::new(client.try_clone().unwrap()),
                server.try_clone().unwrap(),
                extra.clone(),
            );
            let _ = server.set_nodelay(true).and(client.set_nodelay(true));
            thread::spawn(move || {
                let mut first = String::new();
                request.read_line(&mut first)?;
                to_server.write_all(format!("{first}Connection: close\r\n{extra}").as_bytes())?;
                std::io::copy(&mut request, &mut to_server)
            });
            let is_lost = loses();
            thread::spawn(move || {
                let to: &mut dyn Write = if is_lost { &mut std::io::sink() } else { &mut client };
                let _ = std::io::copy(&mut server, to);
                client.shutdown(Shutdown::Both)
            });
        }
    });
    address
}
