//! JSON lines to and from an agent's process.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::PathBuf;
use std::process::{ChildStdout, Command};
use std::thread;
use std::time::Duration;

use serde_json::Value;
use tokio::sync::mpsc;

use crate::error::{Error, Result};
use crate::model::limits;
use crate::sys::guard::{self, PipedChild};

pub enum TransportEvent {
    Message(Value),
    Oversized,
    /// The agent is gone, for this reason.
    Exit(String),
}

pub struct StdioTransport {
    process: PipedChild,
    outgoing: std::sync::mpsc::Sender<(Duration, String)>,
    incoming: mpsc::Receiver<TransportEvent>,
    /// Last, so that it is dropped after the process.
    epitaph: Epitaph,
}

/// A file that is made when this is dropped.
struct Epitaph(Option<PathBuf>);

impl Drop for Epitaph {
    fn drop(&mut self) {
        let _ = self.0.as_ref().map(std::fs::File::create);
    }
}

impl StdioTransport {
    pub fn spawn(command: Command, epitaph: Option<PathBuf>) -> Result<Self> {
        let epitaph = Epitaph(epitaph);
        let (process, mut stdin, stdout) = PipedChild::spawn(command)
            .map_err(|error| Error::failed(format!("cannot start the agent: {error}")))?;

        // On a thread, as an agent may not read a long prompt until we have read what it says.
        let (outgoing, lines) = std::sync::mpsc::channel::<(Duration, String)>();
        thread::spawn(move || {
            lines.iter().try_for_each(|(delay, line)| {
                thread::sleep(delay);
                stdin.write_all(line.as_bytes())
            })
        });
        // A short queue: an agent that outruns us waits, and its output is never piled up.
        let (heard, incoming) = mpsc::channel(2);
        thread::spawn(move || read_messages(stdout, &heard));
        Ok(Self { process, outgoing, incoming, epitaph })
    }

    /// An agent that has gone shows in `hear`.
    pub fn send(&self, message: &Value, delay: Duration) {
        let _ = self.outgoing.send((delay, format!("{message}\n")));
    }

    pub async fn recv(&mut self) -> TransportEvent {
        if let Some(heard) = self.incoming.recv().await {
            return heard;
        }
        let (code, stderr) = self.process.wait();
        TransportEvent::Exit(guard::describe_exit(code, &stderr))
    }

    /// Closes the agent's stdin, and waits for it to exit.
    pub async fn close(self) {
        let Self { epitaph: _epitaph, process: _process, outgoing, mut incoming } = self;
        drop(outgoing);
        while incoming.recv().await.is_some() {}
    }
}

/// Passes over what is not a JSON object: agents print banners and warnings too.
fn read_messages(stdout: ChildStdout, heard: &mpsc::Sender<TransportEvent>) -> Option<()> {
    let mut stdout = BufReader::new(stdout);
    loop {
        let mut line = Vec::new();
        let length = (&mut stdout)
            .take(limits::AGENT_OUTPUT_BYTES.max as u64 + 1)
            .read_until(b'\n', &mut line)
            .ok()
            .filter(|length| *length > 0)?;
        if length > limits::AGENT_OUTPUT_BYTES.max && !line.ends_with(b"\n") {
            stdout.skip_until(b'\n').ok()?;
            heard.blocking_send(TransportEvent::Oversized).ok()?;
        } else if let Ok(message @ Value::Object(_)) =
            serde_json::from_str(&without_lone_surrogates(&String::from_utf8_lossy(&line)))
        {
            heard.blocking_send(TransportEvent::Message(message)).ok()?;
        }
    }
}

/// JavaScript that cuts a string inside an emoji writes half of it as an escape, which is not text.
fn without_lone_surrogates(line: &str) -> std::borrow::Cow<'_, str> {
    let unit = |at: usize| u16::from_str_radix(line.get(at..at + 6)?.strip_prefix("\\u")?, 16).ok();
    let mut mended = std::borrow::Cow::Borrowed(line);
    let mut at = 0;
    while let Some(found) = line.get(at..).and_then(|rest| rest.find('\\')) {
        at += found;
        at += match (unit(at), unit(at + 6)) {
            (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => 12,
            (Some(0xd800..0xe000), _) => {
                mended.to_mut().replace_range(at..at + 6, "\\ufffd");
                6
            }
            _ => 2,
        };
    }
    mended
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn any_javascript_string_is_read(units in prop::collection::vec(
            prop::sample::select(vec![0xd83d, 0xde00, 0x5c, 0x75, 0xe9]),
            0..8,
        )) {
            let escape = |unit: &u16| if *unit == 0x5c { "\\\\".to_owned() } else { format!("\\u{unit:04x}") };
            let line = format!("\"{}\"", units.iter().map(escape).collect::<String>());
            prop_assert_eq!(
                serde_json::from_str::<String>(&without_lone_surrogates(&line)).unwrap(),
                String::from_utf16_lossy(&units),
            );
        }
    }
}
