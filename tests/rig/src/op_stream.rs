//! Sends ops over a server's WebSocket, as a worker does. The client does very little work for each
//! op, so that a benchmark measures the server.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;

/// The first byte of an unfragmented binary message, in RFC 6455.
const BINARY_FRAME: u8 = 0x82;
/// The bit that says that a client has masked its message.
const MASK_BIT: u8 = 0x80;
/// The length which says that the real one is in the next two bytes.
const EXTENDED_LENGTH: u8 = 126;

/// An authenticated stream to a server's `/api/stream`.
pub struct OpStream {
    socket: BufReader<TcpStream>,
    last_id: u64,
}

impl OpStream {
    /// Connects to the server at `url`. If it refuses, the error is the head of its response.
    pub fn open(url: &str, token: &str) -> io::Result<Self> {
        let host = url.trim_start_matches("http://");
        let mut socket = TcpStream::connect(host)?;
        socket.set_nodelay(true)?;
        let request = format!(
            "GET /api/stream HTTP/1.1\r\nHost: {host}\r\nAuthorization: Bearer {token}\r\n\
             Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
             Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
        );
        socket.write_all(request.as_bytes())?;
        let mut socket = BufReader::new(socket);
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") && socket.read_line(&mut head)? > 0 {}
        if !head.starts_with("HTTP/1.1 101") {
            return Err(io::Error::other(head));
        }
        Ok(Self { socket, last_id: 0 })
    }

    /// Sends an op that is given as JSON text, and returns its output as JSON text. Fails if the
    /// stream breaks, or with the rest of any other response.
    pub fn call(&mut self, name: &str, op: &str) -> io::Result<String> {
        let id = self.send(name, op)?;
        let response = self.receive()?;
        match response.strip_prefix(&format!("{id} output ")) {
            Some(output) => Ok(output.to_owned()),
            None => Err(io::Error::other(response)),
        }
    }

    /// Sends an op without waiting for its response, and returns its id.
    pub fn send(&mut self, name: &str, op: &str) -> io::Result<u64> {
        self.last_id += 1;
        let caller = r#"{"workspace":{"id":"any","formerly":[]}}"#;
        self.send_message(&format!(r#"{} {name} {{"caller":{caller},"op":{op}}}"#, self.last_id))?;
        Ok(self.last_id)
    }

    /// Sends any text of less than 64 KiB as one message.
    pub fn send_message(&mut self, message: &str) -> io::Result<()> {
        let mut frame = vec![BINARY_FRAME, MASK_BIT | EXTENDED_LENGTH];
        frame.extend(u16::try_from(message.len()).unwrap().to_be_bytes());
        // A mask of zeros leaves the message as it is.
        frame.extend([0; 4]);
        frame.extend(message.as_bytes());
        self.socket.get_mut().write_all(&frame)
    }

    /// Returns the next message.
    pub fn receive(&mut self) -> io::Result<String> {
        let [kind, short_length] = self.read_pair()?;
        if kind != BINARY_FRAME {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let length = match short_length {
            EXTENDED_LENGTH => u16::from_be_bytes(self.read_pair()?),
            length => length.into(),
        };
        let mut message = vec![0; length.into()];
        self.socket.read_exact(&mut message)?;
        String::from_utf8(message).map_err(io::Error::other)
    }

    fn read_pair(&mut self) -> io::Result<[u8; 2]> {
        let mut pair = [0; 2];
        self.socket.read_exact(&mut pair)?;
        Ok(pair)
    }
}
