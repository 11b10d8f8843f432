//! Exchanges newline-delimited JSON messages with an agent's process over its stdin and stdout.

use std::borrow::Cow;
use std::io::{BufRead, BufReader, Read, Write};
use std::ops::Range;
use std::path::PathBuf;
use std::process::{ChildStdin, ChildStdout, Command};
use std::thread;
use std::time::Duration;

use serde_json::Value;
use tokio::sync::mpsc;

use crate::error::{Error, Result};
use crate::model::limits;
use crate::sys::guard::{self, PipedChild};

/// The number of messages that may wait to be received. The queue is short so that an agent that
/// writes faster than we read has to wait, and its output never piles up in memory.
const INCOMING_QUEUE_CAPACITY: usize = 2;

/// The length of a JSON escape of the form `\uXXXX`.
const UNICODE_ESCAPE_BYTES: usize = 6;
/// The length of any other JSON escape, such as `\n` or `\\`.
const SHORT_ESCAPE_BYTES: usize = 2;
/// The UTF-16 code units that can be the first half of a surrogate pair.
const HIGH_SURROGATES: Range<u16> = 0xd800..0xdc00;
/// The UTF-16 code units that can be the second half of a surrogate pair.
const LOW_SURROGATES: Range<u16> = 0xdc00..0xe000;

/// The result of waiting for the agent's next message.
pub enum TransportEvent {
    /// The agent sent this JSON object.
    Message(Value),
    /// The agent sent a line that exceeds the size limit, and the line was skipped.
    Oversized,
    /// The agent has exited. The text describes why.
    Exit(String),
}

/// A running agent process, with a thread that writes its stdin and one that reads its stdout.
pub struct StdioTransport {
    process: PipedChild,
    outgoing: std::sync::mpsc::Sender<OutgoingLine>,
    incoming: mpsc::Receiver<TransportEvent>,
    /// Creates the exit marker when the transport is dropped. This field must be declared after
    /// `process`, because fields are dropped in order and the agent has to be gone first.
    exit_marker: ExitMarker,
}

/// A line that is queued for the agent's stdin.
struct OutgoingLine {
    /// The time to wait before writing the line. A protocol that polls the agent's state uses this
    /// to avoid a busy loop. The lines that are queued behind this one wait too.
    delay: Duration,
    text: String,
}

/// Creates an empty file, the exit marker, when dropped. Does nothing if the path is `None`.
///
/// Only Gemini has an exit marker. The code that syncs Gemini's substitute homes looks for the file
/// to learn that the agent has exited and that its home can be removed.
struct ExitMarker(Option<PathBuf>);

impl Drop for ExitMarker {
    fn drop(&mut self) {
        if let Some(path) = &self.0 {
            let _ = std::fs::File::create(path);
        }
    }
}

impl StdioTransport {
    /// Spawns the agent. The file at `exit_marker_path` is created when the transport is closed or
    /// dropped, or at once if the agent cannot be started.
    pub fn spawn(command: Command, exit_marker_path: Option<PathBuf>) -> Result<Self> {
        let exit_marker = ExitMarker(exit_marker_path);
        let (process, stdin, stdout) = PipedChild::spawn(command).map_err(|error| {
            Error::failed(format!("cannot start the agent: {error}")).with_source(error)
        })?;

        // Writing needs a thread of its own, because an agent may not read the rest of a long
        // prompt until we have read its output.
        let (outgoing, queued_lines) = std::sync::mpsc::channel();
        thread::spawn(move || write_lines(stdin, &queued_lines));

        let (event_sender, incoming) = mpsc::channel(INCOMING_QUEUE_CAPACITY);
        thread::spawn(move || read_messages(stdout, &event_sender));
        Ok(Self { process, outgoing, incoming, exit_marker })
    }

    /// Queues `message`, to be written after `delay`.
    ///
    /// This never fails. If the agent has exited, the message is dropped and [`Self::recv`] reports
    /// the exit.
    pub fn send(&self, message: &Value, delay: Duration) {
        let _ = self.outgoing.send(OutgoingLine { delay, text: format!("{message}\n") });
    }

    /// Waits for the agent's next message, or for its exit.
    pub async fn recv(&mut self) -> TransportEvent {
        if let Some(event) = self.incoming.recv().await {
            return event;
        }
        // This call blocks, but not for long. The guard process that supervises the agent shares
        // the agent's stdout, so the end of stdout means that the guard is exiting too.
        let (exit_code, stderr) = self.process.wait();
        TransportEvent::Exit(guard::describe_exit(exit_code, &stderr))
    }

    /// Closes the agent's stdin, and waits for the agent to exit.
    pub async fn close(self) {
        // The order of this pattern matters. Its bindings are dropped in reverse order, so
        // `_process` ends the agent before `_exit_marker` creates the file.
        let Self { exit_marker: _exit_marker, process: _process, outgoing, mut incoming } = self;
        // Closing the queue ends the writer thread, which closes the agent's stdin.
        drop(outgoing);
        // Discard the remaining output until stdout ends.
        while incoming.recv().await.is_some() {}
    }
}

/// Writes each queued line to the agent's stdin, until the queue is closed or a write fails.
fn write_lines(mut stdin: ChildStdin, lines: &std::sync::mpsc::Receiver<OutgoingLine>) {
    for line in lines {
        thread::sleep(line.delay);
        if stdin.write_all(line.text.as_bytes()).is_err() {
            return;
        }
    }
}

/// Sends each message on the agent's stdout to `events`, until stdout or the channel is closed.
///
/// Lines that are not JSON objects are ignored, because agents also print banners and warnings.
fn read_messages(stdout: ChildStdout, events: &mpsc::Sender<TransportEvent>) {
    let max_line_bytes = limits::AGENT_OUTPUT_BYTES.max;
    let mut reader = BufReader::new(stdout);
    loop {
        // Read one byte past the limit, which is enough to tell that a line is too long.
        let mut limited_reader = (&mut reader).take(max_line_bytes as u64 + 1);
        let mut line = Vec::new();
        let Ok(line_bytes) = limited_reader.read_until(b'\n', &mut line) else { return };
        if line_bytes == 0 {
            return;
        }

        let is_oversized = line_bytes > max_line_bytes && !line.ends_with(b"\n");
        let event = if is_oversized {
            if reader.skip_until(b'\n').is_err() {
                return;
            }
            TransportEvent::Oversized
        } else {
            let Some(message) = parse_message(&line) else { continue };
            TransportEvent::Message(message)
        };
        if events.blocking_send(event).is_err() {
            return;
        }
    }
}

/// Parses a line of the agent's output. Returns `None` if the line is not a JSON object.
fn parse_message(line: &[u8]) -> Option<Value> {
    let text = String::from_utf8_lossy(line);
    let json = replace_lone_surrogates(&text);
    serde_json::from_str(&json).ok().filter(Value::is_object)
}

/// Replaces each escape of an unpaired UTF-16 surrogate in `json` with the escape of U+FFFD, the
/// replacement character.
///
/// When JavaScript truncates a string in the middle of an emoji, it writes the remaining half as
/// such an escape. That is not valid Unicode, so the whole line would fail to parse.
fn replace_lone_surrogates(json: &str) -> Cow<'_, str> {
    let is_escape_of = |surrogates: Range<u16>, index: usize| {
        escaped_code_unit(json, index).is_some_and(|unit| surrogates.contains(&unit))
    };
    let mut repaired = Cow::Borrowed(json);
    let mut index = 0;
    while let Some(offset) = json.get(index..).and_then(|rest| rest.find('\\')) {
        index += offset;
        let escape_end = index + UNICODE_ESCAPE_BYTES;
        let is_high_surrogate = is_escape_of(HIGH_SURROGATES, index);
        if is_high_surrogate && is_escape_of(LOW_SURROGATES, escape_end) {
            index = escape_end + UNICODE_ESCAPE_BYTES;
        } else if is_high_surrogate || is_escape_of(LOW_SURROGATES, index) {
            // The replacement has the same length, so `index` is valid in both strings.
            repaired.to_mut().replace_range(index..escape_end, "\\ufffd");
            index = escape_end;
        } else {
            index += SHORT_ESCAPE_BYTES;
        }
    }
    repaired
}

/// Returns the UTF-16 code unit of the `\uXXXX` escape that starts at `index`, if there is one.
fn escaped_code_unit(json: &str, index: usize) -> Option<u16> {
    let escape = json.get(index..index + UNICODE_ESCAPE_BYTES)?;
    let hex_digits = escape.strip_prefix("\\u")?;
    u16::from_str_radix(hex_digits, 16).ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const BACKSLASH: u16 = 0x5c;
    /// The two halves of an emoji, a backslash, the letter `u` and an accented letter.
    const SAMPLE_CODE_UNITS: [u16; 5] = [0xd83d, 0xde00, BACKSLASH, 0x75, 0xe9];

    fn json_escape(code_unit: u16) -> String {
        if code_unit == BACKSLASH { "\\\\".to_owned() } else { format!("\\u{code_unit:04x}") }
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn any_javascript_string_can_be_parsed(
            code_units in prop::collection::vec(
                prop::sample::select(SAMPLE_CODE_UNITS.to_vec()),
                0..8,
            ),
        ) {
            let escaped: String = code_units.iter().copied().map(json_escape).collect();
            let json = format!("\"{escaped}\"");
            let parsed: String = serde_json::from_str(&replace_lone_surrogates(&json)).unwrap();
            prop_assert_eq!(parsed, String::from_utf16_lossy(&code_units));
        }
    }
}
